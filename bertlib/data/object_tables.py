"""Tables whose rows are objects with named values: JSON Lines, JSON arrays and Parquet."""

import abc
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from bertlib.data import files, text_files
from bertlib.data.delimited import name_key
from bertlib.data.labelled_text import Cell
from bertlib.data.table import UNNAMED_INDEX, Table
from bertlib.errors import UserError, quoted, require_extra

_SURROGATE = re.compile("[\ud800-\udfff]")

_Pairs = Iterable[tuple[str, Any]]


class _Object(dict[str, Any]):
    """A JSON object, in whose `pairs` a repeated key still shows."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


# Numbers stay as they are written, like those in any other table.
_decode = json.JSONDecoder(
    object_pairs_hook=_Object, parse_float=str, parse_int=str, parse_constant=str
).decode


class _Objects(Table):
    @abc.abstractmethod
    def _objects(self, names: list[str]) -> Iterator[tuple[int, _Pairs]]:
        """Each row's number, and at least the values with these names."""

    def _find_names(self, row_count: int | None) -> None:
        names: dict[str, str] = {}
        for _, pairs in itertools.islice(self._objects([]), row_count):
            for name, _ in pairs:
                names.setdefault(name_key(name), name)
        self.names = list(names.values())
        self.width = len(names)

    def nested_rows(self, columns: Sequence[int]) -> Iterator[tuple[int, list[Any]]]:
        names = [self.names[column] for column in columns]
        keys = list(map(name_key, names))
        for number, pairs in self._objects(names):
            if number in self.left_out:
                continue
            found = [(name_key(name), value) for name, value in pairs]
            cells = []
            for key in keys:
                values = [value for name, value in found if name == key]
                if len(values) > 1:
                    raise UserError(
                        f"{self.place(number)}: the key {quoted(key)} is there twice. Remove one."
                    )
                cells.append(self._with_texts(values[0], number) if values else None)
            yield number, cells

    def _with_texts(self, value: Any, number: int) -> Any:
        """The value, with text for each number and truth value in it."""
        if isinstance(value, str):
            if not value.isascii() and _SURROGATE.search(value):
                place = self.place(number)
                self.warn_once("half", f"{place}: half of a surrogate pair is read as U+FFFD.")
                return _SURROGATE.sub("\ufffd", value)
            return value
        if isinstance(value, list):
            return [self._with_texts(item, number) for item in value]
        if isinstance(value, dict):
            return {key: self._with_texts(item, number) for key, item in value.items()}
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        if value is None or value != value:  # NaN is how pandas marks a missing number
            return None
        return json.dumps(value) if isinstance(value, bool) else str(value)

    def rows(self, columns: Sequence[int]) -> Iterator[tuple[int, list[Cell]]]:
        def plain(value: Any, column: int, number: int) -> str:
            if not isinstance(value, str):
                raise UserError(
                    f"{self.place(number)}: {quoted(self.names[column])} has a nested value. "
                    "Give it a plain one."
                )
            return value.strip()

        for number, cells in self.nested_rows(columns):
            for at, (column, cell) in enumerate(zip(columns, cells, strict=True)):
                if isinstance(cell, dict) and list(cell) == ["choices"]:  # Label Studio's several
                    cell = cell["choices"]
                if isinstance(cell, list):
                    cells[at] = [plain(item, column, number) for item in cell]
                elif cell is not None:
                    cells[at] = plain(cell, column, number)
            yield number, cells


def _parse(text: str, path: str, first_line: int, remedy: str) -> Any:
    try:
        return _decode(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line + error.lineno - 1}: this is not valid JSON "
            f"({error.msg}, column {error.colno}). {remedy}"
        ) from error
    except RecursionError as error:
        raise UserError(
            f"{path}, line {first_line}: this JSON is nested too deeply. {remedy}"
        ) from error


def _pairs(row: Any, place: str) -> _Pairs:
    match row:
        case _Object():
            return row.pairs
        case [str(text), _Object() as annotations]:  # as spaCy's training data has it
            return [("text", text), *annotations.pairs]
    raise UserError(
        f'{place}: this is not a JSON object. Write a row like {{"text": "...", "label": "..."}}.'
    )


