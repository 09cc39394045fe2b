"""Byte-level BPE and Unigram, run by the `tokenizers` library from a tokenizer.json."""

import functools
import json
import os
from collections.abc import Iterable, Sequence
from typing import Any

from bertlib.errors import UserError
from bertlib.tokenizer import characters, offsets
from bertlib.tokenizer.interface import AddedToken, Style, Tokenizer, as_text, as_texts

Json = dict[str, Any]

_SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
# Byte-level BPE spells a visible byte as itself, and the others with the characters from U+0100.
_INVISIBLE = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
_BYTE_OF = {chr(byte): byte for byte in range(256) if byte not in _INVISIBLE}
_BYTE_OF |= {chr(256 + number): byte for number, byte in enumerate(_INVISIBLE)}
_KANA_AND_IDEOGRAPHS = range(0xE3, 0xEA)  # their first bytes in UTF-8


class PipelineTokenizer(Tokenizer):
    def __init__(self, pipeline: Json, style: Style, path: str) -> None:
        self.vocab_file, self.style, self.do_lower_case = path, style, lowers_case(pipeline)
        self._engine = _compile(pipeline, path)
        self.vocab = dict(sorted(self._engine.get_vocab().items(), key=lambda item: item[1]))
        self.inv_vocab = {index: token for token, index in self.vocab.items()}
        self._added = {token.content for token in style.added}
        if moved := [t.content for t in style.added if self.vocab.get(t.content) != t.id]:
            raise UserError(f"{path}: the id of {moved[0]!r} leaves a gap. Restore the file.")
        self._is_byte_level = _SPACE_MARK not in self.vocab
        self._pad_id = self.vocab.get(style.special.pad, 0)
        # The library tells neither offsets nor normalized text, but one token a byte shows that.
        model = {"type": "BPE", "vocab": _BYTE_OF, "merges": []}
        steps = {"normalizer": pipeline.get("normalizer"), "pre_tokenizer": _BYTE_LEVEL}
        self._to_bytes = _compile(steps | {"model": model}, path)

    def _encode(self, text: str) -> list[int]:
        return self._engine.encode(_encodable(text), add_special_tokens=False).ids

    def tokenize(self, text: str | bytes) -> list[str]:
        return self.convert_ids_to_tokens(self._encode(as_text(text)))

    def encode_batch(self, texts: Iterable[str | bytes]) -> list[list[int]]:
        return list(map(self._encode, as_texts(texts)))

    def encode_within(self, texts: Sequence[str]) -> list[list[int]]:
        return self.encode_batch(t if t in self._added or not t else f" {t}" for t in texts)

    def tokenize_with_offsets(self, text: str | bytes) -> offsets.Located:
        text = _encodable(as_text(text))
        tokens = self.tokenize(text)
        spellings = [b"".join(self._spelling(token).split()) for token in tokens]
        unknown = self._spelling(self.special.unk)
        normalize = functools.cache(self._normalize)
        return tokens, *offsets.align(text, spellings, normalize, unknown, self.vocab)

    def _normalize(self, text: str) -> str:
        normalized = bytes(self._to_bytes.encode(text).ids).decode()
        return normalized if self._is_byte_level else normalized.replace(_SPACE_MARK, " ")

    def _spelling(self, token: str) -> bytes:
        if token in self._added:
            return token.encode()
        if self._is_byte_level:
            return bytes(_BYTE_OF.get(char, 32) for char in token)
        if len(token) == 6 and token.startswith("<0x"):  # a byte of an unknown character
            return bytes.fromhex(token[3:5])
        return token.replace(_SPACE_MARK, " ").encode()

    def word_spans(self, text: str) -> list[tuple[int, int]]:
        return offsets.word_spans(characters.normalize(text, False).split(), text, False)

    def continues_word(self, token: str) -> bool:
        first = self._spelling(token)[:1] or b" "
        return not (token in self._added or first.isspace() or first[0] in _KANA_AND_IDEOGRAPHS)

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        before, whole = (
            self._engine.decode(list(map(int, part)), skip_special_tokens=False)
            for part in (after, [*after, *ids])
        )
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
    normalizer = pipeline.get("normalizer") or {}
    steps = normalizer.get("normalizers", [normalizer])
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


def as_in_transformers(
    pipeline: Json, class_name: str, settings: Json, added: Iterable[AddedToken]
) -> Json:
    """The pipeline with what the other files say. Cutting and padding are left to `frame`."""
    splitter, adds_space = pipeline.get("pre_tokenizer") or {}, settings.get("add_prefix_space")
    if class_name == "XLMRobertaTokenizer":
        scheme = "never" if adds_space is False else "always"
        marker = {"type": "Metaspace", "replacement": _SPACE_MARK, "prepend_scheme": scheme}
        splitter = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, marker]}
    elif class_name == "RobertaTokenizer" and adds_space is not None:
        splitter = splitter | {"add_prefix_space": bool(adds_space)}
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
    single, (pair,) = engine.encode("a").ids, engine.encode_batch([("a", "a")])
    first, last, separators = single[0], single[-1], len(pair.ids) - 4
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
