"""A model on disk: the one way from a name to its files, and the writing of its folder.

A name is a checkpoint, a folder, an archive or a model on the hub.
"""

import contextlib
import dataclasses
import fnmatch
import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeVar

import tokenization
from bertlib import console
from bertlib.configs import families, model_config
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.models import checkpoints, dense_modules, hub, huggingface
from bertlib.models.formats import keras_preset, model_garden, tensors
from bertlib.models.metadata import FILE_NAME as METADATA_NAME
from bertlib.models.metadata import ModelMetadata, read_json
from bertlib.models.weights import (
    DamagedCheckpoint,
    Weights,
    open_weights,
    reading,
    write_checkpoint,
)
from bertlib.tokenizer import stored, vocabulary
from bertlib.tokenizer.interface import PLAIN, Tokenizer
from bertlib.tokenizer.stored import StoredTokenizer

CONFIG_NAME = "bert_config.json"
RELEASE_PREFIX = "bert_model.ckpt"

# The files that stand for a format other than a checkpoint, the preferred ones first.
_WEIGHT_FILES = (*huggingface.WEIGHT_FILES, keras_preset.FILE_NAME, model_garden.GRAPH_NAME)
_ARCHIVE_SUFFIX = re.compile(r"\.(zip|tgz|tar|tar\.(gz|xz|bz2))$", re.IGNORECASE)
_OWN_NAME = re.compile(
    r"checkpoint|(vocab|merges|eval_results)\.txt|(train|eval)_log\.jsonl"
    r"|(bert_record|export|modules|vocab|tokenizer|added_tokens|special_tokens_map)\.json"
    r"|config_\w+\.json|(.*[._])?(config|state|index)\.json"
    r"|.*\.(index|meta|data-\d+-of-\d+|safetensors|h5|keras|model)"
)

Result = TypeVar("Result")


