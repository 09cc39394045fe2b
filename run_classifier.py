"""Fine-tunes BERT to label or score a text or a pair of texts; evaluates; predicts.

A GLUE task:
  python run_classifier.py --task_name=MRPC --data_dir=glue/MRPC --output_dir=mrpc \\
      --init_checkpoint=google-bert/bert-base-uncased --do_train --do_eval

Your own table, for which the model and the settings are chosen:
  python run_classifier.py --train_file=tickets.csv --output_dir=model --do_train

For questions with choices, as in SWAG, add --problem_type=multiple_choice.
"""

# How a row of MRPC's train.tsv becomes a loss. B = rows in a batch, L = tokens, H = the hidden
# size, C = labels. `classify`, near the end of this file, takes these steps in order.
#
#   1. The header is skipped. A row gives two texts and a label, as `MrpcProcessor` shows.
#   2. The texts become [CLS] A [SEP] B [SEP] in word pieces, as `convert_single_example` shows.
#   3. Shuffled rows make a batch: input_ids, input_mask and segment_ids, each [B, L], where L is
#      the batch's longest row; and label_ids [B].
#   4. `BertClassifier.logits` takes BERT's pooled output [B, H] through dropout and one dense
#      layer, to [B, C].
#   5. `BertClassifier.loss_sums` sums the rows' cross-entropies. The run divides that by B, and
#      lowers it with the AdamWeightDecayOptimizer of optimization.py.
#
# For steps 1 and 2, the script calls what those two names call (`glue.Task.read` and
# `Tokenizer.frame`), but for all rows at once, and keeps the results in arrays.

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import modeling
import tokenization
from bertlib import command, console
from bertlib.data import files, record_features, tfrecords
from bertlib.data.python_data import Data
from bertlib.errors import UserError
from bertlib.evaluation.metrics import CLASSIFICATION, MULTI_LABEL, PROBLEM_TYPES, REGRESSION
from bertlib.frameworks import keras, ops, tf
from bertlib.models.metadata import CLASSIFIER_OPTIONS, ModelMetadata
from bertlib.models.weights import Weights
from bertlib.nn.heads import HeadTransform, LabelledModel, text_vector
from bertlib.nn.layers import OutputLayer
from bertlib.nn.mode import Mode
from bertlib.nn.pretrained import POOLER, Head, Tensors
from bertlib.report import dev_report
from bertlib.settings import setting
from bertlib.tasks.classification import (
    answer_table,
    automatic,
    distillation,
    few_shot,
    glue,
    outcome,
    sources,
)
from bertlib.tasks.classification.examples import Examples, Splits, TrainingRows, read_splits
from bertlib.tasks.classification.long_texts import MAX_WINDOWS, SHARE_OF_LARGEST, TRUNCATE, WINDOWS
from bertlib.tasks.classification.outcome import Outcome
from bertlib.tasks.multiple_choice import recipe as multiple_choice
from bertlib.tasks.multiple_choice.model import BertMultipleChoice as BertMultipleChoice
from bertlib.tf1 import scopes
from bertlib.tokenizer.interface import adapt
from bertlib.tokenizer.sequences import TOKEN_FEATURES
from bertlib.training.loop import Validation
from bertlib.training.output_folder import Outputs
from bertlib.training.recipe import Recipe
from bertlib.training.run import Run


