"""Hugging Face's tokenizers: byte-level BPE, Unigram, and WordPiece with added tokens."""

import functools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from bertlib.errors import UserError
from bertlib.tokenizer import characters, unigram
from bertlib.tokenizer.interface import AddedToken, Style, Tokenizer, as_text, as_texts
from bertlib.tokenizer.unigram import SPACE_MARK

if TYPE_CHECKING:
    from bertlib.tokenizer.stored import StoredTokenizer

Json = dict[str, Any]
Part = tuple[int, int, str | None]  # a start, an end, and the added token there, if it is one

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
# Byte-level BPE spells a visible byte as itself, and the others with the characters from U+0100.
_INVISIBLE = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
_BYTE_OF = {chr(byte): byte for byte in range(256) if byte not in _INVISIBLE}
_BYTE_OF |= {chr(256 + number): byte for number, byte in enumerate(_INVISIBLE)}
_KANA_AND_IDEOGRAPHS = range(0xE3, 0xEA)  # their first bytes in UTF-8


class PipelineTokenizer(Tokenizer):
    """Byte-level BPE or Unigram, run by the tokenizers library."""

    def __init__(self, stored: "StoredTokenizer") -> None:
        pipeline, style, path = stored.pipeline or {}, stored.style, stored.path
        self.stored = stored
        self.vocab_file = path
        self.style = style
        self.word_splitter = stored.word_splitter
        self.do_lower_case = lowers_case(pipeline)
        self._engine = _compile(pipeline, path)
        self.vocab = dict(sorted(self._engine.get_vocab().items(), key=lambda item: item[1]))
        self.inv_vocab = {index: token for token, index in self.vocab.items()}
        self._added = {token.content for token in style.added}
        if moved := [t.content for t in style.added if self.vocab.get(t.content) != t.id]:
            raise UserError(f"{path}: the id of {moved[0]!r} leaves a gap. Restore the file.")
        self._is_byte_level = SPACE_MARK not in self.vocab
        self._pad_id = self.vocab.get(style.special.pad, 0)
        # The library tells neither offsets nor normalized text, but one token a byte shows that.
        model = {"type": "BPE", "vocab": _BYTE_OF, "merges": []}
        # It gets a character at a time, of which stripping would take each space.
        kept = [step for step in unigram.normalizing_steps(pipeline) if step.get("type") != "Strip"]
        normalizer = {"type": "Sequence", "normalizers": kept}
        steps = {"normalizer": normalizer, "pre_tokenizer": _BYTE_LEVEL}
        self._to_bytes = _compile(steps | {"model": model}, path)

    def _encode(self, text: str) -> list[int]:
        return self._engine.encode(_encodable(text), add_special_tokens=False).ids

    def tokenize(self, text: str | bytes) -> list[str]:
        return self.convert_ids_to_tokens(self._encode(as_text(text)))

    def encode_batch(self, texts: Iterable[str | bytes]) -> list[list[int]]:
        return list(map(self._encode, as_texts(texts)))

    def encode_within(self, texts: Sequence[str]) -> list[list[int]]:
        return self.encode_batch(t if t in self._added or not t else f" {t}" for t in texts)

    def tokenize_with_offsets(self, text: str | bytes) -> characters.Located:
        text = _encodable(as_text(text))
        tokens = self.tokenize(text)
        spellings = [b"".join(self._spelling(token).split()) for token in tokens]
        unknown = self._spelling(self.special.unk)
        normalize = functools.cache(self._normalize)
        starts, ends = characters.align(text, spellings, normalize, unknown, self.vocab)
        return tokens, starts, ends

    def _normalize(self, text: str) -> str:
        normalized = bytes(self._to_bytes.encode(text).ids).decode()
        return normalized if self._is_byte_level else normalized.replace(SPACE_MARK, " ")

    def _spelling(self, token: str) -> bytes:
        if token in self._added:
            return token.encode()
        if self._is_byte_level:
            return bytes(_BYTE_OF.get(char, 32) for char in token)
        if len(token) == 6 and token.startswith("<0x"):  # a byte of an unknown character
            return bytes.fromhex(token[3:5])
        return token.replace(SPACE_MARK, " ").encode()

    def _letters_of(self, token: str) -> str:
        return self._spelling(token).decode(errors="ignore")

    def word_spans(self, text: str) -> list[tuple[int, int]]:
        return characters.plain_word_spans(text)

    def continues_word(self, token: str) -> bool:
        first = self._spelling(token)[:1] or b" "
        return not (token in self._added or first.isspace() or first[0] in _KANA_AND_IDEOGRAPHS)

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        before = self._engine.decode(list(map(int, after)), skip_special_tokens=False)
        whole = self._engine.decode(list(map(int, [*after, *ids])), skip_special_tokens=False)
        return whole[len(os.path.commonprefix([before, whole])) :]

    def readable(self, ids: Iterable[int]) -> list[str]:
        return [self.decode([index]) for index in ids]

    @property
    def pad_id(self) -> int:
        return self._pad_id


