"""The flags that several scripts have, each defined once."""

import math

from absl import flags as absl_flags

from bertlib.cli import command
from bertlib.errors import UserError

PRECISIONS = ["float32", "mixed_bfloat16", "mixed_float16"]


class Definer:
    """absl's DEFINE functions, bound to one script's flags."""

    def __init__(self, flags: command.Flags) -> None:
        self._flags = flags

    def text(self, name: str, default: str | None, help_text: str) -> None:
        absl_flags.DEFINE_string(name, default, help_text, flag_values=self._flags)

    def switch(self, name: str, default: bool | None, help_text: str) -> None:
        absl_flags.DEFINE_bool(name, default, help_text, flag_values=self._flags)

    def count(self, name: str, default: int | None, help_text: str, least: int = 1) -> None:
        absl_flags.DEFINE_integer(name, default, help_text, flag_values=self._flags)
        self._check(name, least, math.inf)

    def number(
        self, name: str, default: float | None, help_text: str, most: float = math.inf
    ) -> None:
        absl_flags.DEFINE_float(name, default, help_text, flag_values=self._flags)
        self._check(name, 0, most)

    def choice(self, name: str, default: str | None, choices: list[str], help_text: str) -> None:
        absl_flags.DEFINE_enum(name, default, choices, help_text, flag_values=self._flags)

    def _check(self, name: str, least: float, most: float) -> None:
        def is_in_range(value: float | None) -> bool:
            if value is not None and not (least <= value <= most and math.isfinite(value)):
                limits = f"at least {least}" if most == math.inf else f"from {least} to {most}"
                raise UserError(f"--{name} is {value}, but must be {limits}.")
            return True

        absl_flags.register_validator(name, is_in_range, flag_values=self._flags)


def define_model_flags(define: Definer) -> None:
    define.text(
        "init_checkpoint",
        None,
        "The model to start from: a TensorFlow checkpoint or its folder, a Hugging Face folder, "
        "or a hub name. Without it, weights start at random.",
    )
    define.text(
        "bert_config_file", None, "The model's sizes. By default, those beside its weights."
    )
    define.text("vocab_file", None, "The vocabulary. By default, the one beside the weights.")
    define.switch("do_lower_case", None, "Lower-case text and drop accents. Follows the model.")
    define.count("max_seq_length", 128, "Tokens in a sequence, special ones included.", least=3)


def define_device_flags(define: Definer) -> None:
    define.choice("precision", "float32", PRECISIONS, "Number format. Weights stay in float32.")
    define.switch(
        "jit_compile", None, "Compile the model with XLA. By default on for GPUs and TPUs only."
    )
    define.switch("use_tpu", False, "Run on a TPU.")
    define.text("tpu_name", None, "The TPU's name or grpc:// address; 'local' on a TPU VM.")
    define.text("tpu_zone", None, "The TPU's cloud zone.")
    define.text("gcp_project", None, "The TPU's cloud project.")
    define.text("master", None, "The TPU's address, used if --tpu_name is not given.")
    define.count("num_tpu_cores", 8, "The cores that the TPU should have. All of them are used.")


def define_training_flags(define: Definer) -> None:
    define_model_flags(define)
    define_device_flags(define)
    define.text("output_dir", None, "Folder for checkpoints and results. A run goes on from it.")
    define.switch("do_train", False, "Train.")
    define.switch("do_eval", False, "Evaluate, and write eval_results.txt.")
    define.count("train_batch_size", 32, "Examples in one update, over all devices and machines.")
    define.count("eval_batch_size", 8, "Full-length examples evaluated at once.")
    define.number("learning_rate", 5e-5, "The peak learning rate.")
    define.count("save_checkpoints_steps", 1000, "Steps between checkpoints; 0 for none.", least=0)
    define.count("iterations_per_loop", 1000, "Accepted for old scripts, and without effect.")
    define.count("random_seed", 12345, "Seeds new weights, data order and dropout.", least=0)
    define.count("gradient_accumulation_steps", 1, "Split each batch in this many, to save memory.")
    define.count("eval_steps", 0, "Evaluate every so many training steps; 0 for never.", least=0)


def define_prediction_flags(define: Definer) -> None:
    define.switch("do_predict", False, "Write predictions for the test data.")
    define.count("predict_batch_size", 8, "Full-length examples predicted at once.")
    define.count(
        "early_stopping_patience",
        0,
        "With --eval_steps, stop after so many evaluations without a new best; 0 for never.",
        least=0,
    )


def define_fine_tuning_flags(define: Definer) -> None:
    define_training_flags(define)
    define_prediction_flags(define)
    define.number("num_train_epochs", 3.0, "Passes over the training data.")
    define.number("warmup_proportion", 0.1, "Share of the steps spent warming up.", most=1)
    define.count("freeze_layers", 0, "Keep the embeddings and so many lower layers fixed.", least=0)


def require_an_action(flags: command.Flags) -> None:
    actions = [name for name in ("do_train", "do_eval", "do_predict") if name in flags]
    if not any(flags[name].value for name in actions):
        raise UserError(f"There is nothing to do. Give {' or '.join(f'--{a}' for a in actions)}.")


def fine_tuning_steps(flags: command.Flags, examples: int) -> tuple[int, int]:
    """The number of training steps, and of warm-up steps among them."""
    steps = int(examples / flags.train_batch_size * flags.num_train_epochs)
    if steps < 1:
        raise UserError(
            f"{examples} training examples make no step at --train_batch_size="
            f"{flags.train_batch_size} and --num_train_epochs={flags.num_train_epochs}. "
            "Lower the batch size, or raise the epochs."
        )
    return steps, int(steps * flags.warmup_proportion)
