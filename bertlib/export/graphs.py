"""Exports that are graphs: a SavedModel in core TensorFlow ops, and an ONNX file."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bertlib import console
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.export.source import Arrays, Source, compare
from bertlib.frameworks import tf
from bertlib.hardware import ONNXRUNTIME
from bertlib.inference import converted
from bertlib.inference.converted import MODEL_NAME
from bertlib.inference.served_model import Description
from bertlib.models import sentence_settings
from bertlib.tokenizer.interface import Tokenizer
from bertlib.tokenizer.sequences import TOKEN_FEATURES, Sequences

if TYPE_CHECKING:
    from export_model import Settings

_ID_SPECS = {name: tf.TensorSpec([None, None], tf.int32, name) for name in TOKEN_FEATURES}
_SAMPLE_PAIRS = [
    ("The café's doors opened at 9:30.", "Nobody came."),
    ("ΟΔΟΣ 東京 한글 un\xadwrap\0ped", ""),
    ("", "x" * 201),
    ("one more " * 20, "and another " * 30),
]
_MAX_ONNX_BYTES = 2**31  # of one protocol buffer
# A processor without VNNI overflows on sums of full 8-bit products, and an export may meet one.
_WEIGHT_LEVELS = 63
_SERVED_FLAGS = ("doc_stride", "max_query_length", "n_best_size", "null_score_diff_threshold")


def write_saved_model(source: Source, folder: str) -> str:
    """Writes signatures for ids and, if the tokenizer can run in a graph, for raw strings.

    Gives the result of its check, in words.
    """
    from_ids = _traced(source.outputs, list(_ID_SPECS.values()))
    signatures = {"serving_default": from_ids}
    if source.tokenizer is None:
        console.warn(f"{source.stored.name} has no vocabulary: for raw strings, give --vocab_file.")
    else:
        signatures |= _text_signatures(source, source.tokenizer, from_ids, folder)
    # Only the variables are tracked. Saving the Keras model too would store each of them twice.
    module = tf.Module()
    module.weights = list(from_ids.variables)
    try:
        tf.saved_model.save(module, folder, signatures)
    except tf.errors.OpError as error:
        raise OSError(error.message) from error
    return f"Loaded again, it is within {_check_saved_model(source, folder):.1g} of the model."


def _traced(function: Callable, specs: list[tf.TensorSpec]) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def _text_signatures(
    source: Source, tokenizer: Tokenizer, from_ids: Callable, folder: str
) -> dict[str, Any]:
    """A tokenizer that cannot run in a graph gives none, and is written into the folder."""
    try:
        in_graph = tokenizer.graph_tokenizer()
    except UserError as error:
        console.warn(
            f"{error} This SavedModel takes ids alone. Make them with its tokenizer, whose "
            "files lie beside it."
        )
        tokenizer.stored.write(folder, tokenizer.do_lower_case)
        return {}

    def from_pair(text_a: tf.Tensor, text_b: tf.Tensor | None) -> dict[str, tf.Tensor]:
        inputs = in_graph.pack(text_a, text_b, source.max_seq_length, pad_to_longest=True)
        return from_ids(**inputs) | _shown_inputs(source, inputs)

    def from_text(text: tf.Tensor) -> dict[str, tf.Tensor]:
        return from_pair(text, None)

    def strings(*names: str) -> list[tf.TensorSpec]:
        return [tf.TensorSpec([None], tf.string, name) for name in names]

    signatures = {}
    if not source.head.needs_pairs:
        signatures["text"] = _traced(from_text, strings("text"))
    if source.model.config.segment_count() > 1 or not tokenizer.style.has_segments:
        signatures["text_pair"] = _traced(from_pair, strings("text_a", "text_b"))
    return signatures


def _shown_inputs(source: Source, inputs: dict[str, Any]) -> dict[str, Any]:
    """An output for each position means little without the tokens there."""
    return inputs if any("L" in axes for axes in source.head.outputs.values()) else {}


def _check_saved_model(source: Source, folder: str) -> float:
    loaded = tf.saved_model.load(folder)

    def run(signature: str, inputs: Mapping[str, Any]) -> Arrays:
        tensors = {name: tf.constant(values) for name, values in inputs.items()}
        return {name: out.numpy() for name, out in loaded.signatures[signature](**tensors).items()}

    differences = [source.check(lambda inputs: run("serving_default", inputs))]
    first = [pair[0] for pair in _SAMPLE_PAIRS]
    second = [pair[1] for pair in _SAMPLE_PAIRS]
    if source.tokenizer and "text" in loaded.signatures:
        expected = _outputs_of_texts(source, source.tokenizer, [(text, None) for text in first])
        differences.append(compare(expected, run("text", {"text": first})))
    if source.tokenizer and "text_pair" in loaded.signatures:
        expected = _outputs_of_texts(source, source.tokenizer, _SAMPLE_PAIRS)
        differences.append(compare(expected, run("text_pair", {"text_a": first, "text_b": second})))
    return max(differences)


def _outputs_of_texts(
    source: Source, tokenizer: Tokenizer, pairs: Sequence[tuple[str, str | None]]
) -> Arrays:
    """The model's outputs behind the plain tokenizer."""
    sequences = Sequences.from_texts(pairs, tokenizer, source.max_seq_length)
    padded = sequences.batch(np.arange(len(pairs)))
    inputs = {name: values[:, : sequences.lengths.max()] for name, values in padded.items()}
    return source.run(inputs) | _shown_inputs(source, inputs)


