"""What a classifier makes of a split."""

import dataclasses
import functools
from typing import Self

import numpy as np

from bertlib.evaluation import metrics
from bertlib.evaluation.metrics import MULTI_LABEL, REGRESSION, Calibration
from bertlib.inference import batching
from bertlib.tasks.classification.examples import Examples


@dataclasses.dataclass(frozen=True)
class Outcome:
    examples: Examples
    logits: np.ndarray  # [rows, labels], before any calibration
    scores: np.ndarray  # probabilities, or a regression's values
    losses: np.ndarray
    calibration: Calibration = Calibration()

    @classmethod
    def of(cls, forward: batching.Model, examples: Examples) -> Self:
        texts, problem_type = examples.texts, examples.source.problem_type
        targets = examples.targets.repeat(texts.counts, axis=0)
        outputs = batching.outputs_in_order(forward, texts.sequences, label_ids=targets)
        if texts.has_windows:
            return cls.of_logits(examples, texts.pooled(outputs["logits"], problem_type))
        return cls(examples, outputs["logits"], outputs["scores"], outputs["loss"])

    @classmethod
    def of_logits(cls, examples: Examples, logits: np.ndarray, temperature: float = 1) -> Self:
        problem_type, scaled = examples.source.problem_type, logits / temperature
        losses = metrics.losses_of(problem_type, examples.targets, scaled)
        return cls(examples, logits, metrics.scores_of(problem_type, scaled), losses)

    def calibrated(self, calibration: Calibration) -> Self:
        temperature = calibration.temperature
        scaled = self.of_logits(self.examples, self.logits, temperature) if temperature else self
        return dataclasses.replace(scaled, calibration=calibration)

    @property
    def problem_type(self) -> str:
        return self.examples.source.problem_type

    @property
    def labels(self) -> tuple[str, ...]:
        return self.examples.source.labels

    @functools.cached_property
    def predicted(self) -> np.ndarray:
        """In the form of the targets."""
        if self.problem_type == MULTI_LABEL:
            return metrics.decisions(MULTI_LABEL, self.scores, self.calibration.thresholds)
        return self.scores[:, 0] if self.problem_type == REGRESSION else self.scores.argmax(axis=1)

    @property
    def is_right(self) -> np.ndarray:
        return (self.predicted == self.examples.targets).reshape(len(self.scores), -1).all(axis=1)

    @property
    def confidences(self) -> np.ndarray:
        """The prediction's probability. With several labels, that of the least sure decision."""
        if self.problem_type == MULTI_LABEL:
            return np.where(self.predicted, self.scores, 1 - self.scores).min(axis=1)
        return self.scores.max(axis=1)

    def names(self, target: np.ndarray) -> list[str]:
        """A row's target or prediction in words."""
        if self.problem_type == REGRESSION:
            return [str(target)]
        return [self.labels[at] for at in (np.flatnonzero(target) if target.ndim else [target])]

    def figures(self, rows: np.ndarray | slice = slice(None)) -> dict[str, float]:
        targets, predicted = self.examples.targets[rows], self.predicted[rows]
        figures = metrics.evaluate(self.problem_type, self.labels, targets, predicted)
        return {name: figures[name] for name in self.examples.source.metrics}

    def reliability(self) -> metrics.Reliability:
        return metrics.Reliability.of(self.problem_type, self.examples.targets, self.scores)

    def results(self, batch_size: int) -> dict[str, float]:
        """The figures for eval_results.txt."""
        losses = self.losses.astype(np.float64)
        # As in the original, `loss` is the mean over batches, where a short last one weighs more.
        batches = np.split(losses, range(batch_size, len(losses), batch_size))
        results = {"eval_loss": losses.mean(), "loss": np.mean([part.mean() for part in batches])}
        if temperature := self.calibration.temperature:
            results["eval_calibration_error"] = self.reliability().error
            results["temperature"] = temperature
        return results | self.figures()
