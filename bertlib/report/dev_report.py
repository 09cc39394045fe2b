"""The report.html of a trained model: its scores, classes and errors on its dev set.

A string that is given to a part of the page stays text, unless it is `Markup`.
"""

import collections
import html
import os
import pathlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bertlib.data import files
from bertlib.errors import UserError
from bertlib.evaluation import metrics
from bertlib.evaluation.entities import Entity, Scheme
from bertlib.evaluation.metrics import MULTI_LABEL, REGRESSION, ClassCounts
from bertlib.report import pages, plots
from bertlib.tokenizer.sequences import PAIR_MARK

if TYPE_CHECKING:
    from bertlib.tasks.classification.outcome import Outcome
    from bertlib.tasks.multiple_choice.outcome import ChoiceOutcome
    from bertlib.tasks.tagging.reading import TaggedFile

_SHOWN = 30
_SHOWN_OF_A_CLASS = 10
_MOST_LINES = 2000
_LONGEST_CELL = 600
_LENGTH_BANDS = 5
_CURVE_POINTS = 100
_LEFT, _RIGHT, _TOP, _BOTTOM = 42, 290, 22, 150  # of a chart's plot
_CONTEXT = 25  # words on either side of an entity
_ERRORS_NOTE = "The label is often what is wrong here. eval_predictions.tsv has every row."

Entities = list[set[Entity]]  # of each sentence


class Markup(str):
    """HTML that is already escaped."""


class Line(NamedTuple):
    cells: Sequence[Any]
    classes: Sequence[int] = ()  # under which the filter shows it
    is_spare: bool = False


def write_classifier(path: str, model_folder: str, outcome: "Outcome") -> None:
    """Writes the page of a classifier's scores, classes and errors on its dev set."""
    examples = outcome.examples
    has_classes = outcome.problem_type != REGRESSION
    intervals = metrics.intervals(outcome.figures, len(examples))
    sections = [_scores(outcome.figures(), intervals, f"{len(examples):,} rows")]
    sections.append(_rows_by_length(outcome))
    if has_classes:
        sections.append(_calibration(outcome))
    sections.append(_training_curve(model_folder))
    if has_classes:
        labels = outcome.labels
        counts = metrics.class_counts(
            outcome.problem_type, examples.targets, outcome.predicted, len(labels)
        )
        note = "Classes that are often mistaken for each other may be one."
        sections.append(_by_class(labels, counts, "Rows"))
        sections.append(_confusions(labels, _confused(outcome), note))
    _write_report(
        path, os.path.basename(model_folder), outcome.labels, [*sections, _errors(outcome)]
    )


def _ids(outcome: "Outcome", row: int) -> list[set[int]]:
    """A row's actual labels, and its predicted ones."""
    both = outcome.examples.targets[row], outcome.predicted[row]
    return [set(np.flatnonzero(own).tolist()) if own.ndim else {int(own)} for own in both]


def _confused(outcome: "Outcome") -> Iterator[tuple[int, int]]:
    for row in np.flatnonzero(~outcome.is_right).tolist():
        actual, predicted = _ids(outcome, row)
        yield from ((a, b) for a in actual - predicted for b in predicted - actual)


def _rows_by_length(outcome: "Outcome") -> str:
    texts = outcome.examples.texts
    note = f"{texts.is_truncated.mean():.1%} of the rows were cut."
    name, values = "Accuracy", outcome.is_right
    if outcome.problem_type == REGRESSION:
        name, values = "Error", np.abs(outcome.predicted - outcome.examples.targets)
    return _length_bands(texts.token_counts, values, "Tokens", name, note)


def _calibration(outcome: "Outcome | ChoiceOutcome") -> str:
    bins, temperature = outcome.reliability(), outcome.calibration.temperature
    note = f"Probabilities are off by {bins.error:.3f} on average"
    note += f", at a temperature of {temperature:.3g}." if temperature else "."
    series = {"Share that is right": (bins.claimed, bins.observed), "Ideal": ((0, 1), (0, 1))}
    body = _chart("Probability", series, (0, 1), (0, 1))
    return _section("calibration", "Calibration", note, body)


