"""Which examples make up batch s. It follows from the seed and s alone."""

import itertools
from collections.abc import Iterator

import numpy as np


def generator(*seed: int) -> np.random.RandomState:
    # RandomState, unlike NumPy's newer generators, draws the same in every release.
    words = [word for number in seed for word in divmod(number % 2**64, 2**32)]
    return np.random.RandomState(words)


def permutation(count: int, *seed: int) -> np.ndarray:
    return generator(*seed).permutation(count)


def shuffled_rows(count: int, batch_size: int, seed: int, first_step: int) -> Iterator[np.ndarray]:
    """The row numbers of each batch from `first_step` on. Batches run across the epochs' ends."""
    first_epoch, skipped = divmod(first_step * batch_size, count)
    waiting = permutation(count, seed, first_epoch)[skipped:]
    for epoch in itertools.count(first_epoch + 1):
        while len(waiting) >= batch_size:
            yield waiting[:batch_size]
            waiting = waiting[batch_size:]
        waiting = np.concatenate([waiting, permutation(count, seed, epoch)])
