"""What every kind of table offers: rows of cells, and the columns that play a task's roles.

The tables whose rows are objects with named values are here too: JSON and Parquet.
"""

import abc
import dataclasses
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from bertlib import console
from bertlib.data import files, text_files
from bertlib.data.delimited import is_column_number, is_id_name, loose_key, name_key
from bertlib.data.labelled_text import Cell, parse_list
from bertlib.errors import UserError, listed, quoted, require_extra

if TYPE_CHECKING:
    import pyarrow

TEXTS = "texts"
LABEL = "label"
ID = "id"

UNNAMED_INDEX = "__index_level_0__"  # as pandas names it in Parquet
_INDEX_NAMES = (UNNAMED_INDEX, "", "Unnamed: 0")
_SAMPLE_ROWS = 1000
_SURROGATE = re.compile("[\ud800-\udfff]")

_Pairs = Iterable[tuple[str, Any]]


@dataclasses.dataclass(frozen=True)
class Role:
    """What a task wants from a table, and how the columns that hold it are found.

    Attributes:
        content: TEXTS, LABEL, ID, or other words for a message.
        usual: The usual names, the likeliest first. A list among them names several columns.
        flag: The flag with which users name the columns, if there is one.
        given: The names, or numbers from 0, that the flag gives. They win over the usual ones.
        is_required: If not, the table may lack the role, and "none" may be given for it.
        by_width: The role's columns in a table without a header, by that table's width.
    """

    content: str
    usual: Sequence[str | Sequence[str]] = ()
    flag: str | None = None
    given: Sequence[str] = ()
    is_required: bool = True
    by_width: Mapping[int, Sequence[int]] = dataclasses.field(default_factory=dict)

    @property
    def usual_sets(self) -> list[list[str]]:
        return [[names] if isinstance(names, str) else list(names) for names in self.usual]

    @property
    def choices(self) -> list[list[str]]:
        """The ways to name the columns, the best first."""
        return [[name.strip() for name in self.given]] if self.given else self.usual_sets


class Formatted(NamedTuple):
    """A workbook's number or date, with the format in which it is shown."""

    value: Any
    number_format: str


