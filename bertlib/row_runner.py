"""Runs a function of a finished model over rows of text, traced once for all their lengths."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bertlib import batching, text_rows
from bertlib.cluster import Cluster
from bertlib.errors import UserError
from bertlib.frameworks import tf
from bertlib.mode import Mode
from bertlib.shapes import Shapes
from bertlib.steps import ForwardPass
from bertlib.task_model import TaskModel, Tensors
from bertlib.text_rows import Row

RowFunction = Callable[[Tensors, Mode], tf.Tensor]  # gives a row for each row of the batch


class _FunctionAsModel(TaskModel):
    def __init__(self, function: RowFunction) -> None:
        super().__init__()
        self._function = function

    def row_outputs(self, batch: Tensors, mode: Mode) -> Tensors:
        return {"values": tf.cast(self._function(batch, mode), tf.float32)}


class RowRunner:
    def __init__(
        self,
        function: RowFunction,
        config: Any,
        shapes: Shapes,
        batch_size: int,
        devices: Cluster | None = None,
    ) -> None:
        devices = devices or Cluster(tf.distribute.get_strategy())
        self._forward = ForwardPass(_FunctionAsModel(function), devices, shapes)
        self._segment_count, self._batch_size = config.type_vocab_size, batch_size
        self.max_length = shapes.max_length

    def __call__(self, rows: Sequence[Row], **extras: np.ndarray) -> np.ndarray:
        """The outputs of any number of rows, in order. Their shape must not depend on the batch.

        Each of `extras` has a row for each of `rows`, and goes into the batch under its name.
        """
        if not rows:
            return np.zeros(0, np.float32)

        def batch_of(numbers: np.ndarray) -> dict[str, np.ndarray]:
            batch = self._as_batch([rows[number] for number in numbers])
            return batch | {name: values[numbers] for name, values in extras.items()}

        lengths = np.array([len(row.ids) for row in rows])
        return _checked(
            lambda: batching.outputs_in_order(self._forward, batch_of, lengths, self._batch_size)
        )

    def one_batch(self, rows: Sequence[Row]) -> np.ndarray:
        """The outputs of up to a batch of rows, which may be as wide as the batch is."""
        return _checked(lambda: self._forward(self._as_batch(rows), self._batch_size))

    def _as_batch(self, rows: Sequence[Row]) -> dict[str, np.ndarray]:
        return text_rows.as_batch(rows, self.max_length, self._segment_count)


def _checked(compute: Callable[[], dict[str, np.ndarray]]) -> np.ndarray:
    try:
        values = compute()["values"]
    except (tf.errors.ResourceExhaustedError, MemoryError) as error:
        raise UserError("Out of memory. Lower --batch_size or --max_seq_length.") from error
    if not np.isfinite(values).all():
        raise UserError(
            "The model's outputs are not finite. Its weights may come from a run that diverged, "
            "or overflow a 16-bit --precision. Use another checkpoint, or float32."
        )
    return values
