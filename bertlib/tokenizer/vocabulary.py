"""Reading a WordPiece vocabulary, and telling which casing goes with it."""

import os
import re
from collections.abc import Container, Iterable
from typing import NamedTuple

from bertlib.data import text_files
from bertlib.data.files import Path
from bertlib.errors import UserError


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


def is_unused(token: str) -> bool:
    return bool(re.fullmatch(r"\[unused\d+\]", token))


def looks_lower_cased(tokens: Iterable[str]) -> bool:
    """Whether next to none of the ordinary tokens that could have a capital has one."""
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
