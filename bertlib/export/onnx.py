"""Writes model.onnx, for batches of any size and length, in float32 or in int8."""

import math
import os
from typing import Any

from bertlib.data import files
from bertlib.errors import UserError
from bertlib.export.source import ID_SPECS, Source
from bertlib.hardware import ONNXRUNTIME
from bertlib.inference import calibration, engines
from bertlib.inference.converted import MODEL_NAME
from bertlib.inference.served_model import Description, Heads
from bertlib.tasks.embedding import sentence_settings
from bertlib.tokenizer.sequences import TOKEN_FEATURES

_MAX_BYTES = 2**31  # of one protocol buffer
# A processor without VNNI overflows on sums of full 8-bit products, and an export may meet one.
_WEIGHT_LEVELS = 63
_SERVED_FLAGS = ("doc_stride", "max_query_length", "n_best_size", "null_score_diff_threshold")


def export(source: Source, folder: str, settings: Any) -> str:
    from bertlib.inference import conversion, quantization

    size = 4 * sum(math.prod(weight.shape) for weight in source.weights.values())
    if size >= _MAX_BYTES:
        raise UserError(
            f"{source.name} has {size / 2**30:.1f} GiB of weights, and one ONNX file holds less "
            "than 2 GiB. Use --format=saved_model."
        )
    specs = dict(zip(TOKEN_FEATURES, ID_SPECS, strict=True))
    model = conversion.convert(source.model, lambda ids: source.outputs(**ids), specs)
    for value in (*model.graph.input, *model.graph.output):
        dimensions = value.type.tensor_type.shape.dim
        dimensions[0].dim_param = "batch"
        if value.name in TOKEN_FEATURES or "L" in source.head.outputs[value.name]:
            dimensions[1].dim_param = "length"
    with files.atomic_write(path := os.path.join(folder, MODEL_NAME)) as file:
        file.write(model.SerializeToString())
    verdict = f"In ONNX Runtime it is within {source.check(engines.load(path)):.1g} of the model"
    if settings.int8:
        samples = [dict(inputs) for inputs, _ in source.samples]  # random, without a tokenizer
        if source.tokenizer:
            limits = source.max_seq_length, source.model.config.segment_count()
            samples = calibration.batches(settings, source.tokenizer, *limits)
        agreement = quantization.quantize(path, path, samples, _WEIGHT_LEVELS, ONNXRUNTIME)
        verdict += f" in float32. {agreement}"
    if source.tokenizer:
        source.tokenizer.stored.write(folder, source.tokenizer.do_lower_case)
    if source.head.name == "encoder":
        sentence_settings.copy(source.found, folder)
    return f"{verdict}."


def serving_facts(source: Source, given_length: int | None) -> dict[str, Any]:
    """What `Predictor` reads in the manifest. The graph serves its own head's task alone."""
    model = Description.of(Heads([source.model], {}))
    longest = model.longest if model.longest < math.inf else None  # JSON has no infinity
    flags = {name: source.metadata.trained_with(name) for name in _SERVED_FLAGS}
    flags["max_seq_length"] = given_length or source.metadata.trained_with("max_seq_length")
    own = {"tasks": dict(list(model.tasks.items())[:1]), "longest": longest}
    return {"description": vars(model) | own, "flags": flags}
