"""What a task runs texts on: a finished model with its tokenizer, on an engine.

The model may lie on disk, be in memory, or be an ONNX export. It is built in TensorFlow only if
that cannot be avoided.
"""

import abc
import dataclasses
import functools
import hashlib
import json
import math
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

from bertlib import hardware
from bertlib.data import files, text_files
from bertlib.errors import UserError
from bertlib.hardware import FLOAT32, INT8, ONNXRUNTIME, TENSORFLOW, EngineSettings
from bertlib.inference import batching, converted
from bertlib.models import loading, sentence_settings, stored_model, weights
from bertlib.models.choice import FinishedModelSettings, ModelChoice, length_limit
from bertlib.models.metadata import ModelMetadata
from bertlib.models.stored_model import StoredModel
from bertlib.settings import EncodingSettings, setting
from bertlib.tokenizer.interface import Tokenizer

if TYPE_CHECKING:
    from bertlib.nn.mode import Mode
    from bertlib.nn.pretrained import PretrainedModel, Tensors

EMBED = "embed"  # which any encoder serves
EXPORT_MANIFEST = "export.json"

# For the manifests of version 0.1.0, which hold no description.
_TASKS = {"classifier": "classify", "tagging": "tag", "squad": "answer", "encoder": "embed"}


class PredictorSettings(FinishedModelSettings, EngineSettings, EncodingSettings):
    batch_size: int = setting(8, "Full-length texts computed at once.")


@dataclasses.dataclass(frozen=True)
class Description:
    """All that a task must know of a model, in plain values. The cache and exports store it."""

    tasks: dict[str, dict[str, Any]]  # the arguments of each one's head; the model's own first
    lacks: dict[str, str]  # for a task, what would have to run on random weights
    vocab_size: int
    segment_count: int
    max_position_embeddings: int
    longest: float

    @classmethod
    def of(cls, models: "Sequence[PretrainedModel]") -> Self:
        """Describes models that share an encoder."""
        config = models[0].config
        return cls(
            tasks={task: model.head_record() for task, model in _by_task(models).items()},
            lacks={},
            vocab_size=config.vocab_size,
            segment_count=config.segment_count(),
            max_position_embeddings=config.max_position_embeddings,
            longest=config.length_limit(),
        )

    def length_limit(self) -> float:
        return self.longest


def _by_task(models: "Sequence[PretrainedModel]") -> "dict[str, PretrainedModel]":
    encoder = models[0].bert if hasattr(models[0], "bert") else models[0]
    encoder.origin = models[0].origin
    return {model.inference_task: model for model in models if model.HEAD.tasks} | {EMBED: encoder}


def row_outputs(model: "PretrainedModel", batch: "Tensors", mode: "Mode") -> "Tensors":
    return model.row_outputs(batch, mode)


class ServedModel(abc.ABC):
    """The class of a task in `loading.TASKS` is made from one of these."""

    name: str  # for messages
    settings: PredictorSettings
    stored: StoredModel | None
    files: list[str]  # that it is read from
    tokenizer: Tokenizer
    description: Description

    @abc.abstractmethod
    def keras_model(self, task: str) -> "PretrainedModel":
        """The model with this task's head."""

    @abc.abstractmethod
    def digest(self) -> str:
        """A hash of all that the model is built from."""

    @abc.abstractmethod
    def weights_fingerprint(self) -> str:
        """The hash of the weights by which the first format of index knows its model."""

    @property
    def metadata(self) -> ModelMetadata:
        return self.stored.metadata if self.stored else ModelMetadata()

    def length(self, default: int | None = None, stated: int | None = None) -> int:
        """The first length that is known: the given one, `stated`, the trained one, or `default`.

        Failing these, it is all that the model allows.
        """
        trained = stated or self.metadata.trained_with("max_seq_length", default)
        return length_limit(self.description, self.settings.max_seq_length, trained)

    def forward(self, task: str, function: Callable, length: int, **options: Any) -> batching.Model:
        """Prepares `function(model, batch, mode, **options)` for rows of up to `length` tokens.

        An ONNX export has only one graph, and gives that one's outputs instead.
        """
        settings = self.settings
        segment_count = self.description.segment_count
        if settings.engine != TENSORFLOW:
            load = functools.partial(self._load_graph, task, function, options)
            return converted.ConvertedForward(
                load, settings, self.tokenizer, segment_count, length, settings.batch_size
            )

        from bertlib.inference.forward import Forward
        from bertlib.nn import devices

        model = self.keras_model(task)
        device_settings = devices.DeviceSettings(precision=settings.precision)
        cluster = devices.one_device(device_settings)
        shapes = cluster.shapes(device_settings, length, model.HEAD)
        bound = functools.partial(function, model, **options)
        return Forward(bound, shapes, settings.batch_size, cluster, segment_count)

    def _load_graph(
        self, task: str, function: Callable, options: dict[str, Any], samples: list[batching.Arrays]
    ) -> hardware.Run:
        get_model = functools.partial(self.keras_model, task)
        key = self._cache_key() + task
        return converted.load_function(function, get_model, key, self.settings, samples, **options)

    def _cache_key(self) -> str:
        return self.digest()

    def _own_tokenizer(self) -> Tokenizer:
        """That of --vocab_file, or else the one that the model came with."""
        source = self.stored
        if vocab_file := self.settings.vocab_file:
            source = stored_model.beside_vocab(vocab_file).with_vocab(vocab_file)
        if source is None:
            raise UserError("This model came without a vocabulary. Give a tokenizer.")
        return source.tokenizer(self.settings.do_lower_case)


