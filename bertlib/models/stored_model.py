"""The one way from a name (a checkpoint, folder, archive or hub model) to a model's files."""

import contextlib
import dataclasses
import fnmatch
import hashlib
import os
import re
from collections.abc import Callable
from typing import Any, Self, TypeVar

import tokenization
from bertlib import console
from bertlib.data import files, text_files
from bertlib.errors import UserError
from bertlib.models import checkpoints, config_checks, hub, huggingface, model_folder
from bertlib.models.families import electra
from bertlib.models.formats import (
    archive,
    contents,
    keras_preset,
    model_garden,
    readers,
    saved_model,
    transformers_h5,
)
from bertlib.models.metadata import FILE_NAME as METADATA_NAME
from bertlib.models.metadata import ModelMetadata
from bertlib.models.weights import DamagedCheckpoint, Weights, open_weights, reading
from bertlib.tokenizer import stored, vocabulary
from bertlib.tokenizer.interface import PLAIN, Tokenizer

Result = TypeVar("Result")


@dataclasses.dataclass
class StoredModel:
    name: str
    folder: str
    weight_paths: list[str]  # the one to use, then those to fall back on
    config_file: str | None
    vocab_file: str | None
    metadata: ModelMetadata
    hub_name: str | None = None  # NAME@COMMIT, for a model from the hub

    def config(self) -> dict[str, Any]:
        if self.config_file is None:
            raise UserError(
                f"{self.name} has no {model_folder.CONFIG_NAME} beside it. "
                "Put it there, or give --bert_config_file."
            )
        return huggingface.read_config(self.config_file)

    def require_vocab(self) -> str:
        if self.vocab_file is None:
            raise UserError(
                f"{self.name} has no {stored.NEEDED} beside it. Put it there, or give --vocab_file."
            )
        return self.vocab_file

    def stored_tokenizer(self) -> stored.StoredTokenizer | None:
        return stored.read(self.vocab_file) if self.vocab_file else None

    def tokenizer(self, do_lower_case: bool | None = None) -> Tokenizer:
        own = stored.read(self.require_vocab())
        casing = do_lower_case if own.pipeline else self.casing(do_lower_case)
        return tokenization.from_stored(own, casing)

    def with_vocab(self, path: str) -> Self:
        """With --vocab_file in place of its own. A bare copy of its own keeps its settings."""
        given, own = stored.read(path), None
        with contextlib.suppress(UserError):  # for which the flag may be the remedy
            own = self.stored_tokenizer()
        if own and own.style != PLAIN and given.style == PLAIN and own.tokens == given.tokens:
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
        if (own := stored.read(vocab_file)).pipeline:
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

        It rests on the files' contents, so it stays the same when the model is moved.
        """
        paths = self._weight_files() + self._settings_files()
        casing = self.metadata.do_lower_case  # which the folder's name alone may state
        return hashlib.sha256(f"{_digest_of_files(paths)} {casing}".encode()).hexdigest()

    def weights_fingerprint(self) -> str:
        """The hash of the main weight files by which the first format of index knows its model."""
        path = self.weight_paths[0]
        if files.exists(path + ".index"):
            return _digest_of_files([path + ".index"])
        shards = self._matching("*.safetensors", "*.h5") if path.endswith(".json") else []
        return _digest_of_files([path, *shards])

    def _weight_files(self) -> list[str]:
        """A checkpoint's index stands for its data, since it holds a checksum of each tensor."""
        if not self.weight_paths:
            return []
        path = self.weight_paths[0]
        if files.exists(path + ".index"):
            return [path + ".index", *self._matching(model_garden.SETTINGS_NAME)]
        if path.endswith(".json"):
            names = sorted(set(text_files.read_json(path)["weight_map"].values()))
            return [path, *(os.path.join(self.folder, os.path.basename(name)) for name in names)]
        if readers.reader_of(path) is saved_model:
            return [path, os.path.join(self.folder, saved_model.PREFIX + ".index")]
        return [path, *self._matching(keras_preset.TASK_WEIGHTS, *keras_preset.TEXT_FILES)]

    def _settings_files(self) -> list[str]:
        paths = [path for path in (self.config_file, self.vocab_file) if path]
        paths += self._matching(METADATA_NAME, huggingface.CONFIG_NAME, *stored.FILE_NAMES)
        paths += self._matching("modules.json", "*sentence*.json")
        poolings = [os.path.join(each, "config.json") for each in self._matching("*Pooling")]
        return paths + list(filter(files.exists, poolings))

    def _matching(self, *patterns: str) -> list[str]:
        names = files.list_dir(self.folder)
        found = [name for pattern in patterns for name in fnmatch.filter(names, pattern)]
        return [os.path.join(self.folder, name) for name in found]

    def warn_if_unfinished(self) -> None:
        step = max((checkpoints.step_of(path) or 0 for path in self.weight_paths), default=0)
        planned, trained_with = self.metadata.last_step, self.metadata.trained_with
        if not planned and not trained_with("early_stopping_patience"):
            planned = trained_with("num_train_steps")
        if 0 < step < (planned or 0):
            console.warn(
                f"The training in {self.name} is unfinished: it has reached step {step} of "
                f"{planned}. Its own command, run again, finishes it."
            )


