"""The label, the labels or the score of raw text."""

import itertools
from typing import Any

import numpy as np

from bertlib.evaluation.metrics import MULTI_LABEL, REGRESSION, THRESHOLD
from bertlib.features.sequences import Sequences
from bertlib.inference import batching, text_input
from bertlib.inference.serving import Result, Serving, serves, with_truncation


def _scores(model: Any, batch: Any, mode: Any) -> Any:
    return {"probabilities": model.scores(model.logits(batch, mode))}


@serves("classify")
class TextClassifier:
    def __init__(self, serving: Serving) -> None:
        self._tokenizer, self._length = serving.tokenizer, serving.length()
        self._labels, self._problem_type = serving.head["labels"], serving.head["problem_type"]
        self._forward = serving.forward(_scores, self._length)

    def __call__(self, texts: text_input.TextsOrPairs) -> list[Result]:
        rows = Sequences.from_texts(text_input.as_pairs(texts), self._tokenizer, self._length)
        outputs = batching.outputs_in_order(self._forward, rows)
        scores = outputs.get("probabilities", outputs.get("logits", np.zeros(0)))
        return with_truncation(list(map(self._verdict, scores.tolist())), rows)

    def _verdict(self, scores: list[float]) -> Result:
        if self._problem_type == REGRESSION:
            return {"score": scores[0]}
        labels = self._labels or [str(index) for index in range(len(scores))]
        verdict: Result = {"label": labels[int(np.argmax(scores))]}
        if self._problem_type == MULTI_LABEL:
            verdict = {"labels": list(itertools.compress(labels, np.array(scores) > THRESHOLD))}
        return verdict | {"probabilities": dict(zip(labels, scores, strict=True))}
