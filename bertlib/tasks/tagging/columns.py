"""The form of a tagger's file: which columns hold the words and tags, and where sentences end.

`open_text` makes a table of CoNLL's columns, of words joined to their tags, or of raw text.
"""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from bertlib import console
from bertlib.data import delimited, table_files, text_files
from bertlib.data.delimited import Hints, name_key
from bertlib.data.table import Role, Table
from bertlib.errors import UserError, quoted
from bertlib.evaluation.entities import OUTSIDE, is_marked

Row = tuple[int, list[Any]]  # its number from 1, and its cells

# Headings, the likeliest first.
TEXTS = ("text", "sentence", "content", "data")
WORDS = ("word", "words", "token", "tokens", "form", *TEXTS)
_TAG_WORDS = (
    "ner_tags ner_tag ner ner_labels ner_label tag tags label labels word_labels bio iob iob2 ne "
    "entity entities ents spans annotations upos pos pos_tags pos_tag"
)
_TAGS = tuple(_TAG_WORDS.split())
_SENTENCE_ID = re.compile(r"(sent|sentence)_?(|#|id|idx|index|no\.?|nr|num|number)")
_ID = re.compile(rf"{_SENTENCE_ID.pattern}|(\w+_)?(id|idx)")
_CONLLU_WIDTH, _CONLLU_UPOS = 10, 3
_DOCUMENT_START = "-DOCSTART-"
_SETTING = re.compile(r"# ?\w[\w. -]* = |# new(doc|par)$")  # as in "# sent_id = 4"
_JOINING_MARKS = [mark * count for count in (3, 2, 1) for mark in "/|_\\#:^~@=+*§-"]
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_MOST_TITLE_LINES = 20

_Line = tuple[int, str]

ROLES = (Role("tags", _TAGS), Role("words", WORDS))


class Columns(NamedTuple):
    """Where a file has its words and tags. A model stores those of its training file."""

    word: int
    tag: int  # equal to the width in a file without tags
    width: int
    word_name: str = ""
    tag_name: str = ""


def heading(name: str) -> str:
    """A column's name, spelt as in WORDS."""
    return re.sub("[ -]", "_", name_key(name))


def tag_style(cell: str) -> str:
    """A file's tags are of one style, which tells them from the words of a header or comment."""
    tag = re.split("[ ,;|]", cell)[0]
    if tag == OUTSIDE or (is_marked(tag) and len(tag) > 1):
        return "marked"
    return "number" if tag[:1].isdigit() else "upper" if tag.isupper() else "word"


def is_header(cells: Sequence[str], later: Iterable[Sequence[str]]) -> bool:
    """Whether a row names a column of words and another, given the `later` rows."""
    headings = set(map(heading, cells))
    known = [name for name in headings if name in WORDS + _TAGS or _ID.fullmatch(name)]
    if len(known) < 2 or headings.isdisjoint(WORDS):
        return False
    # POS, for one, is also a tag of the Penn Treebank.
    return not any(row[-1] == cells[-1] and row != cells for row in later)


