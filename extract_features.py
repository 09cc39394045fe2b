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

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

import modeling
import tokenization
from bertlib import command, console
from bertlib.data import files, output_files, text_files
from bertlib.data.text_files import LineCounter
from bertlib.errors import UserError
from bertlib.hardware import TENSORFLOW, EngineSettings
from bertlib.inference import batching, converted
from bertlib.inference.forward import Forward
from bertlib.models.choice import LengthSettings, ModelChoice, length_limit
from bertlib.models.loading import load_model
from bertlib.models.sentence_settings import POOLINGS
from bertlib.nn import devices
from bertlib.settings import EncodingSettings, require, setting
from bertlib.tasks.embedding import vectors
from bertlib.tasks.embedding.original import (
    InputExample,
    InputFeatures,
    convert_examples_to_features,
    input_fn_builder,
    read_examples,
)
from bertlib.tokenizer.sequences import Sequences, split_pair

__all__ = [
    "InputExample", "InputFeatures", "Settings", "convert_examples_to_features",
    "input_fn_builder", "main", "read_examples",
]  # fmt: skip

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


def _feature_lines(
    groups: Iterable[Sequences],
    forward: batching.Model,
    tokenizer: tokenization.Tokenizer,
    layers: list[int],
    batch_size: int,
) -> Iterator[dict[str, Any]]:
    """The original's JSON object for each row. They are large, so rows run in their own order."""
    line_numbers = itertools.count()
    for group in groups:
        for rows in np.split(np.arange(len(group)), range(batch_size, len(group), batch_size)):
            batch = group.batch(rows, int(group.lengths[rows].max()))
            for row, padded in zip(rows, forward(batch)["vectors"], strict=True):
                tokens = tokenizer.convert_ids_to_tokens(group[row])
                # A rounded float32 would print with many more digits.
                values = padded[: len(tokens)].astype(np.float64).round(_DECIMALS)
                by_layer = values.reshape(len(tokens), len(layers), -1).tolist()
                features = list(map(functools.partial(_token_feature, layers), tokens, by_layer))
                yield {"linex_index": next(line_numbers), "features": features}


def _token_feature(layers: list[int], token: str, by_layer: list[list[float]]) -> dict[str, Any]:
    both = zip(layers, by_layer, strict=True)
    return {"token": token, "layers": [{"index": i, "values": values} for i, values in both]}


def _write_features(
    settings: Settings, choice: ModelChoice, bert: modeling.BertModel, cluster: devices.Cluster
) -> None:
    config, tokenizer = choice.config, choice.tokenizer()
    layers = _choose_layers(settings, config.num_hidden_layers)
    given_length = settings.max_seq_length if "max_seq_length" in settings.given else None
    length = length_limit(config, given_length, settings.max_seq_length)
    function: Any = vectors.text_vectors if settings.pooling else vectors.token_vectors
    options: Any = {"layers": layers} | ({"pooling": settings.pooling} if settings.pooling else {})
    forward: batching.Model
    if settings.engine == TENSORFLOW:
        shapes = cluster.shapes(settings, length, bert.HEAD)
        bound = functools.partial(function, bert, **options)
        forward = Forward(bound, shapes, settings.batch_size, cluster, config.segment_count())
    else:
        graph = converted.graph_of(converted.digest_of(bert), lambda: bert, function, **options)
        limits = config.segment_count(), length, settings.batch_size
        forward = converted.ConvertedForward(graph, settings, tokenizer, *limits)
    truncated = LineCounter()

    def groups() -> Iterator[Sequences]:
        with tqdm(unit=" lines", disable=None, leave=False) as progress:
            for lines in text_files.read(settings.input_file or "", settings.encoding):
                rows = Sequences.from_texts(map(split_pair, lines), tokenizer, length)
                truncated.add(rows.is_truncated.tolist())
                yield rows
                progress.update(len(rows))

    with output_files.open_output(settings.output_file or "") as file:
        if settings.pooling:
            blocks = (batching.outputs_in_order(forward, rows)["vectors"] for rows in groups())
            output_files.write_npy(file, blocks, len(layers) * config.hidden_size)
        else:
            lines = _feature_lines(groups(), forward, tokenizer, layers, settings.batch_size)
            output_files.write_json_lines(file, lines)
    truncated.warn(f"Truncated to {length} tokens", "Raise --max_seq_length, or split them.")
    console.say(f"Wrote the features of {truncated.lines:,} lines to {settings.output_file}.")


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


def _tokens_path(table_path: str) -> str:
    return table_path.removesuffix(".npy") + ".vocab.txt"


def _write_embedding_table(path: str, choice: ModelChoice, bert: modeling.BertModel) -> None:
    choice.require_tokens()
    # Some tables are padded with rows that no token has.
    tokens = (choice.tokens or [])[: choice.config.vocab_size]
    table = bert.get_embedding_table().numpy()[: len(tokens)]
    with output_files.open_output(path) as file:
        output_files.write_npy(file, [table], table.shape[1])
        files.write_text(_tokens_path(path), "".join(f"{token}\n" for token in tokens))
    console.say(f"Wrote {len(tokens):,} word embeddings to {path} and {_tokens_path(path)}.")


def _check(settings: Settings) -> None:
    require(settings, "init_checkpoint")
    settings.check_engine()
    table = settings.embedding_table_file
    if table and not table.endswith(".npy"):
        raise UserError(f"--embedding_table_file is {table}. Give a name that ends in .npy.")
    if table and not (settings.input_file or settings.output_file or settings.pooling):
        return
    require(settings, "input_file", "output_file")
    text_files.require_input(settings.input_file or "")
    is_npy = str(settings.output_file).endswith(".npy")
    poolings = ", ".join(POOLINGS)
    if settings.pooling not in (None, *POOLINGS):
        raise UserError(f"--pooling={settings.pooling} is unknown. Choose one of {poolings}.")
    if settings.pooling and not is_npy:
        raise UserError("--pooling writes a NumPy file. Give an --output_file that ends in .npy.")
    if is_npy and not settings.pooling:
        raise UserError(f"A .npy file holds one vector for each line. Give --pooling: {poolings}.")
    if settings.pooling == "pooler" and settings.layers not in (None, "-1"):
        raise UserError("The pooler reads the last layer alone. Leave out --layers.")


def _run(settings: Settings) -> None:
    _check(settings)
    choice = ModelChoice(settings)
    table = settings.embedding_table_file
    outputs = [settings.output_file, table, table and _tokens_path(table)]
    flag = "output_file" if settings.output_file else "embedding_table_file"
    output_files.require_apart(outputs, [settings.input_file, *choice.model_files()], flag)
    cluster, found = devices.one_device(settings), choice.require_initial()
    if settings.pooling == "pooler":
        vectors.require_pooler(found)
    with cluster.strategy.scope():
        bert = load_model(found, modeling.BertModel, choice.config, dtype=settings.dtype).model
    if settings.input_file:
        _write_features(settings, choice, bert, cluster)
    if table:
        _write_embedding_table(table, choice, bert)


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, Settings, _run, argv)


if __name__ == "__main__":
    main()
