"""Texts and pairs of texts as a model's input, whole or in overlapping windows."""

import array
import itertools
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from bertlib.data import tfrecords
from bertlib.errors import UserError
from bertlib.tokenizer.interface import Row, Tokenizer, adapt

Pair = tuple[str, str]  # a single text has an empty second part

TOKEN_FEATURES = ("input_ids", "input_mask", "segment_ids")
PAIR_MARK = " ||| "

# Three bars between two texts, with any spacing, as in "A|||B".
_LOOSE_MARK = re.compile(r"(?<=[^|\s])\s*\|\|\|\s*(?=[^|\s])")
_CHUNK_ROWS = 4096
_LENGTH_BONUS = 0.01  # for each token of a window, when windows compete for a token


def mark_in(line: str) -> re.Pattern[str]:
    """What parts a line's texts. A mark with its spaces goes first, so that texts may hold bars."""
    return re.compile(re.escape(PAIR_MARK)) if PAIR_MARK in line else _LOOSE_MARK


def split_pair(line: str) -> Pair:
    """A line as one text, or as the two on either side of its last mark."""
    line = line.strip()
    marks = list(_LOOSE_MARK.finditer(line))
    if PAIR_MARK in line or not marks:
        return split_pair_as_original(line)
    return line[: marks[-1].start()], line[marks[-1].end() :]


def split_pair_as_original(line: str) -> Pair:
    """A line as one text, or as the two on either side of its last " ||| ", with both spaces."""
    first, mark, second = line.strip().rpartition(PAIR_MARK)
    return (first, second) if mark else (second, "")


def require_segments(has_second_segment: bool, type_vocab_size: int) -> None:
    if has_second_segment and type_vocab_size < 2:
        raise UserError("The model's type_vocab_size of 1 allows no pairs. Give single texts.")


class Sequences:
    """Many encoded inputs, stored without their padding."""

    def __init__(self, rows: Iterable[Row], max_length: int) -> None:
        self.max_length = max_length
        self._pad_id = 0
        ids = array.array("H")
        facts = array.array("q")  # three for each row
        for row in rows:
            if ids.typecode == "H" and max(row.ids) >= 1 << 16:  # most vocabularies need 16 bits
                ids = array.array("i", ids)
            ids.extend(row.ids)
            self._pad_id = row.pad_id
            facts.extend((len(row.ids), row.first_length, row.is_truncated))
        self._ids = np.frombuffer(ids, ids.typecode)
        self.lengths, self._first_lengths, is_cut = np.array(facts, np.int64).reshape(-1, 3).T
        self.is_truncated = is_cut.astype(bool)
        self._starts = np.cumsum(self.lengths) - self.lengths

    @classmethod
    def from_texts(
        cls,
        pairs: Iterable[tuple[str, str | None]],
        tokenizer: Tokenizer,
        max_length: int,
        cut: Callable[..., Iterable[tuple]] = lambda a, b: [(a, b)],
    ) -> Self:
        """A row for each pair, or as many as `cut` makes of the ids of the pair's two texts."""
        tokenizer = adapt(tokenizer)

        def rows() -> Iterator[Row]:
            remaining = iter(pairs)
            while chunk := list(itertools.islice(remaining, _CHUNK_ROWS)):
                ids = tokenizer.encode_batch([text or "" for pair in chunk for text in pair])
                for first, second in zip(ids[::2], ids[1::2], strict=True):
                    yield from (tokenizer.frame(a, b, max_length) for a, b in cut(first, second))

        return cls(rows(), max_length)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int) -> list[int]:
        return self._ids[self._starts[row] : self._starts[row] + self.lengths[row]].tolist()

    def row(self, number: int) -> Row:
        first_length = int(self._first_lengths[number])
        return Row(self[number], first_length, bool(self.is_truncated[number]), self._pad_id)

    @property
    def has_second_segment(self) -> bool:
        return bool((self.lengths > self._first_lengths).any())

    def checksum(self) -> int:
        return zlib.crc32(self._ids.data)

    def batch(
        self, rows: Sequence[int] | np.ndarray, width: int | None = None
    ) -> dict[str, np.ndarray]:
        """These rows' features, each int32 [rows, width or max_length]."""
        position = np.arange(width or self.max_length)
        mask = position < self.lengths[rows, None]
        ids = self._ids.take(self._starts[rows, None] + position, mode="clip")
        ids = np.where(mask, ids.astype(np.int32), self._pad_id)
        is_second = mask & (position >= self._first_lengths[rows, None])
        return {
            "input_ids": ids.astype(np.int32),
            "input_mask": mask.astype(np.int32),
            "segment_ids": is_second.astype(np.int32),
        }

    def chunks(self) -> Iterator[np.ndarray]:
        """All row numbers in order, a manageable run at a time."""
        for start in range(0, len(self), _CHUNK_ROWS):
            yield np.arange(start, min(start + _CHUNK_ROWS, len(self)))

    def write(self, path: str, features: Callable[[np.ndarray], Mapping[str, np.ndarray]]) -> None:
        """Writes a TFRecord for each row, from the `features` of a run of row numbers."""
        chunks = (tfrecords.encode_examples(features(rows)) for rows in self.chunks())
        tfrecords.write(path, itertools.chain.from_iterable(chunks))


class Window(NamedTuple):
    start: int  # in the text's tokens
    end: int
    owns: np.ndarray  # [end - start]: whether this is the window that shows the token best


def slide(token_count: int, size: int, stride: int) -> list[Window]:
    """Windows of up to `size` tokens, `stride` apart, until one reaches the end.

    A token belongs to the window in which its shorter side is longest. A longer window is
    slightly preferred, and then an earlier one.
    """
    stride = min(stride, size)
    starts = range(0, max(token_count - size, 0) + stride, stride) if token_count else range(0)
    spans = [(start, min(start + size, token_count)) for start in starts]
    best_scores = np.full(token_count, -1.0)
    owners = np.zeros(token_count, int)
    for number, (start, end) in enumerate(spans):
        to_the_left = np.arange(end - start)
        scores = np.minimum(to_the_left, to_the_left[::-1]) + _LENGTH_BONUS * (end - start)
        owners[start:end][scores > best_scores[start:end]] = number
        best_scores[start:end] = np.maximum(scores, best_scores[start:end])
    return [Window(start, end, owners[start:end] == n) for n, (start, end) in enumerate(spans)]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
