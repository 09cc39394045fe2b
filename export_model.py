"""Exports a model for TensorFlow Serving, transformers or ONNX Runtime, or as its weights alone.

python export_model.py --init_checkpoint=mrpc --format=saved_model --output_dir=serving/1
python export_model.py --init_checkpoint=mrpc --format=onnx --int8 --output_dir=mrpc-onnx
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import tokenization
from bertlib import command, console
from bertlib.errors import UserError, require_extra
from bertlib.export import destination, huggingface, onnx, saved_model
from bertlib.export.source import Source, failed_check
from bertlib.frameworks import tf
from bertlib.inference import engines
from bertlib.models import loading, model_folder, weights
from bertlib.models.choice import FinishedModelSettings, ModelChoice, ModelSettings, length_limit
from bertlib.models.metadata import ModelMetadata
from bertlib.nn.pretrained import (
    NEXT_SENTENCE,
)
from bertlib.settings import require, setting
from bertlib.tasks.embedding import sentence_settings

__all__ = ["FORMATS", "Settings", "main"]

FORMATS = ["saved_model", "huggingface", "onnx", "checkpoint"]
_TIED_COPY = "cls/predictions/decoder/kernel"  # of the word embeddings, in some Hugging Face files
_ELECTRAS_TRAINING = ("generator/", "generator_predictions/", "discriminator_predictions/")


class Settings(FinishedModelSettings):
    format: str | None = setting(None, "What to write.", choices=FORMATS)
    output_dir: str | None = setting(None, "The folder to create.")
    head: str | None = setting(
        None, "By default, the model's own.", choices=sorted(loading.HEADS.keys() - {"translation"})
    )
    int8: bool = setting(False, "With --format=onnx, compute in 8 bits.")
    calibration_file: str | None = setting(
        None, "With --int8, texts like those to come, one a line."
    )
    overwrite: bool = setting(False, "Replace an earlier export in --output_dir.")


def _load(choice: ModelChoice, head: str | None, max_seq_length: int | None) -> Source:
    found = choice.require_initial()
    tokenizer, lower_case = None, choice.stated_casing()
    if choice.stored:
        lower_case = choice.casing()
        tokenizer = tokenization.from_stored(choice.stored, lower_case)
    length = length_limit(
        choice.config, max_seq_length, found.metadata.trained_with("max_seq_length")
    )
    available = {
        cls.HEAD.name: cls for cls in [*loading.heads_of(found), loading.head_class("encoder")]
    }
    own = next(iter(available))
    if head not in (None, *available):
        raise UserError(
            f"{found.name} has no {head} head. Give as --head one of {', '.join(available)}."
        )
    if head not in (None, own):  # the stored task and labels are those of the model's own head
        base_model = found.metadata.base_model
        found = dataclasses.replace(found, metadata=ModelMetadata(base_model=base_model))
    loaded = loading.load_model(found, available[head or own], choice.config, dtype="float32")
    tensors = _stored_variables(loaded)
    other_heads = {} if head else _other_heads(loaded.stored, tensors)
    metadata = dataclasses.replace(found.metadata.after_folding(), do_lower_case=lower_case)
    metadata.thresholds = getattr(loaded.model, "thresholds", None)  # the weights have the rest
    return Source(found, loaded.model, tensors, other_heads, metadata, tokenizer, length)


def _stored_variables(loaded: loading.Loaded) -> dict[str, Any]:
    """Random variables must never be exported. A part that the head can do without is left out."""
    head, stored, variables = loaded.model.HEAD, loaded.stored, loaded.model.named_weights()
    missing = [name for name in variables if name not in stored.shapes or name in loaded.replaced]
    if needed := [name for name in missing if not name.startswith(head.optional_weights)]:
        raise UserError(
            f"{stored.path} lacks {', '.join(needed)}, which its {head.name} head needs. "
            "Train the head first, or give --head=encoder."
        )
    absent = head.optional_weights
    while absent and not any(name.startswith(absent[0]) for name in missing):
        absent = absent[1:]
    variables = {name: value for name, value in variables.items() if not name.startswith(absent)}
    for name, variable in variables.items():
        if not np.isfinite(variable.numpy()).all():
            raise UserError(
                f"{stored.path}: {name} holds NaN or infinity, as after training has diverged. "
                "Export an earlier checkpoint."
            )
    return variables


def _other_heads(stored: weights.Weights, loaded: dict[str, Any]) -> dict[str, np.ndarray]:
    """The variables of the model's further heads. Refuses to drop an unknown layer unasked."""
    rest = [name for name in stored.model_names() if name not in (*loaded, _TIED_COPY)]
    rest = [name for name in rest if name.rpartition("/")[0] not in stored.shapes]  # no moments
    rest = [name for name in rest if not name.startswith(_ELECTRAS_TRAINING)]
    heads = (cls.HEAD for cls in map(loading.head_class, loading.HEADS) if cls.is_in(stored))
    starts = (NEXT_SENTENCE, *(start for head in heads for start in head.weights))
    known = [name for name in rest if name.startswith(starts)]
    unknown = [name for name in rest if name not in known and name.endswith(("kernel", "weights"))]
    if unknown:
        raise UserError(
            f"{stored.path} has layers that no export can represent: {weights.summarize(unknown)}. "
            "To leave them out, name the part to export with --head, such as --head=encoder."
        )
    return {name: stored.read(name) for name in known}


