"""The peers' side of compare.py. It runs in their own environment."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.measuring import Job, StepClock, report, run_job, time_tokenizer


def _data(job: Job) -> dict[str, Any]:
    with open(job["data"]) as file:
        return json.load(file)


def _length(row: dict[str, Any]) -> int:
    return len(row["input_ids"])


def _padded(rows: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """A batch, padded to its longest row."""
    mask = np.arange(max(map(_length, rows))) < np.array(list(map(_length, rows)))[:, None]
    batch = {"attention_mask": mask.astype(np.int64)}
    for name in ("input_ids", "token_type_ids"):
        batch[name] = np.zeros(mask.shape, np.int64)
        batch[name][mask] = np.concatenate([row[name] for row in rows])
    return batch


def _torch_model(job: Job) -> Any:
    import transformers

    model_class = transformers.BertForSequenceClassification
    return model_class.from_pretrained(job["model"], attn_implementation="sdpa").to(job["device"])


def _forward(job: Job, model: Any, batch: dict[str, np.ndarray]) -> Any:
    import torch

    is_mixed = job["precision"] != "float32"
    with torch.autocast(job["device"], torch.bfloat16, enabled=is_mixed):
        return model(**{name: torch.from_numpy(v).to(job["device"]) for name, v in batch.items()})


def transformers_train(job: Job) -> None:
    import torch

    data, size = _data(job), job["batch_size"]
    rows = [data["train"][index] for batch in data["batches"] for index in batch]
    warm_up, timed = rows[: job["warm_up"] * size], rows[job["warm_up"] * size :]
    timed = timed[: job["steps"] * size]
    rows = warm_up + (sorted(timed, key=_length) if job["sorted"] else timed)
    model = _torch_model(job).train()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=2e-5, eps=1e-6, fused=True)
    clock = StepClock(job)
    clock.tick()
    for start in range(0, len(rows), size):
        batch = rows[start : start + size]
        labels = np.array([row["label"] for row in batch])
        loss = _forward(job, model, _padded(batch) | {"labels": labels}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        clock.tick()


def _time_predictions(job: Job, predict: Callable[[dict[str, np.ndarray]], object]) -> None:
    rows, size = _data(job)["predict"], job["batch_size"]
    rows = sorted(rows, key=_length) if job["sorted"] else rows
    ready = time.time()
    predict(_padded(rows[:size]))
    start = time.time()
    for first in range(0, len(rows), size):
        predict(_padded(rows[first : first + size]))
    rate = len(rows) / (time.time() - start)
    compiling = max(start - ready - size / rate, 0)
    report(rate=rate, start_up=ready - job["launched"], compiling=compiling)


def transformers_predict(job: Job) -> None:
    import torch

    model = _torch_model(job).eval()
    with torch.inference_mode():
        _time_predictions(job, lambda batch: _forward(job, model, batch).logits.cpu())


def onnx_export(job: Job) -> None:
    if not os.path.exists(job["onnx"]):
        import torch

        example = {k: torch.from_numpy(v) for k, v in _padded(_data(job)["predict"][:2]).items()}
        axes = dict.fromkeys(example, {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO})
        model = _torch_model(job | {"device": "cpu"}).eval()
        torch.onnx.export(model, (), job["onnx"], kwargs=example, dynamic_shapes=axes)
    report()


def onnx_predict(job: Job) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()  # all graph optimizations are on by default
    options.intra_op_num_threads = job["threads"]
    session = onnxruntime.InferenceSession(job["onnx"], options, ["CPUExecutionProvider"])
    _time_predictions(job, lambda batch: session.run(None, batch))


def tokenizers_encode(job: Job) -> None:
    sys.path.insert(0, job["packages"])
    import tokenizers

    peer = tokenizers.Tokenizer.from_file(job["tokenizer_json"]).compile()
    time_tokenizer(job, lambda lines: peer.encode_batch(lines, add_special_tokens=False))


if __name__ == "__main__":
    kinds = transformers_train, transformers_predict, onnx_export, onnx_predict, tokenizers_encode
    run_job({kind.__name__: kind for kind in kinds})
