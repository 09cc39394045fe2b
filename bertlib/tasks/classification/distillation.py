"""Distillation: a teacher's logits for a student's texts, and the two models side by side."""

import dataclasses
import hashlib
import math
import os
import re
import shutil
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bertlib import console
from bertlib.data import files, table_files
from bertlib.data.labelled_text import Row
from bertlib.data.table import TEXTS, Role
from bertlib.errors import UserError, listed, quoted
from bertlib.evaluation.metrics import CLASSIFICATION, Calibration, confusion_rows
from bertlib.hardware import ENGINES, PRECISIONS
from bertlib.inference.predictor import Predictor
from bertlib.models import metadata, saving
from bertlib.models.finding import find_model
from bertlib.models.weights import Weights
from bertlib.settings import setting
from bertlib.tasks.classification import glue, table_columns
from bertlib.tasks.classification.examples import Examples, SoftLabels
from bertlib.tasks.classification.outcome import Outcome, fitted_to
from bertlib.tasks.classification.sources import Source, SourceSettings
from bertlib.training.output_folder import digest
from bertlib.training.run import START_ANEW, Run

COMPARISON_NAME = "distillation.tsv"

_TAUGHT_BY = "teacher_logits"  # a key of the metadata
_ROWS_BY_CHANCE = 10  # that another order of the classes may gain
_CHUNK_ROWS = 2048
_WARM_UP_ROWS = 32
_ROWS_WITHOUT_DEV = 512


class DistillationSettings(SourceSettings):
    teacher: str | None = setting(None, "A finished classifier, whose soft labels are learned too.")
    unlabelled_file: str | None = setting(None, "More texts, which the teacher alone labels.")
    teacher_weight: float = setting(0.8, "Its share of a labelled row's loss.", most=1)
    teacher_temperature: float = setting(2.0, "Softens both models' outputs.", least=0.1, most=100)
    teacher_engine: str | None = setting(None, "By default --engine.", choices=tuple(ENGINES))
    teacher_precision: str | None = setting(None, "By default --precision.", choices=PRECISIONS)
    keep_layers: int | None = setting(None, "Start from only so many lower layers of the model.")


def keep_lower_layers(run: Run[DistillationSettings]) -> None:
    """For --keep_layers, cuts --init_checkpoint down into the output folder, to start from that."""
    settings = run.settings
    count = settings.keep_layers or 0
    if not settings.init_checkpoint and metadata.ModelMetadata.read(run.folder):
        return
    if settings.bert_config_file or not settings.init_checkpoint:
        raise UserError("--keep_layers needs --init_checkpoint, and no --bert_config_file.")
    found = find_model(settings.init_checkpoint)
    config = found.config()
    if count > (depth := config["num_hidden_layers"]):
        raise UserError(f"--keep_layers is {count}, but {found.name} has only {depth}. Lower it.")

    def lower_part(stored: Weights) -> dict[str, Any]:
        return {
            name: stored.read(name)
            for name in stored.model_names()
            if all(int(layer) < count for layer in re.findall(r"/layer_(\d+)/", name))
        }

    def write(path: str) -> None:
        saving.save(
            os.path.dirname(path),
            found.read(lower_part),
            config | {"num_hidden_layers": count},
            found.stored_tokenizer(),
            dataclasses.replace(found.metadata.without_calibration(), last_step=None),
            overwrite=True,
        )

    name = f"first_layers-{digest([], found.read(Weights.digest), count)}/{metadata.FILE_NAME}"
    run.settle(init_checkpoint=os.path.dirname(run.output.kept(name, write)))


def remove_lower_layers(run: Run) -> None:
    """Deletes what `keep_lower_layers` wrote, which a finished run no longer needs."""
    for name in files.list_dir(run.folder):
        if run.is_chief and re.fullmatch(r"first_layers-[0-9a-f]{16}", name):
            shutil.rmtree(run.path(name), ignore_errors=True)


