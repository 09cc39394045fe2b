"""Examples from a user's own tables, and what a model must remember of them."""

import dataclasses
import functools
import itertools
import json
import math
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from bertlib import console
from bertlib.data import held_out, labelled_text, table_files
from bertlib.data.delimited import is_column_number
from bertlib.data.labelled_text import Cell, Label, Row, tidy_label
from bertlib.data.table import LABEL, TEXTS, Role, Table
from bertlib.errors import UserError, listed
from bertlib.evaluation import metrics
from bertlib.evaluation.metrics import CLASSIFICATION, MULTI_LABEL, PROBLEM_TYPES, REGRESSION
from bertlib.settings import setting
from bertlib.tasks import overview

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
_FILE_FLAGS = {"train": "train_file", "dev": "eval_file", "test": "predict_file"}
_DECIMAL_MARKS = {"point": ".", "comma": ","}


def _choice(help_text: str, *choices: str) -> Any:
    return setting(None, help_text, choices=choices, ignores_case=True)


class TableSettings(table_files.FormSettings):
    train_file: str | None = setting(
        None, "Your own table to train on: TSV, CSV, JSON, Parquet or Excel."
    )
    eval_file: str | None = setting(None, "Your own table to evaluate on.")
    predict_file: str | None = setting(None, "Your own table to predict. It needs no labels.")
    text_columns: list[str] | None = setting(
        None,
        "One or two columns, by name or by number from 0. By default the model's, or usual "
        "names such as 'text'.",
    )
    label_column: str | None = setting(
        None,
        "The labels' column, by name or by number from 0. For multi_label, it may be several "
        "columns of 0 and 1, with commas between them.",
    )
    problem_type: str | None = setting(
        None, "By default the model's, or classification.", choices=PROBLEM_TYPES, ignores_case=True
    )
    eval_fraction: float | None = setting(
        None,
        "Without --eval_file, the share of --train_file to hold out, drawn with --random_seed.",
        least=-math.inf,
    )
    stratify: bool = setting(False, "With --eval_fraction, hold out that share of each class.")
    keep_columns: list[str] | None = setting(
        None, "Columns to copy into the tables of predictions, or * for all."
    )
    header: bool | None = setting(None, "Whether tables have a header, where they do not show it.")
    label_case: str | None = _choice("Whether 'Yes' and 'yes' are one label.", "ignore", "keep")
    empty_labels: str | None = _choice("What to do with a row without a label.", "refuse", "skip")
    label_separator: str | None = setting(
        None, "What stands between a row's labels. By default ',', ';' or '|'."
    )
    decimal_mark: str | None = _choice("Settles whether 1,234 is under 2.", *_DECIMAL_MARKS)


class Columns(NamedTuple):
    """Where a table has its texts and labels. A model stores those of its training file."""

    texts: list[int]
    labels: list[int]
    text_names: list[str]  # empty without a header
    label_names: list[str]
    width: int
    by_number: bool  # whether the user gave the texts by position


