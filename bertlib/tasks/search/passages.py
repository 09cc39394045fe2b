"""Cuts a document that is longer than the model reads into overlapping passages."""

from collections.abc import Callable

WINDOWS = "windows"
TRUNCATE = "truncate"

Span = tuple[int, int]  # the passage is text[start:stop]

_FIRST_GUESS = 1024  # characters


def cut(text: str, fits: Callable[[str], bool]) -> list[Span]:
    """Gives passages that cover the text, each about as long as `fits` allows.

    Each begins with about the last quarter of the one before. They begin and end between words,
    unless no space is near, as in Chinese.
    """
    spans = []
    start = 0
    while (stop := start + _fitting_length(text, start, fits)) < len(text):
        stop = _word_start(text, stop, reach=(stop - start) // 4)
        spans.append((start, start + len(text[start:stop].rstrip())))
        overlap = (stop - start) // 4
        start = _word_start(text, stop - overlap, reach=overlap)
    return [*spans, (start, len(text))]


def _fitting_length(text: str, start: int, fits: Callable[[str], bool]) -> int:
    """How many characters from `start` on fit, to within 3%, and at least one.

    Each guess is tried, because a part of a text may get other tokens than it has in the whole.
    """
    rest = len(text) - start
    fitting = 1
    too_long = min(_FIRST_GUESS, rest)
    while fits(text[start : start + too_long]):
        if too_long == rest:
            return rest
        fitting = too_long
        too_long = min(2 * too_long, rest)
    while too_long - fitting > max(fitting // 32, 1):
        middle = (fitting + too_long) // 2
        if fits(text[start : start + middle]):
            fitting = middle
        else:
            too_long = middle
    return fitting


def _word_start(text: str, position: int, reach: int) -> int:
    """The last place after a space within `reach` before the position, or else the position."""
    places = range(position, position - reach, -1)
    return next((place for place in places if text[place - 1].isspace()), position)
