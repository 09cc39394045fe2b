"""A pre-training corpus, from its files to sentences and tokens. A blank line ends a document."""

import collections
import concurrent.futures
import contextlib
import html
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from tqdm import tqdm

from bertlib import console
from bertlib.data import files, text_files
from bertlib.errors import UserError
from bertlib.tokenizer.interface import Tokenizer

# Cuts a paragraph into sentences by a few rules about punctuation and capitals.


_CLOSERS = r"""["'’”»“«)\]」』）]*"""
# Marks that also serve inside a sentence count only before a space. The others always do.
_POSSIBLE_END = re.compile(
    rf"(?<![.!?…])(?P<marks>[.!?…]++){_CLOSERS}\s+(?=\S)|[。！？।॥؟۔።։]+[\"’”」』）]*\s*"
)
_WORD_BEFORE = re.compile(r"[\w.]*$")
_NEXT_LETTER = re.compile(r"\W{0,4}(\w?)")
_INITIALS = re.compile(r"(?:[^\W\d]{1,2}\.)*[^\W\d]")  # J, U.S, e.g, Ph.D
_ABBREVIATION = re.compile(
    "Mr|Mrs|Ms|Messrs|Dr|Prof|St|Mt|Gen|Col|Capt|Lt|Sgt|Gov|Sen|Rep|Rev|Hon|vs|cf|approx"
)
_ABBREVIATION_BEFORE_NUMBER = re.compile(
    "nos?|nr|figs?|eq|vol|pp|art|sec|ch|ca|al|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec", re.I
)


def split(paragraph: str) -> list[str]:
    sentences, start = [], 0
    for end in _POSSIBLE_END.finditer(paragraph):
        if end["marks"] is None or _ends_sentence(paragraph, end):
            sentences.append(paragraph[start : end.end()].strip())
            start = end.end()
    rest = paragraph[start:].strip()
    return [*sentences, rest] if rest else sentences


def _ends_sentence(paragraph: str, end: re.Match[str]) -> bool:
    following = _NEXT_LETTER.findall(paragraph[end.end() : end.end() + 5])[0]
    # In text without capitals, a small letter after the mark tells nothing.
    nearby = paragraph[max(0, end.start() - 500) : end.end() + 500]
    if following.islower() and not nearby.islower():
        return False
    if end["marks"] != ".":
        return True
    word = _WORD_BEFORE.findall(paragraph[max(0, end.start() - 12) : end.start()])[0]
    if following.isdigit() and _ABBREVIATION_BEFORE_NUMBER.fullmatch(word):
        return False
    is_initial = _INITIALS.fullmatch(word) and (word.isupper() or "." in word)
    return not (is_initial or _ABBREVIATION.fullmatch(word))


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
            texts = [[part for line in lines for part in split(line)] for lines in texts]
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


# A corpus as one file of token ids, in which each document is followed by [SEP] [CLS].


_STREAM_BATCH_SIZE = 1 << 20  # characters
_MOST_THREADS = 16
_MANY_UNKNOWN = 0.05

_Text = tuple[str, bool]  # and whether it ends its document


def read_token_stream(path: str, tokenizer: Tokenizer) -> np.ndarray:
    """The ids, which stay on disk."""
    return np.memmap(path, _id_type(tokenizer), "r")


