"""BERT's exact tokenizer as a tf.Module in core ops, for tf.data pipelines and SavedModels.

The rules for each character are read off Python's own string methods, so the graph follows the same
Unicode release as the plain tokenizer, and not that of the TensorFlow which runs it.
"""

import functools
import sys
import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bertlib.errors import UserError
from bertlib.frameworks import tf
from bertlib.tokenizer import characters, vocabulary
from bertlib.tokenizer.fast_wordpiece import Rules
from bertlib.tokenizer.interface import Style

# A character's traits are these bits, with its combining class above them.
DELETED, SPACE, STANDS_ALONE, ACCENT, CASED, CASE_IGNORABLE = (1 << bit for bit in range(6))
COMBINING_UNIT = 1 << 6

CAPITAL_SIGMA = "\N{GREEK CAPITAL LETTER SIGMA}"
FINAL_SIGMA = "\N{GREEK SMALL LETTER FINAL SIGMA}"
NO_CHARACTER = -1

_END_OF_IDEOGRAPHS = 0x30000  # their ranges include unassigned code points
_CODE_POINTS = sys.maxunicode + 1
_NO_PIECE = -1
# A token that is kept whole travels as one surrogate, which no decoded text can hold.
_FIRST_STAND_IN = 0xD800


@functools.cache
def _notable_characters() -> str:
    """All but the unassigned and private planes, to which no rule applies."""
    return "".join(
        char
        for char in map(chr, range(sys.maxunicode + 1))
        if ord(char) < _END_OF_IDEOGRAPHS or unicodedata.category(char) not in ("Cn", "Co")
    )


def _traits_of(char: str) -> int:
    cleaned = characters.clean(char)
    if cleaned != char:
        return {"": DELETED, " ": SPACE}.get(cleaned, STANDS_ALONE)
    # Python exposes these two properties only through what they do to a sigma.
    is_cased = (char + CAPITAL_SIGMA).lower().endswith(FINAL_SIGMA)
    is_ignorable = not is_cased and f"a{char}{CAPITAL_SIGMA}".lower().endswith(FINAL_SIGMA)
    return (
        SPACE * (char == " ")
        + STANDS_ALONE * characters.is_punctuation(char)
        + ACCENT * (unicodedata.category(char) == "Mn")
        + CASED * is_cased
        + CASE_IGNORABLE * is_ignorable
        + COMBINING_UNIT * unicodedata.combining(char)
    )


@functools.cache
def trait_runs() -> tuple[np.ndarray, np.ndarray]:
    """The first code point of each run of characters with equal traits, and those traits."""
    chars = _notable_characters()
    traits = np.zeros(sys.maxunicode + 1, np.int32)
    traits[list(map(ord, chars))] = list(map(_traits_of, chars))
    starts = np.flatnonzero(np.diff(traits, prepend=-1)).astype(np.int32)
    return starts, traits[starts]


@functools.cache
def foldings() -> tuple[np.ndarray, np.ndarray]:
    """The code points that lower-casing or NFD changes, and a padded row of what each becomes."""
    changed = {
        ord(char): folded
        for char in _notable_characters()
        if (folded := unicodedata.normalize("NFD", char.lower())) != char
    }
    rows = np.full((len(changed), max(map(len, changed.values()))), NO_CHARACTER, np.int32)
    for row, folded in zip(rows, changed.values(), strict=True):
        row[: len(folded)] = list(map(ord, folded))
    return np.array(list(changed), np.int32), rows


class Words(NamedTuple):
    """The characters of all words, end to end. Each field has an entry for each character."""

    codes: tf.Tensor
    rows: tf.Tensor  # the number of its text
    is_first: tf.Tensor  # in its word
    is_last: tf.Tensor


