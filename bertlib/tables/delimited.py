"""Lines into cells: splitting at a delimiter, and telling which delimiter and quoting apply."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from bertlib.errors import UserError
from bertlib.io import text_files

NO_DELIMITER = "\n"  # no line holds one, so each line is a single cell
DELIMITERS = {"tab": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "none": NO_DELIMITER}

Record = tuple[int, list[str]]  # the number of the row's first line, and its cells

_COLUMN_WORDS = (
    "text sentence review comment tweet message content body title question answer premise "
    "hypothesis hypo document description label labels class category sentiment target score "
    "rating tag tags topic intent quality id idx index text_a text_b sentence1 sentence2"
)
_COLUMN_NAMES = frozenset(_COLUMN_WORDS.split())


class QuoteError(UserError):
    """Quotes that break the rules of CSV."""

    def __init__(self, path: str, line: int) -> None:
        super().__init__(
            f"{path}, line {line}: a cell opens with a quote, but does not end with one. "
            "Put quotes around the whole cell, and double those inside it."
        )
        self.line = line


def name_key(name: str) -> str:
    """What a column's name is matched by: neither letter case nor spacing counts."""
    return " ".join(name.replace("\ufeff", "").split()).casefold()


def is_usual_column_name(cell: str) -> bool:
    return name_key(cell) in _COLUMN_NAMES


def is_numbered_header(cells: list[str]) -> bool:
    """pandas writes 0, 1, 2... above columns that have no names."""
    names = cells[1:] if cells[:1] == [""] else cells  # its index has no name
    return len(cells) > 1 and names == [str(number) for number in range(len(names))]


def filled_width(cells: list[str]) -> int:
    """The number of cells, without the empty ones that spreadsheets add at the end."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def is_title(cells: list[str]) -> bool:
    return filled_width(cells) == 1


def usual_width(rows: Iterable[list[str]]) -> int:
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width), default=0)


def split(
    lines: Iterable[str],
    delimiter: str,
    quote: str | None,
    path: str,
    first_line: int = 1,
    keeps_spaces: bool = False,
) -> Iterator[Record]:
    """Every row, blank ones too. Without a `quote`, quotes are ordinary characters."""
    if quote is None or delimiter == NO_DELIMITER:
        for number, line in enumerate(lines, first_line):
            yield number, line.split(delimiter)
        return
    csv.field_size_limit(max(csv.field_size_limit(), text_files.MAX_LINE_LENGTH))
    number = first_line
    is_padded = re.compile(rf'" +({re.escape(delimiter)}|$)').search
    allows_padding = quote == '"' and not delimiter.isspace()

    def prepared() -> Iterator[str]:
        for current, line in enumerate(lines, first_line):
            line = line.replace("\r", " ")  # the csv module would end a row there
            if allows_padding and is_padded(line):
                line = _without_padding(line, delimiter, starts_in_quotes=current > number)
            yield line + "\n"

    reader = csv.reader(
        prepared(),
        delimiter=delimiter,
        quotechar=quote,
        skipinitialspace=delimiter != "\t" and not keeps_spaces,
        strict=True,
    )
    try:
        for cells in reader:
            yield number, cells
            number = first_line + reader.line_num
    except csv.Error as error:
        raise QuoteError(path, number) from error


def _without_padding(line: str, delimiter: str, starts_in_quotes: bool) -> str:
    """Takes out spaces after a closing quote, which the csv module refuses."""
    mark, opening = re.escape(delimiter), '"' * starts_in_quotes
    quoted_cell = rf'( *"(?:[^"]++|"")*+"?)(?: +(?={mark}|$))?'
    return re.sub(rf"{quoted_cell}|([^{mark}]+)", r"\1\2", opening + line)[len(opening) :]


def split_leniently(lines: list[str], delimiter: str) -> list[Record]:
    """The filled rows of a file's start, as well as they can be told before its form is known."""
    records: list[Record] = []
    try:
        records.extend(split(lines, delimiter, '"', ""))
    except QuoteError as error:
        records.extend(split(lines[error.line - 1 :], delimiter, None, "", error.line))
    return [record for record in records if filled_width(record[1])]


def tabs_use_quotes(
    read: Callable[[str | None], Iterator[Record]], width: int, path: str, is_csv: bool
) -> bool:
    """Whether a tab-separated file quotes cells, as spreadsheets do, or has quotes as plain text.

    `read` gives the file's rows for a quote character. The whole file is the evidence, since
    a stray quote that is taken for an opening one would swallow the rows after it.
    """
    opened = enclosed = escaped = needless = bare = rows = 0
    plain_fault = None
    for number, cells in read(None):
        if not filled_width(cells):
            continue
        rows += 1
        if plain_fault is None and not filled_width(cells) <= width <= len(cells):
            plain_fault = number
        for cell in cells:
            if cell.startswith('"'):
                opened += 1
                enclosed += cell.endswith('"')
                escaped += '""' in cell[1:-1] or cell == '""'
                needless += not any(mark in cell[1:-1] for mark in '",;') and cell != '""'
            elif '"' in cell:
                bare += 1
    if not opened:
        return False

    quoted_fault = joined_line = None
    try:
        for number, cells in read('"'):
            if filled_width(cells) and not filled_width(cells) <= width <= len(cells):
                quoted_fault = number
                break
            if joined_line is None and any("\n" in cell for cell in cells):
                joined_line = number
    except QuoteError as error:
        quoted_fault = error.line
    if quoted_fault is not None:
        # Where both readings fail, the one that gets further has the more useful message.
        return plain_fault is not None and plain_fault < quoted_fault
    if plain_fault is not None or is_csv:
        return True
    if joined_line is not None:
        raise UserError(
            f"{path}, line {joined_line}: a quote opens here and closes in a later line, so these "
            "may be one row or several. Give --quoting=csv for one row, or --quoting=none if "
            "quotes are ordinary characters."
        )
    # Writers quote either the cells that need it or all text, and leave no quote bare.
    return escaped > 0 or (not bare and (not needless or enclosed >= rows - 1))
