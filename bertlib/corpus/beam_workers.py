"""Runs independent tasks on Apache Beam, which is an optional extra."""

import functools
import logging
import shlex
from collections.abc import Callable, Sequence

from bertlib.corpus.workers import Task
from bertlib.errors import UserError

# Beam's own default, DirectRunner, first tries to download a program to run the pipeline with.
_LOCAL_RUNNER = "apache_beam.runners.portability.fn_api_runner.FnApiRunner"


def runner(options: str, num_workers: int | None) -> Callable[[Sequence[Task], str], None]:
    """A function like `workers.run`. It checks at once that Beam is there."""
    try:
        import apache_beam  # noqa: F401
    except ImportError as error:
        raise UserError(
            '--use_beam needs Apache Beam. In a checkout, run: pip install ".[beam]"'
        ) from error
    try:
        arguments = shlex.split(options)
    except ValueError as error:
        raise UserError(f"--beam_options cannot be read: {error}. Check its quotes.") from error
    # Of two values for an option Beam takes the later, so the user's come last.
    defaults = [f"--runner={_LOCAL_RUNNER}"]
    if num_workers and num_workers > 1:
        defaults += [
            f"--direct_num_workers={num_workers}",
            "--direct_running_mode=multi_processing",
        ]
    return functools.partial(_run, arguments=defaults + arguments)


def _run(tasks: Sequence[Task], description: str, arguments: list[str]) -> None:
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions

    if not tasks:
        return
    logging.getLogger("apache_beam").setLevel(logging.WARNING)
    try:
        pipeline = beam.Pipeline(options=PipelineOptions(arguments))
    except ValueError as error:
        raise UserError(f"Beam refuses --beam_options: {error}") from error
    with pipeline:
        # The tasks travel inside the function, whose pickler can also carry a script's classes.
        numbers = pipeline | beam.Create(range(len(tasks)), reshuffle=True)
        numbers | description >> beam.Map(lambda number: tasks[number]())
