"""The label, the labels or the score of raw text."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from bertlib.errors import UserError, listed
from bertlib.evaluation import metrics
from bertlib.evaluation.metrics import MULTI_LABEL, REGRESSION
from bertlib.inference import batching, text_input
from bertlib.inference.served_model import ServedModel
from bertlib.inference.text_input import Result, TextsOrPairs
from bertlib.models import sentence_settings
from bertlib.tasks.classification.explaining import Effort, Explainer
from bertlib.tasks.classification.long_texts import MAX_WINDOWS, TRUNCATE, WINDOWS, EncodedTexts
from bertlib.tokenizer.interface import Tokenizer
from bertlib.tokenizer.sequences import Pair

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


def result_of(
    scores: np.ndarray, problem_type: str, labels: Sequence[str], thresholds: Sequence[float] | None
) -> Result:
    """One text's probabilities, or its score, as a result."""
    if problem_type == REGRESSION:
        return {"score": float(scores[0])}
    result: Result = {}
    if problem_type == MULTI_LABEL:
        applies = metrics.decisions(MULTI_LABEL, scores, thresholds)
        result["labels"] = list(itertools.compress(labels, applies))
    else:
        result["label"] = labels[int(scores.argmax())]
    return result | {"probabilities": dict(zip(labels, scores.tolist(), strict=True))}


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
        self.settings = model.as_opened(sentence_settings.read_for_classifier)
        self._length = model.length(stated=self.settings.max_length)
        self._cutting = head.get("long_texts", TRUNCATE), head.get("max_windows", MAX_WINDOWS)
        self._forward = model.forward("classify", _scores, self._length)
        self.max_tokens = None if head.get("long_texts") == WINDOWS else self._length
        self._explainer = Explainer(
            self._forward, self._tokenizer, self._encode, self.settings, self.problem_type
        )

    def __call__(
        self,
        texts: TextsOrPairs,
        top_k: int | None = None,
        logits: bool = False,
        explain: bool = False,
    ) -> list[Result]:
        if top_k is not None:
            text_input.require_positive(top_k=top_k)
            if self.problem_type == REGRESSION:
                raise UserError("top_k ranks classes, but the model gives a score. Leave it out.")
        pairs = text_input.as_pairs(texts)
        encoded, outputs = self._outputs(pairs)
        results = []
        for row, is_truncated in enumerate(encoded.is_truncated.tolist()):
            # The export of a regression has logits alone.
            result = self._result(outputs.get("probabilities", outputs["logits"])[row], top_k)
            if logits:
                result["logits"] = outputs["logits"][row].tolist()
            if explain:
                result["explanation"] = self._explainer(pairs[row], _answered(result))
            results.append(result | {"truncated": is_truncated})
        return results

    def explain_in_steps(self, pair: Pair, effort: Effort) -> Iterator[Result | None]:
        """Yields None at each pause in the work, and then the result with its `explanation`."""
        (result,) = self([pair])
        for explanation in self._explainer.steps(pair, _answered(result), effort):
            yield None if explanation is None else result | {"explanation": explanation}

    def logits(self, texts: TextsOrPairs) -> np.ndarray:
        """Gives the logits as an array [texts, labels]."""
        return self._outputs(texts)[1]["logits"]

    def _encode(self, pairs: Iterable[Pair], tokenizer: Tokenizer) -> EncodedTexts:
        return EncodedTexts(pairs, tokenizer, self._length, *self._cutting)

    def _outputs(self, texts: TextsOrPairs) -> tuple[EncodedTexts, batching.Arrays]:
        pairs = map(self.settings.prepare, text_input.as_pairs(texts))
        encoded = self._encode(pairs, self._tokenizer)
        outputs = batching.outputs_in_order(self._forward, encoded.sequences)
        if encoded.has_windows:
            logits = encoded.pooled(outputs["logits"], self.problem_type)
            scores = metrics.scores_of(self.problem_type, logits)
            outputs = {"logits": logits, "probabilities": scores}
        return encoded, outputs

    def _result(self, scores: np.ndarray, top_k: int | None) -> Result:
        labels = self.labels or [str(index) for index in range(len(scores))]
        result = result_of(scores, self.problem_type, labels, self.thresholds)
        if self.problem_type == REGRESSION and self.settings.has_sigmoid:
            result["probability"] = float(metrics.scores_of(MULTI_LABEL, scores[None])[0, 0])
        if top_k:
            result["candidates"] = [
                {"label": labels[index], "probability": float(scores[index])}
                for index in np.argsort(-scores, kind="stable")[:top_k]
            ]
        return result


def _answered(result: Result) -> dict[str, int]:
    """The labels that a result gives, or its score, each with its position among the outputs."""
    if "score" in result:
        return {"score": 0}
    given = result["labels"] if "labels" in result else [result["label"]]
    return {label: at for at, label in enumerate(result["probabilities"]) if label in given}
