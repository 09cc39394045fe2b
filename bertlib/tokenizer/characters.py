"""What BERT's tokenizer does to each character, and which characters a token came from."""

import functools
import itertools
import re
import string
import unicodedata
from collections.abc import Callable, Container, Iterable, Iterator
from typing import TYPE_CHECKING

from bertlib.errors import UserError

if TYPE_CHECKING:
    from tokenization import FullTokenizer

Located = tuple[list[str], list[int], list[int]]  # token i came from text[starts[i]:ends[i]]

_IDEOGRAPH = re.compile(
    r"[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    r"\U00020000-\U0002a6df\U0002a700-\U0002ceaf\U0002f800-\U0002fa1f]"
)
_DOUBLED_QUOTE = re.compile("``|''")  # which ALBERT makes one character
_MAX_TABLE_SIZE = 100_000  # ample for real text; all of Unicode would take over 100 MB a table
_SLACK = 16  # bytes by which a token may lie further on than expected


def is_whitespace(char: str) -> bool:
    return char in "\t\n\r" or unicodedata.category(char) == "Zs"


def is_control(char: str) -> bool:
    return unicodedata.category(char) in ("Cc", "Cf") and not is_whitespace(char)


def is_punctuation(char: str) -> bool:
    """Unicode's punctuation, and also the ASCII symbols, such as $ and ^."""
    return char in string.punctuation or unicodedata.category(char)[0] == "P"


class _LazyTable(dict[int, str]):
    """A table for str.translate that asks its rule about a character when it first meets it."""

    def __init__(self, rule: Callable[[str], str]) -> None:
        self._rule = rule

    def __missing__(self, code_point: int) -> str:
        if len(self) >= _MAX_TABLE_SIZE:
            self.clear()
        replacement = self[code_point] = self._rule(chr(code_point))
        return replacement


def _cleaned(char: str) -> str:
    if char == "\N{REPLACEMENT CHARACTER}" or is_control(char):
        return ""
    if char.isspace():
        return " "
    return f" {char} " if _IDEOGRAPH.match(char) else char


_CLEANED = _LazyTable(_cleaned)
_WITHOUT_ACCENTS = _LazyTable(lambda char: "" if unicodedata.category(char) == "Mn" else char)
_PUNCTUATION_APART = _LazyTable(lambda char: f" {char} " if is_punctuation(char) else char)


def clean(text: str) -> str:
    """Deletes control characters, makes all white space plain, and sets ideographs apart."""
    return text.translate(_CLEANED)


def strip_accents(text: str) -> str:
    """Takes each character apart, and drops the marks that take no space of their own."""
    return unicodedata.normalize("NFD", text).translate(_WITHOUT_ACCENTS)


def normalize(text: str, lower_case: bool) -> str:
    """The text's words, with one or more plain spaces between them."""
    text = clean(text)
    if lower_case:
        text = strip_accents(text.lower())
    return text.translate(_PUNCTUATION_APART)


def split_punctuation(word: str) -> list[str]:
    return word.translate(_PUNCTUATION_APART).split()


def joins_ideographs(token: str) -> bool:
    """Whether BERT's own rules, which set each ideograph apart, could never give this token."""
    return len(token.removeprefix("##")) > 1 and bool(_IDEOGRAPH.search(token))


def split_around(text: str, tokens: tuple[str, ...]) -> list[str]:
    """Each occurrence of these tokens in the text, and the parts before, between and after."""
    return _any_of(tokens).split(text) if tokens else [text]


@functools.cache
def _any_of(tokens: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, tokens))})")


def tokenize_with_offsets(tokenizer: "FullTokenizer", text: str) -> Located:
    """What a FullTokenizer's `tokenize` gives, with each piece's start and end in the text."""
    tokens, starts, ends = [], [], []
    cutter = tokenizer.wordpiece_tokenizer
    words = tokenizer.basic_tokenizer.tokenize(text)
    for word, letter_starts, letter_ends in _located_words(words, text, tokenizer.do_lower_case):
        first = 0
        for piece in cutter.tokenize(word):
            letters = piece.removeprefix("##") if first else piece
            length = len(word) if piece == cutter.unk_token else len(letters)
            tokens.append(piece)
            starts.append(letter_starts[first])
            ends.append(letter_ends[first + length - 1])
            first += length
    return tokens, starts, ends


def word_spans(words: list[str], text: str, lower_case: bool) -> list[tuple[int, int]]:
    """The start and end of each of the words that BERT splits the text into."""
    return [(starts[0], ends[-1]) for _, starts, ends in _located_words(words, text, lower_case)]


def plain_word_spans(text: str) -> list[tuple[int, int]]:
    """The same without a tokenizer."""
    return word_spans(normalize(text, False).split(), text, False)


