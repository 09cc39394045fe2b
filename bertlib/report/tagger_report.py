"""The report.html of a tagger, whose answers are entities."""

import collections
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bertlib.data.table import counted
from bertlib.evaluation import label_noise, metrics
from bertlib.evaluation.entities import Entity, Scheme
from bertlib.evaluation.metrics import ClassCounts
from bertlib.report import error_lists, markup, summaries
from bertlib.report.error_lists import Error, Wording
from bertlib.report.markup import Markup, joined, tag
from bertlib.tasks.tagging import splits
from bertlib.tasks.tagging.reading import Sentence, TaggedFile

_CONTEXT = 150  # characters on either side of an entity

_WORDING = Wording(
    text="Sentence",
    examples="Entities",
    extra="Spurious",
    order="Entities that overlap count as one error. The most confident come first.",
    pairs="The same words were predicted as another kind of entity.",
    suspects="The model is sure of these entities. One that it overlooks is never listed here.",
    full_list="eval_predictions.conll has every word.",
)
_CONFIDENCE = "An entity's confidence is the mean probability of its words' predicted tags."


class _Compared(NamedTuple):
    """A sentence beside what the model makes of it."""

    sentence: Sentence
    actual: set[Entity]
    predicted: set[Entity]
    agrees: np.ndarray  # [words]
    probabilities: np.ndarray  # [words], of the predicted tags


def write(
    path: str,
    model_folder: str,
    file: TaggedFile,
    tags: Sequence[Sequence[str]],
    probabilities: np.ndarray,
    labels: Sequence[str],
) -> None:
    """Writes the page that compares each sentence's predicted `tags` with those of the file.

    `probabilities` are those of the predicted tags, through all sentences.
    """
    scheme = Scheme(labels)
    compared = list(_compare(file, tags, probabilities, scheme))
    actual = collections.Counter(entity.kind for own in compared for entity in own.actual)
    found = [(own, entity) for own in compared for entity in sorted(own.predicted)]
    predicted = collections.Counter(entity.kind for _, entity in found)
    correct = collections.Counter(entity.kind for own, entity in found if entity in own.actual)
    kinds = sorted(actual | predicted)
    tallies = [[counter[kind] for kind in kinds] for counter in (actual, predicted, correct)]
    counts = ClassCounts(*np.array(tallies, int))

    confidences = np.array([own.probabilities[one.start : one.end].mean() for own, one in found])
    is_right = np.array([entity in own.actual for own, entity in found], bool)
    reliability = Markup()
    if found:
        reliability = summaries.calibration(metrics.Reliability.of_claims(confidences, is_right))

    lengths = np.array([len(own.agrees) for own in compared])
    is_whole = np.array([own.actual == own.predicted for own in compared])
    headings = "Words", "Sentences", "Accuracy"
    explanation = "A sentence is right only if all of its entities are."
    sections = [
        _scores(file, compared, scheme, splits.are_numbers(labels)),
        summaries.thresholds(confidences, is_right, _CONFIDENCE, reliability, actual.total()),
        error_lists.classes_and_errors(kinds, counts, _errors(compared, kinds, counts), _WORDING),
        summaries.causes(
            summaries.by_length(lengths, is_whole, headings, explanation),
            summaries.training_curves(model_folder),
        ),
    ]
    size = counted(len(compared), "sentence")
    summaries.write_page(path, model_folder, size, sections)


def _compare(
    file: TaggedFile, tags: Sequence[Sequence[str]], probabilities: np.ndarray, scheme: Scheme
) -> Iterator[_Compared]:
    start = 0
    for sentence, own in zip(file.sentences, tags, strict=True):
        actual = set(scheme.entities(sentence.tags))
        agrees = np.array([a == b for a, b in zip(sentence.tags, own, strict=True)], bool)
        end = start + len(own)
        yield _Compared(
            sentence, actual, set(scheme.entities(own)), agrees, probabilities[start:end]
        )
        start = end


def _tallies(compared: Sequence[_Compared]) -> np.ndarray:
    """[sentences, 5]: the actual, predicted and correct entities, the words and the right words."""
    return np.array(
        [
            [len(actual), len(predicted), len(actual & predicted), len(agrees), agrees.sum()]
            for _, actual, predicted, agrees, _ in compared
        ]
    )


def _figures(tallies: np.ndarray) -> dict[str, float]:
    actual, predicted, correct, words, right_words = tallies.sum(axis=0)
    counts = ClassCounts(actual, predicted, correct)
    return {
        "eval_f1": float(counts.f1),
        "eval_precision": float(counts.precision),
        "eval_recall": float(counts.recall),
        "eval_accuracy": right_words / max(words, 1),
    }


