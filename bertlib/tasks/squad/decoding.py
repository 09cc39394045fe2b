"""From each window's logits to each question's answer, and SQuAD's scores of the answers."""

import dataclasses
import json
import re
import string
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from bertlib.data import files
from bertlib.inference import batching
from bertlib.tasks.squad.question_windows import QuestionWindows
from bertlib.tasks.squad.reading import Question
from bertlib.tokenizer import sequences
from bertlib.tokenizer.splitters import UNSPACED

NO_SPAN_ODDS = 1e6  # stands for infinity, which JSON lacks

_MEASURES = ("exact_match", "f1")
_NO_PUNCTUATION = dict.fromkeys(map(ord, string.punctuation))
_ARTICLE = re.compile(r"\b(?:the|an?)\b")


class Span(NamedTuple):
    """A candidate. Its text is context[start:end], with each run of white space as one space."""

    text: str
    start: int
    end: int
    start_logit: float
    end_logit: float

    @property
    def score(self) -> float:
        return self.start_logit + self.end_logit


NO_ANSWER = Span("", 0, 0, 0.0, 0.0)


@dataclasses.dataclass(frozen=True)
class Answer:
    """What the model says to one question."""

    chosen: Span  # its text is empty for "no answer"
    best_span: Span  # the best one with text, chosen or not; NO_ANSWER if there is none
    n_best: list[Span]
    probabilities: list[float]  # of n_best
    null_odds: float  # the score of no answer, less that of best_span


class Row(Protocol):
    """What decoding needs of a model's input, as question_windows.Row has it."""

    @property
    def example_index(self) -> int: ...

    @property
    def window(self) -> sequences.Window: ...

    @property
    def first_position(self) -> int: ...

    def cut(self, context: str, first: int, last: int) -> tuple[str, int, int]: ...


def find_answers(
    forward: batching.Model,
    questions: QuestionWindows,
    n_best_size: int = 20,
    max_answer_length: int = 30,
    null_threshold: float | None = None,
) -> list[Answer]:
    """An answer for each question. With a `null_threshold`, it may be that there is none.

    `forward` gives start_logits and end_logits.
    """
    logits = batching.token_outputs(forward, questions.sequences)
    return decode(
        questions.examples, questions.rows, logits, n_best_size, max_answer_length, null_threshold
    )


def decode(
    examples: Sequence[Question],
    rows: Sequence[Row],
    logits: Iterable[tuple[int, batching.Arrays]],  # with the number of their row
    n_best_size: int,
    max_answer_length: int,
    null_threshold: float | None,
) -> list[Answer]:
    """As `find_answers`, from the rows' logits, which may come in any order."""
    best_of_row: list[list[Span]] = [[] for _ in rows]
    null_of_row = [NO_ANSWER] * len(rows)
    for number, outputs in logits:
        row = rows[number]
        starts = outputs["start_logits"]
        ends = outputs["end_logits"]
        context = examples[row.example_index].context
        spans = _ranked_spans(row, context, starts, ends, n_best_size, max_answer_length)
        best_of_row[number] = _first_distinct(spans, n_best_size)
        null_of_row[number] = Span("", 0, 0, float(starts[0]), float(ends[0]))

    rows_of_example: list[list[int]] = [[] for _ in examples]
    for number, row in enumerate(rows):
        rows_of_example[row.example_index].append(number)
    return [
        _choose(
            [span for number in numbers for span in best_of_row[number]],
            min((null_of_row[number] for number in numbers), key=_score, default=NO_ANSWER),
            n_best_size,
            null_threshold,
        )
        for numbers in rows_of_example
    ]


def _score(span: Span) -> float:
    return span.score