def _write_checkpoint(source: Source, folder: str) -> str:
    tensors = source.weights | source.other_heads
    config = source.model.config.to_dict()
    model_folder.save(
        folder, tensors, config, source.tokenizer and source.tokenizer.stored, source.metadata
    )
    sentence_settings.copy(source.found, folder)
    return _read_back(source, folder)


def _write_huggingface(source: Source, folder: str) -> str:
    huggingface.export(source, folder)
    verdict = _read_back(source, folder)
    difference = huggingface.check_in_transformers(source, folder)
    if difference is None:
        return f"{verdict} It was not run in transformers, which needs that package and PyTorch."
    return f"In transformers it is within {difference:.1g} of the model."


def _read_back(source: Source, folder: str) -> str:
    """Checks a folder that this project can load itself."""
    choice = ModelChoice(ModelSettings(init_checkpoint=folder))
    copy = _load(choice, source.head.name, None)
    for name, variable in copy.weights.items():
        if not np.array_equal(variable.numpy(), source.weights[name].numpy()):
            raise failed_check(f"{name} has changed")
    return f"Loaded again, it is within {source.check(copy.run):.1g} of the model."


def _description(source: Source, settings: Settings) -> dict[str, Any]:
    """What a program needs to prepare the export's inputs and to name its outputs."""
    facts = onnx.serving_facts(source, settings.max_seq_length) if settings.format == "onnx" else {}
    return (
        source.model.head_record()
        | facts
        | {
            "format": settings.format,
            "head": source.head.name,
            "base_model": source.metadata.base_model,
            "int8": settings.int8,
            "do_lower_case": source.metadata.do_lower_case,
            "max_seq_length": source.max_seq_length,
        }
    )


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """A GPU's TF32 keeps 10 bits of a factor, and so would fail the check of a sound export."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


def _run(settings: Settings) -> None:
    _, format_name, output_dir = require(settings, "init_checkpoint", "format", "output_dir")
    if settings.int8 and settings.format != "onnx":
        raise UserError(
            f"--format={settings.format} has no int8. Give --format=onnx, or drop --int8."
        )
    if settings.format == "onnx":
        require_extra("--format=onnx", "onnx", *engines.CONVERTERS)
    if settings.calibration_file and not settings.int8:
        raise UserError("--calibration_file serves int8 alone. Give --int8 too.")
    output = destination.ExportFolder(output_dir, settings.overwrite)
    choice = ModelChoice(settings)
    stored = choice.require_initial().weight_paths
    data_files = [prefix + weights.DATA_SUFFIX for prefix in stored]
    output.require_apart([*stored, *data_files, *choice.model_files()])
    source = _load(choice, settings.head, settings.max_seq_length)
    for name in ("long_texts", "crf") if settings.format != "checkpoint" else ():
        if getattr(source.metadata, name):
            console.warn(f"--{name} is no part of the graph. Outside this project, it is ignored.")
    writers: dict[str, Callable[[Source, str], str]] = {
        "saved_model": saved_model.export,
        "huggingface": _write_huggingface,
        "onnx": functools.partial(onnx.export, settings=settings),
        "checkpoint": _write_checkpoint,
    }
    with output.draft() as folder, _without_tf32():
        verdict = writers[format_name](source, folder)
        destination.write_manifest(folder, _description(source, settings))
        megabytes = destination.size_of(folder) / 1e6
    console.say(
        f"Wrote the {source.head.name} model to {settings.output_dir} ({megabytes:.1f} MB)."
    )
    console.say(verdict)


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, Settings, _run, argv)


if __name__ == "__main__":
    main()
