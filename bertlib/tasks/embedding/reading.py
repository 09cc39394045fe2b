"""What a sentence encoder learns from: a table, whose columns decide the loss, or BEIR's files."""

import dataclasses
import itertools
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from bertlib import console
from bertlib.data import files, labelled_text, row_choice, table_files
from bertlib.data.delimited import is_id_name, loose_key, name_key
from bertlib.data.labelled_text import Cell, is_number, tidy_label
from bertlib.data.table import LABEL, Role, Table, as_text
from bertlib.data.table import TEXTS as TEXT_CONTENT
from bertlib.errors import UserError, listed, quoted
from bertlib.evaluation import retrieval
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
# A pair's score may stand under these too, but so may other things, which the cells show.
_SCORE_NAME = re.compile(
    r"labels|(gold|similarity|relatedness|relevance)(label|score)?|is(similar|paraphrase|relevant)"
)
_DOUBTFUL_NAME = re.compile(
    r".*(label|score|sim|match|same|dup|relev|relat|paraphr|equiv|entail|correct|judg).*"
    r"|y|target|class|grade|rating|quality|\d+"
)
_MOST_GRADES = 11
_NEGATIVE = re.compile(r"(hard[ _])?neg(ative)?s?[ _]?\d*")
_ROW_NUMBER = re.compile(r"|idx|index|unnamed.*")
_ANSWERS = dict.fromkeys(("yes", "true", "y"), "1") | dict.fromkeys(("no", "false", "n"), "0")
_ID = re.compile(r"[\w.:/#@-]+", re.ASCII)
_LIST_OF_TEXTS = re.compile(r"""\[\s*\{?['"].*['"}]\s*\]""", re.DOTALL)
_ENTAILS = {"entailment", "entail", "entails", "entailed"}
_DOES_NOT_ENTAIL = re.compile(r"neutral|contradict\w*|no[nt]?[ _-]?entail\w*")
_NO_VERDICT = ("", "-", "-1")  # where NLI's annotators disagreed


class DataSettings(table_files.FormSettings):
    """The flags that name a sentence encoder's data, and say how to read it."""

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
    """The examples of one file or split. `kind` is PAIRS, SCORES, CLASSES or TEXTS."""

    kind: str
    origin: str  # in words
    rows: list[tuple[str, ...]]  # for pairs: a query, its positive, and any hard negatives
    labels: list[Any]  # for each row: a score, a class, or a judgement's grade
    names: list[str] = dataclasses.field(default_factory=list)  # of the columns that were read
    corpus: dict[str, str] | None = None  # BEIR's, by id
    judgements: dict[str, dict[str, int]] | None = None  # by query's text, then by document's id
    # By a query's text, the id of the document that is that query itself.
    own_documents: dict[str, str] = dataclasses.field(default_factory=dict)
    # What a run stores, so that later commands hold out the same rows of its training data.
    split_record: dict[str, Any] = dataclasses.field(default_factory=dict)

    def split(self, fraction: float, stored: dict[str, Any] | None = None) -> tuple[Self, Self]:
        """The parts to train and to evaluate on. A query's rows stay together."""
        if stored is not None and "split" not in stored:  # earlier releases drew by this checksum
            checksums = np.array([zlib.crc32(row[0].encode()) for row in self.rows])
            is_held_out, record = checksums < fraction * 2**32, stored
            row_choice.require_both_sides(is_held_out, fraction, self.origin)
        else:
            if stored:
                row_choice.require_unseen(fraction, stored["eval_fraction"])
            labels = self.labels if self.kind in (SCORES, CLASSES) else [None] * len(self.rows)
            examples = zip(self.rows, labels, strict=True)
            is_held_out, record = row_choice.split(
                examples, fraction, stored or {}, self.origin, by_first_text=True
            )
        return self._part(~is_held_out, record), self._part(is_held_out, record)

    def _part(self, is_kept: np.ndarray, record: dict[str, Any]) -> Self:
        rows = list(itertools.compress(self.rows, is_kept))
        labels = list(itertools.compress(self.labels, is_kept))
        judged = self.judgements and {row[0]: self.judgements[row[0]] for row in rows}
        return dataclasses.replace(
            self, rows=rows, labels=labels, judgements=judged, split_record=record
        )


