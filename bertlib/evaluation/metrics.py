"""Scores of a classifier's predictions, how far they would vary, and their calibration."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

PROBLEM_TYPES = ("classification", "regression", "multi_label")
CLASSIFICATION, REGRESSION, MULTI_LABEL = PROBLEM_TYPES
MULTIPLE_CHOICE = "multiple_choice"  # which has a head of its own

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
        predicted = scores.argmax(axis=1)
        size = scores.shape[1]
    groups = (actual, predicted, actual[actual == predicted])
    return ClassCounts(*(np.bincount(ids, minlength=size) for ids in groups))


def best_constant(problem_type: str, targets: np.ndarray) -> np.ndarray:
    """The baseline's answer, in the form of one target: the median, or the commonest label.

    With several labels, it also has each label that most rows have.
    """
    if problem_type == REGRESSION:
        return np.asarray(np.median(targets))
    if problem_type != MULTI_LABEL:
        return np.asarray(np.bincount(targets).argmax())
    shares = targets.mean(axis=0)
    return (shares > 0.5) | (np.arange(len(shares)) == shares.argmax())


def confusion_rows(targets: np.ndarray, scores: np.ndarray) -> Iterator[np.ndarray]:
    """For each actual class, the counts of rows by predicted class. The whole may be huge."""
    actual = targets.ravel()
    predicted = scores.argmax(axis=1)
    size = scores.shape[1]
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


_DRAWS = 500
_LEAST_DRAWS = 100
_WORK = 10**7


def intervals(
    figures_of: Callable[[np.ndarray], Mapping[str, float]], count: int
) -> dict[str, tuple[float, float]]:
    """The middle 95% of each figure, over draws of `count` row numbers with replacement.

    It is centred on the figure of all rows, since draws lower a mean over many small classes.
    """
    generator = np.random.RandomState(0)
    draws = max(min(_DRAWS, _WORK // count), _LEAST_DRAWS)
    samples = [figures_of(generator.randint(count, size=count)) for _ in range(draws)]
    ends = {}
    for name, figure in figures_of(np.arange(count)).items():
        low, middle, high = np.percentile([sample[name] for sample in samples], [2.5, 50, 97.5])
        ends[name] = (figure + low - middle, figure + high - middle)
    return ends


_TEMPERATURES = 0.02, 50.0
_BINS = 10
_FOLDS = 5
_HALF_SUPPORT = 10  # rows, with which a threshold goes half of the way from 0.5


def scores_of(problem_type: str, logits: np.ndarray) -> np.ndarray:
    """Probabilities, or for regression the value itself."""
    if problem_type == REGRESSION:
        return logits
    if problem_type == MULTI_LABEL:
        return np.exp(-np.logaddexp(0, -logits))
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def losses_of(problem_type: str, targets: np.ndarray, logits: np.ndarray) -> np.ndarray:
    if problem_type == REGRESSION:
        return np.square(logits[:, 0] - targets)
    if problem_type == MULTI_LABEL:
        return (np.logaddexp(0, logits) - logits * targets).mean(axis=1)
    return np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(logits)), targets]


def decisions(
    problem_type: str, probabilities: np.ndarray, thresholds: Sequence[float] | None = None
) -> np.ndarray:
    """[rows, labels]: which labels each row is given."""
    if problem_type == MULTI_LABEL:
        return probabilities > np.array(thresholds or THRESHOLD, np.float32)
    return probabilities.argmax(axis=1)[:, None] == np.arange(probabilities.shape[1])


@dataclasses.dataclass(frozen=True)
class Calibration:
    temperature: float | None = None  # by which the logits are divided
    thresholds: list[float] | None = None  # for several labels, each one's
    data: str | None = None  # the summary of the rows that it was fitted to

    @classmethod
    def fit(cls, problem_type: str, targets: np.ndarray, logits: np.ndarray) -> Self:
        temperature = _temperature(problem_type, targets, logits.astype(np.float64))
        if problem_type != MULTI_LABEL:
            return cls(temperature)
        probabilities = scores_of(problem_type, logits / temperature)
        return cls(temperature, list(map(_threshold, targets.T, probabilities.T)))


def _temperature(problem_type: str, targets: np.ndarray, logits: np.ndarray) -> float:
    """That of the least loss (Guo et al. 2017), by bisection, as the loss has one minimum."""
    if problem_type != MULTI_LABEL:
        targets = targets[:, None] == np.arange(logits.shape[1])
    if (decisions(problem_type, scores_of(problem_type, logits)) == targets).all():
        return 1.0  # without an error, the best would be to be certain of everything
    low, high = _TEMPERATURES
    for _ in range(24):
        middle = (low * high) ** 0.5
        is_too_sure = ((scores_of(problem_type, logits / middle) - targets) * logits).sum() > 0
        low, high = (middle, high) if is_too_sure else (low, middle)
    return float(f"{low:.5g}")


def _threshold(applies: np.ndarray, probabilities: np.ndarray) -> float:
    """That of the best F1, drawn back towards 0.5 the more, the fewer rows support it."""
    support = min(np.count_nonzero(applies), np.count_nonzero(applies == 0))
    if not support:
        return THRESHOLD
    order = np.argsort(-probabilities)
    ranked = np.append(probabilities[order], 0)
    f1 = np.cumsum(applies[order]) / (np.arange(1, len(order) + 1) + applies.sum())
    last = np.where(ranked[:-1] > ranked[1:], f1, -1).argmax()  # a cut cannot part equal rows
    best = float(ranked[last : last + 2].mean())
    return float(THRESHOLD + (best - THRESHOLD) * support / (support + _HALF_SUPPORT))


def cross_fitted_thresholds(targets: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """[rows, labels]: for each row, thresholds that were fitted without it and its fold."""
    folds = np.arange(len(targets)) % _FOLDS
    thresholds = np.empty(probabilities.shape, np.float32)
    for fold in range(_FOLDS):
        others = folds != fold
        thresholds[~others] = list(map(_threshold, targets[others].T, probabilities[others].T))
    return thresholds


class Reliability(NamedTuple):
    """For each tenth of the range of probabilities that has any."""

    claimed: np.ndarray  # the mean probability
    observed: np.ndarray  # the share that came true
    counts: np.ndarray

    @classmethod
    def of(cls, problem_type: str, targets: np.ndarray, probabilities: np.ndarray) -> Self:
        """Of each row's best class, or with several labels, of every label."""
        if problem_type == MULTI_LABEL:
            return cls.of_claims(probabilities.ravel(), targets.ravel())
        return cls.of_claims(probabilities.max(axis=1), probabilities.argmax(axis=1) == targets)

    @classmethod
    def of_claims(cls, claims: np.ndarray, is_true: np.ndarray) -> Self:
        """Of statements that were each made with a probability."""
        tenths = np.minimum(claims * _BINS, _BINS - 1).astype(int)
        _, bins, counts = np.unique(tenths, return_inverse=True, return_counts=True)
        return cls(np.bincount(bins, claims) / counts, np.bincount(bins, is_true) / counts, counts)

    @property
    def error(self) -> float:
        """The expected calibration error."""
        return float(np.average(np.abs(self.claimed - self.observed), weights=self.counts))
