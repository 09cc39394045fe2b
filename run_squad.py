"""Fine-tunes BERT to find the answer to a question in a passage; predicts; scores.

SQuAD 1.1, or with --version_2_with_negative SQuAD 2.0:
  python run_squad.py --train_file=train-v1.1.json --predict_file=dev-v1.1.json \\
      --init_checkpoint=google-bert/bert-base-uncased --output_dir=squad --do_train --do_predict
"""

import functools
import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags as absl_flags

import modeling
import tokenization
from bertlib import command, console
from bertlib.data import files
from bertlib.data.python_data import Data, data_settings
from bertlib.errors import UserError
from bertlib.frameworks import keras, ops, tf
from bertlib.inference import batching
from bertlib.models.choice import length_limit
from bertlib.nn.heads import HeadTransform, Tensors, TokenModel
from bertlib.nn.layers import OutputLayer
from bertlib.nn.mode import Mode
from bertlib.nn.pretrained import POOLER, Head
from bertlib.settings import EncodingSettings, require, setting
from bertlib.tasks.squad import decoding, question_windows
from bertlib.tasks.squad.decoding import Answer
from bertlib.tasks.squad.original import (  # noqa: F401
    FeatureWriter,
    InputFeatures,
    RawResult,
    convert_examples_to_features,
    get_final_text,
    input_fn_builder,
    squad_dataset,
    write_predictions,
)
from bertlib.tasks.squad.predicting import USUAL_LENGTH
from bertlib.tasks.squad.question_windows import QuestionWindows
from bertlib.tasks.squad.reading import SquadExample, read_squad_examples
from bertlib.tf1 import scopes
from bertlib.tokenizer.sequences import require_segments
from bertlib.training.loop import Validation
from bertlib.training.run import Outputs, Run
from bertlib.training.settings import FineTuningSettings

TASK = "squad"

_HEAD_INITIALIZER_RANGE = 0.02  # whatever the config says
_PADDING_LOGIT = -1e9
_RECORD_ORDER_SEED = 12345  # the original's; batches are drawn by --random_seed


