"""An HTML page that holds its own style and script, and may load nothing else."""

import base64
import hashlib
import pathlib
import string


def filled(template: pathlib.Path, **fields: str) -> bytes:
    """The .html of that name with its .css and .js. The `fields` must be escaped already."""
    parts = (template.with_suffix(suffix) for suffix in (".html", ".css", ".js"))
    page, style, script = (part.read_text("utf-8") for part in parts)
    own = {"style": style, "script": script}
    hashes = {f"{name}_hash": _hash(source) for name, source in own.items()}
    text = string.Template(page).substitute(fields | own | hashes)
    return text.encode(errors="replace")  # a path need not be valid Unicode


def _hash(source: str) -> str:
    """How the page's security policy names the one script and the one style that it allows."""
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
