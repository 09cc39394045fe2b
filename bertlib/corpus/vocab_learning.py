"""Learns a WordPiece vocabulary from a corpus's words, and sizes a new model to go with it."""

import dataclasses
import importlib
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from bertlib import console
from bertlib.corpus import reading
from bertlib.errors import UserError
from bertlib.tokenizer import characters
from bertlib.tokenizer.stored import StoredTokenizer
from bertlib.tokenizer.vocabulary import SPECIAL
from bertlib.tokenizer.word_rules import WordRules

# The layers and hidden size of Google's releases.
MODEL_SIZES = {
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "medium": (8, 512),
    "base": (12, 768),
    "large": (24, 1024),
}
_HEAD_SIZE = 64

_BATCH_SIZE = 8 << 20
_MAX_COUNTED_WORDS = 4_000_000  # beyond this the rarer half is forgotten, to bound the memory
# Shares of the characters. Losing a few accents is what an uncased Latin vocabulary is meant to do.
_HARMFUL_SHARE = 0.005
_HARMFUL_LATIN_SHARE = 0.08

_MAX_WORDS = 500_000  # the learner's time grows with the number of distinct words
_MAX_WORD_LENGTH = 50
_COVERAGE = 0.999  # of the text's characters
_LEAST_COVERAGE = 0.9
_CLOSE_ENOUGH = 0.95  # of the wanted size; the next lower threshold fills the rest


def named_config(
    model_size: str, vocab_size: int, initializer_range: float = 0.02
) -> dict[str, Any]:
    """The content of a bert_config.json for one of MODEL_SIZES."""
    layers, hidden_size = MODEL_SIZES[model_size]
    return {
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "num_hidden_layers": layers,
        "num_attention_heads": hidden_size // _HEAD_SIZE,
        "intermediate_size": 4 * hidden_size,
        "hidden_act": "gelu",
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "initializer_range": initializer_range,
    }


def learn_vocabulary(
    paths: Sequence[str],
    vocab_size: int,
    do_lower_case: bool | None = None,
    encoding: str | None = None,
    min_count: int = 2,
    word_splitter: str | None = None,
) -> tuple[StoredTokenizer, bool]:
    """A new tokenizer, and whether it lower-cases.

    It has special tokens, characters and longer pieces: `vocab_size` in all, if the corpus has
    enough. A longer piece must occur `min_count` times. By default the text is lower-cased, unless
    it is MeCab's or that would damage its script.
    """
    _load_learner()  # if it is missing, that shows before the corpus is read
    new = StoredTokenizer(list(SPECIAL)).with_splitter(word_splitter, bool(do_lower_case), True)
    rules = new.style.words
    words = count_words(paths, encoding, rules)
    do_lower_case = rules.lower_case if rules else _settled_casing(words, do_lower_case)
    if do_lower_case and not rules:
        words = lower_cased(words)

    alphabet = _alphabet(words, vocab_size - len(SPECIAL), rules)
    room = vocab_size - len(SPECIAL) - len(alphabet)
    known = set(alphabet)
    commonest = [
        (word, count)
        for word, count in sorted(words.items(), key=lambda item: (-item[1], item[0]))
        if 1 < len(word) <= _MAX_WORD_LENGTH and known.issuperset(word)
    ][:_MAX_WORDS]
    pieces = _longer_pieces(commonest, room, min_count) if commonest and room else []
    tokens = [*SPECIAL, *alphabet, *pieces]  # padding must have id 0

    casing = "lower-cased" if do_lower_case else "cased"
    console.say(f"Learned {len(tokens):,} {casing} tokens from {words.total():,} words.")
    if len(tokens) < vocab_size:
        console.say(
            f"That is less than --vocab_size={vocab_size}, since the learner finds no more "
            f"pieces that occur --min_count={min_count} times."
        )
    return dataclasses.replace(new, tokens=tokens), do_lower_case


def _settled_casing(words: Counter[str], do_lower_case: bool | None) -> bool:
    damage = _lower_casing_damage(words)
    if damage and do_lower_case is None:
        console.say(f"The vocabulary is cased, as lower-casing would damage this corpus: {damage}.")
    elif damage and do_lower_case:
        console.warn(f"Lower-casing damages this corpus: {damage}. Use --do_lower_case=false.")
    return not damage if do_lower_case is None else do_lower_case


