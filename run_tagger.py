"""Fine-tunes BERT to give each word a tag, as in named entity recognition; evaluates; predicts.

The files hold a word a line with its tag, and a blank line after each sentence:
  python run_tagger.py --train_file=train.conll --eval_file=dev.conll --output_dir=entities \\
      --init_checkpoint=google-bert/bert-base-cased --do_train --do_eval
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import modeling
import optimization
import tokenization
from bertlib import console
from bertlib.cli import command, shared_flags
from bertlib.errors import UserError
from bertlib.evaluation import entities
from bertlib.frameworks import keras, ops, tf
from bertlib.io import files
from bertlib.nn.layers import OutputLayer
from bertlib.nn.mode import Mode
from bertlib.nn.task_model import Tensors
from bertlib.nn.token_model import TokenModel
from bertlib.storage.weights import Weights
from bertlib.tasks.tagging import conll, tag_labels, word_windows
from bertlib.training import fine_tuning, runs

TASK = "tagging"

_HEAD_DROPOUT = 0.1
_HEAD_WEIGHTS, _HEAD_BIAS = "cls/tagger/output_weights", "cls/tagger/output_bias"


@keras.saving.register_keras_serializable("bert")
class BertTagger(TokenModel):
    """BERT with one dense layer on each token. Calling it gives logits [B, L, num_labels].

    `labels` names the outputs, and may stand in for `num_labels`.
    """

    problem_type = TASK

    def __init__(
        self,
        config: modeling.BertConfig | Mapping[str, Any],
        num_labels: int | None = None,
        labels: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(modeling.BertModel(config), **kwargs)
        self.labels = tuple(map(str, labels or ()))
        self.num_labels = num_labels or len(self.labels)
        if not self.num_labels or len(self.labels) not in (0, self.num_labels):
            raise UserError("A tagger needs num_labels or labels, and both must agree.")
        shape = (self.num_labels, self.config.hidden_size)
        self.head = OutputLayer("cls/tagger", shape, modeling.create_initializer())
        self.finish_building()

    def call(self, inputs: Tensors, training: bool = False) -> tf.Tensor:
        return self.logits(inputs, self.bert.keras_mode(training))

    def logits(self, inputs: Tensors, mode: Mode, is_needed: tf.Tensor | None = None) -> tf.Tensor:
        vectors = self.token_vectors(inputs, mode, is_needed)
        return self.head(mode.dropout(vectors, _HEAD_DROPOUT, "tagger"))

    def row_outputs(self, batch: Tensors, mode: Mode) -> Tensors:
        return {"logits": self.logits(batch, mode)}

    def loss_sums(self, batch: Tensors, mode: Mode) -> Tensors:
        """`label_ids` [B, L or more] is negative wherever no word's first piece is."""
        label_ids = batch["label_ids"][:, : ops.shape(batch["input_ids"])[1]]
        is_labelled = label_ids >= 0
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
            ops.maximum(label_ids, 0), self.logits(batch, mode, is_labelled)
        )
        return {"words": ops.sum(ops.where(is_labelled, losses, 0.0))}

    def loss_weights(self, batch: Tensors) -> Tensors:
        return {"words": ops.sum(ops.cast(batch["label_ids"] >= 0, "float32"))}

    def head_record(self) -> dict[str, Any]:
        return {"task": TASK, "problem_type": TASK, "labels": list(self.labels)}

    @classmethod
    def stored_arguments(
        cls, record: dict[str, Any], stored: Weights, given: dict[str, Any]
    ) -> dict[str, Any]:
        if given.keys() & {"num_labels", "labels"}:
            return given
        if _HEAD_BIAS not in stored.shapes:
            raise UserError(f"{stored.path} has no tagging head. Give num_labels or labels.")
        return {"num_labels": stored.shapes[_HEAD_BIAS][0], "labels": _labels_in(record)} | given

    def unfit_names(self, record: dict[str, Any], stored: Weights) -> frozenset[str]:
        stored_labels = _labels_in(record)
        is_renamed = self.labels and stored_labels and self.labels != stored_labels
        if stored.shapes.get(_HEAD_BIAS) == (self.num_labels,) and not is_renamed:
            return frozenset()
        return frozenset({_HEAD_WEIGHTS, _HEAD_BIAS} & stored.shapes.keys())

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"num_labels": self.num_labels, "labels": list(self.labels)}


def _labels_in(record: Mapping[str, Any]) -> tuple[str, ...]:
    """A model's tags. The labels of a classifier are none."""
    return tuple(record.get("labels") or ()) if record.get("problem_type") == TASK else ()


class _Split(NamedTuple):
    file: conll.ConllFile
    windows: word_windows.WordWindows
    has_tags: bool


class _Outcome(NamedTuple):
    tags: list[Sequence[str]]  # of each sentence
    results: dict[str, float]  # empty without tags to score by
    table: str


def _read_files(run: runs.Run) -> dict[str, conll.ConllFile]:
    """Every file that the command needs, so that none can fail after training."""
    flags = run.flags
    is_needed = {
        "train": flags.do_train,
        "eval": fine_tuning.needs_dev_data(flags),
        "predict": flags.do_predict,
    }
    kinds = [kind for kind in is_needed if is_needed[kind]]
    command.require(flags, *(f"{kind}_file" for kind in kinds))
    starts_anew = flags.do_train and not run.choice.is_continued
    stored = None if starts_anew else run.choice.record.get("conll_columns")
    trained = conll.Columns(**stored) if stored else None
    layout = flags.word_column, flags.tag_column, flags.encoding, trained
    source = {
        kind: conll.read(getattr(flags, f"{kind}_file"), kind != "predict", *layout)
        for kind in kinds
    }
    if flags.do_train:
        run.record["conll_columns"] = source["train"].columns._asdict()
    return source


