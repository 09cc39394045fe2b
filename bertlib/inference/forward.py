"""A forward pass in TensorFlow."""

import copy
import functools
import math
from collections.abc import Callable, Mapping
from typing import Self

import numpy as np

from bertlib.errors import ModelFailure
from bertlib.frameworks import tf
from bertlib.inference.batching import Arrays, require_finite
from bertlib.nn.devices import Cluster, Shapes
from bertlib.nn.mode import Mode
from bertlib.nn.pretrained import Tensors
from bertlib.tokenizer import sequences

# Attention's memory grows with the square of the length, so a batch is counted in rows of at most
# the first length, and beyond the second its heads take turns.
_FULL_ROW, _LONG_ROW = 512, 2048


class Forward:
    """A function such as a model's `row_outputs`, traced once and shared out over all replicas.

    `batch_size` counts rows of the full length, or of 512 tokens if that is less.
    Outputs by token may be wider than the batch.
    """

    def __init__(
        self,
        function: Callable[[Tensors, Mode], Tensors],
        shapes: Shapes,
        batch_size: int,
        cluster: Cluster | None = None,
        type_vocab_size: int = 2,
    ) -> None:
        self.shapes = shapes
        self.batch_size = batch_size
        self._function = function
        self._type_vocab_size = type_vocab_size
        self._cluster = cluster or Cluster(tf.distribute.get_strategy())
        self._traces: dict[tuple, Callable] = {}

    def with_batch_size(self, batch_size: int) -> Self:
        other = copy.copy(self)  # which shares the traces
        other.batch_size = batch_size
        return other

    def rows_at(self, length: int) -> int:
        """How many rows of this length make a batch."""
        scale = length if self.shapes.is_static else min(self.shapes.max_length, _FULL_ROW)
        return max(self.batch_size * scale // length, self._cluster.replicas)

    def __call__(self, batch: Mapping[str, np.ndarray]) -> Arrays:
        sequences.require_segments(bool(np.any(batch.get("segment_ids"))), self._type_vocab_size)
        rows = len(batch["input_ids"])
        own = self._own_part(batch)
        signature = {
            name: tf.TensorSpec(x.shape if self.shapes.is_fixed else [None] * x.ndim, x.dtype)
            for name, x in own.items()
        }
        is_long = own["input_ids"].shape[1] > _LONG_ROW
        key = (is_long, *signature.items())
        if key not in self._traces:
            # TensorFlow counts the traces of each piece of code, and would warn of those of all
            # models together. A partial counts as a function of its own.
            whole = functools.partial(self._on_all_replicas, is_long)
            self._traces[key] = tf.function(whole, [signature], autograph=False)
        try:
            outputs = {name: v.numpy()[:rows] for name, v in self._traces[key](own).items()}
        except (tf.errors.ResourceExhaustedError, MemoryError) as error:
            raise ModelFailure(
                "Out of memory. Lower the batch size or --max_seq_length."
            ) from error
        return require_finite(outputs)

    def _own_part(self, batch: Mapping[str, np.ndarray]) -> Arrays:
        """This worker's rows, at the whole batch's width, so that the outputs can be gathered."""
        shapes = self.shapes
        replicas = self._cluster.replicas
        rows = len(batch["input_ids"])
        full_rows = max(rows, self.batch_size) if shapes.is_static else rows
        full_rows = math.ceil(full_rows / replicas) * replicas
        # Copies of the last row fill the batch.
        own = np.minimum(np.arange(full_rows), rows - 1)[self._cluster.own_rows(full_rows)]
        longest = np.flatnonzero(np.concatenate(shapes.masks(batch)).any(axis=0)).max(initial=0) + 1
        width = min(shapes.width_for(int(longest)), shapes.max_length)
        part = {name: values[own] for name, values in batch.items()}
        for name in part.keys() & shapes.token_inputs:
            kept = part[name][:, :width]
            part[name] = np.pad(kept, [(0, 0), (0, width - kept.shape[1])])
        return part

    def _on_all_replicas(self, is_long: bool, batch: Tensors) -> Tensors:
        mode = Mode(not self.shapes.is_static, head_by_head=is_long)
        on_replica = functools.partial(lambda part: self._function(part, mode))
        if self.shapes.is_static:
            on_replica = tf.function(on_replica, autograph=False, jit_compile=True)
        strategy = self._cluster.strategy
        as_it_is = tf.autograph.experimental.do_not_convert(lambda part: on_replica(part))
        outputs = strategy.run(as_it_is, (self._cluster.split(batch),))
        if self._cluster.replicas == 1:
            return outputs
        return {name: strategy.gather(values, axis=0) for name, values in outputs.items()}
