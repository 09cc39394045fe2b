"""The label, the labels or the score of raw text."""

import itertools
from typing import Any

import numpy as np

from bertlib.errors import UserError
from bertlib.evaluation import metrics
from bertlib.evaluation.metrics import MULTI_LABEL, REGRESSION
from bertlib.inference import batching, text_input
from bertlib.inference.serving import Result, Serving, require_positive, with_truncation
from bertlib.tasks.classification.long_texts import WINDOWS, EncodedTexts


def _scores(model: Any, batch: Any, mode: Any) -> Any:
    logits = model.logits(batch, mode)
    return {"logits": logits, "probabilities": model.scores(logits)}


class TextClassifier:
    def __init__(self, serving: Serving) -> None:
        self._tokenizer, self._length, head = serving.tokenizer, serving.length(), serving.head
        self.labels, self.problem_type = head["labels"], head["problem_type"]
        self.thresholds = head.get("thresholds")
        self._cutting = {key: head[key] for key in ("long_texts", "max_windows") if key in head}
        self.max_tokens = None if head.get("long_texts") == WINDOWS else self._length
        self._forward = serving.forward(_scores, self._length)

    def __call__(
        self, texts: text_input.TextsOrPairs, top_k: int | None = None, logits: bool = False
    ) -> list[Result]:
        if top_k is not None:
            require_positive(top_k=top_k)
            if self.problem_type == REGRESSION:
                raise UserError("top_k ranks classes, but the model gives a score. Leave it out.")
        encoded, outputs = self._outputs(texts)
        scores = outputs.get("probabilities", outputs.get("logits", np.zeros(0)))
        results = [self._verdict(row, top_k) for row in scores]
        for row, result in enumerate(results if logits else ()):
            result["logits"] = outputs["logits"][row].tolist()
        return with_truncation(results, encoded)

    def logits(self, texts: text_input.TextsOrPairs) -> np.ndarray:
        return self._outputs(texts)[1]["logits"]

    def _outputs(self, texts: text_input.TextsOrPairs) -> tuple[EncodedTexts, batching.Arrays]:
        pairs = text_input.as_pairs(texts)
        encoded = EncodedTexts(pairs, self._tokenizer, self._length, **self._cutting)
        outputs = batching.outputs_in_order(self._forward, encoded.sequences)
        if encoded.has_windows:
            logits = encoded.pooled(outputs["logits"], self.problem_type)
            scores = metrics.scores_of(self.problem_type, logits)
            outputs = {"logits": logits, "probabilities": scores}
        return encoded, outputs

    def _verdict(self, scores: np.ndarray, top_k: int | None) -> Result:
        if self.problem_type == REGRESSION:
            return {"score": float(scores[0])}
        labels = self.labels or [str(index) for index in range(len(scores))]
        verdict: Result = {"label": labels[int(scores.argmax())]}
        if self.problem_type == MULTI_LABEL:
            applies = metrics.decisions(MULTI_LABEL, scores, self.thresholds)
            verdict = {"labels": list(itertools.compress(labels, applies))}
        verdict["probabilities"] = dict(zip(labels, scores.tolist(), strict=True))
        if top_k:
            verdict["candidates"] = [
                {"label": labels[index], "probability": float(scores[index])}
                for index in np.argsort(-scores, kind="stable")[:top_k]
            ]
        return verdict
