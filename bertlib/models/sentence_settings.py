"""What a sentence-transformers folder says of how texts become vectors, or a pair a score.

A key that changes the result in sentence-transformers is either followed or refused by name.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any, Self

from bertlib.data import files
from bertlib.errors import UserError, listed, quoted
from bertlib.models import dense_modules, hub, huggingface
from bertlib.models.dense_modules import DenseModule
from bertlib.models.metadata import read_json, read_object
from bertlib.models.stored_model import StoredModel
from bertlib.tokenizer.sequences import Pair

POOLINGS = ["cls", "mean", "max", "pooler"]
MODULES_NAME = "modules.json"

_GENERAL_NAME = "config_sentence_transformers.json"
_ENCODER_NAMES = [  # the first that holds anything counts
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_POOLING_KEYS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_ROLES = {"query": ["query"], "document": ["document", "passage", "corpus"]}
_REMEDY = "Give --pooling to set the model's own settings aside."

# The encoder's keys that state a length. Of a text's, the first that is present counts.
_CALL_LENGTHS = ["processing_kwargs.common.max_length", "processing_kwargs.text.max_length"]
_OWN_LENGTHS = [
    "tokenizer_args.model_max_length",
    "processor_kwargs.model_max_length",
    "max_seq_length",
]
_LENGTHS = [*_CALL_LENGTHS, "query_length", "document_length", *_OWN_LENGTHS]
# By the last part of their names: keys without effect on the result, and values that are ours.
_IDLE_KEYS = {
    "add_pooling_layer", "attn_implementation", "backend", "cache_dir", "device_map", "dtype",
    "local_files_only", "logits_to_keep", "low_cpu_mem_usage", "pad_to_multiple_of", "padding",
    "reference_compile", "return_tensors", "revision", "token", "torch_dtype", "trust_remote_code",
    "unpad_inputs", "use_fast", "use_safetensors",
}  # fmt: skip
_OUR_VALUES: dict[str, list] = {
    "add_special_tokens": [True],
    "method": ["forward"],
    "padding_side": ["right"],
    "truncation": [True, "longest_first"],
}
_VECTOR_VALUES = {
    "transformer_task": ["feature-extraction"],
    "method_output_name": ["last_hidden_state"],
    "module_output_name": ["token_embeddings"],
}
_SCORE_VALUES = {
    "transformer_task": ["sequence-classification"],
    "method_output_name": ["logits"],
    "module_output_name": ["scores"],
}


@dataclasses.dataclass(frozen=True)
class SentenceSettings:
    """The defaults are those of a model without such files."""

    pooling: str = "mean"
    dense: tuple[DenseModule, ...] = ()  # applied in turn to the pooled vector
    normalize: bool = False
    max_length: int | None = None
    lower_case: bool = False  # done before the tokenizer, so accents may stay
    prompt: str = ""  # for a text that is neither query nor document
    dimensions: int | None = None  # the vector is cut to so many, after it is normalized
    prompts: dict[str, str] = dataclasses.field(default_factory=dict)  # by name
    pools_prompt: bool = True
    role_lengths: dict[str, int] = dataclasses.field(default_factory=dict)  # "query", "document"
    similarity: str = "cosine"  # or "dot", "euclidean" or "manhattan"
    has_sigmoid: bool = False  # on a cross-encoder's scores

    def named_prompt(self, name: str) -> str:
        """The prompt of this name. A query or a document without one of its own gets none."""
        known = [*{**_ROLES, **self.prompts}]
        if name not in known:
            raise UserError(f"The model has no prompt {quoted(name)}. Choose {listed(known)}.")
        return next(filter(None, map(self.prompts.get, _ROLES.get(name, [name]))), "")

    def with_prompt(self, prompt: str) -> Self:
        if prompt and not self.pools_prompt:
            raise UserError(f"The model leaves its prompt out of the pooling. {_REMEDY}")
        return dataclasses.replace(self, prompt=prompt)

    def width(self, hidden_size: int) -> int:
        """The size of the vectors, before any cut."""
        return self.dense[-1].kernel.shape[1] if self.dense else hidden_size

    def prepare(self, pair: Pair) -> Pair:
        """The pair as the tokenizer is to get it."""
        first, second = self.prompt + pair[0], pair[1]
        return (first.lower(), second.lower()) if self.lower_case else (first, second)


class _CannotFollow(Exception):
    """Its message is the reason."""


@contextlib.contextmanager
def _refusing(model: StoredModel, results: str = "embeddings", remedy: str = _REMEDY) -> Iterator:
    start = f"The {results} of {model.name} cannot be reproduced"
    try:
        yield
    except _CannotFollow as reason:
        raise UserError(f"{start}: {reason}. {remedy}") from reason
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        if isinstance(error, UserError):
            raise
        raise UserError(
            f"{start}: {MODULES_NAME} or a file beside it has an unknown form "
            f"({type(error).__name__}: {error}). {remedy}"
        ) from error


def read(model: StoredModel) -> SentenceSettings:
    """Reads the settings for a model's vectors. A model that has none gets the defaults."""
    with _refusing(model):
        try:
            hub.add_files(model.name, model.folder, hub.SENTENCE_FILES)
        except UserError as error:
            raise _CannotFollow(str(error).removesuffix(".")) from error
        modules = read_json(model.folder, MODULES_NAME)
        if modules is None or _is_cross_encoder(model):
            return SentenceSettings()
        settings = _with_pooling(model, modules, prompts_of(model))
        similarity = read_object(model.folder, _GENERAL_NAME).get("similarity_fn_name")
        if similarity in ("dot", "euclidean", "manhattan"):
            settings = dataclasses.replace(settings, similarity=similarity)
        if settings.normalize:
            step = read_object(model.folder, _config_name(modules[-1]))
            for key in ("module_input_name", "module_output_name"):
                if step.get(key) not in (None, "sentence_embedding"):
                    raise _CannotFollow(f"its Normalize sets {key} to {step[key]!r:.40}")
        settings = _with_encoder(model, modules[0], settings, _VECTOR_VALUES)
        return dataclasses.replace(settings, dense=_dense(model, modules))


