"""Raw texts as rows of a batch, where each row remembers whether its text was cut."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bertlib.features import sequences

Pair = tuple[str, str]  # a single text has an empty second part

PAIR_MARK = " ||| "


class Row(NamedTuple):
    ids: list[int]  # with [CLS] and [SEP]
    first_length: int  # how many of them are in segment 0
    is_truncated: bool = False


def split_pair(line: str) -> Pair:
    """A line as one text, or as the two on either side of its last " ||| "."""
    first, mark, second = line.strip().rpartition(PAIR_MARK)
    return (first, second) if mark else (second, "")


def frame(first: Sequence[int], second: Sequence[int], tokenizer: Any, max_length: int) -> Row:
    """Cuts the ids of a text or a pair to fit, and puts the special tokens around them."""
    start, separator = tokenizer.convert_tokens_to_ids(["[CLS]", "[SEP]"])
    return Row(*sequences.frame(first, second, start, separator, max_length))


def encode(pairs: Sequence[Pair], tokenizer: Any, max_length: int) -> list[Row]:
    ids = tokenizer.encode_batch([text for pair in pairs for text in pair])
    return [frame(*both, tokenizer, max_length) for both in zip(ids[::2], ids[1::2], strict=True)]


def as_batch(rows: Sequence[Row], max_length: int) -> dict[str, np.ndarray]:
    """The model's inputs, each int32 [rows, max_length]."""
    position = np.arange(max_length)
    mask = position < np.array([[len(row.ids)] for row in rows])
    is_second = mask & (position >= np.array([[row.first_length] for row in rows]))
    ids = np.zeros(mask.shape, np.int32)
    ids[mask] = np.concatenate([row.ids for row in rows])
    return {
        "input_ids": ids,
        "input_mask": mask.astype(np.int32),
        "segment_ids": is_second.astype(np.int32),
    }