@dataclasses.dataclass
class StoredModel:
    """A model's config, tokenizer, weights and metadata, in whichever format they are stored.

    `find_model` makes one. Nothing large is read until it is asked for.
    """

    name: str  # as the user gave it
    folder: str
    weight_paths: list[str] = dataclasses.field(default_factory=list)  # the first is the one to use
    config_file: str | None = None
    vocab_file: str | None = None
    metadata: ModelMetadata = dataclasses.field(default_factory=ModelMetadata)
    hub_name: str | None = None  # NAME@COMMIT, for a model from the hub
    shown_config: dict[str, Any] | None = None  # of a format that needs no config file

    @property
    def has_config(self) -> bool:
        return bool(self.shown_config or self.config_file)

    def config(self) -> dict[str, Any]:
        """The model's config, as the content of a bert_config.json."""
        if self.shown_config:
            return dict(self.shown_config)
        if self.config_file is None:
            raise UserError(
                f"{self.name} has no {CONFIG_NAME} beside it. "
                "Put it there, or give --bert_config_file."
            )
        return huggingface.read_config(self.config_file)

    def take_config(self, shown: dict[str, Any]) -> None:
        """Takes the keys that a format's own files show. A config file may add to them."""
        stated = self.config() if self.config_file else {}
        shared = tuple(key for key in shown if key in stated)
        if difference := model_config.differences(stated, shown, shared):
            raise UserError(
                f"{self.config_file} does not describe {self.name}: its {difference}. "
                "Mend it, or move it away."
            )
        if "num_attention_heads" not in stated | shown:
            raise UserError(
                f"{self.name} does not show its number of attention heads. Put a "
                f"{CONFIG_NAME} with num_attention_heads beside it."
            )
        if not self.config_file and "hidden_act" not in shown:
            console.warn(
                f"{self.name} does not state its activation or where its layers normalize. It is "
                f"taken for a plain BERT with the tanh form of GELU. A {CONFIG_NAME} beside it can "
                "name another activation."
            )
        self.shown_config = stated | shown

    def require_vocab(self) -> str:
        """The vocabulary's file. A model without one is refused."""
        if self.vocab_file is None:
            raise UserError(
                f"{self.name} has no {stored.NEEDED} beside it. Put it there, or give --vocab_file."
            )
        return self.vocab_file

    def stored_tokenizer(self) -> StoredTokenizer | None:
        """The vocabulary with its settings, if the model has one."""
        return stored.read(self.vocab_file) if self.vocab_file else None

    def tokenizer(self, do_lower_case: bool | None = None) -> Tokenizer:
        """The model's tokenizer. `do_lower_case` is the flag, which must not contradict it."""
        own = stored.read(self.require_vocab())
        casing = do_lower_case if own.pipeline else self.casing(do_lower_case)
        return tokenization.from_stored(own, casing)

    def with_vocab(self, path: str) -> Self:
        """With --vocab_file in place of its own. A bare copy of its own keeps its settings."""
        given = stored.read(path, as_original=True)
        own = None
        with contextlib.suppress(UserError):  # for which the flag may be the remedy
            own = self.stored_tokenizer()
        if own and own.tokens == given.tokens and (given.style == PLAIN or given == own):
            return self
        if own and own.pipeline and not given.pipeline:
            raise UserError(
                f"--vocab_file={path} is a WordPiece vocabulary, but {self.name} has a tokenizer "
                "of another kind. Leave the flag out."
            )
        return dataclasses.replace(self, vocab_file=path)

    def stated_casing(self, flag: bool | None) -> bool | None:
        """Whether text is lower-cased, where the metadata or the flag says. They must agree."""
        recorded = self.metadata.do_lower_case
        if recorded is not None and flag is not None and flag != recorded:
            raise UserError(
                f"--do_lower_case={flag} contradicts {self.name}, which is "
                f"{'lower-cased' if recorded else 'cased'}. Leave the flag out, "
                f"or give --do_lower_case={recorded}."
            )
        return flag if recorded is None else recorded

    def casing(self, flag: bool | None = None, vocab_file: str | None = None) -> bool:
        """Whether to lower-case text: as stated, or else as the vocabulary suggests."""
        stated = self.stated_casing(flag)
        if stated is not None and self.metadata.do_lower_case is not None:
            return stated
        vocab_file = vocab_file or self.require_vocab()
        own = stored.read(vocab_file, as_original=True)
        if own.pipeline:
            return own.pipeline_casing(flag)
        inferred = vocabulary.looks_lower_cased(own.tokens)
        looks = f"the vocabulary looks {'lower-cased' if inferred else 'cased'}"
        if stated is None:
            console.say(f"No casing is recorded and {looks}: using --do_lower_case={inferred}.")
            return inferred
        if stated != inferred:
            console.warn(f"--do_lower_case={stated} is given, but {looks}.")
        return stated

    def read(self, use: Callable[[Weights], Result]) -> Result:
        """Calls `use` on the weights. If they prove damaged, tries the checkpoint before."""
        while True:
            try:
                return use(open_weights(self.weight_paths[0]))
            except DamagedCheckpoint:
                if len(self.weight_paths) == 1:
                    raise
            damaged, *self.weight_paths = self.weight_paths
            console.warn(f"{damaged} is damaged. Falling back to {self.weight_paths[0]}.")

    def digest(self) -> str:
        """A hash of all that is read: weights, config, tokenizer, metadata and sentence settings.

        It rests on the files' contents, so it stays the same when the model is moved. Indexes
        store it, so a later release must give the same for the same files.
        """
        paths = self._weight_files()
        paths += [path for path in (self.config_file, self.vocab_file) if path]
        names = [METADATA_NAME, huggingface.CONFIG_NAME, *stored.FILE_NAMES, *self.sentence_files()]
        paths += self._existing(*names)
        # The model's name or its card may be all that states these two.
        facts = f"{digest_of_files(paths)} {self.metadata.do_lower_case}"
        if self.metadata.version_2_with_negative:
            facts += " version_2_with_negative"
        return hashlib.sha256(facts.encode()).hexdigest()

    def weights_fingerprint(self) -> str:
        """The hash of the main weight files, by which the first format of index knows its model."""
        path = self.weight_paths[0]
        if files.exists(path + ".index"):
            return digest_of_files([path + ".index"])
        names = files.list_dir(self.folder) if path.endswith(".json") else []
        shards = [name for name in names if name.endswith((".safetensors", ".h5"))]
        return digest_of_files([path, *self._existing(*shards)])

    def sentence_files(self) -> list[str]:
        """The names within the folder of the settings that sentence-transformers reads."""
        names = files.list_dir(self.folder)
        found = fnmatch.filter(names, "*sentence*.json")
        if "modules.json" not in names:
            return found
        found.append("modules.json")
        with contextlib.suppress(UserError, KeyError, TypeError):  # their reader names the fault
            for module in read_json(self.folder, "modules.json"):
                name = os.path.normpath(os.path.join(module["path"], "config.json"))
                if name.split(os.sep)[0] in names and name != "config.json":
                    found.append(name)
        return [name for name in found if self._existing(name)]

    def copy_sentence_files(self, folder: str, max_length: int | None = None) -> None:
        """Gives another folder this model's sentence settings, in place of any that it has."""
        contents = {name: read_json(self.folder, name) for name in self.sentence_files()}
        remove_sentence_files(folder)
        for name, content in contents.items():
            if max_length:
                _replace_lengths(content, max_length)
            files.write_json(os.path.join(folder, name), content)
        dense_modules.copy_weights(self, folder)

    def _weight_files(self) -> list[str]:
        """A checkpoint's index stands for its data, since it holds a checksum of each tensor."""
        if not self.weight_paths:
            return []
        path = self.weight_paths[0]
        if huggingface.is_weights_file(path):
            with reading(path):
                return list(dict.fromkeys([path, *huggingface.shards(path)]))
        if os.path.basename(path) == keras_preset.FILE_NAME:
            return [path, *self._existing(keras_preset.TASK_WEIGHTS, *keras_preset.TEXT_FILES)]
        if os.path.basename(path) == model_garden.GRAPH_NAME:
            return [path, *self._existing(model_garden.VARIABLES + ".index")]
        return self._existing(os.path.basename(path) + ".index", model_garden.SETTINGS_NAME)

    def _existing(self, *names: str) -> list[str]:
        paths = [os.path.join(self.folder, name) for name in names]
        return [path for path in paths if files.exists(path) and not files.is_dir(path)]

    def warn_if_unfinished(self) -> None:
        """Warns if the model is a run that stopped before its last step."""
        steps = [step for step in map(checkpoints.step_of, self.weight_paths) if step is not None]
        planned = self.metadata.last_step
        if not planned and not self.metadata.trained_with("early_stopping_patience"):
            planned = self.metadata.trained_with("num_train_steps")
        if steps and max(steps) < (planned or 0):
            console.warn(
                f"The training in {self.name} is unfinished: it has reached step {max(steps)} "
                f"of {planned}. Its own command, run again, finishes it."
            )


