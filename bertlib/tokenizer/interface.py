"""What the library may ask of a tokenizer: ids, offsets, special tokens, and text from ids."""

import abc
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bertlib.errors import UserError
from bertlib.tokenizer import characters, splitters, vocabulary

if TYPE_CHECKING:
    from bertlib.tokenizer.graph_tokenizer import GraphTokenizer
    from bertlib.tokenizer.stored import StoredTokenizer
    from bertlib.tokenizer.word_rules import WordRules

_YEAR = re.compile(r"(1[5-9]|20)\d\d")
_CLOSING = set(".,;:!?%…")
_OPENING = set("¿¡$#„‚")
_JOINING = set("-/_@‐")
_IN_NUMBERS = set(".,:")
_APOSTROPHES = set("'’")
_QUOTES = {"“": '"', "”": '"', "„": '"', '"': '"', "«": "«", "»": "«", "'": "'", "’": "'", "‘": "'"}
_AFTER_APOSTROPHE = {"s", "t", "d", "m", "n", "re", "ve", "ll"}  # it's, can't
_BEFORE_APOSTROPHE = set("cdjlmnost") | {"qu", "un", "all", "dell", "jusqu", "aujourd"}  # l'eau


class Row(NamedTuple):
    """One input of a model, without padding."""

    ids: list[int]  # with the special tokens
    first_length: int  # how many of them are in segment 0
    is_truncated: bool = False
    pad_id: int = 0


class AddedToken(NamedTuple):
    """One that is kept whole wherever a text has it. The fields are those of tokenizer.json."""

    id: int
    content: str
    special: bool
    normalized: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


class Style(NamedTuple):
    """How a model's texts become its rows, beyond the vocabulary. The defaults are BERT's."""

    special: vocabulary.SpecialTokens = vocabulary.SPECIAL
    added: tuple[AddedToken, ...] = ()
    separators: int = 1  # between the texts of a pair
    has_segments: bool = True
    cuts_left: bool = False
    favours_longer: bool = False  # where both texts are cut, that keeps the odd token, and not A
    words: "WordRules | None" = None  # where WordPiece gets other words than BERT's


PLAIN = Style()


def fit_pair(
    length_a: int, length_b: int, budget: int, favours_longer: bool = False
) -> tuple[int, int]:
    """The lengths left when the longer text is cut until both fit the budget."""
    a_keeps_odd_token = length_a > length_b or not favours_longer
    half = (budget + 1) // 2 if a_keeps_odd_token else budget // 2
    kept_a = min(length_a, max(budget - length_b, half))
    return kept_a, min(length_b, budget - kept_a)


def as_text(text: str | bytes) -> str:
    if isinstance(text, bytes):
        return text.decode(errors="ignore")
    if not isinstance(text, str):
        raise UserError(f"A text must be str or bytes, not {type(text).__name__}: {text!r:.60}")
    return text


def as_texts(texts: Iterable[str | bytes]) -> Iterator[str]:
    if isinstance(texts, str | bytes):
        raise UserError("Expected a list of texts, but got one text. Pass [text] instead.")
    return (text if type(text) is str else as_text(text) for text in texts)


