"""Messages for the user. They go to standard error, which leaves standard output for results."""

import sys
from collections.abc import Sequence

from tqdm import tqdm

_is_muted = False


def mute(is_muted: bool) -> None:
    """Of several workers, only the chief tells how the run goes. All warn."""
    global _is_muted
    _is_muted = is_muted


def say(message: str) -> None:
    if not _is_muted:
        _write(message)


def warn(message: str) -> None:
    _write(f"Warning: {message}")


def progress(total: int, unit: str) -> tqdm:
    """A bar for work that proves slow, on a terminal only."""
    return tqdm(total=total, unit=f" {unit}", delay=3, leave=False, disable=_is_muted or None)


def aligned(rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """A table for the console: text to the left, and then numbers to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(widths[index]) if index < text_columns else cell.rjust(widths[index])
            for index, cell in enumerate(row)
        ).rstrip()
        for row in rows
    )


def _write(message: str) -> None:
    tqdm.write(message, file=sys.stderr)  # keeps a progress bar whole
    sys.stderr.flush()
