"""The answers to questions about raw text, with their places in it."""

import math
from collections.abc import Iterator, Sequence

from bertlib.errors import UserError
from bertlib.inference import text_input
from bertlib.inference.served_model import ServedModel, row_outputs
from bertlib.inference.text_input import Result, require_positive
from bertlib.tasks.squad import decoding
from bertlib.tasks.squad.question_windows import QuestionWindows
from bertlib.tasks.squad.reading import Question
from bertlib.tokenizer.sequences import Pair

USUAL_LENGTH = 384

_MOST_CHARACTERS = 500_000  # of contexts at once, where a shared one counts for each question


class TextAnswerer:
    """Serves `Predictor.answer`. It searches as run_squad.py does, with the trained settings."""

    def __init__(self, model: ServedModel) -> None:
        trained_with = model.metadata.trained_with
        length = model.length(USUAL_LENGTH)
        self._tokenizer = model.tokenizer
        self._max_length = length
        self._forward = model.forward("answer", row_outputs, length)
        self._stride = trained_with("doc_stride", min(128, length // 3))
        # However short the sequence, a third of it is left for the context.
        most = (length - self._tokenizer.special_count(is_pair=True)) * 2 // 3
        self._query_length = min(trained_with("max_query_length", 64), most)
        self._n_best_size = trained_with("n_best_size", 20)
        self._threshold = None
        if model.description.tasks["answer"]["version_2_with_negative"]:
            self._threshold = trained_with("null_score_diff_threshold", 0.0)

    def __call__(
        self,
        questions: text_input.TextsOrPairs,
        contexts: text_input.Texts | None,
        max_answer_length: int,
        null_threshold: float | None,
        top_k: int | None = None,
    ) -> list[Result]:
        """`top_k` adds so many `candidates`: the answer, and then the next best spans."""
        require_positive(max_answer_length=max_answer_length)
        if null_threshold is None:
            null_threshold = self._threshold
        elif math.isnan(null_threshold):
            raise UserError("null_score_diff_threshold is nan, but must be a number.")
        pairs = text_input.as_questions(questions, contexts)
        results: list[Result] = []
        for examples in _chunks(pairs):
            windows = QuestionWindows(
                examples, self._tokenizer, self._max_length, self._stride, self._query_length
            )
            answers = decoding.find_answers(
                self._forward, windows, self._n_best_size, max_answer_length, null_threshold
            )
            for example, answer in zip(examples, answers, strict=True):
                results.append(self._result(example, answer, top_k))
        return results

    def _result(self, example: Question, answer: decoding.Answer, top_k: int | None) -> Result:
        probabilities = dict(zip(answer.n_best, answer.probabilities, strict=True))

        def entry(span: decoding.Span) -> Result:
            return {
                "answer": example.context[span.start : span.end],
                "start": span.start,
                "end": span.end,
                "probability": probabilities.get(span, 0.0),
            }

        result = entry(answer.chosen)
        if top_k:
            others = [span for span in answer.n_best if span.text and span != answer.chosen]
            result["candidates"] = list(map(entry, [answer.chosen, *others][:top_k]))
        question_length = len(self._tokenizer.tokenize(example.question_text))
        return result | {"truncated": question_length > self._query_length}


def _chunks(pairs: Sequence[Pair]) -> Iterator[list[Question]]:
    chunk, size = [], 0
    for question, context in pairs:
        # A blank question asks nothing, so nothing is searched.
        chunk.append(Question("", question, context if question.strip() else ""))
        size += len(context)
        if size >= _MOST_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
