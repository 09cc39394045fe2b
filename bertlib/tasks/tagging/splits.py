"""A tagger's labels, held-out sentences and encoded files, and what was understood of them."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from bertlib import console
from bertlib.data import row_choice
from bertlib.data.labelled_text import is_number
from bertlib.errors import UserError, listed, quoted
from bertlib.evaluation.entities import OUTSIDE, Scheme, usual_spelling, usual_spellings
from bertlib.tasks import overview
from bertlib.tasks.tagging.reading import TaggedFile
from bertlib.tasks.tagging.word_windows import NO_LABEL, WordWindows
from bertlib.tokenizer.interface import Tokenizer

MOST_TAGS = 5000
MOST_TAGS_OF_CRF = 300


def are_numbers(tags: Iterable[str]) -> bool:
    """Such tags do not show where entities begin and end."""
    return all(map(is_number, tags))


def respell(file: TaggedFile, labels: Sequence[str] = ()) -> None:
    """Spells the file's tags as the model's `labels` do, or else in the usual way."""
    usual = usual_spellings(file.tag_places())
    known = {spelling: label for label, spelling in usual_spellings(labels).items()}
    # A few tags alone may not show their scheme, but the model's do.
    spellings = {
        tag: tag if tag in labels else known.get(usual_spelling(tag), usual[tag]) for tag in usual
    }
    if changed := [tag for tag in spellings if spellings[tag] != tag]:
        examples = ", ".join(f"{quoted(tag)} as {quoted(spellings[tag])}" for tag in changed[:3])
        console.say(f"{file.path}: tags are read in another spelling, such as {examples}.")
        for sentence in file.sentences:
            sentence.tags[:] = map(spellings.__getitem__, sentence.tags)


def for_training(
    train: TaggedFile, stored: Sequence[str], is_continued: bool, is_case_sensitive: bool
) -> tuple[str, ...]:
    """The file's tags, in the order of the stored head if that head can go on with them."""
    respell(train, stored if is_continued else ())
    places = train.tag_places()
    if len(places) > MOST_TAGS:
        raise UserError(
            f"{train.path} has {len(places):,} different tags, beyond the limit of {MOST_TAGS:,}. "
            "Check that --tag_column is the column of tags."
        )
    spellings: dict[str, str] = {}
    scheme = Scheme(places)
    for tag, place in places.items():
        first = spellings.setdefault(tag.casefold(), tag)
        if first != tag and not is_case_sensitive:
            raise UserError(
                f"{place}: the tag {quoted(tag)} differs only in case from {quoted(first)} "
                f"({places[first]}). Spell them alike, or give --case_sensitive_tags."
            )
    if odd := [tag for tag in places if scheme.lacks_prefix(tag)]:
        console.warn(
            f"{places[odd[0]]}: unlike the other tags, {listed(odd)} begin(s) with no B- or I-, "
            f"and will count as entities. A word outside any entity has the letter {OUTSIDE}."
        )
    if are_numbers(places):
        console.warn(
            f"{train.path}: the tags are numbers, which do not show where entities begin and end. "
            "So each word counts as an entity, and only accuracy is reported. To score entities, "
            "write the tags' names, such as O and B-PER."
        )
    if set(places) == set(stored) or (is_continued and set(places) < set(stored)):
        return tuple(stored)
    if len(places) < 2:
        raise UserError(
            f"{train.path} has only the tag {listed(list(places))}, so there is nothing to learn. "
            "Check the file, and that --tag_column is the column of tags."
        )
    return tuple(sorted(places, key=lambda tag: (tag != OUTSIDE, tag)))


class HeldOut(NamedTuple):
    train: TaggedFile
    dev: TaggedFile | None
    record: dict[str, Any]  # for a later command's `stored`
    choice: str  # what was chosen and why; empty if a flag or the record had settled it


def hold_out(
    file: TaggedFile,
    stored: dict[str, Any] | None,
    seed: int,
    fraction: float | None,
    needs_dev: bool,
) -> HeldOut:
    """Parts a training file, with each kind of entity in proportion and copies on one side.

    Args:
        file: Its labels should be taken before, since a rare tag may be held out.
        stored: The `record` of the training that is continued or scored, whose split then holds.
        seed: Draws the sentences.
        fraction: The share to hold out. None leaves it to `row_choice.automatic_share`.
        needs_dev: Whether even a small file must give up sentences to evaluate on.
    """
    row_choice.require_share(fraction)
    if stored is not None:
        earlier = stored.get("eval_fraction", 0)
        row_choice.require_unseen(fraction or 0, earlier)
        fraction = earlier if fraction is None else fraction
    split, choice = None, ""
    if fraction is None:
        split, choice = row_choice.automatic_split(_examples(file), seed, needs_dev)
    elif fraction:
        split = row_choice.split(_examples(file), fraction, stored or {}, file.path, seed=seed)
    if not split:
        return HeldOut(file, None, {"eval_fraction": 0}, choice)

    def part(is_chosen: Iterable[bool]) -> TaggedFile:
        sentences = list(itertools.compress(file.sentences, is_chosen))
        return dataclasses.replace(file, sentences=sentences, is_whole=False)

    return HeldOut(part(~split.is_held_out), part(split.is_held_out), split.record, choice)


def warn_of_copies(train: TaggedFile, dev: TaggedFile) -> None:
    row_choice.warn_of_copies(_examples(train), _examples(dev), dev.path)


