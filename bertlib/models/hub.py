"""Fetching a model from the Hugging Face hub, by NAME or NAME@REVISION. No pickle is fetched."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from types import ModuleType

from bertlib.data import files
from bertlib.errors import UserError
from bertlib.models import huggingface
from bertlib.models.formats import keras_preset, tensors
from bertlib.tokenizer import stored

_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\w[\w.+-]*(?:/\w[\w.+-]*)*))?")
_FILE_SUFFIX = re.compile(r"\.(ckpt|safetensors|index|bin|h5|pb|zip|tar|tgz)\b")
# Each format's files, the preferred format first. If its first name is there, it is whole.
_WEIGHTS = (
    (*huggingface.SAFETENSORS_FILES, "model-*.safetensors"),
    (*huggingface.H5_FILES, "tf_model-*.h5"),
    ("*.weights.h5", keras_preset.FILE_NAME),
)
_SENTENCE_FILES = ("modules.json", "*sentence*.json", "*Pooling/config.json")
_REFUSALS = {
    "GatedRepoError": "has it as a gated model. Accept its terms on its page there, then log in "
    "with `hf auth login` or set HF_TOKEN",
    "RepositoryNotFoundError": "has no model of that name. Check it, or for a private model log "
    "in with `hf auth login` or set HF_TOKEN",
    "RevisionNotFoundError": "has no such revision of it. After the @, give a branch, a tag or a "
    "commit",
}


def could_be_name(name: str) -> bool:
    """Whether to ask the hub. A mistyped path should be named as such, and not be sent there."""
    match = _NAME.fullmatch(name)
    if not match or _FILE_SUFFIX.search(match[1]) or files.exists(name):
        return False
    # "google" or "bert" may well be a folder here too, but not one that holds a model.
    return not files.exists(os.path.join(match[1].split("/")[0], "bert_config.json"))


def download(name: str, weights: bool) -> str:
    """Fetches a model, with or without its weights, and gives its folder in the hub's cache."""
    small_files = [*stored.FILE_NAMES, *keras_preset.TEXT_FILES, *_SENTENCE_FILES]
    folder = _fetch(name, name.partition("@")[2], small_files)
    if not weights:
        return folder
    if os.path.exists(config := os.path.join(folder, huggingface.CONFIG_NAME)):
        huggingface.read_config(config)  # refuses another kind of model before its weights come
    commit = os.path.basename(folder)
    for patterns in _WEIGHTS:
        if patterns[0] not in os.listdir(folder):
            _fetch(name, commit, patterns, show_progress=True)
        if not set(patterns).isdisjoint(os.listdir(folder)):
            return folder
    with _client(name) as client:
        names = client.HfApi().list_repo_files(name.partition("@")[0], revision=commit)
    tensors.refuse_unread(name, names)
    raise UserError(f"{name} on the model hub has no model.safetensors. Choose another model.")


def add_files(name: str, folder: str, patterns: Sequence[str]) -> None:
    """If the folder is the hub's copy of that model, fetches more files of the same commit."""
    cached_as = f"models/{name.partition('@')[0]}".replace("/", "--")
    snapshots, commit = os.path.split(folder)
    if os.path.basename(os.path.dirname(snapshots)) == cached_as:
        _fetch(name, commit, patterns)


def _fetch(name: str, revision: str, patterns: Sequence[str], show_progress: bool = False) -> str:
    with (
        _client(name) as client,
        contextlib.nullcontext() if show_progress else client.utils.disable_progress_bars(),
    ):
        # With config.json something matches, which keeps the client from warning.
        wanted = [huggingface.CONFIG_NAME, *patterns]
        repo = name.partition("@")[0]
        return client.snapshot_download(repo, revision=revision or None, allow_patterns=wanted)


@contextlib.contextmanager
def _client(name: str) -> Iterator[ModuleType]:
    import huggingface_hub.utils

    try:
        yield huggingface_hub
    except Exception as error:  # the client raises its HTTP library's errors too
        kind = type(error).__name__
        other = f"did not deliver it ({kind}). Check the connection, or give a local folder"
        raise UserError(
            f"{name} is no checkpoint or folder here, and the model hub "
            f"{_REFUSALS.get(kind, other)}."
        ) from error
