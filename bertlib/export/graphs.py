"""Exports that are graphs: a SavedModel in core TensorFlow ops, and an ONNX file."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bertlib import console, hardware
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.evaluation.entities import Scheme
from bertlib.export.source import Arrays, Source, compare
from bertlib.frameworks import tf
from bertlib.hardware import ONNXRUNTIME, EngineSettings
from bertlib.inference import converted
from bertlib.inference.converted import MODEL_NAME
from bertlib.inference.served_model import Description
from bertlib.tasks.classification.long_texts import HEAD_TAIL, SHARE_OF_LARGEST, EncodedTexts
from bertlib.tokenizer.interface import Tokenizer
from bertlib.tokenizer.sequences import TOKEN_FEATURES, Pair

_ID_SPECS = {name: tf.TensorSpec([None, None], tf.int32, name) for name in TOKEN_FEATURES}
_SAMPLE_PAIRS = [
    ("The café's doors opened at 9:30.", "Nobody came."),
    ("ΟΔΟΣ 東京 한글 un\xadwrap\0ped", ""),
    ("", "x" * 201),
]
_BARRED = -1e9  # the score of a tag that may not follow another
_MAX_ONNX_BYTES = 2**31  # of one protocol buffer
# A processor without VNNI overflows on sums of full 8-bit products, and an export may meet one.
_WEIGHT_LEVELS = 63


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
    if source.long_texts and len(signatures) == 1:
        console.warn(
            f"The model reads a text of over {source.max_seq_length} tokens as --long_texts="
            f"{source.long_texts}, which a graph of ids leaves to you. To have that done, give "
            "--format=onnx and serve it with run_server.py."
        )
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

    def from_pair(text_a: tf.Tensor, text_b: tf.Tensor) -> dict[str, tf.Tensor]:
        if source.sentence:
            text_a = source.sentence.prompt + text_a
            if source.sentence.lower_case:
                text_a = tf.strings.lower(text_a, "utf-8")
                text_b = tf.strings.lower(text_b, "utf-8")
        ids = in_graph.encode(tf.reshape(tf.stack([text_a, text_b], axis=1), [-1]))
        if source.long_texts:
            rows, text_of_row = _cut_long_texts(ids, source, tokenizer)
            inputs = in_graph.frame(rows, source.max_seq_length, pad_to_longest=True)
            return _pool_windows(from_ids(**inputs), text_of_row, source)
        inputs = in_graph.frame(ids, source.max_seq_length, pad_to_longest=True)
        outputs = from_ids(**inputs) | _shown_inputs(source, inputs)
        if "transitions" in outputs:
            outputs |= _crf_outputs(outputs, source, tokenizer)
        return outputs

    def from_text(text: tf.Tensor) -> dict[str, tf.Tensor]:
        return from_pair(text, tf.zeros_like(text))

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


def _cut_long_texts(
    ids: tf.RaggedTensor, source: Source, tokenizer: Tokenizer
) -> tuple[tf.RaggedTensor, tf.Tensor]:
    """The cutting of `EncodedTexts`, in a graph. The rows of `ids` are texts A and B in turn.

    Gives rows in the same order, and for each pair of them the number of the text it is from.
    """
    starts = tf.reshape(ids.row_starts(), [-1, 2])  # [B, 2]
    lengths = tf.reshape(ids.row_lengths(), [-1, 2])
    length_a, length_b = tf.unstack(lengths, axis=1)
    special = tf.where(length_b > 0, tokenizer.special_count(True), tokenizer.special_count(False))
    room = source.max_seq_length - tf.cast(special, tf.int64)
    texts = tf.range(tf.size(room))

    def places(first: tf.Tensor, count: tf.Tensor) -> tf.RaggedTensor:
        return tf.ragged.range(tf.reshape(first, [-1]), tf.reshape(first + count, [-1]))

    if source.long_texts == HEAD_TAIL:
        kept_a = tf.minimum(length_a, tf.maximum(room - length_b, (room + 1) // 2))
        kept = tf.stack([kept_a, tf.minimum(length_b, room - kept_a)], axis=1)
        tail = kept - kept // 4
        both = tf.concat([places(starts, kept // 4), places(starts + lengths - tail, tail)], axis=1)
        return tf.gather(ids.values, both), texts

    # The longer text is cut into windows, and the start of the shorter stands beside each.
    beside = tf.minimum(tf.minimum(length_a, length_b), room // 2)
    size = tf.maximum(room - beside, 1)
    last = tf.maximum(tf.maximum(length_a, length_b) - size, 0)
    counts = tf.minimum(-(-last // (size - size // 4)) + 1, source.model.max_windows)
    text_of_row = tf.repeat(texts, counts)

    def by_row(values: tf.Tensor) -> tf.Tensor:
        return tf.gather(values, text_of_row)

    numbers = tf.cast(tf.ragged.range(counts).values, tf.float64)
    offsets = tf.cast(tf.round(numbers * by_row(last / tf.maximum(counts - 1, 1))), tf.int64)
    is_longer = tf.stack([length_a >= length_b, length_a < length_b], axis=1)
    kept = tf.where(is_longer, tf.minimum(lengths, size[:, None]), beside[:, None])
    firsts = by_row(starts) + offsets[:, None] * tf.cast(by_row(is_longer), tf.int64)
    return tf.gather(ids.values, places(firsts, by_row(kept))), text_of_row


def _pool_windows(
    outputs: dict[str, tf.Tensor], text_of_row: tf.Tensor, source: Source
) -> dict[str, tf.Tensor]:
    """A classifier's outputs for whole texts, from those for their windows."""
    mean = tf.math.segment_mean(outputs["logits"], text_of_row)
    largest = tf.math.segment_max(outputs["logits"], text_of_row)
    pooled = {"logits": mean + SHARE_OF_LARGEST[source.model.problem_type] * (largest - mean)}
    if "probabilities" in outputs:
        pooled["probabilities"] = source.model.scores(pooled["logits"])
    if "labels" in outputs:
        applies = pooled["probabilities"] > tf.constant(list(source.model.thresholds))
        pooled["labels"] = tf.cast(applies, tf.int32)
    return pooled


