"""The original's Adam with its weight decay, clipping and schedule; and AdamW and Muon."""

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from bertlib import signatures
from bertlib.errors import UserError
from bertlib.frameworks import keras, ops, tf
from bertlib.nn.layers import checkpoint_name
from bertlib.tf1 import scopes

__all__ = [
    "AdamWeightDecayOptimizer", "Muon", "WarmupInverseSqrtDecay", "WarmupLinearDecay",
    "create_named_optimizer", "create_optimizer", "create_seq2seq_optimizer", "recipe",
]  # fmt: skip

_ROUNDS, _POLYNOMIAL = 5, (3.4445, -4.775, 2.0315)  # of Muon's orthogonalizing


def _create_train_op(
    loss: tf.Tensor,
    init_lr: float,
    num_train_steps: int,
    num_warmup_steps: int | None,
    use_tpu: bool = False,
) -> tf.Operation:
    if not scopes.in_graph():
        raise UserError(
            "create_optimizer(loss, ...) needs a tf.compat.v1 graph. Outside one, leave out "
            "loss and use_tpu, and you get a Keras optimizer."
        )
    optimizer = create_optimizer(init_lr, num_train_steps, num_warmup_steps)
    step = tf.compat.v1.train.get_or_create_global_step()
    variables = tf.compat.v1.trainable_variables()
    pairs = zip(tf.gradients(loss, variables), variables, strict=True)
    used = [(gradient, variable) for gradient, variable in pairs if gradient is not None]
    gradients = optimizer.clip([tf.convert_to_tensor(gradient) for gradient, _ in used])
    if use_tpu:
        gradients = [tf.compat.v1.tpu.cross_replica_sum(gradient) for gradient in gradients]
    update = optimizer.apply_gradients(zip(gradients, (v for _, v in used), strict=True), step)
    with tf.control_dependencies([update]):
        return tf.group(step.assign_add(1))


@signatures.also_accepts(_create_train_op)
def create_optimizer(
    init_lr: float, num_train_steps: int, num_warmup_steps: int | None
) -> "AdamWeightDecayOptimizer":
    """The whole recipe with which BERT is pre-trained and fine-tuned.

    In a `tf.compat.v1` graph, `create_optimizer(loss, init_lr, num_train_steps, num_warmup_steps,
    use_tpu)` gives the op that trains for one step and advances the global step.
    """
    schedule = WarmupLinearDecay(init_lr, num_train_steps, num_warmup_steps or 0)
    return create_named_optimizer("bert_adam", schedule)


def create_named_optimizer(
    name: str, learning_rate: Any, weight_decay_rate: float = 0.01
) -> "AdamWeightDecayOptimizer":
    """What --optimizer names, for a rate or a schedule. All decay and clip as BERT's does."""
    kinds = {"bert_adam": AdamWeightDecayOptimizer, "adamw": AdamWeightDecayOptimizer, "muon": Muon}
    return kinds[name](
        learning_rate,
        weight_decay_rate,
        beta_2=0.999 if name == "bert_adam" else 0.98,
        exclude_from_weight_decay=["LayerNorm", "layer_norm", "bias"],
        max_gradient_norm=1.0,
        bias_correction=name != "bert_adam",
    )


def recipe(
    name: str, peak: float, steps: int, warmup: int, decay: float = 1, weight_decay: float = 0.01
) -> Callable[[], "AdamWeightDecayOptimizer"]:
    """What a script makes its optimizer with, once it is inside its devices' scope."""
    return lambda: create_named_optimizer(
        name, WarmupLinearDecay(peak, steps, warmup, decay), weight_decay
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
        learning_rate: float | keras.optimizers.schedules.LearningRateSchedule,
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
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon
        self.decay_exclusions = list(exclude_from_weight_decay or [])
        self.max_gradient_norm, self.bias_correction = max_gradient_norm, bias_correction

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
        self,
        gradient: tf.Tensor,
        variable: Any,
        learning_rate: tf.Tensor,
        step: tf.Tensor | None = None,  # updates done so far; by default as Keras has counted them
    ) -> None:
        name = self._names[self._get_variable_index(variable)]
        self.update(gradient, variable, *self.moments(variable), name, learning_rate, step)

    def update(
        self, gradient: Any, variable: Any, mean: Any, square: Any, name: str, rate: Any, step: Any
    ) -> None:
        """It looks no variable up, so that one trace of it can serve many."""
        new_mean, new_square, update = self._adam(gradient, variable, mean, square, name, step)
        self.assign(mean, new_mean)
        self.assign(square, new_square)
        self.assign_sub(variable, ops.cast(rate, variable.dtype) * update)

    def _adam(
        self, gradient: tf.Tensor, variable: Any, mean: Any, square: Any, name: str, step: Any
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The new moments, and the update at a learning rate of 1."""
        gradient = ops.cast(gradient, variable.dtype)
        new_mean = self.beta_1 * mean + (1 - self.beta_1) * gradient
        new_square = self.beta_2 * square + (1 - self.beta_2) * ops.square(gradient)
        name = name.removesuffix(":0")
        update = self._direction(name, gradient, new_mean, new_square, step)
        if self.weight_decay_rate and not any(re.search(p, name) for p in self.decay_exclusions):
            update += self.weight_decay_rate * variable
        return new_mean, new_square, update

    def _direction(self, name: str, gradient: Any, mean: Any, square: Any, step: Any) -> tf.Tensor:
        update = mean / (ops.sqrt(square) + self.epsilon)
        if self.bias_correction:
            count = ops.cast(self.iterations if step is None else step, mean.dtype) + 1
            update *= ops.sqrt(1 - self.beta_2**count) / (1 - self.beta_1**count)
        return update

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple], global_step: Any = None, name: str | None = None
    ) -> Any:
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
            mean, square = scopes.get_slot(variable, "adam_m"), scopes.get_slot(variable, "adam_v")
            gradient, value = tf.convert_to_tensor(gradient), tf.identity(variable)
            new_mean, new_square, update = self._adam(
                gradient, value, mean, square, checkpoint_name(variable), global_step
            )
            change = tf.cast(rate, update.dtype) * update
            updates += mean.assign(new_mean), square.assign(new_square), variable.assign_sub(change)
        return tf.group(updates, name=name)

    def clip(self, gradients: list[tf.Tensor], norm: tf.Tensor | None = None) -> list[tf.Tensor]:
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

    def _direction(self, name: str, gradient: Any, mean: Any, square: Any, step: Any) -> tf.Tensor:
        if not re.search(r"layer_\d+/.*kernel$", name):
            return super()._direction(name, gradient, mean, square, step)
        ahead = self.beta_1 * mean + (1 - self.beta_1) * gradient  # Nesterov's momentum
        return _orthogonalized(ahead) * (self.ROOT_MEAN_SQUARE * max(ahead.shape) ** 0.5)


def _orthogonalized(matrix: tf.Tensor) -> tf.Tensor:
    """Newton-Schulz: each round puts the singular values through a polynomial that lifts them."""
    if matrix.shape[0] > matrix.shape[1]:  # the products are then of the shorter side
        return tf.transpose(_orthogonalized(tf.transpose(matrix)))
    matrix /= tf.norm(matrix) + 1e-12
    linear, cubic, quintic = _POLYNOMIAL
    for _ in range(_ROUNDS):
        gram = tf.matmul(matrix, matrix, transpose_b=True)
        matrix = linear * matrix + (cubic * gram + quintic * (gram @ gram)) @ matrix
    return matrix
