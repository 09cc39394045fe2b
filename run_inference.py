"""Puts a finished model to use on raw text, and writes a result for each line or row.

python run_inference.py --init_checkpoint=google-bert/bert-base-uncased \\
    --text="I went to the [MASK] to deposit money."
python run_inference.py --init_checkpoint=dslim/bert-base-NER --input_file=texts.txt
python run_inference.py --init_checkpoint=model --input_file=new.csv --output_file=answers.xlsx

Without --text or --input_file, it answers each line of standard input as it arrives.
In Python, use the class Predictor.
"""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from bertlib import command, console
from bertlib.data import output_files, table_output, text_files
from bertlib.data.text_files import LineCounter
from bertlib.errors import UserError
from bertlib.inference import answers, text_input
from bertlib.inference.predictor import Predictor
from bertlib.inference.served_model import PredictorSettings
from bertlib.inference.text_input import Asked, Request, Result
from bertlib.models import loading
from bertlib.models.sentence_settings import POOLINGS
from bertlib.settings import require, setting

__all__ = ["Predictor", "Settings", "main"]

Serve = Callable[[list], list[Result]]
Batches = Iterable[list[Asked]]
Answered = list[tuple[Asked, Result]]
Answer = Callable[[Batches], Iterator[Answered]]


class Settings(PredictorSettings, text_input.InputSettings):
    task: str | None = setting(None, "By default, the model's own.", choices=list(loading.TASKS))
    text: list[str] | None = setting(
        None, "A text, 'A ||| B', or 'QUESTION ||| CHOICE ||| ...'. May be repeated.", repeats=True
    )
    input_file: str | None = setting(
        None, "A text or 'A ||| B' a line, JSON Lines or a table. By default standard input."
    )
    output_file: str = setting(
        "-",
        "Your rows with their answers, as .csv, .tsv, .xlsx, .parquet or .jsonl; or .npy for "
        "embed. Any other name gets the results as JSON Lines, and - is standard output.",
    )
    explain: bool = setting(False, "For classify, give each word's weight in the answer.")
    top_k: int = setting(5, "The candidates for each mask; if given, for classify too.")
    pooling: str | None = setting(
        None, "For embed. By default the model's, or mean.", choices=POOLINGS
    )
    normalize: bool | None = setting(None, "For embed, scale to length 1. Follows the model.")
    prompt_name: str | None = setting(None, "For embed, one of the model's prompts, such as query.")
    prompt: str | None = setting(None, "For embed, what to put before each text.")
    dimensions: int | None = setting(None, "For embed, keep only so many of the first values.")
    context: str | None = setting(None, "For answer, the passage that every question is about.")
    context_file: str | None = setting(None, "For answer, a file that holds that passage.")
    max_answer_length: int = setting(30, "For answer, the most tokens in an answer.")
    null_score_diff_threshold: float | None = setting(
        None, "For answer, give none where that outscores the best by more.", least=-math.inf
    )
    max_new_tokens: int = setting(30, "For generate, the most tokens to add.")
    temperature: float = setting(0.0, "For generate, 0 takes the likeliest token, and 1 draws.")
    random_seed: int = setting(0, "For generate, seeds the draws.", least=0)


# The flags that one task alone reads. All but the context are arguments of its method.
_TASK_FLAGS = {
    "classify": ("explain",),
    "fill_mask": ("top_k",),
    "embed": ("pooling", "normalize", "prompt_name", "prompt", "dimensions"),
    "answer": ("max_answer_length", "null_score_diff_threshold", "context", "context_file"),
    "generate": ("max_new_tokens", "temperature", "random_seed"),
}


