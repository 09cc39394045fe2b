"""The answers to questions about raw text, with their places in it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bertlib.features.text_rows import Pair
from bertlib.inference import forward
from bertlib.tasks.squad import decoding
from bertlib.tasks.squad.question_windows import QuestionWindows
from bertlib.tasks.squad.reading import SquadExample

_MOST_CHARACTERS = 500_000  # of contexts at once, where a shared one counts for each question


class TextAnswerer:
    """`trained_with` has the flags of the model's training, as far as they are known."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        max_length: int,
        batch_size: int,
        trained_with: Mapping[str, Any],
    ) -> None:
        self._tokenizer, self._max_length = tokenizer, max_length
        self._forward = forward.window_forward(model, max_length, batch_size)
        self._stride = trained_with.get("doc_stride", min(128, max_length // 3))
        # However short the sequence, a third of it is left for the context.
        most = (max_length - 3) * 2 // 3
        self._query_length = min(trained_with.get("max_query_length", 64), most)
        self._n_best_size = trained_with.get("n_best_size", 20)

    def __call__(
        self, pairs: Sequence[Pair], max_answer_length: int, null_threshold: float | None
    ) -> list[dict[str, Any]]:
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
