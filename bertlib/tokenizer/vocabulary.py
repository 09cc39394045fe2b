"""Reading a WordPiece vocabulary, and telling which casing and which texts go with it."""

import os
import random
import re
from collections.abc import Container, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from bertlib.data import text_files
from bertlib.data.files import Path
from bertlib.errors import UserError, quoted
from bertlib.tokenizer import characters

if TYPE_CHECKING:
    from bertlib.tokenizer.interface import Tokenizer


class SpecialTokens(NamedTuple):
    pad: str
    unk: str
    cls: str
    sep: str
    mask: str


SPECIAL = SpecialTokens("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")

# Whether each family of Google's releases was trained on lower-cased text.
_RELEASE_IS_LOWER_CASED = {
    "uncased": True,
    "wwm_uncased": True,
    "multilingual": True,
    "chinese": True,
    "cased": False,
    "wwm_cased": False,
    "multi_cased": False,
}
_RELEASE_CHECKPOINT = re.compile(r"(?:^|[/\\])(\w+)_L-\d+_H-\d+_A-\d+[/\\]+bert_model\.ckpt")
_SPECIAL_TOKEN = re.compile(r"\[.+\]|<.+>")
# A lower-cased vocabulary may hold a few capitals that someone added afterwards.
_STRAY_CAPITALS_SHARE = 0.02

MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_SAMPLED_TEXTS = 1000
_SAMPLED_LENGTH = 1000  # characters of each
# English BERT knows the kana, and so loses only a fifth of Japanese: the ideographs, which carry
# its meaning. Of English and German it loses less than a thousandth.
_MOST_LOST_LETTERS = 0.1


def read_tokens(path: Path) -> list[str]:
    """Each line's token. Blank and repeated lines stay, since an id is a line number."""
    lines = text_files.read_lines(path, limit=text_files.MAX_TOKENIZER_SIZE)
    tokens = [line.strip() for line in lines]
    if not any(tokens):
        raise UserError(f"The vocabulary {path} is empty. Give a vocab.txt with a token a line.")
    return tokens


def require_tokens(vocab: Container[str], names: Iterable[str], path: Path) -> None:
    missing = [name for name in names if name not in vocab]
    if missing:
        raise UserError(
            f"The vocabulary {path} lacks {', '.join(missing)}. Give the vocab.txt of a BERT "
            "model, or add each missing token on a line of its own at the end."
        )


def unsupported(place: str, what: str) -> UserError:
    return UserError(
        f"The tokenizer of {place or '.'} is not supported: {what}. Choose a model with the "
        "tokenizer of BERT, RoBERTa, XLM-R, ALBERT or DeBERTa-v3. For Japanese and 50 other "
        f"languages there is {MULTILINGUAL_MODEL}."
    )


def is_unused(token: str) -> bool:
    return bool(re.fullmatch(r"\[unused\d+\]", token))


def looks_lower_cased(tokens: Sequence[str]) -> bool:
    """Whether next to none of the ordinary tokens has what lower-casing would have removed."""
    # In a script without capitals, that is its marks: the voicing of が, or a vowel of Hindi.
    caseless = (token for token in tokens if not token.isascii() and token.lower() == token.upper())
    with_marks = sum(token != characters.strip_accents(token) for token in caseless)
    if with_marks > _STRAY_CAPITALS_SHARE * len(tokens):
        return False
    with_case = [
        token
        for token in tokens
        if token.lower() != token.upper() and not _SPECIAL_TOKEN.fullmatch(token)
    ]
    with_capitals = sum(token != token.lower() for token in with_case)
    return with_capitals <= _STRAY_CAPITALS_SHARE * len(with_case)


def release_casing(checkpoint_path: Path) -> bool | None:
    """Whether the release that the checkpoint's folder names is lower-cased; None if no release."""
    release = _RELEASE_CHECKPOINT.search(os.fsdecode(checkpoint_path))
    return _RELEASE_IS_LOWER_CASED.get(release[1]) if release else None


def require_known_text(texts: Sequence[str], tokenizer: "Tokenizer", source: str) -> None:
    """Refuses texts of which the tokenizer cannot read most, judging by a fixed sample.

    `source` names the texts in the message, as a file's path does. The message offers
    --allow_unknown_text, so a caller leaves this check out where that flag is given.
    """
    chosen = random.Random(0).sample(range(len(texts)), min(len(texts), _SAMPLED_TEXTS))
    sample = [texts[index][:_SAMPLED_LENGTH] for index in sorted(chosen)]
    unknown_id = tokenizer.vocab.get(tokenizer.special.unk)
    unreadable = [
        text
        for text, ids in zip(sample, tokenizer.encode_batch(sample), strict=True)
        if unknown_id in ids and is_unreadable(text, tokenizer)
    ]
    share = sum(map(len, unreadable)) / max(sum(map(len, sample)), 1)
    if share > 0.5:
        raise UserError(
            f"{source}: the model cannot read {share:.0%} of this text. Its vocabulary has only "
            f"the unknown token {tokenizer.special.unk} for much of {quoted(unreadable[0])} and "
            f"its like. Choose a model for this language, such as {MULTILINGUAL_MODEL}, or give "
            "--allow_unknown_text to go on."
        )


def is_unreadable(text: str, tokenizer: "Tokenizer") -> bool:
    """Whether much of a text falls to the unknown token, of which one may stand for a sentence."""
    tokens, starts, ends = tokenizer.tokenize_with_offsets(text)
    lost = "".join(
        text[start:end]
        for token, start, end in zip(tokens, starts, ends, strict=True)
        if token == tokenizer.special.unk
    )
    if len(lost) > len("".join(text.split())) / 2:
        return True
    # An emoji takes the word that it touches with it, which says nothing about the language.
    lost_letters = sum(char.isalpha() and not char.isascii() for char in lost)
    return lost_letters > _MOST_LOST_LETTERS * sum(map(str.isalpha, text))
