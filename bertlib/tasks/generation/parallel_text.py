"""Two files whose lines translate each other, as batches for an encoder-decoder."""

import array
import itertools
import unicodedata
import zlib
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, cast

import numpy as np

from bertlib import console
from bertlib.data import table_files, text_files
from bertlib.data.files import MemoryFile
from bertlib.data.table import TEXTS, Role
from bertlib.errors import UserError
from bertlib.tasks import overview
from bertlib.tokenizer.interface import Tokenizer
from bertlib.tokenizer.sequences import Sequences

MAX_PIECES = 1024  # in a line to translate; attention's cost grows with the square

_CHUNK_LINES = 4096
_HIGH_UNKNOWN_SHARE = 0.01


class EncodedLines:
    """The ids of each line, stored end to end."""

    def __init__(self, lines: Iterable[str], tokenizer: Tokenizer, name: str) -> None:
        self.name = name
        ids = array.array("i")
        lengths = array.array("q")
        lines = iter(lines)
        form = _accent_form(tokenizer.vocab)
        while chunk := list(itertools.islice(lines, _CHUNK_LINES)):
            chunk_ids, splits = tokenizer.encode_flat(
                unicodedata.normalize(form, line) for line in chunk
            )
            ids.frombytes(chunk_ids.astype(np.int32).tobytes())
            lengths.extend(np.diff(splits).tolist())
        self.ids = np.array(ids, np.int32)
        self.lengths = np.array(lengths, np.int64)
        self._starts = np.cumsum(self.lengths) - self.lengths
        unknown = np.count_nonzero(self.ids == tokenizer.special_id("unk")) / max(len(self.ids), 1)
        if unknown > _HIGH_UNKNOWN_SHARE:
            console.warn(
                f"{unknown:.1%} of the pieces in {name} are {tokenizer.special.unk}. "
                "The vocabulary should be built from the text of both languages."
            )

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, line: int) -> np.ndarray:
        return self.ids[self._starts[line] : self._starts[line] + self.lengths[line]]

    def require_translatable(self) -> None:
        if (is_long := self.lengths > MAX_PIECES).any():
            line = int(is_long.argmax())
            raise UserError(
                f"{self.name}, line {line + 1} has {self.lengths[line]} word pieces, and at most "
                f"{MAX_PIECES} can be translated. Put each sentence on a line of its own."
            )

    def padded(self, lines: np.ndarray, width: int, end_id: int) -> tuple[np.ndarray, np.ndarray]:
        """These lines, each followed by `end_id`, and their mask: int32 [lines, width]."""
        position = np.arange(width)
        lengths = self.lengths[lines, None]
        ids = self.ids.take(self._starts[lines, None] + position, mode="clip")
        mask = (position <= lengths).astype(np.int32)
        return np.where(position < lengths, ids, end_id).astype(np.int32) * mask, mask


def _accent_form(tokens: Collection[str]) -> Literal["NFC", "NFD"]:
    """Whether the vocabulary has "ä" as one character or two. The other would be [UNK]."""
    composed = sum(unicodedata.is_normalized("NFC", token) for token in tokens)
    decomposed = sum(unicodedata.is_normalized("NFD", token) for token in tokens)
    return "NFC" if composed >= decomposed else "NFD"


def read(path: str, tokenizer: Tokenizer, encoding: str | None) -> EncodedLines:
    """A file with a sentence on each line."""
    lines = EncodedLines(text_files.read_lines(path, encoding=encoding), tokenizer, path)
    if not len(lines.ids):
        raise UserError(f"{path} holds no text. Give a file with a sentence on each line.")
    return lines


def shared_lines(
    source: EncodedLines, target: str, target_lengths: Sequence[int] | np.ndarray
) -> int:
    """How many lines both files have. Either may go on with blank ones."""
    count = min(len(source), len(target_lengths))
    if any(source.lengths[count:]) or any(target_lengths[count:]):
        raise UserError(
            f"{source.name} has {len(source)} lines, but {target} has {len(target_lengths)}. Each "
            "line of one must translate the same line of the other. Blank lines count too."
        )
    return count


