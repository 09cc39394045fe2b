"""From pre-training's records or raw text to masked batches, for training and evaluation."""

import functools
import itertools
import math
import os
from collections.abc import Generator, Iterator, Sequence

import numpy as np

import tokenization
from bertlib import console
from bertlib.corpus import reading
from bertlib.corpus.masking import Masker, restored_ids
from bertlib.data import files, record_features, tfrecords
from bertlib.data.record_features import PlacedRecord, floats, ints
from bertlib.errors import UserError
from bertlib.frameworks import tf
from bertlib.inference.batching import Arrays
from bertlib.settings import EncodingSettings, setting
from bertlib.tokenizer import splitters
from bertlib.tokenizer.interface import Tokenizer
from bertlib.training import data_order
from bertlib.training.output_folder import digest
from bertlib.training.run import Run
from bertlib.training.settings import TrainingSettings, steps_setting


def features(max_seq_length: int, max_predictions: int) -> record_features.Features:
    return record_features.token_features(max_seq_length) | {
        "masked_lm_positions": ints(max_predictions),
        "masked_lm_ids": ints(max_predictions),
        "masked_lm_weights": floats(max_predictions),
        "next_sentence_labels": ints(1),
    }


class RecordRows:
    """Pre-training records as checked batches, for training and for evaluation."""

    def __init__(
        self, paths: Sequence[str], run: Run, max_seq_length: int, max_predictions: int
    ) -> None:
        self._paths = paths
        self._run = run
        config = run.config
        self._features = features(max_seq_length, max_predictions)
        self._settings = (
            f"{max_seq_length} tokens, {max_predictions} masked, {config.vocab_size} ids"
        )
        vocabulary = config.vocab_size, "the vocabulary's ids"
        self._ranges = {
            "input_ids": vocabulary,
            "masked_lm_ids": vocabulary,
            "input_mask": (2, "padding or token"),
            "segment_ids": (config.segment_count(), "the config's type_vocab_size"),
            "masked_lm_positions": (max_seq_length, "the sequence's positions"),
            "next_sentence_labels": (2, "next or random"),
        }

    @functools.cached_property
    def _sources(self) -> list[data_order.RecordFile]:
        """Only training needs the files counted."""
        data_order.warn_of_missing_shards(self._paths)
        counts = data_order.RecordCounts(self._run.folder, self._settings)
        sources = counts.count(self._paths, self._parse)
        if not any(source.records for source in sources):
            raise data_order.no_records(self._paths)
        if self._run.is_chief:
            counts.save()
        return sources

    @property
    def count(self) -> int:
        return sum(source.records for source in self._sources)

    @property
    def description(self) -> str:
        return f"{self.count} records in {len(self._paths)} file(s)"

    def shuffled(self, size: int, own_rows: slice, seed: int, first_step: int) -> Iterator[Arrays]:
        records = data_order.shuffled(self._sources, seed, first_step * size)
        while True:
            yield self._parse(list(itertools.islice(records, size))[own_rows])

    def in_order(self, size: int) -> Iterator[Arrays]:
        records = data_order.in_file_order(self._paths)
        while True:
            yield self._parse(list(itertools.islice(records, size)))

    def _parse(self, records: Sequence[PlacedRecord]) -> Arrays:
        """Refuses any record that the model could not read rightly."""
        batch = record_features.parse(records, self._features)
        for name, (limit, meaning) in self._ranges.items():
            record_features.check_range(records, name, batch[name], limit, meaning)
            batch[name] = batch[name].astype(np.int32)
        is_token = np.take_along_axis(batch["input_mask"], batch["masked_lm_positions"], axis=1)
        is_misplaced = ((batch["masked_lm_weights"] != 0) & (is_token == 0)).any(axis=1)
        if is_misplaced.any():
            row = int(is_misplaced.argmax())
            raise UserError(
                f"{record_features.place_of(records[row])}: a masked position lies in the "
                "padding. Make the records again."
            )
        return batch


_SENTENCE_ENDS = ".!?。！？।؟"
_SHIFT = 0.382  # of a row, by which each pass moves the cuts. The golden section seldom repeats.