class OnDisk(ServedModel):
    """Whatever --init_checkpoint names, with all the heads that it has."""

    stored: StoredModel

    def __init__(self, name: str, settings: PredictorSettings, tokenizer: Tokenizer | None) -> None:
        settings.check_engine()
        self.name = name
        self.settings = settings
        self._choice = ModelChoice(dataclasses.replace(settings, init_checkpoint=name))
        self._choice.require_config()  # refuses a missing config before a missing vocabulary
        self.stored = self._choice.require_initial()
        self.files = self._choice.model_files()
        self.tokenizer = tokenizer or self._choice.tokenizer()
        self._digest: str | None = None
        if settings.engine == TENSORFLOW:
            self.description = self._describe()
            return
        self._digest = self._choice.digest()
        if not converted.cache_folder(self.digest()).exists():
            self._digest = None
            self._describe()  # here damaged weights give way to earlier ones, with another digest
        folder = converted.cache_entry(self.digest(), self._write_description)
        self.description = Description(**text_files.read_json(folder / "description.json"))

    @functools.cached_property
    def _heads(self) -> list[loading.Loaded]:
        hardware.require_unforked()
        heads: list[loading.Loaded] = []
        for model_class in loading.heads_of(self.stored) or [loading.head_class("encoder")]:
            encoder = heads[0].model.bert if heads else self._choice.config
            heads.append(
                loading.load_model(self.stored, model_class, encoder, dtype=self.settings.dtype)
            )
        # Otherwise the cache would keep these weights under the digest of others.
        if self._digest and self._digest != self._choice.digest():
            raise UserError(
                f"{self.name} has changed or been damaged since it was first read. "
                "Load it again, or name another checkpoint."
            )
        return heads

    def _describe(self) -> Description:
        description = Description.of([head.model for head in self._heads])
        for head in self._heads:
            if needed := head.needed_untrained():
                description.lacks[head.model.inference_task] = weights.summarize(needed)
        return description

    def _write_description(self, folder: str) -> None:
        path = os.path.join(folder, "description.json")
        files.write_text(path, json.dumps(vars(self._describe())))

    def keras_model(self, task: str) -> "PretrainedModel":
        return _by_task([head.model for head in self._heads])[task]

    def digest(self) -> str:
        if self._digest is None:
            self._digest = self._choice.digest()
        return self._digest

    def weights_fingerprint(self) -> str:
        return self.stored.weights_fingerprint()


