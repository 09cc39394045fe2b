"""What a sentence encoder learns from: a table, whose columns decide the loss, or BEIR's files."""

import dataclasses
import os
import re
import zlib
from typing import Any, Self

from bertlib import console
from bertlib.data import files, labelled_text, table_files
from bertlib.data.delimited import is_id_name, name_key
from bertlib.data.labelled_text import Cell, is_number, tidy_label
from bertlib.data.table import LABEL, Role, Table, as_text
from bertlib.data.table import TEXTS as TEXT_CONTENT
from bertlib.errors import UserError, listed, quoted
from bertlib.settings import setting
from bertlib.tasks import overview
from bertlib.tasks.search import documents

PAIRS, SCORES, CLASSES, TEXTS = "pairs", "scored pairs", "texts with classes", "texts alone"

_USUAL_TEXTS = (
    *(
        [query, positive]
        for query in ("anchor", "query", "question")
        for positive in ("positive", "pos", "document", "passage", "answer", "sentence", "text")
    ),
    *([f"{name}1", f"{name}2"] for name in ("sentence", "question", "text")),
    *(["text_a", "text_b"], ["premise", "hypothesis"], ["text"], ["sentence"]),
)
_USUAL_LABELS = {  # by the number of texts
    1: ("label", "category", "class", "intent"),
    2: ("label", "score", "is_duplicate", "similarity"),
}
_NEGATIVE = re.compile(r"(hard[ _])?neg(ative)?s?[ _]?\d*")
_ROW_NUMBER = re.compile(r"|idx|index|unnamed.*")
_ANSWERS = dict.fromkeys(("yes", "true", "y"), "1") | dict.fromkeys(("no", "false", "n"), "0")


class DataSettings(table_files.FormSettings):
    train_file: str | None = setting(None, "A table, JSON Lines or a text a line, to train on.")
    eval_file: str | None = setting(None, "The same to evaluate on. It may be of another kind.")
    data_dir: str | None = setting(None, "In place of --train_file, a folder in BEIR's layout.")
    eval_fraction: float = setting(
        0.0, "Without --eval_file, the share of first texts or queries to hold out.", most=0.99
    )
    text_columns: list[str] | None = setting(
        None, "A text, a pair, or a pair and hard negatives. By default usual names."
    )
    label_column: str | None = setting(
        None, "A pair's score or a text's class; none to ignore it. By default a usual name."
    )
    header: bool | None = setting(None, "Whether tables have a header, where they do not show it.")
    label_case: str | None = setting(
        None, "Whether 'Yes' and 'yes' are one class.", choices=("ignore", "keep")
    )


@dataclasses.dataclass
class TextData:
    kind: str
    origin: str  # in words
    rows: list[tuple[str, ...]]  # for pairs: a query, its positive, and any hard negatives
    labels: list[Any]  # for each row: a score, a class, or a judgement's grade
    names: list[str] = dataclasses.field(default_factory=list)  # of the columns that were read
    corpus: dict[str, str] | None = None  # BEIR's, by id
    judgements: dict[str, dict[str, int]] | None = (
        None  # by the query's text, and the document's id
    )

    def part(self, fraction: float, is_held_out: bool) -> Self:
        """The first text alone decides, so its rows stay together, whatever else the file holds."""
        kept = [
            at
            for at, row in enumerate(self.rows)
            if (zlib.crc32(row[0].encode()) < fraction * 2**32) == is_held_out
        ]
        if not kept:
            raise UserError(
                f"--eval_fraction={fraction} leaves none of the {len(self.rows):,} rows to "
                f"{'evaluate' if is_held_out else 'train'} on. Change it, or give --eval_file."
            )
        rows, labels = [self.rows[at] for at in kept], [self.labels[at] for at in kept]
        judged = self.judgements and {row[0]: self.judgements[row[0]] for row in rows}
        return dataclasses.replace(self, rows=rows, labels=labels, judgements=judged)