def _encodable(text: str) -> str:
    """Half of a surrogate pair, which JSON can hold, becomes a question mark."""
    return text.encode(errors="replace").decode()


def _compile(pipeline: Json, path: str) -> Any:
    import tokenizers

    try:
        engine = tokenizers.Tokenizer.from_str(json.dumps({"version": "1.0"} | pipeline))
        # transformers needs a release before 1.0, which has no such step.
        return engine.compile() if hasattr(engine, "compile") else engine
    except Exception as error:  # those releases raise no narrower kind
        raise UserError(f"{path} is no valid tokenizer ({error}). Restore the file.") from error


def lowers_case(pipeline: Json) -> bool:
    steps = unigram.normalizing_steps(pipeline)
    return any(step.get("type") == "Lowercase" or step.get("lowercase") for step in steps)


def roberta_pipeline(vocab: Json, merge_lines: Iterable[str]) -> Json:
    """What a vocab.json and its merges.txt stand for."""
    merges = [line.split() for line in merge_lines if line.strip() and line[:8] != "#version"]
    frame = {"cls": ["<s>", vocab["<s>"]], "sep": ["</s>", vocab["</s>"]]}
    return {
        "version": "1.0",
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
        "pre_tokenizer": _BYTE_LEVEL,
        "post_processor": _BYTE_LEVEL | frame | {"type": "RobertaProcessing"},
        "decoder": _BYTE_LEVEL,
    }


def wordpiece_pipeline(stored: "StoredTokenizer", lower_case: bool) -> Json:
    """What a vocab.txt and its settings stand for, where the library has such steps."""
    special, rules = stored.style.special, stored.style.words
    vocab = {token: index for index, token in enumerate(stored.tokens)}
    added = {token: AddedToken(vocab[token], token, special=True) for token in special}
    added |= {token.content: token for token in stored.style.added}
    return {
        "version": "1.0",
        "added_tokens": [token._asdict() for token in sorted(added.values())],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": rules.splits_ideographs if rules else True,
            "strip_accents": rules.strips_accents if rules else lower_case,
            "lowercase": lower_case,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": vocab,
            "unk_token": special.unk,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": stored.max_word_length,
        },
        "post_processor": {
            "type": "BertProcessing",
            "cls": [special.cls, vocab[special.cls]],
            "sep": [special.sep, vocab[special.sep]],
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def as_in_transformers(
    pipeline: Json, class_name: str, settings: Json, added: Iterable[AddedToken]
) -> Json:
    """The pipeline with what the other files say. Cutting and padding are left to `frame`."""
    splitter = pipeline.get("pre_tokenizer") or {}
    adds_space = settings.get("add_prefix_space")
    if class_name == unigram.XLM_R:
        scheme = "never" if adds_space is False else "always"
        marker = {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme}
        splitter = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, marker]}
    elif class_name == "RobertaTokenizer":
        splitter = (splitter or _BYTE_LEVEL) | {"add_prefix_space": bool(adds_space)}
    return pipeline | {
        "model": {key: value for key, value in pipeline["model"].items() if key != "dropout"},
        "pre_tokenizer": splitter or None,
        "added_tokens": [token._asdict() for token in added],
        "truncation": None,
        "padding": None,
    }


