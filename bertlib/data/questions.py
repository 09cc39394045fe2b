"""Questions with several choices in a user's table: their columns, and which choice is right."""

import collections
import dataclasses
import re
import string
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from bertlib import console
from bertlib.data import table_files
from bertlib.data.delimited import loose_key
from bertlib.data.labelled_text import NO_LABEL_MARKS, parse_list, tidy_label
from bertlib.data.table import LABEL, TEXTS, JsonLines, JsonRow, Role, Table, counted
from bertlib.errors import UserError, listed, quoted

MOST_CHOICES = 1000
COLUMNS_HELP = "For multiple choice, the choices' columns in order, or one that holds lists."

_SWAG = ["sent1", "sent2"]  # the second is the start of each ending
_QUESTION_NAMES = ("question", "prompt", "stem", "query", "goal", "質問", "問題", "问题")
_PASSAGE_NAMES = (
    "context",
    "passage",
    "article",
    "paragraph",
    "premise",
    "sentence",
    "ctx",
    "text",
)
_USUAL_TEXTS = (
    _SWAG,
    # A question goes before its passage, since a text that is too long loses its end.
    *(["question", name] for name in _PASSAGE_NAMES),
    *_QUESTION_NAMES,
    *_PASSAGE_NAMES,
)
_LABEL_NAMES = (
    "label", "answer", "answer_key", "answer_index", "answer_idx", "correct", "correct_answer",
    "correct_choice", "correct_option", "right", "right_answer", "gold", "solution", "正解", "答案",
)  # fmt: skip
_LIST_NAMES = ("choices", "options", "endings", "candidates", "alternatives", "answers")
# As R, Excel and pandas write an empty cell. "Na", "NaN" and "None" may be real choices.
_EMPTY_CELLS = ("NA", "#N/A", "<NA>", "nan")
_EMPTY_ITEMS = ("None", "null", "NaN")  # without quotes, in a printed list
_CHOICE_NAME = re.compile(
    r"(choice|option|ending|candidate|alternative|answer|ans|opt|op|sol|選択肢|选项|(?=\D))"
    r"([0-9]{1,4}|[a-z])"
)


class Question(NamedTuple):
    text: str
    choices: tuple[str, ...]  # an empty one is absent, and only keeps the others in their places
    place: str
    answer: int | None = None  # the position of the right choice


def require_choices(choices: Sequence[str], place: str) -> None:
    """Refuses a question that leaves nothing to choose, or far too much."""
    count = sum(bool(choice.strip()) for choice in choices)
    if count < 2 or len(choices) > MOST_CHOICES:
        found = counted(count if count < 2 else len(choices), "choice")
        raise UserError(f"{place}: the question has {found}. Give it from 2 to {MOST_CHOICES:,}.")


@dataclasses.dataclass(frozen=True)
class Wanted:
    """The columns that flags name, and the `record` of the table that a model was trained on."""

    texts: Sequence[str] = ()
    choices: Sequence[str] = ()
    label: Sequence[str] = ()
    trained: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def text_role(self) -> Role:
        return self._role(TEXTS, "text_names", _USUAL_TEXTS, "text_columns", self.texts)

    @property
    def label_role(self) -> Role:
        return self._role(LABEL, "label_names", _LABEL_NAMES, "label_column", self.label)

    def _role(
        self, content: str, key: str, usual: Sequence, flag: str, given: Sequence[str]
    ) -> Role:
        trained = self.trained.get(key)
        return Role(content, [trained, *usual] if trained else usual, flag, given)


def open_table(
    path: str, options: table_files.Options, wanted: Wanted, has_labels: bool
) -> "QuestionTable":
    """Opens a table of any kind, and finds its columns."""
    roles = [wanted.text_role]
    if wanted.choices:
        roles.append(Role("choices", given=wanted.choices))
    if has_labels and wanted.label:
        roles.append(wanted.label_role)
    table = table_files.read_table(path, options, roles)
    if isinstance(table, JsonLines):  # a late row may have more choices than any before it
        table.find_names(None)
    return QuestionTable(table, wanted, has_labels)


class _Row(NamedTuple):
    question: Question
    texts: list[str]  # of the choices, as the table has them
    names: list[str]  # their columns' headings, or their keys
    label: str


