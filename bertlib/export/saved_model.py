"""Writes a SavedModel with signatures for ids and for raw strings, in core TensorFlow ops."""

import glob
from collections.abc import Callable
from typing import Any

import numpy as np

from bertlib import console
from bertlib.errors import UserError
from bertlib.export.source import ID_SPECS, Arrays, Source, compare
from bertlib.frameworks import tf
from bertlib.tokenizer.sequences import Sequences

_SAMPLE_PAIRS = [
    ("The café's doors opened at 9:30.", "Nobody came."),
    ("ΟΔΟΣ 東京 한글 un\xadwrap\0ped", ""),
    ("", "x" * 201),
    ("one more " * 20, "and another " * 30),
]


def export(source: Source, folder: str) -> str:
    if glob.has_magic(folder):
        raise UserError(
            "--output_dir: TensorFlow cannot load a SavedModel whose path has *, ? or [ in it. "
            "Choose another path."
        )
    signatures = {"serving_default": _traced(source.outputs, ID_SPECS)}
    if source.tokenizer is None:
        console.warn(f"{source.name} has no vocabulary: for raw strings, give --vocab_file.")
    else:
        try:
            tokenizer = source.tokenizer.graph_tokenizer()
        except UserError as error:
            console.warn(
                f"{error} This SavedModel takes ids alone. Make them with its tokenizer, whose "
                "files lie beside it."
            )
            source.tokenizer.stored.write(folder, source.tokenizer.do_lower_case)
        else:
            signatures |= _text_signatures(source, tokenizer, signatures["serving_default"])
    # Only the variables are tracked. Saving the Keras model too would store each of them twice.
    module = tf.Module()
    module.weights = list(signatures["serving_default"].variables)
    try:
        tf.saved_model.save(module, folder, signatures)
    except tf.errors.OpError as error:
        raise OSError(error.message) from error
    return f"Loaded again, it is within {_check(source, folder):.1g} of the model."


def _traced(function: Callable, specs: list[tf.TensorSpec]) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def _text_signatures(source: Source, tokenizer: Any, from_ids: Callable) -> dict[str, Any]:
    def from_pair(text_a: tf.Tensor, text_b: tf.Tensor | None) -> dict[str, tf.Tensor]:
        inputs = tokenizer.pack(text_a, text_b, source.max_seq_length, pad_to_longest=True)
        return from_ids(**inputs) | _shown(source, inputs)

    def from_text(text: tf.Tensor) -> dict[str, tf.Tensor]:
        return from_pair(text, None)

    def strings(*names: str) -> list[tf.TensorSpec]:
        return [tf.TensorSpec([None], tf.string, name) for name in names]

    signatures = {}
    if not source.head.needs_pairs:
        signatures["text"] = _traced(from_text, strings("text"))
    if source.model.config.segment_count() > 1 or not source.tokenizer.style.has_segments:
        signatures["text_pair"] = _traced(from_pair, strings("text_a", "text_b"))
    return signatures


def _check(source: Source, folder: str) -> float:
    loaded = tf.saved_model.load(folder)

    def run(signature: str, inputs: Arrays) -> Arrays:
        tensors = {name: tf.constant(values) for name, values in inputs.items()}
        return {name: out.numpy() for name, out in loaded.signatures[signature](**tensors).items()}

    differences = [source.check(lambda inputs: run("serving_default", inputs))]
    first, second = np.array(_SAMPLE_PAIRS, object).T
    if "text" in loaded.signatures:
        expected = _expected(source, [(text, None) for text in first])
        differences.append(compare(expected, run("text", {"text": first})))
    if "text_pair" in loaded.signatures:
        actual = run("text_pair", {"text_a": first, "text_b": second})
        differences.append(compare(_expected(source, _SAMPLE_PAIRS), actual))
    return max(differences)


def _expected(source: Source, pairs: list) -> Arrays:
    """The model's outputs behind the plain tokenizer."""
    sequences = Sequences.from_texts(pairs, source.tokenizer, source.max_seq_length)
    padded = sequences.batch(np.arange(len(pairs)))
    inputs = {name: values[:, : sequences.lengths.max()] for name, values in padded.items()}
    return source.run(inputs) | _shown(source, inputs)


def _shown(source: Source, inputs: dict[str, Any]) -> dict[str, Any]:
    """An output for each position means little without the tokens there."""
    return inputs if any("L" in axes for axes in source.head.outputs.values()) else {}