class Settings(distillation.DistillationSettings):
    """The script's flags, and the keywords of `fine_tune`. --help says what each one means."""

    # The original's flags and defaults, apart from those for a TPU.
    data_dir: str | None = None
    bert_config_file: str | None = None
    task_name: str | None = None
    vocab_file: str | None = None
    output_dir: str | None = None
    init_checkpoint: str | None = None
    do_lower_case: bool | None = None  # follows the model
    max_seq_length: int = 128
    do_train: bool = False
    do_eval: bool = False
    do_predict: bool = False
    train_batch_size: int = 32
    eval_batch_size: int = 8
    predict_batch_size: int = 8
    learning_rate: float = 5e-5
    num_train_epochs: float = 3.0
    warmup_proportion: float = 0.1
    save_checkpoints_steps: int = 1000

    # The port's own. The base classes add those for tables, long texts and a teacher.
    output_file: str | None = setting(
        None, "The rows of --predict_file with their answers: .csv, .tsv, .xlsx, .parquet, .jsonl."
    )
    calibrate: bool = setting(
        False, "With another action, fit a temperature and any thresholds on the dev rows."
    )
    few_shot: bool = setting(
        False,
        "Train contrastively, as in SetFit, and then fit a linear head.",
        follows_model=True,
    )
    frequency_bias: bool = setting(
        False,
        "For --recipe=bert, start a new head at the labels' frequencies, as multi_label does.",
    )

    @property
    def needs_dev_data(self) -> bool:
        return self.calibrate or super().needs_dev_data

    def check(self) -> None:
        super().check()
        if self.output_file:
            answer_table.check(self.output_file, self)
        for name in sorted(self.given):
            if name.startswith(("teacher_", "unlabelled_")) and not self.teacher:
                raise UserError(f"--{name} belongs to distillation. Give --teacher too.")
        if self.frequency_bias and self.class_weights:
            raise UserError("--class_weights makes all labels alike. Drop it or --frequency_bias.")
        if self.few_shot and self.do_train:
            for name in ("teacher", "class_weights", "label_smoothing", "frequency_bias"):
                if getattr(self, name):
                    raise UserError(f"--few_shot has a loss of its own. Leave out it or --{name}.")
            if self.long_texts == WINDOWS:
                raise UserError(
                    "--few_shot has a loss of its own. Leave out it or --long_texts=windows."
                )


@dataclasses.dataclass(eq=False)
class InputExample:
    """A row of a task's file: one text or two, and its label."""

    guid: Any
    text_a: str
    text_b: str | None = None
    label: Any = None


class PaddingInputExample:
    """Fills up a batch. Its features are all zero, and not `is_real_example`."""


@dataclasses.dataclass(eq=False)
class InputFeatures:
    """An example as the model takes it. Each list has max_seq_length values."""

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
    """Reads a task of `glue.TASKS`. That table has the files and columns for --task_name too."""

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
        # A subclass may bring its own labels, and often replaces `_create_examples`.
        task = dataclasses.replace(glue.find_task(self.task_name), labels=tuple(self.get_labels()))
        split = task.splits(kind, data_dir)[0]
        if getattr(self._create_examples, "__func__", None) is not _GlueProcessor._create_examples:
            return self._create_examples(self._read_tsv(task.path(split, data_dir)), kind)
        rows = task.read(split, data_dir, language=self.language)
        return [
            InputExample(f"{kind}-{number:d}", row.text_a, row.text_b, row.label or task.labels[0])
            for number, row in enumerate(rows, split.layout.has_header)
        ]

    def _create_examples(self, lines: Iterable[Sequence[str]], set_type: str) -> list[InputExample]:
        """Examples from the rows of `_read_tsv`, by their columns alone."""
        kind = "test" if set_type.startswith("test") else "train"
        layout = next(s.layout for s in glue.find_task(self.task_name).all_splits if s.kind == kind)
        examples = []
        for number, cells in itertools.islice(enumerate(lines), layout.has_header, None):
            guid = f"{set_type}-{cells[0] if self.task_name == 'mnli' else number}"
            text_a = cells[layout.texts[0]]
            text_b = cells[layout.texts[1]] if len(layout.texts) > 1 else None
            label = self.get_labels()[0] if layout.label is None else cells[layout.label]
            examples.append(InputExample(guid, text_a, text_b, label))
        return examples


class XnliProcessor(_GlueProcessor):
    """A premise and a hypothesis in `language`: contradiction, entailment or neutral."""

    task_name = "xnli"


class MnliProcessor(_GlueProcessor):
    """A premise and a hypothesis in columns 8 and 9, with XNLI's labels in the last column."""

    task_name = "mnli"


class MrpcProcessor(_GlueProcessor):
    """Two sentences in columns 3 and 4. Column 0 has 1 if they mean the same, and else 0."""

    task_name = "mrpc"


class ColaProcessor(_GlueProcessor):
    """A sentence in column 3. Column 1 has 1 if it is grammatical, and else 0."""

    task_name = "cola"