def _dense(model: StoredModel, modules: list[dict[str, str]]) -> tuple[DenseModule, ...]:
    folders = []
    for module, step in zip(modules, _steps(modules), strict=True):
        if step == "Dense":
            if not module["type"].startswith("sentence_transformers."):
                raise _CannotFollow(f"{MODULES_NAME} names {module['type']:.60}, code of its own")
            folders.append(os.path.dirname(_config_name(module)))
    try:
        return dense_modules.read(model, folders)
    except UserError as error:
        raise _CannotFollow(str(error).removesuffix(".")) from error


def dense_digest(model: StoredModel) -> str:
    """A hash of the Dense modules' weights, which the model's own lacks. Empty without any."""
    with contextlib.suppress(UserError), _refusing(model):
        if modules := _dense(model, read_json(model.folder, MODULES_NAME) or []):
            arrays = [array for module in modules for array in module.arrays().values()]
            return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
    return ""


def _is_cross_encoder(model: StoredModel) -> bool:
    return read_object(model.folder, _GENERAL_NAME).get("model_type") == "CrossEncoder"


def read_for_classifier(model: StoredModel) -> SentenceSettings:
    """Reads a cross-encoder's prompt, length, casing and activation. Others get the defaults."""
    with _refusing(model, "scores", "Choose another model."):
        config = {}
        if huggingface.has_model_config(model.folder):
            config = read_object(model.folder, huggingface.CONFIG_NAME)
        activation = (config.get("sentence_transformers") or {}).get("activation_fn")
        activation = activation or config.get("sbert_ce_default_activation_function")
        settings = SentenceSettings()
        modules = read_json(model.folder, MODULES_NAME)
        if modules is not None and _is_cross_encoder(model):
            if _steps(modules) != ["Transformer"]:
                raise _CannotFollow(f"its steps are {', '.join(_steps(modules))}")
            settings = _with_encoder(model, modules[0], _prompts(model), _SCORE_VALUES)
            activation = read_json(model.folder, _GENERAL_NAME).get("activation_fn") or activation
        kind = (activation or "Identity").rpartition(".")[2]
        has_classes = model.metadata.problem_type not in ("regression", "multi_label")
        if kind not in ("Identity", "Sigmoid") or (kind == "Sigmoid" and has_classes):
            raise _CannotFollow(f"its activation_fn is {activation:.60}")
        return dataclasses.replace(settings, has_sigmoid=kind == "Sigmoid")


