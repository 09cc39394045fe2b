"""What a predictor is asked: checks of Python arguments, and the reading of input files."""

import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bertlib.data import table_files, text_files
from bertlib.data.delimited import is_id_name, name_key
from bertlib.data.table import TEXTS, Role
from bertlib.errors import UserError, listed, quoted
from bertlib.settings import setting
from bertlib.tokenizer.sequences import PAIR_MARK, Pair, split_pair

Texts = str | Iterable[str]
TextsOrPairs = str | Iterable[str | Sequence[str]]
Request = str | Pair | UserError  # what a line asks, or why it cannot be read
Result = dict[str, Any]

_ONE_TEXT_TASKS = ("fill_mask", "tag", "generate")
_TABLE_EXTENSIONS = (".csv", ".tsv", ".parquet", ".xlsx")
_ROWS_AT_ONCE = 1024

# The usual names of keys and columns, the likeliest first.
_PAIRS = [["text_a", "text_b"], ["text", "text_b"], ["text", "text_pair"], ["question", "context"]]
_OTHER_PAIRS = [
    ["premise", "hypothesis"],
    *([f"{name}1", f"{name}2"] for name in ("sentence", "question", "text")),
    *(
        [query, passage]
        for query in ("query", "question")
        for passage in ("text", "passage", "document", "context", "sentence")
    ),
]
_SINGLES = [["text_a"], ["question"], ["text"], ["sentence"], ["query"]]
# How the name of a text ends, as in "passage_text" or "Sentence 2".
_TEXT_NAME = re.compile(
    r"(^q|text|query|queries|question|passage|doc|document|sentence|paragraph|title|body|content"
    r"|abstract|answer|premise|hypothesis|anchor|claim|evidence|candidate|prompt|response)"
    r"s?([ _-]?\d+|[ _-][ab]|_pair)?$"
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
    header: bool | None = setting(None, "Whether a table has a header, where it does not show it.")


def require_positive(**numbers: int) -> None:
    for name, number in numbers.items():
        if not isinstance(number, int | np.integer) or number < 1:
            raise UserError(f"{name} is {number!r}, but must be a whole number from 1.")


def as_texts(texts: Texts) -> list[str]:
    """Checks a list of strings. One string counts as a list of one."""
    items = _as_list(texts)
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
    for number, item in enumerate(_as_list(texts)):
        parts = list(item) if isinstance(item, list | tuple | np.ndarray) else [item, ""]
        if len(parts) != 2 or not _are_strings(parts):
            raise UserError(f"Item {number} is {item!r:.60}, but must be a string or two strings.")
        pairs.append((parts[0], parts[1]))
    return pairs


def as_questions(questions: TextsOrPairs, contexts: Texts | None) -> list[Pair]:
    """Pairs each question with its context. One context may serve all the questions."""
    items = _as_list(questions)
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


def _as_list(items: Any) -> list[Any]:
    if isinstance(items, str):
        return [items]
    # A dict or a data frame would yield its keys.
    if not isinstance(items, Iterable) or isinstance(items, dict) or hasattr(items, "columns"):
        raise UserError(f"Got a {type(items).__name__}. Give a string, or a list of them.")
    return list(items)


def _are_strings(parts: Iterable[Any]) -> bool:
    return all(isinstance(part, str) for part in parts)


def read_requests(
    source: str | list[str], task: str, settings: InputSettings, context: str | None = None
) -> Iterator[dict[str, Request]]:
    """Yields batches of what a file, standard input or a list of lines asks, each by its place.

    A request is what the task's method takes. `context` is that of all questions.
    """
    if len(settings.text_columns or ()) > 2:
        raise UserError("--text_columns names more than two. Give one text, or a pair.")
    batches: Iterable[list]
    if isinstance(source, list):
        name, batches, input_format = "--text", [source], settings.input_format
    else:
        input_format = settings.input_format or _format_by_name(source, settings)
        if input_format == "table":
            yield from _table_requests(source, task, settings, context)
            return
        name = text_files.STANDARD_INPUT if source in text_files.STANDARD_INPUT_PATHS else source
        batches = text_files.read_with_errors(source, settings.encoding)
    numbers = itertools.count(1)
    for lines in batches:
        first = next((line for line in lines if isinstance(line, str) and line.strip()), None)
        if first and not input_format:
            input_format = _format_by_line(name, first, settings)
        requests: dict[str, Request] = {}
        for line in lines:
            place = f"{name}, line {next(numbers)}"
            try:
                if isinstance(line, UserError):
                    raise line
                if input_format == "jsonl" and line.strip():
                    texts = _json_texts(line, place, task, settings.text_columns)
                else:
                    texts = _line_texts(line, task, context)
                requests[place] = _request(texts, place, task, context)
            except UserError as error:
                requests[place] = error
        yield requests


def first_pairs(path: str, encoding: str | None, count: int) -> list[Pair]:
    """Reads the first texts or pairs of a --calibration_file, as those of --input_file are read."""
    pairs: list[Pair] = []
    try:
        for requests in read_requests(path, "embed", InputSettings(encoding=encoding)):
            for request in requests.values():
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
    """Whether a file's first line shows it to be JSON, and not prose."""
    return bool(re.match(r'\s*(\{\s*"|\[\s*\{\s*"|\[\s*".*"\s*\]\s*$|[{[]\s*$)', line))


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
        # Files of plain lines have such names too. Their commas and bars separate no cells.
        lines = list(itertools.islice(text_files.read_lines(path, encoding=settings.encoding), 20))
        has_header = any(is_header(line) or [name_key(line)] in _SINGLES for line in lines)
        is_plain = extension == ".tsv" or any(PAIR_MARK in line for line in lines)
        if is_plain and not has_header and not any("\t" in line for line in lines):
            return "text"
    return "table" if extension in _TABLE_EXTENSIONS else None


def _format_by_line(name: str, line: str, settings: InputSettings) -> str:
    if is_json(line):
        return "jsonl"
    if settings.text_columns or (is_header(line) and name != "--text"):
        raise UserError(
            f"{name} begins with {quoted(line)}, and may be a table. Give --input_format=table, "
            "or --input_format=text if each line is a text."
        )
    return "text"


def _table_requests(
    path: str, task: str, settings: InputSettings, context: str | None
) -> Iterator[dict[str, Request]]:
    given = settings.text_columns or ()
    role = Role(TEXTS, _usual_names(task), flag="text_columns", given=given, by_width={1: [0]})
    if path in text_files.STANDARD_INPUT_PATHS:
        path = "/dev/stdin"
    table = table_files.read_table(path, settings.table_options(settings.header), [role])
    columns = table.columns(role)
    if table.names and not settings.text_columns:
        for number, cells in itertools.islice(table.nested_rows(range(len(table.names))), 1):
            row = dict(zip(table.names, cells, strict=True))
            _require_all_read(row, table.headings(columns), table.place(number), task)
    rows = table.texts(columns)
    while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        if table.width == 1 and not table.names:
            batch = [(place, _line_texts(line, task, context)) for place, (line,) in batch]
        yield {place: _request(texts, place, task, context) for place, texts in batch}


def _usual_names(task: str) -> list[list[str]]:
    return _PAIRS + _SINGLES if task in _ONE_TEXT_TASKS else _PAIRS + _OTHER_PAIRS + _SINGLES


def _line_texts(line: str, task: str, context: str | None) -> list[str]:
    if task in _ONE_TEXT_TASKS:
        return [line]
    if task == "answer":
        return line.split(PAIR_MARK, 1) if context is None else [line]
    return list(split_pair(line))


def _json_texts(line: str, place: str, task: str, given_keys: list[str] | None) -> list[str]:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{place}: this is not valid JSON ({getattr(error, 'msg', error)}). "
            "Mend the line, or give --input_format=text."
        ) from error
    if isinstance(value, dict):
        row = {name_key(key): cell for key, cell in value.items() if cell is not None}
        choices = [list(map(name_key, given_keys))] if given_keys else _usual_names(task)
        keys = next((keys for keys in choices if row.keys() >= set(keys)), [])
        if keys and not given_keys:
            _require_all_read(row, keys, place, task)
        value = [row[key] for key in keys]
    texts = value if isinstance(value, list) else [value]
    if len(texts) not in (1, 2) or not _are_strings(texts):
        raise UserError(
            f"{place}: no text is found in {line:.60}. Write a string, a list of two, or an "
            "object with text, with text_a and text_b, or with question and context. "
            "For other keys, give --text_columns."
        )
    return texts


