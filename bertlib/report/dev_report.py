"""The report.html of a classifier, a regression or a model for multiple choice."""

import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from bertlib.data.table import counted
from bertlib.evaluation import label_noise, metrics
from bertlib.evaluation.metrics import MULTI_LABEL, REGRESSION, ClassCounts
from bertlib.report import error_lists, markup, summaries
from bertlib.report.error_lists import Error, Wording
from bertlib.report.markup import Markup, amount, joined, tag
from bertlib.report.summaries import Baseline

if TYPE_CHECKING:
    from bertlib.tasks.classification.outcome import Outcome
    from bertlib.tasks.multiple_choice.outcome import ChoiceOutcome

_MOST_CONFUSED_LABELS = 6  # of a row, beyond which no label stands in for a particular other

_BY_PROBABILITY = "An answer's confidence is its probability, as in eval_predictions.tsv."
_BY_LEAST_SURE = (
    "A row's confidence is that of its least sure decision, as in eval_predictions.tsv. "
    "The row is right only if all of its labels are."
)
_LABEL_SETS = Wording(
    pairs="One label was missed and another was extra, in a row with up to "
    f"{_MOST_CONFUSED_LABELS} wrong labels.",
    suspects="The model is sure of a marked label here.",
)


def write_classifier(path: str, model_folder: str, outcome: "Outcome") -> None:
    """Writes the page of a classifier or a regression, from its outcome on a dev set."""
    sections_of = _regression if outcome.problem_type == REGRESSION else _classification
    rows = counted(len(outcome.examples), "row")
    summaries.write_page(path, model_folder, rows, sections_of(outcome, model_folder))


def _classification(outcome: "Outcome", model_folder: str) -> Iterator[Markup]:
    targets = outcome.examples.targets
    names = outcome.labels
    labels = list(map(markup.label, names))
    counts = metrics.class_counts(outcome.problem_type, targets, outcome.predicted, len(names))
    has_sets = outcome.problem_type == MULTI_LABEL

    meanings = {"eval_f1": "The same as macro F1"}
    if has_sets:
        meanings = {
            "eval_f1": "Precision and recall in one, over all labels",
            "eval_accuracy": "The share of rows with no wrong label",
        }
    elif len(labels) == 2:
        meanings = {"eval_f1": joined("Precision and recall in one, for ", labels[1])}
    tally = _tally(outcome.is_right, "row")
    yield summaries.scores(outcome.figures, len(targets), _baseline(outcome), meanings, tally)

    explanation = _BY_LEAST_SURE if has_sets else _BY_PROBABILITY
    reliability = summaries.calibration(outcome.reliability(), outcome.calibration.temperature)
    yield summaries.thresholds(outcome.confidences, outcome.is_right, explanation, reliability)

    errors = list((_set_errors if has_sets else _class_errors)(outcome, counts, labels))
    wording = _LABEL_SETS if has_sets else Wording()
    yield error_lists.classes_and_errors(names, counts, errors, wording)

    texts = outcome.examples.texts
    headings = "Tokens", "Rows", "Accuracy"
    cut = _cut(texts.is_truncated, "row")
    lengths = summaries.by_length(texts.token_counts, outcome.is_right, headings, cut)
    yield summaries.causes(lengths, summaries.training_curves(model_folder))


def _tally(is_right: np.ndarray, unit: str) -> Markup:
    wrong = np.count_nonzero(~is_right)
    rows = counted(len(is_right), unit)
    return tag("p", f"The model differs from the labels in {wrong:,} of {rows}.")


def _cut(is_truncated: np.ndarray, unit: str) -> str:
    rows = counted(len(is_truncated), unit)
    return f"Too long to be read whole: {is_truncated.sum():,} of {rows}."


def _baseline(outcome: "Outcome") -> Baseline:
    """How the best constant answer scores on these rows."""
    targets = outcome.examples.targets
    answer = metrics.best_constant(outcome.problem_type, targets)
    answers = np.broadcast_to(answer, targets.shape)
    figures = metrics.evaluate(outcome.problem_type, outcome.labels, targets, answers)
    if outcome.problem_type == REGRESSION:
        median = amount(float(answer), figures[summaries.MEAN_ERROR])
        return Baseline(f"to always answer these labels' median, {median}", figures)
    given = tag("i", markup.label(", ".join(outcome.names(answer))))
    return Baseline(joined("to always give these rows' commonest answer, ", given), figures)


def _source(outcome: "Outcome", number: int) -> tuple[list[str], str]:
    """A row's texts, and where it stands in the user's file."""
    row = outcome.examples.rows[number]
    texts = [row.text_a, row.text_b] if row.text_b else [row.text_a]
    return texts, os.path.basename(row.place)


