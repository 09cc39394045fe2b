"""A training run's reports: progress for the user, JSON Lines logs and TensorBoard summaries."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Mapping

from tqdm import tqdm

from bertlib import console
from bertlib.data import files
from bertlib.frameworks import tf
from bertlib.models.checkpoints import EVAL_LOG_NAME, TRAIN_LOG_NAME

_SUMMARY_STEPS = 10
_FLUSH_SECONDS = 5
_REMOTE_FLUSH_SECONDS = 300  # appending to an object uploads it again
_PLAIN_LINE_SECONDS = 30


class _JsonLines:
    """A log with a line for each step. Opening it drops the lines of steps that will be redone."""

    def __init__(self, path: str, last_step: int) -> None:
        self._path = path
        self._pending: list[str] = []
        if not files.exists(path):
            return
        with files.atomic_write(path) as kept, files.open_to_read(path) as lines:
            for line in lines:
                with contextlib.suppress(ValueError, KeyError, TypeError):  # cut short by a kill
                    if line.endswith(b"\n") and json.loads(line)["step"] <= last_step:
                        kept.write(line)

    def add(self, step: int, values: Mapping[str, float | None]) -> None:
        self._pending.append(json.dumps({"step": step, **values}) + "\n")

    def flush(self) -> None:
        lines, self._pending = self._pending, []
        if lines:
            with files.open_to_append(self._path) as file:
                file.write("".join(lines).encode())


class Progress:
    """A bar on a terminal. Elsewhere, a plain line now and then."""

    def __init__(self, first_step: int, last_step: int, batch_size: int) -> None:
        self._first_step = first_step
        self._last_step = last_step
        self._batch_size = batch_size
        self._bar = tqdm(
            total=last_step,
            initial=first_step,
            bar_format="{bar:10} {desc}",
            disable=not sys.stderr.isatty(),
        )
        self._start = self._last_line = time.monotonic()

    def update(self, step: int, loss: float, learning_rate: float) -> None:
        now = time.monotonic()
        text = f"Step {step}/{self._last_step}, loss {loss:.4f}, lr {learning_rate:.2e}"
        timed_steps = step - self._first_step - 1
        if timed_steps == 0:
            self._start = now  # the first step includes tracing and compiling
        else:
            seconds = max(now - self._start, 1e-9) / timed_steps
            left = tqdm.format_interval(seconds * (self._last_step - step))
            text += f", {self._batch_size / seconds:.1f} examples/s, {left} left"
        if not self._bar.disable:
            self._bar.set_description_str(text, refresh=False)
            self._bar.update()
        elif (
            step == self._last_step
            or not timed_steps
            or now - self._last_line > _PLAIN_LINE_SECONDS
        ):
            console.say(text)
            self._last_line = now

    def close(self) -> None:
        self._bar.close()


class NoLog(contextlib.AbstractContextManager):
    """Of several workers, only the chief keeps a log."""

    def add_step(self, step: int, values: Mapping[str, float]) -> None: ...

    def add_evaluation(self, step: int, results: Mapping[str, float]) -> None: ...

    def flush(self) -> None: ...

    def __exit__(self, *exception: object) -> None: ...


class _Summaries:
    """TensorBoard's scalars. They wait here, since a writer flushes each time that it is used."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._writer: tf.summary.SummaryWriter | None = None
        self._pending: list[tuple[int, str, float]] = []

    def add(self, step: int, values: Mapping[str, float]) -> None:
        self._pending += [(step, name, value) for name, value in values.items()]

    def flush(self, close: bool = False) -> None:
        scalars, self._pending = self._pending, []
        # A full disk is reported by the log or the checkpoint, in better words.
        with contextlib.suppress(tf.errors.OpError):
            if scalars:
                self._writer = self._writer or tf.summary.create_file_writer(self._folder, 2**30)
                with self._writer.as_default():
                    for step, name, value in scalars:
                        tf.summary.scalar(name, value, step)
            if close and self._writer:
                self._writer.close()


class RunLog(contextlib.AbstractContextManager):
    def __init__(self, folder: str, first_step: int, last_step: int, batch_size: int) -> None:
        self._last_step = last_step
        self._train_log = _JsonLines(os.path.join(folder, TRAIN_LOG_NAME), first_step)
        # A run that starts again also repeats any evaluation of step 0.
        self._eval_log = _JsonLines(os.path.join(folder, EVAL_LOG_NAME), first_step or -1)
        self._eval_folder = os.path.join(folder, "eval")
        self._train_summaries = _Summaries(folder)
        self._eval_summaries = _Summaries(self._eval_folder)
        self._progress = Progress(first_step, last_step, batch_size)
        self._flush_seconds = _REMOTE_FLUSH_SECONDS if files.is_remote(folder) else _FLUSH_SECONDS
        self._flushed_at = 0.0

    def add_step(self, step: int, values: Mapping[str, float]) -> None:
        self._train_log.add(step, values)
        if step == 1 or step % _SUMMARY_STEPS == 0 or step == self._last_step:
            self._train_summaries.add(step, values)
        self._progress.update(step, values["loss"], values["learning_rate"])
        if time.monotonic() - self._flushed_at > self._flush_seconds:
            self.flush()

    def add_evaluation(self, step: int, results: Mapping[str, float]) -> None:
        results = {key: float(value) for key, value in results.items() if key != "global_step"}
        # JSON has no NaN, which is what the correlation of constant predictions is.
        self._eval_log.add(step, {k: v if v == v else None for k, v in results.items()})
        files.remove_link(self._eval_folder)
        self._eval_summaries.add(step, results)
        figures = ", ".join(f"{key} {value:.4f}" for key, value in sorted(results.items()))
        console.say(f"Evaluation at step {step}: {figures}")

    def flush(self, close: bool = False) -> None:
        self._train_log.flush()
        self._eval_log.flush()
        self._train_summaries.flush(close)
        self._eval_summaries.flush(close)
        self._flushed_at = time.monotonic()

    def __exit__(self, *exception: object) -> None:
        self._progress.close()
        self.flush(close=True)
