"""Which rows --eval_fraction holds out."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

_SCORE_BANDS = 10


def stratified(labels: Sequence[Any], ranks: np.ndarray, fraction: float) -> np.ndarray:
    """Whether each row is held out: those of the lowest `ranks` in each class.

    A class of two rows or more is on both sides. A single row is trained on.
    """
    classes, chosen = collections.defaultdict(list), np.zeros(len(labels), bool)
    strata = _strata(labels)
    for row in np.argsort(ranks):
        classes[strata[row]].append(row)
    for rows in classes.values():
        chosen[rows[: min(max(round(len(rows) * fraction), 1), len(rows) - 1)]] = True
    return chosen


def _strata(labels: Sequence[Any]) -> Sequence[Hashable]:
    """A row with several labels goes by its rarest, and a score by its band."""
    if isinstance(labels[0], tuple):
        counts = collections.Counter(label for own in labels for label in own)
        return [min(own, key=counts.__getitem__, default=None) for own in labels]
    if isinstance(labels[0], float):
        bands = min(_SCORE_BANDS, len(labels) // _SCORE_BANDS)
        return (np.searchsorted(np.sort(labels), labels) * bands // len(labels)).tolist()
    return labels
