"""Writes a user's rows back with further columns, as CSV, TSV, Excel, Parquet or JSON Lines."""

import codecs
import datetime
import decimal
import itertools
import json
import math
import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO

from bertlib import console
from bertlib.data import files, output_files
from bertlib.data.labelled_text import is_number
from bertlib.data.table import Formatted, Parquet, Table
from bertlib.errors import UserError, quoted, require_extra

if TYPE_CHECKING:
    import pyarrow

CSV, TSV, EXCEL, PARQUET, JSON_LINES = ENDINGS = ".csv", ".tsv", ".xlsx", ".parquet", ".jsonl"

Cells = dict[str, Any]  # a row, by the keys of its columns

# What a sheet of Excel holds.
_MOST_ROWS = 1_048_576
_MOST_COLUMNS = 16_384
_MOST_CHARACTERS = 32_767
_MOST_DIGITS = 15
_FIRST_YEAR = 1900
# Characters that XML forbids, and an underscore that Excel would take for the start of an escape.
_NEEDS_ESCAPE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_FORMULA_STARTS = ("=", "+", "-", "@")
_OTHER_FORMATS = "Give an --output_file that ends in .csv or .parquet."


def ending(path: str) -> str:
    return os.path.splitext(path.lower())[1]


def require_writable(path: str) -> None:
    """Refuses, before any work is done, a table that could not be written afterwards."""
    if ending(path) not in ENDINGS:
        raise UserError(f"--output_file is {path}. Let it end in one of {', '.join(ENDINGS)}.")
    if module := {EXCEL: "openpyxl", PARQUET: "pyarrow"}.get(ending(path)):
        require_extra(f"--output_file={path}", "tables", module)
    if files.is_dir(path):
        raise UserError(f"--output_file: {path} is a folder. Give the path of a file to write.")
    if files.is_remote(path) or (os.path.exists(path) and not os.path.isfile(path)):
        return  # a bucket or a pipe
    folder = os.path.dirname(os.path.realpath(path))
    while not os.path.exists(folder):  # the rest will be made
        folder = os.path.dirname(folder)
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK | os.X_OK):
        raise UserError(f"--output_file: nothing can be written in {folder}. Choose another path.")


def free_name(name: str, taken: Container[str]) -> str:
    """The name itself, or else the first of name_2, name_3 and so on that is not taken."""
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def column_keys(table: Table) -> list[str]:
    """A name of its own for each column, also where headings are missing, empty or repeated."""
    texts = dict(zip(table.text_columns, ("text", "text_b"), strict=False))
    keys: list[str] = []
    taken = set(table.names)
    seen = set()
    for at, name in enumerate(table.headings(range(table.width))):
        key = name
        if not name or name in seen:
            key = free_name(name or texts.get(at, f"column_{at}"), taken)
        keys.append(key)
        taken.add(key)
        seen.add(name)
    return keys


def own_rows(table: Table) -> Iterator[tuple[str, Cells]]:
    """Each row's place and cells. That includes empty rows, which are no examples."""
    keys = column_keys(table)
    for number, row in table.own_rows():
        cells = row if isinstance(row, dict) else dict(zip(keys, row, strict=True))
        yield table.place(number), cells


class TableOutput:
    """A user's rows, which wait for their new columns. It refuses those that do not fit the format.

    `rows` are by their place. `source` is the table that they are from, if there is one.
    """

    def __init__(self, path: str, rows: Mapping[str, Cells], source: Table | None) -> None:
        self._path = path
        self._rows = list(rows.values())
        self._source = source
        names = dict(zip(column_keys(source), source.names, strict=False)) if source else {}
        keys = dict.fromkeys(key for row in self._rows for key in row) or names
        self._headings = {key: names.get(key, key) for key in keys}
        if ending(path) == EXCEL:
            self._require_fit(rows)

    def _require_fit(self, rows: Mapping[str, Cells]) -> None:
        if len(rows) >= _MOST_ROWS:
            raise UserError(
                f"The input has {len(rows):,} rows, but Excel holds {_MOST_ROWS - 1:,} under a "
                f"header. {_OTHER_FORMATS}"
            )
        for place, cells in rows.items():
            for key, value in cells.items():
                if isinstance(value, str | bytes | list | dict):
                    _sheet_text(value, f"{place}: the cell under {quoted(key)}")
        if len(self._headings) > _MOST_COLUMNS - 8:  # which leaves room for the answers
            raise UserError(f"The input has too many columns for Excel. {_OTHER_FORMATS}")

    def write(self, columns: Mapping[str, Sequence[Any]]) -> None:
        """Writes the rows with these columns after their own. None is an empty cell."""
        added: dict[str, Sequence[Any]] = {}
        for name, values in columns.items():
            key = free_name(name, {*self._headings, *added})
            added[key] = values
            if key != name:
                console.say(f"The input has a column {name!r}, so the new one is {key!r}.")
        header = [*self._headings.values(), *added]
        lines = (
            [*map(row.get, self._headings), *new]
            for row, *new in zip(self._rows, *added.values(), strict=True)
        )
        kind = ending(self._path)
        with output_files.open_output(self._path) as file:
            if kind == PARQUET:
                self._write_parquet(file, added)
            elif kind == EXCEL:
                _write_sheet(file, itertools.chain([header], lines))
            else:
                delimiter = "," if kind == CSV else "\t"
                _write_delimited(file, itertools.chain([header], lines), delimiter)

    def _write_parquet(self, file: BinaryIO, added: Mapping[str, Sequence[Any]]) -> None:
        import pyarrow.parquet

        if isinstance(self._source, Parquet):  # whose exact types and notes stay
            table = self._source.as_arrow()
            for key, values in added.items():
                table = table.append_column(key, _arrow_array(values))
        else:
            columns = {key: [row.get(key) for row in self._rows] for key in self._headings}
            table = pyarrow.table(
                {as_text(key): _arrow_array(values) for key, values in {**columns, **added}.items()}
            )
        pyarrow.parquet.write_table(table, file)


