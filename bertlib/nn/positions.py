"""Two ways in which attention itself can tell how far apart two tokens are."""

import dataclasses
from typing import Any, Self

import numpy as np

from bertlib.frameworks import ops, tf
from bertlib.nn.layers import FreshTruncatedNormal, ScopedLayer
from bertlib.nn.layout import Layout
from bertlib.nn.mode import Mode

# The least distance in each bucket of one direction. From 8 on, each is about 1.41 times the last.
_BUCKET_STARTS = (0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91)


def rotate(tokens: tf.Tensor, layout: Layout, heads: int, theta: float | None) -> tf.Tensor:
    """Rotary positions, on queries or keys [T, N * D]. No `theta` leaves them as they are.

    Columns i and i + D/2 of a head are turned by the angle position / theta^(2i/D). The product
    of a query and a key then depends on their positions through the distance alone.
    """
    if theta is None:
        return tokens
    width = tokens.shape[-1]
    depth = width // heads
    # In float32, as in the models' training: late positions show how the angles were rounded.
    speeds = 1 / np.float32(theta) ** (np.arange(0, depth, 2, dtype=np.float32) / depth)
    angles = tf.cast(layout.positions(), tf.float32)[:, None, None] * speeds  # [T, 1, D/2]
    cosine, sine = tf.cos(angles), tf.sin(angles)
    x, y = tf.split(tf.reshape(tf.cast(tokens, tf.float32), [-1, heads, depth]), 2, axis=2)
    turned = tf.concat([x * cosine - y * sine, y * cosine + x * sine], axis=2)
    return tf.cast(tf.reshape(turned, [-1, width]), tokens.dtype)


class RelativeBias(ScopedLayer):
    """For each head, a learned score for each range of distances. A stack's layers share it."""

    def __init__(self, config: Any, scope: str) -> None:
        super().__init__(scope)
        shape = (2 * len(_BUCKET_STARTS), config.num_attention_heads)
        initializer = FreshTruncatedNormal(stddev=config.initializer_range)
        self.table = self.new_weight("relative_attention_bias", shape, initializer)

    @classmethod
    def of(cls, config: Any, scope: str) -> Self | None:
        is_relative = config.position_embedding_type == "relative"
        return cls(config, scope) if is_relative or config.option("relative_attention") else None

    def added_to(self, mode: Mode, from_layout: Layout, to_layout: Layout) -> Mode:
        reach = _BUCKET_STARTS[-1]
        steps = np.arange(-reach, reach + 1)
        buckets = np.digitize(abs(steps), _BUCKET_STARTS) - 1 + len(_BUCKET_STARTS) * (steps > 0)
        by_distance = self.look_up(self.table, buckets.astype(np.int32))  # [2 * reach + 1, N]
        distances = tf.maximum(tf.minimum(from_layout.distances(to_layout), reach), -reach)
        bias = ops.transpose(tf.gather(by_distance, distances + reach), (0, 3, 1, 2))
        return dataclasses.replace(mode, attention_bias=bias)
