"""Counts a corpus's words, and notices where lower-casing changes more than their case."""

import dataclasses
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

from bertlib.corpus import reading

_BATCH_SIZE = 8 << 20
_MAX_WORDS = 4_000_000  # beyond this the rarer half is forgotten, to bound the memory
# Shares of the characters. Losing a few accents is what an uncased Latin vocabulary is meant to do.
_HARMFUL_SHARE, _HARMFUL_LATIN_SHARE = 0.005, 0.08


@dataclasses.dataclass
class WordCounts:
    words: Counter[str] = dataclasses.field(default_factory=Counter)
    characters: int = 0
    non_ascii: Counter[str] = dataclasses.field(default_factory=Counter)  # as they were written

    def lower_casing_damage(self) -> str | None:
        """In words, what lower-casing does to this script; None if it does little harm."""
        marked = Counter({char: n for char, n in self.non_ascii.items() if _loses_a_mark(char)})
        not_latin = Counter({char: n for char, n in marked.items() if not _is_latin(char)})
        for damaged, limit in ((not_latin, _HARMFUL_SHARE), (marked, _HARMFUL_LATIN_SHARE)):
            if damaged.total() > limit * self.characters:
                [(char, _)] = damaged.most_common(1)
                rest = _without_marks(char)
                effect = f"turns {char} into {rest}" if rest else f"drops {unicodedata.name(char)}"
                share = damaged.total() / self.characters
                return f"it strips marks from {share:.1%} of the characters, and {effect}"
        return None


def count(
    paths: Sequence[str], encoding: str | None, split_words: Callable[[str], list[str]]
) -> WordCounts:
    counts = WordCounts()
    for batch in reading.in_batches(reading.read_passages(paths, encoding), _BATCH_SIZE):
        # No word reaches across a space, so what lies between two is split only once a batch.
        spans: Counter[str] = Counter()
        for passage in batch:
            spans.update(" ".join(passage.lines).split(" "))
        for span, times in spans.items():
            for word in split_words(span):
                counts.words[word] += times
            counts.characters += times * len(span)
            for char in "" if span.isascii() else span:
                counts.non_ascii[char] += times
        if len(counts.words) > _MAX_WORDS:
            counts.words = Counter(dict(counts.words.most_common(_MAX_WORDS // 2)))
    if not counts.words:
        raise reading.no_text_error(paths)
    return counts


def _without_marks(char: str) -> str:
    parts = unicodedata.normalize("NFD", char)
    return "".join(part for part in parts if unicodedata.category(part) != "Mn")


def _loses_a_mark(char: str) -> bool:
    is_emoji_style = unicodedata.name(char, "").startswith("VARIATION SELECTOR")
    return _without_marks(char) != unicodedata.normalize("NFD", char) and not is_emoji_style


def _is_latin(char: str) -> bool:
    is_loose_accent = "\u0300" <= char <= "\u036f"
    return is_loose_accent or unicodedata.name(char, "").startswith("LATIN")
