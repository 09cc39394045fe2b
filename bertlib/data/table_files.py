"""The one reader of users' tables: TSV, CSV, JSON, Parquet, workbooks, or a text a line.

A task says which roles it wants, and the reader opens the file and settles its header:

    texts = Role(TEXTS, ["text", ["title", "body"]], flag="text_columns")
    table = read_table(path, settings.table_options(), [texts])
    for place, cells in table.texts(table.columns(texts)):
        ...
"""

import csv
import dataclasses
import io
import itertools
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from bertlib import console
from bertlib.data import delimited, files, text_files
from bertlib.data.delimited import Hints, Record, filled_width, is_column_number
from bertlib.data.labelled_text import Cell, is_number, tidy_label
from bertlib.data.table import (
    ID,
    LABEL,
    TEXTS,
    Formatted,
    JsonArray,
    JsonLines,
    Parquet,
    Role,
    Table,
    counted,
)
from bertlib.errors import UserError, require_extra
from bertlib.settings import EncodingSettings, setting

_SAMPLE_LINES = 1000
_SAMPLE_CHARACTERS = 2_000_000
_JSON_ARRAY = re.compile(r'\s*\[\s*(\{\s*"|\[\s*"|\]\s*$)')
_JSON_OBJECT = re.compile(r'\s*\{\s*"[^"]*"\s*:')
# Alone in a first line, these are a note's heading rather than a column's name.
_HEADINGS = ("contents", "content", "body", "abstract", "passage", "document", "title")
_ID_AND_TEXT = re.compile(r"(?P<id>[\w-]*\d[\w-]*)(?P<mark>[,;|:])(?P<text>.+)", re.ASCII)
# How a workbook stores a control character, and an underscore that would begin such an escape.
_ESCAPED = re.compile("_x(00[01][0-9A-F]|005F|FFF[EF])_")

