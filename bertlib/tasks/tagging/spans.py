"""Entities that are given by their places in a text, as annotation tools save them."""

import ast
import bisect
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from bertlib import console
from bertlib.errors import UserError, quoted
from bertlib.evaluation.entities import OUTSIDE, Entity

WordFinder = Callable[[str], list[tuple[int, int]]]  # the start and end of each word in a text

_WRITTEN = re.compile(r"""\[\s*[\[(]\s*\d|\[?\s*\{\s*["']""")  # into one cell of a CSV file
_WRAPPERS = ("result", "value", "entities")


class _Span(NamedTuple):
    start: int
    end: int
    kind: str
    text: str | None = None  # some tools repeat it


def entity_in(text: str, words: Sequence[tuple[int, int]], entity: Entity) -> dict[str, Any]:
    start, end = words[entity.start][0], words[entity.end - 1][1]
    return {"text": text[start:end], "label": entity.kind, "start": start, "end": end}


def are_in(cells: Sequence[Any]) -> bool:
    """Whether a column has spans, and not tags. Nothing but empty lists means no entities."""
    return any(
        _WRITTEN.match(cell)
        if isinstance(cell, str)
        else isinstance(cell, dict) or any(isinstance(item, list | dict) for item in cell or ())
        for cell in cells
    ) or all(cell in ([], "[]") for cell in cells)


def _spans(value: Any) -> Iterator[_Span]:
    match value:
        case None | "":
            return
        case str() if value[0] in "[{":
            try:
                yield from _spans(json.loads(value))
            except json.JSONDecodeError:
                yield from _spans(ast.literal_eval(value))
        case [str() | int() as start, str() | int() as end, str() | int() as kind]:
            yield _Span(int(start), int(end), str(kind).strip())
        case {"start": start, "end": end} | {"start_offset": start, "end_offset": end}:
            kinds = next(filter(None, map(value.get, ("label", "labels", "type", "entity", "tag"))))
            for kind in kinds if isinstance(kinds, list) else [kinds]:
                yield _Span(int(start), int(end), str(kind).strip(), value.get("text"))
        case {"type": "relation" | "choices" | "textarea" | "rating"}:
            return  # Label Studio keeps its other results among the spans
        case dict():
            yield from _spans(value[next(filter(value.__contains__, _WRAPPERS))])
        case list() | tuple():
            for item in value:
                yield from _spans(item)
        case _:
            raise ValueError(value)


class Tagger:
    """Turns spans into a tag for each word, and keeps count of those that do not fit."""

    def __init__(self) -> None:
        self._faults: dict[str, list[str]] = {}

    def tags(self, text: str, words: list[tuple[int, int]], cell: Any, place: str) -> list[str]:
        try:
            spans = sorted(set(_spans(cell)), key=lambda span: (span.start - span.end, span[:3]))
        except (ValueError, TypeError, SyntaxError, RuntimeError) as error:
            raise UserError(
                f"{place}: {quoted(str(cell))} holds no spans that can be read. Write them like "
                '[[0, 3, "PER"]], or as objects with start, end and label.'
            ) from error
        if cell is None:
            self._note("row(s) have no annotation, and are read as having no entities", place)
        starts, ends = [start for start, _ in words], [end for _, end in words]
        tags = [OUTSIDE] * len(words)
        for start, end, kind, repeated in spans:
            if not 0 <= start < end <= len(text):
                raise UserError(
                    f"{place}: the span from {start} to {end} is not within the text's "
                    f"{len(text)} characters. Count characters from 0, and leave out the end."
                )
            covered = text[start:end]
            example = f"{place}, {quoted(covered)}"
            first, after = bisect.bisect_right(ends, start), bisect.bisect_left(starts, end)
            if isinstance(repeated, str) and repeated.split() != covered.split():
                self._note("span(s) cover other characters than their own text", example)
            if first >= after or set(tags[first:after]) != {OUTSIDE}:
                self._note(
                    "span(s) overlap a longer one or hold no word, and are left out", example
                )
                continue
            if starts[first] < start or ends[after - 1] > end:
                self._note("span(s) do not fall on token edges, and are widened to them", example)
            tags[first:after] = [f"B-{kind}", *[f"I-{kind}"] * (after - first - 1)]
        return tags

    def _note(self, fault: str, example: str) -> None:
        self._faults.setdefault(fault, []).append(example)

    def report(self) -> None:
        for fault, examples in self._faults.items():
            console.warn(f"{len(examples):,} {fault}: {'; '.join(examples[:3])}.")
