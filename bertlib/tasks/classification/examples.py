"""A classifier's examples, encoded, and the batches that train on them."""

import dataclasses
import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from bertlib import console
from bertlib.data.labelled_text import Row
from bertlib.errors import UserError, listed, quoted
from bertlib.evaluation.metrics import CLASSIFICATION, MULTI_LABEL, REGRESSION, scores_of
from bertlib.models import sentence_settings
from bertlib.models.choice import length_limit
from bertlib.models.metadata import ModelMetadata
from bertlib.models.sentence_settings import SentenceSettings
from bertlib.tasks import overview
from bertlib.tasks.classification.long_texts import EncodedTexts
from bertlib.tasks.classification.sources import Source, SourceSettings, TableSource
from bertlib.tokenizer.interface import Tokenizer
from bertlib.tokenizer.sequences import require_segments
from bertlib.training.run import Run

_WINDOWS_AT_ONCE = 64
_CHECKED_ROWS = 1000

Target = int | float | list[int]  # a class, a score, or several labels


class Examples:
    """One split, encoded. It holds the rows' texts too only if it `keeps_rows`."""

    def __init__(
        self,
        rows: Iterable[Row],
        source: Source,
        encode: Callable[[Iterable], EncodedTexts],
        keeps_rows: bool = True,
    ) -> None:
        self.source = source
        self._encode = encode
        self.rows: list[Row] = []
        self._label_ids = {label: index for index, label in enumerate(source.labels)}
        targets: list[Target] = []
        self._longest = 0, ""  # a text's words, and its place

        def texts() -> Iterator[tuple[str, str | None]]:
            for row in rows:
                targets.append(self._target(row))
                if keeps_rows:
                    self.rows.append(row)
                for text in row.text_a, row.text_b or "":
                    if len(text) > 2 * self._longest[0]:
                        self._longest = max(self._longest, (len(text.split()), row.place))
                yield row.text_a, row.text_b

        self.texts = encode(texts())
        self.sequences = self.texts.sequences
        if source.problem_type == MULTI_LABEL:
            self.targets = np.zeros((len(targets), len(source.labels)), np.int8)
            for index, ids in enumerate(targets):
                self.targets[index, np.array(ids, int)] = 1
        else:
            self.targets = np.array(targets, "f4" if source.problem_type == REGRESSION else "i4")

    def of(self, rows: Iterable[Row]) -> "Examples":
        """Other rows, encoded in the same way."""
        return Examples(rows, self.source, self._encode)

    def sample_texts(self) -> Iterator[str]:
        """Texts from all over a training split, which is read again for them."""
        every = max(len(self) // _CHECKED_ROWS, 1)
        for row in itertools.islice(self.source.splits("train")[""], None, None, every):
            yield f"{row.text_a} {row.text_b or ''}"

    def _target(self, row: Row) -> Target:
        """A row to predict gets the first label, or none, or zero."""
        if self.source.problem_type == REGRESSION:
            return row.label if isinstance(row.label, int | float) else 0.0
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
        """How much of a text is read, in words."""
        windows = f"{self.texts.counts.max()} windows of " if self.texts.has_windows else ""
        return f"{windows}{self.sequences.max_length} tokens"

    @property
    def lengths(self) -> np.ndarray:
        """The tokens that the model reads of each text, in all of its windows."""
        return np.add.reduceat(self.sequences.lengths, self.texts.firsts)

    def label_counts(self) -> dict[str, int]:
        labels = self.source.labels
        if self.source.problem_type == CLASSIFICATION:
            return dict(zip(labels, np.bincount(self.targets, minlength=len(labels)), strict=True))
        return dict(zip(labels, self.targets.sum(0), strict=True)) if labels else {}

    def constant_logits(self) -> np.ndarray:
        """The best guess that ignores the text. Each count gets one more, to be finite."""
        if self.source.problem_type == REGRESSION:
            return np.array([self.targets.mean()])
        counts = np.array(list(self.label_counts().values()))
        if self.source.problem_type == MULTI_LABEL:
            return np.log((counts + 1) / (len(self) - counts + 1))
        return np.log((counts + 1) / (counts + 1).sum())

    def micro_batches(self, rows: int) -> int:
        """Into how many parts so many texts must be split, for their windows to fit in memory."""
        most = self.texts.counts.max()
        sizes = range(max(_WINDOWS_AT_ONCE // most, 1), 0, -1)
        size = next(size for size in sizes if rows % size == 0)
        console.say(f"A text has up to {most} windows, so {size} text(s) are computed at once.")
        return max(rows // size, 1)

    def show(self, dev: "Examples | None", tokenizer: Tokenizer) -> None:
        """Prints what was understood of this training split, and any sign of a misread file."""
        source = self.source
        targets = self.targets
        counts = self.label_counts()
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


def _check_held_out(source: Source, tokenizer: Tokenizer, trained: ModelMetadata) -> None:
    if isinstance(source, TableSource) and trained.train_data:
        length = trained.trained_with("max_seq_length")
        encode = functools.partial(EncodedTexts, tokenizer=tokenizer, length=length)
        source.check_older_split(
            lambda rows: Examples(rows, source, encode, False).summary() == trained.train_data
        )


def _cross_encoder_settings(run: Run[SourceSettings]) -> SentenceSettings | None:
    """A finished model reads texts with its own prompt, casing and length, as in a Predictor.

    Training uses none of them, and so its folder states none.
    """
    if run.settings.do_train or run.choice.is_continued or not run.choice.source:
        return None
    own = sentence_settings.read_for_classifier(run.choice.source)
    if own.max_length and "max_seq_length" not in run.settings.given:
        run.settle(max_seq_length=length_limit(run.config, None, own.max_length))
    return own


class Splits(NamedTuple):
    """The examples that a command needs. A task may have several of a kind, each with a suffix."""

    train: Examples | None
    dev: dict[str, Examples]
    test: dict[str, Examples]


def read_splits(run: Run[SourceSettings], source: Source, keeps_texts: bool = False) -> Splits:
    """Encodes every split now, so that none can fail after training.

    With `keeps_texts`, the training examples hold their rows' texts too.
    """
    own = _cross_encoder_settings(run)
    settings = run.settings

    def encode(pairs: Iterable[tuple[str, str | None]]) -> EncodedTexts:
        if own:
            pairs = (own.prepare((text_a, text_b or "")) for text_a, text_b in pairs)
        return EncodedTexts(
            pairs, run.tokenizer, settings.max_seq_length, settings.long_texts, settings.max_windows
        )

    def read(kind: str, keeps_rows: bool) -> dict[str, Examples]:
        splits = {}
        for suffix, rows in source.splits(kind).items():
            examples = splits[suffix] = Examples(rows, source, encode, keeps_rows)
            if not len(examples):
                raise UserError(f"The {kind} split of {source.name} has no examples. Add some.")
            require_segments(examples.sequences.has_second_segment, run.config.segment_count())
            console.say(
                f"Read {len(examples)} {kind}{suffix} examples; "
                f"{examples.texts.is_truncated.sum()} truncated to {examples.room}."
            )
        return splits

    needs_dev = settings.needs_dev_data
    if run.is_automatic and settings.do_train:
        needs_dev |= source.has("dev")
    if needs_dev:
        _check_held_out(source, run.tokenizer, run.choice.metadata)
    train = read("train", keeps_texts)[""] if settings.do_train else None
    dev = read("dev", True) if needs_dev else {}
    test = read("test", bool(settings.keep_columns)) if settings.do_predict else {}
    if train:
        run.require_known_text(train.sample_texts(), settings.train_file or source.name)
        train.show(dev.get(""), run.tokenizer)
    return Splits(train, dev, test)


class SoftLabels(NamedTuple):
    """A teacher's logits for each row, and how they are learned."""

    logits: np.ndarray
    weight: float  # their share of a labelled row's loss
    temperature: float


@dataclasses.dataclass
class TrainingRows:
    """The batches that `BertClassifier.loss_sums` reads. B = rows, C = labels.

    The rows after the `labelled` ones have no label, and are taught by the teacher alone.
    """

    examples: Examples
    labelled: int
    is_balanced: bool = False
    label_smoothing: float = 0.0
    teacher: SoftLabels | None = None

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        problem_type = self.examples.source.problem_type
        texts = self.examples.texts
        labels = self.examples.targets[rows]
        extras = {}
        if self.is_balanced:
            extras["loss_weights"] = self._class_weights(labels)
        if self.label_smoothing:
            extras["smoothed_targets"] = self._smoothed(labels)
        if self.teacher:
            temperature = 1 if problem_type == REGRESSION else self.teacher.temperature
            share = np.where(rows < self.labelled, self.teacher.weight, 1)[:, None]
            softened = self.teacher.logits[rows] / temperature
            extras |= {
                "loss_weights": extras.get("loss_weights", 1) * (1 - share),
                "teacher_targets": scores_of(problem_type, softened),
                "teacher_weights": share * temperature**2,  # by which the gradients shrink
                "temperature": np.full_like(share, temperature, float),
            }
        batch = self.examples.batch(rows)
        batch |= {name: values.astype(np.float32) for name, values in extras.items()}
        return batch | texts.window_batch(rows) if texts.has_windows else batch

    @functools.cached_property
    def _counts(self) -> np.ndarray:
        """[C]: the labelled rows that have each label."""
        targets = self.examples.targets[: self.labelled]
        source = self.examples.source
        if source.problem_type == MULTI_LABEL:
            return targets.sum(axis=0)
        return np.bincount(targets, minlength=len(source.labels))

    def _class_weights(self, labels: np.ndarray) -> np.ndarray:
        """[B, C or 1], with a mean of 1 over the data."""
        if self.examples.source.problem_type == MULTI_LABEL:  # each label is a choice between two
            alike = np.where(labels, self._counts, self.labelled - self._counts)
            return self.labelled / (2 * np.maximum(alike, 1))
        return self.labelled / (len(self._counts) * np.maximum(self._counts[labels, None], 1))

    def _smoothed(self, labels: np.ndarray) -> np.ndarray:
        """[B, C]."""
        targets = labels
        choices = 2
        if self.examples.source.problem_type == CLASSIFICATION:
            choices = len(self._counts)
            targets = labels[:, None] == np.arange(choices)
        return targets * (1 - self.label_smoothing) + self.label_smoothing / choices
