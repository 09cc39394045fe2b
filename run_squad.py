"""Fine-tunes BERT to find the answer to a question in a passage; predicts; scores.

SQuAD 1.1, or with --version_2_with_negative SQuAD 2.0:
  python run_squad.py --train_file=train-v1.1.json --predict_file=dev-v1.1.json \\
      --init_checkpoint=google-bert/bert-base-uncased --output_dir=squad --do_train --do_predict
"""

import dataclasses
import functools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from absl import flags as absl_flags

import modeling
import optimization
import tokenization
from bertlib import console
from bertlib.cli import command, shared_flags
from bertlib.errors import UserError
from bertlib.features import record_features
from bertlib.frameworks import keras, ops, tf
from bertlib.nn.layers import OutputLayer
from bertlib.nn.mode import Mode
from bertlib.nn.task_model import Tensors
from bertlib.nn.token_model import TokenModel
from bertlib.storage.weights import Weights
from bertlib.tasks.squad import decoding, metrics, question_windows
from bertlib.tasks.squad.decoding import Answer
from bertlib.tasks.squad.question_windows import QuestionWindows
from bertlib.tasks.squad.reading import SquadExample, read_squad_examples
from bertlib.training import fine_tuning, runs

TASK = "squad"

_HEAD_INITIALIZER_RANGE = 0.02  # whatever the config says
_PADDING_LOGIT = -1e9
_RECORD_ORDER_SEED = 12345  # the original's; batches are drawn by --random_seed


@dataclasses.dataclass(eq=False)
class InputFeatures:
    """One window of one question: what a record holds. Only training has the last three."""

    unique_id: int
    example_index: int
    input_ids: list[int]
    input_mask: list[int]
    segment_ids: list[int]
    start_position: int | None = None
    end_position: int | None = None
    is_impossible: bool | None = None


def convert_examples_to_features(
    examples: Sequence[SquadExample],
    tokenizer: tokenization.FullTokenizer,
    max_seq_length: int,
    doc_stride: int,
    max_query_length: int,
    is_training: bool,
    output_fn: Callable[[InputFeatures], Any],
) -> None:
    """Hands each window of each example to `output_fn`, in order."""
    questions = QuestionWindows(
        examples, tokenizer, max_seq_length, doc_stride, max_query_length, is_training
    )
    for rows in questions.sequences.chunks():
        columns = (values.tolist() for values in questions.batch(rows).values())
        for row, unique_id, *features in zip(rows, *columns, strict=True):
            output_fn(InputFeatures(unique_id, questions.rows[row].example_index, *features))


def squad_dataset(
    input_files: record_features.Paths, max_seq_length: int = 384, is_training: bool = False
) -> tf.data.Dataset:
    """The records of eval.tf_record or, with their targets, of train.tf_record, in order."""
    scalars = ("unique_ids", *question_windows.TARGETS) if is_training else ("unique_ids",)
    features = record_features.token_features(max_seq_length)
    return record_features.dataset(
        input_files, features | dict.fromkeys(scalars, record_features.ints())
    )


@keras.saving.register_keras_serializable("bert")
class BertQuestionAnswerer(TokenModel):
    """BERT with two scores for each token. Calling it gives start_logits and end_logits [B, L].

    `version_2_with_negative` records whether the model may say that there is no answer.
    """

    def __init__(
        self,
        config: modeling.BertConfig | Mapping[str, Any],
        version_2_with_negative: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(modeling.BertModel(config), **kwargs)
        if self.config.is_decoder:
            raise UserError(
                'This model is causal ("is_decoder"), but the answer head reads [CLS] for "no '
                'answer here", which would see none of the text. Choose a two-way model.'
            )
        self.version_2_with_negative = version_2_with_negative
        initializer = modeling.create_initializer(_HEAD_INITIALIZER_RANGE)
        self.head = OutputLayer("cls/squad", (2, self.config.hidden_size), initializer)
        self.finish_building()

    def call(self, inputs: Tensors, training: bool = False) -> Tensors:
        return self.row_outputs(inputs, self.bert.keras_mode(training))

    def row_outputs(self, batch: Tensors, mode: Mode) -> Tensors:
        logits = self.head(self.token_vectors(batch, mode))  # [B, L, 2]
        return {"start_logits": logits[:, :, 0], "end_logits": logits[:, :, 1]}

    def loss_sums(self, batch: Tensors, mode: Mode) -> Tensors:
        outputs, is_token = self.row_outputs(batch, mode), ops.cast(batch["input_mask"], "bool")
        start_losses, end_losses = (
            tf.nn.sparse_softmax_cross_entropy_with_logits(
                batch[f"{side}_positions"],
                ops.where(is_token, outputs[f"{side}_logits"], _PADDING_LOGIT),
            )
            for side in ("start", "end")
        )
        return {"windows": ops.sum(start_losses + end_losses) / 2}

    def loss_weights(self, batch: Tensors) -> Tensors:
        return {"windows": ops.cast(ops.shape(batch["input_ids"])[0], "float32")}

    def head_record(self) -> dict[str, Any]:
        return {"task": TASK, "version_2_with_negative": self.version_2_with_negative}

    @classmethod
    def stored_arguments(
        cls, record: dict[str, Any], stored: Weights, given: dict[str, Any]
    ) -> dict[str, Any]:
        return {"version_2_with_negative": record.get("version_2_with_negative", False)} | given

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"version_2_with_negative": self.version_2_with_negative}


