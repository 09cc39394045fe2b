"""Runs a model over many rows. Rows of like length run together, short ones in larger batches."""

from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

import numpy as np

from bertlib.errors import ModelFailure

Arrays = dict[str, np.ndarray]


class Model(Protocol):
    """A forward pass on some engine: `forward.Forward` or `converted.ConvertedForward`."""

    def __call__(self, batch: Mapping[str, np.ndarray]) -> Arrays: ...

    def rows_at(self, length: int) -> int: ...


class Rows(Protocol):
    lengths: np.ndarray

    def batch(self, rows: np.ndarray, width: int | None = None) -> Arrays: ...


def require_finite(outputs: Arrays) -> Arrays:
    if not all(np.isfinite(values).all() for values in outputs.values()):
        raise ModelFailure(
            "The model's outputs are not finite. Its weights may come from a run that "
            "diverged, or overflow 16 bits. Use another checkpoint, or float32."
        )
    return outputs


def by_length(lengths: np.ndarray, rows_at: Callable[[int], int]) -> Iterator[np.ndarray]:
    """Yields the row numbers of each batch, from the longest down. Empty rows are left out."""
    waiting = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    while len(waiting):
        size = max(rows_at(int(lengths[waiting[0]])), 1)
        yield waiting[:size]
        waiting = waiting[size:]


def outputs_in_order(
    forward: Model,
    rows: Rows,
    then: Callable[[Arrays, Arrays], Arrays] | None = None,
    **extras: np.ndarray,
) -> Arrays:
    """Runs all rows, and gives each output as one array, in the rows' order.

    `extras` are further inputs, with an entry for each row. `then(outputs, batch)` may replace
    each batch's outputs. The shape of what is kept must not depend on the batch's length.
    """
    outputs: Arrays = {}
    for numbers in by_length(rows.lengths, forward.rows_at):
        batch = rows.batch(numbers, int(rows.lengths[numbers[0]]))
        batch |= {name: values[numbers] for name, values in extras.items()}
        part = then(forward(batch), batch) if then else forward(batch)
        for name, values in part.items():
            if name not in outputs:
                outputs[name] = np.empty((len(rows.lengths), *values.shape[1:]), values.dtype)
            outputs[name][numbers] = values
    return outputs


def token_outputs(forward: Model, rows: Rows) -> Iterator[tuple[int, Arrays]]:
    """Yields each row's number, and its outputs for each token but padding, in no set order."""
    for numbers in by_length(rows.lengths, forward.rows_at):
        part = forward(rows.batch(numbers, int(rows.lengths[numbers[0]])))
        for index, row in enumerate(numbers.tolist()):
            yield row, {name: values[index, : rows.lengths[row]] for name, values in part.items()}
