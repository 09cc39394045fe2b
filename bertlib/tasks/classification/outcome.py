"""What a classifier makes of a split: its figures, their calibration, and the files of both."""

import codecs
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from bertlib import console
from bertlib.console import aligned
from bertlib.data import files
from bertlib.data.table_output import delimited_cell
from bertlib.errors import UserError
from bertlib.evaluation import metrics
from bertlib.evaluation.metrics import MULTI_LABEL, REGRESSION, Calibration
from bertlib.inference import answers, batching
from bertlib.inference.text_input import Result
from bertlib.models.checkpoints import step_in
from bertlib.models.metadata import ModelMetadata
from bertlib.tasks.classification import predicting
from bertlib.tasks.classification.examples import Examples
from bertlib.training.run import Run

# A split's suffix goes into the braces.
EVAL_NAMES = (
    "eval_classes{}.tsv",
    "eval_confusion{}.tsv",
    "eval_predictions{}.tsv",
    "report{}.html",
)
PREDICT_NAMES = ("test_results{}.tsv", "test_predictions{}.tsv")

_MOST_CLASSES_ON_CONSOLE = 20
_MOST_CLASSES_IN_CONSOLE_MATRIX = 8
_SAMPLED_ROWS = 512
_FITTED_TO = "calibration_data"  # a key of the metadata


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A classifier's outputs for a split, and the figures that follow from them."""

    examples: Examples
    logits: np.ndarray  # [rows, labels], before any calibration
    scores: np.ndarray  # probabilities, or a regression's values
    losses: np.ndarray
    calibration: Calibration = Calibration()

    @classmethod
    def of(cls, forward: batching.Model, examples: Examples) -> Self:
        texts = examples.texts
        problem_type = examples.source.problem_type
        targets = examples.targets.repeat(texts.counts, axis=0)
        outputs = batching.outputs_in_order(forward, texts.sequences, label_ids=targets)
        if texts.has_windows:
            return cls.of_logits(examples, texts.pooled(outputs["logits"], problem_type))
        return cls(examples, outputs["logits"], outputs["scores"], outputs["loss"])

    @classmethod
    def of_logits(cls, examples: Examples, logits: np.ndarray, temperature: float = 1) -> Self:
        problem_type = examples.source.problem_type
        scaled = logits / temperature
        losses = metrics.losses_of(problem_type, examples.targets, scaled)
        return cls(examples, logits, metrics.scores_of(problem_type, scaled), losses)

    def calibrated(self, calibration: Calibration) -> Self:
        temperature = calibration.temperature
        scaled = self.of_logits(self.examples, self.logits, temperature) if temperature else self
        return dataclasses.replace(scaled, calibration=calibration)

    @property
    def problem_type(self) -> str:
        return self.examples.source.problem_type

    @property
    def labels(self) -> tuple[str, ...]:
        return self.examples.source.labels

    @functools.cached_property
    def predicted(self) -> np.ndarray:
        """In the form of the targets."""
        if self.calibration.thresholds and self.calibration.data == self.examples.summary():
            # Thresholds flatter the rows that they were fitted to.
            return self.scores > metrics.cross_fitted_thresholds(self.examples.targets, self.scores)
        if self.problem_type == MULTI_LABEL:
            return metrics.decisions(MULTI_LABEL, self.scores, self.calibration.thresholds)
        return self.scores[:, 0] if self.problem_type == REGRESSION else self.scores.argmax(axis=1)

    @property
    def is_right(self) -> np.ndarray:
        return (self.predicted == self.examples.targets).reshape(len(self.scores), -1).all(axis=1)

    @property
    def confidences(self) -> np.ndarray:
        """The prediction's probability. With several labels, that of the least sure decision."""
        applies = self.predicted if self.problem_type == MULTI_LABEL else None
        return answers.confidences(self.scores, applies)

    def names(self, target: np.ndarray) -> list[str]:
        """A row's target or prediction in words."""
        if self.problem_type == REGRESSION:
            return [str(target)]
        return [self.labels[at] for at in (np.flatnonzero(target) if target.ndim else [target])]

    def answer(self, row: int) -> Result:
        """A row's result, as a `Predictor` gives it."""
        thresholds = self.calibration.thresholds
        result = predicting.result_of(self.scores[row], self.problem_type, self.labels, thresholds)
        return result | {"truncated": bool(self.examples.texts.is_truncated[row])}

    def figures(self, rows: np.ndarray | slice = slice(None)) -> dict[str, float]:
        targets = self.examples.targets[rows]
        predicted = self.predicted[rows]
        figures = metrics.evaluate(self.problem_type, self.labels, targets, predicted)
        return {name: figures[name] for name in self.examples.source.metrics}

    def reliability(self) -> metrics.Reliability:
        return metrics.Reliability.of(self.problem_type, self.examples.targets, self.scores)

    def results(self, batch_size: int) -> dict[str, float]:
        """The figures for eval_results.txt."""
        losses = self.losses.astype(np.float64)
        # As in the original, `loss` is the mean over batches, where a short last one weighs more.
        batches = np.split(losses, range(batch_size, len(losses), batch_size))
        results = {"eval_loss": losses.mean(), "loss": np.mean([part.mean() for part in batches])}
        if temperature := self.calibration.temperature:
            results["eval_calibration_error"] = self.reliability().error
            results["temperature"] = temperature
        return results | self.figures()