def _class_errors(
    outcome: "Outcome", counts: ClassCounts, labels: Sequence[Markup]
) -> Iterator[Error]:
    targets = outcome.examples.targets
    is_judged = label_noise.is_learned(counts)[targets]
    suspicions = label_noise.of_classes(outcome.logits, targets, is_judged)
    confidences = outcome.confidences
    for number in np.flatnonzero(~outcome.is_right).tolist():
        actual = int(targets[number])
        predicted = int(outcome.predicted[number])
        texts, place = _source(outcome, number)
        yield Error(
            texts,
            place,
            labels[actual],
            labels[predicted],
            confidences[number],
            suspicions[number],
            classes=[actual, predicted],
            pairs=[(actual, predicted)],
        )


def _set_errors(
    outcome: "Outcome", counts: ClassCounts, labels: Sequence[Markup]
) -> Iterator[Error]:
    """The wrong rows of a multi-label model. Each is listed under its missed and extra labels."""
    targets = outcome.examples.targets
    suspicions = label_noise.of_label_sets(outcome.logits, targets, label_noise.is_learned(counts))
    confidences = outcome.confidences
    as_right = [tag("div", label) for label in labels]
    as_missed = [markup.marked("missed", label) for label in labels]
    as_extra = [markup.marked("extra", label) for label in labels]
    for number in np.flatnonzero(~outcome.is_right).tolist():
        applies = targets[number] > 0
        is_given = outcome.predicted[number]
        missed = np.flatnonzero(applies & ~is_given).tolist()
        extra = np.flatnonzero(is_given & ~applies).tolist()
        right = [as_right[at] for at in np.flatnonzero(applies & is_given)]
        wrong = missed + extra
        pairs = itertools.product(missed, extra) if len(wrong) <= _MOST_CONFUSED_LABELS else ()
        texts, place = _source(outcome, number)
        yield Error(
            texts,
            place,
            markup.stacked([as_missed[at] for at in missed] + right, "no label"),
            markup.stacked([as_extra[at] for at in extra] + right, "no label"),
            confidences[number],
            suspicions[number, wrong].max(),
            classes=wrong,
            pairs=list(pairs),
        )


def _regression(outcome: "Outcome", model_folder: str) -> Iterator[Markup]:
    actual = outcome.examples.targets.astype(float)
    predicted = outcome.predicted.astype(float)
    distances = np.abs(predicted - actual)
    written = functools.partial(amount, scale=np.median(distances) or distances.mean())

    def figures(rows: np.ndarray) -> dict[str, float]:
        return metrics.evaluate(REGRESSION, (), actual[rows], predicted[rows])

    yield summaries.scores(figures, len(actual), _baseline(outcome), {})
    yield summaries.predicted_against_actual(actual, predicted)

    suspicions = label_noise.of_values(actual, predicted)
    errors = []
    for number in np.flatnonzero(distances).tolist():
        texts, place = _source(outcome, number)
        label = written(actual[number])
        answer = written(predicted[number])
        errors.append(Error(texts, place, label, answer, distances[number], suspicions[number]))
    wording = Wording(
        size="Error",
        written_size=written,
        order="The largest come first.",
        suspects="These labels are much further from their predictions than is usual.",
    )
    yield error_lists.suspects_and_failures(errors, wording)

    encoded = outcome.examples.texts
    headings = "Tokens", "Rows", "Mean error"
    cut = _cut(encoded.is_truncated, "row")
    lengths = summaries.by_length(encoded.token_counts, distances, headings, cut, written)
    # Training logs the loss of standardized scores.
    yield summaries.causes(lengths, summaries.training_curves(model_folder, shares_unit=False))


def write_choices(path: str, model_folder: str, outcome: "ChoiceOutcome") -> None:
    """Writes the page for multiple choice, from the outcome on a dev set."""
    examples = outcome.examples
    is_right = outcome.is_right
    confidences = outcome.scores.max(axis=1)
    logits = np.where(examples.exists, outcome.logits, -np.inf)
    suspicions = label_noise.of_classes(logits, examples.targets, np.ones(len(examples), bool))
    errors = []
    for number in np.flatnonzero(~is_right).tolist():
        question = examples.questions[number]
        errors.append(
            Error(
                [question.text],
                os.path.basename(question.place),
                markup.passage(outcome.actual[number]),
                markup.passage(outcome.answers[number]["choice"]),
                confidences[number],
                suspicions[number],
            )
        )

    def figures(rows: np.ndarray) -> dict[str, float]:
        return {"eval_accuracy": float(is_right[rows].mean())}

    guessing = Baseline("to guess", {"eval_accuracy": (1 / examples.counts).mean()})
    reliability = summaries.calibration(outcome.reliability(), outcome.calibration.temperature)
    headings = "Tokens of all choices", "Questions", "Accuracy"
    cut = _cut(examples.is_truncated, "question")
    sections = [
        summaries.scores(figures, len(examples), guessing, {}, _tally(is_right, "question")),
        summaries.thresholds(confidences, is_right, _BY_PROBABILITY, reliability),
        error_lists.suspects_and_failures(errors, Wording(text="Question")),
        summaries.causes(
            summaries.by_length(examples.lengths, is_right, headings, cut),
            summaries.training_curves(model_folder),
        ),
    ]
    summaries.write_page(path, model_folder, counted(len(examples), "question"), sections)
