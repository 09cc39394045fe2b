"""The original's small functions, for programs that call them. modeling.py exports them."""

from collections.abc import Iterable, Sequence

from bertlib import console
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.frameworks import ops, tf
from bertlib.nn.layers import LayerNorm
from bertlib.tf1 import scopes

Rank = int | Sequence[int]


def assert_rank(tensor: tf.Tensor, expected_rank: Rank, name: str | None = None) -> None:
    ranks = [expected_rank] if isinstance(expected_rank, int) else expected_rank
    if len(tensor.shape) not in ranks:
        raise UserError(
            f"{name or 'The tensor'} has the shape {tensor.shape}, not the rank {expected_rank}."
        )


def get_shape_list(
    tensor: tf.Tensor, expected_rank: Rank | None = None, name: str | None = None
) -> list:
    """A tensor's dimensions: ints where they are known, and scalar tensors elsewhere."""
    if expected_rank is not None:
        assert_rank(tensor, expected_rank, name)
    return list(ops.shape(tensor))


def reshape_to_matrix(input_tensor: tf.Tensor) -> tf.Tensor:
    """[..., width] to [rows, width]."""
    shape = get_shape_list(input_tensor)
    if len(shape) < 2:
        raise UserError(f"input_tensor has the shape {shape}, but needs a rank of at least 2.")
    return tf.reshape(input_tensor, [-1, shape[-1]])


def reshape_from_matrix(output_tensor: tf.Tensor, orig_shape_list: Sequence) -> tf.Tensor:
    """Undoes `reshape_to_matrix`. The width may have changed in between."""
    return tf.reshape(output_tensor, [*orig_shape_list[:-1], get_shape_list(output_tensor)[-1]])


def create_attention_mask_from_input_mask(from_tensor: tf.Tensor, to_mask: tf.Tensor) -> tf.Tensor:
    """[B, queries, keys]: 1 where a query may look at a key."""
    queries = get_shape_list(from_tensor, [2, 3], "from_tensor")[1]
    return tf.tile(ops.cast(to_mask, "float32")[:, None, :], (1, queries, 1))


def create_causal_mask(from_positions: tf.Tensor, to_mask: tf.Tensor) -> tf.Tensor:
    """[B, queries, keys]: true at the real keys up to each query's position, and at no later."""
    to_positions = ops.arange(ops.shape(to_mask)[1], dtype="int32")
    return ops.cast(to_mask, "bool")[:, None, :] & (to_positions <= from_positions[:, :, None])


def dropout(input_tensor: tf.Tensor, dropout_prob: float | None) -> tf.Tensor:
    """Zeroes a share `dropout_prob` of the values, anew each time, and scales up the rest."""
    return input_tensor if dropout_prob is None else tf.nn.dropout(input_tensor, dropout_prob)


def layer_norm(input_tensor: tf.Tensor, name: str | None = None) -> tf.Tensor:
    """Normalizes the last axis, with a `gamma` and a `beta` under the scope `name`."""
    with tf.compat.v1.variable_scope(name, "LayerNorm"), scopes.naming({"LayerNorm": ""}):
        norm = LayerNorm("", get_shape_list(input_tensor)[-1], 1e-12)
    return norm(input_tensor)


def layer_norm_and_dropout(
    input_tensor: tf.Tensor, dropout_prob: float | None, name: str | None = None
) -> tf.Tensor:
    return dropout(layer_norm(input_tensor, name), dropout_prob)


def get_assignment_map_from_checkpoint(
    tvars: Iterable[tf.Variable], init_checkpoint: files.Path
) -> tuple[dict[str, str], dict[str, int]]:
    """For `init_from_checkpoint`: the names that both the variables and the checkpoint have.

    Gives a map of each to itself, and a dict that holds each with and without ":0".
    """
    wanted = {
        getattr(variable, "checkpoint_name", variable.name).partition(":")[0] for variable in tvars
    }
    names = [name for name, _ in tf.train.list_variables(init_checkpoint) if name in wanted]
    if not names:
        console.warn(
            f"None of the {len(wanted)} variables is in {init_checkpoint} under its own name, so "
            "this map loads nothing. Build the model in a graph, under the checkpoint's scope."
        )
    found = {name + suffix: 1 for name in names for suffix in ("", ":0")}
    return {name: name for name in names}, found
