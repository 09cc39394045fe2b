"""The label, the labels or the score of raw text."""

import itertools
from typing import TYPE_CHECKING, Protocol

import numpy as np

from bertlib.errors import UserError, listed
from bertlib.evaluation import metrics
from bertlib.evaluation.metrics import MULTI_LABEL, REGRESSION
from bertlib.inference import batching, text_input
from bertlib.inference.served_model import ServedModel
from bertlib.inference.text_input import Result, TextsOrPairs
from bertlib.models import sentence_settings
from bertlib.tasks.classification.long_texts import WINDOWS, EncodedTexts

if TYPE_CHECKING:
    from bertlib.frameworks import tf
    from bertlib.nn.mode import Mode
    from bertlib.nn.pretrained import Tensors


class _Classifier(Protocol):
    def logits(self, inputs: "Tensors", mode: "Mode") -> "tf.Tensor": ...
    def scores(self, logits: "tf.Tensor") -> "tf.Tensor": ...


def _scores(model: _Classifier, batch: "Tensors", mode: "Mode") -> "Tensors":
    logits = model.logits(batch, mode)
    return {"logits": logits, "probabilities": model.scores(logits)}


class TextClassifier:
    """Serves `Predictor.classify`. A long text is cut, or read in windows, as in training."""

    def __init__(self, model: ServedModel) -> None:
        head = model.description.tasks["classify"]
        self.labels: list[str] = head["labels"]
        self.problem_type: str = head["problem_type"]
        self.thresholds: list[float] | None = head.get("thresholds")
        if len(set(self.labels or ())) < len(self.labels or ()):
            raise UserError(
                f"{model.name} has labels of the same name: {listed(self.labels)}. Rename them."
            )
        self._tokenizer = model.tokenizer
        self._settings = sentence_settings.SentenceSettings()
        if model.stored:
            self._settings = sentence_settings.read_for_classifier(model.stored)
        self._length = model.length(stated=self._settings.max_length)
        self._cutting = {key: head[key] for key in ("long_texts", "max_windows") if key in head}
        self._forward = model.forward("classify", _scores, self._length)
        self.max_tokens = None if head.get("long_texts") == WINDOWS else self._length

    def __call__(
        self, texts: TextsOrPairs, top_k: int | None = None, logits: bool = False
    ) -> list[Result]:
        if top_k is not None:
            text_input.require_positive(top_k=top_k)
            if self.problem_type == REGRESSION:
                raise UserError("top_k ranks classes, but the model gives a score. Leave it out.")
        encoded, outputs = self._outputs(texts)
        results = []
        for row, is_truncated in enumerate(encoded.is_truncated.tolist()):
            # The export of a regression has logits alone.
            result = self._result(outputs.get("probabilities", outputs["logits"])[row], top_k)
            if logits:
                result["logits"] = outputs["logits"][row].tolist()
            results.append(result | {"truncated": is_truncated})
        return results

    def logits(self, texts: TextsOrPairs) -> np.ndarray:
        """Gives the logits as an array [texts, labels]."""
        return self._outputs(texts)[1]["logits"]

    def _outputs(self, texts: TextsOrPairs) -> tuple[EncodedTexts, batching.Arrays]:
        pairs = map(self._settings.prepare, text_input.as_pairs(texts))
        encoded = EncodedTexts(pairs, self._tokenizer, self._length, **self._cutting)
        outputs = batching.outputs_in_order(self._forward, encoded.sequences)
        if encoded.has_windows:
            logits = encoded.pooled(outputs["logits"], self.problem_type)
            scores = metrics.scores_of(self.problem_type, logits)
            outputs = {"logits": logits, "probabilities": scores}
        return encoded, outputs

    def _result(self, scores: np.ndarray, top_k: int | None) -> Result:
        if self.problem_type == REGRESSION:
            score = {"score": float(scores[0])}
            if self._settings.has_sigmoid:
                score["probability"] = float(metrics.scores_of(MULTI_LABEL, scores[None])[0, 0])
            return score
        labels = self.labels or [str(index) for index in range(len(scores))]
        result: Result = {}
        if self.problem_type == MULTI_LABEL:
            applies = metrics.decisions(MULTI_LABEL, scores, self.thresholds)
            result["labels"] = list(itertools.compress(labels, applies))
        else:
            result["label"] = labels[int(scores.argmax())]
        result["probabilities"] = dict(zip(labels, scores.tolist(), strict=True))
        if top_k:
            result["candidates"] = [
                {"label": labels[index], "probability": float(scores[index])}
                for index in np.argsort(-scores, kind="stable")[:top_k]
            ]
        return result
