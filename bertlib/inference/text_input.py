"""What a predictor is asked: checks of Python arguments, and the reading of input files."""

import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bertlib import console
from bertlib.data import questions, table_files, table_output, text_files
from bertlib.data.delimited import is_id_name, name_key
from bertlib.data.table import TEXTS, JsonRow, Role, Table
from bertlib.data.table_output import Cells
from bertlib.errors import UserError, listed, quoted
from bertlib.settings import setting
from bertlib.tokenizer.sequences import PAIR_MARK, Pair, mark_in, split_pair

Texts = str | Iterable[str]
TextsOrPairs = str | Iterable[str | Sequence[str]]
# What a line asks: a text, a pair, or a question and its choices. Or why it cannot be read.
Request = str | tuple[str, ...] | UserError
Result = dict[str, Any]

CHOOSE = "choose"

_Rows = Iterator[tuple[str, list[str]]]  # each row's place and texts

_ONE_TEXT_TASKS = ("fill_mask", "tag", "generate")
_TABLE_EXTENSIONS = (".csv", ".tsv", ".parquet", ".xlsx")
_ROWS_AT_ONCE = 1024

# The usual names of keys and columns, the likeliest first.
_PAIRS = [["text_a", "text_b"], ["text", "text_b"], ["text", "text_pair"], ["question", "context"]]
_OTHER_PAIRS = [
    ["premise", "hypothesis"],
    ["sentence_a", "sentence_b"],
    *([f"{name}1", f"{name}2"] for name in ("sentence", "question", "text")),
    *(
        [query, passage]
        for query in ("query", "question")
        for passage in ("text", "passage", "document", "context", "sentence")
    ),
]
_SINGLES = [["text_a"], ["question"], ["text"], ["sentence"], ["query"]]
# How the name of a pair's half ends, as in "search_query", "passage_text" or "Sentence 2".
_HALF_NAME = re.compile(
    r"((^q|query|queries|question|passage|premise|hypothesis|claim|evidence|anchor)s?(_text)?"
    r"|(text|sentence)[ _-]?(\d|[ab]|pair))$"
)
_TEXT_NAME = re.compile(
    r"(text|doc|document|sentence|title|body|content|abstract|answer|response|candidate)s?$"
)
_METADATA_NAME = re.compile("label|class|categor|intent|topic|tag|source|author|name|date|time|url")
# Five words, or a run of a script without spaces.
_PROSE = re.compile(r"([^\W\d_]+[\W_]*\s+){4}[^\W\d_]|[\u0e00-\u0e7f\u3040-\u9fff]{8}")


class InputSettings(table_files.FormSettings):
    input_format: str | None = setting(
        None,
        "By default, as the file's name or first line says.",
        choices=("text", "jsonl", "table"),
    )
    text_columns: list[str] | None = setting(
        None, "The one or two columns or JSON keys that hold the texts, if their names do not tell."
    )
    choice_columns: list[str] | None = setting(None, questions.COLUMNS_HELP)
    header: bool | None = setting(None, "Whether a table has a header, where it does not show it.")


def require_positive(**numbers: int) -> None:
    for name, number in numbers.items():
        if not isinstance(number, int | np.integer) or number < 1:
            raise UserError(f"{name} is {number!r}, but must be a whole number from 1.")


def as_texts(texts: Texts) -> list[str]:
    """Checks a list of strings. One string counts as a list of one."""
    items = as_list(texts)
    for number, item in enumerate(items):
        if not isinstance(item, str):
            raise UserError(f"Item {number} is {item!r:.60}, but must be a string.")
    return items


def as_pairs(texts: TextsOrPairs) -> list[Pair]:
    """Checks a list of strings and pairs of strings. A string gets an empty second part."""
    if isinstance(texts, tuple) and len(texts) == 2 and _are_strings(texts):
        raise UserError(
            "A tuple of two strings could be one pair or two texts. Write [(a, b)] or [a, b]."
        )
    pairs = []
    for number, item in enumerate(as_list(texts)):
        parts = list(item) if isinstance(item, list | tuple | np.ndarray) else [item, ""]
        if len(parts) != 2 or not _are_strings(parts):
            raise UserError(f"Item {number} is {item!r:.60}, but must be a string or two strings.")
        pairs.append((parts[0], parts[1]))
    return pairs


