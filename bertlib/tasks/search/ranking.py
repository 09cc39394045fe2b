"""The ways to rank beyond the cosine: BM25, its blend with the cosine, and a cross-encoder."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bertlib import console
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.inference.predictor import Predictor
from bertlib.settings import BaseSettings, setting

NO_LANGUAGE = "none"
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


class Bm25:
    """Scores documents by their words. The counts of `texts` are made once, into `folder`."""

    def __init__(self, texts: Iterable[str], folder: str, language: str) -> None:
        import bm25s
        import Stemmer

        if language not in (known := [*Stemmer.algorithms(), NO_LANGUAGE]):
            raise UserError(f"--language is {language!r}. Choose one of {', '.join(known)}.")
        self._language = language
        if not os.path.exists(folder):
            console.say(f"Counting the words once, into {folder}.")
            counts = bm25s.BM25()
            words = self._words(texts, return_ids=True)
            words.vocab.setdefault("", len(words.vocab))  # a corpus may have no word at all
            counts.index(words, show_progress=False)
            with files.atomic_folder(folder) as draft:
                counts.save(draft, show_progress=False)
        try:
            self._counts = bm25s.BM25.load(folder, mmap=True, show_progress=False)
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"{folder} is damaged. Delete it, and it is made anew.") from error

    def _words(self, texts: Iterable[str], return_ids: bool) -> Any:
        import bm25s
        import Stemmer

        stemmer = None if self._language == NO_LANGUAGE else Stemmer.Stemmer(self._language)
        return bm25s.tokenize(
            texts,
            token_pattern=r"\w+",  # a single digit or letter may be all that tells two texts apart
            stopwords="english" if self._language == "english" else [],
            stemmer=stemmer,
            return_ids=return_ids,
            show_progress=False,
        )

    def scores(self, query: str) -> np.ndarray:
        """One for each document."""
        words = filter(None, self._words([query], return_ids=False)[0])
        return self._counts.get_scores_from_ids(self._counts.get_tokens_ids(list(words)))


def blend(cosines: np.ndarray, bm25_scores: np.ndarray, weight: float) -> np.ndarray:
    """A weighted mean of the two, each scaled from 0 to 1 over these candidates."""
    first, second = ((x - x.min()) / (np.ptp(x) or 1) for x in (cosines, bm25_scores))
    return (1 - weight) * first + weight * second


class Reranker:
    """A cross-encoder with one score, or with two classes of which the second means relevant."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        predictor.require("classify")
        (sample,) = predictor.classify([("", "")])
        if len(sample.get("probabilities", ())) > 2:
            raise UserError(
                f"{predictor.name} has more than two classes. Give a --reranker with one "
                "score, or with two classes of which the second means relevant."
            )

    def scores(self, query: str, texts: Sequence[str]) -> list[float]:
        """How well each text suits the query."""
        results = self._predictor.classify([(query, text) for text in texts])
        return [r["score"] if "score" in r else [*r["probabilities"].values()][-1] for r in results]
