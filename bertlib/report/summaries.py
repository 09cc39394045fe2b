"""The parts of a report that sum up all rows: scores, thresholds, lengths and the training."""

import os
import pathlib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from bertlib.data import files
from bertlib.errors import UserError
from bertlib.evaluation import metrics
from bertlib.report import pages, plots
from bertlib.report.charts import Axis, Series, chart
from bertlib.report.markup import (
    Markup,
    amount,
    columns,
    for_script,
    joined,
    note,
    ratio,
    row,
    section,
    table,
    tag,
    warning,
)

MEAN_ERROR = "eval_mean_absolute_error"

_LEVELS = 100_000  # a threshold has five decimals
_LISTED_THRESHOLDS = (0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_MOST_DOTS = 2000
_LEAST_SPREAD = 0.25  # of the labels', below which predictions are almost a constant
_LENGTH_BANDS = 5
_CURVE_POINTS = 100

_SCORES = {  # each one's name and meaning
    "eval_accuracy": ("Accuracy", "The share that is right"),
    "eval_precision": ("Precision", "The share of predicted entities that are right"),
    "eval_recall": ("Recall", "The share of actual entities that are found"),
    "eval_f1": ("F1", "Precision and recall in one"),
    "eval_macro_f1": ("Macro F1", "The mean F1 of the classes"),
    "eval_matthews": ("Matthews", "A correlation, which is 0 for guessing"),
    "eval_pearson": ("Pearson", "The correlation of the values"),
    "eval_spearman": ("Spearman", "The correlation of their order"),
    MEAN_ERROR: ("Mean absolute error", "In the labels' unit"),
}


class Baseline(NamedTuple):
    """A way to answer without reading the text, and its scores."""

    description: str
    figures: Mapping[str, float]


def write_page(path: str, model_folder: str, rows: str, sections: Iterable[str]) -> None:
    """Writes the report. `rows` says what was evaluated, such as "872 rows"."""
    page = pages.filled(
        pathlib.Path(__file__).with_name("report"),
        model=joined(_model_name(model_folder)),
        rows=joined(rows),
        sections=joined(*sections),
    )
    with files.atomic_write(path) as file:
        file.write(page)


def _model_name(folder: str) -> str:
    """The folder's own name. That of a model from the hub is a commit, so it gets the hub's."""
    if cached := re.search(r"/models--([^/]+)/snapshots/", folder):
        return cached[1].replace("--", "/")
    return os.path.basename(os.path.abspath(folder))


def scores(
    figures_of: Callable[[np.ndarray], Mapping[str, float]],
    count: int,
    baseline: Baseline,
    meanings: Mapping[str, str],
    *more: str,
) -> Markup:
    """Each score with its interval, beside the baseline's. The first is the main one.

    `figures_of` scores some of the `count` rows, by number. `meanings` replace the usual ones.
    """
    figures = figures_of(np.arange(count))
    intervals = metrics.intervals(figures_of, count)
    texts = {}
    rows = []
    for key, value in figures.items():
        name, meaning = _SCORES[key]
        numbers = np.array([value, *intervals[key], baseline.figures[key]])
        if key == MEAN_ERROR:
            texts[key] = [amount(number, value) for number in numbers]
        else:
            texts[key] = list(map(ratio, numbers.clip(-1, 1)))
        rows.append(row([joined(name, tag("small", meanings.get(key, meaning))), *texts[key]]))

    main = next(iter(figures))
    score, low, high, plain = texts[main]
    outlook = f"On more data like this, expect {low} to {high}."
    if low == high:
        outlook = "These data cannot show how far the score would vary on others."
    verdict = [
        tag("p", tag("strong", score), " ", _SCORES[main][0], class_="headline"),
        tag("p", outlook),
        tag("p", "The baseline is ", baseline.description, f". It scores {plain}."),
    ]
    if not intervals[main][0] > baseline.figures[main]:
        verdict.append(warning("The model is not clearly better than the baseline."))
    elif MEAN_ERROR in figures and intervals[MEAN_ERROR][1] >= baseline.figures[MEAN_ERROR]:
        verdict.append(warning("Its mean absolute error is not clearly below the baseline's."))
    listed = table("figures wide", ["Score", "Value", "From", "To", "Baseline"], rows)
    details = tag("div", listed, note("From and To bound a 95% bootstrap interval."))
    return section("scores", "Is it good enough?", columns(tag("div", *verdict, *more), details))


def predicted_against_actual(actual: np.ndarray, predicted: np.ndarray) -> Markup:
    """How a regression's values lie, beside the labels and beside their median."""
    errors = np.abs(predicted - actual)
    median = np.median(actual)
    mean = errors.mean()
    constants_mean = np.abs(actual - median).mean()
    half, most = np.percentile(errors, [50, 90])
    facts = [
        tag(
            "p",
            f"The model is off by {amount(mean)} on average. Always answering "
            f"{amount(median, constants_mean)} is off by {amount(constants_mean, mean)}.",
        ),
        tag(
            "p",
            f"Half of the rows are off by at most {amount(half)}, and nine in ten by at most "
            f"{amount(most)}.",
        ),
        tag(
            "p",
            f"The predictions have a standard deviation of {amount(predicted.std())}, and the "
            f"labels of {amount(actual.std())}.",
        ),
    ]
    if predicted.std() < _LEAST_SPREAD * actual.std():
        facts.append(warning("The model predicts almost a constant."))

    shown = np.random.RandomState(0).permutation(len(actual))[:_MOST_DOTS]
    across = Axis.over("Actual", actual, predicted)
    ends = across.ticks[0], across.ticks[-1]
    series = [
        Series("Prediction", actual[shown], predicted[shown], "dots"),
        Series("No error", ends, ends, "guide"),
        Series("The constant", ends, (median, median), "second"),
    ]
    is_sample = len(shown) < len(actual)
    drawn = note(f"{len(shown):,} of {len(actual):,} rows are drawn.") if is_sample else ""
    up = across._replace(name="Predicted")
    picture = chart("Predicted against actual", across, up, series, drawn)
    return section("values", "How far off is it?", columns(tag("div", *facts), picture))


def thresholds(
    confidences: np.ndarray,
    is_right: np.ndarray,
    explanation: str,
    reliability: Markup,
    actual_entities: int | None = None,
) -> Markup:
    """What remains of the answers above any confidence. A tagger's answers are entities."""
    question = "What if I keep only confident answers?"
    if not len(confidences):
        return section("thresholds", question, tag("p", "The model predicts no entities."))
    # In the confidences' own precision, so that one which is written as 0.8 is not above 0.8.
    grid = (np.arange(_LEVELS + 1) / _LEVELS).astype(confidences.dtype)
    levels = np.searchsorted(grid, confidences).clip(max=_LEVELS)
    answers = np.bincount(levels, minlength=_LEVELS + 1)
    right = np.bincount(levels[is_right], minlength=_LEVELS + 1)
    kept = answers.sum() - answers.cumsum()  # [levels]: above each
    kept_right = right.sum() - right.cumsum()
    shares = kept / len(confidences)
    accuracies = kept_right / np.where(kept, kept, np.nan)

    measure = "Accuracy" if actual_entities is None else "Precision"
    rows = []
    for threshold in _LISTED_THRESHOLDS:
        level = round(threshold * _LEVELS)
        accuracy = ratio(accuracies[level])
        rows.append(row([f"{threshold:g}", f"{kept[level]:,}", f"{shares[level]:.1%}", accuracy]))
    drawn = slice(None, None, _LEVELS // 200)
    series = [
        Series(measure, grid[drawn], accuracies[drawn], "first"),
        Series("Share that remains", grid[drawn], shares[drawn], "second"),
    ]
    used = np.flatnonzero(answers)
    data = {
        "scale": _LEVELS,
        "groups": np.stack([used, answers[used], right[used]], axis=1).tolist(),
        "actualEntities": actual_entities,
    }
    controls = Markup(pathlib.Path(__file__).with_name("thresholds.html").read_text("utf-8"))
    parts = columns(
        table("figures", ["Above", "Remain", "Share", measure], rows),
        chart("At each threshold", Axis("Threshold"), Axis(measure), series),
        reliability,
    )
    return section("thresholds", question, note(explanation), controls, parts, for_script(data))


def calibration(bins: metrics.Reliability, temperature: float | None = None) -> Markup:
    """A chart of how often the answers are right, by the probability that they are given."""
    finding = f"Probabilities are off by {ratio(bins.error)} on average"
    finding += f", at a temperature of {amount(temperature)}." if temperature else "."
    series = [
        Series("Share that is true", bins.claimed, bins.observed, "first"),
        Series("Ideal", (0, 1), (0, 1), "guide"),
    ]
    return chart("Calibration", Axis("Probability"), Axis("Share"), series, note(finding))


def causes(*parts: str) -> Markup:
    return section("causes", "Do length or training matter?", columns(*parts))


def by_length(
    lengths: np.ndarray,
    values: np.ndarray,
    headings: tuple[str, str, str],
    explanation: str,
    written: Callable[[float], str] = ratio,
) -> Markup:
    """The mean of `values`, in bands of about equally many rows."""
    bands = np.searchsorted(np.sort(lengths), lengths) * _LENGTH_BANDS // len(lengths)
    rows = []
    for band in np.unique(bands):
        own = bands == band
        least = lengths[own].min()
        most = lengths[own].max()
        span = f"{least:,} to {most:,}" if least < most else f"{most:,}"
        rows.append(row([span, f"{own.sum():,}", written(values[own].mean())]))
    title = tag("h3", f"{headings[-1]} by length")
    return tag("div", title, table("figures", headings, rows), note(explanation), id="length")


def training_curves(folder: str, shares_unit: bool = True) -> Markup:
    """The losses in a model's logs. Unless the dev loss `shares_unit`, it has its own chart."""
    try:
        history = plots.read_history(folder)
    except UserError:
        return Markup()  # a model from elsewhere has no log
    curves = {"Training loss": history.loss}
    if not history.held_out_loss:
        return _loss_chart(curves, note("--eval_steps would add the dev loss."))
    dev = {"Dev loss": history.held_out_loss}
    if shares_unit:
        return _loss_chart(curves | dev)
    return joined(_loss_chart(curves), _loss_chart(dev))


def _loss_chart(curves: Mapping[str, plots.Curve], *notes: str) -> Markup:
    series = []
    facts = []
    for (name, curve), style in zip(curves.items(), ("first", "second"), strict=False):
        is_known = np.isfinite(curve.values)
        if not is_known.any():
            facts.append(f"{name} is never a finite number.")
            continue
        losses = curve.values[is_known]
        points = np.stack([curve.steps[is_known], losses])
        parts = np.array_split(points, min(len(losses), _CURVE_POINTS), axis=1)
        steps, means = np.array([part.mean(axis=1) for part in parts]).T
        series.append(Series(name, steps, means, style))
        facts.append(_course(name, losses))
        if not is_known.all():
            facts.append(
                f"The first value that is not finite is at step {curve.steps[~is_known][0]:,}."
            )
    if not series:
        return note(" ".join(facts))
    across = Axis.over("Step", *(curve.steps for curve in curves.values()))
    across = across._replace(ticks=np.unique(np.round(across.ticks)).tolist())
    up = Axis.over("Loss", *(np.asarray(own.y) for own in series))
    title = "Losses" if len(curves) > 1 else next(iter(curves))
    return chart(title, across, up, series, note(" ".join(facts)), *notes)


def _course(name: str, losses: np.ndarray) -> str:
    """A curve's ends and peak as they were logged, which its smoothed line may not reach."""
    if len(losses) == 1:
        return f"{name} is {amount(losses[0])}."
    course = f"{name} goes from {amount(losses[0])} to {amount(losses[-1])}"
    if losses.max() > max(losses[0], losses[-1]):
        course += f", with a peak of {amount(losses.max())}"
    return f"{course}. Its line is smoothed." if len(losses) > _CURVE_POINTS else f"{course}."