class OwnData:
    """The tables that the settings name. `stored` is the `record()` of an earlier training."""

    def __init__(self, settings: TableSettings, stored: dict[str, Any] | None, seed: int) -> None:
        self._settings, self._stored = settings, stored or {}
        self.problem_type: str = self._setting("problem_type") or CLASSIFICATION
        if self._stored.get("problem_type", CLASSIFICATION) not in PROBLEM_TYPES:
            raise UserError(
                f"The model was trained for {self._stored['problem_type']}, and is no classifier. "
                "Use it with run_inference.py, or give it as --init_checkpoint with --do_train "
                "and a new --output_dir."
            )
        if self._stored.get("problem_type", self.problem_type) != self.problem_type:
            raise UserError(
                f"--problem_type is {self.problem_type}, but the model was trained for "
                f"{self._stored['problem_type']}. Leave out the flag, or use a new --output_dir."
            )
        self.metrics: tuple[str, ...] = metrics.KEYS[self.problem_type]
        if settings.text_columns and len(settings.text_columns) > 2:
            raise UserError(
                f"--text_columns names {listed(settings.text_columns)}. Give one column or two."
            )
        self._options = settings.table_options(settings.header)
        self._label_case = self._setting("label_case")
        self._eval_fraction = self._choose_eval_fraction()
        # A later command must hold out the same rows, whatever its own seed.
        self._split_seed = self._stored.get("split_seed", seed)
        self._is_stratified = self._choose_stratified()
        self._open = functools.cache(self._open_table)
        self._form = functools.cache(self._find_form)
        self.labels: tuple[str, ...] = self._find_labels()

    def has(self, kind: str) -> bool:
        if kind == "dev" and self._eval_fraction and self.has("train"):
            return True
        return bool(getattr(self._settings, _FILE_FLAGS[kind]))

    def _find_labels(self) -> tuple[str, ...]:
        if self.problem_type == REGRESSION:
            return ()
        if self._stored.get("labels"):
            return tuple(self._stored["labels"])
        if not self.has("train"):
            raise UserError(
                "The model has no record of its labels. Give --train_file, to find them there."
            )
        table, columns = self._open("train")
        if len(columns.labels) > 1:
            return tuple(self._tick_names(columns))
        rows = ((_names(row.label), row.place) for row in self._read("train"))
        is_multi = self.problem_type == MULTI_LABEL
        labels = labelled_text.collect(rows, self._label_case, table.path, is_multi)
        if len(labels) < (2 if self.problem_type == CLASSIFICATION else 1):
            found = f"only the label {listed(labels)}" if labels else "no labels"
            raise UserError(
                f"{table.path} has {found}, so there is nothing to tell apart. "
                "Check --label_column."
            )
        return labels

    def record(self) -> dict[str, Any]:
        record = {**self._stored, "problem_type": self.problem_type, "labels": list(self.labels)}
        if self.has("train"):
            record["columns"] = self._open("train")[1]._asdict()
            for name in ("label_case", "empty_labels", "label_separator"):
                if self._setting(name):
                    record[name] = self._setting(name)
            if self._eval_fraction:
                record["eval_fraction"] = self._eval_fraction
                record["split_seed"] = self._split_seed
                record |= {"stratify": True} if self._is_stratified else {}
                if "split_rows" not in record:
                    record["split_rows"], record["split_checksum"] = self._fingerprint
        return record

    def describe_columns(self) -> str:
        columns = self._open("train")[1]
        texts = overview.columns(columns.text_names or [""] * len(columns.texts), columns.texts)
        labels = overview.columns(columns.label_names or [""] * len(columns.labels), columns.labels)
        return f"texts from {texts}, labels from {labels}"

    def rows(self, kind: str) -> Iterator[Row]:
        """Streams the rows of "train", "dev" or "test", with labels spelt as in `labels`."""
        if not self.has(kind):
            other = ", or --train_file with --eval_fraction" if kind == "dev" else ""
            raise UserError(f"Give --{_FILE_FLAGS[kind]}{other}.")
        if kind == "test":
            return self._read(kind)
        if not self._eval_fraction or (kind == "dev" and self._settings.eval_file):
            return self._matched(kind)
        if kind == "dev":
            count, checksum = self._fingerprint
            earlier = self._stored.get("split_rows", count)
            if (earlier, self._stored.get("split_checksum", checksum)) != self._fingerprint:
                raise self._changed_split()
        return self._part(self._eval_fraction, is_held_out=kind == "dev")

    def check_older_split(self, were_trained_on: Callable[[Iterator[Row]], bool]) -> None:
        """The first release kept no checksum of the file, but one of the encoded training rows."""
        is_older = "split_rows" in self._stored and "split_checksum" not in self._stored
        is_used = is_older and self.has("dev") and not self._settings.eval_file
        if is_used and not were_trained_on(self._part(self._stored["eval_fraction"], False)):
            raise self._changed_split()

    def _changed_split(self) -> UserError:
        return UserError(
            f"{self._settings.train_file} has other rows, or another order, than in training, so "
            "the rows that are held out now would include some that the model was trained on. "
            "Give the file as it was, or an --eval_file, or train in a new --output_dir."
        )

    def _setting(self, name: str) -> Any:
        return getattr(self._settings, name) or self._stored.get(name)

    def _choose_eval_fraction(self) -> float | None:
        fraction, earlier = self._settings.eval_fraction, self._stored.get("eval_fraction")
        if fraction is not None and not 0 <= fraction < 1:
            raise UserError(f"--eval_fraction is {fraction}. Give a share below 1, such as 0.1.")
        if fraction and self._settings.eval_file:
            console.warn("--eval_fraction is ignored, since there is an --eval_file.")
            return earlier
        if fraction and "columns" in self._stored and fraction > (earlier or 0):
            console.warn(
                f"The model was trained with --eval_fraction={earlier or 0}, so it has seen some "
                "of the rows that are held out now, and will score too well on them."
            )
        return earlier if fraction is None else fraction

    def _choose_stratified(self) -> bool:
        asked, earlier = self._settings.stratify, self._stored.get("stratify", False)
        if asked and not self._eval_fraction:
            raise UserError(
                "--stratify shapes a held-out part. Give --eval_fraction too, and no --eval_file."
            )
        if asked and not earlier and "split_seed" in self._stored:
            console.warn("--stratify is ignored, since the model keeps the split of its training.")
        return earlier if "split_seed" in self._stored else asked

    @functools.cached_property
    def _fingerprint(self) -> tuple[int, int]:
        """The number of rows in the training file, and a checksum of their texts in order."""
        count = checksum = 0
        for row in self._read("train"):
            text = " ".join(f"{row.text_a} {row.text_b or ''}".split())
            text += f" {row.label}" * self._is_stratified  # whose split depends on the labels too
            count, checksum = count + 1, zlib.crc32(f"{text}\n".encode(), checksum)
        return count, checksum

    def _part(self, fraction: float, is_held_out: bool) -> Iterator[Row]:
        total = self._fingerprint[0]
        # RandomState, unlike numpy's newer generators, draws the same in every release.
        ranks = np.random.RandomState((self._split_seed or 0) % 2**32).permutation(total)
        chosen = ranks < round(total * fraction)
        if self._is_stratified:
            chosen = held_out.stratified(
                [row.label for row in self._matched("train")], ranks, fraction
            )
        if not 0 < (count := chosen.sum()) < total:
            raise UserError(
                f"--eval_fraction={fraction} holds out {count} of the {total} rows of "
                f"{self._settings.train_file}. Choose a share that leaves rows on both sides, or "
                "give --eval_file."
            )
        return itertools.compress(self._matched("train"), chosen == is_held_out)

    def _open_table(self, kind: str) -> tuple[Table, Columns]:
        """Finds the columns that the flags name, or those of the training file, or usual ones."""
        trained = Columns(**self._stored["columns"]) if "columns" in self._stored else None
        if kind != "train" and self.has("train"):
            trained = self._open("train")[1]
        given_texts = [name.strip() for name in self._settings.text_columns or ()]
        label = self._settings.label_column or ""
        given_labels = label.split(",") if self.problem_type == MULTI_LABEL else [label]
        given_labels = [name.strip() for name in given_labels if name.strip()]
        texts = Role(TEXTS, () if given_texts else USUAL_TEXTS, "text_columns", given_texts)
        labels = Role(LABEL, _USUAL_LABELS, "label_column", given_labels)
        if trained:
            by_number = trained.by_number or self._options.header is False
            texts = _as_trained(texts, trained.text_names, trained.texts, by_number)
            labels = _as_trained(labels, trained.label_names, trained.labels, by_number)

        path = getattr(self._settings, _FILE_FLAGS[kind])
        table = table_files.read_table(
            path,
            self._options,
            [texts] if kind == "test" else [texts, labels],
            known_labels=self.labels if kind == "dev" else self._stored.get("labels", ()),
            sibling_has_header=bool(trained.text_names) if trained else None,
        )
        names = table.names_for(texts)
        by_number = all(map(is_column_number, names))
        if trained and kind == "test" and names == list(map(str, trained.texts)):
            names = _allow_for_missing_label(table, trained, is_given=bool(given_texts))
            texts = dataclasses.replace(texts, given=names)
        if trained and table.width == 1 and not by_number and not table.has(names[0]):
            raise UserError(
                f"{path} has no column {listed(names)}. If each line is a text, give --noheader; "
                "if the first line is a header, give its name as --text_columns."
            )
        text_at = table.columns(texts)
        label_at = [] if kind == "test" else table.columns(labels)
        if len(set(text_at + label_at)) < len(text_at + label_at):
            raise UserError(f"{path}: --text_columns and --label_column name one column twice.")
        if trained:
            _compare_with_training(table, trained)

        def names_at(positions: list[int]) -> list[str]:
            return [table.names[at] or str(at) for at in positions] if table.names else []

        return table, Columns(
            text_at, label_at, names_at(text_at), names_at(label_at), table.width, by_number
        )

    def _find_form(self, kind: str) -> Any:
        """A file's decimal mark or form of lists, for which all its labels are looked at."""
        table, columns = self._open(kind)
        cells = ((row[0], table.place(number)) for number, row in table.rows(columns.labels))
        if self.problem_type == MULTI_LABEL:
            return labelled_text.find_list_form(cells, self._setting("label_separator"))
        given = _DECIMAL_MARKS.get(self._settings.decimal_mark or "")
        return given or labelled_text.find_decimal_mark(cells)

    @staticmethod
    def _tick_names(columns: Columns) -> list[str]:
        return list(map(tidy_label, columns.label_names or map(str, columns.labels)))

    def _read(self, kind: str) -> Iterator[Row]:
        """A file's rows, with labels as the file spells them."""
        table, columns = self._open(kind)
        text_count, may_skip = len(columns.texts), self._setting("empty_labels") == "skip"
        count, skipped, empty = 0, [], []
        used = columns.texts + columns.labels
        nameless = _nameless_after_texts(table, columns)
        kept = self._kept_cells(kind)
        for number, cells in table.rows(used + nameless):
            place, own = table.place(number), next(kept, None)
            if any(cells[len(used) :]):
                table.warn_once(
                    "nameless",
                    f"{place}: the text may go on in the columns "
                    f"{listed([table.names[at] or str(at) for at in nameless])}, which are not "
                    "read. If it does, join those cells to it.",
                )
            del cells[len(used) :]
            texts = [_text(cell, place) for cell in cells[:text_count]]
            label = None
            if columns.labels:
                label = self._label(kind, cells[text_count:], columns, place)
                if may_skip and (label is None or cells[text_count:] == [""]):
                    skipped.append(place)
                    continue
                if label is None:
                    raise UserError(
                        f"{place}: the label is empty. Fill it in, or give --empty_labels=skip "
                        "to leave out such rows."
                    )
            if not texts[0]:
                empty.append(place)
            count += 1
            yield Row(texts[0], texts[1] if text_count > 1 else None, label, place, own)
        if not count:
            raise UserError(f"{table.path} has no examples. Check that it is the right file.")
        fates = {"left out for an empty label": skipped, "kept with an empty text": empty}
        for fate, places in fates.items():
            if places:
                more = f"and {len(places) - 1:,} more are" if places[1:] else "is"
                table.warn_once(fate, f"{places[0]}: this row {more} {fate}.")

    def _kept_cells(self, kind: str) -> Iterator[dict[str, str]]:
        """Each row's. Beside a file to predict, the other files need not have these columns."""
        table, settings = self._open(kind)[0], self._settings
        names = [name.strip() for name in settings.keep_columns or ()]
        if names == ["*"]:
            columns = list(range(table.width))
        else:
            if kind == "train" and settings.eval_file or kind != "test" and settings.predict_file:
                names = list(filter(table.has, names))
            columns = [table.find(name, "keep_columns") for name in names]
        headings = [table.names[at] if table.names else "" for at in columns]
        headings = [
            name if name and headings.count(name) == 1 else f"{name} {at}".strip()
            for name, at in zip(headings, columns, strict=True)
        ]
        for _, cells in table.nested_rows(columns) if columns else ():
            yield dict(zip(headings, map(_as_string, cells), strict=True))

    def _label(self, kind: str, cells: list[Cell], columns: Columns, place: str) -> Label:
        if len(cells) > 1:
            if not any(cells):
                return None
            return tuple(labelled_text.ticked(cells, self._tick_names(columns), place))
        if cells[0] is None:
            return None
        if self.problem_type == MULTI_LABEL:
            return tuple(labelled_text.several(cells[0], self._form(kind), place))
        if not (cell := labelled_text.single(cells[0], place)):
            return None
        if self.problem_type == REGRESSION:
            return labelled_text.score(cell, self._form(kind), place)
        return tidy_label(cell) or None

    def _matched(self, kind: str) -> Iterator[Row]:
        # Labels that are columns' names match in any letter case, as headers do.
        are_headers = len(self._open(kind)[1].labels) > 1
        match = labelled_text.Matcher(self.labels, "ignore" if are_headers else self._label_case)
        order = {label: index for index, label in enumerate(self.labels)}
        for row in self._read(kind):
            label, place = row.label, row.place
            if isinstance(label, str):
                label = match(label, place)
            elif isinstance(label, tuple):
                label = tuple(sorted({match(name, place) for name in label}, key=order.__getitem__))
            yield row._replace(label=label)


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
        raise UserError(f"{message} Give --text_columns.")
    console.warn(f"{message} If it is not, predict in a command of its own, with --text_columns.")
    return texts


