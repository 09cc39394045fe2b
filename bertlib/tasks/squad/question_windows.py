"""Questions as BERT's input: [CLS] question [SEP] a window on the passage [SEP]."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bertlib import console
from bertlib.errors import UserError
from bertlib.tasks import overview
from bertlib.tasks.squad.reading import Question, single_spaced
from bertlib.tokenizer import sequences
from bertlib.tokenizer.interface import PLAIN, Tokenizer
from bertlib.tokenizer.sequences import Sequences

FIRST_UNIQUE_ID = 1_000_000_000
TARGETS = ("start_positions", "end_positions", "is_impossible")


class Passage(NamedTuple):
    """A context as tokens. The questions on it share one."""

    ids: list[int]
    starts: np.ndarray  # of each piece, in the context's characters
    ends: np.ndarray


class Row(NamedTuple):
    """One input of the model: a question with one window on its passage."""

    example_index: int
    passage: Passage
    window: sequences.Window
    first_position: int  # where the window begins in the sequence

    def ids(self) -> list[int]:
        """The window's part of the passage."""
        return self.passage.ids[self.window.start : self.window.end]

    def cut(self, context: str, first: int, last: int) -> tuple[str, int, int]:
        """The text from one of the window's pieces to another, with its start and end."""
        start = int(self.passage.starts[self.window.start + first])
        end = int(self.passage.ends[self.window.start + last])
        return single_spaced(context[start:end]), start, end


def check_lengths(max_seq_length: int, max_query_length: int, special: int) -> None:
    """Refuses lengths that leave no room for a passage beside so many `special` tokens."""
    if max_seq_length <= max_query_length + special:
        raise UserError(
            f"--max_seq_length={max_seq_length} leaves no room for the passage beside "
            f"--max_query_length={max_query_length} and {special} special tokens. "
            "Raise the first, or lower the second."
        )


class QuestionWindows:
    """A row for each window of each question. A passage without tokens has none."""

    def __init__(
        self,
        examples: Sequence[Question],
        tokenizer: Tokenizer,
        max_seq_length: int = 384,
        doc_stride: int = 128,
        max_query_length: int = 64,
        is_training: bool = False,
    ) -> None:
        special = tokenizer.special_count(is_pair=True)
        check_lengths(max_seq_length, max_query_length, special)
        self.examples = examples
        self.is_training = is_training
        self.rows: list[Row] = []
        contexts = dict.fromkeys(example.context for example in examples)
        passages = {context: _encode(context, tokenizer) for context in contexts}
        whole_queries = tokenizer.encode_batch([example.question_text for example in examples])
        self.truncated_questions = sum(len(query) > max_query_length for query in whole_queries)
        queries = [query[:max_query_length] for query in whole_queries]

        targets = []
        for index, (example, query) in enumerate(zip(examples, queries, strict=True)):
            passage = passages[example.context]
            answer = _answer_pieces(example, passage, tokenizer) if is_training else None
            room = max_seq_length - len(query) - special
            for window in sequences.slide(len(passage.ids), room, doc_stride):
                row = Row(index, passage, window, first_position=len(query) + special - 1)
                start_position, end_position = _positions(answer, row)
                self.rows.append(row)
                targets.append((start_position, end_position, example.is_impossible))
        self._targets = np.array(targets, np.int32).reshape(-1, len(TARGETS))
        framed = (
            tokenizer.frame(queries[row.example_index], row.ids(), max_seq_length)
            for row in self.rows
        )
        self.sequences = Sequences(framed, max_seq_length)

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """These rows' features, under the names that they have in the records."""
        features = {"unique_ids": (FIRST_UNIQUE_ID + rows).astype(np.int32)}
        features |= self.sequences.batch(rows)
        if self.is_training:
            features |= zip(TARGETS, self._targets[rows].T, strict=True)
        return features

    def show(self, tokenizer: Tokenizer) -> None:
        """Prints what training will see. An example is the first window that holds an answer."""
        count = len(self.examples)
        with_answer = np.flatnonzero(self._targets[:, 0])
        impossible = sum(bool(example.is_impossible) for example in self.examples)
        shown = {self.rows[row].example_index: row for row in with_answer[::-1]}
        passages = len({example.context for example in self.examples})
        facts = [
            ("rows", f"{count:,} questions on {passages:,} passages, in {len(self):,} windows"),
            ("answers", f"{count - impossible:,} questions have one, and {impossible:,} none"),
            ("cut", f"{self.truncated_questions / count:.1%} of the questions"),
        ]
        for index in sorted(shown)[: overview.EXAMPLE_COUNT]:
            row = shown[index]
            first, last, _ = self._targets[row]
            answer = tokenizer.convert_ids_to_tokens(self.sequences[row][first : last + 1])
            tokens = overview.tokens(self.sequences, row, tokenizer)
            facts.append(("example", f"{tokens} -> {' '.join(answer)}"))
        overview.show(facts)
        if lost := count - impossible - len(shown):
            console.warn(
                f"{lost:,} of {count:,} answers lie whole in no window, and train as no answer. "
                "Raise --max_seq_length, or lower --doc_stride."
            )
        longest = max(self.examples, key=lambda example: len(example.question_text))
        words = len(longest.question_text.split())
        remedy = "Is it the context, by mistake?"
        overview.check_length(words, f"The id {longest.qas_id!r}", "question", remedy)

    def summary(self) -> str:
        """Tells one set of questions from another, in the record of a run."""
        answers = ascii([example.answers for example in self.examples]).encode()
        checksum = zlib.crc32(answers, self.sequences.checksum())
        return f"{len(self.examples)} questions in {len(self)} windows (checksum {checksum:08x})"


