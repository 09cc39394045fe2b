"""A training step whose loss compares each row of the global batch with all others."""

from typing import Any

import numpy as np

from bertlib.features.sequences import Sequences
from bertlib.frameworks import tf
from bertlib.nn.task_model import Tensors
from bertlib.training.devices import Cluster
from bertlib.training.steps import TrainStep, sum_over_replicas, traced


def own_part(
    sequences: Sequences, rows: np.ndarray, targets: np.ndarray, cluster: Cluster
) -> dict[str, np.ndarray]:
    """This worker's share of a global batch, which has a row of `targets` for each of `rows`.

    Each replica gets a like share of the tokens, sorted by length, so that a micro-batch has
    little padding. `slots` says where each row belongs.
    """
    by_length = np.argsort(sequences.lengths[rows], kind="stable")
    slots = by_length.reshape(-1, cluster.replicas).T.ravel()[cluster.own_rows(len(rows))]
    own = {"slots": slots.astype(np.int32), "targets": targets[slots].astype(np.float32)}
    return sequences.batch(rows[slots]) | own


class WholeBatchStep(TrainStep):
    """For a model with `vectors(batch, mode)` and `batch_loss(vectors, targets)`.

    With micro-batches, a first pass keeps only the vectors. The loss gives their gradients, and a
    second pass, with the same dropout, takes those back to the weights (Gao et al. 2021).
    """

    _model: Any

    def _accumulate(
        self, batch: Tensors, weights: Tensors, step: tf.Tensor, loss_scale: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        if self._micro_batches > 1 or self._shapes.is_static:
            loss, upstream = self._loss(self._first_pass(batch, step), batch, loss_scale)
            batch = {**batch, "upstream": upstream}
            return loss, super()._accumulate(batch, weights, step, loss_scale)[1]
        count = batch["input_ids"].shape[0]
        halves = [slice(count // 2), slice(count // 2, count)] if count > 1 else [slice(1)]
        parts = [self._shapes.trim({k: v[rows] for k, v in batch.items()}) for rows in halves]
        with tf.GradientTape() as tape:
            own = [self._vectors(part, self._key(step, n)) for n, part in enumerate(parts)]
            vectors = tf.concat(own, 0)
        loss, upstream = self._loss(vectors, batch, loss_scale)
        return loss, self._backward(tape, vectors, upstream)

    def _vectors(self, batch: Tensors, dropout_key: tf.Tensor) -> tf.Tensor:
        return tf.cast(self._model.vectors(batch, self._mode(dropout_key)), tf.float32)

    def _micro_batch(self, batch: Tensors, index: tf.Tensor) -> Tensors:
        return self._shapes.trim(super()._micro_batch(batch, index))

    def _first_pass(self, batch: Tensors, step: tf.Tensor) -> tf.Tensor:
        vectors_of = traced(self._vectors, True) if self._shapes.is_static else self._vectors

        def add(index: tf.Tensor, parts: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
            vectors = vectors_of(self._micro_batch(batch, index), self._key(step, index))
            return index + 1, parts.write(index, vectors)

        start = 0, tf.TensorArray(tf.float32, self._micro_batches)
        _, parts = tf.while_loop(
            lambda index, _: index < self._micro_batches, add, start, parallel_iterations=1
        )
        return tf.reshape(parts.stack(), [-1, self._model.config.hidden_size])

    def _loss(
        self, vectors: tf.Tensor, batch: Tensors, loss_scale: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """This replica's share of the whole batch's loss, and its own vectors' gradients."""
        replicas, slots = self._cluster.replicas, batch["slots"]
        whole, targets = sum_over_replicas(
            [
                tf.scatter_nd(slots[:, None], own, [slots.shape[0] * replicas, own.shape[1]])
                for own in (vectors, batch["targets"])
            ]
        )
        with tf.GradientTape() as tape:
            tape.watch(whole)
            loss = self._model.batch_loss(whole, targets)
        upstream = tf.gather(tf.convert_to_tensor(tape.gradient(loss, whole)), slots)
        return loss[None] / replicas, upstream * loss_scale if self.scales_loss else upstream

    def _gradients(
        self, batch: Tensors, weights: Tensors, dropout_key: tf.Tensor, loss_scale: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        with tf.GradientTape() as tape:
            vectors = self._vectors(batch, dropout_key)
        return tf.zeros(1), self._backward(tape, vectors, batch["upstream"])