def _located_words(
    words: list[str], text: str, lower_case: bool
) -> Iterator[tuple[str, list[int], list[int]]]:
    """Each normalized word, with the start and end in the text of each of its letters."""
    starts, ends = letter_origins(text, lower_case)
    if sum(map(len, words)) != len(starts):
        raise UserError(
            "This tokenizer's basic_tokenizer changes the text in a way of its own, so offsets "
            "cannot be given. Use the standard one."
        )
    first = 0
    for word in words:
        after = first + len(word)
        yield word, starts[first:after], ends[first:after]
        first = after


def letter_origins(text: str, lower_case: bool) -> tuple[list[int], list[int]]:
    """For each letter that normalizing leaves, the part of the text that it stands for.

    A character's neighbours can change which letters it becomes, as with a final sigma, but
    never how many.
    """
    starts: list[int] = []
    ends: list[int] = []
    attached = 0  # the letters that an accent here would sit on
    for index, char in enumerate(text):
        if count := _letter_count(char, lower_case):
            starts += [index] * count
            ends += [index + 1] * count
            attached = count
        elif char.isspace():
            attached = 0
        elif attached and unicodedata.category(char) == "Mn":
            ends[-attached:] = [index + 1] * attached
    return starts, ends


@functools.lru_cache(maxsize=1 << 16)
def _letter_count(char: str, lower_case: bool) -> int:
    return len(normalize(char, lower_case).replace(" ", ""))


def locate(text: str, parts: Iterable[str]) -> tuple[list[int], list[int]]:
    """The start and end in the text of each of its consecutive parts, which are normalized.

    Taken apart by NFKD, both have the same letters but for their case, and for the spaces,
    controls and marks that were dropped.
    """
    apart = [(letter, at) for at, char in enumerate(text) for letter in _taken_apart(char)]
    starts: list[int] = []
    ends: list[int] = []
    done = 0
    for part in parts:
        places = []
        for letter in _taken_apart(part):
            while done < len(apart) and apart[done][0] != letter and _may_vanish(apart[done][0]):
                done += 1
            if done < len(apart) and (apart[done][0] == letter or not _may_vanish(letter)):
                places.append(apart[done][1])
                done += 1
        last_end = ends[-1] if ends else 0
        starts.append(places[0] if places else last_end)
        ends.append(places[-1] + 1 if places else last_end)
    # An accent that was dropped belongs to its letter.
    for number, next_start in enumerate([*starts, len(text)][1:]):
        while ends[number] < next_start and unicodedata.category(text[ends[number]]) == "Mn":
            ends[number] += 1
    return starts, ends


def _taken_apart(text: str) -> str:
    return unicodedata.normalize("NFKD", text)


@functools.lru_cache(maxsize=1 << 16)
def _may_vanish(char: str) -> bool:
    category = unicodedata.category(char)
    return category == "Mn" or category[0] in "CZ" or char == "\N{REPLACEMENT CHARACTER}"


def align(
    text: str,
    spellings: list[bytes],
    normalize: Callable[[str], str],
    unknown: bytes,
    vocab: Container[str],
) -> tuple[list[int], list[int]]:
    """The starts and ends of tokens that spell the normalized text in UTF-8, less its spaces.

    A token of white space alone gets an empty span in front of the next.
    """
    stream = bytearray()
    origins: list[tuple[int, int]] = []  # of each byte
    is_known: list[bool] = []  # whether an unknown token ends before it
    is_after_space = False
    for start, end in _clusters(text):
        letters = normalize(text[start:end])
        is_unchanged = letters == text[start:end]
        for at, letter in enumerate(letters, start):
            own = letter.encode().strip()
            stream += own
            origins += [(at, at + 1) if is_unchanged else (start, end)] * len(own)
            is_known += [n == 0 and (is_after_space or letter in vocab) for n in range(len(own))]
            is_after_space = not own
    origins.append((len(text), len(text)))
    starts, ends = [], []
    first = 0
    for spelling in spellings:
        if spelling == unknown and not stream.startswith(unknown, first):
            later = range(first + 1, len(stream))
            after = next((at for at in later if is_known[at]), len(stream))
        else:
            first = max(first, stream.find(spelling, first, first + len(spelling) + _SLACK))
            after = min(first + len(spelling), len(stream))
        starts.append(origins[first][0])
        ends.append(origins[after - 1][1] if after > first else starts[-1])
        first = after
    return starts, ends


def _clusters(text: str) -> Iterator[tuple[int, int]]:
    """Each character with those that normalizing may merge into it."""
    merged = {match.end() - 1 for match in _DOUBLED_QUOTE.finditer(text)}
    merged.update(at for at, char in enumerate(text) if at and _attaches(char))
    return itertools.pairwise(at for at in range(len(text) + 1) if at not in merged)


@functools.lru_cache(maxsize=1 << 16)
def _attaches(char: str) -> bool:
    """Marks, Hangul's vowels and finals, joiners, and the voicing marks of half-width kana."""
    is_mark = unicodedata.category(char)[0] == "M"
    return is_mark or "\u1160" <= char <= "\u11ff" or char in "\u200c\u200d\uff9e\uff9f"
