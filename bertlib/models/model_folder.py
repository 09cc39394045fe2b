"""What lies beside a model's weights: its config, its tokenizer and its metadata."""

import os
import re
from collections.abc import Mapping
from typing import Any

from bertlib.data import files
from bertlib.errors import UserError
from bertlib.models import weights
from bertlib.models.metadata import ModelMetadata
from bertlib.tokenizer import stored
from bertlib.tokenizer.stored import StoredTokenizer

CONFIG_NAME = "bert_config.json"
VOCAB_NAME = stored.VOCAB
TRAIN_LOG_NAME = "train_log.jsonl"
EVAL_LOG_NAME = "eval_log.jsonl"
RELEASE_PREFIX = "bert_model.ckpt"

_OWN_NAME = re.compile(
    r"checkpoint|(vocab|merges|eval_results)\.txt|(train|eval)_log\.jsonl"
    r"|(bert_record|export|modules|vocab|tokenizer|added_tokens|special_tokens_map)\.json"
    r"|config_\w+\.json|(.*[._])?(config|state|index)\.json"
    r"|.*\.(index|meta|data-\d+-of-\d+|safetensors|h5|keras|model)"
)


def describe(
    folder: str,
    config: Mapping[str, Any],
    tokenizer: StoredTokenizer | list[str] | None,
    metadata: ModelMetadata,
    overwrite: bool = False,
) -> None:
    """Writes the metadata, and the config and tokenizer unless the folder has them already."""
    config_path, earlier = os.path.join(folder, CONFIG_NAME), stored.find(folder)
    if overwrite or not files.exists(config_path):
        files.write_json(config_path, dict(config))
    tokenizer = StoredTokenizer(tokenizer) if isinstance(tokenizer, list) else tokenizer
    if tokenizer and (overwrite or not earlier):
        if earlier and not _holds(earlier, tokenizer):  # its settings would apply to the new one
            for name in set(files.list_dir(folder)).intersection(stored.FILE_NAMES):
                files.remove(os.path.join(folder, name))
        tokenizer.write(folder)
    metadata.write(folder)


def _holds(vocab_file: str, tokenizer: StoredTokenizer) -> bool:
    try:
        return stored.read(vocab_file) == tokenizer
    except UserError:
        return False


def save(
    folder: files.Path,
    tensors: Mapping[str, Any],
    config: Mapping[str, Any],
    tokenizer: StoredTokenizer | list[str] | None,
    metadata: ModelMetadata,
    overwrite: bool = False,
) -> None:
    """Writes a model as Google's releases are laid out, with its metadata beside it."""
    folder = os.fspath(folder)
    names = files.list_dir(folder)
    if any(name.startswith("model.ckpt-") for name in names):
        raise UserError(f"{folder} holds the checkpoints of a training run. Choose a new folder.")
    own = (f"{RELEASE_PREFIX}.index", CONFIG_NAME, "model.safetensors", *stored.FILE_NAMES)
    taken = [name for name in own if name in names]
    if taken and not overwrite:
        raise UserError(f"{folder} already holds {', '.join(taken)}. Choose a new folder.")
    files.make_dirs(folder)
    weights.write_checkpoint(os.path.join(folder, RELEASE_PREFIX), tensors)
    describe(folder, config, tokenizer, metadata, overwrite)


def own_files(folder: str) -> list[str]:
    """The files of a model in any format, which no output may replace.

    A model's links count too, or one of them could lead an output to a file elsewhere.
    """
    names = files.list_dir(folder)
    is_model = not {CONFIG_NAME, "config.json"}.isdisjoint(names)
    paths = []
    for name in names:
        path = os.path.join(folder, name)
        if re.fullmatch(r"\d+_[A-Z]\w+", name):  # a sentence-transformers module
            paths += own_files(path)
        elif _OWN_NAME.fullmatch(name) or is_model and os.path.islink(path):
            paths += [] if os.path.isdir(path) else [path]
    return paths
