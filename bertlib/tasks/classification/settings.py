"""The classifier's flags beyond those that name its data."""

from bertlib.errors import UserError
from bertlib.hardware import ENGINES, PRECISIONS
from bertlib.settings import setting
from bertlib.tasks.classification import long_texts
from bertlib.tasks.classification.sources import SourceSettings
from bertlib.training.settings import LabelSettings

_OF_A_TEACHER = (
    *("unlabelled_file", "teacher_weight", "teacher_temperature"),
    *("teacher_engine", "teacher_precision"),
)


class ClassifierSettings(SourceSettings, LabelSettings):
    long_texts: str = setting(
        long_texts.TRUNCATE,
        "Of a text beyond --max_seq_length, read the start, both ends, or all. Follows the model.",
        choices=long_texts.WAYS,
        follows_model=True,
    )
    max_windows: int = setting(
        32, "The most windows of a text. Follows the model.", most=1024, follows_model=True
    )
    calibrate: bool = setting(
        False, "With another action, fit a temperature and any thresholds on the dev rows."
    )
    few_shot: bool = setting(
        False,
        "For a few rows a class: train contrastively, then fit a linear head.",
        follows_model=True,
    )
    frequency_bias: bool = setting(False, "Start a new head at the labels' frequencies.")
    teacher: str | None = setting(None, "A finished classifier, whose soft labels are learned too.")
    unlabelled_file: str | None = setting(None, "More texts, which the teacher alone labels.")
    teacher_weight: float = setting(0.8, "Its share of a labelled row's loss.", most=1)
    teacher_temperature: float = setting(2.0, "Softens both models' outputs.", least=0.1, most=100)
    teacher_engine: str | None = setting(None, "By default --engine.", choices=tuple(ENGINES))
    teacher_precision: str | None = setting(None, "By default --precision.", choices=PRECISIONS)
    keep_layers: int | None = setting(None, "Start from only so many lower layers of the model.")

    @property
    def needs_dev_data(self) -> bool:
        return self.calibrate or super().needs_dev_data

    def check(self) -> None:
        super().check()
        for name in self.given.intersection(_OF_A_TEACHER) if not self.teacher else ():
            raise UserError(f"--{name} belongs to distillation. Give --teacher too.")
        if self.keep_columns and (self.task_name or self.processor):
            raise UserError("--keep_columns is for your own tables. Leave it out.")
        if self.frequency_bias and self.class_weights:
            raise UserError("--class_weights makes all labels alike. Drop it or --frequency_bias.")
        extras = "teacher", "class_weights", "label_smoothing", "frequency_bias"
        others = [name for name in extras if getattr(self, name)]
        others += ["long_texts=windows"] * (self.long_texts == long_texts.WINDOWS)
        if self.few_shot and self.do_train and others:
            raise UserError(f"--few_shot has a loss of its own. Leave out it or --{others[0]}.")
