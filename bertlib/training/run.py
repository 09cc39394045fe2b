"""A run of a training script: its settings, devices, output folder and model."""

import contextlib
import dataclasses
import functools
import glob
import hashlib
import itertools
import os
import random
import re
import tempfile
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np

import optimization
from bertlib import console
from bertlib.data import files, output_files
from bertlib.errors import UserError
from bertlib.frameworks import keras
from bertlib.inference import converted
from bertlib.inference.forward import Forward
from bertlib.models import checkpoints, loading, metadata, stored_model, weights
from bertlib.models.choice import ModelChoice
from bertlib.models.metadata import ModelMetadata
from bertlib.models.weights import Weights
from bertlib.nn import devices
from bertlib.nn.heads import TaskModel
from bertlib.tokenizer.interface import Tokenizer
from bertlib.training import data_order
from bertlib.training.loop import Batches, Loop, Validation
from bertlib.training.run_log import NoLog, RunLog
from bertlib.training.settings import (
    SHAPE_THE_WEIGHTS,
    FineTuningSettings,
    PredictionSettings,
    Schedule,
    TrainingSettings,
)
from bertlib.training.steps import Contrastive, GradCacheStep, TrainStep

Settings = TypeVar("Settings", bound=TrainingSettings, covariant=True)
Model = TypeVar("Model", bound=TaskModel)
MakeOptimizer = Callable[[], optimization.AdamWeightDecayOptimizer]

EARLIER_RESULTS = "earlier_results"

_START_ANEW = (
    "Choose a new --output_dir. To start from that model, give its folder as --init_checkpoint."
)
_TRAINING_FILES = (
    checkpoints.LIST_NAME,
    metadata.FILE_NAME,
    checkpoints.TRAIN_LOG_NAME,
    checkpoints.EVAL_LOG_NAME,
)


class Outputs(NamedTuple):
    """The names of the files that a script writes for each action."""

    train: Sequence[str] = ()
    eval: Sequence[str] = ("eval_results.txt",)
    predict: Sequence[str] = ()


class Split(Protocol):
    """Encoded examples."""

    def __len__(self) -> int: ...

    def summary(self) -> str:
        """Tells these examples from any others."""


class Batchable(Protocol):
    def __len__(self) -> int: ...

    def batch(self, rows: np.ndarray) -> Mapping[str, np.ndarray]: ...


