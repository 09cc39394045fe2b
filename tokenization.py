"""BERT's tokenizer: text to words, words to word pieces, pieces to ids.

Importing this module does not import TensorFlow.
"""

import functools
import itertools
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from bertlib.data.files import Path
from bertlib.errors import UserError
from bertlib.tokenizer import characters, fast_wordpiece, interface, pipeline, vocabulary
from bertlib.tokenizer.interface import Tokenizer
from bertlib.tokenizer.reading import read_tokenizer
from bertlib.tokenizer.stored import StoredTokenizer
from bertlib.tokenizer.word_rules import WithWordRules

if TYPE_CHECKING:
    from bertlib.tokenizer.graph_tokenizer import GraphTokenizer

__all__ = [
    "BasicTokenizer", "FullTokenizer", "Tokenizer", "WordpieceTokenizer", "convert_by_vocab",
    "convert_ids_to_tokens", "convert_to_unicode", "convert_tokens_to_ids", "from_stored",
    "load_vocab", "printable_text", "validate_case_matches_checkpoint", "whitespace_tokenize",
]  # fmt: skip

Key = TypeVar("Key")
Value = TypeVar("Value")


def validate_case_matches_checkpoint(do_lower_case: bool, init_checkpoint: Path | None) -> None:
    """Raises ValueError if the checkpoint's folder names a release of the other casing."""
    lower_cased = vocabulary.release_casing(init_checkpoint or "")
    if lower_cased is not None and lower_cased != bool(do_lower_case):
        raise UserError(
            f"--do_lower_case={do_lower_case} contradicts {init_checkpoint}, a release trained on "
            f"{'lower-cased' if lower_cased else 'cased'} text. Use --do_lower_case={lower_cased}."
        )


def convert_to_unicode(text: str | bytes) -> str:
    """Reads bytes as UTF-8, dropping invalid ones as the original does. A str passes through."""
    return interface.as_text(text)


def printable_text(text: str | bytes) -> str:
    """The text as a str, for printing."""
    return convert_to_unicode(text)


def load_vocab(vocab_file: Path) -> dict[str, int]:
    """Each token's id, which is its line number from 0. A repeated token keeps the last."""
    return {token: index for index, token in enumerate(_read_tokens(os.fsdecode(vocab_file)))}


def _read_tokens(path: str) -> list[str]:
    if not path.endswith((".json", ".model")):
        return vocabulary.read_tokens(path)
    files = read_tokenizer(path)
    if files.pipeline:
        raise UserError(
            f"{path} is not WordPiece. Give its folder to FullTokenizer.from_pretrained."
        )
    return files.tokens


def convert_by_vocab(vocab: Mapping[Key, Value], items: Iterable[Key]) -> list[Value]:
    """Looks each item up. An unknown one raises KeyError."""
    return [vocab[item] for item in items]


def convert_tokens_to_ids(vocab: Mapping[str, int], tokens: Iterable[str]) -> list[int]:
    """Each token's id."""
    return convert_by_vocab(vocab, tokens)


def convert_ids_to_tokens(inv_vocab: Mapping[int, str], ids: Iterable[int]) -> list[str]:
    """Each id's token."""
    return convert_by_vocab(inv_vocab, ids)


def whitespace_tokenize(text: str) -> list[str]:
    """The runs of characters between white space."""
    return text.split()


