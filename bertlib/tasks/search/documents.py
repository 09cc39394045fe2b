"""Reads a corpus, queries, and the judgements that link them."""

import dataclasses
import html
import itertools
import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from bertlib import console
from bertlib.data import files, table_files
from bertlib.data.labelled_text import Cell, is_number, parse_score
from bertlib.data.table import ID, LABEL, TEXTS, Role, Table
from bertlib.data.table_files import LineReader, Options
from bertlib.data.text_files import MAX_LINE_LENGTH
from bertlib.errors import UserError, quoted
from bertlib.tasks import overview

_TEXTS = ("text", "contents", "content", "body", "abstract", "passage", "document", "sentence")
_USUAL_TEXTS = (*(["title", name] for name in _TEXTS), *_TEXTS)
_DOCUMENT_IDS = ("doc_id", "docid", "docno", "document_id", "corpus-id", "pid")
_QUERY_IDS = ("query_id", "query-id", "qid", "topic_id")

_QUERY = Role(
    TEXTS, ("query", "question", "text", "queries", "questions"), by_width={1: [0], 2: [1]}
)
_QUERY_ID = Role(ID, (*_QUERY_IDS, "_id", "id"), is_required=False, by_width={2: [0]})
# Without a header, four columns are TREC's: a query, an iteration, a document and a grade.
_JUDGED_QUERY = Role(
    "query's id", (*_QUERY_IDS, "question_id", "topic"), by_width={2: [0], 3: [0], 4: [0]}
)
_JUDGED_DOCUMENT = Role(
    "document's id", (*_DOCUMENT_IDS, "passage_id"), by_width={2: [1], 3: [1], 4: [2]}
)
_GRADE = Role(
    LABEL,
    ("score", "relevance", "label", "grade", "rel"),
    is_required=False,
    by_width={3: [2], 4: [3]},
)

# A record's tag is followed by another, or ends its line. A line of prose may begin with one too.
_TREC_START = re.compile(
    r"\s*(?:<[^<>]*>\s*){0,3}?<(?:doc|top|topic)(?:\s[^<>]*=[^<>]*>|\s*>\s*?[<\n])", re.IGNORECASE
)
_SMART_START = re.compile(r"\s*\.I +\S+\s+\.[A-Z]\s")
_TREC_RECORD = re.compile(r"<(?:doc|top|topic)(?:\s[^<>]*)?>", re.IGNORECASE)
_TREC_ID = re.compile(
    r"<(?:docno|num)>\s*(?:number:)?([^<]*)|\A<[^<>]*\s(?:number|id)=\"([^\"]*)", re.IGNORECASE
)
_TREC_QUERY = re.compile(r"<(?:title|query)>\s*(?:topic:)?([^<]*)", re.IGNORECASE)
_TREC_TEXT = re.compile(r"<(title|headline|hl|head|text)\b[^<>]*>(.*?)</\1>", re.I | re.DOTALL)
_TREC_HEADER = re.compile(r"<(docno|docid|dochdr)>.*?</\1>", re.IGNORECASE | re.DOTALL)

Record = tuple[int, str, str]  # its first line's number, its id and its text


class Document(NamedTuple):
    id: str
    text: str
    place: str


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Documents that can be read once. Unless it `has_ids`, theirs are the rows' numbers."""

    name: str
    has_ids: bool
    documents: Iterator[Document]

    def __iter__(self) -> Iterator[Document]:
        return self.documents


def read_corpus(
    path: str,
    options: Options,
    text_columns: Sequence[str] | None = None,
    id_column: str | None = None,
) -> Corpus:
    """Streams the rows, each as its texts with spaces between. Without ids, they count from 1."""
    texts = Role(TEXTS, _USUAL_TEXTS, "text_columns", text_columns or (), by_width={1: [0]})
    given_id = [id_column] if id_column else []
    ids = Role(ID, ("_id", "id", *_DOCUMENT_IDS), "id_column", given_id, is_required=False)
    return _read(path, options, texts, ids)


