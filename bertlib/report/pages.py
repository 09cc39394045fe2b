"""HTML pages that hold their own style and script."""

import base64
import hashlib
import pathlib
import string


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