def read_table(path: str, settings: DataSettings, first: TextData | None = None) -> TextData:
    """A second file has the `first` one's columns, wherever they stand, or else usual names."""
    texts = Role(
        TEXT_CONTENT, _USUAL_TEXTS, "text_columns", settings.text_columns or (), by_width={1: [0]}
    )
    options = settings.table_options(settings.header)
    table = table_files.read_table(path, options, [texts], may_be_lines=True)
    given_label = [settings.label_column] if settings.label_column else []
    if first and first.kind != TEXTS and first.names and all(map(table.has, first.names)):
        texts = dataclasses.replace(texts, given=first.names)
        if first.kind in (SCORES, CLASSES):
            texts = dataclasses.replace(texts, given=first.names[:-1])
            given_label = first.names[-1:]
    elif first and table.names:
        texts = dataclasses.replace(texts, given=())
        given_label = []

    columns = table.columns(texts)
    if not texts.given and len(columns) == 2:
        columns += [
            at for at, name in enumerate(table.names) if _NEGATIVE.fullmatch(name_key(name))
        ]
    usual_labels = _USUAL_LABELS.get(len(columns), ())
    labels = table.columns(
        Role(LABEL, usual_labels, "label_column", given_label, is_required=False)
    )
    used = columns + labels
    if len(set(used)) < len(used) or (labels and len(columns) > 2):
        raise UserError(
            f"{path}: give each column once, and a --label_column only with one or two texts."
        )
    if not (texts.given and (given_label or labels)):
        _warn_of_unread_columns(table, used)

    kind = SCORES if labels else PAIRS
    if len(columns) == 1:
        kind = CLASSES if labels else TEXTS
    headings = table.headings(used)
    data = TextData(kind, f"{path}, {overview.columns(headings, used)}", [], [])
    data.names = headings if all(headings) else []
    _read_rows(data, table, used, settings)
    if data.kind == SCORES and table.has("premise") and set(data.labels) - {-1} == {0, 1, 2}:
        raise UserError(
            f"{path}: NLI's labels 0, 1 and 2 do not rise with likeness. Give the entailments as "
            "pairs, with the contradictions as negatives; or write 1 for entailment and else 0."
        )
    return data


def _warn_of_unread_columns(table: Table, used: list[int]) -> None:
    unread = []
    for at in range(table.width):
        name = table.names[at] if table.names else str(at)
        if at not in used and not is_id_name(name) and not _ROW_NUMBER.fullmatch(name_key(name)):
            unread.append(name)
    if unread:
        console.warn(
            f"{table.path}: not read: {listed(unread)}. If one holds texts, scores or classes, "
            "give --text_columns and --label_column."
        )


def _read_rows(data: TextData, table: Table, used: list[int], settings: DataSettings) -> None:
    for number, cells in table.rows(used):
        place, label = table.place(number), ""
        if table.label_columns and not (label := as_text(cells.pop(), place)):
            raise UserError(f"{place}: the label is empty. Fill it in, or take out the row.")
        rows = _rows_of(cells, data.kind, place)
        if data.kind != TEXTS and not (rows and all(map(all, rows))):
            raise UserError(f"{place}: a text is empty. Fill it in, or take out the row.")
        for row in filter(all, rows):
            data.rows.append(row)
            data.labels.append((label, place) if label else 1)
    if not data.rows:
        raise UserError(f"{table.path} has no examples. Check that it is the right file.")
    if table.label_columns:
        is_scored = data.kind == SCORES
        data.labels = _scores(data.labels) if is_scored else _classes(data, table.path, settings)
        if len(set(data.labels)) < 2:
            raise UserError(
                f"{table.path}: all rows have the same label, so there is nothing to tell apart. "
                "Check --label_column, or give it as none."
            )


