"""Runs a model over many rows. Rows of like length run together, short ones in larger batches."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from bertlib.errors import ModelFailure

Arrays = dict[str, np.ndarray]


class Model(Protocol):
    def __call__(self, batch: Mapping[str, np.ndarray]) -> Arrays: ...

    def rows_at(self, length: int) -> int: ...


class Finished(NamedTuple):
    """A model whose outputs then pass through `finish(outputs, batch)`."""

    model: Model
    finish: Callable[[Arrays, Mapping[str, np.ndarray]], Arrays]

    def __call__(self, batch: Mapping[str, np.ndarray]) -> Arrays:
        return self.finish(self.model(batch), batch)

    def rows_at(self, length: int) -> int:
        return self.model.rows_at(length)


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
    """The row numbers of each batch, from the longest down. Empty rows are left out."""
    waiting = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    while len(waiting):
        numbers, waiting = np.split(waiting, [max(rows_at(int(lengths[waiting[0]])), 1)])
        yield numbers


def _batches(forward: Model, rows: Rows, extras: Arrays) -> Iterator[tuple[np.ndarray, Arrays]]:
    for numbers in by_length(rows.lengths, forward.rows_at):
        batch = rows.batch(numbers, int(rows.lengths[numbers[0]]))
        yield numbers, forward(batch | {name: values[numbers] for name, values in extras.items()})


def outputs_in_order(forward: Model, rows: Rows, **extras: np.ndarray) -> Arrays:
    """All rows' outputs, whose shape must not depend on the length. `extras` are further inputs."""
    outputs: Arrays = {}
    for numbers, part in _batches(forward, rows, extras):
        for name, values in part.items():
            if name not in outputs:
                outputs[name] = np.empty((len(rows.lengths), *values.shape[1:]), values.dtype)
            outputs[name][numbers] = values
    return outputs


def token_outputs(forward: Model, rows: Rows) -> Iterator[tuple[int, Arrays]]:
    """Each row's number, and its outputs for each token but padding, in no set order."""
    for numbers, part in _batches(forward, rows, {}):
        for index, row in enumerate(numbers.tolist()):
            yield row, {name: values[index, : rows.lengths[row]] for name, values in part.items()}