def _require_all_read(row: Mapping[str, Any], read: list[str], place: str, task: str) -> None:
    """Refuses a row with a further text, which may be the half of a pair that the user meant."""
    if task in (*_ONE_TEXT_TASKS, "answer"):
        return
    for name, cell in row.items():
        key = name_key(name)
        if name in read or is_id_name(name) or not (cell and isinstance(cell, str | list)):
            continue
        is_named_as_text = _TEXT_NAME.search(key) and "label" not in key
        may_be_second = len(read) == 1 and isinstance(cell, str) and not _METADATA_NAME.search(key)
        if is_named_as_text or (may_be_second and _PROSE.search(str(cell)[:200])):
            raise UserError(
                f"{place}: {quoted(name)} holds a text too, but only {listed(read)} would be read. "
                f"Name the one or two to read, as in --text_columns={','.join(read)}."
            )


def _request(texts: list[str], place: str, task: str, context: str | None) -> str | Pair:
    if task in _ONE_TEXT_TASKS:
        if len(texts) > 1:
            raise UserError(f"{place}: {task} takes one text, and not a pair.")
        return texts[0]
    if len(texts) == 2:
        return texts[0], texts[1]
    if task == "answer" and context is None and texts[0].strip():
        raise UserError(
            f"{place}: the question has no context. Write QUESTION ||| CONTEXT, or give it the key "
            "or column context, or give --context."
        )
    return texts[0], context or ""
