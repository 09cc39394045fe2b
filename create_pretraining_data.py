"""Turns plain text into TFRecords of masked sentence pairs for run_pretraining.py.

The text has a sentence a line, and a blank line between documents. By default the records are
those of the original, in its order. With --num_shards a corpus of any size is streamed instead.
"""

import collections
import dataclasses
import functools
import hashlib
import math
import operator
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import tokenization
from bertlib import command, console
from bertlib.corpus import reading, records, shards, workers
from bertlib.corpus.reading import Document, Sentences, WordCache
from bertlib.corpus.records import Summary
from bertlib.corpus.shards import ShardFolder
from bertlib.data import files, output_files
from bertlib.errors import UserError
from bertlib.models import model_folder, stored_model
from bertlib.settings import EncodingSettings, require, setting
from bertlib.tokenizer import interface, vocabulary
from bertlib.tokenizer.interface import PLAIN, Tokenizer

__all__ = [
    "MaskedLmInstance", "Recipe", "Settings", "TrainingInstance", "create_float_feature",
    "create_instances_from_document", "create_int_feature", "create_masked_lm_predictions",
    "create_training_instances", "main", "truncate_seq_pair",
    "write_instance_to_example_files",
]  # fmt: skip

_BERT = interface.adapt(None)  # the original's special tokens, where no tokenizer is given


class Settings(EncodingSettings):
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


@dataclasses.dataclass(frozen=True)
class Recipe:
    """From documents to instances. Equal records rest on making the original's draws in order."""

    max_seq_length: int
    max_predictions_per_seq: int
    masked_lm_prob: float
    short_seq_prob: float
    dupe_factor: int
    do_whole_word_mask: bool

    def instances(
        self,
        documents: list[Document],
        vocab_words: Sequence[str],
        rng: random.Random,
        share: slice = slice(None),  # of the visits to documents, for shards that pool their text
        tokenizer: Tokenizer = _BERT,
    ) -> Iterator[TrainingInstance]:
        texts = [document.sentences for document in documents]
        numbers = [document.number for document in documents]
        for visit in range(self.dupe_factor * len(documents))[share]:
            yield from self._of_document(
                texts, numbers, visit % len(texts), vocab_words, rng, tokenizer
            )

    def _of_document(
        self,
        documents: Sequence[Sentences],
        numbers: Sequence[int],  # equal for the parts of one long document
        index: int,
        vocab_words: Sequence[str],
        rng: random.Random,
        tokenizer: Tokenizer = _BERT,
    ) -> Iterator[TrainingInstance]:
        """Walks through a document, pairing each A with what follows it or with a random B."""
        document, style = documents[index], tokenizer.style
        budget = self.max_seq_length - tokenizer.special_count(is_pair=True)
        target = rng.randint(2, budget) if rng.random() < self.short_seq_prob else budget
        start = 0
        while start < len(document):
            chunk = _sentences_up_to(target, document, start)
            in_a = rng.randint(1, len(chunk) - 1) if len(chunk) > 1 else 1
            a = _joined(chunk[:in_a])
            is_random_next = len(chunk) == 1 or rng.random() < 0.5
            if is_random_next:
                other = documents[_another_document(numbers, index, rng)]
                other_start = rng.randint(0, len(other) - 1)
                b = _joined(_sentences_up_to(target - len(a), other, other_start))
                start += in_a  # the rest of the chunk opens the next one
            else:
                b = _joined(chunk[in_a:])
                start += len(chunk)
            truncate_seq_pair(a, b, budget, rng)
            first = [style.special.cls, *a, *[style.special.sep] * style.separators]
            tokens, positions, labels = create_masked_lm_predictions(
                [*first, *b, style.special.sep],
                self.masked_lm_prob,
                self.max_predictions_per_seq,
                vocab_words,
                rng,
                self.do_whole_word_mask,
                tokenizer,
            )
            segment_ids = [0] * len(first) + [int(style.has_segments)] * (len(b) + 1)
            yield TrainingInstance(tokens, segment_ids, positions, labels, is_random_next)


def _sentences_up_to(target: int, sentences: Sentences, start: int) -> Sentences:
    """At least one sentence, and more until they hold `target` tokens or the document ends."""
    end, length = start + 1, len(sentences[start])
    while length < target and end < len(sentences):
        length += len(sentences[end])
        end += 1
    return sentences[start:end]


def _joined(sentences: Sentences) -> list[str]:
    return functools.reduce(operator.iconcat, sentences, [])


def _another_document(numbers: Sequence[int], own: int, rng: random.Random) -> int:
    """After ten draws of the same document, that one has to do."""
    for _ in range(10):
        other = rng.randint(0, len(numbers) - 1)
        if numbers[other] != numbers[own]:
            break
    return other


