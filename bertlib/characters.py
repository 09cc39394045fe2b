"""What BERT's tokenizer does to each character. Both tokenizer paths take their rules from here."""

import string
import unicodedata
from collections.abc import Callable

_IDEOGRAPHS = (
    (0x3400, 0x4DBF),
    (0x4E00, 0x9FFF),
    (0xF900, 0xFAFF),
    (0x20000, 0x2A6DF),
    (0x2A700, 0x2CEAF),
    (0x2F800, 0x2FA1F),
)


def is_whitespace(char: str) -> bool:
    return char in "\t\n\r" or unicodedata.category(char) == "Zs"


def is_control(char: str) -> bool:
    return unicodedata.category(char) in ("Cc", "Cf") and not is_whitespace(char)


def is_punctuation(char: str) -> bool:
    """Unicode's punctuation, and also the ASCII symbols, such as $ and ^."""
    return char in string.punctuation or unicodedata.category(char)[0] == "P"


def is_ideograph(char: str) -> bool:
    return any(first <= ord(char) <= last for first, last in _IDEOGRAPHS)


class _Table(dict[int, str]):
    """A table for str.translate that asks its rule about a character when it first meets it."""

    def __init__(self, rule: Callable[[str], str]) -> None:
        self._rule = rule

    def __missing__(self, code_point: int) -> str:
        replacement = self[code_point] = self._rule(chr(code_point))
        return replacement


def _cleaned(char: str) -> str:
    if char == "\N{REPLACEMENT CHARACTER}" or is_control(char):
        return ""
    if char.isspace():
        return " "
    return f" {char} " if is_ideograph(char) else char


_CLEANED = _Table(_cleaned)
_WITHOUT_ACCENTS = _Table(lambda char: "" if unicodedata.category(char) == "Mn" else char)
_PUNCTUATION_APART = _Table(lambda char: f" {char} " if is_punctuation(char) else char)


def normalize(text: str, lower_case: bool) -> str:
    """The text's words, with one or more plain spaces between them."""
    text = text.translate(_CLEANED)
    if lower_case:
        text = unicodedata.normalize("NFD", text.lower()).translate(_WITHOUT_ACCENTS)
    return text.translate(_PUNCTUATION_APART)
