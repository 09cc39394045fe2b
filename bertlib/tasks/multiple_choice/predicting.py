"""The best choice for a question in raw text. N = questions, C = the most choices of any."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bertlib.data.questions import Question, require_choices
from bertlib.errors import UserError
from bertlib.evaluation import metrics
from bertlib.inference import batching, served_model, text_input
from bertlib.inference.served_model import ServedModel
from bertlib.inference.text_input import CHOOSE, Result
from bertlib.tokenizer.interface import Tokenizer
from bertlib.tokenizer.sequences import Sequences

ABSENT = -1e9  # the logit of a choice that a question lacks


class EncodedQuestions:
    """`sequences` has a row for each choice, which is read beside its question.

    A question's choices stand in the order of their texts, here and along each axis C. So the
    order in which they were given changes neither a last digit, nor a tie, nor a training.
    """

    def __init__(self, questions: Sequence[Question], tokenizer: Tokenizer, length: int) -> None:
        self.questions = questions
        self.orders = [_in_order(question.choices) for question in questions]
        pairs = (
            (question.text, question.choices[at])
            for question, order in zip(questions, self.orders, strict=True)
            for at in order
        )
        self.sequences = Sequences.from_texts(pairs, tokenizer, length)
        self.counts = np.array(list(map(len, self.orders)), int)
        self.firsts = np.cumsum(self.counts) - self.counts
        self.exists = np.arange(self.counts.max(initial=1)) < self.counts[:, None]  # [N, C]
        self.is_truncated = self.spread(self.sequences.is_truncated, False).sum(axis=1) > 0

    def __len__(self) -> int:
        return len(self.questions)

    def spread(self, values: np.ndarray, filler: float) -> np.ndarray:
        """From a value for each row of `sequences` to [N, C]."""
        grid = np.full(self.exists.shape, filler, values.dtype)
        grid[self.exists] = values
        return grid

    def logits(self, forward: batching.Model) -> np.ndarray:
        """[N, C]."""
        outputs = batching.outputs_in_order(forward, self.sequences)
        return self.spread(outputs.get("logits", np.zeros(0, np.float32)).ravel(), ABSENT)

    def result(self, number: int, probabilities: np.ndarray) -> Result:
        """One question's result, from its probabilities [C]. It has the choices as given."""
        choices = self.questions[number].choices
        order = self.orders[number]
        as_given = np.zeros(len(choices))
        as_given[order] = probabilities[: len(order)]
        index = order[probabilities.argmax()] if order else None
        return {
            "choice": None if index is None else choices[index],
            "index": index,
            "probabilities": as_given.tolist(),
            "truncated": bool(self.is_truncated[number]),
        }


def _in_order(choices: Sequence[str]) -> list[int]:
    """The positions of the choices that are not empty, by their texts."""
    return sorted((at for at, text in enumerate(choices) if text.strip()), key=choices.__getitem__)


class Chooser:
    """Serves `Predictor.choose`."""

    def __init__(self, model: ServedModel) -> None:
        self._tokenizer = model.tokenizer
        self.max_tokens = model.length()
        self._forward = model.forward(CHOOSE, served_model.row_outputs, self.max_tokens)

    def __call__(self, questions: Any, choices: Iterable | None = None) -> list[Result]:
        encoded = EncodedQuestions(_checked(questions, choices), self._tokenizer, self.max_tokens)
        scores = metrics.scores_of(metrics.CLASSIFICATION, encoded.logits(self._forward))
        return [encoded.result(number, own) for number, own in enumerate(scores)]


def _checked(questions: Any, choices: Iterable | None) -> list[Question]:
    """Without `choices`, an item is a question and then its choices, in a list or one by one."""
    items = text_input.as_list(questions)
    if choices is not None:
        lists = text_input.as_list(choices)
        if not any(map(_is_list, lists)):
            lists = [lists] * len(items)
        if len(lists) != len(items):
            raise UserError(
                f"There are {len(items)} questions and {len(lists)} lists of choices. "
                "Give a list for each question, or one list for all."
            )
        items = list(zip(items, lists, strict=True))

    checked = []
    for number, item in enumerate(items):
        texts = list(item) if _is_list(item) else []
        if len(texts) == 2 and _is_list(texts[1]):
            texts = [texts[0], *texts[1]]
        if not texts or not all(isinstance(text, str) for text in texts):
            raise UserError(
                f"Item {number} is {item!r:.60}, but must be a question with its choices, all "
                'strings, as in [("Who purrs?", ["a cat", "a dog"])].'
            )
        place = f"Item {number}"
        if any(map(str.strip, texts)):  # a blank line gets an empty result
            require_choices(texts[1:], place)
        checked.append(Question(texts[0], tuple(texts[1:]), place))
    return checked


def _is_list(item: Any) -> bool:
    return isinstance(item, list | tuple | np.ndarray)