class QuestionTable:
    """A table with a question in each row. The choices have a column each, or one of lists."""

    def __init__(self, table: Table, wanted: Wanted, has_labels: bool = False) -> None:
        if len(wanted.texts) > 2:
            raise UserError(
                f"--text_columns names {listed(wanted.texts)}. Give it the question's one or two "
                "columns, and give those of the choices to --choice_columns."
            )
        self.table = table
        self.texts = table.columns(wanted.text_role)
        self.labels = table.columns(wanted.label_role) if has_labels else []
        self.label_form: str | None = None  # once `answered` has told it
        self._trained = wanted.trained
        named = self._named_choices(wanted)
        self._are_choices_named = bool(named)
        self.choices = [table.find(name, "choice_columns") for name in named]
        if not named:
            self.choices = self._usual_choices()
        self._used = self.texts + self.choices + self.labels
        if not wanted.texts and self._names(self.texts) != self._trained.get("text_names"):
            self._require_whole_question()
            self._warn_of_unread_text()
        if not wanted.choices:
            self._require_all_choices()
        is_as_trained = self._names(self.labels) == self._trained.get("label_names")
        if has_labels and not (wanted.label or is_as_trained):
            self._require_one_label()
        if len(set(self._used)) < len(self._used):
            raise UserError(
                f"{table.path}: one column is named twice. Check --text_columns, --choice_columns "
                "and --label_column."
            )

    def _unused(self, usual: Sequence[str]) -> list[str]:
        """The headings of the columns that are not read, though they have one of these names."""
        keys = set(map(loose_key, usual))
        names = enumerate(self.table.names)
        return [name for at, name in names if at not in self._used and loose_key(name) in keys]

    def _unread(self) -> dict[str, str]:
        """By their loose keys, the headings of unread columns that hold neither ids nor labels."""
        labels = set(map(loose_key, [*_LABEL_NAMES, *self._trained.get("label_names", ())]))
        names = [name for at, name in enumerate(self.table.names) if at not in self._used]
        keys = {loose_key(unicodedata.normalize("NFKC", name)): name for name in names if name}
        return {k: name for k, name in keys.items() if k not in labels and not k.endswith("id")}

    def _require_whole_question(self) -> None:
        unread = self._unread()
        if len(self.texts) >= len(self._trained.get("text_names", ())):
            if loose_key(self._names(self.texts)[0]) not in _PASSAGE_NAMES:
                return
            unread = {k: v for k, v in unread.items() if any(n in k for n in _QUESTION_NAMES)}
        if unread:
            raise UserError(
                f"{self.table.path}: is {listed(list(unread.values()))} part of the question, "
                f"beside {listed(self._names(self.texts))}? Give --text_columns the question's "
                "column, and then any passage's."
            )

    def _require_all_choices(self) -> None:
        """Refuses a column that is named as one more of the choices, but would not be read."""
        last = loose_key(unicodedata.normalize("NFKC", self._names(self.choices)[-1]))
        match = _CHOICE_NAME.fullmatch(last)
        if not match or len(self.choices) == 1:
            return
        stem, mark = match.groups()
        following = chr(ord(mark) + 1) + r"\b"
        if mark.isdigit():
            following = rf"{int(mark) + 1}(?!\d)"
        for key, name in self._unread().items():
            if key == stem or re.match(stem + following, key):
                raise UserError(
                    f"{self.table.path}: is {quoted(name)} a choice too, beside "
                    f"{listed(self._names(self.choices))}? Name all of them in --choice_columns."
                )

    def _warn_of_unread_text(self) -> None:
        unread = self._unused([*_QUESTION_NAMES, *_PASSAGE_NAMES])
        if unread and not isinstance(self.table, JsonRow):
            console.warn(
                f"{self.table.path}: {listed(unread)} is not read. If it is part of the question, "
                "give both columns to --text_columns."
            )

    def _require_one_label(self) -> None:
        if others := self._unused(_LABEL_NAMES):
            raise UserError(
                f"{self.table.path}: each of {listed(self._names(self.labels) + others)} could "
                "hold the right choice. Give one as --label_column."
            )

    def _named_choices(self, wanted: Wanted) -> list[str]:
        names = [name.strip() for name in wanted.choices]
        may_have_fewer = isinstance(self.table, JsonRow)
        if not names and self._trained.get("are_choices_named"):
            names = list(self._trained["choice_names"])
            may_have_fewer = True
        while may_have_fewer and names and not self.table.has(names[-1]):
            names.pop()
        return names or list(wanted.choices)

    def _usual_choices(self) -> list[int]:
        table = self.table
        found = usual_choice_columns(table, self.texts + self.labels)
        if len(found) == 1:
            return found[0]
        raise UserError(
            f"{table.path}: which columns hold the choices? {table.describe_columns()} Give "
            "--choice_columns their names in order, or the name of one that holds lists."
        )

    def record(self) -> dict[str, Any]:
        """What a later command needs, to read a table like this one."""
        if not self.table.names:
            return {}
        return {
            "text_names": self._names(self.texts),
            "choice_names": self._names(self.choices),
            "are_choices_named": self._are_choices_named,
            "label_names": self._names(self.labels),
            "label_form": self.label_form,
        }

    def _names(self, columns: list[int]) -> list[str]:
        return self.table.headings(columns)

    def questions(self) -> Iterator[Question]:
        """Each row, without its answer."""
        return (row.question for row in self._rows())

    def _rows(self) -> Iterator[_Row]:
        table = self.table
        is_swag = list(map(loose_key, self._names(self.texts))) == _SWAG
        for number, cells in table.nested_rows(self._used):
            place = table.place(number)
            by_column = dict(zip(self._used, cells, strict=True))
            parts = [_text(by_column[at], place) for at in self.texts]
            if len(self.choices) == 1:
                names, items = _listed_choices(by_column[self.choices[0]], place)
            else:
                names = self._names(self.choices)
                items = [by_column[at] for at in self.choices]
            texts = [_text(item, place) for item in items]
            texts = ["" if text in _EMPTY_CELLS else text for text in texts]
            if self.labels or any(parts + texts):  # a blank row gets an empty answer
                require_choices(texts, place)
            start = parts.pop() if is_swag else ""
            choices = tuple(f"{start} {text}".lstrip() if text else "" for text in texts)
            question = Question(" ".join(filter(None, parts)), choices, place)
            if not question.text:
                table.warn_once("no question", f"{place}: the question is empty.")
            label = _text(by_column[self.labels[0]], place) if self.labels else ""
            yield _Row(question, texts, names, tidy_label(label))

    def answered(self, skips_unlabelled: bool = False) -> list[Question]:
        """Each row with its answer. One form of label must fit all rows, and leave no doubt."""
        rows = []
        for row in self._rows():
            is_empty = not row.label or row.label.casefold() in NO_LABEL_MARKS
            if not is_empty or _by_text(row) is not None:
                rows.append(row)
            elif skips_unlabelled:
                message = f"{row.question.place}: rows without a label are left out."
                self.table.warn_once("no label", message)
            else:
                raise UserError(
                    f"{row.question.place}: the label is empty, or a mark such as -1. Fill it in, "
                    "or give --empty_labels=skip to leave out such rows."
                )
        if not rows:
            raise UserError(f"{self.table.path} has no examples. Check that it is the right file.")
        if not any(row.question.text for row in rows):
            raise UserError(f"{self.table.path}: all questions are empty. Check --text_columns.")
        self.label_form, answers = self._read_labels(rows)
        return [row.question._replace(answer=at) for row, at in zip(rows, answers, strict=True)]

    def _read_labels(self, rows: list[_Row]) -> tuple[str, list[int | None]]:
        readings = {form: list(map(read, rows)) for form, read in _LABEL_FORMS.items()}
        names = self._names(self.choices)
        trained_form = self._trained.get("label_form")
        alike = {_FROM_0, _FROM_1, _TEXT}  # which numbers could each be
        if names == self._trained.get("choice_names") and trained_form in alike:
            for form in alike - {trained_form}:
                del readings[form]
        fitting = [form for form, answers in readings.items() if None not in answers]
        if not fitting:
            raise _unreadable(rows, readings)
        if _NAME in fitting:  # a choice's own name counts for more than its position
            fitting = [form for form in fitting if form in (_NAME, _TEXT)]
        # Columns that count from 1 tell nothing: COPA has choice1 and choice2, and labels from 0.
        if _FROM_0 in fitting and re.fullmatch(r"\D*0", names[0]):
            fitting = [form for form in fitting if form != _FROM_1]

        first, *others = fitting
        for other in others:
            for row, own, theirs in zip(rows, readings[first], readings[other], strict=True):
                if row.texts[own or 0] != row.texts[theirs or 0]:
                    raise UserError(
                        f"{row.question.place}: the label {quoted(row.label)} could be {first} or "
                        f"{other}, and no row shows which. Write the labels in a form that leaves "
                        "no doubt, such as letters, or the names of the choices' columns."
                    )
        return first, readings[first]