def write_token_stream(
    path: str, corpus: Sequence[str], tokenizer: Tokenizer, encoding: str | None
) -> None:
    """In threads, as the tokenizers' kernels release Python's lock. Memory holds a batch each."""
    border, unk = [tokenizer.special_id("sep"), tokenizer.special_id("cls")], tokenizer.special.unk

    def encode(batch: list[_Text]) -> np.ndarray:
        ids, splits = tokenizer.encode_flat([text for text, _ in batch])
        ends = splits[1:][[is_last for _, is_last in batch]]
        return np.insert(ids, ends.repeat(2), border * len(ends))

    def encoded() -> Iterator[np.ndarray]:
        threads = min(os.cpu_count() or 1, _MOST_THREADS)
        waiting: collections.deque = collections.deque()
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            for batch in in_batches(_texts(corpus, encoding), _STREAM_BATCH_SIZE, _size):
                waiting.append(pool.submit(encode, batch))
                if len(waiting) > threads:
                    yield waiting.popleft().result()
            yield from (future.result() for future in waiting)

    tokens = unknown = 0
    with files.atomic_write(path) as file:
        for ids in tqdm(encoded(), "Tokenizing", disable=None, leave=False, unit="MB"):
            file.write(ids.astype(_id_type(tokenizer)).tobytes())
            tokens += np.isin(ids, border, invert=True).sum()
            unknown += (ids == tokenizer.vocab.get(unk, -1)).sum()
        if not tokens:
            raise no_text_error(corpus)
    if unknown > _MANY_UNKNOWN * tokens:
        console.warn(
            f"{unknown / tokens:.0%} of the tokens of {corpus[0]} are {unk}. Check --do_lower_case "
            "and --encoding, or use a vocabulary for this language."
        )


def _texts(corpus: Sequence[str], encoding: str | None) -> Iterator[_Text]:
    """A file's end ends a document too."""
    for path in corpus:
        passages = read_passages([path], encoding)
        passage = next(passages, None)
        while passage:
            following = next(passages, None)
            yield " ".join(passage.lines), not following or following.number != passage.number
            passage = following


def _size(text: _Text) -> int:
    return len(text[0]) + LINE_OVERHEAD


def _id_type(tokenizer: Tokenizer) -> str:
    return "<u2" if max(tokenizer.inv_vocab) < 1 << 16 else "<i4"


# Tokenizes a corpus by looking its words up, since nearly all of them have come before.
#
# The tokenizer then sees so little text that it seldom has to start TensorFlow, which would cost
# each worker more memory than all the rest of its work.


_MAX_WORDS = 500_000
_MAX_TOKENS = 4_000_000  # in a script without spaces, a word is a whole line
# An ideograph is a word of its own, so a space after one changes nothing. Without a few, the
# tokenizer would get a huge line of Chinese in one piece, and need a gigabyte for it.
_LONG_LINE = 100_000
_SOME_IDEOGRAPHS = re.compile(r"[\u4e00-\u9fff](?:[^ ]{0,1000}[\u4e00-\u9fff])?")


def _words(text: str) -> list[str]:
    return (_SOME_IDEOGRAPHS.sub(r"\g<0> ", text) if len(text) > _LONG_LINE else text).split(" ")


class WordCache:
    """Gives the tokenizer's own tokens, as no rule of BERT's reaches across a space."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._pieces: dict[str, tuple[str, ...]] = {}
        self._token_count = 0

    def tokenize(self, texts: list[str]) -> list[list[str]]:
        if self._tokenizer.style.added:  # as BPE and Unigram have too: spaces may matter
            ids = self._tokenizer.encode_within(texts)
            return list(map(self._tokenizer.convert_ids_to_tokens, ids))
        if len(self._pieces) > _MAX_WORDS or self._token_count > _MAX_TOKENS:
            self._pieces, self._token_count = {}, 0
        rows = list(map(_words, texts))
        self._learn(list(set().union(*rows).difference(self._pieces)))
        pieces_of = self._pieces.__getitem__
        return [list(itertools.chain.from_iterable(map(pieces_of, words))) for words in rows]

    def _learn(self, words: list[str]) -> None:
        ids, row_splits = self._tokenizer.encode_flat(words)
        # Equal tokens are one shared string, so that a token costs only its pointer.
        tokens = tuple(map(self._tokenizer.inv_vocab.__getitem__, ids.data))
        for word, (start, end) in zip(words, itertools.pairwise(row_splits.tolist()), strict=True):
            self._pieces[word] = tokens[start:end]
        self._token_count += len(tokens)
