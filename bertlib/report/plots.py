"""Reads a run's logs as curves, and plots those or a position table with matplotlib.

The run may be under way, or may have been killed. matplotlib is optional, and is imported on use.
"""

import contextlib
import json
import os
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bertlib import console
from bertlib.data import files, text_files
from bertlib.errors import UserError, require_extra
from bertlib.models.checkpoints import EVAL_LOG_NAME, TRAIN_LOG_NAME

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = ("png", "svg", "pdf")

_SETTINGS: Any = {
    # Titles hold users' paths, in which a $ starts no formula.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
}
_DOTS_AN_INCH = 120
_TITLE_LENGTH = 100
_BLUE, _ORANGE = "#1f66b3", "#d95f02"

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
    loss = _curve(entries, "loss", path)
    learning_rate = _curve(entries, "learning_rate", path)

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
        entries[number] = entry
        last_step = step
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


def check_request(path: str) -> None:
    """Refuses a picture that could not be written, before any slow work is done for it."""
    if _format_of(path) not in FORMATS:
        raise UserError(f"--output_file is {path}. Give a name that ends in .png, .svg or .pdf.")
    require_extra("A plot", "plots", "matplotlib")


def write_positions(path: str, title: str, table: np.ndarray) -> None:
    """Plots `table` [positions, width] beside the cosine of each pair of its rows."""
    norms = np.linalg.norm(table, axis=1, keepdims=True)
    directions = table / np.where(norms > 0, norms, 1)
    # A few outliers, as in BERT's position 0, would leave all the rest white.
    largest = float(np.abs(table).max())
    reach = float(np.percentile(np.abs(table), 99.5))
    is_clipped = 0 < reach < largest / 1.1
    reach = reach if is_clipped else largest or 1.0

    with _figure(path, title, (10, 4.4)) as figure:
        left, right = figure.subplots(1, 2)
        image = left.imshow(table, cmap="RdBu_r", vmin=-reach, vmax=reach, aspect="auto")
        left.set(title="The table", xlabel="Dimension", ylabel="Position")
        figure.colorbar(image, extend="both" if is_clipped else "neither")
        image = right.imshow(directions @ directions.T, cmap="viridis", vmax=1, aspect="auto")
        right.set(title="Cosine similarity", xlabel="Position", ylabel="Position")
        figure.colorbar(image)
        for axes in (left, right):
            axes.locator_params(integer=True)


def write_training(path: str, title: str, history: History, window: int) -> None:
    """Plots the loss and its mean over `window` steps, above the learning rate."""
    window = min(window, len(history.loss.steps))
    marker = "o" if len(history.loss.steps) == 1 else ""  # a line through one point is invisible
    with _figure(path, title, (8, 5.5)) as figure:
        upper, lower = figure.subplots(2, 1, sharex=True, height_ratios=(3, 1))
        alpha = 0.3 if window > 1 else 1
        upper.plot(*history.loss, marker=marker, color=_BLUE, alpha=alpha, lw=0.8, label="Training")
        if window > 1:
            label = f"Training, mean of {window} steps"
            upper.plot(*_moving_mean(history.loss, window), color=_BLUE, lw=1.8, label=label)
        if history.held_out_loss is not None:
            upper.plot(*history.held_out_loss, "o-", color=_ORANGE, ms=4, label="Held out")
        upper.set(ylabel="Loss")
        upper.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)
        lower.plot(*history.learning_rate, marker=marker, color=_BLUE)
        lower.set(xlabel="Step", ylabel="Learning rate")
        lower.locator_params(axis="x", integer=True, min_n_ticks=1)
        lower.yaxis.set_major_formatter("{x:.3g}")
        for axes in (upper, lower):
            axes.grid(alpha=0.25)


def _moving_mean(curve: Curve, window: int) -> Curve:
    """Centred, so that it does not lag behind the held-out loss. It narrows at the ends."""
    is_known = np.isfinite(curve.values)
    places = np.arange(len(curve.values))
    starts = np.maximum(places - window // 2, 0)
    ends = np.minimum(places - window // 2 + window, len(places))
    sums = np.cumsum([0, *np.where(is_known, curve.values, 0)])
    counts = np.cumsum([0, *is_known])
    means = (sums[ends] - sums[starts]) / np.maximum(counts[ends] - counts[starts], 1)
    return Curve(curve.steps, np.where(is_known, means, np.nan))


@contextlib.contextmanager
def _figure(path: str, title: str, inches: tuple[float, float]) -> Iterator["Figure"]:
    """An empty figure, written once the block has filled it. Without pyplot, no window opens."""
    import matplotlib
    from matplotlib.figure import Figure

    title = "".join(char if char.isprintable() else "\ufffd" for char in title)
    if len(title) > _TITLE_LENGTH:  # a path says most at its end
        title = f"{title[:30]}…{title[31 - _TITLE_LENGTH :]}"
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # it is drawn as a box
        figure = Figure(figsize=inches, layout="constrained")
        figure.suptitle(title, fontsize=min(12, 110 * inches[0] / len(title)))
        yield figure
        with files.atomic_write(path, follow_link=True) as file:
            figure.savefig(file, format=_format_of(path), dpi=_DOTS_AN_INCH)


def _format_of(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower()
