"""What the encoder makes of raw text: a vector for each text, or one for each token."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

import tokenization
from bertlib.errors import UserError
from bertlib.inference import batching, text_input
from bertlib.inference.batching import Arrays
from bertlib.inference.served_model import EMBED, ServedModel
from bertlib.inference.text_input import Result
from bertlib.models import sentence_settings
from bertlib.models.sentence_settings import POOLINGS, SentenceSettings
from bertlib.models.stored_model import StoredModel
from bertlib.tokenizer.sequences import Sequences

if TYPE_CHECKING:  # a converted model is served without TensorFlow
    from bertlib.frameworks import tf
    from bertlib.nn.mode import Mode
    from bertlib.nn.pretrained import Tensors
    from modeling import BertModel


def token_vectors(
    bert: "BertModel", batch: "Tensors", mode: "Mode", layers: Sequence[int]
) -> "Tensors":
    """Gives `vectors` [B, L, layers * H]: these layers' outputs side by side, also at padding."""
    from bertlib.frameworks import tf

    embedded, layout = bert.embed(batch, mode)
    outputs = bert.transformer_model(embedded, layout=layout, last_layout=layout, mode=mode)
    chosen = tf.concat([outputs[index] for index in layers], axis=1)
    return {"vectors": layout.to_rows(tf.cast(chosen, tf.float32))}


def text_vectors(
    bert: "BertModel", batch: "Tensors", mode: "Mode", pooling: str, layers: Sequence[int]
) -> "Tensors":
    """Gives `vectors` [B, layers * H]. "mean" and "max" take in [CLS] and [SEP], but no padding."""
    from bertlib.frameworks import tf

    if pooling == "cls" and bert.config.is_decoder:
        raise UserError("In a causal model the first token sees no text. Choose --pooling=mean.")
    if pooling == "pooler":
        if bert.origin:
            _require_pooler(bert.origin)
        vectors = bert.pool(batch, mode)
    elif pooling == "cls" and list(layers) == [-1]:  # spares the last layer all other tokens
        vectors = bert.encode(batch, mode, tf.zeros_like(batch["input_ids"][:, :1]))[:, 0]
    else:
        tokens = token_vectors(bert, batch, mode, layers)["vectors"]
        vectors = pool_tokens(tokens, batch["input_mask"], pooling)
    return {"vectors": tf.cast(vectors, tf.float32)}


def pool_tokens(tokens: "tf.Tensor", mask: "tf.Tensor", pooling: str) -> "tf.Tensor":
    """Gives [B, H] from the tokens' vectors [B, L, H], by "cls", "max" or "mean"."""
    from bertlib.frameworks import tf

    if pooling == "cls":
        return tokens[:, 0]
    is_real = mask[:, :, None] > 0
    if pooling == "max":
        return tf.reduce_max(tf.where(is_real, tokens, tf.float32.min), axis=1)
    counts = tf.reduce_sum(tf.cast(is_real, tf.float32), axis=1)
    return tf.reduce_sum(tf.where(is_real, tokens, 0.0), axis=1) / counts


def finish_vectors(vectors: "tf.Tensor", settings: SentenceSettings) -> "tf.Tensor":
    """What follows the pooling, for an exported graph: Dense modules, normalizing and the cut."""
    from bertlib.frameworks import tf

    for module in settings.dense:
        # As [outputs, inputs], which is how quantization takes a matrix.
        vectors = tf.matmul(vectors, module.kernel.T, transpose_b=True)
        if module.bias is not None:
            vectors += module.bias
        if module.has_tanh:
            vectors = tf.tanh(vectors)
    if settings.normalize:
        vectors = tf.math.l2_normalize(vectors, axis=1)
    return vectors[:, : settings.dimensions]


def _require_pooler(model: StoredModel) -> None:
    names = model.read(lambda stored: stored.shapes)
    if not all(f"bert/pooler/dense/{part}" in names for part in ("kernel", "bias")):
        raise UserError(f"{model.name} has no pooler. Choose --pooling=mean or --pooling=cls.")


def require_trained_pooler(model: StoredModel) -> None:
    """Refuses a model whose last training moved the encoder, but left the pooler as it was."""
    for training in (model.metadata.objective, model.metadata.head):
        if training in ("mlm", "causal_lm", "electra", "squad", "tagging", "embedder"):
            raise UserError(
                f"The training of {model.name} ({training}) does not train the pooler. "
                "Choose --pooling=mean."
            )


def _pool_export(pooling: str, outputs: Arrays, batch: Arrays) -> Arrays:
    """An ONNX export gives each token's vector, where our own graphs have pooled them already."""
    if "vectors" in outputs:
        return outputs
    if pooling == "pooler":
        if "pooled_output" not in outputs:
            raise UserError("The export has no pooler. Choose --pooling=mean or --pooling=cls.")
        return {"vectors": outputs["pooled_output"]}
    tokens = outputs["sequence_output"]
    is_real = batch["input_mask"][:, :, None] > 0
    if pooling == "max":
        return {"vectors": tokens.max(axis=1, where=is_real, initial=-np.inf)}
    return {"vectors": tokens[:, 0] if pooling == "cls" else tokens.mean(axis=1, where=is_real)}


