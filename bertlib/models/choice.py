"""Which model a command means, from its flags, its --init_checkpoint and its --output_dir."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import tokenization
from bertlib import console
from bertlib.configs import model_config
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.models import checkpoints, finding, huggingface, stored_model
from bertlib.models.metadata import ModelMetadata
from bertlib.models.stored_model import StoredModel
from bertlib.settings import BaseSettings, setting
from bertlib.tokenizer import stored, vocabulary
from bertlib.tokenizer.interface import Tokenizer
from bertlib.tokenizer.reading import read_tokenizer

if TYPE_CHECKING:
    from bertlib.inference.served_model import Description
    from modeling import BertConfig

_ARCHITECTURE = (
    *model_config.SIZES,
    "num_decoder_layers",
    "hidden_act",
    "position_embedding_type",
)
# The sizes that show in the shapes of any model's weights, and those that show in a plain BERT's.
_SHAPES = ("vocab_size", "hidden_size", "num_hidden_layers", "intermediate_size")
_BERT_SHAPES = (*_SHAPES, "max_position_embeddings", "type_vocab_size")
_LONGEST = 1 << 20
_ARITHMETIC = (*model_config.EXTRA_DEFAULTS, *model_config.OPTIONS)


class ModelSettings(BaseSettings):
    """The flags that name a model."""

    init_checkpoint: str | None = setting(
        None, "The model: a checkpoint, a model's folder or a hub name."
    )
    bert_config_file: str | None = setting(None, "Its sizes. By default, those by its weights.")
    vocab_file: str | None = setting(None, "Its vocabulary. By default, the one by its weights.")
    do_lower_case: bool | None = setting(None, "Drop capitals and accents. Follows the model.")


class LengthSettings(ModelSettings):
    """For a script that has the original's default length."""

    max_seq_length: int = setting(
        128,
        "Tokens in a sequence, special ones included. Follows a trained model.",
        least=3,
        most=_LONGEST,
        follows_model=True,
    )


class FinishedModelSettings(ModelSettings):
    """For a script that only uses a model, and so takes the model's own length."""

    max_seq_length: int | None = setting(
        None, "Tokens in a sequence. By default as in training, or all that fit.", least=3
    )


def length_limit(
    config: "BertConfig | Description", given: int | None, default: int | None = None
) -> int:
    """The given length, which the model must allow, or as much of the default as it allows."""
    most = int(min(config.length_limit(), _LONGEST))
    if given is not None and not 3 <= given <= most:
        raise UserError(
            f"--max_seq_length is {given}, but the model has a max_position_embeddings of {most}. "
            f"Give a length from 3 to {most}."
        )
    return given or min(default or config.max_position_embeddings, most)


