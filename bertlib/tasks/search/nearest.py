"""These now live in evaluation/retrieval.py and ranking.py."""

from bertlib.evaluation.retrieval import best_first, exact, normalized
from bertlib.tasks.search.ranking import approximate, cluster, read_clusters, write_clusters

__all__ = [
    "approximate", "best_first", "cluster", "exact", "normalized", "read_clusters",
    "write_clusters",
]  # fmt: skip
