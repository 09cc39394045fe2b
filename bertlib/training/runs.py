"""One command's model and output folder: set up, loaded, and saved."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from bertlib import console
from bertlib.cli import command as cli
from bertlib.errors import UserError
from bertlib.frameworks import keras, tf
from bertlib.io import lock
from bertlib.nn.layers import by_checkpoint_name, checkpoint_name
from bertlib.nn.shapes import Shapes
from bertlib.nn.task_model import TaskModel
from bertlib.storage import checkpoints, model_folder, weights
from bertlib.storage.model_choice import ModelChoice
from bertlib.tasks.classification import reports
from bertlib.training import devices as cluster
from bertlib.training.steps import ForwardPass

_FLAGS_THAT_LEAVE_TRAINING_ALONE = {
    *("output_dir", "do_train", "do_eval", "do_predict", "predict_file", "predict_batch_size"),
    *("init_checkpoint", "bert_config_file", "vocab_file", "do_lower_case"),
}


@contextlib.contextmanager
def start(
    flags: cli.Flags, config_class: Any, config_flags: dict[str, Any] | None = None
) -> Iterator["Run"]:
    """The run that the flags describe. Inside, TensorFlow's failures become short messages."""
    cli.require(flags, "output_dir")
    tf.get_logger().setLevel("ERROR")
    devices = cluster.connect(flags)
    with contextlib.ExitStack() as stack:
        stack.callback(console.mute, False)
        console.mute(not devices.is_chief)
        if flags.do_train and devices.is_chief:
            stack.enter_context(lock.training_lock(flags.output_dir))
            checkpoints.remove_unfinished(flags.output_dir)
        try:
            yield Run(flags, devices, ModelChoice(flags, config_class, config_flags))
            devices.from_each_worker(0)  # a worker that left early would look dead to the chief
        except (tf.errors.ResourceExhaustedError, MemoryError) as error:
            raise UserError(
                "Out of memory. Raise --gradient_accumulation_steps, which gives the same updates; "
                "try --precision=mixed_bfloat16 or --jit_compile; or lower --max_seq_length, "
                "--train_batch_size or --eval_batch_size."
            ) from error
        except tf.errors.OpError as error:
            if devices.workers == 1:
                raise
            raise UserError(
                f"The connection to another worker failed ({type(error).__name__}). Start all "
                "workers again with the same command, and they go on from the last checkpoint."
            ) from error


