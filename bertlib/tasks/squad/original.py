"""The original's steps from examples to predictions, one by one. run_squad.py exports them."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bertlib import console, signatures
from bertlib.data import files, record_features, tfrecords
from bertlib.errors import UserError
from bertlib.frameworks import tf
from bertlib.tasks.squad import decoding
from bertlib.tasks.squad.question_windows import TARGETS, QuestionWindows
from bertlib.tasks.squad.reading import SquadExample
from bertlib.tf1 import scopes
from bertlib.tokenizer import characters, sequences
from bertlib.tokenizer.interface import Tokenizer, adapt
from bertlib.tokenizer.sequences import TOKEN_FEATURES


@dataclasses.dataclass(eq=False)
class InputFeatures:
    """One window of one question. Only training has the last three fields.

    It may also be given the original's arguments, which `write_predictions` needs.
    """

    unique_id: int
    example_index: int
    input_ids: list[int]
    input_mask: list[int]
    segment_ids: list[int]
    start_position: int | None = None
    end_position: int | None = None
    is_impossible: bool | None = None

    def _from_tokens(
        self,
        unique_id: int,
        example_index: int,
        doc_span_index: int,  # which of its question's windows this is
        tokens: list[str],
        token_to_orig_map: dict[int, int],  # for each position in the passage, its word's number
        token_is_max_context: dict[int, bool],  # and whether this window shows it best
        input_ids: list[int],
        input_mask: list[int],
        segment_ids: list[int],
        start_position: int | None = None,
        end_position: int | None = None,
        is_impossible: bool | None = None,
    ) -> None:
        vars(self).update({name: value for name, value in locals().items() if name != "self"})


signatures.also_construct(InputFeatures, InputFeatures._from_tokens)


class RawResult(NamedTuple):
    unique_id: int
    start_logits: Sequence[float]
    end_logits: Sequence[float]


def convert_examples_to_features(
    examples: Sequence[SquadExample],
    tokenizer: Tokenizer,
    max_seq_length: int,
    doc_stride: int,
    max_query_length: int,
    is_training: bool,
    output_fn: Callable[[InputFeatures], Any],
) -> None:
    """Hands each window of each example to `output_fn`, in order."""
    tokenizer = adapt(tokenizer)
    questions = QuestionWindows(
        examples, tokenizer, max_seq_length, doc_stride, max_query_length, is_training
    )
    span_index = 0
    for number, row in enumerate(questions.rows):
        unique_id, *values = (v[0].tolist() for v in questions.batch(np.array([number])).values())
        span_index = span_index + 1 if row.window.start else 0
        word_ends = examples[row.example_index].word_bounds()[1]
        starts = row.passage.starts[row.window.start : row.window.end]
        words = np.searchsorted(word_ends, starts, "right").clip(max=len(word_ends) - 1)
        maps = (dict(enumerate(m.tolist(), row.first_position)) for m in (words, row.window.owns))
        tokens = tokenizer.convert_ids_to_tokens(questions.sequences[number])
        arguments: Any = unique_id, row.example_index, span_index, tokens, *maps, *values
        feature = InputFeatures(*arguments)
        vars(feature)["_row"] = row  # its offsets are exact, also beside an unknown token
        output_fn(feature)


class FeatureWriter:
    """Writes InputFeatures as records. The file appears at `close`."""

    def __init__(self, filename: files.Path, is_training: bool) -> None:
        self.filename, self.is_training, self.num_features = filename, is_training, 0
        self._stack = contextlib.ExitStack()
        self._file = self._stack.enter_context(tfrecords.writer(filename, follow_link=True))

    def process_feature(self, feature: InputFeatures) -> None:
        values: dict[str, Any] = {"unique_ids": feature.unique_id}
        values |= {name: getattr(feature, name) for name in TOKEN_FEATURES}
        if self.is_training:
            targets = feature.start_position, feature.end_position, bool(feature.is_impossible)
            values |= zip(TARGETS, targets, strict=True)
        (record,) = tfrecords.encode_examples({k: np.array([values[k]]) for k in values})
        self._file.write(tfrecords.frame(record))
        self.num_features += 1

    def close(self) -> None:
        self._stack.close()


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
    rows = functools.partial(squad_dataset, input_file, seq_length, is_training)
    return scopes.input_fn(rows, is_training, drop_remainder)


def get_final_text(pred_text: str, orig_text: str, do_lower_case: bool) -> str:
    """The part of `orig_text` whose tokens are the words of `pred_text`; failing that, all."""
    normalize = functools.partial(characters.normalize, lower_case=do_lower_case)
    before, found, _ = " ".join(normalize(orig_text).split()).partition(pred_text or "\0")
    if not found:
        return orig_text
    first, length = (len(text.replace(" ", "")) for text in (before, found))
    letters = list(itertools.accumulate(len(normalize(c).replace(" ", "")) for c in orig_text))
    end = max(
        bisect.bisect_left(letters, first + length) + 1,  # the last letter's character
        bisect.bisect_right(letters, first + length),  # and any accents after it
    )
    return orig_text[bisect.bisect_right(letters, first) : end].strip()


class _FeatureRow:
    """What decoding needs of a Row. A feature that a program made itself has no offsets."""

    def __init__(self, feature: Any, example: SquadExample, do_lower_case: bool) -> None:
        positions = sorted(feature.token_to_orig_map)
        owns = np.array([feature.token_is_max_context.get(at, False) for at in positions], bool)
        self.example_index, self.first_position = feature.example_index, min(positions, default=0)
        self.window = sequences.Window(0, len(owns), owns)
        self._feature, self._example, self._do_lower_case = feature, example, do_lower_case

    def cut(self, context: str, first: int, last: int) -> tuple[str, int, int]:
        if row := getattr(self._feature, "_row", None):
            return row.cut(context, first, last)
        first, last = first + self.first_position, last + self.first_position
        starts, ends = self._example.word_bounds()
        word_of, tokens = self._feature.token_to_orig_map, self._feature.tokens[first : last + 1]
        start, end = starts[word_of[first]], ends[word_of[last]]
        pieces = " ".join(tokens).replace(" ##", "").removeprefix("##")
        return get_final_text(pieces, context[start:end], self._do_lower_case), start, end


def write_predictions(
    all_examples: Sequence[SquadExample],
    all_features: Sequence[Any],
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
    """Writes the script's files. The last two arguments stand for the flags of their names."""
    if not version_2_with_negative and any(example.is_impossible for example in all_examples):
        console.warn("Each question will get an answer. Give version_2_with_negative=True.")
    results = {int(result.unique_id): result for result in all_results}
    rows: list[Any] = []
    logits = []
    for feature in all_features:
        if (result := results.get(feature.unique_id)) is None:
            raise UserError(f"all_results has none for the feature {feature.unique_id}.")
        example, length = all_examples[feature.example_index], len(feature.tokens)
        rows.append(_FeatureRow(feature, example, do_lower_case))
        logits.append({n: np.asarray(getattr(result, n))[:length] for n in RawResult._fields[1:]})
    threshold = null_score_diff_threshold if version_2_with_negative else None
    limits = n_best_size, max_answer_length, threshold
    answers = decoding.decode(all_examples, rows, enumerate(logits), *limits)
    odds_file = output_null_log_odds_file if version_2_with_negative else None
    paths = output_prediction_file, output_nbest_file, odds_file
    decoding.write_answers(paths, all_examples, answers)
