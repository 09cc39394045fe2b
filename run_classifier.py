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

import numpy as np

import modeling
import optimization
import tokenization
from bertlib import console
from bertlib.cli import command
from bertlib.cli.settings import setting
from bertlib.errors import UserError
from bertlib.evaluation import metrics
from bertlib.evaluation.metrics import CLASSIFICATION, MULTI_LABEL, PROBLEM_TYPES, REGRESSION
from bertlib.features.sequences import require_segments
from bertlib.frameworks import keras, ops, tf
from bertlib.inference import batching, converted
from bertlib.inference.forward import Forward
from bertlib.io import files
from bertlib.nn import v1
from bertlib.nn.head import POOLER, Head
from bertlib.nn.head_forms import HeadTransform, text_vector
from bertlib.nn.layers import OutputLayer
from bertlib.nn.mode import Mode
from bertlib.nn.pretrained import Record
from bertlib.nn.task_model import LabelledModel, Tensors
from bertlib.storage.weights import Weights
from bertlib.tasks.classification import few_shot, reports, sources, stored_head
from bertlib.tasks.classification.examples import Examples, check_held_out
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
from bertlib.tasks.classification.sources import Source
from bertlib.training.output_folder import OutputFolder, Outputs, start_run
from bertlib.training.python_data import Data, data_settings
from bertlib.training.trainer import Trainer, Validation

__all__ = [
    "BertClassifier", "CLASSIFICATION", "ColaProcessor", "DataProcessor", "InputExample",
    "InputFeatures", "MULTI_LABEL", "MnliProcessor", "MrpcProcessor", "PROBLEM_TYPES",
    "PaddingInputExample", "REGRESSION", "Settings", "XnliProcessor", "classifier_dataset",
    "convert_examples_to_features", "convert_single_example", "create_model", "define_flags",
    "file_based_convert_examples_to_features", "file_based_input_fn_builder", "fine_tune",
    "input_fn_builder", "main", "run",
]  # fmt: skip

# The head's own settings, whatever BERT's config says.
_HEAD_DROPOUT = 0.1
_HEAD_INITIALIZER_RANGE = 0.02


@keras.saving.register_keras_serializable("bert")
class BertClassifier(LabelledModel):
    """BERT with one dense layer on its pooled output. Calling it gives logits [B, num_labels].

    `labels` names the outputs, and may stand in for `num_labels`. Regression has one output.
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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if problem_type not in PROBLEM_TYPES:
            raise UserError(f"problem_type {problem_type!r} is not in {', '.join(PROBLEM_TYPES)}.")
        self.problem_type = problem_type
        self.set_labels(1 if problem_type == REGRESSION else num_labels, labels)
        self.bert = modeling.as_encoder(config)
        self.config = self.bert.config
        self.transform = HeadTransform(self.config, "classifier", "classifier", _HEAD_DROPOUT)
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
        return {"scores": self.scores(logits), "loss": losses}

    def named_outputs(self, inputs: Tensors) -> dict[str, tf.Tensor]:
        logits = self(inputs, training=False)
        has_classes = self.problem_type != REGRESSION
        return {"logits": logits} | ({"probabilities": self.scores(logits)} if has_classes else {})

    def label_key(self, label: str) -> str:
        return label.casefold()

    @classmethod
    def is_in(cls, stored: Weights) -> bool:
        return stored_head.size(stored) is not None

    @classmethod
    def stored_arguments(
        cls, record: Record, stored: Weights, given: dict[str, Any]
    ) -> dict[str, Any]:
        if cls.is_in(stored):
            stored_head.warn_of_other_layers(stored)
        return super().stored_arguments(record, stored, given)


class _FewShotClassifier(few_shot.Contrastive, BertClassifier):
    pass


class Settings(sources.SourceSettings):
    """The script's flags, and the keywords of `fine_tune`."""

    few_shot: bool = setting(
        False,
        "For a few rows a class: train contrastively, then fit a linear head.",
        follows_model=True,
    )


