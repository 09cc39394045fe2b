"""A classifier's report.html."""

import os
from collections.abc import Iterator

import numpy as np

from bertlib.evaluation import metrics
from bertlib.evaluation.metrics import MULTI_LABEL, REGRESSION
from bertlib.report import pages
from bertlib.report.pages import Line
from bertlib.tasks.classification.outcome import Outcome
from bertlib.tokenizer.sequences import PAIR_MARK


def write(path: str, model_folder: str, outcome: Outcome) -> None:
    """Writes the page of a classifier's scores, classes and errors on its dev set."""
    examples = outcome.examples
    has_classes = outcome.problem_type != REGRESSION
    intervals = metrics.intervals(outcome.figures, len(examples))
    sections = [pages.scores(outcome.figures(), intervals, f"{len(examples):,} rows")]
    sections.append(_by_length(outcome))
    if has_classes:
        sections.append(_calibration(outcome))
    sections.append(pages.training_curve(model_folder))
    if has_classes:
        labels = outcome.labels
        counts = metrics.class_counts(
            outcome.problem_type, examples.targets, outcome.predicted, len(labels)
        )
        note = "Classes that are often mistaken for each other may be one."
        sections.append(pages.by_class(labels, counts, "Rows"))
        sections.append(pages.confusions(labels, _confused(outcome), note))
    pages.write_report(
        path, os.path.basename(model_folder), outcome.labels, [*sections, _errors(outcome)]
    )


def _ids(outcome: Outcome, row: int) -> list[set[int]]:
    """A row's actual labels, and its predicted ones."""
    both = outcome.examples.targets[row], outcome.predicted[row]
    return [set(np.flatnonzero(own).tolist()) if own.ndim else {int(own)} for own in both]


def _confused(outcome: Outcome) -> Iterator[tuple[int, int]]:
    for row in np.flatnonzero(~outcome.is_right).tolist():
        actual, predicted = _ids(outcome, row)
        yield from ((a, b) for a in actual - predicted for b in predicted - actual)


def _by_length(outcome: Outcome) -> str:
    texts = outcome.examples.texts
    note = f"{texts.is_truncated.mean():.1%} of the rows were cut."
    name, values = "Accuracy", outcome.is_right
    if outcome.problem_type == REGRESSION:
        name, values = "Error", np.abs(outcome.predicted - outcome.examples.targets)
    return pages.by_length(texts.token_counts, values, "Tokens", name, note)


def _calibration(outcome: Outcome) -> str:
    bins, temperature = outcome.reliability(), outcome.calibration.temperature
    note = f"Probabilities are off by {bins.error:.3f} on average"
    note += f", at a temperature of {temperature:.3g}." if temperature else "."
    series = {"Share that is right": (bins.claimed, bins.observed), "Ideal": ((0, 1), (0, 1))}
    body = pages.chart("Probability", series, (0, 1), (0, 1))
    return pages.section("calibration", "Calibration", note, body)


def _errors(outcome: Outcome) -> str:
    targets, is_score = outcome.examples.targets, outcome.problem_type == REGRESSION
    sureness = np.abs(outcome.predicted - targets) if is_score else outcome.confidences
    if outcome.problem_type == MULTI_LABEL:  # that of the worst decision
        sureness = (np.abs(outcome.scores - targets) * (outcome.predicted != targets)).max(axis=1)

    def line(number: int) -> Line:
        row = outcome.examples.rows[number]
        text = PAIR_MARK.join(filter(None, (row.text_a, row.text_b)))
        labels = (", ".join(outcome.names(own[number])) for own in (targets, outcome.predicted))
        classes = [] if is_score else sorted(set.union(*_ids(outcome, number)))
        return Line([text, *labels, sureness[number], os.path.basename(row.place)], classes)

    order = np.argsort(-sureness, kind="stable")
    lines = pages.foremost(map(line, order[~outcome.is_right[order]].tolist()))
    headings = ["Text", "Actual", "Predicted", "Error" if is_score else "Confidence", "Place"]
    title = "Largest errors" if is_score else "Most confident errors"
    note = "The label is often what is wrong here. eval_predictions.tsv has every row."
    return pages.section("errors", title, note, pages.table(headings, lines), "whole")
