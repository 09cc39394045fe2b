"""A tagger's file, in whatever form, as sentences of words and tags."""

import ast
import bisect
import dataclasses
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from bertlib import console
from bertlib.data import files, labelled_text, row_choice, table_files
from bertlib.data.table import Table
from bertlib.errors import UserError, quoted
from bertlib.evaluation.entities import OUTSIDE, Entity, Scheme
from bertlib.tasks.tagging import columns
from bertlib.tasks.tagging.columns import Columns, Row

WordFinder = Callable[[str], list[tuple[int, int]]]  # the start and end of each word in a text

_WRITTEN = re.compile(r"""\[\s*[\[(]\s*\d|\[?\s*\{\s*["']""")  # into one cell of a CSV file
_WRAPPERS = ("result", "value", "entities")
_CHARACTERS = "characters"
_UNITS = {  # that spans may count, each with its encoding and its size there
    _CHARACTERS: ("utf-32-le", 4),
    "UTF-16 units": ("utf-16-le", 2),
    "UTF-8 bytes": ("utf-8", 1),
}


class _Span(NamedTuple):
    start: int
    end: int
    kind: str
    text: str | None = None  # some tools repeat it


def entity_in(text: str, words: Sequence[tuple[int, int]], entity: Entity) -> dict[str, Any]:
    """An entity as results show it: its text, its label, and its offsets in characters."""
    start, end = words[entity.start][0], words[entity.end - 1][1]
    return {"text": text[start:end], "label": entity.kind, "start": start, "end": end}


def _holds_spans(cells: Sequence[Any]) -> bool:
    """Whether a column has spans, and not tags. Nothing but empty lists means no entities."""
    return any(
        _WRITTEN.match(cell)
        if isinstance(cell, str)
        else isinstance(cell, dict) or any(isinstance(item, list | dict) for item in cell or ())
        for cell in cells
    ) or all(cell in ([], "[]") for cell in cells)


def _offset(value: object) -> int:
    return int(labelled_text.tidy_label(str(value)))  # pandas may have written 4 as 4.0


def _spans(value: Any) -> Iterator[_Span]:
    match value:
        case None | "":
            return
        case dict() if row_choice.is_cancelled(value):
            return
        case str() if value[0] in "[{":
            try:
                yield from _spans(json.loads(value))
            except json.JSONDecodeError:
                yield from _spans(ast.literal_eval(value))
        case [
            str() | int() | float() as start,
            str() | int() | float() as end,
            str() | int() as kind,
        ]:
            yield _Span(_offset(start), _offset(end), str(kind).strip())
        case {"start": start, "end": end} | {"start_offset": start, "end_offset": end}:
            kinds = next(filter(None, map(value.get, ("label", "labels", "type", "entity", "tag"))))
            for kind in kinds if isinstance(kinds, list) else [kinds]:
                yield _Span(_offset(start), _offset(end), str(kind).strip(), value.get("text"))
        case {"type": "relation" | "choices" | "textarea" | "rating"}:
            return  # Label Studio keeps its other results among the spans
        case dict():
            yield from _spans(value[next(filter(value.__contains__, _WRAPPERS))])
        case list() | tuple():
            for item in value:
                yield from _spans(item)
        case _:
            raise ValueError(value)


def _read_spans(cell: Any, place: str) -> list[_Span]:
    try:
        return list(_spans(cell))
    except (ValueError, TypeError, SyntaxError, RuntimeError) as error:
        raise UserError(
            f"{place}: {quoted(str(cell))} holds no spans that can be read. Write them like "
            '[[0, 3, "PER"]], or as objects with start, end and label.'
        ) from error


