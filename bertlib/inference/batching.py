"""Which examples make up a batch, for examples that are held in memory."""

import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from bertlib.training.steps import ForwardPass


def permutation(count: int, *seed: int) -> np.ndarray:
    # RandomState, unlike NumPy's newer generators, draws the same in every release.
    words = [word for number in seed for word in divmod(number % 2**64, 2**32)]
    return np.random.RandomState(words).permutation(count)


def shuffled_rows(count: int, batch_size: int, seed: int, first_step: int) -> Iterator[np.ndarray]:
    """The row numbers of each batch from `first_step` on. Batches run across the epochs' ends."""
    first_epoch, skipped = divmod(first_step * batch_size, count)
    waiting = permutation(count, seed, first_epoch)[skipped:]
    for epoch in itertools.count(first_epoch + 1):
        while len(waiting) >= batch_size:
            yield waiting[:batch_size]
            waiting = waiting[batch_size:]
        waiting = np.concatenate([waiting, permutation(count, seed, epoch)])


def outputs_in_order(
    forward: ForwardPass,
    batch_of: Callable[[np.ndarray], Mapping[str, np.ndarray]],
    lengths: np.ndarray,
    batch_size: int,
) -> dict[str, np.ndarray]:
    """The model's outputs for all rows, in their order.

    Rows of like length run together, and short ones in larger batches, with no more tokens than
    `batch_size` rows of the full length.
    """
    order = np.argsort(-lengths, kind="stable")
    outputs: dict[str, np.ndarray] = {}
    start = 0
    while start < len(order):
        size = forward.rows_at(int(lengths[order[start]]), batch_size)
        rows = order[start : start + size]
        for name, values in forward(batch_of(rows), size).items():
            if name not in outputs:
                outputs[name] = np.empty((len(order), *values.shape[1:]), values.dtype)
            outputs[name][rows] = values
        start += size
    return outputs


def batch_sums(values: np.ndarray, batch_size: int) -> np.ndarray:
    """The sum over each run of `batch_size` rows, as the original's evaluation batches have it."""
    return np.add.reduceat(values.astype(np.float64), np.arange(0, len(values), batch_size))
