"""One training step, traced."""

import collections
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from bertlib.frameworks import keras, tf
from bertlib.models.weights import MOMENT_SUFFIXES
from bertlib.nn.devices import Cluster, Shapes
from bertlib.nn.heads import TaskModel, Tensors
from bertlib.nn.layers import checkpoint_name
from bertlib.nn.mode import Mode, make_key
from bertlib.tokenizer.sequences import Sequences
from optimization import AdamWeightDecayOptimizer

_LAYER = re.compile(r"layer_\d+")


class StepResult(NamedTuple):
    loss: float
    gradient_norm: float
    learning_rate: float
    must_stop: bool  # true on all workers if it was on any
    figures: dict[str, float]  # the model's own, for the log


def traced(function: Callable, compiled: bool = False) -> Callable:
    return tf.function(function, autograph=False, jit_compile=compiled)


def sum_over_replicas(values: Any) -> Any:
    context = tf.distribute.get_replica_context()
    if context.num_replicas_in_sync == 1:
        return values
    # The identity puts a value that all replicas share on this replica's device.
    return context.all_reduce("SUM", tf.nest.map_structure(tf.identity, values))


class TrainStep:
    """One update of the weights, from this worker's rows of a global batch."""

    def __init__(
        self,
        model: TaskModel,
        optimizer: AdamWeightDecayOptimizer,
        cluster: Cluster,
        shapes: Shapes,
        seed: int,
        micro_batches: int = 1,
        recomputes: bool = False,
        layer_decay: float = 1.0,
    ) -> None:
        self.model, self._optimizer = model, optimizer
        self.cluster, self._shapes = cluster, shapes
        self._seed, self._micro_batches, self._recomputes = seed, micro_batches, recomputes
        self._variables, self._layer_decay = model.trainable_variables, layer_decay
        self.scales_loss = model.compute_dtype == "float16"
        self._compiled_gradients = traced(self._gradients, compiled=True)
        self._compiled_updates: dict[tuple, Callable] = {}
        self._compiled_norm = traced(self._norm, compiled=True)
        self._function: Callable | None = None

    def __call__(
        self, batch: Mapping[str, Any], step: int, loss_scale: float = 1.0, must_stop: bool = False
    ) -> StepResult:
        if self._function is None:
            scalars = [tf.TensorSpec((), dtype) for dtype in (tf.int64, tf.float32, tf.float32)]
            specs = {name: tf.TensorSpec(v.shape, v.dtype) for name, v in batch.items()}
            self._function = tf.function(self._on_all_replicas, [specs, *scalars], autograph=False)
        values = self._function(batch, step, loss_scale, float(must_stop)).numpy().tolist()
        norm, rate, stops, loss, *tallies = values
        figures = self.model.figures(dict(zip(self.model.TALLIES, tallies, strict=True)))
        return StepResult(loss, norm, rate, bool(stops), figures)

    def moments(self) -> dict[str, keras.Variable]:
        """The optimizer's variables, by their names in a checkpoint."""
        return {
            checkpoint_name(variable) + suffix: moment
            for variable in self._variables
            for suffix, moment in zip(
                MOMENT_SUFFIXES, self._optimizer.moments(variable), strict=True
            )
        }

    def _on_all_replicas(self, batch: Tensors, *scalars: tf.Tensor) -> tf.Tensor:
        strategy, parts = self.cluster.strategy, self.cluster.split(self._shapes.trim(batch))
        results = strategy.run(self._on_replica, (parts, *scalars))
        return strategy.experimental_local_results(results)[0]

    @tf.autograph.experimental.do_not_convert
    def _on_replica(
        self, batch: Tensors, step: tf.Tensor, loss_scale: tf.Tensor, must_stop: tf.Tensor
    ) -> tf.Tensor:
        weights = sum_over_replicas(dict(self.model.loss_weights(batch)))
        totals, gradients = self._accumulate(batch, weights, step, loss_scale)
        totals, must_stop, *gradients = sum_over_replicas([totals, must_stop, *gradients])
        rate = self._optimizer.schedule(step)
        norm = self._update(gradients, rate, step, loss_scale)
        return tf.concat([[norm, rate, must_stop], totals], 0)

    def _accumulate(
        self, batch: Tensors, weights: Tensors, step: tf.Tensor, loss_scale: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        gradients_of = self._compiled_gradients if self._shapes.is_static else self._gradients
        if self._micro_batches == 1:
            return gradients_of(batch, weights, self._key(step, 0), loss_scale)

        def add_micro_batch(index: tf.Tensor, sums: Any) -> tuple[tf.Tensor, Any]:
            micro_batch = self._micro_batch(batch, index)
            parts = gradients_of(micro_batch, weights, self._key(step, index), loss_scale)
            return index + 1, tf.nest.map_structure(tf.add, sums, parts)

        zeros = (
            tf.zeros(1 + len(self.model.TALLIES)),
            [tf.zeros(variable.shape) for variable in self._variables],
        )
        # One at a time, since the point is to hold only one micro-batch's activations.
        return tf.while_loop(
            lambda index, _: index < self._micro_batches,
            add_micro_batch,
            (0, zeros),
            parallel_iterations=1,
        )[1]

    def _key(self, step: tf.Tensor, index: tf.Tensor | int) -> tf.Tensor:
        return make_key(tf.constant([self._seed % 2**31, self._seed // 2**31 % 2**31]), step, index)

    def _mode(self, dropout_key: tf.Tensor) -> Mode:
        return Mode(not self._shapes.is_static, dropout_key, recomputes=self._recomputes)

    def _micro_batch(self, batch: Tensors, index: tf.Tensor) -> Tensors:
        rows = batch["input_ids"].shape[0] // self._micro_batches
        own = index * rows + tf.range(rows)
        return {name: tf.gather(values, own) for name, values in batch.items()}

    def _gradients(
        self, batch: Tensors, weights: Tensors, dropout_key: tf.Tensor, loss_scale: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """These rows' share of the global batch's loss and tallies, and of its gradients."""
        with tf.GradientTape() as tape:
            sums = self.model.loss_sums(batch, self._mode(dropout_key))
            loss = self.model.total_loss(sums, weights)
            scaled_loss = loss * loss_scale if self.scales_loss else loss
        totals = tf.stack([loss, *(sums[name] for name in self.model.TALLIES)])
        return totals, self._backward(tape, scaled_loss)

    def _backward(
        self, tape: tf.GradientTape, result: tf.Tensor, upstream: tf.Tensor | None = None
    ) -> list[tf.Tensor]:
        gradients = tape.gradient(result, [v.value for v in self._variables], upstream)
        return [
            tf.ensure_shape(tf.convert_to_tensor(gradient), variable.shape)
            for gradient, variable in zip(gradients, self._variables, strict=True)
        ]

    def _update(
        self, gradients: list[tf.Tensor], rate: tf.Tensor, step: tf.Tensor, loss_scale: tf.Tensor
    ) -> tf.Tensor:
        norm = self._compiled_norm(gradients, loss_scale)
        # Without their numbers the layers look alike, so that they can share a trace.
        layers = collections.defaultdict(list)
        for gradient, variable in zip(gradients, self._variables, strict=True):
            name = checkpoint_name(variable)
            state = [x.value for x in (variable, *self._optimizer.moments(variable))]
            entry = gradient, *state, _LAYER.sub("layer_0", name)
            layers[self._share_of_rate(name), *_LAYER.findall(name)].append(entry)

        def apply() -> None:
            for layer, entries in layers.items():
                self._compiled_update(layer)(entries, norm, rate * layer[0], step, loss_scale)

        if self.scales_loss:  # an overflow then costs a step, not the run
            tf.cond(tf.math.is_finite(norm), apply, lambda: None)
        else:
            apply()
        return norm

    def _compiled_update(self, layer: tuple) -> Callable:
        """On one device, all layers share a function, and XLA compiles for only one of them.

        Under a strategy, a trace keeps the variables of its first call, so each layer has its own.
        """
        key = layer if tf.distribute.has_strategy() else ()
        if key not in self._compiled_updates:
            self._compiled_updates[key] = traced(self._update_layer, compiled=True)
        return self._compiled_updates[key]

    def _share_of_rate(self, name: str) -> float:
        """The head has the whole rate. The embeddings count as a layer below the first."""
        layer = re.match(r"bert/(?:embeddings|encoder/layer_(\d+))", name)
        if self._layer_decay == 1 or not layer:
            return 1.0
        return self._layer_decay ** (self.model.config.num_hidden_layers - int(layer[1] or -1))

    def _unscaled(self, gradient: tf.Tensor, loss_scale: tf.Tensor) -> tf.Tensor:
        return gradient / loss_scale if self.scales_loss else gradient

    def _norm(self, gradients: list[tf.Tensor], loss_scale: tf.Tensor) -> tf.Tensor:
        return tf.linalg.global_norm([self._unscaled(each, loss_scale) for each in gradients])

    def _update_layer(
        self, entries: list, norm: tf.Tensor, rate: tf.Tensor, step: tf.Tensor, scale: tf.Tensor
    ) -> None:
        for gradient, variable, mean, square, name in entries:
            (clipped,) = self._optimizer.clip([self._unscaled(gradient, scale)], norm)
            self._optimizer.update(clipped, variable, mean, square, name, rate, step)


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
    slots = by_length.reshape(-1, cluster.replicas).T.ravel()[cluster.own_rows(len(rows))]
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
        return tf.cast(self._contrastive.vectors(batch, self._mode(dropout_key)), tf.float32)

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
        return tf.reshape(parts.stack(), [-1, self.model.config.hidden_size])

    def _loss(
        self, vectors: tf.Tensor, batch: Tensors, loss_scale: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """This replica's share of the whole batch's loss, and its own vectors' gradients."""
        replicas, slots = self.cluster.replicas, batch["slots"]
        whole, targets = sum_over_replicas(
            [
                tf.scatter_nd(slots[:, None], own, [slots.shape[0] * replicas, own.shape[1]])
                for own in (vectors, batch["targets"])
            ]
        )
        with tf.GradientTape() as tape:
            tape.watch(whole)
            loss = self._contrastive.loss(whole, targets)
        upstream = tf.gather(tf.convert_to_tensor(tape.gradient(loss, whole)), slots)
        return loss[None] / replicas, upstream * loss_scale if self.scales_loss else upstream

    def _gradients(
        self, batch: Tensors, weights: Tensors, dropout_key: tf.Tensor, loss_scale: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        with tf.GradientTape() as tape:
            vectors = self._vectors(batch, dropout_key)
        return tf.zeros(1), self._backward(tape, vectors, batch["upstream"])
