"""The settings that the training scripts share."""

from collections.abc import Container
from typing import Any, NamedTuple, Self

from bertlib import console
from bertlib.data import files
from bertlib.data.python_data import Data, Files, data_settings
from bertlib.errors import UserError
from bertlib.hardware import INT8, EngineSettings
from bertlib.models.choice import LengthSettings, ModelChoice, length_limit
from bertlib.models.metadata import ModelMetadata
from bertlib.nn.devices import DeviceSettings
from bertlib.settings import require, setting

RECIPES = AUTO, BERT = "auto", "bert"
MOST_STEPS = 10**12
_MOST_ROWS = 10**7
_OWN_TO_A_MODEL = ("objective", "long_texts", "max_windows", "crf")  # followed by any command


_LEAVE_TRAINING_ALONE = {
    "output_dir", "do_train", "do_eval", "do_predict", "predict_file", "predict_batch_size",
    "init_checkpoint", "bert_config_file", "vocab_file", "do_lower_case", "calibrate",
    "keep_columns", "output_file",
}  # fmt: skip
# Whoever gives one of these another value expects other weights.
SHAPE_THE_WEIGHTS = {
    "train_batch_size", "learning_rate", "optimizer", "random_seed", "weight_decay",
    "num_train_epochs", "num_train_steps", "train_minutes", "num_warmup_steps",
    "warmup_proportion", "decay_proportion", "layerwise_lr_decay", "freeze_layers",
    "class_weights", "label_smoothing", "frequency_bias", "few_shot", "teacher", "teacher_weight",
    "teacher_temperature", "unlabelled_file", "hard_negatives", "similarity_scale", "objective",
    "masked_lm_prob", "do_whole_word_mask", "repeats_proportion", "matryoshka_dims",
    "dynamic_masking", "neighbour_bias", "hidden_dropout_prob", "word_splitter",
}  # fmt: skip


class Schedule(NamedTuple):
    steps: int
    warmup: int  # the first steps, in which the learning rate rises


def steps_setting(default: int | None, help_text: str, least: int = 1) -> Any:
    return setting(default, help_text, least=least, most=MOST_STEPS)


class TrainingSettings(DeviceSettings, LengthSettings):
    output_dir: str | None = setting(None, "For checkpoints and results. A run goes on from it.")
    do_train: bool = setting(False, "Train.")
    do_eval: bool = setting(False, "Evaluate, and write eval_results.txt.")
    train_batch_size: int = setting(
        32, "Examples in one update, over all devices and machines.", most=_MOST_ROWS
    )
    eval_batch_size: int = setting(8, "Full-length examples evaluated at once.", most=_MOST_ROWS)
    learning_rate: float = setting(5e-5, "The peak learning rate.")
    optimizer: str = setting(
        "bert_adam",
        "adamw corrects the moments' bias; muon also orthogonalizes the layers' updates.",
        choices=("bert_adam", "adamw", "muon"),
    )
    save_checkpoints_steps: int = setting(1000, "Steps between checkpoints; 0 for none.", least=0)
    iterations_per_loop: int = setting(1000, "Accepted for old scripts, and without effect.")
    random_seed: int = setting(12345, "Seeds new weights, data order and dropout.", least=0)
    gradient_accumulation_steps: int = setting(1, "Split each batch in this many, to save memory.")
    recompute_activations: bool = setting(False, "Run each layer twice, to save memory.")
    eval_steps: int = setting(0, "Evaluate every so many training steps; 0 for never.", least=0)
    allow_unknown_text: bool = setting(
        False, "Train though the model cannot read most of the text."
    )

    @classmethod
    def of_call(
        cls,
        init_checkpoint: files.Path | None,
        output_dir: files.Path | None,
        keywords: dict[str, Any],
        **data: Data | Files | None,
    ) -> Self:
        """The settings of a call from Python. Each kind of `data` implies its `do_` setting."""
        keywords = keywords | {"init_checkpoint": init_checkpoint, "output_dir": output_dir}
        if keywords.get("eval_fraction"):
            keywords.setdefault("do_eval", True)
        return cls.of(data_settings(keywords, **data))

    @property
    def needs_dev_data(self) -> bool:
        return bool(self.do_eval or (self.do_train and self.eval_steps))

    @property
    def is_original(self) -> bool:
        """Whether the original has this command too, and would go on from any output folder."""
        return True

    def check(self) -> None:
        """Refuses settings that do not go together."""
        actions = [name for name in ("do_train", "do_eval", "do_predict") if hasattr(self, name)]
        if not any(getattr(self, name) for name in actions):
            raise UserError(f"There is nothing to do. Give --{' or --'.join(actions)}.")
        require(self, "output_dir")
        if self.precision == INT8 and (self.do_train or not isinstance(self, EngineSettings)):
            raise UserError(
                "--precision=int8 is for prediction alone. Train in another, and then predict with "
                "--precision=int8 and an --engine that has it."
            )

    def followed(self, choice: ModelChoice) -> dict[str, Any]:
        """The settings that were not given, and that the model has other values for.

        So a model's path alone is enough to use it. The original's commands, which name a
        --bert_config_file, keep their defaults.
        """
        starts_anew = self.do_train and not choice.is_continued
        changes = {}
        for field in self.declared():
            if not field.rules.follows_model:
                continue
            name = field.name
            value = own = getattr(self, name)
            if name not in self.given and (name in _OWN_TO_A_MODEL or not self.bert_config_file):
                if name == "max_seq_length":
                    value = min(own, choice.config.length_limit())
                if not starts_anew:
                    value = choice.metadata.trained_with(name, value)
            if value != own:
                console.say(f"Using --{name}={value}, as the model has it.")
                changes[name] = value
            if name == "max_seq_length":
                length_limit(choice.config, value)
        return changes

    def changes_since(
        self, earlier: ModelMetadata, names: Container[str] | None = None
    ) -> list[str]:
        """How these settings, or all that bear on training, differ from a run's, in words."""
        before = earlier.flags or {}
        if names is None:
            names = before.keys() - _LEAVE_TRAINING_ALONE
        return [
            f"--{name} from {before[name]} to {value}"
            for name, value in sorted(self.values().items())
            if name in names and before.get(name, value) != value
        ]


