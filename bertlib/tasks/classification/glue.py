"""The GLUE tasks and XNLI: their files, columns, labels and metrics.

As in the original, columns go by position and quotes are ordinary characters.
"""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bertlib import console
from bertlib.data import delimited, files, text_files
from bertlib.data.delimited import Record, filled_width
from bertlib.data.labelled_text import Row, is_number, parse_score, tidy_label
from bertlib.errors import UserError, listed, quoted
from bertlib.evaluation.metrics import CLASSIFICATION, REGRESSION

_SAMPLE_SIZE = 100
_TEXT_NAME = re.compile(r"(sentence|question)[12]?|#[12] string")
_LABEL_ALIASES = {"contradictory": "contradiction"}  # in XNLI's translated training files


class Layout(NamedTuple):
    """Where a file has what. Columns count from 0, and -1 is the last."""

    texts: tuple[int, ...]
    label: int | None = None
    language: int | None = None
    has_header: bool = True

    @property
    def least_width(self) -> int:
        return max(*self.texts, self.label or 0) + 1 + (self.label == -1)


def without_cr(lines: Iterable[str]) -> Iterator[str]:
    """The original reads through TensorFlow's GFile, which deletes every CR in a line."""
    return (line.replace("\r", "") for line in lines)


def read_fixed_columns(
    path: str,
    layout: Layout,
    labels: tuple[str, ...],
    with_labels: bool,
    language: str,
    encoding: str | None,
) -> Iterator[Row]:
    """Streams a task's file. Without `labels`, the label column holds scores."""
    records = _filled_records(path, layout, encoding)
    sample = list(itertools.islice(records, _SAMPLE_SIZE))
    start = _first_data_row(path, sample, layout, labels)
    header = sample[start - 1][1] if start else []
    sample = sample[start:]
    width = max(
        filled_width(header),
        delimited.usual_width(cells[: filled_width(cells)] for _, cells in sample),
        layout.least_width,
    )
    _check_text_columns(path, header, sample, layout)

    count = 0
    uneven_lines, empty_lines = [], []
    for number, cells in itertools.chain(sample, records):
        place = f"{path}, line {number}"
        if len(cells) < layout.least_width:
            raise UserError(
                f"{place}: the row has {len(cells)} of the {layout.least_width} tab-separated "
                "columns that this task needs. Look for a missing tab, or a line break in a text."
            )
        if cells == header:
            console.warn(f"{place} repeats the header, and is skipped.")
            continue
        if len(cells) != width:
            cells = cells[: max(width, filled_width(cells))]
            if len(cells) > width or (len(cells) < width and layout.label == -1):
                uneven_lines.append(number)
        if layout.language is not None and cells[layout.language].strip() != language:
            continue
        label = None
        if with_labels and layout.label is not None:
            label = _checked_label(cells[layout.label], labels, place)
        text_b = cells[layout.texts[1]] if len(layout.texts) > 1 else None
        if not (cells[layout.texts[0]].strip() or text_b):
            empty_lines.append(number)
        count += 1
        yield Row(cells[layout.texts[0]], text_b, label, place)

    if uneven_lines:
        console.warn(
            f"{path}, line {uneven_lines[0]}: the row does not have the {width} columns of the "
            f"others ({len(uneven_lines):,} such in all). It is read by position, so a tab "
            "inside a text would cut that text short."
        )
    if empty_lines:
        console.warn(
            f"{path}, line {empty_lines[0]}: the row has no text ({len(empty_lines):,} such in "
            "all). It is kept."
        )
    if not count:
        if sample and layout.language is not None:
            raise UserError(f"{path} has no rows in the language {language!r}. Choose another.")
        raise UserError(f"{path} has no examples. Check that it is the right file, and whole.")


def _filled_records(path: str, layout: Layout, encoding: str | None) -> Iterator[Record]:
    lines = without_cr(text_files.read_lines(path, encoding=encoding))
    start = list(itertools.islice(lines, _SAMPLE_SIZE))
    delimiter = _delimiter(start, layout)
    quote = None if delimiter == "\t" else '"'  # CSV cannot do without quoting
    for number, cells in delimited.split(itertools.chain(start, lines), delimiter, quote, path):
        if filled_width(cells):
            yield number, cells


def _delimiter(lines: list[str], layout: Layout) -> str:
    """A tab, unless the file was saved as CSV under its old name."""
    if not any("\t" in line.strip() for line in lines):
        for delimiter in ";,":
            rows = [cells for _, cells in delimited.split_leniently(lines, delimiter)]
            widths = [len(cells) for cells in itertools.dropwhile(delimited.is_title, rows)]
            is_even = len(set(widths)) == 1 and 2 * len(widths) >= len(rows)
            if is_even and widths[0] >= layout.least_width:
                return delimiter
    return "\t"


def _known_label(cell: str, labels: tuple[str, ...]) -> str | None:
    if cell in labels:
        return cell
    label = tidy_label(cell).lower()
    label = _LABEL_ALIASES.get(label, label)
    return label if label in labels else None


