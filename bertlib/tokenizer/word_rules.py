"""WordPiece on other words than BERT's: MeCab's, or those that a Hugging Face model asks for."""

import dataclasses
import functools
import unicodedata
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from bertlib.tokenizer import characters, splitters
from bertlib.tokenizer.interface import Tokenizer, as_text
from bertlib.tokenizer.splitters import MECAB, NONE
from bertlib.tokenizer.vocabulary import SPECIAL, unsupported

if TYPE_CHECKING:
    from tokenization import FullTokenizer

Json = dict[str, Any]

# transformers' classes that are written in Python. Only they follow all of their settings.
JAPANESE, LEGACY = "BertJapaneseTokenizer", "BertTokenizerLegacy"
BASIC = "basic"
WORDPIECE, CHARACTER, WORD = "wordpiece", "character", "word"


@dataclasses.dataclass(frozen=True)
class WordRules:
    """How a text becomes words, and what a word is cut into."""

    class_name: str  # JAPANESE, LEGACY, or "" for the rules of the tokenizers library
    lower_case: bool
    splitter: str = BASIC  # or MECAB, or NONE
    pieces: str = WORDPIECE
    never_split: tuple[str, ...] = ()
    # For the basic splitter.
    strips_accents: bool = False
    splits_ideographs: bool = False
    # For MeCab.
    dictionary: str = splitters.USUAL_DICTIONARY
    normalizes: bool = True

    def split(self, text: str) -> list[str]:
        """The normalized words of a text. They may still hold white space."""
        if self.splitter == NONE:
            return [text]
        if self.splitter == MECAB:
            text = unicodedata.normalize("NFKC", text) if self.normalizes else text
            return list(map(self._folded, splitters.load(MECAB, self.dictionary)(text)))
        words = []
        for word in map(self._folded, self._cleaned(text).split()):
            words += [word] if word in self.never_split else characters.split_punctuation(word)
        return words

    def words(self, text: str) -> list[str]:
        """The words of a text, as WordPiece gets them."""
        return " ".join(self.split(text)).split()

    def as_added_tokens_see(self, char: str) -> str:
        """The Python classes look for added tokens in the text as it is given."""
        return char if self.class_name else self._folded(self._cleaned(char))

    def _cleaned(self, text: str) -> str:
        is_python = bool(self.class_name)
        text = "".join([_cleaned(char, self.splits_ideographs, is_python) for char in text])
        return unicodedata.normalize("NFC", text) if is_python else text

    def _folded(self, word: str) -> str:
        if word in self.never_split:
            return word
        if self.lower_case:  # the library goes letter by letter, and so makes no final sigma
            word = word.lower() if self.class_name else "".join(map(str.lower, word))
        return characters.strip_accents(word) if self.strips_accents else word

    def settings(self) -> Json:
        """These rules as the keys of a tokenizer_config.json."""
        settings: Json = {"do_lower_case": self.lower_case}
        if self.never_split:
            settings["never_split"] = list(self.never_split)
        if self.class_name != JAPANESE:
            return settings | {
                "do_basic_tokenize": self.splitter == BASIC,
                "strip_accents": self.strips_accents,
                "tokenize_chinese_chars": self.splits_ideographs,
            }
        return settings | {
            "do_word_tokenize": self.splitter != NONE,
            "word_tokenizer_type": MECAB if self.splitter == MECAB else BASIC,
            "do_subword_tokenize": self.pieces != WORD,
            "subword_tokenizer_type": CHARACTER if self.pieces == CHARACTER else WORDPIECE,
            "mecab_kwargs": {"mecab_dic": self.dictionary, "normalize_text": self.normalizes},
        }


@functools.lru_cache(maxsize=1 << 16)
def _cleaned(char: str, splits_ideographs: bool, drops_unassigned: bool) -> str:
    category = unicodedata.category(char)
    if category == "Co" or (drops_unassigned and category in ("Cn", "Cs")):
        return ""
    cleaned = characters.clean(char)
    return char if cleaned == f" {char} " and not splits_ideographs else cleaned


def never_split_in(settings: Json) -> tuple[str, ...]:
    """The special tokens are kept whole in any case."""
    return tuple(sorted(set(settings.get("never_split") or []) - set(SPECIAL)))


