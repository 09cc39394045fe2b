"""A classifier's examples, from a GLUE task, a user's tables or a user's DataProcessor."""

import importlib
import os
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from bertlib import console
from bertlib.cli import command
from bertlib.errors import UserError, listed, quoted
from bertlib.evaluation import metrics
from bertlib.evaluation.metrics import CLASSIFICATION, MULTI_LABEL, REGRESSION
from bertlib.features.sequences import Sequences
from bertlib.io import example_encoding, tfrecords
from bertlib.storage.model_choice import ModelChoice
from bertlib.tables.labelled_text import Row, parse_score
from bertlib.tasks.classification import glue, own_data

OWN_TASK = "own data"


class Source:
    """Where the examples come from, and what they are labelled with."""

    name: str
    labels: tuple[str, ...]
    problem_type: str
    metrics: tuple[str, ...]  # the first one chooses the best checkpoint

    def splits(self, kind: str) -> dict[str, Iterable[Row]]:
        """The rows of "train", "dev" or "test", under the suffix of their output files."""
        raise NotImplementedError

    def record(self) -> dict[str, Any]:
        return {}


class _GlueSource(Source):
    def __init__(self, flags: command.Flags, name: str) -> None:
        self._flags, self._task = flags, glue.find_task(name)
        self.name, self.labels = self._task.name, self._task.labels
        self.problem_type, self.metrics = self._task.problem_type, self._task.metrics
        command.require(flags, "data_dir")

    def splits(self, kind: str) -> dict[str, Iterable[Row]]:
        folder, language = self._flags.data_dir, self._flags.xnli_language
        return {
            split.suffix: self._task.read(
                split, folder, language=language, encoding=self._flags.encoding
            )
            for split in self._task.splits(kind, folder)
        }


class _TableSource(Source):
    def __init__(
        self, flags: command.Flags, record: dict[str, Any], earlier_task: str | None
    ) -> None:
        stored = {key: value for key, value in record.items() if key in ("labels", "problem_type")}
        self._data = own_data.OwnData(
            command.read(own_data.TableSettings, flags),
            record.get("own_data") or stored or None,
            flags.random_seed,
        )
        self.name = earlier_task or OWN_TASK
        self.labels, self.problem_type = self._data.labels, self._data.problem_type
        self.metrics = tuple(self._data.metrics)

    def splits(self, kind: str) -> dict[str, Iterable[Row]]:
        return {"": self._data.rows(kind)}

    def record(self) -> dict[str, Any]:
        return {"own_data": self._data.record()}


class _ProcessorSource(Source):
    def __init__(self, flags: command.Flags) -> None:
        self._processor, self._data_dir = _load_processor(flags.processor), flags.data_dir
        self._class_name = flags.processor.rpartition(":")[2]
        self.name = self._class_name
        self.problem_type = flags.problem_type or CLASSIFICATION
        self.metrics = tuple(metrics.KEYS[self.problem_type])
        self.labels = ()
        if self.problem_type != REGRESSION:
            self.labels = tuple(map(str, self._call("get_labels")))
            if not self.labels or len(set(self.labels)) < len(self.labels):
                raise UserError(f"{self._class_name}.get_labels() must give each label once.")

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._processor, method)(*arguments)
        except NotImplementedError as error:
            raise UserError(f"{self._class_name} has no {method}(). Add it.") from error

    def splits(self, kind: str) -> dict[str, Iterable[Row]]:
        return {"": self._rows(kind)}

    def _rows(self, kind: str) -> Iterator[Row]:
        for example in self._call(f"get_{kind}_examples", self._data_dir):
            label, place = example.label, f"{self._class_name}, {kind} example {example.guid}"
            if kind == "test":
                label = None
            elif self.problem_type == MULTI_LABEL:
                label = tuple(map(str, label))
            elif self.problem_type == REGRESSION:
                label = parse_score(str(label), place)
            else:
                label = str(label)
            yield Row(example.text_a, example.text_b, label, place)


def _load_processor(name: str) -> Any:
    module_name, _, class_name = name.rpartition(":")
    if not module_name:
        raise UserError(f"--processor is {name!r}. Write it as module:Class.")
    folder, module_name = os.path.split(module_name.removesuffix(".py"))
    sys.path.append(os.path.abspath(folder))  # an installed script does not look there by itself
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UserError(
            f"--processor: {error}. Run from the module's folder, or add that to PYTHONPATH."
        ) from error
    if not hasattr(module, class_name):
        raise UserError(f"--processor: {module_name} has no class {class_name}. Check the name.")
    return getattr(module, class_name)()


