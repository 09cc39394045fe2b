"""Examples from a user's own tables, and what a model must remember of them."""

import functools
import itertools
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bertlib import console
from bertlib.data import files, labelled_text, questions, row_choice, table_files
from bertlib.data.delimited import name_key
from bertlib.data.labelled_text import Cell, Label, Row, is_number, tidy_label
from bertlib.data.table import LABEL, TEXTS, Table
from bertlib.errors import UserError, listed
from bertlib.evaluation import metrics
from bertlib.evaluation.metrics import CLASSIFICATION, MULTI_LABEL, PROBLEM_TYPES, REGRESSION
from bertlib.settings import setting
from bertlib.tasks import overview
from bertlib.tasks.classification import column_guess, table_columns
from bertlib.tasks.classification.table_columns import Columns, Opened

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
        None,
        "Your own table to train on: TSV, CSV, JSON, Parquet or Excel. Several may be given, with "
        "commas between them or as a glob.",
    )
    eval_file: str | None = setting(None, "Your own table to evaluate on.")
    predict_file: str | None = setting(None, "Your own table to predict. It needs no labels.")
    text_columns: list[str] | None = setting(
        None,
        "One or two columns, by name or by number from 0. By default the model's, or those "
        "that the table shows.",
    )
    choice_columns: list[str] | None = setting(None, questions.COLUMNS_HELP)
    label_column: str | None = setting(
        None,
        "The labels' column, by name or by number from 0, if the table leaves a doubt. It may be "
        "several columns of 0 and 1, with commas between them.",
    )
    problem_type: str | None = setting(
        None,
        "By default the model's, or as the labels show. New training on choices needs it.",
        choices=(*PROBLEM_TYPES, metrics.MULTIPLE_CHOICE),
        ignores_case=True,
    )
    eval_fraction: float | None = setting(
        None,
        "Without --eval_file, the share of --train_file to hold out, drawn with --random_seed. "
        "--recipe=auto takes a tenth, at most 1,000 rows, and none of a small table.",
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
        is_new = self.has("train") and not ("columns" in self._stored or self._stored.get("labels"))
        self._may_choose = is_automatic and is_new
        is_open = self._may_choose and not self._setting("problem_type")
        self._finder = table_columns.Finder(
            settings.table_options(settings.header),
            settings.text_columns or (),
            settings.label_column or "",
            is_multi=None if is_open else self.problem_type == MULTI_LABEL,
        )
        self._label_case = self._setting("label_case")
        self._eval_fraction = self._choose_eval_fraction()
        self._seed = seed or 0
        self._is_split_by_position = "split_seed" in self._stored  # as earlier releases did
        self._open = functools.cache(self._open_tables)
        self._form = functools.cache(self._find_form)
        self._no_label_marks: set[str] = set()
        if self._may_choose:
            self._note_columns()
        if self.problem_type == CLASSIFICATION:
            self._survey_labels()
        self.metrics: tuple[str, ...] = metrics.KEYS[self.problem_type]
        self.labels: tuple[str, ...] = self._find_labels()
        if self._may_choose and not settings.eval_file and settings.eval_fraction is None:
            self._hold_out_automatically(needs_dev)
        if is_automatic and self.has("train") and settings.eval_file and not self._eval_fraction:
            row_choice.warn_of_copies(
                self._examples("train"), self._examples("dev"), settings.eval_file
            )
        if settings.stratify and not self._eval_fraction:
            raise UserError(
                "--stratify shapes a held-out part. Give --eval_fraction too, and no --eval_file."
            )

    @property
    def _first(self) -> Opened:
        """The first training file, whose columns the others follow."""
        return self._open("train")[0]

    @property
    def train_name(self) -> str:
        """The training file or files, for a message."""
        return files.described([own.table.path for own in self._open("train")])

    def _note_columns(self) -> None:
        table, columns = self._first
        chosen = {}
        if not self._settings.text_columns:
            chosen[TEXTS] = f"texts from {_described(table, columns.texts)}"
        if not self._settings.label_column:
            chosen[LABEL] = f"labels from {_described(table, columns.labels)}"
        reason = "no other column fits" if self._finder.guessed else "by the usual names"
        if chosen:
            self.choices.append(("Columns", f"{', '.join(chosen.values())}: {reason}"))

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
        """Tells what the training files' labels are, and which of them mean no label."""
        classes = {label.casefold() for label in self._stored.get("labels") or ()}
        if not classes and self.has("train"):
            cells = Counter(
                cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
                for own in self._open("train")
                for cell, _ in own.label_cells()
                if isinstance(cell, str) or (self._may_choose and cell is not None)
            )
            counts: Counter[str] = Counter()
            for cell in filter(None, cells):
                counts[tidy_label(cell)] += cells[cell]
            if not self._setting("problem_type"):
                self._choose_problem(counts)
            classes = {label.casefold() for label in counts}
            classes -= labelled_text.marks_of_no_label(counts)
        if self._setting("empty_labels") != "keep":
            self._no_label_marks = set(labelled_text.NO_LABEL_MARKS - classes)

    def _choose_problem(self, counts: Counter[str]) -> None:
        """`counts` has the rows of each cell in the first column of labels."""
        table, columns = self._first
        heading = table.headings(columns.labels)[0]
        if not self._may_choose:
            if labelled_text.are_scores(counts, heading, self.train_name):
                console.say(
                    f"{self.train_name}: the labels are read as scores. If they are classes, give "
                    "--problem_type=classification."
                )
                self.problem_type = REGRESSION
            return
        if len(columns.labels) > 1:
            self.problem_type, reason = MULTI_LABEL, "each label has a column of yes or no"
        elif self._settings.label_separator:
            self.problem_type, reason = MULTI_LABEL, "--label_separator is given"
        else:
            is_guessed = LABEL in self._finder.guessed
            self.problem_type, reason = column_guess.problem(
                counts, heading, self.train_name, is_guessed
            )
        self.choices.append(("Problem", f"{self.problem_type}: {reason}"))

    def _find_labels(self) -> tuple[str, ...]:
        if self.problem_type == REGRESSION:
            return ()
        if self._stored.get("labels"):
            return tuple(self._stored["labels"])
        if not self.has("train"):
            raise UserError(
                "The model has no record of its labels. Give --train_file, to find them there."
            )
        if len(self._first.columns.labels) > 1:
            return tuple(self._first.tick_names())
        rows = ((_names(row.label), row.place) for row in self._read("train"))
        is_multi = self.problem_type == MULTI_LABEL
        labels = labelled_text.collect(
            rows,
            self._label_case,
            self.train_name,
            is_multi,
            refuses_lists=not self._setting("problem_type"),
        )
        if len(labels) < (2 if self.problem_type == CLASSIFICATION else 1):
            found = f"only the label {listed(labels)}" if labels else "no labels"
            remedy = "Check --label_column."
            if labels and getattr(self._settings, "init_checkpoint", None):
                remedy += (
                    " To add a label to a model, give its earlier table too: "
                    "--train_file=old.csv,new.csv."
                )
            raise UserError(
                f"{self.train_name} has {found}, so there is nothing to tell apart. {remedy}"
            )
        return labels

    def record(self) -> dict[str, Any]:
        """What a later command needs, to read the tables and hold out their rows alike."""
        record = {**self._stored, "problem_type": self.problem_type, "labels": list(self.labels)}
        if self.has("train"):
            record["columns"] = self._first.columns._asdict()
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
        return self._open("test")[0].table

    def describe_columns(self) -> str:
        table, columns = self._first
        texts = _described(table, columns.texts)
        return f"texts from {texts}, labels from {_described(table, columns.labels)}"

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
            self.train_name,
            seed=self._seed,
            stratify=self._settings.stratify,
        )

    def _split_by_position(self, fraction: float) -> np.ndarray:
        labels = [row.label for row in self._matched("train")]
        seed, stratify = self._stored["split_seed"] or 0, self._stored.get("stratify", False)
        is_held_out = row_choice.split_by_position(labels, fraction, seed, stratify)
        row_choice.require_both_sides(is_held_out, fraction, self.train_name)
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
            raise row_choice.changed_file(self.train_name)

    def check_older_split(self, were_trained_on: Callable[[Iterator[Row]], bool]) -> None:
        """The first release kept no checksum of the file, but one of the encoded training rows."""
        is_older = "split_rows" in self._stored and "split_checksum" not in self._stored
        if is_older and self.has("dev") and not self._settings.eval_file:
            is_held_out = self._split_by_position(self._stored["eval_fraction"])
            if not were_trained_on(itertools.compress(self._matched("train"), ~is_held_out)):
                raise row_choice.changed_file(self.train_name)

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

    def _open_tables(self, kind: str) -> list[Opened]:
        """The files of "train", "dev" or "test". Only the first kind may have several."""
        settings = self._settings
        path = getattr(settings, _FILE_FLAGS[kind])
        trained = Columns(**self._stored["columns"]) if "columns" in self._stored else None
        known = self.labels if kind == "dev" else self._stored.get("labels") or ()
        if kind == "train":
            paths = files.training_files(path, settings.eval_file, settings.predict_file)
            opened = self._finder.open_for_training(paths, trained, known, self._may_choose)
        else:
            is_alone = not self.has("train")
            trained = trained if is_alone else self._first.columns
            opened = [self._finder.open(path, trained, known, kind == "dev", is_alone)]
        # A split by position counts every row that was read when it was drawn.
        if kind == "dev" or (kind == "train" and not self._is_split_by_position):
            for table, _ in opened:
                row_choice.leave_out_rejected(table)
                row_choice.leave_out_totals(table)
        return opened

    def _find_form(self, kind: str, index: int) -> Any:
        """A file's decimal mark or form of lists, for which all its labels are looked at."""
        cells = self._open(kind)[index].label_cells()
        if self.problem_type == MULTI_LABEL:
            return labelled_text.find_list_form(cells, self._setting("label_separator"))
        if self._settings.decimal_mark:
            return _DECIMAL_MARKS[self._settings.decimal_mark]
        others = (own for at, own in enumerate(self._open(kind)) if at != index)
        return labelled_text.find_decimal_mark(
            cells, (cell for own in others for cell in own.label_cells())
        )

    def _read(self, kind: str) -> Iterator[Row]:
        """The rows of a kind's files, with labels as the files spell them."""
        kept_columns = [self._kept_columns(kind, own) for own in self._open(kind)]
        headings: dict[str, str] = {}  # as the first file to have a column spells it
        for name in itertools.chain.from_iterable(kept_columns):
            headings.setdefault(name_key(name), name)
        for index, columns in enumerate(kept_columns):
            for row in self._read_file(kind, index, columns):
                if headings and len(kept_columns) > 1:
                    own = {name_key(name): cell for name, cell in (row.kept or {}).items()}
                    row = row._replace(kept={headings[key]: own.get(key, "") for key in headings})
                yield row

    def _kept_columns(self, kind: str, opened: Opened) -> dict[str, int]:
        """Beside a file to predict, the other files need not have these columns."""
        settings = self._settings
        is_for_dev = kind == "train" and settings.eval_file
        may_lack = is_for_dev or (kind != "test" and settings.predict_file)
        names = [name.strip() for name in settings.keep_columns or ()]
        return table_columns.kept_columns(opened.table, names, bool(may_lack))

    def _read_file(self, kind: str, index: int, kept_columns: dict[str, int]) -> Iterator[Row]:
        opened = self._open(kind)[index]
        table, columns = opened
        text_count = len(columns.texts)
        may_skip = self._setting("empty_labels") == "skip"
        count = 0
        skipped, empty = [], []
        used = columns.texts + columns.labels
        nameless = opened.nameless_after_texts()
        kept = table_columns.kept_cells(table, kept_columns)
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
                label = self._label(kind, index, cells[text_count:], place)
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

    def _label(self, kind: str, index: int, cells: list[Cell], place: str) -> Label:
        if len(cells) > 1:
            if not any(cells):
                return None
            return tuple(labelled_text.ticked(cells, self._open(kind)[index].tick_names(), place))
        if cells[0] is None:
            return None
        if self.problem_type == MULTI_LABEL:
            return tuple(labelled_text.several(cells[0], self._form(kind, index), place))
        if not (cell := labelled_text.single(cells[0], place)):
            return None
        if self.problem_type == REGRESSION:
            if cell.casefold() in labelled_text.NO_LABEL_MARKS and not is_number(cell):
                return None
            return labelled_text.score(cell, self._form(kind, index), place)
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
        are_headers = len(self._open(kind)[0].columns.labels) > 1
        match = labelled_text.Matcher(self.labels, "ignore" if are_headers else self._label_case)
        order = {label: index for index, label in enumerate(self.labels)}
        for row in self._read(kind):
            label, place = row.label, row.place
            if isinstance(label, str):
                label = match(label, place)
            elif isinstance(label, tuple):
                label = tuple(sorted({match(name, place) for name in label}, key=order.__getitem__))
            yield row._replace(label=label)


def _described(table: Table, columns: list[int]) -> str:
    return overview.columns(table.headings(columns), columns)


def _names(label: Label) -> tuple[str, ...]:
    return label if isinstance(label, tuple) else (str(label),)


def _text(cell: Cell, place: str) -> str:
    if not isinstance(cell, str):
        fault = "missing or null" if cell is None else "a list"
        raise UserError(f"{place}: the text is {fault}. Give a string, or check --text_columns.")
    return cell
