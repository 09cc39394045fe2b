"""The original's Adam with its weight decay, clipping and schedule; and AdamW and Muon."""

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from bertlib.errors import UserError
from bertlib.frameworks import keras, ops, tf
from bertlib.nn.layers import checkpoint_name
from bertlib.tf1 import scopes

__all__ = [
    "AdamWeightDecayOptimizer", "Muon", "WarmupInverseSqrtDecay", "WarmupLinearDecay",
    "create_named_optimizer", "create_optimizer", "create_seq2seq_optimizer",
]  # fmt: skip

LearningRate: TypeAlias = float | keras.optimizers.schedules.LearningRateSchedule

_LEFT_OUT: Any = object()


def create_optimizer(
    loss: tf.Tensor = _LEFT_OUT,
    init_lr: float = _LEFT_OUT,
    num_train_steps: int = _LEFT_OUT,
    num_warmup_steps: int | None = _LEFT_OUT,
    use_tpu: bool = False,
) -> "tf.Operation | AdamWeightDecayOptimizer":
    """The whole recipe with which BERT is pre-trained and fine-tuned.

    It clips the gradients to a norm of 1, and applies Adam without bias correction. Weights decay,
    except in layer norms and biases. The rate warms up, then falls in a straight line to 0.

    With a `loss`, in a `tf.compat.v1` graph, it gives the op that trains for one step and advances
    the global step. `create_optimizer(init_lr, num_train_steps, num_warmup_steps)`, with three
    arguments, gives a Keras optimizer.
    """
    arguments: tuple[Any, ...] = (loss, init_lr, num_train_steps, num_warmup_steps)
    given = [argument for argument in arguments if argument is not _LEFT_OUT]
    if len(given) == 4:
        return _create_train_op(loss, init_lr, num_train_steps, num_warmup_steps, use_tpu)
    if len(given) != 3 or tf.is_symbolic_tensor(loss):
        raise TypeError("create_optimizer needs init_lr, num_train_steps and num_warmup_steps.")
    return _create_keras_optimizer(*given)  # those given by position have moved up by one


def _create_keras_optimizer(
    init_lr: float, num_train_steps: int, num_warmup_steps: int | None
) -> "AdamWeightDecayOptimizer":
    schedule = WarmupLinearDecay(init_lr, num_train_steps, num_warmup_steps or 0)
    return create_named_optimizer("bert_adam", schedule)


def _create_train_op(
    loss: tf.Tensor,
    init_lr: float,
    num_train_steps: int,
    num_warmup_steps: int | None,
    use_tpu: bool,
) -> tf.Operation:
    if not scopes.in_graph():
        raise UserError(
            "create_optimizer(loss, ...) needs a tf.compat.v1 graph. Outside one, leave out "
            "loss and use_tpu, and you get a Keras optimizer."
        )
    optimizer = _create_keras_optimizer(init_lr, num_train_steps, num_warmup_steps)
    step = tf.compat.v1.train.get_or_create_global_step()
    trainable = tf.compat.v1.trainable_variables()
    gradients = []
    variables = []
    for gradient, variable in zip(tf.gradients(loss, trainable), trainable, strict=True):
        if gradient is not None:
            gradients.append(tf.convert_to_tensor(gradient))
            variables.append(variable)
    gradients = optimizer.clip(gradients)
    if use_tpu:
        gradients = [tf.compat.v1.tpu.cross_replica_sum(gradient) for gradient in gradients]
    update = optimizer.apply_gradients(zip(gradients, variables, strict=True), step)
    with tf.control_dependencies([update]):
        return tf.group(step.assign_add(1))


