"""The original's functions, for programs that call them. Import them from `modeling`.

Its layers are functions here, on [B, L, H]. Each call gets its variables from the current
`tf.compat.v1` variable scope, and always applies its dropout. Shapes are as in modeling.py.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import modeling
import modeling_descendants
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.frameworks import ops, tf
from bertlib.nn.layers import LayerNorm
from bertlib.nn.layout import Layout, check_length
from bertlib.nn.mode import Mode, fresh_key
from bertlib.tf1 import scopes
from modeling_descendants import sinusoidal_position_encoding

__all__ = [
    "assert_rank", "attention_layer", "create_attention_mask_from_input_mask", "dropout",
    "embedding_lookup", "embedding_postprocessor", "get_assignment_map_from_checkpoint",
    "get_shape_list", "layer_norm", "layer_norm_and_dropout", "reshape_from_matrix",
    "reshape_to_matrix", "sinusoidal_position_encoding", "transformer_model",
]  # fmt: skip

Rank = int | Sequence[int]


def embedding_lookup(
    input_ids: tf.Tensor,
    vocab_size: int,
    embedding_size: int = 128,
    initializer_range: float = 0.02,
    word_embedding_name: str = "word_embeddings",
    use_one_hot_embeddings: bool = False,
) -> tuple[tf.Tensor, tf.Variable]:
    """The vectors of ids [B, L], and the table. For ids [B, L, K], K vectors lie side by side."""
    config = modeling.BertConfig(vocab_size, embedding_size, initializer_range=initializer_range)
    with scopes.naming({"word_embeddings": word_embedding_name}):
        layer = modeling.EmbeddingLookup(config, "")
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
    words, layout, width = _as_tokens(input_tensor, "input_tensor")
    if use_token_type and token_type_ids is None:
        raise UserError("use_token_type needs token_type_ids.")
    config = modeling.BertConfig(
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
        layer = modeling_descendants.EmbeddingPostprocessor(config, "")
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
    asking, from_layout, from_width = _as_tokens(
        from_tensor, "from_tensor", batch_size, from_seq_length
    )
    seen, to_layout, to_width = _as_tokens(to_tensor, "to_tensor", batch_size, to_seq_length)
    config = modeling.BertConfig(
        vocab_size=1,
        hidden_size=num_attention_heads * size_per_head,
        num_attention_heads=num_attention_heads,
        attention_probs_dropout_prob=attention_probs_dropout_prob,
        initializer_range=initializer_range,
    )
    with scopes.naming():
        layer = modeling.AttentionLayer(config, "", (from_width, to_width))
    layer.query.activation = query_act
    layer.key.activation = key_act
    layer.value.activation = value_act
    mask = from_layout.attention_mask(to_layout) if attention_mask is None else attention_mask
    mask = tf.convert_to_tensor(mask)
    mode = Mode(dropout_key=fresh_key())
    context = layer(asking, seen, mask, from_layout=from_layout, to_layout=to_layout, mode=mode)
    return context if do_return_2d_tensor else from_layout.to_rows(context)


def transformer_model(
    input_tensor: tf.Tensor,
    attention_mask: tf.Tensor | None = None,
    hidden_size: int = 768,
    num_hidden_layers: int = 12,
    num_attention_heads: int = 12,
    intermediate_size: int = 3072,
    intermediate_act_fn: Any = modeling.gelu,
    hidden_dropout_prob: float = 0.1,
    attention_probs_dropout_prob: float = 0.1,
    initializer_range: float = 0.02,
    do_return_all_layers: bool = False,
) -> tf.Tensor | list[tf.Tensor]:
    """The last layer's output [B, L, H], or a list of every layer's. The mask is [B, L, L]."""
    tokens, layout, width = _as_tokens(input_tensor, "input_tensor")
    if width != hidden_size:
        raise UserError(f"input_tensor has the width {width}, but hidden_size is {hidden_size}.")
    config = modeling.BertConfig(
        vocab_size=1,
        hidden_size=hidden_size,
        num_hidden_layers=num_hidden_layers,
        num_attention_heads=num_attention_heads,
        intermediate_size=intermediate_size,
        hidden_act=intermediate_act_fn,
        hidden_dropout_prob=hidden_dropout_prob,
        attention_probs_dropout_prob=attention_probs_dropout_prob,
        initializer_range=initializer_range,
    )
    config.check("transformer_model")
    with scopes.naming():
        stack = modeling.TransformerModel(config, "").stack
    mask = layout.attention_mask(layout) if attention_mask is None else attention_mask
    mask = tf.convert_to_tensor(mask)
    mode = Mode(dropout_key=fresh_key())
    outputs = []
    for layer in stack:
        tokens = layer(tokens, tokens, mask, from_layout=layout, to_layout=layout, mode=mode)
        outputs.append(layout.to_rows(tokens))
    return outputs if do_return_all_layers else outputs[-1]


def _as_tokens(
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

    Gives a map of each to itself, and a dict that holds each with and without ":0". It refuses
    a checkpoint that has none of the variables.
    """
    wanted = {
        getattr(variable, "checkpoint_name", variable.name).partition(":")[0] for variable in tvars
    }
    names = [name for name, _ in tf.train.list_variables(init_checkpoint) if name in wanted]
    if not names:
        raise UserError(
            f"None of the {len(wanted)} variables is in {init_checkpoint} under its own name, so "
            "all would stay random. Build the model in a tf.compat.v1 graph, under the "
            "checkpoint's scope, or use BertModel.from_pretrained."
        )
    found = {name + suffix: 1 for name in names for suffix in ("", ":0")}
    return {name: name for name in names}, found
