"""A labelled text as a file gives it, and what its cells mean: a class, a list or a score."""

import ast
import functools
import json
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from bertlib import console
from bertlib.errors import UserError, listed, quoted

Cell = str | list[str] | None  # only JSON and Parquet have lists and nulls
Label = str | float | tuple[str, ...] | None

_NUMBER = re.compile(r"[-+\u2212]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)[.,]0{1,2}|(-?[0-9]+)\.0+|(0),0+")
_LARGEST_FLOAT32 = 3.4e38
_INVISIBLE = " \u200b\u200e\u200f\u2060\ufeff"  # left by pasting, and by joining files
_SEPARATORS = ",;|"
NO_LABEL_MARKS = frozenset(["na", "n/a", "#n/a", "<na>", "nan", "null", "-1", "-100"])
MOST_NUMBERS_AS_CLASSES = 21  # half points from 0 to 10
_NAME_OF_CLASSES = re.compile("(code|class|category|section|version)$|^icd", re.IGNORECASE)
TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_YES_OR_NO = {*TRUTH, "y", "n", "t", "f"}
_BARE_LIST = re.compile(r"[\[{(][^\[\]{}()]*[\]})]")
_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}  # to ASCII
_SPACED = re.compile(r"[-+]?[1-9][0-9]{0,2}(\s[0-9]{3})+([.,][0-9]*)?")
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9][0-9]{{0,2}}(\{mark}[0-9]{{3}})+(\{other}[0-9]*)?")
    for mark, other in (",.", ".,")
}

