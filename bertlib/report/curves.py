"""A run's logs, read back as curves. The run may be under way, or may have been killed."""

import json
import os
from typing import Any, NamedTuple

import numpy as np

from bertlib import console
from bertlib.data import files, text_files
from bertlib.errors import UserError
from bertlib.models.model_folder import EVAL_LOG_NAME, TRAIN_LOG_NAME

# The classifier logs both, and its "loss" is a mean over batches. Pre-training has only that one.
_HELD_OUT_KEYS = ("eval_loss", "loss")
_MAX_STEP = 2**53

Entries = dict[int, dict[str, Any]]  # by line number


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray  # NaN where the log has no finite number


class History(NamedTuple):
    loss: Curve
    learning_rate: Curve
    held_out_loss: Curve | None
    paths: list[str]


def read_history(path: str) -> History:
    """Reads a training log or the one in a folder, and the evaluations beside it."""
    if files.is_dir(path):
        if TRAIN_LOG_NAME not in files.list_dir(path):
            raise UserError(f"{path} has no {TRAIN_LOG_NAME}. Give a training run's --output_dir.")
        path = os.path.join(path, TRAIN_LOG_NAME)
    entries = _read_entries(path)
    if not entries:
        raise UserError(f"{path} holds no steps. If the run has just begun, try again later.")
    loss, learning_rate = (_curve(entries, key, path) for key in ("loss", "learning_rate"))

    folder, name = os.path.split(path)
    eval_path = os.path.join(folder, EVAL_LOG_NAME)
    # A log of another name may be a copy that lies beside some other run's evaluations.
    if name != TRAIN_LOG_NAME or not files.exists(eval_path):
        return History(loss, learning_rate, None, [path])
    return History(loss, learning_rate, _held_out_loss(eval_path), [path, eval_path])


def _held_out_loss(path: str) -> Curve | None:
    entries = _read_entries(path)
    for key in _HELD_OUT_KEYS:
        if having := {number: entry for number, entry in entries.items() if key in entry}:
            return _curve(having, key, path)
    if entries:
        console.say(f"{path} records no loss, so no held-out loss is drawn.")
    return None


def _read_entries(path: str) -> Entries:
    lines = text_files.read_text(path).split("\n")
    entries: Entries = {}
    last_step = -1
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError) as error:
            if number == len(lines) and line.startswith("{"):  # it has no line end yet
                console.warn(f"{path}, line {number} is cut short, and is left out.")
                break
            cause = f"this is not valid JSON ({getattr(error, 'msg', error)})"
            raise _bad_line(path, number, cause) from error
        step = entry.get("step") if isinstance(entry, dict) else None
        if type(step) is not int or not 0 <= step < _MAX_STEP:
            raise _bad_line(path, number, f'{line[:60]!r} has no whole number as its "step"')
        if step <= last_step:
            cause = f"step {step} follows step {last_step}, as if the file joined several runs"
            raise _bad_line(path, number, cause)
        entries[number], last_step = entry, step
    return entries


def _curve(entries: Entries, key: str, path: str) -> Curve:
    values = np.array([_number(entry, key, path, number) for number, entry in entries.items()])
    if (is_gap := ~np.isfinite(values)).any():
        values[is_gap] = np.nan
        console.warn(
            f"{path}: {key} is not a finite number in {is_gap.sum()} line(s), the first being "
            f"line {list(entries)[is_gap.argmax()]}. The curve has gaps there."
        )
    return Curve(np.array([entry["step"] for entry in entries.values()]), values)


def _number(entry: dict[str, Any], key: str, path: str, number: int) -> float:
    if key not in entry:
        raise _bad_line(path, number, f'it has no "{key}"')
    value = "nan" if entry[key] is None else entry[key]  # a log writes NaN as null
    if type(entry[key]) not in (int, float, type(None)):
        raise _bad_line(path, number, f"{key} is {value!r:.60}, but must be a number")
    return float(str(value))  # by way of text, a huge whole number gives infinity and no error


def _bad_line(path: str, number: int, cause: str) -> UserError:
    return UserError(
        f"{path}, line {number}: {cause}. Mend or delete the line, or check that this is one "
        "run's log."
    )
