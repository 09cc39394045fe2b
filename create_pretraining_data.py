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
from collections.abc import Iterable, Iterator, Sequence

from absl import flags as absl_flags

import tokenization
from bertlib import console
from bertlib.cli import command
from bertlib.corpus import beam_workers, instance_records, reading, shards, workers
from bertlib.corpus import memory as corpus_size
from bertlib.corpus.reading import Document
from bertlib.corpus.shard_folder import ShardFolder
from bertlib.corpus.summary import Summary
from bertlib.corpus.word_cache import WordCache
from bertlib.errors import UserError
from bertlib.io import files, output_paths
from bertlib.storage import model_finder
from bertlib.tokenizer import vocabulary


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
    ) -> Iterator[TrainingInstance]:
        for visit in range(self.dupe_factor * len(documents))[share]:
            document = documents[visit % len(documents)]
            for a, b, is_random_next in self._pairs(document, documents, rng):
                tokens, positions, labels = create_masked_lm_predictions(
                    ["[CLS]", *a, "[SEP]", *b, "[SEP]"],
                    self.masked_lm_prob,
                    self.max_predictions_per_seq,
                    vocab_words,
                    rng,
                    self.do_whole_word_mask,
                )
                segment_ids = [0] * (len(a) + 2) + [1] * (len(b) + 1)
                yield TrainingInstance(tokens, segment_ids, positions, labels, is_random_next)

    def _pairs(
        self, document: Document, documents: list[Document], rng: random.Random
    ) -> Iterator[tuple[list[str], list[str], bool]]:
        """Walks through a document, giving A, B and whether B is from elsewhere."""
        budget = self.max_seq_length - 3  # [CLS] and two [SEP]
        target = rng.randint(2, budget) if rng.random() < self.short_seq_prob else budget
        start = 0
        while start < len(document.sentences):
            chunk = _sentences_up_to(target, document, start)
            in_a = rng.randint(1, len(chunk) - 1) if len(chunk) > 1 else 1
            a = _joined(chunk[:in_a])
            is_random_next = len(chunk) == 1 or rng.random() < 0.5
            if is_random_next:
                other = _another_document(document, documents, rng)
                other_start = rng.randint(0, len(other.sentences) - 1)
                b = _joined(_sentences_up_to(target - len(a), other, other_start))
                start += in_a  # the rest of the chunk opens the next one
            else:
                b = _joined(chunk[in_a:])
                start += len(chunk)
            yield *_cut_to_fit(a, b, budget, rng), is_random_next


def _sentences_up_to(target: int, document: Document, start: int) -> list[list[str]]:
    """At least one sentence, and more until they hold `target` tokens or the document ends."""
    sentences = document.sentences
    end, length = start + 1, len(sentences[start])
    while length < target and end < len(sentences):
        length += len(sentences[end])
        end += 1
    return sentences[start:end]


def _joined(sentences: list[list[str]]) -> list[str]:
    return functools.reduce(operator.iconcat, sentences, [])


def _another_document(own: Document, documents: list[Document], rng: random.Random) -> Document:
    """After ten draws of the same document, that one has to do."""
    for _ in range(10):
        other = documents[rng.randint(0, len(documents) - 1)]
        if other.number != own.number:
            break
    return other


def _cut_to_fit(
    a: list[str], b: list[str], budget: int, rng: random.Random
) -> tuple[list[str], list[str]]:
    """Takes tokens off the longer side, each from its front or its back at random."""
    starts, lengths = [0, 0], [len(a), len(b)]
    for _ in range(len(a) + len(b) - budget):
        side = 0 if lengths[0] > lengths[1] else 1
        lengths[side] -= 1
        if rng.random() < 0.5:
            starts[side] += 1
    return a[starts[0] : starts[0] + lengths[0]], b[starts[1] : starts[1] + lengths[1]]


