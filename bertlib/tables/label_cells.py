"""What the label cells of a user's table mean: a class, several classes, or a score."""

import ast
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from bertlib import console
from bertlib.errors import UserError, listed, quoted
from bertlib.tables.labelled_text import is_number, parse_score, tidy_label
from bertlib.tables.table_files import Cell

_SEPARATORS = ",;|"
_LOOKS_MISSING = {"na", "n/a", "#n/a", "nan", "null"}
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9][0-9]{{0,2}}(\{mark}[0-9]{{3}})+(\{other}[0-9]*)?")
    for mark, other in (",.", ".,")
}


def single(cell: Cell, place: str) -> str:
    if isinstance(cell, list):
        raise UserError(
            f"{place}: the label is a list. For several labels a row, give "
            "--problem_type=multi_label."
        )
    return cell or ""


def several(cell: Cell, separator: str, place: str) -> list[str]:
    names = cell if isinstance(cell, list) else _written_list(cell or "")
    if names is None:
        names = single(cell, place).split(separator)
    names = [name for name in map(tidy_label, names) if name]
    if len(set(names)) < len(names) and set(names) <= {"0", "1"}:
        raise UserError(
            f"{place}: the labels {listed(names)} look like a 0 or 1 for each class. List the "
            "classes that apply, or give each class a column and name those in --label_column."
        )
    return names


def _written_list(cell: str) -> list[str] | None:
    """The items of a list that JSON or pandas wrote into one cell."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    try:
        return [str(item) for item in ast.literal_eval(cell)]
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def ticked(cells: Sequence[Cell], names: Sequence[str], place: str) -> list[str]:
    """The names of those columns that hold a 1."""
    chosen = []
    for name, cell in zip(names, cells, strict=True):
        value = tidy_label(single(cell, place)).lower()
        if value not in _TRUTH:
            raise UserError(f"{place}: column {quoted(name)} holds {quoted(value)}. Write 0 or 1.")
        if _TRUTH[value]:
            chosen.append(name)
    return chosen


def find_separator(cells: Iterable[tuple[Cell, str]]) -> str | None:
    """The one mark that stands between labels in these cells, each given with its place."""
    found = None
    for cell, place in cells:
        if isinstance(cell, str) and _written_list(cell) is None:
            for mark in filter(cell.__contains__, _SEPARATORS):
                if found not in (None, mark):
                    raise UserError(
                        f"{place}: both {found!r} and {mark!r} could separate the labels. "
                        "Say which with --label_separator."
                    )
                found = mark
    return found


def find_decimal_mark(cells: Iterable[tuple[Cell, str]]) -> str:
    """1,234 may be over a thousand or under two. The file's other scores usually show which."""
    certain: set[str] = set()
    doubtful: dict[str, tuple[str, str]] = {}
    for cell, place in cells:
        score = single(cell, place)
        for mark, other in (",.", ".,"):
            if mark not in score:
                continue
            if not _GROUPED[mark].fullmatch(score):
                if is_number(score):
                    certain.add(mark)
            elif other in score or score.count(mark) > 1:
                certain.add(other)
            else:
                doubtful.setdefault(mark, (score, place))
    for mark, (score, place) in doubtful.items():
        is_plain_decimal = certain == {mark} or (mark == "." and "," not in certain)
        if not is_plain_decimal:
            raise UserError(
                f"{place}: in {quoted(score)}, {mark!r} could mark decimals or thousands. "
                "Give --decimal_mark=comma or --decimal_mark=point."
            )
    return "," if certain == {","} else "" if "," in certain else "."


def score(cell: str, decimal_mark: str, place: str) -> float:
    """Without a `decimal_mark`, either one is taken as it comes."""
    thousands = {".": ",", ",": "."}.get(decimal_mark)
    if thousands and thousands in cell:
        if _GROUPED[thousands].fullmatch(cell):
            cell = cell.replace(thousands, "")
        elif is_number(cell):
            raise UserError(
                f"{place}: the score {quoted(cell)} does not have the decimal mark "
                f"{decimal_mark!r}. Mend it, or change --decimal_mark."
            )
    return parse_score(cell, place)


def collect(
    rows: Iterable[tuple[Sequence[str], str]], label_case: str | None, path: str
) -> tuple[str, ...]:
    """The labels of a training file, sorted, from each row's labels and place."""
    counts: Counter[str] = Counter()
    spellings: dict[str, list[str]] = {}
    first_places: dict[str, str] = {}
    for names, place in rows:
        for name in names:
            if name not in counts:
                same = spellings.setdefault(name if label_case == "keep" else name.casefold(), [])
                if same and label_case is None:
                    raise _case_conflict(name, same[0], place)
                same.append(name)
                first_places[name] = place
                if name.casefold() in _LOOKS_MISSING:
                    console.warn(f"{place}: {name!r} is taken as a class, not as a missing label.")
            counts[name] += 1
    labels = [max(sorted(same), key=counts.__getitem__) for same in spellings.values()]
    _warn_of_near_twins(labels, first_places)

    if len(labels) > 20 and 2 * len(labels) > counts.total():
        message = (
            f"{path} has {len(labels):,} different labels among {counts.total():,}, such as "
            f"{listed(labels[:3])}. Check --label_column; for scores, give "
            "--problem_type=regression."
        )
        if len(labels) > 1000:
            raise UserError(message)
        console.warn(message)
    elif all(map(is_number, labels)) and any("." in name or "," in name for name in labels):
        console.warn(
            f"{path}: the labels are taken as classes, though some are fractions. "
            "For scores, give --problem_type=regression."
        )
    if all(map(is_number, labels)):
        return tuple(sorted(labels, key=lambda name: (parse_score(name, path), name)))
    return tuple(sorted(labels, key=lambda name: (name.casefold(), name)))


def _warn_of_near_twins(labels: list[str], places: dict[str, str]) -> None:
    seen: dict[str, str] = {}
    for label in labels:
        twin = seen.setdefault(unicodedata.normalize("NFKC", label).strip(".,;:'\" "), label)
        if twin != label:
            console.warn(
                f"{places[label]}: {quoted(label)} and {quoted(twin)} are taken as two labels. "
                "If they are one, spell them alike."
            )
            return


def _case_conflict(name: str, other: str, place: str) -> UserError:
    return UserError(
        f"{place}: the label {quoted(name)} differs from {quoted(other)} only in letter case. "
        "Give --label_case=ignore if they are one label, or --label_case=keep if they are two."
    )


class Matcher:
    """Finds a model's own spelling of a label."""

    def __init__(self, labels: Sequence[str], label_case: str | None) -> None:
        self._labels, self._label_case = tuple(labels), label_case
        self._exact = {tidy_label(label): label for label in labels}
        self._folded = {name.casefold(): label for name, label in self._exact.items()}

    def __call__(self, name: str, place: str) -> str:
        if name in self._exact:
            return self._exact[name]
        close = self._folded.get(name.casefold())
        if close is not None and self._label_case == "ignore":
            return close
        if close is not None and self._label_case is None:
            raise _case_conflict(name, close, place)
        raise UserError(
            f"{place}: {quoted(name)} is not among the model's labels, {listed(self._labels)}. "
            "Mend the row, or train a model in a new --output_dir on a file that has this label."
        )
