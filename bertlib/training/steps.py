"""One training step, traced."""

import collections
import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from bertlib.frameworks import keras, tf
from bertlib.models.weights import MOMENT_SUFFIXES
from bertlib.nn.devices import Cluster, Shapes
from bertlib.nn.heads import TaskModel, Tensors
from bertlib.nn.layers import checkpoint_name
from bertlib.nn.mode import Mode, make_key
from bertlib.training.used_rows import UsedRows
from optimization import AdamWeightDecayOptimizer

_LAYER = re.compile(r"layer_\d+")


class StepResult(NamedTuple):
    loss: float
    gradient_norm: float
    learning_rate: float
    must_stop: bool  # true on all workers if it was on any
    figures: dict[str, float]  # the model's own, for the log


class StepInputs(NamedTuple):
    """What a traced step takes beside its batch."""

    step: tf.Tensor
    seed: tf.Tensor  # two ints
    rate: tf.Tensor
    loss_scale: tf.Tensor
    must_stop: tf.Tensor

    def dropout_key(self, micro_batch: tf.Tensor | int) -> tf.Tensor:
        return make_key(self.seed, self.step, micro_batch)


class _Layer(NamedTuple):
    """The weights that are updated together: a transformer layer's, or others of the same rate."""

    names: tuple[str, ...]  # such as ("layer_3",)
    share_of_rate: float


class _Update(NamedTuple):
    gradient: tf.Tensor
    variable: tf.Variable
    mean: tf.Variable  # Adam's moments
    square: tf.Variable
    name: str


def traced(function: Callable, compiled: bool = False) -> Callable:
    return tf.function(function, autograph=False, jit_compile=compiled)


@contextlib.contextmanager
def _without_graph_optimizer() -> Iterator[None]:
    """On a CPU it takes seconds for a step's graph, and makes that no faster."""
    earlier = tf.config.optimizer.get_experimental_options()["disable_meta_optimizer"]
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": earlier})


def sum_over_replicas(values: Any) -> Any:
    context = tf.distribute.get_replica_context()
    if context.num_replicas_in_sync == 1:
        return values
    # The identity puts a value that all replicas share on this replica's device.
    return context.all_reduce("SUM", tf.nest.map_structure(tf.identity, values))


