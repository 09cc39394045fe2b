"""--calibrate: fitting a model's calibration, and keeping it with the model."""

import dataclasses

from bertlib import console
from bertlib.errors import UserError
from bertlib.evaluation.confidence import Calibration
from bertlib.evaluation.metrics import REGRESSION
from bertlib.storage.checkpoints import step_in
from bertlib.storage.metadata import ModelMetadata
from bertlib.tasks.classification.outcome import Outcome
from bertlib.training.output_folder import OutputFolder


def check(problem_type: str, is_in_output: bool) -> None:
    if problem_type == REGRESSION:
        raise UserError("--calibrate needs classes, but the labels are scores. Leave it out.")
    if not is_in_output:
        raise UserError(
            "--calibrate stores its result with the model, but --output_dir holds none. "
            "Give the folder that the model was trained in, or add --do_train."
        )


def stored(metadata: ModelMetadata, step: int) -> Calibration:
    """A run's calibration belongs to one of its checkpoints."""
    if metadata.calibrated_step not in (None, step):
        return Calibration()
    return Calibration(metadata.temperature, metadata.thresholds)


def of_run(folder: OutputFolder, step: int) -> Calibration:
    """That of the model which the run loaded, unless it has been trained since."""
    source = folder.choice.source
    if source is None or folder.metadata.flags:
        return Calibration()
    return stored(source.metadata, step if folder.choice.is_continued else source.read(step_in))


def fit_and_store(dev: Outcome, folder: OutputFolder, step: int) -> Calibration:
    calibration = Calibration.fit(dev.problem_type, dev.examples.targets, dev.logits)
    before, after = (each.reliability().error for each in (dev, dev.calibrated(calibration)))
    console.say(
        f"A temperature of {calibration.temperature:.3g} takes the calibration error from "
        f"{before:.4f} to {after:.4f}."
    )
    if calibration.thresholds:
        console.say("The thresholds are fitted to the dev rows, which therefore score too well.")
    if folder.is_chief:
        metadata = ModelMetadata.read(folder.name) or ModelMetadata()
        dataclasses.replace(metadata, **vars(calibration), calibrated_step=step).write(folder.name)
    return calibration
