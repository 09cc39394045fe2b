"""Questions, in SQuAD's nested JSON or as rows, which Hugging Face's datasets writes."""

import bisect
import dataclasses
import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bertlib import console, signatures
from bertlib.data import files, object_tables, text_files
from bertlib.errors import UserError, listed, quoted

_JSON_SPACE = re.compile(r"\s*")
_KINDS = {list: "a list", str: "a string", bool: "true or false", int: "a whole number"}


class GivenAnswer(NamedTuple):
    text: str
    start: int | None  # in the context's characters; only training needs it


@dataclasses.dataclass(eq=False)
class SquadExample:
    """A question on a passage. Training uses the first of its answers, and scoring all.

    It may also be given the original's arguments, with a list of words in the place of `context`.
    """

    qas_id: str
    question_text: str
    context: str
    answers: tuple[GivenAnswer, ...] = ()
    is_impossible: bool = False

    def _from_words(
        self,
        qas_id: str,
        question_text: str,
        doc_tokens: Sequence[str],
        orig_answer_text: str | None = None,
        start_position: int | None = None,
        end_position: int | None = None,
        is_impossible: bool = False,
    ) -> None:
        vars(self).update({name: value for name, value in locals().items() if name != "self"})
        self.context = " ".join(doc_tokens)
        self.answers = (GivenAnswer(orig_answer_text, None),) if orig_answer_text else ()

    @functools.cached_property
    def doc_tokens(self) -> list[str]:
        return self.context.split()

    @functools.cached_property
    def orig_answer_text(self) -> str:
        return self.answers[0].text if self.answers and not self.is_impossible else ""

    @functools.cached_property
    def start_position(self) -> int:
        """The number of the answer's first word among `doc_tokens`, or -1."""
        return (self._answer_words() or (-1, -1))[0]

    @functools.cached_property
    def end_position(self) -> int:
        """The number of the answer's last word among `doc_tokens`, or -1."""
        return (self._answer_words() or (-1, -1))[1]

    def word_bounds(self) -> tuple[list[int], list[int]]:
        """Where each of `doc_tokens` starts and ends. The scripts never keep those in memory."""
        return _word_bounds(self.context, tuple(vars(self).get("doc_tokens", ())))

    def answer_region(self) -> tuple[int, int] | None:
        """The characters of the whole words at the answer's offset, if they hold the answer."""
        if self.is_impossible or self.start_position in (None, -1):
            return None
        starts, ends = self.word_bounds()
        return starts[self.start_position], ends[self.end_position]

    def _answer_words(self) -> tuple[int, int] | None:
        text = self.orig_answer_text
        offset = self.answers[0].start if text.strip() else None
        starts, ends = self.word_bounds()
        if offset is None or not starts or not 0 <= offset < len(self.context):
            return None
        # White space counts as part of the word before it.
        first, last = (
            max(bisect.bisect_right(starts, index) - 1, 0)
            for index in (offset, offset + len(text) - 1)
        )
        holds_it = single_spaced(text) in single_spaced(self.context[starts[first] : ends[last]])
        return (first, last) if holds_it else None


signatures.also_construct(
    SquadExample,
    SquadExample._from_words,
    lambda *args, **kwargs: "doc_tokens" in kwargs or args[3:] and not isinstance(args[3], str),
)


def single_spaced(text: str) -> str:
    return " ".join(text.split())


@functools.lru_cache(maxsize=8)  # the questions on one passage come in a row
def _word_bounds(context: str, words: tuple[str, ...]) -> tuple[list[int], list[int]]:
    starts, ends = [], [0]
    for word in words or context.split():
        starts.append(context.index(word, ends[-1]))
        ends.append(starts[-1] + len(word))
    return starts, ends[1:]


def read_squad_examples(
    input_file: files.Path,
    is_training: bool,
    version_2_with_negative: bool = False,
    encoding: str | None = None,
) -> list[SquadExample]:
    """A file's questions, in order. For training, less those whose answer is not at its offset."""
    examples = []
    places: dict[str, str] = {}
    for place, example in _questions(input_file, encoding, version_2_with_negative):
        if is_training:
            _check_trainable(example, place, version_2_with_negative)
        elif example.qas_id in places:
            raise UserError(
                f"{place}: the id {quoted(example.qas_id)} is also that of "
                f"{places[example.qas_id]}. Answers are listed by id, so give each its own."
            )
        places[example.qas_id] = place.removeprefix(f"{input_file}, ")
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
            f"{place}: this question has no answers to train on. Add one, or give "
            '--version_2_with_negative and mark it with "is_impossible": true or empty lists.'
        )
    if not example.is_impossible and example.answers[0].start is None:
        raise UserError(f'{place}, answers[0]: "answer_start" is missing. Training needs it.')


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


def _questions(
    path: files.Path, encoding: str | None, allows_negative: bool
) -> Iterator[tuple[str, SquadExample]]:
    entries = (entry for value in _json_values(path, encoding) for entry in _entries(*value))
    for number, (place, entry, context) in enumerate(entries):
        is_row = context is None
        question = _field(entry, "question", str, place)
        context = _field(entry, "context", str, place) if context is None else context
        qas_id = number if is_row and entry.get("id") is None else entry.get("id")
        qas_id = str(qas_id) if type(qas_id) is int else _field(entry, "id", str, place)
        answers = tuple(_answers(entry, place))
        is_impossible = entry.get("is_impossible")
        if is_impossible not in (True, "true", False, "false", None):
            _field(entry, "is_impossible", bool, place)
        if is_row or isinstance(entry.get("answers"), dict):  # layouts without is_impossible
            answers = tuple(answer for answer in answers if answer.text)
            if is_impossible is None and entry.get("answers") is not None:
                is_impossible = allows_negative and not answers
        is_impossible = is_impossible in (True, "true")
        yield place, SquadExample(qas_id, question, context, answers, is_impossible)


def _json_values(path: files.Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """The one value of a JSON file, or the rows of JSON Lines or Parquet, with their places."""
    if str(path).lower().endswith(".parquet"):
        table = object_tables.Parquet(str(path))
        for number, cells in table.nested_rows(range(table.width)):
            yield table.place(number), dict(zip(table.names, cells, strict=True))
        return
    text, decoder = text_files.read_text(path, encoding=encoding), json.JSONDecoder()
    start, end, line = 0, 0, 1
    while (following := _JSON_SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        is_first, start, line = not end, following, line + text.count("\n", start, following)
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{path} is not valid JSON ({error}). Mend or copy it again."
            ) from error
        is_only = is_first and not text[end:].strip()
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
    return value if isinstance(value, list) else [] if value is None else [value]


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
