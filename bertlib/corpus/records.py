"""Pre-training instances as records in the original's format, and a summary of them."""

import contextlib
import dataclasses
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bertlib import console
from bertlib.corpus import reading
from bertlib.corpus.reading import Document
from bertlib.data import files, tfrecords
from bertlib.data.tfrecords import encode_examples
from bertlib.errors import UserError

SHUFFLE_BUFFER_BYTES = 32 << 20
_BATCH_SIZE = 256


def serialize(
    instances: Iterable[Any],
    vocab: Mapping[str, int],
    length: int,
    predictions: int,
    pad_id: int = 0,
) -> Iterator[bytes]:
    """A record for each TrainingInstance, padded to `length` tokens and so many `predictions`."""
    instances = iter(instances)
    while batch := list(itertools.islice(instances, _BATCH_SIZE)):
        is_token = _padding_mask(batch, "tokens", length, "max_seq_length")
        is_masked = _padding_mask(batch, "masked_lm_labels", predictions, "max_predictions_per_seq")
        yield from encode_examples(
            {
                "input_ids": _padded(batch, "tokens", is_token, vocab) + ~is_token * pad_id,
                "input_mask": is_token,
                "segment_ids": _padded(batch, "segment_ids", is_token),
                "masked_lm_positions": _padded(batch, "masked_lm_positions", is_masked),
                "masked_lm_ids": _padded(batch, "masked_lm_labels", is_masked, vocab),
                "masked_lm_weights": is_masked.astype(np.float32),
                "next_sentence_labels": np.array([instance.is_random_next for instance in batch]),
            }
        )


def _padding_mask(batch: list[Any], field: str, width: int, limit_name: str) -> np.ndarray:
    lengths = np.array([len(getattr(instance, field)) for instance in batch])
    if lengths.max() > width:
        raise UserError(f"An instance needs a {limit_name} of {lengths.max()}, but it is {width}.")
    return np.arange(width) < lengths[:, None]


def _padded(
    batch: list[Any], field: str, mask: np.ndarray, vocab: Mapping[str, int] | None = None
) -> np.ndarray:
    values = itertools.chain.from_iterable(getattr(instance, field) for instance in batch)
    table = np.zeros(mask.shape, np.int32)
    table[mask] = np.fromiter(map(vocab.__getitem__, values) if vocab else values, np.int32)
    return table


def shuffled(records: Iterator[bytes], rng: random.Random, scratch: str) -> Iterator[bytes]:
    """Shuffles each bufferful into a pile on disk, then mixes equal shares of all piles."""
    buffer = next(reading.in_batches(records, SHUFFLE_BUFFER_BYTES, len), [])
    rng.shuffle(buffer)
    if (following := next(records, None)) is None:
        yield from buffer
        return
    buffers = reading.in_batches(itertools.chain([following], records), SHUFFLE_BUFFER_BYTES, len)
    offsets, counts = [0], []
    with tfrecords.writer(scratch) as file:
        while buffer:
            counts.append(len(buffer))
            offsets.append(offsets[-1] + sum(map(file.write, map(tfrecords.frame, buffer))))
            buffer.clear()
            rng.shuffle(buffer := next(buffers, []))
    with tfrecords.Reader(scratch) as reader:
        for rounds_left in range(len(counts), 0, -1):
            for pile, count in enumerate(counts):
                share = (count + rng.randrange(rounds_left)) // rounds_left
                reader.jump(offsets[pile], 0)
                buffer += itertools.islice(reader, share)
                offsets[pile], counts[pile] = reader.offset, count - share
            rng.shuffle(buffer)
            yield from buffer
            buffer.clear()
    files.remove(scratch)


def write_round_robin(
    records: Iterable[bytes], paths: Sequence[files.Path], compress: bool
) -> None:
    """The files are opened first, so a bad path shows at once."""
    if isinstance(paths, str) or not paths:
        raise UserError(f"Expected a list of output files, but got {paths!r}.")
    with contextlib.ExitStack() as stack:
        writers = [
            stack.enter_context(tfrecords.writer(path, compress, follow_link=True))
            for path in paths
        ]
        for record, writer in zip(records, itertools.cycle(writers)):
            writer.write(tfrecords.frame(record))


# The closing summary of create_pretraining_data.py, and what it shows to be wrong.


_HIGH_UNKNOWN_SHARE = 0.02
_HIGH_OVERLONG_SHARE = 0.3


@dataclasses.dataclass
class Summary:
    """Counts that add up over shards. Shards may share text, so only ratios of the text hold."""

    documents: int = 0
    instances: int = 0
    positions: int = 0
    filled_positions: int = 0
    text_tokens: int = 0
    unknown_tokens: int = 0
    overlong_tokens: int = 0  # in sentences that no instance can hold
    lone_tokens: int = 0  # in documents of one sentence

    def __add__(self, other: "Summary") -> "Summary":
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Summary(*map(sum, pairs))

    def count_text(self, documents: Iterable[Document], max_seq_length: int, unk: str) -> None:
        for document in documents:
            lengths = list(map(len, document.sentences))
            self.text_tokens += sum(lengths)
            self.unknown_tokens += sum(sentence.count(unk) for sentence in document.sentences)
            self.overlong_tokens += sum(length for length in lengths if length > max_seq_length)
            self.lone_tokens += lengths[0] if len(lengths) == 1 else 0

    def count_instances(self, instances: Iterable[Any], max_seq_length: int) -> Iterator[Any]:
        """Counts the instances as they pass through."""
        for instance in instances:
            self.instances += 1
            self.positions += max_seq_length
            self.filled_positions += len(instance.tokens)
            yield instance

    def report(self, destination: str, split_sentences: bool) -> None:
        unknown = self.unknown_tokens / self.text_tokens
        console.say(
            f"{destination}: {_counted(self.instances, 'instance')} from "
            f"{_counted(self.documents, 'document')}. Padding is "
            f"{1 - self.filled_positions / self.positions:.1%} of the positions, and [UNK] is "
            f"{unknown:.2%} of the text's tokens."
        )
        if unknown > _HIGH_UNKNOWN_SHARE:
            console.warn(
                f"{unknown:.0%} of the tokens are [UNK], so the vocabulary fits this corpus badly. "
                "Check --vocab_file, --do_lower_case and --encoding, or make a vocabulary with "
                "build_vocab.py."
            )
        if self.documents == 1:
            console.warn(
                "The corpus is one document, so every 'random' next sentence comes from that "
                "document too. Put a blank line between documents, also at the end of each file."
            )
        remedy = "Put one sentence on each line" + (
            "." if split_sentences else ", or add --split_sentences if the lines are paragraphs."
        )
        if (overlong := self.overlong_tokens / self.text_tokens) > _HIGH_OVERLONG_SHARE:
            console.warn(
                f"{overlong:.0%} of the text is in sentences longer than --max_seq_length, which "
                f"are cut to fit. {remedy} If the sentences are this long, raise the length."
            )
        elif (lone := self.lone_tokens / self.text_tokens) > 0.5:
            console.warn(
                f"{lone:.0%} of the text is in documents of one sentence, which has no true next "
                f"sentence. Leave blank lines only between documents. {remedy}"
            )


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
