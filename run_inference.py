"""Puts a finished model to use on raw text, and writes a line of JSON for each line of input.

python run_inference.py --init_checkpoint=google-bert/bert-base-uncased \\
    --text="I went to the [MASK] to deposit money."
python run_inference.py --init_checkpoint=dslim/bert-base-NER --input_file=texts.txt

Without --text or --input_file, it answers each line of standard input as it arrives.
In Python, use the class Predictor.
"""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bertlib import command, console
from bertlib.data import output_files, text_files
from bertlib.data.text_files import LineCounter
from bertlib.errors import UserError
from bertlib.hardware import ENGINE_KEYS, EngineSettings
from bertlib.inference import text_input
from bertlib.inference.predictor import Predictor
from bertlib.inference.serving import Result
from bertlib.models import loading
from bertlib.models.choice import FinishedModelSettings
from bertlib.models.sentence_settings import POOLINGS
from bertlib.settings import EncodingSettings, require, setting
from bertlib.tokenizer.vocabulary import SPECIAL

__all__ = ["MASK", "TASKS", "Predictor", "Result", "Settings", "main"]

TASKS = list(loading.TASKS)
MASK = SPECIAL.mask


class Settings(FinishedModelSettings, EngineSettings, EncodingSettings):
    task: str | None = setting(None, "By default, the model's own.", choices=TASKS)
    text: list[str] | None = setting(None, "A text, or 'A ||| B'. May be repeated.", repeats=True)
    input_file: str | None = setting(None, "A text or 'A ||| B' a line. By default standard input.")
    input_format: str | None = setting(
        None, "By default, as the file's name says.", choices=("text", "jsonl")
    )
    output_file: str = setting("-", "JSON Lines, or .npy for embed; - for standard output.")
    batch_size: int = setting(8, "Full-length texts computed at once.")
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
    "fill_mask": ("top_k",),
    "embed": ("pooling", "normalize", "prompt_name", "prompt", "dimensions"),
    "answer": ("max_answer_length", "null_score_diff_threshold", "context", "context_file"),
    "generate": ("max_new_tokens", "temperature", "random_seed"),
}


def _choose_task(settings: Settings, predictor: Predictor) -> tuple[str, Callable]:
    """The task that is named, or that the flags imply, or else the model's own; and its method."""
    given = {
        name: task
        for task, names in _TASK_FLAGS.items()
        for name in names
        if name in settings.given
    }
    cannot_fill = predictor.task == "classify" and "fill_mask" not in predictor.tasks
    if "top_k" in given and (settings.task == "classify" if settings.task else cannot_fill):
        given["top_k"] = "classify"
    task = settings.task or next(iter(given.values()), predictor.task)
    for name, owner in given.items():
        if owner != task:
            raise UserError(f"--{name} belongs to {owner}, but the task is {task}. Leave it out.")
    predictor.require(task)
    if not settings.task and len(predictor.tasks) > 2:
        console.say(f"Using --task={task}. The model can serve: {', '.join(predictor.tasks)}.")
    options = {name: getattr(settings, name) for name in given if not name.startswith("context")}
    serve = (
        getattr(predictor, task) if task in TASKS else functools.partial(predictor.predict, task)
    )
    return task, functools.partial(serve, **options)


def _answers(settings: Settings, task: str, serve: Callable, mask: str) -> Iterator[list[Result]]:
    """A result for each line, a batch at a time. Only standard input goes on after a bad line."""
    path, context = settings.input_file or "-", settings.context
    if settings.context_file:
        context = text_files.read_text(settings.context_file, encoding=settings.encoding)
    batches: Any = text_files.read_with_errors(path, settings.encoding)
    source = text_files.STANDARD_INPUT if path in text_files.STANDARD_INPUT_PATHS else path
    if settings.text:
        source, batches = "--text", [settings.text]
    goes_on = source == text_files.STANDARD_INPUT and not settings.output_file.endswith(".npy")
    input_format, numbers, maskless = settings.input_format, itertools.count(1), LineCounter()
    for lines in batches:
        input_format = input_format or text_input.guess_format(source, str(lines[0]))
        places = [f"{source}, line {next(numbers)}" for _ in lines]
        requests = text_input.read_lines(lines, places, task, input_format == "jsonl", context)
        results = text_input.answer_each(serve, requests, places)
        for index, result in enumerate(results):
            if "error" in result and not goes_on:
                yield results[:index]
                raise UserError(result["error"])
        yield results
        if task == "fill_mask":
            maskless.add(isinstance(r, str) and bool(r.strip()) and mask not in r for r in requests)
    maskless.warn(f"No {mask} to fill", "Write it just so, or choose another --task.")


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

    names = ("bert_config_file", "vocab_file", "do_lower_case", "max_seq_length", "batch_size")
    predictor = Predictor(model, **{key: getattr(settings, key) for key in names + ENGINE_KEYS})
    task, serve = _choose_task(settings, predictor)
    if output.endswith(".npy") and task != "embed":
        raise UserError(
            f"A .npy file holds embeddings, but the task is {task}. Give --task=embed, or an "
            "--output_file that ends in .jsonl."
        )
    inputs = [source, settings.context_file, settings.calibration_file, *predictor.text_files]
    output_files.require_apart([output], inputs, "output_file")
    if source == "-" and sys.stdin.isatty():
        console.say(f"Ready to {task}. Type a text on each line.")

    truncated, failed = LineCounter(), LineCounter()

    def batches() -> Iterator[list[Result]]:
        for results in _answers(settings, task, serve, predictor.tokenizer.special.mask):
            truncated.add(result.get("truncated", False) for result in results)
            failed.add("error" in result for result in results)
            yield results

    with output_files.open_output(output) as file:
        if output.endswith(".npy"):
            blocks = (np.array([row["embedding"] for row in rows]) for rows in batches())
            output_files.write_npy(file, blocks, len(serve([""])[0]["embedding"]))
        else:
            for results in batches():
                output_files.write_json_lines(file, results, ascii_only=False)
    truncated.warn("Truncated", "Shorten them, or raise --max_seq_length if the model allows.")
    if failed.marked:
        raise UserError(f'Not answered: {failed}. Each such result has an "error".')


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, Settings, _run, argv)


if __name__ == "__main__":
    main()
