"""What every kind of table offers: rows of cells, and the columns that play a task's roles."""

import abc
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bertlib import console
from bertlib.data.delimited import is_column_number, name_key
from bertlib.data.labelled_text import Cell
from bertlib.errors import UserError, listed, quoted

TEXTS = "texts"
LABEL = "label"
ID = "id"


@dataclasses.dataclass(frozen=True)
class Role:
    """What a task wants from a table, and how the columns that hold it are found.

    Attributes:
        content: TEXTS, LABEL, ID, or other words for a message.
        usual: The usual names, the likeliest first. A list among them names several columns.
        flag: The flag with which users name the columns, if there is one.
        given: The names, or numbers from 0, that the flag gives. They win over the usual ones.
        is_required: If not, the table may lack the role, and "none" may be given for it.
        by_width: The role's columns in a table without a header, by that table's width.
    """

    content: str
    usual: Sequence[str | Sequence[str]] = ()
    flag: str | None = None
    given: Sequence[str] = ()
    is_required: bool = True
    by_width: Mapping[int, Sequence[int]] = dataclasses.field(default_factory=dict)

    @property
    def usual_sets(self) -> list[list[str]]:
        return [[names] if isinstance(names, str) else list(names) for names in self.usual]

    @property
    def choices(self) -> list[list[str]]:
        """The ways to name the columns, the best first."""
        return [[name.strip() for name in self.given]] if self.given else self.usual_sets


class Table(abc.ABC):
    """An open table. `table_files.read_table` gives one for any kind of file."""

    names: list[str]  # empty without a header
    width: int
    unit = "line"  # what the numbers of rows count
    # A reader that knows what the columns are for can tell more faults from sound rows.
    text_columns: Sequence[int] = ()
    label_columns: Sequence[int] = ()

    def __init__(self, path: str) -> None:
        self.path = path
        self.warned: set[str] = set()

    @abc.abstractmethod
    def rows(self, columns: Sequence[int]) -> Iterator[tuple[int, list[Cell]]]:
        """Each row's number, and its cells in the given columns. Can be called again."""

    def nested_rows(self, columns: Sequence[int]) -> Iterator[tuple[int, list[Any]]]:
        """As `rows`, but lists and objects may be nested, and texts keep their outer spaces."""
        return self.rows(columns)

    def texts(self, columns: Sequence[int]) -> Iterator[tuple[str, list[str]]]:
        """Each row's place, and its cells as strings. A list is refused, and a null is empty."""
        for number, cells in self.rows(columns):
            place = self.place(number)
            yield place, [as_text(cell, place) for cell in cells]

    def unstripped(self, column: int) -> dict[int, str]:
        """By row, cells whose outer spaces `nested_rows` has lost. Spans count those too."""
        return {}

    def columns(self, role: Role) -> list[int]:
        """The positions of a role's columns. There are none if an optional role is missing."""
        if not role.is_required and list(role.given) == ["none"] and not self.has("none"):
            return []
        if names := self.names_for(role):
            found = [self.find(name, role.flag) for name in names]
        elif not self.names and self.width in role.by_width:
            found = list(role.by_width[self.width])
        elif role.is_required:
            raise self._lacks(role)
        else:
            found = []
        if role.content == TEXTS:
            self.text_columns = found
        elif role.content == LABEL:
            self.label_columns = found
        return found

    def names_for(self, role: Role) -> list[str]:
        """The first of a role's choices that the header has, or else what must be there."""
        for names in role.choices:
            if all(map(self.has, names)):
                return names
        last = role.choices[-1] if role.choices else []
        return last if role.given or all(map(is_column_number, last)) else []

    def _lacks(self, role: Role) -> UserError:
        verb = "columns hold" if role.content == TEXTS else "column holds"
        if role.flag:
            remedy = f"Give --{role.flag} a name, or a number counted from 0."
        else:
            remedy = f"Give the table a header with {listed(role.choices[0])}."
        if role.flag and 1 in role.by_width:
            remedy += " If each line is one text, give --delimiter=none."
        return UserError(
            f"{self.path}: which {verb} the {role.content}? {self.describe_columns()} {remedy}"
        )

    def has(self, name: str) -> bool:
        return name_key(name) in map(name_key, self.names)

    def find(self, column: str, flag: str | None = None) -> int:
        """The position of a column that is given by its name or its number."""
        matches = [at for at, name in enumerate(self.names) if name_key(name) == name_key(column)]
        if len(matches) > 1:
            matches = [at for at in matches if self.names[at] == column] or matches
        if len(matches) > 1:
            remedy = f"Give --{flag} the number of the right one." if flag else "Rename one."
            raise UserError(
                f"{self.path}: columns {matches[0]} and {matches[1]} are both named "
                f"{quoted(column)}. {remedy}"
            )
        if matches:
            return matches[0]
        if is_column_number(column) and int(column) < self.width:
            return int(column)
        remedy = f"Give --{flag} a name, or a number counted from 0." if flag else "Add it."
        raise UserError(
            f"{self.path} has no column {quoted(column)}. {self.describe_columns()} {remedy}"
        )

    def headings(self, columns: Sequence[int]) -> list[str]:
        """The names of these columns, which are empty without a header."""
        return [self.names[at] if self.names else "" for at in columns]

    def place(self, number: int) -> str:
        """Where a row stands, for a message."""
        return f"{self.path}, {self.unit} {number}"

    def describe_columns(self) -> str:
        if self.names:
            return f"Its columns are {listed(self.names)}."
        return f"It has no header, and {counted(self.width, 'column')}."

    def warn_once(self, kind: str, message: str) -> None:
        """Rows are read several times, but each kind of fault is told once."""
        if kind not in self.warned:
            self.warned.add(kind)
            console.warn(message)


def as_text(cell: Cell, place: str) -> str:
    """A cell that must hold one text."""
    if isinstance(cell, list):
        raise UserError(f"{place}: a list stands where one text is needed. Give a string.")
    return cell or ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
