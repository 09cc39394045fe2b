"""An XLA-compiled activation for a matrix whose number of rows changes with every batch.

TensorFlow runs GELU and its gradient as over a dozen passes through memory, and keeps several of
the results for the backward pass. XLA makes one pass each way, but compiles anew for each shape.
So it is given the matrix in blocks of one fixed shape.
"""

import functools
from collections.abc import Callable

from bertlib.frameworks import tf

_BLOCK_VALUES = 1 << 18


def in_float32(function: Callable, matrix: tf.Tensor) -> tf.Tensor:
    """In 16 bits, each of an activation's steps and constants would add a rounding error."""
    return tf.cast(function(tf.cast(matrix, tf.float32)), matrix.dtype)


def apply(function: Callable, matrix: tf.Tensor) -> tf.Tensor:
    """`in_float32(function, matrix)`, for a function that treats each row on its own."""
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