class InMemory(ServedModel):
    """A Keras model of the user's."""

    def __init__(
        self, model: "PretrainedModel", settings: PredictorSettings, tokenizer: Tokenizer | None
    ) -> None:
        settings.check_engine()
        if getattr(model.config, "is_encoder_decoder", False):
            raise UserError("This is a translation model. Use run_translation.Translator.")
        self.name = f"The {type(model).__name__}"
        self.settings = settings
        self.stored = model.origin
        self.files = []
        self.tokenizer = tokenizer or self._own_tokenizer()
        self.description = Description.of([model])
        self._model = model
        is_other_dtype = settings.dtype not in (FLOAT32, model.dtype_policy.name)
        if settings.engine == TENSORFLOW and is_other_dtype:
            self._model = type(model).from_config(model.get_config() | {"dtype": settings.dtype})
            self._model.set_weights(model.get_weights())
            self._model.origin = model.origin

    def keras_model(self, task: str) -> "PretrainedModel":
        return _by_task([self._model])[task]

    def digest(self) -> str:
        settings = sentence_settings.digest(self.stored) if self.stored else ""
        config = json.dumps(self._model.config.to_dict(), sort_keys=True)
        return hashlib.sha256((self.weights_fingerprint() + config + settings).encode()).hexdigest()

    def weights_fingerprint(self) -> str:
        return converted.digest_of_weights(self._model)

    def _cache_key(self) -> str:
        return converted.cache_key(self._model)


class OnnxExport(ServedModel):
    """The folder of `export_model.py --format=onnx`. By default ONNX Runtime runs it."""

    stored: StoredModel

    @staticmethod
    def is_in(folder: str) -> bool:
        names = [EXPORT_MANIFEST, converted.MODEL_NAME]
        return all(os.path.isfile(os.path.join(os.path.expanduser(folder), n)) for n in names)

    def __init__(self, name: str, settings: PredictorSettings, tokenizer: Tokenizer | None) -> None:
        folder = os.path.expanduser(name)
        self.name = name
        self.stored = stored_model.describe_folder(name, folder, [])
        self.files = [entry.path for entry in os.scandir(folder)]
        self._path = os.path.join(folder, converted.MODEL_NAME)
        self._manifest_path = place = os.path.join(folder, EXPORT_MANIFEST)
        manifest = text_files.read_json(place, limit=text_files.MAX_CONFIG_SIZE)
        try:
            self._is_int8 = manifest["int8"]
            flags = manifest.get("flags", {"max_seq_length": manifest["max_seq_length"]})
            self.stored.metadata = ModelMetadata.from_dict(manifest | {"flags": flags}, place)
            self.description = self._describe(manifest)
        except (KeyError, TypeError) as error:
            raise UserError(f"{place} is damaged ({error!r}). Export the model again.") from error

        if self._is_int8:
            if settings.calibration_file:
                raise UserError(
                    f"{name} is in int8 already. Give --calibration_file to the export."
                )
            if settings.precision not in (FLOAT32, INT8):
                raise UserError(f"{name} is in int8 already. Leave out --precision.")
            settings = dataclasses.replace(settings, precision=INT8)
        elif settings.precision == INT8 and "description" not in manifest:
            raise UserError(f"{name} is too old to be quantized here. Export it again with --int8.")
        if settings.engine == TENSORFLOW:
            settings = dataclasses.replace(settings, engine=ONNXRUNTIME)
        settings.check_engine()
        self.settings = settings
        self.tokenizer = tokenizer or self._own_tokenizer()

    def _describe(self, manifest: dict[str, Any]) -> Description:
        if "description" in manifest:
            keys = manifest["description"]
            return Description(**keys | {"longest": keys["longest"] or math.inf})
        word_task = "generate" if manifest.get("objective") == "causal_lm" else "fill_mask"
        vocabulary = self.stored.stored_tokenizer()
        return Description(
            tasks={_TASKS.get(manifest["head"], word_task): manifest},
            lacks={},
            vocab_size=len(vocabulary.tokens) if vocabulary else 0,
            segment_count=2,
            max_position_embeddings=manifest["max_seq_length"],
            longest=manifest["max_seq_length"],
        )

    def keras_model(self, task: str) -> "PretrainedModel":
        raise UserError(f"{self._path} is an export. Give the model that it was made from.")

    def digest(self) -> str:
        own = stored_model.digest_of_files([self._path, self._manifest_path])
        return hashlib.sha256((own + self.stored.digest()).encode()).hexdigest()

    def weights_fingerprint(self) -> str:
        return stored_model.digest_of_files([self._path])

    def _load_graph(
        self, task: str, function: Callable, options: dict[str, Any], samples: list[batching.Arrays]
    ) -> hardware.Run:
        engine = self.settings.engine
        if self.settings.precision == INT8 and not self._is_int8:
            return converted.load_quantized(lambda: self._path, self.digest(), engine, samples)
        return hardware.load_onnx(self._path, engine, self.settings.precision)