class ModelChoice:
    """The config, tokenizer and weights that a command works with.

    Flags come first, then what lies in the output folder, then what lies by the weights.
    `initial` is the model of --init_checkpoint, `output` that in the output folder, and `source`
    the one whose weights the command starts from. `stored` is the vocabulary with its settings.

    A script whose flags set keys of the config gives those as `config_flags`. It then needs no
    config file: the vocabulary and the config's defaults do. `is_translation` says which kind
    of model the command takes, and None takes either. `adapt` gives a model that is to stand for
    that of --init_checkpoint.
    """

    def __init__(
        self,
        settings: ModelSettings,
        config_flags: dict[str, Any] | None = None,
        output_dir: str | None = None,
        do_train: bool = False,
        is_translation: bool | None = False,
        adapt: Callable[[StoredModel], StoredModel] | None = None,
    ) -> None:
        self._settings = settings
        self._config_flags = config_flags
        self._output_dir = output_dir
        self._do_train = do_train
        self._is_translation = is_translation
        self.output = self._find_output()
        self.is_continued = bool(self.output.weight_paths)
        self.initial = self._find_initial()
        if self.initial and adapt:
            self.initial = adapt(self.initial)
        self.source = self.output if self.is_continued else self.initial
        self._models = [self.output] if self.is_continued else []
        if self.initial:
            self._models.append(self.initial)
        owner = next((model for model in self._models if model.vocab_file), None)
        if settings.vocab_file and owner:
            owner = owner.with_vocab(settings.vocab_file)
        self.vocab_file = owner.vocab_file if owner else settings.vocab_file
        # The original's command, with its flag and its checkpoint, gets the original's tokens.
        has_hub_weights = self.source and huggingface.is_weights_file(self.source.weight_paths[0])
        as_original = bool(settings.vocab_file) and not has_hub_weights
        self.stored = read_tokenizer(self.vocab_file, as_original) if self.vocab_file else None
        self.tokens = self.stored.tokens if self.stored else None

    @functools.cached_property
    def config(self) -> "BertConfig":
        """The checked config. It is read on first use, since that imports TensorFlow."""
        config = self._choose_config()
        self._check_vocab(config)
        return config

    @property
    def metadata(self) -> ModelMetadata:
        """That of the weights that the command starts from."""
        return self.source.metadata if self.source else ModelMetadata()

    def _find_output(self) -> StoredModel:
        folder = self._output_dir
        if folder is None:
            return StoredModel("", "")
        series = checkpoints.newest_first if self._do_train else checkpoints.for_inference
        output = finding.describe_folder(folder, folder, series(folder))
        if missing := checkpoints.missing_latest(folder):
            instead = output.weight_paths[0] if output.weight_paths else "no checkpoint from there"
            console.warn(f"{missing} is listed as the latest, but is missing. Using {instead}.")
        # Training would replace the metadata, and the folder would come to mean the new model.
        finished = [f"{stored_model.RELEASE_PREFIX}.index", *huggingface.WEIGHT_FILES]
        is_finished = any(files.exists(os.path.join(folder, name)) for name in finished)
        has_head = output.metadata.head is not None
        if self._do_train and is_finished and has_head and not output.weight_paths:
            raise self._another_model("a finished one, with a head of its own")
        if not self._do_train:
            output.warn_if_unfinished()
        return output

    def _find_initial(self) -> StoredModel | None:
        name = self._settings.init_checkpoint
        if not name:
            return None
        if self.is_continued and self._lies_in_output(name):
            return None  # it may have been pruned since the command was written
        return finding.find_model(name)

    def _lies_in_output(self, name: str) -> bool:
        folder = os.path.realpath(self.output.folder)
        is_in_series = os.path.basename(name).startswith("model.ckpt-")
        return folder == os.path.realpath(os.path.dirname(name) if is_in_series else name)

    def require_config(self) -> StoredModel | None:
        """The model whose config counts. With --bert_config_file, it stands for that file alone."""
        if path := self._settings.bert_config_file:
            return StoredModel(path, os.path.dirname(path), config_file=path)
        owner = next((model for model in self._models if model.has_config), None)
        if owner is None and self.source:
            raise UserError(f"{self.source.name} has no config by it. Give --bert_config_file.")
        return owner

    def _new_config(self, keys: dict[str, Any]) -> "BertConfig":
        import modeling
        import modeling_seq2seq

        is_translation = self._is_translation
        if is_translation is None:
            is_translation = keys.get("is_encoder_decoder")
        kind = modeling_seq2seq.Seq2SeqConfig if is_translation else modeling.BertConfig
        return kind.from_dict(keys)

    def _config_of(self, model: StoredModel) -> "BertConfig":
        config = self._new_config(model.config())
        config.check(model.config_file or model.name)
        return config

    def _asked_config(self, owner: StoredModel | None) -> tuple["BertConfig", str]:
        """The owner's config with the flags' keys in it, and where it comes from, in words."""
        if owner is None and (self._config_flags is None or self.tokens is None):
            cause = f"{self.output.name} holds no checkpoint" if self.output.name else "No model"
            needed = "--bert_config_file" if self._config_flags is None else "--vocab_file"
            raise UserError(f"{cause}. Give --init_checkpoint, or {needed} for random weights.")
        place = "the flags"
        if owner:
            place = owner.config_file or owner.name
            if self._config_flags:
                place += " with the flags"
        config = self._new_config(owner.config() if owner else {})
        if self._config_flags is not None:
            vars(config).update(self._config_flags)
            config.vocab_size = config.vocab_size or len(self.tokens or ())
        config.check(place)
        return config, place

    def _choose_config(self) -> "BertConfig":
        flag = self._settings.bert_config_file
        owner = self.require_config()
        config, path = self._asked_config(owner)

        def compare(model: StoredModel, keys: tuple[str, ...]) -> str:
            if not model.has_config or (model is owner and not self._config_flags):
                return ""
            own = self._config_of(model).to_dict()
            return model_config.differences(own, config.to_dict(), keys)

        if self.is_continued or self._do_train:
            difference = compare(self.output, _ARCHITECTURE + _ARITHMETIC)
            if difference:
                raise self._another_model(f"its {difference} as in {path}")
        if self.initial is None:
            return config
        shapes = _BERT_SHAPES if config.position_embedding_type == "absolute" else _SHAPES
        if flag and not self.is_continued and compare(self.initial, shapes):
            return config  # the weights' shapes will show which of the two is theirs
        if difference := compare(self.initial, _ARCHITECTURE):
            if self.is_continued:
                raise self._another_model(f"in {self.initial.name}, {difference}")
            cause = "--bert_config_file" if flag else "the flags for sizes"
            raise UserError(
                f"{self.initial.name} is a model of another size or architecture: its {difference} "
                f"as in {path}. Leave out {cause}, or give the checkpoint's own."
            )
        if not self.is_continued and (difference := compare(self.initial, _ARITHMETIC)):
            console.warn(f"In {self.initial.name}, {difference}. The run follows {path}.")
        return config

    def _another_model(self, reason: str) -> UserError:
        return UserError(
            f"{self._output_dir} holds another model: {reason}. Choose a new --output_dir."
        )

    def _check_vocab(self, config: "BertConfig") -> None:
        if self.stored is None or self.tokens is None:
            return
        if len(self.tokens) > config.vocab_size and any(self.tokens[config.vocab_size :]):
            raise UserError(
                f"{self.vocab_file} has {len(self.tokens)} tokens, but the config's vocab_size is "
                f"{config.vocab_size}. Use the vocabulary and config of one model."
            )

        def other(model: StoredModel) -> stored.StoredTokenizer | None:
            """The model's own tokenizer, if that is not the chosen one."""
            if model.vocab_file == self.vocab_file:
                return None
            own = model.stored_tokenizer()
            return own if own != self.stored else None

        if (self.is_continued or self._do_train) and other(self.output):
            raise self._another_model(f"its vocabulary is not {self.vocab_file}")
        if self.initial and (own := other(self.initial)):
            if (own.tokens, own.pipeline) == (self.tokens, self.stored.pipeline):
                console.warn(
                    f"The tokenizer of {self.initial.name} has other settings. "
                    f"The run follows {self.vocab_file}."
                )
            elif self._settings.vocab_file:
                console.warn(
                    f"{self.vocab_file} differs from the vocabulary of {self.initial.name}."
                )
            else:
                raise self._another_model(f"its vocabulary is not that of {self.initial.name}")

    def changed_dropout(self) -> str:
        """How the output folder's stored config differs from this run's, in words."""
        if not (self.is_continued and self.output.has_config):
            return ""
        own = self._config_of(self.output).to_dict()
        return model_config.differences(self.config.to_dict(), own, model_config.DROPOUT_RATES)

    def require_tokens(self, *roles: str) -> stored.StoredTokenizer:
        """The tokenizer, once it is known to hold these special tokens: "cls", "mask" and so on."""
        if self.stored is None:
            raise UserError(f"No {stored.NEEDED} lies beside the model. Give --vocab_file.")
        names = [getattr(self.stored.style.special, role) for role in roles]
        vocabulary.require_tokens(self.stored.tokens, names, self.stored.path)
        return self.stored

    def tokenizer(self) -> Tokenizer:
        """The chosen tokenizer, with the chosen casing."""
        own = self.require_tokens()
        if own.pipeline:
            return tokenization.from_stored(own, self._settings.do_lower_case)
        return tokenization.from_stored(self.require_tokens("cls", "sep", "unk"), self.casing())

    def require_initial(self) -> StoredModel:
        """The model of --init_checkpoint. A command without one is refused."""
        if self.initial is None:
            raise UserError("No model is named. Give --init_checkpoint.")
        return self.initial

    def model_files(self) -> list[str]:
        """The files that the choice rests on, which no output may replace."""
        paths = [self._settings.bert_config_file, self._settings.vocab_file]
        for model in self._models:
            paths += [*stored_model.own_files(model.folder), model.config_file, model.vocab_file]
            paths += model.weight_paths
            if os.path.isfile(model.name):  # an archive
                paths.append(model.name)
        return [path for path in paths if path]

    def digest(self) -> str:
        """The digest of the source model, with the config and vocabulary that were chosen."""
        model = self.source or self.require_initial()
        config_file = self._settings.bert_config_file or model.config_file
        chosen = dataclasses.replace(model, config_file=config_file, vocab_file=self.vocab_file)
        return chosen.digest()

    def _casing_witness(self) -> StoredModel:
        """The first model that records its casing; failing that, the vocabulary's folder."""
        for model in self._models:
            if model.metadata.do_lower_case is not None:
                return model
        vocab_file = self._settings.vocab_file or self.vocab_file
        return finding.beside_vocab(vocab_file) if vocab_file else self.output

    def stated_casing(self) -> bool | None:
        """Whether text is lower-cased, if the flag or a model says."""
        return self._casing_witness().stated_casing(self._settings.do_lower_case)

    def casing(self) -> bool:
        """Whether to lower-case text: as stated, or else as the vocabulary suggests."""
        return self._casing_witness().casing(self._settings.do_lower_case, self.vocab_file)
