"""Which tags a tagger has, and whether a file's tags are those."""

from collections.abc import Sequence

from bertlib import console
from bertlib.errors import UserError, listed, quoted
from bertlib.evaluation.entities import OUTSIDE, Scheme, usual_spelling, usual_spellings
from bertlib.tables.labelled_text import is_number
from bertlib.tasks.tagging.reading import TaggedFile

MOST_TAGS, MOST_TAGS_OF_CRF = 5000, 300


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
    if all(map(is_number, places)):
        console.warn(
            f"{train.path}: the tags are numbers, which do not show where entities begin and end. "
            "So each word counts as an entity, and F1 equals accuracy. To score entities, write "
            "the tags' names, such as O and B-PER."
        )
    if set(places) == set(stored) or (is_continued and set(places) < set(stored)):
        return tuple(stored)
    if len(places) < 2:
        raise UserError(
            f"{train.path} has only the tag {listed(list(places))}, so there is nothing to learn. "
            "Check the file, and that --tag_column is the column of tags."
        )
    return tuple(sorted(places, key=lambda tag: (tag != OUTSIDE, tag)))


def prepare_for_crf(train: TaggedFile, labels: Sequence[str]) -> None:
    """A CRF opens an entity only with B-, so it must not be taught IOB1's I-."""
    if len(labels) > MOST_TAGS_OF_CRF:
        raise UserError(
            f"{train.path} has {len(labels):,} tags, and --crf takes at most {MOST_TAGS_OF_CRF}. "
            "Leave it out."
        )
    scheme, usual, changed = Scheme(labels), usual_spellings(labels), 0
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
