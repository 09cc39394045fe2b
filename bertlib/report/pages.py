"""HTML pages that hold their own style and script, and the page of a model's attention."""

import base64
import hashlib
import html
import json
import math
import pathlib
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bertlib.data import files
from bertlib.errors import UserError

MAX_TOKENS = 512
MAX_VALUES = 10_000_000  # a page of 27 MB

_FOLDER = pathlib.Path(__file__).parent
_LEVELS = 65535  # a probability is stored in 16 bits


def filled(template: pathlib.Path, **fields: str) -> bytes:
    """The .html of that name with its .css and .js. The `fields` must be escaped already.

    Scripts named NAME_*.js come before NAME.js, which may use what they declare.
    """
    scripts = [*sorted(template.parent.glob(f"{template.name}_*.js")), template.with_suffix(".js")]
    script = "\n".join(path.read_text("utf-8") for path in scripts)
    style = template.with_suffix(".css").read_text("utf-8")
    page = template.with_suffix(".html").read_text("utf-8")
    own = {"style": style, "script": script}
    hashes = {f"{name}_hash": _hash(source) for name, source in own.items()}
    text = string.Template(page).substitute(fields | own | hashes)
    return text.encode(errors="replace")  # a path need not be valid Unicode


def _hash(source: str) -> str:
    """How the page's security policy names the one script and the one style that it allows."""
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


class View(NamedTuple):
    """One kind of attention."""

    name: str
    description: str
    queries: list[str]
    keys: list[str]
    probabilities: np.ndarray  # [layers, heads, queries, keys]


def check_attention_request(path: str, text: str) -> None:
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


def write_attention(path: str, model_name: str, text: str, views: Sequence[View]) -> None:
    # json escapes all beyond ASCII, U+2028 too. Without "<", nothing can end the script element.
    data = json.dumps({"levels": _LEVELS, "views": list(map(_as_json, views))})
    fields = {"model": html.escape(model_name), "text": html.escape(text)}
    with files.atomic_write(path, follow_link=True) as file:
        file.write(filled(_FOLDER / "attention_page", data=data.replace("<", "\\u003c"), **fields))


def _as_json(view: View) -> dict[str, Any]:
    fields = view._asdict()
    levels = np.rint(fields.pop("probabilities") * _LEVELS).astype("<u2")
    values = base64.b64encode(levels.tobytes()).decode()
    return fields | {"layers": levels.shape[0], "heads": levels.shape[1], "values": values}