def _errors(outcome: "Outcome") -> str:
    targets, is_score = outcome.examples.targets, outcome.problem_type == REGRESSION
    sureness = np.abs(outcome.predicted - targets) if is_score else outcome.confidences
    if outcome.problem_type == MULTI_LABEL:  # that of the worst decision
        sureness = (np.abs(outcome.scores - targets) * (outcome.predicted != targets)).max(axis=1)

    def line(number: int) -> Line:
        row = outcome.examples.rows[number]
        text = PAIR_MARK.join(filter(None, (row.text_a, row.text_b)))
        labels = (", ".join(outcome.names(own[number])) for own in (targets, outcome.predicted))
        classes = [] if is_score else sorted(set.union(*_ids(outcome, number)))
        return Line([text, *labels, sureness[number], os.path.basename(row.place)], classes)

    order = np.argsort(-sureness, kind="stable")
    lines = _foremost(map(line, order[~outcome.is_right[order]].tolist()))
    headings = ["Text", "Actual", "Predicted", "Error" if is_score else "Confidence", "Place"]
    title = "Largest errors" if is_score else "Most confident errors"
    return _section("errors", title, _ERRORS_NOTE, _table(headings, lines), "whole")


def write_choices(path: str, model_folder: str, outcome: "ChoiceOutcome") -> None:
    """Writes the page for multiple choice: the accuracy beside chance, and the errors."""
    examples = outcome.examples
    confidences = outcome.scores.max(axis=1)

    def line(number: int) -> Line:
        row = examples.questions[number]
        texts = [row.text, outcome.actual[number], outcome.answers[number]["choice"]]
        return Line([*texts, confidences[number], os.path.basename(row.place)])

    order = np.argsort(-confidences, kind="stable")
    errors = list(map(line, order[~outcome.is_right[order]][:_SHOWN].tolist()))
    table = _table(["Question", "Actual", "Predicted", "Confidence", "Place"], errors)
    intervals = metrics.intervals(outcome.figures, len(examples))
    cut = f"In all of a question's choices. {examples.is_truncated.mean():.1%} were cut."
    sections = [
        _scores(outcome.figures(), intervals, f"{len(examples):,} questions"),
        _length_bands(examples.lengths, outcome.is_right, "Tokens", "Accuracy", cut),
        _calibration(outcome),
        _training_curve(model_folder),
        _section("errors", "Most confident errors", _ERRORS_NOTE, table, "whole"),
    ]
    _write_report(path, os.path.basename(model_folder), (), sections)


def write_tagger(
    path: str, model_folder: str, file: "TaggedFile", tags: Sequence[Sequence[str]], scheme: Scheme
) -> None:
    """Writes the page that compares the predicted `tags` of each sentence with the file's."""
    actual = [set(scheme.entities(sentence.tags)) for sentence in file.sentences]
    predicted = [set(scheme.entities(own)) for own in tags]
    groups = actual, predicted, list(map(set.intersection, actual, predicted))
    kinds = sorted({entity.kind for own in actual + predicted for entity in own})
    by_sentence = np.array([list(map(len, group)) for group in groups])
    found = [[kinds.index(entity.kind) for own in group for entity in own] for group in groups]
    by_kind = ClassCounts(*(np.bincount(np.array(own, int), minlength=len(kinds)) for own in found))

    def figures(rows: np.ndarray) -> dict[str, float]:
        counts = ClassCounts(*by_sentence[:, rows].sum(axis=1))
        return {name: float(getattr(counts, name)) for name in ("precision", "recall", "f1")}

    confused = (
        (kinds.index(wanted.kind), kinds.index(given.kind))
        for own, theirs in zip(actual, predicted, strict=True)
        for wanted in sorted(own - theirs)
        for given in sorted(theirs - own)
        if wanted[1:] == given[1:]
    )
    count, lengths = len(tags), np.array(list(map(len, tags)))
    is_right = np.array([own == theirs for own, theirs in zip(actual, predicted, strict=True)])
    intervals = metrics.intervals(figures, count)
    sections = [
        _scores(figures(np.arange(count)), intervals, f"{count:,} sentences"),
        _length_bands(lengths, is_right, "Words", "Accuracy", "Of whole sentences."),
        _training_curve(model_folder),
        _by_class(kinds, by_kind, "Entities"),
        _confusions(kinds, confused, "The same words, as another kind."),
    ]
    for name, other, sides in (
        ("missed", "Predicted there", (actual, predicted)),
        ("spurious", "Actually there", (predicted, actual)),
    ):
        lines = _foremost(_unmatched(file, kinds, *sides))
        body = _table(["Sentence", "Kind", other, "Place"], lines)
        note = "The first in the file. eval_predictions.conll has every word."
        sections.append(_section(name, f"{name.title()} entities", note, body, "whole"))
    _write_report(path, os.path.basename(model_folder), kinds, sections)


