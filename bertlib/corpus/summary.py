"""The closing summary of create_pretraining_data.py, and what it shows to be wrong."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from bertlib import console
from bertlib.corpus.reading import Document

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
