"""A user's table in TSV, CSV or JSON Lines: finds its form and header, and streams its rows."""

import abc
import dataclasses
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from bertlib import console
from bertlib.errors import UserError, listed, quoted
from bertlib.io import files, text_files
from bertlib.tables import delimited, sniffing
from bertlib.tables.delimited import Record, filled_width, name_key
from bertlib.tables.sniffing import Hints

Cell = str | list[str] | None  # only JSON has lists and nulls

_SAMPLE_LINES = 1000
_SAMPLE_CHARACTERS = 2_000_000
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user has settled. None means that the file is to show it."""

    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    quoting: bool | None = None


class Table(abc.ABC):
    names: list[str]  # empty without a header
    width: int

    def __init__(self, path: str, read_lines: Callable[[], Iterator[str]]) -> None:
        self.path, self._read_lines = path, read_lines
        self._warnings: set[str] = set()

    @abc.abstractmethod
    def rows(self, columns: Sequence[int]) -> Iterator[tuple[int, list[Cell]]]:
        """Each row's line number, and its cells in the given columns. Can be called again."""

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
        if sniffing.is_column_number(column) and int(column) < self.width:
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
        if kind not in self._warnings:
            self._warnings.add(kind)
            console.warn(message)


def open_table(path: str, options: Options, hints: Hints) -> Table:
    def stream() -> Iterator[str]:
        return text_files.read_lines(path, encoding=options.encoding, is_table=True)

    read_lines: Callable[[], Iterator[str]] = stream
    if not files.is_remote(path) and not os.path.isfile(path):
        read_lines = list(stream()).__iter__  # a pipe can be read only once

    sample, size = [], 0
    for line in itertools.islice(read_lines(), _SAMPLE_LINES):
        sample.append(line)
        if (size := size + len(line)) > _SAMPLE_CHARACTERS and len(sample) > 2:
            break
    first = next((line.strip() for line in sample if line.strip()), "")
    if not first:
        raise UserError(f"{path} is empty. Check that it is the right file.")
    extension = os.path.splitext(path.lower().removesuffix(".gz"))[1]
    is_named_json = extension in (".json", ".jsonl", ".ndjson") and any(
        line.lstrip().startswith(("{", "[")) for line in sample
    )
    if options.delimiter is None and (is_named_json or re.match(r'\{\s*"[^"]*"\s*:', first)):
        return _JsonLines(path, read_lines, sample)
    return _Delimited(path, read_lines, sample, options, hints, extension == ".csv")


class _Delimited(Table):
    def __init__(
        self,
        path: str,
        read_lines: Callable[[], Iterator[str]],
        sample: list[str],
        options: Options,
        hints: Hints,
        is_csv: bool,
    ) -> None:
        super().__init__(path, read_lines)
        start = sniffing.find(path, sample, hints, options.delimiter, options.header, is_csv)
        self._delimiter, self._first_line, self.names, self.width = start
        if self._first_line > 1 and any(line.strip() for line in sample[: self._first_line - 1]):
            console.say(f"{path}: skipped the title above line {self._first_line}.")
            if self.width == 1:
                console.warn("In a single column a title looks like rows. If so, give --noheader.")
        quoting = options.quoting
        if quoting is None and self._delimiter == "\t":
            quoting = delimited.tabs_use_quotes(self._records, self.width, path, is_csv)
        self._quote = None if quoting is False else '"'

    def _records(self, quote: str | None) -> Iterator[Record]:
        lines = itertools.islice(self._read_lines(), self._first_line - 1, None)
        return delimited.split(lines, self._delimiter, quote, self.path, self._first_line)

    def rows(self, columns: Sequence[int]) -> Iterator[tuple[int, list[Cell]]]:
        records = self._records(self._quote)
        is_a_text_a_line = self.width == 1 and not self.names
        empty_row = None  # those at the end are a spreadsheet's padding, and go unmentioned
        try:
            header = [cell.strip() for cell in next(records)[1]] if self.names else None
            for number, raw_cells in records:
                cells = [cell.strip() for cell in raw_cells]
                if not any(cells):
                    # In a single column, "" is how writers mark an empty cell.
                    is_marked = self.width == 1 and self._quote and raw_cells == [""]
                    if is_a_text_a_line or (
                        is_marked and self._delimiter != delimited.NO_DELIMITER
                    ):
                        yield number, ["" for _ in columns]
                    elif self.width == 1:
                        self.warn_once(
                            "blank",
                            f"{self.path}, line {number}: blank lines under a header are not rows.",
                        )
                    elif len(cells) >= self.width:
                        empty_row = empty_row or number
                    continue
                if empty_row:
                    self.warn_once(
                        "empty cells",
                        f"{self.path}, line {empty_row}: rows of only empty cells are skipped.",
                    )
                if len(cells) != self.width and not filled_width(cells) <= self.width < len(cells):
                    raise self._uneven(number, cells)
                if header and self.width > 1 and self._repeats(cells, header):
                    place = f"{self.path}, line {number}"
                    self.warn_once("header", f"{place} repeats the header, and is skipped.")
                    continue
                chosen: list[Any] = [cells[column] for column in columns]
                if "\n" in "".join(chosen):
                    self._check_joined_lines(number, cells)
                yield number, chosen
        except delimited.QuoteError as error:
            raise UserError(
                f"{error} If quotes are ordinary characters in this file, give --quoting=none."
            ) from error

    @staticmethod
    def _repeats(cells: list[str], header: list[str]) -> bool:
        return cells[1:] == header[1:] and cells[0].lstrip("\ufeff").strip('"') == header[0]

    def _check_joined_lines(self, number: int, cells: list[str]) -> None:
        lines = self._delimiter.join(cells).split("\n")
        if all(line.count(self._delimiter) == self.width - 1 for line in lines) and self.width > 1:
            self.warn_once(
                "joined",
                f"{self.path}, line {number}: quotes join {len(lines)} lines into one row, though "
                "each looks like a row itself. If they are rows, give --quoting=none.",
            )

    def _uneven(self, number: int, cells: list[str]) -> UserError:
        name = next(
            (name for name, mark in delimited.DELIMITERS.items() if mark == self._delimiter),
            repr(self._delimiter),
        )
        remedy = (
            f"Put quotes around a text that holds a {name}"
            if len(cells) > self.width
            else f"Look for a missing {name}, or a line break in a text without quotes"
        )
        return UserError(
            f"{self.path}, line {number}: the row has {len(cells)} cell{'s' * (len(cells) > 1)}, "
            f"but the table has {self.width} column{'s' * (self.width > 1)}. {remedy}. "
            "If the file has another form, give --delimiter or --quoting."
        )


