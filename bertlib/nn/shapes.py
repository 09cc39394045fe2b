"""How wide a batch is: as its longest row, or one of a few widths that XLA compiles for."""

import dataclasses
from collections.abc import Mapping

from bertlib.frameworks import tf

TOKEN_FEATURES = ("input_ids", "input_mask", "segment_ids")
_TRIMMED = (*TOKEN_FEATURES, "target_ids", "target_mask", "next_ids")
_STATIC_WIDTHS = 4


@dataclasses.dataclass(frozen=True)
class Shapes:
    max_length: int
    is_static: bool = False  # under XLA
    is_fixed: bool = False  # on a TPU, where even a few widths cost too much

    def width_for(self, longest: tf.Tensor) -> tf.Tensor:
        if self.is_fixed:
            return self.max_length
        stride = -(-self.max_length // _STATIC_WIDTHS) if self.is_static else 1
        return tf.minimum((longest + stride - 1) // stride * stride, self.max_length)

    def trim(self, batch: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Cuts off the columns that hold only padding."""
        mask = tf.cast(batch["input_mask"], tf.int32)
        if "target_mask" in batch:  # one width for both keeps the number of shapes small
            mask = tf.maximum(mask, tf.cast(batch["target_mask"], tf.int32))
        longest = tf.reduce_max(mask * tf.range(1, tf.shape(mask)[1] + 1))
        width = self.width_for(tf.maximum(longest, 1))
        return {
            name: values[:, :width] if name in _TRIMMED else values
            for name, values in batch.items()
        }