def truncate_seq_pair(
    tokens_a: list[str], tokens_b: list[str], max_num_tokens: int, rng: random.Random
) -> None:
    """Takes tokens off the longer list, each from its front or its back at random."""
    starts, lengths = [0, 0], [len(tokens_a), len(tokens_b)]
    for _ in range(sum(lengths) - max_num_tokens):
        side = 0 if lengths[0] > lengths[1] else 1
        lengths[side] -= 1
        if rng.random() < 0.5:
            starts[side] += 1
    for tokens, start, length in zip((tokens_a, tokens_b), starts, lengths, strict=True):
        tokens[:] = tokens[start : start + length]


def create_masked_lm_predictions(
    tokens: Sequence[str],
    masked_lm_prob: float,
    max_predictions_per_seq: int,
    vocab_words: Sequence[str],
    rng: random.Random,
    do_whole_word_mask: bool = False,
    tokenizer: Tokenizer = _BERT,
) -> tuple[list[str], list[int], list[str]]:
    """The tokens after masking, the chosen positions in order, and the tokens that were there."""
    # A candidate is a first position, and under whole-word masking its word's later pieces too.
    unmasked = tokenizer.unmasked_tokens()
    candidates = [at for at, token in enumerate(tokens) if token not in unmasked]
    later_pieces: dict[int, list[int]] = {}
    if do_whole_word_mask:
        pieces, candidates = candidates, candidates[:1]
        for position in pieces[1:]:
            if tokenizer.continues_word(tokens[position]):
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


def _make_records(
    recipe: Recipe,
    documents: list[Document],
    tokenizer: Tokenizer,
    rng: random.Random,
    summary: Summary,
    share: slice = slice(None),
) -> Iterator[bytes]:
    length, predictions = recipe.max_seq_length, recipe.max_predictions_per_seq
    summary.count_text(documents, length, tokenizer.special.unk)
    instances = recipe.instances(documents, tokenizer.random_tokens(), rng, share, tokenizer)
    counted = summary.count_instances(instances, length)
    return records.serialize(counted, tokenizer.vocab, length, predictions, tokenizer.pad_id)


def _exact_records(
    settings: Settings, inputs: list[str], tokenizer: Tokenizer, summary: Summary
) -> Iterator[bytes]:
    """The original's records: one generator makes every draw, and all is shuffled in memory."""
    sizes = settings.max_seq_length, settings.dupe_factor
    workers.require_room(workers.estimate_tokens(inputs), 0, *sizes)
    documents = reading.read_documents(
        inputs, WordCache(tokenizer).tokenize, settings.encoding, settings.split_sentences
    )
    if not documents:
        raise reading.no_text_error(inputs)
    summary.documents = len(documents)
    rng = random.Random(settings.random_seed)
    rng.shuffle(documents)
    unshuffled = _make_records(_recipe(settings), documents, tokenizer, rng, summary)
    workers.require_room(summary.text_tokens, len(documents), *sizes)
    serialized = list(unshuffled)
    rng.shuffle(serialized)
    yield from serialized


def _write_shards(
    settings: Settings,
    inputs: list[str],
    folder: ShardFolder,
    load_tokenizer: Callable[[], Tokenizer],
    compress: bool,
) -> Summary:
    output_files.require_apart(folder.existing_shards(), inputs, "output_file")
    recipe, tokenizer = _recipe(settings), load_tokenizer()
    names = [*vars(recipe), "split_sentences", "random_seed", "num_shards"]
    own = tokenizer.stored
    tokens = "\n".join(own.tokens) + (repr((own.style, own.pipeline)) if own.style != PLAIN else "")
    made_with = {f"--{name}": getattr(settings, name) for name in names} | {
        "--do_lower_case": tokenizer.do_lower_case,
        "--gzip_output": compress,
        "vocabulary": hashlib.sha256(tokens.encode()).hexdigest(),
    }
    runner = workers.local_runner(settings.num_workers)
    if settings.use_beam:
        runner = workers.beam_runner(settings.beam_options, settings.num_workers)
    make_records = functools.partial(_make_records, recipe)
    options = settings.random_seed, settings.encoding, settings.split_sentences, compress
    return shards.Job(folder, load_tokenizer, make_records, *options).run(inputs, made_with, runner)


def _recipe(settings: Settings) -> Recipe:
    return Recipe(*(getattr(settings, field.name) for field in dataclasses.fields(Recipe)))


