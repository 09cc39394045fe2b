"""A tagger's files, encoded, and what was understood of them."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from bertlib import console
from bertlib.evaluation.entities import Scheme
from bertlib.tasks import overview
from bertlib.tasks.tagging import tag_labels
from bertlib.tasks.tagging.reading import TaggedFile
from bertlib.tasks.tagging.word_windows import NO_LABEL, WordWindows
from bertlib.tokenizer.interface import Tokenizer


class Split(NamedTuple):
    file: TaggedFile
    windows: WordWindows
    has_tags: bool


def encode(
    file: TaggedFile, needs_tags: bool, labels: Sequence[str], tokenizer: Tokenizer, length: int
) -> Split:
    tag_labels.respell(file, labels)
    has_tags = needs_tags or tag_labels.can_be_scored(file, labels)
    if has_tags:
        tag_labels.check_for_scoring(file, labels)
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
        place = file.table.place(longest.numbers[0])
        overview.check_length(len(longest.words), place, "sentence", remedy)
    return Split(file, windows, has_tags)


def show(train: Split, dev: Split | None, labels: Sequence[str], tokenizer: Tokenizer) -> None:
    (file, windows, _), columns = train, train.file.columns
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
