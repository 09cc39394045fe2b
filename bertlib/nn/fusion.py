"""Layer norm and GELU in the forms that ONNX Runtime and OpenVINO turn into one kernel each.

TensorFlow is faster on other forms, so these are used only while a model is being converted.
"""

import contextvars
import json
import math
from collections.abc import Callable

from bertlib.frameworks import tf

is_converting = contextvars.ContextVar("is_converting", default=False)

_ACTIVATIONS = {
    "gelu": lambda x: x * 0.5 * (1 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "exact_gelu": lambda x: x * 0.5 * (1 + tf.math.erf(onnx_op("Div", x, math.sqrt(2)))),
}


def activation(function: Callable) -> Callable:
    if is_converting.get() and getattr(function, "__module__", None) == "modeling":
        return _ACTIVATIONS.get(function.__name__, function)
    return function


def onnx_op(name: str, *inputs: tf.Tensor, **attributes: float) -> tf.Tensor:
    """Holds the place of an op that TensorFlow lacks or would rewrite. It keeps the first shape."""
    token = json.dumps([name, attributes])
    (result,) = tf.raw_ops.PyFuncStateless(input=inputs, token=token, Tout=[tf.float32])
    return tf.ensure_shape(result, inputs[0].shape)
