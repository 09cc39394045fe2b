"""Examples from a user's own tables, and what a model must remember of them."""

import dataclasses
import functools
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from bertlib import console
from bertlib.data import labelled_text, row_choice, table_files
from bertlib.data.delimited import is_column_number, name_key
from bertlib.data.labelled_text import Cell, Label, Row, is_number, tidy_label
from bertlib.data.table import LABEL, TEXTS, Role, Table, counted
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
_SPLIT_KEYS = (
    "eval_fraction", "split", "held_out", "split_rows", "split_checksum", "split_seed", "stratify",
)  # fmt: skip
_FILE_FLAGS = {"train": "train_file", "dev": "eval_file", "test": "predict_file"}
_DECIMAL_MARKS = {"point": ".", "comma": ","}


def _choice(help_text: str, *choices: str) -> Any:
    return setting(None, help_text, choices=choices, ignores_case=True)


class TableSettings(table_files.FormSettings):
    """The flags that name a classifier's own tables, and say how to read them."""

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
        None,
        "By default the model's, or classification, or for a column of scores regression.",
        choices=PROBLEM_TYPES,
        ignores_case=True,
    )
    eval_fraction: float | None = setting(
        None,
        "Without --eval_file, the share of --train_file to hold out, drawn with --random_seed.",
        least=-math.inf,
    )
    stratify: bool | None = setting(
        None,
        "Whether --eval_fraction holds out its share of each class, as it does by default. If "
        "given, even a class of two rows is on both sides.",
    )
    keep_columns: list[str] | None = setting(
        None, "Columns to copy into the tables of predictions, or * for all."
    )
    header: bool | None = setting(None, "Whether tables have a header, where they do not show it.")
    label_case: str | None = _choice("Whether 'Yes' and 'yes' are one label.", "ignore", "keep")
    empty_labels: str | None = _choice(
        "What to do with a row without a label. With keep, marks such as NaN and -1 are classes.",
        "refuse",
        "skip",
        "keep",
    )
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
    """The tables that the settings name.

    Args:
        settings: The flags.
        stored: The `record()` of an earlier training.
        seed: Draws the held-out rows.
        is_automatic: Whether to choose what the flags leave open. `choices` then tells what was
            chosen, as pairs of a topic and a line with the choice and its reason.
        needs_dev: Whether even a small table must give up rows to evaluate on.
    """

    def __init__(
        self,
        settings: TableSettings,
        stored: dict[str, Any] | None,
        seed: int,
        is_automatic: bool = False,
        needs_dev: bool = False,
    ) -> None:
        self.choices: list[tuple[str, str]] = []
        self._settings = settings
        self._stored = stored or {}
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
        if settings.text_columns and len(settings.text_columns) > 2:
            raise UserError(
                f"--text_columns names {listed(settings.text_columns)}. Give one column or two."
            )
        self._options = settings.table_options(settings.header)
        self._label_case = self._setting("label_case")
        self._eval_fraction = self._choose_eval_fraction()
        self._seed = seed or 0
        self._is_split_by_position = "split_seed" in self._stored  # as earlier releases did
        self._open = functools.cache(self._open_table)
        self._form = functools.cache(self._find_form)
        self._no_label_marks: set[str] = set()
        if self.problem_type == CLASSIFICATION:
            self._survey_labels()
        self.metrics: tuple[str, ...] = metrics.KEYS[self.problem_type]
        self.labels: tuple[str, ...] = self._find_labels()
        is_new = self.has("train") and not ("columns" in self._stored or self._stored.get("labels"))
        if is_automatic and is_new and not settings.eval_file and settings.eval_fraction is None:
            self._hold_out_automatically(needs_dev)
        if settings.stratify and not self._eval_fraction:
            raise UserError(
                "--stratify shapes a held-out part. Give --eval_fraction too, and no --eval_file."
            )

    def _hold_out_automatically(self, needs_dev: bool) -> None:
        split, choice = row_choice.automatic_split(
            list(self._examples("train")), self._seed, needs_dev, self._settings.stratify
        )
        self.choices.append(("Held out", choice))
        if split:
            self._split = split
            self._eval_fraction = split.record["eval_fraction"]

    def _examples(self, kind: str) -> Iterator[row_choice.Example]:
        return (((row.text_a, row.text_b or ""), row.label) for row in self._matched(kind))

    def has(self, kind: str) -> bool:
        """Whether there are rows for "train", "dev" or "test"."""
        if kind == "dev" and self._eval_fraction and self.has("train"):
            return True
        return bool(getattr(self._settings, _FILE_FLAGS[kind]))

    def _survey_labels(self) -> None:
        """Tells whether the training file's labels are scores, and which of them mean no label."""
        classes = {label.casefold() for label in self._stored.get("labels") or ()}
        if not classes and self.has("train"):
            table, columns = self._open("train")
            cells = Counter(cell for _, (cell,) in table.rows(columns.labels) if type(cell) is str)
            counts: Counter[str] = Counter()
            for cell in filter(None, cells):
                counts[tidy_label(cell)] += cells[cell]
            (heading,) = table.headings(columns.labels)
            is_open = not self._setting("problem_type")
            if is_open and labelled_text.are_scores(counts, heading, table.path):
                console.say(
                    f"{table.path}: the labels are read as scores. If they are classes, give "
                    "--problem_type=classification."
                )
                self.problem_type = REGRESSION
            classes = {label.casefold() for label in counts}
            classes -= labelled_text.marks_of_no_label(counts)
        if self._setting("empty_labels") != "keep":
            self._no_label_marks = set(labelled_text.NO_LABEL_MARKS - classes)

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
        labels = labelled_text.collect(
            rows,
            self._label_case,
            table.path,
            is_multi,
            refuses_lists=not self._setting("problem_type"),
        )
        if len(labels) < (2 if self.problem_type == CLASSIFICATION else 1):
            found = f"only the label {listed(labels)}" if labels else "no labels"
            raise UserError(
                f"{table.path} has {found}, so there is nothing to tell apart. "
                "Check --label_column."
            )
        return labels

    def record(self) -> dict[str, Any]:
        """What a later command needs, to read the tables and hold out their rows alike."""
        record = {**self._stored, "problem_type": self.problem_type, "labels": list(self.labels)}
        if self.has("train"):
            record["columns"] = self._open("train")[1]._asdict()
            for name in ("label_case", "empty_labels", "label_separator"):
                if self._setting(name):
                    record[name] = self._setting(name)
            if not self._eval_fraction:  # so every row is trained on
                record = {name: value for name, value in record.items() if name not in _SPLIT_KEYS}
            elif self._is_split_by_position:
                record["eval_fraction"] = self._eval_fraction
            elif "split" not in record:
                record |= self._split.record
        return record

    def table_to_predict(self) -> Table:
        return self._open("test")[0]

    def describe_columns(self) -> str:
        table, columns = self._open("train")
        texts = overview.columns(table.headings(columns.texts), columns.texts)
        labels = overview.columns(table.headings(columns.labels), columns.labels)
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
        if not self._is_split_by_position:
            is_held_out = self._split.is_held_out
        else:
            if kind == "dev":
                self._require_same_rows()
            is_held_out = self._split_by_position(self._eval_fraction)
        return itertools.compress(self._matched("train"), is_held_out == (kind == "dev"))

    @functools.cached_property
    def _split(self) -> row_choice.Split:
        return row_choice.split(
            self._examples("train"),
            self._eval_fraction or 0,
            self._stored,
            self._open("train")[0].path,
            seed=self._seed,
            stratify=self._settings.stratify,
        )

    def _split_by_position(self, fraction: float) -> np.ndarray:
        labels = [row.label for row in self._matched("train")]
        seed, stratify = self._stored["split_seed"] or 0, self._stored.get("stratify", False)
        is_held_out = row_choice.split_by_position(labels, fraction, seed, stratify)
        row_choice.require_both_sides(is_held_out, fraction, self._open("train")[0].path)
        return is_held_out

    def _require_same_rows(self) -> None:
        """A split by position holds only for the file that it was drawn from."""
        count = checksum = 0
        for row in self._read("train"):
            label = f" {row.label}" if self._stored.get("stratify") else ""
            text = f"{row.text_a} {row.text_b or ''}"
            checksum = row_choice.add_to_checksum(checksum, text, label)
            count += 1
        found = {"split_rows": count, "split_checksum": checksum}
        if any(self._stored.get(name, value) != value for name, value in found.items()):
            raise row_choice.changed_file(self._open("train")[0].path)

    def check_older_split(self, were_trained_on: Callable[[Iterator[Row]], bool]) -> None:
        """The first release kept no checksum of the file, but one of the encoded training rows."""
        is_older = "split_rows" in self._stored and "split_checksum" not in self._stored
        if is_older and self.has("dev") and not self._settings.eval_file:
            is_held_out = self._split_by_position(self._stored["eval_fraction"])
            if not were_trained_on(itertools.compress(self._matched("train"), ~is_held_out)):
                raise row_choice.changed_file(self._open("train")[0].path)

    def _setting(self, name: str) -> Any:
        return getattr(self._settings, name) or self._stored.get(name)

    def _choose_eval_fraction(self) -> float | None:
        fraction, earlier = self._settings.eval_fraction, self._stored.get("eval_fraction")
        row_choice.require_share(fraction)
        if fraction and self._settings.eval_file:
            console.warn("--eval_fraction is ignored, since there is an --eval_file.")
            return earlier
        if fraction and "columns" in self._stored:
            row_choice.require_unseen(fraction, earlier or 0)
        return earlier if fraction is None else fraction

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
            is_given = bool(given_texts) and not self.has("train")  # and so meant for this file
            names = _allow_for_missing_label(table, trained, is_given)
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
            _compare_with_training(table, trained, self._options.header)
        # A split by position counts every row that was read when it was drawn.
        if kind == "dev" or (kind == "train" and not self._is_split_by_position):
            row_choice.leave_out_rejected(table)
            row_choice.leave_out_totals(table)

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
        text_count = len(columns.texts)
        may_skip = self._setting("empty_labels") == "skip"
        count = 0
        skipped, empty = [], []
        used = columns.texts + columns.labels
        nameless = _nameless_after_texts(table, columns)
        kept = self._kept_cells(kind)
        for number, cells in table.rows(used + nameless):
            place = table.place(number)
            own = next(kept, None)
            if any(cells[len(used) :]):
                table.warn_once(
                    "nameless",
                    f"{place}: the text may go on in the columns "
                    f"{listed([table.names[at] or str(at) for at in nameless])}, which are not "
                    "read. If it does, join those cells to it.",
                )
            del cells[len(used) :]
            if kind == "test":  # where a null is an empty text, which gets no answer
                cells = ["" if cell is None else cell for cell in cells]
            texts = [_text(cell, place) for cell in cells[:text_count]]
            label = None
            if columns.labels:
                label = self._label(kind, cells[text_count:], columns, place)
                if may_skip and (label is None or cells[text_count:] == [""]):
                    skipped.append(place)
                    continue
                if label is None:
                    raise UserError(
                        f"{place}: the label is empty, or a mark such as NaN. Fill it in, or give "
                        "--empty_labels=skip to leave out such rows."
                    )
            if not texts[0]:
                empty.append(place)
            count += 1
            yield Row(texts[0], texts[1] if text_count > 1 else None, label, place, own)
        if not count:
            raise UserError(f"{table.path} has no examples. Check that it is the right file.")
        if columns.labels and len(empty) == count:
            raise UserError(f"{table.path}: all rows have an empty text. Check --text_columns.")
        fates = {"left out for an empty label": skipped, "kept with an empty text": empty}
        for fate, places in fates.items():
            if places:
                more = f"and {len(places) - 1:,} more are" if places[1:] else "is"
                table.warn_once(fate, f"{places[0]}: this row {more} {fate}.")

    def _kept_cells(self, kind: str) -> Iterator[dict[str, str]]:
        """Each row's. Beside a file to predict, the other files need not have these columns."""
        table = self._open(kind)[0]
        settings = self._settings
        names = [name.strip() for name in settings.keep_columns or ()]
        if names == ["*"]:
            columns = list(range(table.width))
        else:
            is_for_dev = kind == "train" and settings.eval_file
            if is_for_dev or (kind != "test" and settings.predict_file):
                names = list(filter(table.has, names))
            columns = [table.find(name, "keep_columns") for name in names]
        headings = table.headings(columns)
        headings = [
            name if name and headings.count(name) == 1 else f"{name} {at}".strip()
            for name, at in zip(headings, columns, strict=True)
        ]
        if columns:
            for _, cells in table.nested_rows(columns):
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
            if cell.casefold() in labelled_text.NO_LABEL_MARKS and not is_number(cell):
                return None
            return labelled_text.score(cell, self._form(kind), place)
        label = tidy_label(cell)
        if label.casefold() not in self._no_label_marks:
            return label or None
        if self._setting("empty_labels") != "skip":
            raise UserError(
                f"{place}: {label!r} seems to mean no label. Give --empty_labels=skip to leave out "
                "such rows, or --empty_labels=keep to train on it as a class."
            )
        return None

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