def read_queries(path: str, encoding: str | None) -> dict[str, str]:
    """Gives the texts by their ids. Without a header, an id may stand first, as in MS MARCO."""
    return by_id(_read(path, Options(encoding), _QUERY, _QUERY_ID))


def _read(path: str, options: Options, texts: Role, ids: Role) -> Corpus:
    def open_text(path: str, read_lines: LineReader, *_: object) -> Table:
        if options.delimiter is None:
            start = "\n".join(itertools.islice(filter(str.strip, read_lines()), 5))
            if _TREC_START.match(start):
                return _Records(path, lambda: _trec_records(read_lines()))
            if _SMART_START.match(start):
                return _Records(path, lambda: _smart_records(read_lines()))
        return table_files.read_table(path, options, [texts, ids], may_be_lines=True)

    table = table_files.read_table(path, options, [texts, ids], open_text=open_text)
    text_columns = table.columns(texts)
    id_columns = table.columns(ids)
    return Corpus(path, bool(id_columns), _documents(table, text_columns, id_columns))


def _documents(table: Table, texts: list[int], ids: list[int]) -> Iterator[Document]:
    if (table.names or ids) and not isinstance(table.path, files.MemoryFile):
        text_source = overview.columns(table.headings(texts), texts)
        id_source = overview.columns(table.headings(ids), ids) if ids else "the rows' numbers"
        console.say(f"{table.path}: texts from {text_source}, ids from {id_source}.")
    has_text = False
    for count, (place, parts) in enumerate(table.texts(texts + ids), 1):
        name = parts.pop() if ids else str(count)
        text = " ".join(filter(None, parts))
        if not name:
            raise UserError(f"{place}: the id is empty. Fill it in, or take out the row.")
        if len(text) > MAX_LINE_LENGTH:
            raise UserError(f"{place}: the text has over {MAX_LINE_LENGTH:,} characters. Split it.")
        if table.names and not text:
            fate = "is kept all the same" if ids else "is left out"
            table.warn_once("empty", f"{place}: this row has no text, and {fate}.")
        if ids or text:
            has_text |= bool(text)
            yield Document(name, text, place)
    if not has_text:
        raise UserError(f"{table.path} has no texts. Check that it is the right file.")


def repeated_id(document: Document) -> UserError:
    return UserError(
        f"{document.place}: the id {quoted(document.id)} is there twice. Give each row its own, "
        "or for a corpus --id_column=none, to number the rows."
    )


def by_id(documents: Iterable[Document]) -> dict[str, str]:
    """Gives the texts by their ids, and refuses an id that is repeated."""
    texts: dict[str, str] = {}
    for document in documents:
        if document.id in texts:
            raise repeated_id(document)
        texts[document.id] = document.text
    return texts


class _Records(Table):
    """The tagged records of a classic test collection, as a table of ids and texts."""

    def __init__(self, path: str, read: Callable[[], Iterator[Record]]) -> None:
        super().__init__(path)
        self.names = ["id", "text"]
        self.width = 2
        self._read = read

    def rows(self, columns: Sequence[int]) -> Iterator[tuple[int, list[Cell]]]:
        for number, name, text in self._read():
            if not name.strip():
                raise UserError(
                    f"{self.place(number)}: this record in TREC's form has no id. Give it a "
                    "<DOCNO>, or a topic a <num>. If each line is a text, give --delimiter=none."
                )
            cells = [name.strip(), " ".join(text.split())]
            yield number, [cells[column] for column in columns]