def as_questions(questions: TextsOrPairs, contexts: Texts | None) -> list[Pair]:
    """Pairs each question with its context. One context may serve all the questions."""
    items = as_list(questions)
    if contexts is None:
        if any(isinstance(item, str) for item in items):
            raise UserError(
                "A question needs its context. Give contexts, or [(question, context)]."
            )
        return as_pairs(items)
    asked = as_texts(items)
    passages = [contexts] * len(asked) if isinstance(contexts, str) else as_texts(contexts)
    if len(asked) != len(passages):
        raise UserError(
            f"There are {len(asked)} questions and {len(passages)} contexts. "
            "Give a context for each question, or one string for all."
        )
    return list(zip(asked, passages, strict=True))


def as_list(items: Any) -> list[Any]:
    """Checks a list. One string counts as a list of one."""
    if isinstance(items, str):
        return [items]
    # A dict or a data frame would yield its keys.
    if not isinstance(items, Iterable) or isinstance(items, dict) or hasattr(items, "columns"):
        raise UserError(f"Got a {type(items).__name__}. Give a string, or a list of them.")
    return list(items)


def _are_strings(parts: Iterable[Any]) -> bool:
    return all(isinstance(part, str) for part in parts)


class Asked(NamedTuple):
    """A line or a row of the input."""

    place: str
    request: Request
    cells: Cells  # as the user gave them; a table's only if the reader `keeps_rows`
    is_row: bool = False  # of a table or of JSON Lines, and not a line of plain text
    indents: Sequence[int] = (0, 0)  # the white space that each text has lost at its start
    is_padding: bool = False  # a table's row of empty cells, which only `keeps_rows` lets through


