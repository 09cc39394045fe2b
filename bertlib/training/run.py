"""A run of a training script: its settings, devices, output folder and model."""

import contextlib
import dataclasses
import functools
import random
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np

import optimization
from bertlib import console
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.hardware import TENSORFLOW
from bertlib.inference import converted
from bertlib.inference.forward import Forward
from bertlib.models import checkpoints, loading, saving, weights
from bertlib.models.choice import ModelChoice
from bertlib.models.metadata import ModelMetadata
from bertlib.models.stored_model import StoredModel
from bertlib.models.weights import Weights
from bertlib.nn import devices
from bertlib.nn.heads import TaskModel
from bertlib.nn.layers import checkpoint_name
from bertlib.tokenizer import vocabulary
from bertlib.tokenizer.interface import Tokenizer
from bertlib.training import data_order, used_rows
from bertlib.training.grad_cache import Contrastive, GradCacheStep
from bertlib.training.loop import Batches, Loop, Shuffled, Validation
from bertlib.training.output_folder import OutputFolder, Outputs
from bertlib.training.settings import (
    SHAPE_THE_WEIGHTS,
    FineTuningSettings,
    PredictionSettings,
    Schedule,
    TrainingSettings,
)
from bertlib.training.steps import TrainStep

Settings = TypeVar("Settings", bound=TrainingSettings, covariant=True)
Model = TypeVar("Model", bound=TaskModel)
MakeOptimizer = Callable[[], optimization.AdamWeightDecayOptimizer]

START_ANEW = (
    "Choose a new --output_dir. To start from that model, give its folder as --init_checkpoint."
)


class Split(Protocol):
    """Encoded examples."""

    def __len__(self) -> int: ...

    def summary(self) -> str:
        """Tells these examples from any others."""