class Tokenizer(abc.ABC):
    """What every tokenizer offers. A subclass needs only `tokenize`; the rest suits WordPiece."""

    vocab_file: str
    vocab: dict[str, int]
    inv_vocab: dict[int, str]
    do_lower_case: bool
    may_import_tensorflow = True  # for its faster kernels, once there is much text
    style = PLAIN
    word_splitter: str | None = None  # shows whole-word masking the words of unspaced text
    stored: "StoredTokenizer"  # as it is written to a model's folder

    @abc.abstractmethod
    def tokenize(self, text: str) -> list[str]:
        """The tokens of a text, without special ones around them."""

    def tokenize_with_offsets(self, text: str) -> tuple[list[str], list[int], list[int]]:
        """The tokens, with starts and ends: token i is from text[starts[i]:ends[i]]."""
        tokens: list[str] = []
        spans: list[tuple[int, int]] = []
        for start, end in Tokenizer.word_spans(self, text):
            tokens += self.tokenize(text[start:end])
            spans += [(start, end)] * (len(tokens) - len(spans))
        return tokens, [start for start, _ in spans], [end for _, end in spans]

    def word_spans(self, text: str) -> list[tuple[int, int]]:
        """The start and end of each word, before it is cut into pieces."""
        return [word.span() for word in re.finditer(r"\S+", text)]

    def convert_tokens_to_ids(self, tokens: Iterable[str]) -> list[int]:
        return [self.vocab[token] for token in tokens]

    def convert_ids_to_tokens(self, ids: Iterable[int]) -> list[str]:
        return [self.inv_vocab[index] for index in ids]

    def readable(self, ids: Iterable[int]) -> list[str]:
        """Each token as it is shown to people."""
        return self.convert_ids_to_tokens(ids)

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text of `ids`. Where they come `after` others, with the space that is due."""
        return continuation(self.convert_ids_to_tokens(after), self.convert_ids_to_tokens(ids))

    def encode_batch(self, texts: Iterable[str | bytes]) -> list[list[int]]:
        """For each text, the ids of what `tokenize` gives."""
        return [self.convert_tokens_to_ids(self.tokenize(text)) for text in as_texts(texts)]

    def encode_flat(self, texts: Iterable[str | bytes]) -> tuple[np.ndarray, np.ndarray]:
        """All int32 ids end to end, and int64 splits: text i has ids[splits[i]:splits[i + 1]]."""
        rows = self.encode_batch(texts)
        ids = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
        return ids, np.cumsum([0, *map(len, rows)], dtype=np.int64)

    def encode_within(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, as it would have them after a space inside a longer one."""
        return self.encode_batch(texts)

    def tokenize_within(self, texts: Sequence[str]) -> list[list[str]]:
        """As `encode_within`, but gives the tokens."""
        return [self.convert_ids_to_tokens(ids) for ids in self.encode_within(texts)]

    def is_standard(self) -> bool:
        """Whether it follows BERT's rules alone, none of which reaches across a space."""
        return False

    def encode_words(self, words: Sequence[str]) -> list[list[int]]:
        """As `encode_within`, but each word gets at least one id."""
        return [ids or [self.special_id("unk")] for ids in self.encode_within(words)]

    def encode_around_masks(self, text: str) -> list[list[int]]:
        """The ids before, between and after the mask tokens, which may swallow white space."""
        parts = text.split(self.special.mask)
        for token in self.style.added:
            if token.content == self.special.mask and token.lstrip:
                parts[:-1] = map(str.rstrip, parts[:-1])
            if token.content == self.special.mask and token.rstrip:
                parts[1:] = map(str.lstrip, parts[1:])
        return self.encode_batch(parts)

    @property
    def special(self) -> vocabulary.SpecialTokens:
        return self.style.special

    @property
    def pad_id(self) -> int:
        """The original pads with 0, wherever [PAD] is."""
        return 0 if self.special.pad == PLAIN.special.pad else self.special_id("pad")

    def special_id(self, role: str) -> int:
        """The id of "pad", "unk", "cls", "sep" or "mask"."""
        token = getattr(self.special, role)
        try:
            return self.convert_tokens_to_ids([token])[0]
        except KeyError:
            vocabulary.require_tokens((), [token], getattr(self, "vocab_file", "of the tokenizer"))
            raise

    def special_count(self, is_pair: bool = False) -> int:
        """How many tokens `frame` adds. One of them comes first, and one last."""
        return 2 + self.style.separators if is_pair else 2

    def frame(self, a: Sequence[int], b: Sequence[int], max_length: int) -> Row:
        """[CLS] A [SEP], or [CLS] A [SEP] B [SEP], or the model's own form of those, cut to fit."""
        style = self.style
        budget = max(max_length - self.special_count(bool(b)), 0)
        kept_a, kept_b = fit_pair(len(a), len(b), budget, style.favours_longer)
        is_truncated = kept_a + kept_b < len(a) + len(b)
        if style.cuts_left:
            a, b = a[len(a) - kept_a :], b[len(b) - kept_b :]
        separator = self.special_id("sep")
        first = [self.special_id("cls"), *a[:kept_a]]
        first += [separator] * (style.separators if kept_b else 1)
        ids = [*first, *b[:kept_b], separator] if kept_b else first
        return Row(ids, len(first if style.has_segments else ids), is_truncated, self.pad_id)

    def continues_word(self, token: str) -> bool:
        """Whether the token's own form shows that it belongs to the word before."""
        return token.startswith("##")

    def continuations(self, tokens: list[str]) -> list[bool]:
        """For each token of a row, whether whole-word masking joins it to the one before.

        A word splitter reads the text that the tokens spell, so it leaves their ids alone.
        """
        marked = list(map(self.continues_word, tokens))
        if not self.word_splitter:
            return marked
        split = splitters.load(self.word_splitter, splitters.USUAL_DICTIONARY)
        inside = self._inside_words(tokens, split)
        return [
            is_inside if splitters.UNSPACED.match(self._letters_of(token)) else is_marked
            for token, is_inside, is_marked in zip(tokens, inside, marked, strict=True)
        ]

    def _inside_words(self, tokens: list[str], split: splitters.Split) -> list[bool]:
        reserved = self.reserved_tokens()
        parts = [" " if token in reserved else self._letters_of(token) for token in tokens]
        return splitters.begin_inside_words(parts, split)

    def _letters_of(self, token: str) -> str:
        return token.removeprefix("##")

    def reserved_tokens(self) -> set[str]:
        """All special tokens: the five with a role, and those that the model adds."""
        return {*self.special, *(token.content for token in self.style.added if token.special)}

    def unmasked_tokens(self) -> set[str]:
        """Those that the masked LM never asks for."""
        if self.style == PLAIN:
            return {self.special.cls, self.special.sep}
        return self.reserved_tokens()

    def random_tokens(self) -> list[str]:
        """Those that may stand in for a masked one. The original draws from all."""
        barred = () if self.style == PLAIN else self.reserved_tokens()
        return [token for token in self.vocab if token not in barred]

    def unwritten_ids(self, vocab_size: int) -> list[int]:
        """The ids that a model must not write: those of no token, and special ones but the end."""
        banned = {None, "", *self.reserved_tokens()} - {self.special.sep}
        return [
            index
            for index in range(vocab_size)
            if (token := self.inv_vocab.get(index)) in banned or vocabulary.is_unused(token or "")
        ]

    def graph_tokenizer(self) -> "GraphTokenizer":
        """This tokenizer as a tf.Module."""
        raise UserError(
            "Only WordPiece with BERT's own words, and no added tokens, can run in a graph."
        )


