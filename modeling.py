"""BERT, from embeddings to pooler, as Keras layers.

Shapes are given in these dimensions:

    B  sequences in a batch        H  hidden size
    L  their padded length         N  attention heads
    T  tokens in a batch           D  a head's width, H / N

Between layers a batch is one [T, H] matrix. A layout says which sequence and position each row
belongs to, and may leave the padding out. It supplies the positions and the attention masks.

BERT's descendants run on these layers too. `config.option` reads the few keys that they add.
"""

import copy
import dataclasses
import functools
import json
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from bertlib.data import files
from bertlib.errors import UserError
from bertlib.frameworks import keras, ops, tf
from bertlib.models import config_checks, families, huggingface
from bertlib.nn.layers import Dense, FreshTruncatedNormal, LayerNorm, ScopedLayer
from bertlib.nn.layout import Layout, as_tokens, check_length, read_inputs
from bertlib.nn.mode import Mode, fresh_key, seed_generator
from bertlib.nn.positions import RelativeBias, rotate
from bertlib.nn.pretrained import POOLER, Head, PretrainedModel
from bertlib.tf1 import scopes
from bertlib.tf1.functions import (
    assert_rank,
    create_attention_mask_from_input_mask,
    create_causal_mask,
    dropout,
    get_assignment_map_from_checkpoint,
    get_shape_list,
    layer_norm,
    layer_norm_and_dropout,
    reshape_from_matrix,
    reshape_to_matrix,
)

__all__ = [
    "AttentionLayer", "Batch", "BertConfig", "BertModel", "EmbeddingLookup",
    "EmbeddingPostprocessor", "Layout", "Mode", "PretrainedModel", "ResidualOutput",
    "TransformerLayer", "TransformerModel", "as_encoder", "assert_rank", "attention_layer",
    "create_attention_mask_from_input_mask", "create_causal_mask", "create_initializer", "dropout",
    "embedding_lookup", "embedding_postprocessor", "exact_gelu", "gelu", "get_activation",
    "get_assignment_map_from_checkpoint", "get_shape_list", "layer_norm", "layer_norm_and_dropout",
    "reshape_from_matrix", "reshape_to_matrix", "sinusoidal_position_encoding", "transformer_model",
]  # fmt: skip

Batch = Mapping[str, tf.Tensor]


@dataclasses.dataclass(eq=False)
class BertConfig:
    """A model's sizes. Keys that BERT does not use are kept, and written back."""

    vocab_size: int
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    max_position_embeddings: int = 512
    type_vocab_size: int = 16
    initializer_range: float = 0.02

    _: dataclasses.KW_ONLY  # The original has none of the keys below.
    layer_norm_eps: float = 1e-12
    exact_gelu: bool = False  # what "gelu" means in a Hugging Face model
    position_embedding_type: str = "absolute"  # learned; or sinusoidal, relative, rotary or none
    is_decoder: bool = False  # no token sees a later one

    def __post_init__(self) -> None:
        for key, default in config_checks.EXTRA_DEFAULTS.items():
            if vars(self)[key] == default == getattr(type(self), key):
                delattr(self, key)  # so that a plain BERT's config is written as the original's

    @classmethod
    def from_dict(cls, json_object: Mapping[str, Any]) -> Self:
        config = cls(None)  # type: ignore[arg-type]
        vars(config).update(families.unmarked(json_object))
        return config

    @classmethod
    def from_json_file(cls, json_file: files.Path) -> Self:
        """Reads a bert_config.json, or a Hugging Face config.json."""
        return cls.from_dict(huggingface.read_config(os.fspath(json_file)))

    def to_dict(self) -> dict[str, Any]:
        return families.marked(copy.deepcopy(vars(self)))

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2, sort_keys=True) + "\n"

    def check(self, place: str) -> None:
        config_checks.check(vars(self), place)

    @property
    def family(self) -> families.Family:
        return families.of(vars(self))

    def option(self, key: str) -> Any:
        """A key that a descendant has, or else the value that gives BERT."""
        is_own = key in self.family.defaults | self.family.constants or key == "rope_theta"
        default = config_checks.OPTIONS.get(key)
        return vars(self).get(key, default) if is_own else default

    def embedding_width(self) -> int:
        return self.option("embedding_size") or self.hidden_size

    def first_position(self) -> int:
        """The first row of the table of positions that is used."""
        return self.option("pad_token_id") + 1 if self.option("positions_follow_padding") else 0

    def segment_count(self) -> int:
        """Descendants that learned no second segment read a pair by its separator alone."""
        is_bert = self.family.model_type == "bert"
        return self.type_vocab_size if is_bert else max(self.type_vocab_size, 2)

    def length_limit(self) -> float:
        """Only a learned table of positions has an end."""
        is_learned = self.position_embedding_type == "absolute"
        return self.max_position_embeddings - self.first_position() if is_learned else math.inf

    def activation(self, of_head: str | None = None) -> Callable | None:
        """The layers' own, unless a descendant's head names one."""
        activation = get_activation(of_head or self.hidden_act)
        return exact_gelu if activation is gelu and (self.exact_gelu or of_head) else activation


