"""A list that JSON, Python, numpy, pandas or R has printed into one cell."""

import ast
import json
import re
import warnings

from bertlib.errors import UserError, quoted

_STRING = r"""[bu]?(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_NUMBER = r"[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?"
_VALUE = rf"{_STRING}|\.\.\.|{_NUMBER}|(?i:true|false|none|null|nan)"
# numpy prints an element of a list with its type: np.int64(2), np.True_.
_ITEM = re.compile(rf"(?:np\.(?:\w+\()?)?({_VALUE})[_)]?")
_ITEMS = re.compile(rf"\s*+(?:{_ITEM.pattern}(?:\s*+,\s*+|\s++|$))*+")
_BRACKETS = re.compile(r"\[(.*)\]|\{(.*)\}|\((.*,.*|)\)", re.DOTALL)  # "(1)" is no tuple
_CALL = re.compile(
    r"(?:array|tensor|list|set|frozenset)\((|.*?[\]}])(?:,\s*+(?:dtype|shape)=.*)?\)", re.DOTALL
)
_PANDAS = re.compile(r"<\w+Array>\s*+(\[.*\])\s*+Length: \d+, dtype: \S+", re.DOTALL)


def may_be_list(cell: str) -> bool:
    return cell.endswith(("]", ")")) or bool(_PANDAS.fullmatch(cell))


def parse(cell: str, place: str) -> list[str] | None:
    """The items of a list, tuple, set or array. None if the cell holds something else."""
    if array := _PANDAS.fullmatch(cell):
        cell = array[1]
    if not cell.endswith(("]", ")", "}")):
        return None
    if cell.startswith('c("'):
        cell = f"[{cell[2:-1]}]"
    if call := _CALL.fullmatch(cell):
        cell = call[1] or "[]"
    if cell.startswith("[[") and cell.endswith("]]"):  # a matrix of one row
        cell = cell[1:-1]
    brackets = _BRACKETS.fullmatch(cell)
    if not brackets or not _ITEMS.fullmatch(inside := brackets[brackets.lastindex or 0]):
        return None
    items = _ITEM.findall(inside)
    if "..." in items and len(items) > 1:
        raise UserError(
            f"{place}: the list {quoted(cell)} was shortened with '...' when it was saved. "
            "Save it again as a plain list, as .tolist() gives."
        )
    try:
        return list(map(_value, items))
    except (ValueError, SyntaxError):
        return None


def _value(item: str) -> str:
    if item[-1] not in "'\"":
        is_float = re.fullmatch(_NUMBER, item) and not item.lstrip("+-").isdigit()
        return str(float(item)) if is_float else item
    if "\\" not in item:
        return item.lstrip("bu")[1:-1]
    try:
        value = json.loads(item)
    except ValueError:
        with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
            value = ast.literal_eval(item)
    return (value if isinstance(value, bytes) else value.encode()).decode()
