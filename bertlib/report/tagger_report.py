"""A tagger's report.html."""

import os
from collections.abc import Iterator, Sequence

import numpy as np

from bertlib.evaluation import metrics
from bertlib.evaluation.entities import Entity, Scheme
from bertlib.evaluation.metrics import ClassCounts
from bertlib.report import pages
from bertlib.report.pages import Line
from bertlib.tasks.tagging.reading import TaggedFile

_CONTEXT = 25  # words on either side of an entity

Entities = list[set[Entity]]  # of each sentence


def write(
    path: str, model_folder: str, file: TaggedFile, tags: Sequence[Sequence[str]], scheme: Scheme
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
        pages.scores(figures(np.arange(count)), intervals, f"{count:,} sentences"),
        pages.by_length(lengths, is_right, "Words", "Accuracy", "Of whole sentences."),
        pages.training_curve(model_folder),
        pages.by_class(kinds, by_kind, "Entities"),
        pages.confusions(kinds, confused, "The same words, as another kind."),
    ]
    for name, other, sides in (
        ("missed", "Predicted there", (actual, predicted)),
        ("spurious", "Actually there", (predicted, actual)),
    ):
        lines = pages.foremost(_unmatched(file, kinds, *sides))
        body = pages.table(["Sentence", "Kind", other, "Place"], lines)
        note = "The first in the file. eval_predictions.conll has every word."
        sections.append(pages.section(name, f"{name.title()} entities", note, body, "whole"))
    pages.write_report(path, os.path.basename(model_folder), kinds, sections)


def _unmatched(
    file: TaggedFile, kinds: list[str], entities: Entities, others: Entities
) -> Iterator[Line]:
    for sentence, own, theirs in zip(file.sentences, entities, others, strict=True):
        words = sentence.words
        for kind, start, end in sorted(own - theirs, key=lambda entity: entity.start):
            around = words[max(start - _CONTEXT, 0) : start], words[start:end]
            text = pages.marked(*map(" ".join, (*around, words[end : end + _CONTEXT])))
            instead = (
                f"{other.kind}: {' '.join(words[other.start : other.end])}"
                for other in sorted(theirs)
                if other.start < end and start < other.end
            )
            place = os.path.basename(file.table.place(sentence.numbers[start]))
            yield Line([text, kind, "; ".join(instead), place], [kinds.index(kind)])
