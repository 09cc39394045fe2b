"""Figures of a position table and of a run's curves, drawn with the optional matplotlib."""

import contextlib
import importlib.util
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from bertlib.data import files
from bertlib.errors import UserError
from bertlib.report.curves import Curve, History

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


def check_request(path: str) -> None:
    """Refuses a picture that could not be written, before any slow work is done for it."""
    if _format_of(path) not in FORMATS:
        raise UserError(f"--output_file is {path}. Give a name that ends in .png, .svg or .pdf.")
    if importlib.util.find_spec("matplotlib") is None:
        raise UserError(
            "Plots need matplotlib, which is not installed. "
            'In a checkout, run: pip install ".[plots]"'
        )


def write_positions(path: str, title: str, table: np.ndarray) -> None:
    """`table` [positions, width], beside the cosine of each pair of its rows."""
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
    """The loss with its mean over `window` steps, above the learning rate."""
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
    is_known, places = np.isfinite(curve.values), np.arange(len(curve.values))
    starts = np.maximum(places - window // 2, 0)
    ends = np.minimum(places - window // 2 + window, len(places))
    sums = np.cumsum([0, *np.where(is_known, curve.values, 0)])
    counts = np.cumsum([0, *is_known])
    means = (sums[ends] - sums[starts]) / np.maximum(counts[ends] - counts[starts], 1)
    return Curve(curve.steps, np.where(is_known, means, np.nan))


@contextlib.contextmanager
def _figure(path: str, title: str, inches: tuple[float, float]) -> Iterator[Any]:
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