def choose(
    table: Table,
    rows: list[Row],
    word: int | None,
    tag: int | None,
    trained: Columns | None,
    needs_tags: bool,
) -> Columns:
    """What the flags leave open follows the training file, the header, or the cells."""
    path = table.path
    width = table.width
    if width == 1 and not needs_tags:  # the flags are meant for the command's other files
        return Columns(0, 1, 1)
    for flag, given in ("word_column", word), ("tag_column", tag if needs_tags else None):
        if given is not None and given >= width:
            raise UserError(f"--{flag} is {given}, but {path} has {width} column(s). Count from 0.")

    def cells(column: int) -> list[Any]:
        return [row[column] for _, row in rows]

    def named(names: Iterable[str], *taken: int | None) -> int | None:
        free = {heading(name): at for at, name in enumerate(table.names) if at not in taken}
        found = [free[name] for name in map(heading, names) if name and name in free]
        return max(found, key=lambda at: any(cells(at)), default=None)

    if word is None:
        # spaCy and Prodigy describe each token with an object, and annotate the text.
        objects = [at for at in range(width) if table.names and _holds_objects(cells(at))]
        word = named([trained.word_name if trained else "", *WORDS], tag, *objects)
        if trained and width == trained.width and tag != trained.word:
            # Positions say little of a file of another form, and less than headings do.
            is_by_position = not trained.word_name or not (table.names or trained.word)
            if is_by_position and word in (None, trained.word):
                word = trained.word or word  # a first column is still checked for words
                tag = trained.tag if tag is None else tag
        elif trained and word is None and trained.word and not trained.word_name and width > 1:
            raise UserError(
                f"{path} has {width} columns, and the model was trained on words in column "
                f"{trained.word} of {trained.width}. Give --word_column, counting from 0."
            )
    if word is None and tag in (None, 0) and width == 2 and _are_tags(cells(0)):
        word = 0
        if not _are_tags(cells(1)):  # so the tags stand first
            word, tag = 1, 0
    is_counted = False
    if word is None:
        word = 0
        while word < width - 1 and _is_id(cells(word), is_sure=width - word < 3):
            word += 1
            is_counted = True
        if is_counted and (word == tag or (needs_tags and word == width - 1)):
            raise UserError(
                f"{path}: the first column holds only numbers or nothing, and no words. Give "
                "--word_column, counting from 0."
            )
    if tag == word:
        raise UserError(f"Column {tag} cannot be both word and tag. Give --word_column.")
    if tag is None:
        tag = named([trained.tag_name if trained else "", *_TAGS], word)
    names = [*(table.names or [""] * width), ""]
    later = [at for at in range(word + 1, width) if not _ID.fullmatch(heading(names[at]))]
    if later[1:] and _are_tags(cells(later[-2])) and _are_numbered_runs(cells(later[-1])):
        later.pop()
    if tag is None and later:
        tag = later[-1]
        is_misc = word > 0 and all(cell == "_" or "=" in str(cell) for cell in cells(tag))
        if is_misc and (word, width) == (1, _CONLLU_WIDTH):
            tag = _CONLLU_UPOS
        elif needs_tags and (is_misc or (is_counted and len(later) > 1)):
            raise UserError(
                f"{path}: any column after the words, which are in column {word}, could hold the "
                "tags. Give --tag_column, counting from 0."
            )
    tag = width if tag is None else min(tag, width)
    if needs_tags and tag == width:
        raise UserError(
            f"{path} has no column of tags after its words. {table.describe_columns()} Put a tab "
            "or a space between each word and its tag, or give --tag_column."
        )
    return Columns(word, tag, width, names[word], names[tag])


def _are_tags(cells: list[Any]) -> bool:
    distinct = set(map(str, cells))
    return len(distinct) > 1 and all(tag_style(cell) == "marked" for cell in distinct)


def _holds_objects(cells: list[Any]) -> bool:
    return any(isinstance(cell, list) and cell and isinstance(cell[0], dict) for cell in cells)


def _last_number(cell: Any) -> int | None:
    digits = re.findall("[0-9]{1,18}", str(cell))
    return int(digits[-1]) if digits else None


def _are_runs(cells: list[Any]) -> bool:
    """Whether values come in runs and never again, as the ids of sentences do."""
    runs = [cell for cell, _ in itertools.groupby(map(str, cells))]
    return 1 < len(runs) == len(set(runs)) <= len(cells) / 2


def _are_numbered_runs(cells: list[Any]) -> bool:
    return _are_runs(cells) and None not in map(_last_number, cells)


def _is_id(cells: list[Any], is_sure: bool) -> bool:
    """Whether a column counts words or sentences. With `is_sure`, only if it has no letters."""
    if all(re.fullmatch(r"[\d.-]*|\d[\d._-]*", str(cell)) for cell in cells):
        return True
    if is_sure or len(cells) < 4:
        return False
    steps = 0
    for before, cell in itertools.pairwise(cells):
        last = _last_number(before) or 0
        steps += not cell or _last_number(cell) in (0, 1, last, last + 1)
    return 3 * steps > 2 * (len(cells) - 1) or _are_runs(cells)