class RequestReader:
    """Reads what a task is asked, as its method takes it.

    `context` is that of all questions. `trained` is a classifier's record of the columns that it
    was trained on. With `keeps_rows`, a table's rows come whole, and its empty ones too.
    """

    def __init__(
        self,
        task: str,
        settings: InputSettings,
        context: str | None = None,
        trained: Mapping[str, Any] | None = None,
        keeps_rows: bool = False,
    ) -> None:
        if settings.choice_columns and task != CHOOSE:
            raise UserError(f"--choice_columns belongs to {CHOOSE}, but the task is {task}.")
        if len(settings.text_columns or ()) > 2 and task != CHOOSE:
            raise UserError("--text_columns names more than two. Give one text, or a pair.")
        self.table: Table | None = None  # once it is open
        self._task = task
        self._settings = settings
        self._context = context
        self._keeps_rows = keeps_rows
        self._usual_names = _PAIRS + _OTHER_PAIRS + _SINGLES
        if task in _ONE_TEXT_TASKS:
            self._usual_names = _PAIRS + _SINGLES
        self._trained = trained or {}
        self._trained_names = list(map(name_key, self._trained.get("text_names", ())))
        if self._trained_names:
            self._usual_names = [self._trained_names, *self._usual_names]
        self._has_warned = False
        self._wanted = questions.Wanted(
            settings.text_columns or (), settings.choice_columns or (), trained=self._trained
        )

    def batches(self, source: str | list[str]) -> Iterator[list[Asked]]:
        """Yields what a file, standard input or a list of texts asks, a batch at a time."""
        settings = self._settings
        if isinstance(source, list):
            return self._of_lines("--text", [source], settings.input_format or "text")
        input_format = settings.input_format or _format_by_name(source, settings)
        is_piped = source in text_files.STANDARD_INPUT_PATHS
        if input_format == "table":
            read = self._of_questions if self._task == CHOOSE else self._of_table
            return read("/dev/stdin" if is_piped else source)
        lines = text_files.read_with_errors(source, settings.encoding)
        return self._of_lines(
            text_files.STANDARD_INPUT if is_piped else source, lines, input_format
        )

    def _of_lines(
        self, name: str, batches: Iterable[list], input_format: str | None
    ) -> Iterator[list[Asked]]:
        numbers = itertools.count(1)
        for lines in batches:
            first = next((line for line in lines if isinstance(line, str) and line.strip()), None)
            if first and not input_format:
                input_format = _format_by_line(name, first, self._settings)
            batch = []
            for line in lines:
                place = f"{name}, line {next(numbers)}"
                try:
                    if isinstance(line, UserError):
                        raise line
                    read = self._of_json if input_format == "jsonl" else self._of_line
                    batch.append(read(line, place))
                except UserError as error:
                    batch.append(Asked(place, error, {}))
            yield batch

    def _of_line(self, line: str, place: str) -> Asked:
        texts = self._line_texts(line)
        lost = _indent(line) - _indent(texts[0])
        others = texts[1:] if any(texts[1:]) else []
        cells = _named([line[:lost] + texts[0], *others])
        return Asked(place, self._request(texts, place), cells, indents=(lost, 0))

    def _of_table(self, path: str) -> Iterator[list[Asked]]:
        settings = self._settings
        given = settings.text_columns or ()
        role = Role(TEXTS, self._usual_names, flag="text_columns", given=given, by_width={1: [0]})
        table = table_files.read_table(path, settings.table_options(settings.header), [role])
        if table.width == 1 and settings.header is None and not table.names_for(role):
            has_no_header = settings.delimiter == "none" or any(map(_is_sentence, table.names))
            if has_no_header and os.path.isfile(path):  # a pipe cannot be read again
                table = table_files.read_table(path, settings.table_options(header=False), [role])
        is_like_training = table.width == self._trained.get("width") and not self._trained_names
        if is_like_training and not table.names_for(role):  # which had no header
            role = Role(TEXTS, flag="text_columns", given=list(map(str, self._trained["texts"])))
            options = settings.table_options(settings.header)
            table = table_files.read_table(table.path, options, [role], sibling_has_header=False)
        columns = table.columns(role)
        if table.names and not role.given:
            for number, cells in itertools.islice(table.nested_rows(range(len(table.names))), 1):
                row = dict(zip(table.names, cells, strict=True))
                self._check_unread(row, table.headings(columns), table.place(number))
        rows = table.texts(columns)
        if table.width == 1 and not table.names:
            rows = ((place, self._line_texts(texts[0])) for place, texts in rows)
        yield from self._in_batches(table, columns, rows)

    def _of_questions(self, path: str) -> Iterator[list[Asked]]:
        options = self._settings.table_options(self._settings.header)
        opened = questions.open_table(path, options, self._wanted, has_labels=False)
        rows = ((row.place, [row.text, *row.choices]) for row in opened.questions())
        yield from self._in_batches(opened.table, [], rows)

    def _in_batches(self, table: Table, columns: list[int], rows: _Rows) -> Iterator[list[Asked]]:
        self.table = table
        asked = self._of_rows(table, columns, rows)
        while batch := list(itertools.islice(asked, _ROWS_AT_ONCE)):
            yield batch

    def _of_rows(self, table: Table, columns: list[int], rows: _Rows) -> Iterator[Asked]:
        keys = table_output.column_keys(table)
        own_rows = table_output.own_rows(table) if self._keeps_rows else iter(())
        for place, texts in rows:
            cells: Cells = {}
            for own_place, cells in own_rows:
                if own_place == place:
                    break
                yield Asked(own_place, self._request([""], own_place), cells, True, is_padding=True)
            indents = [0, 0]
            for part, column in enumerate(columns):
                indents[part] = _indent(cells.get(keys[column]))
            yield Asked(place, self._request(texts, place), cells, True, indents)

    def _line_texts(self, line: str) -> list[str]:
        if self._task in _ONE_TEXT_TASKS:
            return [line]
        if self._task == CHOOSE:
            return [text.strip() for text in mark_in(line).split(line)]
        if self._task == "answer":
            return mark_in(line).split(line, maxsplit=1) if self._context is None else [line]
        return list(split_pair(line))

    def _of_json(self, line: str, place: str) -> Asked:
        if not line.strip():
            return Asked(place, self._request(self._line_texts(line), place), {}, is_row=True)
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{place}: this is not valid JSON ({getattr(error, 'msg', error)}). "
                "Mend the line, or give --input_format=text."
            ) from error
        found = value
        if isinstance(value, dict) and self._task == CHOOSE:
            (row,) = questions.QuestionTable(JsonRow(line, place), self._wanted).questions()
            found = [row.text, *row.choices]
        elif isinstance(value, dict):
            found = self._texts_in(value, place)
        texts = found if isinstance(found, list) else [found]
        most = len(texts) if self._task == CHOOSE else 2
        if not 1 <= len(texts) <= most or not _are_strings(texts):
            raise UserError(
                f"{place}: no text is found in {line:.60}. Write a string, a list of two, or an "
                "object with text, with text_a and text_b, or with question and context. "
                "For other keys, give --text_columns."
            )
        cells = value if isinstance(value, dict) else _named(texts)
        return Asked(place, self._request(texts, place), cells, is_row=True)

    def _texts_in(self, cells: Cells, place: str) -> list[Any]:
        row = {name_key(key): cell for key, cell in cells.items() if cell is not None}
        given = self._settings.text_columns
        choices = [list(map(name_key, given))] if given else self._usual_names
        numbered = {name for name in ("query", "question") if isinstance(row.get(name), int)}
        keys = next((keys for keys in choices if row.keys() - numbered >= set(keys)), [])
        if keys and not given:
            self._check_unread(row, keys, place)
        if not keys and self._keeps_rows:  # where a null is an empty text, as in any table
            present = set(map(name_key, cells))
            keys = next((keys for keys in choices if present >= set(keys)), [])
        return [row.get(key, "") for key in keys]

    def _check_unread(self, row: Mapping[str, Any], read: list[str], place: str) -> None:
        """Refuses to classify half of a pair. Any other text that goes unread is named once."""
        is_as_trained = list(map(name_key, read)) == self._trained_names
        if self._task not in ("classify", "embed") or is_as_trained:
            return
        for name, cell in row.items():
            if name in read or not _is_text(name, cell, read):
                continue
            finding = (
                f"{place}: {quoted(name)} holds a text too, beside {listed(read)}. Name the one "
                f"or two to read, as in --text_columns={','.join(read)}."
            )
            is_pair = any(_HALF_NAME.search(name_key(each)) for each in (name, *read))
            if self._task == "classify" and len(read) == 1 and is_pair:
                raise UserError(finding)
            if not self._has_warned:
                console.warn(f"{finding} Without that flag, {quoted(name)} is not read.")
                self._has_warned = True

    def _request(self, texts: list[str], place: str) -> str | tuple[str, ...]:
        if self._task == CHOOSE:
            if len(texts) < 3 and any(map(str.strip, texts)):
                raise UserError(
                    f"{place}: the question needs two choices or more. Write QUESTION ||| A ||| B, "
                    'or give it the keys or columns "question" and "choices".'
                )
            return tuple(texts)
        if self._task in _ONE_TEXT_TASKS:
            if len(texts) > 1:
                raise UserError(f"{place}: {self._task} takes one text, and not a pair.")
            return texts[0]
        if len(texts) == 2:
            return texts[0], texts[1]
        if self._task == "answer" and self._context is None and texts[0].strip():
            raise UserError(
                f"{place}: the question has no context. Write QUESTION ||| CONTEXT, or give it the "
                "key or column context, or give --context."
            )
        return texts[0], self._context or ""


