"""A teacher's verdicts on a student's texts, and the two models side by side."""

import hashlib
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bertlib import console
from bertlib.data import column_choice, files, text_tables
from bertlib.data.labelled_text import Row
from bertlib.errors import UserError, listed
from bertlib.evaluation.metrics import Calibration
from bertlib.hardware import EngineSettings
from bertlib.inference.predictor import Predictor
from bertlib.tasks.classification import glue
from bertlib.tasks.classification.examples import Examples
from bertlib.tasks.classification.outcome import Outcome
from bertlib.tasks.classification.sources import Source
from bertlib.training import kept_files
from bertlib.training.run import OutputFolder

COMPARISON_NAME = "distillation.tsv"

_CHUNK_ROWS, _WARM_UP_ROWS, _ROWS_WITHOUT_DEV = 2048, 32, 512


class _Classifier:
    """A finished model."""

    def __init__(self, name: str, settings: EngineSettings, model_class: Any):
        self.name = name
        self.model = Predictor(name, engine=settings.engine, precision=settings.precision)
        if self.model.task != "classify":
            raise UserError(f"{self.name} is no finished classifier. Give one as --teacher.")
        self._classify = self.model.handler("classify")

    def logits(self, rows: Sequence[Row], source: Source) -> np.ndarray:
        """In the order of the source's labels."""
        classify = self._classify
        logits = classify.logits([(row.text_a, row.text_b or "") for row in rows])
        names = classify.labels or list(map(str, range(logits.shape[1])))
        if classify.problem_type != source.problem_type:
            raise UserError(
                f"{self.name} was trained for {classify.problem_type}, but this task is "
                f"{source.problem_type}. Choose another --teacher."
            )
        return logits[:, _columns(names, source, self.name)] if source.labels else logits

    def trial(self, examples: Examples) -> list[str]:
        """Its score, its size and its speed."""
        rows, source = examples.rows, examples.source
        self.logits(rows[:_WARM_UP_ROWS], source)
        start = time.perf_counter()
        outcome = Outcome.of_logits(examples, self.logits(rows, source))
        rate = len(rows) / (time.perf_counter() - start)
        if thresholds := self._classify.thresholds:
            order = _columns(self._classify.labels, source, self.name)
            outcome = outcome.calibrated(Calibration(None, [thresholds[at] for at in order]))
        score = outcome.figures()[source.metrics[0]]
        return [f"{score:.4f}", f"{self._parameters() / 1e6:.3g}", f"{rate:.1f}"]

    def _parameters(self) -> float:
        found = self.model.stored
        if not (found and found.weight_paths):  # an ONNX export
            return math.nan
        return found.read(lambda own: sum(math.prod(own.shapes[n]) for n in own.model_names()))


def _columns(names: Sequence[str], source: Source, teacher: str) -> list[int]:
    """Labels match by name. Where one side has only numbers, those count the other's."""
    task = next((task for task in glue.TASKS if task.name == source.name), None)
    names = task.own_labels(list(names)) if task else names
    numbers = list(map(str, range(len(names))))
    spellings: tuple[Callable[[str], str], ...] = str, str.casefold
    for spell in spellings:
        theirs, ours = list(map(spell, names)), list(map(spell, source.labels))
        if sorted(theirs) == sorted(ours):
            return list(map(theirs.index, ours))
    if sorted(source.labels) == sorted(numbers):
        return list(map(int, source.labels))
    raise UserError(
        f"{teacher} has the labels {listed(names)}, but the data has {listed(source.labels)}. "
        "Rename the data's labels to the teacher's, or choose another --teacher."
    )


class Teacher:
    def __init__(self, settings: Any, folder: OutputFolder, model_class: Any):
        self._folder = folder
        engine = EngineSettings(
            engine=settings.teacher_engine or settings.engine,
            precision=settings.teacher_precision or settings.precision,
        )
        engine.check_engine()
        self._classes = (model_class,)
        self._teacher = _Classifier(settings.teacher, engine, *self._classes)

    def logits(self, examples: Examples) -> np.ndarray:
        rows, source = examples.rows, examples.source
        digest = hashlib.sha256(repr([self._teacher.model.digest(), source.labels]).encode())
        for row in rows:
            digest.update(repr(row[:2]).encode())

        def write(path: str) -> None:
            parts = []
            for start in range(0, len(rows), _CHUNK_ROWS):
                parts.append(self._teacher.logits(rows[start : start + _CHUNK_ROWS], source))
                console.say(f"The teacher has read {sum(map(len, parts)):,} of {len(rows):,} rows.")
            with files.atomic_write(path) as file:
                np.save(file, np.concatenate(parts))

        name = f"teacher_logits-{digest.hexdigest()[:16]}.npy"
        return np.load(kept_files.kept(self._folder, name, write))

    def compare(self, dev: Examples | None, train: Examples | None) -> None:
        """Runs the teacher and the folder's model alike, from raw text."""
        examples = dev or (train and train.of(train.rows[:_ROWS_WITHOUT_DEV]))
        if not examples:
            return
        engine = self._teacher.model.settings  # which an export may have changed
        student = _Classifier(self._folder.name, engine, *self._classes)
        table = [
            ["model", examples.source.metrics[0], "million_parameters", "texts_per_second"],
            ["teacher", *self._teacher.trial(examples)],
            ["student", *student.trial(examples)],
        ]
        path = self._folder.path(COMPARISON_NAME)
        files.write_text(path, "".join("\t".join(row) + "\n" for row in table))
        rows = f"{len(examples):,} {'dev' if dev else 'training'} rows"
        console.say(f"On {rows}, {engine.engine} in {engine.precision}:\n{console.aligned(table)}")


def with_unlabelled(settings: Any, train: Examples) -> Examples:
    """The training rows, and after them those of --unlabelled_file."""
    if not (path := settings.unlabelled_file):
        return train
    count = 1 if train.rows[0].text_b is None else 2
    trained = (train.source.record() or {}).get("columns", {}).get("text_names", ())
    usual = [names for names in (trained, *column_choice.USUAL_TEXTS) if len(names) == count]
    table = text_tables.open_table(path, settings.table_options(settings.header), (), usual)
    columns = list(range(count))
    if table.names or table.width != count:
        names = next((names for names in usual if all(map(table.has, names))), None)
        if names is None:
            raise UserError(
                f"{path}: --unlabelled_file needs the column(s) {listed(usual[0])}, or "
                f"{count} without a header. {table.describe_columns()}"
            )
        columns = [table.find(name, "unlabelled_file") for name in names]
    rows = []
    for number, cells in table.rows(columns):
        texts = [text_tables.as_text(cell, table.place(number)) for cell in cells]
        rows += [Row(texts[0], "".join(texts[1:]), None, table.place(number))] * any(texts)
    if not rows:
        raise UserError(f"{path} has no texts. Check that it is the right file.")
    console.say(f"Read {len(rows):,} rows without labels from {path}.")
    return train.of([*train.rows, *rows])
