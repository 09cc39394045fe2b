"""The tokenizer's fast path: tensorflow-text's WordPiece kernel behind our own normalizer.

The normalizer that comes with tensorflow-text follows other rules than BERT's, so it is not used.
"""

import concurrent.futures
import dataclasses
import functools
import importlib.util
import itertools
import math
import os
import sys
import threading
import unicodedata
from collections.abc import Callable
from types import ModuleType

import numpy as np

from bertlib import console
from bertlib.tokenizer import characters
from bertlib.tokenizer.vocabulary import SPECIAL

# The ids of several texts end to end (int32), and how many belong to each text (int64).
IdsAndLengths = tuple[np.ndarray, np.ndarray]
Encode = Callable[[list[str]], IdsAndLengths]

# Each cost is roughly the number of characters that the plain path gets through in that time.
CALL_COST = 2_000
BUILD_COST = 100_000
BUILD_COST_PER_TOKEN = 10
IMPORT_COST = 5_000_000

_MAX_BYTES_PER_CHARACTER = 4
_CHUNK_CHARACTERS = 400_000
_MOST_THREADS = 4  # a third of the work holds Python's lock
_CAPITAL_SIGMA = "\N{GREEK CAPITAL LETTER SIGMA}"
_ENTRY_BYTES = 12
_UNFIT = 0xFF  # a byte that UTF-8 never uses


