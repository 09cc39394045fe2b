"""Pre-training records: their format, their order, the memory they take, and a summary."""

import contextlib
import dataclasses
import itertools
import os
import pathlib
import random
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from bertlib import console
from bertlib.corpus import reading
from bertlib.corpus.reading import Document
from bertlib.data import files, tfrecords
from bertlib.data.table import counted
from bertlib.errors import UserError
from bertlib.tokenizer.interface import Tokenizer

SHUFFLE_BUFFER_BYTES = 32 << 20
_BATCH_SIZE = 256

_BYTES_PER_TOKEN = 5  # of English text; most other languages give more tokens
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SAMPLE_SIZE = 1 << 16

_HIGH_UNKNOWN_SHARE = 0.02
_HIGH_OVERLONG_SHARE = 0.3


class Instance(Protocol):
    """What a record is made from, as create_pretraining_data.TrainingInstance has it."""

    tokens: list[str]
    segment_ids: list[int]
    masked_lm_positions: list[int]
    masked_lm_labels: list[str]
    is_random_next: bool


def serialize(
    instances: Iterable[Instance | bytes], tokenizer: Tokenizer, length: int, predictions: int
) -> Iterator[bytes]:
    """A record for each instance, padded to `length` tokens and so many `predictions`.

    Where records are given in place of instances, they pass through.
    """
    pad_id = getattr(tokenizer, "pad_id", 0)  # a program's own tokenizer may have only `vocab`
    remaining: Iterator[Any] = iter(instances)
    while batch := list(itertools.islice(remaining, _BATCH_SIZE)):
        if isinstance(batch[0], bytes):
            yield from batch
            continue
        is_token = _is_filled(batch, "tokens", length, "max_seq_length")
        is_masked = _is_filled(batch, "masked_lm_labels", predictions, "max_predictions_per_seq")
        input_ids = _padded(batch, "tokens", is_token, tokenizer.vocab)
        yield from tfrecords.encode_examples(
            {
                "input_ids": np.where(is_token, input_ids, pad_id),
                "input_mask": is_token,
                "segment_ids": _padded(batch, "segment_ids", is_token),
                "masked_lm_positions": _padded(batch, "masked_lm_positions", is_masked),
                "masked_lm_ids": _padded(batch, "masked_lm_labels", is_masked, tokenizer.vocab),
                "masked_lm_weights": is_masked.astype(np.float32),
                "next_sentence_labels": np.array([instance.is_random_next for instance in batch]),
            }
        )


def _is_filled(batch: list[Instance], field: str, width: int, limit_name: str) -> np.ndarray:
    """[instances, width]: true where the field has a value, and false at its padding."""
    lengths = np.array([len(getattr(instance, field)) for instance in batch])
    if lengths.max() > width:
        raise UserError(f"An instance needs a {limit_name} of {lengths.max()}, but it is {width}.")
    return np.arange(width) < lengths[:, None]


def _padded(
    batch: list[Instance], field: str, is_filled: np.ndarray, vocab: Mapping[str, int] | None = None
) -> np.ndarray:
    """The field's values with zeros after them. With a `vocab`, they are tokens to look up."""
    values = itertools.chain.from_iterable(getattr(instance, field) for instance in batch)
    table = np.zeros(is_filled.shape, np.int32)
    table[is_filled] = np.fromiter(map(vocab.__getitem__, values) if vocab else values, np.int32)
    return table


def shuffled(records: Iterator[bytes], rng: random.Random, scratch: str) -> Iterator[bytes]:
    """Shuffles each bufferful into a pile on disk, then mixes equal shares of all piles."""
    buffer = next(reading.in_batches(records, SHUFFLE_BUFFER_BYTES, len), [])
    rng.shuffle(buffer)
    if (following := next(records, None)) is None:
        yield from buffer
        return
    buffers = reading.in_batches(itertools.chain([following], records), SHUFFLE_BUFFER_BYTES, len)
    offsets = [0]  # of each pile's next record
    counts = []  # of the records left in each pile
    with tfrecords.writer(scratch) as file:
        while buffer:
            counts.append(len(buffer))
            pile_size = sum(file.write(tfrecords.frame(record)) for record in buffer)
            offsets.append(offsets[-1] + pile_size)
            buffer.clear()  # before the next one is filled
            buffer = next(buffers, [])
            rng.shuffle(buffer)
    with tfrecords.Reader(scratch) as reader:
        for rounds_left in range(len(counts), 0, -1):
            for pile, count in enumerate(counts):
                share = (count + rng.randrange(rounds_left)) // rounds_left
                reader.jump(offsets[pile], 0)
                buffer += itertools.islice(reader, share)
                offsets[pile] = reader.offset
                counts[pile] = count - share
            rng.shuffle(buffer)
            yield from buffer
            buffer.clear()
    files.remove(scratch)


