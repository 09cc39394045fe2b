"""From pre-training's records or raw text to masked batches, for training and for evaluation."""

import itertools
import math
import os
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from bertlib import console
from bertlib.cli.settings import EncodingSettings, setting
from bertlib.corpus import token_stream
from bertlib.corpus.masking import Masker, restored_ids
from bertlib.errors import UserError
from bertlib.frameworks import tf
from bertlib.inference.forward import Arrays
from bertlib.io import files, tfrecords
from bertlib.tasks.pretraining.record_rows import RecordRows
from bertlib.tasks.pretraining.text_rows import TextRows
from bertlib.training import kept_files
from bertlib.training.output_folder import OutputFolder
from bertlib.training.settings import TrainingSettings, steps_setting

OBJECTIVES = ["mlm_nsp", "mlm", "causal_lm", "electra"]

_EVALUATION_SHARE = 0.15
_PREFETCHED_BATCHES = 2
_COUNTED_ROWS = 8192
_MANY_PASSES = 20


class DataSettings(TrainingSettings, EncodingSettings):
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
    masked_lm_prob: float = setting(0.15, "When masking afresh, the share to mask.", most=1)

    @property
    def reads_text(self) -> bool:
        return bool(self.input_text or self.eval_text)

    @property
    def train_flag(self) -> str:
        return "input_text" if self.input_text else "input_file"

    @property
    def eval_flag(self) -> str:
        return "eval_text" if self.eval_text else "eval_file" if self.eval_file else self.train_flag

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
        for flag in filter(self.values().get, (self.train_flag, self.eval_flag)):
            for path in self.paths(flag):
                if (
                    flag.endswith("_text")
                    and os.path.isfile(path)
                    and tfrecords.holds_records(path)
                ):
                    other = flag.replace("_text", "_file")
                    raise UserError(f"{path} holds records. Give it as --{other}.")


class PretrainingData:
    def __init__(
        self, settings: DataSettings, folder: OutputFolder, wordpiece_class: Any, widens: bool
    ) -> None:
        """`widens` lets a record have more masks than it was written with room for."""
        self._settings, self._folder, choice = settings, folder, folder.choice
        is_electra, is_causal = (settings.objective == name for name in ("electra", "causal_lm"))
        masks_afresh = bool(settings.dynamic_masking or settings.input_text or is_electra)
        for name in settings.given & {"dynamic_masking", "do_whole_word_mask", "masked_lm_prob"}:
            if is_causal:
                console.warn(f"--{name} has no effect with causal_lm, which masks nothing.")
            elif not masks_afresh and name != "dynamic_masking":
                console.warn(f"--{name} has no effect without --dynamic_masking.")
        tokenizer: Any = folder.tokenizer(wordpiece_class) if settings.reads_text else None

        def masker(flag: str, share: float, whole_words: bool) -> Masker | None:
            if is_causal:
                return None
            own = choice.require_tokens("cls", "sep", "mask").build(wordpiece_class, None)
            is_free = widens or is_electra or flag.endswith("_text")
            most = max(math.ceil(share * settings.max_seq_length), 1) if is_free else None
            return Masker(own, choice.config.vocab_size, share, whole_words, most, is_electra)

        def rows(flag: str) -> RecordRows | TextRows:
            paths, length = settings.paths(flag), settings.max_seq_length
            if flag.endswith("_file"):
                return RecordRows(paths, folder, length, settings.max_predictions_per_seq)
            rules = tokenizer.stored.tokens, tokenizer.stored.pipeline, tokenizer.style
            digest = kept_files.digest(paths, rules, tokenizer.do_lower_case, settings.encoding)
            write: Callable = lambda to: token_stream.write(to, paths, tokenizer, settings.encoding)  # noqa: E731
            ids = token_stream.read(
                kept_files.kept(folder, f"{flag}-{digest}.ids", write), tokenizer
            )
            return TextRows(ids, tokenizer, length, choice.config.segment_count())

        self._masker = self._eval_masker = None
        if settings.do_train:
            self._train = rows(flag := settings.train_flag)
            folder.metadata.train_data = self._train.description
            if masks_afresh:
                self._masker = masker(flag, settings.masked_lm_prob, settings.do_whole_word_mask)
        if settings.needs_dev_data:
            self._held_out = rows(flag := settings.eval_flag)
            if is_electra or flag.endswith("_text"):
                self._eval_masker = masker(flag, _EVALUATION_SHARE, False)
            # A fault in the held-out records should not wait until training is over.
            for _ in self.held_out() if settings.do_train and flag.endswith("_file") else ():
                pass

    def held_out(self) -> Iterator[Arrays]:
        """The masks follow neither the seed nor the size of a batch, so that all runs compare."""
        batches, rng = (
            self._held_out.in_order(self._settings.eval_batch_size),
            np.random.RandomState(0),
        )
        for batch in itertools.islice(batches, self._settings.max_eval_steps):
            if self._eval_masker:
                draws = rng.random_sample((*batch["input_ids"].shape, 3)).astype(np.float32)
                batch = {k: np.asarray(v) for k, v in self._eval_masker(batch, draws).items()}
            yield batch

    def batches(self, own_rows: slice, first_step: int) -> Generator[dict[str, tf.Tensor]]:
        """This worker's rows of each global batch from `first_step` on."""
        size, seed = self._settings.train_batch_size, self._settings.random_seed
        batches = self._train.shuffled(size, own_rows, seed, first_step)
        first, failures = next(batches), []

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
        counts = np.bincount(ids, minlength=self._folder.choice.config.vocab_size) + 1
        return np.log(counts / counts.sum()).astype(np.float32)

    def warn_of_passes(self, steps: int) -> None:
        if (passes := steps * self._settings.train_batch_size / self._train.count) > _MANY_PASSES:
            console.warn(
                f"{steps:,} steps make {passes:,.0f} passes over the {self._train.description}, so "
                "the model may learn them by heart. Give more text, or fewer steps."
            )