def default_warmup(usual: int, steps: int, earlier: ModelMetadata) -> int:
    """At most a tenth of the run. A run that is continued keeps its own, if that can end."""
    tenth = min(usual, steps // 10)
    own = earlier.trained_with("num_warmup_steps", tenth)
    return own if own < steps or earlier.trained_with("num_train_steps") == steps else tenth


class PredictionSettings(TrainingSettings, EngineSettings):
    do_predict: bool = setting(False, "Write predictions for the test data.")
    predict_batch_size: int = setting(8, "Full-length examples predicted at once.", most=_MOST_ROWS)
    early_stopping_patience: int = setting(
        0,
        "With --eval_steps, stop after so many evaluations without a new best; 0 for never.",
        least=0,
    )
    best_metric: str | None = setting(
        None, "With --eval_steps, the key of eval_results.txt that chooses the checkpoint."
    )

    def check(self) -> None:
        super().check()
        self.check_engine()
        if self.early_stopping_patience and not self.evaluates_in_training:
            raise UserError("--early_stopping_patience counts evaluations. Give --eval_steps too.")
        if self.best_metric and not self.evaluates_in_training:
            raise UserError("--best_metric compares evaluations. Give --eval_steps too.")

    @property
    def evaluates_in_training(self) -> bool:
        return bool(self.eval_steps)


class FineTuningSettings(PredictionSettings):
    num_train_epochs: float = setting(3.0, "Passes over the training data.", most=10**9)
    warmup_proportion: float = setting(0.1, "Share of the steps spent warming up.", most=1)
    num_train_steps: int | None = steps_setting(None, "If given, it replaces --num_train_epochs.")
    num_warmup_steps: int | None = steps_setting(
        None, "If given, it replaces --warmup_proportion.", least=0
    )
    freeze_layers: int = setting(0, "Keep the embeddings and so many lower layers fixed.", least=0)
    weight_decay: float = setting(0.01, "Of kernels and tables, times the learning rate.")
    layerwise_lr_decay: float = setting(
        1.0, "Each layer learns at this share of the rate of the one above.", least=0.01, most=1
    )

    def steps(self, examples: int) -> Schedule:
        """The number of training steps, and of warm-up steps among them."""
        steps = self.num_train_steps or int(
            examples / self.train_batch_size * self.num_train_epochs
        )
        if self.do_train and steps < 1:
            raise UserError(
                f"{examples} training examples make no step at --train_batch_size="
                f"{self.train_batch_size} and --num_train_epochs={self.num_train_epochs}. "
                "Lower the batch size, or raise the epochs."
            )
        warmup = self.num_warmup_steps
        return Schedule(steps, int(steps * self.warmup_proportion) if warmup is None else warmup)


class OwnTextSettings(FineTuningSettings):
    """For a script that trains on a user's own texts."""

    @property
    def is_original(self) -> bool:
        return False


class LabelSettings(OwnTextSettings):
    """For the classifier and the tagger."""

    recipe: str | None = setting(
        None,
        "auto chooses all that no flag gives, from the data. bert has the defaults that are listed "
        "here. By default auto for --train_file with pre-trained weights, and as a run began.",
        choices=RECIPES,
    )
    train_minutes: float | None = setting(
        None, "For --recipe=auto, about how long the run may take.", least=0.001, most=10**6
    )
    class_weights: str | None = setting(
        None, "balanced gives all classes one weight in the loss.", choices=("balanced",)
    )
    label_smoothing: float = setting(0.0, "The share of a target spread over all labels.", most=1)

    @property
    def default_recipe(self) -> str:
        """That of a new run without --recipe."""
        has_own_data = self.do_train and self.values().get("train_file")
        starts_at_random = self.bert_config_file and not self.init_checkpoint
        return AUTO if has_own_data and not starts_at_random else BERT

    @property
    def evaluates_in_training(self) -> bool:
        if "eval_steps" in self.given:
            return bool(self.eval_steps)
        return (self.recipe or self.default_recipe) == AUTO

    @property
    def needs_dev_data(self) -> bool:
        compares = self.do_train and (self.best_metric or self.early_stopping_patience)
        return bool(compares) or super().needs_dev_data

    def check(self) -> None:
        super().check()
        for name in ("num_train_epochs", "num_train_steps"):
            if self.train_minutes and name in self.given:
                raise UserError(f"Give --train_minutes or --{name}, but not both.")
