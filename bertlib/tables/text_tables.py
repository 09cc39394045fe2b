"""Opens a file of texts, which may be a table or simply hold a text a line."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from bertlib.errors import UserError
from bertlib.tables import delimited, table_files
from bertlib.tables.sniffing import Hints, is_column_number
from bertlib.tables.table import Cell, Table

_LINES = {"delimiter": delimited.NO_DELIMITER, "header": False, "quoting": False}


def open_table(
    path: str, options: table_files.Options, given: Sequence[str], usual: Sequence[Sequence[str]]
) -> Table:
    """`given` are the columns that the user named, and `usual` the names that would do instead."""
    names = [name for name in given if not is_column_number(name)]
    numbers = list(map(int, given)) if not names else []
    hints = Hints([names] if names else usual, numbers)

    def open_text(path: str, read_lines: Callable[[], Iterator[str]], *_: object) -> Table:
        first = next(filter(str.strip, read_lines()), "")
        is_table = (
            table_files.extension(path) in (".csv", ".tsv")
            or bool(given or options.delimiter or options.header)
            or any(_is_header(first, each) for each in usual if options.header is None)
        )
        own = options if is_table else dataclasses.replace(options, **_LINES)  # type: ignore
        return table_files.Delimited(path, read_lines, own, hints if is_table else Hints((), [0]))

    return table_files.open_table(path, options, hints, open_text)


def _is_header(line: str, names: Sequence[str]) -> bool:
    rows = (line.replace('"', "").split(mark) for mark in "\t,;")
    return any(set(names) <= set(map(delimited.name_key, cells)) for cells in rows)


def text_positions(
    table: Table, given: Sequence[str], usual: Sequence[Sequence[str]], flag: str
) -> list[int]:
    names = given or next((names for names in usual if all(map(table.has, names))), None)
    if names is None and (table.width > 1 or table.names):
        hint = " If the first line is a text, give --noheader." * (table.width == 1)
        raise UserError(
            f"{table.path}: which columns hold the texts? {table.describe_columns()} "
            f"Give --{flag} their names, or their numbers counted from 0.{hint}"
        )
    table.text_columns = positions = [table.find(name.strip(), flag) for name in names or ["0"]]
    return positions


def as_text(cell: Cell, place: str) -> str:
    if isinstance(cell, list):
        raise UserError(f"{place}: a list stands where one text is needed. Give a string.")
    return cell or ""