def _indent(cell: Any) -> int:
    return len(cell) - len(cell.lstrip()) if isinstance(cell, str) else 0


def _named(texts: Sequence[str]) -> Cells:
    if len(texts) > 2:
        return {"question": texts[0], "choices": list(texts[1:])}
    return dict(zip(("text", "text_b"), texts, strict=False))


def _is_text(name: str, cell: Any, read: list[str]) -> bool:
    """Whether a cell holds text, and not an id, a label or the like."""
    key = name_key(name)
    first = cell[0] if cell and isinstance(cell, list) else cell
    if not isinstance(first, str) or not re.search(r"[^\W\d_]", first):
        return False
    if is_id_name(name) or "label" in key:
        return False
    if _HALF_NAME.search(key) or _TEXT_NAME.search(key):
        return True
    is_for_query = list(map(name_key, read)) == ["query"]  # whose other half may be short
    return not _METADATA_NAME.search(key) and (is_for_query or bool(_PROSE.search(first[:200])))


def first_pairs(path: str, encoding: str | None, count: int) -> list[Pair]:
    """Reads the first texts or pairs of a --calibration_file, as those of --input_file are read."""
    pairs: list[Pair] = []
    try:
        for batch in RequestReader("embed", InputSettings(encoding=encoding)).batches(path):
            for request in (asked.request for asked in batch):
                if isinstance(request, UserError):
                    raise request
                pairs += filter(any, as_pairs([request]))
                if len(pairs) == count:
                    return pairs
    except UserError as error:
        raise UserError(
            f"--calibration_file: {error} Of such flags, only --encoding applies to this file. "
            "A text or 'A ||| B' a line always serves."
        ) from error
    if not pairs:
        raise UserError(f"--calibration_file: {path} holds no text. Give a text a line.")
    return pairs


