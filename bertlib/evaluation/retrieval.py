"""Scores of rankings, as trec_eval computes them, and its format of a run."""

import math
import re
import statistics
import urllib.parse
from collections.abc import Iterator, Mapping

import numpy as np

Judgements = Mapping[str, Mapping[str, int]]  # by query and then by document: the grade
Run = Mapping[str, Mapping[str, float]]  # the same, with the score

DEPTH = 100


def _ranked(scores: Mapping[str, float]) -> list[str]:
    """trec_eval settles a tie by the id, from the last down."""
    return sorted(scores, key=lambda name: (np.float32(scores[name]), name), reverse=True)


def _discounted(grades: list[int]) -> float:
    return sum(grade / math.log2(rank + 2) for rank, grade in enumerate(grades[:10]))


def _of_query(scores: Mapping[str, float], judged: Mapping[str, int]) -> tuple[float, ...]:
    relevant = {name: grade for name, grade in judged.items() if grade > 0}
    if not relevant:
        return 0.0, 0.0, 0.0
    grades = [relevant.get(name, 0) for name in _ranked(scores)[:DEPTH]]
    return (
        _discounted(grades) / _discounted(sorted(relevant.values(), reverse=True)),
        sum(map(bool, grades)) / len(relevant),
        next((1 / rank for rank, grade in enumerate(grades[:10], 1) if grade), 0.0),
    )


def evaluate(run: Run, judgements: Judgements) -> dict[str, float]:
    """Means over the judged queries."""
    rows = [_of_query(run.get(query, {}), judged) for query, judged in judgements.items()]
    means = map(statistics.fmean, zip(*rows, strict=True))
    return dict(zip(("ndcg_at_10", "recall_at_100", "mrr_at_10"), means, strict=True))


def trec_lines(run: Run) -> Iterator[str]:
    for query, scores in run.items():
        for rank, name in enumerate(_ranked(scores), 1):
            score = np.float32(scores[name])
            yield f"{_one_word(query)} Q0 {_one_word(name)} {rank} {score!s} bert\n"


def _one_word(name: str) -> str:
    return re.sub(r"\s", lambda space: urllib.parse.quote(space[0]), name)