def count_words(
    paths: Sequence[str], encoding: str | None, rules: WordRules | None = None
) -> Counter[str]:
    """How often each word occurs: by these rules, or as BERT's with its capitals and accents."""
    words: Counter[str] = Counter()
    for batch in reading.in_batches(reading.read_passages(paths, encoding), _BATCH_SIZE):
        texts = (" ".join(passage.lines) for passage in batch)
        if rules:
            words.update(word for text in texts for word in rules.words(text))
        else:
            # No word reaches across a space, so what lies between two is split only once a batch.
            spans: Counter[str] = Counter()
            for text in texts:
                spans.update(text.split(" "))
            words.update(_normalized(spans, lower_case=False))
        if len(words) > _MAX_COUNTED_WORDS:
            words = Counter(dict(words.most_common(_MAX_COUNTED_WORDS // 2)))
    if not words:
        raise reading.no_text_error(paths)
    return words


def lower_cased(words: Counter[str]) -> Counter[str]:
    """The counts of the same text without its capitals and accents."""
    return _normalized(words, lower_case=True)


def _normalized(texts: Counter[str], lower_case: bool) -> Counter[str]:
    words: Counter[str] = Counter()
    for text, count in texts.items():
        for word in characters.normalize(text, lower_case).split():
            words[word] += count
    return words


def _character_counts(words: Counter[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for word, count in words.items():
        for char in word:
            counts[char] += count
    return counts


def _lower_casing_damage(words: Counter[str]) -> str | None:
    """In words, what lower-casing does to this script; None if it does little harm."""
    counts = _character_counts(words)
    marked = Counter({char: count for char, count in counts.items() if _loses_a_mark(char)})
    not_latin = Counter({char: count for char, count in marked.items() if not _is_latin(char)})
    for damaged, limit in ((not_latin, _HARMFUL_SHARE), (marked, _HARMFUL_LATIN_SHARE)):
        share = damaged.total() / counts.total()
        if share > limit:
            [(char, _)] = damaged.most_common(1)
            rest = characters.strip_accents(char)
            effect = f"turns {char} into {rest}" if rest else f"drops {unicodedata.name(char)}"
            return f"it strips marks from {share:.1%} of the characters, and {effect}"
    return None


def _loses_a_mark(char: str) -> bool:
    is_emoji_style = unicodedata.name(char, "").startswith("VARIATION SELECTOR")
    is_whole = characters.strip_accents(char) == unicodedata.normalize("NFD", char)
    return not is_whole and not is_emoji_style


def _is_latin(char: str) -> bool:
    is_loose_accent = "\u0300" <= char <= "\u036f"
    return is_loose_accent or unicodedata.name(char, "").startswith("LATIN")


def _load_learner() -> Callable[..., list[str]]:
    importlib.import_module("bertlib.frameworks")  # first, so that TensorFlow starts quietly
    try:
        from tensorflow_text.tools.wordpiece_vocab import wordpiece_tokenizer_learner_lib
    except ImportError as error:
        raise UserError(
            f"Learning a vocabulary needs tensorflow-text ({error}). Run: pip install "
            "tensorflow-text. It has no build for Windows; use WSL there."
        ) from error
    return wordpiece_tokenizer_learner_lib.learn


def _alphabet(words: Counter[str], room: int, rules: WordRules | None) -> list[str]:
    """The commonest characters, alone and after ##. Rare ones get a tenth of the room."""
    counts = _character_counts(words)
    tokens: list[str] = []
    total = counts.total()
    covered = 0
    limit = room
    for char in sorted(counts, key=lambda char: (-counts[char], char)):
        is_always_a_word = len(characters.normalize(char * 2, lower_case=False).split()) == 2
        forms = [char] if is_always_a_word and not rules else [char, f"##{char}"]
        if covered >= _COVERAGE * total:
            limit = min(limit, len(tokens) + room // 10)
        if len(tokens) + len(forms) > limit:
            break
        tokens += forms
        covered += counts[char]
    if covered < _COVERAGE * total:
        message = (
            f"The vocabulary is too small even for the corpus's {len(counts):,} characters: "
            f"{1 - covered / total:.1%} of the text cannot be spelled. Raise --vocab_size."
        )
        if covered < _LEAST_COVERAGE * total:
            raise UserError(message)
        console.warn(message)
    return sorted(tokens, key=lambda token: (len(token), token))


def _longer_pieces(words: list[tuple[str, int]], room: int, min_count: int) -> list[str]:
    """Searches for the least count that a piece must have, so that the pieces fill the room.

    The learner's own search halves the range of counts, which takes about twice the rounds of
    halving their logarithm, and it may end above the size or below `min_count`.
    """
    learner = _load_learner()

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

    low = min_count
    too_many = pieces_seen(low)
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
