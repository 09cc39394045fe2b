"""The original's steps from a file to batches, one by one. extract_features.py exports them."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from bertlib.data import files, text_files
from bertlib.tf1 import scopes
from bertlib.tokenizer.interface import Tokenizer
from bertlib.tokenizer.sequences import Sequences, split_pair


@dataclasses.dataclass(eq=False)
class InputExample:
    unique_id: int
    text_a: str
    text_b: str | None


@dataclasses.dataclass(eq=False)
class InputFeatures:
    unique_id: int
    tokens: list[str]
    input_ids: list[int]
    input_mask: list[int]
    input_type_ids: list[int]


def read_examples(input_file: files.Path) -> list[InputExample]:
    pairs = map(split_pair, text_files.read_lines(input_file))
    return [InputExample(number, a, b or None) for number, (a, b) in enumerate(pairs)]


def convert_examples_to_features(
    examples: Sequence[InputExample], seq_length: int, tokenizer: Tokenizer
) -> list[InputFeatures]:
    rows = Sequences.from_texts(((e.text_a, e.text_b) for e in examples), tokenizer, seq_length)
    columns = (values.tolist() for values in rows.batch(np.arange(len(rows))).values())
    return [
        InputFeatures(example.unique_id, tokenizer.convert_ids_to_tokens(rows[number]), *values)
        for number, (example, *values) in enumerate(zip(examples, *columns, strict=True))
    ]


def input_fn_builder(features: Sequence[InputFeatures], seq_length: int) -> scopes.InputFn:
    names = "input_ids", "input_mask", "input_type_ids"
    rows = functools.partial(scopes.rows_of, features, *names, unique_ids="unique_id")
    return scopes.input_fn(rows, is_training=False, drop_remainder=False)
