"""Opens a classifier's tables, and finds their columns: as given, as trained, or as usual."""

import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bertlib import console
from bertlib.data import questions, table_files
from bertlib.data.delimited import is_column_number, name_key
from bertlib.data.labelled_text import Cell, tidy_label
from bertlib.data.table import LABEL, TEXTS, Role, Table, counted
from bertlib.errors import UserError, listed
from bertlib.tasks.classification import column_guess

# Used where no flag names the columns.
USUAL_TEXTS = (
    ["text_a", "text_b"],
    ["sentence1", "sentence2"],
    ["premise", "hypothesis"],
    ["question1", "question2"],
    ["question", "sentence"],
    ["text"],
    ["sentence"],
)
_USUAL_LABELS = ("label", "labels", "score")
# What pandas, R, Spark, Polars, spreadsheets and databases call a column that has no name.
_MADE_UP_NAME = re.compile(
    r"|Unnamed.*|X|__EMPTY.*|(\.\.\.|X\.?|V|F|Var|_c?|_duplicated_|(?i:column|field)[ _]?)\d+"
)


class Columns(NamedTuple):
    """Where a table has its texts and labels. A model stores those of its training file."""

    texts: list[int]
    labels: list[int]
    text_names: list[str]  # empty without a header
    label_names: list[str]
    width: int
    by_number: bool  # whether the user gave the texts by position


class Opened(NamedTuple):
    """A table, and the columns that are read of it."""

    table: Table
    columns: Columns

    def label_cells(self) -> Iterator[tuple[Cell, str]]:
        """Each row's first cell of labels, with its place."""
        for number, cells in self.table.rows(self.columns.labels):
            yield cells[0], self.table.place(number)

    def tick_names(self) -> list[str]:
        """The labels, where each has a column of its own."""
        return list(map(tidy_label, self.columns.label_names or map(str, self.columns.labels)))

    def nameless_after_texts(self) -> list[int]:
        """The columns into which a text without quotes may have run on."""
        texts = self.columns.texts
        found: list[int] = []
        for at, name in enumerate(self.table.names):
            is_free = at not in texts + self.columns.labels
            if is_free and at - 1 in texts + found and _MADE_UP_NAME.fullmatch(name):
                found.append(at)
        return found


def kept_columns(table: Table, names: list[str], may_lack: bool) -> dict[str, int]:
    """Those that --keep_columns names, each under a heading of its own."""
    if names == ["*"]:
        columns = list(range(table.width))
    else:
        names = list(filter(table.has, names)) if may_lack else names
        columns = [table.find(name, "keep_columns") for name in names]
    headings = table.headings(columns)
    return {
        name if name and headings.count(name) == 1 else f"{name} {at}".strip(): at
        for name, at in zip(headings, columns, strict=True)
    }


def kept_cells(table: Table, columns: dict[str, int]) -> Iterator[dict[str, str]]:
    if columns:
        for _, cells in table.nested_rows(list(columns.values())):
            yield dict(zip(columns, map(_as_string, cells), strict=True))


class Finder:
    """Opens tables. What the flags leave open follows the training file, or the usual names.

    Args:
        options: What the flags say of the files' form.
        text_columns: The flag's value.
        label_column: The flag's value.
        is_multi: Whether commas in `label_column` part several columns. None lets the table tell.
    """

    def __init__(
        self,
        options: table_files.Options,
        text_columns: Sequence[str],
        label_column: str,
        is_multi: bool | None,
    ) -> None:
        if len(text_columns) > 2:
            raise UserError(f"--text_columns names {listed(text_columns)}. Give one column or two.")
        self._options = options
        self._is_multi = is_multi
        given = [name.strip() for name in text_columns]
        self._texts = Role(TEXTS, () if given else USUAL_TEXTS, "text_columns", given)
        whole = [label_column.strip()] if label_column.strip() else []
        parts = [name.strip() for name in label_column.split(",") if name.strip()]
        self._labels = Role(LABEL, _USUAL_LABELS, "label_column", parts if is_multi else whole)
        self._label_parts = parts if is_multi is None and len(parts) > 1 else []
        self.guessed: set[str] = set()  # of TEXTS and LABEL, what only the cells have shown

    def open_for_training(
        self, paths: list[str], trained: Columns | None, labels: Sequence[str], may_guess: bool
    ) -> list[Opened]:
        """The first file has the columns of an earlier training, and the others have its."""
        if trained:
            first = self.open(paths[0], trained, labels)
        else:
            table = self._read_first(paths[0], labels)
            roles = [self._texts, self._labels]
            guesses = may_guess and column_guess.is_needed(table, self._texts, self._labels)
            if may_guess and not self._texts.given and self._is_multi is None:
                _refuse_choices(table, is_understood=not guesses)
            if guesses:
                others = [table_files.read_table(path, self._options, roles) for path in paths[1:]]
                return self._guess([table, *others])
            first = _located(table, self._texts, self._labels)
        return [first, *(self.open(path, first.columns, labels) for path in paths[1:])]

    def _read_first(self, path: str, labels: Sequence[str]) -> Table:
        """Also settles whether a --label_column with commas is one name or several."""
        role = self._labels
        if self._label_parts:
            role = Role(LABEL, [self._labels.given, self._label_parts])
        table = table_files.read_table(
            path, self._options, [self._texts, role], known_labels=labels
        )
        if self._label_parts and not table.has(self._labels.given[0]):
            self._labels = dataclasses.replace(self._labels, given=self._label_parts)
        return table

    def _guess(self, tables: list[Table]) -> list[Opened]:
        found = column_guess.guess(tables, self._options, self._texts, self._labels)
        if len(found.labels) > 1 and self._is_multi is False:
            raise UserError(
                f"{tables[0].path}: each of the columns {listed(found.labels)} could be the label. "
                "Give --label_column the one to learn, or --problem_type=multi_label for all."
            )
        roles = (self._texts, self._labels)
        self.guessed = {role.content for role in roles if not found.tables[0].names_for(role)}
        texts = dataclasses.replace(self._texts, given=found.texts)
        labels = dataclasses.replace(self._labels, given=found.labels)
        return [_located(table, texts, labels) for table in found.tables]

    def open(
        self,
        path: str,
        trained: Columns | None,
        known_labels: Sequence[str],
        has_labels: bool = True,
        is_alone: bool = False,
    ) -> Opened:
        """One table. If it `is_alone` in its command, the flags are meant for it."""
        texts, labels = self._texts, self._labels
        if trained:
            by_number = trained.by_number or self._options.header is False
            texts = _as_trained(texts, trained.text_names, trained.texts, by_number)
            labels = _as_trained(labels, trained.label_names, trained.labels, by_number)
        table = table_files.read_table(
            path,
            self._options,
            [texts, labels] if has_labels else [texts],
            known_labels=known_labels,
            sibling_has_header=bool(trained.text_names) if trained else None,
        )
        names = table.names_for(texts)
        by_number = all(map(is_column_number, names))
        if trained and not has_labels and names == list(map(str, trained.texts)):
            names = _allow_for_missing_label(table, trained, is_alone and bool(self._texts.given))
            texts = dataclasses.replace(texts, given=names)
        if trained and table.width == 1 and not by_number and not table.has(names[0]):
            raise UserError(
                f"{path} has no column {listed(names)}. If each line is a text, give --noheader; "
                "if the first line is a header, give its name as --text_columns."
            )
        opened = _located(table, texts, labels if has_labels else None)
        if trained:
            _compare_with_training(table, trained, self._options.header)
        return opened


