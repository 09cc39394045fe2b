"""What BERT's descendants change in the layers of modeling.py, and what its own variants do.

    RoBERTa, XLM-R   The table of positions is read from a later row.
    DistilBERT       No segments, no pooler, and no dropout after attention.
    ELECTRA          No pooler. Narrow embeddings go through a dense layer.
    MPNet            RoBERTa's positions and relative ones too, and no segments.
    ModernBERT       Layers of its own: see `ModernLayer`.
    ALBERT           Narrow embeddings, and one layer that is run many times: see `SharedStack`.
    DeBERTa          Layers of its own, in modeling_deberta.py.
    BERT's variants  Sinusoidal, relative, rotary or no positions, and a causal mask.

`modeling.BertModel` calls `add_layers` for any of these. Shapes are as in modeling.py.

A .keras file knows a layer that stands in a list by the name of its class. So never rename
`TransformerModel`, `ModernStack`, `ModernLayer`, `SharedStack` or `RelativeBias`.
"""

import copy
import dataclasses
import math

import numpy as np

import modeling
import modeling_deberta
from bertlib.errors import UserError
from bertlib.frameworks import tf
from bertlib.nn.layers import Dense, LayerNorm, ScopedLayer
from bertlib.nn.layout import Blocks, Layout
from bertlib.nn.mode import Mode

__all__ = [
    "AttentionLayer", "EmbeddingLookup", "EmbeddingPostprocessor", "ModernLayer", "ModernStack",
    "RelativeBias", "SharedStack", "TransformerModel", "add_layers", "sinusoidal_position_encoding",
]  # fmt: skip

# The least distance in each bucket of one direction. From 8 on, each is about 1.41 times the last.
_BUCKET_STARTS = (0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91)


def add_layers(model: modeling.BertModel) -> None:
    """Gives a model the layers that its config asks for, under the names that BERT's have."""
    config = model.config
    scope = model.scope
    model.embedding_lookup = EmbeddingLookup(config, f"{scope}/embeddings")
    model.embedding_postprocessor = EmbeddingPostprocessor(config, f"{scope}/embeddings")
    model.projection = tf.identity
    if config.embedding_width() != config.hidden_size or config.family.model_type == "albert":
        shape = (config.embedding_width(), config.hidden_size)
        initializer = modeling.create_initializer(config.initializer_range)
        model.projection = Dense(f"{scope}/embeddings_project", shape, initializer)
    stack_class = {
        "albert": SharedStack,
        "deberta-v2": modeling_deberta.DebertaStack,
        "modernbert": ModernStack,
    }.get(config.family.model_type, TransformerModel)
    model.transformer_model = stack_class(config, f"{scope}/encoder")
    model.pooler = None
    if config.family.has_pooler:
        model.pooler = modeling.create_pooler(config, f"{scope}/pooler")


def sinusoidal_position_encoding(length: int | tf.Tensor, width: int) -> tf.Tensor:
    """[length, width]: columns 2i and 2i+1 are the sine and cosine of row / 10000^(2i/width)."""
    pair, is_cosine = np.divmod(np.arange(width), 2)
    # In float32, the angles of late positions would lose their last digits.
    angles = tf.cast(tf.range(length), tf.float64)[:, None] / 10000 ** (2 * pair / width)
    return tf.cast(tf.sin(angles + is_cosine * math.pi / 2), tf.float32)


def _spread_and_scale(config: modeling.BertConfig) -> tuple[float, float]:
    """How widely a fresh table of embeddings spreads, and what its rows are multiplied by."""
    if config.position_embedding_type == "sinusoidal" or vars(config).get("is_encoder_decoder"):
        # Sines and cosines are of size 1, and would drown vectors that start out smaller.
        return config.hidden_size**-0.5, config.hidden_size**0.5
    return config.initializer_range, 1.0


class EmbeddingLookup(modeling.EmbeddingLookup):
    """Its vectors may be narrower than the layers, or scaled."""

    def __init__(self, config: modeling.BertConfig, scope: str) -> None:
        of_table = copy.copy(config)
        of_table.hidden_size = config.embedding_width()
        of_table.initializer_range, scale = _spread_and_scale(config)
        super().__init__(of_table, scope)
        self.scale = scale

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        return self.cast(self.look_up(self.table, ids) * self.scale)


