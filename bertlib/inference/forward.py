"""Runs a function of a finished model over rows of text, traced once for all their lengths."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bertlib.errors import UserError
from bertlib.features import text_rows, windows
from bertlib.features.text_rows import Row
from bertlib.frameworks import tf
from bertlib.inference import batching
from bertlib.nn.mode import Mode
from bertlib.nn.shapes import Shapes
from bertlib.nn.task_model import TaskModel, Tensors
from bertlib.training.devices import Cluster
from bertlib.training.steps import ForwardPass

RowFunction = Callable[[Tensors, Mode], tf.Tensor]  # gives a row for each row of the batch


class _FunctionAsModel(TaskModel):
    def __init__(self, function: RowFunction) -> None:
        super().__init__()
        self._function = function

    def row_outputs(self, batch: Tensors, mode: Mode) -> Tensors:
        return {"values": tf.cast(self._function(batch, mode), tf.float32)}


class _CheckedPass(ForwardPass):
    def __init__(
        self, model: TaskModel, config: Any, shapes: Shapes, devices: Cluster | None = None
    ) -> None:
        super().__init__(model, devices or Cluster(tf.distribute.get_strategy()), shapes)
        self._allows_pairs = config.type_vocab_size > 1

    def __call__(self, batch: Mapping[str, np.ndarray], batch_size: int) -> dict[str, np.ndarray]:
        if not self._allows_pairs and batch["segment_ids"].any():
            raise UserError("The model's type_vocab_size of 1 allows no pairs. Give single texts.")
        try:
            return super().__call__(batch, batch_size)
        except (tf.errors.ResourceExhaustedError, MemoryError) as error:
            raise UserError("Out of memory. Lower --batch_size or --max_seq_length.") from error


class RowRunner:
    def __init__(
        self,
        function: RowFunction,
        config: Any,
        shapes: Shapes,
        batch_size: int,
        devices: Cluster | None = None,
    ) -> None:
        self._forward = _CheckedPass(_FunctionAsModel(function), config, shapes, devices)
        self._max_length, self._batch_size = shapes.max_length, batch_size

    def __call__(self, rows: Sequence[Row], **extras: np.ndarray) -> np.ndarray:
        """The outputs of any number of rows, in order. Their shape must not depend on the batch.

        Each of `extras` has a row for each of `rows`, and goes into the batch under its name.
        """
        if not rows:
            return np.zeros(0, np.float32)

        def batch_of(numbers: np.ndarray) -> dict[str, np.ndarray]:
            batch = text_rows.as_batch([rows[number] for number in numbers], self._max_length)
            return batch | {name: values[numbers] for name, values in extras.items()}

        lengths = np.array([len(row.ids) for row in rows])
        outputs = batching.outputs_in_order(self._forward, batch_of, lengths, self._batch_size)
        return outputs["values"]

    def one_batch(self, rows: Sequence[Row]) -> np.ndarray:
        """The outputs of up to a batch of rows, which may be as wide as the batch is."""
        return self._forward(text_rows.as_batch(rows, self._max_length), self._batch_size)["values"]


def window_forward(model: TaskModel, max_length: int, batch_size: int) -> windows.Forward:
    """A task model's own outputs, for the code that reads long texts in windows."""
    forward = _CheckedPass(model, model.config, Shapes(max_length))
    return windows.Forward(
        functools.partial(forward, batch_size=batch_size),
        functools.partial(forward.rows_at, batch_size=batch_size),
    )
