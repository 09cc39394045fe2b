"""Which rows of a table are no examples, and which examples are held out."""

import base64
import collections
import hashlib
import re
import unicodedata
import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bertlib import console
from bertlib.data.labelled_text import Label, readings
from bertlib.data.table import Table, counted
from bertlib.errors import UserError

GROUPED = "grouped"  # the kind of split that keeps copies of a text on one side

Example = tuple[Sequence[str], Label]  # its texts and its label

_LABEL_STUDIO_NAMES = ("annotation_id", "annotator", "completed_by", "result")
_SCORE_BANDS = 10
_USUAL_SHARE = 0.1
_SHARE_OF_SMALL_TABLE = 0.2
_MOST_HELD_OUT = 1000
_LEAST_ROWS = 400  # of a table that can spare some
_LEAST_ROWS_A_CLASS = 20  # of its median class
_MOST_TOTAL_ROWS = 5
_TOTAL = re.compile(
    r"\W*(grand |sub)?(totals?|sum|average|avg|mean|median|count|overall|summe|gesamt\w*|mittelwert"
    r"|durchschnitt|somme|moyenne|suma|soma|promedio|m[eé]dia|totale|totaal|итого?|всего|среднее"
    r"|合[計计]|[總総总][計计]|平均|합계|평균)( scores?| rows| général| general)?\W*(\(.*\))?",
    re.IGNORECASE,
)


def leave_out_rejected(table: Table) -> None:
    """Leaves out the rows that an annotation tool marks as rejected, skipped or not yet done."""
    used = [*table.text_columns, *table.label_columns]
    rejected: set[int] = set()
    if table.has("answer") and table.find("answer") not in used:
        rejected |= _rejected_in_prodigy(table)
    for name in filter(table.has, ("annotations", "completions")):
        rejected |= _undone_in_label_studio(table, name)
    if table.has("was_cancelled") and any(map(table.has, _LABEL_STUDIO_NAMES)):
        rejected |= {n for n, cell in _column(table, "was_cancelled") if _is_true(cell)}
    if table.has("annotation_id") and table.has("annotator"):  # Label Studio's flat exports
        ids = dict(_column(table, "annotation_id"))
        if any(ids.values()):
            rejected |= {number for number, cell in ids.items() if not cell}
    if rejected:
        table.left_out |= rejected
        console.say(
            f"{table.path}: left out {counted(len(rejected), 'row')} that the annotator rejected, "
            f"skipped or did not reach, the first in {table.unit} {min(rejected)}."
        )


def is_cancelled(annotation: Any) -> bool:
    """Whether Label Studio marks an annotation as skipped, or Prodigy a span as rejected."""
    if not isinstance(annotation, dict):
        return False
    is_skipped = _is_true(annotation.get("was_cancelled")) or _is_true(annotation.get("skipped"))
    return is_skipped or annotation.get("answer") == "reject"


def _is_true(cell: Any) -> bool:
    return str(cell).lower() in ("true", "1")


def _column(table: Table, name: str) -> Iterable[tuple[int, Any]]:
    return ((number, cell) for number, (cell,) in table.nested_rows([table.find(name)]))


def _rejected_in_prodigy(table: Table) -> set[int]:
    rejected = set()
    for number, cell in _column(table, "answer"):
        answer = str(cell or "accept").lower()
        if answer in ("reject", "ignore"):
            rejected.add(number)
        elif answer != "accept":  # so these are answers to questions
            return set()
    return rejected


def _undone_in_label_studio(table: Table, name: str) -> set[int]:
    """Other tools keep spans under this name, and with those an empty list means no entities."""
    undone = set()
    is_label_studio = False
    for number, cell in _column(table, name):
        annotations = cell if isinstance(cell, list) else []
        is_label_studio |= any(isinstance(item, dict) and "result" in item for item in annotations)
        if all(map(is_cancelled, annotations)):
            undone.add(number)
    return undone if is_label_studio else set()


