"""Turns plain text into TFRecords of masked sentence pairs for run_pretraining.py.

The text has a sentence a line, and a blank line between documents. By default the records are
those of the original, in its order. With --num_shards a corpus of any size is streamed instead.
"""

import collections
import dataclasses
import functools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import tokenization
from bertlib import command, console
from bertlib.corpus import reading, records, shards
from bertlib.corpus.reading import Document, Sentences
from bertlib.corpus.records import Summary
from bertlib.data import files, output_files
from bertlib.errors import UserError
from bertlib.models import finding, stored_model
from bertlib.settings import EncodingSettings, require, setting
from bertlib.tokenizer import splitters, vocabulary
from bertlib.tokenizer.interface import Tokenizer, adapt
from bertlib.tokenizer.reading import read_tokenizer

if TYPE_CHECKING:
    from bertlib.frameworks import tf

_BERT = adapt(None)  # BERT's special tokens and pair template, where no tokenizer is given


class Settings(EncodingSettings):
    """The script's flags: first the original's, and then those for large corpora."""

    input_file: str | None = setting(
        None, "The corpus, plain or gzip: files or globs, with commas between."
    )
    output_file: str | None = setting(
        None, "Files to fill in turn, with commas between; or the shards' name."
    )
    vocab_file: str | None = setting(None, "The vocabulary, or a model's folder or hub name.")
    init_checkpoint: str | None = setting(None, "The model whose vocabulary and casing to use.")
    do_lower_case: bool | None = setting(
        None, "Drop capitals and accents. By default, as the vocabulary does."
    )
    do_whole_word_mask: bool = setting(False, "Mask all pieces of a word or none.")
    max_seq_length: int = setting(128, "Tokens in a record, padding included.", least=5)
    max_predictions_per_seq: int = setting(20, "The most masked tokens in a record.")
    random_seed: int = setting(12345, "Decides every draw.", least=-math.inf)
    dupe_factor: int = setting(10, "Passes over the corpus, each with new draws.")
    masked_lm_prob: float = setting(0.15, "The share of tokens to mask.", most=1)
    short_seq_prob: float = setting(0.1, "How often a document gives shorter records.", most=1)

    word_splitter: str | None = setting(
        None,
        "Finds the words of Japanese (mecab) or Chinese (jieba). By default, the vocabulary's.",
        choices=splitters.CHOICES,
    )
    split_sentences: bool = setting(False, "Read each line as a paragraph, and find its sentences.")
    gzip_output: bool | None = setting(None, "Compress the records. By default, for a .gz name.")
    num_shards: int | None = setting(None, "Stream into this many OUTPUT-i-of-N files.")
    num_workers: int | None = setting(None, "Processes that write shards. By default, one a core.")
    use_beam: bool = setting(False, "Write the shards on Apache Beam.")
    beam_options: str = setting("", "Beam's pipeline options, in quotes: '--runner=NAME ...'.")


@dataclasses.dataclass
class TrainingInstance:
    """[CLS] A [SEP] B [SEP] after masking. The labels are the tokens that were masked."""

    tokens: list[str]
    segment_ids: list[int]
    masked_lm_positions: list[int]
    masked_lm_labels: list[str]
    is_random_next: bool


def write_instance_to_example_files(
    instances: Iterable[TrainingInstance | bytes],
    tokenizer: Tokenizer,
    max_seq_length: int,
    max_predictions_per_seq: int,
    output_files: Sequence[files.Path],
    compress: bool = False,
) -> None:
    """Pads each instance and deals them to the files in turn. Finished records stay as they are."""
    serialized = records.serialize(instances, tokenizer, max_seq_length, max_predictions_per_seq)
    records.write_round_robin(serialized, output_files, compress)


def create_int_feature(values: Iterable[int]) -> "tf.train.Feature":
    """For programs that write their own records. `records.serialize` needs no TensorFlow."""
    from bertlib.frameworks import tf

    return tf.train.Feature(int64_list={"value": list(values)})


def create_float_feature(values: Iterable[float]) -> "tf.train.Feature":
    """As `create_int_feature`, for floats."""
    from bertlib.frameworks import tf

    return tf.train.Feature(float_list={"value": list(values)})


