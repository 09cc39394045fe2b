"""Scores of a classifier's predictions.

A ratio or correlation that is undefined, as for constant predictions, counts as 0, so that
checkpoints can always be compared.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

PROBLEM_TYPES = ("classification", "regression", "multi_label")
CLASSIFICATION, REGRESSION, MULTI_LABEL = PROBLEM_TYPES

# What `evaluate` gives. The first key chooses the best checkpoint for a user's own table.
KEYS = {
    CLASSIFICATION: ("eval_accuracy", "eval_f1", "eval_macro_f1", "eval_matthews"),
    REGRESSION: ("eval_pearson", "eval_spearman", "eval_mean_absolute_error"),
    MULTI_LABEL: ("eval_f1", "eval_macro_f1", "eval_accuracy"),
}
THRESHOLD = 0.5  # the probability above which one of several labels applies


class ClassCounts(NamedTuple):
    """For each label, the rows that have it, that were given it, and both."""

    actual: np.ndarray
    predicted: np.ndarray
    correct: np.ndarray

    @property
    def precision(self) -> np.ndarray:
        return self.correct / np.maximum(self.predicted, 1)

    @property
    def recall(self) -> np.ndarray:
        return self.correct / np.maximum(self.actual, 1)

    @property
    def f1(self) -> np.ndarray:
        return 2 * self.correct / np.maximum(self.actual + self.predicted, 1)


def evaluate(
    problem_type: str, labels: Sequence[str], targets: ArrayLike, scores: ArrayLike
) -> dict[str, float]:
    """`targets` are [rows] ids, [rows] values or [rows, labels] of 0 and 1.

    `scores` are [rows, labels] probabilities, [rows, 1] values, or predictions in the targets'
    form. `eval_f1` is that of the second of two classes, the mean over more classes, or pooled
    over the labels of multi_label.
    """
    targets, scores = np.asarray(targets), np.asarray(scores)
    if problem_type == REGRESSION:
        actual, predicted = targets.astype(float).ravel(), scores.astype(float).ravel()
        return {
            "eval_pearson": _pearson(actual, predicted),
            "eval_spearman": _pearson(_ranks(actual), _ranks(predicted)),
            "eval_mean_absolute_error": float(np.abs(actual - predicted).mean()),
        }
    counts = class_counts(problem_type, targets, scores, len(labels))
    occurrences = counts.actual + counts.predicted
    macro_f1 = float(counts.f1.sum() / max(np.count_nonzero(occurrences), 1))
    if problem_type == MULTI_LABEL:
        return {
            "eval_f1": float(2 * counts.correct.sum() / max(occurrences.sum(), 1)),
            "eval_macro_f1": macro_f1,
            "eval_accuracy": float(((scores > THRESHOLD) == (targets > 0)).all(axis=1).mean()),
        }
    return {
        "eval_accuracy": float(counts.correct.sum() / len(targets)),
        "eval_f1": float(counts.f1[1]) if len(labels) == 2 else macro_f1,
        "eval_macro_f1": macro_f1,
        "eval_matthews": _matthews(counts),
    }


def class_counts(
    problem_type: str, targets: np.ndarray, scores: np.ndarray, size: int = 0
) -> ClassCounts:
    if problem_type == MULTI_LABEL:
        actual, predicted = targets > 0, scores > THRESHOLD
        return ClassCounts(actual.sum(0), predicted.sum(0), (actual & predicted).sum(0))
    actual, predicted = targets.astype(int).ravel(), scores
    if scores.ndim > 1:
        predicted, size = scores.argmax(axis=1), scores.shape[1]
    groups = (actual, predicted, actual[actual == predicted])
    return ClassCounts(*(np.bincount(ids, minlength=size) for ids in groups))


def confusion_rows(targets: np.ndarray, scores: np.ndarray) -> Iterator[np.ndarray]:
    """For each actual class, the counts of rows by predicted class. The whole may be huge."""
    actual, predicted, size = targets.ravel(), scores.argmax(axis=1), scores.shape[1]
    return (np.bincount(predicted[actual == label], minlength=size) for label in range(size))


def _matthews(counts: ClassCounts) -> float:
    actual, predicted = counts.actual.astype(float), counts.predicted.astype(float)
    rows = actual.sum()
    covariance = counts.correct.sum() * rows - actual @ predicted
    variances = (rows**2 - actual @ actual) * (rows**2 - predicted @ predicted)
    return float(covariance / np.sqrt(variances)) if variances else 0.0


def _pearson(first: np.ndarray, second: np.ndarray) -> float:
    if np.ptp(first) == 0 or np.ptp(second) == 0:
        return 0.0
    return float(np.corrcoef(first, second)[0, 1])


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(sizes) - (sizes - 1) / 2)[groups]