def _digest_of_files(paths: list[str]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with files.open_to_read(path) as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def find_model(name: files.Path, weights: bool = True) -> StoredModel:
    """Finds a model. Without `weights`, its config and vocabulary are enough."""
    name = os.fspath(name)
    path, hub_name = os.path.expanduser(name), None
    path = saved_model.enclosing(path) or path
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", path)
    if files.exists(prefix + ".index"):
        return describe_folder(name, os.path.dirname(prefix), [prefix])
    if files.is_dir(path):
        folder = path
    elif archive.is_archive(path):
        folder = archive.unpack(path)
    elif files.exists(path) and (huggingface.is_weights_file(path) or readers.reader_of(path)):
        return describe_folder(name, os.path.dirname(path), [path])
    elif hub.could_be_name(name):
        folder, hub_name = hub.download(name, weights), name
    else:
        raise _not_found(name, prefix)
    if weights:
        paths = _weights_in(folder, name)
    else:
        has_vocab = not {stored.VOCAB, stored.SETTINGS}.isdisjoint(files.list_dir(folder))
        paths = [] if has_vocab else readers.with_vocabulary(folder)
    found = describe_folder(name, folder, paths)
    found.metadata.base_model = hub_name or found.metadata.base_model
    if hub_name:
        found.hub_name = f"{hub_name.partition('@')[0]}@{os.path.basename(folder)}"
    found.warn_if_unfinished()
    return found


def beside_vocab(vocab_file: str) -> StoredModel:
    """The model that a vocabulary lies beside, without its weights."""
    beside = describe_folder(vocab_file, os.path.dirname(vocab_file), [])
    if os.path.basename(vocab_file) not in stored.FILE_NAMES:
        beside.metadata = ModelMetadata()  # which speaks of the folder's own alone
    return beside


def describe_folder(name: str, folder: str, weight_paths: list[str]) -> StoredModel:
    def first_of(*names: str) -> str | None:
        paths = (os.path.join(folder, name) for name in names)
        return next(filter(files.exists, paths), None)

    has_hub_config = huggingface.has_model_config(folder)
    config_names = [model_folder.CONFIG_NAME] + [huggingface.CONFIG_NAME] * has_hub_config
    reader = readers.reader_of(weight_paths[0]) if weight_paths else None
    if reader is transformers_h5 or any(map(huggingface.is_weights_file, weight_paths)):
        config_names.reverse()
    config_file = first_of(*config_names)
    metadata = ModelMetadata.read(folder)
    vocab_file = stored.find(folder)
    if reader not in (None, transformers_h5):
        with reading(weight_paths[0]):
            own = reader.describe(weight_paths[0])
        for warning in own.warnings:
            console.warn(warning)
        config_file = _merged_config(name, own.config, config_file)
        metadata = metadata or ModelMetadata.from_dict(own.metadata, name)
        vocab_file = own.vocab_file or vocab_file
    elif not metadata and weight_paths and (shown := _google_electra(weight_paths[0])):
        stated = huggingface.read_config(config_file) if config_file else {}
        if stated.get("model_type") != "electra":
            config_file = _scratch_config(shown | stated | {"model_type": "electra"})
    if not metadata and (has_hub_config or first_of("tokenizer_config.json")):
        if config_file:
            huggingface.read_config(config_file)  # another model type is the clearer refusal
        metadata = huggingface.read_metadata(folder)
    metadata = metadata or ModelMetadata()
    if metadata.do_lower_case is None:
        metadata.do_lower_case = _casing_by_name(folder)
    return StoredModel(name, folder, weight_paths, config_file, vocab_file, metadata)


def _merged_config(name: str, shown: dict[str, Any], config_file: str | None) -> str:
    """A config file with what a format's own files show, and what the one beside them adds."""
    stated = huggingface.read_config(config_file) if config_file else {}
    shared = tuple(key for key in shown if key in stated)
    if difference := config_checks.differences(stated, shown, shared):
        raise UserError(
            f"{config_file} does not describe {name}: its {difference}. Mend it, or move it away."
        )
    if "num_attention_heads" not in stated | shown:
        raise UserError(
            f"{name} does not show its number of attention heads. Put a "
            f"{model_folder.CONFIG_NAME} with num_attention_heads beside it."
        )
    if not config_file and "hidden_act" not in shown:
        console.warn(
            f"{name} does not state its activation or where its layers normalize. It is taken for "
            f"a plain BERT with the tanh form of GELU. A {model_folder.CONFIG_NAME} beside it can "
            "name another activation."
        )
    return _scratch_config(stated | shown)


def _scratch_config(config: dict[str, Any]) -> str:
    path = os.path.join(contents.scratch_folder(), model_folder.CONFIG_NAME)
    files.write_json(path, config)
    return path


def _google_electra(prefix: str) -> dict[str, Any] | None:
    """The config of such a checkpoint. A look at the index spares all others the opening."""
    index = prefix + ".index"
    if not (files.exists(index) and b"electra/" in files.read_bytes(index)):
        return None
    with reading(prefix):
        shapes = readers.open_tensors(prefix)[0]
        return electra.google_config(shapes) if electra.is_from_google(shapes) else None


def _casing_by_name(folder: str) -> bool | None:
    """Google's releases state their casing in the folder's name, also in the hub's cache."""
    folder = folder if files.is_remote(folder) else os.path.abspath(folder)
    folder = folder.removesuffix("/tmp/temp_dir/raw")  # where Model Garden's archives keep it
    cached = re.search(r"models--google--bert_([^/]+)/snapshots/", folder)
    release = cached[1] if cached else os.path.basename(folder.rstrip("/"))
    return vocabulary.release_casing(f"/{release}/{model_folder.RELEASE_PREFIX}")


def _weights_in(folder: str, name: str) -> list[str]:
    if series := checkpoints.for_inference(folder):
        return series
    names = files.list_dir(folder)
    prefixes = [entry.removesuffix(".index") for entry in names if entry.endswith(".index")]
    prefixes = [prefix for prefix in prefixes if not prefix.startswith(files.TEMPORARY_PREFIX)]
    if model_folder.RELEASE_PREFIX in prefixes:
        prefixes = [model_folder.RELEASE_PREFIX]
    if len(prefixes) > 1:
        raise UserError(f"{name} holds several checkpoints: {', '.join(prefixes)}. Name one.")
    for entry in (*prefixes, *huggingface.WEIGHT_FILES, *readers.BY_FILE_NAME):
        if entry in prefixes or entry in names:
            return [os.path.join(folder, entry)]
    readers.refuse_unread(name, names)
    raise UserError(
        f"{name} holds no weights: no TensorFlow checkpoint (NAME.index and NAME.data-*), "
        f"model.safetensors or {', '.join(readers.BY_FILE_NAME)}. Give the folder that has them."
    )


def _not_found(name: str, prefix: str) -> UserError:
    if files.exists(prefix):
        readers.refuse_unread(name, [os.path.basename(prefix)])
    folder = os.path.dirname(prefix)
    others = [
        entry[: -len(".index")] for entry in files.list_dir(folder) if entry.endswith(".index")
    ]
    hint = f" Its folder has {', '.join(others)}." if others else ""
    cause = "is not a model" if files.exists(name) else "does not exist"
    return UserError(
        f"The checkpoint {name} {cause}: there is no {os.path.basename(prefix)}.index.{hint} Give "
        "a TensorFlow checkpoint's prefix, a model's folder or archive, or a hub name."
    )