def _normalized(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


class TextEmbedder:
    """Serves `Predictor.embed`."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._tokenizer = model.tokenizer
        self._forwards: dict[tuple[str, int], batching.Model] = {}
        self._is_first_format = False

    def for_first_format(self) -> "TextEmbedder":
        """Gives an embedder that makes vectors as those in the first format of index were made."""
        other = TextEmbedder(self._model)
        other._forwards = self._forwards
        other._tokenizer = tokenization.with_original_rules(self._tokenizer)
        other._is_first_format = True
        return other

    @functools.cached_property
    def settings(self) -> SentenceSettings:
        """The model's own. A given pooling does without them, and so without their refusal."""
        stored = self._model.stored
        if stored and self._is_first_format:
            return sentence_settings.first_format(stored)
        return self._model.as_opened(sentence_settings.read)

    @functools.cached_property
    def _prompts(self) -> SentenceSettings:
        """They hold under any pooling, also where the model's own cannot be followed."""
        stored = self._model.stored
        if stored and self._is_first_format:
            return sentence_settings.first_format(stored, prompts_only=True)
        return self._model.as_opened(sentence_settings.prompts_of)

    @property
    def max_tokens(self) -> int:
        return self._model.length(stated=self.settings.max_length)

    def __call__(
        self,
        texts: text_input.TextsOrPairs,
        pooling: str | None = None,
        normalize: bool | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        role: str | None = None,
    ) -> list[Result]:
        """`role` is "query" or "document", for such texts that get a `prompt` of the caller's."""
        if pooling not in (None, *POOLINGS):
            raise UserError(f"Unknown pooling {pooling!r}. Choose {', '.join(POOLINGS)}.")
        if prompt_name is not None and prompt is not None:
            raise UserError("Give prompt_name or prompt, but not both.")
        if dimensions is not None:
            text_input.require_positive(dimensions=dimensions)
        if pooling == "pooler" and self._model.stored and not self._is_first_format:
            require_trained_pooler(self._model.stored)
        settings = self._settings_for(pooling, prompt_name, prompt, role)
        pairs = map(settings.prepare, text_input.as_pairs(texts))
        length = self._model.length(stated=settings.max_length)
        rows = Sequences.from_texts(pairs, self._tokenizer, length)
        if not len(rows):
            return []
        vectors = self._vectors(rows, settings.pooling)
        for module in settings.dense:
            vectors = module(vectors)
        if dimensions and dimensions > vectors.shape[1]:
            raise UserError(
                f"dimensions is {dimensions}, but the model's vectors have {vectors.shape[1]}."
            )
        if normalize is None and settings.normalize:
            # As in sentence-transformers, the model's own cut comes after its own normalizing.
            vectors = _normalized(vectors[:, :dimensions])
        vectors = vectors[:, : dimensions or settings.dimensions]
        if normalize:
            vectors = _normalized(vectors)
        return [
            {"embedding": vector, "truncated": is_truncated}
            for vector, is_truncated in zip(
                vectors.tolist(), rows.is_truncated.tolist(), strict=True
            )
        ]

    def fits(
        self, text: str, pooling: str | None, prompt_name: str | None, prompt: str | None, role: str
    ) -> bool:
        """Whether a call with these arguments would read the whole text."""
        settings = self._settings_for(pooling, prompt_name, prompt, role)
        prepared, _ = settings.prepare((text, ""))
        (ids,) = self._tokenizer.encode_batch([prepared])
        length = self._model.length(stated=settings.max_length)
        return len(ids) + self._tokenizer.special_count() <= length

    def _settings_for(
        self, pooling: str | None, prompt_name: str | None, prompt: str | None, role: str | None
    ) -> SentenceSettings:
        settings = SentenceSettings(pooling) if pooling else self.settings
        if length := settings.role_lengths.get(role or prompt_name or ""):
            settings = dataclasses.replace(settings, max_length=length)
        if prompt_name is not None:
            prompt = self._prompts.named_prompt(prompt_name)
        if prompt is not None:
            settings = settings.with_prompt(prompt)
        return settings

    def _vectors(self, rows: Sequences, pooling: str) -> np.ndarray:
        key = (pooling, rows.max_length)
        if key not in self._forwards:
            self._forwards[key] = self._model.forward(
                EMBED, text_vectors, rows.max_length, pooling=pooling, layers=[-1]
            )
        pool = functools.partial(_pool_export, pooling)
        return batching.outputs_in_order(self._forwards[key], rows, then=pool)["vectors"]
