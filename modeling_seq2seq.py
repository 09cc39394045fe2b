"""The encoder-decoder of "Attention Is All You Need", from the layers of modeling.py.

Shapes are as in modeling.py. S is the padded length of the sources, and L that of the targets.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np

import modeling
import modeling_descendants
from bertlib.configs import model_config
from bertlib.errors import ModelFailure, UserError
from bertlib.frameworks import keras, ops, tf
from bertlib.nn import beam_search
from bertlib.nn.heads import TaskModel, Tensors, cross_entropy
from bertlib.nn.layers import ScopedLayer
from bertlib.nn.layout import Layout, read_inputs
from bertlib.nn.mode import Mode, fresh_key, seed_generator
from bertlib.nn.pretrained import Head

__all__ = [
    "DecoderLayer", "DecoderSteps", "Generator", "Seq2SeqConfig", "Seq2SeqModel", "SharedEmbedding",
]  # fmt: skip

Cache = dict[str, tuple[tf.Tensor, tf.Tensor]]  # for each attention layer, its keys and values


@dataclasses.dataclass(eq=False)
class Seq2SeqConfig(modeling.BertConfig):
    """By default the paper's base size. `num_hidden_layers` counts the encoder's layers."""

    hidden_size: int = 512
    num_hidden_layers: int = 6
    num_attention_heads: int = 8
    intermediate_size: int = 2048
    hidden_act: str = "relu"
    attention_probs_dropout_prob: float = 0.0

    _: dataclasses.KW_ONLY
    num_decoder_layers: int = 6
    layer_norm_eps: float = 1e-6
    position_embedding_type: str = "sinusoidal"
    is_encoder_decoder: bool = True

    @classmethod
    def from_dict(cls, json_object: Mapping[str, Any]) -> Self:
        """Where only the encoder's layers are given, the decoder gets as many."""
        layers = json_object.get("num_hidden_layers", cls.num_decoder_layers)
        return super().from_dict({"num_decoder_layers": layers, **json_object})

    def check(self, place: str) -> None:
        model_config.check(vars(self), place, is_encoder_decoder=True)


class DecoderLayer(modeling.TransformerLayer):
    """An encoder's layer, with one more block in the middle, which looks at the source."""

    def __init__(self, config: Seq2SeqConfig, scope: str) -> None:
        attention_class = modeling_descendants.AttentionLayer
        super().__init__(config, scope, attention_class)
        self.cross_attention = attention_class(config, f"{scope}/cross_attention/source")
        self.cross_attention.rope_theta = None  # two texts have no distances between them
        self.cross_output = modeling.ResidualOutput(
            config, f"{scope}/cross_attention/output", config.hidden_size
        )

    def call(  # type: ignore[override]
        self,
        tokens: tf.Tensor,  # [T, H]
        source: tf.Tensor | None,  # the encoder's output; None once its keys and values are cached
        causal_mask: tf.Tensor,  # [B, L, L]
        *,
        layout: Layout,
        source_layout: Layout,
        mode: Mode,
    ) -> tf.Tensor:
        context = self.attention(
            tokens, tokens, causal_mask, from_layout=layout, to_layout=layout, mode=mode
        )
        tokens = self.attention_output(context, tokens, mode=mode)

        source_mask = layout.attention_mask(source_layout)  # [B, 1, S]
        mode = dataclasses.replace(mode, attention_bias=None)
        context = self.cross_attention(
            tokens, source, source_mask, from_layout=layout, to_layout=source_layout, mode=mode
        )
        tokens = self.cross_output(context, tokens, mode=mode)
        return self.final_output(self.intermediate(tokens, mode=mode), tokens, mode=mode)


