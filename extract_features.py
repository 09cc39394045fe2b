"""Writes what BERT computes for each line of a text file. A line is a text, or "A ||| B".

Each token's vectors, as JSON Lines:
  python extract_features.py --init_checkpoint=google-bert/bert-base-uncased \\
      --input_file=texts.txt --output_file=features.jsonl --layers=-1,-2
One vector for each line, as a NumPy matrix:
  python extract_features.py --init_checkpoint=google-bert/bert-base-uncased \\
      --input_file=texts.txt --output_file=vectors.npy --pooling=mean
The word embedding table, and table.vocab.txt:
  python extract_features.py --init_checkpoint=google-bert/bert-base-uncased \\
      --embedding_table_file=table.npy
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

import modeling
import tokenization
from bertlib import command, console
from bertlib.data import files, output_files, table_files, text_files
from bertlib.errors import UserError, quoted
from bertlib.hardware import EngineSettings
from bertlib.inference import batching, converted, text_input
from bertlib.inference.forward import Forward
from bertlib.models.choice import LengthSettings, ModelChoice, length_limit
from bertlib.models.loading import load_model
from bertlib.models.sentence_settings import POOLINGS
from bertlib.nn import devices
from bertlib.settings import EncodingSettings, require, setting
from bertlib.tasks.embedding.predicting import require_trained_pooler, text_vectors, token_vectors
from bertlib.tf1 import scopes
from bertlib.tokenizer.sequences import Sequences, split_pair, split_pair_as_original

_DECIMALS = 6
_DEFAULT_LAYERS = (-1, -2, -3, -4)


class Settings(LengthSettings, devices.DeviceSettings, EngineSettings, EncodingSettings):
    input_file: str | None = setting(None, "A text or 'A ||| B' a line; - for standard input.")
    output_file: str | None = setting(
        None, "JSON Lines, or .npy with --pooling; - for standard output."
    )
    layers: str | None = setting(
        None,
        "Layers to write, with commas between: 0 is the first, -1 the last. By default "
        "-1,-2,-3,-4, and with --pooling -1.",
    )
    pooling: str | None = setting(None, f"One vector a line: {', '.join(POOLINGS)}.")
    embedding_table_file: str | None = setting(None, "Write the word embeddings to this .npy file.")
    batch_size: int = setting(32, "Full-length lines computed at once.")
    use_one_hot_embeddings: bool = setting(False, "Accepted for old scripts, and without effect.")


@dataclasses.dataclass(eq=False)
class InputExample:
    """A line of the input: its number from 0, and one text or two."""

    unique_id: int
    text_a: str
    text_b: str | None


@dataclasses.dataclass(eq=False)
class InputFeatures:
    """An example as the model reads it. The three lists of numbers are padded, and `tokens` not."""

    unique_id: int
    tokens: list[str]
    input_ids: list[int]
    input_mask: list[int]
    input_type_ids: list[int]


def input_fn_builder(features: Sequence[InputFeatures], seq_length: int) -> scopes.InputFn:
    """Gives a function from `params` to a data set of these features, in its "batch_size"."""
    return scopes.input_fn(
        lambda: scopes.rows_of(
            features, "input_ids", "input_mask", "input_type_ids", unique_ids="unique_id"
        ),
        is_training=False,
        drop_remainder=False,
    )


def convert_examples_to_features(
    examples: Sequence[InputExample], seq_length: int, tokenizer: tokenization.Tokenizer
) -> list[InputFeatures]:
    """Tokenizes each example as [CLS] A [SEP] or [CLS] A [SEP] B [SEP], in `seq_length` ids."""
    rows = Sequences.from_texts(((e.text_a, e.text_b) for e in examples), tokenizer, seq_length)
    batch = rows.batch(np.arange(len(rows)))
    return [
        InputFeatures(
            unique_id=example.unique_id,
            tokens=tokenizer.convert_ids_to_tokens(rows[row]),
            input_ids=batch["input_ids"][row].tolist(),
            input_mask=batch["input_mask"][row].tolist(),
            input_type_ids=batch["segment_ids"][row].tolist(),
        )
        for row, example in enumerate(examples)
    ]


def read_examples(input_file: files.Path) -> list[InputExample]:
    """Reads a whole file, with an example for each line. The script itself streams its input."""
    pairs = map(split_pair_as_original, text_files.read_lines(input_file))
    return [InputExample(number, a, b or None) for number, (a, b) in enumerate(pairs)]


def _check(settings: Settings) -> None:
    require(settings, "init_checkpoint")
    settings.check_engine()
    table = settings.embedding_table_file
    if table and not table.endswith(".npy"):
        raise UserError(f"--embedding_table_file is {table}. Give a name that ends in .npy.")
    if table and not (settings.input_file or settings.output_file or settings.pooling):
        return
    input_file, output_file = require(settings, "input_file", "output_file")
    text_files.require_input(input_file)
    poolings = ", ".join(POOLINGS)
    if settings.pooling not in (None, *POOLINGS):
        raise UserError(f"--pooling={settings.pooling} is unknown. Choose one of {poolings}.")
    if settings.pooling and not output_file.endswith(".npy"):
        raise UserError("--pooling writes a NumPy file. Give an --output_file that ends in .npy.")
    if output_file.endswith(".npy") and not settings.pooling:
        raise UserError(f"A .npy file holds one vector for each line. Give --pooling: {poolings}.")
    if settings.pooling == "pooler" and settings.layers not in (None, "-1"):
        raise UserError("The pooler reads the last layer alone. Leave out --layers.")


def _require_plain_text(path: str, first_line: str) -> None:
    """A matrix does not show that a header, or the syntax of JSON, was taken for text."""
    is_table = table_files.extension(path) in (".csv", ".tsv")
    is_column_name = is_table and first_line.strip(' "').lower() in ("text", "sentence")
    if is_column_name or text_input.is_header(first_line) or text_input.is_json(first_line):
        raise UserError(
            f"{path} begins with {quoted(first_line)}, but must hold a text on each line. For a "
            "table or JSON, use run_inference.py with --task=embed and the same --pooling."
        )


def _choose_layers(settings: Settings, count: int) -> list[int]:
    if settings.layers is None:
        return [-1] if settings.pooling else list(_DEFAULT_LAYERS[:count])
    try:
        layers = [int(part) for part in settings.layers.split(",")]
    except ValueError:
        layers = []
    if not layers or not all(-count <= index < count for index in layers):
        raise UserError(
            f"--layers={settings.layers} does not fit a model of {count} layers. Give numbers from "
            f"0 to {count - 1}, or from -1 (the last) to {-count}, with commas between them."
        )
    return layers


def _forward(
    settings: Settings,
    bert: modeling.BertModel,
    tokenizer: tokenization.Tokenizer,
    cluster: devices.Cluster,
    layers: list[int],
    length: int,
) -> batching.Model:
    """A pass that gives `vectors`: for each token, or with --pooling for each line."""
    function: Callable = token_vectors
    options: dict[str, Any] = {"layers": layers}
    if settings.pooling:
        function = text_vectors
        options["pooling"] = settings.pooling
    shapes = cluster.shapes(settings, length, bert.HEAD)
    bound = functools.partial(function, bert, **options)
    forward = Forward(bound, shapes, settings.batch_size, cluster, bert.config.segment_count())
    return converted.on_engine(forward, bert, settings, tokenizer, function, **options)


def _feature_lines(
    groups: Iterable[Sequences],
    forward: batching.Model,
    tokenizer: tokenization.Tokenizer,
    layers: list[int],
    batch_size: int,
) -> Iterator[dict]:
    """The original's JSON object for each row. They are large, so rows run in their own order."""
    line_numbers = itertools.count()
    for group in groups:
        for start in range(0, len(group), batch_size):
            rows = np.arange(start, min(start + batch_size, len(group)))
            batch = group.batch(rows, int(group.lengths[rows].max()))
            for row, vectors in zip(rows.tolist(), forward(batch)["vectors"], strict=True):
                tokens = tokenizer.convert_ids_to_tokens(group[row])
                features = []
                for token, vector in zip(tokens, vectors, strict=False):  # the rest is padding
                    # A rounded float32 would print with many more digits.
                    values = vector.astype(np.float64).round(_DECIMALS).reshape(len(layers), -1)
                    by_layer = [
                        {"index": index, "values": own}
                        for index, own in zip(layers, values.tolist(), strict=True)
                    ]
                    features.append({"token": token, "layers": by_layer})
                yield {"linex_index": next(line_numbers), "features": features}