def leave_out_totals(table: Table) -> None:
    """Leaves out the rows of sums or means that a spreadsheet has below its examples."""
    if len(table.label_columns) != 1:
        return
    last_rows: collections.deque = collections.deque(maxlen=_MOST_TOTAL_ROWS)
    scores = []  # NaN for a label that is no number
    for number, (*texts, label) in table.rows([*table.text_columns, *table.label_columns]):
        label = label.strip() if isinstance(label, str) else ""
        scores.append(next(iter(readings(label)), np.nan))
        last_rows.append((number, [str(text) for text in texts if text], label))

    for at, (number, texts, label) in enumerate(last_rows):
        above = np.array(scores[: len(scores) - len(last_rows) + at])
        below = list(last_rows)[at:]
        are_notes = all(not cell or len(" ".join(own).split()) <= 4 for _, own, cell in below[1:])
        if len(above) > 1 and are_notes and _is_total(texts, label, above[~np.isnan(above)]):
            table.left_out.update(number for number, _, _ in below)
            console.say(f"{table.place(number)}: the totals below the table are left out.")
            return


def _is_total(texts: list[str], label: str, scores: np.ndarray) -> bool:
    is_named = any(map(_TOTAL.fullmatch, texts)) and len(" ".join(texts).split()) <= 4
    values = readings(label)
    if not (values and len(scores)):  # a count below classes, or a total in another column
        return is_named and (bool(values) or not label)
    decimals = len(re.sub(r"^.*[.,]|^[^.,]*$", "", label))
    if not decimals and values[0] in scores:  # such as three stars for "Average."
        return False
    rounding = 0.51 * 10.0**-decimals
    for value in values:
        is_sum = abs(value - scores.sum()) <= rounding + 1e-3 * abs(value)
        is_mean = abs(value - scores.mean()) <= rounding
        is_outside = abs(value) > 2 * np.abs(scores).max()
        if is_named and (is_sum or is_mean or is_outside):
            return True
        if is_sum and is_outside and (len(scores) >= 10 or not texts):  # in whatever language
            return True
        if is_mean and not texts and decimals:
            return True
    return False


class Split(NamedTuple):
    """Whether each example is held out, and what a run must store to hold out the same again."""

    is_held_out: np.ndarray
    record: dict[str, Any]


class NoSplit(UserError):
    """No rows can be held out, or none would be left."""


def automatic_share(labels: Sequence[Label], needs_dev: bool = False) -> tuple[float, str]:
    """The share of these rows to hold out, and the reason. A small table spares none unasked."""
    sizes = collections.Counter(name for label in labels for name in _classes(label))
    median = np.median(list(sizes.values())) if sizes else np.inf
    most = _MOST_HELD_OUT / len(labels)
    if len(labels) < _LEAST_ROWS:
        lack = f"there are only {counted(len(labels), 'row')}"
    elif median < _LEAST_ROWS_A_CLASS:
        lack = f"a typical label has only {counted(int(median), 'row')}"
    elif most < _USUAL_SHARE:
        return most, "enough to choose and score the model"
    else:
        return _USUAL_SHARE, "a tenth, to choose and score the model"
    if needs_dev:
        return min(most, _SHARE_OF_SMALL_TABLE), f"the command needs some, though {lack}"
    return 0, lack


def automatic_split(
    examples: Sequence[Example], seed: int, needs_dev: bool, stratify: bool | None = None
) -> tuple[Split | None, str]:
    """Holds out the `automatic_share`, if it can. The line says what was chosen, and why."""
    fraction, reason = automatic_share([label for _, label in examples], needs_dev)
    if not fraction:
        return None, f"none: {reason}"
    try:
        chosen = split(examples, fraction, {}, "", seed=seed, stratify=stratify, by_content=True)
    except NoSplit:
        return None, "none: copies of a text stay together, and each label keeps a row to train on"
    return chosen, f"{chosen.is_held_out.sum():,} of {len(examples):,} rows: {reason}"