class SharedEmbedding(ScopedLayer):
    """One table of words for the source, the target and the output."""

    def __init__(self, config: Seq2SeqConfig, scope: str) -> None:
        super().__init__(scope)
        self.lookup = modeling_descendants.EmbeddingLookup(config, scope)  # scales by √H
        self.is_sinusoidal = config.position_embedding_type == "sinusoidal"
        self.dropout_rate = config.hidden_dropout_prob

    def call(self, ids: tf.Tensor, *, layout: Layout, side: str, mode: Mode) -> tf.Tensor:
        """`ids` [B, L] of the "source" or the "target" side, to [T, H]."""
        words = self.lookup(layout.from_rows(ids))
        if self.is_sinusoidal:
            table = modeling_descendants.sinusoidal_position_encoding(layout.end, words.shape[-1])
            words += self.cast(tf.gather(table, layout.positions()))
        return mode.dropout(words, self.dropout_rate, f"{self.scope}/{side}")

    def logits(self, tokens: tf.Tensor) -> tf.Tensor:
        """[T, H] to [T, words]."""
        scores = tf.matmul(tokens, self.cast(self.lookup.table), transpose_b=True)
        return ops.cast(scores, "float32")


@keras.saving.register_keras_serializable("bert")
class Seq2SeqModel(TaskModel):
    """Call it on a dict of `input_ids` [B, S] and `target_ids` [B, L], with an optional
    `input_mask` and `target_mask`. It gives logits [B, L, words] for the token that follows each
    of `target_ids`, which therefore begin with a start token.

    The training loop also gives it `next_ids` [B, L], the tokens that do follow.
    """

    HEAD = Head(
        "translation",
        weights=("transformer/decoder/",),
        inputs={"target_ids": "BL", "target_mask": "BL", "next_ids": "BL"},
        arguments=("label_smoothing",),
    )

    def __init__(
        self,
        config: Seq2SeqConfig | Mapping[str, Any],
        label_smoothing: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        keys = config.to_dict() if isinstance(config, modeling.BertConfig) else config
        config = Seq2SeqConfig.from_dict(keys)
        config.check("The config")
        self.config = config
        self.label_smoothing = label_smoothing
        self.embedding = SharedEmbedding(config, "transformer/embeddings")
        self.encoder = modeling_descendants.TransformerModel(config, "transformer/encoder")
        self.decoder = [
            DecoderLayer(config, f"transformer/decoder/layer_{index}")
            for index in range(config.num_decoder_layers)
        ]
        self.relative_bias = modeling_descendants.RelativeBias.of(config, "transformer/decoder")
        self.dropout_seeds = seed_generator()
        self.finish_building()

    def call(self, inputs: Tensors, training: bool = False) -> tf.Tensor:
        mode = Mode(dropout_key=fresh_key(self.dropout_seeds) if training else None)
        logits, layout = self.logits(inputs, mode)
        return layout.to_rows(logits)

    def encode(self, inputs: Tensors, mode: Mode) -> tuple[tf.Tensor, Layout]:
        """The source's tokens [T, H], and where they lie."""
        ids, mask, _ = read_inputs(inputs, self.config.length_limit())
        layout = mode.layout(mask)
        tokens = self.embedding(ids, layout=layout, side="source", mode=mode)
        return self.encoder(tokens, layout=layout, last_layout=layout, mode=mode)[-1], layout

    def decode(
        self,
        ids: tf.Tensor,  # [B, L]
        mask: tf.Tensor,  # [B, cached + L]: the tokens in the mode's cache come before `ids`
        source: tf.Tensor | None,
        source_layout: Layout,
        mode: Mode,
    ) -> tuple[tf.Tensor, Layout]:
        """The target's tokens [T, H], and where they lie."""
        cached = ops.shape(mask)[1] - ops.shape(ids)[1]
        layout = mode.layout(mask[:, cached:], first=cached)
        tokens = self.embedding(ids, layout=layout, side="target", mode=mode)
        causal_mask = layout.attention_mask(Layout(mask), is_causal=True)
        if self.relative_bias:
            mode = self.relative_bias.added_to(mode, layout, Layout(mask))
        for layer in self.decoder:
            tokens = mode.run(
                layer, tokens, source, causal_mask, layout=layout, source_layout=source_layout
            )
        return tokens, layout

    def logits(self, inputs: Tensors, mode: Mode) -> tuple[tf.Tensor, Layout]:
        """[T, words] for the target's tokens, and where those lie."""
        source, source_layout = self.encode(inputs, mode)
        if "target_ids" not in inputs:
            raise UserError("The inputs lack target_ids. To make up a target, use a Generator.")
        ids = ops.cast(inputs["target_ids"], "int32")
        mask = inputs.get("target_mask", ops.ones_like(ids))
        tokens, layout = self.decode(ids, mask, source, source_layout, mode)
        return self.embedding.logits(tokens), layout

    def attention_probabilities(self, inputs: Tensors) -> dict[str, list[tf.Tensor]]:
        """For "encoder", "decoder" and "cross", each layer's [B, N, queries, keys]."""
        found: dict[str, tf.Tensor] = {}
        self.logits(inputs, Mode(attention=found))
        return {
            "encoder": [found[layer.attention.scope] for layer in self.encoder.stack],
            "decoder": [found[layer.attention.scope] for layer in self.decoder],
            "cross": [found[layer.cross_attention.scope] for layer in self.decoder],
        }

    def loss_sums(self, batch: Tensors, mode: Mode) -> Tensors:
        logits, layout = self.logits(batch, mode)
        losses = cross_entropy(layout.from_rows(batch["next_ids"]), logits, self.label_smoothing)
        return {"tokens": ops.sum(_sum_by_row(losses, layout))}

    def loss_weights(self, batch: Tensors) -> Tensors:
        return {"tokens": ops.sum(ops.cast(batch["target_mask"], "float32"))}

    def row_outputs(self, batch: Tensors, mode: Mode) -> Tensors:
        """For each row, the sums of its losses, unsmoothed, and of its right guesses."""
        logits, layout = self.logits(batch, mode)
        next_ids = layout.from_rows(batch["next_ids"])
        is_right = ops.cast(ops.argmax(logits, axis=1) == next_ids, "float32")
        return {
            "loss": _sum_by_row(cross_entropy(next_ids, logits), layout),
            "accuracy": _sum_by_row(is_right, layout),
        }

    def head_record(self) -> dict[str, Any]:
        return {"task": "translation"}


def _sum_by_row(values: tf.Tensor, layout: Layout) -> tf.Tensor:
    return ops.sum(ops.where(layout.mask, layout.to_rows(values), 0.0), axis=1)


class Generator:
    """Writes a target for each source, a token at a time. `banned_ids` are never written."""

    def __init__(
        self, model: Seq2SeqModel, start_id: int, end_id: int, banned_ids: Collection[int] = ()
    ) -> None:
        self.steps = DecoderSteps(model, start_id, banned_ids)
        self._end_id = end_id

    def __call__(
        self,
        sources: Sequence[Sequence[int]],
        beam_size: int = 4,
        length_penalty: float = 0.6,
        extra_length: int = 50,
        use_cache: bool = True,
    ) -> list[list[int]]:
        """The ids between the start and the end, at most `extra_length` more than the source's.

        The sources run as one batch. A `beam_size` of 1 takes the likeliest token at each step.
        Without the cache, each step computes the whole target again, to the same result.
        """
        if beam_size < 1:
            raise UserError(f"beam_size is {beam_size}, but must be at least 1.")
        if not len(sources):
            return []
        step = self.steps.cached(sources) if use_cache else self.steps.uncached(sources)
        limits = np.array([len(source) + extra_length for source in sources])
        if beam_size == 1:
            return beam_search.greedy_decode(step, limits, self._end_id)
        return beam_search.beam_decode(step, limits, self._end_id, beam_size, length_penalty)


class DecoderSteps:
    """A model as the step of a search, traced once for all lengths and batch sizes."""

    def __init__(self, model: Seq2SeqModel, start_id: int, banned_ids: Collection[int]) -> None:
        self._model = model
        self._start_id = start_id
        self._banned = np.array(list(banned_ids), np.int64)
        heads = model.config.num_attention_heads
        depth = model.config.hidden_size // heads
        by_head = tf.TensorSpec((None, heads, None, depth), model.compute_dtype)
        ids = tf.TensorSpec((None, None), tf.int32)
        parents = tf.TensorSpec((None,), tf.int32)
        self.cache_specs = {
            attention.scope: (by_head, by_head)
            for layer in model.decoder
            for attention in (layer.attention, layer.cross_attention)
        }
        self.from_start = tf.function(self.whole_pass, [ids, ids, ids], autograph=False)
        self.from_cache = tf.function(
            self.last_token, [ids, ids, self.cache_specs, parents], autograph=False
        )

    def uncached(self, sources: Sequence[Sequence[int]]) -> beam_search.Step:
        """A step that runs the whole model again each time."""
        ids, mask = self._as_batch(sources)

        def step(parents: np.ndarray, written: np.ndarray) -> np.ndarray:
            nonlocal ids, mask
            ids, mask = ids[parents], mask[parents]
            return self._allowed(self.from_start(ids, mask, self._with_start(written))[0])

        return step

    def cached(self, sources: Sequence[Sequence[int]]) -> beam_search.Step:
        """A step that runs the encoder once, and then only the newest token."""
        ids, mask = self._as_batch(sources)
        cache: Cache = {}

        def step(parents: np.ndarray, written: np.ndarray) -> np.ndarray:
            nonlocal mask, cache
            mask = mask[parents]
            targets = self._with_start(written)
            if cache:
                scores, cache = self.from_cache(mask, targets, cache, parents.astype(np.int32))
            else:
                scores, cache = self.from_start(ids[parents], mask, targets)
            return self._allowed(scores)

        return step

    def whole_pass(
        self, ids: tf.Tensor, mask: tf.Tensor, targets: tf.Tensor
    ) -> tuple[tf.Tensor, Cache]:
        """The next token's log probabilities [B, words], and a cache to go on from."""
        source, source_layout = self._model.encode({"input_ids": ids, "input_mask": mask}, Mode())
        cache: Cache = {}
        tokens, layout = self._model.decode(
            targets, tf.ones_like(targets), source, source_layout, Mode(cache=cache)
        )
        return self._log_probabilities(layout.to_rows(tokens)[:, -1]), cache

    def last_token(
        self, mask: tf.Tensor, targets: tf.Tensor, cache: Cache, parents: tf.Tensor
    ) -> tuple[tf.Tensor, Cache]:
        """The same from a cache, of which row `parents[i]` belongs to target i."""
        cache = tf.nest.map_structure(lambda by_row: tf.gather(by_row, parents), cache)
        tokens, _ = self._model.decode(
            targets[:, -1:], tf.ones_like(targets), None, Layout(mask), Mode(cache=cache)
        )
        return self._log_probabilities(tokens), cache

    def _log_probabilities(self, tokens: tf.Tensor) -> tf.Tensor:
        return tf.nn.log_softmax(self._model.embedding.logits(tokens))

    def _allowed(self, log_probabilities: tf.Tensor) -> np.ndarray:
        values = np.array(log_probabilities)
        if not np.isfinite(values).all():
            raise ModelFailure(
                "The model's outputs are not finite. Its weights may come from a run that "
                "diverged, or overflow 16 bits. Use another checkpoint, or float32."
            )
        values[:, self._banned] = -np.inf
        return values

    def _with_start(self, written: np.ndarray) -> np.ndarray:
        return np.pad(written, [(0, 0), (1, 0)], constant_values=self._start_id)

    def _as_batch(self, sources: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
        lengths = np.array([len(source) for source in sources])
        words = self._model.config.vocab_size
        if not lengths.all():
            raise UserError("A source is empty. Give each at least one id, such as the end's.")
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int32)
        ids[mask] = np.concatenate(sources)
        if ids.min() < 0 or ids.max() >= words:
            raise UserError(f"A source has an id outside the vocabulary, from 0 to {words - 1}.")
        return ids, mask.astype(np.int32)