def read_table(path: str, settings: DataSettings, first: TextData | None = None) -> TextData:
    """A table's examples, whose kind follows from its columns.

    A second file has the `first` one's columns, wherever they stand, or else usual names.
    """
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
    row_choice.leave_out_rejected(table)
    verdicts = None
    if settings.label_column != "none":
        verdicts = _find_verdicts(table, columns) if len(columns) == 2 else None
        if verdicts is not None:
            labels = [verdicts]
        elif not labels:
            labels = _find_labels(table, columns)
        table.label_columns = labels
    row_choice.leave_out_totals(table)
    if not (texts.given and (given_label or labels)):
        _warn_of_unread_columns(table, used + labels)

    used = columns + labels
    kind = SCORES if labels else PAIRS
    if len(columns) == 1:
        kind = CLASSES if labels else TEXTS
    headings = table.headings(used)
    data = TextData(kind, f"{path}, {overview.columns(headings, used)}", [], [])
    data.names = headings if all(headings) else []
    _read_rows(data, table, used, settings, is_nli=verdicts is not None)
    is_nli = table.has("premise") or table.has("hypothesis")
    if data.kind == SCORES and is_nli and 2 in data.labels and set(data.labels) <= {-1, 0, 1, 2}:
        raise UserError(
            f"{path}: NLI's labels 0, 1 and 2 do not rise with likeness. Write their names, such "
            "as entailment, or 1 for entailment and else 0."
        )
    return data


def _values(table: Table, column: int) -> Iterator[str]:
    return (tidy_label(str(cell or "")).casefold() for _, (cell,) in table.nested_rows([column]))


def _find_verdicts(table: Table, texts: list[int]) -> int | None:
    """The column that names NLI's classes, unless the pairs' own scores agree with it."""

    def is_verdict(value: str) -> bool:
        return value in _ENTAILS or value in _NO_VERDICT or bool(_DOES_NOT_ENTAIL.fullmatch(value))

    for column in [*table.label_columns, *range(table.width)]:
        if column in texts or not all(map(is_verdict, _values(table, column))):
            continue
        verdicts = list(_values(table, column))
        is_label = column in table.label_columns
        says_nothing = set(verdicts) <= {"neutral", *_NO_VERDICT}
        if says_nothing or (set(verdicts) <= _ENTAILS and not is_label):
            continue
        if is_label or not table.label_columns:
            return column
        cells = list(_values(table, table.label_columns[0]))
        if len(set(cells)) > 4:  # scores of their own, as SICK has
            return None
        scores = zip(verdicts, cells, strict=True)
        best = max(cells, key=lambda cell: labelled_text.readings(_ANSWERS.get(cell) or cell))
        agrees = all((verdict in _ENTAILS) == (cell == best) for verdict, cell in scores)
        return None if agrees and is_number(best) and "-1" not in cells else column
    return None


def _find_labels(table: Table, texts: list[int]) -> list[int]:
    """Labels under a less usual name. Without them, unlike pairs would be learned as matches."""
    if len(texts) == 1 and table.has("labels"):  # which may hold several a row, and so no class
        column = table.find("labels", "label_column")
        values = set(_values(table, column))
        are_classes = all(cell and not re.search(r"[,;|\[({]", cell) for cell in values)
        return [column] if are_classes and len(values) > 1 and column not in texts else []
    if len(texts) != 2:
        return []
    names = table.names or [str(at) for at in range(table.width)]
    second = loose_key(names[texts[1]])
    doubtful = []
    for at, name in enumerate(names):
        if at in texts or at == table.index_column or is_id_name(name):
            continue
        values = {_ANSWERS.get(cell, cell) for cell in _values(table, at) if cell}
        is_usual = _SCORE_NAME.fullmatch(loose_key(name))
        if len(values) < 2 or (second in ("pos", "positive") and not (is_usual and "0" in values)):
            continue
        are_numbers = all(map(labelled_text.readings, values))
        if is_usual and are_numbers:
            return [at]
        are_counts = len(values) > _MOST_GRADES and all(map(str.isdigit, values))
        are_two_words = len(values) == 2 and all(map(str.isidentifier, values))
        if is_usual or _DOUBTFUL_NAME.fullmatch(loose_key(name)):
            if are_two_words or (are_numbers and not are_counts):
                doubtful.append(name)
        # Unlike "answer", names such as "sentence2" do not say that a pair belongs together.
        elif values == {"0", "1"} and second.endswith(("2", "b")):
            doubtful.append(name)
    if doubtful:
        raise UserError(
            f"{table.path}: the column {quoted(doubtful[0])} may say how alike each pair is. Give "
            "it as --label_column, or if all pairs belong together, give --label_column=none."
        )
    return []