class TrainStep:
    """One update of the weights, from this worker's rows of a global batch.

    The rate and the seed are arguments of the trace, so that it can serve several runs.
    Given `used_ids` [vocabulary], it updates only those rows of the word table in each step.
    """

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
        used_ids: np.ndarray | None = None,
    ) -> None:
        self.model = model
        self.cluster = cluster
        self._optimizer = optimizer
        self._shapes = shapes
        self._micro_batches = micro_batches
        self._recomputes = recomputes
        self._layer_decay = layer_decay
        self._weights = model.trainable_variables
        self._variables = self._weights  # what the optimizer updates for each
        self._used: UsedRows | None = None
        if used_ids is not None:
            table = model.bert.embedding_lookup.table
            self._used = UsedRows(table, used_ids, optimizer.decay_rate_of(checkpoint_name(table)))
            self._variables = [self._used.variable if w is table else w for w in self._weights]
        optimizer.build(self._variables)
        self.scales_loss = model.compute_dtype == "float16"
        self._compiled_gradients = traced(self._gradients, compiled=True)
        self._compiled_updates: dict[_Layer | None, Callable] = {}
        self._compiled_norm = traced(self._norm, compiled=True)
        self._traces: dict[tuple, Callable] = {}  # one for each shape of batch
        self._follow(optimizer.schedule, seed)

    def restart(self, schedule: Callable[[tf.Tensor], tf.Tensor], seed: int) -> None:
        """Begins another run on the same model: the moments are zero, and the traces stay."""
        for _, _, moment in self._moments():
            moment.assign(tf.zeros(moment.shape, moment.dtype))
        if self._used:
            self._used.restart()
        self._follow(schedule, seed)

    def _follow(self, schedule: Callable[[tf.Tensor], tf.Tensor], seed: int) -> None:
        # As a graph, because TensorFlow's optimizer changes the last digit of a division, and
        # stored runs have that digit. A partial keeps it from counting all runs' traces together.
        signature = [tf.TensorSpec((), tf.int64)]
        self._rate_at = tf.function(functools.partial(schedule), signature, autograph=False)
        high, low = divmod(seed % 2**62, 2**31)
        self._seed = tf.constant([low, high])

    def __call__(
        self, batch: Mapping[str, Any], step: int, loss_scale: float = 1.0, must_stop: bool = False
    ) -> StepResult:
        step_tensor = tf.constant(step, tf.int64)
        inputs = StepInputs(
            step=step_tensor,
            seed=self._seed,
            rate=self._rate_at(step_tensor),
            loss_scale=tf.constant(loss_scale, tf.float32),
            must_stop=tf.constant(float(must_stop)),
        )
        specs = {name: tf.TensorSpec(v.shape, v.dtype) for name, v in batch.items()}
        key = tuple(specs.items())
        if key not in self._traces:
            signature = [specs, tf.nest.map_structure(tf.TensorSpec.from_tensor, inputs)]
            self._traces[key] = tf.function(self._on_all_replicas, signature, autograph=False)
        is_cpu = self.cluster.device_type == "CPU"
        with _without_graph_optimizer() if is_cpu else contextlib.nullcontext():
            values = self._traces[key](batch, inputs).numpy().tolist()
        norm, rate, stops, loss, *tallies = values
        was_skipped = self.scales_loss and not math.isfinite(norm)
        if self._used and not was_skipped:
            self._used.note_update(rate * self._share_of_rate(checkpoint_name(self._used.table)))
        figures = self.model.figures(dict(zip(self.model.TALLIES, tallies, strict=True)))
        return StepResult(loss, norm, rate, bool(stops), figures)

    def catch_up(self) -> None:
        """Brings all weights up to date. Call it before the model is evaluated or saved."""
        if self._used:
            self._used.catch_up()

    def moments(self) -> dict[str, tf.Tensor]:
        """The optimizer's moments, with their names and shapes in a checkpoint."""
        return {
            name: used.expanded(moment.value) if used else moment.value
            for name, used, moment in self._moments()
        }

    def load_moments(self, stored: Mapping[str, np.ndarray]) -> None:
        """A variable that was frozen until now has none stored."""
        for name, used, moment in self._moments():
            if name in stored:
                moment.assign(used.compact(stored[name]) if used else stored[name])

    def _moments(self) -> Iterator[tuple[str, UsedRows | None, keras.Variable]]:
        for variable in self._variables:
            moments = self._optimizer.moments(variable)
            for suffix, moment in zip(MOMENT_SUFFIXES, moments, strict=True):
                yield checkpoint_name(variable) + suffix, self._rows_of(variable), moment

    def _rows_of(self, variable: keras.Variable) -> UsedRows | None:
        return self._used if self._used and variable is self._used.variable else None

    def _on_all_replicas(self, batch: Tensors, inputs: StepInputs) -> tf.Tensor:
        strategy = self.cluster.strategy
        parts = self.cluster.split(self._shapes.trim(batch))
        results = strategy.run(self._on_replica, (parts, inputs))
        return strategy.experimental_local_results(results)[0]

    @tf.autograph.experimental.do_not_convert
    def _on_replica(self, batch: Tensors, inputs: StepInputs) -> tf.Tensor:
        weights = sum_over_replicas(dict(self.model.loss_weights(batch)))
        totals, gradients = self._accumulate(batch, weights, inputs)
        totals, must_stop, *gradients = sum_over_replicas([totals, inputs.must_stop, *gradients])
        norm = self._update(gradients, inputs.rate, inputs.step, inputs.loss_scale)
        return tf.concat([[norm, inputs.rate, must_stop], totals], 0)

    def _accumulate(
        self, batch: Tensors, weights: Tensors, inputs: StepInputs
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        gradients_of = self._compiled_gradients if self._shapes.is_static else self._gradients
        if self._micro_batches == 1:
            return gradients_of(batch, weights, inputs.dropout_key(0), inputs.loss_scale)

        def add_micro_batch(index: tf.Tensor, sums: tuple) -> tuple[tf.Tensor, tuple]:
            micro_batch = self._micro_batch(batch, index)
            parts = gradients_of(micro_batch, weights, inputs.dropout_key(index), inputs.loss_scale)
            return index + 1, tf.nest.map_structure(tf.add, sums, parts)

        zeros = (
            tf.zeros(1 + len(self.model.TALLIES)),
            [tf.zeros(variable.shape) for variable in self._variables],
        )
        # One at a time, since the point is to hold only one micro-batch's activations.
        _, sums = tf.while_loop(
            lambda index, _: index < self._micro_batches,
            add_micro_batch,
            (0, zeros),
            parallel_iterations=1,
        )
        return sums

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
        gradients = tape.gradient(result, [weight.value for weight in self._weights], upstream)
        dense = []
        for gradient, variable in zip(gradients, self._variables, strict=True):
            used = self._rows_of(variable)
            gradient = used.gradient(gradient) if used else tf.convert_to_tensor(gradient)
            dense.append(tf.ensure_shape(gradient, variable.shape))
        return dense

    def _update(
        self, gradients: list[tf.Tensor], rate: tf.Tensor, step: tf.Tensor, loss_scale: tf.Tensor
    ) -> tf.Tensor:
        norm = self._compiled_norm(gradients, loss_scale)
        # Without their numbers the layers look alike, so that they can share a trace.
        layers = collections.defaultdict(list)
        for gradient, variable in zip(gradients, self._variables, strict=True):
            name = checkpoint_name(variable)
            layer = _Layer(tuple(_LAYER.findall(name)), self._share_of_rate(name))
            mean, square = self._optimizer.moments(variable)
            unnumbered = _LAYER.sub("layer_0", name)
            update = _Update(gradient, variable.value, mean.value, square.value, unnumbered)
            layers[layer].append(update)

        def apply() -> None:
            for layer, updates in layers.items():
                own_rate = rate * layer.share_of_rate
                self._compiled_update(layer)(updates, norm, own_rate, step, loss_scale)
            if self._used:
                self._used.write_back()

        if self.scales_loss:  # an overflow then costs a step, not the run
            tf.cond(tf.math.is_finite(norm), apply, lambda: None)
        else:
            apply()
        return norm

    def _compiled_update(self, layer: _Layer) -> Callable:
        """On one device, all layers share a function, and XLA compiles for only one of them.

        Under a strategy, a trace keeps the variables of its first call, so each layer has its own.
        """
        key = layer if tf.distribute.has_strategy() else None
        if key not in self._compiled_updates:
            self._compiled_updates[key] = traced(self._update_layer, compiled=True)
        return self._compiled_updates[key]

    def _share_of_rate(self, name: str) -> float:
        """The head has the whole rate. The embeddings count as a layer below the first."""
        if name.startswith("bert/embeddings"):
            index = -1
        elif layer := re.match(r"bert/encoder/layer_(\d+)", name):
            index = int(layer[1])
        else:
            return 1.0
        return self._layer_decay ** (self.model.config.distinct_layers() - index)

    def _unscaled(self, gradient: tf.Tensor, loss_scale: tf.Tensor) -> tf.Tensor:
        return gradient / loss_scale if self.scales_loss else gradient

    def _norm(self, gradients: list[tf.Tensor], loss_scale: tf.Tensor) -> tf.Tensor:
        return tf.linalg.global_norm([self._unscaled(each, loss_scale) for each in gradients])

    def _update_layer(
        self,
        updates: list[_Update],
        norm: tf.Tensor,
        rate: tf.Tensor,
        step: tf.Tensor,
        scale: tf.Tensor,
    ) -> None:
        gradients = [self._unscaled(update.gradient, scale) for update in updates]
        clipped = self._optimizer.clip(gradients, norm)
        for gradient, (_, variable, mean, square, name) in zip(clipped, updates, strict=True):
            self._optimizer.update(gradient, variable, mean, square, name, rate, step)
