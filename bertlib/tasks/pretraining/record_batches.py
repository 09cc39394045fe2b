"""Pre-training records as checked batches, for training and for evaluation."""

import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np

from bertlib.corpus.masking import Masker
from bertlib.errors import UserError
from bertlib.features import record_features
from bertlib.features.record_features import PlacedRecord, floats, ints
from bertlib.frameworks import tf
from bertlib.training import record_order
from bertlib.training.record_order import RecordFile

_PREFETCHED_BATCHES = 2


def features(max_seq_length: int, max_predictions: int) -> record_features.Features:
    return record_features.token_features(max_seq_length) | {
        "masked_lm_positions": ints(max_predictions),
        "masked_lm_ids": ints(max_predictions),
        "masked_lm_weights": floats(max_predictions),
        "next_sentence_labels": ints(1),
    }


class BatchParser:
    """Turns records into a batch, and refuses any that the model could not read rightly."""

    def __init__(self, config: Any, max_seq_length: int, max_predictions: int) -> None:
        self.features = features(max_seq_length, max_predictions)
        self.max_seq_length = max_seq_length
        self.settings = (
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

    def __call__(self, records: Sequence[PlacedRecord]) -> dict[str, np.ndarray]:
        batch = record_features.parse(records, self.features)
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


def evaluation_batches(
    paths: Sequence[str], parser: BatchParser, batch_size: int, count: int
) -> Iterator[dict[str, np.ndarray]]:
    records = record_order.in_file_order(paths)
    for _ in range(count):
        yield parser(list(itertools.islice(records, batch_size)))


def training_batches(
    sources: Sequence[RecordFile],
    parser: BatchParser,
    batch_size: int,
    own_rows: slice,
    seed: int,
    masker: Masker | None,
    first_step: int,
) -> Generator[dict[str, tf.Tensor], None, None]:
    """This worker's rows of each global batch from `first_step` on."""
    failures: list[Exception] = []

    def parsed() -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        records = record_order.shuffled(sources, seed, first_step * batch_size)
        try:
            for step in itertools.count(first_step):
                yield step, parser(list(itertools.islice(records, batch_size))[own_rows])
        except (UserError, OSError) as error:
            failures.append(error)  # tf.data would bury the message in a traceback

    def mask(step: tf.Tensor, batch: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        if masker is None:
            return batch
        # Drawn for the global batch, so that the number of workers does not change the masks.
        key = tf.stack([tf.constant(seed % 2**63, tf.int64), step])
        draws = tf.random.stateless_uniform([batch_size, parser.max_seq_length, 3], key)
        return masker(batch, draws[own_rows])

    rows = own_rows.stop - own_rows.start
    specs = {
        name: tf.TensorSpec((rows, *f.shape), tf.int32 if f.dtype.is_integer else tf.float32)
        for name, f in parser.features.items()
    }
    dataset = tf.data.Dataset.from_generator(
        parsed, output_signature=(tf.TensorSpec((), tf.int64), specs)
    )
    yield from dataset.map(tf.autograph.experimental.do_not_convert(mask)).prefetch(
        _PREFETCHED_BATCHES
    )
    raise failures[0]
