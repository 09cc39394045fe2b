"""The tokenizer's fast path: tensorflow-text's WordPiece kernel, started once that pays."""

import dataclasses
import functools
import importlib.util
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from bertlib.tokenizer import characters
from bertlib.tokenizer.fast_normalizer import FastNormalizer
from bertlib.tokenizer.vocabulary import SPECIAL

# The ids of several texts end to end (int32), and how many belong to each text (int64).
IdsAndLengths = tuple[np.ndarray, np.ndarray]

# Each cost is roughly the number of characters that the plain path gets through in that time.
CALL_COST = 2_000
BUILD_COST = 100_000
BUILD_COST_PER_TOKEN = 10
IMPORT_COST = 5_000_000

_MAX_BYTES_PER_CHARACTER = 4


@dataclasses.dataclass(frozen=True)
class Rules:
    """All that decides a text's ids."""

    vocab: dict[str, int]
    lower_case: bool
    unk_token: str
    max_word_length: int


@functools.cache
def _tensorflow_text() -> Any:
    """The module, or None where it is missing or does not fit the installed TensorFlow."""
    if importlib.util.find_spec("tensorflow_text") is None:
        return None
    from bertlib.frameworks import tf

    try:
        import tensorflow_text
    except (ImportError, tf.errors.NotFoundError) as error:
        from bertlib import console

        console.warn(
            f"tensorflow-text cannot be loaded ({error}), so tokenizing will be slower. "
            f"Install the release that goes with TensorFlow {tf.__version__}."
        )
        return None
    return tensorflow_text


def _can_match(token: str) -> bool:
    """Whether some word could have this piece. Others, such as " ", derail the kernel."""
    letters = token.removeprefix("##")
    if letters.isalnum():
        return True
    words = characters.normalize(letters, lower_case=False).split()
    return words == [letters] and (token == letters or not characters.is_punctuation(letters[0]))


class Kernel:
    """Encodes texts under fixed rules."""

    def __init__(self, rules: Rules) -> None:
        from bertlib.frameworks import tf

        pieces = list(filter(_can_match, rules.vocab))
        self._ids = np.array([rules.vocab[token] for token in (*pieces, rules.unk_token)], np.int32)
        self._normalizer = FastNormalizer(rules.lower_case, rules.max_word_length)
        with tf.init_scope(), tf.device("CPU"):
            self._wordpiece = _tensorflow_text().FastWordpieceTokenizer(
                [*pieces, SPECIAL.unk],
                max_bytes_per_word=_MAX_BYTES_PER_CHARACTER * (rules.max_word_length + 1),
                token_out_type=tf.int32,
            )

    def encode(
        self, texts: list[str], encode_plainly: Callable[[list[str]], IdsAndLengths]
    ) -> IdsAndLengths:
        from bertlib.frameworks import tf

        prepared = self._normalizer.prepare(texts)
        with tf.init_scope(), tf.device("CPU"):
            rows = self._wordpiece.tokenize(tf.constant([text or b"" for text in prepared]))
        ids, row_splits = self._ids.take(rows.values.numpy()), rows.row_splits.numpy()
        lengths = np.diff(row_splits)
        if unfit := [row for row, text in enumerate(prepared) if text is None]:
            plain_ids, lengths[unfit] = encode_plainly([texts[row] for row in unfit])
            ids = np.insert(ids, row_splits[unfit].repeat(lengths[unfit]), plain_ids)
        return ids, lengths


def _build(rules: Rules) -> Kernel | None:
    if rules.unk_token not in rules.vocab or rules.max_word_length < 1 or not _tensorflow_text():
        return None
    try:
        return Kernel(rules)
    except (RuntimeError, TypeError):
        return None  # the kernel refuses some vocabularies, such as one of no usable token


class KernelCache:
    """Builds a kernel once the plain path would have spent as much time as that takes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rules: Rules | None = None
        self._kernel: Kernel | None = None
        self._characters_since_build = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return KernelCache, ()  # a copy starts empty, so unpickling needs no TensorFlow

    def get(self, rules: Rules, size: int, may_import: bool = True) -> Kernel | None:
        """The kernel for `size` characters of text, or None if the plain path should do them."""
        if size < CALL_COST or not (may_import or "tensorflow" in sys.modules):
            return None
        with self._lock:
            # Users may edit a vocabulary in place, and only a comparison with a copy shows that.
            if rules != self._rules:
                self._characters_since_build += size
                cost = BUILD_COST + BUILD_COST_PER_TOKEN * len(rules.vocab)
                cost += 0 if "tensorflow" in sys.modules else IMPORT_COST
                if self._characters_since_build < cost:
                    return None
                frozen = dataclasses.replace(rules, vocab=dict(rules.vocab))
                self._kernel, self._rules = _build(frozen), frozen
                self._characters_since_build = 0
            return self._kernel