def _encode(context: str, tokenizer: Tokenizer) -> Passage:
    tokens, starts, ends = tokenizer.tokenize_with_offsets(context)
    ids = tokenizer.convert_tokens_to_ids(tokens)
    return Passage(ids, np.array(starts, np.int32), np.array(ends, np.int32))


def _answer_pieces(example: Question, passage: Passage, tokenizer: Tokenizer) -> range | None:
    """The answer's own pieces; or, where it tokenizes otherwise alone, those of its words."""
    answer_words = example.answer_words()
    if answer_words is None:
        return None
    word_starts, word_ends = example.word_bounds()
    start, end = word_starts[answer_words[0]], word_ends[answer_words[1]]
    words = _pieces_in(passage, start, end)
    text = example.answer_text()
    offset = example.answers[0].start if example.answers else None

    if tokenizer.style != PLAIN and text:  # not the original's tokenizer, so offsets decide
        at = offset or 0
        if not example.context.startswith(text, at):
            at = example.context.find(text, start, end)
        return _pieces_in(passage, at, at + len(text)) if at >= 0 else words

    wanted = tokenizer.convert_tokens_to_ids(tokenizer.tokenize(text))
    runs = (range(at, at + len(wanted)) for at in range(words.start, words.stop - len(wanted) + 1))
    found = [run for run in runs if run and passage.ids[run.start : run.stop] == wanted]
    if not found:
        return words
    if offset is None:
        return found[0]
    # A "word" of a script without spaces is a whole passage, and may hold the answer many times.
    own = _pieces_in(passage, offset, offset + len(text))
    nearest = min(found, key=lambda run: abs(run.start - own.start))
    is_elsewhere = own and not set(own) & set(nearest) and example.context.startswith(text, offset)
    return own if is_elsewhere else nearest


def _pieces_in(passage: Passage, start: int, end: int) -> range:
    return range(passage.ends.searchsorted(start, "right"), passage.starts.searchsorted(end))


def _positions(answer: range | None, row: Row) -> tuple[int, int]:
    """Both point at [CLS] unless the window holds the whole answer."""
    if not answer or answer.start < row.window.start or answer.stop > row.window.end:
        return 0, 0
    shift = row.first_position - row.window.start
    return answer[0] + shift, answer[-1] + shift
