"""BERT, from embeddings to pooler, as Keras layers.

Shapes are given in these dimensions:

    B  sequences in a batch        H  hidden size
    L  their padded length         N  attention heads
    T  tokens in a batch           D  a head's width, H / N

Between layers, a batch is one [T, H] matrix with a row for each token. Two objects go with it:

  - A `Layout` knows which sequence and position each token belongs to. Its `from_rows` turns
    [B, L, ...] into [T, ...], and `to_rows` turns that back. It may leave the padding out, which
    saves time and changes no real token's vector.
  - A `Mode` holds the choices for one pass: the key for any dropout, and whether padding is left
    out, as in training on a CPU. `Mode()` has no dropout, and keeps the padding. `mode.run(f, ...)`
    and `mode.over_heads(f, ...)` just call `f`, unless the mode is to save memory.

The original's functions, such as `attention_layer`, are imported from here, but written in
modeling_functions.py. The layers of BERT's descendants are in modeling_descendants.py.
"""

import copy
import dataclasses
import json
import math
import os
import pkgutil
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

from bertlib.configs import families, model_config
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.frameworks import keras, ops, tf
from bertlib.nn.layers import Dense, FreshTruncatedNormal, LayerNorm, ScopedLayer
from bertlib.nn.layout import Layout, read_inputs
from bertlib.nn.mode import Mode, fresh_key, seed_generator
from bertlib.nn.pretrained import POOLER, Head, PretrainedModel, Tensors
from bertlib.tf1 import scopes

if TYPE_CHECKING:
    from bertlib.models.weights import Weights

_FUNCTIONS = [
    "assert_rank", "attention_layer", "create_attention_mask_from_input_mask", "dropout",
    "embedding_lookup", "embedding_postprocessor", "get_assignment_map_from_checkpoint",
    "get_shape_list", "layer_norm", "layer_norm_and_dropout", "reshape_from_matrix",
    "reshape_to_matrix", "sinusoidal_position_encoding", "transformer_model",
]  # fmt: skip
__all__ = [
    "AttentionLayer", "BertConfig", "BertModel", "EmbeddingLookup", "EmbeddingPostprocessor",
    "Layout", "Mode", "ResidualOutput", "TransformerLayer", "TransformerModel", "as_encoder",
    "create_initializer", "create_pooler", "exact_gelu", "gelu", "get_activation", *_FUNCTIONS,
]  # fmt: skip


