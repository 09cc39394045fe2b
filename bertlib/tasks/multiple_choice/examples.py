"""The questions of a command's tables, and the batches that train on them."""

import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bertlib import console
from bertlib.data import files, questions, row_choice
from bertlib.data.questions import Question, QuestionTable
from bertlib.errors import UserError, quoted
from bertlib.evaluation.metrics import MULTIPLE_CHOICE
from bertlib.tasks import overview
from bertlib.tasks.classification import table_columns
from bertlib.tasks.classification.sources import SourceSettings
from bertlib.tasks.multiple_choice.predicting import EncodedQuestions
from bertlib.tokenizer.interface import Tokenizer
from bertlib.training.settings import AUTO


class Tables:
    """Reads the questions that a command needs: `train`, `dev` and `test`, of which any may be [].

    `stored` is the `record` of the training that is continued or used. A later command needs that
    to read its tables alike, and to hold out the same rows.
    """

    def __init__(self, settings: SourceSettings, stored: Mapping[str, Any]) -> None:
        self._settings = settings
        self.record = {**stored, "problem_type": MULTIPLE_CHOICE}
        self.held_out: str | None = None  # what the automatic recipe chose, and why
        self.kept: dict[str, dict[str, str]] = {}  # by place, the cells of --keep_columns
        self.train: list[Question] = []
        self.dev: list[Question] = []
        self.test: list[Question] = []
        self._wanted = questions.Wanted(
            settings.text_columns or (),
            settings.choice_columns or (),
            [settings.label_column] if settings.label_column else (),
            stored.get("columns", {}),
        )
        is_automatic = settings.recipe == AUTO and settings.do_train
        if settings.do_train and not settings.train_file:
            raise UserError("Give --train_file.")
        if settings.train_file and (settings.do_train or not settings.eval_file):
            self._read_train(settings.train_file)
            self._hold_out(stored, may_choose=is_automatic and not stored)
        if settings.eval_file and (settings.needs_dev_data or is_automatic):
            self.dev = self._answered(self._open(settings.eval_file, has_labels=True))
            if is_automatic:
                row_choice.warn_of_copies(_keys(self.train), _keys(self.dev), settings.eval_file)
        if settings.needs_dev_data and not self.dev:
            raise UserError("Give --eval_file, or --train_file with --eval_fraction.")
        if settings.do_predict:
            if not settings.predict_file:
                raise UserError("Give --predict_file.")
            self.to_predict = self._open(settings.predict_file, has_labels=False)
            self.test = list(self.to_predict.questions())
            if not self.test:
                raise UserError(f"{settings.predict_file} has no questions. Check the file.")

    def _open(self, path: str, has_labels: bool) -> QuestionTable:
        settings = self._settings
        options = settings.table_options(settings.header)
        opened = questions.open_table(path, options, self._wanted, has_labels)
        if settings.keep_columns:
            names = [name.strip() for name in settings.keep_columns]
            may_lack = path != (settings.predict_file or settings.eval_file or path)
            columns = table_columns.kept_columns(opened.table, names, may_lack)
            cells = table_columns.kept_cells(opened.table, columns)
            self.kept.update(zip((own.place for own in opened.questions()), cells, strict=False))
        return opened

    def _answered(self, opened: QuestionTable) -> list[Question]:
        if self._settings.empty_labels:
            self.record["empty_labels"] = self._settings.empty_labels
        return opened.answered(skips_unlabelled=self.record.get("empty_labels") == "skip")

    def _read_train(self, train_file: str) -> None:
        settings = self._settings
        paths = files.training_files(train_file, settings.eval_file, settings.predict_file)
        for path in paths:
            opened = self._open(path, has_labels=True)
            self.train += self._answered(opened)
            if path == paths[0]:  # which the other files follow
                self.first = opened
                self.record["columns"] = opened.record()
                self._wanted = dataclasses.replace(self._wanted, trained=opened.record())

    def _hold_out(self, stored: Mapping[str, Any], may_choose: bool) -> None:
        settings = self._settings
        fraction = settings.eval_fraction
        row_choice.require_share(fraction)
        if fraction and settings.eval_file:
            console.warn("--eval_fraction is ignored, since there is an --eval_file.")
            fraction = None
        if fraction and stored:
            row_choice.require_unseen(fraction, stored.get("eval_fraction", 0))
        if fraction is None:
            fraction = stored.get("eval_fraction")

        split = None
        seed = settings.random_seed
        if fraction:
            path = settings.train_file or ""
            split = row_choice.split(_keys(self.train), fraction, stored, path, seed=seed)
        elif may_choose and fraction is None and not settings.eval_file:
            needs_dev = settings.needs_dev_data
            split, self.held_out = row_choice.automatic_split(_keys(self.train), seed, needs_dev)
        if split:
            self.record |= split.record
            self.dev = [self.train[at] for at in np.flatnonzero(split.is_held_out)]
            self.train = [self.train[at] for at in np.flatnonzero(~split.is_held_out)]

    def describe_columns(self) -> str:
        first = self.first
        texts, choices, labels = (
            overview.columns(first.table.headings(columns), columns)
            for columns in (first.texts, first.choices, first.labels)
        )
        return f"questions from {texts}, choices from {choices}, labels from {labels}"


