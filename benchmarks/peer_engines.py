"""The peers that predict, each as its makers advise for speed. They get ready ids, sorted."""

import os
import sys
from collections.abc import Callable
from typing import Any

from benchmarks.measuring import Job, best_rate, job_data, median_seconds, report, run_job
from benchmarks.peers import Batch, padded, row_length, torch_model

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # so that nothing is reported

Predict = Callable[[list[Batch]], object]


def _transformers(job: Job) -> Predict:
    import torch

    # For prediction, weights in bfloat16 are faster than autocast.
    dtype = torch.float32 if job["precision"] == "float32" else torch.bfloat16
    model = torch_model(job).to(dtype).eval()

    @torch.inference_mode()
    def predict(batch: Batch) -> object:
        return model(**{k: torch.from_numpy(v).to(job["device"]) for k, v in batch.items()})[
            0
        ].cpu()

    return lambda batches: list(map(predict, batches))


def _example(job: Job) -> dict[str, Any]:
    import torch

    batch = padded(job_data(job)["predict"][:2])
    return {
        k: torch.from_numpy(batch[k]) for k in ("input_ids", "attention_mask", "token_type_ids")
    }


def _write_onnx(job: Job, path: str) -> None:
    import torch
    from onnxruntime import quantization
    from onnxruntime.transformers import optimizer

    example, model = _example(job), torch_model(job | {"device": "cpu"}, "eager").eval()
    axes = dict.fromkeys(example, {0: "batch", 1: "length"})
    torch.onnx.export(
        model, (example,), path, input_names=list(example), dynamic_axes=axes, dynamo=False
    )
    optimized = optimizer.optimize_model(path, "bert", 12, 768)
    print({name: n for name, n in optimized.get_fused_operator_statistics().items() if n})
    optimized.save_model_to_file(path)
    if job["precision"] == "int8":
        quantization.quantize_dynamic(path, path, extra_options={"DefaultTensorType": 1})


def _onnxruntime(job: Job) -> Predict:
    import onnxruntime

    if not os.path.exists(path := f"{job['folder']}/base_{job['precision'] == 'int8'}.onnx"):
        _write_onnx(job, path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda batches: [session.run(None, batch) for batch in batches]


def _write_openvino(job: Job, path: str) -> None:
    import nncf
    import openvino

    model = openvino.convert_model(
        torch_model(job | {"device": "cpu"}).eval(), example_input=_example(job)
    )
    if job["precision"] == "int8":
        rows = nncf.Dataset([padded([row]) for row in job_data(job)["train"][job["model"]][:64]])
        model = nncf.quantize(model, rows, subset_size=64, model_type=nncf.ModelType.TRANSFORMER)
    openvino.save_model(model, path, compress_to_fp16=False)


def _openvino(job: Job) -> Predict:
    import openvino

    if not os.path.exists(path := f"{job['folder']}/base_{job['precision'] == 'int8'}.xml"):
        _write_openvino(job, path)
    options = {"PERFORMANCE_HINT": job.get("hint", "LATENCY")}
    if job["precision"] == "float32":  # otherwise it takes bfloat16 wherever it can
        options["INFERENCE_PRECISION_HINT"] = "f32"
    model = openvino.Core().compile_model(path, "CPU", options)
    if options["PERFORMANCE_HINT"] == "LATENCY":
        request = model.create_infer_request()
        return lambda batches: list(map(request.infer, batches))
    queue = openvino.AsyncInferQueue(model)

    def predict(batches: list[Batch]) -> None:
        for batch in batches:
            queue.start_async(batch)
        queue.wait_all()

    return predict


_ENGINES = {"transformers": _transformers, "onnxruntime": _onnxruntime, "openvino": _openvino}


def predict(job: Job) -> None:
    run, rows = _ENGINES[job["engine"]](job), sorted(job_data(job)["predict"], key=row_length)

    def at(size: int) -> Callable[[], object]:
        return lambda: run([padded(rows[n : n + size]) for n in range(0, len(rows), size)])

    run([padded(rows[-8:])])
    best_rate(job, len(rows), at)


def latency(job: Job) -> None:
    run, batch = _ENGINES[job["engine"]](job), padded([job_data(job)["one_text"]])
    report(rate=1 / median_seconds(lambda: run([batch])))


def sentence_transformers_embed(job: Job) -> None:
    import sentence_transformers
    import torch

    model = sentence_transformers.SentenceTransformer(job["model"], device=job["device"])
    model.to(torch.float32 if job["precision"] == "float32" else torch.bfloat16)
    texts = job_data(job)["sentences"]
    model.encode(texts[:8])
    best_rate(job, len(texts), lambda size: lambda: model.encode(texts, batch_size=size))


if __name__ == "__main__":
    run_job(globals())
