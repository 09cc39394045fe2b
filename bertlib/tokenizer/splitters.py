"""Finding the words of Japanese and Chinese, which are written without spaces."""

import functools
import importlib
import itertools
import os
import re
import threading
import warnings
from collections.abc import Callable, Sequence

from bertlib.errors import UserError, require_extra

MECAB, JIEBA, NONE = "mecab", "jieba", "none"
CHOICES = (MECAB, JIEBA, NONE)
DICTIONARIES = ("ipadic", "unidic_lite", "unidic")  # of MeCab
USUAL_DICTIONARY = "unidic_lite"

_KANA = re.compile(r"[\u3041-\u30ff\uff66-\uff9f]")
UNSPACED = re.compile(
    r"[\u3005-\u3007\u3041-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff66-\uff9f"
    r"\U00020000-\U0003ffff]"
)
_LEAST_UNSPACED = 0.2  # of a text's letters
_LEAST_KANA = 0.1  # of the unspaced ones. Japanese has about half.

# MeCab crashes on a very long text. So it gets parts, which end with a sentence if they can.
_PART = re.compile(r".{1,30000}\Z|.{1,30000}[。\n]|.{1,30000}", re.DOTALL)
# Its time is quadratic in a run of letters or of signs, so a space is put into a very long one.
_LONGEST_RUN = 2000
_RUN = re.compile(rf"\w{{1,{_LONGEST_RUN}}}|\W{{1,{_LONGEST_RUN}}}")
# It would take a NUL for the text's end, and half of a surrogate pair has no UTF-8.
_UNREADABLE = re.compile(r"[\0\ud800-\udfff]")

Split = Callable[[str], list[str]]


def suited_to(text: str) -> str | None:
    """The splitter for this text's script, or None if the text has spaces between its words."""
    unspaced = len(UNSPACED.findall(text))
    if unspaced <= _LEAST_UNSPACED * sum(map(str.isalpha, text)):
        return None
    return MECAB if len(_KANA.findall(text)) > _LEAST_KANA * unspaced else JIEBA


def require(name: str, dictionary: str = USUAL_DICTIONARY) -> None:
    """Refuses a splitter whose libraries are missing, with the command that installs them."""
    if name == MECAB:
        require_extra("Splitting Japanese into words", "japanese", "fugashi", dictionary)
    else:
        require_extra("Splitting Chinese into words", "chinese", "jieba")


@functools.cache
def load(name: str, dictionary: str) -> Split:
    """A function from a text to its words. `dictionary` is MeCab's."""
    require(name, dictionary)
    return _mecab(dictionary) if name == MECAB else _jieba()


def _mecab(dictionary: str) -> Split:
    import fugashi

    folder = importlib.import_module(dictionary).DICDIR
    if not os.path.isdir(folder):
        raise UserError(
            f"This model splits its words by the dictionary {dictionary}, which needs a download "
            f"of its own. Run: python -m {dictionary} download"
        )
    settings = os.path.join(folder, "mecabrc")
    tagger = fugashi.GenericTagger(f'-d "{folder}" -r "{settings}"')
    lock = threading.Lock()  # the next call overwrites the tagger's result

    def split(text: str) -> list[str]:
        text = _UNREADABLE.sub(" ", text)
        if len(text) > _LONGEST_RUN:
            text = _RUN.sub(
                lambda run: f"{run[0]} " if len(run[0]) == _LONGEST_RUN else run[0], text
            )
        parts = _PART.findall(text)
        with lock:
            return [word.surface for part in parts for word in tagger(part)]

    return split


def _jieba() -> Split:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of its own escapes and imports
        import jieba

    # Left to itself, it would unmarshal a cache from the temporary folder, where anyone can write.
    splitter = jieba.Tokenizer()
    splitter.FREQ, splitter.total = splitter.gen_pfdict(splitter.get_dict_file())
    splitter.initialized = True
    return splitter.lcut


def begin_inside_words(parts: Sequence[str], split: Split) -> list[bool]:
    """For each part of a text, whether it begins after the first letter of a word."""
    text = "".join(parts)
    inner: set[int] = set()
    end = 0
    for word in split(text):
        start = text.index(word, end)
        end = start + len(word)
        inner.update(range(start + 1, end))
    starts = list(itertools.accumulate(map(len, parts), initial=0))
    return [start in inner for start in starts[:-1]]