def prompts_of(model: StoredModel) -> SentenceSettings:
    """The defaults, but for the model's prompts. They hold under any pooling."""
    with _refusing(model):
        return _prompts(model)


def first_format(model: StoredModel, prompts_only: bool = False) -> SentenceSettings:
    """The settings as they were read for the vectors in the first format of index.

    There the default prompt stood in for a query's or a document's, and of the encoder's keys only
    two counted.
    """
    with _refusing(model):
        settings = prompts_of(model)
        roles = {
            role: settings.named_prompt(role)
            or ("" if role in settings.prompts else settings.prompt)
            for role in _ROLES
        }
        settings = dataclasses.replace(settings, prompts=roles)
        if prompts_only:
            return settings
        modules = read_json(model.folder, MODULES_NAME)
        if modules is None:
            return SentenceSettings()
        if "Dense" in _steps(modules):
            raise _CannotFollow("the first format of index knew no Dense module")
        encoder = read_object(model.folder, _ENCODER_NAMES[0])
        return dataclasses.replace(
            _with_pooling(model, modules, settings),
            max_length=int(encoder.get("max_seq_length") or _tokenizer_length(model) or 0) or None,
            lower_case=bool(encoder.get("do_lower_case")),
        )


def digest(model: StoredModel) -> str:
    """The hash of a model's settings that the first format of index stores."""
    try:
        own = first_format(model)
    except UserError:
        return ""
    facts = [own.pooling, own.max_length, own.lower_case, own.dimensions]
    return hashlib.sha256(json.dumps([*facts, *map(own.named_prompt, _ROLES)]).encode()).hexdigest()


