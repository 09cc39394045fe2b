"""The files in which evaluation and prediction leave their results."""

import codecs
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from bertlib import console
from bertlib.console import aligned
from bertlib.data import files
from bertlib.data.labelled_text import is_number
from bertlib.evaluation import metrics
from bertlib.evaluation.metrics import MULTI_LABEL, REGRESSION
from bertlib.tasks.classification.outcome import Outcome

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
    _write_table(classes_path, (map(_as_text, row) for row in classes))
    names = [_as_text(str(label)) for label in labels]
    _write_table(confusion_path, _confusion(problem_type, names, targets, scores))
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
    _write_table(
        os.path.join(output_dir, f"test_results{suffix}.tsv"), (map(str, row) for row in values)
    )
    _write_table(
        os.path.join(output_dir, f"test_predictions{suffix}.tsv"),
        _named_predictions(problem_type, labels, values, thresholds),
    )


def _named_predictions(
    problem_type: str, labels: Sequence[str], scores: np.ndarray, thresholds: Sequence[float] | None
) -> Iterator[list[str]]:
    names = [] if problem_type == REGRESSION else [_as_text(str(label)) for label in labels]
    yield ["row", "prediction", *names]
    separator = _separator(names)
    for number, row in enumerate(scores):
        if problem_type == REGRESSION:
            yield [str(number), str(row.ravel()[0])]
        elif problem_type == MULTI_LABEL:
            applies = metrics.decisions(problem_type, row, thresholds)
            chosen = separator.join(itertools.compress(labels, applies))
            yield [str(number), _as_text(chosen), *map(str, row)]
        else:
            yield [str(number), names[row.argmax()], *map(str, row)]


def _write_rows(path: str, outcome: Outcome, is_scored: bool) -> None:
    """Each row's kept cells and verdict; then its texts if `is_scored`, or else all its scores."""
    examples, separator = outcome.examples, _separator(outcome.labels)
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
    table = itertools.chain([["row", *kept, *columns, *shown]], lines)
    # Without a byte order mark, a spreadsheet would take the texts for another encoding.
    _write_table(path, ([_as_text(str(cell)) for cell in line] for line in table), codecs.BOM_UTF8)


def _separator(names: Sequence[str]) -> str:
    return next((mark for mark in ",;|" if not any(mark in name for name in names)), " | ")


def _as_text(cell: str) -> str:
    """A cell that a spreadsheet will neither run as a formula nor split."""
    if cell.lstrip().startswith(("=", "+", "-", "@")) and not is_number(cell):
        cell = f"'{cell}"
    if any(mark in cell for mark in '"\t\r\n'):
        cell = '"' + cell.replace('"', '""') + '"'
    return cell


def _write_table(path: str, rows: Iterable[Iterable[str]], start: bytes = b"") -> None:
    with files.atomic_write(path) as file:
        file.write(start)
        for row in rows:
            file.write(("\t".join(row) + "\n").encode(errors="replace"))
