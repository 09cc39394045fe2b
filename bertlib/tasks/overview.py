"""Shows what was understood of the data before training, and warns of signs of a misread file."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from bertlib import console
from bertlib.errors import listed, quoted
from bertlib.tokenizer.interface import Tokenizer
from bertlib.tokenizer.sequences import Sequences

EXAMPLE_COUNT = 2

_MOST_LABELS = 30
_MOST_TOKENS = 60
_SUSPECT_WORDS = 2000


def columns(names: Sequence[str], positions: Sequence[int]) -> str:
    """Columns by their names, or where they have none, by their numbers."""
    shown = (quoted(name) if name else str(at) for name, at in zip(names, positions, strict=True))
    noun = "columns" if len(positions) > 1 else "column"
    return f"{noun} {', '.join(shown)}"


def label_counts(counts: Mapping[str, int]) -> str:
    """The commonest first. Of very many, only both ends."""
    ranked = sorted(counts.items(), key=lambda item: -item[1])
    shown = [f"{quoted(label)} {count:,}" for label, count in ranked]
    if len(shown) > _MOST_LABELS:
        shown[_MOST_LABELS - 5 : -5] = ["..."]
    return f"{len(counts):,} ({', '.join(shown)})"


def tokens(
    sequences: Sequences, row: int, tokenizer: Tokenizer, tags: Mapping[int, str] | None = None
) -> str:
    """A row as the model gets it. `tags` has those of some positions."""
    shown = tokenizer.convert_ids_to_tokens(sequences[row])
    for position, tag in (tags or {}).items():
        shown[position] += f"/{tag}"
    if len(shown) > _MOST_TOKENS:
        shown[_MOST_TOKENS - 10 : -10] = ["..."]
    return " ".join(shown)


def show(facts: Iterable[tuple[str, str]]) -> None:
    console.say("The training data, as understood:")
    for name, fact in facts:
        console.say(f"  {name + ':':9} {fact}")


def check_classes(labels: Collection[str], count: int, unit: str, remedy: str) -> None:
    """`count` is how many rows or words there are. A tiny file cannot have many for each class."""
    if len(labels) > (count / 2 if len(labels) > 20 else max(0.7 * count, 4)):
        console.warn(
            f"The training data has {len(labels):,} different labels among {count:,} {unit}, such "
            f"as {listed(list(labels)[:3])}: nearly as many classes as {unit}. {remedy}"
        )


def check_length(word_count: int, place: str, unit: str, remedy: str) -> None:
    if word_count >= _SUSPECT_WORDS:
        console.warn(f"{place}: this {unit} has {word_count:,} words. {remedy}")


def check_coverage(counts: Mapping[str, int]) -> None:
    """`counts` are those of each of the model's labels in the data to evaluate on."""
    if missing := [label for label, count in counts.items() if not count]:
        console.warn(
            f"{len(missing):,} of the {len(counts):,} classes have no row to evaluate on: "
            f"{listed(missing)}. The scores say nothing of these. Evaluate on more data."
        )