class _Annotated(NamedTuple):
    text: str
    words: list[tuple[int, int]]  # the start and end of each
    spans: list[_Span]
    place: str

    def spans_in(self, unit: str) -> list[_Span]:
        """The spans in characters, if they were counted in `unit`. An impossible end is -1."""
        if unit == _CHARACTERS or self.text.isascii():
            return self.spans
        encoding, size = _UNITS[unit]
        lengths = (len(character.encode(encoding)) // size for character in self.text)
        at = {offset: at for at, offset in enumerate(itertools.accumulate(lengths, initial=0))}
        return [
            span._replace(start=at.get(span.start, -1), end=at.get(span.end, -1))
            for span in self.spans
        ]

    def fits(self, span: _Span) -> bool:
        """Whether a span covers its own text or, if it repeats none, whole words."""
        if not 0 <= span.start < span.end <= len(self.text):
            return False
        if isinstance(span.text, str):
            return _squeezed(span.text) == _squeezed(self.text[span.start : span.end])
        return self.is_on_edges(span)

    def is_on_edges(self, span: _Span) -> bool:
        covered = self.text[span.start : span.end]
        first = span.end - len(covered.lstrip())
        last = span.start + len(covered.rstrip())
        return any(start == first for start, _ in self.words) and any(
            end == last for _, end in self.words
        )

    def misfits(self, unit: str) -> int:
        return sum(not self.fits(span) for span in self.spans_in(unit))


def _squeezed(text: str) -> str:
    """Label Studio writes a line break in a span's own text as a backslash and an n."""
    return "".join(text.replace("\\n", "").split()).casefold()


def _unit_of(rows: Sequence[_Annotated]) -> str:
    """What the spans count. Tools that run in a browser count an emoji as two."""
    rows = [row for row in rows if not row.text.isascii()]
    if not any(row.misfits(_CHARACTERS) for row in rows):
        return _CHARACTERS
    misfits = {unit: sum(row.misfits(unit) for row in rows) for unit in _UNITS}
    best = min(misfits, key=misfits.__getitem__)
    return best if 2 * misfits[best] < misfits[_CHARACTERS] else _CHARACTERS


class _SpanTagger:
    """Turns spans into a tag for each word, and keeps count of those that do not fit."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._faults: dict[str, list[str]] = {}

    def tags(self, row: _Annotated) -> list[str]:
        unit = self._unit
        if any(span.text for span in row.spans) and row.misfits(unit):  # files may be joined
            unit = min(_UNITS, key=row.misfits)
        spans = {self._placed(span, row) for span in row.spans_in(unit)}
        starts = [start for start, _ in row.words]
        ends = [end for _, end in row.words]
        tags = [OUTSIDE] * len(row.words)
        for start, end, kind, _ in sorted(
            spans, key=lambda span: (span.start - span.end, span[:3])
        ):
            example = f"{row.place}, {quoted(row.text[start:end])}"
            first = bisect.bisect_right(ends, start)
            after = bisect.bisect_left(starts, end)
            if first >= after or set(tags[first:after]) != {OUTSIDE}:
                self.note("span(s) overlap a longer one or hold no word, and are left out", example)
                continue
            if starts[first] < start or ends[after - 1] > end:
                self.note("span(s) do not fall on token edges, and are widened to them", example)
            tags[first:after] = [f"B-{kind}"] + [f"I-{kind}"] * (after - first - 1)
        return tags

    def _placed(self, span: _Span, row: _Annotated) -> _Span:
        """A span that repeats its text belongs where that text stands."""
        if isinstance(span.text, str) and (own := span.text.strip()) and not row.fits(span):
            places = [match.span() for match in re.finditer(re.escape(own), row.text)]
            if places:
                start, end = min(places, key=lambda place: abs(place[0] - span.start))
                self.note("span(s) are moved to their own text", f"{row.place}, {quoted(own)}")
                return span._replace(start=start, end=end)
            if not row.is_on_edges(span):
                raise UserError(
                    f"{row.place}: the span from {span.start} to {span.end} is given as "
                    f"{quoted(own)}, which the text does not hold. Mend the span or the text."
                )
            self.note(
                "span(s) cover other words than their own text", f"{row.place}, {quoted(own)}"
            )
        if not 0 <= span.start < span.end <= len(row.text):
            raise UserError(
                f"{row.place}: the span from {span.start} to {span.end} is not within the text's "
                f"{len(row.text)} characters. Count characters from 0, and leave out the end."
            )
        return span

    def note(self, fault: str, example: str) -> None:
        self._faults.setdefault(fault, []).append(example)

    def report(self) -> None:
        for fault, examples in self._faults.items():
            console.warn(f"{len(examples):,} {fault}: {'; '.join(examples[:3])}.")


@dataclasses.dataclass(frozen=True)
class Sentence:
    """The words that are tagged together."""

    table: Table
    words: list[str]
    tags: list[str]  # empty in an untagged file
    numbers: list[int]  # of each word's line or row
    text: str | None = None  # if the words were found in one
    offsets: Sequence[tuple[int, int]] = ()  # of the words in that text

    def place(self, word: int = 0) -> str:
        """Where the word with this index stands, for a message."""
        return self.table.place(self.numbers[word])


@dataclasses.dataclass(frozen=True)
class TaggedFile:
    """A file's sentences, which can be written again with predicted tags.

    If they are from several files, `table` and `columns` are those of the first.
    """

    path: str
    table: Table
    sentences: list[Sentence]
    columns: Columns
    is_whole: bool = True  # whether the sentences are those of `table`, no more and no fewer

    def tag_places(self) -> dict[str, str]:
        """Each tag in the file, with the place where it first occurs."""
        places: dict[str, str] = {}
        for sentence in self.sentences:
            for word, tag in enumerate(sentence.tags):
                if tag not in places:
                    places[tag] = sentence.place(word)
        return places

    def as_conll(self, predicted: Sequence[Sequence[str]]) -> str:
        """A word a line, with its predicted tag last. A CoNLL file keeps all its lines."""
        pairs = list(zip(self.sentences, predicted, strict=True))
        table = self.table
        if isinstance(table, columns.Conll) and self.is_whole and self._has_a_word_a_row:
            lines = list(table.lines)
            for sentence, tags in pairs:
                for number, tag in zip(sentence.numbers, tags, strict=True):
                    lines[number - 1] += table.separator + tag
        else:
            lines = []
            for sentence, tags in pairs:
                filled = [column for column in (sentence.words, sentence.tags, tags) if column]
                for row in zip(*filled, strict=True):
                    lines.append("\t".join(" ".join(cell.split()) for cell in row))
                lines.append("")
        return "".join(f"{line}\n" for line in lines)

    def as_spans(self, predicted: Sequence[Sequence[str]], scheme: Scheme) -> str:
        """JSON Lines with each text and its entities. Empty, if the file gave words and no text."""
        lines = []
        for sentence, tags in zip(self.sentences, predicted, strict=True):
            if sentence.text is not None:
                found = [
                    entity_in(sentence.text, sentence.offsets, entity)
                    for entity in scheme.entities(tags)
                ]
                row = {"text": sentence.text, "entities": found}
                lines.append(json.dumps(row, ensure_ascii=False) + "\n")
        return "".join(lines)

    @property
    def _has_a_word_a_row(self) -> bool:
        return all(len(set(each.numbers)) == len(each.numbers) for each in self.sentences)


def read(
    paths: files.Path | list[str],
    needs_tags: bool,
    find_words: WordFinder,
    options: table_files.Options,
    word_column: int | None = None,
    tag_column: int | None = None,
    trained: Columns | None = None,
) -> TaggedFile:
    """Reads CoNLL, a table of words or sentences, texts with spans, or raw text.

    A list of files, each of any form, is read as one. `find_words` cuts a text into words. The
    columns count from 0, and those that are not given follow `trained`, which the training file
    had, or else the headings and cells.
    """
    parts = []
    for path in paths if isinstance(paths, list) else [os.fspath(paths)]:
        part = _read_file(path, needs_tags, find_words, options, word_column, tag_column, trained)
        if part.table.names and not trained:  # later files may have its headings in any order
            trained = part.columns
        parts.append(part)
    return dataclasses.replace(
        parts[0],
        path=files.described([part.path for part in parts]),
        sentences=[sentence for part in parts for sentence in part.sentences],
        is_whole=len(parts) == 1,
    )


def _read_file(
    path: str,
    needs_tags: bool,
    find_words: WordFinder,
    options: table_files.Options,
    word_column: int | None,
    tag_column: int | None,
    trained: Columns | None,
) -> TaggedFile:
    open_text = functools.partial(
        columns.open_text,
        needs_tags=needs_tags,
        has_columns=(word_column, tag_column) != (None, None),
        trained_width=trained.width if trained else 0,
    )
    # Without a known header, the first row is looked at below.
    options = dataclasses.replace(options, header=False)
    table = table_files.read_table(path, options, columns.ROLES, open_text=open_text)
    rows = _all_rows(table)
    if needs_tags:
        row_choice.leave_out_rejected(table)
        rows = [row for row in rows if row[0] not in table.left_out]
    if not rows:
        raise UserError(f"{path} holds no words. Give a file with a word on each line.")
    chosen = columns.choose(table, rows, word_column, tag_column, trained, needs_tags)
    sentences = list(_sentences(table, rows, chosen, needs_tags, find_words))
    words = [word for sentence in sentences for word in sentence.words]
    if 2 * words.count("") > len(words) or not words:
        raise UserError(
            f"{path} holds hardly any words in column {chosen.word}. Check --word_column."
        )
    file = TaggedFile(table.path, table, sentences, chosen)
    if needs_tags and (place := file.tag_places().get("")):
        raise UserError(f"{place}: the tag is empty. Add it.")
    return file


def _all_rows(table: Table) -> list[Row]:
    table.warned |= {"empty cells", "blank"}  # here, such rows end sentences
    rows = list(table.nested_rows(range(table.width)))
    if isinstance(table, table_files.Delimited):
        rows = [row for row in rows if any(row[1])]
        if rows and not table.names:
            first = rows[0][1]
            later = [cells for _, cells in rows[1:]]
            styles = {columns.tag_style(cells[-1]) for cells in later}
            is_odd = table.width > 1 and styles == {"marked"} != {columns.tag_style(first[-1])}
            is_text = table.width == 1 and columns.heading(first[0]) in columns.WORDS
            if is_odd or is_text or columns.is_header(first, later):
                console.say(f"{table.place(rows[0][0])} is a header.")
                table.names = rows.pop(0)[1]
    return rows


def _sentences(
    table: Table, rows: list[Row], chosen: Columns, needs_tags: bool, find_words: WordFinder
) -> Iterator[Sentence]:
    """A row may hold a word, a sentence's words, or a text."""
    has_tags = chosen.tag < chosen.width
    if has_tags and _holds_spans(annotations := [cells[chosen.tag] for _, cells in rows]):
        yield from _from_texts(table, rows, annotations, chosen.word, find_words)
        return

    word_cells = _with_lists(table, rows, chosen.word)
    tag_cells = _with_lists(table, rows, chosen.tag) if has_tags else [None] * len(rows)
    has_lists = any(isinstance(cell, list) for cell in word_cells + tag_cells)
    pairs = list(map(_words_and_tags, word_cells, tag_cells))
    several = [len(words) == len(tags) for words, tags in pairs if len(words) + len(tags) > 2]
    is_tagged = 2 * sum(several) > len(several) and 4 * sum(several) >= len(rows)
    is_long = 2 * sum(len(words) > (3 if needs_tags else 1) for words, _ in pairs) > len(rows)
    name = columns.heading(table.names[chosen.word]) if table.names else "text"
    is_text = name in columns.TEXTS and not any(isinstance(cell, list) for cell in word_cells)
    if is_text and not (needs_tags or is_tagged) and (is_long or (table.names and not has_tags)):
        yield from _from_texts(table, rows, [], chosen.word, find_words)
    elif has_lists or is_tagged or is_long:
        has_tags = needs_tags or all(len(words) == len(tags) for words, tags in pairs)
        for (number, _), (words, tags) in zip(rows, pairs, strict=True):
            if needs_tags and len(words) != len(tags):
                raise UserError(
                    f"{table.place(number)}: the sentence has {len(words)} word(s), but "
                    f"{len(tags)} tag(s). Give each word one tag, or check --word_column and "
                    "--tag_column."
                )
            tags = _texts(tags, table, number) if has_tags else []
            yield Sentence(table, _texts(words, table, number), tags, [number] * len(words))
    else:
        for block in columns.sentences(table, rows, chosen):
            numbers = [number for number, _ in block]
            words = _texts([cells[chosen.word] for _, cells in block], table, numbers[0])
            tags = [cells[chosen.tag] for _, cells in block] if has_tags else []
            yield Sentence(table, words, _texts(tags, table, numbers[0]), numbers)


def _with_lists(table: Table, rows: list[Row], column: int) -> list[Any]:
    """A column's cells, parsed if they are printed lists. One word alone may look like one."""
    cells = [row[column] for _, row in rows]
    lists = sum(isinstance(cell, str) and labelled_text.may_be_list(cell) for cell in cells)
    if 2 * lists > len(rows):
        for at, (number, _) in enumerate(rows):
            items = labelled_text.parse_list(str(cells[at]), table.place(number))
            cells[at] = cells[at] if items is None else items
    return cells


def _words_and_tags(words: Any, tags: Any) -> tuple[list[Any], list[Any]]:
    """Two cells, as they would be cut if they held a sentence."""
    text = words if isinstance(words, str) else ""
    if not isinstance(words, list):
        words = re.findall(r"[^ \t\r\n]+", str(words or ""))
    if not isinstance(tags, list):
        cell = str(tags or "")
        tags = cell.split()
        parts = re.findall(r"[^\s,;|]+", cell)
        if 1 < len(words) == len(parts) and (len(tags) != len(words) or tags[0][-1] in ",;"):
            tags = parts
    if len(words) == 1 and len(text) == len(tags):  # a tag for each character
        words = list(text)
    return words, tags


def _texts(items: list[Any], table: Table, number: int) -> list[str]:
    if any(isinstance(item, list | dict) for item in items):
        raise UserError(
            f"{table.place(number)}: a word or tag is a nested value. Give lists of strings, or "
            "check --word_column and --tag_column."
        )
    return [(item or "").strip() for item in items]


def _from_texts(
    table: Table, rows: list[Row], annotations: list[Any], column: int, find_words: WordFinder
) -> Iterator[Sentence]:
    if table.has("text") and not isinstance(rows[0][1][column], str):
        column = table.find("text", "word_column")  # spans count its characters, not tokens
    unstripped = table.unstripped(column)
    texts = []
    for at, (number, cells) in enumerate(rows):
        text = cells[column]
        place = table.place(number)
        if isinstance(text, dict):  # Label Studio's "data"
            text = text.get("text", next(iter(text.values())) if len(text) == 1 else None)
        if not isinstance(text, str):
            raise UserError(f"{place}: the row has no text. Add it, or check --word_column.")
        if annotations and re.match(r"""\{['"]text['"]: """, text):
            raise UserError(f"{place}: the text is a printed object. Give the tool's JSON file.")
        if annotations and unstripped.get(number, text).strip() == text:
            text = unstripped.get(number, text)
        spans = _read_spans(annotations[at], place) if annotations else []
        texts.append(_Annotated(text, find_words(text), spans, place))

    if (unit := _unit_of(texts)) != _CHARACTERS:
        console.say(f"{table.path}: the spans count {unit}, and are read so.")
    tagger = _SpanTagger(unit)
    for at, ((number, _), row) in enumerate(zip(rows, texts, strict=True)):
        if annotations and annotations[at] is None:
            tagger.note("row(s) have no annotation, and are read as having no entities", row.place)
        tags = tagger.tags(row) if annotations else []
        words = [row.text[start:end] for start, end in row.words]
        yield Sentence(table, words, tags, [number] * len(words), row.text, row.words)
    tagger.report()