class EmbeddingPostprocessor(ScopedLayer):
    """It takes the place of BERT's where a table may be missing, or is read in another way."""

    def __init__(self, config: modeling.BertConfig, scope: str) -> None:
        super().__init__(scope, name="embedding_postprocessor")
        spread, self.scale = _spread_and_scale(config)
        width = config.embedding_width()
        initializer = modeling.create_initializer(spread)
        self.has_segments = config.type_vocab_size > 0
        self.reads_segments = config.segment_count() == config.type_vocab_size
        if self.has_segments:
            self.segment_table = self.new_weight(
                "token_type_embeddings", (config.type_vocab_size, width), initializer
            )
        self.position_type = config.position_embedding_type
        self.first_position = config.first_position()
        if self.position_type == "absolute":
            self.position_table = self.new_weight(
                "position_embeddings", (config.max_position_embeddings, width), initializer
            )
        self.norm = LayerNorm.of(config, scope, width)
        self.dropout_rate = config.hidden_dropout_prob

    def call(
        self, words: tf.Tensor, segment_ids: tf.Tensor, *, layout: Layout, mode: Mode
    ) -> tf.Tensor:
        summed = tf.cast(words, tf.float32)
        if self.has_segments:
            segment_ids = segment_ids if self.reads_segments else tf.zeros_like(segment_ids)
            summed += self.look_up(self.segment_table, segment_ids) * self.scale
        if self.position_type == "absolute" and self.first_position:
            rows = layout.unpadded_positions() + self.first_position
            summed += self.look_up(self.position_table, rows)
        elif self.position_type == "absolute":
            summed += self.look_up(self.position_table, layout.positions())
        elif self.position_type == "sinusoidal":
            table = sinusoidal_position_encoding(layout.end, int(words.shape[-1]))
            summed += tf.gather(table, layout.positions())
        return mode.dropout(self.norm(summed), self.dropout_rate, self.scope)


class AttentionLayer(modeling.AttentionLayer):
    """BERT's attention, which may also have rotary positions, a bias on its scores and a cache."""

    def __init__(self, config: modeling.BertConfig, scope: str) -> None:
        super().__init__(config, scope, has_bias=config.option("attention_bias"))
        is_rotary = config.position_embedding_type == "rotary"
        self.rope_theta: float | None = config.option("rope_theta") if is_rotary else None

    def call(
        self,
        from_tokens: tf.Tensor,
        to_tokens: tf.Tensor | None,  # None if all keys and values are in the mode's cache
        attention_mask: tf.Tensor,
        *,
        from_layout: Layout,
        to_layout: Layout,
        mode: Mode,
    ) -> tf.Tensor:
        queries = self._rotate(self.query(from_tokens) * self.scale, from_layout)
        queries = from_layout.to_heads(queries, self.heads)
        keys = values = None
        if to_tokens is not None:
            keys = to_layout.to_heads(self._rotate(self.key(to_tokens), to_layout), self.heads)
            values = to_layout.to_heads(self.value(to_tokens), self.heads)
        keys, values = mode.with_cached(self.scope, keys, values)
        penalty = self.penalty(attention_mask)
        if mode.attention_bias is not None:
            penalty += mode.attention_bias
        return from_layout.from_heads(mode.over_heads(self.attend, queries, keys, values, penalty))

    def _rotate(self, tokens: tf.Tensor, layout: Layout) -> tf.Tensor:
        """Rotary positions, on queries or keys [T, N * D].

        Columns i and i + D/2 of a head are turned by the angle position / theta^(2i/D). The
        product of a query and a key then depends on their positions through the distance alone.
        """
        if self.rope_theta is None:
            return tokens
        width = tokens.shape[-1]
        depth = width // self.heads
        # In float32, as in the models' training: late positions show how the angles were rounded.
        exponents = np.arange(0, depth, 2, dtype=np.float32) / depth
        frequencies = 1 / np.float32(self.rope_theta) ** exponents
        angles = tf.cast(layout.positions(), tf.float32)[:, None, None] * frequencies  # [T, 1, D/2]
        cosine = tf.cos(angles)
        sine = tf.sin(angles)
        by_head = tf.reshape(tf.cast(tokens, tf.float32), [-1, self.heads, depth])
        x, y = tf.split(by_head, 2, axis=2)
        turned = tf.concat([x * cosine - y * sine, y * cosine + x * sine], axis=2)
        return tf.cast(tf.reshape(turned, [-1, width]), tokens.dtype)