@dataclasses.dataclass(eq=False)
class BertConfig(model_config.ModelConfig):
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
        for key, default in model_config.EXTRA_DEFAULTS.items():
            if vars(self)[key] == default == getattr(type(self), key):
                delattr(self, key)  # so that a plain BERT's config is written as the original's

    @classmethod
    def from_dict(cls, json_object: Mapping[str, Any]) -> Self:
        config = cls(vocab_size=None)  # type: ignore[arg-type]
        vars(config).update(families.unmarked(json_object))
        return config

    @classmethod
    def from_json_file(cls, json_file: files.Path) -> Self:
        """Reads a bert_config.json, or a Hugging Face config.json."""
        from bertlib.models import huggingface

        return cls.from_dict(huggingface.read_config(os.fspath(json_file)))

    def to_dict(self) -> dict[str, Any]:
        return families.marked(copy.deepcopy(vars(self)))

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2, sort_keys=True) + "\n"

    def activation(self, name: str | None = None) -> Callable | None:
        """The function that `hidden_act` names, or else `name`, where "gelu" is the exact one."""
        activation = get_activation(name or self.hidden_act)
        return exact_gelu if activation is gelu and (self.exact_gelu or name) else activation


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
        keys = config.to_dict() if isinstance(config, BertConfig) else config
        self.config = BertConfig.from_dict(keys)
        self.config.check("The config")
        with scopes.model_scope(scope, "bert") as self.scope:
            if self.config.is_plain_bert():
                self._add_layers(self.config, self.scope)
            else:  # the same attributes, with a descendant's layers in them
                pkgutil.resolve_name("modeling_descendants:add_layers")(self)
        self.dropout_seeds = seed_generator()
        self.finish_building()

        # Keras would save the inputs if they were an attribute, so a function holds them.
        given = scopes.token_inputs(input_ids, input_mask, token_type_ids)
        self._call_on_given = lambda: {} if input_ids is None else self(given, training=is_training)
        self.__dict__.update(self._call_on_given())  # past Keras, which would save the outputs

    def _add_layers(self, config: BertConfig, scope: str) -> None:
        self.embedding_lookup = EmbeddingLookup(config, f"{scope}/embeddings")
        self.embedding_postprocessor = EmbeddingPostprocessor(config, f"{scope}/embeddings")
        self.projection: Callable = tf.identity  # the embeddings are as wide as the layers
        self.transformer_model = TransformerModel(config, f"{scope}/encoder")
        self.pooler: Dense | None = create_pooler(config, f"{scope}/pooler")

    def call(self, inputs: Tensors, training: bool = False) -> dict[str, Any]:
        mode = self.keras_mode(training)
        embedded, layout = self.embed(inputs, mode)
        layers = self.transformer_model(embedded, layout=layout, last_layout=layout, mode=mode)
        all_encoder_layers = [layout.to_rows(tokens) for tokens in layers]
        outputs = {
            "embedding_output": layout.to_rows(embedded),  # [B, L, H]
            "all_encoder_layers": all_encoder_layers,  # [B, L, H] each
            "sequence_output": all_encoder_layers[-1],
        }
        if self.pooler is not None:
            cls_tokens = layout.token_at(self.summary_position(inputs))[:, 0]
            outputs["pooled_output"] = self.pooler(tf.gather(layers[-1], cls_tokens))  # [B, H]
        return outputs

    def embed(self, inputs: Tensors, mode: Mode) -> tuple[tf.Tensor, Layout]:
        """The first layer's input [T, H], and where its tokens lie."""
        ids, mask, segment_ids = read_inputs(inputs, self.config.length_limit())
        layout = mode.layout(mask).packed(inputs.get("document_starts"))  # pre-training has those
        words = self.embedding_lookup(layout.from_rows(ids))
        segments = layout.from_rows(segment_ids)
        embedded = self.embedding_postprocessor(words, segments, layout=layout, mode=mode)
        return self.projection(embedded), layout

    def encode(
        self, inputs: Tensors, mode: Mode, positions: tf.Tensor, is_needed: tf.Tensor | None = None
    ) -> tf.Tensor:
        """The last layer's output [B, P, H] at `positions` [B, P] alone, which is all a head needs.

        Where `is_needed` [B, P] is false, the result means nothing.
        """
        embedded, layout = self.embed(inputs, mode)
        # The last layer looks at all tokens, but computes only these. They lie in a [B, P] grid.
        last_layout = Layout(tf.ones_like(positions))
        if is_needed is not None:
            last_layout = mode.layout(is_needed)
        last_tokens = last_layout.from_rows(layout.token_at(positions))  # their rows in [T, H]
        layers = self.transformer_model(
            embedded, last_tokens, layout=layout, last_layout=last_layout, mode=mode
        )
        return last_layout.to_rows(layers[-1])

    def pool(self, inputs: Tensors, mode: Mode) -> tf.Tensor:
        """The pooled output [B, H] alone: the last layer's vector of [CLS], through the pooler."""
        if self.pooler is None:
            raise UserError(f"The family {self.config.family.model_type} has no pooler.")
        return self.pooler(self.encode(inputs, mode, self.summary_position(inputs))[:, 0])

    def summary_position(self, inputs: Tensors) -> tf.Tensor:
        """[B, 1]: the position of the token that stands for its whole sequence."""
        _, mask, _ = read_inputs(inputs, self.config.length_limit())
        return self.transformer_model.summary_position(mask)

    def attention_probabilities(self, inputs: Tensors) -> list[tf.Tensor]:
        """For each layer, [B, N, from L, to L]: how much each token takes from each other."""
        probabilities: dict[str, tf.Tensor] = {}
        mode = Mode(attention=probabilities)
        embedded, layout = self.embed(inputs, mode)
        self.transformer_model(embedded, layout=layout, last_layout=layout, mode=mode)
        return list(probabilities.values())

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
        if layer_count:
            embeddings = self.layers[: self.layers.index(self.transformer_model)]
            for layer in embeddings + self.transformer_model.lowest_layers(layer_count):
                layer.trainable = False

    def freeze_pooler(self) -> None:
        """For a head that does not read it. It gets no gradient, and so needs no moments."""
        if self.pooler is not None:
            self.pooler.trainable = False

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

    def _given_output(self, name: str) -> Any:
        if "sequence_output" not in vars(self):
            raise UserError(f"This model was made without input_ids. Use model(inputs)[{name!r}].")
        if name not in vars(self):
            raise UserError(f"The family {self.config.family.model_type} has no pooler.")
        return vars(self)[name]

    def load_stored(self, stored: "Weights", unfit: frozenset[str]) -> list[str]:
        fresh = super().load_stored(stored, unfit)
        if not scopes.in_graph():  # the constructor's outputs came from random weights
            self.__dict__.update(self._call_on_given())
        return fresh

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"scope": self.scope}


