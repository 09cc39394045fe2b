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
from bertlib import console
from bertlib.cli import command, shared_flags
from bertlib.errors import UserError
from bertlib.features import text_rows
from bertlib.features.text_rows import Row
from bertlib.frameworks import tf
from bertlib.inference.forward import RowRunner
from bertlib.io import files, line_groups, output_paths, result_files
from bertlib.io.line_tally import LineTally
from bertlib.nn.layers import by_checkpoint_name
from bertlib.nn.shapes import Shapes
from bertlib.storage import weights
from bertlib.storage.model_choice import ModelChoice
from bertlib.tasks.embedding import vectors
from bertlib.training import devices as cluster

_DECIMALS = 6
_DEFAULT_LAYERS = (-1, -2, -3, -4)


def _feature_lines(
    groups: Iterable[list[Row]],
    runner: RowRunner,
    tokenizer: tokenization.FullTokenizer,
    layers: list[int],
    batch_size: int,
) -> Iterator[dict[str, Any]]:
    """The original's JSON object for each row."""
    line_numbers = itertools.count()
    for group in groups:
        for start in range(0, len(group), batch_size):
            rows = group[start : start + batch_size]
            for row, padded in zip(rows, runner.one_batch(rows), strict=True):
                # A rounded float32 would print with many more digits.
                values = padded[: len(row.ids)].astype(np.float64).round(_DECIMALS)
                by_layer = values.reshape(len(row.ids), len(layers), -1).tolist()
                tokens = tokenizer.convert_ids_to_tokens(row.ids)
                features = list(map(functools.partial(_token_feature, layers), tokens, by_layer))
                yield {"linex_index": next(line_numbers), "features": features}


def _token_feature(layers: list[int], token: str, by_layer: list[list[float]]) -> dict[str, Any]:
    both = zip(layers, by_layer, strict=True)
    return {"token": token, "layers": [{"index": i, "values": values} for i, values in both]}


def _write_features(
    flags: command.Flags, choice: ModelChoice, bert: modeling.BertModel, devices: cluster.Cluster
) -> None:
    vocab_file = choice.require_tokens("[CLS]", "[SEP]", "[UNK]")
    tokenizer = tokenization.FullTokenizer(vocab_file, choice.casing())
    layers = _choose_layers(flags, choice.config.num_hidden_layers)
    given_length = flags.max_seq_length if flags["max_seq_length"].present else None
    length = choice.length_limit(given_length, flags.max_seq_length)
    is_tpu = devices.device_type == "TPU"
    compiles = devices.device_type == "GPU" if flags.jit_compile is None else flags.jit_compile
    function = functools.partial(vectors.token_vectors, bert, layers)
    if flags.pooling:
        function = functools.partial(vectors.text_vectors, bert, flags.pooling, layers)
    shapes = Shapes(length, compiles or is_tpu, is_tpu)
    runner = RowRunner(function, choice.config, shapes, flags.batch_size, devices)
    truncated = LineTally()

    def groups() -> Iterator[list[Row]]:
        with tqdm(unit=" lines", disable=None, leave=False) as progress:
            for lines in line_groups.read(flags.input_file, flags.encoding):
                rows = text_rows.encode(list(map(text_rows.split_pair, lines)), tokenizer, length)
                truncated.add(row.is_truncated for row in rows)
                yield rows
                progress.update(len(rows))

    with result_files.open_output(flags.output_file) as file:
        if flags.pooling:
            width = len(layers) * choice.config.hidden_size
            result_files.write_npy(file, map(runner, groups()), width)
        else:
            lines = _feature_lines(groups(), runner, tokenizer, layers, flags.batch_size)
            result_files.write_json_lines(file, lines)
    truncated.warn(f"Truncated to {length} tokens", "Raise --max_seq_length, or split them.")
    console.say(f"Wrote the features of {truncated.lines:,} lines to {flags.output_file}.")


