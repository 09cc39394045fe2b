"""Learns a WordPiece vocabulary from word counts, with tensorflow-text's learner."""

import importlib
import math
from collections import Counter
from collections.abc import Callable

from bertlib import console
from bertlib.errors import UserError
from bertlib.tokenizer import characters

SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]  # padding must have id 0

_MAX_WORDS = 500_000  # the learner's time grows with the number of distinct words
_MAX_WORD_LENGTH = 50
_COVERAGE = 0.999  # of the text's characters
_CLOSE_ENOUGH = 0.95  # of the wanted size; the next lower threshold fills the rest


def load_learner() -> Callable[..., list[str]]:
    importlib.import_module("bertlib.frameworks")  # first, so that TensorFlow starts quietly
    try:
        from tensorflow_text.tools.wordpiece_vocab import wordpiece_tokenizer_learner_lib
    except ImportError as error:
        raise UserError(
            f"Learning a vocabulary needs tensorflow-text ({error}). Run: pip install "
            "tensorflow-text. It has no build for Windows; use WSL there."
        ) from error
    return wordpiece_tokenizer_learner_lib.learn


def learn(words: Counter[str], size: int, min_count: int) -> list[str]:
    """Special tokens, single characters and longer pieces: `size` in all, if there are enough."""
    alphabet = _alphabet(words, size - len(SPECIAL_TOKENS))
    room = size - len(SPECIAL_TOKENS) - len(alphabet)
    known = set(alphabet)
    teaching = [
        (word, count)
        for word, count in sorted(words.items(), key=lambda item: (-item[1], item[0]))
        if 1 < len(word) <= _MAX_WORD_LENGTH and known.issuperset(word)
    ][:_MAX_WORDS]
    pieces = _longer_pieces(teaching, room, min_count) if teaching and room else []
    return [*SPECIAL_TOKENS, *alphabet, *pieces]


def _alphabet(words: Counter[str], room: int) -> list[str]:
    """The commonest characters, alone and after ##. Rare ones get a tenth of the room."""
    counts: Counter[str] = Counter()
    for word, count in words.items():
        for char in word:
            counts[char] += count
    tokens: list[str] = []
    covered, total, limit = 0, counts.total(), room
    for char in sorted(counts, key=lambda char: (-counts[char], char)):
        is_always_a_word = len(characters.normalize(char * 2, lower_case=False).split()) == 2
        forms = [char] if is_always_a_word else [char, f"##{char}"]
        if covered >= _COVERAGE * total:
            limit = min(limit, len(tokens) + room // 10)
        if len(tokens) + len(forms) > limit:
            break
        tokens += forms
        covered += counts[char]
    if covered < _COVERAGE * total:
        console.warn(
            f"The vocabulary is too small even for the corpus's {len(counts):,} characters: "
            f"{1 - covered / total:.1%} of the text cannot be spelled. Raise --vocab_size."
        )
    return sorted(tokens, key=lambda token: (len(token), token))


def _longer_pieces(words: list[tuple[str, int]], room: int, min_count: int) -> list[str]:
    """Searches for the least count that a piece must have, so that the pieces fill the room.

    The learner's own search halves the range of counts, which takes about twice the rounds of
    halving their logarithm, and it may end above the size or below `min_count`.
    """
    learner = load_learner()

    def pieces_seen(times: int) -> list[str]:
        tokens = learner(
            # The learner clips a threshold to the counts that it sees, reserved words included.
            [*words, ("[PAD]", times)],
            vocab_size=room,
            reserved_tokens=["[PAD]"],
            lower_thresh=times,
            upper_thresh=times,
            max_token_length=_MAX_WORD_LENGTH,
            max_unique_chars=1 << 21,
        )
        return [token for token in tokens[1:] if len(token.removeprefix("##")) > 1]

    low, too_many = min_count, pieces_seen(min_count)
    if len(too_many) <= room:
        return too_many
    # At this count the pieces would use up more than all the characters.
    high = sum(len(word) * count for word, count in words) // room + 1
    fitting: list[str] = []
    while high - low > 1 and len(fitting) < _CLOSE_ENOUGH * room:
        middle = max(low + 1, math.isqrt(low * high))
        pieces = pieces_seen(middle)
        if len(pieces) > room:
            low, too_many = middle, pieces
        else:
            high, fitting = middle, pieces
    return list(dict.fromkeys(fitting + too_many))[:room]