def search(sorted_keys: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
    """For each wanted value, the index of the last key that is not above it, or else 0."""
    return tf.maximum(tf.searchsorted(sorted_keys, wanted, side="right") - 1, 0)


def select(is_kept: tf.Tensor, *vectors: tf.Tensor) -> list[tf.Tensor]:
    kept = tf.where(is_kept)[:, 0]
    return [tf.gather(vector, kept) for vector in vectors]


def _has(traits: tf.Tensor, bits: int) -> tf.Tensor:
    return tf.not_equal(tf.bitwise.bitwise_and(traits, bits), 0)


def _previous(flags: tf.Tensor) -> tf.Tensor:
    return tf.concat([[False], flags], 0)[:-1]


def _next(flags: tf.Tensor) -> tf.Tensor:
    return tf.concat([flags, [False]], 0)[1:]


def _replaced(codes: tf.Tensor, old: str, new: str) -> tf.Tensor:
    """Puts `new` wherever `old` is. They are of one length, and no two matches may overlap."""
    shifted = [tf.roll(codes, -shift, 0) == ord(char) for shift, char in enumerate(old)]
    starts = tf.where(tf.reduce_all(shifted, axis=0))  # [matches, 1]
    places = starts + tf.range(len(old), dtype=tf.int64)
    updates = tf.broadcast_to([ord(char) for char in new], tf.shape(places))
    return tf.tensor_scatter_nd_update(codes, places[:, :, None], updates)


class WordSplitter:
    """Splits texts into BERT's words. A batch travels as one vector of code points."""

    def __init__(self, lower_case: bool, stand_ins: Mapping[str, str]) -> None:
        self._lower_case = lower_case
        self._stand_ins = stand_ins
        self._run_starts, self._run_traits = map(tf.constant, trait_runs())
        if lower_case:
            self._foldable, self._folded = map(tf.constant, foldings())

    def __call__(self, texts: tf.Tensor) -> Words:
        # The space keeps the texts apart. Invalid bytes become U+FFFD, which is deleted.
        decoded = tf.strings.unicode_decode(texts + " ", "UTF-8", errors="replace")
        codes, rows = decoded.values, decoded.value_rowids()
        for token, stand_in in self._stand_ins.items():
            codes = _replaced(codes, token, stand_in.center(len(token)))
        codes, rows = select(~_has(self._traits(codes), DELETED), codes, rows)
        if self._lower_case:
            codes, rows = self._fold(self._with_final_sigmas(codes), rows)
            codes = self._with_marks_in_order(codes)
            codes, rows = select(~_has(self._traits(codes), ACCENT), codes, rows)
        traits = self._traits(codes)
        joins = ~_has(traits, SPACE | STANDS_ALONE)
        is_first, is_last = ~(joins & _previous(joins)), ~(joins & _next(joins))
        return Words(*select(~_has(traits, SPACE), codes, rows, is_first, is_last))

    def _traits(self, codes: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._run_traits, search(self._run_starts, codes))

    def _with_final_sigmas(self, codes: tf.Tensor) -> tf.Tensor:
        """A sigma is final after a cased letter and before none, accents and the like aside."""
        traits = self._traits(codes)
        places = tf.where(~_has(traits, CASE_IGNORABLE))
        is_cased = _has(tf.gather_nd(traits, places), CASED)
        is_sigma = tf.equal(tf.gather_nd(codes, places), ord(CAPITAL_SIGMA))
        (finals,) = select(is_sigma & _previous(is_cased) & ~_next(is_cased), places)
        sigmas = tf.fill(tf.shape(finals)[:1], ord(FINAL_SIGMA))
        return tf.tensor_scatter_nd_update(codes, finals, sigmas)

    def _fold(self, codes: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Lower-cases and decomposes each character, which may make several of it."""
        entries = search(self._foldable, codes)
        changes = tf.equal(tf.gather(self._foldable, entries), codes)
        padding = [[0, 0], [0, self._folded.shape[1] - 1]]
        unchanged = tf.pad(codes[:, None], padding, constant_values=NO_CHARACTER)
        folded = tf.where(changes[:, None], tf.gather(self._folded, entries), unchanged)
        places = tf.where(tf.not_equal(folded, NO_CHARACTER))
        return tf.gather_nd(folded, places), tf.gather(rows, places[:, 0])

    def _with_marks_in_order(self, codes: tf.Tensor) -> tf.Tensor:
        """NFD's last step: each run of combining marks is sorted by class, ties left in order."""
        classes = tf.cast(self._traits(codes) // COMBINING_UNIT, tf.int64)
        runs = tf.cumsum(tf.cast(tf.equal(classes, 0), tf.int64))
        marks = tf.where(classes > 0)
        keys = tf.gather_nd(runs * 256 + classes, marks)
        # Of equal values, top_k gives the earlier first.
        order = tf.math.top_k(-keys, tf.size(keys)).indices
        in_order = tf.gather(tf.gather_nd(codes, marks), order)
        return tf.tensor_scatter_nd_update(codes, marks, in_order)


class PieceCutter:
    """WordPiece as a trie in sorted arrays, which is walked for all words at once."""

    def __init__(self, vocab: Mapping[str, int], unk_token: str, max_word_length: int) -> None:
        self._unknown_id = vocab[unk_token]
        self._max_word_length = max_word_length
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


class GraphTokenizer(tf.Module):
    """Gives the ids of `FullTokenizer.tokenize`. It needs no custom op, asset or initializer."""

    def __init__(self, rules: Rules, style: Style, vocab_file: str) -> None:
        super().__init__()
        vocabulary.require_tokens(rules.vocab, [rules.unk_token], vocab_file)
        if style.separators > 1 or style.cuts_left:
            raise UserError("A graph frames texts only as BERT does, and cuts them at the end.")
        self._vocab_file = vocab_file
        self._has_segments = style.has_segments
        self._favours_longer = style.favours_longer
        self._frame_tokens = (style.special.cls, style.special.sep)
        self._frame_ids = {t: rules.vocab[t] for t in self._frame_tokens if t in rules.vocab}
        stand_ins = {token: chr(_FIRST_STAND_IN + n) for n, token in enumerate(rules.whole_tokens)}
        vocab = rules.vocab | {char: rules.vocab[token] for token, char in stand_ins.items()}
        with tf.init_scope(), tf.device("CPU"):
            self._split = WordSplitter(rules.lower_case, stand_ins)
            self._cut = PieceCutter(vocab, rules.unk_token, rules.max_word_length)

    def __call__(self, texts: tf.Tensor) -> tf.RaggedTensor | tf.Tensor:
        """Strings [...] to ragged int32 ids [..., None]. A scalar gives a plain vector."""
        texts = _as_strings(texts)
        ids = self.encode(tf.reshape(texts, [-1]))
        if texts.shape.rank == 0:
            return ids.values
        shape = tf.shape(texts, tf.int64)
        for axis in reversed(range(1, texts.shape.rank)):
            ids = tf.RaggedTensor.from_uniform_row_length(
                ids, shape[axis], tf.reduce_prod(shape[:axis])
            )
        return ids

    def pack(
        self,
        text_a: tf.Tensor,
        text_b: tf.Tensor | None = None,
        max_seq_length: int = 128,
        pad_to_longest: bool = False,
    ) -> dict[str, tf.Tensor]:
        """A model's three inputs, each int32 [..., max_seq_length], cut as the classifier's are.

        A `text_b` without tokens makes a single text.
        """
        if max_seq_length < 3:
            raise UserError(f"max_seq_length is {max_seq_length}, but must be at least 3.")
        text_a = _as_strings(text_a)
        text_b = tf.zeros_like(text_a) if text_b is None else _as_strings(text_b)
        if not text_a.shape.is_compatible_with(text_b.shape):
            raise UserError(f"text_b has the shape {text_b.shape}, but text_a has {text_a.shape}.")
        # Stacking also refuses unequal batches whose sizes are known only when the graph runs.
        pairs = tf.reshape(tf.stack([text_a, text_b], axis=-1), [-1])
        inputs = self.frame(self.encode(pairs), max_seq_length, pad_to_longest)
        shape = tf.concat([tf.shape(text_a), tf.shape(inputs["input_ids"])[1:]], 0)
        known_shape = [*text_a.shape, None if pad_to_longest else max_seq_length]
        return {
            name: tf.ensure_shape(tf.reshape(values, shape), known_shape)
            for name, values in inputs.items()
        }

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def encode(self, texts: tf.Tensor) -> tf.RaggedTensor:
        """Strings [N] to ragged int32 ids [N, None]."""
        ids, rows = self._cut(self._split(texts))
        return tf.RaggedTensor.from_value_rowids(
            ids, rows, tf.size(texts, tf.int64), validate=False
        )

    def frame(
        self, ids: tf.RaggedTensor, max_length: int, pad_to_longest: bool
    ) -> dict[str, tf.Tensor]:
        """[CLS] A [SEP] B [SEP], from rows that are A and B in turn."""
        vocabulary.require_tokens(self._frame_ids, self._frame_tokens, self._vocab_file)
        starts = tf.cast(ids.row_starts(), tf.int32)[:, None]
        lengths = tf.cast(ids.row_lengths(), tf.int32)[:, None]
        kept_a, kept_b = _fit_pair(lengths[::2], lengths[1::2], max_length, self._favours_longer)
        first_of_b = kept_a + 2  # [B, 1]
        end = first_of_b + kept_b + tf.sign(kept_b)
        position = tf.range(tf.maximum(tf.reduce_max(end), 2) if pad_to_longest else max_length)
        in_a = (position > 0) & (position <= kept_a)  # [B, L]
        in_b = (position >= first_of_b) & (position < first_of_b + kept_b)
        places = tf.where(in_a, starts[::2] + position - 1, starts[1::2] + position - first_of_b)
        # Special tokens and padding read a zero in front, which is there even if no text has ids.
        words = tf.gather(tf.pad(ids.values, [[1, 0]]), tf.where(in_a | in_b, places + 1, 0))
        frame = tf.where(position == 0, *map(self._frame_ids.get, self._frame_tokens))
        mask = tf.cast(position < end, tf.int32)
        segment_ids = tf.cast(position >= first_of_b, tf.int32) * mask
        return {
            "input_ids": tf.where(in_a | in_b, words, frame) * mask,
            "input_mask": mask,
            "segment_ids": segment_ids if self._has_segments else tf.zeros_like(mask),
        }


def _fit_pair(
    length_a: tf.Tensor, length_b: tf.Tensor, max_length: int, favours_longer: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """interface.fit_pair, for tensors."""
    budget = max_length - 3
    odd_token = tf.cast(length_a > length_b, tf.int32) if favours_longer else 1
    room_for_a = tf.maximum(budget - length_b, (budget + odd_token) // 2)
    kept_a = tf.minimum(length_a, tf.where(length_b > 0, room_for_a, max_length - 2))
    return kept_a, tf.minimum(length_b, tf.maximum(budget - kept_a, 0))


def _as_strings(texts: tf.Tensor) -> tf.Tensor:
    texts = tf.convert_to_tensor(texts, dtype_hint=tf.string)
    if texts.dtype != tf.string:
        raise UserError(f"The tokenizer takes strings, but got {texts.dtype.name}.")
    if texts.shape.rank is None:
        raise UserError("The texts have no known rank. Give them one with tf.ensure_shape.")
    return texts