def _unmatched(
    file: "TaggedFile", kinds: list[str], entities: Entities, others: Entities
) -> Iterator[Line]:
    for sentence, own, theirs in zip(file.sentences, entities, others, strict=True):
        words = sentence.words
        for kind, start, end in sorted(own - theirs, key=lambda entity: entity.start):
            around = words[max(start - _CONTEXT, 0) : start], words[start:end]
            text = _marked(*map(" ".join, (*around, words[end : end + _CONTEXT])))
            instead = (
                f"{other.kind}: {' '.join(words[other.start : other.end])}"
                for other in sorted(theirs)
                if other.start < end and start < other.end
            )
            place = os.path.basename(sentence.place(start))
            yield Line([text, kind, "; ".join(instead), place], [kinds.index(kind)])


def _write_report(path: str, model: str, classes: Sequence[str], sections: Iterable[str]) -> None:
    options = (f'<option value="{at}">{_text(name)}</option>' for at, name in enumerate(classes))
    fields = {"model": _text(model), "options": "".join(options), "sections": "\n".join(sections)}
    with files.atomic_write(path) as file:
        file.write(pages.filled(pathlib.Path(__file__).with_name("report"), **fields))


def _text(text: str) -> str:
    if isinstance(text, Markup):
        return text
    return html.escape(f"{text[:_LONGEST_CELL]}…" if len(text) > _LONGEST_CELL else text)


def _marked(before: str, middle: str, after: str) -> Markup:
    return Markup(f"{_text(before)} <mark>{_text(middle)}</mark> {_text(after)}")


def _section(name: str, title: str, note: str, body: str, width: str = "") -> str:
    heading = f"<h2>{_text(title)}</h2><p>{_text(note)}</p>"
    return f'<section id="{name}" class="{width}">{heading}{body}</section>'


def _table(headings: Sequence[str], lines: Sequence[Line]) -> str:
    def cell(tag: str, value: Any, like: Any) -> str:
        shown = f"{value:.3f}" if isinstance(value, float | np.floating) else value
        kind = "" if isinstance(like, str) else ' class="number"'
        text = _text(shown) if isinstance(shown, str) else f"{shown:,}"
        return f"<{tag}{kind}>{text.replace('_', '_<wbr>')}</{tag}>"  # so that long labels wrap

    def row(line: Line) -> str:
        marks = f' data-classes="{" ".join(map(str, line.classes))}"' if line.classes else ""
        if line.is_spare:
            marks += " data-spare hidden"
        return f"<tr{marks}>{''.join(cell('td', value, value) for value in line.cells)}</tr>\n"

    if not lines:
        return "<p>None.</p>"
    head = "".join(cell("th", *both) for both in zip(headings, lines[0].cells, strict=True))
    body = f"<thead><tr>{head}</tr></thead><tbody>{''.join(map(row, lines))}</tbody>"
    return f'<div class="scroll" tabindex="0"><table>{body}</table></div>'


def _foremost(lines: Iterable[Line]) -> list[Line]:
    """The first lines, and as spares those that are among the first of one of their classes."""
    kept: list[Line] = []
    seen = collections.Counter[int]()
    for line in lines:
        is_spare = len(kept) >= _SHOWN
        if not is_spare or any(seen[own] < _SHOWN_OF_A_CLASS for own in line.classes):
            kept.append(line._replace(is_spare=is_spare))
            seen.update(line.classes)
        if len(kept) == _MOST_LINES:
            break
    return kept


