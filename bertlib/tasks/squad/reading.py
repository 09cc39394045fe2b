"""Questions, as SQuAD's JSON files hold them."""

import bisect
import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from bertlib import console
from bertlib.errors import UserError, listed, quoted
from bertlib.io import files, text_files

_KINDS = {list: "a list", str: "a string", bool: "true or false", int: "a whole number"}


class GivenAnswer(NamedTuple):
    text: str
    start: int | None  # in the context's characters; only training needs it


@dataclasses.dataclass(eq=False)
class SquadExample:
    """A question on a passage. Training uses the first of its answers, and scoring all."""

    qas_id: str
    question_text: str
    context: str
    answers: tuple[GivenAnswer, ...] = ()
    is_impossible: bool = False

    @property
    def doc_tokens(self) -> list[str]:
        return self.context.split()

    @property
    def orig_answer_text(self) -> str:
        return self.answers[0].text if self.answers and not self.is_impossible else ""

    @property
    def start_position(self) -> int:
        """The number of the answer's first word among `doc_tokens`, or -1."""
        return (self._answer_words() or (-1, -1))[0]

    @property
    def end_position(self) -> int:
        """The number of the answer's last word among `doc_tokens`, or -1."""
        return (self._answer_words() or (-1, -1))[1]

    def answer_region(self) -> tuple[int, int] | None:
        """The characters of the whole words at the answer's offset, if they hold the answer."""
        if not (words := self._answer_words()):
            return None
        starts, ends = _word_bounds(self.context)
        return starts[words[0]], ends[words[1]]

    def _answer_words(self) -> tuple[int, int] | None:
        text = self.orig_answer_text
        offset = self.answers[0].start if text.strip() else None
        starts, ends = _word_bounds(self.context)
        if offset is None or not starts or not 0 <= offset < len(self.context):
            return None
        # White space counts as part of the word before it.
        first, last = (
            max(bisect.bisect_right(starts, index) - 1, 0)
            for index in (offset, offset + len(text) - 1)
        )
        holds_it = single_spaced(text) in single_spaced(self.context[starts[first] : ends[last]])
        return (first, last) if holds_it else None


def single_spaced(text: str) -> str:
    return " ".join(text.split())


@functools.lru_cache(maxsize=8)  # the questions on one passage come in a row
def _word_bounds(context: str) -> tuple[list[int], list[int]]:
    words = list(re.finditer(r"\S+", context))
    return [word.start() for word in words], [word.end() for word in words]


def read_squad_examples(
    input_file: files.Path,
    is_training: bool,
    version_2_with_negative: bool = False,
    encoding: str | None = None,
) -> list[SquadExample]:
    """A file's questions, in order. For training, less those whose answer is not at its offset."""
    examples = []
    places: dict[str, str] = {}
    for place, example in _questions(input_file, encoding):
        if is_training:
            _check_trainable(example, place, version_2_with_negative)
        elif example.qas_id in places:
            raise UserError(
                f"{place}: the id {quoted(example.qas_id)} is also that of "
                f"{places[example.qas_id]}. Answers are listed by id, so give each its own."
            )
        places[example.qas_id] = place.rpartition(", ")[2]
        examples.append(example)
    if not examples:
        raise UserError(f"{input_file} holds no questions. Check that it is the right file.")
    return _with_usable_answers(examples, input_file) if is_training else examples


def _check_trainable(example: SquadExample, place: str, allows_negative: bool) -> None:
    if example.is_impossible and not allows_negative:
        raise UserError(
            f"{place}: this question has no answer, as in SQuAD 2.0. "
            "Give --version_2_with_negative."
        )
    if not example.is_impossible and not example.answers:
        raise UserError(
            f"{place}: this question has no answers to train on. Add one, or mark it with "
            '"is_impossible": true and give --version_2_with_negative.'
        )
    if not example.is_impossible and example.answers[0].start is None:
        raise UserError(f'{place}.answers[0]: "answer_start" is missing. Training needs it.')


def _with_usable_answers(examples: list[SquadExample], path: files.Path) -> list[SquadExample]:
    kept, skipped, inexact = [], [], []
    for example in examples:
        if not example.is_impossible and not example.answer_region():
            skipped.append(example.qas_id)
            continue
        kept.append(example)
        text = example.orig_answer_text
        if text and not example.context.startswith(text, example.answers[0].start):
            inexact.append(example.qas_id)
    remedy = "answer_start must count the characters of the context, from 0."
    if not kept:
        raise UserError(f"{path}: no answer is at its answer_start. {remedy}")
    for ids, finding in (
        (skipped, "are skipped, since the answer is not at its answer_start"),
        (inexact, "have an answer_start that is slightly off, and train on the words there"),
    ):
        if ids:
            share = f"{len(ids)} of {len(examples)} questions"
            console.warn(f"{path}: {share} {finding}: {listed(ids)}. {remedy}")
    return kept


def _questions(path: files.Path, encoding: str | None) -> Iterator[tuple[str, SquadExample]]:
    content = text_files.read_json(path, encoding=encoding)
    for number, article in enumerate(_field(content, "data", list, str(path))):
        for paragraph_place, paragraph in _items(article, "paragraphs", f"{path}, data[{number}]"):
            context = _field(paragraph, "context", str, paragraph_place)
            for place, entry in _items(paragraph, "qas", paragraph_place):
                yield place, _example(entry, context, place)


def _example(entry: Any, context: str, place: str) -> SquadExample:
    question = _field(entry, "question", str, place)
    qas_id = entry["id"] if type(entry.get("id")) is int else _field(entry, "id", str, place)
    answers = tuple(
        GivenAnswer(_field(answer, "text", str, answer_place), _offset(answer, answer_place))
        for answer_place, answer in _items(entry, "answers", place, is_optional=True)
    )
    is_impossible = entry.get("is_impossible") in (True, "true")
    if entry.get("is_impossible") not in (True, "true", False, "false", None):
        _field(entry, "is_impossible", bool, place)
    return SquadExample(str(qas_id), question, context, answers, is_impossible)


def _offset(answer: dict[str, Any], place: str) -> int | None:
    value = answer.get("answer_start")
    if value is None:
        return None
    if number := re.fullmatch(r"(-?\d{1,18})(\.0*)?", str(value).strip()):
        return int(number[1])
    return _field(answer, "answer_start", int, place)


def _items(
    parent: Any, key: str, place: str, is_optional: bool = False
) -> Iterator[tuple[str, Any]]:
    if not is_optional or parent.get(key) is not None:
        for number, item in enumerate(_field(parent, key, list, place)):
            yield f"{place}.{key}[{number}]", item


def _field(parent: Any, key: str, kind: type, place: str) -> Any:
    if not isinstance(parent, dict):
        problem = f'an object with "{key}" is needed, not {parent!r:.40}'
    elif key not in parent:
        problem = f'"{key}" is missing'
    elif type(parent[key]) is not kind:
        problem = f'"{key}" must be {_KINDS[kind]}, not {parent[key]!r:.40}'
    else:
        return parent[key]
    raise UserError(
        f"{place}: {problem}. Follow SQuAD's layout: "
        '{"data": [{"paragraphs": [{"context": ..., "qas": [{"id": ..., "question": ..., '
        '"answers": [{"text": ..., "answer_start": ...}]}]}]}]}.'
    )
