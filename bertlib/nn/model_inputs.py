"""What a model or a layer is called on, checked."""

from collections.abc import Mapping

from bertlib.errors import UserError
from bertlib.frameworks import ops, tf
from bertlib.nn.layout import Layout

# The second names are those of the original's constructor and of Hugging Face's tokenizers.
# Ignoring one would silently mean "no mask" or "one segment".
_MASK_NAMES = ("input_mask", "attention_mask", "padding_mask")
_SEGMENT_NAMES = ("segment_ids", "token_type_ids", "input_type_ids")


def read_inputs(
    inputs: Mapping[str, tf.Tensor], max_length: float
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Word ids, mask and segment ids, each int32 [B, L]."""
    if not isinstance(inputs, Mapping) or "input_ids" not in inputs:
        raise UserError(
            'Call the model on a dict: {"input_ids": ..., "input_mask": ..., "segment_ids": ...}.'
        )
    ids = ops.cast(inputs["input_ids"], "int32")
    if len(ids.shape) != 2:
        raise UserError(f"input_ids has the shape {ids.shape}, but must be [batch, length].")
    check_length(ids, max_length, "input_ids")

    def optional(names: tuple[str, ...], default: tf.Tensor) -> tf.Tensor:
        name = next((name for name in names if inputs.get(name) is not None), None)
        if name is None:
            return default
        values = ops.cast(inputs[name], "int32")
        if not values.shape.is_compatible_with(ids.shape):
            raise UserError(f"{name} has the shape {values.shape}, but input_ids has {ids.shape}.")
        return values

    mask = optional(_MASK_NAMES, ops.ones_like(ids))
    return ids, mask, optional(_SEGMENT_NAMES, ops.zeros_like(ids))


def check_length(rows: tf.Tensor, max_length: float, name: str) -> None:
    length = rows.shape.as_list()[1]
    if (length or 0) > max_length:
        raise UserError(
            f"{name} has the length {length}, beyond the model's "
            f"max_position_embeddings of {max_length}. Cut the sequences."
        )


def as_tokens(
    vectors: tf.Tensor, name: str, batch_size: int | None = None, length: int | None = None
) -> tuple[tf.Tensor, Layout, int]:
    """[B, L, width], or a matrix with B and L given, as [T, width], its layout and its width."""
    vectors = tf.convert_to_tensor(vectors)
    *grid, width = ops.shape(vectors)
    if len(grid) == 1 and batch_size is not None and length is not None:
        grid = [batch_size, length]
    if len(grid) != 2:
        raise UserError(
            f"{name} has the shape {vectors.shape}, but must be [batch, length, width]. "
            "attention_layer also takes a matrix, with batch_size, from_seq_length and "
            "to_seq_length."
        )
    return tf.reshape(vectors, [-1, width]), Layout(tf.ones(grid, tf.bool)), width