def _crf_outputs(
    outputs: dict[str, tf.Tensor], source: Source, tokenizer: Tokenizer
) -> dict[str, tf.Tensor]:
    """The likeliest valid `labels` [B, L], and `probabilities` [B, L, C] among valid taggings.

    They stand at each word's first piece. Elsewhere the label is -1 and the probabilities are 0.
    """
    starts_word = np.zeros(source.model.config.vocab_size, bool)
    for index, token in tokenizer.inv_vocab.items():
        if token and token not in (tokenizer.special.cls, tokenizer.special.sep):
            starts_word[index] = not tokenizer.continues_word(token)
    is_word = tf.gather(starts_word, outputs["input_ids"]) & (outputs["input_mask"] > 0)

    labels = source.model.labels or [str(index) for index in range(source.model.num_labels)]
    may_follow = Scheme(labels).may_follow
    edges = [None, *labels]  # None stands before and after a text
    barred = _BARRED * ~np.array([[may_follow(a, b) for b in edges] for a in edges])
    steps = tf.cast(outputs["transitions"], tf.float64) + barred[1:, 1:]  # [B, from, to]
    logits = tf.transpose(tf.cast(outputs["logits"], tf.float64), [1, 0, 2])  # [L, B, C]
    words = (logits, tf.transpose(is_word)[:, :, None])

    def reaching(combine: Callable, steps: tf.Tensor, edge: np.ndarray, reverse: bool) -> tf.Tensor:
        """[L, B, C]: the combined scores of the paths from one end up to each tag of a word."""

        def add_word(state: Sequence[tf.Tensor], word: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
            _, before = state
            own, counts = word
            after = combine((before + own)[:, :, None] + steps, axis=1)
            return before, tf.where(counts, after, before)

        start = tf.zeros_like(logits[0]) + edge
        return tf.scan(add_word, words, (start, start), reverse=reverse)[0]

    def through(combine: Callable) -> tf.Tensor:
        ahead = reaching(combine, steps, barred[0, 1:], reverse=False)
        behind = reaching(combine, tf.linalg.matrix_transpose(steps), barred[1:, 0], reverse=True)
        return tf.transpose(ahead + logits + behind, [1, 0, 2])

    best = tf.argmax(through(tf.reduce_max), axis=2, output_type=tf.int32)
    probabilities = tf.cast(tf.nn.softmax(through(tf.reduce_logsumexp)), tf.float32)
    return {
        "labels": tf.where(is_word, best, -1),
        "probabilities": tf.where(is_word[:, :, None], probabilities, 0.0),
    }


def _check_saved_model(source: Source, folder: str) -> float:
    loaded = tf.saved_model.load(folder)

    def run(signature: str, inputs: Mapping[str, Any]) -> Arrays:
        tensors = {name: tf.constant(values) for name, values in inputs.items()}
        return {name: out.numpy() for name, out in loaded.signatures[signature](**tensors).items()}

    differences = [source.check(lambda inputs: run("serving_default", inputs))]
    counting = " ".join(map(str, range(source.max_seq_length + 9)))  # too long for one row
    pairs = [*_SAMPLE_PAIRS, (counting, "one more " * 20)]
    first = [pair[0] for pair in pairs]
    second = [pair[1] for pair in pairs]
    if source.tokenizer and "text" in loaded.signatures:
        expected = _outputs_of_texts(source, source.tokenizer, [(text, "") for text in first])
        differences.append(compare(expected, run("text", {"text": first})))
    if source.tokenizer and "text_pair" in loaded.signatures:
        expected = _outputs_of_texts(source, source.tokenizer, pairs)
        differences.append(compare(expected, run("text_pair", {"text_a": first, "text_b": second})))
    return max(differences)


def _outputs_of_texts(source: Source, tokenizer: Tokenizer, pairs: list[Pair]) -> Arrays:
    """The model's outputs behind the plain tokenizer."""
    if source.sentence:
        pairs = [source.sentence.prepare(pair) for pair in pairs]
    record = source.model.head_record()
    cutting = {key: record[key] for key in ("long_texts", "max_windows") if key in record}
    texts = EncodedTexts(pairs, tokenizer, source.max_seq_length, **cutting)
    padded = texts.sequences.batch(np.arange(len(texts.sequences)))
    inputs = {name: values[:, : texts.sequences.lengths.max()] for name, values in padded.items()}
    outputs = source.run(inputs)
    if source.long_texts:
        return {"logits": texts.pooled(outputs["logits"], source.model.problem_type)}
    return outputs | _shown_inputs(source, inputs)


def write_onnx(source: Source, folder: str, int8: bool, calibration_file: str | None) -> str:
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
        if value.name in TOKEN_FEATURES or "L" in source.head.outputs.get(value.name, ""):
            dimensions[1].dim_param = "length"
    path = os.path.join(folder, MODEL_NAME)
    with files.atomic_write(path) as file:
        file.write(model.SerializeToString())
    verdict = (
        f"In ONNX Runtime it is within {source.check(hardware.load_onnx(path)):.1g} of the model"
    )

    if int8:
        samples = [dict(inputs) for inputs, _ in source.samples]  # random, without a tokenizer
        if source.tokenizer:
            settings = EngineSettings(calibration_file=calibration_file)
            segments = source.model.config.segment_count()
            samples = converted.calibration_batches(
                settings, source.tokenizer, source.max_seq_length, segments
            )
        agreement = quantization.quantize(path, path, samples, _WEIGHT_LEVELS, ONNXRUNTIME)
        verdict += f" in float32. {agreement}"
    if source.tokenizer:
        source.tokenizer.stored.write(folder, source.tokenizer.do_lower_case)
    source.copy_sentence_files(folder)
    return f"{verdict}."


def serving_facts(source: Source) -> dict[str, Any]:
    """What `Predictor` reads in the manifest. The graph serves its own head's task alone."""
    model = Description.of([source.model])
    longest = model.longest if model.longest < math.inf else None  # JSON has no infinity
    own = {"tasks": dict(list(model.tasks.items())[:1]), "longest": longest}
    return {
        "description": vars(model) | own,
        "flags": source.stored.metadata.flags_of_use(),
        "reads_pairs": source.reads_pairs,
    }
