"""The original's optimizer: Adam without bias correction, weight decay, clipping and schedule."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from bertlib.frameworks import keras, ops, tf
from bertlib.nn.layers import checkpoint_name


def create_optimizer(
    init_lr: float, num_train_steps: int, num_warmup_steps: int | None
) -> "AdamWeightDecayOptimizer":
    """The whole recipe with which BERT is pre-trained and fine-tuned."""
    return AdamWeightDecayOptimizer(
        WarmupLinearDecay(init_lr, num_train_steps, num_warmup_steps or 0),
        weight_decay_rate=0.01,
        exclude_from_weight_decay=["LayerNorm", "layer_norm", "bias"],
        max_gradient_norm=1.0,
    )


def create_seq2seq_optimizer(peak_lr: float, num_warmup_steps: int) -> "AdamWeightDecayOptimizer":
    """The recipe of "Attention Is All You Need": plain Adam, without decay or clipping."""
    return AdamWeightDecayOptimizer(
        WarmupInverseSqrtDecay(peak_lr, num_warmup_steps),
        beta_2=0.98,
        epsilon=1e-9,
        bias_correction=True,
    )


@keras.saving.register_keras_serializable("bert")
class WarmupLinearDecay(keras.optimizers.schedules.LearningRateSchedule):
    """Rises from 0 during warm-up, then joins the line from the peak at step 0 to 0 at the end."""

    def __init__(self, peak: float, num_train_steps: int, num_warmup_steps: int) -> None:
        self.peak = peak
        self.num_train_steps = num_train_steps
        self.num_warmup_steps = num_warmup_steps

    def __call__(self, step: tf.Tensor | int) -> tf.Tensor:
        step = ops.cast(step, "float32")
        rising = step / max(self.num_warmup_steps, 1)
        falling = ops.maximum(1 - step / max(self.num_train_steps, 1), 0.0)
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
        self._decays = [self._is_decayed(variable) for variable in variables]

    def _is_decayed(self, variable: keras.Variable) -> bool:
        name = checkpoint_name(variable)
        return not any(re.search(pattern, name) for pattern in self.decay_exclusions)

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
        mean, square = self.moments(variable)
        gradient = ops.cast(gradient, variable.dtype)
        new_mean = self.beta_1 * mean + (1 - self.beta_1) * gradient
        new_square = self.beta_2 * square + (1 - self.beta_2) * ops.square(gradient)
        update = new_mean / (ops.sqrt(new_square) + self.epsilon)
        if self.bias_correction:
            count = ops.cast(self.iterations if step is None else step, variable.dtype) + 1
            update *= ops.sqrt(1 - self.beta_2**count) / (1 - self.beta_1**count)
        if self.weight_decay_rate and self._decays[self._get_variable_index(variable)]:
            update += self.weight_decay_rate * variable
        self.assign(mean, new_mean)
        self.assign(square, new_square)
        self.assign_sub(variable, ops.cast(learning_rate, variable.dtype) * update)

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