# A list that JSON, Python, numpy, pandas or R has printed into one cell.
_STRING = r"""[bu]?(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_PRINTED_NUMBER = r"[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?"
_VALUE = rf"{_STRING}|\.\.\.|{_PRINTED_NUMBER}|(?i:true|false|none|null|nan)"
# numpy prints an element of a list with its type: np.int64(2), np.True_.
_ITEM = re.compile(rf"(?:np\.(?:\w+\()?)?({_VALUE})[_)]?")
_ITEMS = re.compile(rf"\s*+(?:{_ITEM.pattern}(?:\s*+,\s*+|\s++|$))*+")
_BRACKETS = re.compile(r"\[(.*)\]|\{(.*)\}|\((.*,.*|)\)", re.DOTALL)  # "(1)" is no tuple
_CALL = re.compile(
    r"(?:array|tensor|list|set|frozenset)\((|.*?[\]}])(?:,\s*+(?:dtype|shape)=.*)?\)", re.DOTALL
)
_CHOICES = re.compile(r"""\{\s*["']choices["']\s*:\s*(\[.*\])\s*\}""", re.DOTALL)  # Label Studio's
_PANDAS = re.compile(r"<\w+Array>\s*+(\[.*\])\s*+Length: \d+, dtype: \S+", re.DOTALL)


class Row(NamedTuple):
    """One example of a classifier."""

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
    """Whether a cell holds a number, with a decimal point or a decimal comma."""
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


def _plain_digits(cell: str) -> str:
    """A number without full-width digits, or spaces between its thousands."""
    if cell.isascii() and " " not in cell:
        return cell
    cell = cell.translate(_FULL_WIDTH)
    return "".join(cell.split()) if _SPACED.fullmatch(cell) else cell


def readings(cell: str) -> list[float]:
    """What a cell may mean as a number: 1,234 is under two, or over a thousand."""
    cell = _plain_digits(cell)
    spellings = [cell] if is_number(cell) else []
    spellings += [cell.replace(mark, "") for mark in _GROUPED if _GROUPED[mark].fullmatch(cell)]
    return [float(text.replace(",", ".").replace("\u2212", "-")) for text in spellings]


def may_be_list(cell: str) -> bool:
    """A quick test, before `parse_list` is tried on a whole column."""
    return cell.endswith(("]", ")")) or bool(_PANDAS.fullmatch(cell))


def parse_list(cell: str, place: str) -> list[str] | None:
    """The items of a list, tuple, set or array. None if the cell holds something else."""
    if array := _PANDAS.fullmatch(cell) or _CHOICES.fullmatch(cell):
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
        is_float = re.fullmatch(_PRINTED_NUMBER, item) and not item.lstrip("+-").isdigit()
        return str(float(item)) if is_float else item
    if "\\" not in item:
        return item.lstrip("bu")[1:-1]
    try:
        value = json.loads(item)
    except ValueError:
        with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
            value = ast.literal_eval(item)
    return (value if isinstance(value, bytes) else value.encode()).decode()


def single(cell: Cell, place: str) -> str:
    """The text of a cell that must hold one label."""
    if isinstance(cell, str) and _CHOICES.fullmatch(cell):
        choices = parse_list(cell, place) or []
        cell = choices if len(choices) > 1 else "".join(choices)
    if isinstance(cell, list):
        raise UserError(
            f"{place}: the label is a list. For several labels a row, give "
            "--problem_type=multi_label."
        )
    return cell or ""


class ListForm(NamedTuple):
    """How a file writes several labels, where a cell is not a list that a program printed."""

    separator: str = ","
    has_brackets: bool = False  # around names without quotes, as in [joy, anger]


def several(cell: Cell, form: ListForm, place: str) -> list[str]:
    """The labels in a cell that may hold several."""
    names = cell if isinstance(cell, list) else parse_list(cell or "", place)
    if names is None:
        text = single(cell, place)
        if re.match(r"[\[{(]+\s*['\"]", text) and not form.has_brackets:
            raise UserError(
                f"{place}: {quoted(text)} begins like a list of labels, but is none. "
                "Write it like ['a', 'b'], or like a,b."
            )
        if form.has_brackets:
            names = [name.strip(' "') for name in text[1:-1].split(form.separator)]
        else:
            names = text.split(form.separator)
    names = [name for name in map(tidy_label, names) if name]
    if len(set(names)) < len(names) and set(names) <= {"0", "1"}:
        raise _multi_hot(names, place)
    return names


def _multi_hot(names: Sequence[str], place: str) -> UserError:
    return UserError(
        f"{place}: the labels {listed(names)} look like a 0 or 1 for each class. List the "
        "classes that apply, or give each class a column and name those in --label_column."
    )


def _is_multi_hot(rows: Iterable[Sequence[str]]) -> bool:
    """Whether all rows have as many answers of yes or no, as in (0, 1), "no yes" or "01"."""
    texts = {" ".join(names).casefold() for names in rows if names}
    if all(re.fullmatch("[01]+", text) for text in texts) and any(t[0] == "0" for t in texts):
        texts = set(map(" ".join, texts))
    answers = [list(map(tidy_label, re.split(r"[\s/]+", text))) for text in texts]
    lengths = set(map(len, answers))
    return len(lengths) == 1 and lengths != {1} and all(map(_YES_OR_NO.issuperset, answers))


def ticked(cells: Sequence[Cell], names: Sequence[str], place: str) -> list[str]:
    """The names of those columns that hold a 1."""
    chosen = []
    for name, cell in zip(names, cells, strict=True):
        value = tidy_label(single(cell, place)).lower()
        if value not in TRUTH:
            raise UserError(f"{place}: column {quoted(name)} holds {quoted(value)}. Write 0 or 1.")
        if TRUTH[value]:
            chosen.append(name)
    return chosen


def find_list_form(cells: Iterable[tuple[Cell, str]], separator: str | None) -> ListForm:
    """From all of a file's cells, each given with its place, and the separator if it is known."""
    found = separator
    are_enclosed = True
    is_used = False
    cells = list(cells)
    if not separator and any(_CHOICES.fullmatch(str(cell)) for cell, _ in cells):
        return ListForm("\n")  # beside such cells, any other is one choice
    for cell, place in cells:
        if cell and isinstance(cell, str) and parse_list(cell, place) is None:
            # An opening quote means a dict, or a list that is cut short.
            are_enclosed &= bool(_BARE_LIST.fullmatch(cell)) and not re.search("['\"]:|^.'", cell)
            for mark in filter(cell.__contains__, [separator] if separator else _SEPARATORS):
                if found not in (None, mark):
                    raise UserError(
                        f"{place}: both {found!r} and {mark!r} could separate the labels. "
                        "Say which with --label_separator."
                    )
                found, is_used = mark, True
    return ListForm(found or ",", are_enclosed and is_used)


def _marks_shown(cells: Iterable[tuple[Cell, str]]) -> tuple[set[str], dict[str, tuple[str, str]]]:
    """The marks that are surely decimal, and a score with its place for each that may be."""
    certain: set[str] = set()
    doubtful: dict[str, tuple[str, str]] = {}
    for cell, place in cells:
        score = _plain_digits(single(cell, place))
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
    return certain, doubtful


def find_decimal_mark(
    cells: Iterable[tuple[Cell, str]], of_other_files: Iterable[tuple[Cell, str]] = ()
) -> str:
    """1,234 may be over a thousand or under two. Other scores usually show which."""
    certain, doubtful = _marks_shown(cells)
    if doubtful and not certain:
        certain, _ = _marks_shown(of_other_files)
    for mark, (score, place) in doubtful.items():
        is_plain_decimal = certain == {mark} or (mark == "." and "," not in certain)
        if not is_plain_decimal:
            raise UserError(
                f"{place}: in {quoted(score)}, {mark!r} could mark decimals or thousands. "
                "Give --decimal_mark=comma or --decimal_mark=point."
            )
    if len(certain) == 2:
        return ""  # each score is taken as it comes
    return "," if "," in certain else "."


def score(cell: str, decimal_mark: str, place: str) -> float:
    """A cell's number, which may have its thousands marked. An empty mark allows either one."""
    cell = _plain_digits(cell)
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


def marks_of_no_label(counts: Mapping[str, int]) -> set[str]:
    """Those labels, casefolded, that programs wrote for none. `counts` has each label's rows."""
    marks = {cell for cell in counts if cell.casefold() in NO_LABEL_MARKS}
    others = {cell: count for cell, count in counts.items() if cell not in marks}
    if not all(map(is_number, others)):
        # Among words, NA and null may be names too, so only a program's own spelling counts.
        marks &= {"NaN", "nan", "#N/A", "<NA>", "NULL", "-1", "-100"}
        if all(map(str.isupper, others)):
            marks.discard("NULL")
        if "eng" in others:  # among languages' codes, this is Min Nan
            marks.discard("nan")
    elif not all(map(str.isdigit, others)) or "100" in others:
        marks -= {"-1", "-100"}
    elif not {"0", "1", "2"} <= others.keys() or 10 * counts.get("-1", 0) > min(others.values()):
        marks.discard("-1")  # the low end of a scale, and not NLI's few pairs without a verdict
    return {mark.casefold() for mark in marks}


def are_scores(counts: Mapping[str, int], column: str, path: str) -> bool:
    """Whether labels are too many numbers to be classes. `counts` has each one's rows."""
    cells = [cell for cell in counts if is_number(cell) or cell.casefold() not in NO_LABEL_MARKS]
    if not all(map(readings, cells)):
        return False
    fractions = [cell for cell in cells if re.search("[.,]|[eE]-", cell)]
    are_many = len(cells) > MOST_NUMBERS_AS_CLASSES
    if not fractions:
        return are_many and column.casefold() in ("score", "rating", "similarity")
    do_repeat = len(cells) <= max(2, sum(counts.values()) * 2 / 3)
    are_padded = any(re.match(r"0\d", cell) for cell in fractions)  # such as 008.45
    are_sections = all(re.fullmatch(r"[1-9]\d?\.([1-9]|1\d)", cell) for cell in cells)
    are_named = _NAME_OF_CLASSES.search(column)
    if are_padded or (do_repeat and (not are_many or are_sections or are_named)):
        return False
    may_be_codes = do_repeat and all(re.fullmatch(r"\d{3}(\.\d+)?", cell) for cell in cells)
    may_be_lists = all("," in cell and set(cell.split(",")) <= counts.keys() for cell in fractions)
    if may_be_codes or may_be_lists:
        raise UserError(
            f"{path} has {len(cells):,} different labels such as {listed(fractions[:3])}, which "
            "may be scores or classes. Give --problem_type=regression, or classification, or "
            "multi_label."
        )
    return True


def collect(
    rows: Iterable[tuple[Sequence[str], str]],
    label_case: str | None,
    path: str,
    is_multi: bool = False,
    refuses_lists: bool = False,
) -> tuple[str, ...]:
    """The labels of a training file, sorted, from each row's labels and place.

    With `refuses_lists`, a class that is plainly a list of classes is an error.
    """
    counts: Counter[str] = Counter()
    spellings: dict[str, list[str]] = {}
    first_places: dict[str, str] = {}
    combinations: dict[tuple[str, ...], str] = {}
    for names, place in rows:
        combinations.setdefault(tuple(names), place)
        for name in names:
            if name not in counts:
                same = spellings.setdefault(name if label_case == "keep" else _folded(name), [])
                if same and label_case is None:
                    raise _case_conflict(name, same[0], place)
                same.append(name)
                first_places[name] = place
                if name.casefold() in NO_LABEL_MARKS and not is_number(name):
                    console.warn(f"{place}: {name!r} is taken as a class, not as a missing label.")
                elif name in NO_LABEL_MARKS:
                    console.warn(
                        f"{place}: {name} is taken as a class, but may mean no label. "
                        "If so, take out those rows."
                    )
            counts[name] += 1
    labels = [max(sorted(same), key=counts.__getitem__) for same in spellings.values()]
    if is_multi and _is_multi_hot(combinations):
        longest = max(combinations, key=len)
        raise _multi_hot(longest, combinations[longest])
    if refuses_lists:
        _refuse_lists(labels, first_places)
    if compound := _find_compound(labels, first_places, is_multi):
        remedy = "name what separates them with --label_separator"
        console.warn(
            f"{first_places[compound]}: {quoted(compound)} is taken as one class. If it is several "
            f"labels, {remedy if is_multi else 'give --problem_type=multi_label'}."
        )

    if len(labels) > max(1000, counts.total() / 2):
        raise UserError(
            f"{path} has {len(labels):,} different labels among {counts.total():,}, such as "
            f"{listed(labels[:3])}. Check --label_column; for scores, give "
            "--problem_type=regression."
        )
    if all(map(is_number, labels)) and any("." in name or "," in name for name in labels):
        console.warn(
            f"{path}: the labels are taken as classes, though some are fractions. "
            "For scores, give --problem_type=regression."
        )
    if all(map(is_number, labels)):
        return tuple(sorted(labels, key=lambda name: (parse_score(name, path), name)))
    return tuple(sorted(labels, key=lambda name: (name.casefold(), name)))


def loose_parts(cell: str) -> list[str]:
    """The labels in a cell, if it is a list of them in any form."""
    parts = (part.strip(" '\"[]{}()") for part in re.split(f"[{_SEPARATORS}]", cell))
    return [part for part in parts if part]


def find_list(cells: Collection[str], heading: str, path: str) -> str | None:
    """A cell that shows a column's different cells to be lists of labels, and not classes."""
    printed = {cell: items for cell in cells if (items := parse_list(cell, path)) is not None}
    if printed and not all(map(_is_range, printed.values())):
        longest = max(printed, key=lambda cell: len(printed[cell]))
        if len(printed) == len(cells) or len(printed[longest]) > 1:
            return longest
    parts = {cell: loose_parts(cell) for cell in cells if cell not in printed}
    leading = {own[0] for own in parts.values() if own}
    alone = {own[0] for own in parts.values() if len(own) == 1}
    separated = [cell for cell in parts if len(parts[cell]) > 1]
    joined = [cell for cell in separated if alone.issuperset(parts[cell])]
    is_plural = heading.casefold() in ("labels", "tags")
    if all(map(readings, separated)):  # 1,5 may be a number
        endings = {parts[cell][-1] for cell in separated}
        if len(joined) < 0.9 * len(separated) or endings <= {"5"}:
            return None
        if not is_plural:
            raise UserError(
                f"{path} has labels such as {listed(joined[:3])}, which may be scores or classes. "
                "Give --problem_type=regression, or classification, or multi_label."
            )
    uses = Counter(part for own in parts.values() for part in set(own))
    shared = [cell for cell in separated if any(uses[part] > 1 for part in parts[cell])]
    if is_plural and 2 * len(shared) > len(separated):
        return shared[0]
    # In a name such as "Food, Drink" or "Billing|Refund", what follows the mark begins no cell.
    mixed = [cell for cell in separated if not leading.isdisjoint(parts[cell][1:])]
    is_plain = len(mixed) > 2 or len(joined) > 1 or any(", " not in cell for cell in joined)
    return mixed[0] if is_plain and 2 * len(mixed) > len(separated) else None


def _refuse_lists(labels: list[str], places: dict[str, str]) -> None:
    """Refuses printed lists, and classes with separators if most of those join other classes."""
    names = set(labels)
    printed = {label: parse_list(label, places[label]) or [] for label in labels}
    if all(map(_is_range, printed.values())):
        return
    lists = [label for label in labels if len(printed[label]) > 1]
    parts = {label: re.split(rf"\s*[{_SEPARATORS}]\s*", label) for label in labels}
    separated = [label for label in labels if len(parts[label]) > 1 and not is_number(label)]
    joined = [label for label in separated if names.issuperset(parts[label])]
    if 2 * len(joined) > len(separated):
        lists += joined
    if lists:
        raise UserError(
            f"{places[lists[0]]}: {quoted(lists[0])} looks like several labels. Give "
            "--problem_type=multi_label, or --problem_type=classification if it is one class."
        )


def _is_range(items: list[str]) -> bool:
    """Whether a list is a band of values, such as [18, 25]."""
    ends = [value for item in items for value in readings(item)[:1]]
    return len(items) == len(ends) == 2 and ends[0] < ends[1]


def _find_compound(labels: list[str], places: dict[str, str], is_multi: bool) -> str | None:
    """A label that seems to be a list of labels."""
    if _is_multi_hot([label] for label in labels):
        return labels[0]
    for label in labels:
        if parse_list(label, places[label]) is not None:
            return label
    names = {label.strip("[]{}()") for label in labels}
    for mark in _SEPARATORS + " /+&#:_-":
        parts = {
            label: {part.strip(" []{}()") for part in label.split(mark)} - {""} for label in labels
        }
        uses = Counter(part for own in parts.values() for part in own)
        for label, own in parts.items():
            # Names often share a word, but hardly ever what stands between their commas.
            is_shared = mark in _SEPARATORS and not is_multi and any(uses[p] > 1 for p in own)
            if len(own) > 1 and (is_shared or own <= names):
                return label
    return None


def _folded(label: str) -> str:
    """What labels share that were probably meant to be one: Good, good. and ｇｏｏｄ."""
    folded = label.translate(_FULL_WIDTH).casefold().rstrip(".,;: ")
    return re.sub(r"""^(['"])(.+)\1$""", r"\2", folded) or label


def _case_conflict(name: str, other: str, place: str) -> UserError:
    difference = "letter case" if name.casefold() == other.casefold() else "punctuation or form"
    return UserError(
        f"{place}: the label {quoted(name)} differs from {quoted(other)} only in {difference}. "
        "Give --label_case=ignore if they are one label, or --label_case=keep if they are two."
    )


class Matcher:
    """Finds a model's own spelling of a label."""

    def __init__(self, labels: Sequence[str], label_case: str | None) -> None:
        self._labels = tuple(labels)
        self._label_case = label_case
        self._exact = {tidy_label(label): label for label in labels}
        self._folded = {_folded(name): label for name, label in self._exact.items()}

    def __call__(self, name: str, place: str) -> str:
        if name in self._exact:
            return self._exact[name]
        close = self._folded.get(_folded(name))
        if close is not None and self._label_case == "ignore":
            return close
        if close is not None and self._label_case is None:
            raise _case_conflict(name, close, place)
        raise UserError(
            f"{place}: {quoted(name)} is not among the model's labels, {listed(self._labels)}. "
            "Mend the row, or train a model in a new --output_dir on a file that has this label."
        )