def require_writable(paths: Iterable[str]) -> None:
    """Finds a bad output path before the long work. A pipe is left unopened."""
    for path in paths:
        if files.is_dir(path):
            raise UserError(f"{path} is a folder. Give the path of a file to write.")
        if not files.exists(path):
            probe = files.temporary_name(path)
            files.write_text(probe, "")
            files.remove(probe)


def write_round_robin(
    records: Iterable[bytes], paths: Sequence[files.Path], compress: bool
) -> None:
    """Deals the records to the files in turn."""
    if isinstance(paths, str) or not paths:
        raise UserError(f"Expected a list of output files, but got {paths!r}.")
    with contextlib.ExitStack() as stack:
        writers = [
            stack.enter_context(tfrecords.writer(path, compress, follow_link=True))
            for path in paths
        ]
        for record, writer in zip(records, itertools.cycle(writers)):
            writer.write(tfrecords.frame(record))


def usable_memory() -> int:
    """Bytes: the least of the machine's memory, a container's limit and `ulimit -v`."""
    if sys.platform == "win32":
        return 16 << 30  # a guess, since the standard library cannot ask
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(pathlib.Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)


def text_bytes(path: str) -> int:
    """A file's size. For gzip, its size unpacked, judged by how its start unpacks."""
    size, _ = files.size_and_time(path)
    if not size:  # perhaps a pipe, which must not be read twice
        return 0
    with files.open_to_read(path) as file:
        packed = file.read(_SAMPLE_SIZE)
    if packed.startswith(b"\x1f\x8b"):
        with contextlib.suppress(zlib.error):  # the reader of the text names the damage
            unpacker = zlib.decompressobj(wbits=31)
            unpacked = unpacker.decompress(packed)
            return size * len(unpacked) // (len(packed) - len(unpacker.unused_data))
    return size


def estimate_tokens(paths: Sequence[str]) -> int:
    """About how many tokens the files hold, by their sizes alone."""
    return sum(map(text_bytes, paths)) // _BYTES_PER_TOKEN


def require_room(tokens: int, documents: int, max_seq_length: int, dupe_factor: int) -> None:
    """Refuses a corpus whose tokens and serialized records cannot all be held at once."""
    instances = dupe_factor * max(1.15 * tokens / max_seq_length, documents)
    needed = 12 * tokens + instances * (5 * max_seq_length + 300)
    if needed > 0.8 * (memory := usable_memory()):
        shards = max(8, round(needed / 200e6))
        raise UserError(
            f"This corpus is too large for memory: its records would take about "
            f"{needed / 1e9:,.1f} GB with --dupe_factor={dupe_factor}, of {memory / 1e9:,.1f} GB "
            f"in all. Add --num_shards={shards}, which streams a corpus of any size."
        )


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
        """Counts the documents' tokens, and those that show a fault of the corpus."""
        for document in documents:
            lengths = list(map(len, document.sentences))
            self.text_tokens += sum(lengths)
            self.unknown_tokens += sum(sentence.count(unk) for sentence in document.sentences)
            self.overlong_tokens += sum(length for length in lengths if length > max_seq_length)
            self.lone_tokens += lengths[0] if len(lengths) == 1 else 0

    def count_instances(
        self, instances: Iterable[Instance], max_seq_length: int
    ) -> Iterator[Instance]:
        """Counts the instances as they pass through."""
        for instance in instances:
            self.instances += 1
            self.positions += max_seq_length
            self.filled_positions += len(instance.tokens)
            yield instance

    def report(self, destination: str, split_sentences: bool) -> None:
        """Prints the counts, and warns of what they show to be wrong."""
        unknown = self.unknown_tokens / self.text_tokens
        console.say(
            f"{destination}: {counted(self.instances, 'instance')} from "
            f"{counted(self.documents, 'document')}. Padding is "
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
        remedy = "Put one sentence on each line."
        if not split_sentences:
            remedy += " If the lines are paragraphs, add --split_sentences."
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
