"""The one training loop."""

import contextlib
import dataclasses
import math
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from bertlib import console
from bertlib.errors import UserError
from bertlib.storage import checkpoints
from bertlib.training.run_log import RunLog
from bertlib.training.runs import Run
from bertlib.training.steps import StepResult, TrainStep

_STEPS_UNTIL_SCALE_DOUBLES = 2000


@dataclasses.dataclass(frozen=True)
class Validation:
    """Evaluation during training. With a `metric`, the checkpoint where it peaks is kept."""

    evaluate: Callable[[], Mapping[str, float]]
    every: int  # steps; 0 for never
    metric: str | None = None
    patience: int | None = None  # evaluations without a new best, after which training ends


def train(
    run: Run,
    schedule: Callable,
    batches_from: Callable[[int], Iterator[Mapping[str, Any]]],
    last_step: int,
    validation: Validation | None = None,
) -> None:
    """Trains the run's model from `run.step` to `last_step`.

    `batches_from(s)` gives this worker's rows of batch s, then of batch s + 1, and so on.
    """
    flags, state = run.flags, run.state
    validation = validation if validation and validation.every else None
    if run.step < last_step:
        _forget_incomparable_best(run, validation)
    if run.step >= last_step or _is_out_of_patience(state, validation):
        reason = f"the last step is {last_step}" if run.step >= last_step else "it stopped early"
        console.say(
            f"Nothing was trained: {flags.output_dir} is already at step {run.step}, and {reason}. "
            "To train afresh, choose a new --output_dir."
        )
        return
    run.announce_training(last_step)
    train_step = TrainStep(
        run.model,
        run.optimizer,
        schedule,
        run.cluster,
        run.shapes,
        flags.random_seed,
        flags.gradient_accumulation_steps,
    )
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(_deferred_signals())
        batches = stack.enter_context(contextlib.closing(batches_from(run.step)))  # type: ignore
        log, saved_step = None, run.step
        if run.cluster.is_chief:
            log = RunLog(flags.output_dir, run.step, last_step, flags.train_batch_size)
            stack.enter_context(log)

        while run.step < last_step and not _is_out_of_patience(state, validation):
            try:
                batch = next(batches)
            except (UserError, OSError):
                if log and run.step > saved_step and run.cluster.workers == 1:
                    log.flush()
                    run.save()  # the steps so far were sound
                    console.say(f"Saved step {run.step}, from which the same command goes on.")
                raise
            result = train_step(batch, run.step, state.loss_scale, bool(signals))
            run.step += 1
            _check_finite(result, run, train_step.scales_loss)
            values = {"loss": result.loss, "learning_rate": result.learning_rate}
            if train_step.scales_loss:
                values["loss_scale"] = state.loss_scale
                _adjust_loss_scale(state, overflowed=not math.isfinite(result.gradient_norm))
            if log:
                log.add_step(run.step, values)

            if validation and (run.step % validation.every == 0 or run.step == last_step):
                results = validation.evaluate()
                _note_score(state, run.step, validation.metric, results)
                if log:
                    log.add_evaluation(run.step, results)

            # Several workers must stop at one step, so they go by the signal that all have seen.
            must_stop = result.must_stop or (bool(signals) and run.cluster.workers == 1)
            is_due = flags.save_checkpoints_steps and run.step % flags.save_checkpoints_steps == 0
            is_last = must_stop or run.step == last_step or _is_out_of_patience(state, validation)
            if is_due or is_last or run.step == state.best_step:
                if log:
                    log.flush()  # so that the log never lags behind a checkpoint
                run.save()
                saved_step = run.step
                must_stop |= bool(signals) and run.cluster.workers == 1  # one may have come since
            if must_stop:
                console.say(f"Stopped and saved at step {run.step}. The same command goes on.")
                raise SystemExit(128 + (signals[0] if signals else signal.SIGTERM))
    if run.step < last_step:
        console.say(f"Stopped early at step {run.step}: {state.best_metric} no longer improves.")
    console.say(f"Saved {checkpoints.prefix_of(flags.output_dir, run.step)}.")


def _check_finite(result: StepResult, run: Run, scales_loss: bool) -> None:
    may_overflow = scales_loss and run.state.loss_scale > 1
    if not math.isfinite(result.loss):
        raise UserError(run.divergence_message(f"The loss is {result.loss}"))
    if not math.isfinite(result.gradient_norm) and not may_overflow:
        raise UserError(run.divergence_message(f"The gradient norm is {result.gradient_norm}"))


def _adjust_loss_scale(state: checkpoints.LoopState, overflowed: bool) -> None:
    state.steps_since_overflow = 0 if overflowed else state.steps_since_overflow + 1
    if overflowed:
        state.loss_scale /= 2
    elif state.steps_since_overflow % _STEPS_UNTIL_SCALE_DOUBLES == 0:
        state.loss_scale *= 2


def _note_score(
    state: checkpoints.LoopState, step: int, metric: str | None, results: Mapping[str, float]
) -> None:
    if metric is None:
        return
    score = float(results[metric])
    if not math.isnan(score) and (state.best_score is None or score > state.best_score):
        state.best_step, state.best_metric, state.best_score = step, metric, score
        state.evaluations_since_best = 0
    else:
        state.evaluations_since_best += 1


def _is_out_of_patience(state: checkpoints.LoopState, validation: Validation | None) -> bool:
    patience = validation.patience if validation else None
    return bool(patience and state.evaluations_since_best >= patience)


def _forget_incomparable_best(run: Run, validation: Validation | None) -> None:
    state, metric = run.state, validation.metric if validation else None
    earlier_data, state.dev_data = state.dev_data, run.record.get("dev_data") if metric else None
    if state.best_step is None or (metric, state.dev_data) == (state.best_metric, earlier_data):
        return
    console.say(
        f"Scores will not be comparable with that of step {state.best_step}. "
        "Its checkpoint stays on disk, but no longer counts as the best."
    )
    state.spared_steps = [*state.spared_steps, state.best_step]
    state.best_step = state.best_metric = state.best_score = None
    state.evaluations_since_best = 0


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