def _replace_lengths(settings: object, length: int) -> None:
    """sentence-transformers takes a length from any of several keys, some of them nested."""
    if not isinstance(settings, dict):
        return
    for key, value in settings.items():
        if value and key in ("max_seq_length", "model_max_length", "max_length"):
            settings[key] = length
        _replace_lengths(value, length)


def digest_of_files(paths: Iterable[files.Path]) -> str:
    """Hashes the files' contents alone, so that they may be moved."""
    digest = hashlib.sha256()
    for path in paths:
        with files.open_to_read(path) as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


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
    model = StoredModel(name, folder, weight_paths, vocab_file=stored.find(folder))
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
    earlier = stored.find(folder)
    if tokenizer and (overwrite or not earlier):
        if earlier and not _holds(earlier, tokenizer):  # its settings would apply to the new one
            for name in stored.FILE_NAMES:
                files.remove(os.path.join(folder, name))
        tokenizer.write(folder)
    elif tokenizer and earlier:
        tokenizer.update_settings(earlier)
    metadata.write(folder)


def remove_sentence_files(folder: str) -> None:
    """Deletes the sentence settings of a model that another is replacing."""
    for name in StoredModel(folder, folder).sentence_files():
        files.remove(os.path.join(folder, name))


def _holds(vocab_file: str, tokenizer: StoredTokenizer) -> bool:
    try:
        return stored.read(vocab_file) == tokenizer
    except UserError:
        return False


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
        elif os.path.isdir(path):
            continue
        elif _OWN_NAME.fullmatch(name) or (is_model and os.path.islink(path)):
            paths.append(path)
    return paths