def sentences(table: Table, rows: list[Row], columns: Columns) -> list[list[Row]]:
    """Groups rows of one word each, by a column of ids or else by the blank lines between them."""
    starts = {at for at in range(1, len(rows)) if rows[at][0] != rows[at - 1][0] + 1}
    headings = list(map(heading, table.names)) or [""] * table.width
    others = [at for at in range(table.width) if at not in (columns.word, columns.tag)]
    named = [at for at in others if _SENTENCE_ID.fullmatch(headings[at])]
    if named or not starts:
        by_ids: set[int] = set()
        for at in others:
            cells = [row[at] for _, row in rows]
            is_id = at in named or _ID.fullmatch(headings[at]) or _are_numbered_runs(cells)
            if is_id or at < columns.word:
                by_ids |= _starts(cells, at in named)
        starts = by_ids or starts
    edges = [0, *sorted(starts), len(rows)]
    blocks = [rows[start:end] for start, end in itertools.pairwise(edges)]
    if table.width == _CONLLU_WIDTH and columns.word:
        # A contraction has an id like 1-2, and an empty node one like 8.1. Neither is a word.
        odd = {number for number, row in rows if re.search(r"\d[-.][\d_]+$", str(row[0]))}
        if len(odd) < len(rows):
            blocks = [[row for row in block if row[0] not in odd] for block in blocks]
    return list(filter(None, blocks))


def _starts(cells: list[Any], is_named: bool) -> set[int]:
    """Where a sentence's id changes, or where a count of words begins again."""
    filled = [(at, cell) for at, cell in enumerate(cells) if cell]
    if len(filled) < len(cells) and all(a[1] != b[1] for a, b in itertools.pairwise(filled)):
        is_on_first_rows = is_named or (cells[0] and 2 * len(filled) <= len(cells))
        return {at for at, _ in filled if at and is_on_first_rows}
    changes = {b[0] for a, b in itertools.pairwise(filled) if a[1] != b[1]}
    if is_named or (2 * len(changes) < len(cells) and _is_id(cells, is_sure=False)):
        return changes
    numbers = list(map(_last_number, cells))
    steps = {at for at in changes if numbers[at] != (numbers[at - 1] or 0) + 1}
    is_count = numbers[0] in (0, 1) and 2 * len(steps) < len(cells)
    return {at for at in range(1, len(cells)) if is_count and numbers[at] == numbers[0]}


class Lines(Table):
    """Rows that are held in memory. Those that follow a blank line show it by their numbers."""

    def __init__(self, path: str, rows: list[Row], names: Sequence[str] = ()) -> None:
        super().__init__(path)
        self._rows = rows
        self.names = list(names)
        self.width = len(rows[0][1]) if rows else 0

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        for number, cells in self._rows:
            if number not in self.left_out:
                yield number, [cells[at] for at in columns]


class Conll(Lines):
    """Columns with spaces or tabs between them, and blank lines between sentences."""

    lines: list[str]  # all of them, to be written again with predictions
    separator: str

    def unstripped(self, column: int) -> dict[int, str]:
        rows = enumerate((line.split("\t") for line in self.lines), 1)
        return {number: cells[column] for number, cells in rows if column < len(cells)}


def open_text(
    path: str,
    read_lines: table_files.LineReader,
    options: table_files.Options,
    hints: Hints,
    *,
    needs_tags: bool,
    has_columns: bool,
    trained_width: int,
) -> Table:
    """Tells a text file's form from its lines. `has_columns` says that a flag names a column."""
    all_lines = [
        line.rstrip(" \t") for line in text_files.read_lines(path, encoding=options.encoding)
    ]
    lines = _filled(all_lines)
    # A line that begins with "#" may be a comment, and so says little of the file's form.
    sure = [line for _, line in lines if not line.startswith("#")] or [line for _, line in lines]
    if not sure:
        return Lines(path, [])
    has_tabs = _has_tabs(sure)
    is_csv = table_files.extension(path) == ".csv"
    spaced = [_cells(line, has_tabs) for line in sure]
    delimiter = options.delimiter or _table_delimiter(sure, spaced, has_tabs, is_csv, needs_tags)
    if delimiter or options.quoting:
        options = dataclasses.replace(options, delimiter=delimiter)
        return table_files.Delimited(path, read_lines, options, hints)
    if joined := _joined_rows(lines, spaced, has_tabs, needs_tags):
        return Lines(path, joined)
    if needs_tags and not (has_tabs or _is_even(spaced)):  # as in "Zoe left ||| B-PER O"
        halves = [(number, re.split(r" *\|+ *(?=[^|]*$)", line)) for number, line in lines]
        if all(len(cells) == 2 for _, cells in halves):
            return Lines(path, halves)
    if not (has_tabs or needs_tags) and _is_raw_text(spaced, has_columns, trained_width):
        return Lines(path, [(number, [line]) for number, line in lines], ["text"])

    unquotes = has_tabs and options.quoting is None and _uses_quotes(spaced)
    rows = [(number, _cells(line, has_tabs, unquotes)) for number, line in lines]
    width = delimited.usual_width(spaced)
    names, rows = _without_header(path, _without_comments(rows, lines, width))
    if names and has_tabs:  # empty cells at the end of a line were stripped
        width = max(len(names), width)
        for _, cells in rows:
            if len(cells) > 1:
                cells += [""] * (width - len(cells))
    _check_widths(path, rows, has_tabs)
    table = Conll(path, rows)
    table.names = names if len(names) == table.width else []
    table.lines = all_lines
    table.separator = " " if table.width > 1 and not has_tabs else "\t"
    return table