def _warn_of_unread_columns(table: Table, used: list[int]) -> None:
    unread = []
    for at, name in enumerate(table.names or map(str, range(table.width))):
        is_id = is_id_name(name) or _ROW_NUMBER.fullmatch(name_key(name))
        if at not in used and at != table.index_column and not is_id:
            unread.append(name)
    if unread:
        console.warn(
            f"{table.path}: not read: {listed(unread)}. If one holds texts, scores or classes, "
            "give --text_columns and --label_column."
        )


def _read_rows(
    data: TextData, table: Table, used: list[int], settings: DataSettings, is_nli: bool
) -> None:
    table_rows = [(table.place(number), cells) for number, cells in table.rows(used)]
    if data.kind == PAIRS:
        for at in range(1, len(used)):
            _parse_printed_lists(table_rows, at)
    if data.kind != TEXTS:
        for at in range(len(used) - len(table.label_columns)):
            column = overview.columns(table.headings([used[at]]), [used[at]])
            _check_for_ids(
                [cells[at] for _, cells in table_rows], f"{table.path}, {column}", settings
            )

    for place, cells in table_rows:
        label = as_text(cells.pop(), place) if table.label_columns else ""
        if is_nli:
            if label in _NO_VERDICT:
                table.warn_once("verdict", f"{place}: pairs without a verdict are left out.")
                continue
            label = "1" if label.casefold() in _ENTAILS else "0"
        if table.label_columns and not label:
            raise UserError(f"{place}: the label is empty. Fill it in, or take out the row.")
        rows = _rows_of(cells, data.kind, place)
        if data.kind != TEXTS and not (rows and all(map(all, rows))):
            raise UserError(f"{place}: a text is empty. Fill it in, or take out the row.")
        for row in filter(all, rows):
            data.rows.append(row)
            data.labels.append((label, place) if label else 1)
    if not data.rows:
        raise UserError(f"{table.path} has no examples. Check that it is the right file.")
    if is_nli:
        console.say(f"{table.path}: NLI's entailments are the alike pairs, and the others unlike.")
    if table.label_columns:
        is_scored = data.kind == SCORES
        data.labels = _scores(data.labels) if is_scored else _classes(data, table.path, settings)
        if len(set(data.labels)) < 2:
            raise UserError(
                f"{table.path}: all rows have the same label, so there is nothing to tell apart. "
                "Check --label_column, or give it as none."
            )


def _parse_printed_lists(rows: list[tuple[str, list[Cell]]], column: int) -> None:
    """In place, if most of the column is lists. One text alone may look like a list."""
    lists: dict[int, list[str] | None] = {}
    filled = 0
    for at, (place, cells) in enumerate(rows):
        if isinstance(cell := cells[column], str) and cell:
            filled += 1
            items = labelled_text.parse_list(cell, place)
            if items is not None or _LIST_OF_TEXTS.fullmatch(cell):
                lists[at] = items
    if 2 * len(lists) <= filled:
        return
    for at, items in lists.items():
        place, cells = rows[at]
        if items is None:
            raise UserError(
                f"{place}: {quoted(str(cells[column]))} begins like a list of texts, but is none. "
                'Write it like ["a", "b"].'
            )
        cells[column] = [item.strip() for item in items]


def _are_ids(text: str) -> bool:
    return all(
        _ID.fullmatch(part) and re.search(r"\d", part) for part in re.split(r"[\s,;|]+", text)
    )


def _check_for_ids(cells: list[Cell], column: str, settings: DataSettings) -> None:
    """Files of mined negatives name their documents by ids, which a model would learn as words."""
    texts = [
        text for cell in cells for text in (cell if isinstance(cell, list) else [cell]) if text
    ]
    if texts and all(map(_are_ids, texts)):
        finding = f"{column} holds numbers or ids, such as {quoted(texts[0])}, and no texts."
        if not settings.text_columns:
            raise UserError(
                f"{finding} Put the texts in their place, or give BEIR's files as --data_dir. To "
                "train on these as they are, name the columns in --text_columns."
            )
        console.warn(finding)