def create_masked_lm_predictions(
    tokens: Sequence[str],
    masked_lm_prob: float,
    max_predictions_per_seq: int,
    vocab_words: Sequence[str],
    rng: random.Random,
    do_whole_word_mask: bool = False,
) -> tuple[list[str], list[int], list[str]]:
    """The tokens after masking, the chosen positions in order, and the tokens that were there."""
    # A candidate is a first position, and under whole-word masking its word's later pieces too.
    candidates = [at for at, token in enumerate(tokens) if token not in {"[CLS]", "[SEP]"}]
    later_pieces: dict[int, list[int]] = {}
    if do_whole_word_mask:
        pieces, candidates = candidates, candidates[:1]
        for position in pieces[1:]:
            if tokens[position].startswith("##"):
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
            masked[position] = "[MASK]"
        elif rng.random() >= 0.5:  # the other half of the rest stays as it is
            masked[position] = vocab_words[rng.randint(0, len(vocab_words) - 1)]
    chosen.sort()
    return masked, chosen, [tokens[position] for position in chosen]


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
    recipe = Recipe(
        max_seq_length=max_seq_length,
        max_predictions_per_seq=max_predictions_per_seq,
        masked_lm_prob=masked_lm_prob,
        short_seq_prob=short_seq_prob,
        dupe_factor=dupe_factor,
        do_whole_word_mask=do_whole_word_mask,
    )
    documents = reading.read_documents(input_files, functools.partial(map, tokenizer.tokenize))
    rng.shuffle(documents)
    instances = list(recipe.instances(documents, list(tokenizer.vocab), rng))
    rng.shuffle(instances)
    return instances


def write_instance_to_example_files(
    instances: Iterable[TrainingInstance],
    tokenizer: tokenization.FullTokenizer,
    max_seq_length: int,
    max_predictions_per_seq: int,
    output_files: Sequence[files.Path],
) -> None:
    """Deals the instances to the files in turn."""
    records = instance_records.serialize(
        instances, tokenizer.vocab, max_seq_length, max_predictions_per_seq
    )
    instance_records.write_in_turn(records, output_files, compress=False)


@dataclasses.dataclass(frozen=True)
class _RecordMaker:
    """From text to records. It names its vocabulary, so that it is small to send to a worker."""

    recipe: Recipe
    vocab_file: str
    do_lower_case: bool
    split_sentences: bool

    def load_tokenizer(self) -> tokenization.FullTokenizer:
        return tokenization.FullTokenizer(self.vocab_file, self.do_lower_case)

    def make_records(
        self,
        documents: list[Document],
        vocab: dict[str, int],
        rng: random.Random,
        summary: Summary,
        share: slice = slice(None),
    ) -> Iterator[bytes]:
        length, predictions = self.recipe.max_seq_length, self.recipe.max_predictions_per_seq
        summary.count_text(documents, length)
        instances = self.recipe.instances(documents, list(vocab), rng, share)
        return instance_records.serialize(
            summary.count_instances(instances, length), vocab, length, predictions
        )


def _exact_records(
    flags: command.Flags, maker: _RecordMaker, inputs: list[str], summary: Summary
) -> Iterator[bytes]:
    """The original's records: one generator makes every draw, and all is shuffled in memory."""
    sizes = flags.max_seq_length, flags.dupe_factor
    corpus_size.require_room(corpus_size.estimate_tokens(inputs), 0, *sizes)
    tokenizer = maker.load_tokenizer()
    documents = reading.read_documents(
        inputs, WordCache(tokenizer).tokenize, flags.encoding, flags.split_sentences
    )
    if not documents:
        raise reading.no_text_error(inputs)
    summary.documents = len(documents)
    rng = random.Random(flags.random_seed)
    rng.shuffle(documents)
    unshuffled = maker.make_records(documents, tokenizer.vocab, rng, summary)
    corpus_size.require_room(summary.text_tokens, len(documents), *sizes)
    records = list(unshuffled)
    rng.shuffle(records)
    yield from records


def _write_shards(
    flags: command.Flags, maker: _RecordMaker, inputs: list[str], compress: bool
) -> Summary:
    folder = ShardFolder(flags.output_file, flags.num_shards)
    output_paths.require_apart(folder.existing_shards(), inputs, "output_file")
    names = [*dataclasses.asdict(maker.recipe), "split_sentences", "random_seed", "num_shards"]
    tokens = "\n".join(vocabulary.read_tokens(flags.vocab_file))
    settings = {f"--{name}": flags[name].value for name in names} | {
        "--do_lower_case": maker.do_lower_case,
        "--gzip_output": compress,
        "vocabulary": hashlib.sha256(tokens.encode()).hexdigest(),
    }
    if flags.use_beam:
        run_tasks = beam_workers.runner(flags.beam_options, flags.num_workers)
    else:
        run_tasks = functools.partial(workers.run, num_workers=flags.num_workers)
    job = shards.Job(folder, maker, flags.random_seed, flags.encoding, compress)
    return job.run(inputs, settings, run_tasks)