def create_training_instances(
    input_files: Sequence[files.Path],
    tokenizer: Tokenizer,
    max_seq_length: int,
    dupe_factor: int,
    short_seq_prob: float,
    masked_lm_prob: float,
    max_predictions_per_seq: int,
    rng: random.Random,
    do_whole_word_mask: bool = False,
    *,
    encoding: str | None = None,
    split_sentences: bool = False,
    summary: Summary | None = None,
    as_records: bool = False,
) -> list[Any]:
    """Reads a corpus, and gives the TrainingInstances of `dupe_factor` passes over it, shuffled.

    `rng` makes every draw, in the original's order, so an equal seed gives equal instances. With
    `as_records` they come serialized, in a third of the memory. `summary` counts what was made.
    """
    summary = summary or Summary()
    own_tokenizer = adapt(tokenizer)
    documents = reading.read_documents(input_files, own_tokenizer, encoding, split_sentences)
    summary.documents = len(documents)
    summary.count_text(documents, max_seq_length, own_tokenizer.special.unk)
    records.require_room(summary.text_tokens, len(documents), max_seq_length, dupe_factor)

    rng.shuffle(documents)
    all_documents = [document.sentences for document in documents]
    vocab_words = own_tokenizer.random_tokens()
    instances = (
        instance
        for _ in range(dupe_factor)
        for document_index in range(len(all_documents))
        for instance in create_instances_from_document(
            all_documents,
            document_index,
            max_seq_length,
            short_seq_prob,
            masked_lm_prob,
            max_predictions_per_seq,
            vocab_words,
            rng,
            do_whole_word_mask,
            own_tokenizer,
        )
    )
    counted = summary.count_instances(instances, max_seq_length)
    serialized = records.serialize(counted, tokenizer, max_seq_length, max_predictions_per_seq)
    kept = list(serialized if as_records else counted)
    rng.shuffle(kept)
    return kept


def create_instances_from_document(
    all_documents: Sequence[Sentences],
    document_index: int,
    max_seq_length: int,
    short_seq_prob: float,
    masked_lm_prob: float,
    max_predictions_per_seq: int,
    vocab_words: Sequence[str],
    rng: random.Random,
    do_whole_word_mask: bool = False,
    tokenizer: Tokenizer = _BERT,
    document_numbers: Sequence[int] | None = None,
) -> list[TrainingInstance]:
    """Walks through one document, pairing each A with the text after it or with a random B.

    Where long documents were cut into parts, `document_numbers` are equal for the parts of one.
    """
    document, style = all_documents[document_index], tokenizer.style
    numbers = document_numbers or range(len(all_documents))
    max_num_tokens = max_seq_length - tokenizer.special_count(is_pair=True)
    target_length = max_num_tokens
    if rng.random() < short_seq_prob:
        target_length = rng.randint(2, max_num_tokens)

    instances = []
    start = 0
    while start < len(document):
        chunk = _sentences_up_to(target_length, document, start)
        sentences_in_a = rng.randint(1, len(chunk) - 1) if len(chunk) > 1 else 1
        tokens_a = _joined(chunk[:sentences_in_a])

        is_random_next = len(chunk) == 1 or rng.random() < 0.5
        if is_random_next:
            other = all_documents[_another_document(numbers, document_index, rng)]
            other_start = rng.randint(0, len(other) - 1)
            tokens_b = _joined(_sentences_up_to(target_length - len(tokens_a), other, other_start))
            start += sentences_in_a  # the rest of the chunk opens the next one
        else:
            tokens_b = _joined(chunk[sentences_in_a:])
            start += len(chunk)
        truncate_seq_pair(tokens_a, tokens_b, max_num_tokens, rng)

        first = [style.special.cls, *tokens_a] + [style.special.sep] * style.separators
        second = [*tokens_b, style.special.sep]
        second_segment = 1 if style.has_segments else 0
        segment_ids = [0] * len(first) + [second_segment] * len(second)
        tokens, positions, labels = create_masked_lm_predictions(
            first + second,
            masked_lm_prob,
            max_predictions_per_seq,
            vocab_words,
            rng,
            do_whole_word_mask,
            tokenizer,
        )
        instances.append(TrainingInstance(tokens, segment_ids, positions, labels, is_random_next))
    return instances


def _sentences_up_to(target: int, sentences: Sentences, start: int) -> Sentences:
    """At least one sentence, and more until they hold `target` tokens or the document ends."""
    end, length = start + 1, len(sentences[start])
    while length < target and end < len(sentences):
        length += len(sentences[end])
        end += 1
    return sentences[start:end]


def _joined(sentences: Sentences) -> list[str]:
    tokens = []
    for sentence in sentences:
        tokens += sentence
    return tokens


def _another_document(numbers: Sequence[int], own: int, rng: random.Random) -> int:
    """After ten draws of the same document, that one has to do."""
    for _ in range(10):
        other = rng.randint(0, len(numbers) - 1)
        if numbers[other] != numbers[own]:
            break
    return other


class MaskedLmInstance(NamedTuple):
    """A position to predict, and the token that was there."""

    index: int  # type: ignore[assignment]
    label: str


