"""The smallest layers, whose weights carry the names that they have in a checkpoint."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Container, Iterator
from typing import TYPE_CHECKING, Self

from bertlib.frameworks import keras, ops, tf
from bertlib.nn import mode
from bertlib.nn.mode import PLAIN, Mode
from bertlib.tf1 import scopes

if TYPE_CHECKING:
    from modeling import BertConfig

_undrawn: contextvars.ContextVar[Container[str]] = contextvars.ContextVar("undrawn", default=())


@contextlib.contextmanager
def undrawn(names: Container[str]) -> Iterator[None]:
    """Inside, these weights start as zeros, which is quicker. The caller must then set them."""
    token = _undrawn.set(names)
    try:
        yield
    finally:
        _undrawn.reset(token)


class ScopedLayer(keras.layers.Layer):
    """A layer under a scope such as "bert/pooler/dense". It makes its weights at once."""

    def __init__(self, scope: str, name: str | None = None) -> None:
        name = name or scope.strip("/").replace("/", "_") or "output"  # Keras forbids "/"
        super().__init__(name=name)
        self.scope = scope
        self.built = True

    def new_weight(
        self, name: str, shape: tuple[int, ...], initializer: keras.Initializer | str
    ) -> keras.Variable:
        """A float32 weight, which a checkpoint knows as "scope/name"."""
        path = f"{self.scope}/{name}".lstrip("/")
        if scopes.is_active():
            weight = scopes.get_weight(path, shape, initializer)  # tracked once it is an attribute
        else:
            if path in _undrawn.get() and isinstance(initializer, FreshTruncatedNormal):
                initializer(())  # uses up its seed, so that later weights get the same values
                initializer = "zeros"
            weight = self.add_weight(shape, initializer, "float32", autocast=False, name=name)
        weight.checkpoint_name = path  # Keras's own variable paths change between releases
        return weight

    def look_up(self, table: keras.Variable, ids: tf.Tensor) -> tf.Tensor:
        """A table's rows. An id beyond it raises an error, or else gives NaN."""
        # A sparse gradient repeats rows, which falsifies the norm in a program's own clipping.
        # In a graph, the product makes it dense.
        rows = tf.gather(table.value * 1.0 if scopes.in_graph() else table.value, ids)
        if _gather_checks_ids():
            return rows
        is_inside = tf.logical_and(ids >= 0, ids < table.shape[0])
        return rows + tf.where(is_inside, 0.0, math.nan)[..., None]

    def cast(self, values: tf.Tensor) -> tf.Tensor:
        """Weights are stored in float32, and computed with in the layer's precision."""
        return ops.cast(ops.convert_to_tensor(values), self.compute_dtype)


def _gather_checks_ids() -> bool:
    """On a CPU it does. XLA would take the nearest row, and a GPU a row of zeros."""
    if mode.is_converting.get():  # the engine's own Gather will run
        return True
    is_xla = tf.__internal__.get_enclosing_xla_context() is not None
    return not is_xla and not tf.config.get_visible_devices("GPU")


@keras.saving.register_keras_serializable("bert")
class FreshTruncatedNormal(keras.initializers.TruncatedNormal):
    """One Keras initializer repeats its values, which would make query and key equal."""

    def __call__(self, shape: tuple[int, ...], dtype: str | None = None) -> tf.Tensor:
        if scopes.in_graph():  # there the graph's seed decides
            return tf.random.truncated_normal(shape, self.mean, self.stddev, dtype or "float32")
        return keras.initializers.TruncatedNormal(self.mean, self.stddev)(shape, dtype)


def checkpoint_name(variable: keras.Variable) -> str:
    """Keras variables of other layers go by their path, and plain TensorFlow ones by name."""
    return getattr(variable, "checkpoint_name", None) or getattr(variable, "path", variable.name)


def by_checkpoint_name(variables: list[keras.Variable]) -> dict[str, keras.Variable]:
    return {checkpoint_name(variable): variable for variable in variables}


def add_bias(product: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    # The shape check keeps TensorFlow from fusing the two into a oneDNN kernel at half the speed.
    return tf.nn.bias_add(tf.ensure_shape(product, product.shape), bias)


class Dense(ScopedLayer):
    """activation(inputs @ kernel + bias), with a kernel of the shape [inputs, outputs]."""

    def __init__(
        self,
        scope: str,
        shape: tuple[int, int],
        initializer: keras.Initializer,
        activation: Callable | None = None,
        has_bias: bool = True,
    ) -> None:
        super().__init__(scope)
        self.kernel = self.new_weight("kernel", shape, initializer)
        self.bias = self.new_weight("bias", shape[1:], "zeros") if has_bias else None
        self.activation = activation

    def call(self, inputs: tf.Tensor, *, mode: Mode = PLAIN) -> tf.Tensor:
        outputs = tf.matmul(inputs, self.cast(self.kernel))
        if self.bias is not None:
            outputs = add_bias(outputs, self.cast(self.bias))
        return outputs if self.activation is None else mode.activate(self.activation, outputs)


class OutputLayer(ScopedLayer):
    """A head's last layer. Its weights are stored as [outputs, hidden]; it gives float32."""

    def __init__(self, scope: str, shape: tuple[int, int], initializer: keras.Initializer) -> None:
        super().__init__(scope)
        self.output_weights = self.new_weight("output_weights", shape, initializer)
        self.output_bias = self.new_weight("output_bias", shape[:1], "zeros")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        product = tf.matmul(inputs, self.cast(self.output_weights), transpose_b=True)
        return ops.cast(product, "float32") + self.output_bias


class LayerNorm(ScopedLayer):
    """Brings each vector to mean 0 and variance 1, then applies a learned scale and shift."""

    def __init__(self, scope: str, width: int, epsilon: float, has_bias: bool = True) -> None:
        super().__init__(f"{scope}/LayerNorm")
        self.gamma = self.new_weight("gamma", (width,), "ones")
        self.beta = self.new_weight("beta", (width,), "zeros") if has_bias else None
        self.epsilon = epsilon
        self.autocast = False  # an input in float32 stays so

    @classmethod
    def of(cls, config: "BertConfig", scope: str, width: int | None = None) -> Self:
        """A norm as the config's family has it, by default as wide as its layers."""
        width = width or config.hidden_size
        return cls(scope, width, config.layer_norm_eps, config.option("norm_bias"))

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        values = ops.cast(inputs, "float32")  # 16 bits cannot hold an epsilon of 1e-12
        if mode.is_converting.get():
            weights = (weight.value for weight in self.weights)
            return mode.onnx_op("LayerNormalization", values, *weights, epsilon=self.epsilon)
        scaled = _standardized(values, float(self.epsilon)) * self.gamma
        return self.cast(scaled if self.beta is None else scaled + self.beta)


@mode.traced_once
def _standardized(values: tf.Tensor, epsilon: float) -> tf.Tensor:
    centered = values - ops.mean(values, axis=-1, keepdims=True)
    variance = ops.mean(ops.square(centered), axis=-1, keepdims=True)
    return centered * ops.rsqrt(variance + epsilon)