def as_encoder(config: BertConfig | Mapping[str, Any] | BertModel) -> BertModel:
    """What a head is built on: a fresh encoder, or a given one, which heads then share."""
    return config if isinstance(config, BertModel) else BertModel(config)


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
        raise UserError(f"The activation {activation_string!r} is not gelu, relu, tanh or linear.")
    return functions[activation_string.lower()]


def create_initializer(initializer_range: float = 0.02) -> keras.Initializer:
    """A truncated normal that draws new values at each call, unlike Keras's own."""
    return FreshTruncatedNormal(stddev=initializer_range)


class EmbeddingLookup(ScopedLayer):
    """Word ids [T] to vectors [T, H]."""

    def __init__(self, config: BertConfig, scope: str) -> None:
        super().__init__(scope, name="embedding_lookup")
        shape = (config.vocab_size, config.hidden_size)
        initializer = create_initializer(config.initializer_range)
        self.table = self.new_weight("word_embeddings", shape, initializer)

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        return self.cast(self.look_up(self.table, ids))  # to 16 bits, under mixed precision


class EmbeddingPostprocessor(ScopedLayer):
    """Adds to each word's vector those of its segment and its position, then normalizes."""

    def __init__(self, config: BertConfig, scope: str) -> None:
        super().__init__(scope, name="embedding_postprocessor")
        width, initializer = config.hidden_size, create_initializer(config.initializer_range)
        self.segment_table = self.new_weight(
            "token_type_embeddings", (config.type_vocab_size, width), initializer
        )
        self.position_table = self.new_weight(
            "position_embeddings", (config.max_position_embeddings, width), initializer
        )
        self.norm = LayerNorm(scope, width, config.layer_norm_eps)
        self.dropout_rate = config.hidden_dropout_prob

    def call(
        self, words: tf.Tensor, segment_ids: tf.Tensor, *, layout: Layout, mode: Mode
    ) -> tf.Tensor:
        summed = tf.cast(words, tf.float32)
        summed += self.look_up(self.segment_table, segment_ids)
        summed += self.look_up(self.position_table, layout.positions())
        return mode.dropout(self.norm(summed), self.dropout_rate, self.scope)


