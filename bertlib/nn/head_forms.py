"""What lies between the encoder and a head's last layer, which differs from family to family."""

from collections.abc import Mapping
from typing import Any

from bertlib.frameworks import ops, tf
from bertlib.nn.layers import Dense, FreshTruncatedNormal, LayerNorm, ScopedLayer
from bertlib.nn.layout import Layout
from bertlib.nn.mode import Mode
from bertlib.nn.model_inputs import read_inputs


class HeadTransform(ScopedLayer):
    """Dropout alone in BERT. Its descendants put a dense layer before it, and some a norm."""

    def __init__(self, config: Any, head: str, site: str, rate: float = 0.0) -> None:
        """`rate` holds where the family's config has no key for it."""
        form = config.family.heads[head]
        super().__init__(form.scope)
        self.dense = self.norm = None
        if form.activation:
            self.dense = transform_dense(config, form.scope, config.hidden_size, form.activation)
        if form.has_norm:
            self.norm = LayerNorm.of(config, form.scope)
        self.site, self.drops_input = site, form.drops_input
        rates = (getattr(config, key, None) for key in form.dropout)
        self.dropout_rate = next((own for own in rates if own is not None), rate)

    def call(self, vectors: tf.Tensor, *, mode: Mode) -> tf.Tensor:
        if self.drops_input:
            vectors = mode.dropout(vectors, self.dropout_rate, self.scope)
        for layer in filter(None, (self.dense, self.norm)):
            vectors = layer(vectors)
        return mode.dropout(vectors, self.dropout_rate, self.site)


def transform_dense(config: Any, scope: str, width: int, activation: str | None) -> Dense:
    return Dense(
        f"{scope}/dense",
        (config.hidden_size, width),
        FreshTruncatedNormal(stddev=config.initializer_range),
        config.activation(activation),
        config.option("classifier_bias"),
    )


def text_vector(bert: Any, inputs: Mapping[str, tf.Tensor], mode: Mode) -> tf.Tensor:
    """[B, H]: what a classifier reads. Only BERT's has the pooler under it."""
    if not bert.config.family.heads["classifier"].activation:
        return bert.pool(inputs, mode)
    return summary_vector(bert, inputs, mode)


def summary_vector(bert: Any, inputs: Mapping[str, tf.Tensor], mode: Mode) -> tf.Tensor:
    """[B, H]: the same, but before any pooler."""
    if bert.config.option("classifier_pooling") == "cls":
        return bert.encode(inputs, mode, bert.summary_position(inputs))[:, 0]
    _, mask, _ = read_inputs(inputs, bert.config.length_limit())
    tokens = bert.encode(inputs, mode, Layout(mask).row_positions(), mask)
    shares = ops.cast(mask, "float32")[:, :, None]
    shares /= ops.maximum(ops.sum(shares, axis=1, keepdims=True), 1.0)
    return ops.sum(ops.cast(tokens, "float32") * shares, axis=1)