def sample_scores(forward: batching.Model, examples: Examples) -> np.ndarray:
    """[2, rows]: a regression's outputs for rows from all over a split, and those rows' targets."""
    rows = np.arange(0, len(examples), max(len(examples) // _SAMPLED_ROWS, 1))
    size = forward.rows_at(examples.sequences.max_length)
    parts = np.split(rows, range(size, len(rows), size))
    outputs = np.concatenate([forward(examples.batch(part))["logits"][:, 0] for part in parts])
    return np.array([outputs, examples.targets[rows]], np.float64)


def check_calibrate(run: Run, problem_type: str) -> None:
    """Refuses a --calibrate that could not be stored, or would not fit the model."""
    if problem_type == REGRESSION:
        raise UserError("--calibrate needs classes, but the labels are scores. Leave it out.")
    if run.settings.do_train:
        return
    if not run.choice.is_continued:
        raise UserError(
            "--calibrate stores its result with the model, but --output_dir holds none. "
            "Give the folder that the model was trained in, or add --do_train."
        )
    for name in ("max_seq_length", "long_texts", "max_windows"):
        own = getattr(run.settings, name)
        if run.earlier.trained_with(name, own) != own:
            raise UserError(f"--calibrate must read texts as the model does. Leave out --{name}.")


def stored_calibration(run: Run) -> Calibration:
    """That of the weights that the run has ended with."""
    source = run.choice.source
    was_trained = bool(run.metadata.flags)
    if source is None or (was_trained and not run.choice.is_continued):
        return Calibration()
    step = run.step if run.choice.is_continued else source.read(step_in)
    metadata = source.metadata.at_step(step)
    calibration = Calibration(metadata.temperature, metadata.thresholds, fitted_to(metadata))
    if was_trained and calibration.temperature:  # an earlier checkpoint is still the best
        _store(calibration, run)
    elif was_trained and run.earlier.temperature:
        console.warn("The earlier calibration does not fit the new weights, and is dropped.")
    return calibration


def fitted_to(metadata: ModelMetadata) -> str | None:
    """The rows of a model's calibration. If its folder does not say, its training's dev rows."""
    return metadata.other.get(_FITTED_TO, metadata.dev_data)


class Labelled(Protocol):
    targets: np.ndarray

    def summary(self) -> str: ...


def calibrate(run: Run, problem_type: str, dev: Labelled, logits: np.ndarray) -> Calibration:
    """Fits a calibration to the dev rows' logits, and stores it with the model."""

    def error_at(temperature: float | None) -> float:
        scores = metrics.scores_of(problem_type, logits / (temperature or 1))
        return metrics.Reliability.of(problem_type, dev.targets, scores).error

    calibration = Calibration.fit(problem_type, dev.targets, logits)
    calibration = dataclasses.replace(calibration, data=dev.summary())
    before = error_at(None)
    after = error_at(calibration.temperature)
    console.say(
        f"A temperature of {calibration.temperature:.3g} takes the calibration error from "
        f"{before:.4f} to {after:.4f}."
    )
    if calibration.thresholds:
        console.say("Each dev row is scored with thresholds that were fitted without it.")
    if calibration.temperature and not 0.1 < calibration.temperature < 10:
        console.warn(
            "So extreme a temperature means a model that has hardly learned. Train longer."
        )
    _store(calibration, run)
    return calibration


def _store(calibration: Calibration, run: Run) -> None:
    if run.is_chief:
        metadata = ModelMetadata.read(run.folder) or ModelMetadata()
        metadata.temperature = calibration.temperature
        metadata.thresholds = calibration.thresholds
        metadata.calibrated_step = run.step
        metadata.other[_FITTED_TO] = calibration.data
        metadata.write(run.folder)


# The files in which evaluation and prediction leave their results.


def write_evaluation(output_dir: str, suffix: str, outcome: Outcome) -> None:
    """Writes and shows the scores by class and the confusions, and writes each row's result."""
    if outcome.labels:
        scores = outcome.predicted if outcome.problem_type == MULTI_LABEL else outcome.scores
        targets = outcome.examples.targets
        console.say(
            write_class_report(
                output_dir, suffix, outcome.problem_type, outcome.labels, targets, scores
            )
        )
    _write_rows(os.path.join(output_dir, f"eval_predictions{suffix}.tsv"), outcome, is_scored=True)


def write_test_results(output_dir: str, suffix: str, outcome: Outcome) -> None:
    """Writes each row's probabilities, bare as in the original, and with names."""
    thresholds = outcome.calibration.thresholds
    write_predictions(
        output_dir, suffix, outcome.problem_type, outcome.labels, outcome.scores, thresholds
    )
    results, predictions = (name.format(suffix) for name in PREDICT_NAMES)
    if outcome.examples.rows:  # which are there for --keep_columns
        _write_rows(os.path.join(output_dir, predictions), outcome, is_scored=False)
    console.say(f"Wrote {os.path.join(output_dir, results)} and {predictions}.")


def write_class_report(
    output_dir: files.Path,
    suffix: str,
    problem_type: str,
    labels: Sequence[str],
    targets: ArrayLike,
    scores: ArrayLike,
) -> str:
    """Writes eval_classes.tsv and eval_confusion.tsv, and returns a summary to show.

    Regression has neither, and its summary is empty.
    """
    if problem_type == REGRESSION:
        return ""
    targets, scores = np.asarray(targets), np.asarray(scores)
    counts = metrics.class_counts(problem_type, targets, scores)
    ratios = np.stack([counts.precision, counts.recall, counts.f1], axis=1)
    classes = [["label", "precision", "recall", "f1", "examples"]]
    for label, row, examples in zip(labels, ratios, counts.actual, strict=True):
        classes.append([str(label), *(f"{ratio:.4f}" for ratio in row), str(examples)])

    classes_path = os.path.join(output_dir, f"eval_classes{suffix}.tsv")
    confusion_path = os.path.join(output_dir, f"eval_confusion{suffix}.tsv")
    write_table(classes_path, (map(delimited_cell, row) for row in classes))
    names = [delimited_cell(str(label)) for label in labels]
    write_table(confusion_path, _confusion(problem_type, names, targets, scores))
    if len(labels) > _MOST_CLASSES_ON_CONSOLE:
        return f"Scores by class are in {classes_path}, and confusions in {confusion_path}."
    if len(labels) > _MOST_CLASSES_IN_CONSOLE_MATRIX:
        return f"{aligned(classes)}\nThe confusion matrix is in {confusion_path}."
    confusion = list(_confusion(problem_type, list(map(str, labels)), targets, scores))
    return f"{aligned(classes)}\n\n{aligned(confusion)}"


def _confusion(
    problem_type: str, names: list[str], targets: np.ndarray, scores: np.ndarray
) -> Iterator[list[str]]:
    rows: Iterable[np.ndarray]
    if problem_type == MULTI_LABEL:
        actual, predicted, correct = metrics.class_counts(problem_type, targets, scores)
        extra = predicted - correct
        rows = np.stack([correct, extra, actual - correct, len(targets) - actual - extra], 1)
        yield ["label", "true_positive", "false_positive", "false_negative", "true_negative"]
    else:
        rows = metrics.confusion_rows(targets, scores)
        yield ["actual \\ predicted", *names]
    for name, row in zip(names, rows, strict=True):
        yield [name, *map(str, row.tolist())]


def write_predictions(
    output_dir: files.Path,
    suffix: str,
    problem_type: str,
    labels: Sequence[str],
    scores: ArrayLike,
    thresholds: Sequence[float] | None = None,
) -> None:
    """Writes the original's test_results.tsv, and test_predictions.tsv with names and a header."""
    values = np.asarray(scores, np.float32)
    write_table(
        os.path.join(output_dir, f"test_results{suffix}.tsv"), (map(str, row) for row in values)
    )
    write_table(
        os.path.join(output_dir, f"test_predictions{suffix}.tsv"),
        _named_predictions(problem_type, labels, values, thresholds),
    )


def _named_predictions(
    problem_type: str, labels: Sequence[str], scores: np.ndarray, thresholds: Sequence[float] | None
) -> Iterator[list[str]]:
    names = [] if problem_type == REGRESSION else [delimited_cell(str(label)) for label in labels]
    yield ["row", "prediction", *names]
    separator = answers.label_separator(names)
    for number, row in enumerate(scores):
        if problem_type == REGRESSION:
            yield [str(number), str(row.ravel()[0])]
        elif problem_type == MULTI_LABEL:
            applies = metrics.decisions(problem_type, row, thresholds)
            chosen = separator.join(itertools.compress(labels, applies))
            yield [str(number), delimited_cell(chosen), *map(str, row)]
        else:
            yield [str(number), names[row.argmax()], *map(str, row)]


def _write_rows(path: str, outcome: Outcome, is_scored: bool) -> None:
    """Each row's kept cells and verdict; then its texts if `is_scored`, or else all its scores."""
    examples = outcome.examples
    separator = answers.label_separator(outcome.labels)
    rows = examples.rows

    def in_words(targets: np.ndarray) -> Iterable[str]:
        return (separator.join(outcome.names(target)) for target in targets)

    columns: dict[str, Iterable] = {"prediction": in_words(outcome.predicted)}
    if outcome.labels:
        columns["confidence"] = outcome.confidences
    if is_scored:
        columns["actual"] = in_words(examples.targets)
        if outcome.labels:
            columns["correct"] = outcome.is_right.astype(int)
        columns |= {"loss": outcome.losses, "text": (row.text_a for row in rows)}
        if rows[0].text_b is not None:
            columns["text_b"] = (row.text_b or "" for row in rows)
    shown = () if is_scored else outcome.labels
    own = {"row", *columns, *shown}
    kept = [f"input_{name}" if name in own else name for name in rows[0].kept or ()]
    lines = (
        [number, *(row.kept or {}).values(), *cells, *scores[: len(shown)]]
        for number, row, scores, *cells in zip(
            itertools.count(), rows, outcome.scores, *columns.values()
        )
    )
    write_for_spreadsheet(path, itertools.chain([["row", *kept, *columns, *shown]], lines))


def write_for_spreadsheet(path: str, rows: Iterable[Iterable[object]]) -> None:
    """Without a byte order mark, a spreadsheet would take the texts for another encoding."""
    cells = ([delimited_cell(str(cell)) for cell in row] for row in rows)
    write_table(path, cells, codecs.BOM_UTF8)


def write_table(path: str, rows: Iterable[Iterable[str]], start: bytes = b"") -> None:
    with files.atomic_write(path) as file:
        file.write(start)
        for row in rows:
            file.write(("\t".join(row) + "\n").encode(errors="replace"))