LineReader = Callable[[], Iterator[str]]  # each call starts again at the top


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user has settled. None means that the file is to show it."""

    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    quoting: bool | None = None


class FormSettings(EncodingSettings):
    """The flags of every script that reads tables."""

    delimiter: str | None = setting(
        None, "tab, comma, semicolon, pipe, one character, or none for a text a line."
    )
    quoting: str | None = setting(
        None,
        "Whether quotes enclose cells, or are plain text.",
        choices=("csv", "none"),
        ignores_case=True,
    )

    def table_options(self, header: bool | None = None) -> Options:
        """The flags as `read_table` takes them. `header` is for a script that has that flag."""
        names = delimited.DELIMITERS
        mark = self.delimiter
        if mark:
            mark = {**names, "\\t": "\t"}.get(mark.lower(), mark)
        if mark is not None and (len(mark) != 1 or mark in '"\r'):
            raise UserError(f"--delimiter is {mark!r}. Give one character, or {', '.join(names)}.")
        quoting = self.quoting == "csv" if self.quoting else None
        return Options(self.encoding, mark, header, quoting)


TextOpener = Callable[[str, LineReader, Options, Hints], Table]


def read_table(
    path: str,
    options: Options,
    roles: Sequence[Role],
    *,
    may_be_lines: bool = False,
    may_use_spaces: bool = False,
    known_labels: Sequence[str] = (),
    sibling_has_header: bool | None = None,
    open_text: TextOpener | None = None,
) -> Table:
    """Opens a table of any kind. Its `columns(role)` then says where each role stands.

    Args:
        path: A file, a pipe or a `files.MemoryFile`.
        options: What the user's flags have settled.
        roles: What is wanted. The names of the required ones show which row is the header.
        may_be_lines: Whether text that shows no columns holds a text on each line.
        may_use_spaces: Whether any white space may separate the cells, as in TREC's judgements.
        known_labels: A row with one of these as its label is no header.
        sibling_has_header: Whether the training file had a header, if that is known.
        open_text: Opens text that is not JSON, for a task with formats of its own.
    """
    hints = _hints(roles)._replace(labels=known_labels, sibling_has_header=sibling_has_header)
    can_be_reread = isinstance(path, files.MemoryFile) or files.is_remote(path)
    if not can_be_reread and not os.path.isfile(path):  # such as a pipe
        path = files.MemoryFile.holding(files.read_bytes(path), path)
    with files.open_to_read(path) as file:
        start = file.read(1024)
    if start.startswith(b"PAR1\x15"):
        return Parquet(path)
    if start.startswith(b"PK\x03\x04"):
        return _Workbook(path, options, hints)

    def read_lines() -> Iterator[str]:
        return text_files.read_lines(path, encoding=options.encoding, is_table=True)

    if options.delimiter is None:
        # An array is often one line, which may be too long to sample.
        is_array = _JSON_ARRAY.match(start.decode("ascii", "ignore"))
        sample = [] if is_array else _sample(path, read_lines())
        if is_array or _JSON_ARRAY.match("".join(sample)):
            return JsonArray(path, options.encoding)
        is_named_json = extension(path) in (".json", ".jsonl", ".ndjson") and any(
            line.lstrip().startswith(("{", "[")) for line in sample
        )
        if is_named_json or _JSON_OBJECT.match(next(filter(str.strip, sample))):
            return JsonLines(path, read_lines, len(sample))
    if open_text:
        return open_text(path, read_lines, options, hints)
    return _open_plain(path, read_lines, options, hints, roles, may_be_lines, may_use_spaces)


def _open_plain(
    path: str,
    read_lines: LineReader,
    options: Options,
    hints: Hints,
    roles: Sequence[Role],
    may_be_lines: bool,
    may_use_spaces: bool,
) -> Table:
    sample = [line for line in _sample(path, read_lines()) if line.strip()]
    if may_use_spaces and _is_spaced(sample):
        options = dataclasses.replace(options, delimiter="\t", quoting=False)
        return Delimited(path, lambda: map(_with_tabs, read_lines()), options, hints)
    if not may_be_lines or _shows_columns(path, sample[:100], options, roles):
        return Delimited(path, read_lines, options, hints)

    bare = Options(options.encoding, delimited.NO_DELIMITER, header=False, quoting=False)
    hints = Hints(numbers=[0])
    may_have_ids = any(role.content == ID and role.by_width for role in roles)
    mark = _mark_after_ids(sample) if may_have_ids and not options.delimiter else None
    if not mark:
        return Delimited(path, read_lines, bare, hints)
    if any(f'{mark}"' in line for line in sample):
        return Delimited(path, read_lines, Options(options.encoding, mark, header=False), hints)

    def with_a_tab() -> Iterator[str]:  # since the text may hold the mark too
        return (line.replace(mark, "\t", 1) for line in read_lines())

    return Delimited(path, with_a_tab, dataclasses.replace(bare, delimiter="\t"), hints)


def _hints(roles: Sequence[Role]) -> Hints:
    """What the required roles tell of a table's first row."""
    roles = [role for role in roles if role.is_required]
    name_sets = []
    for choices in itertools.product(*(role.choices for role in roles)):
        if names := [name for names in choices for name in names if not is_column_number(name)]:
            name_sets.append(names)

    last_resort = [name for role in roles for names in role.choices[-1:] for name in names]
    numbers = list(map(int, last_resort)) if all(map(is_column_number, last_resort)) else []
    label_number = numbers[-1] if numbers and roles[-1].content == LABEL else None
    if not name_sets and label_number is None:  # columns by number may still have usual names
        name_sets = [names for role in roles for names in role.usual_sets]
        name_sets = [names for names in name_sets if not all(map(is_column_number, names))]
    bare_widths = {width for role in roles if not role.given for width in role.by_width}
    return Hints(name_sets, numbers, label_number, bare_widths=bare_widths)


