"""WordPiece in core TensorFlow ops: a trie held in sorted arrays, walked for all words at once."""

import sys
from collections.abc import Mapping

from bertlib.frameworks import tf
from bertlib.tokenizer.graph_words import Words, search, select

_CODE_POINTS = sys.maxunicode + 1
_NO_PIECE = -1


class PieceCutter:
    def __init__(self, vocab: Mapping[str, int], unk_token: str, max_word_length: int) -> None:
        self._unknown_id, self._max_word_length = vocab[unk_token], max_word_length
        # A node stands for the start of some token, and node 0 for the empty one. In this order
        # the keys of the edges into the nodes ascend, so an edge's index is its node's number.
        starts = {token[:end] for token in (*vocab, "##") for end in range(len(token) + 1)}
        nodes = {start: n for n, start in enumerate(sorted(starts, key=lambda s: (len(s), s)))}
        edges = [nodes[s[:-1]] * _CODE_POINTS + ord(s[-1]) if s else -1 for s in nodes]
        self._edges = tf.constant(edges, tf.int64)
        self._node_ids = tf.constant([vocab.get(start, _NO_PIECE) for start in nodes], tf.int32)
        self._inner_root = nodes["##"]

    def __call__(self, words: Words) -> list[tf.Tensor]:
        """The ids of all pieces, and the number of each one's text."""
        word_of = tf.cumsum(tf.cast(words.is_first, tf.int32)) - 1  # for each character

        def sum_over_word(flags: tf.Tensor) -> tf.Tensor:
            return tf.gather(tf.math.segment_sum(tf.cast(flags, tf.int32), word_of), word_of)

        ids, ends = self._longest_pieces(words)
        is_too_long = sum_over_word(tf.ones_like(word_of)) > self._max_word_length
        is_taken = self._taken_pieces(words.is_first & ~is_too_long, ends, words.is_last)
        is_unknown = is_too_long | (sum_over_word(is_taken & tf.equal(ids, _NO_PIECE)) > 0)
        return select(
            tf.where(is_unknown, words.is_first, is_taken),
            tf.where(is_unknown, self._unknown_id, ids),
            words.rows,
        )

    def _longest_pieces(self, words: Words) -> list[tf.Tensor]:
        """For each character, the id and last place of the longest piece that starts there."""

        def step(
            starts: tf.Tensor, places: tf.Tensor, nodes: tf.Tensor, ids: tf.Tensor, ends: tf.Tensor
        ) -> list[tf.Tensor]:
            codes = tf.cast(tf.gather(words.codes, places), tf.int64)
            keys = tf.cast(nodes, tf.int64) * _CODE_POINTS + codes
            nodes = search(self._edges, keys)
            has_edge = tf.equal(tf.gather(self._edges, nodes), keys)
            node_ids = tf.gather(self._node_ids, nodes)
            is_piece = has_edge & tf.not_equal(node_ids, _NO_PIECE)
            found, found_ids, found_ends = select(is_piece, starts[:, None], node_ids, places)
            return [
                *select(has_edge & ~tf.gather(words.is_last, places), starts, places + 1, nodes),
                tf.tensor_scatter_nd_update(ids, found, found_ids),
                tf.tensor_scatter_nd_update(ends, found, found_ends),
            ]

        places = tf.range(tf.size(words.codes))
        roots = tf.where(words.is_first, 0, self._inner_root)
        state = [places, places, roots, tf.fill(tf.shape(places), _NO_PIECE), places]
        return tf.while_loop(_any_left, step, state)[-2:]

    def _taken_pieces(self, is_start: tf.Tensor, ends: tf.Tensor, is_last: tf.Tensor) -> tf.Tensor:
        """Where pieces start, when each word is cut from its front."""

        def step(starts: tf.Tensor, is_taken: tf.Tensor) -> list[tf.Tensor]:
            last_places = tf.gather(ends, starts)
            marks = tf.ones_like(starts, tf.bool)
            return [
                *select(~tf.gather(is_last, last_places), last_places + 1),
                tf.tensor_scatter_nd_update(is_taken, starts[:, None], marks),
            ]

        starts = tf.cast(tf.where(is_start)[:, 0], tf.int32)
        return tf.while_loop(_any_left, step, [starts, is_start])[-1]


def _any_left(starts: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
    return tf.size(starts) > 0
