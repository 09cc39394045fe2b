"""The one way from a model's name to its files.

A name is a checkpoint, a folder, an archive or a model on the hub.
"""

import functools
import os
import re

from bertlib.configs import families
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.models import checkpoints, hub, huggingface
from bertlib.models.formats import keras_preset, model_garden, tensors
from bertlib.models.metadata import ModelMetadata
from bertlib.models.stored_model import CONFIG_NAME, RELEASE_PREFIX, StoredModel
from bertlib.models.weights import reading
from bertlib.tokenizer import stored, vocabulary
from bertlib.tokenizer.reading import find_vocab_file

# The files that stand for a format other than a checkpoint, the preferred ones first.
_WEIGHT_FILES = (*huggingface.WEIGHT_FILES, keras_preset.FILE_NAME, model_garden.GRAPH_NAME)
_ARCHIVE_SUFFIX = re.compile(r"\.(zip|tgz|tar|tar\.(gz|xz|bz2))$", re.IGNORECASE)


def find_model(name: files.Path, weights: bool = True) -> StoredModel:
    """Finds a model, and fetches or unpacks it if need be.

    Without `weights`, its config and vocabulary are enough.
    """
    name = os.fspath(name)
    path = os.path.expanduser(name)
    path = model_garden.enclosing_saved_model(path) or path
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", path)
    is_weights_file = huggingface.is_weights_file(path) or os.path.basename(path) in _WEIGHT_FILES
    if files.exists(prefix + ".index"):
        return describe_folder(name, os.path.dirname(prefix), [prefix])
    if files.is_dir(path):
        return _model_in(name, path, weights)
    if files.exists(path) and is_weights_file:
        return describe_folder(name, os.path.dirname(path), [path])
    if is_archive(path):
        return _model_in(name, _unpacked(path, files.size_and_time(path)), weights)
    if not hub.could_be_name(name):
        raise _not_found(name, prefix)
    model = _model_in(name, hub.download(name, weights), weights)
    model.metadata.base_model = name
    model.hub_name = hub.pinned_name(name, model.folder)
    return model


def is_archive(name: str) -> bool:
    return bool(_ARCHIVE_SUFFIX.search(name)) and files.exists(os.path.expanduser(name))


def beside_vocab(vocab_file: str) -> StoredModel:
    """The model that a vocabulary lies beside, without its weights."""
    beside = describe_folder(vocab_file, os.path.dirname(vocab_file), [])
    if os.path.basename(vocab_file) not in stored.FILE_NAMES:
        beside.metadata = ModelMetadata()  # which speaks of the folder's own alone
    return beside


def describe_folder(name: str, folder: str, weight_paths: list[str]) -> StoredModel:
    """The model that has these weights, if any, with what its folder says of it."""
    path = weight_paths[0] if weight_paths else ""
    model = StoredModel(name, folder, weight_paths, vocab_file=find_vocab_file(folder))
    has_their_config = huggingface.has_model_config(folder)
    has_our_config = files.exists(os.path.join(folder, CONFIG_NAME))
    if has_their_config and (huggingface.is_weights_file(path) or not has_our_config):
        model.config_file = os.path.join(folder, huggingface.CONFIG_NAME)
    elif has_our_config:
        model.config_file = os.path.join(folder, CONFIG_NAME)

    recorded = ModelMetadata.read(folder)
    with reading(path):
        if os.path.basename(path) == keras_preset.FILE_NAME:
            keras_preset.describe(model)
        elif os.path.basename(path) == model_garden.GRAPH_NAME:
            model_garden.describe_saved_model(model)
        elif path and tensors.is_object_based(path):
            model_garden.describe_checkpoint(model)
    is_other = bool(model.shown_config)
    if path and not recorded and not is_other:
        _describe_google_electra(model)
    has_their_files = has_their_config or files.exists(os.path.join(folder, stored.SETTINGS))
    if huggingface.is_weights_file(path) or (has_their_files and not recorded and not is_other):
        if model.has_config:
            model.config()  # another model type is a clearer refusal than its tokenizer
        model.metadata = huggingface.read_metadata(folder, name)
    if recorded:  # it may hold only the casing, where a model was saved beside a vocabulary
        known = {key: value for key, value in recorded.to_dict().items() if value is not None}
        model.metadata = model.metadata.updated(known)
    if model.metadata.do_lower_case is None:
        model.metadata.do_lower_case = _casing_by_name(folder)
    return model


