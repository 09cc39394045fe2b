"""The page of a model's attention: its limits, and the data that its script draws."""

import base64
import html
import json
import math
import pathlib
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from bertlib.data import files
from bertlib.errors import UserError
from bertlib.report import pages
from bertlib.tokenizer.interface import Tokenizer

MAX_TOKENS = 512
MAX_VALUES = 10_000_000  # a page of 27 MB

_LEVELS = 65535  # a probability is stored in 16 bits


class Text(NamedTuple):
    """The tokens of one text, with the special ones that frame it."""

    name: str
    words: list[list[str]]  # each word's tokens
    direction: str  # "ltr" or "rtl"

    @classmethod
    def of(cls, name: str, ids: Sequence[int], tokenizer: Tokenizer) -> Self:
        reserved = tokenizer.reserved_tokens()
        tokens = tokenizer.convert_ids_to_tokens(ids)
        words: list[list[str]] = []
        letters = ""
        is_in_word = False
        for token, readable in zip(tokens, tokenizer.readable(ids), strict=True):
            if not (is_in_word and tokenizer.continues_word(token)):
                words.append([])
            words[-1].append(_label(token, readable))
            is_in_word = token not in reserved
            if is_in_word:
                letters += readable
        return cls(name, words, _direction(letters))


def _label(token: str, readable: str) -> str:
    """White space, and a part of a character's bytes, can be told only by the token's own name."""
    is_legible = readable.strip() and "\N{REPLACEMENT CHARACTER}" not in readable
    return readable.strip() if is_legible else token


def _direction(text: str) -> str:
    """That of most letters. A browser would go by the first, which is one of [CLS]."""
    kinds = list(map(unicodedata.bidirectional, text))
    return "rtl" if kinds.count("R") + kinds.count("AL") > kinds.count("L") else "ltr"


class View(NamedTuple):
    """One kind of attention, in which the tokens of `queries` look at those of `keys`."""

    name: str
    description: str
    queries: list[Text]
    keys: list[Text]
    probabilities: np.ndarray  # [layers, heads, queries, keys]


def check_request(path: str, text: str) -> None:
    if not path.lower().endswith((".html", ".htm")):
        raise UserError(f"--output_file is {path}. For attention, give a name that ends in .html.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"--text: character {error.start + 1} is not valid UTF-8. Set the terminal to UTF-8, "
            "or convert the text."
        ) from error


def require_room(shapes: Sequence[tuple[int, int, int]], what: str) -> None:
    """Refuses too large a page. A view's shape is its heads in all layers, queries and keys."""
    longest = max(max(shape[1:]) for shape in shapes)
    values = sum(map(math.prod, shapes))
    if longest > MAX_TOKENS or values > MAX_VALUES:
        fitting = min(math.isqrt(MAX_VALUES // sum(shape[0] for shape in shapes)), MAX_TOKENS)
        raise UserError(
            f"{what} has {longest:,} tokens, which make {values:,} attention values. A page holds "
            f"at most {MAX_TOKENS} tokens and {MAX_VALUES:,} values. With this model, shorten the "
            f"text to {fitting} tokens, the special ones included."
        )


def write(path: str, model_name: str, given: Sequence[str], views: Sequence[View]) -> None:
    """Writes the page. `given` are the user's texts, as they were before the tokenizer."""
    # json escapes all beyond ASCII, U+2028 too. Without "<", nothing can end the script element.
    data = json.dumps({"levels": _LEVELS, "views": list(map(_as_json, views))})
    page = pages.filled(
        pathlib.Path(__file__).with_suffix(""),
        model=html.escape(model_name),
        given="".join(f'<p dir="auto">{html.escape(text)}</p>' for text in given if text),
        data=data.replace("<", "\\u003c"),
    )
    with files.atomic_write(path, follow_link=True) as file:
        file.write(page)


def _as_json(view: View) -> dict[str, object]:
    levels = np.rint(view.probabilities * _LEVELS).astype("<u2")
    return {
        "name": view.name,
        "description": view.description,
        "queries": [text._asdict() for text in view.queries],
        "keys": [text._asdict() for text in view.keys],
        "layers": levels.shape[0],
        "heads": levels.shape[1],
        "values": base64.b64encode(levels.tobytes()).decode(),
    }
