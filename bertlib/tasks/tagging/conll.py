"""CoNLL files: a word a line with its columns, and a blank line after each sentence."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from bertlib import console
from bertlib.errors import UserError, quoted
from bertlib.io import files, text_files

_DOCUMENT_START = "-DOCSTART-"
_SETTING = re.compile(r"# ?\w[\w. -]* = |# new(doc|par)$")  # as in "# sent_id = 4"
_WORD_HEADINGS = {"word", "words", "token", "tokens", "form", "text"}
_TAG_HEADINGS = {"tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags", "pos", "upos"}
_CONLLU_COLUMNS = 10
_CONLLU_NON_WORD = re.compile(r"\d+[-.]\d+")  # the id of a contraction, or of an empty node

_Line = tuple[int, list[str]]  # its number from 1, and its cells


class Columns(NamedTuple):
    word: int
    tag: int
    width: int


@dataclasses.dataclass(frozen=True)
class Sentence:
    words: list[str]
    tags: list[str]  # empty in an untagged file
    line_numbers: list[int]


@dataclasses.dataclass(frozen=True)
class ConllFile:
    path: files.Path
    lines: list[str]
    separator: str
    sentences: list[Sentence]
    columns: Columns

    def tag_places(self) -> dict[str, str]:
        """Each tag in the file, with the place where it first occurs."""
        places: dict[str, str] = {}
        for sentence in self.sentences:
            for tag, number in zip(sentence.tags, sentence.line_numbers, strict=False):
                if tag not in places:
                    places[tag] = f"{self.path}, line {number}"
        return places

    def write_with(self, path: files.Path, predicted: Iterable[Sequence[str]]) -> None:
        """Writes the same lines, with one more column on those that hold a word."""
        lines = list(self.lines)
        for sentence, tags in zip(self.sentences, predicted, strict=True):
            for number, tag in zip(sentence.line_numbers, tags, strict=True):
                lines[number - 1] += self.separator + tag
        files.write_text(path, "".join(f"{line}\n" for line in lines))


def read(
    path: files.Path,
    needs_tags: bool,
    word_column: int | None = None,
    tag_column: int | None = None,
    encoding: str | None = None,
    trained: Columns | None = None,
) -> ConllFile:
    """Columns count from 0. By default they are as `trained`, or the first and the last."""
    lines = [line.rstrip(" \t") for line in text_files.read_lines(path, encoding=encoding)]
    has_tabs = any("\t" in line for line in lines if _DOCUMENT_START not in line)
    blocks = list(_blocks(lines, has_tabs))
    _drop_header(blocks, path)
    if not any(blocks):
        raise UserError(f"{path} holds no words. Give a file with a word on each line.")
    width = _common_width(blocks, path, has_tabs)
    if trained and word_column is None:
        if width == trained.width and tag_column != trained.word:
            word_column = trained.word or None  # the first column is still checked for words
            tag_column = trained.tag if tag_column is None else tag_column
        elif trained.word and width > 1:
            raise UserError(
                f"{path} has {width} columns, and the model was trained on words in column "
                f"{trained.word} of {trained.width}. Give --word_column, counting from 0."
            )
    if word_column is None:
        _check_first_column(blocks, path, width)
        word_column = 0
    if word_column >= width:
        raise _no_such_column(path, "word_column", word_column, width)
    if tag_column is None:
        tag_column = width - 1 if word_column < width - 1 else width
    elif tag_column == word_column:
        raise UserError(f"Column {tag_column} cannot be both word and tag. Give --word_column.")
    elif needs_tags and tag_column >= width:
        raise _no_such_column(path, "tag_column", tag_column, width)
    if needs_tags and tag_column >= width:
        raise UserError(
            f"{path} has no column of tags after its words. Put a tab or a space between each "
            "word and its tag, or give --tag_column."
        )

    sentences = []
    for block in blocks:
        if width == _CONLLU_COLUMNS and word_column:
            block = [line for line in block if not _CONLLU_NON_WORD.fullmatch(line[1][0])]
        numbers = [number for number, _ in block]
        tags = [cells[tag_column] for _, cells in block] if tag_column < width else []
        if needs_tags and "" in tags:
            raise UserError(f"{path}, line {numbers[tags.index('')]}: the tag is empty. Add it.")
        if block:
            sentences.append(Sentence([cells[word_column] for _, cells in block], tags, numbers))
    separator = " " if width > 1 and not has_tabs else "\t"
    return ConllFile(path, lines, separator, sentences, Columns(word_column, tag_column, width))


def _blocks(lines: list[str], has_tabs: bool) -> Iterator[list[_Line]]:
    """The lines of each sentence. Where a file has tabs, a word may hold spaces."""
    block: list[_Line] = []
    has_columns = has_tabs or any(" " in line for line in lines if _DOCUMENT_START not in line)
    for number, line in enumerate([*lines, ""], 1):
        # A byte order mark is left where files were joined, unless it stands as a word.
        if not line.startswith("\ufeff ") and (has_columns or line != "\ufeff"):
            line = line.removeprefix("\ufeff")
        if not line or line.lstrip().startswith(_DOCUMENT_START):
            if block:
                yield block
            block = []
        elif block or not _is_comment(line, has_tabs):
            cells = line.split("\t") if has_tabs else re.findall("[^ ]+", line)
            block.append((number, [cell.strip() for cell in cells]))


def _is_comment(line: str, has_tabs: bool) -> bool:
    """A word may begin with "#" too, so the line must also not look like a word with a tag."""
    return bool(_SETTING.match(line)) or (has_tabs and line.startswith("# ") and "\t" not in line)


def _drop_header(blocks: list[list[_Line]], path: files.Path) -> None:
    if not blocks:
        return
    number, cells = blocks[0][0]
    headings = {cell.casefold() for cell in cells}
    if headings & _WORD_HEADINGS and (tag_headings := headings & _TAG_HEADINGS):
        later_lines = (line for block in blocks for line in block if line[0] != number)
        # POS is also a tag of the Penn Treebank.
        if not any(line[1][-1] == cells[-1] and "pos" in tag_headings for line in later_lines):
            console.say(f"{path}, line {number} is a header, and is skipped.")
            del blocks[0][0]


def _common_width(blocks: list[list[_Line]], path: files.Path, has_tabs: bool) -> int:
    """A line with fewer or more columns than the rest would put a word in the place of a tag."""
    width = Counter(len(cells) for block in blocks for _, cells in block).most_common(1)[0][0]
    for number, cells in (line for block in blocks for line in block):
        if len(cells) != width:
            between = "one tab" if has_tabs else "spaces (or tabs, if a word holds a space)"
            raise UserError(
                f"{path}, line {number}: {quoted(' '.join(cells))} has {len(cells)} column(s), but "
                f"most lines have {width}. Give each word its own line, with the same columns "
                f"and {between} between them."
            )
    return width


def _check_first_column(blocks: list[list[_Line]], path: files.Path, width: int) -> None:
    cells = [cells[0] for block in blocks for _, cells in block]
    if width > 1 and all(re.fullmatch(r"[\d.-]*", cell) for cell in cells):
        raise UserError(
            f"{path}: the first column holds only numbers or nothing, and no words. Give "
            "--word_column, counting from 0. CoNLL-U takes --word_column=1 --tag_column=3."
        )


def _no_such_column(path: files.Path, flag: str, column: int, width: int) -> UserError:
    return UserError(f"--{flag} is {column}, but {path} has {width} column(s). Count from 0.")