def _keys(rows: Sequence[Question]) -> list[row_choice.Example]:
    """Questions are copies if their choices are the same too, in whatever order."""
    return [((row.text, "\n".join(sorted(row.choices))), None) for row in rows]


class Examples(EncodedQuestions):
    """One split, encoded. `targets` [N] are the right choices' positions along the axis C."""

    label_smoothing = 0.0

    def __init__(self, rows: Sequence[Question], tokenizer: Tokenizer, length: int) -> None:
        super().__init__(rows, tokenizer, length)
        targets = []
        for row, order in zip(rows, self.orders, strict=True):
            texts = [row.choices[at] for at in order]
            targets.append(0 if row.answer is None else texts.index(row.choices[row.answer]))
        self.targets = np.array(targets, np.int32)
        self._choice_lengths = self.spread(self.sequences.lengths, 0)  # [N, C]
        self.lengths = self._choice_lengths.sum(axis=1)  # the tokens that the model reads for each

    def summary(self) -> str:
        """Tells one split from another, in the record of a run."""
        checksum = zlib.crc32(self.targets.tobytes(), self.sequences.checksum())
        return f"{len(self)} questions (checksum {checksum:08x})"

    def rows_of(self, numbers: np.ndarray) -> np.ndarray:
        """[B, C]: these questions' rows in `sequences`. The first stands in for an absent one."""
        exists = self.exists[numbers]
        return self.firsts[numbers, None] + np.arange(exists.shape[1]) * exists

    def batch(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        """What `BertMultipleChoice.loss_sums` reads."""
        exists = self.exists[numbers]
        batch = {
            name: values.reshape(*exists.shape, -1).transpose(0, 2, 1)  # [B, L, C]
            for name, values in self.sequences.batch(self.rows_of(numbers).ravel()).items()
        }
        is_right = self.targets[numbers, None] == np.arange(exists.shape[1])
        even = exists / self.counts[numbers, None]
        targets = is_right * (1 - self.label_smoothing) + even * self.label_smoothing
        return batch | {
            "input_mask": batch["input_mask"].max(axis=2),  # [B, L]: of the longest choice
            "choice_lengths": self._choice_lengths[numbers].astype(np.int32),
            "targets": targets.astype(np.float32),
        }

    def show(self, tables: Tables, tokenizer: Tokenizer) -> None:
        """Prints what was understood of this training split."""
        more = f", and {len(tables.dev):,} to evaluate on" if tables.dev else ""
        fewest = self.counts.min()
        most = self.counts.max()
        room = self.sequences.max_length
        facts = [
            ("Rows", f"{len(self):,}{more}"),
            ("Columns", tables.describe_columns()),
            ("Choices", f"{fewest} to {most}" if fewest < most else str(most)),
            ("Labels", f"each is {tables.first.label_form}"),
            ("Cut", f"{self.is_truncated.mean():.1%} of the rows, to {room} tokens"),
        ]
        for number, row in enumerate(self.questions[: overview.EXAMPLE_COUNT]):
            right = self.firsts[number] + self.targets[number]
            tokens = overview.tokens(self.sequences, right, tokenizer)
            facts.append(("Example", f"{tokens} -> {quoted(row.choices[row.answer or 0])}"))
        overview.show(facts)