def write_onnx(source: Source, folder: str, settings: "Settings") -> str:
    """Writes model.onnx, for batches of any size and length, in float32 or in int8.

    Gives the result of its check, in words.
    """
    from bertlib.inference import conversion, quantization

    size = 4 * sum(math.prod(weight.shape) for weight in source.weights.values())
    if size >= _MAX_ONNX_BYTES:
        raise UserError(
            f"{source.stored.name} has {size / 2**30:.1f} GiB of weights, and one ONNX file holds "
            "less than 2 GiB. Use --format=saved_model."
        )
    model = conversion.convert(source.model, lambda ids: source.outputs(**ids), _ID_SPECS)
    for value in (*model.graph.input, *model.graph.output):
        dimensions = value.type.tensor_type.shape.dim
        dimensions[0].dim_param = "batch"
        if value.name in TOKEN_FEATURES or "L" in source.head.outputs[value.name]:
            dimensions[1].dim_param = "length"
    path = os.path.join(folder, MODEL_NAME)
    with files.atomic_write(path) as file:
        file.write(model.SerializeToString())
    verdict = (
        f"In ONNX Runtime it is within {source.check(converted.load_onnx(path)):.1g} of the model"
    )

    if settings.int8:
        samples = [dict(inputs) for inputs, _ in source.samples]  # random, without a tokenizer
        if source.tokenizer:
            segments = source.model.config.segment_count()
            samples = converted.calibration_batches(
                settings, source.tokenizer, source.max_seq_length, segments
            )
        agreement = quantization.quantize(path, path, samples, _WEIGHT_LEVELS, ONNXRUNTIME)
        verdict += f" in float32. {agreement}"
    if source.tokenizer:
        source.tokenizer.stored.write(folder, source.tokenizer.do_lower_case)
    if source.head.name == "encoder":
        sentence_settings.copy(source.stored, folder)
    return f"{verdict}."


def serving_facts(source: Source, given_length: int | None) -> dict[str, Any]:
    """What `Predictor` reads in the manifest. The graph serves its own head's task alone."""
    model = Description.of([source.model])
    longest = model.longest if model.longest < math.inf else None  # JSON has no infinity
    flags = {name: source.stored.metadata.trained_with(name) for name in _SERVED_FLAGS}
    flags["max_seq_length"] = given_length or source.stored.metadata.trained_with("max_seq_length")
    own = {"tasks": dict(list(model.tasks.items())[:1]), "longest": longest}
    return {"description": vars(model) | own, "flags": flags}