def _choose_labels(run: runs.Run, train: conll.ConllFile | None) -> tuple[str, ...]:
    stored = _labels_in(run.choice.record)
    if train:
        is_case_sensitive = run.flags.case_sensitive_tags
        return tag_labels.for_training(train, stored, run.choice.is_continued, is_case_sensitive)
    if not stored:
        raise UserError(
            f"{run.flags.init_checkpoint or run.flags.output_dir} holds no tagger with named tags. "
            "Give a trained tagger as --init_checkpoint, or train one with --do_train."
        )
    return stored


def _encode(
    run: runs.Run, source: Mapping[str, conll.ConllFile], labels: Sequence[str]
) -> dict[str, _Split]:
    tokenizer = fine_tuning.make_tokenizer(run, tokenization.FullTokenizer)
    label_ids = {label: index for index, label in enumerate(labels)}
    splits = {}
    for kind, file in source.items():
        has_tags = kind != "predict" or tag_labels.can_be_scored(file, labels)
        if has_tags:
            tag_labels.check_for_scoring(file, labels)
        elif file.sentences[0].tags:
            console.say(
                f"{file.path} has no column of this model's tags, and is not scored. "
                f"Each line is taken as one word, that in column {file.columns.word}."
            )
        tags = (tag for sentence in file.sentences for tag in sentence.tags)
        windows = word_windows.WordWindows(
            [sentence.words for sentence in file.sentences],
            tokenizer,
            run.flags.max_seq_length,
            [label_ids.get(tag, word_windows.NO_LABEL) for tag in tags],
        )
        console.say(
            f"Read {len(file.sentences)} sentences with {windows.word_count} words from "
            f"{file.path}; {windows.long_sentences} too long for one window, and none truncated."
        )
        splits[kind] = _Split(file, windows, has_tags)
        if kind != "predict":
            run.record["train_data" if kind == "train" else "dev_data"] = windows.summary()
    return splits


def _tag(run: runs.Run, split: _Split, labels: Sequence[str], batch_size: int) -> _Outcome:
    tagging = word_windows.tag_words(fine_tuning.forward(run, batch_size), split.windows)
    tags = split.windows.by_sentence([labels[index] for index in tagging.label_ids])
    if not split.has_tags:
        return _Outcome(tags, {}, "")
    actual = [sentence.tags for sentence in split.file.sentences]
    results, table = entities.evaluate(entities.Scheme(labels), actual, tags)
    return _Outcome(tags, results | {"eval_loss": float(np.nanmean(tagging.losses))}, table)


def _report(run: runs.Run, outcome: _Outcome, suffix: str = "") -> None:
    if outcome.results and run.cluster.is_chief:
        run.report(outcome.results, suffix)
        files.write_text(run.path(f"eval_entities{suffix}.txt"), outcome.table + "\n")
        console.say(outcome.table)


def define_flags(flags: command.Flags) -> None:
    define = shared_flags.Definer(flags)
    shared_flags.define_fine_tuning_flags(define)
    define.text("train_file", None, "Tagged sentences to train on, in CoNLL's layout.")
    define.text("eval_file", None, "Tagged sentences for --do_eval and --eval_steps.")
    define.text("predict_file", None, "Sentences to tag. They are scored if they have tags.")
    define.text("encoding", None, "The files' encoding, if it is neither UTF-8 nor UTF-16.")
    define.count("word_column", None, "The words' column, from 0. By default the first.", least=0)
    define.count("tag_column", None, "The tags' column, from 0. By default the last.", least=0)
    define.switch("case_sensitive_tags", False, "Allow tags that differ only in letter case.")


def run(flags: command.Flags) -> None:
    fine_tuning.check_flags(flags)
    with runs.start(flags, modeling.BertConfig) as run:
        run.claim(TASK)
        source = _read_files(run)
        labels = _choose_labels(run, source.get("train"))
        splits = _encode(run, source, labels)
        train = splits.get("train")
        steps = shared_flags.fine_tuning_steps(flags, len(train.windows)) if train else (0, 0)
        recipe = flags.learning_rate, *steps

        def make_model(**kwargs: Any) -> BertTagger:
            model = BertTagger(run.config, labels=labels, **kwargs)
            model.bert.freeze(flags.freeze_layers)
            return model

        def evaluate() -> _Outcome:
            return _tag(run, splits["eval"], labels, flags.eval_batch_size)

        run.build(make_model, functools.partial(optimization.create_optimizer, *recipe))
        if train:
            schedule = optimization.WarmupLinearDecay(*recipe)
            fine_tuning.train(run, schedule, train.windows, lambda: evaluate().results, "eval_f1")
        if flags.do_eval:
            _report(run, evaluate())
        if test := splits.get("predict"):
            outcome = _tag(run, test, labels, flags.predict_batch_size)
            if run.cluster.is_chief:
                test.file.write_with(run.path("test_predictions.conll"), outcome.tags)
                console.say(f"Wrote {run.path('test_predictions.conll')}.")
            _report(run, outcome, "_predict")


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, define_flags, run, argv)


if __name__ == "__main__":
    main()
