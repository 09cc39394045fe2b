"""Runs a layer again in the backward pass, so that only its inputs are kept until then.

`tf.recompute_grad` takes only floats, so dropout's masks would be drawn once, and kept.
"""

from collections.abc import Callable

from bertlib.frameworks import tf


def call(function: Callable, *inputs: tf.Tensor | None) -> tf.Tensor:
    """`function(*inputs)`. Only these inputs and the variables that it reads get gradients."""
    numbers = {i: x for i, x in enumerate(inputs) if x is not None and not x.dtype.is_bool}

    def call_with(values: dict[int, tf.Tensor]) -> tf.Tensor:
        return function(*(values.get(index, x) for index, x in enumerate(inputs)))

    def backward(gradient: tf.Tensor, variables: list[tf.Variable] | None = None) -> tuple | dict:
        gradient = tf.convert_to_tensor(gradient)
        # No compiler can tell that this is zero, so none starts early or reuses the first pass.
        zero = tf.reduce_any(tf.math.is_nan(gradient[:1]))
        late = {index: x + tf.cast(zero, x.dtype) for index, x in numbers.items()}
        with tf.GradientTape() as tape:
            tape.watch([x for x in late.values() if x.dtype.is_floating])
            result = call_with(late)
        return tape.gradient(result, (late, variables) if variables else late, gradient)

    return tf.custom_gradient(lambda values: (call_with(values), backward))(numbers)