def _choose_task(settings: Settings, predictor: Predictor) -> str:
    """The task that is named, or that the flags imply, or else the model's own."""
    owners = {
        name: task
        for task, names in _TASK_FLAGS.items()
        for name in names
        if name in settings.given
    }
    if "top_k" in owners:  # which classify takes too
        cannot_fill = predictor.task == "classify" and "fill_mask" not in predictor.tasks
        is_implied = cannot_fill or "explain" in owners
        if settings.task == "classify" or (is_implied and not settings.task):
            owners["top_k"] = "classify"
    task = settings.task or next(iter(owners.values()), predictor.task)
    for name, owner in owners.items():
        if owner != task:
            raise UserError(f"--{name} belongs to {owner}, but the task is {task}. Leave it out.")
    predictor.require(task)
    if not settings.task and len(predictor.tasks) > 2:
        console.say(f"Using --task={task}. The model can serve: {', '.join(predictor.tasks)}.")
    return task


def _method(settings: Settings, predictor: Predictor, task: str) -> Serve:
    """The task's method, with the flags that were given for it."""
    if not hasattr(predictor, task):  # a head that was added to `loading.TASKS`
        return functools.partial(predictor.predict, task)
    names = settings.given.intersection(itertools.chain(*_TASK_FLAGS.values()))
    options = {name: getattr(settings, name) for name in names - {"context", "context_file"}}
    return functools.partial(getattr(predictor, task), **options)


def _answer_each(serve: Serve, requests: list[Request], places: list[str]) -> list[Result]:
    """A result for each request. One that is bad or refused gets an `error`, and fails no other."""
    try:
        results = iter(serve([each for each in requests if not isinstance(each, UserError)]))
    except UserError as error:
        serve([])  # raises if the fault is in the flags, and so no line's own
        if len(requests) == 1:
            return [{"error": f"{places[0]}: {error}"}]
        half = len(requests) // 2
        first = _answer_each(serve, requests[:half], places[:half])
        return first + _answer_each(serve, requests[half:], places[half:])
    return [{"error": str(r)} if isinstance(r, UserError) else next(results) for r in requests]


def _trained_columns(predictor: Predictor, task: str) -> dict[str, Any] | None:
    """Where the training table had its texts, if the model has noted that."""
    if predictor.stored is None or task not in ("classify", "choose"):
        return None
    return (predictor.stored.metadata.own_data or {}).get("columns")


def _restore_indents(result: Result, asked: Asked) -> None:
    """Makes offsets count the white space that the reader took from the start of a text."""
    spans = [span for key in ("explanation", "entities", "masks") for span in result.get(key, ())]
    placed = [(span, span.get("part", 0)) for span in spans]
    if result.get("answer"):
        placed.append((result, 1))
    for span, part in placed:
        span["start"] += asked.indents[part]
        span["end"] += asked.indents[part]


def _has_no_text(asked: Asked, task: str) -> bool:
    texts = asked.request if isinstance(asked.request, tuple) else (str(asked.request),)
    return answers.is_blank(texts[:1] if task == "answer" else texts)


def _write_table(
    path: str, task: str, reader: text_input.RequestReader, batches: Batches, answer: Answer
) -> None:
    """Reads all rows first, so that a table that cannot be written is refused at once."""
    # A blank line of JSON Lines has no cells, and is no row.
    batches = [[asked for asked in batch if asked.cells or not asked.is_row] for batch in batches]
    rows = {}
    for asked in itertools.chain.from_iterable(batches):
        if isinstance(asked.request, UserError):
            raise asked.request
        rows[asked.place] = asked.cells
    table = table_output.TableOutput(path, rows, reader.table)
    answered = itertools.chain.from_iterable(answer(batches))
    results = ((result, _has_no_text(asked, task)) for asked, result in answered)
    answers.Answers(task, path).write(table, results)


