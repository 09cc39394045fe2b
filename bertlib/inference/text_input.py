"""What a predictor is asked: checks of Python arguments, and the reading of input lines."""

import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bertlib import console
from bertlib.data import text_files
from bertlib.errors import UserError
from bertlib.tokenizer.sequences import PAIR_MARK, Pair, split_pair

Texts = str | Iterable[str]
TextsOrPairs = str | Iterable[str | Sequence[str]]
Result = dict[str, Any]

_JSON_KEYS = (
    ("text_a", "text_b"),
    ("text", "text_b"),
    ("text", "text_pair"),
    ("question", "context"),
    ("text_a",),
    ("question",),
    ("text",),
)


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


def guess_format(source: str, first_line: str, has_flag: bool = True) -> str:
    """Chooses "text" or "jsonl" by the file's name, and speaks up where that may mislead."""
    remedy = "give --input_format=jsonl" if has_flag else "end its name in .jsonl"
    extension = source.lower().removesuffix(".gz").rpartition(".")[2]
    if extension in ("jsonl", "ndjson"):
        return "jsonl"
    if extension == "json":  # one list of two texts would pass for a pair
        raise UserError(
            f"{source} may hold one JSON value, but each line must be an input of its own. "
            f"If each is, {remedy}."
        )
    if extension in ("csv", "tsv"):
        console.warn(f"Each whole line of {source} is read as one text, a header too.")
    elif first_line.startswith(('{"', '["')):
        console.warn(f"{source} is read as plain text. For JSON, {remedy}.")
    return "text"


def first_pairs(path: str, encoding: str | None, count: int) -> list[Pair]:
    """Reads the first texts or pairs of a --calibration_file, as those of --input_file are read."""
    numbered = enumerate(map(str.strip, text_files.read_lines(path, encoding=encoding)), 1)
    lines = list(itertools.islice(((n, line) for n, line in numbered if line), count))
    if not lines:
        raise UserError(f"--calibration_file: {path} holds no text. Give a text a line.")
    is_json = guess_format(path, lines[0][1], has_flag=False) == "jsonl"
    return as_pairs([read_line(line, f"{path}, line {n}", "embed", is_json) for n, line in lines])


def read_line(
    line: str, place: str, task: str, is_json: bool, context: str | None = None
) -> str | Pair:
    """Turns a line into what the task's method takes. `context` is that of all questions."""
    parts = _json_parts(line, place) if is_json and line.strip() else None
    if task in ("fill_mask", "tag", "generate"):  # these take the line just as it is
        if parts and len(parts) > 1:
            raise UserError(f"{place}: {task} takes one text, and not a pair.")
        return parts[0] if parts else line
    if task != "answer":
        return (parts[0], "".join(parts[1:])) if parts else split_pair(line)
    if parts is None:
        parts = line.split(PAIR_MARK, 1) if context is None else [line]
    if len(parts) == 2:
        return parts[0], parts[1]
    if context is None and line.strip():
        form = '{"question": ..., "context": ...}' if is_json else "QUESTION ||| CONTEXT"
        raise UserError(f"{place}: the question has no context. Write {form}, or give --context.")
    return parts[0], context or ""


def _json_parts(line: str, place: str) -> list[str]:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{place}: this is not valid JSON ({getattr(error, 'msg', error)}). "
            "Mend the line, or give --input_format=text."
        ) from error
    if isinstance(value, dict):
        present = {key for key in value if value[key] is not None}
        keys = next((keys for keys in _JSON_KEYS if present.issuperset(keys)), ())
        value = [value[key] for key in keys]
    parts = value if isinstance(value, list) else [value]
    if len(parts) not in (1, 2) or not _are_strings(parts):
        raise UserError(
            f"{place}: no text is found in {line:.60}. Write a string, a list of two, or an "
            "object with text, with text_a and text_b, or with question and context."
        )
    return parts