class Table(abc.ABC):
    """An open table. `table_files.read_table` gives one for any kind of file."""

    names: list[str]  # empty without a header
    width: int
    unit = "line"  # what the numbers of rows count
    index_name: str | None = None  # of the column that was a DataFrame's index, if the file says so
    # A reader that knows what the columns are for can tell more faults from sound rows.
    text_columns: Sequence[int] = ()
    label_columns: Sequence[int] = ()

    def __init__(self, path: str) -> None:
        self.path = path
        self.warned: set[str] = set()
        self.left_out: set[int] = set()  # the numbers of rows that are no examples

    @abc.abstractmethod
    def rows(self, columns: Sequence[int]) -> Iterator[tuple[int, list[Cell]]]:
        """Each row's number, and its cells in the given columns. Can be called again."""

    def nested_rows(self, columns: Sequence[int]) -> Iterator[tuple[int, list[Any]]]:
        """As `rows`, but lists and objects may be nested, and texts keep their outer spaces."""
        return self.rows(columns)

    def own_rows(self) -> Iterator[tuple[int, list[Any] | dict[str, Any]]]:
        """Each row whole, with the file's own types and spaces. JSON's rows are its objects."""
        return self.nested_rows(range(self.width))

    def sound_rows(self) -> Iterator[list[Any]]:
        """Whole rows, to look at before the columns' roles are known. Faulty ones are left out."""
        return (cells for _, cells in self.nested_rows(range(self.width)))

    def texts(self, columns: Sequence[int]) -> Iterator[tuple[str, list[str]]]:
        """Each row's place, and its cells as strings. A list is refused, and a null is empty."""
        for number, cells in self.rows(columns):
            place = self.place(number)
            yield place, [as_text(cell, place) for cell in cells]

    def unstripped(self, column: int) -> dict[int, str]:
        """By row, cells whose outer spaces `nested_rows` has lost. Spans count those too."""
        return {}

    def columns(self, role: Role) -> list[int]:
        """The positions of a role's columns. There are none if an optional role is missing."""
        if not role.is_required and list(role.given) == ["none"] and not self.has("none"):
            return []
        found = [self.find(name, role.flag) for name in self.names_for(role)]
        if not found and role.by_width and not self.names:
            found = self._by_position(role)
        if not found and role.content == ID:
            found = self._unnamed_ids(role)
        if not found and role.is_required:
            raise self._lacks(role)
        if role.content == TEXTS:
            self.text_columns = found
        elif role.content == LABEL:
            self.label_columns = found
        return found

    def names_for(self, role: Role) -> list[str]:
        """The first of a role's choices that the header has, or else what must be there."""
        for key in (name_key, loose_key):
            present = set(map(key, self.names))
            for names in role.choices:
                if present.issuperset(map(key, names)):
                    return names
        last = role.choices[-1] if role.choices else []
        return last if role.given or all(map(is_column_number, last)) else []

    def _by_position(self, role: Role) -> list[int]:
        width = self.width
        while width > 1 and not any(self._first_cells(width - 1)):
            width -= 1
        if width > 1 and max(role.by_width) > 1:  # DPR keeps a list of answers after each question
            last = self._first_cells(width - 1)
            if all(
                cell.startswith("[") and parse_list(cell, self.path) is not None for cell in last
            ):
                width -= 1
        found = list(role.by_width.get(width, ()))
        if role.content == TEXTS and found and 0 not in found:
            first = self._first_cells(0)
            # A title of three words may be an id, if the texts beside it are longer.
            is_shorter = sum(map(len, first)) < sum(map(len, self._first_cells(found[0])))
            if _are_prose(first, least_words=4 if is_shorter else 3):
                raise UserError(
                    f"{self.path}: the first column, with {quoted(first[0])}, looks like no id. "
                    f"Give the table a header that names its texts {listed(role.choices[0])}."
                )
        return found

    def _unnamed_ids(self, role: Role) -> list[int]:
        """Ids without a usual name: a DataFrame's index, or a bare table's first column."""
        others = [at for at in range(self.width) if at not in self.text_columns]
        if self.names:
            doubtful = [at for at in others if is_id_name(self.names[at])]
            index = self.index_column
            if index in others and _are_ids(cells := self._first_cells(index)):
                if self.names[index] not in _INDEX_NAMES or not all(map(str.isdigit, cells)):
                    return [index]
                # Such numbers may be no more than what is left of filtering or shuffling.
                if cells != [str(int(cells[0] == "1") + row) for row in range(len(cells))]:
                    doubtful.append(index)
        else:
            doubtful = [at for at in others if _are_ids(self._first_cells(at))]
            if 0 in doubtful:
                return [0]
        if doubtful:
            (name,) = self.headings(doubtful[:1])
            remedy = f"Give it as --{role.flag}." if role.flag else "Name it 'id'."
            shown = quoted(name) if name else f"column {doubtful[0]}"
            console.warn(f"{self.path}: the rows are numbered. Is {shown} their id? {remedy}")
        return []

    @property
    def index_column(self) -> int | None:
        """The column that pandas has written for a DataFrame's index, if there is one."""
        if self.index_name in self.names:
            return self.names.index(self.index_name)
        if UNNAMED_INDEX in self.names:
            return self.names.index(UNNAMED_INDEX)
        return 0 if self.names and self.names[0] in _INDEX_NAMES else None

    def _first_cells(self, column: int) -> list[str]:
        rows = itertools.islice(self.nested_rows([column]), _SAMPLE_ROWS)
        return [str(cell or "") for _, (cell,) in rows]

    def _lacks(self, role: Role) -> UserError:
        verb = "columns hold" if role.content == TEXTS else "column holds"
        if role.flag:
            remedy = f"Give --{role.flag} a name, or a number counted from 0."
        else:
            remedy = f"Give the table a header with {listed(role.choices[0])}."
        if role.flag and 1 in role.by_width:
            remedy += " If each line is one text, give --delimiter=none."
        return UserError(
            f"{self.path}: which {verb} the {role.content}? {self.describe_columns()} {remedy}"
        )

    def has(self, name: str) -> bool:
        """Whether a column has this name, whatever its letter case and what joins its words."""
        return loose_key(name) in map(loose_key, self.names)

    def find(self, column: str, flag: str | None = None) -> int:
        """The position of a column that is given by its name or its number."""
        matches = [at for at, name in enumerate(self.names) if loose_key(name) == loose_key(column)]
        for key in (name_key, str):  # of several, the closest
            matches = [at for at in matches if key(self.names[at]) == key(column)] or matches
        if len(matches) > 1:
            remedy = f"Give --{flag} the number of the right one." if flag else "Rename one."
            raise UserError(
                f"{self.path}: columns {matches[0]} and {matches[1]} are both named "
                f"{quoted(column)}. {remedy}"
            )
        if matches:
            return matches[0]
        if is_column_number(column) and int(column) < self.width:
            return int(column)
        remedy = f"Give --{flag} a name, or a number counted from 0." if flag else "Add it."
        raise UserError(
            f"{self.path} has no column {quoted(column)}. {self.describe_columns()} {remedy}"
        )

    def headings(self, columns: Sequence[int]) -> list[str]:
        """The names of these columns, which are empty without a header."""
        return [self.names[at] if self.names else "" for at in columns]

    def place(self, number: int) -> str:
        """Where a row stands, for a message."""
        return f"{self.path}, {self.unit} {number}"

    def describe_columns(self) -> str:
        if self.names:
            return f"Its columns are {listed(self.names)}."
        return f"It has no header, and {counted(self.width, 'column')}."

    def warn_once(self, kind: str, message: str) -> None:
        """Rows are read several times, but each kind of fault is told once."""
        if kind not in self.warned:
            self.warned.add(kind)
            console.warn(message)