class Run(contextlib.ExitStack, Generic[Settings]):
    """Enter it, then call `choose_model`, `claim`, `load_model`, and `fine_tune` or `train`.

    While it is entered, no other run trains in the output folder. If that folder has a
    checkpoint, the run goes on from there. Of several workers, only the chief writes.
    """

    cluster: devices.Cluster
    choice: ModelChoice
    model: TaskModel
    shapes: devices.Shapes
    forward: Forward  # gives the model's `row_outputs` for a batch

    def __init__(self, settings: Settings, outputs: Outputs) -> None:
        super().__init__()
        settings.check()
        self.settings = settings
        self.folder = settings.output_dir or ""
        self.metadata = ModelMetadata()  # what is set here is stored with the first checkpoint
        self.earlier = ModelMetadata()  # that of the run which this one continues
        self.companions: list[Callable[[], None]] = []  # write further files that describe it
        self._outputs = outputs
        self._inputs = _input_paths(settings)
        self._results: dict[str, float] = {}
        self._step = 0
        self._loop: Loop | None = None
        self._state = checkpoints.LoopState()
        self._stored_moments: dict[str, np.ndarray] = {}
        self._is_described = False

    def __enter__(self) -> Self:
        written = self._outputs._replace(train=(*self._outputs.train, *_TRAINING_FILES))
        for action, names in written._asdict().items():
            if getattr(self.settings, f"do_{action}", False):
                for name in names:
                    output_files.require_apart([self.path(name)], self._inputs, "output_dir")
        with contextlib.ExitStack() as stack:
            self.cluster = stack.enter_context(devices.connect(self.settings))
            if self.settings.do_train and self.is_chief:
                stack.enter_context(files.training_lock(self.folder))
                checkpoints.remove_unfinished(self.folder)
            self.push(stack.pop_all())
        return self

    @property
    def is_chief(self) -> bool:
        return self.cluster.is_chief

    @property
    def step(self) -> int:
        """The number of updates that the model's weights have had in this folder."""
        return self._loop.step if self._loop else self._step

    # Which model, and with which settings.

    def settle(self, **changes: Any) -> Settings:
        """Changes settings that follow from the model or the data, and gives them all."""
        self.settings = dataclasses.replace(self.settings, **changes)
        return self.settings

    def choose_model(
        self, sizes: dict[str, Any] | None = None, is_translation: bool = False
    ) -> Settings:
        """Finds the model to start from. Gives the settings, now following that model."""
        self.choice = ModelChoice(
            self.settings, sizes, self.folder, self.settings.do_train, is_translation
        )
        self.config = self.choice.config
        if self.choice.is_continued:
            self.earlier = self.choice.output.metadata
            self.metadata.initial_weights = self.earlier.initial_weights
        self.metadata.base_model = self.choice.metadata.base_model
        return self.settle(**self.settings.followed(self.choice))

    def claim(self, task: str) -> None:
        """Names the run's task, and refuses a folder that holds another."""
        if self.earlier.task not in (None, task):
            raise self.another_task(f"{self.earlier.task}, not {task}")
        self.metadata.task = task

    def another_task(self, reason: str) -> UserError:
        return UserError(f"{self.folder} holds a model for another task ({reason}). {_START_ANEW}")

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = self.choice.tokenizer()
        self.metadata.do_lower_case = tokenizer.do_lower_case
        return tokenizer

    # The model.

    def load_model(self, model_class: type[Model], **arguments: Any) -> Model:
        """Builds the model, with the folder's weights, or the initial ones, or random ones."""
        settings, cluster = self.settings, self.cluster
        parts = cluster.replicas * settings.gradient_accumulation_steps
        if settings.do_train and settings.train_batch_size % parts:
            raise UserError(
                f"--train_batch_size={settings.train_batch_size} cannot be split evenly over "
                f"{cluster.replicas} device(s) and --gradient_accumulation_steps="
                f"{settings.gradient_accumulation_steps}. Make it a multiple of {parts}."
            )
        arguments["dtype"] = settings.dtype
        if settings.do_train:
            arguments["dtype"] = cluster.training_dtype(settings, self.config.hidden_size)

        with _seeded(settings.random_seed), cluster.strategy.scope():
            if self.choice.is_continued:
                model = self._resume(model_class, arguments)
            else:
                model = self._start(model_class, arguments)
        if len(set(steps := cluster.from_each_worker(self.step))) > 1:
            raise UserError(
                f"The workers found checkpoints of different steps: {steps}. "
                "Give all of them the same --output_dir, on storage that they share."
            )

        if isinstance(settings, FineTuningSettings) and settings.freeze_layers:
            model.bert.freeze(settings.freeze_layers)
        self.model = model
        self.shapes = cluster.shapes(settings, settings.max_seq_length, model_class.HEAD)
        self.forward = Forward(model.row_outputs, self.shapes, settings.eval_batch_size, cluster)
        return model

    def _start(self, model_class: type[Model], arguments: dict[str, Any]) -> Model:
        do_train = self.settings.do_train
        if self.choice.source is None:
            model, untrained = model_class(config=self.config, **arguments), "the whole model"
            console.say("No --init_checkpoint is given, so all weights start at random.")
        else:
            loaded = loading.load_model(
                self.choice.source, model_class, self.config, calibrated=False, **arguments
            )
            if loaded.replaced and not do_train:
                raise UserError(
                    f"The head of {loaded.stored.path} was trained for other labels than this task "
                    "has. Give the task that it was trained for, or --do_train to replace the head."
                )
            model, untrained = loaded.model, weights.summarize(loaded.untrained)
            self.metadata.initial_weights = loaded.stored.digest()
            console.say(f"Loaded {self.settings.init_checkpoint}.")
            if loaded.replaced:
                console.say("Its head has another size or other labels, and is replaced.")
            if untrained and do_train:
                console.say(f"Newly initialized: {untrained}.")
        if untrained and not do_train:
            console.warn(
                f"Untrained, with random weights: {untrained}. "
                "The results mean nothing until the model is trained with --do_train."
            )
        return model

    def _resume(self, model_class: type[Model], arguments: dict[str, Any]) -> Model:
        def read_progress(loaded: loading.Loaded) -> None:
            """If this finds the checkpoint damaged, the one before it is loaded."""
            if loaded.replaced:
                raise self.another_task("its head has another size or other labels")
            if loaded.untrained:
                raise self.another_task(f"it lacks {weights.summarize(loaded.untrained)}")
            stored = loaded.stored
            self._state = checkpoints.read_state(stored.path)
            self._step = checkpoints.step_in(stored)
            if self.settings.do_train:
                names = [name for name in stored.shapes if name.endswith(weights.MOMENT_SUFFIXES)]
                self._stored_moments = {name: stored.read(name) for name in names}

        loaded = loading.load_model(
            self.choice.output, model_class, self.config, read_progress, False, **arguments
        )
        self._require_same_start()
        unused = " in place of --init_checkpoint" if self.settings.init_checkpoint else ""
        console.say(f"Loaded {loaded.stored.path}{unused}.")
        return loaded.model

    def _require_same_start(self) -> None:
        """Refuses to pass off one model's run as that of another of the same size."""
        name, initial = self.settings.init_checkpoint, self.choice.initial
        if not (name and self.earlier.flags):  # the original records no start
            return
        is_same_name = self.earlier.trained_with("init_checkpoint") == name
        if initial is None:  # it lies in the output folder
            prefix = name.removesuffix(".index")
            is_other_step = checkpoints.step_of(prefix) not in (None, self.step)
            is_ignored = is_other_step and files.exists(f"{prefix}.index")
            if is_ignored and not (self.settings.do_train or is_same_name):
                raise UserError(
                    f"--init_checkpoint is {name}, but the model of {self.folder} is that of step "
                    f"{self.step}. To use the first, choose a new --output_dir."
                )
            return
        given = initial.read(Weights.digest)
        if given in (self.earlier.initial_weights, self.choice.output.read(Weights.digest)):
            self.metadata.initial_weights = given  # it may be a copy of the run's own checkpoint
            return
        if not is_same_name or checkpoints.step_of(initial.weight_paths[0]) is None:
            raise UserError(
                f"{self.folder} holds another model: its run did not start from {initial.name}. "
                "Choose a new --output_dir, or leave out --init_checkpoint to use that run."
            )
        console.warn(f"{initial.name} has changed since this run started from it.")

    def finished_forward(self) -> Forward | converted.ConvertedForward:
        """`forward` on the --engine, for a model that is trained no further."""
        return converted.on_engine(self.forward, self.model, self.settings, self.tokenizer)

    # Training.

    def shuffled(self, examples: Batchable) -> Batches:
        """Full batches of examples in memory, in a new order for each epoch."""
        size, seed = self.settings.train_batch_size, self.settings.random_seed
        own = self.cluster.own_rows(size)
        return lambda step: (
            examples.batch(rows[own])
            for rows in data_order.shuffled_rows(len(examples), size, seed, step)
        )

    def plan(
        self: "Run[FineTuningSettings]", train: Split, dev: Split | None, count: int | None = None
    ) -> Schedule:
        """Notes the data. Gives the steps for its epochs, each of `count` examples or of all."""
        schedule = self.settings.steps(count or len(train))
        self.metadata.train_data = train.summary()
        self.metadata.dev_data = dev.summary() if dev else None
        # A few last steps on corrected data would not undo what the old data taught.
        if self.step >= schedule.steps or not self.settings.is_original:
            self._require_same_data()
        return schedule

    def _require_same_data(self) -> None:
        old_data, data = self.earlier.train_data, self.metadata.train_data
        if old_data not in (None, data):
            raise UserError(
                f"{self.folder} holds a model that was trained on other data, or on texts that "
                f"were cut otherwise: {old_data}, and now {data}. {_START_ANEW}"
            )

    def fine_tune(
        self: "Run[FineTuningSettings]",
        batches: Batches,
        schedule: Schedule,
        validation: Validation,
        contrastive: Contrastive | None = None,
    ) -> None:
        """BERT's recipe: a rate that warms up, and then falls to zero at the last step."""
        settings = self.settings

        def make_optimizer() -> optimization.AdamWeightDecayOptimizer:
            rate = optimization.WarmupLinearDecay(settings.learning_rate, *schedule)
            return optimization.create_named_optimizer(
                settings.optimizer, rate, settings.weight_decay
            )

        train_step = self.train_step(make_optimizer, contrastive, settings.layerwise_lr_decay)
        self.train(train_step, batches, schedule, validation)

    def train_step(
        self,
        make_optimizer: MakeOptimizer,
        contrastive: Contrastive | None = None,
        layer_decay: float = 1.0,
    ) -> TrainStep:
        """What updates the model's trainable weights, with the moments that the folder has."""
        with self.cluster.strategy.scope():
            optimizer = make_optimizer()
            optimizer.build(self.model.trainable_variables)
            step_class = functools.partial(GradCacheStep, contrastive) if contrastive else TrainStep
            train_step = step_class(
                self.model,
                optimizer,
                self.cluster,
                self.shapes,
                seed=self.settings.random_seed,
                micro_batches=self.settings.gradient_accumulation_steps,
                recomputes=self.settings.recompute_activations,
                layer_decay=layer_decay,
            )
            for name, moment in train_step.moments().items():
                if name in self._stored_moments:  # not so for a variable that was frozen until now
                    moment.assign(self._stored_moments.pop(name))
        self._stored_moments.clear()
        return train_step

    def train(
        self, train_step: TrainStep, batches: Batches, schedule: Schedule, validation: Validation
    ) -> None:
        """Trains to the schedule's end, and leaves the model at its best checkpoint, if any."""
        settings, last_step = self.settings, schedule.steps
        has_steps_left = self.step < last_step
        patience = 0
        if isinstance(settings, PredictionSettings):
            patience = settings.early_stopping_patience
            if settings.best_metric and has_steps_left:
                validation = _choosing_by(settings.best_metric, validation)
        metric = validation.metric if settings.eval_steps else None
        if has_steps_left:
            self._state.compare_by(metric, self.metadata.dev_data if metric else None)
        loop = self._loop = Loop(
            train_step,
            validation,
            self._state,
            self._save,
            self.step,
            last_step,
            settings.eval_steps,
            settings.save_checkpoints_steps,
            patience,
        )

        if loop.is_over():
            self._keep_finished(
                "it stopped early" if has_steps_left else f"the last step is {last_step}"
            )
        else:
            self._announce(schedule)
            self.metadata = self.metadata.updated(
                self.model.head_record()
                | {"task": self.metadata.task, "flags": settings.values(), "last_step": last_step}
            )
            log: RunLog | NoLog = NoLog()
            if self.is_chief:
                log = RunLog(self.folder, self.step, last_step, settings.train_batch_size)
            loop.run(batches, log)
            if self.step < last_step:
                console.say(f"Stopped early at step {self.step}: {metric} no longer improves.")
                if self.is_chief:
                    dataclasses.replace(self.metadata, last_step=self.step).write(self.folder)
            console.say(f"Saved {checkpoints.prefix_of(self.folder, self.step)}.")
        self._step, self._loop = loop.step, None  # which frees the optimizer's moments
        self._use_best_checkpoint()

    def _changes(self, names: Container[str] | None = None) -> list[str]:
        """How these settings, or any, differ from those of the earlier training, in words."""
        before = self.earlier.flags or {}
        return [
            f"--{name} from {before[name]} to {value}"
            for name, value in sorted(self.settings.of_training().items())
            if before.get(name, value) != value and (names is None or name in names)
        ]

    def _keep_finished(self, why: str) -> None:
        """A finished run is trained no further, so it must be the one that the command asks for."""
        self._require_same_data()
        changes = "; ".join(self._changes(self.settings.given & SHAPE_THE_WEIGHTS))
        if changes and not self.settings.is_original:
            raise UserError(
                f"{self.folder} holds a finished run, so these changes would have no effect: "
                f"{changes}. {_START_ANEW}"
            )
        console.say(
            f"Nothing was trained: {self.folder} is already at step {self.step}, and {why}. "
            "To train afresh, choose a new --output_dir."
        )
        if changes := "; ".join(filter(None, [changes, self.choice.changed_dropout()])):
            console.warn(f"Changed since that training, and so without effect: {changes}.")

    def _announce(self, schedule: Schedule) -> None:
        where = f"{self.cluster.replicas} {self.cluster.device_type} device(s)"
        console.say(f"Training from step {self.step} to step {schedule.steps} on {where}.")
        changes = [*self._changes(), self.choice.changed_dropout()]
        old_data, data = self.earlier.train_data, self.metadata.train_data
        if old_data not in (None, data):
            changes.append(f"the training data from {old_data} to {data}")
        if any(changes):
            console.say(f"Changed since the last run: {'; '.join(filter(None, changes))}.")
        if schedule.warmup > schedule.steps:
            console.warn(
                f"The warm-up of {schedule.warmup} steps outlasts the run's {schedule.steps}, so "
                "the learning rate never reaches its peak. Lower --num_warmup_steps, to a tenth "
                "of the steps."
            )

    def _save(self, step: int, tensors: Mapping[str, Any]) -> None:
        if not self._is_described:
            self.set_aside(*self._outputs.eval, *self._outputs.predict)  # of the earlier weights
            config = self.config.to_dict()
            stored_model.write_description(self.folder, config, self.choice.stored, self.metadata)
            for write in self.companions:
                write()
            self._is_described = True
        checkpoints.save(self.folder, step, tensors, self._state)

    def _use_best_checkpoint(self) -> None:
        def load(stored: Weights) -> None:
            self.model.load_stored(stored, frozenset())
            self._step = checkpoints.step_in(stored)

        best_step = self._state.best_step
        if best_step is not None:
            console.say(f"The best {self._state.best_metric} was at step {best_step}.")
        if best_step not in (None, self.step):
            self.choice.output.weight_paths = checkpoints.for_inference(self.folder)
            self.choice.output.read(load)

    # The output folder.

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def model_folder(self) -> str:
        """Where the model lies that the run ends with."""
        is_here = self.settings.do_train or not self.choice.initial or self.choice.is_continued
        return (self.folder if is_here else self.choice.require_initial().folder).rstrip("/")

    def kept(self, name: str, write: Callable[[str], None]) -> str:
        """The local path of a file with a digest in its name, which is written if it is missing.

        It is kept for a resumed run. Other workers, and runs in a bucket, use temporary files.
        """
        path, is_local = self.path(name), not files.is_remote(self.folder)
        if is_local and files.exists(path):
            return path
        if is_local and self.is_chief:
            files.remove_link(self.path(name.partition("/")[0]))
            outdated = re.compile(re.sub(r"[0-9a-f]{16}", "[0-9a-f]{16}", re.escape(name)))
            for other in filter(outdated.fullmatch, files.list_dir(self.folder)):
                files.remove(self.path(other))
        else:
            path = os.path.join(self.enter_context(tempfile.TemporaryDirectory()), name)
        write(path)
        return path

    def report(
        self, results: Mapping[str, Any], suffix: str = "", beside: Sequence[str] = ()
    ) -> None:
        """Writes and shows eval_results.txt. Call it before writing the reports `beside` that."""
        self._results |= {f"{key}{suffix}": float(value) for key, value in results.items()}
        if not self.is_chief:
            return
        name = f"eval_results{suffix}.txt"
        lines: dict[str, Any] = {key: np.float32(value) for key, value in results.items()}
        lines["global_step"] = self.step
        text = "".join(f"{key} = {value!s}\n" for key, value in sorted(lines.items()))
        if files.exists(path := self.path(name)) and files.read_bytes(path) != text.encode():
            self.set_aside(name, *beside)
        files.write_text(path, text)
        figures = ", ".join(f"{key} = {value:.4f}" for key, value in sorted(results.items()))
        console.say(f"Wrote {path}: {figures}")

    def results(self) -> dict[str, float]:
        """All that has been reported."""
        return self._results | {"global_step": self.step}

    def set_aside(self, *names: str) -> None:
        """Moves results that no longer hold into a numbered folder. Records are simply redone."""
        inputs = set(map(os.path.realpath, self._inputs))
        stale = [
            name
            for name in sorted(set(names).intersection(files.list_dir(self.folder)))
            if not name.endswith(".tf_record") and os.path.realpath(self.path(name)) not in inputs
        ]
        if not stale or not self.is_chief:
            return
        places = (self.path(os.path.join(EARLIER_RESULTS, str(n))) for n in itertools.count(1))
        place = next(place for place in places if not files.exists(place))
        files.make_dirs(place)
        for name in stale:
            files.publish(self.path(name), os.path.join(place, name))
        console.say(f"Moved the earlier {', '.join(stale)} to {place}.")


def digest(paths: Sequence[str], *settings: object) -> str:
    """For the name of a kept file. It changes with any of the files or settings."""
    stamps = [(os.path.abspath(path), files.size_and_time(path)) for path in paths]
    return hashlib.sha256(repr((stamps, settings)).encode()).hexdigest()[:16]


def _input_paths(settings: TrainingSettings) -> list[str]:
    """Every file that a setting may name, alone, in a list or by a glob."""
    return [
        path
        for name, value in settings.values().items()
        if name.endswith(("_file", "_text")) and isinstance(value, str)
        for part in (value, *value.split(","))
        for path in (part, *glob.glob(part))
    ]


def _choosing_by(asked: str, validation: Validation) -> Validation:
    """It takes one evaluation to know the metrics' names, which is better spent before training."""
    names = list(validation.evaluate())
    for name in asked, f"eval_{asked}":
        if name in names:
            return validation._replace(metric=name)
    raise UserError(f"--best_metric is {asked}. Give one of {', '.join(names)}.")


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Keras seeds Python's and NumPy's generators too, which belong to the calling program."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    keras.utils.set_random_seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
