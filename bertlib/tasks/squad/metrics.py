"""Exact match and F1 as SQuAD defines them, in percent."""

import re
import string
from collections import Counter
from collections.abc import Sequence

import numpy as np

from bertlib.tasks.squad.decoding import Answer
from bertlib.tasks.squad.reading import SquadExample

_MEASURES = ("exact_match", "f1")
_NO_PUNCTUATION = dict.fromkeys(map(ord, string.punctuation))
_ARTICLE = re.compile(r"\b(?:the|an?)\b")
# Chinese characters and Japanese kana, which are written without spaces.
_WORD_OF_ITS_OWN = re.compile(
    r"[\u3005-\u3007\u3041-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff66-\uff9f"
    r"\U00020000-\U0003ffff]"
)


def is_scorable(example: SquadExample) -> bool:
    return bool(example.answers) or example.is_impossible


def scored_words(text: str) -> list[str]:
    """What is compared: lower-case words, without ASCII punctuation and English articles."""
    text = _WORD_OF_ITS_OWN.sub(r" \g<0> ", text.lower().translate(_NO_PUNCTUATION))
    return _ARTICLE.sub(" ", text).split()


def score(prediction: str, references: Sequence[str], is_version_2: bool) -> tuple[float, float]:
    """Exact match and F1, from 0 to 1, each against the reference that suits it best."""
    given, wanted = scored_words(prediction), [scored_words(text) for text in references]
    if is_version_2:  # here a reference without words is no reference, and none means "abstain"
        wanted = [words for words in wanted if words]
        if not wanted:
            return float(not given), float(not given)
    overlaps = (
        2 * (Counter(given) & Counter(words)).total() / max(len(given) + len(words), 1)
        for words in wanted
    )
    return float(given in wanted), max(overlaps)


def evaluate(
    examples: Sequence[SquadExample], answers: Sequence[Answer], may_abstain: bool
) -> dict[str, float]:
    """The figures for eval_results.txt, over the questions that can be scored."""
    pairs = [pair for pair in zip(examples, answers, strict=True) if is_scorable(pair[0])]
    references = [[given.text for given in example.answers] for example, _ in pairs]
    is_answerable = np.array([bool(texts) for texts in references])
    is_version_2 = may_abstain or not is_answerable.all()

    def percentages(texts: list[str]) -> np.ndarray:  # [questions, measures]
        rows = zip(texts, references, strict=True)
        return 100 * np.array([score(text, wanted, is_version_2) for text, wanted in rows])

    scores = percentages([answer.chosen.text for _, answer in pairs])
    groups = {"": scores}
    if is_version_2:
        groups |= {"answerable_": scores[is_answerable], "unanswerable_": scores[~is_answerable]}
    results = {
        f"eval_{group}{measure}": float(rows[:, column].mean())
        for group, rows in groups.items()
        for column, measure in enumerate(_MEASURES)
        if len(rows)
    }
    if may_abstain:
        odds = np.array([answer.null_odds for _, answer in pairs])
        answering = percentages([answer.best_span.text for _, answer in pairs])
        abstaining = percentages([""] * len(pairs))
        for column, measure in enumerate(_MEASURES):
            best, threshold = best_threshold(odds, answering[:, column], abstaining[:, column])
            results |= {f"best_{measure}": best, f"best_{measure}_threshold": threshold}
    return results


def best_threshold(
    null_odds: np.ndarray, answering: np.ndarray, abstaining: np.ndarray
) -> tuple[float, float]:
    """The highest mean score that any threshold gives, and the lowest such threshold.

    It lies between two questions' odds, so that rounding it changes no answer.
    """
    levels, level_of = np.unique(null_odds, return_inverse=True)
    gains = np.bincount(level_of, answering - abstaining)
    totals = abstaining.sum() + np.concatenate([[0], gains.cumsum()])
    half_gaps = np.minimum(np.diff(levels, append=np.inf) / 2, 1)
    thresholds = [levels[0] - 1, *(levels + half_gaps)]
    best = int(totals.argmax())
    return float(totals[best] / len(null_odds)), float(thresholds[best])
