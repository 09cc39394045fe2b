"""Writes a model's folder: weights, config, tokenizer, metadata and sentence settings."""

import os
from collections.abc import Mapping
from typing import Any

from bertlib.data import files
from bertlib.errors import UserError
from bertlib.models import dense_modules
from bertlib.models.metadata import ModelMetadata, read_json
from bertlib.models.stored_model import CONFIG_NAME, RELEASE_PREFIX, StoredModel
from bertlib.models.weights import write_checkpoint
from bertlib.tokenizer import stored
from bertlib.tokenizer.reading import find_vocab_file, read_tokenizer
from bertlib.tokenizer.stored import StoredTokenizer


def save(
    folder: files.Path,
    values: Mapping[str, Any],
    config: Mapping[str, Any],
    tokenizer: StoredTokenizer | list[str] | None,
    metadata: ModelMetadata,
    overwrite: bool = False,
) -> None:
    """Writes a model as Google's releases are laid out, with its metadata beside it.

    `values` are its arrays or variables, by their names in a checkpoint.
    """
    folder = os.fspath(folder)
    names = files.list_dir(folder)
    if any(name.startswith("model.ckpt-") for name in names):
        raise UserError(f"{folder} holds the checkpoints of a training run. Choose a new folder.")
    own = (f"{RELEASE_PREFIX}.index", CONFIG_NAME, "model.safetensors", *stored.FILE_NAMES)
    taken = [name for name in own if name in names]
    if taken and not overwrite:
        raise UserError(f"{folder} already holds {', '.join(taken)}. Choose a new folder.")
    files.make_dirs(folder)
    write_checkpoint(os.path.join(folder, RELEASE_PREFIX), values)
    write_description(folder, config, tokenizer, metadata, overwrite)


def write_description(
    folder: str,
    config: Mapping[str, Any],
    tokenizer: StoredTokenizer | list[str] | None,
    metadata: ModelMetadata,
    overwrite: bool = False,
) -> None:
    """Writes the metadata, and the config and tokenizer unless the folder has them already."""
    config_path = os.path.join(folder, CONFIG_NAME)
    if overwrite or not files.exists(config_path):
        files.write_json(config_path, dict(config))
    if isinstance(tokenizer, list):
        tokenizer = StoredTokenizer(tokenizer)
    earlier = find_vocab_file(folder)
    if tokenizer and (overwrite or not earlier):
        if earlier and not _holds(earlier, tokenizer):  # its settings would apply to the new one
            for name in stored.FILE_NAMES:
                files.remove(os.path.join(folder, name))
        tokenizer.write(folder)
    elif tokenizer and earlier:
        tokenizer.update_settings(read_tokenizer(earlier))
    metadata.write(folder)


def _holds(vocab_file: str, tokenizer: StoredTokenizer) -> bool:
    try:
        return read_tokenizer(vocab_file) == tokenizer
    except UserError:
        return False


def copy_sentence_files(model: StoredModel, folder: str, max_length: int | None = None) -> None:
    """Gives another folder the model's sentence settings, in place of any that it has."""
    contents = {name: read_json(model.folder, name) for name in model.sentence_files()}
    remove_sentence_files(folder)
    for name, content in contents.items():
        if max_length:
            _replace_lengths(content, max_length)
        files.write_json(os.path.join(folder, name), content)
    dense_modules.copy_weights(model, folder)


def _replace_lengths(settings: object, length: int) -> None:
    """sentence-transformers takes a length from any of several keys, some of them nested."""
    if not isinstance(settings, dict):
        return
    for key, value in settings.items():
        if value and key in ("max_seq_length", "model_max_length", "max_length"):
            settings[key] = length
        _replace_lengths(value, length)


def remove_sentence_files(folder: str) -> None:
    """Deletes the sentence settings of a model that another is replacing."""
    for name in StoredModel(folder, folder).sentence_files():
        files.remove(os.path.join(folder, name))
