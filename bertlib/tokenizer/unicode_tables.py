"""The tokenizer's rules for each character, as arrays that a graph can search.

They are read off Python's own string methods, so the graph follows the same Unicode release as
the plain tokenizer, and not that of the TensorFlow which runs it.
"""

import functools
import sys
import unicodedata

import numpy as np

from bertlib.tokenizer import characters

# A character's traits are these bits, with its combining class above them.
DELETED, SPACE, STANDS_ALONE, ACCENT, CASED, CASE_IGNORABLE = (1 << bit for bit in range(6))
COMBINING_UNIT = 1 << 6

CAPITAL_SIGMA = "\N{GREEK CAPITAL LETTER SIGMA}"
FINAL_SIGMA = "\N{GREEK SMALL LETTER FINAL SIGMA}"
NO_CHARACTER = -1

_END_OF_IDEOGRAPHS = 0x30000  # their ranges include unassigned code points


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
