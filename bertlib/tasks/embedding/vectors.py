"""What the encoder makes of a batch: a vector for each token, or one for each text."""

from collections.abc import Sequence
from typing import Any

from bertlib import console
from bertlib.errors import UserError
from bertlib.frameworks import tf
from bertlib.models.stored_model import StoredModel
from bertlib.nn.heads import Tensors
from bertlib.nn.mode import Mode
from bertlib.nn.pretrained import POOLER


def token_vectors(bert: Any, batch: Tensors, mode: Mode, layers: Sequence[int]) -> Tensors:
    """[B, L, layers * H]: these layers' outputs side by side. They mean nothing at padding."""
    embedded, layout = bert.embed(batch, mode)
    outputs = bert.transformer_model(embedded, layout=layout, last_layout=layout, mode=mode)
    chosen = tf.concat([outputs[index] for index in layers], axis=1)
    return {"vectors": layout.to_rows(tf.cast(chosen, tf.float32))}


def text_vectors(
    bert: Any, batch: Tensors, mode: Mode, pooling: str, layers: Sequence[int]
) -> Tensors:
    """[B, layers * H]. The mean and the maximum take in [CLS] and [SEP], but no padding."""
    return {"vectors": tf.cast(_pooled(bert, batch, mode, pooling, layers), tf.float32)}


def _pooled(
    bert: Any, batch: Tensors, mode: Mode, pooling: str, layers: Sequence[int]
) -> tf.Tensor:
    if pooling == "pooler":
        return bert.pool(batch, mode)
    if pooling == "cls" and bert.config.is_decoder:
        raise UserError("In a causal model the first token sees no text. Choose --pooling=mean.")
    if pooling == "cls" and list(layers) == [-1]:  # spares the last layer all other tokens
        return bert.encode(batch, mode, tf.zeros_like(batch["input_ids"][:, :1]))[:, 0]
    tokens = token_vectors(bert, batch, mode, layers)["vectors"]
    if pooling == "cls":
        return tokens[:, 0]
    is_real = batch["input_mask"][:, :, None] > 0
    if pooling == "max":
        return tf.reduce_max(tf.where(is_real, tokens, tf.float32.min), axis=1)
    counts = tf.reduce_sum(tf.cast(is_real, tf.float32), axis=1)
    return tf.reduce_sum(tf.where(is_real, tokens, 0.0), axis=1) / counts


def require_pooler(model: StoredModel) -> None:
    names = model.read(lambda stored: stored.shapes)
    if not all(f"{POOLER}dense/{part}" in names for part in ("kernel", "bias")):
        raise UserError(f"{model.name} has no pooler. Choose --pooling=mean or --pooling=cls.")
    if (objective := model.metadata.objective) in ("mlm", "causal_lm"):
        console.warn(f"The objective of {model.name}, {objective}, does not train the pooler.")