def _examples(file: TaggedFile) -> list[row_choice.Example]:
    """Each sentence's text, and its kinds of entities as its labels."""
    scheme = Scheme(file.tag_places())
    examples: list[row_choice.Example] = []
    for sentence in file.sentences:
        kinds = {entity.kind for entity in scheme.entities(sentence.tags)}
        examples.append(([" ".join(sentence.words)], tuple(sorted(kinds))))
    return examples


def prepare_for_crf(train: TaggedFile, labels: Sequence[str]) -> None:
    """A CRF opens an entity only with B-, so it must not be taught IOB1's I-."""
    if len(labels) > MOST_TAGS_OF_CRF:
        raise UserError(
            f"{train.path} has {len(labels):,} tags, and --crf takes at most {MOST_TAGS_OF_CRF}. "
            "Leave it out."
        )
    scheme = Scheme(labels)
    usual = usual_spellings(labels)
    changed = 0
    by_parts = {scheme.split(usual[label]): label for label in labels}
    for sentence in train.sentences:
        for kind, start, _ in scheme.entities(sentence.tags):
            if sentence.tags[start] == by_parts.get(("I", kind)) and ("B", kind) in by_parts:
                sentence.tags[start], changed = by_parts["B", kind], changed + 1
    if changed:
        console.say(f"{train.path}: {changed:,} entities begin with I-, which is learned as B-.")


def can_be_scored(file: TaggedFile, labels: Sequence[str]) -> bool:
    """Whether the file's tag column holds this model's tags, and not, say, parts of speech."""
    tags = set(file.tag_places())
    informative = tags - {OUTSIDE} or tags
    return "" not in tags and not informative.isdisjoint(labels)


def check_for_scoring(file: TaggedFile, labels: Sequence[str]) -> None:
    """A rare tag may well be missing from the training file, so only some are refused."""
    places = file.tag_places()
    unknown = [tag for tag in places if tag not in labels]
    if not unknown:
        return
    finding = f"{places[unknown[0]]}: the model has the tags {listed(list(labels))}, but not"
    if not can_be_scored(file, labels):
        raise UserError(
            f"{finding} {listed(unknown)}. Check --tag_column, and that the files belong together."
        )
    console.warn(f"{finding} {listed(unknown)}. It cannot predict these, which lowers its scores.")


class Split(NamedTuple):
    file: TaggedFile
    windows: WordWindows
    has_tags: bool


def encode(
    file: TaggedFile, needs_tags: bool, labels: Sequence[str], tokenizer: Tokenizer, length: int
) -> Split:
    """A file as the model's input. Unless it `needs_tags`, it may have none of the model's."""
    respell(file, labels)
    has_tags = needs_tags or can_be_scored(file, labels)
    if has_tags:
        check_for_scoring(file, labels)
    elif file.tag_places():
        console.say(
            f"{file.path} has no column of this model's tags, and is not scored. "
            f"The words are those in column {file.columns.word}. If each line is a text, give "
            "--delimiter=none."
        )
    label_ids = {label: index for index, label in enumerate(labels)}
    ids = [label_ids.get(tag, NO_LABEL) for sentence in file.sentences for tag in sentence.tags]
    windows = WordWindows([sentence.words for sentence in file.sentences], tokenizer, length, ids)
    console.say(
        f"Read {len(file.sentences)} sentences with {windows.word_count} words from "
        f"{file.path}; {windows.long_sentences} too long for one window, and none truncated."
    )
    longest = max(file.sentences, key=lambda sentence: len(sentence.words))
    remedy = "If it is several, put a blank line after each, or add a column sentence_id."
    if longest.text is None:
        overview.check_length(len(longest.words), longest.place(), "sentence", remedy)
    return Split(file, windows, has_tags)


def show(train: Split, dev: Split | None, labels: Sequence[str], tokenizer: Tokenizer) -> None:
    """Prints what was understood of the training file, and any sign that it was misread."""
    file = train.file
    windows = train.windows
    columns = train.file.columns
    counts = Counter(tag for sentence in file.sentences for tag in sentence.tags)
    entity_counts = _entity_counts(file, labels)
    word_column = overview.columns([columns.word_name], [columns.word])
    tag_column = overview.columns([columns.tag_name], [columns.tag])
    share = windows.long_sentences / len(file.sentences)
    facts = [
        ("Rows", f"{len(file.sentences):,} sentences with {windows.word_count:,} words"),
        ("Columns", f"words from {word_column}, tags from {tag_column}"),
        ("Tags", overview.label_counts(counts)),
        ("Entities", overview.label_counts(entity_counts)),
        ("Cut", f"nothing; {share:.1%} of the sentences are read in several windows"),
    ]
    for at, (words, positions) in enumerate(windows.rows[: overview.EXAMPLE_COUNT]):
        tags = dict(zip(positions, (labels[n] for n in windows.label_ids[words]), strict=True))
        facts.append(("Example", overview.tokens(windows.sequences, at, tokenizer, tags)))
    overview.show(facts)
    overview.check_classes(counts, windows.word_count, "words", "Check --tag_column.")
    if dev:
        evaluated = _entity_counts(dev.file, labels)
        overview.check_coverage({kind: evaluated[kind] for kind in entity_counts})


def _entity_counts(file: TaggedFile, labels: Sequence[str]) -> Counter[str]:
    find = Scheme(labels).entities
    return Counter(entity.kind for sentence in file.sentences for entity in find(sentence.tags))
