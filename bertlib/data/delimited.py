"""Lines into cells: the delimiter, the quotes, the header and any title above it."""

import csv
import functools
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from bertlib.data import text_files
from bertlib.data.labelled_text import is_number, loose_parts, readings, tidy_label
from bertlib.errors import UserError, quoted

NO_DELIMITER = "\n"  # no line holds one, so each line is a single cell
DELIMITERS = {"tab": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "none": NO_DELIMITER}

Record = tuple[int, list[str]]  # the number of the row's first line, and its cells

_COLUMN_WORDS = (
    "text sentence review comment tweet message content body title question answer premise "
    "hypothesis hypo document description label labels class category sentiment target score "
    "rating tag tags topic intent quality id idx index text_a text_b sentence1 sentence2"
)
_COLUMN_NAMES = frozenset(_COLUMN_WORDS.split())
_ID_NAME = re.compile(r"(.*[ _#.-]|q|p|u|gu|uu|doc|pair)?ids?[ _]?\d?|docno")
_CANDIDATES = "\t;,|"
_MOST_TITLE_ROWS = 20
_MOST_SPLIT_TITLE_ROWS = 3  # of a title that holds the delimiter, and so looks like rows


class QuoteError(UserError):
    """Quotes that break the rules of CSV."""

    def __init__(self, path: str, line: int) -> None:
        super().__init__(
            f"{path}, line {line}: a cell opens with a quote, but does not end with one. "
            "Put quotes around the whole cell, and double those inside it."
        )
        self.line = line


@functools.lru_cache(maxsize=4096)
def name_key(name: str) -> str:
    """What a column's name is matched by: neither letter case nor spacing counts."""
    return " ".join(name.replace("\ufeff", "").split()).casefold()


@functools.lru_cache(maxsize=4096)
def loose_key(name: str) -> str:
    """As `name_key`, but nor does it count what joins the words: "Query Id" is "query_id"."""
    return re.sub(r"(?<=[^\W_])[ _.-]+(?=[^\W_])", "", name_key(name))


def is_usual_column_name(cell: str) -> bool:
    return name_key(cell) in _COLUMN_NAMES


def is_id_name(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(name_key(name)))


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
    """The number of cells that most rows have."""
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
    mark = re.escape(delimiter)
    opening = '"' if starts_in_quotes else ""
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


class Hints(NamedTuple):
    """What the caller knows of the table before it is opened."""

    name_sets: Sequence[Sequence[str]] = ()  # a row with all the names of one set is the header
    numbers: Sequence[int] = ()  # the columns that are wanted by position
    label_number: int | None = None
    labels: Sequence[str] = ()
    sibling_has_header: bool | None = None  # whether the training file has one
    bare_widths: Container[int] = ()  # at which the columns are known without a header


class Start(NamedTuple):
    """Where a table begins in its file, and how it is laid out."""

    delimiter: str
    first_line: int  # that of the header, if there is one
    names: list[str]
    width: int


def is_column_number(column: str) -> bool:
    return column.isascii() and column.isdigit()


def find(
    path: str,
    lines: list[str],
    hints: Hints,
    delimiter: str | None,
    header: bool | None,
    is_csv: bool,
) -> Start:
    """Tells from a file's first lines what the user's `delimiter` and `header` leave open."""
    samples = {mark: split_leniently(lines, mark) for mark in delimiter or _CANDIDATES}
    if header is not False or not hints.numbers:
        for names in hints.name_sets:
            if start := _find_by_names(samples, names):
                return start

    delimiter = delimiter or _choose_delimiter(path, samples, hints, is_csv)
    records = samples[delimiter]
    if not records:
        raise UserError(f"{path} has only empty cells. Check that it is the right file.")
    width = usual_width(cells for _, cells in records)
    if header is not False:
        if (index := _usual_header_at(records, hints)) is not None:
            return _with_header(delimiter, records[index:])
        titles = _count_titles(records, width)
        if header or _has_header(path, records[titles:], hints, is_csv):
            return _with_header(delimiter, records[titles:])
    return Start(delimiter, 1, [], width)


def _with_header(delimiter: str, records: list[Record]) -> Start:
    number, cells = records[0]
    width = filled_width(cells)
    below = [row for _, row in records[1:]]
    # A last column may lack a name. One that is mostly empty is a spreadsheet's padding.
    while width < len(cells) and 2 * sum(filled_width(row) > width for row in below) > len(below):
        width += 1
    return Start(delimiter, number, [cell.strip() for cell in cells[:width]], width)


def _find_by_names(samples: dict[str, list[Record]], names: Sequence[str]) -> Start | None:
    wanted = set(map(loose_key, names))
    found = []
    for delimiter, records in samples.items():
        for index, (_, cells) in enumerate(records[:_MOST_TITLE_ROWS]):
            if wanted <= set(map(loose_key, cells)):
                start = _with_header(delimiter, records[index:])
                rows = [row for _, row in records[index:]]
                fits = sum(filled_width(row) <= start.width <= len(row) for row in rows)
                # A title may be one of the names too, so the fullest row is the header.
                filled = sum(bool(name) for name in start.names)
                rank = (2 * fits > len(rows), filled, -start.first_line, fits)
                found.append((rank, start))
    return max(found, key=lambda ranked: ranked[0])[1] if found else None


