"""A classifier's example as a file gives it, and how labels and scores may be spelt."""

import functools
import re
import unicodedata
from typing import NamedTuple

from bertlib.errors import UserError, quoted

Label = str | float | tuple[str, ...] | None

_NUMBER = re.compile(r"[-+\u2212]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)[.,]0{1,2}|(-?[0-9]+)\.0+|(0),0+")
_LARGEST_FLOAT32 = 3.4e38
_INVISIBLE = " \u200b\u200e\u200f\u2060\ufeff"  # left by pasting, and by joining files


class Row(NamedTuple):
    text_a: str
    text_b: str | None
    label: Label  # None in a file to predict
    place: str  # such as "train.tsv, line 7"
    kept: dict[str, str] | None = None  # the cells of --keep_columns


@functools.lru_cache(maxsize=4096)
def tidy_label(cell: str) -> str:
    """One spelling for labels that differ only in spaces, Unicode form, or as 1.0 from 1."""
    label = unicodedata.normalize("NFC", " ".join(cell.split())).strip(_INVISIBLE)
    whole = _WHOLE_NUMBER.fullmatch(label)
    return whole[whole.lastindex or 0] if whole else label


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def parse_score(cell: str, place: str) -> float:
    """A number with a decimal point or a decimal comma."""
    if is_number(cell):
        score = float(cell.replace(",", ".").replace("\u2212", "-"))
        if abs(score) <= _LARGEST_FLOAT32:
            return score
    raise UserError(
        f"{place}: the score {quoted(cell)} is not a finite number. Write it like 3.5 or 3,5."
    )