class Pairs:
    """The pairs to learn from. One that is too long is left out, since a cut one would mislead."""

    def __init__(
        self, source: EncodedLines, target: EncodedLines, tokenizer: Tokenizer, max_length: int
    ) -> None:
        count = shared_lines(source, target.name, target.lengths)
        self._source = source
        self._target = target
        self._width = max_length
        self._start_id = tokenizer.special_id("cls")
        self._end_id = tokenizer.special_id("sep")
        both = np.stack([source.lengths[:count], target.lengths[:count]])
        lengths = both.max(axis=0) + 1
        is_blank = both.min(axis=0) == 0
        self._lines = np.flatnonzero(~is_blank & (lengths <= max_length))
        self.lengths = lengths[self._lines]
        self.target_tokens = int(target.lengths[self._lines].sum()) + len(self)

        names = f"{source.name} and {target.name}"
        left_out = {
            "blank on one side only": is_blank & (lengths > 1),
            f"longer than --max_seq_length={max_length}": ~is_blank & (lengths > max_length),
        }
        for reason, is_out in left_out.items():
            if is_out.any():
                console.warn(
                    f"{names}: {is_out.sum()} pair(s) are {reason}, the first in line "
                    f"{is_out.argmax() + 1}. They are left out of the loss."
                )
        if not len(self):
            raise UserError(f"{names} have no usable pair. Check them, and --max_seq_length.")
        console.say(f"Read {len(self)} pairs from {names}.")

    def __len__(self) -> int:
        return len(self._lines)

    def show(self, tokenizer: Tokenizer) -> None:
        """Prints how the files were understood."""
        sides = (self._source, self._target)
        means = " and ".join(f"{side.lengths[self._lines].mean():.1f}" for side in sides)
        facts = [
            ("rows", f"{len(self):,} pairs, of {means} pieces on average"),
            ("cut", f"none; {1 - len(self) / len(self._source):.1%} of the lines are left out"),
        ]
        for line in self._lines[0], self._lines[-1]:  # files that drift apart do so by the end
            texts = [overview.tokens(cast(Sequences, side), line, tokenizer) for side in sides]
            facts.append(("example", " -> ".join(texts)))
        overview.show(facts)

    def summary(self) -> str:
        """Tells these pairs from others, when a run is continued."""
        checksum = zlib.crc32(self._target.ids.data, zlib.crc32(self._source.ids.data))
        return f"{len(self)} pairs with the checksum {checksum:08x}"

    def batch(self, rows: np.ndarray, width: int | None = None) -> dict[str, np.ndarray]:
        """The source and its end; the start and the target; and the target and its end."""
        lines = self._lines[rows]
        width = width or self._width
        input_ids, input_mask = self._source.padded(lines, width, self._end_id)
        next_ids, target_mask = self._target.padded(lines, width, self._end_id)
        shifted = np.pad(next_ids[:, :-1], [(0, 0), (1, 0)], constant_values=self._start_id)
        return {
            "input_ids": input_ids,
            "input_mask": input_mask,
            "target_ids": shifted * target_mask,
            "target_mask": target_mask,
            "next_ids": next_ids,
        }


def read_table(path: str, encoding: str | None, columns: Sequence[str]) -> list[str]:
    """A file of lines for each of a table's columns. Row n is line n."""
    role = Role(TEXTS, [columns])
    table = table_files.read_table(path, table_files.Options(encoding), [role])
    rows = []
    for _, texts in table.texts(table.columns(role)):
        rows.append([" ".join(text.split()) + "\n" for text in texts])
    return [
        MemoryFile.holding("".join(row[at] for row in rows).encode(), f"the {name}s of {path}")
        for at, name in enumerate(columns)
    ]
