"""The answers to questions about raw text, with their places in it."""

from collections.abc import Iterator, Sequence
from typing import Any

from bertlib.errors import UserError
from bertlib.inference import text_input
from bertlib.inference.serving import Serving, require_positive, row_outputs
from bertlib.tasks.squad import decoding
from bertlib.tasks.squad.question_windows import QuestionWindows
from bertlib.tasks.squad.reading import SquadExample
from bertlib.tokenizer.sequences import Pair

USUAL_LENGTH = 384

_MOST_CHARACTERS = 500_000  # of contexts at once, where a shared one counts for each question


class TextAnswerer:
    def __init__(self, serving: Serving) -> None:
        self._tokenizer, trained_with = serving.tokenizer, serving.model.metadata.trained_with
        self._max_length = length = serving.length(USUAL_LENGTH)
        self._forward = serving.forward(row_outputs, length)
        self._stride = trained_with("doc_stride", min(128, length // 3))
        # However short the sequence, a third of it is left for the context.
        most = (length - self._tokenizer.special_count(is_pair=True)) * 2 // 3
        self._query_length = min(trained_with("max_query_length", 64), most)
        self._n_best_size = trained_with("n_best_size", 20)
        threshold = trained_with("null_score_diff_threshold", 0.0)
        self._threshold = threshold if serving.head["version_2_with_negative"] else None

    def __call__(
        self,
        questions: text_input.TextsOrPairs,
        contexts: text_input.Texts | None,
        max_answer_length: int,
        null_threshold: float | None,
    ) -> list[dict[str, Any]]:
        require_positive(max_answer_length=max_answer_length)
        if null_threshold != null_threshold:
            raise UserError("null_score_diff_threshold is nan, but must be a number.")
        null_threshold = self._threshold if null_threshold is None else null_threshold
        pairs = text_input.as_questions(questions, contexts)
        results: list[dict[str, Any]] = []
        for examples in _chunks(pairs):
            windows = QuestionWindows(
                examples, self._tokenizer, self._max_length, self._stride, self._query_length
            )
            answers = decoding.find_answers(
                self._forward, windows, self._n_best_size, max_answer_length, null_threshold
            )
            results += map(self._result, examples, answers)
        return results

    def _result(self, example: SquadExample, answer: decoding.Answer) -> dict[str, Any]:
        span = answer.chosen
        probabilities = dict(zip(answer.n_best, answer.probabilities, strict=True))
        return {
            "answer": example.context[span.start : span.end],
            "start": span.start,
            "end": span.end,
            "probability": probabilities.get(span, 0.0),
            "truncated": len(self._tokenizer.tokenize(example.question_text)) > self._query_length,
        }


def _chunks(pairs: Sequence[Pair]) -> Iterator[list[SquadExample]]:
    chunk, size = [], 0
    for question, context in pairs:
        # A blank question asks nothing, so nothing is searched.
        chunk.append(SquadExample("", question, context if question.strip() else ""))
        size += len(context)
        if size >= _MOST_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