def _refuse_choices(table: Table, is_understood: bool) -> None:
    """The position of the right choice would pass for a class, which no text could tell.

    Where the text and the label have usual names, only columns that are called choices count.
    """
    found = questions.usual_choice_columns(table)
    if is_understood:
        stems = ("choice", "option", "ending")
        found = [run for run in found if table.names[run[0]].lower().startswith(stems)]
    if found and table.names_for(questions.Wanted().text_role):
        raise UserError(
            f"{table.path} seems to hold questions with choices, in "
            f"{listed(table.headings(found[0]))}. Give --problem_type=multiple_choice, or else "
            "--text_columns."
        )


def _located(table: Table, texts: Role, labels: Role | None) -> Opened:
    text_at = table.columns(texts)
    label_at = table.columns(labels) if labels else []
    if len(set(text_at + label_at)) < len(text_at + label_at):
        raise UserError(f"{table.path}: --text_columns and --label_column name one column twice.")

    def names_at(positions: list[int]) -> list[str]:
        return [table.names[at] or str(at) for at in positions] if table.names else []

    by_number = all(map(is_column_number, table.names_for(texts)))
    columns = Columns(
        text_at, label_at, names_at(text_at), names_at(label_at), table.width, by_number
    )
    return Opened(table, columns)


def _as_trained(role: Role, names: list[str], positions: list[int], by_number: bool) -> Role:
    """The role as the training file had it, unless the flag names other columns."""
    numbers = list(map(str, positions))
    if role.given and role.given != numbers:
        return dataclasses.replace(role, usual=())
    if not names:
        return dataclasses.replace(role, usual=(), given=numbers)
    if role.given or by_number:
        # The names come first, so that a file with its columns in another order is read rightly.
        return dataclasses.replace(role, usual=[names, numbers], given=())
    return dataclasses.replace(role, usual=(), given=names)


def _allow_for_missing_label(table: Table, trained: Columns, is_given: bool) -> list[str]:
    """Positions move if a file to predict leaves out a label that stood before the text."""
    texts = list(map(str, trained.texts))
    if table.width >= trained.width:
        return texts
    if table.width == len(texts):
        return [str(sorted(trained.texts).index(at)) for at in trained.texts]
    if all(label > max(trained.texts) for label in trained.labels):
        return texts
    message = (
        f"{table.path} has {table.width} columns and the training file had {trained.width}, "
        f"so the text may no longer be in column {', '.join(texts)}."
    )
    if not is_given:
        raise UserError(f"{message} Predict in a command of its own, with --text_columns.")
    console.warn(f"{message} If it is not, change --text_columns.")
    return texts


def _compare_with_training(table: Table, trained: Columns, header: bool | None) -> None:
    if len(table.text_columns) != len(trained.texts):
        raise UserError(
            f"--text_columns gives {counted(len(table.text_columns), 'text')} a row, but the model "
            f"was trained on {len(trained.texts)}. Name as many columns."
        )
    if table.names and not trained.text_names and not header:
        finding = f"{table.path}: the training file had no header, so {listed(table.names)}"
        if table.width == 1 and [name_key(table.names[0])] not in USUAL_TEXTS:
            raise UserError(f"{finding} could be one or a text. Give --header or --noheader.")
        console.warn(
            f"{finding} may be a row. It is taken as a header, unless you give --noheader."
        )


def _as_string(cell: Any) -> str:
    if cell is None or isinstance(cell, str):
        return cell or ""
    return json.dumps(cell, ensure_ascii=False, default=str)
