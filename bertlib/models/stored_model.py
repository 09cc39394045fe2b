"""A model on disk: its config, tokenizer, weights and metadata, and the files that hold them."""

import contextlib
import dataclasses
import fnmatch
import hashlib
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

import tokenization
from bertlib import console
from bertlib.configs import model_config
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.models import checkpoints, huggingface
from bertlib.models.formats import keras_preset, model_garden
from bertlib.models.metadata import FILE_NAME as METADATA_NAME
from bertlib.models.metadata import ModelMetadata, read_json
from bertlib.models.weights import DamagedCheckpoint, Weights, open_weights, reading
from bertlib.tokenizer import stored, vocabulary
from bertlib.tokenizer.interface import PLAIN, Tokenizer
from bertlib.tokenizer.reading import read_tokenizer
from bertlib.tokenizer.stored import StoredTokenizer

CONFIG_NAME = "bert_config.json"
RELEASE_PREFIX = "bert_model.ckpt"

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

    `finding.find_model` makes one. Nothing large is read until it is asked for.
    """

    name: str  # as the user gave it
    folder: str
    weight_paths: list[str] = dataclasses.field(default_factory=list)  # the first is the one to use
    config_file: str | None = None
    vocab_file: str | None = None
    metadata: ModelMetadata = dataclasses.field(default_factory=ModelMetadata)
    hub_name: str | None = None  # NAME@COMMIT, for a model from the hub
    shown_config: dict[str, Any] | None = None  # of a format that needs no config file
    held_weights: Weights | None = None  # open already, and read in the place of the files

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
        return read_tokenizer(self.vocab_file) if self.vocab_file else None

    def tokenizer(self, do_lower_case: bool | None = None) -> Tokenizer:
        """The model's tokenizer. `do_lower_case` is the flag, which must not contradict it."""
        own = read_tokenizer(self.require_vocab())
        casing = do_lower_case if own.pipeline else self.casing(do_lower_case)
        return tokenization.from_stored(own, casing)

    def with_vocab(self, path: str) -> Self:
        """With --vocab_file in place of its own. A bare copy of its own keeps its settings."""
        given = read_tokenizer(path, as_original=True)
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
        own = read_tokenizer(vocab_file, as_original=True)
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
        if self.held_weights:
            return use(self.held_weights)
        return self.try_checkpoints(lambda path: use(open_weights(path)))

    def try_checkpoints(self, use: Callable[[str], Result]) -> Result:
        """Calls `use` on each of `weight_paths` in turn, until one does not prove damaged."""
        while True:
            try:
                return use(self.weight_paths[0])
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


def digest_of_files(paths: Iterable[files.Path]) -> str:
    """Hashes the files' contents alone, so that they may be moved."""
    digest = hashlib.sha256()
    for path in paths:
        with files.open_to_read(path) as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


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
