"""Tells labels that are probably wrong from a model's own errors.

A model's own errors are close calls, and grow rare as it grows sure. A slip in labelling has
nothing to do with the model, so it is just as common where the model is sure. The errors among the
surest decisions therefore give the rate of slips. Going from sure to unsure, errors are suspects
until they grow much commoner than that. Only the order of the decisions counts, so an
overconfident model has the same suspects as a calibrated one.

The functions give suspicions. A label above 0 is a suspect, and a higher one is likelier wrong.
N = rows, C = classes.
"""

import numpy as np

from bertlib.evaluation.metrics import ClassCounts

_SUREST = 0.15  # the share of the decisions that gives the rate of slips
_TOLERANCE = 2.5  # among the suspects, errors may be so many times as common as slips
_ERRORS_A_ROW = 0.03, 0.25  # bounds on that rate: no file is free of slips, or full of them
_LEAST_RECALL = 0.25
_OUTLIER = 6  # median deviations: for normal errors, 4 standard deviations
_BAND_ROWS = 30


def is_learned(counts: ClassCounts) -> np.ndarray:
    """Whether the model finds enough of each class's rows to judge that class's labels."""
    return counts.correct >= _LEAST_RECALL * counts.actual


def of_classes(logits: np.ndarray, targets: np.ndarray, is_judged: np.ndarray) -> np.ndarray:
    """Each row's suspicion, from `logits` [N, C]. A class that a row cannot have has -inf.

    A label is a suspect if the model rules it out, or else is sure of its own answer: a slip often
    gives the second likeliest class.
    """
    leads = logits.max(axis=1, keepdims=True) - logits  # of the answer over each class
    is_label = targets[:, None] == np.arange(logits.shape[1])
    over_label = leads[is_label]
    is_rejected = is_judged[:, None] & (leads > 0) & np.isfinite(leads)
    is_ruled_out = over_label > _limit(leads[is_rejected], is_label[is_rejected], is_judged.sum())
    margins = np.ptp(np.sort(logits, axis=1)[:, -2:], axis=1)
    is_sure = of_answers(margins, over_label > 0, is_judged) > 0
    return np.where(is_judged & (is_ruled_out | is_sure), over_label, 0)


def of_answers(margins: np.ndarray, is_wrong: np.ndarray, is_judged: np.ndarray) -> np.ndarray:
    """Each answer's suspicion, from positive `margins` [N] that say how sure the model is."""
    limit = _limit(margins[is_judged], is_wrong[is_judged], is_judged.sum())
    return np.where(is_judged & is_wrong & (margins > limit), margins, 0)


def of_label_sets(logits: np.ndarray, targets: np.ndarray, is_judged: np.ndarray) -> np.ndarray:
    """Suspicions [N, C] of labels that each apply or not. `is_judged` [C] leaves out whole labels.

    Labels that the model gives are judged apart from the far more that it does not give.
    """
    margins = np.abs(logits)
    is_wrong = (logits > 0) != (targets > 0)
    suspicions = np.zeros_like(margins)
    for own in (logits > 0) & is_judged, (logits < 0) & is_judged:
        limit = _limit(margins[own], is_wrong[own], len(targets))
        suspicions += np.where(own & is_wrong & (margins > limit), margins, 0)
    return suspicions


def _limit(margins: np.ndarray, is_wrong: np.ndarray, rows: int) -> float:
    """The margin above which wrong decisions are suspects. A row may have several decisions."""
    if not is_wrong.any():
        return np.inf
    ordered = np.sort(margins)
    is_surest = margins >= ordered[int((1 - _SUREST) * len(margins))]
    slips = is_wrong[is_surest].mean() * len(margins)
    allowed = rows * np.clip(_TOLERANCE * slips / rows, *_ERRORS_A_ROW)

    # The best limit has the fewest errors above it, against those allowed for so many decisions.
    limits = np.append(np.sort(margins[is_wrong])[::-1], -np.inf)
    errors_above = np.arange(len(limits))
    shares_above = 1 - np.searchsorted(ordered, limits, side="right") / len(margins)
    return limits[np.argmin(errors_above - allowed * shares_above)]


def of_values(actual: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Each row's suspicion in a regression, whose suspects are its outliers.

    The less the model gains over a constant, the further out a suspect must lie.
    """
    errors = predicted - actual
    deviations = np.abs(errors - np.median(errors))
    typical = np.median(deviations)
    spread = np.median(np.abs(actual - np.median(actual)))
    if not typical < spread:
        return np.zeros(len(actual))
    gain = 1 - typical / spread
    # Errors often grow with the value, as those of prices do.
    usual = np.empty(len(actual))
    for band in np.array_split(np.argsort(predicted), max(len(actual) // _BAND_ROWS, 1)):
        usual[band] = max(np.median(deviations[band]), typical)
    return deviations - _OUTLIER * usual / gain
