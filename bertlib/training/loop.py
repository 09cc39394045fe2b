"""The one training loop: steps, evaluations and checkpoints, until the end or a signal."""

import contextlib
import dataclasses
import math
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from bertlib import console
from bertlib.errors import Stopped, UserError
from bertlib.frameworks import tf
from bertlib.models.checkpoints import LoopState
from bertlib.training.run_log import NoLog, RunLog
from bertlib.training.settings import Schedule, TrainingSettings
from bertlib.training.steps import StepResult, TrainStep
from bertlib.training.used_rows import Batchable

# Given a step, it yields this worker's rows of that step's batch, then of the next, and so on.
Batches = Callable[[int], Generator[Mapping[str, Any], None, None]]

_UNTIMED_STEPS = 3  # which include tracing and compiling
_TRIAL_SECONDS = 15


@dataclasses.dataclass(frozen=True)
class Shuffled:
    """`Batches` whose rows all come from `examples`."""

    batches_from: Batches
    examples: Batchable

    def __call__(self, first_step: int) -> Generator[Mapping[str, Any], None, None]:
        return self.batches_from(first_step)


class Validation(NamedTuple):
    """Evaluation every --eval_steps. With a `metric`, its best checkpoint is kept."""

    evaluate: Callable[[], Mapping[str, float]] = dict
    metric: str | None = None
    prepare: Callable[[], None] = lambda: None  # sets what gradients do not, before any use

    def as_asked(self, settings: TrainingSettings) -> "Validation":
        """With the metric that --best_metric names, and without any where nothing is evaluated."""
        if not settings.eval_steps:
            return self._replace(metric=None)
        asked = settings.values().get("best_metric")
        if not asked:
            return self
        # It takes one evaluation to know the names, which is better spent before training.
        names = list(self.evaluate())
        for name in asked, f"eval_{asked}":
            if name in names:
                return self._replace(metric=name)
        raise UserError(f"--best_metric is {asked}. Give one of {', '.join(names)}.")


