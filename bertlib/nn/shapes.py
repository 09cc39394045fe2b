"""How wide a batch is: as its longest row, or one of a few widths that XLA compiles for."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from bertlib.features.sequences import TOKEN_FEATURES
from bertlib.frameworks import tf

_STATIC_WIDTHS = 4


@dataclasses.dataclass(frozen=True)
class Shapes:
    max_length: int
    is_static: bool = False  # under XLA
    is_fixed: bool = False  # on a TPU, where even a few widths cost too much
    token_inputs: tuple[str, ...] = TOKEN_FEATURES

    def width_for(self, longest: Any) -> Any:
        """Of a number or a tensor. It may pass `max_length` by less than a stride."""
        if self.is_fixed:
            return self.max_length
        stride = -(-self.max_length // _STATIC_WIDTHS) if self.is_static else 1
        return (longest + stride - 1) // stride * stride

    def masks(self, batch: Mapping[str, Any]) -> list[Any]:
        """A source and its target get one width, which keeps the number of shapes small."""
        return [batch[name] for name in self.token_inputs if name.endswith("_mask")]

    def trim(self, batch: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Cuts off the columns that hold only padding."""
        mask = tf.cast(tf.concat(self.masks(batch), 0), tf.int32)
        longest = tf.reduce_max(mask * tf.range(1, tf.shape(mask)[1] + 1))
        width = self.width_for(tf.maximum(longest, 1))
        return {
            name: values[:, :width] if name in self.token_inputs else values
            for name, values in batch.items()
        }