class Run(contextlib.ExitStack, Generic[Settings]):
    """Enter it, then call `choose_model`, `claim`, `load_model`, and `fine_tune` or `train`.

    It keeps the model that it loads, and trains that one on its `loss_sums`.
    While it is entered, no other run trains in the output folder. If that folder has a
    checkpoint, the run goes on from there, unless the command asks for another model.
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
        self.output = OutputFolder(settings, outputs)
        self.state = checkpoints.LoopState()
        # The automatic recipe fits a new head itself, and leaves only the best weights: neither
        # the optimizer's moments nor records of the text.
        self.is_automatic = False
        self._results: dict[str, float] = {}
        self._step = 0
        self._loop: Loop | None = None
        self._stored_moments: dict[str, np.ndarray] = {}
        self._is_described = False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self.cluster = stack.enter_context(devices.connect(self.settings))
            self.output.is_chief = self.is_chief
            stack.callback(self.output.close)
            if self.settings.do_train and self.is_chief:
                stack.enter_context(files.training_lock(self.folder))
                checkpoints.remove_unfinished(self.folder)
            self.push(stack.pop_all())
        return self

    @property
    def is_chief(self) -> bool:
        return self.cluster.is_chief

    @property
    def writes_records(self) -> bool:
        """Whether to write train.tf_record and eval.tf_record, as the original does."""
        return self.is_chief and not self.is_automatic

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
        self,
        sizes: dict[str, Any] | None = None,
        is_translation: bool = False,
        adapt: Callable[[StoredModel], StoredModel] | None = None,
    ) -> Settings:
        """Finds the model to start from. Gives the settings, now following that model."""
        self.choice = ModelChoice(
            self.settings, sizes, self.folder, self.settings.do_train, is_translation, adapt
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

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = self.choice.tokenizer()
        self.metadata.do_lower_case = tokenizer.do_lower_case
        return tokenizer

    def require_known_text(
        self, texts: Iterable[str], name: str, tokenizer: Tokenizer | None = None
    ) -> None:
        """Refuses to begin training on a user's texts, if the model cannot read most of them."""
        settings = self.settings
        if not (settings.is_original or settings.allow_unknown_text or self.choice.is_continued):
            vocabulary.require_known_text(list(texts), tokenizer or self.tokenizer, name)

    # The model.

    def load_model(self, model_class: type[Model], **arguments: Any) -> Model:
        """Builds the model, with the folder's weights, or the initial ones, or random ones."""
        settings = self.settings
        cluster = self.cluster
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
        steps = cluster.from_each_worker(self.step)
        if len(set(steps)) > 1:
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
            model = model_class(config=self.config, **arguments)
            untrained = "the whole model"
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
            model = loaded.model
            untrained = weights.summarize(loaded.untrained)
            self.metadata.initial_weights = loaded.stored.digest()
            console.say(f"Loaded {self.settings.init_checkpoint}.")
            if loaded.replaced and not self.is_automatic:
                console.say("Its head has another size or other labels, and is replaced.")
            if untrained and do_train and not self.is_automatic:
                console.say(f"Newly initialized: {untrained}.")
        if untrained and not do_train:
            finding = f"Untrained, with random weights: {untrained}."
            if not self.settings.is_original:
                raise UserError(f"{finding} Give a trained model, or add --do_train.")
            console.warn(f"{finding} The results mean nothing until it is trained with --do_train.")
        return model

    def _resume(self, model_class: type[Model], arguments: dict[str, Any]) -> Model:
        def read_progress(loaded: loading.Loaded) -> None:
            """If this finds the checkpoint damaged, the one before it is loaded."""
            if loaded.replaced:
                raise self.another_task("its head has another size or other labels")
            if loaded.untrained:
                raise self.another_task(f"it lacks {weights.summarize(loaded.untrained)}")
            stored = loaded.stored
            self.state = checkpoints.read_state(stored.path)
            self._step = checkpoints.step_in(stored)
            if self.settings.do_train:
                names = [name for name in stored.shapes if name.endswith(weights.MOMENT_SUFFIXES)]
                self._stored_moments = {name: stored.read(name) for name in names}

        loaded = loading.load_model(
            self.choice.output,
            model_class,
            self.config,
            read_progress,
            calibrated=False,
            **arguments,
        )
        self._require_same_start()
        unused = " in place of --init_checkpoint" if self.settings.init_checkpoint else ""
        console.say(f"Loaded {loaded.stored.path}{unused}.")
        return loaded.model

    def finished_forward(self) -> Forward | converted.ConvertedForward:
        """`forward` on the --engine, for a model that is trained no further."""
        if not isinstance(self.settings, PredictionSettings) or self.settings.engine == TENSORFLOW:
            return self.forward
        return converted.on_engine(self.forward, self.model, self.settings, self.tokenizer)

    # Training.

    def shuffled(self, examples: used_rows.Batchable) -> Shuffled:
        """Full batches of examples in memory, in a new order for each epoch."""
        size = self.settings.train_batch_size
        seed = self.settings.random_seed

        def batches(first_step: int) -> Generator[Mapping[str, np.ndarray]]:
            for rows in data_order.shuffled_rows(len(examples), size, seed, first_step):
                yield examples.batch(rows[self.cluster.own_rows(size)])

        return Shuffled(batches, examples)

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

    def fine_tune(
        self: "Run[FineTuningSettings]",
        batches: Shuffled,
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

        train_step = self.train_step(
            make_optimizer, contrastive, settings.layerwise_lr_decay, self._used_ids(batches)
        )
        self.train(train_step, batches, schedule, validation)

    def _used_ids(self, batches: Shuffled) -> np.ndarray | None:
        """The rows of the word table that need updates, where skipping the others saves time."""
        table = self.model.bert.embedding_lookup.table
        if self.cluster.device_type == "TPU" or not table.trainable:
            return None
        names = [checkpoint_name(table) + suffix for suffix in weights.MOMENT_SUFFIXES]
        moments = [self._stored_moments[name] for name in names if name in self._stored_moments]
        is_used = used_rows.find(batches.examples, table.shape[0], moments)
        return is_used if np.sum(~is_used) >= used_rows.LEAST_UNUSED else None

    def train_step(
        self,
        make_optimizer: MakeOptimizer,
        contrastive: Contrastive | None = None,
        layer_decay: float = 1.0,
        used_ids: np.ndarray | None = None,
    ) -> TrainStep:
        """What updates the model's trainable weights, with the moments that the folder has."""
        with self.cluster.strategy.scope():
            step_class = functools.partial(GradCacheStep, contrastive) if contrastive else TrainStep
            train_step = step_class(
                self.model,
                make_optimizer(),
                self.cluster,
                self.shapes,
                seed=self.settings.random_seed,
                micro_batches=self.settings.gradient_accumulation_steps,
                recomputes=self.settings.recompute_activations,
                layer_decay=layer_decay,
                used_ids=used_ids,
            )
            train_step.load_moments(self._stored_moments)
        self._stored_moments.clear()
        return train_step

    def train(
        self, train_step: TrainStep, batches: Batches, schedule: Schedule, validation: Validation
    ) -> None:
        """Trains to the schedule's end, and leaves the model at its best checkpoint, if any."""
        settings = self.settings
        if self.step < schedule.steps:
            validation = validation.as_asked(settings)
            metric = validation.metric
            self.state.compare_by(metric, self.metadata.dev_data if metric else None)
        loop = Loop(settings, train_step, validation, self.state, self._save, self.step, schedule)
        loop.scores_start = self.is_automatic
        # An inherited head may have seen the dev rows, and a fitted one has no class weights.
        is_weighted = settings.values().get("class_weights")
        loop.may_keep_start = not (self.metadata.inherits_head or is_weighted)
        self._loop = loop

        if loop.is_over():
            self._keep_finished(schedule)
        else:
            if changes := self._all_changes():
                console.say(f"Changed since the last run: {changes}.")
            own = {"task": self.metadata.task, "flags": settings.values()}
            self.metadata = self.metadata.updated(self.model.head_record() | own)
            self.metadata.last_step = schedule.steps
            loop.run(batches)
            if self.step < schedule.steps and self.is_chief:  # it stopped early, and is finished
                dataclasses.replace(self.metadata, last_step=self.step).write(self.folder)
            console.say(f"Saved {checkpoints.prefix_of(self.folder, self.step)}.")
        self._step = loop.step
        self._loop = None  # which frees the optimizer's moments
        if self.is_automatic and self.is_chief:
            checkpoints.keep_only(self.folder, self.step)
        self.cluster.from_each_worker(0)  # so that none reads a checkpoint which is being deleted
        self._use_best_checkpoint()

    def _save(self, step: int, tensors: Mapping[str, Any]) -> None:
        if not self._is_described:
            self.output.set_aside_results()
            config = self.config.to_dict()
            saving.write_description(self.folder, config, self.choice.stored, self.metadata)
            for write in self.companions:
                write()
            self._is_described = True
        state = self.state
        if self.is_automatic and self._loop and self._loop.is_over():
            # Under the last step's name, so that no checkpoint is replaced and the run is over.
            tensors = self._best_weights(tensors) | {"global_step": tensors["global_step"]}
            state = dataclasses.replace(state, best_step=None, kept_step=state.best_step)
        checkpoints.save(self.folder, step, tensors, state)

    def _best_weights(self, latest: Mapping[str, Any]) -> dict[str, Any]:
        names = list(self.model.named_weights())
        if self.state.best_step in (None, self.step):
            return {name: latest[name] for name in names}
        self.choice.output.weight_paths = checkpoints.for_inference(self.folder)
        return self.choice.output.read(lambda stored: {name: stored.read(name) for name in names})

    def _use_best_checkpoint(self) -> None:
        def load(stored: Weights) -> None:
            self.model.load_stored(stored, frozenset())
            self._step = checkpoints.step_in(stored)

        best_step = self.state.best_step
        if best_step is not None and self.is_automatic:
            self.state.kept_step = best_step
        elif best_step is not None:
            console.say(f"The best {self.state.best_metric} was at step {best_step}.")
        if best_step not in (None, self.step):
            self.choice.output.weight_paths = checkpoints.for_inference(self.folder)
            self.choice.output.read(load)

    # A command never passes off the folder's model as the one that it asks for.

    def another_task(self, reason: str) -> UserError:
        return UserError(f"{self.folder} holds a model for another task ({reason}). {START_ANEW}")

    def _require_same_start(self) -> None:
        """Refuses to pass off one model's run as that of another of the same size."""
        name = self.settings.init_checkpoint
        initial = self.choice.initial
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

    def _require_same_data(self) -> None:
        old_data = self.earlier.train_data
        if old_data not in (None, self.metadata.train_data):
            raise UserError(
                f"{self.folder} holds a model that was trained on other data, or on texts that "
                f"were cut otherwise: {old_data}, and now {self.metadata.train_data}. {START_ANEW}"
            )

    def _keep_finished(self, schedule: Schedule) -> None:
        self._require_same_data()
        settings = self.settings
        changes = settings.changes_since(self.earlier, settings.given & SHAPE_THE_WEIGHTS)
        if changes and not settings.is_original:
            raise UserError(
                f"{self.folder} holds a finished run, so these changes would have no effect: "
                f"{'; '.join(changes)}. {START_ANEW}"
            )
        why = f"the last step is {schedule.steps}"
        if self.step < schedule.steps:
            why = "it stopped early"
        console.say(
            f"Nothing was trained: {self.folder} is already at step {self.step}, and {why}. "
            "To train afresh, choose a new --output_dir."
        )
        if dropout := self.choice.changed_dropout():
            changes.append(dropout)
        if changes:
            console.warn(
                f"Changed since that training, and so without effect: {'; '.join(changes)}."
            )

    def _all_changes(self) -> str:
        """How this training differs from the one that it continues, in words."""
        changes = self.settings.changes_since(self.earlier)
        if dropout := self.choice.changed_dropout():
            changes.append(dropout)
        old_data = self.earlier.train_data
        if old_data not in (None, self.metadata.train_data):
            changes.append(f"the training data from {old_data} to {self.metadata.train_data}")
        return "; ".join(changes)

    # Results.

    def path(self, name: str) -> str:
        return self.output.path(name)

    def model_folder(self) -> str:
        """Where the model lies that the run ends with."""
        if self.choice.initial and not (self.settings.do_train or self.choice.is_continued):
            return self.choice.initial.folder.rstrip("/")
        return self.folder.rstrip("/")

    def report(
        self, results: Mapping[str, Any], suffix: str = "", beside: Sequence[str] = ()
    ) -> None:
        """Writes and shows eval_results.txt. Call it before writing the reports `beside` that."""
        self._results |= {f"{key}{suffix}": float(value) for key, value in results.items()}
        if self.is_chief:
            self.output.write_results(f"eval_results{suffix}.txt", results, self.step, beside)

    def results(self) -> dict[str, float]:
        """All that has been reported."""
        return self._results | {"global_step": self.step}


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Keras's initializers draw their seeds from Python's generator, which is the caller's too.

    `keras.utils.set_random_seed` would also make TensorFlow compile all of a process's graphs
    again, and leak the old ones.
    """
    state = random.getstate()
    random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(state)