class _Borrowed(Tokenizer):
    """A program's own tokenizer, of which only the original's methods are called."""

    def __init__(self, own: Any) -> None:
        self._own = own
        self.style = own.style if isinstance(own, Tokenizer) else PLAIN
        self.inv_vocab = {}  # as far as it has shown

    def tokenize(self, text: str) -> list[str]:
        return list(self._own.tokenize(text))

    def convert_tokens_to_ids(self, tokens: Iterable[str]) -> list[int]:
        tokens = list(tokens)
        ids = list(self._own.convert_tokens_to_ids(tokens))
        self.inv_vocab.update(zip(ids, tokens, strict=False))
        return ids

    def tokenize_within(self, texts: Sequence[str]) -> list[list[str]]:
        return [self.tokenize(text) for text in texts]

    def random_tokens(self) -> list[str]:
        return list(self._own.vocab)


def adapt(tokenizer: Any) -> Tokenizer:
    """Programs for the original bring any object with `tokenize` and `convert_tokens_to_ids`."""
    converter = getattr(type(tokenizer), "convert_tokens_to_ids", None)
    return tokenizer if converter is Tokenizer.convert_tokens_to_ids else _Borrowed(tokenizer)


def detokenize(pieces: Iterable[str]) -> str:
    """Word pieces as text. The tokenizer forgets where the spaces were, so rules put them back."""
    words = _words(pieces)
    open_quotes: set[str] = set()
    text = ""
    clings_to_next = True
    for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
        clings_to_last, clings = _clinging(before, word, after, open_quotes)
        is_unspaced = _is_wide(before[-1:]) and _is_wide(word[0])
        text += word if clings_to_next or clings_to_last or is_unspaced else f" {word}"
        clings_to_next = clings
    return text


def continuation(before: Sequence[str], pieces: Sequence[str]) -> str:
    """What `pieces` add to a text of the pieces `before`, with a space in front if one is due."""
    whole = unicodedata.normalize("NFD", detokenize([*before, *pieces]))
    # The spaces among the earlier pieces may depend on what follows, so letters are counted.
    letters = len(unicodedata.normalize("NFD", "".join(_words(before))))
    ends = [0, *(index + 1 for index, char in enumerate(whole) if char != " ")]
    return unicodedata.normalize("NFC", whole[ends[letters] :])


def _words(pieces: Iterable[str]) -> list[str]:
    words: list[str] = []
    for piece in filter(None, pieces):
        if piece.startswith("##") and len(piece) > 2:
            piece = (words.pop() if words else "") + piece[2:]
        words.append(piece)
    # Lower-casing takes Hangul syllables apart.
    return [unicodedata.normalize("NFC", word) for word in words]


def _clinging(before: str, word: str, after: str, open_quotes: set[str]) -> tuple[bool, bool]:
    """Whether a word takes no space on its left, and on its right."""
    if len(word) > 1 or not characters.is_punctuation(word):
        return False, False
    if word in _APOSTROPHES and before[-1:].isalnum() and after[:1].isalpha():
        if after.lower() in _AFTER_APOSTROPHE or before.lower() in _BEFORE_APOSTROPHE:
            return True, True
        if before[-1] in "sS" and "'" not in open_quotes:  # the dogs' tails
            return True, False
    if kind := _QUOTES.get(word):
        is_closing = kind in open_quotes or word in "”’" or not after
        if is_closing:
            open_quotes.discard(kind)
        else:
            open_quotes.add(kind)
        return is_closing, not is_closing
    if word in _IN_NUMBERS and before[-1:].isdigit() and after[:1].isdigit():
        if word == ",":  # 1,000, but 1, 2 and 3
            return True, len(after) == 3 and len(before) <= 3
        return True, not _YEAR.fullmatch(before)
    if word == "." and len(before) == len(after) == 1 and (before + after).isalpha():  # U.S.
        return True, True
    if word in _JOINING or _is_wide(word):
        return True, True
    category = unicodedata.category(word)
    return word in _CLOSING or category == "Pe", word in _OPENING or category == "Ps"


def _is_wide(char: str) -> bool:
    """Chinese and Japanese are written without spaces, but Korean with them."""
    is_wide = bool(char) and unicodedata.east_asian_width(char) in ("W", "F")
    return is_wide and not unicodedata.name(char, "").startswith("HANGUL")
