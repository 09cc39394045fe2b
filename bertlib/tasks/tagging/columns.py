"""Which columns of a tagger's table hold the words and the tags, and where sentences end."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from bertlib.data.delimited import name_key
from bertlib.data.table import Role, Table
from bertlib.errors import UserError
from bertlib.evaluation import entities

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
    if tag == entities.OUTSIDE or (entities.is_marked(tag) and len(tag) > 1):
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
