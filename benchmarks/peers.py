"""The peers that train and tokenize. They run in their own environment."""

import sys
from typing import Any

import numpy as np

from benchmarks.measuring import Job, StepClock, job_data, run_job, time_tokenizer

Batch = dict[str, np.ndarray]


def row_length(row: dict[str, Any]) -> int:
    return len(row["input_ids"])


def padded(rows: list[dict[str, Any]]) -> Batch:
    """A batch, padded to its longest row."""
    mask = np.arange(max(map(row_length, rows))) < np.array(list(map(row_length, rows)))[:, None]
    batch = {"attention_mask": mask.astype(np.int64)}
    for name in ("input_ids", "token_type_ids"):
        batch[name] = np.zeros(mask.shape, np.int64)
        batch[name][mask] = np.concatenate([row[name] for row in rows])
    return batch


def torch_model(job: Job, attention: str = "sdpa") -> Any:
    import transformers

    model_class = transformers.AutoModelForSequenceClassification
    return model_class.from_pretrained(job["model"], attn_implementation=attention).to(
        job["device"]
    )


def _forward(job: Job, model: Any, batch: Batch) -> Any:
    import torch

    is_mixed = job["precision"] != "float32"
    with torch.autocast(job["device"], torch.bfloat16, enabled=is_mixed):
        return model(**{name: torch.from_numpy(v).to(job["device"]) for name, v in batch.items()})


def transformers_train(job: Job) -> None:
    import torch

    data, size = job_data(job), job["batch_size"]
    rows = [data["train"][job["model"]][index] for batch in data["batches"] for index in batch]
    warm_up, timed = rows[: job["warm_up"] * size], rows[job["warm_up"] * size :]
    timed = timed[: job["steps"] * size]
    rows = warm_up + (sorted(timed, key=row_length) if job["sorted"] else timed)
    model = torch_model(job).train()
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
        loss = _forward(job, model, padded(batch) | {"labels": labels}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        clock.tick()


def tokenizers_encode(job: Job) -> None:
    sys.path.insert(0, job["packages"])
    import tokenizers

    peer = tokenizers.Tokenizer.from_file(job["tokenizer_json"]).compile()
    time_tokenizer(job, lambda lines: peer.encode_batch(lines, add_special_tokens=False))


if __name__ == "__main__":
    run_job(globals())
