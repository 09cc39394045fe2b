"""Where each token of a batch lies, which position it has, and which others it may see.

Between layers a batch is one [T, width] matrix with a row for each token. Only attention needs
to know which tokens share a sequence. B = sequences, L = their padded length, T = tokens,
N = attention heads, D = a head's width.
"""

import copy
from collections.abc import Callable, Mapping

from bertlib.errors import UserError
from bertlib.frameworks import ops, tf

# The later names are those of the original's constructor and of other libraries' tokenizers.
# Ignoring one would silently mean "no mask" or "one segment".
_MASK_NAMES = ("input_mask", "attention_mask", "padding_mask")
_SEGMENT_NAMES = ("segment_ids", "token_type_ids", "input_type_ids")


class Layout:
    """Every slot of the [B, L] grid counts as a token, so all shapes are known in advance.

    `first` is the position of the first column: the number of tokens that a cache holds.
    """

    _starts: tf.Tensor | None = None  # [B, L]: in packed rows, where each slot's document begins

    def __init__(self, mask: tf.Tensor, first: tf.Tensor | int = 0) -> None:
        self.mask = ops.cast(mask, "bool")  # [B, L], false at padding
        self.batch_size, self.length = ops.shape(self.mask)
        self.end = first + self.length  # all positions are below it
        self._row_positions = ops.tile(first + ops.arange(self.length)[None], (self.batch_size, 1))

    def packed(self, document_starts: tf.Tensor | None) -> "Layout":
        """Several documents share a row. Each counts its own positions, and sees only itself."""
        self._starts = None if document_starts is None else tf.cast(document_starts, tf.int32)
        return self

    def from_rows(self, rows: tf.Tensor) -> tf.Tensor:
        """[B, L, ...] to [T, ...]."""
        return ops.reshape(rows, (-1, *rows.shape[2:]))

    def to_rows(self, tokens: tf.Tensor) -> tf.Tensor:
        """[T, ...] to [B, L, ...]."""
        return ops.reshape(tokens, (self.batch_size, self.length, *tokens.shape[1:]))

    def to_heads(self, tokens: tf.Tensor, heads: int) -> tf.Tensor:
        """[T, N * D] to [B, N, L, D]."""
        shape = (self.batch_size, self.length, heads, tokens.shape[-1] // heads)
        return ops.transpose(ops.reshape(tokens, shape), (0, 2, 1, 3))

    def from_heads(self, by_head: tf.Tensor) -> tf.Tensor:
        """[B, N, L, D] to [T, N * D]."""
        width = by_head.shape[1] * by_head.shape[3]
        return ops.reshape(ops.transpose(by_head, (0, 2, 1, 3)), (-1, width))

    def positions(self) -> tf.Tensor:
        """[T]: each token's place in its sequence."""
        return self._in_document(self.row_positions())

    def _in_document(self, columns: tf.Tensor) -> tf.Tensor:
        return self.from_rows(columns if self._starts is None else columns - self._starts)

    def row_positions(self) -> tf.Tensor:
        """[B, L]: each slot's place in its sequence."""
        return self._row_positions

    def unpadded_positions(self) -> tf.Tensor:
        """[T]: each token's place, if padding before it takes up none."""
        skipped = tf.cumsum(1 - tf.cast(self.mask, tf.int32), axis=1, exclusive=True)
        return self._in_document(self.row_positions() - skipped)

    def distances(self, to_layout: "Layout") -> tf.Tensor:
        """[B, L, to L]: by how much each slot of the other layout lies after each of this one."""
        return to_layout.row_positions()[:, None, :] - self.row_positions()[:, :, None]

    def last_positions(self) -> tf.Tensor:
        """[B, 1]: the place of each sequence's last real token."""
        return ops.max(ops.where(self.mask, self.row_positions(), 0), axis=1, keepdims=True)

    def attention_mask(
        self, to_layout: "Layout", is_causal: bool = False, radius: int | None = None
    ) -> tf.Tensor:
        """[B, L or 1, to L]: true where a token of this layout may look at one of the other."""
        mask = to_layout.mask[:, None, :]
        if self._starts is not None and to_layout._starts is not None:
            mask &= tf.equal(self._starts[:, :, None], to_layout._starts[:, None, :])
        if is_causal:
            mask &= to_layout.row_positions()[:, None, :] <= self.row_positions()[:, :, None]
        if radius is not None:
            mask &= tf.abs(self.distances(to_layout)) <= radius
        return mask

    def select(self, token_numbers: tf.Tensor, grid: "Layout") -> "Layout":
        """The layout of some of the tokens, which lie as in `grid` but keep their positions."""

        def chosen(rows: tf.Tensor) -> tf.Tensor:
            return grid.to_rows(tf.gather(self.from_rows(rows), token_numbers))

        selection = copy.copy(grid)
        selection.end = self.end
        selection._row_positions = chosen(self.row_positions())
        return selection.packed(None if self._starts is None else chosen(self._starts))

    def token_at(self, positions: tf.Tensor) -> tf.Tensor:
        """For [B, P] places in the sequences, the [B, P] numbers of the tokens there."""
        return ops.arange(self.batch_size)[:, None] * self.length + ops.cast(positions, "int32")


class UnpaddedLayout(Layout):
    """Only real tokens count, which spares every layer but attention the work on padding."""

    def __init__(self, mask: tf.Tensor, first: tf.Tensor | int = 0) -> None:
        super().__init__(mask, first)
        # The first slot always counts: heads read it, even in a row that only fills a batch.
        self._is_token = tf.reshape(self.mask | (tf.range(self.length) == 0), [-1])  # [B * L]
        self._slot_of_token = tf.cast(tf.where(self._is_token)[:, 0], tf.int32)  # [T]
        # A padding slot points to the token before it.
        self._token_of_slot = tf.cumsum(tf.cast(self._is_token, tf.int32)) - 1  # [B * L]
        self._head_indices: dict[int, tuple[tf.Tensor, tf.Tensor]] = {}

    def from_rows(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.gather(super().from_rows(rows), self._slot_of_token)

    def to_rows(self, tokens: tf.Tensor) -> tf.Tensor:
        """Padding comes out as zeros."""
        shape = (self.batch_size * self.length, *tokens.shape[1:])
        return super().to_rows(tf.scatter_nd(self._slot_of_token[:, None], tokens, shape))

    def to_heads(self, tokens: tf.Tensor, heads: int) -> tf.Tensor:
        """Padding comes out as copies of real tokens, for the attention mask to hide."""
        to_grid, to_tokens = self._indices(heads)
        depth = tokens.shape[-1] // heads

        @tf.custom_gradient
        def spread(vectors: tf.Tensor) -> tuple[tf.Tensor, Callable]:
            # Hidden slots get no gradient, so a gather does the work of a slower scatter.
            return tf.gather(vectors, to_grid), lambda gradient: tf.gather(gradient, to_tokens)

        grid = spread(tf.reshape(tokens, [-1, depth]))
        return tf.reshape(grid, [self.batch_size, heads, self.length, depth])

    def from_heads(self, by_head: tf.Tensor) -> tf.Tensor:
        _, heads, _, depth = by_head.shape
        to_grid, to_tokens = self._indices(heads)

        @tf.custom_gradient
        def collect(grid: tf.Tensor) -> tuple[tf.Tensor, Callable]:
            def backward(gradient: tf.Tensor) -> tf.Tensor:
                return tf.scatter_nd(to_tokens[:, None], gradient, [tf.size(to_grid), depth])

            return tf.gather(grid, to_tokens), backward

        return tf.reshape(collect(tf.reshape(by_head, [-1, depth])), [-1, heads * depth])

    def token_at(self, positions: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._token_of_slot, super().token_at(positions))

    def _indices(self, heads: int) -> tuple[tf.Tensor, tf.Tensor]:
        """Gather indices between the [T * N] vectors of the tokens and the [B * N * L] grid."""
        if heads not in self._head_indices:
            head = tf.range(heads)
            token = tf.reshape(self._token_of_slot, [self.batch_size, 1, self.length])
            to_grid = token * heads + head[:, None]  # [B, N, L]
            slot = self._slot_of_token[:, None]
            to_tokens = (slot // self.length * heads + head) * self.length + slot % self.length
            self._head_indices[heads] = tf.reshape(to_grid, [-1]), tf.reshape(to_tokens, [-1])
        return self._head_indices[heads]


class Blocks(Layout):
    """Another layout's rows, cut into blocks that attention takes for rows of their own.

    Each block has `size` slots, and a `margin` of its neighbours' slots on either side.
    """

    def __init__(self, whole: Layout, size: tf.Tensor, margin: tf.Tensor | int) -> None:
        self._whole = whole
        count = (whole.length + size - 1) // size
        columns = tf.range(count)[:, None] * size + tf.range(-margin, size + margin)
        inside = tf.maximum(tf.minimum(columns, whole.length - 1), 0)  # [blocks in a row, slots]
        self.batch_size = whole.batch_size * count
        self.length = size + 2 * margin
        self.end = whole.end
        shape = (self.batch_size, self.length)

        def cut(rows: tf.Tensor) -> tf.Tensor:
            return tf.gather(rows, inside, axis=1)

        is_token = cut(tf.cast(whole.mask, tf.int32)) > 0
        self.mask = tf.reshape(is_token & tf.equal(columns, inside), shape)
        self._row_positions = tf.reshape(cut(whole.row_positions()), shape)
        self._starts = None if whole._starts is None else tf.reshape(cut(whole._starts), shape)
        self._tokens = tf.reshape(cut(whole.token_at(tf.range(whole.length)[None])), [-1])

    @classmethod
    def pair(cls, whole: Layout, radius: int) -> tuple["Blocks", "Blocks"]:
        """For queries, and for the keys within `radius` of them, at a cost linear in the length."""
        step = max(radius, 1)
        is_long = tf.cast(whole.length > 3 * step, tf.int32)  # a short row is cheaper as one block
        size = is_long * step + (1 - is_long) * whole.length
        return cls(whole, size, 0), cls(whole, size, is_long * radius)

    def positions(self) -> tf.Tensor:
        return self._whole.positions()

    def to_heads(self, tokens: tf.Tensor, heads: int) -> tf.Tensor:
        return super().to_heads(tf.gather(tokens, self._tokens), heads)

    def from_heads(self, by_head: tf.Tensor) -> tf.Tensor:
        whole = self._whole
        slots = super().from_heads(by_head)
        rows = tf.reshape(slots, [whole.batch_size, -1, slots.shape[-1]])
        return whole.from_rows(rows[:, : whole.length])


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
    """Refuses `rows` [B, L] if L is known, and beyond the table of positions."""
    length = rows.shape.as_list()[1]
    if (length or 0) > max_length:
        raise UserError(
            f"{name} has the length {length}, beyond the model's "
            f"max_position_embeddings of {max_length}. Cut the sequences."
        )