class AttentionLayer(ScopedLayer):
    """Multi-head attention: each query takes a weighted mean of the values that it may see."""

    def __init__(
        self,
        config: BertConfig,
        scope: str,
        input_widths: tuple[int, int] | None = None,
        has_bias: bool = True,
    ) -> None:
        super().__init__(scope)
        width, initializer = config.hidden_size, create_initializer(config.initializer_range)
        from_width, to_width = input_widths or (width, width)
        self.query = Dense(f"{scope}/query", (from_width, width), initializer, has_bias=has_bias)
        self.key = Dense(f"{scope}/key", (to_width, width), initializer, has_bias=has_bias)
        self.value = Dense(f"{scope}/value", (to_width, width), initializer, has_bias=has_bias)
        self.heads = config.num_attention_heads
        self.scale = 1 / math.sqrt(width // self.heads)
        self.dropout_rate = config.attention_probs_dropout_prob

    def call(
        self,
        from_tokens: tf.Tensor,  # [T, H], which ask
        to_tokens: tf.Tensor,  # [T, H], which are looked at
        attention_mask: tf.Tensor,  # [B, from L or 1, to L], and false at least at padding
        *,
        from_layout: Layout,
        to_layout: Layout,
        mode: Mode,
    ) -> tf.Tensor:
        queries = from_layout.to_heads(self.query(from_tokens) * self.scale, self.heads)
        keys = to_layout.to_heads(self.key(to_tokens), self.heads)  # [B, N, L, D], as all three
        values = to_layout.to_heads(self.value(to_tokens), self.heads)
        context = mode.over_heads(self.attend, queries, keys, values, self.penalty(attention_mask))
        return from_layout.from_heads(context)  # [T, H]

    def penalty(self, attention_mask: tf.Tensor) -> tf.Tensor:
        """What is added to the scores, so that the softmax gives hidden tokens no weight."""
        return (1 - tf.cast(attention_mask, tf.float32)[:, None]) * -10000.0

    def attend(
        self, queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, penalty: tf.Tensor, mode: Mode
    ) -> tf.Tensor:
        scores = tf.matmul(queries, keys, transpose_b=True)  # [B, N, from L, to L]
        probabilities = self.cast(tf.nn.softmax(tf.cast(scores, tf.float32) + penalty))
        mode.note_attention(self.scope, probabilities)
        return tf.matmul(mode.dropout(probabilities, self.dropout_rate, self.scope), values)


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

    def __init__(
        self, config: BertConfig, scope: str, attention_class: type[AttentionLayer] = AttentionLayer
    ) -> None:
        super().__init__(scope)
        width, inner_width = config.hidden_size, config.intermediate_size
        self.attention = attention_class(config, f"{scope}/attention/self")
        self.attention_output = ResidualOutput(config, f"{scope}/attention/output", width)
        initializer = create_initializer(config.initializer_range)
        self.intermediate = Dense(
            f"{scope}/intermediate/dense", (width, inner_width), initializer, config.activation()
        )
        self.final_output = ResidualOutput(config, f"{scope}/output", inner_width)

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

    def __init__(self, config: BertConfig, scope: str) -> None:
        super().__init__(scope, name="transformer_model")
        self.stack = [
            self.create_layer(config, f"{scope}/layer_{index}", index)
            for index in range(config.num_hidden_layers)
        ]

    def create_layer(self, config: BertConfig, scope: str, index: int) -> ScopedLayer:
        return TransformerLayer(config, scope)

    def call(
        self,
        tokens: tf.Tensor,
        last_tokens: tf.Tensor | None = None,  # the numbers of those that the last layer computes
        *,
        layout: Layout,
        last_layout: Layout,  # where those lie
        mode: Mode,
    ) -> list[tf.Tensor]:
        outputs = []
        for layer in self.stack:
            from_tokens, from_layout = tokens, layout
            if layer is self.stack[-1] and last_tokens is not None:
                from_tokens = tf.gather(tokens, last_tokens)
                from_layout = layout.select(last_tokens, last_layout)
            mask = from_layout.attention_mask(layout)
            tokens = mode.run(
                layer, from_tokens, tokens, mask, from_layout=from_layout, to_layout=layout
            )
            outputs.append(tokens)
        return outputs

    def summary_position(self, mask: tf.Tensor) -> tf.Tensor:
        return tf.zeros_like(mask[:, :1])  # that of [CLS]

    def lowest_layers(self, count: int) -> list[ScopedLayer]:
        return list(self.stack[:count])


def create_pooler(config: BertConfig, scope: str) -> Dense:
    """Dense and tanh, for the last layer's vector of [CLS]."""
    shape = (config.hidden_size, config.hidden_size)
    return Dense(f"{scope}/dense", shape, create_initializer(config.initializer_range), ops.tanh)


def __getattr__(name: str) -> Any:
    if name not in _FUNCTIONS:  # those are built from the layers above, so imported on use
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"modeling_functions:{name}")


def __dir__() -> list[str]:
    return [*globals(), *_FUNCTIONS]
