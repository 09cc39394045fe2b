"""Continuing raw text with a causal language model."""

import math

import numpy as np

from bertlib.errors import UserError
from bertlib.inference import batching, text_input
from bertlib.inference.serving import Result, Serving, require_positive
from bertlib.nn import beam_search
from bertlib.tasks.pretraining.predicting import word_scorer
from bertlib.tokenizer.interface import Row
from bertlib.tokenizer.sequences import Sequences

MAX_NEW_TOKENS = 10_000

_TEXTS_AT_ONCE = 64  # each takes a score for the whole vocabulary


class TextGenerator:
    def __init__(self, serving: Serving) -> None:
        self._tokenizer, self._room = serving.tokenizer, serving.length() - 1
        self._forward = word_scorer(serving, self._room + 1)
        self._start_id, self._end_id = map(self._tokenizer.special_id, ("cls", "sep"))
        self._banned = self._tokenizer.unwritten_ids(serving.model.description.vocab_size)

    def __call__(
        self, texts: text_input.Texts, max_new_tokens: int, temperature: float, random_seed: int
    ) -> list[Result]:
        require_positive(max_new_tokens=max_new_tokens)
        texts = text_input.as_texts(texts)
        if not isinstance(temperature, int | float) or not 0 <= temperature < math.inf:
            raise UserError(f"temperature is {temperature!r}, but must be a number from 0.")
        if max_new_tokens > MAX_NEW_TOKENS:
            raise UserError(f"max_new_tokens is {max_new_tokens}, but at most {MAX_NEW_TOKENS}.")
        prompts, written = self._tokenizer.encode_batch(texts), []
        for start in range(0, len(prompts), _TEXTS_AT_ONCE):
            group = prompts[start : start + _TEXTS_AT_ONCE]
            written += self._continue(group, max_new_tokens, temperature, random_seed)
        return [self._result(*parts) for parts in zip(texts, prompts, written, strict=True)]

    def _continue(
        self, prompts: list[list[int]], limit: int, temperature: float, seed: int
    ) -> list[list[int]]:
        unfinished = prompts
        # A text's draws do not depend on which others are in its batch.
        draws = [np.random.RandomState([seed % 2**32, *prompt]) for prompt in prompts]

        def step(parents: np.ndarray, written: np.ndarray) -> np.ndarray:
            nonlocal unfinished
            unfinished = [unfinished[parent] for parent in parents]
            texts = map(list.__add__, unfinished, written.tolist())
            rows = Sequences(map(self._row, texts), self._room + 1)
            last = rows.lengths[:, None].astype(np.int32) - 1
            outputs = batching.outputs_in_order(self._forward, rows, positions=last)
            log_probabilities = outputs["log_probabilities"][:, 0]
            log_probabilities[:, self._banned] = -np.inf
            if not written.size:  # records often end with a sentence, but more text was asked for
                log_probabilities[:, self._end_id] = -np.inf
            return log_probabilities

        def draw(log_probabilities: np.ndarray, inputs: np.ndarray) -> np.ndarray:
            # The highest of the scores plus Gumbel noise is a draw from their softmax.
            noise = [draws[number].gumbel(size=log_probabilities.shape[1]) for number in inputs]
            return (log_probabilities + temperature * np.array(noise)).argmax(axis=1)

        limits = np.full(len(prompts), limit)
        return beam_search.one_by_one(
            step, limits, self._end_id, draw if temperature else beam_search.likeliest
        )

    def _row(self, ids: list[int]) -> Row:
        """Of a text that is too long, the model sees the end."""
        ids = [self._start_id, *ids[-self._room :]]
        return Row(ids, len(ids))

    def _result(self, text: str, prompt: list[int], written: list[int]) -> Result:
        continuation = self._tokenizer.decode(written, after=prompt)
        return {
            "text": text.rstrip() + continuation,
            "continuation": continuation,
            "tokens": self._tokenizer.convert_ids_to_tokens(written),
            "truncated": len(prompt) > self._room,
        }
