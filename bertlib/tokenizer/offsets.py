"""Which characters of a text each word and word piece came from."""

import functools
import unicodedata
from collections.abc import Iterator
from typing import Any

from bertlib.errors import UserError
from bertlib.tokenizer import characters

Located = tuple[list[str], list[int], list[int]]  # token i came from text[starts[i]:ends[i]]


def tokenize_with_offsets(tokenizer: Any, text: str) -> Located:
    """What a FullTokenizer's `tokenize` gives, with each piece's start and end in the text."""
    tokens, starts, ends = [], [], []
    cutter = tokenizer.wordpiece_tokenizer
    for word, letter_starts, letter_ends in _located_words(tokenizer, text):
        first = 0
        for piece in cutter.tokenize(word):
            length = (
                len(word) if piece == cutter.unk_token else len(piece) - len("##") * (first > 0)
            )
            tokens.append(piece)
            starts.append(letter_starts[first])
            ends.append(letter_ends[first + length - 1])
            first += length
    return tokens, starts, ends


def word_spans(tokenizer: Any, text: str) -> list[tuple[int, int]]:
    """The start and end of each word that the tokenizer sees, before it is cut into pieces."""
    return [(starts[0], ends[-1]) for _, starts, ends in _located_words(tokenizer, text)]


def _located_words(tokenizer: Any, text: str) -> Iterator[tuple[str, list[int], list[int]]]:
    """Each normalized word, with the start and end in the text of each of its letters."""
    words = tokenizer.basic_tokenizer.tokenize(text)
    starts, ends = _letter_origins(text, tokenizer.do_lower_case)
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


def _letter_origins(text: str, lower_case: bool) -> tuple[list[int], list[int]]:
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
    return len(characters.normalize(char, lower_case).replace(" ", ""))
