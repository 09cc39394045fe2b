"""The parts of a report that list classes, confused pairs, suspect labels and errors.

Each row of a list has keys: "3" for a class and "3-7" for a pair. report.js shows the rows that
have the chosen key. A list knows its true count for each key, even where the page holds fewer.
"""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bertlib.evaluation.metrics import ClassCounts
from bertlib.report import markup
from bertlib.report.markup import Markup, for_script, joined, note, ratio, section, tag

_FIRST_ROWS = 20
_FIRST_CLASSES = 12
_FIRST_PAIRS = 8
_OVERALL_TURNS = 50  # in a list without room, each turn also takes so many of its first rows

# What the lists may add to the page.
_PAIR_BYTES = 1_000_000
_SUSPECT_BYTES = 2_000_000
_FAILURE_BYTES = 6_000_000
_BYTES_A_CHARACTER = 8  # of a list's bytes, for each character that its texts may unfold to

Pair = tuple[int, int]  # an actual class, and the one that was predicted in its place


class Error(NamedTuple):
    """An answer that differs from its label."""

    texts: Sequence[str]
    place: str
    actual: str
    predicted: str
    size: float  # the confidence, or a regression's distance
    suspicion: float  # above 0 if the label is a suspect
    classes: Sequence[int] = ()  # that were missed or wrongly given
    pairs: Sequence[Pair] = ()


class Wording(NamedTuple):
    """How the lists speak of a task. The defaults are a classifier's."""

    text: str = "Text"
    size: str = "Confidence"
    written_size: Callable[[float], str] = ratio
    examples: str = "Rows"
    extra: str = "Extra"
    order: str = "The most confident come first."
    pairs: str = "Classes that are often taken for each other may be one, or need more examples."
    suspects: str = "The model is sure of another answer here."
    full_list: str = "eval_predictions.tsv has every row."


def classes_and_errors(
    names: Sequence[str], counts: ClassCounts, errors: Sequence[Error], wording: Wording
) -> Markup:
    """Each class's scores, and the lists that follow the choice of a class or a pair."""
    pairs = collections.Counter(pair for error in errors for pair in error.pairs).most_common()
    labels = list(map(markup.label, names))
    options = [tag("option", "all classes", value="all")]
    options += [
        tag("option", markup.short_label(name), value=str(at)) for at, name in enumerate(names)
    ]
    chooser = tag(
        "div",
        tag("label", "Show", for_="filter"),
        tag("select", *options, id="filter", autocomplete="off"),
        tag("button", "Clear", id="clear", hidden=True),
        class_="chooser",
    )
    chosen = tag("div", id="chosen", role="status")
    lists = _confusions(labels, pairs, wording), suspects_and_failures(errors, wording)
    return joined(
        _classes(labels, counts, pairs, wording), tag("div", chooser, chosen, *lists, id="choice")
    )


def suspects_and_failures(errors: Sequence[Error], wording: Wording) -> Markup:
    """Two lists: the errors whose labels are suspects, and the rest."""
    question = "Where does the model itself fail?"
    if not errors:
        return section("errors", question, tag("p", "It agrees with every label."))
    suspects = [error for error in errors if error.suspicion > 0]
    failures = [error for error in errors if not error.suspicion > 0]
    suspects.sort(key=lambda error: -error.suspicion)
    failures.sort(key=lambda error: -error.size)
    finding = (
        f"{wording.suspects} The likeliest come first. Read each before you correct it, since the "
        "model can be wrong."
    )
    if not suspects:
        finding = "No error stands out. Any wrong labels are likeliest among the first ones below."
    return joined(
        section(
            "suspects",
            "Which labels may be wrong?",
            note(finding),
            _error_list(suspects, wording, _SUSPECT_BYTES),
        ),
        section(
            "errors",
            question,
            note(
                f"These are the other errors, though a wrong label can hide here. {wording.order}"
            ),
            _error_list(failures, wording, _FAILURE_BYTES),
        ),
    )


def _link(key: str, text: str) -> Markup:
    return tag("a", text, href="#choice", data_key=key)


def _pair_key(pair: Pair) -> str:
    return f"{pair[0]}-{pair[1]}"