def define_flags(flags: command.Flags) -> None:
    string, boolean, integer, number = (
        functools.partial(define, flag_values=flags)
        for define in (
            absl_flags.DEFINE_string,
            absl_flags.DEFINE_boolean,
            absl_flags.DEFINE_integer,
            absl_flags.DEFINE_float,
        )
    )
    probability = functools.partial(number, lower_bound=0, upper_bound=1)
    string("input_file", None, "The corpus, plain or gzip: files or globs, with commas between.")
    string("output_file", None, "Files to fill in turn, with commas between; or the shards' name.")
    string("vocab_file", None, "The WordPiece vocabulary.")
    boolean("do_lower_case", None, "Drop capitals and accents. By default, as the vocabulary does.")
    boolean("do_whole_word_mask", False, "Mask all pieces of a word or none.")
    integer("max_seq_length", 128, "Tokens in a record, padding included.", lower_bound=5)
    integer("max_predictions_per_seq", 20, "The most masked tokens in a record.", lower_bound=1)
    integer("random_seed", 12345, "Decides every draw.")
    integer("dupe_factor", 10, "Passes over the corpus, each with new draws.", lower_bound=1)
    probability("masked_lm_prob", 0.15, "The share of tokens to mask.")
    probability("short_seq_prob", 0.1, "How often a document is cut into shorter records.")

    string("encoding", None, "The corpus's encoding, if it is not UTF-8 or UTF-16.")
    boolean("split_sentences", False, "Read each line as a paragraph, and find its sentences.")
    boolean("gzip_output", None, "Compress the records. By default, if the name ends in .gz.")
    integer("num_shards", None, "Stream into this many OUTPUT-i-of-N files.", lower_bound=1)
    integer("num_workers", None, "Processes that write shards. By default, one a core.", 1)
    boolean("use_beam", False, "Write the shards on Apache Beam.")
    string("beam_options", "", "Beam's pipeline options, in quotes: '--runner=... --project=...'.")


def run(flags: command.Flags) -> None:
    command.require(flags, "input_file", "output_file", "vocab_file")
    outputs = list(filter(None, flags.output_file.split(",")))
    _check_flags(flags, outputs)
    inputs = files.expand_globs(flags.input_file, "input_file")
    output_paths.require_apart(outputs, [*inputs, flags.vocab_file], "output_file")
    _check_vocabulary(flags.vocab_file)

    recipe = Recipe(*(getattr(flags, field.name) for field in dataclasses.fields(Recipe)))
    do_lower_case = model_finder.casing_of_vocab(flags.vocab_file, flags.do_lower_case)
    maker = _RecordMaker(recipe, flags.vocab_file, do_lower_case, flags.split_sentences)
    compress = flags.output_file.endswith(".gz") if flags.gzip_output is None else flags.gzip_output
    if flags.num_shards:
        summary = _write_shards(flags, maker, inputs, compress)
        destination = f"{flags.output_file}-*-of-{flags.num_shards:05d}"
    else:
        summary, destination = Summary(), flags.output_file
        records = _exact_records(flags, maker, inputs, summary)
        instance_records.write_in_turn(records, outputs, compress)
    summary.report(destination, flags.split_sentences)


def _check_flags(flags: command.Flags, outputs: list[str]) -> None:
    for name in ("masked_lm_prob", "short_seq_prob"):
        if math.isnan(getattr(flags, name)):
            raise UserError(f"--{name}=nan is no probability. Give a number from 0 to 1.")
    if not outputs:
        raise UserError("--output_file names no file. Give a path.")
    if flags.num_shards and outputs != [flags.output_file]:
        raise UserError("With --num_shards, --output_file is one name. Leave out the commas.")
    if not flags.num_shards and (flags.use_beam or (flags.num_workers or 1) > 1):
        raise UserError("--num_workers and --use_beam share out shards. Add --num_shards.")
    if flags.beam_options and not flags.use_beam:
        raise UserError("--beam_options has no effect without Beam. Add --use_beam.")


def _check_vocabulary(path: str) -> None:
    counts = collections.Counter(vocabulary.read_tokens(path))
    vocabulary.require_tokens(counts, ["[CLS]", "[SEP]", "[MASK]", "[UNK]"], path)
    # Released vocabularies have white space as tokens, which reads as a repeated blank line.
    if repeated := [token for token, count in counts.items() if token and count > 1]:
        console.warn(
            f"{path} repeats {len(repeated):,} of its tokens, such as {repeated[0]!r}. "
            "As in the original, each gets the id of its last line."
        )


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, define_flags, run, argv)


if __name__ == "__main__":
    main()
