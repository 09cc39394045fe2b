"""Fine-tunes BERT to label or score a text or a pair of texts; evaluates; predicts.

A GLUE task:
  python run_classifier.py --task_name=MRPC --data_dir=glue/MRPC --output_dir=mrpc \\
      --init_checkpoint=google-bert/bert-base-uncased --do_train --do_eval
Your own table:
  python run_classifier.py --train_file=reviews.csv --text_columns=review --label_column=mood \\
      --eval_fraction=0.1 --output_dir=moods --init_checkpoint=google-bert/bert-base-uncased \\
      --do_train --do_eval
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import modeling
import optimization
import tokenization
from bertlib import console
from bertlib.cli import command, shared_flags
from bertlib.errors import UserError
from bertlib.evaluation import metrics
from bertlib.evaluation.metrics import CLASSIFICATION, MULTI_LABEL, PROBLEM_TYPES, REGRESSION
from bertlib.features import record_features
from bertlib.features.sequences import Sequences
from bertlib.frameworks import keras, ops, tf
from bertlib.inference import batching
from bertlib.io import example_encoding, files, tfrecords
from bertlib.nn.layers import OutputLayer
from bertlib.nn.mode import Mode
from bertlib.nn.task_model import TaskModel, Tensors
from bertlib.storage.weights import Weights
from bertlib.tasks.classification import glue, own_data, reports, sources
from bertlib.tasks.classification.sources import Examples, Source
from bertlib.training import fine_tuning, runs

# The head's own settings, whatever the config says.
_HEAD_DROPOUT = 0.1
_HEAD_INITIALIZER_RANGE = 0.02


@dataclasses.dataclass(eq=False)
class InputExample:
    guid: Any
    text_a: str
    text_b: str | None = None
    label: Any = None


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
        if hasattr(self, "_create_examples"):  # which subclasses of the original's often replace
            return self._create_examples(self._read_tsv(task.path(split, data_dir)), kind)
        rows = enumerate(
            task.read(split, data_dir, language=self.language), split.layout.has_header
        )
        return [
            InputExample(f"{kind}-{number:d}", row.text_a, row.text_b, row.label or task.labels[0])
            for number, row in rows
        ]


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
    tokenizer: tokenization.FullTokenizer,
) -> list[InputFeatures]:
    """An example without a label gets the first one."""
    examples = list(examples)
    label_ids = {None: 0} | {label: index for index, label in enumerate(label_list)}
    sequences = Sequences.from_texts(
        ((e.text_a, e.text_b) for e in examples), tokenizer, max_seq_length
    )
    columns = (values.tolist() for values in sequences.batch(np.arange(len(examples))).values())
    return [
        InputFeatures(ids, mask, segment_ids, label_ids[example.label])
        for example, ids, mask, segment_ids in zip(examples, *columns, strict=True)
    ]


def convert_single_example(
    ex_index: int,
    example: InputExample,
    label_list: Sequence[Any],
    max_seq_length: int,
    tokenizer: tokenization.FullTokenizer,
) -> InputFeatures:
    return convert_examples_to_features([example], label_list, max_seq_length, tokenizer)[0]


def file_based_convert_examples_to_features(
    examples: Iterable[InputExample],
    label_list: Sequence[Any],
    max_seq_length: int,
    tokenizer: tokenization.FullTokenizer,
    output_file: files.Path,
) -> None:
    def records() -> Iterator[bytes]:
        remaining = iter(examples)
        while chunk := list(itertools.islice(remaining, 4096)):
            rows = convert_examples_to_features(chunk, label_list, max_seq_length, tokenizer)
            features = {name: np.array([vars(row)[name] for row in rows]) for name in vars(rows[0])}
            features["label_ids"] = features.pop("label_id")
            yield from example_encoding.encode_examples(features)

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


@keras.saving.register_keras_serializable("bert")
class BertClassifier(TaskModel):
    """BERT with one dense layer on its pooled output. Calling it gives logits [B, num_labels].

    `labels` names the outputs, and may stand in for `num_labels`. Regression has one output.
    """

    def __init__(
        self,
        config: modeling.BertConfig | Mapping[str, Any],
        num_labels: int | None = None,
        labels: Sequence[str] | None = None,
        problem_type: str = CLASSIFICATION,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if problem_type not in PROBLEM_TYPES:
            raise UserError(f"problem_type {problem_type!r} is not in {', '.join(PROBLEM_TYPES)}.")
        self.labels, self.problem_type = tuple(map(str, labels or ())), problem_type
        self.num_labels = 1 if problem_type == REGRESSION else num_labels or len(self.labels)
        if not self.num_labels or len(self.labels) not in (0, self.num_labels):
            raise UserError("A classifier needs num_labels or labels, and both must agree.")
        self.bert = modeling.BertModel(config)
        self.config = self.bert.config
        initializer = modeling.create_initializer(_HEAD_INITIALIZER_RANGE)
        self.head = OutputLayer("", (self.num_labels, self.config.hidden_size), initializer)
        self.finish_building()

    def call(self, inputs: Tensors, training: bool = False) -> tf.Tensor:
        return self.logits(inputs, self.bert.keras_mode(training))

    def logits(self, inputs: Tensors, mode: Mode) -> tf.Tensor:
        return self.head(mode.dropout(self.bert.pool(inputs, mode), _HEAD_DROPOUT, "classifier"))

    def scores(self, logits: tf.Tensor) -> tf.Tensor:
        """Probabilities, or for regression the value itself."""
        if self.problem_type == REGRESSION:
            return logits
        return ops.sigmoid(logits) if self.problem_type == MULTI_LABEL else tf.nn.softmax(logits)

    def example_losses(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        if self.problem_type == CLASSIFICATION:
            label_ids = ops.reshape(ops.cast(targets, "int32"), (-1,))
            return tf.nn.sparse_softmax_cross_entropy_with_logits(label_ids, logits)
        targets = ops.reshape(ops.cast(targets, "float32"), (-1, self.num_labels))
        if self.problem_type == REGRESSION:
            return ops.square(logits - targets)[:, 0]
        return ops.mean(tf.nn.sigmoid_cross_entropy_with_logits(targets, logits), axis=1)

    def row_outputs(self, batch: Tensors, mode: Mode) -> Tensors:
        logits = self.logits(batch, mode)
        losses = self.example_losses(batch["label_ids"], logits)
        return {"scores": self.scores(logits), "loss": losses}

    def loss_sums(self, batch: Tensors, mode: Mode) -> Tensors:
        return {"examples": ops.sum(self.row_outputs(batch, mode)["loss"])}

    def loss_weights(self, batch: Tensors) -> Tensors:
        return {"examples": ops.cast(ops.shape(batch["input_ids"])[0], "float32")}

    def head_record(self) -> dict[str, Any]:
        return {"labels": list(self.labels), "problem_type": self.problem_type}

    @classmethod
    def stored_arguments(
        cls, record: dict[str, Any], stored: Weights, given: dict[str, Any]
    ) -> dict[str, Any]:
        (size,) = stored.shapes.get("output_bias", [None])
        if given.keys() & {"labels", "problem_type"} or given.get("num_labels", size) != size:
            return given
        if size is None:
            raise UserError(f"{stored.path} has no classifier head. Give num_labels or labels.")
        known = {key: record[key] for key in ("labels", "problem_type") if key in record}
        return {"num_labels": size} | known | given

    def unfit_names(self, record: dict[str, Any], stored: Weights) -> frozenset[str]:
        stored_labels = [label.casefold() for label in record.get("labels") or self.labels]
        fits = (
            stored.shapes.get("output_bias") == (self.num_labels,)
            and record.get("problem_type", self.problem_type) == self.problem_type
            and (not self.labels or stored_labels == [label.casefold() for label in self.labels])
        )
        return frozenset(() if fits else {"output_weights", "output_bias"} & stored.shapes.keys())

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self.head_record() | {"num_labels": self.num_labels}


def create_model(
    bert_config: modeling.BertConfig,
    is_training: bool,
    input_ids: tf.Tensor,
    input_mask: tf.Tensor | None,
    segment_ids: tf.Tensor | None,
    labels: tf.Tensor,
    num_labels: int,
    use_one_hot_embeddings: bool,
    model: BertClassifier | None = None,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
    """The mean loss, each example's loss, the logits and the probabilities for one batch.

    `model` owns the weights. Without it, every call makes fresh, random weights.
    """
    if model is None:
        model = BertClassifier(bert_config, num_labels)
    if model.num_labels != num_labels:
        raise UserError(f"num_labels is {num_labels}, but the model has {model.num_labels}.")
    given = {"input_ids": input_ids, "input_mask": input_mask, "segment_ids": segment_ids}
    inputs = {name: tf.convert_to_tensor(ids) for name, ids in given.items() if ids is not None}
    logits = model(inputs, training=is_training)
    losses = model.example_losses(tf.convert_to_tensor(labels), logits)
    return ops.mean(losses), losses, logits, model.scores(logits)


def _outputs(run: runs.Run, examples: Examples, batch_size: int) -> dict[str, np.ndarray]:
    lengths = examples.sequences.lengths
    return batching.outputs_in_order(run.forward, examples.batch, lengths, batch_size)


def _evaluate(run: runs.Run, source: Source, examples: Examples) -> tuple[dict, np.ndarray]:
    """The figures for eval_results.txt, and the scores that they come from."""
    size = run.flags.eval_batch_size
    outputs = _outputs(run, examples, size)
    losses, scores = outputs["loss"], outputs["scores"]
    figures = metrics.evaluate(source.problem_type, source.labels, examples.targets, scores)
    # As in the original, `loss` is the mean over batches, where a short last one weighs more.
    batch_means = batching.batch_sums(losses, size) / batching.batch_sums(
        np.ones_like(losses), size
    )
    results = {"eval_loss": losses.mean(dtype=np.float64), "loss": batch_means.mean()}
    return results | {name: figures[name] for name in source.metrics}, scores


def _read_splits(run: runs.Run, source: Source) -> dict[str, dict[str, Examples]]:
    """Encodes every split that the command needs, so that none can fail after training."""
    flags = run.flags
    tokenizer = fine_tuning.make_tokenizer(run, tokenization.FullTokenizer)
    needs_dev = fine_tuning.needs_dev_data(flags)
    splits: dict[str, dict[str, Examples]] = {"train": {}, "dev": {}, "test": {}}
    for kind in itertools.compress(splits, (flags.do_train, needs_dev, flags.do_predict)):
        for suffix, rows in source.splits(kind).items():
            examples = splits[kind][suffix] = Examples(
                rows, source, tokenizer, flags.max_seq_length
            )
            if not len(examples):
                raise UserError(f"The {kind} split of {source.name} has no examples. Add some.")
            if examples.sequences.has_pairs and run.config.type_vocab_size < 2:
                raise UserError("A type_vocab_size of 1 allows no pairs. Give single texts.")
            console.say(
                f"Read {len(examples)} {kind}{suffix} examples; {examples.sequences.truncated} "
                f"truncated to {flags.max_seq_length} tokens."
            )
            if not suffix:
                run.record[f"{kind}_data"] = examples.summary()
    return splits


def define_flags(flags: command.Flags) -> None:
    define = shared_flags.Definer(flags)
    shared_flags.define_fine_tuning_flags(define)
    define.text("task_name", None, f"One of {', '.join(task.name for task in glue.TASKS)}.")
    define.text("data_dir", None, "The folder with the task's files.")
    define.text("xnli_language", "zh", "The language of XNLI to use.")
    define.text("processor", None, "Your own DataProcessor, as module:Class.")
    command.define(own_data.TableSettings, flags)


def run(flags: command.Flags) -> None:
    fine_tuning.check_flags(flags)
    with runs.start(flags, modeling.BertConfig) as run:
        source = sources.choose_source(flags, run.choice)
        run.claim(source.name)
        run.record |= source.record()
        splits = _read_splits(run, source)
        train = splits["train"].get("")
        steps = shared_flags.fine_tuning_steps(flags, len(train)) if train else (0, 0)
        recipe = flags.learning_rate, *steps

        def make_model(**kwargs: Any) -> BertClassifier:
            model = BertClassifier(run.config, None, source.labels, source.problem_type, **kwargs)
            model.bert.freeze(flags.freeze_layers)
            return model

        run.build(make_model, functools.partial(optimization.create_optimizer, *recipe))
        is_chief, folder = run.cluster.is_chief, flags.output_dir
        for kind, name in (("train", "train"), ("dev", "eval"), ("test", "predict")):
            for suffix, examples in splits[kind].items() if is_chief else ():
                examples.write(run.path(f"{name}{suffix}.tf_record"))

        if train:
            fine_tuning.train(
                run,
                optimization.WarmupLinearDecay(*recipe),
                train,
                lambda: _evaluate(run, source, splits["dev"][""])[0],
                source.metrics[0],
            )
        for suffix, examples in splits["dev"].items() if flags.do_eval else ():
            results, scores = _evaluate(run, source, examples)
            run.report(results, suffix)
            if is_chief and source.problem_type != REGRESSION:
                console.say(
                    reports.write_class_report(
                        folder, suffix, source.problem_type, source.labels, examples.targets, scores
                    )
                )
        for suffix, examples in splits["test"].items():
            scores = _outputs(run, examples, flags.predict_batch_size)["scores"]
            if is_chief:
                reports.write_predictions(
                    folder, suffix, source.problem_type, source.labels, scores
                )
                written = run.path(f"test_results{suffix}.tsv")
                console.say(f"Wrote {written} and test_predictions{suffix}.tsv.")


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, define_flags, run, argv)


if __name__ == "__main__":
    main()