def _filled(lines: list[str]) -> list[_Line]:
    has_columns = any(re.search("[ \t]", line) for line in lines if _DOCUMENT_START not in line)
    filled = []
    for number, line in enumerate(lines, 1):
        # A byte order mark is left where files were joined, unless it stands as a word.
        if not line.startswith("\ufeff ") and (has_columns or line != "\ufeff"):
            line = line.removeprefix("\ufeff")
        if line and not line.lstrip().startswith(_DOCUMENT_START):
            filled.append((number, line))
    return filled


def _has_tabs(lines: list[str]) -> bool:
    """Whether tabs separate the columns. A few may be stray, unless numpy has wrapped its lists."""
    is_sure = "\t" in lines[0] or any('\t"[' in line for line in lines)
    return is_sure or not _most(["\t" not in line for line in lines])


def _cells(line: str, has_tabs: bool, unquotes: bool = False) -> list[str]:
    """Where a file has tabs, a word may hold spaces."""
    cells = [cell.strip() for cell in (line.split("\t") if has_tabs else re.findall("[^ ]+", line))]
    if unquotes:
        return [c[1:-1].replace('""', '"') if _QUOTED.fullmatch(c) else c for c in cells]
    return cells


def _is_even(rows: list[list[str]]) -> bool:
    return len(set(map(len, rows))) == 1


def _most(findings: Sequence[object]) -> bool:
    return 2 * sum(map(bool, findings)) > len(findings)


def _uses_quotes(rows: list[list[str]]) -> bool:
    """Whether a spreadsheet has quoted cells. Mostly, a quote is a word like any other."""
    cells = [cell for row in rows for cell in row if '"' in cell]
    is_needed = any('""' in cell[1:-1] for cell in cells) or len(cells) >= len(rows)
    return is_needed and all(map(_QUOTED.fullmatch, cells))


def _table_delimiter(
    lines: list[str], spaced: list[list[str]], has_tabs: bool, is_csv: bool, needs_tags: bool
) -> str | None:
    """The delimiter of a file that follows the rules of CSV, and not those of CoNLL."""
    for mark in ",;|":
        top = delimited.split_leniently(lines[:_MOST_TITLE_LINES], mark)
        if any(is_header(cells, []) for _, cells in top[: None if needs_tags else 1]):
            return mark
    if has_tabs:  # only quotes around tabs or line breaks can make uneven lines into even rows
        has_texts = not set(map(heading, spaced[0])).isdisjoint(TEXTS)
        if _is_even(spaced) or (not has_texts and any('"' in cells for cells in spaced)):
            return None
        unquoted = [row for _, row in delimited.split_leniently(lines, "\t")]
        return "\t" if _is_even(unquoted) else None
    is_conll = _is_even(spaced) and len(spaced[0]) > 1
    if is_csv and heading(lines[0].strip('"')) in WORDS:
        return ","
    if is_csv or (needs_tags and not is_conll):
        for mark in ";,":
            # In a sentence of words with joined tags, a comma stands after a space.
            if _most([re.search(f"^{mark}|[^ ]{mark}", line) for line in lines]):
                return mark
    return None


