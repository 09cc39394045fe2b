"""Opens a file of texts, which may be a table or simply hold a text a line."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from bertlib.data import delimited, table_files
from bertlib.data.delimited import Hints, is_column_number
from bertlib.data.labelled_text import Cell
from bertlib.data.table import Table
from bertlib.errors import UserError

_SAMPLE_LINES = 100
_ID = re.compile(r"(.*[ _#.-]|q|p|u|gu|uu|doc|pair)?ids?[ _]?\d?|docno")


def open_table(
    path: str, options: table_files.Options, given: Sequence[str], usual: Sequence[Sequence[str]]
) -> Table:
    """`given` are the columns that the user named, and `usual` the names that would do instead."""
    names = [name for name in given if not is_column_number(name)]
    numbers = list(map(int, given)) if not names else []
    hints = Hints([names] if names else usual, numbers)

    def open_text(path: str, read_lines: Callable[[], Iterator[str]], *_: object) -> Table:
        sample = list(itertools.islice(filter(str.strip, read_lines()), _SAMPLE_LINES)) or [""]
        has_header = options.header is None and any(_is_header(sample[0], each) for each in usual)
        tabs = {line.strip().count("\t") for line in sample}
        has_columns = options.delimiter != delimited.NO_DELIMITER and (
            table_files.extension(path) in (".csv", ".tsv")
            or bool(options.delimiter)
            or (len(tabs) == 1 and tabs != {0})
        )
        if has_columns or has_header or given or options.header:
            return table_files.Delimited(path, read_lines, options, hints)
        lines = table_files.Options(options.encoding, delimited.NO_DELIMITER, False, False)
        return table_files.Delimited(path, read_lines, lines, Hints((), [0]))

    return table_files.open_table(path, options, hints, open_text)


def _is_header(line: str, names: Sequence[str]) -> bool:
    """Prose may hold such words too, and a note may begin with a heading such as Contents."""
    cells = list(map(delimited.name_key, re.split("[\t,;]", line.replace('"', ""))))
    if len(cells) == 1:
        return cells == list(names) and cells[0] in ("text", "query")
    return set(names) <= set(cells) and all(cell.count(" ") < 2 for cell in cells)


def text_positions(
    table: Table, given: Sequence[str], usual: Sequence[Sequence[str]], flag: str
) -> list[int]:
    names = given or next((names for names in usual if all(map(table.has, names))), ())
    if not names and (table.width > 1 or table.names):
        raise UserError(
            f"{table.path}: which columns hold the texts? {table.describe_columns()} "
            f"Give --{flag} their names, or their numbers counted from 0. If each line is one "
            "text, give --delimiter=none."
        )
    table.text_columns = positions = [table.find(name.strip(), flag) for name in names or ["0"]]
    return positions


def is_id(name: str) -> bool:
    return bool(_ID.fullmatch(delimited.name_key(name)))


def as_text(cell: Cell, place: str) -> str:
    if isinstance(cell, list):
        raise UserError(f"{place}: a list stands where one text is needed. Give a string.")
    return cell or ""
