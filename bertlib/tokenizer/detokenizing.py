"""Word pieces back to text. The tokenizer forgets where the spaces were, so rules put them back."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from bertlib.tokenizer import characters

_YEAR = re.compile(r"(1[5-9]|20)\d\d")
_CLOSING = set(".,;:!?%…")
_OPENING = set("¿¡$#„‚")
_JOINING = set("-/_@‐")
_IN_NUMBERS = set(".,:")
_APOSTROPHES = set("'’")
_QUOTES = {"“": '"', "”": '"', "„": '"', '"': '"', "«": "«", "»": "«", "'": "'", "’": "'", "‘": "'"}
_AFTER_APOSTROPHE = {"s", "t", "d", "m", "n", "re", "ve", "ll"}  # it's, can't
_BEFORE_APOSTROPHE = set("cdjlmnost") | {"qu", "un", "all", "dell", "jusqu", "aujourd"}  # l'eau


def detokenize(pieces: Iterable[str]) -> str:
    words = _words(pieces)
    open_quotes: set[str] = set()
    text, clings_to_next = "", True
    for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
        clings_to_last, clings = _clinging(before, word, after, open_quotes)
        is_unspaced = _is_wide(before[-1:]) and _is_wide(word[0])
        text += word if clings_to_next or clings_to_last or is_unspaced else f" {word}"
        clings_to_next = clings
    return text


def continuation(before: Sequence[str], pieces: Sequence[str]) -> str:
    """What `pieces` add to a text of the pieces `before`, with a space in front if one is due."""
    whole = unicodedata.normalize("NFD", detokenize([*before, *pieces]))
    # The spaces among the earlier pieces may depend on what follows, so letters are counted.
    letters = len(unicodedata.normalize("NFD", "".join(_words(before))))
    ends = [0, *(index + 1 for index, char in enumerate(whole) if char != " ")]
    return unicodedata.normalize("NFC", whole[ends[letters] :])


def _words(pieces: Iterable[str]) -> list[str]:
    words: list[str] = []
    for piece in filter(None, pieces):
        if piece.startswith("##") and len(piece) > 2:
            piece = (words.pop() if words else "") + piece[2:]
        words.append(piece)
    # Lower-casing takes Hangul syllables apart.
    return [unicodedata.normalize("NFC", word) for word in words]


def _clinging(before: str, word: str, after: str, open_quotes: set[str]) -> tuple[bool, bool]:
    """Whether a word takes no space on its left, and on its right."""
    if len(word) > 1 or not characters.is_punctuation(word):
        return False, False
    if word in _APOSTROPHES and before[-1:].isalnum() and after[:1].isalpha():
        if after.lower() in _AFTER_APOSTROPHE or before.lower() in _BEFORE_APOSTROPHE:
            return True, True
        if before[-1] in "sS" and "'" not in open_quotes:  # the dogs' tails
            return True, False
    if kind := _QUOTES.get(word):
        is_closing = kind in open_quotes or word in "”’" or not after
        (open_quotes.discard if is_closing else open_quotes.add)(kind)
        return is_closing, not is_closing
    if word in _IN_NUMBERS and before[-1:].isdigit() and after[:1].isdigit():
        if word == ",":  # 1,000, but 1, 2 and 3
            return True, len(after) == 3 and len(before) <= 3
        return True, not _YEAR.fullmatch(before)
    if word == "." and len(before) == len(after) == 1 and (before + after).isalpha():  # U.S.
        return True, True
    if word in _JOINING or _is_wide(word):
        return True, True
    category = unicodedata.category(word)
    return word in _CLOSING or category == "Pe", word in _OPENING or category == "Ps"


def _is_wide(char: str) -> bool:
    """Chinese and Japanese are written without spaces, but Korean with them."""
    is_wide = bool(char) and unicodedata.east_asian_width(char) in ("W", "F")
    return is_wide and not unicodedata.name(char, "").startswith("HANGUL")
