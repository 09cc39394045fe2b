"""Exact retrieval by the inner product, and its scores as trec_eval computes them.

A matrix of vectors is read in blocks, so it may be larger than memory.
"""

import itertools
import math
import re
import statistics
import urllib.parse
from collections.abc import Iterator, Mapping

import numpy as np

from bertlib.errors import UserError

Judgements = Mapping[str, Mapping[str, int]]  # by query and then by document: the grade
Run = Mapping[str, Mapping[str, float]]  # the same, with the score

DEPTH = 100
MOST_ROWS_TO_GROUP = 500_000  # each is compared with each
BLOCK_ROWS = 16_384
_BLOCK_QUERIES = 512


def normalized(vectors: np.ndarray) -> np.ndarray:
    """The vectors, each scaled to length 1."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def largest(scores: np.ndarray, count: int) -> np.ndarray:
    """Where the highest scores lie along the last axis, in no set order."""
    count = min(count, scores.shape[-1])
    return np.argpartition(scores, -count, axis=-1)[..., -count:]


def best_of_runs(scores: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """The highest score in each run along the last axis. Run i is firsts[i]:firsts[i + 1]."""
    if len(firsts) - 1 == scores.shape[-1]:
        return scores
    return np.maximum.reduceat(scores, firsts[:-1], axis=-1)


def exact(
    matrix: np.ndarray, queries: np.ndarray, count: int, firsts: np.ndarray | None = None
) -> Iterator[np.ndarray]:
    """For each query, the numbers of its `count` nearest documents, in no set order.

    A document is a row of the matrix, or else the nearest of the rows firsts[i]:firsts[i + 1].
    """
    if firsts is None:
        firsts = np.arange(len(matrix) + 1)
    block_starts = np.searchsorted(firsts, range(0, len(matrix), BLOCK_ROWS))
    bounds = np.union1d(block_starts, [len(firsts) - 1])  # so that no block splits a document
    for first in range(0, len(queries), _BLOCK_QUERIES):
        part = queries[first : first + _BLOCK_QUERIES]
        rows: np.ndarray = np.empty((len(part), 0), np.int64)
        scores: np.ndarray = np.empty((len(part), 0), np.float32)
        for start, stop in itertools.pairwise(bounds):
            runs = firsts[start : stop + 1]
            cosines = best_of_runs(part @ matrix[runs[0] : runs[-1]].T, runs - runs[0])
            best = largest(cosines, count)
            rows = np.hstack([rows, best + start])
            scores = np.hstack([scores, np.take_along_axis(cosines, best, 1)])
            kept = largest(scores, count)
            rows = np.take_along_axis(rows, kept, 1)
            scores = np.take_along_axis(scores, kept, 1)
        yield from rows


def best_first(rows: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sorts rows and their scores. Of equal scores, the earlier row comes first."""
    order = np.lexsort([rows, -scores])
    return rows[order], scores[order]


def near_copies(matrix: np.ndarray, threshold: float) -> Iterator[np.ndarray]:
    """Groups of rows, each within the threshold of its first. So no chain links unlike rows."""
    if len(matrix) > MOST_ROWS_TO_GROUP:
        raise UserError(
            f"The index has {len(matrix):,} documents, and near copies are sought among at most "
            f"{MOST_ROWS_TO_GROUP:,}. Index a part of the corpus."
        )
    is_free = np.ones(len(matrix), bool)
    size = 256
    for start in range(0, len(matrix), size):
        # Rounding may leave equal vectors with a cosine just under 1.
        is_near = matrix[start : start + size] @ matrix[start:].T >= threshold - 1e-6
        for row in np.flatnonzero(np.count_nonzero(is_near, axis=1) > 1):
            group = start + np.flatnonzero(is_near[row] & is_free[start:])
            if len(group) > 1 and group[0] == start + row:
                is_free[group] = False
                yield group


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
