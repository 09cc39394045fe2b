"""How a sentence-transformers model turns its tokens' vectors into one vector."""

import dataclasses
import hashlib
import json
import os
from typing import Any, Self

from bertlib import console
from bertlib.data import files, text_files
from bertlib.errors import UserError, listed, quoted
from bertlib.models import hub
from bertlib.models.stored_model import StoredModel
from bertlib.tokenizer.sequences import Pair

POOLINGS = ["cls", "mean", "max", "pooler"]
MODULES_NAME = "modules.json"

_GENERAL_NAME = "config_sentence_transformers.json"
_FILES = [MODULES_NAME, "*sentence*.json", "*Pooling/config.json"]
_POOLING_KEYS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_ROLES = {"query": ["query"], "document": ["document", "passage", "corpus"]}
_REMEDY = "Give --pooling to set the model's own settings aside."


@dataclasses.dataclass(frozen=True)
class SentenceSettings:
    pooling: str = "mean"
    normalize: bool = False
    max_length: int | None = None
    lower_case: bool = False  # done before the tokenizer, so accents may stay
    prompt: str = ""
    dimensions: int | None = None  # the vector is cut to so many, after it is normalized
    prompts: dict[str, str] = dataclasses.field(default_factory=dict)  # by name
    pools_prompt: bool = True

    def named_prompt(self, name: str) -> str:
        """As in sentence-transformers, a model without a role's prompt uses its default one."""
        if own := next((own for own in _ROLES.get(name, [name]) if self.prompts.get(own)), None):
            return self.prompts[own]
        if name not in (known := [*{**_ROLES, **self.prompts}]):
            raise UserError(f"The model has no prompt {quoted(name)}. Choose {listed(known)}.")
        return "" if name in self.prompts else self.prompt

    def with_prompt(self, prompt: str) -> Self:
        if prompt and not self.pools_prompt:
            raise UserError(f"The model leaves its prompt out of the pooling. {_REMEDY}")
        return dataclasses.replace(self, prompt=prompt)

    def prepare(self, pair: Pair) -> Pair:
        first, second = self.prompt + pair[0], pair[1]
        return (first.lower(), second.lower()) if self.lower_case else (first, second)


def read(model: StoredModel) -> SentenceSettings:
    """The model's settings; the defaults for a model that has none."""
    _fetch(model)
    modules = _read(model, MODULES_NAME)
    if modules is None:
        return SentenceSettings()
    try:
        return _interpret(model, modules)
    except (AttributeError, KeyError, TypeError, OverflowError) as error:
        raise UserError(
            f"{model.name}: modules.json or a file that it names has an unknown form "
            f"({type(error).__name__}: {error}). {_REMEDY}"
        ) from error


def prompts_of(model: StoredModel) -> SentenceSettings:
    """The defaults, but for the model's prompts."""
    _fetch(model)
    general = _read(model, _GENERAL_NAME) or {}
    try:
        prompts = {name: "" + (text or "") for name, text in (general.get("prompts") or {}).items()}
        prompt = prompts.get(general.get("default_prompt_name"), "")
    except (AttributeError, TypeError) as error:
        raise UserError(
            f"{model.name}: the prompts in {_GENERAL_NAME} have an unknown form. {_REMEDY}"
        ) from error
    return SentenceSettings(prompt=prompt, prompts=prompts)


def digest(model: StoredModel) -> str:
    """Of all in the model's settings that bears on a vector."""
    try:
        own = read(model)
    except UserError:
        return ""
    facts = [own.pooling, own.max_length, own.lower_case, own.dimensions]
    return hashlib.sha256(json.dumps([*facts, *map(own.named_prompt, _ROLES)]).encode()).hexdigest()


def copy(model: StoredModel, folder: str) -> None:
    """Writes a model's settings into another folder, which then gives the same vectors."""
    _fetch(model)
    if (modules := _read(model, MODULES_NAME)) is None:
        return
    try:
        read(model)
    except UserError as error:
        reason = str(error).removesuffix(_REMEDY)
        console.warn(f"{reason}The export holds the encoder alone, without those steps.")
        return
    names = [MODULES_NAME, _GENERAL_NAME, "sentence_bert_config.json"]
    for name in (*names, f"{modules[1]['path']}/config.json"):
        if (content := _read(model, name)) is not None:
            files.write_json(os.path.join(folder, name), content)


