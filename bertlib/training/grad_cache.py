"""A training step on a loss that compares all rows of a batch, which may not fit in memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bertlib.frameworks import tf
from bertlib.nn.devices import Cluster
from bertlib.nn.heads import Tensors
from bertlib.nn.mode import Mode
from bertlib.tokenizer.sequences import Sequences
from bertlib.training import steps
from bertlib.training.steps import StepInputs, TrainStep, sum_over_replicas


class Contrastive(NamedTuple):
    """A loss that compares each row of the global batch with all others."""

    vectors: Callable[[Tensors, Mode], tf.Tensor]  # a batch's, [B, H]
    loss: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]  # of all the vectors, and their targets


def own_part(
    sequences: Sequences, rows: np.ndarray, targets: np.ndarray, cluster: Cluster
) -> dict[str, np.ndarray]:
    """This worker's share of a global batch, which has a row of `targets` for each of `rows`.

    Each replica gets a like share of the tokens, sorted by length, so that a micro-batch has
    little padding. `slots` says where each row belongs.
    """
    by_length = np.argsort(sequences.lengths[rows], kind="stable")
    by_replica = by_length.reshape(-1, cluster.replicas).T  # dealt in turn, like cards
    slots = by_replica.ravel()[cluster.own_rows(len(rows))]
    own = {"slots": slots.astype(np.int32), "targets": targets[slots].astype(np.float32)}
    return sequences.batch(rows[slots]) | own


class GradCacheStep(TrainStep):
    """A step on a contrastive loss, which caches the gradients of the vectors.

    With micro-batches, a first pass keeps only the vectors. The loss gives their gradients, and a
    second pass, with the same dropout, takes those back to the weights (Gao et al. 2021).
    """

    def __init__(self, contrastive: Contrastive, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._contrastive = contrastive

    def _accumulate(
        self, batch: Tensors, weights: Tensors, inputs: StepInputs
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        if self._micro_batches > 1 or self._shapes.is_static:
            loss, upstream = self._loss(self._first_pass(batch, inputs), batch, inputs.loss_scale)
            batch = {**batch, "upstream": upstream}
            _, gradients = super()._accumulate(batch, weights, inputs)
            return loss, gradients
        # The rows are sorted by length, so the first half has less padding on its own.
        count = batch["input_ids"].shape[0]
        halves = [slice(count // 2), slice(count // 2, count)] if count > 1 else [slice(1)]
        parts = [self._shapes.trim({k: v[rows] for k, v in batch.items()}) for rows in halves]
        with tf.GradientTape() as tape:
            own = [self._vectors(part, inputs.dropout_key(n)) for n, part in enumerate(parts)]
            vectors = tf.concat(own, 0)
        loss, upstream = self._loss(vectors, batch, inputs.loss_scale)
        return loss, self._backward(tape, vectors, upstream)

    def _vectors(self, batch: Tensors, dropout_key: tf.Tensor) -> tf.Tensor:
        return tf.cast(self._contrastive.vectors(batch, self._mode(dropout_key)), tf.float32)

    def _micro_batch(self, batch: Tensors, index: tf.Tensor) -> Tensors:
        if self._shapes.is_static:
            return self._shapes.trim(super()._micro_batch(batch, index))
        # Each has a like share of the tokens, or that of the longest rows would fill the memory.
        lengths = tf.reduce_sum(batch["input_mask"], 1)
        count = self._micro_batches
        bounds = index + tf.range(2)
        starts = tf.cumsum(lengths, exclusive=True) * count
        rows = tf.searchsorted(starts, bounds * tf.reduce_sum(lengths))
        rows = tf.minimum(rows, lengths.shape[0] - count + bounds)  # each later one needs a row
        return self._shapes.trim({name: v[rows[0] : rows[1]] for name, v in batch.items()})

    def _first_pass(self, batch: Tensors, inputs: StepInputs) -> tf.Tensor:
        vectors_of = self._vectors
        if self._shapes.is_static:
            vectors_of = steps.traced(self._vectors, compiled=True)

        def add(index: tf.Tensor, parts: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
            vectors = vectors_of(self._micro_batch(batch, index), inputs.dropout_key(index))
            return index + 1, parts.write(index, vectors)

        start = 0, tf.TensorArray(tf.float32, self._micro_batches)
        _, parts = tf.while_loop(
            lambda index, _: index < self._micro_batches, add, start, parallel_iterations=1
        )
        return parts.concat()

    def _loss(
        self, vectors: tf.Tensor, batch: Tensors, loss_scale: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """This replica's share of the whole batch's loss, and its own vectors' gradients."""
        replicas = self.cluster.replicas
        slots = batch["slots"]

        def placed(rows: tf.Tensor) -> tf.Tensor:
            """In the global batch, with zeros for the other replicas' rows."""
            return tf.scatter_nd(slots[:, None], rows, [slots.shape[0] * replicas, rows.shape[1]])

        whole, targets = sum_over_replicas([placed(vectors), placed(batch["targets"])])
        with tf.GradientTape() as tape:
            tape.watch(whole)
            loss = self._contrastive.loss(whole, targets)
        upstream = tf.gather(tf.convert_to_tensor(tape.gradient(loss, whole)), slots)
        if self.scales_loss:
            upstream *= loss_scale
        return loss[None] / replicas, upstream

    def _gradients(
        self, batch: Tensors, weights: Tensors, dropout_key: tf.Tensor, loss_scale: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        with tf.GradientTape() as tape:
            vectors = self._vectors(batch, dropout_key)
        return tf.zeros(1), self._backward(tape, vectors, batch["upstream"])