def _follow_the_model(run: runs.Run) -> None:
    """A trained model's path is enough to use it. The original's commands keep their defaults."""
    flags, record = run.flags, run.choice.record
    starts_anew = flags.do_train and not run.choice.is_continued
    if flags.bert_config_file or starts_anew or record.get("task") != TASK:
        return
    stored = record.get("flags", {}) | record
    for name in ("doc_stride", "max_query_length", "version_2_with_negative"):
        if not flags[name].present and stored.get(name, flags[name].value) != flags[name].value:
            console.say(f"Using --{name}={stored[name]}, as the model was trained with.")
            flags[name].value = stored[name]


def _read(
    flags: command.Flags,
    tokenizer: tokenization.FullTokenizer,
    path: str,
    is_training: bool = False,
) -> QuestionWindows:
    examples = read_squad_examples(path, is_training, flags.version_2_with_negative, flags.encoding)
    if is_training:
        random.Random(_RECORD_ORDER_SEED).shuffle(examples)
    lengths = flags.max_seq_length, flags.doc_stride, flags.max_query_length
    questions = QuestionWindows(examples, tokenizer, *lengths, is_training)
    if not len(questions):
        raise UserError(f'{path}: every "context" is empty. Add the passages.')
    console.say(
        f"Read {len(examples)} questions from {path}, in {len(questions)} windows; "
        f"{questions.truncated_questions} truncated to {flags.max_query_length} tokens."
    )
    if not is_training:
        _warn_about_scoring(path, examples, flags.version_2_with_negative)
    return questions


def _warn_about_scoring(path: str, examples: Sequence[SquadExample], may_abstain: bool) -> None:
    unscored = [example for example in examples if not metrics.is_scorable(example)]
    if 0 < len(unscored) < len(examples):
        console.warn(
            f"{path}: {len(unscored)} questions, first {unscored[0].qas_id!r}, have no answers and "
            'are left out of the scores. Mark an unanswerable one with "is_impossible": true.'
        )
    if not may_abstain and any(example.is_impossible for example in examples):
        console.warn(
            f"{path} has unanswerable questions, but each will get an answer. "
            "Give --version_2_with_negative to allow none."
        )


def _has_answers(questions: QuestionWindows) -> bool:
    return any(map(metrics.is_scorable, questions.examples))


def _answer(run: runs.Run, questions: QuestionWindows, batch_size: int) -> list[Answer]:
    flags = run.flags
    return decoding.find_answers(
        fine_tuning.forward(run, batch_size),
        questions,
        flags.n_best_size,
        flags.max_answer_length,
        flags.null_score_diff_threshold if flags.version_2_with_negative else None,
    )


def _evaluate(run: runs.Run, questions: QuestionWindows) -> dict[str, float]:
    answers = _answer(run, questions, run.flags.eval_batch_size)
    return metrics.evaluate(questions.examples, answers, run.flags.version_2_with_negative)