def split(
    examples: Iterable[Example],
    fraction: float,
    stored: Mapping[str, Any],
    path: str,
    *,
    seed: int = 0,
    stratify: bool | None = None,
    by_first_text: bool = False,
    by_content: bool = False,
) -> Split:
    """Holds out about `fraction` of each class. Copies stay on one side, and no class goes whole.

    Args:
        examples: Each one's texts and its label, which may be None.
        fraction: The share to hold out.
        stored: The `record` of the run that is continued or scored, whose split then holds.
        path: The examples' file, for messages.
        seed: Draws the examples.
        stratify: If true, even a class of two has a row held out. If false, classes get no shares.
        by_first_text: Whether all rows of a query stay together, too.
        by_content: Whether rows are drawn by their texts, and not by their positions. A table that
            has grown then holds out nearly the same old rows, which no earlier model has seen.
    """
    keys, labels = [], []
    checksum = 0
    for texts, label in examples:
        checksum = add_to_checksum(checksum, " ".join(texts))
        keys.append([_text_key(text, seed) for text in texts[:2]])
        labels.append(label)
    record = {"split": GROUPED, "split_rows": len(keys), "split_checksum": checksum}
    if "held_out" in stored:
        if any(stored[name] != value for name, value in record.items()):
            raise changed_file(path)
        packed = np.frombuffer(zlib.decompress(base64.b64decode(stored["held_out"])), np.uint8)
        is_held_out = np.unpackbits(packed, count=len(keys)).astype(bool)
        fraction = stored["eval_fraction"]
    else:
        groups = _groups(keys, by_first_text)
        if by_content:
            groups.sort(key=lambda rows: sum(keys[rows[0]]) % 2**64)
        else:
            groups = [groups[index] for index in ranks(len(groups), seed)]
        is_held_out = _draw(groups, labels, fraction, stratify)
    require_both_sides(is_held_out, fraction, path)
    # The rows are stored, and not only the seed, so that labels may be corrected afterwards.
    bits = np.packbits(is_held_out).tobytes()
    record["held_out"] = base64.b64encode(zlib.compress(bits)).decode()
    return Split(is_held_out, record | {"eval_fraction": fraction})


def warn_of_copies(train: Iterable[Example], dev: Iterable[Example], dev_path: str) -> None:
    """Says how many rows to evaluate on have the text of a training row."""
    trained = {sum(map(_text_key, texts)) for texts, _ in train}
    are_copies = [sum(map(_text_key, texts)) in trained for texts, _ in dev]
    if any(are_copies):
        console.warn(
            f"{dev_path}: {sum(are_copies):,} of its {counted(len(are_copies), 'row')} "
            f"{'is a copy' if sum(are_copies) == 1 else 'are copies'} of training rows, which "
            "makes its scores too good. Take the copies out of one file."
        )


def _text_key(text: str, seed: int = 0) -> int:
    """Most models cannot tell texts apart that differ only in case, spacing or Unicode form."""
    plain = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return int.from_bytes(hashlib.blake2b(f"{seed} {plain}".encode(), digest_size=8).digest())


def _groups(keys: list[list[int]], by_first_text: bool) -> list[list[int]]:
    """The rows that must stay together. A pair is the same in either order."""
    groups = collections.defaultdict(list)
    pairs = set(map(tuple, keys)) if by_first_text else set()
    for row, key in enumerate(keys):
        if by_first_text and tuple(reversed(key)) not in pairs:
            key = key[:1]
        groups[tuple(sorted(key))].append(row)
    return list(groups.values())


