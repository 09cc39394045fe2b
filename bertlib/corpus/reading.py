"""A pre-training corpus, from its files to tokens. A blank line ends a document."""

import contextlib
import html
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from bertlib import console
from bertlib.corpus import sentences
from bertlib.errors import UserError
from bertlib.io import text_files

# Sizes count characters, plus this for each line, so that they also bound the memory of short ones.
LINE_OVERHEAD = 16
PASSAGE_SIZE = 1 << 16
_BATCH_SIZE = 1 << 20
_ARTICLE_START = re.compile(r"<doc(?:\s+[\w:-]+\s*=[^<]*)?\s*>", re.IGNORECASE)
_JSON_NAME = re.compile(r"\.(nd)?jsonl?(\.gz)?$", re.IGNORECASE)
_ARTICLE_END = "</doc>"
_TITLE = re.compile(r"""\btitle=(["'])(.*)\1\s*>""")

Item = TypeVar("Item")
Sentences = list[list[str]]  # as tokens
TokenizeTexts = Callable[[list[str]], Iterable[list[str]]]


class Passage(NamedTuple):
    """A document's text, or part of a long one. The parts share their document's number."""

    number: int
    lines: list[str]

    def size(self) -> int:
        return sum(map(len, self.lines)) + LINE_OVERHEAD * len(self.lines)


class Document(NamedTuple):
    """A passage or a whole document, as tokens. Neither it nor any sentence is empty."""

    number: int
    sentences: Sentences


def read_passages(paths: Sequence[str], encoding: str | None = None) -> Iterator[Passage]:
    """Streams the files as one text: as in the original, a file's end does not end a document."""
    passage, size = Passage(0, []), 0
    for path in paths:
        for line in _plain_lines(path, encoding):
            if passage.lines and (not line or size >= PASSAGE_SIZE):
                yield passage
                passage, size = Passage(passage.number + (not line), []), 0
            if line:
                passage.lines.append(line)
                size += len(line) + LINE_OVERHEAD
    if passage.lines:
        yield passage


def _plain_lines(path: str, encoding: str | None) -> Iterator[str]:
    """A file's stripped lines. WikiExtractor's articles, in tags or JSON, come between blank ones.

    Inside an article a blank line ends only a paragraph, and is left out, as the title is.
    """
    in_article, title, is_json = False, "", True if _JSON_NAME.search(str(path)) else None
    lines = text_files.read_lines(path, encoding=encoding, skip_bad_bytes=True)
    for number, line in enumerate(lines, 1):
        line = line.replace("\r", "").strip()  # the original's reader drops every CR
        if line and is_json is None:  # the first line tells
            is_json = "text" in (keys := _json_object(line))
            if keys and not is_json:
                console.warn(f'{path} is read as plain text, since its JSON has no key "text".')
        if line and is_json:
            text = _json_text(line, f"{path}, line {number}")
            yield from ("", *filter(None, map(str.strip, text.split("\n"))), "")
            continue
        if line.startswith("<") and (
            _ARTICLE_START.fullmatch(line) or line.lower() == _ARTICLE_END
        ):
            in_article, named = line[1] != "/", _TITLE.search(line)
            title = html.unescape(named[2]) if named else ""
            yield ""
        elif not in_article:
            yield line
        elif line:
            if not title or html.unescape(line) != title:
                yield line.removesuffix(_ARTICLE_END).rstrip()
            in_article, title = not line.endswith(_ARTICLE_END), ""
            if not in_article:
                yield ""


def _json_object(line: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(row := json.loads(line), dict):
            return row
    return {}


def _json_text(line: str, place: str) -> str:
    """A text of null is an empty document."""
    if not isinstance(text := _json_object(line).get("text", 0), str | None):
        raise UserError(
            f'{place}: no text is found in {line:.60}. Give each line as {{"text": "..."}}.'
        )
    return (text or "").encode(errors="ignore").decode()  # less halves of surrogate pairs


def in_batches(
    items: Iterable[Item], batch_size: int, size_of: Callable[[Any], int] = Passage.size
) -> Iterator[list[Item]]:
    """Each batch but the last has just reached `batch_size`."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= batch_size:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def tokenize(
    passages: Iterable[Passage], tokenize_texts: TokenizeTexts, split_sentences: bool = False
) -> Iterator[Document]:
    for batch in in_batches(passages, _BATCH_SIZE):
        texts = [passage.lines for passage in batch]
        if split_sentences:
            texts = [[part for line in lines for part in sentences.split(line)] for lines in texts]
        rows = iter(tokenize_texts(list(itertools.chain.from_iterable(texts))))
        for passage, lines in zip(batch, texts, strict=True):
            if kept := list(filter(None, itertools.islice(rows, len(lines)))):
                yield Document(passage.number, kept)


def read_documents(
    paths: Sequence[str],
    tokenize_texts: TokenizeTexts,
    encoding: str | None = None,
    split_sentences: bool = False,
) -> list[Document]:
    """The whole corpus, with each document in one piece."""
    documents: list[Document] = []
    for part in tokenize(read_passages(paths, encoding), tokenize_texts, split_sentences):
        if documents and documents[-1].number == part.number:
            documents[-1].sentences.extend(part.sentences)
        else:
            documents.append(part)
    return documents


def no_text_error(paths: Sequence[str]) -> UserError:
    others = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
    return UserError(
        f"The corpus ({paths[0]}{others}) is empty: it holds no words. Give plain text with a "
        "sentence a line, and a blank line between documents."
    )