def _checked_label(cell: str, labels: tuple[str, ...], place: str) -> str | float:
    if not labels:
        return parse_score(cell, place)
    if label := _known_label(cell, labels):
        return label
    fault = f"{quoted(cell)} is not a label" if cell.strip() else "the label is empty"
    raise UserError(
        f"{place}: {fault}. This task has {listed(labels)}. Mend the row; "
        "or, for labels of your own, use --train_file in place of --task_name."
    )


def _first_data_row(
    path: str, sample: list[Record], layout: Layout, labels: tuple[str, ...]
) -> int:
    """How many rows at the top are titles or the header."""
    rows = [cells for _, cells in sample]
    if not rows:
        return 0
    titles = 0
    while titles + 1 < len(rows) and delimited.is_title(rows[titles]):
        if len(rows[titles]) > 1 and is_number(rows[titles][0]):  # an index, then an empty text
            break
        titles += 1
    first = rows[titles]
    if len(first) < layout.least_width and titles:
        titles, first = 0, rows[0]  # these are short rows, and will be named as such

    if not _is_example(first, layout, labels):
        if not layout.has_header and not any(map(delimited.is_usual_column_name, first)):
            return 0
        texts = [first[column] for column in layout.texts if column < len(first)]
        if titles or not layout.has_header or any(len(text.split()) > 3 for text in texts):
            console.warn(f"{path}: line {sample[titles][0]} is taken as the header, not as a row.")
        return titles + 1
    if titles == 1 and layout.has_header:
        console.warn(f"{path}: line {sample[0][0]} is taken as the header, not as a row.")
        return 1
    if layout.has_header and not titles:
        console.warn(f"{path} has no header, so its first line is read as an example.")
    return 0


def _is_example(cells: list[str], layout: Layout, labels: tuple[str, ...]) -> bool:
    if delimited.is_numbered_header(cells):
        return False
    cells = cells[: max(layout.least_width, filled_width(cells))]
    if len(cells) < layout.least_width:
        return is_number(cells[0])
    if layout.label is not None:
        label = cells[layout.label]
        if is_number(label) or _known_label(label, labels):
            return True
    # Indexes and ids are numbers, which names hardly ever are.
    return any(is_number(cell) for index, cell in enumerate(cells) if index not in layout.texts)


def _check_text_columns(path: str, header: list[str], sample: list[Record], layout: Layout) -> None:
    """Warns of files that the layout reads, but probably not as their author meant."""
    named = [at for at, name in enumerate(header) if _TEXT_NAME.fullmatch(delimited.name_key(name))]
    for column in layout.texts:
        texts = [(number, cells[column]) for number, cells in sample if column < len(cells)]
        is_numeric = texts and all(is_number(text) for _, text in texts)
        if is_numeric or (column not in named and not set(named) <= set(layout.texts)):
            console.warn(
                f"{path}: this task takes a text from column {column} (counted from 0), which "
                "seems to hold something else. Check the order of the columns."
            )
            return
        escaped = [
            number for number, text in texts if text[:1] == text[-1:] == '"' and '""' in text
        ]
        if escaped or (header and header[0].startswith('"')):
            console.warn(
                f"{path}, line {escaped[0] if escaped else 1}: a spreadsheet seems to have added "
                "quotes, which this task reads as part of the text. --train_file removes them."
            )
            return


@dataclasses.dataclass(frozen=True)
class Split:
    """One of a task's files."""

    kind: str  # "train", "dev" or "test"
    file: str  # within data_dir; may hold {language}
    layout: Layout
    suffix: str = ""  # for the names of output files; empty for the main split


@dataclasses.dataclass(frozen=True)
class Task:
    """A task's labels, metrics and files. One without labels has scores."""

    folder: str  # as the GLUE download names it
    labels: tuple[str, ...]
    metrics: tuple[str, ...]  # the first one chooses the best checkpoint
    all_splits: tuple[Split, ...]

    @property
    def name(self) -> str:
        return self.folder.lower()

    @property
    def problem_type(self) -> str:
        return CLASSIFICATION if self.labels else REGRESSION

    @property
    def metric(self) -> str:
        return self.metrics[0]

    def own_labels(self, names: list[str]) -> list[str]:
        """Published models name the labels for which the task's files have 0 and 1."""
        numbers = dict(zip(_NAMES_OF_NUMBERS.get(self.folder, ()), self.labels, strict=False))
        return [numbers.get(name.lower(), name) for name in names]

    def splits(self, kind: str, data_dir: files.Path) -> list[Split]:
        """The main split, and then the others whose files are there."""
        found: dict[str, Split] = {}
        for split in self.all_splits:
            is_there = not split.suffix or files.exists(_locate(split.file, data_dir))
            if split.kind == kind and is_there:
                found.setdefault(split.suffix, split)
        return list(found.values())

    def path(self, split: Split, data_dir: files.Path, language: str = "zh") -> str:
        return _locate(split.file.format(language=language), data_dir)

    def read(
        self,
        split: Split,
        data_dir: files.Path,
        *,
        language: str = "zh",
        encoding: str | None = None,
    ) -> Iterator[Row]:
        """Streams a split's rows. Those of a test split have no label."""
        path = self.path(split, data_dir, language)
        if not files.exists(path):
            inner = os.path.join(data_dir, self.folder)
            remedy = (
                f"Give --data_dir={inner}."
                if files.exists(self.path(split, inner, language))
                else f"Give as --data_dir the folder with the files of {self.folder}."
            )
            raise UserError(f"{path} does not exist. {remedy}")
        return read_fixed_columns(
            path, split.layout, self.labels, split.kind != "test", language, encoding
        )


