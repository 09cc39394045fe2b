"""Fine-tunes BERT to find the answer to a question in a passage; predicts; scores.

SQuAD 1.1, or with --version_2_with_negative SQuAD 2.0:
  python run_squad.py --train_file=train-v1.1.json --predict_file=dev-v1.1.json \\
      --init_checkpoint=google-bert/bert-base-uncased --output_dir=squad --do_train --do_predict
"""

import contextlib
import dataclasses
import functools
import math
import random
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from absl import flags as absl_flags

import modeling
import tokenization
from bertlib import command, console
from bertlib.data import files, record_features, table_files, tfrecords
from bertlib.data.python_data import Data
from bertlib.errors import UserError
from bertlib.frameworks import keras, ops, tf
from bertlib.inference import batching
from bertlib.models.choice import length_limit
from bertlib.nn.heads import HeadTransform, TaskModel, Tensors, token_vectors
from bertlib.nn.layers import OutputLayer
from bertlib.nn.mode import Mode
from bertlib.nn.pretrained import POOLER, Head
from bertlib.settings import EncodingSettings, require, setting
from bertlib.tasks.squad import decoding, question_windows, reading
from bertlib.tasks.squad.decoding import Answer
from bertlib.tasks.squad.predicting import USUAL_LENGTH
from bertlib.tasks.squad.question_windows import TARGETS, QuestionWindows, Row
from bertlib.tasks.squad.reading import GivenAnswer, Question
from bertlib.tf1 import scopes
from bertlib.tokenizer import characters
from bertlib.tokenizer.interface import Tokenizer, adapt
from bertlib.tokenizer.sequences import TOKEN_FEATURES, Window, require_segments
from bertlib.training.loop import Validation
from bertlib.training.output_folder import Outputs
from bertlib.training.run import Run
from bertlib.training.settings import FineTuningSettings

TASK = "squad"

_HEAD_INITIALIZER_RANGE = 0.02  # whatever the config says
_PADDING_LOGIT = -1e9
_RECORD_ORDER_SEED = 12345  # the original's; batches are drawn by --random_seed

_ROW_FILES = (".jsonl", ".ndjson", ".parquet")
_ANSWER_FILES = ("predictions.json", "nbest_predictions.json", "null_odds.json")
_OUTPUTS = Outputs(
    train=["train.tf_record"],
    predict=[*_ANSWER_FILES, "eval.tf_record", "eval_results.txt", "eval_results_predict.txt"],
)


class Settings(FineTuningSettings, EncodingSettings):
    """The script's flags, and the keywords of `fine_tune`. --help says what each one means."""

    # The original's flags and defaults, apart from those for a TPU.
    bert_config_file: str | None = None
    vocab_file: str | None = None
    output_dir: str | None = None
    train_file: str | None = setting(None, "Questions to train on.")
    predict_file: str | None = setting(None, "Questions to answer; scored if they have answers.")
    init_checkpoint: str | None = None
    do_lower_case: bool | None = None  # follows the model
    max_seq_length: int = USUAL_LENGTH
    doc_stride: int = setting(128, "Tokens from one window to the next.", follows_model=True)
    max_query_length: int = setting(64, "Tokens kept of a question.", follows_model=True)
    do_train: bool = False
    do_predict: bool = False
    train_batch_size: int = 32
    predict_batch_size: int = 8
    learning_rate: float = 5e-5
    num_train_epochs: float = 3.0
    warmup_proportion: float = 0.1
    save_checkpoints_steps: int = 1000
    n_best_size: int = setting(20, "Starts and ends tried in a window, and answers listed.")
    max_answer_length: int = setting(30, "Tokens in the longest answer.")
    verbose_logging: bool = setting(False, "Show each question with its predicted answer.")
    version_2_with_negative: bool = setting(
        False, "Allow questions that have no answer.", follows_model=True
    )
    null_score_diff_threshold: float = setting(
        0.0, "Give no answer where that outscores the best span by more.", least=-math.inf
    )

    # The port's own.
    eval_file: str | None = setting(None, "For --do_eval and --eval_steps; else --predict_file.")

    @property
    def is_original(self) -> bool:
        """The original reads only SQuAD's own layout, and no rows."""
        path = self.train_file or ""
        return not (isinstance(path, files.MemoryFile) or table_files.extension(path) in _ROW_FILES)

    def check(self) -> None:
        super().check()
        if self.do_train:
            require(self, "train_file")
        if self.do_predict:
            require(self, "predict_file")
        if self.needs_dev_data and not (self.eval_file or self.predict_file):
            raise UserError("Evaluation needs questions with answers. Give --eval_file.")