def _write_lines(path: str, task: str, answered: Iterable[Answered]) -> None:
    """Writes each batch as soon as it is answered. A .jsonl file has a row's own cells too."""
    has_rows = table_output.ending(path) == table_output.JSON_LINES
    beside = answers.Answers(task, path)
    with output_files.open_output(path) as file:
        for batch in answered:
            lines = []
            for asked, result in batch:
                if has_rows and asked.is_row and "error" not in result:
                    result = beside.json_line(asked.cells, result, _has_no_text(asked, task))
                if has_rows or not asked.is_padding:
                    lines.append(result)
            output_files.write_json_lines(file, lines, ascii_only=False)


def _run(settings: Settings) -> None:
    model, output = require(settings, "init_checkpoint", "output_file")
    for first, second in (("text", "input_file"), ("context", "context_file")):
        if {first, second} <= settings.given:
            raise UserError(f"Give --{first} or --{second}, but not both.")
    if settings.input_file is not None:
        require(settings, "input_file")
    source = None if settings.text else settings.input_file or "-"
    for path in filter(None, [source, settings.context_file]):
        text_files.require_input(path)
    gives_rows = table_output.ending(output) in table_output.ENDINGS
    is_table = gives_rows and table_output.ending(output) != table_output.JSON_LINES
    if gives_rows:
        table_output.require_writable(output)

    names = [flag.name for flag in PredictorSettings.declared() if flag.name != "init_checkpoint"]
    predictor = Predictor(model, **{name: getattr(settings, name) for name in names})
    task = _choose_task(settings, predictor)
    serve = _method(settings, predictor, task)
    is_matrix = output.endswith(".npy")
    if is_matrix and task != "embed":
        raise UserError(
            f"A .npy file holds embeddings, but the task is {task}. Give --task=embed, or an "
            "--output_file that ends in .jsonl."
        )
    inputs = [source, settings.context_file, settings.calibration_file, *predictor.text_files]
    output_files.require_apart([output], inputs, "output_file")
    if source == "-" and sys.stdin.isatty():
        console.say(f"Ready to {task}. Type a text on each line.")

    context = settings.context
    if settings.context_file:
        context = text_files.read_text(settings.context_file, encoding=settings.encoding)
    trained = _trained_columns(predictor, task)
    keeps_rows = gives_rows or settings.explain  # whose offsets count in the cells as they are
    reader = text_input.RequestReader(task, settings, context, trained, keeps_rows)
    survives_bad_lines = source in text_files.STANDARD_INPUT_PATHS and not (is_matrix or is_table)
    mask = predictor.tokenizer.special.mask
    truncated, maskless, failed = LineCounter(), LineCounter(), LineCounter()

    def answer(batches: Batches) -> Iterator[Answered]:
        for batch in batches:
            requests = [asked.request for asked in batch]
            results = _answer_each(serve, requests, [asked.place for asked in batch])
            answered = list(zip(batch, results, strict=True))
            for index, (asked, result) in enumerate(answered):
                if "error" in result and not survives_bad_lines:
                    yield answered[:index]
                    raise UserError(result["error"])
                if any(asked.indents):
                    _restore_indents(result, asked)
            truncated.add(result.get("truncated", False) for result in results)
            failed.add("error" in result for result in results)
            if task == "fill_mask":
                texts = (each if isinstance(each, str) else "" for each in requests)
                maskless.add(bool(text.strip()) and mask not in text for text in texts)
            yield answered

    batches = reader.batches(source or settings.text or [])
    if is_table:
        _write_table(output, task, reader, batches, answer)
    elif is_matrix:
        blocks = (np.array([result["embedding"] for _, result in b]) for b in answer(batches))
        with output_files.open_output(output) as file:
            output_files.write_npy(file, blocks, len(serve([""])[0]["embedding"]))
    else:
        _write_lines(output, task, answer(batches))
    maskless.warn(f"No {mask} to fill", "Write it just so, or choose another --task.")
    truncated.warn("Truncated", "Shorten them, or raise --max_seq_length if the model allows.")
    if failed.marked:
        raise UserError(f'Not answered: {failed}. Each such result has an "error".')


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, Settings, _run, argv)


if __name__ == "__main__":
    main()