def _tokens_path(table_path: str) -> str:
    return table_path.removesuffix(".npy") + ".vocab.txt"


def _write_embedding_table(path: str, choice: ModelChoice, bert: modeling.BertModel) -> None:
    # Some tables are padded with rows that no token has.
    tokens = choice.require_tokens().tokens[: choice.config.vocab_size]
    table = bert.get_embedding_table().numpy()[: len(tokens)]
    with output_files.open_output(path) as file:
        output_files.write_npy(file, [table], table.shape[1])
        files.write_text(_tokens_path(path), "".join(f"{token}\n" for token in tokens))
    console.say(f"Wrote {len(tokens):,} word embeddings to {path} and {_tokens_path(path)}.")


def _run(settings: Settings) -> None:
    _check(settings)
    choice = ModelChoice(settings)
    input_file, output_file = settings.input_file, settings.output_file
    table_file = settings.embedding_table_file
    output_files.require_apart(
        [output_file, table_file, table_file and _tokens_path(table_file)],
        [input_file, *choice.model_files()],
        "output_file" if output_file else "embedding_table_file",
    )

    cluster = devices.one_device(settings)
    stored = choice.require_initial()
    if settings.pooling == "pooler":
        require_trained_pooler(stored)
    with cluster.strategy.scope():
        bert = load_model(stored, modeling.BertModel, choice.config, dtype=settings.dtype).model

    if input_file and output_file:
        tokenizer = choice.tokenizer()
        layers = _choose_layers(settings, bert.config.num_hidden_layers)
        given_length = settings.max_seq_length if "max_seq_length" in settings.given else None
        length = length_limit(bert.config, given_length, settings.max_seq_length)
        forward = _forward(settings, bert, tokenizer, cluster, layers, length)
        split = split_pair if settings.pooling else split_pair_as_original
        truncated = text_files.LineCounter()
        unsplit = text_files.LineCounter()

        def groups() -> Iterator[Sequences]:
            with tqdm(unit=" lines", disable=None, leave=False) as progress:
                for lines in text_files.read(input_file, settings.encoding):
                    if settings.pooling and lines and not truncated.lines:
                        _require_plain_text(input_file, lines[0])
                    rows = Sequences.from_texts(map(split, lines), tokenizer, length)
                    unsplit.add(split(line) != split_pair(line) for line in lines)
                    truncated.add(rows.is_truncated.tolist())
                    yield rows
                    progress.update(len(rows))

        with output_files.open_output(output_file) as file:
            if settings.pooling:
                blocks = (batching.outputs_in_order(forward, rows)["vectors"] for rows in groups())
                output_files.write_npy(file, blocks, len(layers) * bert.config.hidden_size)
            else:
                lines = _feature_lines(groups(), forward, tokenizer, layers, settings.batch_size)
                output_files.write_json_lines(file, lines)
        unsplit.warn(
            "Read as one text, as the original does",
            "For a pair, write a space on each side of |||.",
        )
        truncated.warn(f"Truncated to {length} tokens", "Raise --max_seq_length, or split them.")
        console.say(f"Wrote the features of {truncated.lines:,} lines to {output_file}.")

    if table_file:
        _write_embedding_table(table_file, choice, bert)


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, Settings, _run, argv)


if __name__ == "__main__":
    main()