def _locate(file: str, data_dir: files.Path) -> str:
    """The file's path, or that of its gzip copy if only that is there."""
    path = os.path.join(data_dir, file)
    if file.startswith("../") and files.is_remote(data_dir):  # object stores do not resolve ".."
        path = os.path.join(os.path.dirname(os.fspath(data_dir).rstrip("/")), file[3:])
    return f"{path}.gz" if not files.exists(path) and files.exists(f"{path}.gz") else path


def _usual(labelled: Layout, test_texts: tuple[int, ...] | None = None) -> tuple[Split, ...]:
    return (
        Split("train", "train.tsv", labelled),
        Split("dev", "dev.tsv", labelled),
        Split("test", "test.tsv", Layout(test_texts or labelled.texts)),
    )


_BINARY = ("0", "1")
_NAMES_OF_NUMBERS = {
    "CoLA": ("unacceptable", "acceptable"),
    "SST-2": ("negative", "positive"),
    "MRPC": ("not_equivalent", "equivalent"),
    "QQP": ("not_duplicate", "duplicate"),
    "WNLI": ("not_entailment", "entailment"),
}
_TWO_WAY = ("entailment", "not_entailment")
_THREE_WAY = ("contradiction", "entailment", "neutral")
_ACCURACY = ("eval_accuracy",)
_F1 = ("eval_f1", "eval_accuracy")

_MNLI = Layout((8, 9), label=-1)
_MNLI_SPLITS = (
    Split("train", "train.tsv", _MNLI),
    Split("dev", "dev_matched.tsv", _MNLI),
    Split("dev", "dev_mismatched.tsv", _MNLI, "_mismatched"),
    Split("test", "test_matched.tsv", Layout((8, 9))),
    Split("test", "test_mismatched.tsv", Layout((8, 9)), "_mismatched"),
    *(
        Split("test", file, Layout((1, 2)), "_diagnostic")
        for file in ("diagnostic.tsv", "AX.tsv", "../diagnostic/diagnostic.tsv", "../AX/AX.tsv")
    ),
)

_XNLI = Layout((6, 7), label=1, language=0)
_XNLI_SPLITS = (
    Split("train", "multinli/multinli.train.{language}.tsv", Layout((0, 1), label=2)),
    Split("dev", "xnli.dev.tsv", _XNLI),
    Split("test", "xnli.test.tsv", _XNLI),
)

TASKS = (
    Task(
        "CoLA",
        _BINARY,
        ("eval_matthews", "eval_accuracy"),
        _usual(Layout((3,), label=1, has_header=False), test_texts=(1,)),
    ),
    Task("SST-2", _BINARY, _ACCURACY, _usual(Layout((0,), label=1), test_texts=(1,))),
    Task("MRPC", _BINARY, _F1, _usual(Layout((3, 4), label=0))),
    Task("STS-B", (), ("eval_pearson", "eval_spearman"), _usual(Layout((7, 8), label=9))),
    Task("QQP", _BINARY, _F1, _usual(Layout((3, 4), label=5), test_texts=(1, 2))),
    Task("MNLI", _THREE_WAY, _ACCURACY, _MNLI_SPLITS),
    Task("QNLI", _TWO_WAY, _ACCURACY, _usual(Layout((1, 2), label=3))),
    Task("RTE", _TWO_WAY, _ACCURACY, _usual(Layout((1, 2), label=3))),
    Task("WNLI", _BINARY, _ACCURACY, _usual(Layout((1, 2), label=3))),
    Task("XNLI", _THREE_WAY, _ACCURACY, _XNLI_SPLITS),
)
GLUE_TASKS = tuple(task for task in TASKS if task.name != "xnli")


def find_task(name: str) -> Task:
    """The task of this name, in which letter case, hyphens and underscores do not count."""
    wanted = name.strip().lower().replace("-", "").replace("_", "")
    for task in TASKS:
        if task.name.replace("-", "") == wanted:
            return task
    raise UserError(
        f"There is no task {name!r}. Choose from {', '.join(task.name for task in TASKS)}; "
        "or give a table of your own to run_classifier.py as --train_file."
    )


def read_tsv(path: files.Path, quotechar: str | None = None) -> list[list[str]]:
    """Every row's cells, the header's too. Blank lines are left out."""
    lines = without_cr(text_files.read_lines(path))
    records = delimited.split(lines, "\t", quotechar, os.fspath(path))
    return [cells for _, cells in records if len(cells) > 1 or delimited.filled_width(cells)]