def _are_prose(cells: list[str], least_words: int = 3) -> bool:
    ends = ("?", "？", "؟", "。")
    sentences = sum(len(cell.split()) >= least_words or cell.endswith(ends) for cell in cells)
    return 2 * sentences > len(cells)


def _are_ids(cells: list[str]) -> bool:
    is_unique = len(set(cells)) == len(cells) > 0
    are_plain = all(cell and not cell.startswith("[") for cell in cells)
    return is_unique and are_plain and not _are_prose(cells)


def as_text(cell: Cell, place: str) -> str:
    """A cell that must hold one text."""
    if isinstance(cell, list):
        raise UserError(f"{place}: a list stands where one text is needed. Give a string.")
    return cell or ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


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

    def find_names(self, row_count: int | None) -> None:
        """Takes the columns from the keys of so many first rows, or of all."""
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


def _typed(row: Any) -> dict[str, Any]:
    """A row that `_pairs` has accepted, as the json module reads it."""
    return row if isinstance(row, dict) else {"text": row[0], **row[1]}


class JsonLines(_Objects):
    """An object on each line. The keys are those of the first `sampled` lines."""

    def __init__(self, path: str, read_lines: Callable[[], Iterator[str]], sampled: int) -> None:
        super().__init__(path)
        self._read_lines = read_lines
        self.find_names(sampled)
        if isinstance(path, files.MemoryFile):
            self.index_name = path.index_name

    def _objects(self, names: list[str]) -> Iterator[tuple[int, _Pairs]]:
        for number, line in enumerate(self._read_lines(), 1):
            if (line := line.lstrip("\ufeff")).strip():
                row = _parse(line, self.path, number, "Write one whole object in each line.")
                yield number, _pairs(row, self.place(number))

    def own_rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(self._read_lines(), 1):
            if (line := line.lstrip("\ufeff")).strip():
                yield number, _typed(json.loads(line))


class JsonRow(JsonLines):
    """One line of a stream, as a table of its own."""

    def __init__(self, line: str, place: str) -> None:
        super().__init__(place, lambda: iter([line]), 1)

    def place(self, number: int) -> str:
        return self.path


class JsonArray(_Objects):
    """One array of objects, which is held in memory."""

    unit = "row"

    def __init__(self, path: str, encoding: str | None) -> None:
        super().__init__(path)
        self._text = text_files.read_text(path, encoding=encoding)
        self._rows = _parse(self._text, path, 1, "Mend the file there.")
        if not self._rows:
            raise UserError(f"{path} is empty. Check that it is the right file.")
        self.find_names(None)

    def _objects(self, names: list[str]) -> Iterator[tuple[int, _Pairs]]:
        for number, row in enumerate(self._rows, 1):
            yield number, _pairs(row, self.place(number))

    def own_rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        return enumerate(map(_typed, json.loads(self._text)), 1)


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

    def own_rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        return ((number, dict(pairs)) for number, pairs in self._objects([]))

    def as_arrow(self) -> "pyarrow.Table":
        return self._file.read(use_threads=False)

    def _damaged(self, error: Exception) -> UserError:
        return UserError(f"{self.path}: the Parquet file is damaged ({error}). Copy it again.")
