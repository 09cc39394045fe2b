"""A pre-training corpus, from its files to sentences and tokens. A blank line ends a document."""

import collections
import concurrent.futures
import contextlib
import html
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from tqdm import tqdm

from bertlib import console
from bertlib.data import files, table_files, text_files
from bertlib.data.table import TEXTS, Role
from bertlib.errors import UserError
from bertlib.tokenizer import splitters
from bertlib.tokenizer.interface import Tokenizer
from bertlib.tokenizer.vocabulary import require_known_text

# Sizes count characters, plus this for each line, so that they also bound the memory of short ones.
LINE_OVERHEAD = 16
PASSAGE_SIZE = 1 << 16
_BATCH_SIZE = 1 << 20

_TEXT_NAMES = ("text", "content", "body", "article", "document", "passage", "paragraph", "sentence")
_BINARY_TABLES = (".parquet", ".pq", ".xlsx", ".xlsm")
_JSON_FILES = (".json", ".jsonl", ".ndjson", ".ndjsonl")
_JSON_ARRAY = re.compile(r"\s*\[\s*\{")
_COLUMN_NAME = re.compile(r"[\w:#.-]*")
_QUOTED = re.compile(r'(?<![^\n\t,;|])"((?:[^"]++|"")*+)(?:"|$)')  # the sample may end inside
_SAMPLE_LINES = 100
_SAMPLE_FILES = 8

_ARTICLE_START = re.compile(r"<doc(?:\s+[\w:-]+\s*=[^<]*)?\s*>", re.IGNORECASE)
_ARTICLE_END = "</doc>"
_TITLE = re.compile(r"""\btitle=(["'])(.*)\1\s*>""")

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

_MAX_WORDS = 500_000  # in a WordCache
_MAX_TOKENS = 4_000_000  # in a script without spaces, a word is a whole line
# An ideograph is a word of its own, so a space after one changes nothing. Without a few, the
# tokenizer would get a huge line of Chinese in one piece, and need a gigabyte for it.
_LONG_LINE = 100_000
_SOME_IDEOGRAPHS = re.compile(r"[\u4e00-\u9fff](?:[^ ]{0,1000}[\u4e00-\u9fff])?")

_MOST_THREADS = 16
_MANY_UNKNOWN = 0.05

Item = TypeVar("Item")
Sentences = list[list[str]]  # as tokens
TokenizeLines = Callable[[list[str]], Sentences]
_Text = tuple[str, bool]  # and whether it ends its document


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


def read_passages(paths: Sequence[files.Path], encoding: str | None = None) -> Iterator[Passage]:
    """Streams the files as one text: as in the original, a file's end does not end a document."""
    passage = Passage(0, [])
    size = 0
    for path in paths:
        for line in _plain_lines(os.fspath(path), encoding):
            if passage.lines and (not line or size >= PASSAGE_SIZE):
                yield passage
                passage = Passage(passage.number if line else passage.number + 1, [])
                size = 0
            if line:
                passage.lines.append(line)
                size += len(line) + LINE_OVERHEAD
    if passage.lines:
        yield passage


def _plain_lines(path: str, encoding: str | None) -> Iterator[str]:
    """A file's stripped lines, whatever its form, with blank ones around each document."""
    extension = table_files.extension(path)
    if extension in _BINARY_TABLES:
        return _table_lines(path, encoding)
    raw_lines = text_files.read_lines(path, encoding=encoding, skip_bad_bytes=True)
    start = list(itertools.islice(raw_lines, _SAMPLE_LINES))
    raw_lines = itertools.chain(start, raw_lines)
    # The original's reader drops every CR.
    lines = (line.replace("\r", "").strip() for line in raw_lines)
    sample = [line for line in start if line.strip()]
    if not sample:
        return _without_tags(lines)

    is_array = extension in _JSON_FILES and _JSON_ARRAY.match("".join(sample[:2]))
    if is_array or _is_table(path, sample):
        if not (os.path.isfile(path) or files.is_remote(path)):  # a pipe is read only once
            path = files.MemoryFile.holding("\n".join(raw_lines).encode(), path)
        return _table_lines(path, encoding)
    first = _json_object(sample[0])
    if "text" in first or all(map(_json_object, sample)) or extension in _JSON_FILES:
        key = next((name for name in _TEXT_NAMES if name in first), "text")
        return _json_lines(path, lines, key)
    return _without_tags(lines)


