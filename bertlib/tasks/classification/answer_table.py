"""The classifier's --output_file: the table to predict, with each row's answer."""

from collections.abc import Iterator

from bertlib import console
from bertlib.data import files, output_files, table_output
from bertlib.data.table import Table
from bertlib.errors import UserError
from bertlib.inference import answers
from bertlib.inference.text_input import Result
from bertlib.tasks.classification import predicting
from bertlib.tasks.classification.outcome import Outcome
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
        return AnswerTable(path, source.table_to_predict())
    return None


class AnswerTable:
    """Holds the rows of `table` until they are answered. It writes what run_inference.py does."""

    def __init__(self, path: str, table: Table) -> None:
        self._path = path
        self._rows = dict(table_output.own_rows(table))
        self._output = table_output.TableOutput(path, self._rows, table)
        examples = table.texts(table.text_columns)
        self._is_blank = {place: answers.is_blank(texts) for place, texts in examples}

    def write(self, outcome: Outcome) -> None:
        beside = answers.Answers("classify", self._path)
        if table_output.ending(self._path) != table_output.JSON_LINES:
            beside.write(self._output, self._results(outcome))
            return
        pairs = zip(self._rows.values(), self._results(outcome), strict=True)
        lines = (beside.json_line(cells, result, is_blank) for cells, (result, is_blank) in pairs)
        with output_files.open_output(self._path) as file:
            output_files.write_json_lines(file, lines, ascii_only=False)
        console.say(f"Wrote {self._path}.")

    def _results(self, outcome: Outcome) -> Iterator[tuple[Result, bool]]:
        """Each row's result, and whether its text is blank."""
        numbers = dict(zip(self._is_blank, range(len(outcome.scores)), strict=True))
        thresholds = outcome.calibration.thresholds
        for place in self._rows:
            # An empty row was no example. Any result serves it, since only the keys are shown.
            number = numbers.get(place, 0)
            scores = outcome.scores[number]
            result = predicting.result_of(scores, outcome.problem_type, outcome.labels, thresholds)
            is_truncated = place in numbers and bool(outcome.examples.texts.is_truncated[number])
            yield result | {"truncated": is_truncated}, self._is_blank.get(place, True)
