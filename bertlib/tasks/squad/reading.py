"""Questions, in SQuAD's nested JSON or as rows, which Hugging Face's datasets writes."""

import bisect
import dataclasses
import functools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from bertlib import console
from bertlib.data import files, table_files, text_files
from bertlib.errors import UserError, listed, quoted

_NOT_SPACE = re.compile(r"\S")
_KINDS = {list: "a list", str: "a string", int: "a whole number"}


class GivenAnswer(NamedTuple):
    text: str
    start: int | None  # in the context's characters; only training needs it


@dataclasses.dataclass(eq=False)
class Question:
    """A question on a passage. Training uses the first of its answers, and scoring all."""

    qas_id: str
    question_text: str
    context: str
    answers: tuple[GivenAnswer, ...] = ()
    is_impossible: bool = False

    def word_bounds(self) -> tuple[list[int], list[int]]:
        """Where each of the context's words starts and ends. White space separates them."""
        return word_bounds(self.context)

    def answer_text(self) -> str:
        """The answer to train on; empty if there is none."""
        return self.answers[0].text if self.answers and not self.is_impossible else ""

    def answer_words(self) -> tuple[int, int] | None:
        """The numbers of the first and last word at the answer's offset, if they hold it."""
        text = self.answer_text()
        offset = self.answers[0].start if text.strip() else None
        starts, ends = self.word_bounds()
        if offset is None or not starts or not 0 <= offset < len(self.context):
            return None
        # White space counts as part of the word before it.
        first = max(bisect.bisect_right(starts, offset) - 1, 0)
        last = max(bisect.bisect_right(starts, offset + len(text) - 1) - 1, 0)
        holds_it = single_spaced(text) in single_spaced(self.context[starts[first] : ends[last]])
        return (first, last) if holds_it else None


def single_spaced(text: str) -> str:
    """The text with one space for each run of white space, and none at its ends."""
    return " ".join(text.split())


@functools.lru_cache(maxsize=8)  # the questions on one passage come in a row
def word_bounds(context: str, words: tuple[str, ...] = ()) -> tuple[list[int], list[int]]:
    """Where these words, or by default all, start and end in the context."""
    starts, ends = [], [0]
    for word in words or context.split():
        starts.append(context.index(word, ends[-1]))
        ends.append(starts[-1] + len(word))
    return starts, ends[1:]


def read_questions(
    input_file: files.Path,
    is_training: bool,
    version_2_with_negative: bool = False,
    encoding: str | None = None,
) -> list[Question]:
    """A file's questions, in order. For training, less those whose answer is not at its offset."""
    questions = []
    places: dict[str, str] = {}
    for place, question in _questions(input_file, encoding, version_2_with_negative):
        if is_training:
            _check_trainable(question, place, version_2_with_negative)
        elif question.qas_id in places:
            raise UserError(
                f"{place}: the id {quoted(question.qas_id)} is also that of "
                f"{places[question.qas_id]}. Answers are listed by id, so give each its own."
            )
        places[question.qas_id] = place.removeprefix(f"{input_file}, ")
        questions.append(question)
    if not questions:
        raise UserError(f"{input_file} holds no questions. Check that it is the right file.")
    return _with_usable_answers(questions, input_file) if is_training else questions


def _check_trainable(question: Question, place: str, allows_negative: bool) -> None:
    if question.is_impossible and not allows_negative:
        raise UserError(
            f"{place}: this question has no answer, as in SQuAD 2.0. "
            "Give --version_2_with_negative."
        )
    if not question.is_impossible and not question.answers:
        raise UserError(
            f"{place}: this question has no answers to train on. Add one, or give "
            '--version_2_with_negative and mark it with "is_impossible": true or empty lists.'
        )
    if not question.is_impossible and question.answers[0].start is None:
        raise UserError(f'{place}, answers[0]: "answer_start" is missing. Training needs it.')


def _with_usable_answers(questions: list[Question], path: files.Path) -> list[Question]:
    kept, skipped, inexact = [], [], []
    for question in questions:
        if not question.is_impossible and not question.answer_words():
            skipped.append(question.qas_id)
            continue
        kept.append(question)
        text = question.answer_text()
        if text and not question.context.startswith(text, question.answers[0].start):
            inexact.append(question.qas_id)
    remedy = "answer_start must count the characters of the context, from 0."
    if not kept:
        raise UserError(f"{path}: no answer is at its answer_start. {remedy}")
    for ids, finding in (
        (skipped, "are skipped, since the answer is not at its answer_start"),
        (inexact, "have an answer_start that is slightly off, and train on the words there"),
    ):
        if ids:
            share = f"{len(ids)} of {len(questions)} questions"
            console.warn(f"{path}: {share} {finding}: {listed(ids)}. {remedy}")
    return kept


