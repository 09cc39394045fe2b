"""--calibrate: fitting a model's calibration, and keeping it with the model."""

import dataclasses
from typing import Any

from bertlib import console
from bertlib.errors import UserError
from bertlib.evaluation.metrics import REGRESSION, Calibration
from bertlib.models.checkpoints import step_in
from bertlib.models.choice import ModelChoice
from bertlib.models.metadata import ModelMetadata
from bertlib.tasks.classification.outcome import Outcome
from bertlib.training.run import OutputFolder


def check(settings: Any, problem_type: str, choice: ModelChoice) -> None:
    if problem_type == REGRESSION:
        raise UserError("--calibrate needs classes, but the labels are scores. Leave it out.")
    if settings.do_train:
        return
    if not choice.is_continued:
        raise UserError(
            "--calibrate stores its result with the model, but --output_dir holds none. "
            "Give the folder that the model was trained in, or add --do_train."
        )
    for name in ("max_seq_length", "long_texts", "max_windows"):
        if choice.metadata.trained_with(name, own := getattr(settings, name)) != own:
            raise UserError(f"--calibrate must read texts as the model does. Leave out --{name}.")


def stored(metadata: ModelMetadata, step: int) -> Calibration:
    """A run's calibration belongs to one of its checkpoints."""
    if metadata.calibrated_step not in (None, step):
        return Calibration()
    return Calibration(metadata.temperature, metadata.thresholds)


def of_run(folder: OutputFolder, step: int) -> Calibration:
    """That of the weights that the run has ended with."""
    choice, was_trained = folder.choice, bool(folder.metadata.flags)
    if not choice.is_continued:
        source = None if was_trained else choice.source
        return stored(source.metadata, source.read(step_in)) if source else Calibration()
    calibration = stored(folder.earlier, step)
    if was_trained and calibration.temperature:  # an earlier checkpoint is still the best
        _store(calibration, folder, step)
    elif was_trained and folder.earlier.temperature:
        console.warn("The earlier calibration does not fit the new weights, and is dropped.")
    return calibration


def fit_and_store(dev: Outcome, folder: OutputFolder, step: int) -> Calibration:
    calibration = Calibration.fit(dev.problem_type, dev.examples.targets, dev.logits)
    before, after = (each.reliability().error for each in (dev, dev.calibrated(calibration)))
    console.say(
        f"A temperature of {calibration.temperature:.3g} takes the calibration error from "
        f"{before:.4f} to {after:.4f}."
    )
    if calibration.thresholds:
        console.say("The thresholds are fitted to the dev rows, which therefore score too well.")
    if calibration.temperature and not 0.1 < calibration.temperature < 10:
        console.warn(
            "So extreme a temperature means a model that has hardly learned. Train longer."
        )
    _store(calibration, folder, step)
    return calibration


def _store(calibration: Calibration, folder: OutputFolder, step: int) -> None:
    if folder.is_chief:
        metadata = ModelMetadata.read(folder.name) or ModelMetadata()
        dataclasses.replace(metadata, **vars(calibration), calibrated_step=step).write(folder.name)
