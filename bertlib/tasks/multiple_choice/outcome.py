"""What a model makes of a split's questions: its figures, and the files of its answers."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from bertlib import console
from bertlib.evaluation import metrics
from bertlib.evaluation.metrics import CLASSIFICATION, Calibration
from bertlib.inference.text_input import Result
from bertlib.tasks.classification.outcome import write_for_spreadsheet, write_table
from bertlib.tasks.multiple_choice.examples import Examples

ACCURACY = "eval_accuracy"
CHANCE = "chance_accuracy"

Kept = Mapping[str, Mapping[str, str]]  # by a row's place, the cells of --keep_columns


@dataclasses.dataclass(frozen=True)
class ChoiceOutcome:
    """The logits [questions, choices] for a split, and the figures that follow from them."""

    examples: Examples
    logits: np.ndarray  # before any calibration
    calibration: Calibration = Calibration()

    @property
    def _scaled(self) -> np.ndarray:
        return self.logits / (self.calibration.temperature or 1)

    @functools.cached_property
    def scores(self) -> np.ndarray:
        return metrics.scores_of(CLASSIFICATION, self._scaled)

    @functools.cached_property
    def losses(self) -> np.ndarray:
        return metrics.losses_of(CLASSIFICATION, self.examples.targets, self._scaled)

    @functools.cached_property
    def answers(self) -> list[Result]:
        """Each question's result, as a `Predictor` gives it."""
        return [self.examples.result(number, own) for number, own in enumerate(self.scores)]

    @functools.cached_property
    def actual(self) -> list[str]:
        return [row.choices[row.answer or 0] for row in self.examples.questions]

    @functools.cached_property
    def is_right(self) -> np.ndarray:
        """It goes by the texts, since a question may have one choice twice."""
        pairs = zip(self.answers, self.actual, strict=True)
        return np.array([answer["choice"] == actual for answer, actual in pairs])

    def figures(self, rows: np.ndarray | slice = slice(None)) -> dict[str, float]:
        chances = 1 / self.examples.counts[rows]
        return {ACCURACY: float(self.is_right[rows].mean()), CHANCE: float(chances.mean())}

    def reliability(self) -> metrics.Reliability:
        return metrics.Reliability.of(CLASSIFICATION, self.examples.targets, self.scores)

    def results(self) -> dict[str, float]:
        """The figures for eval_results.txt."""
        results = self.figures() | {"eval_loss": self.losses.astype(np.float64).mean()}
        if temperature := self.calibration.temperature:
            results["eval_calibration_error"] = self.reliability().error
            results["temperature"] = temperature
        return results

    def write_evaluation(self, folder: str, kept: Kept) -> None:
        """Writes each question's answer beside the right one."""
        more = {
            "actual": self.actual,
            "correct": self.is_right.astype(int),
            "loss": self.losses,
            "question": [row.text for row in self.examples.questions],
        }
        write_for_spreadsheet(os.path.join(folder, "eval_predictions.tsv"), self._table(kept, more))

    def write_predictions(self, folder: str, kept: Kept) -> None:
        """Writes each question's bare probabilities, and its answer. An absent choice has 0."""
        rows = [answer["probabilities"] for answer in self.answers]
        width = max(map(len, rows))
        padded = (np.pad(np.float32(row), (0, width - len(row))) for row in rows)
        path = os.path.join(folder, "test_results.tsv")
        write_table(path, (map(str, row) for row in padded))
        write_for_spreadsheet(os.path.join(folder, "test_predictions.tsv"), self._table(kept, {}))
        console.say(f"Wrote {path} and test_predictions.tsv.")

    def _table(self, kept: Kept, more: Mapping[str, Any]) -> Iterator[list[Any]]:
        columns = {
            "prediction": [answer["choice"] for answer in self.answers],
            "prediction_index": [answer["index"] for answer in self.answers],
            "confidence": self.scores.max(axis=1),
            **more,
        }
        cells = [kept.get(row.place, {}) for row in self.examples.questions]
        names = dict.fromkeys(name for own in cells for name in own)
        headings = [f"input_{name}" if name in ("row", *columns) else name for name in names]
        yield ["row", *headings, *columns]
        for number, (own, *values) in enumerate(zip(cells, *columns.values(), strict=True)):
            yield [number, *(own.get(name, "") for name in names), *values]
