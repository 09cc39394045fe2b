"""Learns a WordPiece vocabulary from a corpus's words, or adds words to a model's."""

import dataclasses
import importlib
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from bertlib import console
from bertlib.corpus import reading
from bertlib.data import text_files
from bertlib.errors import UserError
from bertlib.models.weights import Weights
from bertlib.tokenizer import characters

# Counts a corpus's words, and notices where lower-casing changes more than their case.


_BATCH_SIZE = 8 << 20
_MAX_COUNTED_WORDS = 4_000_000  # beyond this the rarer half is forgotten, to bound the memory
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
        if len(counts.words) > _MAX_COUNTED_WORDS:
            counts.words = Counter(dict(counts.words.most_common(_MAX_COUNTED_WORDS // 2)))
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


# Adds words to a trained model: to its vocabulary, its embeddings and its masked LM head.


EMBEDDINGS = "bert/embeddings/word_embeddings"
_OUTPUT_BIAS = "cls/predictions/output_bias"
# Hugging Face files may hold these: a copy of the embeddings, and a constant.
_NOT_VARIABLES = ("cls/predictions/decoder/kernel", "bert/embeddings/position_ids")
_MAX_ADDED_LENGTH = 200  # the tokenizer looks up no longer word

Splitter = Callable[[str], list[str]]


def most_useful_words(counts: Counter[str], spell: Splitter, min_count: int) -> list[str]:
    """The words that the vocabulary lacks, first those that would save the most tokens."""
    savings = {}
    for word, count in counts.items():
        if count >= min_count and len(word) <= _MAX_ADDED_LENGTH and (old := spell(word)) != [word]:
            savings[word] = count * max(len(old) - 1, 1)  # an [UNK] counts as one saved
    return sorted(savings, key=lambda word: (-savings[word], word))


def listed_words(path: str, encoding: str | None, split_words: Splitter) -> list[str]:
    """The words of a list, as the tokenizer would see them."""
    words: list[str] = []
    split_entries = []
    for number, line in enumerate(text_files.read_lines(path, encoding=encoding), 1):
        parts = split_words(line)
        if any(len(part) > _MAX_ADDED_LENGTH for part in parts):
            raise UserError(
                f"{path}, line {number}: a word of over {_MAX_ADDED_LENGTH} characters is always "
                "[UNK]. Remove it."
            )
        if len(parts) > 1:
            split_entries.append(f"line {number} becomes {' '.join(parts)!r:.80}")
        words += parts
    if split_entries:
        console.warn(
            f"{path}: text is split at spaces and punctuation before the vocabulary is asked, so "
            f"{len(split_entries):,} of the entries count as their parts: {split_entries[0]}."
        )
    return list(dict.fromkeys(words))


def extended_tensors(
    weights: Weights, first_id: int, spellings: Sequence[Sequence[int]]
) -> dict[str, np.ndarray]:
    """All variables. From `first_id` on, a token starts as the mean of the ids that spelled it."""
    if EMBEDDINGS not in weights.shapes:
        raise UserError(f"{weights.path} lacks {EMBEDDINGS}. Give a BERT checkpoint.")
    if first_id > (rows := weights.shapes[EMBEDDINGS][0]):
        raise UserError(
            f"The vocabulary has {first_id:,} tokens, but {weights.path} has embeddings for "
            f"{rows:,}. Give the vocabulary that belongs to this model."
        )
    names = [name for name in weights.model_names() if name not in _NOT_VARIABLES]
    tensors = {name: weights.read(name) for name in names}
    for name in tensors.keys() & {EMBEDDINGS, _OUTPUT_BIAS}:
        old = tensors[name]
        new = np.stack([old[list(ids)].mean(axis=0) for ids in spellings])
        # An id is a line number, so new tokens first take the rows that a padded table has spare.
        tensors[name] = np.concatenate([old[:first_id], new, old[first_id + len(new) :]])
    return tensors
