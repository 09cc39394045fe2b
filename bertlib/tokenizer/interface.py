"""What the rest of the library may ask of a tokenizer. Special tokens are known to it alone."""

import abc
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from bertlib.tokenizer import vocabulary


class Row(NamedTuple):
    ids: list[int]  # with the special tokens
    first_length: int  # how many of them are in segment 0
    is_truncated: bool = False


def fit_pair(length_a: int, length_b: int, budget: int) -> tuple[int, int]:
    """The lengths left when the longer text (B on a tie) is cut until both fit the budget."""
    kept_a = min(length_a, max(budget - length_b, (budget + 1) // 2))
    return kept_a, min(length_b, budget - kept_a)


class Tokenizer(abc.ABC):
    vocab_file: str
    vocab: dict[str, int]
    inv_vocab: dict[int, str]
    do_lower_case: bool
    special = vocabulary.SPECIAL

    @abc.abstractmethod
    def tokenize(self, text: str) -> list[str]: ...

    @abc.abstractmethod
    def tokenize_with_offsets(self, text: str) -> tuple[list[str], list[int], list[int]]: ...

    @abc.abstractmethod
    def word_spans(self, text: str) -> list[tuple[int, int]]:
        """The start and end of each word, before it is cut into pieces."""

    @abc.abstractmethod
    def encode_flat(self, texts: Iterable[str | bytes]) -> tuple[np.ndarray, np.ndarray]: ...

    @abc.abstractmethod
    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text of `ids`. Where they come `after` others, with the space that is due."""

    def convert_tokens_to_ids(self, tokens: Iterable[str]) -> list[int]:
        return [self.vocab[token] for token in tokens]

    def convert_ids_to_tokens(self, ids: Iterable[int]) -> list[str]:
        return [self.inv_vocab[index] for index in ids]

    def encode_batch(self, texts: Iterable[str | bytes]) -> list[list[int]]:
        """For each text, the ids of what `tokenize` gives. Much faster for many texts at once."""
        ids, row_splits = self.encode_flat(texts)
        return [ids[start:end].tolist() for start, end in itertools.pairwise(row_splits.tolist())]

    def encode_words(self, words: Sequence[str]) -> list[list[int]]:
        """Each word's ids, as it would have them inside a text. Each gets at least one."""
        return [ids or [self.special_id("unk")] for ids in self.encode_batch(words)]

    def special_id(self, role: str) -> int:
        """The id of "pad", "unk", "cls", "sep" or "mask"."""
        token = getattr(self.special, role)
        if token not in self.vocab:
            vocabulary.require_tokens(self.vocab, [token], self.vocab_file)
        return self.convert_tokens_to_ids([token])[0]

    def special_count(self, is_pair: bool = False) -> int:
        """How many tokens `frame` adds. One of them comes first, and one last."""
        return 3 if is_pair else 2

    def frame(self, a: Sequence[int], b: Sequence[int], max_length: int) -> Row:
        """[CLS] A [SEP], or with a second text [CLS] A [SEP] B [SEP], cut to fit."""
        budget = max_length - self.special_count(bool(b))
        kept_a, kept_b = fit_pair(len(a), len(b), budget)
        separator = self.special_id("sep")
        ids = [self.special_id("cls"), *a[:kept_a], separator]
        ids += [*b[:kept_b], separator] if kept_b else []
        return Row(ids, kept_a + 2, kept_a + kept_b < len(a) + len(b))

    def unwritten_ids(self, vocab_size: int) -> list[int]:
        """The ids that a model must not write: those of no token, and special ones but the end."""
        banned = {None, "", *self.special} - {self.special.sep}
        return [
            index
            for index in range(vocab_size)
            if (token := self.inv_vocab.get(index)) in banned or vocabulary.is_unused(token or "")
        ]