def create_named_optimizer(
    name: str, learning_rate: LearningRate, weight_decay_rate: float = 0.01
) -> "AdamWeightDecayOptimizer":
    """The optimizer "bert_adam", "adamw" or "muon". All decay and clip as BERT's does."""
    kinds = {"bert_adam": AdamWeightDecayOptimizer, "adamw": AdamWeightDecayOptimizer, "muon": Muon}
    return kinds[name](
        learning_rate,
        weight_decay_rate,
        beta_2=0.999 if name == "bert_adam" else 0.98,
        exclude_from_weight_decay=["LayerNorm", "layer_norm", "bias"],
        max_gradient_norm=1.0,
        bias_correction=name != "bert_adam",
    )


def create_seq2seq_optimizer(
    peak_lr: float, num_warmup_steps: int, name: str = "bert_adam"
) -> "AdamWeightDecayOptimizer":
    """By default as in "Attention Is All You Need": plain Adam, without decay or clipping."""
    schedule = WarmupInverseSqrtDecay(peak_lr, num_warmup_steps)
    if name != "bert_adam":
        return create_named_optimizer(name, schedule)
    return AdamWeightDecayOptimizer(schedule, beta_2=0.98, epsilon=1e-9, bias_correction=True)


@keras.saving.register_keras_serializable("bert")
class AdamWeightDecayOptimizer(keras.optimizers.Optimizer):
    """Adam as BERT uses it. The decay is added to the update, and so bypasses the moments.

    `exclude_from_weight_decay` holds regular expressions, which are searched for in a variable's
    checkpoint name, or in its Keras path if it has none. `max_gradient_norm` clips the norm of
    all gradients together, once they are summed over the replicas. `bias_correction` makes up for
    the moments' start at zero, as plain Adam does and BERT does not.
    """

    def __init__(
        self,
        learning_rate: LearningRate,
        weight_decay_rate: float = 0.0,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-6,
        exclude_from_weight_decay: Sequence[str] | None = None,
        name: str = "AdamWeightDecayOptimizer",
        max_gradient_norm: float | None = None,
        bias_correction: bool = False,
        **kwargs: Any,
    ) -> None:
        if isinstance(learning_rate, int):
            learning_rate = float(learning_rate)
        if scopes.in_graph() and not callable(learning_rate):
            rate = learning_rate  # a number, or a tensor that holds the program's own schedule
            learning_rate = lambda _step=None: rate  # noqa: E731
        # A Saver would look for Keras's count of steps in checkpoints, so it goes elsewhere.
        with tf.Graph().as_default() if scopes.in_graph() else contextlib.nullcontext():
            super().__init__(learning_rate=learning_rate, name=name, **kwargs)
        self.weight_decay_rate = weight_decay_rate
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon
        self.decay_exclusions = list(exclude_from_weight_decay or [])
        self.max_gradient_norm = max_gradient_norm
        self.bias_correction = bias_correction

    @property
    def schedule(self) -> Callable[[tf.Tensor], tf.Tensor]:
        """The learning rate as a function of the step."""
        rate = self._learning_rate
        return rate if callable(rate) else lambda _step: ops.convert_to_tensor(rate)

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self._means = [self.add_variable_from_reference(v, "adam_m") for v in variables]
        self._squares = [self.add_variable_from_reference(v, "adam_v") for v in variables]
        self._names = list(map(checkpoint_name, variables))

    def moments(self, variable: keras.Variable) -> tuple[keras.Variable, keras.Variable]:
        """The running means of a variable's gradient and of its square."""
        index = self._get_variable_index(variable)
        return self._means[index], self._squares[index]

    def update_step(
        self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor
    ) -> None:
        name = self._names[self._get_variable_index(variable)]
        mean, square = self.moments(variable)
        self.update(gradient, variable, mean, square, name, learning_rate, None)

    def update(
        self,
        gradient: tf.Tensor,
        variable: tf.Variable,
        mean: tf.Variable,
        square: tf.Variable,
        name: str,  # the variable's, in a checkpoint
        rate: tf.Tensor,
        step: tf.Tensor | None,  # updates done so far; by default as Keras has counted them
    ) -> None:
        """Updates a variable and its moments. It looks nothing up, so one trace can serve many."""
        new_mean, new_square, update = self._adam(gradient, variable, mean, square, name, step)
        self.assign(mean, new_mean)
        self.assign(square, new_square)
        self.assign_sub(variable, ops.cast(rate, variable.dtype) * update)

    def _adam(
        self,
        gradient: tf.Tensor,
        variable: tf.Tensor,
        mean: tf.Tensor,
        square: tf.Tensor,
        name: str,
        step: tf.Tensor | None,
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The new moments, and the update at a learning rate of 1."""
        gradient = ops.cast(gradient, variable.dtype)
        new_mean = self.beta_1 * mean + (1 - self.beta_1) * gradient
        new_square = self.beta_2 * square + (1 - self.beta_2) * ops.square(gradient)
        name = name.removesuffix(":0")
        update = self._direction(name, gradient, new_mean, new_square, step)
        if decay_rate := self.decay_rate_of(name):
            update += decay_rate * variable
        return new_mean, new_square, update

    def decay_rate_of(self, name: str) -> float:
        """The weight decay of the variable that has this name in a checkpoint."""
        is_excluded = any(re.search(pattern, name) for pattern in self.decay_exclusions)
        return 0.0 if is_excluded else self.weight_decay_rate

    def _direction(
        self,
        name: str,
        gradient: tf.Tensor,
        mean: tf.Tensor,
        square: tf.Tensor,
        step: tf.Tensor | None,
    ) -> tf.Tensor:
        update = mean / (ops.sqrt(square) + self.epsilon)
        if self.bias_correction:
            count = ops.cast(self.iterations if step is None else step, mean.dtype) + 1
            update *= ops.sqrt(1 - self.beta_2**count) / (1 - self.beta_1**count)
        return update

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple],
        global_step: tf.Variable | None = None,
        name: str | None = None,
    ) -> tf.Operation | keras.Variable:
        """In a `tf.compat.v1` graph this gives an op. It leaves `global_step` as it is."""
        if not scopes.in_graph():
            return super().apply_gradients(grads_and_vars)
        if global_step is None:
            global_step = tf.compat.v1.train.get_global_step()
        rate = self.schedule(global_step)
        updates: list[tf.Tensor] = []
        for gradient, variable in grads_and_vars:
            if gradient is None or variable is None:
                continue
            variable = variable.value if isinstance(variable, keras.Variable) else variable
            mean = scopes.get_slot(variable, "adam_m")
            square = scopes.get_slot(variable, "adam_v")
            gradient = tf.convert_to_tensor(gradient)
            value = tf.identity(variable)
            new_mean, new_square, update = self._adam(
                gradient, value, mean, square, checkpoint_name(variable), global_step
            )
            change = tf.cast(rate, update.dtype) * update
            updates.append(mean.assign(new_mean))
            updates.append(square.assign(new_square))
            updates.append(variable.assign_sub(change))
        return tf.group(updates, name=name)

    def clip(self, gradients: list[tf.Tensor], norm: tf.Tensor | None = None) -> list[tf.Tensor]:
        """Scales the gradients down if `norm`, by default their own, is beyond the limit."""
        if self.max_gradient_norm is None:
            return gradients
        norm = tf.linalg.global_norm(gradients) if norm is None else norm
        factor = self.max_gradient_norm / ops.maximum(norm, self.max_gradient_norm)
        return [gradient * factor for gradient in gradients]

    def _clip_gradients(self, grads: list[tf.Tensor]) -> list[tf.Tensor]:
        """Keras calls this on each replica, before it sums the gradients."""
        # An embedding's sparse gradient repeats rows, which would falsify the norm and Adam.
        grads = super()._clip_gradients([tf.convert_to_tensor(grad) for grad in grads])
        context = tf.distribute.get_replica_context()
        if self.max_gradient_norm is None or not context or context.num_replicas_in_sync == 1:
            return self.clip(grads)
        return self.clip(grads, tf.linalg.global_norm(context.all_reduce("SUM", grads)))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "weight_decay_rate": self.weight_decay_rate,
            "beta_1": self.beta_1,
            "beta_2": self.beta_2,
            "epsilon": self.epsilon,
            "exclude_from_weight_decay": list(self.decay_exclusions),
            "max_gradient_norm": self.max_gradient_norm,
            "bias_correction": self.bias_correction,
        }


@keras.saving.register_keras_serializable("bert")
class Muon(AdamWeightDecayOptimizer):
    """Muon (Jordan et al. 2024) for the matrices inside the layers, and Adam for the rest.

    A matrix's update is its momentum with all singular values brought near 1, so that rare
    directions move as far as common ones. It is scaled to the size that Adam's updates have, and
    one learning rate serves both. Keras's Muon and AdamW count their own steps and cannot
    tell variables by their checkpoint names, so they could not resume from our checkpoints.
    """

    ROOT_MEAN_SQUARE = 0.2

    def _direction(
        self,
        name: str,
        gradient: tf.Tensor,
        mean: tf.Tensor,
        square: tf.Tensor,
        step: tf.Tensor | None,
    ) -> tf.Tensor:
        if not re.search(r"layer_\d+/.*kernel$", name):
            return super()._direction(name, gradient, mean, square, step)
        ahead = self.beta_1 * mean + (1 - self.beta_1) * gradient  # Nesterov's momentum
        return _newton_schulz(ahead) * (self.ROOT_MEAN_SQUARE * max(ahead.shape) ** 0.5)


def _newton_schulz(matrix: tf.Tensor) -> tf.Tensor:
    """Brings all singular values near 1: each round puts them through a polynomial."""
    if matrix.shape[0] > matrix.shape[1]:  # the products are then of the shorter side
        return tf.transpose(_newton_schulz(tf.transpose(matrix)))
    matrix /= tf.norm(matrix) + 1e-12
    linear = 3.4445
    cubic = -4.775
    quintic = 2.0315
    for _ in range(5):
        gram = tf.matmul(matrix, matrix, transpose_b=True)
        matrix = linear * matrix + (cubic * gram + quintic * (gram @ gram)) @ matrix
    return matrix


@keras.saving.register_keras_serializable("bert")
class WarmupLinearDecay(keras.optimizers.schedules.LearningRateSchedule):
    """Rises from 0 during warm-up, then joins the line from the peak at step 0 to 0 at the end.

    With a `decay_proportion` below 1, it stays at the peak until that share of the steps is left.
    """

    def __init__(
        self, peak: float, num_train_steps: int, num_warmup_steps: int, decay_proportion: float = 1
    ) -> None:
        self.peak = peak
        self.num_train_steps = num_train_steps
        self.num_warmup_steps = num_warmup_steps
        self.decay_proportion = decay_proportion

    def __call__(self, step: tf.Tensor | int) -> tf.Tensor:
        step = ops.cast(step, "float32")
        rising = step / max(self.num_warmup_steps, 1)
        falling = ops.maximum(1 - step / max(self.num_train_steps, 1), 0.0)
        falling = ops.minimum(falling / max(self.decay_proportion, 1e-30), 1.0)
        return self.peak * ops.where(step < self.num_warmup_steps, rising, falling)

    def get_config(self) -> dict[str, Any]:
        return dict(vars(self))


@keras.saving.register_keras_serializable("bert")
class WarmupInverseSqrtDecay(keras.optimizers.schedules.LearningRateSchedule):
    """Rises to the peak during warm-up, then falls as one over the root of the step."""

    def __init__(self, peak: float, num_warmup_steps: int) -> None:
        self.peak = peak
        self.num_warmup_steps = num_warmup_steps

    def __call__(self, step: tf.Tensor | int) -> tf.Tensor:
        progress = (ops.cast(step, "float32") + 1) / max(self.num_warmup_steps, 1)
        return self.peak * ops.minimum(progress, ops.rsqrt(progress))

    def get_config(self) -> dict[str, Any]:
        return dict(vars(self))
