"""Chooses the text and label columns of a user's table, so that they agree from file to file."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from bertlib import console
from bertlib.data import table_files
from bertlib.data.delimited import Hints, is_column_number
from bertlib.data.table import Table
from bertlib.errors import UserError, listed

# Used where no flag names the columns.
USUAL_TEXTS = (
    ["text_a", "text_b"],
    ["sentence1", "sentence2"],
    ["premise", "hypothesis"],
    ["question1", "question2"],
    ["question", "sentence"],
    ["text"],
    ["sentence"],
)
_USUAL_LABELS = (["label"], ["labels"], ["score"])
# What pandas, R, Spark, Polars, spreadsheets and databases call a column that has no name.
_MADE_UP_NAME = re.compile(
    r"|Unnamed.*|X|__EMPTY.*|(\.\.\.|X\.?|V|F|Var|_c?|_duplicated_|(?i:column|field)[ _]?)\d+"
)


class Columns(NamedTuple):
    """Where the training file had them."""

    texts: list[int]
    labels: list[int]
    text_names: list[str]  # empty without a header
    label_names: list[str]
    width: int
    by_number: bool  # whether the user gave the texts by position


class Request(NamedTuple):
    """The columns that the flags name. Those left empty follow `trained`, or are usual ones."""

    texts: list[str]
    labels: list[str]
    trained: Columns | None
    with_labels: bool


def open_table(
    path: str, options: table_files.Options, request: Request, known_labels: Sequence[str]
) -> tuple[Table, Columns]:
    trained = request.trained
    if trained and options.header is False:
        trained = trained._replace(by_number=True)
    text_choices = _choices(
        request.texts,
        (trained.text_names, trained.texts, trained.by_number) if trained else None,
        USUAL_TEXTS,
    )
    label_choices: list[list[str]] = [[]]
    if request.with_labels:
        label_choices = _choices(
            request.labels,
            (trained.label_names, trained.labels, trained.by_number) if trained else None,
            _USUAL_LABELS,
        )
    name_sets = [
        names
        for texts in text_choices
        for labels in label_choices
        if (names := [name for name in texts + labels if not is_column_number(name)])
    ]
    last_resort = text_choices[-1] + label_choices[-1]
    numbers = list(map(int, last_resort)) if all(map(is_column_number, last_resort)) else []
    hints = Hints(
        name_sets,
        numbers,
        numbers[-1] if numbers and request.with_labels else None,
        known_labels,
        bool(trained.text_names) if trained else None,
    )
    table = table_files.open_table(path, options, hints)

    texts = next((names for names in text_choices if all(map(table.has, names))), text_choices[-1])
    by_number = all(map(is_column_number, texts))
    if trained and by_number and list(map(int, texts)) == trained.texts:
        texts = _allow_for_missing_label(table, texts, trained, request)
    labels = next(
        (names for names in label_choices if all(map(table.has, names))), label_choices[-1]
    )
    if not (request.texts or trained or all(map(table.has, texts))):
        raise _not_given(table, "text_columns", "text")
    if not (request.labels or trained or all(map(table.has, labels))):
        raise _not_given(table, "label_column", "label")
    if trained and table.width == 1 and not by_number and not table.has(texts[0]):
        raise UserError(
            f"{path} has no column {listed(texts)}. If each line is a text, give --noheader; "
            "if the first line is a header, give its name as --text_columns."
        )
    text_at = [table.find(name, "text_columns") for name in texts]
    label_at = [table.find(name, "label_column") for name in labels]
    if len(set(text_at + label_at)) < len(text_at + label_at):
        raise UserError(f"{path}: --text_columns and --label_column name one column twice.")
    if trained and len(text_at) != len(trained.texts):
        console.warn(
            f"--text_columns gives {len(text_at)} texts a row, but the model was trained "
            f"on {len(trained.texts)}."
        )

    table.text_columns, table.label_columns = text_at, label_at

    def names_at(positions: list[int]) -> list[str]:
        return [table.names[at] or str(at) for at in positions] if table.names else []

    if trained and table.names and not trained.text_names:
        console.warn(
            f"{path}: {listed(table.names)} is taken as a header, though the training file had "
            "none. If it is a row, give --noheader."
        )
    return table, Columns(
        text_at, label_at, names_at(text_at), names_at(label_at), table.width, by_number
    )


def nameless_after_texts(table: Table, columns: Columns) -> list[int]:
    """The columns into which a text without quotes may have run on."""
    found: list[int] = []
    for at, name in enumerate(table.names):
        is_free = at not in columns.texts + columns.labels
        if is_free and at - 1 in columns.texts + found and _MADE_UP_NAME.fullmatch(name):
            found.append(at)
    return found


def _choices(
    given: list[str],
    trained: tuple[list[str], list[int], bool] | None,
    usual: Sequence[list[str]],
) -> list[list[str]]:
    """Ways to name the columns, best first."""
    if not trained:
        return [given] if given else list(usual)
    names, positions, by_number = trained
    numbers = list(map(str, positions))
    if given and given != numbers:
        return [given]
    # The names come first, so that a file with its columns in another order is still read well.
    return ([names] if names else []) + ([numbers] if given or by_number or not names else [])


def _allow_for_missing_label(
    table: Table, texts: list[str], trained: Columns, request: Request
) -> list[str]:
    """Positions move if a file to predict leaves out a label that stood before the text."""
    if request.with_labels or table.width >= trained.width:
        return texts
    if table.width == len(texts):
        return [str(sorted(trained.texts).index(at)) for at in trained.texts]
    if all(label > max(trained.texts) for label in trained.labels):
        return texts
    message = (
        f"{table.path} has {table.width} columns and the training file had {trained.width}, "
        f"so the text may no longer be in column {', '.join(texts)}."
    )
    if not request.texts:
        raise UserError(f"{message} Give --text_columns.")
    console.warn(f"{message} If it is not, predict in a command of its own, with --text_columns.")
    return texts


def _not_given(table: Table, flag: str, content: str) -> UserError:
    return UserError(
        f"{table.path}: which column holds the {content}? {table.describe_columns()} "
        f"Give --{flag} a name, or a number counted from 0."
    )