def convert_single_example(
    ex_index: int,
    example: InputExample | PaddingInputExample,
    label_list: Sequence[Any],
    max_seq_length: int,
    tokenizer: tokenization.Tokenizer,
) -> InputFeatures:
    """Turns an example into the model's inputs. One without a label gets the first label.

    tokens       [CLS] it rain ##ed [SEP] so wet [SEP]
    input_mask     1    1   1    1    1    1  1    1    0 0 ...
    segment_ids    0    0   0    0    0    1  1    1    0 0 ...
    """
    if isinstance(example, PaddingInputExample):
        input_ids, input_mask, segment_ids = np.zeros((3, max_seq_length), int).tolist()
        return InputFeatures(input_ids, input_mask, segment_ids, 0, is_real_example=False)

    tokenizer = adapt(tokenizer)  # a program may bring a tokenizer of its own
    ids_a, ids_b = tokenizer.encode_batch([example.text_a or "", example.text_b or ""])
    # [CLS] A [SEP] B [SEP], or [CLS] A [SEP]. The longer text loses its end until they fit.
    row = tokenizer.frame(ids_a, ids_b, max_seq_length)
    second_length = len(row.ids) - row.first_length
    padding = max_seq_length - len(row.ids)
    label_ids = {None: 0} | {label: index for index, label in enumerate(label_list)}
    return InputFeatures(
        input_ids=[*row.ids] + [row.pad_id] * padding,
        input_mask=[1] * len(row.ids) + [0] * padding,
        segment_ids=[0] * row.first_length + [1] * second_length + [0] * padding,
        label_id=label_ids[example.label],
    )


def file_based_convert_examples_to_features(
    examples: Iterable[InputExample],
    label_list: Sequence[Any],
    max_seq_length: int,
    tokenizer: tokenization.Tokenizer,
    output_file: files.Path,
) -> None:
    """Writes a TFRecord with the features of each example."""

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
    features = record_features.token_features(max_seq_length)
    if problem_type == REGRESSION:
        features["label_ids"] = record_features.floats()
    elif problem_type == MULTI_LABEL:
        features["label_ids"] = record_features.ints(num_labels or 0)
    else:
        features["label_ids"] = record_features.ints()
    features["is_real_example"] = record_features.ints()
    return record_features.dataset(input_files, features)


def file_based_input_fn_builder(
    input_file: record_features.Paths, seq_length: int, is_training: bool, drop_remainder: bool
) -> scopes.InputFn:
    """Gives a function from `params` to batches of the records in a file."""
    rows = functools.partial(classifier_dataset, input_file, seq_length)
    return scopes.input_fn(rows, is_training, drop_remainder)


# The head's own settings, whatever BERT's config says.
_HEAD_DROPOUT = 0.1
_HEAD_INITIALIZER_RANGE = 0.02