def usual_choice_columns(table: Table, taken: Sequence[int] = ()) -> list[list[int]]:
    """Each run of columns like choice0, choice1 or A, B, C, and each one with a name for lists."""
    found = []
    runs = collections.defaultdict(list)
    for column, name in enumerate(table.names):
        if column in taken:
            continue
        key = loose_key(unicodedata.normalize("NFKC", name))
        if key in _LIST_NAMES:
            found.append([column])
        elif match := _CHOICE_NAME.fullmatch(key):
            stem, mark = match.groups()
            number = int(mark) if mark.isdigit() else string.ascii_lowercase.index(mark) + 1
            runs[stem, mark.isdigit()].append((number, column))
    for run in map(sorted, runs.values()):
        numbers = [number for number, _ in run]
        is_unbroken = numbers == list(range(numbers[0], numbers[0] + len(run)))
        if len(run) > 1 and numbers[0] <= 1 and is_unbroken:
            found.append([column for _, column in run])
    return found


def _text(cell: Any, place: str) -> str:
    if isinstance(cell, list | dict):
        raise UserError(f"{place}: a list or an object stands where one text is needed.")
    return (cell or "").strip()


def _listed_choices(cell: Any, place: str) -> tuple[list[str], list[Any]]:
    """The names of the choices in one cell, if they have any, and the choices."""
    parsed: Any = cell
    if isinstance(cell, str) and (parsed := parse_list(cell.strip(), place)):
        bare = [mark for mark in _EMPTY_ITEMS if not re.search(f"['\"]{mark}['\"]", cell)]
        parsed = ["" if item in bare else item for item in parsed]
    match parsed:
        case None if not cell:
            return [], []
        case {"label": list(names), "text": list(texts)} if len(names) == len(texts):
            return list(map(str, names)), texts
        case dict(by_name):
            return list(by_name), list(by_name.values())
        case list(items) if all(isinstance(item, dict) and "text" in item for item in items):
            return [str(item.get("label", "")) for item in items], [item["text"] for item in items]
        case list(items):
            return [], items
    raise UserError(
        f'{place}: the choices are no list. Write them like ["a cat", "a dog"], or give each a '
        "column, and name those in --choice_columns."
    )


