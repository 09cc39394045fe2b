"""Reads a corpus, queries, and the judgements that link them."""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from bertlib import console
from bertlib.data import files, table_files, text_tables
from bertlib.data.delimited import Hints
from bertlib.data.labelled_text import is_number, tidy_label
from bertlib.data.table import Table
from bertlib.errors import UserError, quoted
from bertlib.tasks import overview

_TEXTS = ("text", "contents", "content", "body", "abstract", "passage", "document", "sentence")
_USUAL_TEXTS = (*(["title", name] for name in _TEXTS), *([name] for name in _TEXTS))
_USUAL_QUERIES = (["query"], ["question"], ["text"])
_USUAL_IDS = ("_id", "id", "doc_id", "docid", "docno", "document_id", "corpus-id", "pid")
_USUAL_QUERY_IDS = ("query_id", "query-id", "qid", "topic_id", "_id", "id")
_JUDGEMENT_NAMES = (
    _USUAL_QUERY_IDS[:-2],
    _USUAL_IDS[2:],
    ("score", "relevance", "label", "grade", "rel"),
)


class Document(NamedTuple):
    id: str
    text: str
    place: str


def read_corpus(
    path: str,
    options: table_files.Options,
    text_columns: Sequence[str] | None = None,
    id_column: str | None = None,
) -> Iterator[Document]:
    """Streams the rows, each as its texts with spaces between. Without ids, they count from 1."""
    given = text_columns or ()
    table = text_tables.open_table(path, options, given, _USUAL_TEXTS)
    texts = text_tables.text_positions(table, given, _USUAL_TEXTS, "text_columns")
    name = id_column or next(filter(table.has, _USUAL_IDS), None)
    is_counted = name is None or (name == "none" and not table.has(name))
    ids = [] if is_counted else [table.find(name or "", "id_column")]
    if name is None:
        _warn_of_unread_ids(table, "Give it as --id_column.")
    return _documents(table, texts, ids)


def read_queries(path: str, encoding: str | None) -> dict[str, str]:
    """Texts by their ids. Without a header, a tab stands after an id, as in MS MARCO."""
    table = text_tables.open_table(path, table_files.Options(encoding), (), _USUAL_QUERIES)
    name = next((names[0] for names in _USUAL_QUERIES if table.has(names[0])), None)
    if name:
        id_name = next(filter(table.has, _USUAL_QUERY_IDS), None)
        if id_name is None:
            _warn_of_unread_ids(table, "Name it 'id'.")
        ids = [table.find(id_name, "queries_file")] if id_name else []
        return by_id(_documents(table, [table.find(name, "queries_file")], ids))
    may_lack_header = isinstance(table, table_files.Delimited) and table.unit == "line"
    may_lack_header &= table_files.extension(path) != ".csv"
    if table.names and may_lack_header and not any(map(text_tables.is_id, table.names)):
        options = table_files.Options(encoding, "\t", False)
        table = table_files.open_table(table.path, options, Hints((), [0]))
    if table.names or table.width > 2:
        raise UserError(
            f"{path} has no column of queries. {table.describe_columns()} Name it 'query'."
        )
    return by_id(_documents(table, [table.width - 1], [0] * (table.width > 1)))


def _warn_of_unread_ids(table: Table, remedy: str) -> None:
    if name := next(filter(text_tables.is_id, table.names), None):
        console.warn(f"{table.path}: the rows are numbered. Is {quoted(name)} their id? {remedy}")


def _documents(table: Table, texts: list[int], ids: list[int]) -> Iterator[Document]:
    def shown(columns: list[int]) -> str:
        return overview.columns([table.names[at] if table.names else "" for at in columns], columns)

    if (table.names or ids) and not isinstance(table.path, files.MemoryFile):
        source = shown(ids) if ids else "the rows' numbers"
        console.say(f"{table.path}: texts from {shown(texts)}, ids from {source}.")
    has_text = False
    for count, (number, cells) in enumerate(table.rows(texts + ids), 1):
        place = table.place(number)
        parts = [text_tables.as_text(cell, place) for cell in cells]
        name = parts.pop() if ids else str(count)
        text = " ".join(filter(None, parts))
        if not name:
            raise UserError(f"{place}: the id is empty. Fill it in, or take out the row.")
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
    texts: dict[str, str] = {}
    for document in documents:
        if document.id in texts:
            raise repeated_id(document)
        texts[document.id] = document.text
    return texts


def _open_judgements(
    path: str, read_lines: Callable[[], Iterator[str]], options: table_files.Options, hints: Hints
) -> Table:
    first = next(filter(str.strip, read_lines()), "").split()
    if len(first) != 4 or not is_number(first[3]):
        return table_files.Delimited(path, read_lines, options, hints)

    def with_tabs() -> Iterator[str]:  # TREC's form, where any white space separates
        return ("\t".join(line.split()) for line in read_lines())

    return table_files.Delimited(
        path, with_tabs, table_files.Options(None, "\t", False, False), hints
    )


def read_judgements(
    path: str, encoding: str | None, queries: Container[str], documents: Container[str]
) -> dict[str, dict[str, int]]:
    """By query and then by document: the grade, where 0 is not relevant."""
    hints = Hints(list(itertools.product(*_JUDGEMENT_NAMES)), [0, 1, 2], 2)
    table = table_files.open_table(path, table_files.Options(encoding), hints, _open_judgements)
    columns = {3: [0, 1, 2], 4: [0, 2, 3]}.get(table.width, [])
    if table.names:
        found = (next(filter(table.has, names), None) for names in _JUDGEMENT_NAMES)
        columns = [table.find(name, "qrels_file") for name in found if name]
    if len(columns) < 3:
        raise UserError(
            f"{path}: which columns hold the judgements? {table.describe_columns()} "
            "Name them query-id, corpus-id and score."
        )
    judgements: dict[str, dict[str, int]] = {}
    for number, cells in table.rows(columns):
        place = table.place(number)
        query, document, cell = (text_tables.as_text(cell, place) for cell in cells)
        if not (is_number(cell) and tidy_label(cell).removeprefix("-").isdigit()):
            raise UserError(f"{place}: the grade is {quoted(cell)}. Write a whole number.")
        for name, known, where in ((query, queries, "queries"), (document, documents, "corpus")):
            if name not in known:
                raise UserError(
                    f"{place}: the id {quoted(name)} is not in the {where}. "
                    "Add it there, or take out this judgement."
                )
        grade = int(tidy_label(cell))
        if judgements.setdefault(query, {}).setdefault(document, grade) != grade:
            raise UserError(f"{place}: an earlier row gives this pair another grade. Keep one.")
    if not judgements:
        raise UserError(f"{path} has no judgements. Check that it is the right file.")
    return judgements
