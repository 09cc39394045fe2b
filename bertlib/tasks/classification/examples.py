"""A classifier's examples, encoded."""

import functools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from bertlib.data.labelled_text import Row
from bertlib.errors import UserError, listed, quoted
from bertlib.evaluation.metrics import CLASSIFICATION, MULTI_LABEL, REGRESSION
from bertlib.models.metadata import ModelMetadata
from bertlib.tasks import overview
from bertlib.tasks.classification.long_texts import EncodedTexts
from bertlib.tasks.classification.sources import Source, TableSource
from bertlib.tokenizer.interface import Tokenizer


class Examples:
    """One split, encoded."""

    def __init__(
        self,
        rows: Iterable[Row],
        source: Source,
        encode: Callable[[Iterable], EncodedTexts],
        keeps_rows: bool = True,
    ) -> None:
        self.source, self._encode = source, encode
        self.rows: list[Row] = []
        self._label_ids = {label: index for index, label in enumerate(source.labels)}
        targets: list[Any] = []
        self._longest = 0, ""  # a text's words, and its place

        def texts() -> Iterator[tuple[str, str | None]]:
            for row in rows:
                targets.append(self._target(row))
                self.rows += [row] * keeps_rows
                for text in row.text_a, row.text_b or "":
                    if len(text) > 2 * self._longest[0]:
                        self._longest = max(self._longest, (len(text.split()), row.place))
                yield row.text_a, row.text_b

        self.texts = encode(texts())
        self.sequences = self.texts.sequences
        if source.problem_type == MULTI_LABEL:
            self.targets = np.zeros((len(targets), len(source.labels)), np.int8)
            for index, ids in enumerate(targets):
                self.targets[index, ids] = 1
        else:
            self.targets = np.array(targets, "f4" if source.problem_type == REGRESSION else "i4")

    def of(self, rows: Iterable[Row]) -> "Examples":
        """Other rows, encoded in the same way."""
        return Examples(rows, self.source, self._encode)

    def _target(self, row: Row) -> Any:
        """A row to predict gets the first label, or none, or zero."""
        if self.source.problem_type == REGRESSION:
            return row.label or 0.0
        if self.source.problem_type == MULTI_LABEL:
            labels = row.label if isinstance(row.label, tuple) else ()
            return [self._label_id(label, row) for label in labels]
        return 0 if row.label is None else self._label_id(str(row.label), row)

    def _label_id(self, label: str, row: Row) -> int:
        if label not in self._label_ids:
            raise UserError(
                f"{row.place}: the label {quoted(label)} is not one of "
                f"{listed(self.source.labels)}. Correct it, or add it to the labels."
            )
        return self._label_ids[label]

    def __len__(self) -> int:
        return len(self.texts)

    def batch(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Of a text with windows, it has the first."""
        return self.sequences.batch(self.texts.firsts[rows]) | self._labels(rows)

    def _labels(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        dtype = np.float32 if self.source.problem_type == REGRESSION else np.int32
        return {"label_ids": self.targets[rows].astype(dtype)}

    @property
    def room(self) -> str:
        windows = f"{self.texts.counts.max()} windows of " * self.texts.has_windows
        return f"{windows}{self.sequences.max_length} tokens"

    def label_counts(self) -> dict[str, int]:
        labels = self.source.labels
        if self.source.problem_type == CLASSIFICATION:
            return dict(zip(labels, np.bincount(self.targets, minlength=len(labels)), strict=True))
        return dict(zip(labels, self.targets.sum(0), strict=True)) if labels else {}

    def show(self, dev: "Examples | None", tokenizer: Tokenizer) -> None:
        """Prints what was understood of this training split, and any sign of a misread file."""
        source, counts, targets = self.source, self.label_counts(), self.targets
        facts = [("Rows", f"{len(self):,}" + (f", and {len(dev):,} to evaluate on" if dev else ""))]
        facts.append(("Columns", source.describe_columns()))
        if counts:
            facts.append(("Labels", overview.label_counts(counts)))
        else:
            facts.append(("Scores", f"{targets.min():g} to {targets.max():g}"))
        facts.append(("Cut", f"{self.texts.is_truncated.mean():.1%} of the rows, to {self.room}"))
        for row, target in enumerate(targets[: overview.EXAMPLE_COUNT]):
            ids = np.flatnonzero(target) if source.problem_type == MULTI_LABEL else [target]
            label = listed([source.labels[at] for at in ids]) if counts else f"{target:g}"
            tokens = overview.tokens(self.sequences, self.texts.firsts[row], tokenizer)
            facts.append(("Example", f"{tokens} -> {label or 'no label'}"))
        overview.show(facts)
        remedy = "Check --label_column; for scores, give --problem_type=regression."
        overview.check_classes(counts, max(len(self), sum(counts.values())), "rows", remedy)
        remedy = "If it is several rows, look for a stray quote, or give --quoting=none."
        overview.check_length(*self._longest, "text", remedy)
        if dev:
            overview.check_coverage(dev.label_counts())

    def summary(self) -> str:
        """Tells one split from another, in the record of a run."""
        checksum = zlib.crc32(self.targets.tobytes(), self.sequences.checksum())
        return f"{len(self)} examples (checksum {checksum:08x})"

    def write(self, path: str) -> None:
        """A record for each window, with its text's label."""
        owners = np.arange(len(self)).repeat(self.texts.counts)

        def features(rows: np.ndarray) -> dict[str, np.ndarray]:
            is_real = {"is_real_example": np.ones(len(rows), np.int32)}
            return self.sequences.batch(rows) | self._labels(owners[rows]) | is_real

        self.sequences.write(path, features)


def check_held_out(source: Source, tokenizer: Tokenizer, trained: ModelMetadata) -> None:
    if isinstance(source, TableSource) and trained.train_data:
        length = trained.trained_with("max_seq_length")
        encode = functools.partial(EncodedTexts, tokenizer=tokenizer, length=length)
        source.check_older_split(
            lambda rows: Examples(rows, source, encode, False).summary() == trained.train_data
        )