def _classes(
    labels: Sequence[Markup],
    counts: ClassCounts,
    pairs: Sequence[tuple[Pair, int]],
    wording: Wording,
) -> Markup:
    taken_for: dict[int, Markup] = {}
    for (actual, predicted), times in pairs:
        if actual not in taken_for:
            text = joined(labels[predicted], f" ({times:,})")
            taken_for[actual] = _link(_pair_key((actual, predicted)), text)

    ratios = np.stack([counts.f1, counts.precision, counts.recall], axis=1)
    divisors = np.stack([counts.actual + counts.predicted, counts.predicted, counts.actual], axis=1)
    ratios[divisors == 0] = np.nan
    missed = counts.actual - counts.correct
    tallies = np.stack([counts.actual, missed, counts.predicted - counts.correct], axis=1)
    weakest_first = np.argsort(np.where(counts.actual, counts.f1, np.inf), kind="stable")
    rows = []
    for rank, at in enumerate(weakest_first.tolist()):
        numbers = [*map(ratio, ratios[at]), *(f"{tally:,}" for tally in tallies[at])]
        cells = [_link(str(at), labels[at]), *numbers, taken_for.get(at, "")]
        rows.append(markup.row(cells, hidden=rank >= _FIRST_CLASSES))
    headings = ["Class", "F1", "Precision", "Recall", wording.examples, "Missed", wording.extra]
    listed = markup.table("classes wide", [*headings, "Most often taken for"], rows)
    explanation = note(
        "The weakest come first. Missed counts where a class belongs and was not predicted, and "
        f"{wording.extra} the reverse. Choose a class to see its errors."
    )
    folded = _folded_list(listed, _FIRST_CLASSES, {"all": len(rows)}, len(rows))
    return section("classes", "Which classes are weak?", explanation, folded)


def _confusions(
    labels: Sequence[Markup], pairs: Sequence[tuple[Pair, int]], wording: Wording
) -> Markup:
    def cells(number: int) -> list[str]:
        (actual, predicted), times = pairs[number]
        link = _link(_pair_key((actual, predicted)), f"{times:,}")
        return [labels[actual], labels[predicted], link]

    keys = [_Keys(pair, [pair]) for pair, _ in pairs]
    rows = _held_rows(keys, cells, _FIRST_PAIRS, _PAIR_BYTES)
    listed = markup.table("pairs", ["Actual", "Predicted", "Times"], rows)
    folded = _folded_list(listed, _FIRST_PAIRS, _totals(keys), len(rows), wording.full_list)
    explanation = note(f"{wording.pairs} Choose a pair to see its errors.")
    return section("confusions", "Which classes does it confuse?", explanation, folded)


def _error_list(errors: Sequence[Error], wording: Wording, most_bytes: int) -> Markup:
    text_count = max(sum(len(error.texts) for error in errors), _FIRST_ROWS)
    room = most_bytes // _BYTES_A_CHARACTER // text_count

    def cells(number: int) -> list[str]:
        error = errors[number]
        texts = [markup.passage(text, room) for text in error.texts]
        place = tag("small", markup.label(error.place))
        size = wording.written_size(error.size)
        return [joined(*texts, place), error.actual, error.predicted, size]

    keys = [_Keys(error.classes, error.pairs) for error in errors]
    rows = _held_rows(keys, cells, _FIRST_ROWS, most_bytes)
    listed = markup.table("errors wide", [wording.text, "Actual", "Predicted", wording.size], rows)
    return _folded_list(listed, _FIRST_ROWS, _totals(keys), len(rows), wording.full_list)


class _Keys(NamedTuple):
    """The choices under which a row is shown."""

    classes: Sequence[int]
    pairs: Sequence[Pair]

    def names(self) -> list[str]:
        return [*map(str, self.classes), *map(_pair_key, dict.fromkeys(self.pairs))]


def _totals(keys: Sequence[_Keys]) -> dict[str, int]:
    counts = collections.Counter(name for own in keys for name in own.names())
    return {"all": len(keys), **counts}


def _held_rows(
    keys: Sequence[_Keys], cells: Callable[[int], Sequence[str]], first: int, most_bytes: int
) -> list[Markup]:
    """The rows that fit, in their order. The classes take turns, so that none is crowded out."""
    seen = collections.Counter[int]()
    turns = []
    for number, own in enumerate(keys):
        turns.append(min([number // _OVERALL_TURNS, *(seen[at] for at in own.classes)]))
        seen.update(own.classes)
    held = {}
    for number in np.argsort(turns, kind="stable").tolist():
        names = " ".join(keys[number].names())
        row = markup.row(cells(number), data_keys=names, hidden=number >= first)
        most_bytes -= len(row.encode(errors="replace"))
        if most_bytes < 0:
            break
        held[number] = row
    return [held[number] for number in sorted(held)]


def _folded_list(
    listed: Markup, first: int, totals: dict[str, int], held: int, full_list: str = ""
) -> Markup:
    """A table that shows its `first` rows, and says of how many. report.js takes it from there."""
    total = totals["all"]
    if not total:
        return tag("p", "None.", class_="count")
    count = tag("span", f"Showing {min(first, total):,} of {total:,}.")
    limit = joined(" The page has room for ", tag("b", f"{held:,}"), f" of them. {full_list}")
    return tag(
        "div",
        tag("p", count, tag("span", limit, hidden=held == total), class_="count", role="status"),
        listed,
        tag("button", hidden=True),
        for_script({"first": first, "totals": totals}),
        class_="list",
    )