@dataclasses.dataclass
class Loop:
    """Trains from `step` to the schedule's end. `save` is given the step, and tensors to store."""

    settings: TrainingSettings
    train_step: TrainStep
    validation: Validation
    state: LoopState
    save: Callable[[int, dict[str, tf.Tensor]], None]
    step: int
    schedule: Schedule
    scores_start: bool = False  # the weights before the first update are evaluated too
    may_keep_start: bool = False  # and are the best, unless later ones beat them

    def is_over(self) -> bool:
        patience = getattr(self.settings, "early_stopping_patience", 0)
        has_stalled = 0 < patience <= self.state.evaluations_since_best
        return self.step >= self.schedule.steps or has_stalled

    def run(self, batches_from: Batches) -> None:
        settings = self.settings
        is_alone = self.train_step.cluster.workers == 1
        saved_step = self.step
        with (
            self._start_log() as log,
            _deferred_signals() as signals,
            contextlib.closing(batches_from(self.step)) as batches,
        ):
            if self.scores_start and self.step == 0 and self.validation.metric:
                self._score_start(log)
            while not self.is_over():
                try:
                    batch = next(batches)
                except (UserError, OSError):
                    if self.step > saved_step and is_alone:
                        self._save(log)  # the steps so far were sound
                        console.say(f"Saved step {self.step}, from which the same command goes on.")
                    raise

                result = self.train_step(batch, self.step, self.state.loss_scale, bool(signals))
                self.step += 1
                log.add_step(self.step, self._checked(result))

                is_last = self.step == self.schedule.steps
                if settings.eval_steps and (self._is_due(settings.eval_steps) or is_last):
                    log.add_evaluation(self.step, self._evaluate())

                # Several workers must stop at one step, so they go by a signal that all saw.
                must_stop = result.must_stop or (bool(signals) and is_alone)
                is_best = self.step == self.state.best_step
                is_due = self._is_due(settings.save_checkpoints_steps)
                if is_due or is_best or must_stop or self.is_over():
                    self._save(log)
                    saved_step = self.step
                    must_stop |= bool(signals) and is_alone  # one may have come since
                if must_stop:
                    console.say(f"Stopped and saved at step {self.step}. The same command goes on.")
                    raise Stopped(signals[0] if signals else signal.SIGTERM)
        if self.step < self.schedule.steps:
            metric = self.validation.metric
            console.say(f"Stopped early at step {self.step}: {metric} no longer improves.")

    def _start_log(self) -> RunLog | NoLog:
        cluster = self.train_step.cluster
        steps, warmup = self.schedule
        where = f"{cluster.replicas} {cluster.device_type} device(s)"
        console.say(f"Training from step {self.step} to step {steps} on {where}.")
        if warmup > steps:
            console.warn(
                f"The warm-up of {warmup} steps outlasts the run's {steps}, so the learning rate "
                "never reaches its peak. Lower --num_warmup_steps, to a tenth of the steps."
            )
        if not cluster.is_chief:
            return NoLog()
        folder = self.settings.output_dir or ""
        return RunLog(folder, self.step, steps, self.settings.train_batch_size)

    def _is_due(self, every: int) -> bool:
        return bool(every) and self.step % every == 0

    def _checked(self, result: StepResult) -> dict[str, float]:
        """Gives a step's figures for the log, unless training has diverged."""
        scales_loss = self.train_step.scales_loss
        overflowed = not math.isfinite(result.gradient_norm)
        if not math.isfinite(result.loss):
            raise self._diverged(f"The loss is {result.loss}")
        if overflowed and not (scales_loss and self.state.loss_scale > 1):
            raise self._diverged(f"The gradient norm is {result.gradient_norm}")
        figures = {"loss": result.loss, "learning_rate": result.learning_rate} | result.figures
        if scales_loss:
            figures["loss_scale"] = self.state.loss_scale
            self.state.adjust_loss_scale(overflowed)
        return figures

    def _prepare_model(self) -> None:
        self.train_step.catch_up()
        self.validation.prepare()

    def _score_start(self, log: RunLog | NoLog) -> None:
        self._prepare_model()
        results = self.validation.evaluate()
        log.add_evaluation(0, results)
        metric = self.validation.metric or ""
        self.state.first_score = float(results[metric])
        if self.may_keep_start:
            self.state.note_score(0, metric, results[metric])
            self._save(log)

    def _evaluate(self) -> Mapping[str, float]:
        self._prepare_model()
        results = self.validation.evaluate()
        if metric := self.validation.metric:
            self.state.note_score(self.step, metric, results[metric])
        return results

    def _save(self, log: RunLog | NoLog) -> None:
        """All workers must call this together."""
        self._prepare_model()
        log.flush()  # so that the log never lags behind a checkpoint
        variables = self.train_step.model.named_weights()
        for name, variable in variables.items():
            if not tf.reduce_all(tf.math.is_finite(variable.value)):
                raise self._diverged(f"{name} is not finite")
        cluster = self.train_step.cluster
        if cluster.is_chief:
            tensors = {name: v.value for name, v in variables.items()} | self.train_step.moments()
            self.save(self.step, tensors | {"global_step": np.int64(self.step)})
        cluster.from_each_worker(0)  # the others wait until the checkpoint is there

    def _diverged(self, finding: str) -> UserError:
        return UserError(
            f"{finding} at step {self.step}, so training stopped. Nothing was saved from that "
            "step, and earlier checkpoints are untouched. Try a lower --learning_rate, or a "
            "longer warm-up."
        )


def steps_in(seconds: float, train_step: TrainStep, batches_from: Batches) -> int:
    """How many steps fit in this time, by the chief's clock. This trains the model: discard it."""
    trial_seconds = min(seconds / 20, _TRIAL_SECONDS)
    with contextlib.closing(batches_from(0)) as batches:
        for step in range(_UNTIMED_STEPS):
            train_step(next(batches), step)
        start = time.monotonic()
        count = 0
        is_over = False
        while not is_over:  # which all workers learn at the same step
            count += 1
            is_late = time.monotonic() - start > trial_seconds
            is_over = train_step(next(batches), count, must_stop=is_late).must_stop
        steps = round(seconds * count / (time.monotonic() - start))
    return train_step.cluster.from_each_worker(max(steps, 1))[0]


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
