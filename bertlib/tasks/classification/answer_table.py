"""The classifier's --output_file: the table to predict, with each row's answer."""

from collections.abc import Callable, Iterator, Mapping

from bertlib import console
from bertlib.data import files, output_files, table_output
from bertlib.data.table import Table
from bertlib.errors import UserError
from bertlib.inference import answers
from bertlib.inference.text_input import Result
from bertlib.tasks.classification.sources import Source, SourceSettings, TableSource


def check(path: str, settings: SourceSettings) -> None:
    """Refuses an --output_file that could not be written, or that would replace an input."""
    if not (settings.do_predict and settings.predict_file):
        raise UserError(
            "--output_file gets the rows of --predict_file with their answers. Give that flag "
            "and --do_predict, or leave it out."
        )
    table_output.require_writable(path)
    inputs = [
        value
        for name, value in settings.values().items()
        if name.endswith("_file") and name != "output_file"
    ]
    if settings.train_file:
        inputs += files.training_files(settings.train_file, None, None)
    output_files.require_apart([path], inputs, "output_file")


def prepare(path: str | None, source: Source) -> "AnswerTable | None":
    """Reads the rows now, so that a table too large for its format is refused before training."""
    if path and isinstance(source, TableSource):
        table = source.table_to_predict()
        examples = table.texts(table.text_columns)
        is_blank = {place: answers.is_blank(texts) for place, texts in examples}
        return AnswerTable(path, table, "classify", is_blank)
    return None


class AnswerTable:
    """Holds the rows of `table` until they are answered. It writes what run_inference.py does.

    `is_blank` has the place of each example in order, and whether there is nothing to read in it.
    """

    def __init__(self, path: str, table: Table, task: str, is_blank: Mapping[str, bool]) -> None:
        self._path = path
        self._task = task
        self._rows = dict(table_output.own_rows(table))
        self._output = table_output.TableOutput(path, self._rows, table)
        self._is_blank = is_blank

    def write(self, result_of: Callable[[int], Result]) -> None:
        """Writes the table, given the result for each example's number."""
        beside = answers.Answers(self._task, self._path)
        if table_output.ending(self._path) != table_output.JSON_LINES:
            beside.write(self._output, self._results(result_of))
            return
        pairs = zip(self._rows.values(), self._results(result_of), strict=True)
        lines = (beside.json_line(cells, result, is_blank) for cells, (result, is_blank) in pairs)
        with output_files.open_output(self._path) as file:
            output_files.write_json_lines(file, lines, ascii_only=False)
        console.say(f"Wrote {self._path}.")

    def _results(self, result_of: Callable[[int], Result]) -> Iterator[tuple[Result, bool]]:
        """Each row's result, and whether its text is blank."""
        numbers = {place: number for number, place in enumerate(self._is_blank)}
        for place in self._rows:
            if place in numbers:
                yield result_of(numbers[place]), self._is_blank[place]
            else:  # An empty row was no example. Any result serves, since only its keys are shown.
                yield result_of(0) | {"truncated": False}, True