def _choose_delimiter(
    path: str, samples: dict[str, list[Record]], hints: Hints, is_csv: bool
) -> str:
    may_be_one_column = list(hints.numbers) == [0]
    evenness = {}
    for delimiter, records in samples.items():
        rows = [cells for _, cells in records]
        if (width := usual_width(rows)) > 1:
            rows = rows[_count_titles(records, width) :]
            evenness[delimiter] = sum(len(cells) == width for cells in rows) / len(rows)
    best = max(evenness.values(), default=0)
    tied = [delimiter for delimiter in evenness if evenness[delimiter] == best]
    if not tied or "\t" in tied or (may_be_one_column and best < 0.9 and "\t" not in evenness):
        return "\t"
    if tied == [";", ","] and all(
        any("," in cell and is_number(cell) for cell in cells) for _, cells in samples[";"][1:]
    ):
        return ";"  # the commas are decimal ones
    if len(tied) > 1:
        raise UserError(
            f"{path}, line {samples[tied[0]][0][0]}: both {tied[0]!r} and {tied[1]!r} could "
            "separate the columns. Say which with --delimiter."
        )
    number, first = samples[tied[0]][0]
    if may_be_one_column and not is_csv and not any(map(is_usual_column_name, first)):
        raise UserError(
            f"{path}, line {number}: {tied[0]!r} could separate columns or belong to the text. "
            f"Give --delimiter={tied[0]!r}, or --delimiter=none if each line is one text."
        )
    return tied[0]


def _usual_header_at(records: list[Record], hints: Hints) -> int | None:
    """Finds a row like "text,label" also under a title like "Reviews, 2024"."""
    if hints.label_number is None:
        return None
    rows = [cells for _, cells in records]
    label_at = hints.label_number

    def labels(part: list[list[str]]) -> set[str]:
        return {tidy_label(cells[label_at]) for cells in part if label_at < len(cells)} - {""}

    for index, cells in enumerate(rows[: _MOST_SPLIT_TITLE_ROWS + 1]):
        if all(at < len(cells) and is_usual_column_name(cells[at]) for at in hints.numbers):
            has_examples_above = labels(rows[:index]) & labels(rows[index + 1 :])
            return None if has_examples_above else index
    return None


def _count_titles(records: list[Record], width: int) -> int:
    for index, (_, cells) in enumerate(records[:_MOST_TITLE_ROWS]):
        if len(cells) >= width and not (width > 1 and is_title(cells)):
            # Only above a header can these be titles. Above data, they are faulty rows.
            return 0 if any(map(is_number, cells)) else index
    return 0


def _has_header(path: str, records: list[Record], hints: Hints, is_csv: bool) -> bool:
    """For a table whose first row has none of the names that were looked for."""
    number, first = records[0]
    below = [cells for _, cells in records[1:]]
    if hints.numbers:
        if (is_header := _is_header(first, below, hints)) is None:
            raise UserError(
                f"{path}, line {number}: this line, which starts with {quoted(first[0])}, could be "
                "a header or an example. Give --header or --noheader."
            )
        return is_header
    # Names that were not found are best reported beside those that are there.
    if not hints.bare_widths or any(map(is_id_name, first)):
        return True
    is_header = _is_header(first, below, hints._replace(numbers=range(len(first))))
    if is_header is not None:
        return is_header
    if is_csv or filled_width(first) not in hints.bare_widths:
        return True
    top, column = first[0].strip(), [cells[0].strip() for cells in below]
    if len(column) < 2 or not top.isalpha():
        return False
    # One plain word stands above ids, or above sentences.
    is_above_ids = all(re.fullmatch(r"\S*\d\S*", cell) for cell in column)
    return is_above_ids or all(cell.count(" ") > 1 for cell in column)


def _is_header(first: list[str], below: list[list[str]], hints: Hints) -> bool | None:
    """None means that the row could be either."""
    if is_numbered_header(first):
        return True
    # Files that were joined together repeat their header.
    below = [cells for cells in below if list(map(name_key, cells)) != list(map(name_key, first))]

    def column(index: int) -> list[str]:
        return [cells[index] for cells in below if index < len(cells)]

    if hints.label_number is not None and hints.label_number < len(first):
        label = tidy_label(first[hints.label_number])
        others = [*hints.labels, *map(tidy_label, column(hints.label_number))]
        if is_number(label) or label.casefold() in map(str.casefold, others):
            return False
        if len(parts := loose_parts(label)) > 1 and set(parts) <= set(others):
            return False
    if any(readings(cell) or re.fullmatch(r"\d+(,\d+)+", cell) for cell in first):
        return False
    for index, cell in enumerate(first):
        is_wanted = index in hints.numbers
        if is_wanted and is_usual_column_name(cell):
            return True
        if cell.strip() and (cells := column(index)) and all(map(is_number, cells)):
            return True
    if hints.sibling_has_header is False and hints.label_number is None:
        return False
    if any(len(cell.split()) > 5 for cell in first):  # too long for a name
        return False
    return None
