"""How a sentence-transformers model turns its tokens' vectors into one vector."""

import dataclasses
import os
from typing import Any

from bertlib import console
from bertlib.errors import UserError
from bertlib.features.sequences import Pair
from bertlib.io import files, text_files
from bertlib.storage import hub
from bertlib.storage.model_finder import FoundModel

POOLINGS = ["cls", "mean", "max", "pooler"]

_FILES = ["modules.json", "*sentence*.json", "*Pooling/config.json"]
_POOLING_KEYS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_REMEDY = "Give --pooling to set the model's own settings aside."


@dataclasses.dataclass(frozen=True)
class SentenceSettings:
    pooling: str = "mean"
    normalize: bool = False
    max_length: int | None = None
    lower_case: bool = False  # done before the tokenizer, so accents may stay
    prompt: str = ""
    dimensions: int | None = None  # the vector is cut to so many, after it is normalized

    def prepare(self, pair: Pair) -> Pair:
        first, second = self.prompt + pair[0], pair[1]
        return (first.lower(), second.lower()) if self.lower_case else (first, second)


def read(model: FoundModel) -> SentenceSettings:
    """The model's settings; the defaults for a model that has none."""
    _fetch(model)
    modules = _read(model, "modules.json")
    if modules is None:
        return SentenceSettings()
    try:
        return _interpret(model, modules)
    except (AttributeError, KeyError, TypeError, OverflowError) as error:
        raise UserError(
            f"{model.name}: modules.json or a file that it names has an unknown form "
            f"({type(error).__name__}: {error}). {_REMEDY}"
        ) from error


def copy(model: FoundModel, folder: str) -> None:
    """Writes a model's settings into another folder, which then gives the same vectors."""
    _fetch(model)
    if (modules := _read(model, "modules.json")) is None:
        return
    try:
        read(model)
    except UserError as error:
        reason = str(error).removesuffix(_REMEDY)
        console.warn(f"{reason}The export holds the encoder alone, without those steps.")
        return
    names = ["modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"]
    for name in (*names, f"{modules[1]['path']}/config.json"):
        if (content := _read(model, name)) is not None:
            files.write_json(os.path.join(folder, name), content)


def _interpret(model: FoundModel, modules: list[dict[str, str]]) -> SentenceSettings:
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
    general = _read(model, "config_sentence_transformers.json") or {}
    prompt = (general.get("prompts") or {}).get(general.get("default_prompt_name")) or ""
    if prompt and not pooling.get("include_prompt", True):
        raise _cannot_follow(model, "it leaves its prompt out of the pooling")
    encoder = _read(model, "sentence_bert_config.json") or {}
    tokenizer = _read(model, "tokenizer_config.json") or {}
    length = encoder.get("max_seq_length") or tokenizer.get("model_max_length")
    dimensions = general.get("truncate_dim")
    if dimensions is not None and (type(dimensions) is not int or dimensions < 1):
        raise _cannot_follow(model, f"its truncate_dim is {dimensions!r:.40}")
    return SentenceSettings(
        pooling=modes[0],
        normalize="Normalize" in kinds,
        max_length=int(length) if length else None,
        lower_case=bool(encoder.get("do_lower_case")),
        prompt=prompt,
        dimensions=dimensions,
    )


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    """They are named under one key, or each has a switch."""
    if named := config.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(named)
    prefix = "pooling_mode_"
    keys = [key.removeprefix(prefix) for key in config if key.startswith(prefix) and config[key]]
    return [_POOLING_KEYS.get(key, key) for key in keys]


def _cannot_follow(model: FoundModel, reason: str) -> UserError:
    return UserError(f"The embeddings of {model.name} cannot be reproduced: {reason}. {_REMEDY}")


def _read(model: FoundModel, name: str) -> Any:
    """The content of one of the model's JSON files; None if it has no such file."""
    path = os.path.join(model.folder, name)
    return (
        text_files.read_json(path, limit=text_files.MAX_CONFIG_SIZE) if files.exists(path) else None
    )


def _fetch(model: FoundModel) -> None:
    try:
        hub.add_files(model.name, model.folder, _FILES)
    except UserError as error:
        raise _cannot_follow(model, "the model hub did not deliver its settings") from error