def _questions(
    path: files.Path, encoding: str | None, allows_negative: bool
) -> Iterator[tuple[str, Question]]:
    """Each question of a file, with its place."""
    values = _json_values(path, encoding)
    entries = (entry for place, value in values for entry in _entries(place, value))
    for number, (place, entry, shared_context) in enumerate(entries):
        is_row = shared_context is None
        text = _field(entry, "question", str, place)
        context = _field(entry, "context", str, place) if shared_context is None else shared_context
        qas_id = number if is_row and entry.get("id") is None else entry.get("id")
        qas_id = str(qas_id) if type(qas_id) is int else _field(entry, "id", str, place)
        answers = tuple(_answers(entry, place))
        is_impossible = entry.get("is_impossible")
        if is_impossible not in (True, "true", False, "false", None):
            raise _misshapen(
                place, f'"is_impossible" must be true or false, not {is_impossible!r:.40}'
            )
        if is_row or isinstance(entry.get("answers"), dict):  # layouts without is_impossible
            answers = tuple(answer for answer in answers if answer.text)
            if is_impossible is None and entry.get("answers") is not None:
                is_impossible = allows_negative and not answers
        yield place, Question(qas_id, text, context, answers, is_impossible in (True, "true"))


def _json_values(path: files.Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """The one value of a JSON file, or the rows of JSON Lines or Parquet, with their places."""
    if str(path).lower().endswith(".parquet"):
        table = table_files.read_table(str(path), table_files.Options(encoding), [])
        for number, cells in table.nested_rows(range(table.width)):
            yield table.place(number), dict(zip(table.names, cells, strict=True))
        return
    text = text_files.read_text(path, encoding=encoding)
    decoder = json.JSONDecoder()
    line = 1
    start = end = 0  # of the last value
    while following := _NOT_SPACE.search(text, end):
        is_first = end == 0
        line += text.count("\n", start, following.start())
        start = following.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{path} is not valid JSON ({error}). Mend or copy it again."
            ) from error
        is_only = is_first and not _NOT_SPACE.search(text, end)
        yield f"{path}" if is_only else f"{path}, line {line}", value


def _entries(place: str, value: Any, joint: str = ", ") -> Iterator[tuple[str, Any, str | None]]:
    """Each question's object, with the context of its paragraph. A row has its own."""
    if isinstance(value, list):
        for number, item in enumerate(value):
            yield from _entries(f"{place}[{number}]", item, ".")
    elif not isinstance(value, dict) or "question" in value and "qas" not in value:
        yield place, value, None
    elif key := next((key for key in ("data", "paragraphs") if key in value), None):
        yield from _entries(f"{place}{joint}{key}", _field(value, key, list, place))
    elif "qas" in value:
        context = _field(value, "context", str, place)
        for number, entry in enumerate(_field(value, "qas", list, place)):
            yield f"{place}{joint}qas[{number}]", entry, context
    else:
        raise _misshapen(place, 'there is no "data", "paragraphs", "qas" or "question"')


def _answers(entry: dict[str, Any], place: str) -> Iterator[GivenAnswer]:
    given = entry.get("answers")
    if isinstance(given, dict):  # a list of texts and one of offsets, or a single answer
        texts = _as_list(_field(given, "text", object, f"{place}, answers"))
        starts = _as_list(given.get("answer_start")) or [None] * len(texts)
        if len(texts) != len(starts) and texts:
            raise _misshapen(place, '"text" and "answer_start" are lists of different lengths')
        given = [{"text": t, "answer_start": s} for t, s in zip(texts, starts, strict=False)]
    elif given is not None:
        _field(entry, "answers", list, place)
    for number, answer in enumerate(given or ()):
        answer = {"text": answer} if isinstance(answer, str) else answer
        at = f"{place}, answers[{number}]"
        yield GivenAnswer(_field(answer, "text", str, at), _offset(answer, at))


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _offset(answer: dict[str, Any], place: str) -> int | None:
    value = answer.get("answer_start")
    if value is None:
        return None
    if number := re.fullmatch(r"(-?\d{1,18})(\.0*)?", str(value).strip()):
        return int(number[1])
    return _field(answer, "answer_start", int, place)


def _field(parent: Any, key: str, kind: type, place: str) -> Any:
    if not isinstance(parent, dict):
        problem = f'an object with "{key}" is needed, not {parent!r:.40}'
    elif key not in parent:
        problem = f'"{key}" is missing'
    elif kind not in (object, type(parent[key])):
        problem = f'"{key}" must be {_KINDS[kind]}, not {parent[key]!r:.40}'
    else:
        return parent[key]
    raise _misshapen(place, problem)


def _misshapen(place: str, problem: str) -> UserError:
    return UserError(
        f"{place}: {problem}. Follow SQuAD's layout: "
        '{"data": [{"paragraphs": [{"context": ..., "qas": [{"id": ..., "question": ..., '
        '"answers": [{"text": ..., "answer_start": ...}]}]}]}]}. Or give rows: {"context": ..., '
        '"question": ..., "answers": {"text": [...], "answer_start": [...]}}.'
    )