def _chart(label: str, series: Mapping[str, tuple[Any, Any]], *ranges: tuple[float, float]) -> str:
    """Lines through finite points. `label` is for x. `ranges` replace the data's in x and y."""
    points = [np.array(both, float) for both in series.values()]
    points = [own[:, np.isfinite(own).all(axis=0)] for own in points]
    if not (everything := np.hstack(points)).size:
        return ""
    xs, ys = ranges or [(own.min(), own.max()) for own in everything]
    parts = [f'<text x="{_RIGHT}" y="{_BOTTOM + 28}" text-anchor="end">{label}</text>']
    for share in (0, 0.5, 1):
        x, y = np.interp(share, (0, 1), (_LEFT, _RIGHT)), np.interp(share, (0, 1), (_BOTTOM, _TOP))
        at_x, at_y = (low + share * (high - low) for low, high in (xs, ys))
        parts += [
            f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y}" y2="{y}"/>',
            f'<text x="{_LEFT - 5}" y="{y + 4}" text-anchor="end">{at_y:.3g}</text>',
            f'<text x="{x}" y="{_BOTTOM + 14}" text-anchor="middle">{at_x:.6g}</text>',
        ]
    for number, (name, (x, y)) in enumerate(zip(series, points, strict=True)):
        across, down = np.interp(x, xs, (_LEFT, _RIGHT)), np.interp(y, ys, (_BOTTOM, _TOP))
        places = np.stack([across, down], axis=1).round(1).tolist()
        dots = (f'<circle cx="{x}" cy="{y}" r="2"/>' for x, y in places if len(places) <= 20)
        parts += [
            f'<g class="series{number}"><text x="{_LEFT + 110 * number}" y="12">{name}</text>',
            f'<polyline points="{" ".join(f"{x},{y}" for x, y in places)}"/>{"".join(dots)}</g>',
        ]
    names = " and ".join(series)
    return f'<svg viewBox="0 0 315 182" role="img" aria-label="{names}">{"".join(parts)}</svg>'


def _scores(
    figures: Mapping[str, float], intervals: Mapping[str, tuple[float, float]], rows: str
) -> str:
    lines = [Line([n.removeprefix("eval_"), figures[n], *ends]) for n, ends in intervals.items()]
    note = f"On {rows}, with 95% bootstrap intervals."
    return _section("scores", "Scores", note, _table(["Score", "Value", "From", "To"], lines))


def _by_class(names: Sequence[str], counts: ClassCounts, unit: str) -> str:
    columns = names, counts.precision, counts.recall, counts.f1, counts.actual
    lines = [Line(cells, [at]) for at, cells in enumerate(zip(*columns, strict=True))]
    lines.sort(key=lambda line: (not line.cells[4], line.cells[3]))
    body = _table(["Class", "Precision", "Recall", "F1", unit], lines)
    return _section("classes", "Each class", "The weakest first.", body, "half")


def _confusions(names: Sequence[str], pairs: Iterable[tuple[int, int]], note: str) -> str:
    ranked = collections.Counter(pairs).most_common()
    lines = _foremost(Line([names[a], names[b], count], [a, b]) for (a, b), count in ranked)
    body = _table(["Actual", "Predicted", "Times"], lines)
    return _section("confusions", "Most confused pairs", note, body, "half")


def _length_bands(lengths: np.ndarray, values: np.ndarray, unit: str, name: str, note: str) -> str:
    """The mean of `values`, in bands of about equally many rows."""
    bands = np.searchsorted(np.sort(lengths), lengths) * _LENGTH_BANDS // len(lengths)
    lines = [
        Line([f"{lengths[own].min():,} to {lengths[own].max():,}", own.sum(), values[own].mean()])
        for own in bands == np.unique(bands)[:, None]
    ]
    return _section("length", f"{name} by length", note, _table([unit, "Rows", name], lines))


def _training_curve(folder: str) -> str:
    try:
        history = plots.read_history(folder)
    except UserError:
        return ""  # a model from elsewhere has no log
    steps, losses = (
        [part.mean() for part in np.array_split(own, min(len(own), _CURVE_POINTS))]
        for own in history.loss
    )
    series: dict[str, Any] = {"Training loss": (np.round(steps), losses)}
    note = "--eval_steps would add the dev loss."
    if history.held_out_loss:
        series["Dev loss"] = history.held_out_loss
        note = ""
    return _section("training", "Training curve", note, _chart("Step", series))
