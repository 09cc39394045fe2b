"""The GLUE tasks and XNLI: their files, columns, labels and metrics."""

import dataclasses
import os
from collections.abc import Iterator

from bertlib.errors import UserError
from bertlib.evaluation.metrics import CLASSIFICATION, REGRESSION
from bertlib.io import files, text_files
from bertlib.tables import delimited
from bertlib.tables.labelled_text import Row
from bertlib.tasks.classification import glue_layout
from bertlib.tasks.classification.glue_layout import Layout


@dataclasses.dataclass(frozen=True)
class Split:
    kind: str  # "train", "dev" or "test"
    file: str  # within data_dir; may hold {language}
    layout: Layout
    suffix: str = ""  # for the names of output files; empty for the main split


@dataclasses.dataclass(frozen=True)
class Task:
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
        path = self.path(split, data_dir, language)
        if not files.exists(path):
            inner = os.path.join(data_dir, self.folder)
            remedy = (
                f"Give --data_dir={inner}."
                if files.exists(self.path(split, inner, language))
                else f"Give as --data_dir the folder with the files of {self.folder}."
            )
            raise UserError(f"{path} does not exist. {remedy}")
        return glue_layout.read(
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
    """Letter case, hyphens and underscores do not count."""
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
    lines = glue_layout.without_cr(text_files.read_lines(path))
    records = delimited.split(lines, "\t", quotechar, os.fspath(path))
    return [cells for _, cells in records if len(cells) > 1 or delimited.filled_width(cells)]
