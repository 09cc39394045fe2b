"""ModernBERT's stack, from the attention of modeling.py. A `BertModel` uses it for that family.

Shapes are as in modeling.py. Unlike BERT's, a layer here

  - normalizes what goes into each half, and leaves the sum of the residuals alone;
  - knows positions by rotating queries and keys;
  - multiplies the feed-forward block's activations by a gate;
  - has no biases;
  - looks only at the tokens nearby, except in every third layer.
"""

import modeling
from bertlib.frameworks import ops, tf
from bertlib.nn.layers import Dense, LayerNorm, ScopedLayer
from bertlib.nn.layout import Blocks, Layout
from bertlib.nn.mode import Mode

__all__ = ["ModernLayer", "ModernStack"]


class ModernLayer(ScopedLayer):
    def __init__(self, config: modeling.BertConfig, scope: str, index: int) -> None:
        super().__init__(scope)
        width, inner = config.hidden_size, config.intermediate_size
        initializer = modeling.create_initializer(config.initializer_range)
        # What each layer adds starts small, so that the sum does not grow with the depth.
        small = modeling.create_initializer(
            config.initializer_range / (2 * config.num_hidden_layers) ** 0.5
        )
        attention_bias, mlp_bias = config.option("attention_bias"), config.option("mlp_bias")

        # The first layer's input has just left the embeddings' norm.
        self.attention_norm = LayerNorm.of(config, f"{scope}/attention") if index else None
        self.attention = modeling.AttentionLayer(config, f"{scope}/attention/self")
        self.radius = None
        if index % config.option("global_attn_every_n_layers"):
            self.radius = config.option("local_attention") // 2
            self.attention.rope_theta = config.option("local_rope_theta")
        self.attention_output = Dense(
            f"{scope}/attention/output/dense", (width, width), small, None, attention_bias
        )

        self.feed_forward_norm = LayerNorm.of(config, f"{scope}/intermediate")
        self.intermediate = Dense(
            f"{scope}/intermediate/dense",
            (width, inner),
            initializer,
            config.activation(),
            mlp_bias,
        )
        self.gate = Dense(f"{scope}/intermediate/gate", (width, inner), initializer, None, mlp_bias)
        self.final_output = Dense(f"{scope}/output/dense", (inner, width), small, None, mlp_bias)
        self.dropout_rate = config.option("mlp_dropout")
        self.autocast = False  # the sum of the residuals grows too large for 16 bits

    def call(
        self,
        tokens: tf.Tensor,  # [T, H], in float32
        kept: tf.Tensor | None = None,  # the numbers of the tokens to compute, if not all
        *,
        layout: Layout,
        kept_layout: Layout,
        mode: Mode,
    ) -> tf.Tensor:
        def keep(values: tf.Tensor) -> tf.Tensor:
            return values if kept is None else tf.gather(values, kept)

        seen = self.attention_norm(tokens) if self.attention_norm else tokens
        if self.radius is None or mode.attention is not None:  # a picture needs the whole square
            asking = layout if kept is None else layout.select(kept, kept_layout)
            context = self._attend(keep(seen), seen, asking, layout, mode)
        else:
            context = keep(self._attend(seen, seen, *Blocks.pair(layout, self.radius), mode))
        added = self.attention_output(context)
        added = mode.dropout(added, self.attention.dropout_rate, self.attention_output.scope)
        tokens = keep(tokens) + ops.cast(added, "float32")

        normal = self.feed_forward_norm(tokens)
        gated = self.intermediate(normal, mode=mode) * self.gate(normal)
        added = self.final_output(mode.dropout(gated, self.dropout_rate, self.gate.scope))
        return tokens + ops.cast(added, "float32")

    def _attend(
        self, asking: tf.Tensor, seen: tf.Tensor, from_layout: Layout, to_layout: Layout, mode: Mode
    ) -> tf.Tensor:
        mask = from_layout.attention_mask(to_layout, radius=self.radius)
        return self.attention(
            asking, seen, mask, from_layout=from_layout, to_layout=to_layout, mode=mode
        )


class ModernStack(ScopedLayer):
    """It is called as a `TransformerModel` is. Only the last layer's output is normalized."""

    relative_bias = None

    def __init__(self, config: modeling.BertConfig, scope: str = "bert/encoder") -> None:
        super().__init__(scope, name="transformer_model")
        self.stack = [
            ModernLayer(config, f"{scope}/layer_{index}", index)
            for index in range(config.num_hidden_layers)
        ]
        self.norm = LayerNorm.of(config, scope)

    def call(
        self,
        tokens: tf.Tensor,
        last_tokens: tf.Tensor | None = None,
        *,
        layout: Layout,
        last_layout: Layout,
        mode: Mode,
    ) -> list[tf.Tensor]:
        tokens, outputs = ops.cast(tokens, "float32"), []
        for layer in self.stack:
            kept = last_tokens if layer is self.stack[-1] else None
            tokens = mode.run(layer, tokens, kept, layout=layout, kept_layout=last_layout)
            outputs.append(self.cast(tokens))
        return [*outputs[:-1], self.norm(tokens)]