def _scores(
    file: TaggedFile, compared: Sequence[_Compared], scheme: Scheme, by_words_only: bool
) -> Markup:
    tallies = _tallies(compared)

    def figures(rows: np.ndarray) -> dict[str, float]:
        own = _figures(tallies[rows])
        return {"eval_accuracy": own["eval_accuracy"]} if by_words_only else own

    all_tags = collections.Counter(own for sentence in file.sentences for own in sentence.tags)
    commonest = max(all_tags, key=all_tags.__getitem__)
    constant = [[commonest] * len(sentence.tags) for sentence in file.sentences]
    baseline = summaries.Baseline(
        joined("to give every word the commonest tag, ", tag("i", markup.label(commonest))),
        _figures(_tallies(list(_compare(file, constant, np.ones(all_tags.total()), scheme)))),
    )
    meanings = {"eval_accuracy": "The share of words with the right tag"}
    rule = tag("p", "An entity is right only if its kind and both of its ends are.")
    return summaries.scores(figures, len(tallies), baseline, meanings, rule)


def _suspicions(compared: Sequence[_Compared]) -> np.ndarray:
    """Each word's suspicion. Only words that the model puts in an entity are judged.

    A model is as sure of O for a name that it does not know as for any other word.
    """
    agrees = np.concatenate([own.agrees for own in compared])
    probabilities = np.concatenate([own.probabilities for own in compared])
    is_judged = np.zeros(len(agrees), bool)
    start = 0
    for own in compared:
        for entity in own.predicted:
            is_judged[start + entity.start : start + entity.end] = True
        start += len(own.agrees)
    return label_noise.of_answers(probabilities, ~agrees, is_judged)


def _errors(
    compared: Sequence[_Compared], kinds: Sequence[str], counts: ClassCounts
) -> list[Error]:
    numbers = {kind: number for number, kind in enumerate(kinds)}
    learned = set(itertools.compress(kinds, label_noise.is_learned(counts)))
    ends = np.cumsum([len(own.agrees) for own in compared])
    errors = []
    for own, suspicions in zip(compared, np.split(_suspicions(compared), ends[:-1]), strict=True):
        words = own.sentence.words
        for group in _overlapping(own.actual ^ own.predicted):
            start = group[0].start
            end = max(entity.end for entity in group)
            missed = [entity for entity in group if entity in own.actual]
            spurious = [entity for entity in group if entity in own.predicted]
            is_judged = all(entity.kind in learned for entity in missed)
            pairs = [
                (numbers[wanted.kind], numbers[given.kind])
                for wanted, given in itertools.product(missed, spurious)
                if (wanted.start, wanted.end) == (given.start, given.end)
            ]
            error = Error(
                [_in_context(words, start, end)],
                os.path.basename(own.sentence.place(start)),
                _entities("missed", missed, words),
                _entities("spurious", spurious, words),
                own.probabilities[start:end].mean(),
                suspicions[start:end].max() if is_judged else 0,
                classes=sorted({numbers[entity.kind] for entity in group}),
                pairs=pairs,
            )
            errors.append(error)
    return errors


def _overlapping(entities: set[Entity]) -> list[list[Entity]]:
    """The entities from left to right, in groups that share words."""
    groups: list[list[Entity]] = []
    end = 0
    for entity in sorted(entities, key=lambda entity: (entity.start, entity.kind)):
        if entity.start >= end:
            groups.append([])
        groups[-1].append(entity)
        end = max(end, entity.end)
    return groups


def _in_context(words: Sequence[str], start: int, end: int) -> Markup:
    before = " ".join(words[max(start - _CONTEXT, 0) : start])
    after = " ".join(words[end : end + _CONTEXT])
    if len(before) > _CONTEXT:
        before = f"…{before[-_CONTEXT:]}"
    if len(after) > _CONTEXT:
        after = f"{after[:_CONTEXT]}…"
    return joined(
        before, " ", tag("mark", markup.short_label(" ".join(words[start:end]))), " ", after
    )


def _entities(fault: str, entities: Sequence[Entity], words: Sequence[str]) -> Markup:
    lines = []
    for kind, start, end in entities:
        own_words = tag("small", markup.label(" ".join(words[start:end])))
        lines.append(markup.marked(fault, markup.label(kind), own_words))
    return markup.stacked(lines, "no entity")
