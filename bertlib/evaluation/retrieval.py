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


def _of_query(scores: Mapping[str, float], judged: Mapping[str, int]) -> dict[str, float]:
    relevant = {name: grade for name, grade in judged.items() if grade > 0}
    grades = [relevant.get(name, 0) for name in _ranked(scores)[:DEPTH]]
    ranks = [rank for rank, grade in enumerate(grades, 1) if grade]
    ideal = _discounted(sorted(relevant.values(), reverse=True))
    return {
        "ndcg_at_10": _discounted(grades) / ideal if relevant else 0.0,
        "recall_at_100": len(ranks) / len(relevant) if relevant else 0.0,
        "mrr_at_10": 1 / ranks[0] if ranks and ranks[0] <= 10 else 0.0,
    }


def evaluate(run: Run, judgements: Judgements) -> dict[str, float]:
    """Gives `ndcg_at_10`, `recall_at_100` and `mrr_at_10`, as means over the judged queries."""
    rows = [_of_query(run.get(query, {}), judged) for query, judged in judgements.items()]
    return {name: statistics.fmean(row[name] for row in rows) for name in rows[0]}


def trec_lines(run: Run) -> Iterator[str]:
    """A line of a TREC run for each document that was found."""
    for query, scores in run.items():
        for rank, name in enumerate(_ranked(scores), 1):
            score = np.float32(scores[name])
            yield f"{_one_word(query)} Q0 {_one_word(name)} {rank} {score!s} bert\n"


def _one_word(name: str) -> str:
    return re.sub(r"\s", lambda space: urllib.parse.quote(space[0]), name)


def is_own_document(name: str, query: str, document: str, judged: Mapping[str, int]) -> bool:
    """Whether the `document` with a query's id `name` is that query itself, as in ArguAna.

    BEIR leaves such a hit out. The document may add a title. Numbers coincide by chance, so with
    those the query must be most of the document. One that is judged relevant always counts.
    """
    query, document = ("".join(text.split()).casefold() for text in (query, document))
    is_most = 2 * len(query) >= len(document)
    return judged.get(name, 0) <= 0 and query in document and (is_most or not name.isdigit())