def _draw(
    groups: list[list[int]], labels: list[Label], fraction: float, stratify: bool | None
) -> np.ndarray:
    """Takes each class's first groups."""
    strata = _strata(labels)
    sizes = collections.Counter(strata)
    by_stratum = collections.defaultdict(list)
    for group in groups:
        rarest = min((strata[row] for row in group), key=sizes.__getitem__)
        by_stratum[None if stratify is False else rarest].append(group)

    counts = np.array([sum(map(len, own)) for own in by_stratum.values()])
    if stratify:
        quotas = np.round(counts * fraction)
    else:  # what rounding takes from one class goes to the next
        quotas = np.diff(np.round(counts.cumsum() * fraction), prepend=0)
    # Every class is scored, unless so many are rare that this would swell the share.
    if stratify or 2 * np.sum((quotas == 0) & (counts > 1)) <= quotas.sum():
        quotas = np.maximum(quotas, 1)

    is_held_out = np.zeros(len(labels), bool)
    trained = collections.Counter(name for label in labels for name in _classes(label))

    def hold_out(group: list[int]) -> bool:
        names = collections.Counter(name for row in group for name in _classes(labels[row]))
        if any(count == trained[name] for name, count in names.items()):
            return False
        trained.subtract(names)
        is_held_out[group] = True
        return True

    def hold_out_smallest(candidates: list[list[int]]) -> None:
        for group in sorted(candidates, key=len)[:-1]:
            if hold_out(group):
                return

    for own, quota in zip(by_stratum.values(), quotas, strict=True):
        wanted = quota
        for group in own:
            if len(group) <= 2 * wanted and hold_out(group):
                wanted -= len(group)
        if wanted == quota > 0:  # each group is larger than the share
            hold_out_smallest(own)
    if quotas.any() and not is_held_out.any():  # the share fell to classes that can spare no row
        hold_out_smallest(sorted(groups))
    return is_held_out


def _classes(label: Label) -> tuple[str, ...]:
    if isinstance(label, str):
        return (label,)
    return label if isinstance(label, tuple) else ()


def _strata(labels: Sequence[Any]) -> Sequence[Hashable]:
    """A row with several labels goes by its rarest, and a score by its band."""
    if isinstance(labels[0], tuple):
        counts = collections.Counter(label for own in labels for label in own)
        return [min(own, key=counts.__getitem__, default=None) for own in labels]
    if isinstance(labels[0], float):
        bands = min(_SCORE_BANDS, len(labels) // _SCORE_BANDS)
        return (np.searchsorted(np.sort(labels), labels) * bands // len(labels)).tolist()
    return labels


def split_by_position(
    labels: Sequence[Label], fraction: float, seed: int, stratify: bool
) -> np.ndarray:
    """Whether each row is held out, for a classifier whose record names no kind of split."""
    order = ranks(len(labels), seed)
    if not stratify:
        return order < round(len(labels) * fraction)
    strata = _strata(labels)
    classes = collections.defaultdict(list)
    for row in np.argsort(order):
        classes[strata[row]].append(row)
    is_held_out = np.zeros(len(labels), bool)
    for rows in classes.values():
        count = min(max(round(len(rows) * fraction), 1), len(rows) - 1)
        is_held_out[rows[:count]] = True
    return is_held_out


def ranks(count: int, seed: int) -> np.ndarray:
    """A permutation. RandomState, unlike numpy's newer generators, never changes its draws."""
    return np.random.RandomState(seed % 2**32).permutation(count)


def add_to_checksum(checksum: int, text: str, suffix: str = "") -> int:
    return zlib.crc32(f"{' '.join(text.split())}{suffix}\n".encode(), checksum)


def require_both_sides(is_held_out: np.ndarray, fraction: float, path: str) -> None:
    if is_held_out.all() or not is_held_out.any():
        raise NoSplit(
            f"--eval_fraction={fraction} holds out {is_held_out.sum()} of the {len(is_held_out)} "
            f"rows of {path}, since copies of a text stay together and each class keeps a row to "
            "train on. Choose a share that leaves rows on both sides, or give --eval_file."
        )


def require_share(fraction: float | None) -> None:
    if fraction is not None and not 0 <= fraction < 1:
        raise UserError(f"--eval_fraction is {fraction}. Give a share below 1, such as 0.1.")


def require_unseen(fraction: float, earlier: float) -> None:
    """`earlier` is the share that was held out when the model was trained."""
    if fraction > earlier:
        raise UserError(
            f"The model was trained with --eval_fraction={earlier:g}, so it has seen rows that "
            f"--eval_fraction={fraction} would score it on. Give an --eval_file, or train in a new "
            "--output_dir."
        )


def changed_file(path: str) -> UserError:
    return UserError(
        f"{path} has other rows, or another order, than in training, so the rows that are held "
        "out now would include some that the model was trained on. Give the file as it was, or an "
        "--eval_file, or train in a new --output_dir."
    )