def chunks(texts: list[str]) -> list[list[str]]:
    """Runs of texts whose size bounds the working memory, whatever the size of a batch."""
    ends = np.cumsum(np.fromiter(map(len, texts), np.intp) + 1)
    firsts = np.flatnonzero(np.diff(ends // _CHUNK_CHARACTERS, prepend=-1)).tolist()
    return [texts[first:after] for first, after in itertools.pairwise([*firsts, len(texts)])]


def _entry(char: str, lower_case: bool) -> bytes:
    """What a character becomes wherever it stands, or the mark that sends its text elsewhere."""
    # A surrogate has no UTF-8. And what is unassigned to this Python may be punctuation to the
    # kernel, which has Unicode tables of its own.
    if unicodedata.category(char) in ("Cs", "Cn"):
        return bytes([_UNFIT])
    normalized = characters.normalize(char, lower_case)
    # NFD sorts neighbouring marks, which shows in the few that outlive the loss of accents.
    may_move = lower_case and any(map(unicodedata.combining, normalized))
    # The kernel itself ends a word at ideographs and at punctuation that every Unicode table has.
    # Without the space in front of them, they fit in four bytes.
    if unicodedata.ucd_3_2_0.category(char)[0] in "PL" and normalized == f" {char} ":
        normalized = f"{char} "
    entry = normalized.encode()
    return bytes([_UNFIT]) if may_move or len(entry) > _ENTRY_BYTES else entry


class FastNormalizer:
    """characters.normalize for many texts at once, as one table look-up for each character."""

    def __init__(self, lower_case: bool, max_word_length: int) -> None:
        self._lower_case = lower_case
        self._max_word_length = max_word_length
        # An entry is UTF-8 in columns of four bytes, padded with zeros. Most need only the first.
        # They are made on first use, as all of them would take seconds.
        self._table = np.zeros((_ENTRY_BYTES // 4, sys.maxunicode + 1), "<u4")
        self._columns = np.zeros(sys.maxunicode + 1, np.uint8)  # 0 where there is no entry yet

    def prepare(self, texts: list[str]) -> tuple[list[bytes], set[int]]:
        """The kernel's input for each text, and the rows of the few that it could get wrong."""
        utf8 = self._look_up(texts)
        rows = utf8.split(b"\n")[:-1]
        values = np.frombuffer(utf8, np.uint8)
        row_ends = np.flatnonzero(values == ord("\n"))
        unfit = set(row_ends.searchsorted(np.flatnonzero(values == _UNFIT)).tolist())
        # A word that is too long covers a whole block of this size.
        size = self._max_word_length // 2 + 1
        blocks = values[: len(values) // size * size].reshape(-1, size)
        unbroken = size * np.flatnonzero(blocks.min(axis=1) > ord(" "))
        suspects = set(row_ends.searchsorted(unbroken).tolist()) - unfit
        return rows, unfit | {row for row in suspects if self._has_long_word(rows[row].decode())}

    def _look_up(self, texts: list[str]) -> bytes:
        """The normalized texts, each on a line."""
        if self._lower_case:
            # Sigma is the one letter whose small form depends on its neighbours.
            texts = [
                characters.clean(text).lower() if _CAPITAL_SIGMA in text else text for text in texts
            ]
        utf32 = " ".join([*texts, ""]).encode("utf-32-le", "surrogatepass")
        codes = np.frombuffer(utf32, "<u4").astype(np.intp)
        columns = self._columns.take(codes)
        if not columns.all():
            for code in np.unique(codes[columns == 0]).tolist():
                entry = _entry(chr(code), self._lower_case)
                self._table[:, code] = np.frombuffer(entry.ljust(_ENTRY_BYTES, b"\0"), "<u4")
                self._columns[code] = max(math.ceil(len(entry) / 4), 1)
            columns = self._columns.take(codes)
        padded = self._table[: columns.max()].take(codes, axis=1)  # [columns, characters]
        text_ends = np.cumsum(np.fromiter(map(len, texts), np.intp) + 1) - 1
        padded[0, text_ends] = ord("\n")
        return padded.T.tobytes().translate(None, b"\0")

    def _has_long_word(self, text: str) -> bool:
        """BERT's limit on a word counts characters, while the kernel's counts bytes."""
        start, window = 0, self._max_word_length + 1
        while start + window <= len(text):
            space = text.rfind(" ", start, start + window)
            if space < 0:
                return True
            start = space + 1
        return False


@dataclasses.dataclass(frozen=True)
class Rules:
    """All that decides a text's ids."""

    vocab: dict[str, int]
    lower_case: bool
    unk_token: str
    max_word_length: int
    whole_tokens: tuple[str, ...]  # kept as they are written


@functools.cache
def _tensorflow_text() -> ModuleType | None:
    """The module, or None where it is missing or does not fit the installed TensorFlow."""
    if importlib.util.find_spec("tensorflow_text") is None:
        return None
    from bertlib.frameworks import tf

    try:
        import tensorflow_text
    except (ImportError, tf.errors.NotFoundError) as error:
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

    def __init__(self, rules: Rules, tensorflow_text: ModuleType) -> None:
        from bertlib.frameworks import tf

        pieces = list(filter(_can_match, rules.vocab))
        self._ids = np.array([rules.vocab[token] for token in (*pieces, rules.unk_token)], np.int32)
        self._whole_tokens = rules.whole_tokens
        self._normalizer = FastNormalizer(rules.lower_case, rules.max_word_length)
        with tf.init_scope(), tf.device("CPU"):
            self._wordpiece = tensorflow_text.FastWordpieceTokenizer(
                [*pieces, SPECIAL.unk],
                max_bytes_per_word=_MAX_BYTES_PER_CHARACTER * (rules.max_word_length + 1),
                token_out_type=tf.int32,
            )

    def encode(self, chunks: list[list[str]], encode_plainly: Encode) -> list[IdsAndLengths]:
        """Each chunk's ids. The few texts that it could get wrong go to `encode_plainly`."""
        encode = functools.partial(self._encode_chunk, encode_plainly=encode_plainly)
        threads = min(len(chunks), os.cpu_count() or 1, _MOST_THREADS)
        if threads < 2:
            return list(map(encode, chunks))
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            return list(pool.map(encode, chunks))

    def _encode_chunk(self, texts: list[str], encode_plainly: Encode) -> IdsAndLengths:
        from bertlib.frameworks import tf

        prepared, unfit_rows = self._normalizer.prepare(texts)
        if self._whole_tokens:
            for row, text in enumerate(texts):
                if "[" in text and any(token in text for token in self._whole_tokens):
                    unfit_rows.add(row)
        unfit = sorted(unfit_rows)
        for row in unfit:
            prepared[row] = b""
        with tf.init_scope(), tf.device("CPU"):
            rows = self._wordpiece.tokenize(tf.constant(prepared))
        ids = self._ids.take(rows.values.numpy())
        row_splits = rows.row_splits.numpy()
        lengths = np.diff(row_splits)
        if unfit:
            plain_ids, lengths[unfit] = encode_plainly([texts[row] for row in unfit])
            ids = np.insert(ids, row_splits[unfit].repeat(lengths[unfit]), plain_ids)
        return ids, lengths


def _build(rules: Rules) -> Kernel | None:
    if rules.unk_token not in rules.vocab or rules.max_word_length < 1:
        return None
    tensorflow_text = _tensorflow_text()
    try:
        return Kernel(rules, tensorflow_text) if tensorflow_text else None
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
                self._kernel = _build(rules)
                self._rules = dataclasses.replace(rules, vocab=dict(rules.vocab))
                self._characters_since_build = 0
            return self._kernel