class RelativeBias(ScopedLayer):
    """For each head, a learned score for each range of distances. A stack's layers share it."""

    def __init__(self, config: modeling.BertConfig, scope: str) -> None:
        super().__init__(scope)
        shape = (2 * len(_BUCKET_STARTS), config.num_attention_heads)
        initializer = modeling.create_initializer(config.initializer_range)
        self.table = self.new_weight("relative_attention_bias", shape, initializer)

    @classmethod
    def of(cls, config: modeling.BertConfig, scope: str) -> "RelativeBias | None":
        """The layer, if the config has relative positions."""
        is_relative = config.position_embedding_type == "relative"
        return cls(config, scope) if is_relative or config.option("relative_attention") else None

    def added_to(self, mode: Mode, from_layout: Layout, to_layout: Layout) -> Mode:
        """The mode in which attention between these two layouts adds the scores."""
        reach = _BUCKET_STARTS[-1]
        steps = np.arange(-reach, reach + 1)
        buckets = np.digitize(abs(steps), _BUCKET_STARTS) - 1
        buckets[steps > 0] += len(_BUCKET_STARTS)
        by_distance = self.look_up(self.table, buckets.astype(np.int32))  # [2 * reach + 1, N]
        distances = tf.maximum(tf.minimum(from_layout.distances(to_layout), reach), -reach)
        bias = tf.transpose(tf.gather(by_distance, distances + reach), (0, 3, 1, 2))
        return dataclasses.replace(mode, attention_bias=bias)


class TransformerModel(modeling.TransformerModel):
    """BERT's stack, with the attention above. It may be causal, or have relative positions."""

    def __init__(self, config: modeling.BertConfig, scope: str) -> None:
        super().__init__(config, scope)
        self.is_causal = config.is_decoder
        self.relative_bias = RelativeBias.of(config, scope)

    def create_layer(self, config: modeling.BertConfig, scope: str, index: int) -> ScopedLayer:
        layer = modeling.TransformerLayer(config, scope, AttentionLayer)
        if (rate := config.option("attention_output_dropout")) is not None:
            layer.attention_output.dropout_rate = rate
        return layer

    def call(
        self,
        tokens: tf.Tensor,
        last_tokens: tf.Tensor | None = None,
        *,
        layout: Layout,
        last_layout: Layout,
        mode: Mode,
    ) -> list[tf.Tensor]:
        outputs: list[tf.Tensor] = []
        for layer in self.stack:
            from_tokens = tokens
            from_layout = layout
            is_pruned = layer is self.stack[-1] and last_tokens is not None
            if is_pruned:
                from_tokens = tf.gather(tokens, last_tokens)
                from_layout = layout.select(last_tokens, last_layout)
            if self.relative_bias and (layer is self.stack[0] or is_pruned):
                mode = self.relative_bias.added_to(mode, from_layout, layout)
            mask = from_layout.attention_mask(layout, self.is_causal)
            tokens = mode.run(
                layer, from_tokens, tokens, mask, from_layout=from_layout, to_layout=layout
            )
            outputs.append(tokens)
        return outputs

    def summary_position(self, mask: tf.Tensor) -> tf.Tensor:
        if self.is_causal:  # only the last token has seen all the others
            return Layout(mask).last_positions()
        return super().summary_position(mask)

    def lowest_layers(self, count: int) -> list[ScopedLayer]:
        layers = super().lowest_layers(count)
        return [*layers, self.relative_bias] if self.relative_bias else layers


class SharedStack(modeling.TransformerModel):
    """ALBERT's stack. It has one layer, whose gradient is the sum over all of its uses."""

    def __init__(self, config: modeling.BertConfig, scope: str) -> None:
        of_one = copy.copy(config)
        of_one.num_hidden_layers = 1
        super().__init__(of_one, scope)
        self.stack[0].final_output.dropout_rate = 0.0  # as in transformers
        self.uses = config.num_hidden_layers

    def call(
        self,
        tokens: tf.Tensor,
        last_tokens: tf.Tensor | None = None,
        *,
        layout: Layout,
        last_layout: Layout,
        mode: Mode,
    ) -> list[tf.Tensor]:
        outputs = []
        for use in range(self.uses):
            # Dropout's masks and the noted probabilities go by the layer's name, which all share.
            key = mode.dropout_key
            key = None if key is None else tf.bitwise.bitwise_xor(key, [0, use])
            noted: dict[str, tf.Tensor] | None = None if mode.attention is None else {}
            own = dataclasses.replace(mode, dropout_key=key, attention=noted)
            kept = last_tokens if use == self.uses - 1 else None
            (tokens,) = super().call(tokens, kept, layout=layout, last_layout=last_layout, mode=own)
            for site, probabilities in (noted or {}).items():
                mode.note_attention(f"{site}/{use}", probabilities)
            outputs.append(tokens)
        return outputs

    def lowest_layers(self, count: int) -> list[ScopedLayer]:
        if count < self.uses:
            raise UserError(
                f"ALBERT's {self.uses} layers share their weights, so {count} cannot be frozen "
                f"alone. Leave out --freeze_layers, or give {self.uses}."
            )
        return list(self.stack)