@keras.saving.register_keras_serializable("bert")
class BertClassifier(LabelledModel):
    """BERT with one dense layer on its pooled output. Calling it gives logits [B, C].

    B is the number of rows in a batch, and C that of labels. `labels` names the outputs, and may
    stand in for `num_labels`. Regression has one output. `long_texts`, `max_windows` and
    `thresholds` are stored for a `Predictor` to follow. A regression learns standardized scores,
    and gives `score_mean + score_scale` times those.
    """

    HEAD = Head(
        "classifier",
        weights=sources.HEAD_WEIGHTS,
        inputs={"label_ids": "B"},
        outputs={"logits": "BC", "probabilities": "BC"},
        hugging_face_class="ForSequenceClassification",
        tasks=("classify",),
        arguments=("labels", "problem_type"),
    )

    def __init__(
        self,
        config: modeling.BertConfig | Mapping[str, Any] | modeling.BertModel,
        num_labels: int | None = None,
        labels: Sequence[str] | None = None,
        problem_type: str = CLASSIFICATION,
        long_texts: str = TRUNCATE,
        max_windows: int = MAX_WINDOWS,
        thresholds: Sequence[float] | None = None,
        score_mean: float = 0.0,
        score_scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if problem_type not in PROBLEM_TYPES:
            raise UserError(f"problem_type {problem_type!r} is not in {', '.join(PROBLEM_TYPES)}.")
        self.problem_type = problem_type
        self.long_texts = long_texts
        self.max_windows = max_windows
        self.thresholds = [float(value) for value in thresholds] if thresholds else None
        self.score_mean = score_mean
        self.score_scale = score_scale
        self.set_labels(1 if problem_type == REGRESSION else num_labels, labels)

        self.bert = modeling.as_encoder(config)
        self.config = self.bert.config
        self.transform = HeadTransform(self.config, "classifier", "classifier", _HEAD_DROPOUT)
        initializer = modeling.create_initializer(_HEAD_INITIALIZER_RANGE)
        self.head = OutputLayer("", (self.num_labels, self.config.hidden_size), initializer)

        if self.thresholds:
            outputs = {**self.HEAD.outputs, "labels": "BC"}
            self.HEAD = dataclasses.replace(self.HEAD, outputs=outputs)
        if self.transform.dense:  # a descendant's head has that layer in the pooler's place
            self.bert.freeze_pooler()
            self.HEAD = dataclasses.replace(self.HEAD, optional_weights=(POOLER,))
        self.finish_building()

    def call(self, inputs: Tensors, training: bool = False) -> tf.Tensor:
        return self.logits(inputs, self.bert.keras_mode(training))

    def logits(self, inputs: Tensors, mode: Mode) -> tf.Tensor:
        pooled = text_vector(self.bert, inputs, mode)  # [B, H]: for BERT, `BertModel.pool`
        pooled = self.transform(pooled, mode=mode)  # for BERT, dropout alone
        logits = self.head(pooled)  # pooled @ output_weights.T + output_bias
        if self.problem_type == REGRESSION:
            return self.score_mean + self.score_scale * logits
        return logits

    def scores(self, logits: tf.Tensor) -> tf.Tensor:
        """Probabilities, or for regression the value itself."""
        if self.problem_type == REGRESSION:
            return logits
        return ops.sigmoid(logits) if self.problem_type == MULTI_LABEL else tf.nn.softmax(logits)

    def targets(self, label_ids: tf.Tensor) -> tf.Tensor:
        """[B, C]: 1 for each label that applies and 0 for the others, or a regression's value."""
        if self.problem_type == CLASSIFICATION:
            return tf.one_hot(ops.reshape(ops.cast(label_ids, "int32"), (-1,)), self.num_labels)
        return ops.reshape(ops.cast(label_ids, "float32"), (-1, self.num_labels))

    def losses_for(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """[B, C or 1]. A row's loss is the sum of its values."""
        if self.problem_type == CLASSIFICATION:
            return tf.nn.softmax_cross_entropy_with_logits(targets, logits)[:, None]
        if self.problem_type == MULTI_LABEL:
            return tf.nn.sigmoid_cross_entropy_with_logits(targets, logits) / self.num_labels
        return ops.square(logits - targets)

    def loss_sums(self, batch: Tensors, mode: Mode) -> Tensors:
        """The sum of the rows' losses. Training divides it by the number of "examples".

        BERT's recipe needs only `label_ids`. `TrainingRows` adds the rest where flags ask for it.
        """
        has_windows = "window_input_ids" in batch
        logits = self._window_logits(batch, mode) if has_windows else self.logits(batch, mode)
        targets = batch.get("smoothed_targets", self.targets(batch["label_ids"]))
        total = ops.sum(batch.get("loss_weights", 1.0) * self.losses_for(targets, logits))
        if "teacher_targets" in batch:
            soft_losses = self.losses_for(batch["teacher_targets"], logits / batch["temperature"])
            total += ops.sum(batch["teacher_weights"] * soft_losses)
        return {"examples": total / self.score_scale**2}  # so that a score's unit does not matter

    def _window_logits(self, batch: Tensors, mode: Mode) -> tf.Tensor:
        """[B, C] for texts in windows: between the windows' mean and their largest."""
        windows = mode.layout(batch["window_input_mask"][:, :, 0])  # its tokens are windows
        rows = {name: windows.from_rows(batch[f"window_{name}"]) for name in TOKEN_FEATURES}
        if mode.unpadded:  # one long text in a table should not widen every batch
            width = tf.reduce_max(tf.reduce_sum(rows["input_mask"], axis=1))
            rows = {name: values[:, :width] for name, values in rows.items()}
        logits = windows.to_rows(self.logits(rows, mode))  # [B, windows, C]
        exists = windows.mask[:, :, None]
        counts = tf.reduce_sum(tf.cast(exists, tf.float32), axis=1)
        mean = tf.reduce_sum(tf.where(exists, logits, 0.0), axis=1) / counts
        largest = tf.reduce_max(tf.where(exists, logits, -1e30), axis=1)
        return mean + SHARE_OF_LARGEST[self.problem_type] * (largest - mean)

    def row_outputs(self, batch: Tensors, mode: Mode) -> Tensors:
        """What evaluation and prediction read: each row's logits, scores and loss."""
        logits = self.logits(batch, mode)
        losses = ops.sum(self.losses_for(self.targets(batch["label_ids"]), logits), axis=1)
        return {"logits": logits, "scores": self.scores(logits), "loss": losses}

    def named_outputs(self, inputs: Tensors) -> dict[str, tf.Tensor]:
        """What an export gives."""
        outputs = {"logits": self(inputs, training=False)}
        if self.problem_type != REGRESSION:
            outputs["probabilities"] = self.scores(outputs["logits"])
        if self.thresholds:
            applies = outputs["probabilities"] > tf.constant(list(self.thresholds))
            outputs["labels"] = ops.cast(applies, "int32")
        return outputs

    # What is stored with the weights, and how it is read back.

    def options(self) -> dict[str, Any]:
        """The arguments from `long_texts` on, where they are not at their defaults."""
        options: dict[str, Any] = {}
        if self.long_texts != TRUNCATE:
            options |= {"long_texts": self.long_texts, "max_windows": self.max_windows}
        if self.thresholds:
            options["thresholds"] = list(self.thresholds)
        if (self.score_mean, self.score_scale) != (0, 1):
            options |= {"score_mean": self.score_mean, "score_scale": self.score_scale}
        return options

    def head_record(self) -> dict[str, Any]:
        return super().head_record() | self.options()

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self.options()

    def label_key(self, label: str) -> str:
        return label.casefold()

    @classmethod
    def is_in(cls, stored: Weights) -> bool:
        return sources.head_size(stored) is not None

    @classmethod
    def stored_arguments(
        cls, metadata: ModelMetadata, stored: Weights, given: dict[str, Any]
    ) -> dict[str, Any]:
        if cls.is_in(stored):
            has_own_labels = given.keys() & {"labels", "num_labels"}
            sources.check_other_layers(stored, is_used_as_stored=not has_own_labels)
        arguments = super().stored_arguments(metadata, stored, given)
        if arguments is given:  # the head is to be another
            return given
        own = metadata.of_head(cls.HEAD.name)
        options = {name: getattr(own, name) for name in CLASSIFIER_OPTIONS}
        return {name: value for name, value in options.items() if value} | arguments

    def take_calibration(self, metadata: ModelMetadata) -> None:
        """A temperature and a score's units go into the last layer, and so into any export."""
        if metadata.temperature:
            for weight in self.head.weights:
                weight.assign(weight / metadata.temperature)
        if metadata.score_scale:
            for weight in self.head.weights:
                weight.assign(weight * metadata.score_scale)
            self.head.output_bias.assign_add([metadata.score_mean or 0.0])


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

    `model` owns the weights. Without it they are a graph's variables, or outside one fresh.
    """
    if model is None:
        model = BertClassifier(bert_config, num_labels)
    if model.num_labels != num_labels:
        raise UserError(f"num_labels is {num_labels}, but the model has {model.num_labels}.")
    logits = model(scopes.token_inputs(input_ids, input_mask, segment_ids), training=is_training)
    targets = model.targets(tf.convert_to_tensor(labels))
    per_example_loss = ops.sum(model.losses_for(targets, logits), axis=1)
    return ops.mean(per_example_loss), per_example_loss, logits, model.scores(logits)


def input_fn_builder(
    features: Sequence[InputFeatures], seq_length: int, is_training: bool, drop_remainder: bool
) -> scopes.InputFn:
    """Gives a function from `params` to batches of features in memory."""
    rows = functools.partial(scopes.rows_of, features, *TOKEN_FEATURES, label_ids="label_id")
    return scopes.input_fn(rows, is_training, drop_remainder)


def convert_examples_to_features(
    examples: Iterable[InputExample],
    label_list: Sequence[Any],
    max_seq_length: int,
    tokenizer: tokenization.Tokenizer,
) -> list[InputFeatures]:
    """The features of each example."""
    tokenizer = adapt(tokenizer)
    return [
        convert_single_example(index, example, label_list, max_seq_length, tokenizer)
        for index, example in enumerate(examples)
    ]


OUTPUTS = Outputs(
    train=["train.tf_record"],
    eval=[distillation.COMPARISON_NAME]
    + [
        name.format(suffix)
        for name in ("eval{}.tf_record", "eval_results{}.txt", *outcome.EVAL_NAMES)
        for suffix in ("", "_mismatched")
    ],
    predict=[
        name.format(suffix)
        for name in ("predict{}.tf_record", *outcome.PREDICT_NAMES)
        for suffix in ("", "_mismatched", "_diagnostic")
    ],
)


def _run(settings: Settings) -> dict[str, float]:
    with Run(settings, OUTPUTS) as run:
        if multiple_choice.is_asked(settings):
            return multiple_choice.choose(run, dev_report.write_choices)
        return classify(run)


def classify(run: Run[Settings], read: Callable[..., Splits] = read_splits) -> dict[str, float]:
    """The recipe: read the data, build the model, train, evaluate and predict.

    A sweep gives a `read` that keeps the encoded examples for its next run.
    """
    recipe = Recipe(run)  # BERT's, or one that chooses from the data what no flag gives
    if run.settings.keep_layers:
        distillation.keep_lower_layers(run)
    if recipe.is_new:
        source = automatic.choose_model_and_source(run, recipe)
    else:
        recipe.find_model(reads_whole_texts=True)  # config, tokenizer and weights: `run.choice`
        source = sources.choose_source(run.settings, run.choice)  # GLUE, tables or a processor
    settings = run.settings
    run.claim(source.name)  # refuses an output folder that holds another task
    run.metadata.own_data = source.record()
    if settings.calibrate:
        outcome.check_calibrate(run, source.problem_type)
    has_student = settings.do_train or run.choice.is_continued
    teacher = distillation.Teacher(run) if settings.teacher and has_student else None
    # `dev` and `test` go by the suffix of their outputs: "", and for MNLI also "_mismatched".
    train, dev, test = read(run, source, keeps_texts=teacher is not None)
    answers = answer_table.prepare(settings.output_file, source)

    if train and recipe.is_new:
        recipe.choose_training(train.lengths, train.label_counts().values())

    model = run.load_model(
        BertClassifier,
        labels=source.labels,
        problem_type=source.problem_type,
        long_texts=settings.long_texts,
        max_windows=settings.max_windows,
        **_score_units(run, train),
    )

    frozen = None
    if train and recipe.is_new:
        frozen = automatic.start(run, recipe, model, train, dev.get(""))
    if train:
        _train(run, recipe, model, train, dev.get(""), teacher)
        settings = run.settings

    forward = run.finished_forward()  # from a batch to the model's `row_outputs`
    dev_outcomes = {}
    if settings.do_eval or settings.calibrate or (train and run.is_automatic):
        dev_outcomes = {suffix: Outcome.of(forward, rows) for suffix, rows in dev.items()}
    calibration = outcome.stored_calibration(run)
    if settings.calibrate:
        calibration = outcome.calibrate(run, source.problem_type, dev[""], dev_outcomes[""].logits)

    for suffix, examples in dev.items():
        if run.writes_records:
            examples.write(run.path(f"eval{suffix}.tf_record"))
        if settings.do_eval:
            _report(run, dev_outcomes[suffix].calibrated(calibration), suffix)

    for suffix, examples in test.items():
        predicted = Outcome.of(forward.with_batch_size(settings.predict_batch_size), examples)
        if run.is_chief:
            if not run.is_automatic:
                examples.write(run.path(f"predict{suffix}.tf_record"))
            outcome.write_test_results(run.folder, suffix, predicted.calibrated(calibration))
            if answers:
                answers.write(predicted.calibrated(calibration).answer)

    if teacher and run.is_chief:
        teacher.compare(dev.get(""), train)
    if train and run.is_automatic:
        scored = dev_outcomes[""].calibrated(calibration) if dev else None
        automatic.conclude(run, recipe, train, scored, frozen)
        distillation.remove_lower_layers(run)
    return run.results()


def _score_units(run: Run[Settings], train: Examples | None) -> dict[str, float]:
    """A new regression on a user's scores takes their mean and spread. A stored one has its own."""
    if not train or run.choice.is_continued:
        stored = run.choice.metadata
        return {"score_mean": stored.score_mean or 0.0, "score_scale": stored.score_scale or 1.0}
    if train.source.problem_type != REGRESSION or run.settings.task_name:
        return {}
    scores = train.targets.astype(float)
    return {"score_mean": float(scores.mean()), "score_scale": float(scores.std()) or 1.0}


def _train(
    run: Run[Settings],
    recipe: Recipe,
    model: BertClassifier,
    train: Examples,
    dev: Examples | None,
    teacher: distillation.Teacher | None,
) -> None:
    """Each step takes a shuffled batch, and lowers the mean of its rows' losses (`loss_sums`)."""
    settings = run.settings
    for flag in ("class_weights", "label_smoothing", "few_shot"):
        if model.problem_type == REGRESSION and getattr(settings, flag):
            raise UserError(f"--{flag} needs classes, but the labels are scores. Leave it out.")
    if settings.few_shot and not run.is_automatic:
        run.settle(**few_shot.defaults(settings, train))
    examples = train
    if settings.unlabelled_file:
        examples = distillation.with_unlabelled(settings, train)
    chooses_parts = not run.is_automatic or run.shapes.is_static  # where absent windows cost too
    if (
        examples.texts.has_windows
        and chooses_parts
        and "gradient_accumulation_steps" not in settings.given
    ):
        rows = run.settings.train_batch_size // run.cluster.replicas
        run.settle(gradient_accumulation_steps=examples.micro_batches(rows))
    if not (run.choice.is_continued or run.is_automatic):
        _prepare_head(run, model, train)

    training_rows = TrainingRows(  # with none of these flags, the examples' own batches
        examples,
        labelled=len(train),
        is_balanced=bool(settings.class_weights),
        label_smoothing=settings.label_smoothing,
        teacher=teacher.soft_labels(examples) if teacher else None,
    )
    batches = run.shuffled(training_rows)
    if run.is_automatic:
        recipe.prepare(batches, len(examples), len(dev or ()))

    schedule = run.plan(train, dev, count=len(examples))  # rows / batch size * epochs steps
    if run.writes_records:  # the original's file, which training does not read back
        train.write(run.path("train.tf_record"))

    validation = Validation()
    if dev:
        validation = Validation(
            lambda: Outcome.of(run.forward, dev).results(settings.eval_batch_size),
            dev.source.metrics[0],
        )
    if settings.few_shot:
        few_shot.fine_tune(run, model, train, schedule, validation)
    else:
        run.fine_tune(batches, schedule, validation)


def _prepare_head(run: Run[Settings], model: BertClassifier, train: Examples) -> None:
    """Spares a short run the work of learning how often each label applies, or a score's unit."""
    settings = run.settings
    head = model.head
    if not np.any(head.output_bias.numpy()):  # the head is new
        wants_frequencies = settings.frequency_bias
        if model.problem_type == MULTI_LABEL and "frequency_bias" not in settings.given:
            wants_frequencies = not (settings.class_weights or settings.few_shot)
        if wants_frequencies:
            logits = train.constant_logits()
            head.output_bias.assign((logits - model.score_mean) / model.score_scale)
    elif model.problem_type == REGRESSION and not settings.task_name:
        # A trained head has the unit of its own data. A fitted line takes it to that of these rows.
        pairs = outcome.sample_scores(run.forward, train)
        predicted, actual = (pairs - model.score_mean) / model.score_scale
        slope = np.cov(predicted, actual, ddof=0)[0, 1] / (predicted.var() or 1.0)
        intercept = actual.mean() - slope * predicted.mean()
        head.output_weights.assign(head.output_weights.numpy() * slope)
        head.output_bias.assign(head.output_bias.numpy() * slope + intercept)


def _report(run: Run[Settings], scored: Outcome, suffix: str) -> None:
    """Writes eval_results.txt, the tables beside it, and the page."""
    names = [name.format(suffix) for name in outcome.EVAL_NAMES]
    run.report(scored.results(run.settings.eval_batch_size), suffix, beside=names)
    if run.is_chief:
        outcome.write_evaluation(run.folder, suffix, scored)
        page = run.path(f"report{suffix}.html")
        dev_report.write_classifier(page, run.model_folder(), scored)
        console.say(f"Wrote {page}, and each row's result to eval_predictions{suffix}.tsv.")


def fine_tune(
    init_checkpoint: files.Path | None = None,
    output_dir: files.Path | None = None,
    train: Data | None = None,
    eval: Data | None = None,
    predict: Data | None = None,
    **settings: object,
) -> dict[str, float]:
    """The script from Python. It gives the figures of eval_results.txt.

    Each kind of data is a path, a list of dicts, a DataFrame or a Dataset, and implies its `do_`
    setting, as `eval_fraction` implies `do_eval`. The other settings are the flags.
    """
    return _run(
        Settings.of_call(
            init_checkpoint, output_dir, settings, train=train, eval=eval, predict=predict
        )
    )


def main(argv: Sequence[str] | None = None) -> None:
    """Runs a command line, by default the process's own."""
    command.run(__doc__, Settings, _run, argv)


if __name__ == "__main__":
    main()