def _compare_with_training(table: Table, trained: Columns) -> None:
    if len(table.text_columns) != len(trained.texts):
        console.warn(
            f"--text_columns gives {len(table.text_columns)} texts a row, but the model was "
            f"trained on {len(trained.texts)}."
        )
    if table.names and not trained.text_names:
        console.warn(
            f"{table.path}: {listed(table.names)} is taken as a header, though the training file "
            "had none. If it is a row, give --noheader."
        )


def _nameless_after_texts(table: Table, columns: Columns) -> list[int]:
    """The columns into which a text without quotes may have run on."""
    found: list[int] = []
    for at, name in enumerate(table.names):
        is_free = at not in columns.texts + columns.labels
        if is_free and at - 1 in columns.texts + found and _MADE_UP_NAME.fullmatch(name):
            found.append(at)
    return found


def _names(label: Label) -> tuple[str, ...]:
    return label if isinstance(label, tuple) else (str(label),)


def _as_string(cell: Any) -> str:
    if cell is None or isinstance(cell, str):
        return cell or ""
    return json.dumps(cell, ensure_ascii=False, default=str)


def _text(cell: Cell, place: str) -> str:
    if not isinstance(cell, str):
        fault = "missing or null" if cell is None else "a list"
        raise UserError(f"{place}: the text is {fault}. Give a string, or check --text_columns.")
    return cell
