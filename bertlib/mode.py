"""The choices for one forward pass, which every layer is handed."""

import dataclasses
from collections.abc import Callable

from bertlib import compiled_rows
from bertlib.dropout import dropout
from bertlib.frameworks import tf
from bertlib.layout import Layout, PaddedLayout, UnpaddedLayout


@dataclasses.dataclass(frozen=True)
class Mode:
    unpadded: bool = False  # faster on a CPU, but XLA needs the padded form's fixed shapes
    dropout_key: tf.Tensor | None = None  # None switches dropout off

    def layout(self, mask: tf.Tensor) -> Layout:
        return UnpaddedLayout(mask) if self.unpadded else PaddedLayout(mask)

    def dropout(self, values: tf.Tensor, rate: float | None, site: str) -> tf.Tensor:
        return dropout(values, rate or 0.0, self.dropout_key, site)

    def activate(self, activation: Callable, tokens: tf.Tensor) -> tf.Tensor:
        return compiled_rows.apply(activation, tokens) if self.unpadded else activation(tokens)


PLAIN = Mode()