def is_json(line: str) -> bool:
    """Whether a file's first line shows it to be JSON. Prose may begin with a bracket too."""
    string = r'\s*"([^"\\]|\\.)*"\s*'
    object_start = rf"(\[\s*)?\{{{string}:"
    whole_list = rf"\[{string}(,{string})*\]$"
    return bool(re.match(rf"{object_start}|{whole_list}|[{{[]$", line.strip()))


def is_header(line: str) -> bool:
    """Whether a file's first line names several columns, a text's among them."""
    cells = [name_key(cell) for cell in re.split("[\t,;]", line.replace('"', ""))]
    has_texts = any(set(names) <= set(cells) for names in _PAIRS + _OTHER_PAIRS + _SINGLES)
    # Prose has a space after a comma.
    return (
        len(cells) > 1 and has_texts and ", " not in line and max(c.count(" ") for c in cells) < 2
    )


def _format_by_name(path: str, settings: InputSettings) -> str | None:
    extension = table_files.extension(path)
    if extension in (".jsonl", ".ndjson"):
        return "jsonl"
    if extension == ".json":  # one list of two texts would pass for a pair
        raise UserError(
            f"{path} may hold one JSON value, or one on each line. For a list of objects, give "
            "--input_format=table. If each line is an input, give --input_format=jsonl."
        )
    if settings.given & {"delimiter", "header", "quoting"}:
        return "table"
    if extension in (".csv", ".tsv") and os.path.isfile(path) and not settings.text_columns:
        lines = list(itertools.islice(text_files.read_lines(path, encoding=settings.encoding), 20))
        if _are_plain([line for line in lines if line.strip()], extension):
            return "text"
    return "table" if extension in _TABLE_EXTENSIONS else None


def _are_plain(lines: list[str], extension: str) -> bool:
    """Whether a file that is named as a table holds a text on each line."""
    if any(is_header(line) or [name_key(line)] in _SINGLES or "\t" in line for line in lines):
        return False
    if extension == ".tsv" or not lines or any(PAIR_MARK in line for line in lines):
        return True
    if all(mark_in(line).search(line) for line in lines):  # in only some, they may be empty cells
        return True
    has_cells = any(re.search(r'[,;|]\S|^".*"$', line) for line in lines)
    all_have_marks = all(re.search("[,;|]", line) for line in lines)
    return _is_sentence(lines[0]) and not has_cells and not all_have_marks


def _is_sentence(text: str) -> bool:
    """Whether a text is too long for a column's name."""
    return len(text.split()) > 2 or bool(_PROSE.search(text))


def _format_by_line(name: str, line: str, settings: InputSettings) -> str:
    if is_json(line):
        return "jsonl"
    if settings.text_columns or is_header(line):
        raise UserError(
            f"{name} begins with {quoted(line)}, and may be a table. Give --input_format=table, "
            "or --input_format=text if each line is a text."
        )
    return "text"
