"""What lies beside a model's weights: its config, its vocabulary and the port's record."""

import os
from collections.abc import Mapping
from typing import Any

from bertlib.errors import UserError
from bertlib.io import files, text_files
from bertlib.storage import weights

CONFIG_NAME = "bert_config.json"
VOCAB_NAME = "vocab.txt"
RECORD_NAME = "bert_record.json"
RELEASE_PREFIX = "bert_model.ckpt"
FORMAT_VERSION = 1

Record = dict[str, Any]


def read_record(folder: str) -> Record:
    """The folder's record of casing, task, labels and flags; empty if it has none."""
    path = os.path.join(folder, RECORD_NAME)
    if not files.exists(path):
        return {}
    record = text_files.read_json(path, limit=text_files.MAX_CONFIG_SIZE)
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{path} has no format_version. Restore the file, or delete it.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Install a newer release."
        )
    return record


def write_record(folder: str, record: Record) -> None:
    files.write_json(os.path.join(folder, RECORD_NAME), record | {"format_version": FORMAT_VERSION})


def describe(
    folder: str,
    config: Mapping[str, Any],
    tokens: list[str] | None,
    record: Record,
    overwrite: bool = False,
) -> None:
    """Writes the record, and the config and vocabulary unless the folder has them already."""
    config_path, vocab_path = os.path.join(folder, CONFIG_NAME), os.path.join(folder, VOCAB_NAME)
    if overwrite or not files.exists(config_path):
        files.write_json(config_path, dict(config))
    if tokens is not None and (overwrite or not files.exists(vocab_path)):
        files.write_text(vocab_path, "".join(f"{token}\n" for token in tokens))
    write_record(folder, record)


def save(
    folder: files.Path,
    tensors: Mapping[str, Any],
    config: Mapping[str, Any],
    tokens: list[str] | None,
    record: Record,
    overwrite: bool = False,
) -> None:
    """Writes a model as Google's releases are laid out, with a record beside it."""
    folder = os.fspath(folder)
    names = files.list_dir(folder)
    if any(name.startswith("model.ckpt-") for name in names):
        raise UserError(f"{folder} holds the checkpoints of a training run. Choose a new folder.")
    taken = [
        name
        for name in (f"{RELEASE_PREFIX}.index", CONFIG_NAME, VOCAB_NAME, "model.safetensors")
        if name in names
    ]
    if taken and not overwrite:
        raise UserError(f"{folder} already holds {', '.join(taken)}. Choose a new folder.")
    files.make_dirs(folder)
    weights.write_checkpoint(os.path.join(folder, RELEASE_PREFIX), tensors)
    describe(folder, config, tokens, record, overwrite)