def as_json(value: Any) -> Any:
    """A cell in JSON's types. What JSON lacks, such as a date, becomes text."""
    if isinstance(value, Formatted):
        return as_json(value.value)
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return value if value is None or isinstance(value, str | int | float) else str(value)


def as_text(value: Any) -> str:
    """A cell as text. Lists and objects are written in JSON."""
    if (
        isinstance(value, Formatted)
        and type(value.value) is int
        and set(value.number_format) == {"0"}
    ):
        return str(value.value).zfill(len(value.number_format))  # as Excel keeps postal codes
    value = as_json(value)
    if not isinstance(value, str):
        value = "" if value is None else json.dumps(value, ensure_ascii=False)
    return value.encode(errors="backslashreplace").decode()  # JSON may hold half a surrogate pair


def delimited_cell(cell: str, delimiter: str = "\t") -> str:
    """A cell that a spreadsheet will neither run as a formula nor split."""
    if cell.lstrip().startswith(_FORMULA_STARTS) and not is_number(cell):
        cell = f"'{cell}"
    if any(mark in cell for mark in f'"\t\r\n{delimiter}'):
        cell = '"' + cell.replace('"', '""') + '"'
    return cell


def _write_delimited(file: BinaryIO, lines: Iterable[Sequence[Any]], delimiter: str) -> None:
    file.write(codecs.BOM_UTF8)  # without it, Excel would take the texts for another encoding
    for line in lines:
        cells = (delimited_cell(as_text(value), delimiter) for value in line)
        file.write(f"{delimiter.join(cells)}\n".encode())


def _write_sheet(file: BinaryIO, lines: Iterable[Sequence[Any]]) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Sheet1")
    sheet.freeze_panes = "A2"

    def cell_for(value: Any, row: int) -> Any:
        if isinstance(value, Formatted):
            cell = WriteOnlyCell(sheet, value.value)
            cell.number_format = value.number_format
            return cell
        if _has_type_in_excel(value):
            return value
        if not (text := _sheet_text(value, f"A cell in row {row:,} of the output")):
            return None
        cell = WriteOnlyCell(sheet, text)
        cell.data_type = "s"  # openpyxl takes =1+1 for a formula, and #N/A for an error
        if not text[0].isalpha():
            cell.number_format = "@"  # so that it stays text when it is edited
        return cell

    try:
        for row, line in enumerate(lines, 1):
            sheet.append([cell_for(value, row) for value in line])
    finally:
        sheet.close()
    book.save(file)


def _has_type_in_excel(value: Any) -> bool:
    """Whether Excel has a number, a truth value or a time that holds this without a loss."""
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, int | decimal.Decimal):
        return len(decimal.Decimal(value).as_tuple().digits) <= _MOST_DIGITS
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        has_zone = getattr(value, "tzinfo", None) is not None
        return not has_zone and getattr(value, "year", _FIRST_YEAR) >= _FIRST_YEAR
    return False


def _sheet_text(value: Any, cell_name: str) -> str:
    """A cell's text as a workbook stores it. openpyxl would cut one that is too long."""
    text = _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", as_text(value))
    if len(text.encode("utf-16-le")) > 2 * _MOST_CHARACTERS:
        raise UserError(
            f"{cell_name} is longer than the {_MOST_CHARACTERS:,} characters that Excel holds. "
            f"{_OTHER_FORMATS}"
        )
    return text


def _arrow_array(values: Sequence[Any]) -> "pyarrow.Array":
    """A column in the one type that its cells have, or else as text."""
    import pyarrow

    plain = [value.value if isinstance(value, Formatted) else value for value in values]
    types = {type(value) for value in plain if value is not None}
    if len(types) == 1 or types == {int, float}:  # pyarrow would make a date of a number
        try:
            array = pyarrow.array(plain)
        except (pyarrow.ArrowException, OverflowError, UnicodeError):
            pass
        else:
            if "struct<>" not in str(array.type):  # Parquet cannot store an object without keys
                return array
    texts = [None if value is None else as_text(value) for value in values]
    return pyarrow.array(texts, pyarrow.string())