class _Object(list[tuple[str, Any]]):
    """A JSON object's pairs, in which a repeated key still shows."""


class _JsonLines(Table):
    # Numbers stay as they are written, like those in any other table.
    _decode = json.JSONDecoder(
        object_pairs_hook=_Object, parse_float=str, parse_int=str, parse_constant=str
    ).decode

    def __init__(
        self, path: str, read_lines: Callable[[], Iterator[str]], sample: list[str]
    ) -> None:
        super().__init__(path, read_lines)
        names: dict[str, str] = {}
        for _, pairs in self._objects(iter(sample)):
            for name, _ in pairs:
                names.setdefault(name_key(name), name)
        self.names, self.width = list(names.values()), len(names)

    def _objects(self, lines: Iterator[str]) -> Iterator[tuple[int, _Object]]:
        for number, line in enumerate(lines, 1):
            if not (line := line.lstrip("\ufeff")).strip():
                continue
            try:
                value = _JsonLines._decode(line)
                fault = "" if isinstance(value, _Object) else "this is not a JSON object"
            except json.JSONDecodeError as error:
                fault = f"this is not valid JSON ({error.msg}, column {error.colno})"
            except RecursionError:
                fault = "this JSON is nested too deeply"
            if fault:
                if number == 1 and line.lstrip().startswith("["):
                    fault = "this is a JSON array, not JSON Lines"
                raise UserError(
                    f"{self.path}, line {number}: {fault}. Write one whole object in each line, "
                    'like {"text": "...", "label": "..."}.'
                )
            yield number, value

    def rows(self, columns: Sequence[int]) -> Iterator[tuple[int, list[Cell]]]:
        keys = [name_key(self.names[column]) for column in columns]
        for number, pairs in self._objects(self._read_lines()):
            place = f"{self.path}, line {number}"
            found = [(name_key(name), value) for name, value in pairs]
            cells: list[Cell] = []
            for key in keys:
                values = [value for name, value in found if name == key]
                if len(values) > 1:
                    raise UserError(f"{place}: the key {quoted(key)} is there twice. Remove one.")
                value = values[0] if values else None
                if type(value) is list:
                    cells.append([self._as_text(item, key, place) for item in value])
                else:
                    cells.append(None if value is None else self._as_text(value, key, place))
            yield number, cells

    def _as_text(self, value: Any, key: str, place: str) -> str:
        if isinstance(value, bool):
            return json.dumps(value)
        if not isinstance(value, str):
            raise UserError(f"{place}: {quoted(key)} has a nested value. Give it a plain one.")
        if not value.isascii() and _SURROGATE.search(value):
            self.warn_once("half", f"{place}: half of a surrogate pair is read as U+FFFD.")
            value = _SURROGATE.sub("\ufffd", value)
        return value.strip()
