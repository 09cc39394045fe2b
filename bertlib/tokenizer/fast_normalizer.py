"""Prepares text for tensorflow-text's WordPiece kernel, so that it sees exactly BERT's words.

The normalizer that comes with tensorflow-text follows other rules than BERT's, so it is not used.
"""

import itertools
import sys
import unicodedata
from collections.abc import Iterator

import numpy as np

from bertlib.tokenizer import characters

_ASCII_CONTROLS = bytes(code for code in range(128) if characters.is_control(chr(code)))
_CAPITAL_SIGMA = "\N{GREEK CAPITAL LETTER SIGMA}"
_ENTRY_BYTES = 12
_UNFIT = 0xFF  # a byte that UTF-8 never uses


def _entry(char: str, lower_case: bool) -> bytes:
    """What a character becomes wherever it stands, or the mark that sends its text elsewhere."""
    # A surrogate has no UTF-8. And what is unassigned to this Python may be punctuation to the
    # kernel, which has Unicode tables of its own.
    if unicodedata.category(char) in ("Cs", "Cn"):
        return bytes([_UNFIT])
    normalized = characters.normalize(char, lower_case)
    # NFD sorts neighbouring marks, which shows in the few that outlive the loss of accents.
    may_move = lower_case and any(map(unicodedata.combining, normalized))
    entry = normalized.encode()
    return bytes([_UNFIT]) if may_move or len(entry) > _ENTRY_BYTES else entry


class FastNormalizer:
    """characters.normalize for many texts, as one table look-up for each character."""

    def __init__(self, lower_case: bool, max_word_length: int) -> None:
        self._lower_case = lower_case
        self._max_word_length = max_word_length
        ascii_table = bytes.maketrans(b"\t\n\r", b"   ")
        self._ascii_table = ascii_table.lower() if lower_case else ascii_table
        # Entries are padded with zeros, and made on first use: all of them would take seconds.
        self._table = np.zeros(sys.maxunicode + 1, f"S{_ENTRY_BYTES}")
        self._has_entry = np.zeros(sys.maxunicode + 1, bool)

    def prepare(self, texts: list[str]) -> list[bytes | None]:
        """The kernel's input for each text, or None for a rare one that it could get wrong."""
        beyond_ascii = self._look_up([text for text in texts if not text.isascii()])
        # In ASCII, punctuation can stay in place: the kernel splits it off just as BERT does.
        prepared: list[bytes | None] = [
            text.encode().translate(self._ascii_table, _ASCII_CONTROLS)
            if text.isascii()
            else next(beyond_ascii)
            for text in texts
        ]
        for row, utf8 in enumerate(prepared):
            if utf8 and len(utf8) > self._max_word_length and self._has_long_word(utf8.decode()):
                prepared[row] = None
        return prepared

    def _look_up(self, texts: list[str]) -> Iterator[bytes | None]:
        if self._lower_case:
            # Sigma is the one letter whose small form depends on its neighbours.
            texts = [
                characters.clean(text).lower() if _CAPITAL_SIGMA in text else text for text in texts
            ]
        codes = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<u4")
        for code in np.unique(codes[~self._has_entry.take(codes)]).tolist():
            self._table[code] = _entry(chr(code), self._lower_case)
            self._has_entry[code] = True
        padded = self._table.take(codes).tobytes()
        bounds = itertools.accumulate((_ENTRY_BYTES * len(text) for text in texts), initial=0)
        for start, end in itertools.pairwise(bounds):
            utf8 = padded[start:end].translate(None, b"\0")
            yield None if _UNFIT in utf8 else utf8

    def _has_long_word(self, text: str) -> bool:
        """BERT's limit on a word counts characters, while the kernel's counts bytes."""
        start, window = 0, self._max_word_length + 1
        while start + window <= len(text):
            space = text.rfind(" ", start, start + window)
            if space < 0:
                return True
            start = space + 1
        return False
