"""The likeliest tokens for each mask token in raw text."""

import itertools
import re
from typing import Any, NamedTuple

import numpy as np

from bertlib.features.sequences import Sequences
from bertlib.frameworks import tf
from bertlib.inference import batching, text_input
from bertlib.inference.serving import Result, Serving, require_positive
from bertlib.nn.mode import Mode
from bertlib.nn.pretrained import Tensors
from bertlib.tokenizer.interface import Row

_SLOTS = 16  # masks that one row asks about. A fixed number lets one trace serve every text.
_MASKS_AT_ONCE = 256  # each takes a score for the whole vocabulary


class _Question(NamedTuple):
    text_number: int
    row: Row
    positions: list[int]


class MaskFiller:
    def __init__(self, model: Any, serving: Serving) -> None:
        self._model, self._length = model, serving.length()
        self._tokenizer = tokenizer = serving.tokenizer
        self._mask, self._mask_id = tokenizer.special.mask, tokenizer.special_id("mask")
        self._forward = serving.forward(self._vectors, self._length)
        # A table may have rows to which no token belongs.
        self._is_token = np.isin(np.arange(model.config.vocab_size), list(tokenizer.inv_vocab))
        signature = [tf.TensorSpec((None, model.config.hidden_size)), tf.TensorSpec((), tf.int32)]
        self._best = tf.function(self._likeliest, signature, autograph=False)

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
        if not questions:
            return []
        slots = np.zeros((len(questions), _SLOTS), np.int32)
        for own, question in zip(slots, questions, strict=True):
            own[: len(question.positions)] = question.positions
        rows = Sequences((question.row for question in questions), self._length)
        vectors = batching.outputs_in_order(self._forward, rows, slots=slots)["vectors"][slots > 0]
        top_k = min(top_k, self._is_token.sum())
        candidates = []
        for start in range(0, len(vectors), _MASKS_AT_ONCE):
            best = self._best(vectors[start : start + _MASKS_AT_ONCE], np.int32(top_k))
            for probabilities, ids in zip(*(part.numpy().tolist() for part in best), strict=True):
                both = zip(self._tokenizer.readable(ids), probabilities, strict=True)
                candidates.append([{"token": token, "probability": p} for token, p in both])
        return candidates

    def _vectors(self, batch: Tensors, mode: Mode) -> Tensors:
        vectors = self._model.bert.encode(batch, mode, batch["slots"], batch["slots"] > 0)
        return {"vectors": tf.cast(vectors, tf.float32)}

    def _likeliest(self, vectors: tf.Tensor, top_k: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        table = tf.convert_to_tensor(self._model.bert.get_embedding_table())
        probabilities = tf.nn.softmax(self._model.masked_lm(vectors, table))
        return tf.math.top_k(tf.where(self._is_token, probabilities, -1.0), top_k)