def _rows_of(cells: list[Cell], kind: str, place: str) -> list[tuple[str, ...]]:
    """In JSON, a query may have lists of positives and of negatives."""
    if kind != PAIRS:
        return [tuple(as_text(cell, place) for cell in cells)]
    positives, *others = (cell if isinstance(cell, list) else [cell or ""] for cell in cells[1:])
    query = as_text(cells[0], place)
    negatives = [text for texts in others for text in texts if text]
    return [(query, positive, *negatives) for positive in positives]


def _scores(cells: list[tuple[str, str]]) -> list[float]:
    cells = [(_ANSWERS.get(cell.casefold(), cell), place) for cell, place in cells]
    for cell, place in cells:
        if not labelled_text.readings(cell):
            raise UserError(
                f"{place}: the label of a pair is {quoted(cell)}. Write a score, or yes or no; "
                "or if all pairs belong together, give --label_column=none."
            )
    mark = labelled_text.find_decimal_mark(cells)
    return [labelled_text.score(cell, mark, place) for cell, place in cells]


def _classes(data: TextData, path: str, settings: DataSettings) -> list[str]:
    cells = [(tidy_label(cell), place) for cell, place in data.labels]
    for cell, place in cells:
        if cell.startswith("{") and len(labelled_text.parse_list(cell, place) or ()) > 1:
            raise UserError(f"{place}: {quoted(cell)} is several labels. Give each text one class.")
    column = data.names[-1] if data.names else ""
    if labelled_text.are_scores(Counter(cell for cell, _ in cells), column, path):
        raise UserError(
            f"{path}: the labels are scores, which only pairs of texts can have. Give both texts "
            "as --text_columns, or give --label_column=none."
        )
    rows = (([cell], place) for cell, place in cells)
    names = labelled_text.collect(rows, settings.label_case, path)
    match = labelled_text.Matcher(names, settings.label_case)
    return [match(cell, place) for cell, place in cells]


def read_beir(folder: str, splits: list[str], encoding: str | None) -> TextData:
    """The judged pairs of a folder in BEIR's layout, from the first of `splits` that it has."""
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
        text = queries[query]
        if query in corpus and retrieval.is_own_document(query, text, corpus[query], judged):
            data.own_documents[text] = query
        judged = {name: grade for name, grade in judged.items() if name in corpus}
        negatives = [corpus[name] for name, grade in judged.items() if grade <= 0]
        for name, grade in judged.items():
            if grade > 0:
                data.rows.append((text, corpus[name], *negatives))
                data.labels.append(grade)
    if not data.rows:
        raise UserError(f"{path} has no grade above 0. Check that it is the right file.")
    return data


def read_splits(
    settings: DataSettings, needs_train: bool, needs_dev: bool, stored: dict[str, Any] | None = None
) -> tuple[TextData | None, TextData | None]:
    """The data to train and to evaluate on, as far as each is needed.

    `stored` is the `split_record` of the run that is continued or scored, if there is one. It is
    empty for a run that recorded none.
    """
    folder = settings.data_dir
    path = settings.train_file
    fraction = settings.eval_fraction
    if folder and path:
        raise UserError("Give --train_file or --data_dir, but not both.")
    if settings.eval_file and fraction:
        raise UserError("Give --eval_file or --eval_fraction, but not both.")
    train = dev = None
    if needs_train or fraction:
        if not (folder or path):
            raise UserError("No training data is given. Give --train_file or --data_dir.")
        if path:
            train = read_table(path, settings)
        else:
            train = read_beir(folder or "", ["train"], settings.encoding)
        if fraction:
            train, dev = train.split(fraction, stored)
        else:
            train.split_record = {"split": row_choice.GROUPED, "eval_fraction": 0.0}
    if needs_dev and settings.eval_file:
        dev = read_table(settings.eval_file, settings, train if path else None)
    elif needs_dev and folder and not dev:
        dev = read_beir(folder, ["dev", "test"], settings.encoding)
        eval_steps: int = getattr(settings, "eval_steps", 0)
        if needs_train and eval_steps and dev.origin.endswith("test.tsv"):
            raise UserError(
                f"--eval_steps would choose the best checkpoint on {dev.origin}, whose score would "
                "then be too good. Give --eval_fraction, or add qrels/dev.tsv."
            )
    if needs_dev and not dev:
        raise UserError("There is nothing to evaluate on. Give --eval_file or --eval_fraction.")
    if needs_dev and dev and dev.kind == TEXTS:
        raise UserError(
            f"{dev.origin}: texts alone have no right answer to score. Give an --eval_file with "
            "pairs or classes."
        )
    return train if needs_train else None, dev if needs_dev else None
