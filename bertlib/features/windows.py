"""Overlapping windows on a text that is longer than the model."""

from typing import NamedTuple

import numpy as np

_LENGTH_BONUS = 0.01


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


def log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