def _joined_rows(
    lines: list[_Line], spaced: list[list[str]], has_tabs: bool, needs_tags: bool
) -> list[Row]:
    """The rows of a file like Zoe/B-PER left/O, with a sentence or a word on each line."""
    tokens = [token for cells in spaced[:1000] for token in cells]
    if has_tabs and _is_even(spaced):
        return []
    for mark in _JOINING_MARKS:
        if 10 * sum(mark in token[1:-1] for token in tokens) >= 9 * len(tokens):
            break
    else:
        return []
    is_a_word_a_line = all(len(cells) == 1 for cells in spaced)
    endings = {token.rpartition(mark)[2] for token in tokens}
    if is_a_word_a_line and not needs_tags and 2 * len(endings) > len(tokens):
        return []  # a list of addresses, say
    # The mark may be part of a tag too, as in Zoe-B-PER, Zoe_PER_B or Up_B-creative_work.
    pattern = r"(.+?)@([BIESMLU][-_].+)|(.+)@([^@]+@[BIESMLU])"
    marked = re.compile(pattern.replace("@", re.escape(mark))).fullmatch
    may_hold_mark = mark in ("_", "-") and OUTSIDE in endings
    cuts = min(token[1:].count(mark) or 1 for token in tokens)  # several, as in Zoe|NNP|B-PER

    def split(token: str) -> list[str]:
        if may_hold_mark and cuts == 1 and (match := marked(token)):
            return list(filter(None, match.groups()))
        return (token.rsplit(mark, cuts) + [""] * cuts)[: cuts + 1]

    rows: list[Row] = []
    for number, line in lines:
        words = list(map(split, _cells(line, has_tabs)))
        if not line.startswith("#") or all(word[0] and word[-1] for word in words):
            if is_a_word_a_line and len(words) == 1:
                rows.append((number, words[0]))
            else:
                rows.append((number, [list(column) for column in zip(*words, strict=True)]))
    return rows


def _is_raw_text(spaced: list[list[str]], has_columns: bool, trained_width: int) -> bool:
    width = delimited.usual_width(spaced)
    usual = [cells for cells in spaced if len(cells) == width]
    if 2 * len(usual) <= len(spaced):
        return True
    if width == 1:  # Chinese and Japanese have no spaces
        return _most([re.search("[^\\W\\d][。，、！？]", cells[0]) for cells in usual])
    ends = [cells[-1] for cells in usual]
    is_even = len(usual) == len(spaced)
    if (is_even and has_columns) or _most([tag_style(end) == "marked" for end in ends]):
        return False
    if _most([end.endswith((".", "!", "?")) for end in ends]):
        return True
    words = {end for end in ends if tag_style(end) == "word" and end[0].isalpha()}
    if len(ends) > 2 and 3 * len(words) > 2 * len(ends):  # tags would repeat
        return True
    return width > 2 and not (is_even and (len(spaced) > 2 or trained_width - width in (0, 1)))


def _without_comments(rows: list[Row], lines: list[_Line], width: int) -> list[Row]:
    """A word may begin with "#" too, so a comment must also not look like a word with its tag."""
    has_blank_lines = lines[-1][0] - lines[0][0] >= len(lines)
    doubtful: dict[int, str] = {}
    before = -1  # the last line that is sure to hold a word
    for number, line in lines:
        may_start = before < number - 1 or (line.startswith("# ") and not has_blank_lines)
        if line.startswith("#") and may_start:
            doubtful[number] = line
        else:
            before = number
    tags = {cells[-1] for number, cells in rows if number not in doubtful} - {OUTSIDE}
    styles = set(map(tag_style, tags))

    def is_word(line: str, cells: list[str]) -> bool:
        tag = cells[-1]
        fits = tag == OUTSIDE or not tags or tag_style(tag) in styles
        is_tagged = width == 1 or fits or not re.search(r"\w", tag)
        return len(cells) == width and is_tagged and not _SETTING.match(line)

    return [row for row in rows if row[0] not in doubtful or is_word(doubtful[row[0]], row[1])]


def _without_header(path: str, rows: list[Row]) -> tuple[list[str], list[Row]]:
    for at, (number, cells) in enumerate(rows[:_MOST_TITLE_LINES]):
        if is_header(cells, (later for _, later in rows[at + 1 :])):
            console.say(f"{path}, line {number} is a header.")
            return cells, [row for row in rows[at + 1 :] if row[1] != cells]
        if len(cells) > 1:  # no title
            break
    return [], rows


def _check_widths(path: str, rows: list[Row], has_tabs: bool) -> None:
    """A line with fewer or more columns than the rest would put a word in the place of a tag."""
    widths = Counter(len(cells) for _, cells in rows)
    width = max(widths, key=widths.__getitem__, default=0)
    for number, cells in rows:
        if len(cells) != width:
            between = "one tab" if has_tabs else "spaces (or tabs, if a word holds a space)"
            raise UserError(
                f"{path}, line {number}: {quoted(' '.join(cells))} has {len(cells)} column(s), but "
                f"most lines have {width}. Give each word its own line, with the same columns "
                f"and {between} between them."
            )