@keras.saving.register_keras_serializable("bert")
class BertQuestionAnswerer(TokenModel):
    """BERT with two scores for each token. Calling it gives start_logits and end_logits [B, L].

    `version_2_with_negative` records whether the model may say that there is no answer.
    """

    HEAD = Head(
        TASK,
        weights=("cls/squad/output_weights", "cls/squad/output_bias"),
        inputs={"start_positions": "B", "end_positions": "B"},
        outputs={"start_logits": "BL", "end_logits": "BL"},
        optional_weights=(POOLER,),
        needs_pairs=True,
        hugging_face_class="ForQuestionAnswering",
        tasks=("answer",),
        arguments=("version_2_with_negative",),
    )

    def __init__(
        self,
        config: modeling.BertConfig | Mapping[str, Any] | modeling.BertModel,
        version_2_with_negative: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(modeling.as_encoder(config), **kwargs)
        if self.config.is_decoder:
            raise UserError(
                'This model is causal ("is_decoder"), but the answer head reads the first token '
                'for "no answer", which would see none of the text. Choose a two-way model.'
            )
        self.version_2_with_negative = version_2_with_negative
        self.transform = HeadTransform(self.config, "squad", site="squad")
        initializer = modeling.create_initializer(_HEAD_INITIALIZER_RANGE)
        self.head = OutputLayer("cls/squad", (2, self.config.hidden_size), initializer)
        self.finish_building()

    def call(self, inputs: Tensors, training: bool = False) -> Tensors:
        return self.row_outputs(inputs, self.bert.keras_mode(training))

    def row_outputs(self, batch: Tensors, mode: Mode) -> Tensors:
        logits = self.head(self.transform(self.token_vectors(batch, mode), mode=mode))  # [B, L, 2]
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
        return super().head_record() | {"task": TASK}


class Settings(FineTuningSettings, EncodingSettings):
    """The script's flags, and the keywords of `fine_tune`."""

    max_seq_length: int = USUAL_LENGTH
    train_file: str | None = setting(None, "Questions to train on.")
    predict_file: str | None = setting(None, "Questions to answer; scored if they have answers.")
    eval_file: str | None = setting(None, "For --do_eval and --eval_steps; else --predict_file.")
    doc_stride: int = setting(128, "Tokens from one window to the next.", follows_model=True)
    max_query_length: int = setting(64, "Tokens kept of a question.", follows_model=True)
    n_best_size: int = setting(20, "Starts and ends tried in a window, and answers listed.")
    max_answer_length: int = setting(30, "Tokens in the longest answer.")
    verbose_logging: bool = setting(False, "Show each question with its predicted answer.")
    version_2_with_negative: bool = setting(
        False, "Allow questions that have no answer.", follows_model=True
    )
    null_score_diff_threshold: float = setting(
        0.0, "Give no answer where that outscores the best span by more.", least=-math.inf
    )

    def check(self) -> None:
        super().check()
        require(self, *["train_file"] * self.do_train, *["predict_file"] * self.do_predict)
        if self.needs_dev_data and not (self.eval_file or self.predict_file):
            raise UserError("Evaluation needs questions with answers. Give --eval_file.")


_REPORTS = "eval_results.txt", "eval_results_predict.txt"
_OUTPUTS = Outputs(
    train=["train.tf_record"],
    predict=[*decoding.FILE_NAMES, "eval.tf_record", *_REPORTS],
)


def _read(
    settings: Settings, tokenizer: tokenization.Tokenizer, path: str, is_training: bool = False
) -> QuestionWindows:
    may_abstain = settings.version_2_with_negative
    examples = read_squad_examples(path, is_training, may_abstain, settings.encoding)
    if is_training:
        random.Random(_RECORD_ORDER_SEED).shuffle(examples)
    lengths = settings.max_seq_length, settings.doc_stride, settings.max_query_length
    questions = QuestionWindows(examples, tokenizer, *lengths, is_training)
    if not len(questions):
        raise UserError(f'{path}: every "context" is empty. Add the passages.')
    console.say(
        f"Read {len(examples)} questions from {path}, in {len(questions)} windows; "
        f"{questions.truncated_questions} truncated to {settings.max_query_length} tokens."
    )
    if is_training:
        questions.show(tokenizer)
    else:
        _warn_about_scoring(path, examples, settings.version_2_with_negative)
    return questions


def _warn_about_scoring(path: str, examples: Sequence[SquadExample], may_abstain: bool) -> None:
    unscored = [example for example in examples if not decoding.is_scorable(example)]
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
    return any(map(decoding.is_scorable, questions.examples))


def _answer(
    settings: Settings, forward: batching.Model, questions: QuestionWindows
) -> list[Answer]:
    threshold = settings.null_score_diff_threshold if settings.version_2_with_negative else None
    limits = settings.n_best_size, settings.max_answer_length
    return decoding.find_answers(forward, questions, *limits, threshold)


def _write_answers(run: Run[Settings], questions: QuestionWindows, answers: list[Answer]) -> None:
    examples, may_abstain = questions.examples, run.settings.version_2_with_negative
    questions.sequences.write(run.path("eval.tf_record"), questions.batch)
    if not may_abstain:
        run.set_aside("null_odds.json")
    names = decoding.FILE_NAMES if may_abstain else decoding.FILE_NAMES[:2]
    decoding.write_answers(list(map(run.path, names)), examples, answers)
    console.say(f"Wrote {', '.join(names)} to {run.folder}.")
    if run.settings.verbose_logging:
        for example, answer in zip(examples, answers, strict=True):
            console.say(f"{example.qas_id}: {example.question_text} -> {answer.chosen.text!r}")


def _run(settings: Settings) -> dict[str, float]:
    """The recipe: read the questions, build the model, train, evaluate and predict."""
    with Run(settings, _OUTPUTS) as run:
        settings = run.choose_model()
        run.claim(TASK)
        may_abstain = settings.version_2_with_negative
        dev_file = settings.eval_file or settings.predict_file

        # Every file is read now, so that none can fail after training.
        read = functools.cache(functools.partial(_read, settings, run.tokenizer))
        train = read(settings.train_file, is_training=True) if settings.do_train else None
        dev = read(dev_file) if settings.needs_dev_data else None
        test = read(settings.predict_file) if settings.do_predict else None
        if dev and not _has_answers(dev):
            raise UserError(f"{dev_file} has no answers to score by. Give another --eval_file.")
        for questions in filter(None, (train, dev, test)):
            require_segments(questions.sequences.has_second_segment, run.config.segment_count())

        run.load_model(BertQuestionAnswerer, version_2_with_negative=may_abstain)

        def evaluate(forward: batching.Model = run.forward) -> dict[str, float]:
            answers = _answer(settings, forward, read(dev_file))
            return decoding.evaluate(read(dev_file).examples, answers, may_abstain)

        if train:
            schedule = run.plan(train, dev, count=len(train.examples))  # not of windows
            if run.is_chief:
                train.sequences.write(run.path("train.tf_record"), train.batch)
            # The threshold is tuned after training, so checkpoints compete at their own best.
            validation = Validation(evaluate, "best_f1" if may_abstain else "eval_f1")
            run.fine_tune(run.shuffled(train), schedule, validation)

        forward = run.finished_forward()
        if settings.do_eval and dev is not test:
            run.report(evaluate(forward))
        if test:
            answers = _answer(settings, forward.with_batch_size(settings.predict_batch_size), test)
            if run.is_chief:
                _write_answers(run, test, answers)
            if _has_answers(test):
                suffix = "" if dev_file == settings.predict_file else "_predict"
                run.report(decoding.evaluate(test.examples, answers, may_abstain), suffix)
            else:
                run.set_aside("eval_results_predict.txt")
        return run.results()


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
    setting. The other settings are the flags.
    """
    settings |= {"init_checkpoint": init_checkpoint, "output_dir": output_dir}
    return _run(Settings.of(data_settings(settings, train=train, eval=eval, predict=predict)))


def main(argv: Sequence[str] | None = None) -> None:
    """Runs a command line, by default the process's own."""
    command.run(__doc__, Settings, _run, argv)


# The script ends here. What follows is for programs that were written for the original.


def create_model(
    bert_config: modeling.BertConfig,
    is_training: bool,
    input_ids: tf.Tensor,
    input_mask: tf.Tensor | None,
    segment_ids: tf.Tensor | None,
    use_one_hot_embeddings: bool,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Start and end logits [B, L], from a graph's variables, or outside one from fresh weights."""
    inputs = scopes.token_inputs(input_ids, input_mask, segment_ids)
    logits = BertQuestionAnswerer(bert_config)(inputs, training=is_training)
    return logits["start_logits"], logits["end_logits"]


def validate_flags_or_throw(bert_config: modeling.BertConfig, flags: Any = None) -> None:
    """Checks those of this script's flags that `flags` has; by default, absl's global ones."""
    values = (absl_flags.FLAGS if flags is None else flags).flag_values_dict()
    settings = Settings.of({field.name: values.get(field.name) for field in Settings.declared()})
    tokenization.validate_case_matches_checkpoint(
        values.get("do_lower_case", True), settings.init_checkpoint
    )
    settings.check()
    length = length_limit(bert_config, settings.max_seq_length)
    question_windows.check_lengths(length, settings.max_query_length, special=3)


if __name__ == "__main__":
    main()
