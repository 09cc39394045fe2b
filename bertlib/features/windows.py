"""Overlapping windows on a text that is longer than the model, and running the model on them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from bertlib.features.sequences import Sequences

_LENGTH_BONUS = 0.01


class Forward(NamedTuple):
    """A model as a plain function, and how many rows it takes at once.

    `call` maps input_ids, input_mask and segment_ids, each int32 [B, max_length], to named
    outputs [B, L, ...]. L may be anything from the longest row's length up.
    """

    call: Callable[[dict[str, np.ndarray]], Mapping[str, Any]]
    rows_at: Callable[[int], int] = lambda longest_length: 8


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
    best_scores, owners = np.full(token_count, -1.0), np.zeros(token_count, int)
    for number, (start, end) in enumerate(spans):
        to_the_left = np.arange(end - start)
        scores = np.minimum(to_the_left, to_the_left[::-1]) + _LENGTH_BONUS * (end - start)
        owners[start:end][scores > best_scores[start:end]] = number
        best_scores[start:end] = np.maximum(scores, best_scores[start:end])
    return [Window(start, end, owners[start:end] == n) for n, (start, end) in enumerate(spans)]


def row_outputs(
    forward: Forward, sequences: Sequences
) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
    """Each row's number and its outputs without padding. Rows of like length run together."""
    lengths = sequences.lengths
    waiting = np.argsort(-lengths, kind="stable")
    while len(waiting):
        rows, waiting = np.split(waiting, [forward.rows_at(int(lengths[waiting[0]]))])
        outputs = forward.call(sequences.batch(rows))
        arrays = {name: np.asarray(values) for name, values in outputs.items()}
        for index, row in enumerate(rows.tolist()):
            yield row, {name: values[index, : lengths[row]] for name, values in arrays.items()}


def log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