def japanese(folder: str, settings: Json) -> WordRules:
    """The rules of a BertJapaneseTokenizer. Refuses a setting that they cannot follow."""

    def chosen(keys: Json, key: str, default: str, known: tuple[str, ...]) -> str:
        value = keys.get(key, default)
        if value not in known:
            raise unsupported(folder, f"its {key} is {value!r:.40}, and not {' or '.join(known)}")
        return value

    splitter = NONE
    if settings.get("do_word_tokenize", True):
        splitter = chosen(settings, "word_tokenizer_type", BASIC, (MECAB, BASIC))
    pieces = WORD
    if settings.get("do_subword_tokenize", True):
        pieces = chosen(settings, "subword_tokenizer_type", WORDPIECE, (WORDPIECE, CHARACTER))
    mecab = (settings.get("mecab_kwargs") or {}) if splitter == MECAB else {}
    if mecab.get("mecab_option"):
        raise unsupported(folder, "its mecab_option changes MeCab in a way of its own")
    lower_case = bool(settings.get("do_lower_case"))
    return WordRules(
        JAPANESE,
        lower_case,
        splitter,
        pieces,
        never_split_in(settings),
        strips_accents=lower_case and splitter == BASIC,
        dictionary=chosen(mecab, "mecab_dic", splitters.USUAL_DICTIONARY, splitters.DICTIONARIES),
        normalizes=bool(mecab.get("normalize_text", True)),
    )


class WithWordRules(Tokenizer):
    """A WordPiece vocabulary under WordRules, in place of BERT's BasicTokenizer."""

    def __init__(self, wordpiece: "FullTokenizer", rules: WordRules) -> None:
        self._rules = rules
        self._cutter = wordpiece.wordpiece_tokenizer
        self.stored = wordpiece.stored
        self.style = wordpiece.style
        self.word_splitter = wordpiece.word_splitter
        self.vocab_file = wordpiece.vocab_file
        self.do_lower_case = rules.lower_case
        self.vocab = dict(wordpiece.vocab)  # added tokens join this one, and not the cutter's
        self.inv_vocab = wordpiece.inv_vocab
        if rules.splitter == MECAB:
            splitters.load(MECAB, rules.dictionary)  # what is missing shows before any work

    def _words(self, text: str) -> Iterator[str]:
        whole = self.stored.whole_tokens
        for part in characters.split_around(text, whole):
            yield from [part] if part in whole else self._rules.split(part)

    def _pieces(self, word: str) -> Iterator[tuple[str, str]]:
        """Each of the word's tokens, with the letters that it stands for."""
        rules = self._rules
        vocab = self._cutter.vocab
        unknown = self.special.unk
        # The Japanese class cuts a word of never_split like any other.
        is_kept = rules.class_name == LEGACY and word in rules.never_split
        if word and (is_kept or rules.pieces == WORD or word in self.stored.whole_tokens):
            yield word if word in vocab else unknown, word
        elif rules.pieces == CHARACTER:
            for char in unicodedata.normalize("NFKC", word):
                yield char if char in vocab else unknown, char
        else:
            for part in word.split():
                first, *later = self._cutter.tokenize(part)
                yield first, part if first == unknown else first
                yield from ((piece, piece.removeprefix("##")) for piece in later)

    def tokenize(self, text: str | bytes) -> list[str]:
        return [token for word in self._words(as_text(text)) for token, _ in self._pieces(word)]

    def tokenize_with_offsets(self, text: str | bytes) -> characters.Located:
        text = as_text(text)
        pieces = [piece for word in self._words(text) for piece in self._pieces(word)]
        starts, ends = characters.locate(text, [letters for _, letters in pieces])
        return [token for token, _ in pieces], starts, ends

    def word_spans(self, text: str) -> list[tuple[int, int]]:
        words = [part for word in self._words(text) for part in word.split()]
        spans: list[tuple[int, int]] = []
        for start, end in zip(*characters.locate(text, words), strict=True):
            if (
                spans and start < spans[-1][1]
            ):  # one character, such as ㈱, has become several words
                spans[-1] = (spans[-1][0], end)
            elif start < end:
                spans.append((start, end))
        return spans

    def continuations(self, tokens: list[str]) -> list[bool]:
        if self._rules.splitter != MECAB:
            return super().continuations(tokens)
        if self._rules.pieces == CHARACTER:
            return self._inside_words(tokens, splitters.load(MECAB, self._rules.dictionary))
        return list(map(self.continues_word, tokens))
