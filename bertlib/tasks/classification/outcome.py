"""What a classifier makes of a split, and the calibration of that."""

import dataclasses
import functools
from typing import Self

import numpy as np

from bertlib import console
from bertlib.errors import UserError
from bertlib.evaluation import metrics
from bertlib.evaluation.metrics import MULTI_LABEL, REGRESSION, Calibration
from bertlib.inference import batching
from bertlib.models.checkpoints import step_in
from bertlib.models.metadata import ModelMetadata
from bertlib.tasks.classification.examples import Examples
from bertlib.training.run import Run

_FITTED_TO = "calibration_data"  # a key of the metadata


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A classifier's outputs for a split, and the figures that follow from them."""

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
        if self.calibration.thresholds and self.calibration.data == self.examples.summary():
            # Thresholds flatter the rows that they were fitted to.
            return self.scores > metrics.cross_fitted_thresholds(self.examples.targets, self.scores)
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


def check_calibrate(run: Run, problem_type: str) -> None:
    """Refuses a --calibrate that could not be stored, or would not fit the model."""
    if problem_type == REGRESSION:
        raise UserError("--calibrate needs classes, but the labels are scores. Leave it out.")
    if run.settings.do_train:
        return
    if not run.choice.is_continued:
        raise UserError(
            "--calibrate stores its result with the model, but --output_dir holds none. "
            "Give the folder that the model was trained in, or add --do_train."
        )
    for name in ("max_seq_length", "long_texts", "max_windows"):
        own = getattr(run.settings, name)
        if run.earlier.trained_with(name, own) != own:
            raise UserError(f"--calibrate must read texts as the model does. Leave out --{name}.")


def stored_calibration(run: Run) -> Calibration:
    """That of the weights that the run has ended with."""
    source, was_trained = run.choice.source, bool(run.metadata.flags)
    if source is None or (was_trained and not run.choice.is_continued):
        return Calibration()
    step = run.step if run.choice.is_continued else source.read(step_in)
    metadata = source.metadata.at_step(step)
    # A folder of an earlier release does not say. Its dev rows are then the likeliest.
    fitted_to = metadata.other.get(_FITTED_TO, metadata.dev_data)
    calibration = Calibration(metadata.temperature, metadata.thresholds, fitted_to)
    if was_trained and calibration.temperature:  # an earlier checkpoint is still the best
        _store(calibration, run)
    elif was_trained and run.earlier.temperature:
        console.warn("The earlier calibration does not fit the new weights, and is dropped.")
    return calibration


def calibrate(run: Run, dev: Outcome) -> Calibration:
    """Fits a calibration to the dev rows, and stores it with the model."""
    calibration = Calibration.fit(dev.problem_type, dev.examples.targets, dev.logits)
    calibration = dataclasses.replace(calibration, data=dev.examples.summary())
    before = dev.reliability().error
    after = dev.calibrated(calibration).reliability().error
    console.say(
        f"A temperature of {calibration.temperature:.3g} takes the calibration error from "
        f"{before:.4f} to {after:.4f}."
    )
    if calibration.thresholds:
        console.say("Each dev row is scored with thresholds that were fitted without it.")
    if calibration.temperature and not 0.1 < calibration.temperature < 10:
        console.warn(
            "So extreme a temperature means a model that has hardly learned. Train longer."
        )
    _store(calibration, run)
    return calibration


def _store(calibration: Calibration, run: Run) -> None:
    if run.is_chief:
        metadata = ModelMetadata.read(run.folder) or ModelMetadata()
        metadata.temperature, metadata.thresholds = calibration.temperature, calibration.thresholds
        metadata.calibrated_step = run.step
        metadata.other[_FITTED_TO] = calibration.data
        metadata.write(run.folder)