def gelu(x: tf.Tensor) -> tf.Tensor:
    """GELU in its tanh approximation, written with (1 + tanh(u)) / 2 = sigmoid(2u)."""
    x = ops.convert_to_tensor(x)
    slope = 2 * math.sqrt(2 / math.pi)
    return x * ops.sigmoid(x * (slope + slope * 0.044715 * ops.square(x)))


def exact_gelu(x: tf.Tensor) -> tf.Tensor:
    """What "gelu" means in a Hugging Face config."""
    x = ops.convert_to_tensor(x)
    return x * (0.5 + 0.5 * ops.erf(x * math.sqrt(0.5)))


def get_activation(activation_string: str | Callable | None) -> Callable | None:
    """The function for a name; None for "linear". Anything but a string is passed through."""
    if not isinstance(activation_string, str):
        return activation_string
    functions = {"gelu": gelu, "relu": ops.relu, "tanh": ops.tanh, "linear": None, "": None}
    if activation_string.lower() not in functions:
        known = ", ".join(config_checks.ACTIVATIONS)
        raise UserError(f"Unknown activation {activation_string!r}. Use one of {known}.")
    return functions[activation_string.lower()]


def create_initializer(initializer_range: float = 0.02) -> keras.Initializer:
    """A truncated normal that draws new values at each call, unlike Keras's own."""
    return FreshTruncatedNormal(stddev=initializer_range)


def sinusoidal_position_encoding(length: int | tf.Tensor, width: int) -> tf.Tensor:
    """[length, width]: columns 2i and 2i+1 are the sine and cosine of row / 10000^(2i/width)."""
    pair, is_cosine = np.divmod(np.arange(width), 2)
    # In float32, the angles of late positions would lose their last digits.
    angles = tf.cast(tf.range(length), tf.float64)[:, None] / 10000 ** (2 * pair / width)
    return tf.cast(tf.sin(angles + is_cosine * math.pi / 2), tf.float32)


def _spread_and_scale(config: BertConfig) -> tuple[float, float]:
    """How widely a fresh table of embeddings spreads, and what its rows are multiplied by."""
    if config.position_embedding_type == "sinusoidal" or vars(config).get("is_encoder_decoder"):
        # Sines and cosines are of size 1, and would drown vectors that start out smaller.
        return config.hidden_size**-0.5, config.hidden_size**0.5
    return config.initializer_range, 1.0


class EmbeddingLookup(ScopedLayer):
    """Word ids [T] to vectors [T, H]."""

    def __init__(self, config: BertConfig, scope: str = "bert/embeddings") -> None:
        super().__init__(scope, name="embedding_lookup")
        shape = (config.vocab_size, config.embedding_width())
        spread, self.scale = _spread_and_scale(config)
        self.table = self.new_weight("word_embeddings", shape, create_initializer(spread))

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        return self.cast(self.look_up(self.table, ids) * self.scale)


class EmbeddingPostprocessor(ScopedLayer):
    """Adds to each word's vector those of its segment and its position."""

    def __init__(self, config: BertConfig, scope: str = "bert/embeddings") -> None:
        super().__init__(scope, name="embedding_postprocessor")
        spread, self.scale = _spread_and_scale(config)
        width, initializer = config.embedding_width(), create_initializer(spread)
        self.has_segments = config.type_vocab_size > 0
        if self.has_segments:
            self.segment_table = self.new_weight(
                "token_type_embeddings", (config.type_vocab_size, width), initializer
            )
        self.reads_segments = config.segment_count() == config.type_vocab_size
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
        summed = ops.cast(words, "float32")
        if self.has_segments:
            segment_ids = segment_ids if self.reads_segments else ops.zeros_like(segment_ids)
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