def with_template(style: Style, pipeline: Json, tokens: list[str], path: str) -> Style:
    """Reads the special tokens around a text and a pair off what the library makes of "a"."""
    a = len(tokens)
    model = {"type": "WordLevel", "vocab": {"a": a}, "unk_token": "a"}
    engine = _compile({"model": model, "post_processor": pipeline.get("post_processor")}, path)
    single = engine.encode("a").ids
    (pair,) = engine.encode_batch([("a", "a")])
    first, last = single[0], single[-1]
    separators = len(pair.ids) - 4
    has_segments = any(pair.type_ids)
    if (
        single != [first, a, last]
        or max(first, last) >= a
        or separators < 1
        or pair.ids != [first, a, *[last] * separators, a, last]
        or pair.type_ids != [0] * (separators + 2) + [int(has_segments)] * 2
    ):
        raise UserError(
            f"{path} frames a text neither as BERT nor as RoBERTa does, with a special token at "
            "each end and separators in a pair. Mend its post_processor, or choose another model."
        )
    special = style.special._replace(cls=tokens[first], sep=tokens[last])
    return style._replace(special=special, separators=separators, has_segments=has_segments)


class WithAddedTokens(Tokenizer):
    """WordPiece with the tokens that a Hugging Face model adds, which are found before words."""

    def __init__(self, wordpiece: Tokenizer) -> None:
        self._wordpiece = wordpiece
        self.stored = wordpiece.stored
        self.style = wordpiece.style
        self.word_splitter = wordpiece.word_splitter
        self.vocab_file = wordpiece.vocab_file
        self.do_lower_case = wordpiece.do_lower_case
        self.vocab, self.inv_vocab = wordpiece.vocab, wordpiece.inv_vocab
        self.vocab.update((token, index) for index, token in enumerate(self.stored.tokens))
        self.inv_vocab.update((index, token) for token, index in self.vocab.items())
        # First those that are matched as they are written, then those in the normalized text.
        self._searches = []
        whole = [
            AddedToken(self.vocab[content], content, special=True)
            for content in self.stored.whole_tokens
        ]
        for normalized in (False, True):
            own = {
                "".join(self._letters(token.content, normalized)): token
                for token in (*self.style.added, *whole)
                if token.normalized == normalized
            }
            patterns = [
                rf"(?<!\w){re.escape(text)}(?!\w)" if own[text].single_word else re.escape(text)
                for text in sorted(filter(None, own), key=len, reverse=True)
            ]
            if patterns:
                self._searches.append((normalized, re.compile("|".join(patterns)), own))

    def _letters(self, text: str, normalized: bool) -> Sequence[str]:
        if not normalized:
            return text
        if self.style.words:
            return list(map(self.style.words.as_added_tokens_see, text))
        return [_normalized(char, self.do_lower_case) for char in text]

    def _parts(self, text: str, shift: int = 0, step: int = 0) -> Iterator[Part]:
        """Cuts a text at its added tokens. Each search runs on what the one before has left."""
        if step == len(self._searches):
            yield shift, shift + len(text), None
            return
        normalized, pattern, tokens = self._searches[step]
        letters = self._letters(text, normalized)
        done = 0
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

    def tokenize_with_offsets(self, text: str | bytes) -> characters.Located:
        text = as_text(text)
        tokens, starts, ends = [], [], []
        for start, end, token in self._parts(text):
            if token:
                pieces, firsts, afters = [token], [0], [end - start]
            else:
                pieces, firsts, afters = self._wordpiece.tokenize_with_offsets(text[start:end])
            tokens += pieces
            starts += [start + first for first in firsts]
            ends += [start + after for after in afters]
        return tokens, starts, ends

    def word_spans(self, text: str) -> list[tuple[int, int]]:
        spans = []
        for start, end, token in self._parts(text):
            own = [(0, end - start)] if token else self._wordpiece.word_spans(text[start:end])
            spans += [(start + first, start + after) for first, after in own]
        return spans

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        return self._wordpiece.decode(ids, after)

    def continuations(self, tokens: list[str]) -> list[bool]:
        return self._wordpiece.continuations(tokens)


@functools.lru_cache(maxsize=1 << 16)
def _normalized(char: str, lower_case: bool) -> str:
    letters = characters.clean(char)
    return characters.strip_accents(letters.lower()) if lower_case else letters