def _numbered_labels(choice: ModelChoice) -> dict[str, Any]:
    """A record for a head that has none, such as one that the original trained."""
    shapes = choice.source.read(lambda stored: stored.shapes) if choice.source else {}
    (size,) = shapes.get("output_bias", [0])
    if size == 1:
        return {"labels": [], "problem_type": REGRESSION}
    return {"labels": list(map(str, range(size)))} if size else {}


def choose_source(flags: command.Flags, choice: ModelChoice) -> Source:
    """The source that the flags name, with its labels in the order of the model's head."""
    record = choice.record
    has_tables = flags.train_file or flags.eval_file or flags.predict_file
    if has_tables and not (flags.do_train or flags.train_file or record.get("labels")):
        record = record | _numbered_labels(choice)
    keeps_head = choice.is_continued or not flags.do_train
    earlier_task = record.get("task") if keeps_head else None
    source: Source
    if has_tables and (flags.task_name or flags.processor):
        raise UserError(
            "Give either --task_name (or --processor) with --data_dir, or your own tables as "
            "--train_file, --eval_file and --predict_file, but not both."
        )
    if has_tables:
        # Any finished classifier can be used on a table, whatever it was trained on.
        is_reused = not flags.do_train and "labels" in record
        source = _TableSource(
            flags, record if keeps_head else {}, earlier_task if is_reused else None
        )
    elif flags.processor:
        source = _ProcessorSource(flags)
    elif flags.task_name or earlier_task in [task.name for task in glue.TASKS]:
        source = _GlueSource(flags, flags.task_name or str(earlier_task))
    else:
        raise UserError(
            "No data is given. Give --task_name with --data_dir, or your own tables as "
            "--train_file, --eval_file and --predict_file."
        )
    source.labels = _in_stored_order(source.labels, record.get("labels") or ())
    return source


def _in_stored_order(labels: tuple[str, ...], stored: Sequence[str]) -> tuple[str, ...]:
    """A stored head has its outputs in the order of its own labels."""
    by_name = {label.casefold(): label for label in labels} | {label: label for label in labels}
    reordered = tuple(by_name.get(label) or by_name.get(label.casefold(), "") for label in stored)
    if sorted(reordered) != sorted(labels) or reordered == labels:
        return labels
    console.say(f"The outputs follow the model's order of labels: {listed(reordered)}.")
    return reordered


class Examples:
    """One split, encoded."""

    def __init__(
        self, rows: Iterable[Row], source: Source, tokenizer: Any, max_length: int
    ) -> None:
        self._source = source
        self._label_ids = {label: index for index, label in enumerate(source.labels)}
        targets: list[Any] = []

        def texts() -> Iterator[tuple[str, str | None]]:
            for row in rows:
                targets.append(self._target(row))
                yield row.text_a, row.text_b

        self.sequences = Sequences.from_texts(texts(), tokenizer, max_length)
        if source.problem_type == MULTI_LABEL:
            self.targets = np.zeros((len(targets), len(source.labels)), np.int8)
            for index, ids in enumerate(targets):
                self.targets[index, ids] = 1
        else:
            self.targets = np.array(targets, "f4" if source.problem_type == REGRESSION else "i4")

    def _target(self, row: Row) -> Any:
        """A row to predict gets the first label, or none, or zero."""
        if self._source.problem_type == REGRESSION:
            return row.label or 0.0
        if self._source.problem_type == MULTI_LABEL:
            labels = row.label if isinstance(row.label, tuple) else ()
            return [self._label_id(label, row) for label in labels]
        return 0 if row.label is None else self._label_id(str(row.label), row)

    def _label_id(self, label: str, row: Row) -> int:
        if label not in self._label_ids:
            raise UserError(
                f"{row.place}: the label {quoted(label)} is not one of "
                f"{listed(self._source.labels)}. Correct it, or add it to the labels."
            )
        return self._label_ids[label]

    def __len__(self) -> int:
        return len(self.sequences)

    def batch(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        dtype = np.float32 if self._source.problem_type == REGRESSION else np.int32
        return self.sequences.batch(rows) | {"label_ids": self.targets[rows].astype(dtype)}

    def summary(self) -> str:
        """Tells one split from another, in the record of a run."""
        checksum = zlib.crc32(self.targets.tobytes(), self.sequences.checksum())
        return f"{len(self)} examples (checksum {checksum:08x})"

    def write(self, path: str) -> None:
        with tfrecords.writer(path) as file:
            for rows in self.sequences.chunks():
                features = self.batch(rows) | {"is_real_example": np.ones(len(rows), np.int32)}
                file.write(
                    b"".join(map(tfrecords.frame, example_encoding.encode_examples(features)))
                )
