"""Tells from a table's first lines its delimiter, its header, and any title above that."""

from collections.abc import Sequence
from typing import NamedTuple

from bertlib.errors import UserError, quoted
from bertlib.tables import delimited
from bertlib.tables.delimited import Record, filled_width, name_key
from bertlib.tables.labelled_text import is_number, tidy_label

_CANDIDATES = "\t;,|"
_MOST_TITLE_ROWS = 20
_MOST_SPLIT_TITLE_ROWS = 3  # of a title that holds the delimiter, and so looks like rows


class Hints(NamedTuple):
    """What the caller knows of the table before it is opened."""

    name_sets: Sequence[Sequence[str]] = ()  # a row with all the names of one set is the header
    numbers: Sequence[int] = ()  # the columns that are wanted by position
    label_number: int | None = None
    labels: Sequence[str] = ()
    sibling_has_header: bool | None = None  # whether the training file has one


class Start(NamedTuple):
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
    samples = {mark: delimited.split_leniently(lines, mark) for mark in delimiter or _CANDIDATES}
    if header is not False or not hints.numbers:
        for names in hints.name_sets:
            if start := _find_by_names(samples, names):
                return start

    delimiter = delimiter or _choose_delimiter(path, samples, hints, is_csv)
    records = samples[delimiter]
    if not records:
        raise UserError(f"{path} has only empty cells. Check that it is the right file.")
    width = delimited.usual_width(cells for _, cells in records)
    if header is not False:
        if (index := _usual_header_at(records, hints)) is not None:
            return _with_header(delimiter, records[index:])
        titles = _count_titles(records, width)
        # Names that were not found are best reported beside the names that are there.
        if header or not hints.numbers or _is_header(path, records[titles:], hints):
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
    wanted = set(map(name_key, names))
    found = []
    for delimiter, records in samples.items():
        for index, (_, cells) in enumerate(records[:_MOST_TITLE_ROWS]):
            if wanted <= set(map(name_key, cells)):
                start = _with_header(delimiter, records[index:])
                rows = [row for _, row in records[index:]]
                fits = sum(filled_width(row) <= start.width <= len(row) for row in rows)
                # A title may be one of the names too, so the fullest row is the header.
                filled = sum(bool(name) for name in start.names)
                found.append(((2 * fits > len(rows), filled, -start.first_line, fits), start))
    return max(found, key=lambda ranked: ranked[0])[1] if found else None


def _choose_delimiter(
    path: str, samples: dict[str, list[Record]], hints: Hints, is_csv: bool
) -> str:
    may_be_one_column = list(hints.numbers) == [0]
    evenness = {}
    for delimiter, records in samples.items():
        rows = [cells for _, cells in records]
        if (width := delimited.usual_width(rows)) > 1:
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
    if may_be_one_column and not is_csv and not any(map(delimited.is_usual_column_name, first)):
        raise UserError(
            f"{path}, line {number}: {tied[0]!r} could separate columns or belong to the text. "
            f"Give --delimiter={tied[0]!r}, or --delimiter=none if each line is one text."
        )
    return tied[0]


def _usual_header_at(records: list[Record], hints: Hints) -> int | None:
    """Finds a row like "text,label" also under a title like "Reviews, 2024"."""
    if hints.label_number is None:
        return None
    rows, label_at = [cells for _, cells in records], hints.label_number

    def labels(part: list[list[str]]) -> set[str]:
        return {tidy_label(cells[label_at]) for cells in part if label_at < len(cells)} - {""}

    for index, cells in enumerate(rows[: _MOST_SPLIT_TITLE_ROWS + 1]):
        if all(
            at < len(cells) and delimited.is_usual_column_name(cells[at]) for at in hints.numbers
        ):
            has_examples_above = labels(rows[:index]) & labels(rows[index + 1 :])
            return None if has_examples_above else index
    return None


def _count_titles(records: list[Record], width: int) -> int:
    for index, (_, cells) in enumerate(records[:_MOST_TITLE_ROWS]):
        if len(cells) >= width and not (width > 1 and delimited.is_title(cells)):
            # Only above a header can these be titles. Above data, they are faulty rows.
            return 0 if any(map(is_number, cells)) else index
    return 0


def _is_header(path: str, records: list[Record], hints: Hints) -> bool:
    (number, first), below = records[0], [cells for _, cells in records[1:]]
    if delimited.is_numbered_header(first):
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
    if any(map(is_number, first)):
        return False
    for index, cell in enumerate(first):
        is_wanted = index in hints.numbers
        if is_wanted and delimited.is_usual_column_name(cell):
            return True
        if cell.strip() and (cells := column(index)) and all(map(is_number, cells)):
            return True
    if hints.sibling_has_header is False and hints.label_number is None:
        return False
    if any(len(cell.split()) > 5 for cell in first):  # too long for a name
        return False
    raise UserError(
        f"{path}, line {number}: this line, which starts with {quoted(first[0])}, could be a "
        "header or an example. Give --header or --noheader."
    )
