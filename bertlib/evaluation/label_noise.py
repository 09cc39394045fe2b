"""Tells labels that are probably wrong from a model's own errors.

A label is taken to be either what the model expects, at some temperature, or with some rate a
slip that has nothing to do with the text. The temperature and the rate are fitted together. So an
overconfident model's errors raise the temperature, and only those that stand out count as slips.

The functions give suspicions. A label above 0 is a suspect, and a higher one is likelier wrong.
N = rows, C = classes.
"""

import numpy as np

from bertlib.evaluation.metrics import ClassCounts

_TEMPERATURES = np.geomspace(1 / 16, 32, 55).tolist()
_RATES = np.geomspace(0.01, 0.5, 20)  # no file is taken to be free of slips
_FITTED_LABELS = 50_000
_FITTED_LOGITS = 2_000_000
_MOST_SUSPECTS = 0.25  # of all labels. Beyond that, the model is the likelier culprit.
_LEAST_USE = 0.25  # a class's predictions for each of its rows
_OUTLIER = 6  # median deviations: for normal errors, 4 standard deviations


def is_learned(counts: ClassCounts) -> np.ndarray:
    """[C]. A model that hardly ever predicts a class is no judge of that class's labels."""
    return counts.predicted >= _LEAST_USE * counts.actual


def of_classes(
    logits: np.ndarray, targets: np.ndarray, chances: np.ndarray, is_judged: np.ndarray
) -> np.ndarray:
    """[N], for `logits` [N, C]. `chances` [N] are those of a slip to give each row's label.

    A label is a suspect if the model rules it out, or else is sure of its answer: a slip often
    gives the second likeliest class.
    """
    margins = np.ptp(np.sort(logits, axis=1)[:, -2:], axis=1)
    rows = np.arange(len(targets))
    leads = logits - logits[rows, targets, None]
    leads[rows, targets] = -np.inf
    by_answer = of_answers(margins, leads.max(axis=1) <= 0, is_judged)
    return np.maximum(_of_leads(leads, chances, is_judged), by_answer)


def of_answers(margins: np.ndarray, is_right: np.ndarray, is_judged: np.ndarray) -> np.ndarray:
    """[N], from the `margins` by which each answer's logit leads, whatever the label is."""
    leads = np.where(is_right, -margins, margins)[:, None]
    return _of_leads(leads, np.full(len(leads), 0.5), is_judged)


def of_label_sets(logits: np.ndarray, targets: np.ndarray, is_judged: np.ndarray) -> np.ndarray:
    """[N, C], for labels that each apply or not. `is_judged` [C] leaves out whole labels."""
    applies = targets > 0
    frequency = np.float32(applies.mean())
    leads = np.where(applies, -logits, logits).reshape(-1, 1)
    chances = np.where(applies, frequency, 1 - frequency).ravel()
    return _of_leads(leads, chances, np.tile(is_judged, len(targets))).reshape(targets.shape)


def _of_leads(leads: np.ndarray, chances: np.ndarray, is_judged: np.ndarray) -> np.ndarray:
    """[N]. `leads` [N, rivals] say by how much each other answer's logit exceeds the label's.

    A suspicion is the log odds of a slip.
    """
    judged = np.flatnonzero(is_judged)
    cleared = np.full(len(leads), -np.inf, np.float32)
    if not len(judged):
        return cleared
    most = min(_FITTED_LABELS, _FITTED_LOGITS // leads.shape[1])
    sample = judged if len(judged) <= most else np.random.RandomState(0).choice(judged, most)
    temperature, rate = _fit(leads[sample], chances[sample])
    odds = chances * (rate / (1 - rate)) / _probabilities(leads, temperature)
    is_suspect = is_judged & (odds > 1) & (leads.max(axis=1) > 0)
    if rate == _RATES[-1] or is_suspect[judged].mean() > _MOST_SUSPECTS:
        return cleared
    return np.where(is_suspect, np.log(odds), cleared)


def _probabilities(leads: np.ndarray, temperature: float) -> np.ndarray:
    """[N]: of each label. None is 0, even in float32."""
    return 1 / (1 + np.exp(np.minimum(leads / temperature, 60)).sum(axis=1))


def _fit(leads: np.ndarray, chances: np.ndarray) -> tuple[float, float]:
    """The likeliest temperature and rate. In a tie, the model's own temperature of 1 wins."""
    rates = _RATES[:, None]
    slips = rates * chances
    likelihoods = [
        np.log((1 - rates) * _probabilities(leads, temperature) + slips).sum(axis=1)
        - np.log(temperature) ** 2
        for temperature in _TEMPERATURES
    ]
    best_temperature, best_rate = divmod(int(np.argmax(likelihoods)), len(_RATES))
    return _TEMPERATURES[best_temperature], float(_RATES[best_rate])


def of_values(actual: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """[N], for a regression. The less it gains over a constant, the further out a suspect lies."""
    errors = predicted - actual
    deviations = np.abs(errors - np.median(errors))
    typical = np.median(deviations)
    spread = np.median(np.abs(actual - np.median(actual)))
    if not typical < spread:
        return np.full(len(actual), -np.inf)
    gain = 1 - typical / spread
    return deviations - _OUTLIER * typical / gain
