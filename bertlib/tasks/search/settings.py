"""The ways to rank an index's documents."""

from bertlib.settings import BaseSettings, setting

RANKING_NEEDS = {
    "keyword_weight": "hybrid",
    "language": "hybrid",
    "rerank_depth": "reranker",
    "probes": "approximate",
}


class RankingSettings(BaseSettings):
    hybrid: bool = setting(False, "Blend the cosine with BM25's score.")
    keyword_weight: float = setting(0.5, "With --hybrid, BM25's share of the score.", most=1)
    language: str = setting("english", "With --hybrid, whose word endings to drop; or none.")
    reranker: str | None = setting(None, "A cross-encoder, to order the best documents anew.")
    rerank_depth: int = setting(20, "How many documents --reranker reads for each query.")
    approximate: bool = setting(False, "Search only the clusters near the query, with FAISS.")
    probes: int = setting(32, "With --approximate, how many clusters to search.", most=10**6)