def _cut_before(start: re.Pattern[str], lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The text from each match of `start` to the next, with the number of its first line."""
    first = 0
    parts: list[str] = []
    for number, line in enumerate(lines, 1):
        at = 0
        for match in start.finditer(line):
            if first:
                yield first, "\n".join([*parts, line[at : match.start()]])
            first, at = number, match.start()
            parts = []
        parts.append(line[at:])
    yield first, "\n".join(parts)


def _trec_records(lines: Iterable[str]) -> Iterator[Record]:
    """A document is its headline and its text. A topic is its title."""
    for number, record in _cut_before(_TREC_RECORD, lines):
        found = _TREC_ID.search(record)
        name = (found[1] or found[2] or "").strip() if found else ""
        if record[:4].lower() == "<top":
            name = _without_zeros(name)
            text = " ".join(_TREC_QUERY.findall(record))
        elif "</text>" in record.lower():
            text = " ".join(content for _, content in _TREC_TEXT.findall(record))
        else:
            text = _TREC_HEADER.sub(" ", record)
        yield number, name, html.unescape(re.sub(r"<[/!]?[A-Za-z-][^<>]*>", " ", text))


def _smart_records(lines: Iterable[str]) -> Iterator[Record]:
    """Of the fields, .T is the title and .W the text. Authors and sources are left out."""
    for number, record in _cut_before(re.compile(r"^\.I\s"), lines):
        name, *fields = re.split(r"\n\.(?=[A-Z](?:\s|$))", record)
        text = " ".join(field[1:] for field in fields if field[0] in "TW")
        yield number, _without_zeros(name.removeprefix(".I").strip()), text


def _without_zeros(name: str) -> str:
    """These collections' judgements call the topic 051 just 51."""
    return str(int(name)) if name.isdecimal() else name


def read_judgements(
    path: str,
    encoding: str | None,
    queries: Container[str],
    documents: Container[str] | None = None,
) -> dict[str, dict[str, int]]:
    """Gives the grades by query and then by document. 0 is not relevant, and a bare pair has 1.

    As in trec_eval, a judged document that `documents` lacks stays, and is never found.
    """
    roles = [_JUDGED_QUERY, _JUDGED_DOCUMENT, _GRADE]
    table = table_files.read_table(path, Options(encoding), roles, may_use_spaces=True)
    columns = [column for role in roles for column in table.columns(role)]
    if len(columns) == 2 and len(list(filter(None, table.names))) > 2:
        raise UserError(
            f"{path}: which column holds the grades? {table.describe_columns()} Name it 'score'."
        )
    judgements: dict[str, dict[str, int]] = {}
    for place, (query, document, *cells) in table.texts(columns):
        grade = _grade(cells[0], place) if cells else 1
        if query not in queries:
            raise UserError(
                f"{place}: the id {quoted(query)} is not in the queries. "
                "Add it there, or take out this judgement."
            )
        if not document:
            raise UserError(f"{place}: the document's id is empty. Fill it in.")
        if judgements.setdefault(query, {}).setdefault(document, grade) != grade:
            raise UserError(f"{place}: an earlier row gives this pair another grade. Keep one.")
    if not judgements:
        raise UserError(f"{path} has no judgements. Check that it is the right file.")
    if documents is not None:
        _check_documents(path, judgements, documents)
    return judgements


def _grade(cell: str, place: str) -> int:
    if not (is_number(cell) and (grade := parse_score(cell, place)).is_integer()):
        raise UserError(f"{place}: the grade is {quoted(cell)}. Write a whole number.")
    return int(grade)


def _check_documents(
    path: str, judgements: dict[str, dict[str, int]], documents: Container[str]
) -> None:
    judged = [pair for grades in judgements.values() for pair in grades.items()]
    missing = [(name, grade) for name, grade in judged if name not in documents]
    if len(missing) == len(judged):
        raise UserError(
            f"{path}: none of its documents, such as {quoted(missing[0][0])}, is in the corpus. "
            "Check that the two belong together, and that the corpus's ids were read."
        )
    if relevant := [name for name, grade in missing if grade > 0]:
        console.warn(
            f"{path}: the corpus lacks the document of {len(relevant):,} of the relevant "
            f"judgements, such as {quoted(relevant[0])}. Such a document counts as never found."
        )