# The forms of a label. Each gives the position of the choice that it means, if there is one.


def _plain(row: _Row) -> str:
    """The label, without the marks of "(B)" or "2." around it."""
    return unicodedata.normalize("NFKC", row.label).casefold().lstrip("([").rstrip(").]")


def _if_present(row: _Row, position: int) -> int | None:
    return position if 0 <= position < len(row.texts) and row.texts[position] else None


def _by_number(row: _Row, first: int) -> int | None:
    label = _plain(row)
    return _if_present(row, int(label) - first) if re.fullmatch("[0-9]{1,4}", label) else None


def _by_letter(row: _Row) -> int | None:
    label = _plain(row)
    return _if_present(row, string.ascii_lowercase.find(label)) if len(label) == 1 else None


def _by_name(row: _Row) -> int | None:
    keys = list(map(loose_key, row.names))
    key = loose_key(row.label)
    return _if_present(row, keys.index(key)) if keys.count(key) == 1 else None


def _by_text(row: _Row) -> int | None:
    texts = list(map(tidy_label, row.texts))
    alike = {text for text in texts if text.casefold() == row.label.casefold()}
    label = alike.pop() if len(alike) == 1 else row.label
    return texts.index(label) if label and label in texts else None


_FROM_0 = "a number from 0"
_FROM_1 = "a number from 1"
_NAME = "a choice's name"
_TEXT = "a choice's text"
_LABEL_FORMS: dict[str, Callable[[_Row], int | None]] = {
    _FROM_0: lambda row: _by_number(row, 0),
    _FROM_1: lambda row: _by_number(row, 1),
    "a letter": _by_letter,
    _NAME: _by_name,
    _TEXT: _by_text,
}


def _unreadable(rows: list[_Row], readings: Mapping[str, list[int | None]]) -> UserError:
    """Names the first row that does not fit the form which most rows have."""
    form = min(readings, key=lambda form: readings[form].count(None))
    row = rows[readings[form].index(None)]
    choices = counted(sum(map(bool, row.texts)), "choice")
    finding = f"{row.question.place}: the label {quoted(row.label)} is none of the row's {choices}"
    if readings[form].count(None) < len(rows):
        return UserError(f"{finding}, if it is {form}, as in other rows. Correct it.")
    return UserError(
        f"{finding}. Write the right one as a number, a letter or its text, or check "
        "--label_column."
    )