class FullTokenizer(Tokenizer):
    """A BasicTokenizer, then a WordpieceTokenizer. It adds neither [CLS] nor [SEP].

    `vocab_file` has a token on each line. `do_lower_case` must be as the model was trained.
    """

    def __init__(self, vocab_file: Path, do_lower_case: bool = True) -> None:
        self.vocab_file = os.fsdecode(vocab_file)
        self.vocab = load_vocab(vocab_file)
        self.inv_vocab = {index: token for token, index in self.vocab.items()}
        self.basic_tokenizer = BasicTokenizer(do_lower_case)
        self.wordpiece_tokenizer = WordpieceTokenizer(self.vocab)
        self._kernels = fast_wordpiece.KernelCache()

    @classmethod
    def from_pretrained(cls, name: Path, do_lower_case: bool | None = None) -> Tokenizer:
        """The tokenizer of a checkpoint, a model folder or a hub name, with that model's casing.

        For a model with BPE, Unigram, added tokens or other words than BERT's, such as MeCab's,
        that is a Tokenizer of another class.
        """
        from bertlib.models.finding import find_model

        tokenizer = find_model(os.fsdecode(name), weights=False).tokenizer(do_lower_case)
        if cls is FullTokenizer or type(tokenizer) is not FullTokenizer:
            return tokenizer
        own = cls(tokenizer.vocab_file, tokenizer.do_lower_case)  # a program's subclass
        own._follow(tokenizer.stored)
        return own

    def _follow(self, files: StoredTokenizer) -> None:
        """Takes on what a model's files say beyond the vocabulary."""
        self.stored = files
        self.style = files.style
        self.word_splitter = files.word_splitter
        self.wordpiece_tokenizer.unk_token = files.style.special.unk
        self.wordpiece_tokenizer.max_input_chars_per_word = files.max_word_length
        self.basic_tokenizer.never_split = files.whole_tokens

    @functools.cached_property
    def stored(self) -> StoredTokenizer:  # type: ignore[override]
        return StoredTokenizer(_read_tokens(self.vocab_file))

    @property
    def do_lower_case(self) -> bool:
        return self.basic_tokenizer.do_lower_case

    @do_lower_case.setter
    def do_lower_case(self, value: bool) -> None:
        self.basic_tokenizer.do_lower_case = value

    def tokenize(self, text: str | bytes) -> list[str]:
        """The word pieces of a text. A word that the vocabulary cannot spell is one [UNK]."""
        words = self.basic_tokenizer.tokenize(text)
        return [piece for word in words for piece in self.wordpiece_tokenizer.tokenize(word)]

    def tokenize_with_offsets(self, text: str | bytes) -> tuple[list[str], list[int], list[int]]:
        """The tokens of `tokenize`, with starts and ends: token i is from text[starts[i]:ends[i]].

        Offsets count characters, also where the text is given as bytes.
        """
        if not _is_unchanged(self, FullTokenizer):
            return super().tokenize_with_offsets(convert_to_unicode(text))
        return characters.tokenize_with_offsets(self, convert_to_unicode(text))

    def word_spans(self, text: str) -> list[tuple[int, int]]:
        return characters.word_spans(self.basic_tokenizer.tokenize(text), text, self.do_lower_case)

    def encode_batch(self, texts: Iterable[str | bytes]) -> list[list[int]]:
        """For each text, the ids of what `tokenize` gives. Much faster for many texts at once."""
        ids, row_splits = self.encode_flat(texts)
        return [ids[start:end].tolist() for start, end in itertools.pairwise(row_splits.tolist())]

    def encode_flat(self, texts: Iterable[str | bytes]) -> tuple[np.ndarray, np.ndarray]:
        """All int32 ids end to end, and int64 splits: text i has ids[splits[i]:splits[i + 1]]."""
        listed = list(interface.as_texts(texts))
        chunks = fast_wordpiece.chunks(listed)
        if kernel := self._kernel_for(listed):
            parts = kernel.encode(chunks, self._encode_plainly)
        else:
            parts = list(map(self._encode_plainly, chunks))
        ids = [np.zeros(0, np.int32), *(own for own, _ in parts)]
        lengths = [np.zeros(1, np.int64), *(own for _, own in parts)]
        return np.concatenate(ids), np.concatenate(lengths).cumsum()

    def graph_tokenizer(self) -> "GraphTokenizer":
        """This tokenizer as a tf.Module: call it for ragged ids, or `pack` a model's inputs."""
        from bertlib.tokenizer.graph_tokenizer import GraphTokenizer

        if not self.is_standard():
            raise UserError(
                "A step of this tokenizer has been replaced, which a graph cannot follow. "
                "Use an unchanged FullTokenizer, or call this one through tf.py_function."
            )
        return GraphTokenizer(self._rules(), self.style, self.vocab_file)

    def is_standard(self) -> bool:
        """False once a program has swapped in a step, which only the plain path would follow."""
        return (
            _is_unchanged(self, FullTokenizer)
            and _is_unchanged(self, FullTokenizer, "convert_tokens_to_ids")
            and _is_unchanged(self.basic_tokenizer, BasicTokenizer)
            and _is_unchanged(self.wordpiece_tokenizer, WordpieceTokenizer)
            and self.wordpiece_tokenizer.vocab is self.vocab
            and hasattr(self, "_kernels")  # a subclass may have a constructor of its own
        )

    def _rules(self) -> fast_wordpiece.Rules:
        pieces = self.wordpiece_tokenizer
        return fast_wordpiece.Rules(
            self.vocab,
            self.do_lower_case,
            pieces.unk_token,
            pieces.max_input_chars_per_word,
            self.basic_tokenizer.never_split,
        )

    def _kernel_for(self, texts: list[str]) -> fast_wordpiece.Kernel | None:
        if not self.is_standard():
            return None
        return self._kernels.get(self._rules(), sum(map(len, texts)), self.may_import_tensorflow)

    def _encode_plainly(self, texts: list[str]) -> fast_wordpiece.IdsAndLengths:
        try:
            rows = [self.convert_tokens_to_ids(self.tokenize(text)) for text in texts]
        except KeyError as error:
            vocabulary.require_tokens(self.vocab, error.args, self.vocab_file)
            raise
        ids = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
        return ids, np.fromiter(map(len, rows), np.int64)