def _create_data(settings: Settings) -> None:
    require(settings, "input_file", "output_file")
    output = str(settings.output_file)
    outputs = list(filter(None, output.split(",")))
    _check_settings(settings, outputs)
    inputs = files.expand_globs(str(settings.input_file), "input_file")
    model = _find_model(settings)
    vocab_file = model.require_vocab()
    output_files.require_apart(
        outputs, [*inputs, vocab_file, *model_folder.own_files(model.folder)], "output_file"
    )
    tokenizer = model.tokenizer(settings.do_lower_case)
    _check_tokenizer(tokenizer, settings.max_seq_length)
    load_tokenizer = functools.partial(
        tokenization.from_stored, tokenizer.stored, tokenizer.do_lower_case
    )
    compress = output.endswith(".gz") if settings.gzip_output is None else settings.gzip_output
    if settings.num_shards:
        folder = ShardFolder(output, settings.num_shards)
        summary = _write_shards(settings, inputs, folder, load_tokenizer, compress)
        output += f"-*-of-{settings.num_shards:05d}"
    else:
        summary = Summary()
        serialized = _exact_records(settings, inputs, tokenizer, summary)
        records.write_round_robin(serialized, outputs, compress)
    summary.report(output, settings.split_sentences)


def _find_model(settings: Settings) -> stored_model.StoredModel:
    """As in the training scripts, a vocabulary that is given takes the place of the model's."""
    path, name = settings.vocab_file, settings.init_checkpoint
    if path and (path.endswith(".txt") or files.exists(path) and not files.is_dir(path)):
        model = stored_model.find_model(name, False) if name else stored_model.beside_vocab(path)
        return model.with_vocab(path)
    if not (name := path or name):
        raise UserError("Give --vocab_file, or a model's name as --init_checkpoint. See --help.")
    return stored_model.find_model(name, weights=False)


def _check_settings(settings: Settings, outputs: list[str]) -> None:
    if not outputs:
        raise UserError("--output_file names no file. Give a path.")
    if settings.num_shards and outputs != [settings.output_file]:
        raise UserError("With --num_shards, --output_file is one name. Leave out the commas.")
    if not settings.num_shards and (settings.use_beam or (settings.num_workers or 1) > 1):
        raise UserError("--num_workers and --use_beam share out shards. Add --num_shards.")
    if settings.beam_options and not settings.use_beam:
        raise UserError("--beam_options has no effect without Beam. Add --use_beam.")


def _check_tokenizer(tokenizer: Tokenizer, max_seq_length: int) -> None:
    path, counts = tokenizer.vocab_file, collections.Counter(tokenizer.stored.tokens)
    special = tokenizer.special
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


# The original's other names, for programs that import it.


class MaskedLmInstance(NamedTuple):
    index: int  # type: ignore[assignment]
    label: str


def create_training_instances(
    input_files: Sequence[str],
    tokenizer: tokenization.FullTokenizer,
    max_seq_length: int,
    dupe_factor: int,
    short_seq_prob: float,
    masked_lm_prob: float,
    max_predictions_per_seq: int,
    rng: random.Random,
    do_whole_word_mask: bool = False,
) -> list[TrainingInstance]:
    """All instances of a corpus, shuffled. The script keeps them as records, which are smaller."""
    lengths = max_seq_length, max_predictions_per_seq
    recipe = Recipe(*lengths, masked_lm_prob, short_seq_prob, dupe_factor, do_whole_word_mask)
    documents = reading.read_documents(input_files, functools.partial(map, tokenizer.tokenize))
    rng.shuffle(documents)
    own = interface.adapt(tokenizer)
    instances = list(recipe.instances(documents, own.random_tokens(), rng, tokenizer=own))
    rng.shuffle(instances)
    return instances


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
) -> list[TrainingInstance]:
    lengths = max_seq_length, max_predictions_per_seq
    recipe = Recipe(*lengths, masked_lm_prob, short_seq_prob, 1, do_whole_word_mask)
    numbers = range(len(all_documents))
    return list(recipe._of_document(all_documents, numbers, document_index, vocab_words, rng))


def write_instance_to_example_files(
    instances: Iterable[TrainingInstance],
    tokenizer: tokenization.FullTokenizer,
    max_seq_length: int,
    max_predictions_per_seq: int,
    output_files: Sequence[files.Path],
) -> None:
    serialized = records.serialize(
        instances,
        tokenizer.vocab,
        max_seq_length,
        max_predictions_per_seq,
        getattr(tokenizer, "pad_id", 0),
    )
    records.write_round_robin(serialized, output_files, compress=False)


def create_int_feature(values: Iterable[int]) -> Any:
    from bertlib.frameworks import tf  # which the script itself never needs

    return tf.train.Feature(int64_list={"value": list(values)})


def create_float_feature(values: Iterable[float]) -> Any:
    from bertlib.frameworks import tf

    return tf.train.Feature(float_list={"value": list(values)})


if __name__ == "__main__":
    main()
