"""The original's steps from a file to batches, one by one. run_classifier.py exports them."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from bertlib.data import files, record_features, tfrecords
from bertlib.evaluation.metrics import CLASSIFICATION, MULTI_LABEL, REGRESSION
from bertlib.frameworks import tf
from bertlib.tasks.classification import glue
from bertlib.tf1 import scopes
from bertlib.tokenizer.interface import Tokenizer
from bertlib.tokenizer.sequences import TOKEN_FEATURES, Sequences


@dataclasses.dataclass(eq=False)
class InputExample:
    guid: Any
    text_a: str
    text_b: str | None = None
    label: Any = None


class PaddingInputExample:
    """Fills up a batch. Its features are all zero, and not `is_real_example`."""


@dataclasses.dataclass(eq=False)
class InputFeatures:
    input_ids: list[int]
    input_mask: list[int]
    segment_ids: list[int]
    label_id: int
    is_real_example: bool = True


class DataProcessor:
    """Reads one task's examples. Subclass it, and name the class in --processor=module:Class."""

    def get_train_examples(self, data_dir: str) -> list[InputExample]:
        raise NotImplementedError

    def get_dev_examples(self, data_dir: str) -> list[InputExample]:
        raise NotImplementedError

    def get_test_examples(self, data_dir: str) -> list[InputExample]:
        raise NotImplementedError

    def get_labels(self) -> list[str]:
        raise NotImplementedError

    @classmethod
    def _read_tsv(cls, input_file: files.Path, quotechar: str | None = None) -> list[list[str]]:
        return glue.read_tsv(input_file, quotechar)


class _GlueProcessor(DataProcessor):
    task_name: str
    language = "zh"

    def get_train_examples(self, data_dir: str) -> list[InputExample]:
        return self._examples("train", data_dir)

    def get_dev_examples(self, data_dir: str) -> list[InputExample]:
        return self._examples("dev", data_dir)

    def get_test_examples(self, data_dir: str) -> list[InputExample]:
        return self._examples("test", data_dir)

    def get_labels(self) -> list[str]:
        return list(glue.find_task(self.task_name).labels)

    def _examples(self, kind: str, data_dir: str) -> list[InputExample]:
        # A subclass may bring labels of its own.
        task = dataclasses.replace(glue.find_task(self.task_name), labels=tuple(self.get_labels()))
        split = task.splits(kind, data_dir)[0]
        # Subclasses of the original's processors often replace this method.
        if getattr(self._create_examples, "__func__", None) is not _GlueProcessor._create_examples:
            return self._create_examples(self._read_tsv(task.path(split, data_dir)), kind)
        rows = enumerate(
            task.read(split, data_dir, language=self.language), split.layout.has_header
        )
        return [
            InputExample(f"{kind}-{number:d}", row.text_a, row.text_b, row.label or task.labels[0])
            for number, row in rows
        ]

    def _create_examples(self, lines: Iterable[Sequence[str]], set_type: str) -> list[InputExample]:
        """Examples from the rows of `_read_tsv`, by their columns alone."""
        kind = "test" if set_type.startswith("test") else "train"
        layout = next(s.layout for s in glue.find_task(self.task_name).all_splits if s.kind == kind)
        examples = []
        for number, cells in itertools.islice(enumerate(lines), layout.has_header, None):
            guid = f"{set_type}-{cells[0] if self.task_name == 'mnli' else number}"
            label = self.get_labels()[0] if layout.label is None else cells[layout.label]
            text_a, text_b, *_ = *(cells[column] for column in layout.texts), None
            examples.append(InputExample(guid, text_a, text_b, label))
        return examples


class ColaProcessor(_GlueProcessor):
    task_name = "cola"


class MnliProcessor(_GlueProcessor):
    task_name = "mnli"


class MrpcProcessor(_GlueProcessor):
    task_name = "mrpc"


class XnliProcessor(_GlueProcessor):
    task_name = "xnli"


def convert_examples_to_features(
    examples: Iterable[InputExample],
    label_list: Sequence[Any],
    max_seq_length: int,
    tokenizer: Tokenizer,
) -> list[InputFeatures]:
    """An example without a label gets the first one."""
    examples = list(examples)
    label_ids = {None: 0} | {label: index for index, label in enumerate(label_list)}
    real = [example for example in examples if not isinstance(example, PaddingInputExample)]
    rows = Sequences.from_texts(((e.text_a, e.text_b) for e in real), tokenizer, max_seq_length)
    columns = zip(*(v.tolist() for v in rows.batch(np.arange(len(real))).values()), strict=True)

    def features(example: InputExample) -> InputFeatures:
        if isinstance(example, PaddingInputExample):
            ids, mask, segment_ids = np.zeros((3, max_seq_length), int).tolist()
            return InputFeatures(ids, mask, segment_ids, 0, is_real_example=False)
        ids, mask, segment_ids = next(columns)
        return InputFeatures(ids, mask, segment_ids, label_ids[example.label])

    return list(map(features, examples))


def convert_single_example(
    ex_index: int,
    example: InputExample,
    label_list: Sequence[Any],
    max_seq_length: int,
    tokenizer: Tokenizer,
) -> InputFeatures:
    return convert_examples_to_features([example], label_list, max_seq_length, tokenizer)[0]


def file_based_convert_examples_to_features(
    examples: Iterable[InputExample],
    label_list: Sequence[Any],
    max_seq_length: int,
    tokenizer: Tokenizer,
    output_file: files.Path,
) -> None:
    def records() -> Iterator[bytes]:
        remaining = iter(examples)
        while chunk := list(itertools.islice(remaining, 4096)):
            rows = convert_examples_to_features(chunk, label_list, max_seq_length, tokenizer)
            features = {name: np.array([vars(row)[name] for row in rows]) for name in vars(rows[0])}
            features["label_ids"] = features.pop("label_id")
            yield from tfrecords.encode_examples(features)

    tfrecords.write(output_file, records(), follow_link=True)


def classifier_dataset(
    input_files: record_features.Paths,
    max_seq_length: int = 128,
    problem_type: str = CLASSIFICATION,
    num_labels: int | None = None,
) -> tf.data.Dataset:
    """The records of train.tf_record and its like, in order. Multi-label needs `num_labels`."""
    ints = record_features.ints
    label = record_features.floats() if problem_type == REGRESSION else ints()
    if problem_type == MULTI_LABEL:
        label = ints(num_labels or 0)
    features = record_features.token_features(max_seq_length)
    return record_features.dataset(
        input_files, features | {"label_ids": label, "is_real_example": ints()}
    )


def file_based_input_fn_builder(
    input_file: record_features.Paths, seq_length: int, is_training: bool, drop_remainder: bool
) -> scopes.InputFn:
    rows = functools.partial(classifier_dataset, input_file, seq_length)
    return scopes.input_fn(rows, is_training, drop_remainder)


def input_fn_builder(
    features: Sequence[InputFeatures], seq_length: int, is_training: bool, drop_remainder: bool
) -> scopes.InputFn:
    rows = functools.partial(scopes.rows_of, features, *TOKEN_FEATURES, label_ids="label_id")
    return scopes.input_fn(rows, is_training, drop_remainder)
