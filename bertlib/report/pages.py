"""HTML pages that hold their own style and script: the attention page, and a report's parts.

A string that is given to a report's part stays text, unless it is `Markup`.
"""

import base64
import collections
import hashlib
import html
import json
import math
import pathlib
import string
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bertlib.data import files
from bertlib.errors import UserError
from bertlib.evaluation.metrics import ClassCounts
from bertlib.report import plots

MAX_TOKENS = 512
MAX_VALUES = 10_000_000  # a page of 27 MB

_FOLDER = pathlib.Path(__file__).parent
_LEVELS = 65535  # a probability is stored in 16 bits
_SHOWN = 30
_SHOWN_OF_A_CLASS = 10
_MOST_LINES = 2000
_LONGEST_CELL = 600
_LENGTH_BANDS = 5
_CURVE_POINTS = 100
_LEFT, _RIGHT, _TOP, _BOTTOM = 42, 290, 22, 150  # of a chart's plot


def filled(template: pathlib.Path, **fields: str) -> bytes:
    """The .html of that name with its .css and .js. The `fields` must be escaped already."""
    parts = (template.with_suffix(suffix) for suffix in (".html", ".css", ".js"))
    page, style, script = (part.read_text("utf-8") for part in parts)
    own = {"style": style, "script": script}
    hashes = {f"{name}_hash": _hash(source) for name, source in own.items()}
    text = string.Template(page).substitute(fields | own | hashes)
    return text.encode(errors="replace")  # a path need not be valid Unicode


def _hash(source: str) -> str:
    """How the page's security policy names the one script and the one style that it allows."""
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


class View(NamedTuple):
    """One kind of attention."""

    name: str
    description: str
    queries: list[str]
    keys: list[str]
    probabilities: np.ndarray  # [layers, heads, queries, keys]


def check_attention_request(path: str, text: str) -> None:
    if not path.lower().endswith((".html", ".htm")):
        raise UserError(f"--output_file is {path}. For attention, give a name that ends in .html.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"--text: character {error.start + 1} is not valid UTF-8. Set the terminal to UTF-8, "
            "or convert the text."
        ) from error


def require_room(shapes: Sequence[tuple[int, int, int]], what: str) -> None:
    """Refuses too large a page. A view's shape is its heads in all layers, queries and keys."""
    longest = max(max(shape[1:]) for shape in shapes)
    values = sum(map(math.prod, shapes))
    if longest > MAX_TOKENS or values > MAX_VALUES:
        fitting = min(math.isqrt(MAX_VALUES // sum(shape[0] for shape in shapes)), MAX_TOKENS)
        raise UserError(
            f"{what} has {longest:,} tokens, which make {values:,} attention values. A page holds "
            f"at most {MAX_TOKENS} tokens and {MAX_VALUES:,} values. With this model, shorten the "
            f"text to {fitting} tokens, the special ones included."
        )


def write_attention(path: str, model_name: str, text: str, views: Sequence[View]) -> None:
    # json escapes all beyond ASCII, U+2028 too. Without "<", nothing can end the script element.
    data = json.dumps({"levels": _LEVELS, "views": list(map(_as_json, views))})
    fields = {"model": html.escape(model_name), "text": html.escape(text)}
    with files.atomic_write(path, follow_link=True) as file:
        file.write(filled(_FOLDER / "attention_page", data=data.replace("<", "\\u003c"), **fields))


def _as_json(view: View) -> dict[str, Any]:
    fields = view._asdict()
    levels = np.rint(fields.pop("probabilities") * _LEVELS).astype("<u2")
    values = base64.b64encode(levels.tobytes()).decode()
    return fields | {"layers": levels.shape[0], "heads": levels.shape[1], "values": values}


class Markup(str):
    """HTML that is already escaped."""


class Line(NamedTuple):
    cells: Sequence[Any]
    classes: Sequence[int] = ()  # under which the filter shows it
    is_spare: bool = False


def write_report(path: str, model: str, classes: Sequence[str], sections: Iterable[str]) -> None:
    options = (f'<option value="{at}">{_text(name)}</option>' for at, name in enumerate(classes))
    fields = {"model": _text(model), "options": "".join(options), "sections": "\n".join(sections)}
    with files.atomic_write(path) as file:
        file.write(filled(_FOLDER / "report", **fields))


def _text(text: str) -> str:
    if isinstance(text, Markup):
        return text
    return html.escape(f"{text[:_LONGEST_CELL]}…" if len(text) > _LONGEST_CELL else text)


def marked(before: str, middle: str, after: str) -> Markup:
    return Markup(f"{_text(before)} <mark>{_text(middle)}</mark> {_text(after)}")


def section(name: str, title: str, note: str, body: str, width: str = "") -> str:
    heading = f"<h2>{_text(title)}</h2><p>{_text(note)}</p>"
    return f'<section id="{name}" class="{width}">{heading}{body}</section>'


def table(headings: Sequence[str], lines: Sequence[Line]) -> str:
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


def foremost(lines: Iterable[Line]) -> list[Line]:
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


def chart(label: str, series: Mapping[str, tuple[Any, Any]], *ranges: tuple[float, float]) -> str:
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


def scores(
    figures: Mapping[str, float], intervals: Mapping[str, tuple[float, float]], rows: str
) -> str:
    lines = [Line([n.removeprefix("eval_"), figures[n], *ends]) for n, ends in intervals.items()]
    note = f"On {rows}, with 95% bootstrap intervals."
    return section("scores", "Scores", note, table(["Score", "Value", "From", "To"], lines))


def by_class(names: Sequence[str], counts: ClassCounts, unit: str) -> str:
    columns = names, counts.precision, counts.recall, counts.f1, counts.actual
    lines = [Line(cells, [at]) for at, cells in enumerate(zip(*columns, strict=True))]
    lines.sort(key=lambda line: (not line.cells[4], line.cells[3]))
    body = table(["Class", "Precision", "Recall", "F1", unit], lines)
    return section("classes", "Each class", "The weakest first.", body, "half")


def confusions(names: Sequence[str], pairs: Iterable[tuple[int, int]], note: str) -> str:
    ranked = collections.Counter(pairs).most_common()
    lines = foremost(Line([names[a], names[b], count], [a, b]) for (a, b), count in ranked)
    body = table(["Actual", "Predicted", "Times"], lines)
    return section("confusions", "Most confused pairs", note, body, "half")


def by_length(lengths: np.ndarray, values: np.ndarray, unit: str, name: str, note: str) -> str:
    """The mean of `values`, in bands of about equally many rows."""
    bands = np.searchsorted(np.sort(lengths), lengths) * _LENGTH_BANDS // len(lengths)
    lines = [
        Line([f"{lengths[own].min():,} to {lengths[own].max():,}", own.sum(), values[own].mean()])
        for own in bands == np.unique(bands)[:, None]
    ]
    return section("length", f"{name} by length", note, table([unit, "Rows", name], lines))


def training_curve(folder: str) -> str:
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
    return section("training", "Training curve", note, chart("Step", series))
