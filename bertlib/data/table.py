"""What every kind of table offers: named or numbered columns, and rows of cells."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any

from bertlib import console
from bertlib.data.delimited import is_column_number, name_key
from bertlib.errors import UserError, listed, quoted

Cell = str | list[str] | None  # only JSON and Parquet have lists and nulls

MISSING_EXTRA = '{} needs {}. In a checkout, run: pip install ".[tables]"'


class Table(abc.ABC):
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

    def unstripped(self, column: int) -> dict[int, str]:
        """By row, cells whose outer spaces `nested_rows` has lost. Spans count those too."""
        return {}

    def place(self, number: int) -> str:
        return f"{self.path}, {self.unit} {number}"

    def has(self, name: str) -> bool:
        return name_key(name) in map(name_key, self.names)

    def find(self, column: str, flag: str) -> int:
        """The position of a column that is given by its name or its number."""
        matches = [at for at, name in enumerate(self.names) if name_key(name) == name_key(column)]
        if len(matches) > 1:
            matches = [at for at in matches if self.names[at] == column] or matches
        if len(matches) > 1:
            raise UserError(
                f"{self.path}: columns {matches[0]} and {matches[1]} are both named "
                f"{quoted(column)}. Give --{flag} the number of the right one."
            )
        if matches:
            return matches[0]
        if is_column_number(column) and int(column) < self.width:
            return int(column)
        raise UserError(
            f"{self.path} has no column {quoted(column)}. {self.describe_columns()} "
            f"Give --{flag} a name, or a number counted from 0."
        )

    def describe_columns(self) -> str:
        if self.names:
            return f"Its columns are {listed(self.names)}."
        return f"It has no header, and {self.width} column{'s' * (self.width != 1)}."

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self.warned:
            self.warned.add(kind)
            console.warn(message)