class Run:
    model: TaskModel
    forward: ForwardPass

    def __init__(self, flags: cli.Flags, devices: cluster.Cluster, choice: ModelChoice) -> None:
        self.flags, self.cluster, self.choice, self.config = flags, devices, choice, choice.config
        self.step, self.state = 0, checkpoints.LoopState()
        self.optimizer: Any = None
        self.record: model_folder.Record = {}  # what the script adds to it is stored
        self._earlier = choice.output.record if choice.is_continued else {}
        self._untrained: list[str] = []
        self._is_described = False
        self._inherit_settings()
        self._check_sizes()
        is_tpu = devices.device_type == "TPU"
        compiles = devices.device_type == "GPU" if flags.jit_compile is None else flags.jit_compile
        self.shapes = Shapes(flags.max_seq_length, compiles or is_tpu, is_tpu)

    def stored_settings(self) -> dict[str, Any]:
        """The flags that the model was trained with, as far as they are known."""
        record = self.choice.record
        return record.get("flags", {}) | {key: record[key] for key in {"objective"} & record.keys()}

    def _inherit_settings(self) -> None:
        """A model's path alone is enough to use it. The original's commands keep their defaults."""
        flags = self.flags
        stored = self.stored_settings()
        if flags.do_train and not self.choice.is_continued:
            stored = {}
        names = ["objective"]
        if not flags.bert_config_file:
            names += ["max_seq_length", "max_predictions_per_seq"]
            most = self.config.length_limit()
            stored = {"max_seq_length": min(flags.max_seq_length, most)} | stored
        for name in names:
            if name in flags and not flags[name].present and stored.get(name):
                if stored[name] != flags[name].value:
                    console.say(f"Using --{name}={stored[name]}, as the model has it.")
                flags[name].value = stored[name]

    def _check_sizes(self) -> None:
        flags, limit = self.flags, self.config.length_limit()
        if flags.max_seq_length > limit:
            raise UserError(
                f"--max_seq_length is {flags.max_seq_length}, beyond the model's "
                f"max_position_embeddings of {limit}. Give --max_seq_length={limit} or less."
            )
        parts = self.cluster.replicas * flags.gradient_accumulation_steps
        if flags.do_train and flags.train_batch_size % parts:
            raise UserError(
                f"--train_batch_size={flags.train_batch_size} cannot be split evenly over "
                f"{self.cluster.replicas} device(s) and --gradient_accumulation_steps="
                f"{flags.gradient_accumulation_steps}. Make it a multiple of {parts}."
            )

    def claim(self, task: str) -> None:
        """Names the run's task, and refuses an output folder that holds another."""
        if self._earlier.get("task", task) != task:
            raise self.another_task(f"{self._earlier['task']}, not {task}")
        self.record["task"] = task

    def another_task(self, reason: str) -> UserError:
        return UserError(
            f"{self.flags.output_dir} holds a model for another task ({reason}). Choose a new "
            "--output_dir. To start from that model, give its folder as --init_checkpoint."
        )

    def build(self, make_model: Callable[..., TaskModel], make_optimizer: Callable) -> None:
        """Makes the model, and the optimizer if one is needed, and sets them from disk."""
        keras.utils.set_random_seed(self.flags.random_seed % 2**32)
        with self.cluster.strategy.scope():
            self.model = make_model(dtype=self.flags.precision)
            if self.flags.do_train:
                self.optimizer = make_optimizer()
                self.optimizer.build(self.model.trainable_variables)
        self.forward = ForwardPass(self.model, self.cluster, self.shapes)
        if self.choice.is_continued:
            path = self.choice.output.read(self._load_own)
            self._check_initial_model()
            unused = " in place of --init_checkpoint" if self.flags.init_checkpoint else ""
            console.say(f"Loaded {path}{unused}.")
        elif self.choice.initial:
            self.choice.initial.read(self._load_initial)
        else:
            self._untrained = ["the whole model"]
            console.say("No --init_checkpoint is given, so all weights start at random.")
        steps = self.cluster.from_each_worker(self.step)
        if len(set(steps)) > 1:
            raise UserError(
                f"The workers found checkpoints of different steps: {steps}. "
                "Give all of them the same --output_dir, on storage that they share."
            )
        if self._untrained and not self.flags.do_train:
            console.warn(
                f"Untrained, with random weights: {', '.join(self._untrained)}. "
                "The results mean nothing until the model is trained with --do_train."
            )

    def _load_initial(self, stored: weights.Weights) -> None:
        unfit = self.model.unfit_names(self.choice.record, stored)
        if unfit and not self.flags.do_train:
            raise UserError(
                f"The head of {stored.path} was trained for other labels than this task has. "
                "Give the task that it was trained for, or --do_train to replace the head."
            )
        fresh = self.model.load_stored(stored, unfit)
        self.record["initial_weights"] = _identity(stored)
        self._untrained = [weights.summarize(fresh)] if fresh else []
        console.say(f"Loaded {self.flags.init_checkpoint}.")
        if unfit:
            console.say("Its head has another size or other labels, and is replaced.")
        if fresh and self.flags.do_train:
            console.say(f"Newly initialized: {weights.summarize(fresh)}.")

    def _load_own(self, stored: weights.Weights) -> str:
        variables = by_checkpoint_name(self.model.weights)
        heads = [name for name in variables if not weights.is_encoder(name)]
        if missing := [name for name in heads if name not in stored.shapes]:
            raise self.another_task(f"it lacks {weights.summarize(missing)}")
        if self.model.unfit_names(self._earlier, stored):
            raise self.another_task("its head has another size or other labels")
        state = checkpoints.read_state(stored.path)
        weights.load_into(variables, stored)
        for name, moment in self._moments().items():
            # A variable that was frozen until now has no moments.
            moment.assign(stored.read(name) if name in stored.shapes else tf.zeros(moment.shape))
        self.step, self.state = checkpoints.step_of(stored.path) or 0, state
        if "global_step" in stored.shapes:
            self.step = int(stored.read("global_step"))
        return stored.path

    def _check_initial_model(self) -> None:
        """Refuses to pass off one model's run as that of another of the same size."""
        if "initial_weights" in self._earlier:
            self.record["initial_weights"] = self._earlier["initial_weights"]
        if not (self.flags.do_train and self.choice.initial and "flags" in self._earlier):
            return
        initial, recorded = self.choice.initial, self._earlier.get("initial_weights")
        given = initial.read(_identity)
        if given == recorded:
            return
        if given == self.choice.output.read(_identity):  # a copy of its own checkpoint
            self.record["initial_weights"] = given
            return
        is_same_name = self._earlier["flags"].get("init_checkpoint") == self.flags.init_checkpoint
        if is_same_name and checkpoints.step_of(initial.weight_paths[0]) is not None:
            console.warn(f"{initial.name} has changed since this run started from it.")
            return
        raise UserError(
            f"{self.flags.output_dir} holds another model: its run did not start from "
            f"{initial.name}. Choose a new --output_dir, or leave out --init_checkpoint to go on "
            "with that run."
        )

    def _moments(self) -> dict[str, keras.Variable]:
        variables = self.model.trainable_variables if self.optimizer else []
        return {
            checkpoint_name(variable) + suffix: moment
            for variable in variables
            for suffix, moment in zip(
                weights.MOMENT_SUFFIXES, self.optimizer.moments(variable), strict=True
            )
        }

    def announce_training(self, last_step: int) -> None:
        devices = f"{self.cluster.replicas} {self.cluster.device_type} device(s)"
        console.say(f"Training from step {self.step} to step {last_step} on {devices}.")
        earlier_flags = self._earlier.get("flags", {})
        changes = [
            f"--{name} from {earlier_flags[name]} to {value}"
            for name, value in sorted(self.flags.flag_values_dict().items())
            if earlier_flags.get(name, value) != value
            if name not in _FLAGS_THAT_LEAVE_TRAINING_ALONE
        ]
        data = self.record.get("train_data")
        if self._earlier.get("train_data", data) != data:
            changes.append(f"the training data from {self._earlier['train_data']} to {data}")
        changes += filter(None, [self.choice.changed_dropout()])
        if changes:
            console.say(f"Changed since the last run: {'; '.join(changes)}.")

    def divergence_message(self, finding: str) -> str:
        return (
            f"{finding} at step {self.step}, so training stopped. Nothing was saved from that "
            "step, and earlier checkpoints are untouched. Try a lower --learning_rate, or a "
            "longer warm-up."
        )

    def save(self) -> None:
        """Writes a checkpoint of this step. All workers must call this together."""
        variables = by_checkpoint_name(self.model.weights)
        for name, variable in variables.items():
            if not tf.reduce_all(tf.math.is_finite(variable.value)):
                raise UserError(self.divergence_message(f"{name} is not finite"))
        if self.cluster.is_chief:
            if not self._is_described:
                self._describe_folder()
            tensors = {name: v.value for name, v in (variables | self._moments()).items()}
            tensors["global_step"] = np.int64(self.step)
            checkpoints.save(self.flags.output_dir, self.step, tensors, self.state)
        self.cluster.from_each_worker(0)  # the others wait until the checkpoint is there

    def _describe_folder(self) -> None:
        tokens = self.choice.tokens
        record = self.model.head_record() | self.record | {"flags": self.flags.flag_values_dict()}
        model_folder.describe(self.flags.output_dir, self.config.to_dict(), tokens, record)
        self._is_described = True

    def use_best_checkpoint(self) -> None:
        """After training, makes the model what the folder means for inference."""
        best_step = self.state.best_step
        if best_step is None:
            return
        console.say(f"The best {self.state.best_metric} was at step {best_step}.")
        if best_step != self.step:
            self.optimizer = None
            self.choice.output.weight_paths = checkpoints.for_inference(self.flags.output_dir)
            self.choice.output.read(self._load_own)

    def path(self, name: str) -> str:
        return os.path.join(self.flags.output_dir, name)

    def report(self, results: Mapping[str, float], suffix: str = "") -> None:
        """Writes and shows eval_results.txt."""
        if not self.cluster.is_chief:
            return
        path = self.path(f"eval_results{suffix}.txt")
        reports.write_eval_results(path, {**results, "global_step": self.step})
        figures = ", ".join(f"{key} = {value:.4f}" for key, value in sorted(results.items()))
        console.say(f"Wrote {path}: {figures}")


def _identity(stored: weights.Weights) -> str | None:
    """A digest of one variable, to tell models of one size apart."""
    names = [name for name in stored.model_names() if name.endswith("attention/self/query/kernel")]
    if not names:
        return None
    values = np.ascontiguousarray(stored.read(names[-1]), np.float32)
    return hashlib.sha256(values.tobytes()).hexdigest()[:16]
