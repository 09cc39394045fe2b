"""WordPiece with the tokens that a Hugging Face model adds, which are found before words are."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from bertlib.tokenizer import characters, offsets
from bertlib.tokenizer.interface import Tokenizer, as_text, as_texts

Part = tuple[int, int, str | None]  # a start, an end, and the added token there, if it is one


class WithAddedTokens(Tokenizer):
    def __init__(self, wordpiece: Tokenizer, tokens: list[str]) -> None:
        self._wordpiece, self.style = wordpiece, wordpiece.style
        self.vocab_file, self.do_lower_case = wordpiece.vocab_file, wordpiece.do_lower_case
        self.vocab, self.inv_vocab = wordpiece.vocab, wordpiece.inv_vocab
        self.vocab.update((token, index) for index, token in enumerate(tokens))
        self.inv_vocab.update((index, token) for token, index in self.vocab.items())
        # First those that are matched as they are written, then those in the normalized text.
        self._searches = []
        for normalized in (False, True):
            own = {
                "".join(self._letters(token.content, normalized)): token
                for token in self.style.added
                if token.normalized == normalized
            }
            patterns = [
                rf"(?<!\w){re.escape(text)}(?!\w)" if own[text].single_word else re.escape(text)
                for text in sorted(filter(None, own), key=len, reverse=True)
            ]
            if patterns:
                self._searches.append((normalized, re.compile("|".join(patterns)), own))

    def _letters(self, text: str, normalized: bool) -> Sequence[str]:
        return [_normalized(char, self.do_lower_case) for char in text] if normalized else text

    def _parts(self, text: str, shift: int = 0, step: int = 0) -> Iterator[Part]:
        if step == len(self._searches):
            yield shift, shift + len(text), None
            return
        normalized, pattern, tokens = self._searches[step]
        letters, done = self._letters(text, normalized), 0
        matches = list(pattern.finditer("".join(letters) if normalized else text))
        origins = [at for at, own in enumerate(letters) for _ in own] if matches else []
        for match in matches:
            start, end = origins[match.start()], origins[match.end() - 1] + 1
            yield from self._parts(text[done:start], shift + done, step + 1)
            yield shift + start, shift + end, tokens[match[0]].content
            done = end
        yield from self._parts(text[done:], shift + done, step + 1)

    def tokenize(self, text: str | bytes) -> list[str]:
        return self.convert_ids_to_tokens(self.encode_batch([text])[0])

    def encode_batch(self, texts: Iterable[str | bytes]) -> list[list[int]]:
        rows = [
            [(text[a:b], token) for a, b, token in self._parts(text)] for text in as_texts(texts)
        ]
        between = (text for row in rows for text, token in row if not token)
        ids = iter(self._wordpiece.encode_batch(between))
        return [
            [n for _, token in row for n in ([self.vocab[token]] if token else next(ids))]
            for row in rows
        ]

    def tokenize_with_offsets(self, text: str | bytes) -> offsets.Located:
        text, tokens, starts, ends = as_text(text), [], [], []
        for start, end, token in self._parts(text):
            own: offsets.Located = ([token or ""], [0], [end - start])
            own = own if token else self._wordpiece.tokenize_with_offsets(text[start:end])
            tokens += own[0]
            starts += [start + at for at in own[1]]
            ends += [start + at for at in own[2]]
        return tokens, starts, ends

    def word_spans(self, text: str) -> list[tuple[int, int]]:
        return [
            (start + first, start + after)
            for start, end, token in self._parts(text)
            for first, after in (
                [(0, end - start)] if token else self._wordpiece.word_spans(text[start:end])
            )
        ]

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        return self._wordpiece.decode(ids, after)


@functools.lru_cache(maxsize=1 << 16)
def _normalized(char: str, lower_case: bool) -> str:
    letters = characters.clean(char)
    if not lower_case:
        return letters
    apart = unicodedata.normalize("NFD", letters.lower())
    return "".join(letter for letter in apart if unicodedata.category(letter) != "Mn")
