"""Fetching a model from the Hugging Face hub, by NAME or NAME@REVISION. No pickle is fetched."""

import contextlib
import fnmatch
import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from bertlib.configs import families
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.models import huggingface
from bertlib.models.formats import keras_preset, tensors
from bertlib.models.weights import reading
from bertlib.tokenizer import stored
from bertlib.tokenizer.reading import find_vocab_file

_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\w[\w.+-]*(?:/\w[\w.+-]*)*))?")
_FILE_SUFFIX = re.compile(r"\.(ckpt|safetensors|index|bin|h5|pb|zip|tar|tgz)\b")
_COMMIT = re.compile(r"[0-9a-f]{40}")
# Each format's files, the preferred format first.
_WEIGHTS = (
    huggingface.SAFETENSORS_FILES,
    huggingface.H5_FILES,
    (keras_preset.FILE_NAME, keras_preset.TASK_WEIGHTS),
)
SENTENCE_FILES = ("modules.json", "*sentence*.json", "*Pooling/config.json")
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


def pinned_name(name: str, folder: str) -> str:
    """NAME@COMMIT, for a model's folder in the hub's cache."""
    return f"{name.partition('@')[0]}@{os.path.basename(folder)}"


def cached_folder(name: str) -> str | None:
    """Where the hub's cache has what a name last stood for. NAME@main is always to be asked for."""
    if not could_be_name(name) or files.exists(f"{name}.index") or name.endswith("@main"):
        return None
    storage = _storage(name)
    revision = name.partition("@")[2] or "main"
    with contextlib.suppress(OSError, ValueError):  # a commit stands for itself
        revision = Path(storage, "refs", revision).read_text()
    return os.path.join(storage, "snapshots", revision)


def _storage(name: str) -> str:
    from huggingface_hub import constants

    own = f"models/{name.partition('@')[0]}".replace("/", "--")
    return os.path.join(os.path.realpath(os.path.expanduser(constants.HF_HUB_CACHE)), own)


def _has_all(folder: str, patterns: Sequence[str]) -> bool:
    """Whether the cache's list of a commit's files shows that none of these is left to fetch.

    The client would find the same, but importing it takes longer than a converted model's start.
    """
    snapshots, commit = os.path.split(folder)
    try:
        listing = Path(snapshots).with_name("trees") / f"{commit}.json"
        listed = json.loads(listing.read_bytes())["files"]
    except (OSError, ValueError, LookupError):
        return False
    wanted = (path for pattern in patterns for path in fnmatch.filter(listed, pattern))
    return os.path.isdir(folder) and all(Path(folder, path).exists() for path in wanted)


def download(name: str, weights: bool) -> str:
    """Fetches a model, with or without its weights, and gives its folder in the hub's cache."""
    folder = _fetch(name, name.partition("@")[2], [*stored.FILE_NAMES, *keras_preset.TEXT_FILES])
    commit = os.path.basename(folder)
    if not find_vocab_file(folder) and not keras_preset.is_in(folder):  # as DeBERTa-v3
        with contextlib.suppress(UserError):  # offline; what needs a tokenizer names its lack
            _fetch(name, commit, stored.SENTENCEPIECE_NAMES)
    if not weights:
        return folder
    formats: Sequence[Sequence[str]] = _WEIGHTS
    if os.path.exists(config := os.path.join(folder, huggingface.CONFIG_NAME)):
        keys = huggingface.read_config(config)  # refuses an unknown kind before its weights come
        if families.of(keys) is not families.BERT:  # the other formats are read for BERT alone
            formats = [huggingface.SAFETENSORS_FILES]
    with contextlib.suppress(UserError):  # offline; what needs these asks again with `add_files`
        # With every step's config, or the digest would change once another program fetched them.
        _fetch(name, commit, [*SENTENCE_FILES, "[0-9]*/config.json"])
        if huggingface.answers_questions(folder):
            _fetch(name, commit, [huggingface.CARD_NAME])

    for patterns in formats:
        if not os.path.exists(os.path.join(folder, huggingface.SAFETENSORS_FILES[0])):
            _fetch(name, commit, patterns, show_progress=True)
        present = [entry for entry in patterns if entry in os.listdir(folder)]
        if not present:
            continue
        if present[0].endswith(".json"):
            index = os.path.join(folder, present[0])
            with reading(index):
                shards = [os.path.relpath(shard, folder) for shard in huggingface.shards(index)]
            shards = [shard for shard in shards if shard.endswith((".safetensors", ".h5"))]
            _fetch(name, commit, shards, show_progress=True)
        return folder
    with _client(name) as client:
        names = client.HfApi().list_repo_files(name.partition("@")[0], revision=commit)
    tensors.refuse_unread(name, names)
    raise UserError(f"{name} on the model hub has no model.safetensors. Choose another model.")


def add_files(name: str, folder: str, patterns: Sequence[str]) -> None:
    """If the folder is the hub's copy of that model, fetches more files of the same commit.

    Offline, it refuses a cache that lacks some of them, or cannot show that the model has none.
    The later patterns count only for a model that has the first.
    """
    repo = name.partition("@")[0]
    snapshots, commit = os.path.split(folder)
    if os.path.basename(os.path.dirname(snapshots)) != f"models/{repo}".replace("/", "--"):
        return
    if _has_all(folder, patterns):
        return
    with contextlib.suppress(UserError):  # its message would not name the files
        _fetch(name, commit, patterns)
    wanted = list(patterns)
    doubt = ""
    with _client(name) as client:
        try:
            listed = [entry.path for entry in client.get_cached_repo_tree(repo, revision=commit)]
            wanted = [path for pattern in patterns for path in fnmatch.filter(listed, pattern)]
        except client.errors.CachedRepoTreeNotFoundError:  # as when transformers filled the cache
            first = client.try_to_load_from_cache(repo, patterns[0], revision=commit)
            if first is not None and not isinstance(first, str):  # the hub has said there is none
                return
            doubt = " (if the model has any)"
    if missing := [pattern for pattern in wanted if not glob.glob(pattern, root_dir=folder)]:
        raise UserError(
            f"The cached copy of {name} lacks {', '.join(missing)}{doubt}, and the hub did not "
            "answer. Run the command once online."
        )


def _fetch(name: str, revision: str, patterns: Sequence[str], show_progress: bool = False) -> str:
    # With config.json something matches, which keeps the client from warning.
    wanted = [huggingface.CONFIG_NAME, *patterns]
    if _COMMIT.fullmatch(revision):
        folder = os.path.join(_storage(name), "snapshots", revision)
        if _has_all(folder, wanted):
            return folder
    with (
        _client(name) as client,
        contextlib.nullcontext() if show_progress else client.utils.disable_progress_bars(),
    ):
        repo = name.partition("@")[0]
        return client.snapshot_download(repo, revision=revision or None, allow_patterns=wanted)


@contextlib.contextmanager
def _client(name: str) -> Iterator[ModuleType]:
    import huggingface_hub.utils

    try:
        yield huggingface_hub
    except Exception as error:  # the client raises its HTTP library's errors too
        kind = type(error).__name__
        if kind == "IncompleteSnapshotError":  # whose message names the missing files
            raise UserError(str(error)) from error
        other = f"did not deliver it ({kind}). Check the connection, or give a local folder"
        raise UserError(
            f"{name} is no checkpoint or folder here, and the model hub "
            f"{_REFUSALS.get(kind, other)}."
        ) from error