class BasicTokenizer:
    """Splits text into words: at white space, and around punctuation and CJK ideographs.

    With `do_lower_case`, words also lose their capitals and accents.
    """

    never_split: tuple[str, ...] = ()  # a Hugging Face model's [SEP] and its like, kept as written

    def __init__(self, do_lower_case: bool = True) -> None:
        self.do_lower_case = do_lower_case

    def tokenize(self, text: str | bytes) -> list[str]:
        """The words of a text."""
        words = []
        for part in characters.split_around(convert_to_unicode(text), self.never_split):
            if part in self.never_split:
                words.append(part)
            else:
                words += characters.normalize(part, self.do_lower_case).split()
        return words


class WordpieceTokenizer:
    """Cuts words into pieces of a vocabulary: "repainted" into "re", "##paint" and "##ed", say."""

    def __init__(
        self,
        vocab: dict[str, int],
        unk_token: str = vocabulary.SPECIAL.unk,
        max_input_chars_per_word: int = 200,
    ) -> None:
        self.vocab = vocab
        self.unk_token = unk_token
        self.max_input_chars_per_word = max_input_chars_per_word

    def tokenize(self, text: str | bytes) -> list[str]:
        """The pieces of words that have white space between them."""
        return [piece for word in convert_to_unicode(text).split() for piece in self._cut(word)]

    def _cut(self, word: str) -> list[str]:
        """Takes the longest known piece off the front until the word is used up."""
        if len(word) > self.max_input_chars_per_word:
            return [self.unk_token]
        pieces: list[str] = []
        while word:
            marker = "##" if pieces else ""
            for length in range(len(word), 0, -1):
                if (piece := marker + word[:length]) in self.vocab:
                    break
            else:
                return [self.unk_token]
            pieces.append(piece)
            word = word[length:]
        return pieces


# Private by name, but code written for the original calls them.
_is_whitespace = characters.is_whitespace
_is_control = characters.is_control
_is_punctuation = characters.is_punctuation


def _is_unchanged(part: object, owner: type, step: str = "tokenize") -> bool:
    """Whether that method of `part` is still the one that `owner` defines."""
    return getattr(getattr(part, step), "__func__", None) is getattr(owner, step)


def from_stored(files: StoredTokenizer, do_lower_case: bool | None) -> Tokenizer:
    """The tokenizer that a model's files describe: WordPiece, or one of Hugging Face's kinds."""
    if files.pipeline:
        files.pipeline_casing(do_lower_case)
        return pipeline.PipelineTokenizer(files)
    wordpiece = FullTokenizer(files.path, bool(do_lower_case))
    wordpiece._follow(files)
    tokenizer = WithWordRules(wordpiece, files.style.words) if files.style.words else wordpiece
    return pipeline.WithAddedTokens(tokenizer) if files.style.added else tokenizer


def with_original_rules(tokenizer: Tokenizer) -> Tokenizer:
    """This tokenizer, but with a literal [SEP] and very long words cut as the original does."""
    files = getattr(tokenizer, "stored", None)
    if files is None or not files.has_hub_rules:
        return tokenizer
    plain = from_stored(read_tokenizer(files.path, as_original=True), tokenizer.do_lower_case)
    plain.may_import_tensorflow = tokenizer.may_import_tensorflow
    return plain