def _choose_layers(flags: command.Flags, count: int) -> list[int]:
    if flags.layers is None:
        return [-1] if flags.pooling else list(_DEFAULT_LAYERS[:count])
    try:
        layers = [int(part) for part in flags.layers.split(",")]
    except ValueError:
        layers = []
    if not layers or not all(-count <= index < count for index in layers):
        raise UserError(
            f"--layers={flags.layers} does not fit a model of {count} layers. Give numbers from "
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
    with result_files.open_output(path) as file:
        result_files.write_npy(file, [table], table.shape[1])
        files.write_text(_tokens_path(path), "".join(f"{token}\n" for token in tokens))
    console.say(f"Wrote {len(tokens):,} word embeddings to {path} and {_tokens_path(path)}.")


def _choose_devices(flags: command.Flags) -> cluster.Cluster:
    """A TPU, or one local device. One process writes the output, so TF_CONFIG plays no part."""
    if flags.use_tpu:
        return cluster.connect(flags)
    device_type = "GPU" if tf.config.list_logical_devices("GPU") else "CPU"
    return cluster.Cluster(tf.distribute.get_strategy(), device_type)


def _load_encoder(flags: command.Flags, choice: ModelChoice) -> modeling.BertModel:
    bert = modeling.BertModel(choice.config, dtype=flags.precision)

    def load(stored: weights.Weights) -> None:
        if flags.pooling == "pooler":
            vectors.require_pooler(stored.shapes, choice.record, flags.init_checkpoint)
        weights.load_into(by_checkpoint_name(bert.weights), stored)

    choice.require_initial().read(load)
    return bert


def define_flags(flags: command.Flags) -> None:
    define = shared_flags.Definer(flags)
    shared_flags.define_model_flags(define)
    shared_flags.define_device_flags(define)
    flags["init_checkpoint"].help = "The model: a checkpoint, a model's folder, or a hub name."
    define.text("input_file", None, "A text or 'A ||| B' on each line; - for standard input.")
    define.text("output_file", None, "JSON Lines, or .npy with --pooling; - for standard output.")
    define.text("encoding", None, "The input's encoding, if it is not UTF-8 or UTF-16.")
    define.text(
        "layers",
        None,
        "Layers to write, with commas between: 0 is the first, -1 the last. By default "
        "-1,-2,-3,-4, and with --pooling -1.",
    )
    define.text("pooling", None, f"One vector for each line: {', '.join(vectors.POOLINGS)}.")
    define.text("embedding_table_file", None, "Write the word embeddings to this .npy file.")
    define.count("batch_size", 32, "Full-length lines computed at once.")
    define.switch("use_one_hot_embeddings", False, "Accepted for old scripts, and without effect.")


def _check_flags(flags: command.Flags) -> None:
    command.require(flags, "init_checkpoint")
    table = flags.embedding_table_file
    if table and not table.endswith(".npy"):
        raise UserError(f"--embedding_table_file is {table}. Give a name that ends in .npy.")
    if table and not (flags.input_file or flags.output_file or flags.pooling):
        return
    command.require(flags, "input_file", "output_file")
    line_groups.require_input(flags.input_file)
    poolings = ", ".join(vectors.POOLINGS)
    if flags.pooling not in (None, *vectors.POOLINGS):
        raise UserError(f"--pooling={flags.pooling} is unknown. Choose one of {poolings}.")
    if flags.pooling and not flags.output_file.endswith(".npy"):
        raise UserError("--pooling writes a NumPy file. Give an --output_file that ends in .npy.")
    if flags.output_file.endswith(".npy") and not flags.pooling:
        raise UserError(f"A .npy file holds one vector for each line. Give --pooling: {poolings}.")
    if flags.pooling == "pooler" and flags.layers not in (None, "-1"):
        raise UserError("The pooler reads the last layer alone. Leave out --layers.")


def run(flags: command.Flags) -> None:
    _check_flags(flags)
    choice = ModelChoice(flags, modeling.BertConfig)
    table = flags.embedding_table_file
    outputs = [flags.output_file, table, table and _tokens_path(table)]
    output_paths.require_apart(
        [path for path in outputs if path and path not in result_files.STANDARD_OUTPUT],
        filter(None, [flags.input_file, *choice.model_files()]),
        "output_file" if flags.output_file else "embedding_table_file",
    )
    devices = _choose_devices(flags)
    with devices.strategy.scope():
        bert = _load_encoder(flags, choice)
    if flags.input_file:
        _write_features(flags, choice, bert, devices)
    if table:
        _write_embedding_table(table, choice, bert)


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, define_flags, run, argv)


if __name__ == "__main__":
    main()