def _rows_of(cells: list[Cell], kind: str, place: str) -> list[tuple[str, ...]]:
    """In JSON, a query may have lists of positives and of negatives."""
    if kind != PAIRS:
        return [tuple(as_text(cell, place) for cell in cells)]
    positives, *others = (cell if isinstance(cell, list) else [cell or ""] for cell in cells[1:])
    query, negatives = as_text(cells[0], place), sum(others, [])
    return [(query, positive, *filter(None, negatives)) for positive in positives]


def _scores(cells: list[tuple[str, str]]) -> list[float]:
    cells = [(_ANSWERS.get(cell.casefold(), cell), place) for cell, place in cells]
    for cell, place in cells:
        if not is_number(cell):
            raise UserError(
                f"{place}: the label of a pair is {quoted(cell)}. Write a score, or yes or no; "
                "or if all pairs belong together, give --label_column=none."
            )
    mark = labelled_text.find_decimal_mark(cells)
    return [labelled_text.score(cell, mark, place) for cell, place in cells]


def _classes(data: TextData, path: str, settings: DataSettings) -> list[str]:
    cells = [(tidy_label(cell), place) for cell, place in data.labels]
    rows = (([cell], place) for cell, place in cells)
    names = labelled_text.collect(rows, settings.label_case, path, is_multi=False)
    match = labelled_text.Matcher(names, settings.label_case)
    return [match(*cell) for cell in cells]


def read_beir(folder: str, splits: list[str], encoding: str | None) -> TextData:
    """Of the first of these splits that the folder has."""
    paths = [os.path.join(folder, "qrels", f"{split}.tsv") for split in splits]
    if (path := next(filter(files.exists, paths), None)) is None:
        raise UserError(
            f"{paths[0]} is missing. --data_dir needs corpus.jsonl, queries.jsonl and qrels/."
        )
    options = table_files.Options(encoding)
    corpus = documents.by_id(documents.read_corpus(os.path.join(folder, "corpus.jsonl"), options))
    queries = documents.read_queries(os.path.join(folder, "queries.jsonl"), encoding)
    data = TextData(PAIRS, path, [], [], corpus=corpus)
    data.judgements = {}
    for query, judged in documents.read_judgements(path, encoding, queries, corpus).items():
        data.judgements.setdefault(queries[query], {}).update(judged)
        negatives = [corpus[name] for name, grade in judged.items() if grade <= 0]
        for name, grade in judged.items():
            if grade > 0:
                data.rows.append((queries[query], corpus[name], *negatives))
                data.labels.append(grade)
    if not data.rows:
        raise UserError(f"{path} has no grade above 0. Check that it is the right file.")
    return data


def read_splits(
    settings: DataSettings, needs_train: bool, needs_dev: bool
) -> tuple[TextData | None, TextData | None]:
    folder, path, fraction = settings.data_dir, settings.train_file, settings.eval_fraction
    if folder and path:
        raise UserError("Give --train_file or --data_dir, but not both.")
    if settings.eval_file and fraction:
        raise UserError("Give --eval_file or --eval_fraction, but not both.")
    train = dev = None
    if needs_train or fraction:
        if not (folder or path):
            raise UserError("No training data is given. Give --train_file or --data_dir.")
        train = read_table(path, settings) if path else None
        train = train or read_beir(folder or "", ["train"], settings.encoding)
        if fraction:
            train, dev = train.part(fraction, False), train.part(fraction, True)
    if needs_dev and settings.eval_file:
        dev = read_table(settings.eval_file, settings, train if path else None)
    elif needs_dev and folder and not dev:
        dev = read_beir(folder, ["dev", "test"], settings.encoding)
    if needs_dev and not dev:
        raise UserError("There is nothing to evaluate on. Give --eval_file or --eval_fraction.")
    if needs_dev and dev and dev.kind == TEXTS:
        raise UserError(
            f"{dev.origin}: texts alone have no right answer to score. Give an --eval_file with "
            "pairs or classes."
        )
    return train if needs_train else None, dev if needs_dev else None
