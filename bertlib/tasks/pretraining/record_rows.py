"""Pre-training records as checked batches, for training and for evaluation."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from bertlib.errors import UserError
from bertlib.features import record_features
from bertlib.features.record_features import PlacedRecord, floats, ints
from bertlib.inference.forward import Arrays
from bertlib.training import record_order
from bertlib.training.output_folder import OutputFolder


def features(max_seq_length: int, max_predictions: int) -> record_features.Features:
    return record_features.token_features(max_seq_length) | {
        "masked_lm_positions": ints(max_predictions),
        "masked_lm_ids": ints(max_predictions),
        "masked_lm_weights": floats(max_predictions),
        "next_sentence_labels": ints(1),
    }


class RecordRows:
    def __init__(
        self, paths: Sequence[str], folder: OutputFolder, max_seq_length: int, max_predictions: int
    ) -> None:
        self._paths, self._folder, config = paths, folder, folder.choice.config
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
    def _sources(self) -> list[record_order.RecordFile]:
        """Only training needs the files counted."""
        record_order.warn_of_missing_shards(self._paths)
        counts = record_order.RecordCounts(self._folder.name, self._settings)
        sources = counts.count(self._paths, self._parse)
        if not any(source.records for source in sources):
            raise record_order.no_records(self._paths)
        if self._folder.is_chief:
            counts.save()
        return sources

    @property
    def count(self) -> int:
        return sum(source.records for source in self._sources)

    @property
    def description(self) -> str:
        return f"{self.count} records in {len(self._paths)} file(s)"

    def shuffled(self, size: int, own_rows: slice, seed: int, first_step: int) -> Iterator[Arrays]:
        records = record_order.shuffled(self._sources, seed, first_step * size)
        while True:
            yield self._parse(list(itertools.islice(records, size))[own_rows])

    def in_order(self, size: int) -> Iterator[Arrays]:
        records = record_order.in_file_order(self._paths)
        while True:
            yield self._parse(list(itertools.islice(records, size)))

    def _parse(self, records: Sequence[PlacedRecord]) -> Arrays:
        """Refuses any record that the model could not read rightly."""
        batch = record_features.parse(records, self._features)
        for name, (limit, meaning) in self._ranges.items():
            record_features.check_range(records, name, batch[name], limit, meaning)
            batch[name] = batch[name].astype(np.int32)
        is_token = np.take_along_axis(batch["input_mask"], batch["masked_lm_positions"], axis=1)
        if (is_misplaced := ((batch["masked_lm_weights"] != 0) > is_token).any(axis=1)).any():
            row = int(is_misplaced.argmax())
            raise UserError(
                f"{record_features.place_of(records[row])}: a masked position lies in the "
                "padding. Make the records again."
            )
        return batch