class JsonLines(_Objects):
    """An object on each line. The keys are those of the first `sampled` lines."""

    def __init__(self, path: str, read_lines: Callable[[], Iterator[str]], sampled: int) -> None:
        super().__init__(path)
        self._read_lines = read_lines
        self._find_names(sampled)
        if isinstance(path, files.MemoryFile):
            self.index_name = path.index_name

    def _objects(self, names: list[str]) -> Iterator[tuple[int, _Pairs]]:
        for number, line in enumerate(self._read_lines(), 1):
            if (line := line.lstrip("\ufeff")).strip():
                row = _parse(line, self.path, number, "Write one whole object in each line.")
                yield number, _pairs(row, self.place(number))


class JsonArray(_Objects):
    """One array of objects, which is held in memory."""

    unit = "row"

    def __init__(self, path: str, encoding: str | None) -> None:
        super().__init__(path)
        text = text_files.read_text(path, encoding=encoding)
        self._rows = _parse(text, path, 1, "Mend the file there.")
        if not self._rows:
            raise UserError(f"{path} is empty. Check that it is the right file.")
        self._find_names(None)

    def _objects(self, names: list[str]) -> Iterator[tuple[int, _Pairs]]:
        for number, row in enumerate(self._rows, 1):
            yield number, _pairs(row, self.place(number))


class Parquet(_Objects):
    """A Parquet file, with the names of classes where it stores their numbers."""

    unit = "row"

    def __init__(self, path: str) -> None:
        super().__init__(path)
        require_extra(f"{path}: Parquet", "tables", "pyarrow")
        import pyarrow.parquet

        self._faults = (pyarrow.ArrowException, OSError, UnicodeError)
        content = io.BytesIO(files.read_bytes(path))
        try:
            self._file = pyarrow.parquet.ParquetFile(content)
        except self._faults as error:
            raise self._damaged(error) from error
        self.names = self._file.schema_arrow.names
        self._index_range: range | None = None
        self._find_index()
        self.width = len(self.names)

    def _find_index(self) -> None:
        """pandas notes which column was its index. One that counts evenly is only noted."""
        match (self._file.schema_arrow.pandas_metadata or {}).get("index_columns"):
            case [str(name)]:
                self.index_name = name
            case [{"kind": "range", "name": name, "start": start, "stop": stop, "step": step}]:
                numbers = range(start, stop, step)
                is_default = name is None and start == 0 and step == 1
                fits = len(numbers) == self._file.metadata.num_rows and name not in self.names
                if fits and not is_default:
                    self.index_name = str(name or UNNAMED_INDEX)
                    self.names.append(self.index_name)
                    self._index_range = numbers

    def _class_names(self, column: str) -> dict[int, str | None]:
        """What the numbers in a column stand for, if Hugging Face's datasets has noted it."""
        try:
            notes = json.loads(self._file.schema_arrow.metadata[b"huggingface"])
            feature = notes["info"]["features"][column]
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            return {-1: None} | dict(enumerate(feature["names"]))
        except (LookupError, TypeError, ValueError):
            return {}

    def _objects(self, names: list[str]) -> Iterator[tuple[int, _Pairs]]:
        classes = {name: found for name in names if (found := self._class_names(name))}
        stored = [name for name in names if name in self._file.schema_arrow.names]
        batches = self._file.iter_batches(1024, columns=stored or None, use_threads=False)
        try:
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                for name, known in classes.items():
                    cell = row[name]
                    if isinstance(cell, list):
                        row[name] = [known.get(item, item) for item in cell]
                    else:
                        row[name] = known.get(cell, cell)
                if self._index_range:
                    row[self.index_name] = self._index_range[number - 1]
                yield number, row.items()
        except self._faults as error:
            raise self._damaged(error) from error

    def _damaged(self, error: Exception) -> UserError:
        return UserError(f"{self.path}: the Parquet file is damaged ({error}). Copy it again.")
