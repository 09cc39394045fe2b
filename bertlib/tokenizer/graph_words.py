"""Splits texts into BERT's words, in core TensorFlow ops.

A batch travels as one vector of code points, with a second that gives each one's text.
"""

from typing import NamedTuple

from bertlib.frameworks import tf
from bertlib.tokenizer import unicode_tables as tables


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


class WordSplitter:
    def __init__(self, lower_case: bool) -> None:
        self._lower_case = lower_case
        self._run_starts, self._run_traits = map(tf.constant, tables.trait_runs())
        if lower_case:
            self._foldable, self._folded = map(tf.constant, tables.foldings())

    def __call__(self, texts: tf.Tensor) -> Words:
        # The space keeps the texts apart. Invalid bytes become U+FFFD, which is deleted.
        decoded = tf.strings.unicode_decode(texts + " ", "UTF-8", errors="replace")
        codes, rows = decoded.values, decoded.value_rowids()
        codes, rows = select(~_has(self._traits(codes), tables.DELETED), codes, rows)
        if self._lower_case:
            codes, rows = self._fold(self._with_final_sigmas(codes), rows)
            codes = self._with_marks_in_order(codes)
            codes, rows = select(~_has(self._traits(codes), tables.ACCENT), codes, rows)
        traits = self._traits(codes)
        joins = ~_has(traits, tables.SPACE | tables.STANDS_ALONE)
        is_first, is_last = ~(joins & _previous(joins)), ~(joins & _next(joins))
        return Words(*select(~_has(traits, tables.SPACE), codes, rows, is_first, is_last))

    def _traits(self, codes: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._run_traits, search(self._run_starts, codes))

    def _with_final_sigmas(self, codes: tf.Tensor) -> tf.Tensor:
        """A sigma is final after a cased letter and before none, accents and the like aside."""
        traits = self._traits(codes)
        places = tf.where(~_has(traits, tables.CASE_IGNORABLE))
        is_cased = _has(tf.gather_nd(traits, places), tables.CASED)
        is_sigma = tf.equal(tf.gather_nd(codes, places), ord(tables.CAPITAL_SIGMA))
        (finals,) = select(is_sigma & _previous(is_cased) & ~_next(is_cased), places)
        sigmas = tf.fill(tf.shape(finals)[:1], ord(tables.FINAL_SIGMA))
        return tf.tensor_scatter_nd_update(codes, finals, sigmas)

    def _fold(self, codes: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Lower-cases and decomposes each character, which may make several of it."""
        entries = search(self._foldable, codes)
        changes = tf.equal(tf.gather(self._foldable, entries), codes)
        padding = [[0, 0], [0, self._folded.shape[1] - 1]]
        unchanged = tf.pad(codes[:, None], padding, constant_values=tables.NO_CHARACTER)
        folded = tf.where(changes[:, None], tf.gather(self._folded, entries), unchanged)
        places = tf.where(tf.not_equal(folded, tables.NO_CHARACTER))
        return tf.gather_nd(folded, places), tf.gather(rows, places[:, 0])

    def _with_marks_in_order(self, codes: tf.Tensor) -> tf.Tensor:
        """NFD's last step: each run of combining marks is sorted by class, ties left in order."""
        classes = tf.cast(self._traits(codes) // tables.COMBINING_UNIT, tf.int64)
        runs = tf.cumsum(tf.cast(tf.equal(classes, 0), tf.int64))
        marks = tf.where(classes > 0)
        keys = tf.gather_nd(runs * 256 + classes, marks)
        # Of equal values, top_k gives the earlier first.
        order = tf.math.top_k(-keys, tf.size(keys)).indices
        in_order = tf.gather(tf.gather_nd(codes, marks), order)
        return tf.tensor_scatter_nd_update(codes, marks, in_order)
