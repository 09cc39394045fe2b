"""The one training loop, with the model and optimizer that it works on."""

import contextlib
import functools
import math
import random
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from bertlib import console
from bertlib.errors import Stopped, UserError
from bertlib.frameworks import keras, tf
from bertlib.models import checkpoints, weights
from bertlib.models.loading import Loaded, load_model
from bertlib.nn.devices import Cluster
from bertlib.nn.layers import checkpoint_name
from bertlib.training import data_order
from bertlib.training.run import OutputFolder
from bertlib.training.run_log import NoLog, RunLog
from bertlib.training.settings import TrainingSettings
from bertlib.training.steps import GradCacheStep, TrainStep

# Given a step, it yields this worker's rows of that step's batch, then of the next, and so on.
Batches = Callable[[int], Generator[Mapping[str, Any], None, None]]

_UNTIMED_STEPS, _TRIAL_SECONDS = 3, 15  # the first steps include tracing and compiling


class Validation(NamedTuple):
    """Evaluation every --eval_steps. With a `metric`, its best checkpoint is kept."""

    evaluate: Callable[[], Mapping[str, float]]
    metric: str | None = None
    prepare: Callable[[], None] = lambda: None  # sets what gradients do not, before any use


class Trainer:
    """Makes a model from `arguments`, and sets it from the output folder or the initial weights."""

    def __init__(
        self,
        settings: TrainingSettings,
        cluster: Cluster,
        folder: OutputFolder,
        model_class: Any,
        make_optimizer: Callable[[], Any],
        **arguments: Any,
    ) -> None:
        self.settings, self.cluster, self._folder = settings, cluster, folder
        self._make_optimizer = make_optimizer
        self._optimizer: Any = None
        self.step, self._state = 0, checkpoints.LoopState()
        self.shapes = cluster.shapes(settings, settings.max_seq_length, model_class.HEAD)
        parts = cluster.replicas * settings.gradient_accumulation_steps
        if settings.do_train and settings.train_batch_size % parts:
            raise UserError(
                f"--train_batch_size={settings.train_batch_size} cannot be split evenly over "
                f"{cluster.replicas} device(s) and --gradient_accumulation_steps="
                f"{settings.gradient_accumulation_steps}. Make it a multiple of {parts}."
            )
        width = folder.choice.config.hidden_size
        dtype = cluster.training_dtype(settings, width) if settings.do_train else settings.dtype
        with _seeded(settings.random_seed), cluster.strategy.scope():
            untrained = self._load(model_class, arguments | {"dtype": dtype})
        if len(set(steps := cluster.from_each_worker(self.step))) > 1:
            raise UserError(
                f"The workers found checkpoints of different steps: {steps}. "
                "Give all of them the same --output_dir, on storage that they share."
            )
        if untrained and not settings.do_train:
            console.warn(
                f"Untrained, with random weights: {untrained}. "
                "The results mean nothing until the model is trained with --do_train."
            )

    def _load(self, model_class: Any, arguments: dict[str, Any]) -> str:
        """Gives the parts that stay random, in words."""
        settings, choice = self.settings, self._folder.choice
        if choice.source is None:
            self._set_model(model_class(choice.config, **arguments))
            console.say("No --init_checkpoint is given, so all weights start at random.")
            return "the whole model"
        load = functools.partial(
            load_model, choice.source, model_class, choice.config, calibrated=False, **arguments
        )
        if choice.is_continued:
            path = load(then=self._resume).stored.path
            self._folder.require_same_start()
            unused = " in place of --init_checkpoint" if settings.init_checkpoint else ""
            console.say(f"Loaded {path}{unused}.")
            return ""
        model, stored, untrained, replaced = load()
        if replaced and not settings.do_train:
            raise UserError(
                f"The head of {stored.path} was trained for other labels than this task has. "
                "Give the task that it was trained for, or --do_train to replace the head."
            )
        self._set_model(model)
        self._folder.metadata.initial_weights = stored.digest()
        console.say(f"Loaded {settings.init_checkpoint}.")
        if replaced:
            console.say("Its head has another size or other labels, and is replaced.")
        if untrained and settings.do_train:
            console.say(f"Newly initialized: {weights.summarize(untrained)}.")
        return weights.summarize(untrained)

    def _set_model(self, model: Any) -> None:
        self.model = model
        if frozen_layers := getattr(self.settings, "freeze_layers", 0):
            model.bert.freeze(frozen_layers)
        if self.settings.do_train:
            self._optimizer = self._make_optimizer()
            self._optimizer.build(model.trainable_variables)

    def _resume(self, loaded: Loaded) -> None:
        model, stored, untrained, replaced = loaded
        if replaced:
            raise self._folder.another_task("its head has another size or other labels")
        if untrained:
            raise self._folder.another_task(f"it lacks {weights.summarize(untrained)}")
        self._set_model(model)
        self._state, self.step = checkpoints.read_state(stored.path), checkpoints.step_in(stored)
        for name, moment in self._moments().items():
            if name in stored.shapes:  # not so for a variable that was frozen until now
                moment.assign(stored.read(name))

    def _moments(self) -> dict[str, keras.Variable]:
        return {
            checkpoint_name(variable) + suffix: moment
            for variable in (self.model.trainable_variables if self._optimizer else [])
            for suffix, moment in zip(
                weights.MOMENT_SUFFIXES, self._optimizer.moments(variable), strict=True
            )
        }

    def shuffled(self, examples: Any) -> Batches:
        """Batches of examples in memory, which have a length and a `batch(row numbers)`."""
        size, seed = self.settings.train_batch_size, self.settings.random_seed
        own = self.cluster.own_rows(size)
        return lambda step: (
            examples.batch(rows[own])
            for rows in data_order.shuffled_rows(len(examples), size, seed, step)
        )

    def train(self, batches_from: Batches, last_step: int, validation: Validation) -> None:
        """Trains up to `last_step`. Afterwards the model is the one that the folder means."""
        settings, state, folder = self.settings, self._state, self._folder
        if getattr(settings, "best_metric", None) and self.step < last_step:
            validation = validation._replace(metric=_metric_named(settings, validation))
        metric = validation.metric if settings.eval_steps else None
        if self.step < last_step:
            state.compare_by(metric, folder.metadata.dev_data if metric else None)
        changes = folder.changes(settings)
        if self._is_over(last_step):
            why = f"the last step is {last_step}" if self.step >= last_step else "it stopped early"
            console.say(
                f"Nothing was trained: {folder.name} is already at step {self.step}, and {why}. "
                "To train afresh, choose a new --output_dir."
            )
            if changes:
                console.warn(f"Changed since that training, and so without effect: {changes}.")
        else:
            self._announce(last_step, changes)
            described = self.model.head_record() | {"task": folder.metadata.task}
            folder.metadata = folder.metadata.updated(described)
            folder.metadata.flags, folder.metadata.last_step = settings.values(), last_step
            self._loop(batches_from, last_step, validation)
            if self.step < last_step:
                folder.note_early_end(self.step)
                console.say(f"Stopped early at step {self.step}: {metric} no longer improves.")
            console.say(f"Saved {checkpoints.prefix_of(folder.name, self.step)}.")
        self._use_best_checkpoint()

    def _announce(self, last_step: int, changes: str) -> None:
        devices = f"{self.cluster.replicas} {self.cluster.device_type} device(s)"
        console.say(f"Training from step {self.step} to step {last_step} on {devices}.")
        if changes:
            console.say(f"Changed since the last run: {changes}.")
        if (warmup := getattr(self._optimizer.schedule, "num_warmup_steps", 0)) > last_step:
            console.warn(
                f"The warm-up of {warmup} steps outlasts the run's {last_step}, so the learning "
                "rate never reaches its peak. Lower --num_warmup_steps, to a tenth of the steps."
            )

    def _train_step(self) -> TrainStep:
        settings = self.settings
        step_class = GradCacheStep if hasattr(self.model, "batch_loss") else TrainStep
        return step_class(
            *(self.model, self._optimizer, self.cluster, self.shapes, settings.random_seed),
            *(settings.gradient_accumulation_steps, settings.recompute_activations),
            layer_decay=getattr(settings, "layerwise_lr_decay", 1.0),
        )

    def steps_in(self, seconds: float, batches_from: Batches) -> int:
        """How many steps fit, by the chief's clock. This trains the model, so discard it."""
        train_step, trial = self._train_step(), min(seconds / 20, _TRIAL_SECONDS)
        with contextlib.closing(batches_from(0)) as batches:
            for step in range(_UNTIMED_STEPS):
                train_step(next(batches), step)
            start, count, is_over = time.monotonic(), 0, False
            while not is_over:  # which all workers learn at the same step
                is_late, count = time.monotonic() - start > trial, count + 1
                is_over = train_step(next(batches), count, must_stop=is_late).must_stop
            steps = round(seconds * count / (time.monotonic() - start))
        return self.cluster.from_each_worker(max(steps, 1))[0]

    def _loop(self, batches_from: Batches, last_step: int, validation: Validation) -> None:
        settings, state, cluster = self.settings, self._state, self.cluster
        train_step = self._train_step()
        is_alone, saved_step = cluster.workers == 1, self.step
        log: RunLog | NoLog = NoLog()
        if cluster.is_chief:
            log = RunLog(self._folder.name, self.step, last_step, settings.train_batch_size)

        with (
            log,
            _deferred_signals() as signals,
            contextlib.closing(batches_from(self.step)) as batches,
        ):
            while not self._is_over(last_step):
                try:
                    batch = next(batches)
                except (UserError, OSError):
                    if self.step > saved_step and is_alone:
                        self._save(log, validation)  # the steps so far were sound
                        console.say(f"Saved step {self.step}, from which the same command goes on.")
                    raise
                result = train_step(batch, self.step, state.loss_scale, bool(signals))
                self.step += 1

                overflowed = not math.isfinite(result.gradient_norm)
                if not math.isfinite(result.loss):
                    raise self._diverged(f"The loss is {result.loss}")
                if overflowed and not (train_step.scales_loss and state.loss_scale > 1):
                    raise self._diverged(f"The gradient norm is {result.gradient_norm}")
                values = {"loss": result.loss, "learning_rate": result.learning_rate}
                values |= result.figures
                if train_step.scales_loss:
                    values["loss_scale"] = state.loss_scale
                    state.adjust_loss_scale(overflowed)
                log.add_step(self.step, values)

                if settings.eval_steps and (
                    self._is_due(settings.eval_steps) or self.step == last_step
                ):
                    validation.prepare()
                    results = validation.evaluate()
                    if validation.metric:
                        state.note_score(self.step, validation.metric, results[validation.metric])
                    log.add_evaluation(self.step, results)

                # Several workers must stop at one step, so they go by a signal that all saw.
                must_stop = result.must_stop or (bool(signals) and is_alone)
                is_due = (
                    self._is_due(settings.save_checkpoints_steps) or self.step == state.best_step
                )
                if is_due or must_stop or self._is_over(last_step):
                    self._save(log, validation)
                    saved_step = self.step
                    must_stop |= bool(signals) and is_alone  # one may have come since
                if must_stop:
                    console.say(f"Stopped and saved at step {self.step}. The same command goes on.")
                    raise Stopped(signals[0] if signals else signal.SIGTERM)

    def _is_due(self, every: int) -> bool:
        return bool(every) and self.step % every == 0

    def _is_over(self, last_step: int) -> bool:
        patience = getattr(self.settings, "early_stopping_patience", 0)
        return self.step >= last_step or 0 < patience <= self._state.evaluations_since_best

    def _diverged(self, finding: str) -> UserError:
        return UserError(
            f"{finding} at step {self.step}, so training stopped. Nothing was saved from that "
            "step, and earlier checkpoints are untouched. Try a lower --learning_rate, or a "
            "longer warm-up."
        )

    def _save(self, log: RunLog | NoLog, validation: Validation) -> None:
        """All workers must call this together."""
        validation.prepare()
        log.flush()  # so that the log never lags behind a checkpoint
        variables = self.model.named_weights()
        for name, variable in variables.items():
            if not tf.reduce_all(tf.math.is_finite(variable.value)):
                raise self._diverged(f"{name} is not finite")
        if self.cluster.is_chief:
            tensors = {name: v.value for name, v in (variables | self._moments()).items()}
            self._folder.save(
                self.step, tensors | {"global_step": np.int64(self.step)}, self._state
            )
        self.cluster.from_each_worker(0)  # the others wait until the checkpoint is there

    def _use_best_checkpoint(self) -> None:
        def load(stored: weights.Weights) -> None:
            self.model.load_stored(stored, frozenset())
            self.step = checkpoints.step_in(stored)

        if (best_step := self._state.best_step) is not None:
            console.say(f"The best {self._state.best_metric} was at step {best_step}.")
        if best_step not in (None, self.step):
            output = self._folder.choice.output
            output.weight_paths = checkpoints.for_inference(self._folder.name)
            output.read(load)

    def report(self, results: Mapping[str, Any], suffix: str = "", *beside: str) -> None:
        self._folder.report(self.step, results, suffix, beside)

    def metrics(self) -> dict[str, Any]:
        """All that has been reported."""
        return self._folder.metrics | {"global_step": self.step}


def _metric_named(settings: Any, validation: Validation) -> str:
    """It takes one evaluation to know the names, which is better spent before training."""
    asked, names = settings.best_metric, list(validation.evaluate())
    for name in asked, f"eval_{asked}":
        if name in names:
            return name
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


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Notes SIGTERM and Ctrl-C instead of obeying them. A second Ctrl-C is obeyed."""
    received: list[int] = []

    def note(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    earlier = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
