"""The best valid tags of a sentence under a CRF, and how likely they are. N = words, C = tags."""

from collections.abc import Sequence

import numpy as np

from bertlib.evaluation.entities import Scheme

_BARRED = -1e9


class Chain:
    def __init__(self, transitions: np.ndarray, labels: Sequence[str]) -> None:
        may_follow = Scheme(labels).may_follow
        edges = [None, *labels]  # None stands before and after a sentence
        barred = _BARRED * ~np.array([[may_follow(a, b) for b in edges] for a in edges])
        self._steps, self._first, self._last = barred[1:, 1:], barred[0, 1:], barred[1:, 0]
        self._transitions = transitions.astype(np.float64)

    def best(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Viterbi's tags [N] for `logits` [N, C], and their probabilities among valid taggings."""
        scores, steps = logits.astype(np.float64), self._transitions + self._steps
        scores[0] += self._first
        scores[-1] += self._last
        ahead = _paths(scores, steps, np.maximum)
        tags = [ahead[-1].argmax()]
        for paths in ahead[-2::-1]:
            tags.append((paths + steps[:, tags[-1]]).argmax())
        forward = _paths(scores, steps, np.logaddexp)
        through = forward + _paths(scores[::-1], steps.T, np.logaddexp)[::-1] - scores
        own = through[np.arange(len(tags)), tags[::-1]]
        return np.array(tags[::-1]), np.exp(own - np.logaddexp.reduce(forward[-1]))

    def loss(self, logits: np.ndarray, tags: np.ndarray) -> float:
        """-log p of these tags among all taggings, as in training."""
        own = logits[np.arange(len(tags)), tags].sum()
        own += self._transitions[tags[:-1], tags[1:]].sum()
        return np.logaddexp.reduce(_paths(logits, self._transitions, np.logaddexp)[-1]) - own


def _paths(scores: np.ndarray, steps: np.ndarray, combine: np.ufunc) -> np.ndarray:
    """[N, C]: the scores of all paths that end in each tag at each word, combined."""
    paths = scores.astype(np.float64)
    for word in range(1, len(paths)):
        paths[word] += combine.reduce(paths[word - 1, :, None] + steps, axis=0)
    return paths
