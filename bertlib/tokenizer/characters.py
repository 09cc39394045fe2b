"""What BERT's tokenizer does to each character. Both tokenizer paths take their rules from here."""

import re
import string
import unicodedata
from collections.abc import Callable

_IDEOGRAPH = re.compile(
    r"[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    r"\U00020000-\U0002a6df\U0002a700-\U0002ceaf\U0002f800-\U0002fa1f]"
)
_MAX_TABLE_SIZE = 100_000  # ample for real text; all of Unicode would take over 100 MB a table


def is_whitespace(char: str) -> bool:
    return char in "\t\n\r" or unicodedata.category(char) == "Zs"


def is_control(char: str) -> bool:
    return unicodedata.category(char) in ("Cc", "Cf") and not is_whitespace(char)


def is_punctuation(char: str) -> bool:
    """Unicode's punctuation, and also the ASCII symbols, such as $ and ^."""
    return char in string.punctuation or unicodedata.category(char)[0] == "P"


class _LazyTable(dict[int, str]):
    """A table for str.translate that asks its rule about a character when it first meets it."""

    def __init__(self, rule: Callable[[str], str]) -> None:
        self._rule = rule

    def __missing__(self, code_point: int) -> str:
        if len(self) >= _MAX_TABLE_SIZE:
            self.clear()
        replacement = self[code_point] = self._rule(chr(code_point))
        return replacement


def _cleaned(char: str) -> str:
    if char == "\N{REPLACEMENT CHARACTER}" or is_control(char):
        return ""
    if char.isspace():
        return " "
    return f" {char} " if _IDEOGRAPH.match(char) else char


_CLEANED = _LazyTable(_cleaned)
_WITHOUT_ACCENTS = _LazyTable(lambda char: "" if unicodedata.category(char) == "Mn" else char)
_PUNCTUATION_APART = _LazyTable(lambda char: f" {char} " if is_punctuation(char) else char)


def clean(text: str) -> str:
    """Deletes control characters, makes all white space plain, and sets ideographs apart."""
    return text.translate(_CLEANED)


def normalize(text: str, lower_case: bool) -> str:
    """The text's words, with one or more plain spaces between them."""
    text = clean(text)
    if lower_case:
        text = unicodedata.normalize("NFD", text.lower()).translate(_WITHOUT_ACCENTS)
    return text.translate(_PUNCTUATION_APART)