def write(settings: SentenceSettings, width: int, folder: str) -> None:
    """In the form that old and new releases of sentence-transformers read.

    `width` is the encoder's. The weights of Dense modules are left to the folder's checkpoints.
    """
    kinds = ["Transformer", "Pooling", *("Dense" for _ in settings.dense)]
    if settings.normalize:
        kinds.append("Normalize")
    names = (name for name, text in settings.prompts.items() if text and text == settings.prompt)
    general: dict[str, Any] = {"prompts": settings.prompts, "similarity_fn_name": "cosine"}
    general |= {"default_prompt_name": next(names, None), "truncate_dim": settings.dimensions}
    modes = {f"pooling_mode_{key}": own == settings.pooling for key, own in _POOLING_KEYS.items()}
    contents = {
        "1_Pooling/config.json": modes | {"word_embedding_dimension": width},
        **{f"{n}_Dense/config.json": dense.config() for n, dense in enumerate(settings.dense, 2)},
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


def _prompts(model: StoredModel) -> SentenceSettings:
    general = read_object(model.folder, _GENERAL_NAME)
    prompts = {name: text or "" for name, text in (general.get("prompts") or {}).items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise _CannotFollow(f"the prompts in {_GENERAL_NAME} have an unknown form")
    return SentenceSettings(
        prompt=prompts.get(general.get("default_prompt_name"), ""), prompts=prompts
    )


def _steps(modules: list[dict[str, str]]) -> list[str]:
    return [module["type"].rpartition(".")[2] for module in modules]


def _config_name(module: dict[str, str]) -> str:
    name = f"{module['path'] or '.'}/config.json"
    if os.path.isabs(name) or ".." in name.replace("\\", "/").split("/"):
        raise _CannotFollow(f"{MODULES_NAME} names {name!r}, outside its folder")
    return name


def _with_pooling(
    model: StoredModel, modules: list[dict[str, str]], settings: SentenceSettings
) -> SentenceSettings:
    """Adds what happens to the tokens' vectors."""
    steps = _steps(modules)
    if not re.fullmatch("Transformer Pooling( Dense)*( Normalize)?", " ".join(steps)):
        raise _CannotFollow(f"its steps are {', '.join(steps)}")
    pooling = read_json(model.folder, _config_name(modules[1]))
    if pooling is None:
        raise _CannotFollow(f"{_config_name(modules[1])} is missing")
    modes = _pooling_modes(pooling)
    if len(modes) != 1 or modes[0] not in _POOLING_KEYS.values():
        raise _CannotFollow(f"its pooling is {' and '.join(modes) or 'not named'}")
    if settings.prompt and not pooling.get("include_prompt", True):
        raise _CannotFollow("include_prompt is false, so it leaves its prompt out of the pooling")
    dimensions = read_object(model.folder, _GENERAL_NAME).get("truncate_dim")
    if dimensions is not None and (type(dimensions) is not int or dimensions < 1):
        raise _CannotFollow(f"its truncate_dim is {dimensions!r:.40}")
    return dataclasses.replace(
        settings,
        pooling=modes[0],
        normalize="Normalize" in steps,
        dimensions=dimensions,
        pools_prompt=pooling.get("include_prompt", True),
    )


def _with_encoder(
    model: StoredModel, module: dict[str, str], settings: SentenceSettings, own_values: dict
) -> SentenceSettings:
    """Adds how a text reaches the encoder. `own_values` are those of this kind of model."""
    if module.get("path", "") not in ("", "."):
        raise _CannotFollow(f"{MODULES_NAME} puts its encoder into {module['path']!r:.40}")
    if module["type"].count(".") == 1:  # a file in the model's folder, and a class
        raise _CannotFollow(f"{MODULES_NAME} names {module['type']:.60}, code of the model's own")
    filled = (name for name in _ENCODER_NAMES if read_object(model.folder, name))
    name = next(filled, _ENCODER_NAMES[0])
    keys = dict(_flattened(read_object(model.folder, name)))
    # A tokenizer that lower-cases does it better, since it keeps a literal [SEP] whole.
    lower_case = bool(keys.pop("do_lower_case", False)) and not model.metadata.do_lower_case
    for key, value in keys.items():
        last = key.rpartition(".")[2]
        if key in _LENGTHS:
            is_followed = isinstance(value, int | float) and value >= 3
        else:
            is_followed = last in _IDLE_KEYS or value in (_OUR_VALUES | own_values).get(last, [])
        if not is_followed or key.startswith("modality_config.message."):
            raise _CannotFollow(f"{name} sets {key} to {value!r:.40}")

    lengths = [keys.get(key) for key in (*_CALL_LENGTHS, *_OWN_LENGTHS)]
    length = next(filter(None, lengths), None) or _tokenizer_length(model)
    role_lengths = {}
    if keys.keys().isdisjoint(_CALL_LENGTHS):
        role_lengths = {
            role: int(keys[f"{role}_length"]) for role in _ROLES if f"{role}_length" in keys
        }
    return dataclasses.replace(
        settings,
        max_length=int(length) if length else None,
        role_lengths=role_lengths,
        lower_case=lower_case,
    )


def _flattened(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is set, under a name such as "tokenizer_args.use_fast"."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value


def _tokenizer_length(model: StoredModel) -> float | None:
    return read_object(model.folder, "tokenizer_config.json").get("model_max_length")


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    """They are named under one key, or each has a switch."""
    if named := config.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(named)
    prefix = "pooling_mode_"
    keys = [key.removeprefix(prefix) for key in config if key.startswith(prefix) and config[key]]
    return [_POOLING_KEYS.get(key, key) for key in keys]
