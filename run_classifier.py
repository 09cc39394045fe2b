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
from collections.abc import Mapping, Sequence
from typing import Any

import modeling
import optimization
import tokenization
from bertlib import command, console
from bertlib.data import files
from bertlib.data.python_data import Data, data_settings
from bertlib.errors import UserError
from bertlib.evaluation.metrics import CLASSIFICATION, MULTI_LABEL, PROBLEM_TYPES, REGRESSION
from bertlib.frameworks import keras, ops, tf
from bertlib.inference import converted
from bertlib.inference.forward import Forward
from bertlib.models.metadata import CLASSIFIER_OPTIONS, ModelMetadata
from bertlib.models.weights import Weights
from bertlib.nn.heads import HeadTransform, LabelledModel, Tensors, text_vector
from bertlib.nn.layers import OutputLayer
from bertlib.nn.mode import Mode
from bertlib.nn.pretrained import POOLER, Head
from bertlib.report import classifier_report
from bertlib.tasks.classification import (
    calibrating,
    distillation,
    few_shot,
    lessons,
    reports,
    sources,
    stored_head,
)
from bertlib.tasks.classification.distillation import COMPARISON_NAME, Teacher
from bertlib.tasks.classification.examples import Examples, check_held_out
from bertlib.tasks.classification.long_texts import MAX_WINDOWS, TRUNCATE, EncodedTexts
from bertlib.tasks.classification.original import (
    ColaProcessor,
    DataProcessor,
    InputExample,
    InputFeatures,
    MnliProcessor,
    MrpcProcessor,
    PaddingInputExample,
    XnliProcessor,
    classifier_dataset,
    convert_examples_to_features,
    convert_single_example,
    file_based_convert_examples_to_features,
    file_based_input_fn_builder,
    input_fn_builder,
)
from bertlib.tasks.classification.outcome import Outcome
from bertlib.tasks.classification.settings import ClassifierSettings
from bertlib.tasks.classification.sources import Source
from bertlib.tf1 import scopes
from bertlib.tokenizer.sequences import require_segments
from bertlib.training import first_layers
from bertlib.training.run import OutputFolder, Outputs, start_run
from bertlib.training.trainer import Trainer, Validation

__all__ = [
    "BertClassifier", "CLASSIFICATION", "ColaProcessor", "DataProcessor", "InputExample",
    "InputFeatures", "MULTI_LABEL", "MnliProcessor", "MrpcProcessor", "PROBLEM_TYPES",
    "PaddingInputExample", "REGRESSION", "Settings", "XnliProcessor", "classifier_dataset",
    "convert_examples_to_features", "convert_single_example", "create_model",
    "file_based_convert_examples_to_features", "file_based_input_fn_builder", "fine_tune",
    "input_fn_builder", "main",
]  # fmt: skip

# The head's own settings, whatever BERT's config says.
_HEAD_DROPOUT = 0.1
_HEAD_INITIALIZER_RANGE = 0.02


