"""From a classifier's logits to probabilities that mean what they say."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from bertlib.evaluation.metrics import MULTI_LABEL, REGRESSION, THRESHOLD

_TEMPERATURES = 0.02, 50.0
_BINS = 10


def scores(problem_type: str, logits: np.ndarray) -> np.ndarray:
    """Probabilities, or for regression the value itself."""
    if problem_type == REGRESSION:
        return logits
    if problem_type == MULTI_LABEL:
        return np.exp(-np.logaddexp(0, -logits))
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def losses(problem_type: str, targets: np.ndarray, logits: np.ndarray) -> np.ndarray:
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

    @classmethod
    def fit(cls, problem_type: str, targets: np.ndarray, logits: np.ndarray) -> Self:
        temperature = _temperature(problem_type, targets, logits.astype(np.float64))
        if problem_type != MULTI_LABEL:
            return cls(temperature)
        probabilities = scores(problem_type, logits / temperature)
        return cls(temperature, list(map(_threshold, targets.T, probabilities.T)))


def _temperature(problem_type: str, targets: np.ndarray, logits: np.ndarray) -> float:
    """That of the least loss (Guo et al. 2017), by bisection, as the loss has one minimum."""
    if problem_type != MULTI_LABEL:
        targets = targets[:, None] == np.arange(logits.shape[1])
    if (decisions(problem_type, scores(problem_type, logits)) == targets).all():
        return 1.0  # without an error, the best would be to be certain of everything
    low, high = _TEMPERATURES
    for _ in range(24):
        middle = (low * high) ** 0.5
        is_too_sure = ((scores(problem_type, logits / middle) - targets) * logits).sum() > 0
        low, high = (middle, high) if is_too_sure else (low, middle)
    return float(f"{low:.5g}")


def _threshold(applies: np.ndarray, probabilities: np.ndarray) -> float:
    """That of the best F1, halfway between two rows' probabilities."""
    if not applies.any():
        return THRESHOLD
    order = np.argsort(-probabilities)
    ranked = np.append(probabilities[order], 0)
    f1 = np.cumsum(applies[order]) / (np.arange(1, len(order) + 1) + applies.sum())
    last = np.where(ranked[:-1] > ranked[1:], f1, -1).argmax()  # a cut cannot part equal rows
    return float(ranked[last : last + 2].mean())


class Reliability(NamedTuple):
    """For each tenth of the range of probabilities that has any."""

    claimed: np.ndarray  # the mean probability
    observed: np.ndarray  # the share that came true
    counts: np.ndarray

    @classmethod
    def of(cls, problem_type: str, targets: np.ndarray, probabilities: np.ndarray) -> Self:
        """Of each row's best class, or with several labels, of every label."""
        claims, is_true = probabilities.ravel(), targets.ravel()
        if problem_type != MULTI_LABEL:
            claims, is_true = probabilities.max(axis=1), probabilities.argmax(axis=1) == targets
        tenths = np.minimum(claims * _BINS, _BINS - 1).astype(int)
        _, bins, counts = np.unique(tenths, return_inverse=True, return_counts=True)
        return cls(np.bincount(bins, claims) / counts, np.bincount(bins, is_true) / counts, counts)

    @property
    def error(self) -> float:
        """The expected calibration error."""
        return float(np.average(np.abs(self.claimed - self.observed), weights=self.counts))
