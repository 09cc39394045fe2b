"""Full rows of running text, which look like those of fine-tuning.

A row is [CLS] A [SEP], and every second one [CLS] A [SEP] B [SEP], where B begins a sentence.
If a document ends inside a row, the next follows with a [CLS] of its own, and neither sees the
other.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from bertlib.inference.forward import Arrays
from bertlib.tokenizer.interface import Tokenizer
from bertlib.training import data_order

_SENTENCE_ENDS = ".!?。！？।؟"
_SHIFT = 0.382  # of a row, by which each pass moves the cuts. The golden section seldom repeats.


class TextRows:
    def __init__(self, ids: np.ndarray, tokenizer: Tokenizer, length: int, segments: int) -> None:
        """`ids` are a token stream."""
        self._ids, self._room = ids, length - 2
        self._cls, self._sep = tokenizer.special_id("cls"), tokenizer.special_id("sep")
        self._ends = [tokenizer.vocab[mark] for mark in _SENTENCE_ENDS if mark in tokenizer.vocab]
        self._separators = [self._sep] * tokenizer.style.separators
        self._second_segment = int(tokenizer.style.has_segments and segments > 1)
        self.count = -(-len(ids) // self._room)
        self.description = f"{len(ids)} tokens"

    def shuffled(self, size: int, own_rows: slice, seed: int, first_step: int) -> Iterator[Arrays]:
        order = data_order.shuffled_rows(self.count, size, seed, first_step)
        for step, numbers in enumerate(order, first_step):
            passes = (step * size + np.arange(size)) // self.count
            yield self._batch(numbers[own_rows], passes[own_rows])

    def in_order(self, size: int) -> Iterator[Arrays]:
        for first in range(0, self.count, size):
            numbers = np.arange(first, min(first + size, self.count))
            yield self._batch(numbers, np.zeros_like(numbers))

    def _batch(self, numbers: np.ndarray, passes: np.ndarray) -> Arrays:
        starts = numbers * self._room + (passes * _SHIFT % 1 * self._room).astype(int)
        texts = self._ids[(starts[:, None] + np.arange(self._room)) % len(self._ids)]
        ids = np.pad(texts.astype(np.int32), [(0, 0), (1, 1)])
        ids[:, 0], ids[:, -1] = self._cls, self._sep
        segment_ids = np.zeros_like(ids)
        may_cut = np.isin(ids[:, :-4], self._ends) & (ids[:, 1:-3] != self._sep)
        for row, segments, places, turn in zip(ids, segment_ids, may_cut, numbers + passes):  # noqa: B905
            if turn % 2 and len(places := np.flatnonzero(places)):
                cut = places[turn // 2 % len(places)] + 1
                row[cut:-1] = [*self._separators, *row[cut : -1 - len(self._separators)]]
                second = itertools.takewhile(self._cls.__ne__, row[cut + 1 :].tolist())
                segments[cut + 1 :][: len(list(second))] = self._second_segment
        columns = np.arange(ids.shape[1], dtype=np.int32)
        return {
            "input_ids": ids,
            "input_mask": np.ones_like(ids),
            "segment_ids": segment_ids,
            "document_starts": np.maximum.accumulate(columns * (ids == self._cls), axis=1),
            "next_sentence_labels": np.zeros_like(ids[:, :1]),
        }