_RECORD_NAMES = {"train": "train", "dev": "eval", "test": "predict"}
_CLASS_REPORTS = ("eval_classes{}.tsv", "eval_confusion{}.tsv")
_OUTPUTS = Outputs(
    train=["train.tf_record"],
    eval=[
        name.format(suffix)
        for name in ("eval{}.tf_record", "eval_results{}.txt", *_CLASS_REPORTS)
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
    length = settings.max_seq_length
    splits: dict[str, dict[str, Examples]] = {"train": {}, "dev": {}, "test": {}}
    if settings.needs_dev_data:
        check_held_out(source, tokenizer, folder.choice.metadata)
    is_needed = settings.do_train, settings.needs_dev_data, settings.do_predict
    for kind in itertools.compress(splits, is_needed):
        for suffix, rows in source.splits(kind).items():
            examples = splits[kind][suffix] = Examples(rows, source, tokenizer, length)
            if not len(examples):
                raise UserError(f"The {kind} split of {source.name} has no examples. Add some.")
            sequences = examples.sequences
            require_segments(sequences.has_second_segment, folder.choice.config.segment_count())
            console.say(
                f"Read {len(examples)} {kind}{suffix} examples; {sequences.is_truncated.sum()} "
                f"truncated to {length} tokens."
            )
    if train := splits["train"].get(""):
        train.show(splits["dev"].get(""), tokenizer)
    return splits


def _predict(forward: batching.Model, examples: Examples) -> dict[str, np.ndarray]:
    return batching.outputs_in_order(forward, examples.sequences, label_ids=examples.targets)


def _evaluate(
    forward: batching.Model, examples: Examples, source: Source, batch_size: int
) -> tuple[dict, np.ndarray]:
    """The figures for eval_results.txt, and the scores that they come from."""
    outputs = _predict(forward, examples)
    losses, scores = outputs["loss"].astype(np.float64), outputs["scores"]
    figures = metrics.evaluate(source.problem_type, source.labels, examples.targets, scores)
    # As in the original, `loss` is the mean over batches, where a short last one weighs more.
    batches = np.split(losses, range(batch_size, len(losses), batch_size))
    results = {"eval_loss": losses.mean(), "loss": np.mean([part.mean() for part in batches])}
    return results | {name: figures[name] for name in source.metrics}, scores


def _run(settings: Settings) -> dict[str, float]:
    with start_run(settings, _OUTPUTS) as (cluster, folder):
        settings = settings.following(folder.choose_model(modeling.BertConfig))
        source = sources.choose_source(settings, folder.choice)
        folder.claim(source.name)
        folder.metadata.own_data = source.record()
        tokenizer = folder.tokenizer(tokenization.FullTokenizer)
        splits = _read_splits(settings, source, folder, tokenizer)
        train, dev = splits["train"].get(""), splits["dev"].get("")
        model_class = BertClassifier
        if train and settings.few_shot:
            settings = few_shot.with_defaults(settings, train, source.problem_type)
            model_class = _FewShotClassifier
        elif train:
            few_shot.suggest(train, source.problem_type)

        steps, warmup = settings.steps(len(train or ()))
        recipe = optimization.recipe(settings.optimizer, settings.learning_rate, steps, warmup)
        head: Any = {"problem_type": source.problem_type, "labels": source.labels}
        trainer = Trainer(settings, cluster, folder, model_class, recipe, **head)
        forward = Forward.of(trainer)
        evaluate = functools.partial(_evaluate, source=source, batch_size=settings.eval_batch_size)
        for kind, name in _RECORD_NAMES.items() if cluster.is_chief else ():
            for suffix, examples in splits[kind].items():
                examples.write(folder.path(f"{name}{suffix}.tf_record"))

        if train:
            folder.metadata.train_data = train.summary()
            folder.metadata.dev_data = dev.summary() if dev else None
            validation = Validation(
                lambda: evaluate(forward, splits["dev"][""])[0], source.metrics[0]
            )
            batches = trainer.shuffled(train)
            if settings.few_shot:
                batches = few_shot.shuffled(train, trainer)
                validation = validation._replace(prepare=few_shot.HeadFitter(train, trainer))
            trainer.train(batches, steps, validation)
        finished = converted.on_engine(forward, trainer.model, settings, tokenizer)
        for suffix, examples in splits["dev"].items() if settings.do_eval else ():
            results, scores = evaluate(finished, examples)
            trainer.report(results, suffix, *(name.format(suffix) for name in _CLASS_REPORTS))
            if cluster.is_chief and source.problem_type != REGRESSION:
                facts = head | {"targets": examples.targets, "scores": scores}
                console.say(reports.write_class_report(folder.name, suffix, **facts))
        for suffix, examples in splits["test"].items():
            outputs = _predict(finished.with_batch_size(settings.predict_batch_size), examples)
            if cluster.is_chief:
                reports.write_predictions(folder.name, suffix, **head, scores=outputs["scores"])
                written = folder.path(f"test_results{suffix}.tsv")
                console.say(f"Wrote {written} and test_predictions{suffix}.tsv.")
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


def define_flags(flags: command.Flags) -> None:
    command.define(Settings, flags)


def run(flags: command.Flags) -> None:
    _run(command.read(Settings, flags))


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, define_flags, run, argv)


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
    logits = model(v1.token_inputs(input_ids, input_mask, segment_ids), training=is_training)
    losses = model.example_losses(tf.convert_to_tensor(labels), logits)
    return ops.mean(losses), losses, logits, model.scores(logits)


if __name__ == "__main__":
    main()