class ModernLayer(ScopedLayer):
    """ModernBERT's layer. Unlike BERT's, it

    - normalizes what goes into each half, and leaves the sum of the residuals alone;
    - knows positions by rotating queries and keys;
    - multiplies the feed-forward block's activations by a gate;
    - has no biases;
    - looks only at the tokens nearby, except in every third layer.
    """

    def __init__(self, config: modeling.BertConfig, scope: str, index: int) -> None:
        super().__init__(scope)
        width = config.hidden_size
        inner = config.intermediate_size
        initializer = modeling.create_initializer(config.initializer_range)
        # What each layer adds starts small, so that the sum does not grow with the depth.
        small = modeling.create_initializer(
            config.initializer_range / (2 * config.num_hidden_layers) ** 0.5
        )
        attention_bias = config.option("attention_bias")
        mlp_bias = config.option("mlp_bias")

        # The first layer's input has just left the embeddings' norm.
        self.attention_norm = LayerNorm.of(config, f"{scope}/attention") if index else None
        self.attention = AttentionLayer(config, f"{scope}/attention/self")
        self.radius = None
        if index % config.option("global_attn_every_n_layers"):
            self.radius = config.option("local_attention") // 2
            self.attention.rope_theta = config.option("local_rope_theta")
        self.attention_output = Dense(
            f"{scope}/attention/output/dense", (width, width), small, None, attention_bias
        )

        activation = config.activation()
        self.feed_forward_norm = LayerNorm.of(config, f"{scope}/intermediate")
        self.intermediate = Dense(
            f"{scope}/intermediate/dense", (width, inner), initializer, activation, mlp_bias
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
            query_blocks, key_blocks = Blocks.pair(layout, self.radius)
            context = keep(self._attend(seen, seen, query_blocks, key_blocks, mode))
        added = self.attention_output(context)
        added = mode.dropout(added, self.attention.dropout_rate, self.attention_output.scope)
        tokens = keep(tokens) + tf.cast(added, tf.float32)

        normal = self.feed_forward_norm(tokens)
        gated = self.intermediate(normal, mode=mode) * self.gate(normal)
        added = self.final_output(mode.dropout(gated, self.dropout_rate, self.gate.scope))
        return tokens + tf.cast(added, tf.float32)

    def _attend(
        self, asking: tf.Tensor, seen: tf.Tensor, from_layout: Layout, to_layout: Layout, mode: Mode
    ) -> tf.Tensor:
        mask = from_layout.attention_mask(to_layout, radius=self.radius)
        return self.attention(
            asking, seen, mask, from_layout=from_layout, to_layout=to_layout, mode=mode
        )


class ModernStack(modeling.TransformerModel):
    """ModernBERT's stack. Only the last layer's output is normalized."""

    def __init__(self, config: modeling.BertConfig, scope: str) -> None:
        super().__init__(config, scope)
        self.norm = LayerNorm.of(config, scope)

    def create_layer(self, config: modeling.BertConfig, scope: str, index: int) -> ScopedLayer:
        return ModernLayer(config, scope, index)

    def call(
        self,
        tokens: tf.Tensor,
        last_tokens: tf.Tensor | None = None,
        *,
        layout: Layout,
        last_layout: Layout,
        mode: Mode,
    ) -> list[tf.Tensor]:
        tokens = tf.cast(tokens, tf.float32)
        outputs = []
        for layer in self.stack:
            kept = last_tokens if layer is self.stack[-1] else None
            tokens = mode.run(layer, tokens, kept, layout=layout, kept_layout=last_layout)
            outputs.append(self.cast(tokens))
        return [*outputs[:-1], self.norm(tokens)]