def _shows_columns(path: str, lines: list[str], options: Options, roles: Sequence[Role]) -> bool:
    """Whether the flags, the file's name, its tabs or its first line show it to be a table."""
    texts = next(role for role in roles if role.content == TEXTS)
    if texts.given or options.header:
        return True
    if options.header is None and any(_is_header(lines[0], names) for names in texts.usual_sets):
        return True
    if options.delimiter:
        return options.delimiter != delimited.NO_DELIMITER
    tabs = {line.strip().count("\t") for line in lines}
    return extension(path) in (".csv", ".tsv") or (len(tabs) == 1 and tabs != {0})


def _is_header(line: str, names: Sequence[str]) -> bool:
    """Prose may hold these names too, but among other words."""
    cells = [delimited.name_key(cell) for cell in re.split("[\t,;]", line.replace('"', ""))]
    if len(cells) == 1:
        return cells == list(names) and cells[0] not in _HEADINGS
    has_names = set(map(delimited.loose_key, names)) <= set(map(delimited.loose_key, cells))
    return has_names and all(cell.count(" ") < 2 for cell in cells)


def _is_spaced(lines: list[str]) -> bool:
    first = lines[0].split()
    if len(first) == 4 and is_number(first[3]):  # TREC's files mix tabs and spaces
        return True
    return len(first) > 1 and not re.search("[\t,;|]", lines[0].strip())


def _mark_after_ids(lines: list[str]) -> str | None:
    """The delimiter, if each line is an id of its own and then a text, as in "11,when is it"."""
    rows = [row for line in lines if (row := _ID_AND_TEXT.match(line))]
    if len({row["id"] for row in rows}) < len(lines) or len({row["mark"] for row in rows}) > 1:
        return None
    if 2 * sum(row["text"][0].isdigit() for row in rows) > len(rows):  # "1,000 ways" or "10:30"
        return None
    # In prose a space follows the mark, and a name or a year stands before it.
    is_prose = all(row["text"].startswith(" ") for row in rows) and (
        len(rows) == 1
        or len({row["id"].rstrip("0123456789") for row in rows}) > 1
        or all(re.fullmatch(r"(1\d|20)\d\d", row["id"]) for row in rows)
    )
    return None if is_prose else rows[0]["mark"]


def _with_tabs(line: str) -> str:
    return "\t".join(line.split())


def extension(path: str) -> str:
    """Such as ".csv", also for a gzip copy."""
    return os.path.splitext(path.lower().removesuffix(".gz"))[1]


def _sample(path: str, lines: Iterable[str]) -> list[str]:
    sample = []
    size = 0
    for line in itertools.islice(lines, _SAMPLE_LINES):
        sample.append(line)
        size += len(line)
        if size > _SAMPLE_CHARACTERS and len(sample) > 2:
            break
    if not any(map(str.strip, sample)):
        raise UserError(f"{path} is empty. Check that it is the right file.")
    return sample