def _predict(run: runs.Run, questions: QuestionWindows) -> None:
    flags, examples = run.flags, questions.examples
    answers = _answer(run, questions, flags.predict_batch_size)
    may_abstain = flags.version_2_with_negative
    if run.cluster.is_chief:
        questions.write(run.path("eval.tf_record"))
        names = decoding.write_answers(flags.output_dir, examples, answers, may_abstain)
        console.say(f"Wrote {', '.join(names)} to {flags.output_dir}.")
    for example, answer in zip(examples, answers, strict=True) if flags.verbose_logging else ():
        console.say(f"{example.qas_id}: {example.question_text} -> {answer.chosen.text!r}")
    if _has_answers(questions):
        suffix = "" if flags.eval_file in (None, flags.predict_file) else "_predict"
        run.report(metrics.evaluate(examples, answers, may_abstain), suffix)


def define_flags(flags: command.Flags) -> None:
    define = shared_flags.Definer(flags)
    shared_flags.define_fine_tuning_flags(define)
    flags.set_default("max_seq_length", 384)
    define.text("train_file", None, "Questions to train on, in SQuAD's JSON layout.")
    define.text("predict_file", None, "Questions to answer. They are scored if they have answers.")
    define.text("eval_file", None, "For --do_eval and --eval_steps. By default, --predict_file.")
    define.text("encoding", None, "The files' encoding, if it is neither UTF-8 nor UTF-16.")
    define.count("doc_stride", 128, "Tokens from one window on a long passage to the next.")
    define.count("max_query_length", 64, "Tokens kept of a question.")
    define.count("n_best_size", 20, "Starts and ends tried in a window, and answers listed.")
    define.count("max_answer_length", 30, "Tokens in the longest answer.")
    define.switch("verbose_logging", False, "Show each question with its predicted answer.")
    define.switch("version_2_with_negative", False, "Allow questions that have no answer.")
    absl_flags.DEFINE_float(  # unlike other numbers, it may be negative
        "null_score_diff_threshold",
        0.0,
        "Give no answer where that outscores the best span by more than this.",
        flag_values=flags,
    )


def run(flags: command.Flags) -> None:
    fine_tuning.check_flags(flags)
    command.require(flags, *["train_file"] * flags.do_train, *["predict_file"] * flags.do_predict)
    dev_file = flags.eval_file or flags.predict_file
    if fine_tuning.needs_dev_data(flags) and not dev_file:
        raise UserError("Evaluation needs questions with answers. Give --eval_file.")

    with runs.start(flags, modeling.BertConfig) as run:
        run.claim(TASK)
        _follow_the_model(run)
        question_windows.check_lengths(flags.max_seq_length, flags.max_query_length)
        if run.config.type_vocab_size < 2:
            raise UserError("A type_vocab_size of 1 allows no pairs of texts. Use another model.")

        # Every file is read now, so that none can fail after training.
        tokenizer = fine_tuning.make_tokenizer(run, tokenization.FullTokenizer)
        read = functools.cache(functools.partial(_read, flags, tokenizer))
        steps = (0, 0)
        if flags.do_train:
            train = read(flags.train_file, is_training=True)
            run.record["train_data"] = train.summary()
            steps = shared_flags.fine_tuning_steps(flags, len(train.examples))  # not of windows
        if fine_tuning.needs_dev_data(flags):
            if not _has_answers(read(dev_file)):
                raise UserError(f"{dev_file} has no answers to score by. Give another --eval_file.")
            run.record["dev_data"] = read(dev_file).summary()
        test = read(flags.predict_file) if flags.do_predict else None
        recipe = flags.learning_rate, *steps

        def make_model(**kwargs: Any) -> BertQuestionAnswerer:
            model = BertQuestionAnswerer(run.config, flags.version_2_with_negative, **kwargs)
            model.bert.freeze(flags.freeze_layers)
            return model

        run.build(make_model, functools.partial(optimization.create_optimizer, *recipe))
        if flags.do_train:
            if run.cluster.is_chief:
                train.write(run.path("train.tf_record"))
            # The threshold is tuned after training, so checkpoints compete at their own best.
            metric = "best_f1" if flags.version_2_with_negative else "eval_f1"
            schedule = optimization.WarmupLinearDecay(*recipe)
            fine_tuning.train(run, schedule, train, lambda: _evaluate(run, read(dev_file)), metric)
        if flags.do_eval and read(dev_file) is not test:
            run.report(_evaluate(run, read(dev_file)))
        if test is not None:
            _predict(run, test)


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, define_flags, run, argv)


if __name__ == "__main__":
    main()
