"""Turns a call from Python into settings, with its data standing where files would."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from bertlib.data.files import MemoryFile, Path
from bertlib.data.table import UNNAMED_INDEX
from bertlib.errors import UserError

# A path, a list of dicts, a pandas DataFrame or a Hugging Face Dataset. Neither is imported.
# A classifier or tagger also trains on a list of paths.
Data = Path | Sequence[Path] | Iterable[Mapping[str, Any]]

_PATH = re.compile(r"[/*]|\.\w+$")


def as_file(data: Any, name: str) -> str:
    """A path stays one. Rows become JSON Lines, so that line n in a message is row n, from 1."""
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    index_name = None
    if hasattr(data, "columns") and hasattr(data, "to_dict"):
        data, index_name = _frame_rows(data, name)
    lines = (json.dumps(row, default=_plain) + "\n" for row in _rows(data, name))
    file = MemoryFile.holding("".join(lines).encode(), f"the {name} data")
    file.index_name = index_name
    return file


def data_settings(
    settings: Mapping[str, Any], **data: Data | Mapping[str, str] | None
) -> dict[str, Any]:
    """Adds do_train and train_file for train=, and the like. `Files` name their own settings."""
    values: dict[str, Any] = {}
    for action, rows in data.items():
        if action == "train":
            rows = _joined_paths(rows)
        if rows is not None:
            named = rows if isinstance(rows, Files) else {f"{action}_file": as_file(rows, action)}
            if twice := [name for name in named if settings.get(name) is not None]:
                raise UserError(f"Give {action} or {twice[0]}, but not both.")
            values |= {f"do_{action}": True, **named}
    for name, value in settings.items():
        if value is not None or name not in values:
            values[name] = _joined_paths(value) if name == "train_file" else value
    return values


def _joined_paths(data: Any) -> Any:
    """A list of files, as --train_file takes several. Anything else stays as it is."""
    if not isinstance(data, list | tuple) or not data:
        return data
    if not all(isinstance(item, str | os.PathLike) for item in data):
        return data
    # Sentences are no paths, and get a message of their own.
    if not any(isinstance(item, os.PathLike) or _PATH.search(item) for item in data):
        return data
    return ",".join(map(os.fspath, data))


class Files(dict[str, str]):
    """Data whose files have other settings' names."""


def _frame_rows(frame: Any, name: str) -> tuple[list[dict[str, Any]], str | None]:
    """A DataFrame's rows, and the name of the last column if that holds its index."""
    if len(set(frame.columns)) < len(frame.columns):
        raise UserError(f"{name} has two columns of one name. Rename or drop one.")
    rows = frame.to_dict("records")
    index_name = frame.index.name
    if index_name is None and name in ("corpus", "queries"):  # whose rows need ids
        index_name = UNNAMED_INDEX
    if index_name is None or index_name in frame.columns:
        return rows, index_name
    for row, label in zip(rows, frame.index, strict=True):
        row[index_name] = "-".join(map(str, label)) if isinstance(label, tuple) else label
    return rows, str(index_name)


def _rows(data: Any, name: str) -> Iterator[dict[str, Any]]:
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise UserError(
            f"{name} is a {type(data).__name__}. Give a path, a list of dicts, a DataFrame, or "
            "one split of a Dataset."
        )
    features = getattr(data, "features", None) or {}
    for number, row in enumerate(data, 1):
        if isinstance(row, str) and name in ("predict", "corpus", "queries"):
            row = {"text": row}
        if not isinstance(row, Mapping):
            raise UserError(f"{name}, row {number} is {row!r:.60}, but must be a dict of columns.")
        yield {str(key): _cell(value, features.get(key)) for key, value in row.items()}


def _cell(value: Any, feature: Any) -> Any:
    """A Dataset holds a class by its number, and -1 for none. pandas has NaN for an empty cell."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_cell(item, feature.feature) for item in value]
    if isinstance(value, int) and hasattr(feature, "names"):
        return feature.names[value] if value >= 0 else None
    return None if isinstance(value, float) and value != value else value


def _plain(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.tolist() if hasattr(value, "tolist") else str(value)