def _is_table(path: str, sample: list[str]) -> bool:
    """Whether these first lines show a table. Commas alone do not, as prose may have any.

    It takes a header with a column of texts, or even rows in a file that is named as a table.
    """
    is_named_table = table_files.extension(path) in (".csv", ".tsv")
    # Quotes hide the delimiters and line ends inside a cell.
    text = _QUOTED.sub(lambda cell: cell[1] if cell[1].isidentifier() else "_", "\n".join(sample))
    for delimiter in "\t,;|":
        rows = [line.lower().split(delimiter) for line in text.split("\n")]
        first = rows[0]
        even_rows = sum(len(row) == len(first) > 1 for row in rows[1:])
        is_even = even_rows > 0.8 * (len(rows) - 1)
        if is_named_table:
            names = {cell.strip() for row in rows[:10] if len(row) > 1 for cell in row}
            if is_even or first == ["text"] or not names.isdisjoint(_TEXT_NAMES):
                return True
        is_header = all(map(_COLUMN_NAME.fullmatch, first)) and set(first) & set(_TEXT_NAMES)
        if is_header and is_even:
            return True
    return False


def _table_lines(path: str, encoding: str | None) -> Iterator[str]:
    """Each row's text is a document."""
    role = Role(TEXTS, _TEXT_NAMES)
    table = table_files.read_table(path, table_files.Options(encoding), [role])
    if not table.names_for(role):
        raise UserError(
            f"{path} is a table without a column of texts. {table.describe_columns()} Name that "
            "column 'text' in a header. If each line is plain text, name the file .txt."
        )
    columns = table.columns(role)
    console.say(f"{path} is a table: each cell of {table.headings(columns)[0]!r} is a document.")
    for _, (text,) in table.texts(columns):
        yield from _document_lines(text)


def _without_tags(lines: Iterable[str]) -> Iterator[str]:
    """Makes a document of each of WikiExtractor's articles, less its title and its blank lines."""
    in_article = False
    title = ""
    for line in lines:
        if line.startswith("<") and _ARTICLE_START.fullmatch(line):
            in_article = True
            named = _TITLE.search(line)
            title = html.unescape(named[2]) if named else ""
            yield ""
        elif line.startswith("<") and line.lower() == _ARTICLE_END:
            in_article = False
            yield ""
        elif not in_article:
            yield line
        elif line:
            if not title or html.unescape(line) != title:
                yield line.removesuffix(_ARTICLE_END).rstrip()
            title = ""
            if line.endswith(_ARTICLE_END):
                in_article = False
                yield ""


def _json_lines(path: str, lines: Iterable[str], key: str) -> Iterator[str]:
    """Each object's text, under this key, is a document. A text of null is an empty one."""
    for number, line in enumerate(lines, 1):
        text = _json_object(line).get(key, 0) if line else None
        if not isinstance(text, str | None):
            raise UserError(
                f"{path}, line {number}: no text is found in {line:.60}. "
                f'Give each line as {{"{key}": "..."}}.'
            )
        yield from _document_lines(text or "")


def _document_lines(text: str) -> list[str]:
    text = text.encode(errors="ignore").decode()  # less halves of surrogate pairs
    lines = (line.strip() for line in text.split("\n"))
    return ["", *(line for line in lines if line), ""]