class SquadExample(Question):
    """A question on a passage of words. For training, the positions count among `doc_tokens`."""

    def __init__(
        self,
        qas_id: str,
        question_text: str,
        doc_tokens: Sequence[str],
        orig_answer_text: str | None = None,
        start_position: int | None = None,
        end_position: int | None = None,
        is_impossible: bool = False,
    ) -> None:
        answers = (GivenAnswer(orig_answer_text, None),) if orig_answer_text else ()
        super().__init__(qas_id, question_text, " ".join(doc_tokens), answers, is_impossible)
        self.doc_tokens = doc_tokens
        self.orig_answer_text = orig_answer_text
        self.start_position = start_position
        self.end_position = end_position

    def word_bounds(self) -> tuple[list[int], list[int]]:
        return reading.word_bounds(self.context, tuple(self.doc_tokens))

    def answer_text(self) -> str:
        return self.orig_answer_text or ""

    def answer_words(self) -> tuple[int, int] | None:
        first, last = self.start_position, self.end_position
        if self.is_impossible or first is None or last is None or first < 0:
            return None
        return first, last


@dataclasses.dataclass(eq=False)
class InputFeatures:
    """One window of one question. Only training has the positions and `is_impossible`."""

    unique_id: int
    example_index: int
    doc_span_index: int  # which of its question's windows this is
    tokens: list[str]
    token_to_orig_map: dict[int, int]  # for each position in the passage, its word's number
    token_is_max_context: dict[int, bool]  # and whether this window shows it best
    input_ids: list[int]
    input_mask: list[int]
    segment_ids: list[int]
    start_position: int | None = None
    end_position: int | None = None
    is_impossible: bool | None = None
    # What it was made from, whose offsets are exact also beside an unknown token.
    _row: Row | None = dataclasses.field(default=None, init=False, repr=False)


def read_squad_examples(
    input_file: files.Path,
    is_training: bool,
    version_2_with_negative: bool = False,
    encoding: str | None = None,
) -> list[SquadExample]:
    """A file's questions, in order. For training, less those whose answer is not at its offset."""
    # The questions on a passage share its words, and equal words are one string.
    words_of = functools.cache(lambda context: list(map(sys.intern, context.split())))
    examples = []
    for read in reading.read_questions(input_file, is_training, version_2_with_negative, encoding):
        first, last = read.answer_words() or (-1, -1)
        example = SquadExample(
            read.qas_id,
            read.question_text,
            words_of(read.context),
            read.answer_text(),
            first,
            last,
            read.is_impossible,
        )
        # The file has more than the words: their spacing, and every answer with its offset.
        example.context = read.context
        example.answers = read.answers
        examples.append(example)
    return examples


def convert_examples_to_features(
    examples: Sequence[SquadExample],
    tokenizer: Tokenizer,
    max_seq_length: int,
    doc_stride: int,
    max_query_length: int,
    is_training: bool,
    output_fn: Callable[[InputFeatures], object],
) -> None:
    """Hands each window of each example to `output_fn`, in order.

    The script keeps the QuestionWindows themselves, which hold the same in arrays.
    """
    tokenizer = adapt(tokenizer)
    windows = QuestionWindows(
        examples, tokenizer, max_seq_length, doc_stride, max_query_length, is_training
    )
    doc_span_index = 0
    for number, row in enumerate(windows.rows):
        doc_span_index = doc_span_index + 1 if row.window.start else 0
        _, word_ends = examples[row.example_index].word_bounds()
        token_starts = row.passage.starts[row.window.start : row.window.end]
        words = np.searchsorted(word_ends, token_starts, "right").clip(max=len(word_ends) - 1)
        batch = windows.batch(np.array([number]))
        values = {name: rows[0].tolist() for name, rows in batch.items()}
        feature = InputFeatures(
            unique_id=values["unique_ids"],
            example_index=row.example_index,
            doc_span_index=doc_span_index,
            tokens=tokenizer.convert_ids_to_tokens(windows.sequences[number]),
            token_to_orig_map=dict(enumerate(words.tolist(), row.first_position)),
            token_is_max_context=dict(enumerate(row.window.owns.tolist(), row.first_position)),
            input_ids=values["input_ids"],
            input_mask=values["input_mask"],
            segment_ids=values["segment_ids"],
            start_position=values.get("start_positions"),
            end_position=values.get("end_positions"),
            is_impossible=values.get("is_impossible"),
        )
        feature._row = row
        output_fn(feature)