def write(settings: SentenceSettings, width: int, folder: str) -> None:
    """In the form that old and new releases of sentence-transformers read."""
    kinds = ["Transformer", "Pooling"]
    if settings.normalize:
        kinds.append("Normalize")
    names = (name for name, text in settings.prompts.items() if text and text == settings.prompt)
    general: dict[str, Any] = {"prompts": settings.prompts, "similarity_fn_name": "cosine"}
    general |= {"default_prompt_name": next(names, None), "truncate_dim": settings.dimensions}
    modes = {f"pooling_mode_{key}": own == settings.pooling for key, own in _POOLING_KEYS.items()}
    contents = {
        "1_Pooling/config.json": modes | {"word_embedding_dimension": width},
        _GENERAL_NAME: general,
        "sentence_bert_config.json": {
            "max_seq_length": settings.max_length,
            "do_lower_case": settings.lower_case,
        },
        MODULES_NAME: [
            {
                "idx": index,
                "name": str(index),
                "path": f"{index}_{kind}" if index else "",
                "type": f"sentence_transformers.models.{kind}",
            }
            for index, kind in enumerate(kinds)
        ],
    }
    for name, content in contents.items():
        files.write_json(os.path.join(folder, name), content)


def _interpret(model: StoredModel, modules: list[dict[str, str]]) -> SentenceSettings:
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise _cannot_follow(model, f"its steps are {', '.join(kinds)}")
    pooling_file = f"{modules[1]['path']}/config.json"
    if os.path.isabs(pooling_file) or ".." in pooling_file.replace("\\", "/").split("/"):
        raise _cannot_follow(model, f"modules.json names {pooling_file!r}, outside its folder")
    pooling = _read(model, pooling_file)
    if pooling is None:
        raise _cannot_follow(model, f"{pooling_file} is missing")
    modes = _pooling_modes(pooling)
    if len(modes) != 1 or modes[0] not in _POOLING_KEYS.values():
        raise _cannot_follow(model, f"its pooling is {' and '.join(modes) or 'not named'}")
    general, own = _read(model, _GENERAL_NAME) or {}, prompts_of(model)
    if own.prompt and not pooling.get("include_prompt", True):
        raise _cannot_follow(model, "it leaves its prompt out of the pooling")
    encoder = _read(model, "sentence_bert_config.json") or {}
    tokenizer = _read(model, "tokenizer_config.json") or {}
    length = encoder.get("max_seq_length") or tokenizer.get("model_max_length")
    dimensions = general.get("truncate_dim")
    if dimensions is not None and (type(dimensions) is not int or dimensions < 1):
        raise _cannot_follow(model, f"its truncate_dim is {dimensions!r:.40}")
    return dataclasses.replace(
        own,
        pooling=modes[0],
        normalize="Normalize" in kinds,
        max_length=int(length) if length else None,
        lower_case=bool(encoder.get("do_lower_case")),
        dimensions=dimensions,
        pools_prompt=pooling.get("include_prompt", True),
    )


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    """They are named under one key, or each has a switch."""
    if named := config.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(named)
    prefix = "pooling_mode_"
    keys = [key.removeprefix(prefix) for key in config if key.startswith(prefix) and config[key]]
    return [_POOLING_KEYS.get(key, key) for key in keys]


def _cannot_follow(model: StoredModel, reason: str) -> UserError:
    return UserError(f"The embeddings of {model.name} cannot be reproduced: {reason}. {_REMEDY}")


def _read(model: StoredModel, name: str) -> Any:
    """The content of one of the model's JSON files; None if it has no such file."""
    path = os.path.join(model.folder, name)
    return (
        text_files.read_json(path, limit=text_files.MAX_CONFIG_SIZE) if files.exists(path) else None
    )


def _fetch(model: StoredModel) -> None:
    try:
        hub.add_files(model.name, model.folder, _FILES)
    except UserError as error:
        raise _cannot_follow(model, "the model hub did not deliver its settings") from error
