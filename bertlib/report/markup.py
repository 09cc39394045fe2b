"""The report's elements: HTML in which a string stays text, numbers, long texts and tables."""

import html
import json
import math
from collections.abc import Iterable, Sequence

_SHOWN_CHARACTERS = 300  # of a text, until it is unfolded
_SHOWN_LINES = 10
_LONGEST_LABEL = 120


class Markup(str):
    """HTML that is already escaped."""


def joined(*parts: str) -> Markup:
    """The parts one after another. Each is escaped, unless it is `Markup`."""
    return Markup("".join(part if type(part) is Markup else html.escape(part) for part in parts))


def tag(name: str, *children: str, **attributes: str | bool) -> Markup:
    """An element. `class_` stands for class, and `data_x` for data-x. A false value is left out."""
    written = ""
    for key, value in attributes.items():
        attribute = key.rstrip("_").replace("_", "-")
        if value is True:
            written += f" {attribute}"
        elif value:
            written += f' {attribute}="{html.escape(value)}"'
    return Markup(f"<{name}{written}>{joined(*children)}</{name}>")


def for_script(value: object) -> Markup:
    """Data for report.js."""
    text = json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
    return tag("script", Markup(text), type="application/json")


def section(name: str, question: str, *parts: str) -> Markup:
    return tag("section", tag("h2", question), *parts, id=name)


def columns(*parts: str) -> Markup:
    """Parts that stand side by side where there is room."""
    return tag("div", *parts, class_="columns")


def note(*parts: str) -> Markup:
    return tag("p", *parts, class_="note")


def warning(*parts: str) -> Markup:
    return tag("p", *parts, class_="warning")


def ratio(value: float) -> str:
    """A probability, or a score that cannot exceed 1. One that is undefined is a dash."""
    return "–" if math.isnan(value) else f"{value:z.3f}"


def amount(value: float, scale: float | None = None) -> str:
    """A number with the decimals that give `scale` three digits. By default it is its own scale."""
    scale = abs(scale or value or 1)
    if not (1e-6 <= scale < 1e12 and abs(value) < 1e12):
        return f"{value:.4g}"
    decimals = max(2 - math.floor(math.log10(scale)), 0)
    return f"{value:z,.{decimals}f}"


def short_label(name: str) -> str:
    """Long labels may differ only at their ends, so the middle is left out."""
    half = _LONGEST_LABEL // 2
    return name if len(name) <= _LONGEST_LABEL else f"{name[:half]}…{name[-half:]}"


def label(name: str) -> Markup:
    """A user's label, in its own direction of writing. It may wrap after an underscore."""
    return tag("bdi", Markup(html.escape(short_label(name)).replace("_", "_<wbr>")))


def marked(fault: str, *parts: str) -> Markup:
    """A label or an entity behind the word for its `fault`, such as "missed" or "extra"."""
    kind = "missed" if fault == "missed" else "extra"
    return tag("div", tag("mark", fault, class_=kind), " ", *parts)


def _folded(summary: str, *parts: str) -> Markup:
    return tag("details", tag("summary", summary, dir="ltr"), *parts)


def stacked(lines: Sequence[Markup], absence: str) -> Markup:
    """A cell's labels or entities, or the words for their `absence`."""
    if not lines:
        return tag("small", absence)
    rest = lines[_SHOWN_LINES:]
    return joined(*lines[:_SHOWN_LINES], _folded(f"{len(rest):,} more", *rest) if rest else "")


def passage(text: str, room: int = 0) -> Markup:
    """The start of a user's text. Up to `room` characters in all can be unfolded."""
    if type(text) is Markup or len(text) <= _SHOWN_CHARACTERS:
        return tag("div", text, dir="auto")
    space = text.rfind(" ", _SHOWN_CHARACTERS - 20, _SHOWN_CHARACTERS)
    end = space if space > 0 else _SHOWN_CHARACTERS
    rest = tag("small", f"{len(text):,} characters in all", dir="ltr")
    if room > _SHOWN_CHARACTERS:
        cut = tag("small", f"Cut at {room:,} of {len(text):,} characters", dir="ltr")
        summary = f"{len(text) - end:,} more characters"
        rest = _folded(summary, text[end:room], cut if len(text) > room else "")
    return tag("div", text[:end], "…", rest, dir="auto")


def row(cells: Iterable[str], **attributes: str | bool) -> Markup:
    return tag("tr", *(tag("td", cell) for cell in cells), **attributes)


def table(kind: str, headings: Sequence[str], rows: Iterable[Markup]) -> Markup:
    """A table, whose `kind` tells report.css how to lay out its columns."""
    head = tag("tr", *(tag("th", heading, scope="col") for heading in headings))
    return tag("table", tag("thead", head), tag("tbody", *rows), class_=kind)
