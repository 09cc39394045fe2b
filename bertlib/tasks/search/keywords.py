"""BM25 over a corpus, and its blend with the cosines."""

import os
import shutil
from collections.abc import Iterable
from typing import Any

import numpy as np

from bertlib import console
from bertlib.data import files
from bertlib.errors import UserError

NO_LANGUAGE = "none"


class Keywords:
    """The counts are made once and kept in `folder`. Only then are `texts` read."""

    def __init__(self, texts: Iterable[str], folder: str, language: str) -> None:
        import bm25s
        import Stemmer

        if language not in (known := [*Stemmer.algorithms(), NO_LANGUAGE]):
            raise UserError(f"--language is {language!r}. Choose one of {', '.join(known)}.")
        self._language = language
        if not os.path.exists(folder):
            console.say(f"Counting the words once, into {folder}.")
            counts, draft = bm25s.BM25(), files.temporary_name(folder)
            words = self._words(texts, return_ids=True)
            words.vocab.setdefault("", len(words.vocab))  # a corpus may have no word at all
            counts.index(words, show_progress=False)
            try:
                counts.save(draft, show_progress=False)
                os.rename(draft, folder)
            except OSError:
                if not os.path.exists(folder):  # or another process was quicker
                    raise
            finally:
                shutil.rmtree(draft, ignore_errors=True)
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


def blend(cosines: np.ndarray, keyword_scores: np.ndarray, weight: float) -> np.ndarray:
    """A weighted mean of the two, each scaled from 0 to 1 over these candidates."""
    first, second = ((x - x.min()) / (np.ptp(x) or 1) for x in (cosines, keyword_scores))
    return (1 - weight) * first + weight * second
