"""Texts and pairs of texts as BERT's input: [CLS] A [SEP], or [CLS] A [SEP] B [SEP]."""

import array
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

IdPair = tuple[Sequence[int], Sequence[int]]  # a single text has an empty second part

_CHUNK_ROWS = 4096


def fit_pair(length_a: int, length_b: int, max_length: int) -> tuple[int, int]:
    """The lengths left when the longer text (B on a tie) is cut from its end until both fit."""
    if not length_b:
        return min(length_a, max_length - 2), 0
    budget = max_length - 3
    kept_a = min(length_a, max(budget - length_b, (budget + 1) // 2))
    return kept_a, min(length_b, budget - kept_a)


def frame(
    a: Sequence[int], b: Sequence[int], first: int, separator: int, max_length: int
) -> tuple[list[int], int, bool]:
    """A row's ids, how many of them are in segment 0, and whether a text was cut to fit."""
    kept_a, kept_b = fit_pair(len(a), len(b), max_length)
    ids = [first, *a[:kept_a], separator]
    ids += [*b[:kept_b], separator] if kept_b else []
    return ids, kept_a + 2, kept_a + kept_b < len(a) + len(b)


def _encoded(pairs: Iterable[tuple[str, str | None]], tokenizer: Any) -> Iterator[IdPair]:
    pairs = iter(pairs)
    while chunk := list(itertools.islice(pairs, _CHUNK_ROWS)):
        ids = tokenizer.encode_batch([text or "" for pair in chunk for text in pair])
        yield from zip(ids[::2], ids[1::2], strict=True)


class Sequences:
    """Many encoded inputs, stored without their padding."""

    def __init__(self, pairs: Iterable[IdPair], tokenizer: Any, max_length: int) -> None:
        self.max_length, self.truncated = max_length, 0
        first, separator = tokenizer.convert_tokens_to_ids(["[CLS]", "[SEP]"])
        ids, lengths, first_lengths = array.array("H"), [], []
        for a, b in pairs:
            row, first_length, is_truncated = frame(a, b, first, separator, max_length)
            if ids.typecode == "H" and max(row) >= 1 << 16:  # most vocabularies need only 16 bits
                ids = array.array("i", ids)
            ids.extend(row)
            lengths.append(len(row))
            first_lengths.append(first_length)
            self.truncated += is_truncated
        self._ids = np.frombuffer(ids, ids.typecode)
        self.lengths = np.array(lengths, np.int64)
        self._first_lengths = np.array(first_lengths, np.int64)
        self._starts = np.cumsum(self.lengths) - self.lengths

    @classmethod
    def from_texts(
        cls, pairs: Iterable[tuple[str, str | None]], tokenizer: Any, max_length: int
    ) -> Self:
        return cls(_encoded(pairs, tokenizer), tokenizer, max_length)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def has_pairs(self) -> bool:
        return bool((self.lengths > self._first_lengths).any())

    def checksum(self) -> int:
        return zlib.crc32(self._ids.data)

    def batch(self, rows: Sequence[int] | np.ndarray) -> dict[str, np.ndarray]:
        """These rows' features, each int32 [rows, max_length]."""
        position = np.arange(self.max_length)
        mask = position < self.lengths[rows, None]
        ids = self._ids.take(self._starts[rows, None] + position, mode="clip")
        return {
            "input_ids": (ids * mask).astype(np.int32),
            "input_mask": mask.astype(np.int32),
            "segment_ids": (mask & (position >= self._first_lengths[rows, None])).astype(np.int32),
        }

    def chunks(self) -> Iterator[np.ndarray]:
        """All row numbers in order, a manageable run at a time."""
        for start in range(0, len(self), _CHUNK_ROWS):
            yield np.arange(start, min(start + _CHUNK_ROWS, len(self)))