def _ranked_spans(
    row: Row,
    context: str,
    start_logits: np.ndarray,
    end_logits: np.ndarray,
    n_best_size: int,
    max_answer_length: int,
) -> Iterator[Span]:
    """The valid pairs of a window's best starts and best ends, from the highest sum down."""
    window = row.window

    def best_in_window(logits: np.ndarray) -> np.ndarray:
        places = np.argsort(-logits, kind="stable")[:n_best_size] - row.first_position
        return places[(places >= 0) & (places < len(window.owns))]

    firsts, lasts = np.meshgrid(
        best_in_window(start_logits), best_in_window(end_logits), indexing="ij"
    )
    is_valid = window.owns[firsts] & (firsts <= lasts) & (lasts - firsts < max_answer_length)
    firsts, lasts = firsts[is_valid], lasts[is_valid]
    first_logits = start_logits[row.first_position + firsts].astype(float)
    last_logits = end_logits[row.first_position + lasts].astype(float)
    for pair in np.argsort(-(first_logits + last_logits), kind="stable"):
        text, start, end = row.cut(context, firsts[pair], lasts[pair])
        if text:  # BPE has tokens of white space alone
            yield Span(text, start, end, float(first_logits[pair]), float(last_logits[pair]))


def _first_distinct(ranked: Iterable[Span], count: int) -> list[Span]:
    by_text: dict[str, Span] = {}
    for span in ranked:
        by_text.setdefault(span.text, span)
        if len(by_text) == count:
            break
    return list(by_text.values())


def _choose(spans: list[Span], null: Span, n_best_size: int, threshold: float | None) -> Answer:
    best_span = max(spans, key=_score, default=NO_ANSWER)
    null_odds = null.score - best_span.score if spans else NO_SPAN_ODDS
    lists_null = threshold is not None or not spans
    candidates = [*spans, null] if lists_null else spans
    n_best = _first_distinct(sorted(candidates, key=_score, reverse=True), n_best_size)
    if lists_null and null not in n_best:
        n_best.append(null)
    probabilities = np.exp(sequences.log_softmax(np.array([span.score for span in n_best])))
    abstains = not spans or (threshold is not None and null_odds > threshold)
    chosen = null if abstains else best_span
    return Answer(chosen, best_span, n_best, probabilities.tolist(), null_odds)


def write_answers(
    examples: Sequence[Question],
    answers: Sequence[Answer],
    prediction_file: files.Path,
    nbest_file: files.Path | None,
    null_odds_file: files.Path | None,
) -> None:
    """Writes the original's three files, or those that have a path. Each is keyed by id."""

    def write(path: files.Path | None, values: list[Any]) -> None:
        if path:
            by_id = {own.qas_id: value for own, value in zip(examples, values, strict=True)}
            files.write_text(path, json.dumps(by_id, indent=4) + "\n")

    write(prediction_file, [answer.chosen.text for answer in answers])
    write(nbest_file, [_listed(answer) for answer in answers])
    write(null_odds_file, [answer.null_odds for answer in answers])


def _listed(answer: Answer) -> list[dict[str, Any]]:
    return [
        {
            "text": span.text,
            "probability": probability,
            "start_logit": span.start_logit,
            "end_logit": span.end_logit,
        }
        for span, probability in zip(answer.n_best, answer.probabilities, strict=True)
    ]


def is_scorable(example: Question) -> bool:
    """Whether the file gives the question's answers, or says that it has none."""
    return bool(example.answers) or example.is_impossible


def scored_words(text: str) -> list[str]:
    """What is compared: lower-case words, without ASCII punctuation and English articles."""
    text = UNSPACED.sub(r" \g<0> ", text.lower().translate(_NO_PUNCTUATION))
    return _ARTICLE.sub(" ", text).split()


def score(prediction: str, references: Sequence[str], is_version_2: bool) -> tuple[float, float]:
    """Exact match and F1, from 0 to 1, each against the reference that suits it best."""
    given = scored_words(prediction)
    wanted = [scored_words(text) for text in references]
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
    examples: Sequence[Question], answers: Sequence[Answer], may_abstain: bool
) -> dict[str, float]:
    """Exact match and F1 in percent, as SQuAD defines them, over the scorable questions."""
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
