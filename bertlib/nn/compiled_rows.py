"""An XLA-compiled activation for a matrix whose number of rows changes with every batch.

TensorFlow runs GELU and its gradient as over a dozen passes through memory, and keeps several of
the results for the backward pass. XLA makes one pass each way, but compiles anew for each shape.
So it is given the matrix in blocks of one fixed shape.
"""

import functools
from collections.abc import Callable

from bertlib.frameworks import tf

_BLOCK_VALUES = 1 << 18


def apply(function: Callable, matrix: tf.Tensor) -> tf.Tensor:
    """`function(matrix)`, for a function that treats each row on its own."""
    forward, backward = _compile(function, matrix.shape[1])

    @tf.custom_gradient
    def differentiable(matrix: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        return forward(matrix), lambda gradient: backward(matrix, gradient)

    return differentiable(matrix)


@functools.cache
def _compile(function: Callable, width: int) -> tuple[Callable, Callable]:
    def backward(block: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(block)
            result = function(block)
        return tape.gradient(result, block, gradient)

    return _in_blocks(function, width, 1), _in_blocks(backward, width, 2)


def _in_blocks(function: Callable, width: int, arguments: int) -> Callable:
    rows = max(_BLOCK_VALUES // width, 1)
    compiled = tf.function(function, autograph=False, jit_compile=True)

    def on_matrices(*matrices: tf.Tensor) -> tf.Tensor:
        def add_block(index: tf.Tensor, results: tf.TensorArray) -> tuple:
            blocks = [matrix[index * rows : (index + 1) * rows] for matrix in matrices]
            used = tf.shape(blocks[0])[0]
            result = compiled(*(tf.pad(block, [[0, rows - used], [0, 0]]) for block in blocks))
            return index + 1, results.write(index, result[:used])

        count = (tf.shape(matrices[0])[0] + rows - 1) // rows
        results = tf.TensorArray(tf.float32, count, infer_shape=False, element_shape=[None, width])
        _, results = tf.while_loop(lambda index, _: index < count, add_block, (0, results))
        return tf.ensure_shape(results.concat(), [None, width])

    return tf.function(on_matrices, [tf.TensorSpec([None, width])] * arguments, autograph=False)