class TextRows:
    """Full rows of running text, which look like those of fine-tuning.

    A row is [CLS] A [SEP], and every second one [CLS] A [SEP] B [SEP], where B begins a sentence.
    If a document ends inside a row, the next follows with a [CLS] of its own, and neither sees the
    other.
    """

    def __init__(self, ids: np.ndarray, tokenizer: Tokenizer, length: int, segments: int) -> None:
        """`ids` are a token stream."""
        self._ids = ids
        self._room = length - 2
        self._cls = tokenizer.special_id("cls")
        self._sep = tokenizer.special_id("sep")
        self._ends = [tokenizer.vocab[mark] for mark in _SENTENCE_ENDS if mark in tokenizer.vocab]
        self._separators = [self._sep] * tokenizer.style.separators
        self._second_segment = int(tokenizer.style.has_segments and segments > 1)
        self.count = math.ceil(len(ids) / self._room)
        self.description = f"{len(ids)} tokens"

    def shuffled(self, size: int, own_rows: slice, seed: int, first_step: int) -> Iterator[Arrays]:
        order = data_order.shuffled_rows(self.count, size, seed, first_step)
        for step, numbers in enumerate(order, first_step):
            passes = (step * size + np.arange(size)) // self.count
            yield self._batch(numbers[own_rows], passes[own_rows])

    def in_order(self, size: int) -> Iterator[Arrays]:
        for first in range(0, self.count, size):
            numbers = np.arange(first, min(first + size, self.count))
            yield self._batch(numbers, np.zeros_like(numbers))

    def _batch(self, numbers: np.ndarray, passes: np.ndarray) -> Arrays:
        starts = numbers * self._room + (passes * _SHIFT % 1 * self._room).astype(int)
        texts = self._ids[(starts[:, None] + np.arange(self._room)) % len(self._ids)]
        ids = np.pad(texts.astype(np.int32), [(0, 0), (1, 1)])
        ids[:, 0] = self._cls
        ids[:, -1] = self._sep
        segment_ids = np.zeros_like(ids)
        may_cut = np.isin(ids[:, :-4], self._ends) & (ids[:, 1:-3] != self._sep)
        for index, turn in enumerate(numbers + passes):
            sentence_ends = np.flatnonzero(may_cut[index])
            if turn % 2 and len(sentence_ends):
                cut = sentence_ends[turn // 2 % len(sentence_ends)] + 1
                self._make_pair(ids[index], segment_ids[index], cut)
        columns = np.arange(ids.shape[1], dtype=np.int32)
        return {
            "input_ids": ids,
            "input_mask": np.ones_like(ids),
            "segment_ids": segment_ids,
            "document_starts": np.maximum.accumulate(columns * (ids == self._cls), axis=1),
            "next_sentence_labels": np.zeros_like(ids[:, :1]),
        }

    def _make_pair(self, ids: np.ndarray, segment_ids: np.ndarray, cut: int) -> None:
        """Puts [SEP] into a row at `cut`. The second segment runs from there to any next [CLS]."""
        kept = ids[cut : -1 - len(self._separators)].tolist()
        ids[cut:-1] = self._separators + kept
        start = cut + 1
        next_documents = np.flatnonzero(ids[start:] == self._cls)
        end = start + next_documents[0] if len(next_documents) else len(ids)
        segment_ids[start:end] = self._second_segment


OBJECTIVES = ["mlm_nsp", "mlm", "causal_lm", "electra"]

_EVALUATION_SHARE = 0.15
_PREFETCHED_BATCHES = 2
_COUNTED_ROWS = 8192
_MANY_PASSES = 20


class DataSettings(TrainingSettings, EncodingSettings):
    recipe: str = setting(
        "bert",
        "fast changes the model and other flags' defaults, to suit a small machine.",
        choices=("bert", "fast"),
        follows_model=True,
    )
    input_file: str | None = setting(None, "TFRecords, plain or gzip: globs with commas between.")
    eval_file: str | None = setting(None, "Held-out TFRecords. By default, --input_file.")
    input_text: str | None = setting(None, "Raw text or JSON Lines, in place of --input_file.")
    eval_text: str | None = setting(None, "Held-out raw text, in place of --eval_file.")
    max_predictions_per_seq: int = setting(
        20, "The records' number of masked positions.", follows_model=True
    )
    max_eval_steps: int = steps_setting(100, "Batches in one evaluation.")
    objective: str = setting(
        "mlm_nsp",
        "mlm leaves out the next sentence loss; causal_lm predicts each next token; "
        "electra detects replaced tokens.",
        choices=OBJECTIVES,
        follows_model=True,
    )
    dynamic_masking: bool = setting(False, "Mask records afresh on each pass, as text always is.")
    do_whole_word_mask: bool = setting(False, "When masking afresh, mask whole words.")
    word_splitter: str | None = setting(
        None,
        "Finds the words of Japanese (mecab) or Chinese (jieba). By default, the vocabulary's, or "
        "the one that suits --input_text.",
        choices=splitters.CHOICES,
    )
    masked_lm_prob: float = setting(0.15, "When masking afresh, the share to mask.", most=1)

    @property
    def is_original(self) -> bool:
        return not self.input_text

    @property
    def reads_text(self) -> bool:
        return bool(self.input_text or self.eval_text)

    @property
    def train_flag(self) -> str:
        return "input_text" if self.input_text else "input_file"

    @property
    def eval_flag(self) -> str:
        if self.eval_text:
            return "eval_text"
        return "eval_file" if self.eval_file else self.train_flag

    def paths(self, flag: str) -> list[str]:
        return files.expand_globs(getattr(self, flag), flag)

    def check(self) -> None:
        super().check()
        for kind in ("input", "eval"):
            if getattr(self, f"{kind}_file") and getattr(self, f"{kind}_text"):
                raise UserError(f"Give --{kind}_file or --{kind}_text, but not both.")
        has_held_out = self.eval_flag != self.train_flag
        if (self.do_train or not has_held_out) and not getattr(self, self.train_flag):
            raise UserError("Give --input_file with records, or --input_text. See --help.")
        if self.do_train and self.eval_steps and not has_held_out:
            raise UserError(
                "--eval_steps follows the loss on held-out data. Give --eval_file or --eval_text."
            )
        for flag in self.train_flag, self.eval_flag:
            if not getattr(self, flag):
                continue
            for path in filter(os.path.isfile, self.paths(flag)):
                if flag.endswith("_text") and tfrecords.holds_records(path):
                    other = flag.replace("_text", "_file")
                    raise UserError(f"{path} holds records. Give it as --{other}.")


class PretrainingData:
    """The training and held-out rows that a run's settings name, masked as they ask.

    `widens` lets a record have more masks than it was written with room for.
    """

    def __init__(self, run: Run[DataSettings], widens: bool) -> None:
        self._run = run
        self._widens = widens
        self._settings = settings = run.settings
        is_electra = settings.objective == "electra"
        masks_afresh = bool(settings.dynamic_masking or settings.input_text or is_electra)
        for name in settings.given & {"dynamic_masking", "do_whole_word_mask", "masked_lm_prob"}:
            if settings.objective == "causal_lm":
                console.warn(f"--{name} has no effect with causal_lm, which masks nothing.")
            elif not masks_afresh and name != "dynamic_masking":
                console.warn(f"--{name} has no effect without --dynamic_masking.")

        self._masker = self._eval_masker = None
        if settings.do_train:
            flag = settings.train_flag
            self._train = self._rows(flag)
            run.metadata.train_data = self._train.description
            if masks_afresh:
                self._masker = self._new_masker(
                    flag, settings.masked_lm_prob, settings.do_whole_word_mask
                )
        if settings.needs_dev_data:
            flag = settings.eval_flag
            self._held_out = self._rows(flag)
            if is_electra or flag.endswith("_text"):
                self._eval_masker = self._new_masker(flag, _EVALUATION_SHARE, whole_words=False)
            if settings.do_train and flag.endswith("_file"):
                for _ in self.held_out():  # a faulty record should not wait until training is over
                    pass

    def _rows(self, flag: str) -> RecordRows | TextRows:
        run = self._run
        settings = self._settings
        paths = settings.paths(flag)
        length = settings.max_seq_length
        if flag.endswith("_file"):
            return RecordRows(paths, run, length, settings.max_predictions_per_seq)
        tokenizer = run.tokenizer
        stored = run.choice.require_tokens()
        rules = stored.tokens, stored.pipeline, tokenizer.style
        path = run.output.kept(
            f"{flag}-{digest(paths, rules, tokenizer.do_lower_case, settings.encoding)}.ids",
            lambda to: reading.write_token_stream(
                to, paths, tokenizer, settings.encoding, settings.allow_unknown_text
            ),
        )
        ids = reading.read_token_stream(path, tokenizer)
        return TextRows(ids, tokenizer, length, run.config.segment_count())

    def _new_masker(self, flag: str, share: float, whole_words: bool) -> Masker | None:
        settings = self._settings
        if settings.objective == "causal_lm":
            return None
        stored = self._run.choice.require_tokens("cls", "sep", "mask")
        is_electra = settings.objective == "electra"
        most = None  # as many as the records have room for
        if self._widens or is_electra or flag.endswith("_text"):
            most = max(math.ceil(share * settings.max_seq_length), 1)
        tokenizer = tokenization.from_stored(stored, None)
        return Masker(tokenizer, self._run.config.vocab_size, share, whole_words, most, is_electra)

    def held_out(self) -> Iterator[Arrays]:
        """The masks follow neither the seed nor the size of a batch, so that all runs compare."""
        batches = self._held_out.in_order(self._settings.eval_batch_size)
        rng = np.random.RandomState(0)
        for batch in itertools.islice(batches, self._settings.max_eval_steps):
            if self._eval_masker:
                draws = rng.random_sample((*batch["input_ids"].shape, 3)).astype(np.float32)
                batch = {k: np.asarray(v) for k, v in self._eval_masker(batch, draws).items()}
            yield batch

    def batches(self, first_step: int) -> Generator[dict[str, tf.Tensor]]:
        """This worker's rows of each global batch from `first_step` on."""
        size, seed = self._settings.train_batch_size, self._settings.random_seed
        own_rows = self._run.cluster.own_rows(size)
        batches = self._train.shuffled(size, own_rows, seed, first_step)
        first = next(batches)
        failures = []

        def numbered() -> Iterator[tuple[int, Arrays]]:
            try:
                yield from enumerate(itertools.chain([first], batches), first_step)
            except (UserError, OSError) as error:
                failures.append(error)  # tf.data would bury the message in a traceback

        @tf.autograph.experimental.do_not_convert
        def mask(step: tf.Tensor, batch: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            if self._masker is None:
                return batch
            # Drawn for the global batch, so that the number of workers does not change the masks.
            key = tf.stack([tf.constant(seed % 2**63, tf.int64), step])
            draws = tf.random.stateless_uniform([size, self._settings.max_seq_length, 3], key)
            return self._masker(batch, draws[own_rows])

        specs = {name: tf.TensorSpec(values.shape, values.dtype) for name, values in first.items()}
        signature = tf.TensorSpec((), tf.int64), specs
        dataset = tf.data.Dataset.from_generator(numbered, output_signature=signature)
        yield from dataset.map(mask).prefetch(_PREFETCHED_BATCHES)
        raise failures[0]

    def log_frequencies(self) -> np.ndarray:
        """Of each word, in a sample of the training data."""
        rows = min(self._train.count, _COUNTED_ROWS)
        batch = next(self._train.shuffled(rows, slice(None), self._settings.random_seed, 0))
        ids = restored_ids(batch).numpy()[batch["input_mask"] > 0]
        counts = np.bincount(ids, minlength=self._run.config.vocab_size) + 1
        return np.log(counts / counts.sum()).astype(np.float32)

    def warn_of_passes(self, steps: int) -> None:
        passes = steps * self._settings.train_batch_size / self._train.count
        if passes > _MANY_PASSES:
            console.warn(
                f"{steps:,} steps make {passes:,.0f} passes over the {self._train.description}, so "
                "the model may learn them by heart. Give more text, or fewer steps."
            )