@keras.saving.register_keras_serializable("bert")
class BertClassifier(LabelledModel):
    """BERT with one dense layer on its pooled output. Calling it gives logits [B, num_labels].

    `labels` names the outputs, and may stand in for `num_labels`. Regression has one output.
    `long_texts`, `max_windows` and `thresholds` are stored for a `Predictor` to follow.
    """

    HEAD = Head(
        "classifier",
        weights=stored_head.NAMES,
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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if problem_type not in PROBLEM_TYPES:
            raise UserError(f"problem_type {problem_type!r} is not in {', '.join(PROBLEM_TYPES)}.")
        self.problem_type, self.long_texts, self.max_windows = problem_type, long_texts, max_windows
        self.thresholds = [float(value) for value in thresholds] if thresholds else None
        self.set_labels(1 if problem_type == REGRESSION else num_labels, labels)
        self.bert = modeling.as_encoder(config)
        self.config = self.bert.config
        self.transform = HeadTransform(self.config, "classifier", "classifier", _HEAD_DROPOUT)
        if self.thresholds:
            self.HEAD = dataclasses.replace(
                self.HEAD, outputs={**self.HEAD.outputs, "labels": "BC"}
            )
        if self.transform.dense:  # a descendant's head has that layer in the pooler's place
            self.bert.freeze_pooler()
            self.HEAD = dataclasses.replace(self.HEAD, optional_weights=(POOLER,))
        initializer = modeling.create_initializer(_HEAD_INITIALIZER_RANGE)
        self.head = OutputLayer("", (self.num_labels, self.config.hidden_size), initializer)
        self.finish_building()

    def call(self, inputs: Tensors, training: bool = False) -> tf.Tensor:
        return self.logits(inputs, self.bert.keras_mode(training))

    def logits(self, inputs: Tensors, mode: Mode) -> tf.Tensor:
        return self.head(self.transform(text_vector(self.bert, inputs, mode), mode=mode))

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
        return {"logits": logits, "scores": self.scores(logits), "loss": losses}

    def named_outputs(self, inputs: Tensors) -> dict[str, tf.Tensor]:
        logits = self(inputs, training=False)
        outputs = {"logits": logits}
        if self.problem_type != REGRESSION:
            outputs["probabilities"] = self.scores(logits)
        if self.thresholds:
            applies = outputs["probabilities"] > tf.constant(list(self.thresholds))
            outputs["labels"] = ops.cast(applies, "int32")
        return outputs

    def options(self) -> dict[str, Any]:
        """Those of the last three arguments that matter."""
        cutting = {"long_texts": self.long_texts, "max_windows": self.max_windows}
        options: dict[str, Any] = {} if self.long_texts == TRUNCATE else cutting
        return options | ({"thresholds": list(self.thresholds)} if self.thresholds else {})

    def head_record(self) -> dict[str, Any]:
        return super().head_record() | self.options()

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self.options()

    def label_key(self, label: str) -> str:
        return label.casefold()

    @classmethod
    def is_in(cls, stored: Weights) -> bool:
        return stored_head.size(stored) is not None

    @classmethod
    def stored_arguments(
        cls, metadata: ModelMetadata, stored: Weights, given: dict[str, Any]
    ) -> dict[str, Any]:
        if cls.is_in(stored):
            stored_head.warn_of_other_layers(stored)
        arguments = super().stored_arguments(metadata, stored, given)
        if arguments is given:  # the head is to be another
            return given
        metadata = metadata.of_head(cls.HEAD.name)
        options = {name: getattr(metadata, name) for name in CLASSIFIER_OPTIONS}
        return {name: value for name, value in options.items() if value} | arguments

    def take_calibration(self, metadata: ModelMetadata) -> None:
        """A temperature goes into the last layer, and so into any export."""
        if metadata.temperature:
            for weight in self.head.weights:
                weight.assign(weight / metadata.temperature)


class _Pupil(lessons.Pupil, BertClassifier):
    pass


class _FewShotClassifier(few_shot.Contrastive, BertClassifier):
    pass


class Settings(ClassifierSettings):
    """The script's flags, and the keywords of `fine_tune`."""


_RECORD_NAMES = {"train": "train", "dev": "eval", "test": "predict"}
_REPORTS = ("eval_classes{}.tsv", "eval_confusion{}.tsv", "eval_predictions{}.tsv", "report{}.html")
_OUTPUTS = Outputs(
    train=["train.tf_record"],
    eval=[
        name.format(suffix)
        for name in ("eval{}.tf_record", "eval_results{}.txt", COMPARISON_NAME, *_REPORTS)
        for suffix in ("", "_mismatched")
    ],
    predict=[
        name.format(suffix)
        for name in ("predict{}.tf_record", "test_results{}.tsv", "test_predictions{}.tsv")
        for suffix in ("", "_mismatched", "_diagnostic")
    ],
)


def _read_splits(
    settings: Settings, source: Source, folder: OutputFolder, tokenizer: tokenization.Tokenizer
) -> dict[str, dict[str, Examples]]:
    """Encodes every split that the command needs, so that none can fail after training."""
    cutting = settings.max_seq_length, settings.long_texts, settings.max_windows
    splits: dict[str, dict[str, Examples]] = {"train": {}, "dev": {}, "test": {}}
    keeps_rows = {"train": settings.teacher, "dev": True, "test": settings.keep_columns}
    if settings.needs_dev_data:
        check_held_out(source, tokenizer, folder.choice.metadata)
    is_needed = settings.do_train, settings.needs_dev_data, settings.do_predict
    for kind in itertools.compress(splits, is_needed):
        for suffix, rows in source.splits(kind).items():
            examples = splits[kind][suffix] = Examples(
                rows, source, lambda t: EncodedTexts(t, tokenizer, *cutting), bool(keeps_rows[kind])
            )
            if not len(examples):
                raise UserError(f"The {kind} split of {source.name} has no examples. Add some.")
            has_pairs = examples.sequences.has_second_segment
            require_segments(has_pairs, folder.choice.config.segment_count())
            console.say(
                f"Read {len(examples)} {kind}{suffix} examples; "
                f"{examples.texts.is_truncated.sum()} truncated to {examples.room}."
            )
    if train := splits["train"].get(""):
        train.show(splits["dev"].get(""), tokenizer)
    return splits


def _plan(
    settings: Settings, train: Examples | None, teacher: Teacher | None, replicas: int
) -> tuple[Settings, type[BertClassifier], Any]:
    """How to train: the settled flags, the model's class, and what its batches come from."""
    if not train:
        return settings, BertClassifier, ()
    problem_type = train.source.problem_type
    if settings.few_shot:
        return few_shot.with_defaults(settings, train, problem_type), _FewShotClassifier, train
    few_shot.suggest(train, problem_type)
    examples = distillation.with_unlabelled(settings, train)
    if not lessons.are_needed(settings, examples):
        return settings, BertClassifier, train
    taught = teacher.logits(examples) if teacher else None
    settings = lessons.within_memory(settings, examples, replicas)
    return settings, _Pupil, lessons.Lessons(settings, examples, len(train), taught)


def _train(trainer: Trainer, forward: Forward, rows: Any, steps: int, dev: Any) -> None:
    validation, batches = Validation(dict), trainer.shuffled(rows)
    if dev:
        size, metric = trainer.settings.eval_batch_size, dev.source.metrics[0]
        validation = Validation(lambda: Outcome.of(forward, dev).results(size), metric)
    if isinstance(trainer.model, _FewShotClassifier):
        batches = few_shot.shuffled(rows, trainer)
        validation = validation._replace(prepare=few_shot.HeadFitter(rows, trainer))
    trainer.train(batches, steps, validation)


def _report(trainer: Trainer, folder: OutputFolder, outcome: Outcome, suffix: str) -> None:
    names = [name.format(suffix) for name in _REPORTS]
    trainer.report(outcome.results(trainer.settings.eval_batch_size), suffix, *names)
    if not folder.is_chief:
        return
    if labels := outcome.labels:
        scores = outcome.predicted if outcome.problem_type == MULTI_LABEL else outcome.scores
        facts = outcome.problem_type, labels, outcome.examples.targets, scores
        console.say(reports.write_class_report(folder.name, suffix, *facts))
    rows, page = map(folder.path, names[-2:])
    reports.write_rows(rows, outcome, is_scored=True)
    classifier_report.write(page, folder.model_folder(), outcome)
    console.say(f"Wrote {page}, and each row's result to {names[-2]}.")


def _write_predictions(folder: OutputFolder, outcome: Outcome, suffix: str) -> None:
    facts = outcome.problem_type, outcome.labels, outcome.scores, outcome.calibration.thresholds
    reports.write_predictions(folder.name, suffix, *facts)
    if outcome.examples.rows:  # which are there for --keep_columns
        reports.write_rows(folder.path(f"test_predictions{suffix}.tsv"), outcome, is_scored=False)
    written = folder.path(f"test_results{suffix}.tsv")
    console.say(f"Wrote {written} and test_predictions{suffix}.tsv.")


def _run(settings: Settings) -> dict[str, float]:
    with start_run(settings, _OUTPUTS) as (cluster, folder):
        settings = first_layers.as_start(settings, folder)
        choice = folder.choose_model(settings=settings)
        settings = settings.following(choice)
        source = sources.choose_source(settings, choice)
        folder.claim(source.name)
        if settings.calibrate:
            calibrating.check(settings, source.problem_type, choice)
        folder.metadata.own_data = source.record()
        tokenizer, teacher = folder.tokenizer(), None
        if settings.teacher and (settings.do_train or choice.is_continued):
            teacher = Teacher(settings, folder, BertClassifier)
        splits = _read_splits(settings, source, folder, tokenizer)
        train, dev = splits["train"].get(""), splits["dev"].get("")
        settings, model_class, rows = _plan(settings, train, teacher, cluster.replicas)

        steps, warmup = settings.steps(len(rows))
        recipe = optimization.recipe(
            settings.optimizer,
            settings.learning_rate,
            steps,
            warmup,
            weight_decay=settings.weight_decay,
        )
        head: Any = {"problem_type": source.problem_type, "labels": source.labels}
        head |= {"long_texts": settings.long_texts, "max_windows": settings.max_windows}
        trainer = Trainer(settings, cluster, folder, model_class, recipe, **head)
        forward = Forward.of(trainer)
        for kind, name in _RECORD_NAMES.items() if cluster.is_chief else ():
            for suffix, examples in splits[kind].items():
                examples.write(folder.path(f"{name}{suffix}.tf_record"))
        if train:
            folder.metadata.train_data = train.summary()
            folder.metadata.dev_data = dev.summary() if dev else None
            if settings.frequency_bias and not choice.is_continued:
                lessons.start_at_frequencies(trainer.model.head.output_bias, train)
            _train(trainer, forward, rows, steps, dev)

        finished = converted.on_engine(forward, trainer.model, settings, tokenizer)
        outcome_of = functools.cache(functools.partial(Outcome.of, finished))
        calibration = calibrating.of_run(folder, trainer.step)
        if settings.calibrate:
            calibration = calibrating.fit_and_store(outcome_of(dev), folder, trainer.step)
        for suffix, examples in splits["dev"].items() if settings.do_eval else ():
            _report(trainer, folder, outcome_of(examples).calibrated(calibration), suffix)
        for suffix, examples in splits["test"].items():
            outcome = Outcome.of(finished.with_batch_size(settings.predict_batch_size), examples)
            if cluster.is_chief:
                _write_predictions(folder, outcome.calibrated(calibration), suffix)
        if teacher and cluster.is_chief:
            teacher.compare(dev, train)
        return trainer.metrics()


def fine_tune(
    init_checkpoint: files.Path | None = None,
    output_dir: files.Path | None = None,
    train: Data | None = None,
    eval: Data | None = None,
    predict: Data | None = None,
    **settings: Any,
) -> dict[str, float]:
    """The script from Python. It gives the figures of eval_results.txt.

    Each kind of data is a path, a list of dicts, a DataFrame or a Dataset, and implies its `do_`
    setting, as `eval_fraction` implies `do_eval`. The other settings are the flags.
    """
    settings |= {"init_checkpoint": init_checkpoint, "output_dir": output_dir}
    if settings.get("eval_fraction"):
        settings.setdefault("do_eval", True)
    return _run(Settings.of(data_settings(settings, train=train, eval=eval, predict=predict)))


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, Settings, _run, argv)


# The script ends here. What follows is for programs that were written for the original.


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
    losses = model.example_losses(tf.convert_to_tensor(labels), logits)
    return ops.mean(losses), losses, logits, model.scores(logits)


if __name__ == "__main__":
    main()