def create_masked_lm_predictions(
    tokens: Sequence[str],
    masked_lm_prob: float,
    max_predictions_per_seq: int,
    vocab_words: Sequence[str],
    rng: random.Random,
    do_whole_word_mask: bool = False,
    tokenizer: Tokenizer = _BERT,
) -> tuple[list[str], list[int], list[str]]:
    """Chooses the positions to predict. Of those, 80% are masked, 10% replaced and 10% kept.

    Gives the tokens after that, the positions in ascending order, and the tokens that were there.
    """
    # A candidate is a first position, and under whole-word masking its word's later pieces too.
    unmasked = tokenizer.unmasked_tokens()
    candidates = [at for at, token in enumerate(tokens) if token not in unmasked]
    later_pieces: dict[int, list[int]] = {}
    if do_whole_word_mask:
        continues_word = tokenizer.continuations(list(tokens))
        pieces = candidates
        candidates = pieces[:1]
        for position in pieces[1:]:
            if continues_word[position]:
                later_pieces.setdefault(candidates[-1], []).append(position)
            else:
                candidates.append(position)
    rng.shuffle(candidates)

    quota = min(max(round(len(tokens) * masked_lm_prob), 1), max_predictions_per_seq)
    chosen: list[int] = []
    for first in candidates:
        if len(chosen) == quota:
            break
        word = (first, *later_pieces.get(first, ()))
        if len(chosen) + len(word) <= quota:
            chosen += word

    masked = list(tokens)
    for position in chosen:
        if rng.random() < 0.8:
            masked[position] = tokenizer.special.mask
        elif rng.random() >= 0.5:  # the other half of the rest stays as it is
            masked[position] = vocab_words[rng.randint(0, len(vocab_words) - 1)]
    chosen.sort()
    return masked, chosen, [tokens[position] for position in chosen]


def truncate_seq_pair(
    tokens_a: list[str], tokens_b: list[str], max_num_tokens: int, rng: random.Random
) -> None:
    """Shortens the longer list in place until both fit, from its front or its back at random."""
    # The cuts are only counted, since deleting from the front of a long list is slow.
    starts = [0, 0]
    lengths = [len(tokens_a), len(tokens_b)]
    for _ in range(sum(lengths) - max_num_tokens):
        longer = 0 if lengths[0] > lengths[1] else 1
        lengths[longer] -= 1
        if rng.random() < 0.5:
            starts[longer] += 1
    tokens_a[:] = tokens_a[starts[0] : starts[0] + lengths[0]]
    tokens_b[:] = tokens_b[starts[1] : starts[1] + lengths[1]]


def _create_data(settings: Settings) -> None:
    input_file, output_file = require(settings, "input_file", "output_file")
    outputs = [path for path in output_file.split(",") if path]
    _check_flags(settings, outputs)
    inputs = files.expand_globs(input_file, "input_file")
    model = _find_model(settings)
    model_files = [
        model.require_vocab(),
        settings.vocab_file,
        *stored_model.own_files(model.folder),
    ]
    output_files.require_apart(outputs, [*inputs, *model_files], "output_file")
    tokenizer = _load_tokenizer(model, settings)
    _check_tokenizer(tokenizer, settings.max_seq_length)
    _suggest_splitter(tokenizer, settings, inputs)
    compress = output_file.endswith(".gz") if settings.gzip_output is None else settings.gzip_output

    if settings.num_shards:
        folder = shards.ShardFolder(output_file, settings.num_shards)
        summary = _write_shards(settings, inputs, tokenizer, folder, compress)
        summary.report(folder.pattern, settings.split_sentences)
        return

    length, predictions = settings.max_seq_length, settings.max_predictions_per_seq
    records.require_room(records.estimate_tokens(inputs), 0, length, settings.dupe_factor)
    records.require_writable(outputs)
    summary = Summary()
    instances = create_training_instances(
        inputs,
        tokenizer,
        length,
        settings.dupe_factor,
        settings.short_seq_prob,
        settings.masked_lm_prob,
        predictions,
        random.Random(settings.random_seed),
        settings.do_whole_word_mask,
        encoding=settings.encoding,
        split_sentences=settings.split_sentences,
        summary=summary,
        as_records=True,
    )
    if not instances:
        raise reading.no_text_error(inputs)
    write_instance_to_example_files(instances, tokenizer, length, predictions, outputs, compress)
    summary.report(output_file, settings.split_sentences)