@keras.saving.register_keras_serializable("bert")
class BertQuestionAnswerer(TaskModel):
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
        super().__init__(**kwargs)
        self.bert = modeling.as_encoder(config)
        self.bert.freeze_pooler()
        self.config = self.bert.config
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
        vectors = token_vectors(self.bert, batch, mode)  # [B, L, H]: the last layer's output
        vectors = self.transform(vectors, mode=mode)  # for BERT, nothing
        logits = self.head(vectors)  # [B, L, 2]
        return {"start_logits": logits[:, :, 0], "end_logits": logits[:, :, 1]}

    def loss_sums(self, batch: Tensors, mode: Mode) -> Tensors:
        """The sum of the windows' losses. Training divides it by the number of windows."""
        outputs = self.row_outputs(batch, mode)
        is_token = ops.cast(batch["input_mask"], "bool")

        def losses(logits: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
            logits = ops.where(is_token, logits, _PADDING_LOGIT)
            return tf.nn.sparse_softmax_cross_entropy_with_logits(positions, logits)  # [B]

        start_losses = losses(outputs["start_logits"], batch["start_positions"])
        end_losses = losses(outputs["end_logits"], batch["end_positions"])
        return {"examples": ops.sum(start_losses + end_losses) / 2}

    def head_record(self) -> dict[str, Any]:
        return super().head_record() | {"task": TASK}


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


def squad_dataset(
    input_files: record_features.Paths, max_seq_length: int = 384, is_training: bool = False
) -> tf.data.Dataset:
    """The records of eval.tf_record or, with their targets, of train.tf_record, in order."""
    scalars = ("unique_ids", *TARGETS) if is_training else ("unique_ids",)
    features = record_features.token_features(max_seq_length)
    return record_features.dataset(
        input_files, features | dict.fromkeys(scalars, record_features.ints())
    )


def input_fn_builder(
    input_file: record_features.Paths, seq_length: int, is_training: bool, drop_remainder: bool
) -> scopes.InputFn:
    """A function from `params`, with a "batch_size", to batches of a file's records."""
    rows = functools.partial(squad_dataset, input_file, seq_length, is_training)
    return scopes.input_fn(rows, is_training, drop_remainder)


class RawResult(NamedTuple):
    """The model's logits for the feature with this id."""

    unique_id: int
    start_logits: Sequence[float]
    end_logits: Sequence[float]


def write_predictions(
    all_examples: Sequence[SquadExample],
    all_features: Sequence[InputFeatures],
    all_results: Iterable[RawResult],
    n_best_size: int,
    max_answer_length: int,
    do_lower_case: bool,
    output_prediction_file: files.Path,
    output_nbest_file: files.Path,
    output_null_log_odds_file: files.Path | None,
    version_2_with_negative: bool = False,
    null_score_diff_threshold: float = 0.0,
) -> None:
    """Finds each question's answer in the logits of its windows, and writes the script's files.

    The last two arguments stand for the flags of their names.
    """
    if not version_2_with_negative and any(example.is_impossible for example in all_examples):
        console.warn("Each question will get an answer. Give version_2_with_negative=True.")
    results = {int(result.unique_id): result for result in all_results}
    rows = []
    logits = []
    for feature in all_features:
        if (result := results.get(feature.unique_id)) is None:
            raise UserError(f"all_results has none for the feature {feature.unique_id}.")
        rows.append(_FeatureRow(feature, all_examples[feature.example_index], do_lower_case))
        start_logits = np.asarray(result.start_logits)[: len(feature.tokens)]
        end_logits = np.asarray(result.end_logits)[: len(feature.tokens)]
        logits.append({"start_logits": start_logits, "end_logits": end_logits})
    threshold = null_score_diff_threshold if version_2_with_negative else None
    answers = decoding.decode(
        all_examples, rows, enumerate(logits), n_best_size, max_answer_length, threshold
    )
    odds_file = output_null_log_odds_file if version_2_with_negative else None
    decoding.write_answers(
        all_examples, answers, output_prediction_file, output_nbest_file, odds_file
    )


class _FeatureRow:
    """A feature as decoding sees it. One that a program made itself has no offsets."""

    def __init__(self, feature: InputFeatures, example: SquadExample, do_lower_case: bool) -> None:
        positions = sorted(feature.token_to_orig_map)
        owns = np.array([feature.token_is_max_context.get(at, False) for at in positions], bool)
        self.example_index = feature.example_index
        self.first_position = min(positions, default=0)
        self.window = Window(0, len(owns), owns)
        self._feature = feature
        self._example = example
        self._do_lower_case = do_lower_case

    def cut(self, context: str, first: int, last: int) -> tuple[str, int, int]:
        if row := getattr(self._feature, "_row", None):
            return row.cut(context, first, last)
        first += self.first_position
        last += self.first_position
        word_starts, word_ends = self._example.word_bounds()
        start = word_starts[self._feature.token_to_orig_map[first]]
        end = word_ends[self._feature.token_to_orig_map[last]]
        pieces = " ".join(self._feature.tokens[first : last + 1])
        pred_text = pieces.replace(" ##", "").removeprefix("##")
        return get_final_text(pred_text, context[start:end], self._do_lower_case), start, end


def get_final_text(pred_text: str, orig_text: str, do_lower_case: bool) -> str:
    """The part of `orig_text` whose tokens are the words of `pred_text`; failing that, all."""
    words = " ".join(tokenization.BasicTokenizer(do_lower_case).tokenize(orig_text))
    at = words.find(pred_text)
    if at < 0 or not pred_text.strip():
        return orig_text
    # Normalizing moves spaces, so the two texts are matched by counting their letters.
    starts, ends = characters.letter_origins(orig_text, do_lower_case)
    first = len(words[:at].replace(" ", ""))
    last = first + len(pred_text.replace(" ", "")) - 1
    return orig_text[starts[first] : ends[last]]


class FeatureWriter:
    """Writes InputFeatures as records. The file appears at `close`."""

    def __init__(self, filename: files.Path, is_training: bool) -> None:
        self.filename = filename
        self.is_training = is_training
        self.num_features = 0
        self._stack = contextlib.ExitStack()
        self._file = self._stack.enter_context(tfrecords.writer(filename, follow_link=True))

    def process_feature(self, feature: InputFeatures) -> None:
        values: dict[str, object] = {"unique_ids": feature.unique_id}
        values |= {name: getattr(feature, name) for name in TOKEN_FEATURES}
        if self.is_training:
            values["start_positions"] = feature.start_position
            values["end_positions"] = feature.end_position
            values["is_impossible"] = bool(feature.is_impossible)
        (record,) = tfrecords.encode_examples({name: np.array([values[name]]) for name in values})
        self._file.write(tfrecords.frame(record))
        self.num_features += 1

    def close(self) -> None:
        self._stack.close()


def validate_flags_or_throw(
    bert_config: modeling.BertConfig, flags: absl_flags.FlagValues | None = None
) -> None:
    """Checks those of this script's flags that `flags` has; by default, absl's global ones."""
    values = (absl_flags.FLAGS if flags is None else flags).flag_values_dict()
    settings = Settings.of({field.name: values.get(field.name) for field in Settings.declared()})
    tokenization.validate_case_matches_checkpoint(
        values.get("do_lower_case", True), settings.init_checkpoint
    )
    settings.check()
    length = length_limit(bert_config, settings.max_seq_length)
    question_windows.check_lengths(length, settings.max_query_length, special=3)


def _run(settings: Settings) -> dict[str, float]:
    """The recipe: read the questions, build the model, train, evaluate and predict."""
    with Run(settings, _OUTPUTS) as run:
        settings = run.choose_model()
        run.claim(TASK)
        may_abstain = settings.version_2_with_negative
        dev_file = settings.eval_file or settings.predict_file

        # Every file is read now, so that none can fail after training.
        read = functools.cache(functools.partial(_read, run))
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
                run.output.set_aside("eval_results_predict.txt")
        return run.results()


def _read(run: Run[Settings], path: str, is_training: bool = False) -> QuestionWindows:
    """A file's questions in windows. It prints what was understood."""
    settings = run.settings
    may_abstain = settings.version_2_with_negative
    examples = read_squad_examples(path, is_training, may_abstain, settings.encoding)
    if is_training:
        run.require_known_text((example.context for example in examples), path)
        random.Random(_RECORD_ORDER_SEED).shuffle(examples)
    questions = QuestionWindows(
        examples,
        run.tokenizer,
        settings.max_seq_length,
        settings.doc_stride,
        settings.max_query_length,
        is_training,
    )
    if not len(questions):
        raise UserError(f'{path}: every "context" is empty. Add the passages.')
    console.say(
        f"Read {len(examples)} questions from {path}, in {len(questions)} windows; "
        f"{questions.truncated_questions} truncated to {settings.max_query_length} tokens."
    )
    if is_training:
        questions.show(run.tokenizer)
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
    return decoding.find_answers(
        forward, questions, settings.n_best_size, settings.max_answer_length, threshold
    )


def _write_answers(run: Run[Settings], questions: QuestionWindows, answers: list[Answer]) -> None:
    examples = questions.examples
    questions.sequences.write(run.path("eval.tf_record"), questions.batch)
    predictions, nbest, null_odds = _ANSWER_FILES
    odds_path = None
    if run.settings.version_2_with_negative:
        odds_path = run.path(null_odds)
    else:
        run.output.set_aside(null_odds)
    decoding.write_answers(examples, answers, run.path(predictions), run.path(nbest), odds_path)
    names = _ANSWER_FILES if odds_path else (predictions, nbest)
    console.say(f"Wrote {', '.join(names)} to {run.folder}.")
    if run.settings.verbose_logging:
        for example, answer in zip(examples, answers, strict=True):
            console.say(f"{example.qas_id}: {example.question_text} -> {answer.chosen.text!r}")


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
    setting. The other settings are the flags.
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