class Delimited(Table):
    """A TSV or CSV file, which is read again for each pass over its rows."""

    def __init__(self, path: str, read_lines: LineReader, options: Options, hints: Hints) -> None:
        super().__init__(path)
        self._read_lines = read_lines
        sample = _sample(path, read_lines())
        is_csv = extension(path) == ".csv"
        start = delimited.find(path, sample, hints, options.delimiter, options.header, is_csv)
        self._delimiter, self._first_line, self.names, self.width = start
        self.first_rows = delimited.split_leniently(sample, self._delimiter)
        if self._first_line > 1 and any(line.strip() for line in sample[: self._first_line - 1]):
            if self.width == 1 and not options.header and sample[self._first_line - 2].strip():
                raise UserError(
                    f"{self.place(self._first_line)}: {self.names[0]!r} could be a header below a "
                    "title, or a row. Give --header or --noheader."
                )
            console.say(f"{path}: skipped the title above {self.unit} {self._first_line}.")
        self._is_quoting_given = options.quoting is not None
        quoting = options.quoting
        if quoting is None and self._delimiter == "\t":
            quoting = delimited.tabs_use_quotes(self._records, self.width, path, is_csv)
        self._quote = None if quoting is False else '"'

    def _records(self, quote: str | None, keeps_spaces: bool = False) -> Iterator[Record]:
        first = self._first_line
        lines = itertools.islice(self._read_lines(), first - 1, None)
        return delimited.split(lines, self._delimiter, quote, self.path, first, keeps_spaces)

    def _spaced_records(self) -> Iterator[Record]:
        _, top = next(self._records(None, keeps_spaces=True))
        is_padded = all(cell.startswith(" ") for cell in top[1:])  # as in "id, text, spans"
        return self._records(self._quote, keeps_spaces=not is_padded)

    def unstripped(self, column: int) -> dict[int, str]:
        records = self._spaced_records()
        return {number: cells[column] for number, cells in records if column < len(cells)}

    def own_rows(self) -> Iterator[tuple[int, list[Any]]]:
        records = self._spaced_records()
        for number, cells in self.rows(range(self.width)):
            spaced: list[str] = []
            for at, spaced in records:
                if at >= number:
                    break
                if len(spaced) >= self.width and not filled_width(spaced):
                    yield at, [""] * self.width  # no example, but it keeps the rows in their places
            spaced = spaced[: self.width]
            yield number, spaced if [cell.strip() for cell in spaced] == cells else cells

    def sound_rows(self) -> Iterator[list[Any]]:
        records = itertools.islice(self._records(self._quote), bool(self.names), None)
        try:
            for _, cells in records:
                cells = [cell.strip() for cell in cells[: self.width]]
                if len(cells) == self.width and any(cells) and cells != self.names:
                    yield cells
        except delimited.QuoteError as error:
            raise _with_remedy(error) from error

    def rows(self, columns: Sequence[int]) -> Iterator[tuple[int, list[Cell]]]:
        records = self._records(self._quote)
        is_a_text_a_line = self.width == 1 and not self.names
        empty_row = None  # those at the end are a spreadsheet's padding, and go unmentioned
        lines = enumerate(self._read_lines(), 1)  # read only as far as a text runs on
        try:
            header = [cell.strip() for cell in next(records)[1]] if self.names else None
            named = filled_width(self.names)
            may_run_on = (
                len(header or ()) > named
                and named - 1 in self.text_columns
                and max([*self.text_columns, *self.label_columns]) < named
            )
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
                            f"{self.place(number)}: blank lines under a header are not rows.",
                        )
                    elif len(cells) >= self.width:
                        empty_row = empty_row or number
                    continue
                if empty_row:
                    self.warn_once(
                        "empty cells",
                        f"{self.place(empty_row)}: rows of only empty cells are skipped.",
                    )
                if may_run_on and named < filled_width(cells):
                    line = next(line for at, line in lines if at == number)
                    cells = self._rejoined(number, line, raw_cells, named) or cells
                if len(cells) != self.width and not filled_width(cells) <= self.width < len(cells):
                    raise self._uneven(number, cells)
                if header and self.width > 1 and self._repeats(cells, header):
                    place = self.place(number)
                    self.warn_once("header", f"{place} repeats the header, and is skipped.")
                    continue
                if number in self.left_out:
                    continue
                chosen: list[Any] = [cells[column] for column in columns]
                if self._quote and not self._is_quoting_given and "\n" in "".join(chosen):
                    self._check_joined_lines(number, cells)
                yield number, chosen
        except delimited.QuoteError as error:
            raise _with_remedy(error) from error

    @staticmethod
    def _repeats(cells: list[str], header: list[str]) -> bool:
        return cells[1:] == header[1:] and cells[0].lstrip("\ufeff").strip('"') == header[0]

    def _rejoined(self, number: int, line: str, cells: list[str], named: int) -> list[str] | None:
        """The row, if its last text holds the delimiter and runs on into columns without names."""
        if '"' not in line:
            cells = line.split(self._delimiter)  # with the spaces that begin them
        text = cells[named - 1 : filled_width(cells)]
        # A column that most rows fill is one of its own, unless it goes on like a sentence.
        if filled_width(cells) <= self.width and (text[0][:1] == " " or text[1][:1] != " "):
            return None
        self.warn_once(
            "runs on",
            f"{self.place(number)}: cells in columns without a name are read as the rest of "
            f"{self.names[named - 1]!r}. If they are something else, name their columns.",
        )
        cells = [*cells[: named - 1], self._delimiter.join(text), *[""] * (self.width - named)]
        return [cell.strip() for cell in cells]

    def _check_joined_lines(self, number: int, cells: list[str]) -> None:
        rows = [line.split(self._delimiter) for line in self._delimiter.join(cells).split("\n")]
        if self.width == 1 or any(len(row) != self.width for row in rows):
            return
        finding = (
            f"{self.place(number)}: quotes join {len(rows)} lines into one row, though each looks "
            "like a row itself. If they are rows, give --quoting=none"
        )
        for column in self.label_columns:
            known = {_label_key(row[column]) for _, row in self.first_rows if column < len(row)}
            labels = {_label_key(row[column]) for row in rows}
            if labels <= known:  # so these hardly are the lines of one text
                raise UserError(f"{finding}, and otherwise --quoting=csv.")
            if not all(map(is_number, labels)):
                return
        self.warn_once("joined", f"{finding}.")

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
            f"{self.place(number)}: the row has {counted(len(cells), 'cell')}, "
            f"but the table has {counted(self.width, 'column')}. {remedy}. "
            "If the file has another form, give --delimiter or --quoting."
        )


