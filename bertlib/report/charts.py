"""Small charts of lines and dots, as SVG."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from bertlib.report.markup import Markup, amount, tag

_WIDTH = 360
_HEIGHT = 215
_TOP = 10
_BOTTOM = 175
_DIGIT_WIDTH = 8
_FEW_POINTS = 20  # up to which a line also shows its points


class Series(NamedTuple):
    name: str
    x: ArrayLike
    y: ArrayLike
    style: str  # "first", "second", "guide" or "dots"


class Axis(NamedTuple):
    name: str
    ticks: Sequence[float] = (0, 0.25, 0.5, 0.75, 1)

    @classmethod
    def over(cls, name: str, *values: np.ndarray) -> Self:
        """An axis with ticks at the least and the greatest finite value, and halfway between."""
        together = np.concatenate(values).astype(float)
        finite = together[np.isfinite(together)]
        if not finite.size:
            return cls(name)
        return cls(name, np.unique(np.linspace(finite.min(), finite.max(), 3)).tolist())

    def labels(self) -> list[str]:
        """The ticks as text, with enough digits to tell them apart and no zeros at the end."""
        span = self.ticks[-1] - self.ticks[0]
        texts = [amount(tick, min(span, abs(tick))) for tick in self.ticks]
        return [
            own.rstrip("0").rstrip(".") if "." in own and "e" not in own else own for own in texts
        ]

    def places(self, values: ArrayLike, start: float, end: float) -> list[str]:
        """Where the values lie on an axis that is drawn from `start` to `end`."""
        ends = self.ticks[0], self.ticks[-1]
        return [f"{place:.1f}" for place in np.interp(np.asarray(values), ends, (start, end))]


def chart(title: str, x: Axis, y: Axis, series: Sequence[Series], *notes: str) -> Markup:
    """A figure with a legend, whose margins fit its numbers. It skips what is not finite."""
    left = _DIGIT_WIDTH * max(map(len, y.labels())) + 10
    right = _WIDTH - _DIGIT_WIDTH * len(x.labels()[-1]) // 2 - 4
    left = max(left, _DIGIT_WIDTH * len(x.labels()[0]) // 2)
    middle = str((left + right) // 2)
    parts = [tag("text", x.name, x=middle, y=str(_HEIGHT - 5))]
    for text, down in zip(y.labels(), y.places(y.ticks, _BOTTOM, _TOP), strict=True):
        parts.append(tag("line", x1=str(left), x2=str(right), y1=down, y2=down))
        parts.append(tag("text", text, x=str(left - 6), y=down, class_="side"))
    for text, across in zip(x.labels(), x.places(x.ticks, left, right), strict=True):
        parts.append(tag("text", text, x=across, y=str(_BOTTOM + 18)))

    for own in series:
        points = np.array([own.x, own.y], float)
        xs, ys = points[:, np.isfinite(points).all(axis=0)]
        places = list(zip(x.places(xs, left, right), y.places(ys, _BOTTOM, _TOP), strict=True))
        shapes = []
        if own.style != "dots":
            shapes.append(tag("polyline", points=" ".join(map(",".join, places))))
        if own.style == "dots" or (len(places) <= _FEW_POINTS and own.style != "guide"):
            shapes += [tag("circle", cx=across, cy=down, r="2.2") for across, down in places]
        parts.append(tag("g", *shapes, class_=own.style))

    legend = tag("p", *(tag("span", own.name, class_=own.style) for own in series), class_="legend")
    description = f"{title}: {y.name} by {x.name}".capitalize()
    picture = tag(
        "svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=description
    )
    return tag("figure", tag("h3", title), legend, picture, *notes)