class Teacher:
    """The finished classifier that --teacher names."""

    def __init__(self, run: Run[DistillationSettings]) -> None:
        self._run = run
        settings = run.settings
        self._predictor = Predictor(
            settings.teacher or "",
            engine=settings.teacher_engine or settings.engine,
            precision=settings.teacher_precision or settings.precision,
        )
        if self._predictor.task != "classify":
            raise UserError(f"{settings.teacher} is no finished classifier. Give one as --teacher.")

    def soft_labels(self, examples: Examples) -> SoftLabels:
        """Its logits for the examples. They are computed once, and kept for a resumed run."""
        run = self._run
        rows = examples.rows
        source = examples.source
        texts = (f"{row.text_a} {row.text_b or ''}" for row in rows)
        run.require_known_text(
            texts, f"--teacher={run.settings.teacher}", self._predictor.tokenizer
        )
        key = hashlib.sha256(repr([self._predictor.digest(), source.labels]).encode())
        for row in rows:
            key.update(repr((row.text_a, row.text_b)).encode())

        name = f"teacher_logits-{key.hexdigest()[:16]}.npy"
        if run.earlier.other.get(_TAUGHT_BY, name) != name:
            raise UserError(
                f"{run.folder} holds a student of another teacher, or of other unlabelled texts. "
                + START_ANEW
            )
        run.metadata.other[_TAUGHT_BY] = name

        def write(path: str) -> None:
            parts = []
            for start in range(0, len(rows), _CHUNK_ROWS):
                parts.append(_logits(self._predictor, rows[start : start + _CHUNK_ROWS], source))
                console.say(f"The teacher has read {sum(map(len, parts)):,} of {len(rows):,} rows.")
            with files.atomic_write(path) as file:
                np.save(file, np.concatenate(parts))

        logits = np.load(run.output.kept(name, write))
        if source.problem_type == CLASSIFICATION:
            _require_same_order(examples, logits, self._predictor)
        return SoftLabels(logits, run.settings.teacher_weight, run.settings.teacher_temperature)

    def compare(self, dev: Examples | None, train: Examples | None) -> None:
        """Runs the teacher and the folder's model alike, from raw text, and writes a table."""
        examples = dev or (train and train.of(train.rows[:_ROWS_WITHOUT_DEV]))
        if not examples:
            return
        used = self._predictor.settings  # which an export may have changed
        student = Predictor(self._run.folder, engine=used.engine, precision=used.precision)
        table = [
            ["model", examples.source.metrics[0], "million_parameters", "texts_per_second"],
            ["teacher", *_trial(self._predictor, examples)],
            ["student", *_trial(student, examples)],
        ]
        text = "".join("\t".join(row) + "\n" for row in table)
        files.write_text(self._run.path(COMPARISON_NAME), text)
        rows = f"{len(examples):,} {'dev' if dev else 'training'} rows"
        console.say(f"On {rows}, {used.engine} in {used.precision}:\n{console.aligned(table)}")


def _logits(predictor: Predictor, rows: Sequence[Row], source: Source) -> np.ndarray:
    """In the order of the source's labels."""
    classify = predictor.handler("classify")
    if classify.problem_type != source.problem_type:
        raise UserError(
            f"{predictor.name} was trained for {classify.problem_type}, but this task is "
            f"{source.problem_type}. Choose another --teacher."
        )
    logits = classify.logits([(row.text_a, row.text_b or "") for row in rows])
    names = classify.labels or list(map(str, range(logits.shape[1])))
    return logits[:, _columns(names, source, predictor.name)] if source.labels else logits


def _require_same_order(examples: Examples, logits: np.ndarray, teacher: Predictor) -> None:
    """Numbers count the teacher's classes in its order, but the rows may show that they do not."""
    labels = examples.source.labels
    names = teacher.handler("classify").labels
    if not names or sorted(names) == sorted(labels) or not all(map(str.isdecimal, labels)):
        return
    is_labelled = np.array([row.label is not None for row in examples.rows])
    confusion = np.array(list(confusion_rows(examples.targets[is_labelled], logits[is_labelled])))
    usual = confusion.argmax(axis=1)  # for each label, the teacher's commonest answer
    fits_otherwise = confusion.max(axis=1).sum() > 2 * confusion.trace() + _ROWS_BY_CHANCE
    if fits_otherwise and len(set(usual)) > 1:
        wrong = np.flatnonzero(usual != np.arange(len(labels)))[0]
        raise UserError(
            f"{teacher.name} has its classes in another order than the data: it takes most rows of "
            f"{quoted(labels[wrong])} for {quoted(labels[usual[wrong]])}. "
            f"Give the data the teacher's labels, {listed(names)}."
        )


def _trial(predictor: Predictor, examples: Examples) -> list[str]:
    """A model's score, its size and its speed."""
    rows = examples.rows
    source = examples.source
    classify = predictor.handler("classify")
    _logits(predictor, rows[:_WARM_UP_ROWS], source)
    start = time.perf_counter()
    outcome = Outcome.of_logits(examples, _logits(predictor, rows, source))
    rate = len(rows) / (time.perf_counter() - start)
    if classify.thresholds:
        order = _columns(classify.labels, source, predictor.name)
        thresholds = [classify.thresholds[at] for at in order]
        rows_fitted = fitted_to(predictor.stored.metadata) if predictor.stored else None
        outcome = outcome.calibrated(Calibration(None, thresholds, rows_fitted))
    score = outcome.figures()[source.metrics[0]]

    parameters = math.nan  # of an ONNX export
    if predictor.stored and predictor.stored.weight_paths:
        parameters = predictor.stored.read(
            lambda own: sum(math.prod(own.shapes[name]) for name in own.model_names())
        )
    return [f"{score:.4f}", f"{parameters / 1e6:.3g}", f"{rate:.1f}"]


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


def with_unlabelled(settings: DistillationSettings, train: Examples) -> Examples:
    """The training rows, and after them those of --unlabelled_file."""
    path = settings.unlabelled_file or ""
    count = 1 if train.rows[0].text_b is None else 2
    trained = (train.source.record() or {}).get("columns", {}).get("text_names", ())
    usual = [names for names in (trained, *table_columns.USUAL_TEXTS) if len(names) == count]
    role = Role(TEXTS, usual, by_width={count: range(count)})
    options = settings.table_options(settings.header)
    table = table_files.read_table(path, options, [role], may_be_lines=True)
    rows = [
        Row(texts[0], "".join(texts[1:]), None, place)
        for place, texts in table.texts(table.columns(role))
        if any(texts)
    ]
    if not rows:
        raise UserError(f"{path} has no texts. Check that it is the right file.")
    console.say(f"Read {len(rows):,} rows without labels from {path}.")
    return train.of([*train.rows, *rows])
