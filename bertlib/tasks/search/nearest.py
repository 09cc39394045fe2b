"""The rows with the highest inner product, in a matrix that may be larger than memory."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from bertlib.data import files
from bertlib.errors import UserError

if TYPE_CHECKING:
    import faiss

MOST_ROWS_TO_GROUP = 500_000  # each is compared with each

_BLOCK_ROWS = 16_384
_BLOCK_QUERIES = 512
_ROWS_PER_CLUSTER = 40  # to learn its centre from


def normalized(vectors: np.ndarray) -> np.ndarray:
    """The vectors, each scaled to length 1."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def largest(scores: np.ndarray, count: int) -> np.ndarray:
    """Where the highest scores lie along the last axis, in no set order."""
    count = min(count, scores.shape[-1])
    return np.argpartition(scores, -count, axis=-1)[..., -count:]


def exact(matrix: np.ndarray, queries: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """For each query, the numbers of its `count` nearest rows, in no set order."""
    for first in range(0, len(queries), _BLOCK_QUERIES):
        part = queries[first : first + _BLOCK_QUERIES]
        rows: np.ndarray = np.empty((len(part), 0), np.int64)
        scores: np.ndarray = np.empty((len(part), 0), np.float32)
        for start in range(0, len(matrix), _BLOCK_ROWS):
            cosines = part @ matrix[start : start + _BLOCK_ROWS].T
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


def cluster(matrix: np.ndarray) -> "faiss.Index":
    """FAISS's inverted file over 8-bit copies of the rows, in about √N clusters."""
    import faiss

    count = max(min(math.isqrt(len(matrix)), len(matrix) // _ROWS_PER_CLUSTER), 1)
    index: Any = faiss.index_factory(matrix.shape[1], f"IVF{count},SQ8", faiss.METRIC_INNER_PRODUCT)
    index.cp.min_points_per_centroid = 1  # or it warns of a small corpus
    sample = np.random.RandomState(0).permutation(len(matrix))[: _ROWS_PER_CLUSTER * count]
    index.train(matrix[np.sort(sample)])
    for start in range(0, len(matrix), _BLOCK_ROWS):
        index.add(matrix[start : start + _BLOCK_ROWS])
    return index


def write_clusters(clusters: "faiss.Index", path: str) -> None:
    import faiss

    with files.atomic_write(path) as file:
        file.write(faiss.serialize_index(clusters).data)  # its own writers hide an error's cause


def read_clusters(path: str) -> "faiss.Index":
    import faiss

    return faiss.read_index(path)


def approximate(
    clusters: "faiss.Index", queries: np.ndarray, count: int, probes: int
) -> Iterator[np.ndarray]:
    """As `exact`, but each query looks only into the `probes` clusters that are nearest to it."""
    import faiss

    parameters = faiss.SearchParametersIVF()
    parameters.nprobe = probes
    _, found = clusters.search(queries, min(count, clusters.ntotal), params=parameters)
    return (rows[rows >= 0] for rows in found)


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
