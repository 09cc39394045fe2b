"""Entities in a sentence's tags, and how well two taggings agree on them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from bertlib import console
from bertlib.evaluation.metrics import ClassCounts

OUTSIDE = "O"
# Begin, Inside, End and Single; Middle, Last and Unit are other schemes' words for the last three.
_PREFIXED = re.compile(r"([BIESMLU])(?:[-_](.+))?")
_SUFFIXED = re.compile(r"(.+)[-_]([BIESMLU])")
_OPENING = ("B", "S", "U")
_CLOSING = ("E", "L", "S", "U")


class Entity(NamedTuple):
    kind: str
    start: int  # it covers words[start:end]
    end: int


def is_marked(tag: str) -> bool:
    return bool(_PREFIXED.fullmatch(tag) or _SUFFIXED.fullmatch(tag))


def usual_spelling(tag: str) -> str:
    """O for 0, and B-PER for PER-B, PER.b or b-PER. The other tags show if that is meant."""
    if tag in ("0", "o"):
        return OUTSIDE
    if not is_marked(tag):
        tag = re.sub(r"(?i)(?<=^[biesmlu])[.:/](?=..)|(?<=..)[.:/](?=[biesmlu]$)", "-", tag)
    if not _PREFIXED.fullmatch(tag) and (match := _SUFFIXED.fullmatch(tag[:-1] + tag[-1:].upper())):
        return f"{match[2]}-{match[1]}"
    return tag[0].upper() + tag[1:] if re.match("[biesmlu][-_].", tag) else tag


def usual_spellings(labels: Iterable[str]) -> dict[str, str]:
    """Each label in its usual spelling if the labels as a whole call for that, or else as it is."""
    spellings = {label: label for label in labels}
    others = spellings.keys() - {OUTSIDE, "0", "o"}
    changed = {label: usual for label in others if (usual := usual_spelling(label)) != label}
    if 2 * len(changed) > len(others) and any(tag[0] in "BI" for tag in changed.values()):
        spellings |= changed
    # Beside other numbers or single letters, 0 and o are classes like the rest.
    if others and not any(re.fullmatch(r"-?[\d.]+", label) for label in others):
        outside = ["0"] if any(len(label) == 1 and label.islower() for label in others) else "0o"
        spellings |= {label: OUTSIDE for label in outside if label in spellings}
    return spellings


class Scheme:
    """How a set of labels marks entities.

    BIO, IOB1 and BIOES need not be told apart: an entity begins wherever the word before cannot
    be part of it. Plain tags beside O form runs, and plain tags without O stand each for itself.
    """

    def __init__(self, labels: Iterable[str]) -> None:
        self._usual = usual_spellings(labels)
        labels = set(self._usual.values())
        self._has_prefixes = {"B", "I"} <= labels or any(
            _PREFIXED.fullmatch(label) and label[0] in "BIS" and len(label) > 1 for label in labels
        )
        self._plain_prefix = "I" if OUTSIDE in labels else "S"
        self._parts = {self.split(label) for label in labels - {OUTSIDE}}

    def lacks_prefix(self, tag: str) -> bool:
        tag = self._usual.get(tag, tag)
        return self._has_prefixes and tag != OUTSIDE and not _PREFIXED.fullmatch(tag)

    def split(self, tag: str) -> tuple[str, str]:
        """A tag's prefix, and its kind of entity."""
        if self._has_prefixes and (match := _PREFIXED.fullmatch(tag)):
            return match[1], match[2] or "entity"
        return self._plain_prefix, tag

    def may_follow(self, before: str | None, after: str | None) -> bool:
        """None is a sentence's edge. Only a kind that has a B- or an E- tag needs one."""
        (last, last_kind), (prefix, kind) = (
            self.split(self._usual[tag]) if tag and self._usual[tag] != OUTSIDE else ("S", "")
            for tag in (before, after)
        )
        is_open = last not in _CLOSING
        if is_open and kind == last_kind and prefix not in _OPENING:
            return True
        lacks_end = is_open and bool({("E", last_kind), ("L", last_kind)} & self._parts)
        return not lacks_end and (prefix in _OPENING or ("B", kind) not in self._parts)

    def entities(self, tags: Sequence[str]) -> list[Entity]:
        found: list[Entity] = []
        open_kind = None
        for index, tag in enumerate(map(self._usual.get, tags, tags)):
            if tag == OUTSIDE:
                open_kind = None
                continue
            prefix, kind = self.split(tag)
            goes_on = kind == open_kind and prefix not in _OPENING
            start = found.pop().start if goes_on else index
            found.append(Entity(kind, start, index + 1))
            open_kind = None if prefix in _CLOSING else kind
        return found


def evaluate(
    scheme: Scheme, actual: Sequence[Sequence[str]], predicted: Sequence[Sequence[str]]
) -> tuple[dict[str, float], str]:
    """The figures for eval_results.txt, and a table of them by kind.

    An entity is correct only if its kind, its first word and its last word all are.
    """
    counters: list[Counter[str]] = [Counter(), Counter(), Counter()]
    agreements: list[bool] = []
    for actual_tags, predicted_tags in zip(actual, predicted, strict=True):
        wanted = set(scheme.entities(actual_tags))
        given = set(scheme.entities(predicted_tags))
        for counter, group in zip(counters, (wanted, given, wanted & given), strict=True):
            counter.update(entity.kind for entity in group)
        agreements += (a == b for a, b in zip(actual_tags, predicted_tags, strict=True))

    kinds = sorted(counters[0] | counters[1])
    counts = ClassCounts(
        *(np.array([*(counter[kind] for kind in kinds), counter.total()]) for counter in counters)
    )
    ratios = {"precision": counts.precision, "recall": counts.recall, "f1": counts.f1}
    table = [["kind", *ratios, "entities"]] + [
        [kind, *(f"{values[row]:.4f}" for values in ratios.values()), str(counts.actual[row])]
        for row, kind in enumerate([*kinds, "(all)"])
    ]
    results = {f"eval_{name}": float(values[-1]) for name, values in ratios.items()}
    return results | {"eval_accuracy": float(np.mean(agreements))}, console.aligned(table)