def _with_remedy(error: delimited.QuoteError) -> UserError:
    return UserError(
        f"{error} If quotes are ordinary characters in this file, give --quoting=none."
    )


def _label_key(cell: str) -> str:
    return tidy_label(cell).casefold()


class _Workbook(Delimited):
    """The first visible sheet with any content. Its header is told as that of a CSV file."""

    unit = "row"

    def __init__(self, path: str, options: Options, hints: Hints) -> None:
        self._values = _read_sheet(path)
        self._cells = [list(map(_cell_text, row)) for row in self._values]
        options = dataclasses.replace(options, delimiter=",", quoting=False)
        super().__init__(path, lambda: map(_csv_line, self._cells), options, hints)

    def _records(self, quote: str | None, keeps_spaces: bool = False) -> Iterator[Record]:
        return enumerate(self._cells[self._first_line - 1 :], self._first_line)

    def own_rows(self) -> Iterator[tuple[int, list[Any]]]:
        for number, _ in super().own_rows():
            yield number, self._values[number - 1][: self.width]


def _cell_value(cell: Any) -> Any:
    if isinstance(cell.value, str):
        return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), cell.value)
    if cell.value is None or cell.number_format == "General":
        return cell.value
    return Formatted(cell.value, cell.number_format)


def _cell_text(value: Any) -> str:
    value = value.value if isinstance(value, Formatted) else value
    return "" if value is None else str(value)


def _csv_line(cells: list[str]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(cells)
    return " ".join(line.getvalue().splitlines())


def _read_sheet(path: str) -> list[list[Any]]:
    require_extra(f"{path}: a workbook", "tables", "openpyxl")
    import openpyxl

    content = io.BytesIO(files.read_bytes(path))
    rows = []
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles that it does not know
            book = openpyxl.load_workbook(content, read_only=True, data_only=True)
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            for sheet in sheets:
                sheet.reset_dimensions()  # some programs state them wrongly
                rows = [list(map(_cell_value, row)) for row in sheet.rows]
                if any(_cell_text(value) for row in rows for value in row):
                    break
    except Exception as error:  # a damaged file fails in zipfile, in the XML parser, or anywhere
        raise UserError(
            f"{path} is a zip archive, but no Excel workbook that can be read ({error}). "
            "Unpack it, or save it as .xlsx or CSV."
        ) from error
    if len(sheets) > 1:
        console.warn(f"{path} has {len(sheets)} sheets, and only {sheet.title!r} is read.")
    width = max((filled_width(list(map(_cell_text, row))) for row in rows), default=0)
    return [row[:width] + [None] * (width - len(row)) for row in rows]
