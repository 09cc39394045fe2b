"""Prepares text for tensorflow-text's WordPiece kernel, so that it sees exactly BERT's words.

The normalizer that comes with tensorflow-text follows other rules than BERT's, so it is not used.
"""

import functools
import unicodedata

from bertlib import characters

_UNFIT = "\0"  # free to serve as a mark, since normalizing deletes it
_ASCII_CONTROLS = bytes(code for code in range(128) if characters.is_control(chr(code)))


def _replacement(char: str, lower_case: bool) -> str:
    # A surrogate has no UTF-8. And what this Python holds for unassigned may be punctuation to
    # the kernel, which has Unicode tables of its own.
    if unicodedata.category(char) in ("Cs", "Cn"):
        return _UNFIT
    normalized = characters.normalize(char, lower_case)
    # NFD sorts neighbouring marks, which shows in the few that outlive the loss of accents.
    if lower_case and any(map(unicodedata.combining, normalized)):
        return _UNFIT
    return normalized


class FastNormalizer:
    """characters.normalize in one pass, with one look-up for each character."""

    def __init__(self, lower_case: bool, max_word_length: int) -> None:
        self._lower_case = lower_case
        self._max_word_length = max_word_length
        self._table = characters.LazyTable(functools.partial(_replacement, lower_case=lower_case))
        byte_table = bytes.maketrans(b"\t\n\r", b"   ")
        self._byte_table = byte_table.lower() if lower_case else byte_table

    def prepare(self, text: str) -> bytes | None:
        """The kernel's input, or None for a rare text that the kernel could get wrong."""
        if text.isascii():
            # Punctuation stays in place: in ASCII the kernel splits it off just as BERT does.
            prepared = text.encode().translate(self._byte_table, _ASCII_CONTROLS)
            is_short = len(prepared) <= self._max_word_length
            return prepared if is_short or self._words_fit(prepared.decode()) else None
        if self._lower_case and "\N{GREEK CAPITAL LETTER SIGMA}" in text:
            text = characters.clean(text).lower()  # the one letter whose small form needs context
        text = text.translate(self._table)
        return text.encode() if _UNFIT not in text and self._words_fit(text) else None

    def _words_fit(self, text: str) -> bool:
        """Whether no word is over the limit. BERT's counts characters, but the kernel's bytes."""
        start, window = 0, self._max_word_length + 1
        while start + window <= len(text):
            space = text.rfind(" ", start, start + window)
            if space < 0:
                return False
            start = space + 1
        return True
