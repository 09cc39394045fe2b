"""Texts and pairs of texts as BERT's input: [CLS] A [SEP], or [CLS] A [SEP] B [SEP]."""

import array
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

_CHUNK_ROWS = 4096


def fit_pair(length_a: int, length_b: int, max_length: int) -> tuple[int, int]:
    """The lengths left when the longer text (B on a tie) is cut from its end until both fit."""
    if not length_b:
        return min(length_a, max_length - 2), 0
    budget = max_length - 3
    kept_a = min(length_a, max(budget - length_b, (budget + 1) // 2))
    return kept_a, min(length_b, budget - kept_a)


class Sequences:
    """Many encoded inputs, stored without their padding."""

    def __init__(
        self, pairs: Iterable[tuple[str, str | None]], tokenizer: Any, max_length: int
    ) -> None:
        self.max_length, self.truncated = max_length, 0
        first, separator = tokenizer.convert_tokens_to_ids(["[CLS]", "[SEP]"])
        fits_16_bits = max(tokenizer.vocab.values()) < 1 << 16
        ids, lengths, first_lengths = array.array("H" if fits_16_bits else "i"), [], []
        pairs = iter(pairs)
        while chunk := list(itertools.islice(pairs, _CHUNK_ROWS)):
            encoded = tokenizer.encode_batch([text or "" for pair in chunk for text in pair])
            for a, b in zip(encoded[::2], encoded[1::2], strict=True):
                kept_a, kept_b = fit_pair(len(a), len(b), max_length)
                self.truncated += kept_a + kept_b < len(a) + len(b)
                row = [first, *a[:kept_a], separator]
                first_lengths.append(len(row))
                row += [*b[:kept_b], separator] if kept_b else []
                lengths.append(len(row))
                ids.extend(row)
        self._ids = np.frombuffer(ids, ids.typecode)
        self.lengths = np.array(lengths, np.int64)
        self._first_lengths = np.array(first_lengths, np.int64)
        self._starts = np.cumsum(self.lengths) - self.lengths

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