def _json_object(line: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(row := json.loads(line), dict):
            return row
    return {}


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


def split(paragraph: str) -> list[str]:
    """Cuts a paragraph into sentences, by a few rules about punctuation and capitals."""
    sentences = []
    start = 0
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


def tokenize(
    passages: Iterable[Passage], tokenize_lines: TokenizeLines, split_sentences: bool = False
) -> Iterator[Document]:
    """Each passage as tokens. Sentences and passages that have none are left out."""
    for batch in in_batches(passages, _BATCH_SIZE):
        texts = [passage.lines for passage in batch]
        if split_sentences:
            texts = [[part for line in lines for part in split(line)] for lines in texts]
        rows = iter(tokenize_lines([line for lines in texts for line in lines]))
        for passage, lines in zip(batch, texts, strict=True):
            if sentences := [row for row in itertools.islice(rows, len(lines)) if row]:
                yield Document(passage.number, sentences)


def read_documents(
    paths: Sequence[files.Path],
    tokenizer: Tokenizer,
    encoding: str | None = None,
    split_sentences: bool = False,
) -> list[Document]:
    """The whole corpus as tokens, with each document in one piece."""
    documents: list[Document] = []
    passages = read_passages(paths, encoding)
    for part in tokenize(passages, line_tokenizer(tokenizer), split_sentences):
        if documents and documents[-1].number == part.number:
            documents[-1].sentences.extend(part.sentences)
        else:
            documents.append(part)
    return documents


def suited_splitter(paths: Sequence[str], encoding: str | None) -> str | None:
    """The word splitter for a corpus's script, judging by the starts of some of its files."""
    lines: list[str] = []
    for path in paths[:: math.ceil(len(paths) / _SAMPLE_FILES)]:
        if os.path.isfile(path) or files.is_remote(path):  # a pipe is read only once
            for passage in next(in_batches(read_passages([path], encoding), PASSAGE_SIZE), []):
                lines += passage.lines
    return splitters.suited_to("".join(line[:PASSAGE_SIZE] for line in lines))


def no_text_error(paths: Sequence[str]) -> UserError:
    others = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
    return UserError(
        f"The corpus ({paths[0]}{others}) is empty: it holds no words. Give plain text with a "
        "sentence a line, and a blank line between documents."
    )


def line_tokenizer(tokenizer: Tokenizer) -> TokenizeLines:
    """The quickest way to the tokens that lines have inside a longer text."""
    return WordCache(tokenizer).tokenize if tokenizer.is_standard() else tokenizer.tokenize_within


class WordCache:
    """Tokenizes by looking words up, since nearly all of a corpus's have come before.

    That gives BERT's own tokens, as none of its rules reaches across a space. The tokenizer then
    sees so little text that it seldom starts TensorFlow, which would double a worker's memory.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._pieces: dict[str, tuple[str, ...]] = {}
        self._token_count = 0

    def tokenize(self, lines: list[str]) -> Sentences:
        if len(self._pieces) > _MAX_WORDS or self._token_count > _MAX_TOKENS:
            self._pieces = {}
            self._token_count = 0
        rows = [_words(line) for line in lines]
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


def _words(text: str) -> list[str]:
    if len(text) > _LONG_LINE:
        text = _SOME_IDEOGRAPHS.sub(r"\g<0> ", text)
    return text.split(" ")


def read_token_stream(path: str, tokenizer: Tokenizer) -> np.ndarray:
    """The ids that `write_token_stream` wrote, which stay on disk."""
    return np.memmap(path, _id_type(tokenizer), "r")


def write_token_stream(
    path: str,
    corpus: Sequence[str],
    tokenizer: Tokenizer,
    encoding: str | None,
    allow_unknown_text: bool = False,
) -> None:
    """Writes a corpus as one file of token ids, in which [SEP] [CLS] follows each document.

    It works in threads, as the tokenizers' kernels release Python's lock. Each holds one batch.
    """
    border = [tokenizer.special_id("sep"), tokenizer.special_id("cls")]
    unk = tokenizer.special.unk

    def encode(batch: list[_Text]) -> np.ndarray:
        ids, splits = tokenizer.encode_flat([text for text, _ in batch])
        ends = splits[1:][[is_last for _, is_last in batch]]
        return np.insert(ids, ends.repeat(2), border * len(ends))

    def encoded() -> Iterator[np.ndarray]:
        threads = min(os.cpu_count() or 1, _MOST_THREADS)
        waiting: collections.deque = collections.deque()
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            for batch in in_batches(_texts(corpus, encoding), _BATCH_SIZE, _size):
                if not waiting and not allow_unknown_text:  # the first batch stands for all
                    require_known_text([text for text, _ in batch], tokenizer, corpus[0])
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
