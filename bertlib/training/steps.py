"""The traced functions that do a run's arithmetic: a training step, and a forward pass."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from bertlib.errors import UserError
from bertlib.frameworks import tf
from bertlib.nn.dropout import make_key
from bertlib.nn.mode import Mode
from bertlib.nn.shapes import Shapes
from bertlib.nn.task_model import TaskModel, Tensors
from bertlib.training.devices import Cluster


class StepResult(NamedTuple):
    loss: float
    gradient_norm: float
    learning_rate: float
    must_stop: bool  # true on all workers if it was on any


def _traced(function: Callable, compiled: bool = False) -> Callable:
    return tf.function(function, autograph=False, jit_compile=compiled)


def _batch_signature(batch: Mapping[str, Any], fixed_rows: bool) -> dict[str, tf.TensorSpec]:
    """Leaves the number of rows open, unless told, so that one trace serves all batches."""
    return {
        name: tf.TensorSpec((len(values) if fixed_rows else None, *values.shape[1:]), values.dtype)
        for name, values in batch.items()
    }


def _sum_over_replicas(values: Any) -> Any:
    context = tf.distribute.get_replica_context()
    if context.num_replicas_in_sync == 1:
        return values
    # The identity puts a value that all replicas share on this replica's device.
    return context.all_reduce("SUM", tf.nest.map_structure(tf.identity, values))


def require_finite(outputs: Iterable[np.ndarray]) -> None:
    if not all(np.isfinite(values).all() for values in outputs):
        raise UserError(
            "The model's outputs are not finite. Its weights may come from a run that "
            "diverged, or overflow 16 bits. Use another checkpoint, or float32."
        )


class TrainStep:
    """One update of the weights, from this worker's rows of a global batch.

    The optimizer must offer `clip`, and is given each step's rate by `schedule`.
    """

    def __init__(
        self,
        model: TaskModel,
        optimizer: Any,
        schedule: Callable[[tf.Tensor], tf.Tensor],
        cluster: Cluster,
        shapes: Shapes,
        seed: int,
        micro_batches: int = 1,
    ) -> None:
        self._model, self._optimizer, self._schedule = model, optimizer, schedule
        self._cluster, self._shapes = cluster, shapes
        self._seed, self._micro_batches = seed, micro_batches
        self._variables = model.trainable_variables
        self.scales_loss = model.compute_dtype == "float16"
        self._compiled_gradients = _traced(self._gradients, compiled=True)
        self._compiled_update = _traced(self._update, compiled=True)
        self._function: Callable | None = None

    def __call__(
        self, batch: Mapping[str, Any], step: int, loss_scale: float = 1.0, must_stop: bool = False
    ) -> StepResult:
        if self._function is None:
            scalars = [tf.TensorSpec((), dtype) for dtype in (tf.int64, tf.float32, tf.float32)]
            self._function = tf.function(
                self._on_all_replicas, [_batch_signature(batch, True), *scalars], autograph=False
            )
        loss, norm, rate, stops = self._function(batch, step, loss_scale, float(must_stop)).numpy()
        return StepResult(float(loss), float(norm), float(rate), bool(stops))

    def _on_all_replicas(self, batch: Tensors, *scalars: tf.Tensor) -> tf.Tensor:
        strategy, parts = self._cluster.strategy, self._cluster.split(self._shapes.trim(batch))
        results = strategy.run(self._on_replica, (parts, *scalars))
        return strategy.experimental_local_results(results)[0]

    @tf.autograph.experimental.do_not_convert
    def _on_replica(
        self, batch: Tensors, step: tf.Tensor, loss_scale: tf.Tensor, must_stop: tf.Tensor
    ) -> tf.Tensor:
        weights = _sum_over_replicas(dict(self._model.loss_weights(batch)))
        loss, gradients = self._accumulate(batch, weights, step, loss_scale)
        loss, must_stop, *gradients = _sum_over_replicas([loss, must_stop, *gradients])
        rate = self._schedule(step)
        norm = self._compiled_update(gradients, rate, step, loss_scale)
        return tf.stack([loss, norm, rate, must_stop])

    def _accumulate(
        self, batch: Tensors, weights: Tensors, step: tf.Tensor, loss_scale: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        gradients_of = self._compiled_gradients if self._shapes.is_static else self._gradients
        seed = tf.constant([self._seed % 2**31, self._seed // 2**31 % 2**31])
        if self._micro_batches == 1:
            return gradients_of(batch, weights, make_key(seed, step, 0), loss_scale)
        rows = batch["input_ids"].shape[0] // self._micro_batches

        def add_micro_batch(index: tf.Tensor, sums: Any) -> tuple[tf.Tensor, Any]:
            own = index * rows + tf.range(rows)
            micro_batch = {name: tf.gather(values, own) for name, values in batch.items()}
            parts = gradients_of(micro_batch, weights, make_key(seed, step, index), loss_scale)
            return index + 1, tf.nest.map_structure(tf.add, sums, parts)

        zeros = tf.zeros(()), [tf.zeros(variable.shape) for variable in self._variables]
        # One at a time, since the point is to hold only one micro-batch's activations.
        return tf.while_loop(
            lambda index, _: index < self._micro_batches,
            add_micro_batch,
            (0, zeros),
            parallel_iterations=1,
        )[1]

    def _gradients(
        self, batch: Tensors, weights: Tensors, dropout_key: tf.Tensor, loss_scale: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """These rows' share of the global batch's loss, and of its gradients."""
        mode = Mode(unpadded=not self._shapes.is_static, dropout_key=dropout_key)
        with tf.GradientTape() as tape:
            loss = self._model.total_loss(self._model.loss_sums(batch, mode), weights)
            scaled_loss = loss * loss_scale if self.scales_loss else loss
        gradients = tape.gradient(scaled_loss, [variable.value for variable in self._variables])
        return loss, [
            tf.ensure_shape(tf.convert_to_tensor(gradient), variable.shape)
            for gradient, variable in zip(gradients, self._variables, strict=True)
        ]

    def _update(
        self, gradients: list[tf.Tensor], rate: tf.Tensor, step: tf.Tensor, loss_scale: tf.Tensor
    ) -> tf.Tensor:
        if self.scales_loss:
            gradients = [gradient / loss_scale for gradient in gradients]
        norm = tf.linalg.global_norm(gradients)

        def apply() -> None:
            clipped = self._optimizer.clip(gradients, norm)
            for gradient, variable in zip(clipped, self._variables, strict=True):
                self._optimizer.update_step(gradient, variable, rate, step)

        if self.scales_loss:  # an overflow then costs a step, not the run
            tf.cond(tf.math.is_finite(norm), apply, lambda: None)
        else:
            apply()
        return norm


class ForwardPass:
    """A model's `row_outputs` for a batch, shared out over all replicas and gathered again."""

    def __init__(self, model: TaskModel, cluster: Cluster, shapes: Shapes) -> None:
        self._cluster, self._shapes = cluster, shapes
        mode = Mode(unpadded=not shapes.is_static)
        self._outputs = functools.partial(model.row_outputs, mode=mode)
        if shapes.is_static:
            self._outputs = _traced(self._outputs, compiled=True)  # type: ignore[assignment]
        self._functions: dict[Any, Callable] = {}

    def rows_at(self, length: int, batch_size: int) -> int:
        """How many rows of this length have the tokens of `batch_size` full-length rows."""
        if self._shapes.is_static:
            return batch_size
        return batch_size * self._shapes.max_length // length

    def __call__(self, batch: Mapping[str, np.ndarray], batch_size: int) -> dict[str, np.ndarray]:
        rows, replicas = len(batch["input_ids"]), self._cluster.replicas
        full_rows = max(rows, batch_size) if self._shapes.is_static else rows
        full_rows = -(-full_rows // replicas) * replicas
        # Copies of the last row fill the batch.
        own = np.minimum(np.arange(full_rows), rows - 1)[self._cluster.own_rows(full_rows)]
        batch = {name: values[own] for name, values in batch.items()}
        signature = _batch_signature(batch, self._shapes.is_fixed)
        key = tuple(signature.items())
        if key not in self._functions:
            self._functions[key] = tf.function(self._on_all_replicas, [signature], autograph=False)
        outputs = {name: v.numpy()[:rows] for name, v in self._functions[key](batch).items()}
        require_finite(outputs.values())
        return outputs

    def _on_all_replicas(self, batch: Tensors) -> Tensors:
        strategy, parts = self._cluster.strategy, self._cluster.split(self._shapes.trim(batch))
        on_replica = tf.autograph.experimental.do_not_convert(lambda part: self._outputs(part))
        outputs = strategy.run(on_replica, (parts,))
        if self._cluster.replicas == 1:
            return outputs
        return {name: strategy.gather(values, axis=0) for name, values in outputs.items()}
