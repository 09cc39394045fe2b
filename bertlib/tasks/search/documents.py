"""Reads a corpus, queries, and the judgements that link them."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from bertlib import console
from bertlib.errors import UserError, quoted
from bertlib.tables import table_files, text_tables
from bertlib.tables.labelled_text import is_number, tidy_label
from bertlib.tables.sniffing import Hints
from bertlib.tables.table import Table
from bertlib.tasks import overview

_TEXTS = ("text", "contents", "content", "body", "abstract", "passage", "document", "sentence")
_USUAL_TEXTS = (*(["title", name] for name in _TEXTS), *([name] for name in _TEXTS))
_USUAL_QUERIES = (["query"], ["question"], ["text"])
_USUAL_IDS = ("_id", "id", "doc_id", "docid", "pid")
_USUAL_QUERY_IDS = ("query_id", "query-id", "qid", "_id", "id")
_BEIR_NAMES = ("query-id", "corpus-id", "score")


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
    if table.width > 1:
        names = [table.names[at] if table.names else "" for at in texts]
        console.say(f"{path}: texts from {overview.columns(names, texts)}.")
    return _documents(table, texts, id_column or next(filter(table.has, _USUAL_IDS), None))


def read_queries(path: str, encoding: str | None) -> dict[str, str]:
    """Texts by their ids. Two columns without a header are an id and a text, as in MS MARCO."""
    options = table_files.Options(encoding)
    table = text_tables.open_table(path, options, (), _USUAL_QUERIES)
    name = next((names[0] for names in _USUAL_QUERIES if table.has(names[0])), None)
    id_column = next(filter(table.has, _USUAL_QUERY_IDS), None)
    if name is None and table.names:
        if table.width > 2 or id_column:
            raise UserError(
                f"{path} has no column of queries. {table.describe_columns()} Name it 'query'."
            )
        table = text_tables.open_table(path, table_files.Options(encoding, header=False), ["0"], ())
        id_column = "0" if table.width > 1 else None
    position = table.find(name, "queries_file") if name else table.width - 1
    return by_id(_documents(table, [position], id_column))


def _documents(table: Table, texts: list[int], id_column: str | None) -> Iterator[Document]:
    ids = [table.find(id_column, "id_column")] if id_column else []
    has_text = False
    for count, (number, cells) in enumerate(table.rows(texts + ids), 1):
        place = table.place(number)
        parts = [text_tables.as_text(cell, place) for cell in cells]
        name = parts.pop() if ids else str(count)
        text = " ".join(filter(None, parts))
        if not name:
            raise UserError(f"{place}: the id is empty. Fill it in, or take out the row.")
        if ids and not text:
            table.warn_once("empty", f"{place}: this row has no text.")
        if ids or text:
            has_text |= bool(text)
            yield Document(name, text, place)
    if not has_text:
        raise UserError(f"{table.path} has no texts. Check that it is the right file.")


def repeated_id(document: Document) -> UserError:
    return UserError(
        f"{document.place}: the id {quoted(document.id)} is there twice. Give each row its own."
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
    if len(first) != 4 or first[1] not in ("0", "Q0"):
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
    hints = Hints([_BEIR_NAMES], [0, 1, 2], 2)
    table = table_files.open_table(path, table_files.Options(encoding), hints, _open_judgements)
    columns = {3: [0, 1, 2], 4: [0, 2, 3]}.get(table.width)
    if all(map(table.has, _BEIR_NAMES)):
        columns = [table.find(name, "qrels_file") for name in _BEIR_NAMES]
    if columns is None:
        raise UserError(
            f"{path} holds no judgements. {table.describe_columns()} "
            "Write a query's id, a document's id and a grade in each row."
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
