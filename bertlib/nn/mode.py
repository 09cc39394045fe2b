"""The choices for one forward pass, which every layer is handed, and what carries them out."""

import contextvars
import dataclasses
import functools
import json
import math
import zlib
from collections.abc import Callable

from bertlib.frameworks import keras, tf
from bertlib.nn.layout import Layout, UnpaddedLayout
from bertlib.tf1 import scopes

_LEVELS = 1 << 16  # of the random number that decides whether a value is dropped
_BLOCK_VALUES = 1 << 18  # in a block of `compiled_by_rows`

# True while a model is traced for ONNX. ONNX Runtime and OpenVINO turn certain forms of layer norm
# and GELU into one kernel each, but TensorFlow is faster on other forms.
is_converting = contextvars.ContextVar("is_converting", default=False)


@dataclasses.dataclass(frozen=True)
class Mode:
    """The choices for one forward pass. The default has no dropout, and keeps the padding."""

    unpadded: bool = False  # faster on a CPU, but XLA needs the padded form's fixed shapes
    dropout_key: tf.Tensor | None = None  # None switches dropout off
    # Given one of these, each attention layer fills in its own entry.
    cache: dict[str, tuple[tf.Tensor, tf.Tensor]] | None = None  # keys and values, [B, N, L, D]
    attention: dict[str, tf.Tensor] | None = None  # probabilities, [B, N, from L, to L]
    attention_bias: tf.Tensor | None = None  # added to the scores, [B, N, from L, to L]
    head_by_head: bool = False  # for long rows, where all heads' scores would fill the memory
    recomputes: bool = False  # a layer's activations are not kept for the backward pass

    def layout(self, mask: tf.Tensor, first: tf.Tensor | int = 0) -> Layout:
        """Where the tokens of a batch with this mask [B, L] lie."""
        return UnpaddedLayout(mask, first) if self.unpadded else Layout(mask, first)

    def run(self, layer: Callable, *inputs: tf.Tensor | None, **layouts: Layout) -> tf.Tensor:
        """Calls a layer of a stack in this mode."""
        if not self.recomputes:
            return layer(*inputs, mode=self, **layouts)

        def call(key: tf.Tensor | None, bias: tf.Tensor | None, *inputs: tf.Tensor) -> tf.Tensor:
            mode = dataclasses.replace(self, dropout_key=key, attention_bias=bias)
            return layer(*inputs, mode=mode, **layouts)

        return recomputed(call, self.dropout_key, self.attention_bias, *inputs)

    def dropout(self, values: tf.Tensor, rate: float | None, site: str) -> tf.Tensor:
        return dropout(values, rate or 0.0, self.dropout_key, site)

    def activate(self, activation: Callable, tokens: tf.Tensor) -> tf.Tensor:
        """Applies an activation to `tokens` [T, width], in the fastest way for the layout."""
        apply = compiled_by_rows if self.unpadded else in_float32
        return apply(fusable_activation(activation), tokens)

    def with_cached(
        self, site: str, keys: tf.Tensor | None, values: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The keys and values of earlier passes, followed by these, which are kept in turn."""
        if self.cache is None:
            return keys, values
        if site not in self.cache:
            self.cache[site] = keys, values
        elif keys is not None:
            old_keys, old_values = self.cache[site]
            self.cache[site] = tf.concat([old_keys, keys], 2), tf.concat([old_values, values], 2)
        return self.cache[site]

    def over_heads(self, attend: Callable, *by_head: tf.Tensor) -> tf.Tensor:
        """`attend` of tensors [B, N or 1, ...], for all heads at once or for each in turn."""
        if not self.head_by_head:
            return attend(*by_head, mode=self)
        results: list[tf.Tensor] = []
        for head in range(by_head[0].shape[1]):
            with tf.control_dependencies(results[-1:]):  # or all would be started at once
                parts = (x if x.shape[1] == 1 else x[:, head : head + 1] for x in by_head)
                results.append(attend(*parts, mode=self))
        return tf.concat(results, 1)

    def note_attention(self, site: str, probabilities: tf.Tensor) -> None:
        """Keeps a layer's attention probabilities, if they are asked for."""
        if self.attention is not None:
            self.attention[site] = probabilities


PLAIN = Mode()


def make_key(seed: tf.Tensor, *numbers: tf.Tensor | int) -> tf.Tensor:
    """A key that differs for each pair of ints `seed`, each of `numbers`, and each replica."""
    context = tf.distribute.get_replica_context()
    key = tf.cast(seed, tf.int32)
    for number in (*numbers, context.replica_id_in_sync_group if context else 0):
        key = tf.random.fold_in(key, tf.cast(number, tf.int32))
    return key


def seed_generator() -> keras.random.SeedGenerator | None:
    """None in a graph, where a Saver would look for the generator's state in checkpoints."""
    return None if scopes.in_graph() else keras.random.SeedGenerator()


def fresh_key(seeds: keras.random.SeedGenerator | None = None) -> tf.Tensor:
    """Another key at each call, and at each run of a graph."""
    if seeds is None:
        return make_key(tf.random.uniform([2], 0, tf.int32.max, tf.int32))
    return make_key(seeds.next())


def traced_once(function: Callable) -> Callable:
    """For a function of tensors that each layer calls: in a graph, they all share one trace.

    Give it constants as Python's own numbers, since a trace takes NumPy's for tensors.
    """
    traced = tf.function(function, autograph=False)

    @functools.wraps(function)
    def call(*arguments: object) -> tf.Tensor:
        return traced(*arguments) if tf.inside_function() else function(*arguments)

    return call


def dropout(values: tf.Tensor, rate: float, key: tf.Tensor | None, site: str) -> tf.Tensor:
    """Zeroes a share `rate` of the values and scales up the rest. No key means no dropout.

    The mask follows from the key and the name of the site alone, so a resumed run repeats it.
    """
    if key is None or rate == 0:
        return values
    site_key = tf.constant([zlib.crc32(site.encode()) >> 1, 0])
    factors = _dropout_factors(tf.shape(values), values.dtype, float(rate), key, site_key)
    factors.set_shape(values.shape)
    return values * factors


@traced_once
def _dropout_factors(
    shape: tf.Tensor, dtype: tf.DType, rate: float, key: tf.Tensor, site_key: tf.Tensor
) -> tf.Tensor:
    # Drawing is the costly part, so each 32 random bits serve two values.
    size = tf.reduce_prod(shape)
    seed = tf.bitwise.bitwise_xor(key, site_key)
    bits = tf.random.stateless_uniform([(size + 1) // 2], seed, None, None, tf.int32)
    levels = tf.reshape(tf.bitcast(bits, tf.int16), [-1])[:size]
    dropped_levels = min(round(rate * _LEVELS), _LEVELS - 1)
    is_kept = levels >= dropped_levels - _LEVELS // 2
    return tf.reshape(tf.cast(is_kept, dtype) * (_LEVELS / (_LEVELS - dropped_levels)), shape)


def in_float32(function: Callable, matrix: tf.Tensor) -> tf.Tensor:
    """In 16 bits, each of an activation's steps and constants would add a rounding error."""
    return tf.cast(function(tf.cast(matrix, tf.float32)), matrix.dtype)


def compiled_by_rows(function: Callable, matrix: tf.Tensor) -> tf.Tensor:
    """`in_float32(function, matrix)`, for a function that treats each row on its own.

    TensorFlow runs GELU and its gradient as over a dozen passes through memory, and keeps several
    of the results. XLA makes one pass each way, but compiles anew for each shape, and the number
    of rows changes with every batch. So it is given the matrix in blocks of one fixed shape.
    """
    forward, backward = _compile(function, matrix.shape[1], matrix.dtype)

    @tf.custom_gradient
    def differentiable(matrix: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        matrix = tf.stop_gradient(matrix)  # or a tape would trace the loop's gradient, in vain
        return forward(matrix), lambda gradient: backward(matrix, gradient)

    return differentiable(matrix)


@functools.cache
def _compile(function: Callable, width: int, dtype: tf.DType) -> tuple[Callable, Callable]:
    forward = functools.partial(in_float32, function)

    def backward(block: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(block)
            result = forward(block)
        return tape.gradient(result, block, gradient)

    return _in_blocks(forward, width, dtype, 1), _in_blocks(backward, width, dtype, 2)


def _in_blocks(function: Callable, width: int, dtype: tf.DType, arguments: int) -> Callable:
    rows = max(_BLOCK_VALUES // width, 1)
    compiled = tf.function(function, autograph=False, jit_compile=True)

    def on_matrices(*matrices: tf.Tensor) -> tf.Tensor:
        def add_block(index: tf.Tensor, results: tf.TensorArray) -> tuple:
            blocks = [matrix[index * rows : (index + 1) * rows] for matrix in matrices]
            used = tf.shape(blocks[0])[0]
            result = compiled(*(tf.pad(block, [[0, rows - used], [0, 0]]) for block in blocks))
            return index + 1, results.write(index, result[:used])

        count = (tf.shape(matrices[0])[0] + rows - 1) // rows
        results = tf.TensorArray(dtype, count, infer_shape=False, element_shape=[None, width])
        _, results = tf.while_loop(lambda index, _: index < count, add_block, (0, results))
        return tf.ensure_shape(results.concat(), [None, width])

    signature = [tf.TensorSpec([None, width], dtype)] * arguments
    return tf.function(on_matrices, signature, autograph=False)


def fusable_activation(function: Callable) -> Callable:
    """While converting, either GELU of modeling.py in the form that the engines recognize."""
    if not is_converting.get() or getattr(function, "__module__", None) != "modeling":
        return function
    forms = {
        "gelu": lambda x: x * 0.5 * (1 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
        "exact_gelu": lambda x: x * 0.5 * (1 + tf.math.erf(onnx_op("Div", x, math.sqrt(2)))),
    }
    return forms.get(function.__name__, function)


def onnx_op(name: str, *inputs: tf.Tensor, **attributes: float) -> tf.Tensor:
    """Holds the place of an op that TensorFlow lacks or would rewrite. It keeps the first shape."""
    token = json.dumps([name, attributes])
    (result,) = tf.raw_ops.PyFuncStateless(input=inputs, token=token, Tout=[tf.float32])
    return tf.ensure_shape(result, inputs[0].shape)


def recomputed(function: Callable, *inputs: tf.Tensor | None) -> tf.Tensor:
    """`function(*inputs)`, which is run again in the backward pass, so that only they are kept.

    Only these inputs and the variables that it reads get gradients. `tf.recompute_grad` takes only
    floats, and so no dropout key: the masks would be drawn once, and kept.
    """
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
