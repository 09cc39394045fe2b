"""The likeliest tokens for each mask token in raw text."""

import itertools
import re
from typing import Any, NamedTuple

import numpy as np

from bertlib.inference import batching, text_input
from bertlib.inference.serving import Result, Serving, require_positive
from bertlib.tokenizer.interface import Row
from bertlib.tokenizer.sequences import Sequences

_SLOTS = 16  # masks that one row asks about, at most
_MASKS_AT_ONCE = 128  # each takes a score for the whole vocabulary


class _Question(NamedTuple):
    text_number: int
    row: Row
    positions: list[int]


def _word_logits(model: Any, batch: Any, mode: Any) -> Any:
    from bertlib.frameworks import tf

    layout = mode.layout(tf.ones_like(batch["positions"]))
    vectors = layout.from_rows(model.bert.encode(batch, mode, batch["positions"]))
    table = tf.convert_to_tensor(model.bert.get_embedding_table())
    return {"logits": layout.to_rows(model.masked_lm(vectors, table))}


def word_scorer(serving: Serving, length: int) -> batching.Model:
    """For `positions` [B, P], it gives `log_probabilities` [B, P, words]."""

    def finish(outputs: batching.Arrays, batch: Any) -> batching.Arrays:
        if (logits := outputs.get("logits")) is None:  # an export scores every position
            everywhere = outputs.get("masked_lm_logits", outputs.get("next_token_logits"))
            logits = np.take_along_axis(
                np.asarray(everywhere), batch["positions"][:, :, None], axis=1
            )
        shifted = logits - logits.max(axis=-1, keepdims=True)
        return {"log_probabilities": shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))}

    return batching.Finished(serving.forward(_word_logits, length), finish)


class MaskFiller:
    def __init__(self, serving: Serving) -> None:
        self._length = self.max_tokens = serving.length()
        self._tokenizer = tokenizer = serving.tokenizer
        self._mask, self._mask_id = tokenizer.special.mask, tokenizer.special_id("mask")
        self._forward = word_scorer(serving, self._length)
        # A table may have rows to which no token belongs.
        ids = np.array(sorted(tokenizer.inv_vocab))
        self._ids = ids[ids < serving.model.description.vocab_size]

    def __call__(self, texts: text_input.Texts, top_k: int) -> list[Result]:
        require_positive(top_k=top_k)
        texts = text_input.as_texts(texts)
        questions = [
            question
            for number, text in enumerate(texts)
            for question in self._questions(number, text)
        ]
        results: list[Result] = [{"masks": [], "truncated": False} for _ in texts]
        places = [re.finditer(re.escape(self._mask), text) for text in texts]
        candidates = iter(self._candidates(questions, top_k))
        for number, row, positions in questions:
            results[number]["truncated"] = row.is_truncated
            results[number]["masks"] += [
                {"start": place.start(), "end": place.end(), "candidates": next(candidates)}
                for place in itertools.islice(places[number], len(positions))
            ]
        return results

    def _questions(self, number: int, text: str) -> list[_Question]:
        """In a text that is too long, each mask is seen in the middle of a window of its own."""
        ids, *later_parts = self._tokenizer.encode_around_masks(text)
        masks, room = [], self._length - self._tokenizer.special_count()
        for part in later_parts:
            masks.append(len(ids))
            ids += [self._mask_id, *part]

        def window_start(mask: int) -> int:
            return max(0, min(mask - room // 2, len(ids) - room))

        questions = []
        for start, inside in itertools.groupby(masks, window_start):
            row = self._tokenizer.frame(ids[start : start + room], [], self._length)
            row = row._replace(is_truncated=len(ids) > room)
            positions = [mask - start + 1 for mask in inside]
            for first in range(0, len(positions), _SLOTS):
                questions.append(_Question(number, row, positions[first : first + _SLOTS]))
        return questions

    def _candidates(self, questions: list[_Question], top_k: int) -> list[list[Result]]:
        """For each mask in turn. Rows with equally many masks run together."""
        found: dict[int, list[list[Result]]] = {}
        for count in {len(question.positions) for question in questions}:
            alike = [n for n, question in enumerate(questions) if len(question.positions) == count]
            for start in range(0, len(alike), size := _MASKS_AT_ONCE // count):
                numbers = alike[start : start + size]
                rows = Sequences((questions[n].row for n in numbers), self._length)
                positions = np.array([questions[n].positions for n in numbers], np.int32)
                outputs = batching.outputs_in_order(self._forward, rows, positions=positions)
                for number, masks in zip(numbers, outputs["log_probabilities"], strict=True):
                    found[number] = [self._likeliest(scores[self._ids], top_k) for scores in masks]
        return [candidates for number in sorted(found) for candidates in found[number]]

    def _likeliest(self, scores: np.ndarray, top_k: int) -> list[Result]:
        best = np.sort(np.argpartition(-scores, min(top_k, len(scores)) - 1)[:top_k])
        best = best[np.argsort(-scores[best], kind="stable")]
        tokens = self._tokenizer.readable(self._ids[best].tolist())
        both = zip(tokens, np.exp(scores[best]).tolist(), strict=True)
        return [{"token": token, "probability": probability} for token, probability in both]