def _write_shards(
    settings: Settings,
    inputs: list[str],
    tokenizer: Tokenizer,
    folder: shards.ShardFolder,
    compress: bool,
) -> Summary:
    output_files.require_apart(folder.existing_shards(), inputs, "output_file")
    runner = shards.local_runner(settings.num_workers)
    if settings.use_beam:
        runner = shards.beam_runner(settings.beam_options, settings.num_workers)
    job = shards.Job(
        folder,
        functools.partial(tokenization.from_stored, tokenizer.stored, tokenizer.do_lower_case),
        functools.partial(_shard_records, settings),
        settings.random_seed,
        settings.encoding,
        settings.split_sentences,
        compress,
    )
    flags = settings.values() | {"do_lower_case": tokenizer.do_lower_case, "gzip_output": compress}
    return job.run(inputs, shards.describe(flags, tokenizer.stored), runner)


def _shard_records(
    settings: Settings,
    documents: list[Document],
    tokenizer: Tokenizer,
    rng: random.Random,
    summary: Summary,
    share: slice,
) -> Iterator[bytes]:
    """A shard's records from some of its text. Shards that pool their text `share` the visits."""
    length, predictions = settings.max_seq_length, settings.max_predictions_per_seq
    summary.count_text(documents, length, tokenizer.special.unk)
    all_documents = [document.sentences for document in documents]
    numbers = [document.number for document in documents]
    vocab_words = tokenizer.random_tokens()
    instances = (
        instance
        for visit in range(settings.dupe_factor * len(documents))[share]
        for instance in create_instances_from_document(
            all_documents,
            visit % len(documents),
            length,
            settings.short_seq_prob,
            settings.masked_lm_prob,
            predictions,
            vocab_words,
            rng,
            settings.do_whole_word_mask,
            tokenizer,
            numbers,
        )
    )
    counted = summary.count_instances(instances, length)
    return records.serialize(counted, tokenizer, length, predictions)


def _find_model(settings: Settings) -> stored_model.StoredModel:
    """As in the training scripts, a vocabulary that is given takes the place of the model's."""
    path = settings.vocab_file
    if path and (path.endswith(".txt") or (files.exists(path) and not files.is_dir(path))):
        if settings.init_checkpoint:
            return finding.find_model(settings.init_checkpoint, weights=False).with_vocab(path)
        return finding.beside_vocab(path).with_vocab(path)
    name = path or settings.init_checkpoint
    if not name:
        raise UserError("Give --vocab_file, or a model's name as --init_checkpoint. See --help.")
    return finding.find_model(name, weights=False)


def _load_tokenizer(model: stored_model.StoredModel, settings: Settings) -> Tokenizer:
    """A vocab.txt that is given alone has the original's rules, unless its folder states others."""
    is_alone = not settings.init_checkpoint and (settings.vocab_file or "").endswith(".txt")
    own = read_tokenizer(model.require_vocab(), as_original=is_alone)
    flag = settings.do_lower_case
    lower_case = own.pipeline_casing(flag) if own.pipeline else model.casing(flag)
    own = own.with_splitter(settings.word_splitter, lower_case)
    return tokenization.from_stored(own, lower_case)


def _suggest_splitter(tokenizer: Tokenizer, settings: Settings, inputs: list[str]) -> None:
    if settings.word_splitter or tokenizer.word_splitter or not settings.do_whole_word_mask:
        return
    if name := reading.suited_splitter(inputs, settings.encoding):
        console.warn(
            "This corpus has no spaces between its words, so few are masked whole. "
            f"Give --word_splitter={name}."
        )


def _check_flags(settings: Settings, outputs: list[str]) -> None:
    if not outputs:
        raise UserError("--output_file names no file. Give a path.")
    if settings.num_shards and outputs != [settings.output_file]:
        raise UserError("With --num_shards, --output_file is one name. Leave out the commas.")
    if not settings.num_shards and (settings.use_beam or (settings.num_workers or 1) > 1):
        raise UserError("--num_workers and --use_beam share out shards. Add --num_shards.")
    if settings.beam_options and not settings.use_beam:
        raise UserError("--beam_options has no effect without Beam. Add --use_beam.")


def _check_tokenizer(tokenizer: Tokenizer, max_seq_length: int) -> None:
    path, special = tokenizer.vocab_file, tokenizer.special
    counts = collections.Counter(tokenizer.stored.tokens)
    vocabulary.require_tokens(counts, [special.cls, special.sep, special.mask, special.unk], path)
    if max_seq_length < (least := tokenizer.special_count(is_pair=True) + 2):
        raise UserError(f"--max_seq_length={max_seq_length} holds no pair. Give {least} or more.")
    # Released vocabularies have white space as tokens, which reads as a repeated blank line.
    if repeated := [token for token, count in counts.items() if token and count > 1]:
        console.warn(
            f"{path} repeats {len(repeated):,} of its tokens, such as {repeated[0]!r}. "
            "As in the original, each gets the id of its last line."
        )


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, Settings, _create_data, argv)


if __name__ == "__main__":
    main()
