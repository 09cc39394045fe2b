"""Tokenizes a corpus by looking its words up, since nearly all of them have come before.

The tokenizer then sees so little text that it seldom has to start TensorFlow, which would cost
each worker more memory than all the rest of its work.
"""

import itertools
import re
from typing import Any

_MAX_WORDS = 500_000
_MAX_TOKENS = 4_000_000  # in a script without spaces, a word is a whole line
# An ideograph is a word of its own, so a space after one changes nothing. Without a few, the
# tokenizer would get a huge line of Chinese in one piece, and need a gigabyte for it.
_LONG_LINE = 100_000
_SOME_IDEOGRAPHS = re.compile(r"[\u4e00-\u9fff](?:[^ ]{0,1000}[\u4e00-\u9fff])?")


def _words(text: str) -> list[str]:
    return (_SOME_IDEOGRAPHS.sub(r"\g<0> ", text) if len(text) > _LONG_LINE else text).split(" ")


class WordCache:
    """Gives the tokenizer's own tokens, as no rule of BERT's reaches across a space."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._pieces: dict[str, tuple[str, ...]] = {}
        self._token_count = 0

    def tokenize(self, texts: list[str]) -> list[list[str]]:
        if self._tokenizer.style.added:  # as BPE and Unigram have too: spaces may matter
            ids = self._tokenizer.encode_within(texts)
            return list(map(self._tokenizer.convert_ids_to_tokens, ids))
        if len(self._pieces) > _MAX_WORDS or self._token_count > _MAX_TOKENS:
            self._pieces, self._token_count = {}, 0
        rows = list(map(_words, texts))
        self._learn(list(set().union(*rows).difference(self._pieces)))
        pieces_of = self._pieces.__getitem__
        return [list(itertools.chain.from_iterable(map(pieces_of, words))) for words in rows]

    def _learn(self, words: list[str]) -> None:
        ids, row_splits = self._tokenizer.encode_flat(words)
        # Equal tokens are one shared string, so that a token costs only its pointer.
        tokens = tuple(map(self._tokenizer.inv_vocab.__getitem__, ids.data))
        for word, (start, end) in zip(words, itertools.pairwise(row_splits.tolist()), strict=True):
            self._pieces[word] = tokens[start:end]
        self._token_count += len(tokens)
