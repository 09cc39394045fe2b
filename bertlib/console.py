"""Messages for the user. They go to standard error, which leaves standard output for results."""

import contextlib
import os
import re
import sys
from collections.abc import Sequence
from typing import TextIO

from tqdm import tqdm

# What a terminal would obey, or would reorder the text for.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_is_muted = False

if sys.__stderr__ is None:
    # Started with 2>&-. The next file to be opened would get descriptor 2, and TensorFlow's logs.
    while (_descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(_descriptor, True)
    sys.stderr = sys.stderr or os.fdopen(_descriptor, "w", errors="replace")


def mute(is_muted: bool) -> None:
    """Of several workers, only the chief tells how the run goes. All warn."""
    global _is_muted
    _is_muted = is_muted


def say(message: str) -> None:
    if not _is_muted:
        write(message, sys.stderr)


def warn(message: str) -> None:
    write(f"Warning: {message}", sys.stderr)


def progress(total: int, unit: str) -> tqdm:
    """A bar for work that proves slow, on a terminal only."""
    return tqdm(total=total, unit=f" {unit}", delay=3, leave=False, disable=_is_muted or None)


def aligned(rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """A table for the console: text to the left, and then numbers to the right."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(widths[index]) if index < text_columns else cell.rjust(widths[index])
            for index, cell in enumerate(row)
        ).rstrip()
        for row in rows
    )


def printable(text: str, keep: str = "") -> str:
    """The text, with JSON's escapes for its control characters."""
    return _CONTROLS.sub(lambda m: m[0] if m[0] in keep else f"\\u{ord(m[0]):04x}", text)


def write(message: str, stream: TextIO | None, end: str = "\n") -> None:
    """The work goes on though nobody is left to read about it."""
    if stream is None:
        return
    try:
        tqdm.write(printable(message, keep="\n\t"), stream, end)  # keeps a progress bar whole
        stream.flush()
    except (OSError, ValueError):
        discard(stream)


def discard(stream: TextIO) -> None:
    """Sends the rest nowhere. Python would otherwise fail when it flushes the stream on exit."""
    with contextlib.suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