def _model_in(name: str, folder: str, needs_weights: bool) -> StoredModel:
    names = files.list_dir(folder)
    paths = []
    if needs_weights:
        paths = _weights_in(folder, name)
    elif stored.VOCAB not in names and stored.SETTINGS not in names:
        # These formats keep their vocabulary in a place of their own.
        if keras_preset.is_in(folder):
            paths = [os.path.join(folder, keras_preset.FILE_NAME)]
        elif model_garden.GRAPH_NAME in names:
            paths = [os.path.join(folder, model_garden.GRAPH_NAME)]
    model = describe_folder(name, folder, paths)
    model.warn_if_unfinished()
    return model


def _weights_in(folder: str, name: str) -> list[str]:
    if series := checkpoints.for_inference(folder):
        return series
    names = files.list_dir(folder)
    prefixes = _checkpoints_among(names)
    if RELEASE_PREFIX in prefixes:
        prefixes = [RELEASE_PREFIX]
    if len(prefixes) > 1:
        raise UserError(f"{name} holds several checkpoints: {', '.join(prefixes)}. Name one.")
    if found := prefixes or [entry for entry in _WEIGHT_FILES if entry in names]:
        return [os.path.join(folder, found[0])]
    tensors.refuse_unread(name, names)
    raise UserError(
        f"{name} holds no weights: no TensorFlow checkpoint (NAME.index and NAME.data-*), nor "
        f"one of {', '.join(_WEIGHT_FILES)}. Give the folder that has them."
    )


def _checkpoints_among(names: list[str]) -> list[str]:
    finished = [name for name in names if not name.startswith(files.TEMPORARY_PREFIX)]
    return [name.removesuffix(".index") for name in finished if name.endswith(".index")]


def _not_found(name: str, prefix: str) -> UserError:
    if files.exists(prefix):
        tensors.refuse_unread(name, [os.path.basename(prefix)])
    others = _checkpoints_among(files.list_dir(os.path.dirname(prefix)))
    hint = f" Its folder has {', '.join(others)}." if others else ""
    cause = "is not a model" if files.exists(name) else "does not exist"
    return UserError(
        f"The checkpoint {name} {cause}: there is no {os.path.basename(prefix)}.index.{hint} Give "
        "a TensorFlow checkpoint's prefix, a model's folder or archive, or a hub name."
    )


@functools.cache
def _unpacked(archive: str, _size_and_time: tuple[int, int]) -> str:
    """The folder of the one model in an archive. It lasts until the process ends."""
    # The archive's name may state the casing, so the folder gets it.
    stem = _ARCHIVE_SUFFIX.sub("", os.path.basename(archive)).lstrip(".")
    top = os.path.join(tensors.scratch_folder(), stem)
    files.unpack(archive, top)
    found = []
    for folder, inner, names in os.walk(top):
        inner[:] = sorted(name for name in inner if not name.startswith((".", "__MACOSX")))
        if any(re.fullmatch(r"[^.].*\.(index|pb|h5|safetensors|bin)", name) for name in names):
            found.append(folder)
            inner.clear()
    if len(found) != 1:
        names = [os.path.relpath(folder, top) for folder in found[:5]]
        cause = f"several models ({', '.join(names)})" if found else "no model's weights"
        raise UserError(f"{archive} holds {cause}. Unpack it, and give one model's folder.")
    return found[0]


def _describe_google_electra(model: StoredModel) -> None:
    """Those checkpoints come without a config. A look at the index spares others the opening."""
    prefix = model.weight_paths[0]
    index = prefix + ".index"
    if not files.exists(index) or b"electra/" not in files.read_bytes(index):
        return
    stated = model.config() if model.config_file else {}
    with reading(prefix):
        shapes = {name: tensor.shape for name, tensor in tensors.in_checkpoint(prefix).items()}
        if not families.is_google_electra(shapes) or stated.get("model_type") == "electra":
            return
        config = families.google_electra_config(shapes) | stated | {"model_type": "electra"}
    model.shown_config = huggingface.translate_config(config, model.name)


def _casing_by_name(folder: str) -> bool | None:
    """Google's releases state their casing in the folder's name, also in the hub's cache."""
    folder = folder if files.is_remote(folder) else os.path.abspath(folder)
    folder = folder.removesuffix("/tmp/temp_dir/raw")  # where Model Garden's archives keep it
    cached = re.search(r"models--google--bert_([^/]+)/snapshots/", folder)
    release = cached[1] if cached else os.path.basename(folder.rstrip("/"))
    return vocabulary.release_casing(f"/{release}/{RELEASE_PREFIX}")
