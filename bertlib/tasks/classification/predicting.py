"""The label, the labels or the score of raw text."""

import itertools
from typing import Any

import numpy as np

from bertlib.evaluation.metrics import MULTI_LABEL, REGRESSION, THRESHOLD
from bertlib.features.sequences import Sequences
from bertlib.inference import batching, text_input
from bertlib.inference.serving import Result, Serving, with_truncation


class TextClassifier:
    def __init__(self, model: Any, serving: Serving) -> None:
        self._model, self._tokenizer, self._length = model, serving.tokenizer, serving.length()
        self._forward = serving.forward(
            lambda batch, mode: {"scores": model.scores(model.logits(batch, mode))}, self._length
        )

    def __call__(self, texts: text_input.TextsOrPairs) -> list[Result]:
        rows = Sequences.from_texts(text_input.as_pairs(texts), self._tokenizer, self._length)
        scores = batching.outputs_in_order(self._forward, rows).get("scores", np.zeros(0))
        return with_truncation(list(map(self._verdict, scores.tolist())), rows)

    def _verdict(self, scores: list[float]) -> Result:
        if self._model.problem_type == REGRESSION:
            return {"score": scores[0]}
        labels = self._model.labels or [str(index) for index in range(len(scores))]
        verdict: Result = {"label": labels[int(np.argmax(scores))]}
        if self._model.problem_type == MULTI_LABEL:
            verdict = {"labels": list(itertools.compress(labels, np.array(scores) > THRESHOLD))}
        return verdict | {"probabilities": dict(zip(labels, scores, strict=True))}