class AttentionLayer(ScopedLayer):
    """Multi-head attention: each query takes a weighted mean of the values that it may see."""

    def __init__(
        self, config: BertConfig, scope: str, input_widths: tuple[int, int] | None = None
    ) -> None:
        super().__init__(scope)
        width, initializer = config.hidden_size, create_initializer(config.initializer_range)
        from_width, to_width = input_widths or (width, width)
        dense = functools.partial(Dense, has_bias=config.option("attention_bias"))
        self.query = dense(f"{scope}/query", (from_width, width), initializer)
        self.key = dense(f"{scope}/key", (to_width, width), initializer)
        self.value = dense(f"{scope}/value", (to_width, width), initializer)
        self.heads = config.num_attention_heads
        self.scale = 1 / math.sqrt(config.hidden_size // self.heads)
        self.dropout_rate = config.attention_probs_dropout_prob
        is_rotary = config.position_embedding_type == "rotary"
        self.rope_theta = config.option("rope_theta") if is_rotary else None

    def call(
        self,
        from_tokens: tf.Tensor,  # [T, H], which ask
        to_tokens: tf.Tensor | None,  # [T, H], which are looked at; None if all are in the cache
        attention_mask: tf.Tensor,  # [B, from L or 1, to L], and false at least at padding
        *,
        from_layout: Layout,
        to_layout: Layout,
        mode: Mode,
    ) -> tf.Tensor:
        def by_head(tokens: tf.Tensor, layout: Layout, theta: float | None = None) -> tf.Tensor:
            return layout.to_heads(rotate(tokens, layout, self.heads, theta), self.heads)

        # [B, N, L, D] each
        queries = by_head(self.query(from_tokens) * self.scale, from_layout, self.rope_theta)
        keys = values = None
        if to_tokens is not None:
            keys = by_head(self.key(to_tokens), to_layout, self.rope_theta)
            values = by_head(self.value(to_tokens), to_layout)
        keys, values = mode.with_cached(self.scope, keys, values)
        penalty = (1 - ops.cast(attention_mask, "float32")[:, None]) * -10000.0
        if mode.attention_bias is not None:
            penalty += mode.attention_bias

        def attend(
            queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, penalty: tf.Tensor
        ) -> tf.Tensor:
            scores = tf.matmul(queries, keys, transpose_b=True)  # [B, N, from L, to L]
            probabilities = self.cast(tf.nn.softmax(ops.cast(scores, "float32") + penalty))
            mode.note_attention(self.scope, probabilities)
            return tf.matmul(mode.dropout(probabilities, self.dropout_rate, self.scope), values)

        context = mode.over_heads(attend, queries, keys, values, penalty)
        return from_layout.from_heads(context)  # [T, H]


class ResidualOutput(ScopedLayer):
    """How both halves of a transformer layer end: dense, dropout, residual, layer norm."""

    def __init__(self, config: BertConfig, scope: str, input_width: int) -> None:
        super().__init__(scope)
        initializer = create_initializer(config.initializer_range)
        self.dense = Dense(f"{scope}/dense", (input_width, config.hidden_size), initializer)
        self.norm = LayerNorm(scope, config.hidden_size, config.layer_norm_eps)
        self.dropout_rate = config.hidden_dropout_prob

    def call(self, inputs: tf.Tensor, residual: tf.Tensor, *, mode: Mode) -> tf.Tensor:
        return self.norm(residual + mode.dropout(self.dense(inputs), self.dropout_rate, self.scope))


class TransformerLayer(ScopedLayer):
    """Attention, then a feed-forward block. It gives a new vector for each of `from_tokens`."""

    def __init__(self, config: BertConfig, scope: str) -> None:
        super().__init__(scope)
        self.attention = AttentionLayer(config, f"{scope}/attention/self")
        self.attention_output = ResidualOutput(
            config, f"{scope}/attention/output", config.hidden_size
        )
        if (rate := config.option("attention_output_dropout")) is not None:
            self.attention_output.dropout_rate = rate
        self.intermediate = Dense(
            f"{scope}/intermediate/dense",
            (config.hidden_size, config.intermediate_size),
            create_initializer(config.initializer_range),
            config.activation(),
        )
        self.final_output = ResidualOutput(config, f"{scope}/output", config.intermediate_size)

    def call(
        self,
        from_tokens: tf.Tensor,
        to_tokens: tf.Tensor,
        mask: tf.Tensor,
        *,
        from_layout: Layout,
        to_layout: Layout,
        mode: Mode,
    ) -> tf.Tensor:
        context = self.attention(
            from_tokens, to_tokens, mask, from_layout=from_layout, to_layout=to_layout, mode=mode
        )
        attended = self.attention_output(context, from_tokens, mode=mode)
        return self.final_output(self.intermediate(attended, mode=mode), attended, mode=mode)


class TransformerModel(ScopedLayer):
    """The stack of layers. It gives the output of each, as [T, H]."""

    def __init__(self, config: BertConfig, scope: str = "bert/encoder") -> None:
        super().__init__(scope, name="transformer_model")
        self.is_causal = config.is_decoder
        self.stack = [
            TransformerLayer(config, f"{scope}/layer_{index}")
            for index in range(config.num_hidden_layers)
        ]
        self.relative_bias = RelativeBias.of(config, scope)

    def call(
        self,
        tokens: tf.Tensor,
        last_tokens: tf.Tensor | None = None,
        *,
        layout: Layout,
        last_layout: Layout,
        mode: Mode,
    ) -> list[tf.Tensor]:
        """With `last_tokens`, the last layer computes only the tokens of those numbers."""
        outputs: list[tf.Tensor] = []
        from_layout = layout
        for layer in self.stack:
            asking = tokens
            if layer is self.stack[-1] and last_tokens is not None:
                asking = tf.gather(tokens, last_tokens)
                from_layout = layout.select(last_tokens, last_layout)
            if self.relative_bias and (not outputs or from_layout is not layout):
                mode = self.relative_bias.added_to(mode, from_layout, layout)
            mask = from_layout.attention_mask(layout, self.is_causal)
            tokens = mode.run(
                layer, asking, tokens, mask, from_layout=from_layout, to_layout=layout
            )
            outputs.append(tokens)
        return outputs


@keras.saving.register_keras_serializable("bert")
class BertModel(PretrainedModel):
    """The encoder and its pooler.

    Call it on a dict of `input_ids` and, optionally, `input_mask` and `segment_ids`, each [B, L].
    Where a row packs several documents, `document_starts` gives each token its document's column.
    Or, as in the original, give the inputs to the constructor and use the getters, or the
    attributes of the same names. That works in a `tf.compat.v1` graph too.
    `use_one_hot_embeddings` is accepted and changes nothing.
    """

    HEAD = Head(
        "encoder",
        outputs={"sequence_output": "BLH", "pooled_output": "BH"},
        optional_weights=(POOLER,),
        optional_outputs=("pooled_output",),
        hugging_face_class="Model",
    )

    def __init__(
        self,
        config: BertConfig | Mapping[str, Any],
        is_training: bool = False,
        input_ids: tf.Tensor | None = None,
        input_mask: tf.Tensor | None = None,
        token_type_ids: tf.Tensor | None = None,
        use_one_hot_embeddings: bool = False,
        scope: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        config = BertConfig.from_dict(
            config.to_dict() if isinstance(config, BertConfig) else config
        )
        config.check("The config")
        self.config = config
        width, spread = config.hidden_size, config.initializer_range
        with scopes.model_scope(scope, "bert") as scope:
            self.embedding_lookup = EmbeddingLookup(config, f"{scope}/embeddings")
            self.embedding_postprocessor = EmbeddingPostprocessor(config, f"{scope}/embeddings")
            self.projection: Any = None
            self.pooler: Any = None
            if config.embedding_width() != width:
                shape, initializer = (config.embedding_width(), width), create_initializer(spread)
                self.projection = Dense(f"{scope}/embeddings_project", shape, initializer)
            self.transformer_model = _stack_class(config)(config, f"{scope}/encoder")
            if config.family.has_pooler:
                initializer = create_initializer(spread)
                self.pooler = Dense(f"{scope}/pooler/dense", (width, width), initializer, ops.tanh)
        self.scope, self.dropout_seeds = scope, seed_generator()
        self.finish_building()

        given = {"input_ids": input_ids, "input_mask": input_mask, "segment_ids": token_type_ids}
        given = {
            name: ids if hasattr(ids, "shape") else ops.convert_to_tensor(ids)
            for name, ids in given.items()
            if ids is not None
        }
        self._call_on_given = lambda: {} if input_ids is None else self(given, training=is_training)
        self._keep_given_outputs()

    def call(self, inputs: Batch, training: bool = False) -> dict[str, Any]:
        mode = self.keras_mode(training)
        embedded, layout = self.embed(inputs, mode)
        layers = self.transformer_model(embedded, layout=layout, last_layout=layout, mode=mode)
        summary = tf.gather(layers[-1], layout.token_at(self.summary_position(inputs))[:, 0])
        layers = [layout.to_rows(tokens) for tokens in layers]
        return {
            "embedding_output": layout.to_rows(embedded),  # [B, L, H]
            "all_encoder_layers": layers,  # [B, L, H] each
            "sequence_output": layers[-1],
        } | ({"pooled_output": self.pooler(summary)} if self.pooler else {})  # [B, H]

    def encode(
        self, inputs: Batch, mode: Mode, positions: tf.Tensor, is_needed: tf.Tensor | None = None
    ) -> tf.Tensor:
        """The last layer's output [B, P, H] at `positions` [B, P] alone, which is all a head needs.

        Where `is_needed` [B, P] is false, the result means nothing.
        """
        embedded, layout = self.embed(inputs, mode)
        last_layout = Layout(ops.ones_like(positions))
        if is_needed is not None:
            last_layout = mode.layout(is_needed)
        last_tokens = last_layout.from_rows(layout.token_at(positions))
        layers = self.transformer_model(
            embedded, last_tokens, layout=layout, last_layout=last_layout, mode=mode
        )
        return last_layout.to_rows(layers[-1])

    def pool(self, inputs: Batch, mode: Mode) -> tf.Tensor:
        """The pooled output [B, H] alone."""
        if self.pooler is None:
            raise UserError(f"The family {self.config.family.model_type} has no pooler.")
        return self.pooler(self.encode(inputs, mode, self.summary_position(inputs))[:, 0])

    def summary_position(self, inputs: Batch) -> tf.Tensor:
        """[B, 1]: what the pooler reads. In a causal model only the last token has seen all."""
        _, mask, _ = read_inputs(inputs, self.config.length_limit())
        if self.config.is_decoder:
            return Layout(mask).last_positions()
        return ops.zeros_like(mask[:, :1])

    def attention_probabilities(self, inputs: Batch) -> list[tf.Tensor]:
        """For each layer, [B, N, from L, to L]: how much each token takes from each other."""
        mode = Mode(attention={})
        embedded, layout = self.embed(inputs, mode)
        self.transformer_model(embedded, layout=layout, last_layout=layout, mode=mode)
        return list((mode.attention or {}).values())

    def keras_mode(self, training: bool | None) -> Mode:
        """The mode for a call from Keras, where each training call draws a new dropout key."""
        return Mode(dropout_key=fresh_key(self.dropout_seeds) if training else None)

    def freeze(self, layer_count: int) -> None:
        """Keeps the lowest `layer_count` layers, and the embeddings under them, fixed."""
        if not 0 <= layer_count <= self.config.num_hidden_layers:
            raise UserError(
                f"{layer_count} layers cannot be frozen: the model has "
                f"{self.config.num_hidden_layers}. Lower --freeze_layers."
            )
        encoder = self.transformer_model
        under = [self.embedding_lookup, self.embedding_postprocessor, self.projection]
        for layer in (*under, encoder.relative_bias, *encoder.stack[:layer_count]):
            if layer and layer_count:
                layer.trainable = False

    def freeze_pooler(self) -> None:
        """Under a head that does not read it, it gets no gradient, and so needs no moments."""
        if self.pooler:
            self.pooler.trainable = False

    def embed(self, inputs: Batch, mode: Mode) -> tuple[tf.Tensor, Layout]:
        """The first layer's input [T, H], and where its tokens lie."""
        ids, mask, segment_ids = read_inputs(inputs, self.config.length_limit())
        layout = mode.layout(mask).packed(inputs.get("document_starts"))
        words = self.embedding_lookup(layout.from_rows(ids))
        segments = layout.from_rows(segment_ids)
        embedded = self.embedding_postprocessor(words, segments, layout=layout, mode=mode)
        return self.projection(embedded) if self.projection else embedded, layout

    def get_pooled_output(self) -> tf.Tensor:
        return self._given_output("pooled_output")

    def get_sequence_output(self) -> tf.Tensor:
        return self._given_output("sequence_output")

    def get_all_encoder_layers(self) -> list[tf.Tensor]:
        return self._given_output("all_encoder_layers")

    def get_embedding_output(self) -> tf.Tensor:
        return self._given_output("embedding_output")

    def get_embedding_table(self) -> tf.Variable:
        return self.embedding_lookup.table.value

    embedding_table = property(get_embedding_table)

    def _keep_given_outputs(self) -> None:
        self.__dict__.update(self._call_on_given())  # past Keras, which would try to save them

    def _given_output(self, name: str) -> Any:
        if name == "pooled_output" and self.pooler is None:
            raise UserError(f"The family {self.config.family.model_type} has no pooler.")
        if name not in vars(self):
            raise UserError(f"This model was made without input_ids. Use model(inputs)[{name!r}].")
        return vars(self)[name]

    def load_stored(self, stored: Any, unfit: frozenset[str]) -> list[str]:
        fresh = super().load_stored(stored, unfit)
        if not scopes.in_graph():  # the constructor's outputs came from random weights
            self._keep_given_outputs()
        return fresh

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"scope": self.scope}


def _stack_class(config: BertConfig) -> Any:
    if config.family.model_type != "modernbert":
        return TransformerModel
    import modeling_modern  # which is built from this module

    return modeling_modern.ModernStack


def as_encoder(config: BertConfig | Mapping[str, Any] | BertModel) -> BertModel:
    """What a head is built on: a fresh encoder, or a given one, which heads then share."""
    return config if isinstance(config, BertModel) else BertModel(config)


# BERT ends here. What follows are its layers as the original's functions, on [B, L, H]. Each call
# gets its variables from the current `tf.compat.v1` variable scope, and always applies its dropout.


def embedding_lookup(
    input_ids: tf.Tensor,
    vocab_size: int,
    embedding_size: int = 128,
    initializer_range: float = 0.02,
    word_embedding_name: str = "word_embeddings",
    use_one_hot_embeddings: bool = False,
) -> tuple[tf.Tensor, tf.Variable]:
    """The vectors of ids [B, L], and the table. For ids [B, L, K], K vectors lie side by side."""
    config = BertConfig(vocab_size, embedding_size, initializer_range=initializer_range)
    with scopes.naming({"word_embeddings": word_embedding_name}):
        layer = EmbeddingLookup(config, "")
    vectors = layer(tf.convert_to_tensor(input_ids))
    if len(vectors.shape) > 3:
        *rows, count, _ = get_shape_list(vectors)
        vectors = tf.reshape(vectors, [*rows, count * embedding_size])
    return vectors, layer.table.value


def embedding_postprocessor(
    input_tensor: tf.Tensor,
    use_token_type: bool = False,
    token_type_ids: tf.Tensor | None = None,
    token_type_vocab_size: int = 16,
    token_type_embedding_name: str = "token_type_embeddings",
    use_position_embeddings: bool = True,
    position_embedding_name: str = "position_embeddings",
    initializer_range: float = 0.02,
    max_position_embeddings: int = 512,
    dropout_prob: float = 0.1,
) -> tf.Tensor:
    """Adds the vectors of segments and positions. Layer norm and dropout follow."""
    words, layout, width = as_tokens(input_tensor, "input_tensor")
    if use_token_type and token_type_ids is None:
        raise UserError("use_token_type needs token_type_ids.")
    config = BertConfig(
        vocab_size=1,
        hidden_size=width,
        hidden_dropout_prob=dropout_prob,
        max_position_embeddings=max_position_embeddings,
        type_vocab_size=token_type_vocab_size if use_token_type else 0,
        initializer_range=initializer_range,
        position_embedding_type="absolute" if use_position_embeddings else "none",
    )
    check_length(layout.mask, config.length_limit(), "input_tensor")
    names = {
        "token_type_embeddings": token_type_embedding_name,
        "position_embeddings": position_embedding_name,
        "LayerNorm": scopes.unused_scope("LayerNorm"),
    }
    with scopes.naming(names):
        layer = EmbeddingPostprocessor(config, "")
    segment_ids = tf.reshape(token_type_ids, [-1]) if use_token_type else None
    mode = Mode(dropout_key=fresh_key())
    return layout.to_rows(layer(words, segment_ids, layout=layout, mode=mode))


def attention_layer(
    from_tensor: tf.Tensor,
    to_tensor: tf.Tensor,
    attention_mask: tf.Tensor | None = None,
    num_attention_heads: int = 1,
    size_per_head: int = 512,
    query_act: Callable | None = None,
    key_act: Callable | None = None,
    value_act: Callable | None = None,
    attention_probs_dropout_prob: float = 0.0,
    initializer_range: float = 0.02,
    do_return_2d_tensor: bool = False,
    batch_size: int | None = None,
    from_seq_length: int | None = None,
    to_seq_length: int | None = None,
) -> tf.Tensor:
    """[B, from L, N * D], with no output projection. Inputs as matrices need the three sizes."""
    asking, from_layout, from_width = as_tokens(
        from_tensor, "from_tensor", batch_size, from_seq_length
    )
    seen, to_layout, to_width = as_tokens(to_tensor, "to_tensor", batch_size, to_seq_length)
    config = BertConfig(
        vocab_size=1,
        hidden_size=num_attention_heads * size_per_head,
        num_attention_heads=num_attention_heads,
        attention_probs_dropout_prob=attention_probs_dropout_prob,
        initializer_range=initializer_range,
    )
    with scopes.naming():
        layer = AttentionLayer(config, "", (from_width, to_width))
    layer.query.activation, layer.key.activation = query_act, key_act
    layer.value.activation = value_act
    mask = from_layout.attention_mask(to_layout) if attention_mask is None else attention_mask
    mask, mode = tf.convert_to_tensor(mask), Mode(dropout_key=fresh_key())
    context = layer(asking, seen, mask, from_layout=from_layout, to_layout=to_layout, mode=mode)
    return context if do_return_2d_tensor else from_layout.to_rows(context)


def transformer_model(
    input_tensor: tf.Tensor,
    attention_mask: tf.Tensor | None = None,
    hidden_size: int = 768,
    num_hidden_layers: int = 12,
    num_attention_heads: int = 12,
    intermediate_size: int = 3072,
    intermediate_act_fn: Any = gelu,
    hidden_dropout_prob: float = 0.1,
    attention_probs_dropout_prob: float = 0.1,
    initializer_range: float = 0.02,
    do_return_all_layers: bool = False,
) -> tf.Tensor | list[tf.Tensor]:
    """The last layer's output [B, L, H], or a list of every layer's. The mask is [B, L, L]."""
    tokens, layout, width = as_tokens(input_tensor, "input_tensor")
    if width != hidden_size:
        raise UserError(f"input_tensor has the width {width}, but hidden_size is {hidden_size}.")
    config = BertConfig(
        1, hidden_size, num_hidden_layers, num_attention_heads, intermediate_size,
        intermediate_act_fn, hidden_dropout_prob, attention_probs_dropout_prob,
        initializer_range=initializer_range,
    )  # fmt: skip
    config.check("transformer_model")
    with scopes.naming():
        stack = TransformerModel(config, "").stack
    mask = layout.attention_mask(layout) if attention_mask is None else attention_mask
    mask, mode, outputs = tf.convert_to_tensor(mask), Mode(dropout_key=fresh_key()), []
    for layer in stack:
        tokens = layer(tokens, tokens, mask, from_layout=layout, to_layout=layout, mode=mode)
        outputs.append(layout.to_rows(tokens))
    return outputs if do_return_all_layers else outputs[-1]
