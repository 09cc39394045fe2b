"""From each window's start and end logits to each question's answer."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bertlib.features import windows
from bertlib.inference import batching
from bertlib.io import files
from bertlib.tasks.squad.question_windows import QuestionWindows, Row
from bertlib.tasks.squad.reading import SquadExample

FILE_NAMES = ("predictions.json", "nbest_predictions.json", "null_odds.json")
NO_SPAN_ODDS = 1e6  # stands for infinity, which JSON lacks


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
    chosen: Span  # its text is empty for "no answer"
    best_span: Span  # the best one with text, chosen or not; NO_ANSWER if there is none
    n_best: list[Span]
    probabilities: list[float]  # of n_best
    null_odds: float  # the score of no answer, less that of best_span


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
    limits = n_best_size, max_answer_length, null_threshold
    return decode(questions.examples, questions.rows, logits, *limits)


def decode(
    examples: Sequence[SquadExample],
    rows: Sequence[Row],
    logits: Iterable[tuple[int, batching.Arrays]],  # with the number of their row
    n_best_size: int,
    max_answer_length: int,
    null_threshold: float | None,
) -> list[Answer]:
    best_of_row: list[list[Span]] = [[] for _ in rows]
    null_of_row = [NO_ANSWER] * len(rows)
    for number, outputs in logits:
        row, starts, ends = rows[number], outputs["start_logits"], outputs["end_logits"]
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
        place = row.cut(context, firsts[pair], lasts[pair])
        if place[0]:  # BPE has tokens of white space alone
            yield Span(*place, float(first_logits[pair]), float(last_logits[pair]))


def _first_distinct(ranked: Iterator[Span], count: int) -> list[Span]:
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
    n_best = _first_distinct(iter(sorted(candidates, key=_score, reverse=True)), n_best_size)
    if lists_null and null not in n_best:
        n_best.append(null)
    probabilities = np.exp(windows.log_softmax(np.array([span.score for span in n_best])))
    abstains = not spans or (threshold is not None and null_odds > threshold)
    chosen = null if abstains else best_span
    return Answer(chosen, best_span, n_best, probabilities.tolist(), null_odds)


def write_answers(
    paths: Sequence[files.Path | None], examples: Sequence[SquadExample], answers: Sequence[Answer]
) -> None:
    """Writes the original's files, or those of FILE_NAMES that have a path."""
    ids = [example.qas_id for example in examples]
    texts, odds = [a.chosen.text for a in answers], [a.null_odds for a in answers]
    columns: list[Iterable[Any]] = [texts, map(_listed, answers), odds]
    for path, values in zip(paths, columns, strict=False):
        if path:
            text = json.dumps(dict(zip(ids, values, strict=True)), indent=4)
            files.write_text(path, text + "\n")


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
