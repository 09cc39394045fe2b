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
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bertlib import console, hardware
from bertlib.data import files, text_files
from bertlib.errors import UserError
from bertlib.hardware import (
    AUTO,
    FLOAT32,
    INT8,
    ONNXRUNTIME,
    TENSORFLOW,
    AutoEngineSettings,
    EngineFailure,
)
from bertlib.inference import batching, converted
from bertlib.models import finding, hub, loading, sentence_settings, stored_model, weights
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
# A converted graph holds all heads' scores at once. On longer rows TensorFlow's heads take turns.
_LONGEST_CONVERTED_ROW = 2048


class PredictorSettings(FinishedModelSettings, AutoEngineSettings, EncodingSettings):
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
        if self.settings.engine == TENSORFLOW:
            return self._tensorflow_forward(task, function, length, options)
        load = functools.partial(self._load_graph, task, function, options)
        segment_count = self.description.segment_count
        return converted.ConvertedForward(
            load, self.settings, self.tokenizer, segment_count, length, self.settings.batch_size
        )

    def _tensorflow_forward(
        self, task: str, function: Callable, length: int, options: dict[str, Any]
    ) -> batching.Model:
        from bertlib.inference.forward import Forward
        from bertlib.nn import devices

        settings = self.settings
        model = self.keras_model(task)
        device_settings = devices.DeviceSettings(precision=settings.precision)
        cluster = devices.one_device(device_settings)
        shapes = cluster.shapes(device_settings, length, model.HEAD)
        bound = functools.partial(function, model, **options)
        return Forward(bound, shapes, settings.batch_size, cluster, self.description.segment_count)

    def _load_graph(
        self, task: str, function: Callable, options: dict[str, Any], samples: list[batching.Arrays]
    ) -> hardware.Run:
        get_model = functools.partial(self.keras_model, task)
        return converted.load_function(
            function, get_model, self._cache_key(), self.settings, samples, task, **options
        )

    def _cache_key(self) -> str:
        return self.digest()

    def _own_tokenizer(self) -> Tokenizer:
        """That of --vocab_file, or else the one that the model came with."""
        source = self.stored
        if vocab_file := self.settings.vocab_file:
            source = finding.beside_vocab(vocab_file).with_vocab(vocab_file)
        if source is None:
            raise UserError("This model came without a vocabulary. Give a tokenizer.")
        return source.tokenizer(self.settings.do_lower_case)


class OnDisk(ServedModel):
    """Whatever --init_checkpoint names, with all the heads that it has.

    Under --engine=auto, TensorFlow answers once the chosen engine has failed.
    """

    stored: StoredModel

    def __init__(self, name: str, settings: PredictorSettings, tokenizer: Tokenizer | None) -> None:
        self._may_fall_back = settings.engine == AUTO and settings.precision != INT8
        settings = settings.with_chosen_engine(self._may_fall_back and _has_gpu())
        settings.check_engine()
        self.name = name
        self.settings = settings
        found_as = name if settings.engine == TENSORFLOW else _as_converted(name)
        self._choice = ModelChoice(dataclasses.replace(settings, init_checkpoint=found_as))
        self.stored = self._choice.require_initial()
        self.stored.name = name
        owner = self._choice.require_config()  # refuses a missing config before a vocabulary
        self._config_owner = owner or self.stored
        self.files = self._choice.model_files()
        self.tokenizer = tokenizer or self._choice.tokenizer()
        self._digest: str | None = None
        if settings.engine == TENSORFLOW:
            self.description = self._describe()
            return
        try:
            self.description = self._cached_description()
        except EngineFailure as failure:
            if not self._may_fall_back:
                raise
            self._leave_engine(failure)
            self.description = self._describe()

    def _cached_description(self) -> Description:
        digest = self.digest()
        if not os.path.exists(converted.cache_folder(self._cache_key(), "description")):
            first_choice = self.stored.weight_paths[0]
            self._digest = None
            self._describe()  # here damaged weights give way to earlier ones, with another digest
            if self.stored.weight_paths[0] == first_choice:
                self._require_digest(digest)
                self._digest = digest
        key = self._cache_key()
        if self._may_fall_back:
            converted.require_no_failure(key, self.settings.engine)
        folder = converted.cache_entry(key, "description", self._write_description)
        description = Description(**text_files.read_json(folder / "description.json"))
        # An archive is unpacked into another folder each time.
        is_archive = finding.is_archive(self.name)
        converted.note_place(key, self.name if is_archive else self.stored.folder)
        return description

    def forward(self, task: str, function: Callable, length: int, **options: Any) -> batching.Model:
        forward = super().forward(task, function, length, **options)
        if self.settings.engine == TENSORFLOW or not self._may_fall_back:
            return forward
        in_tensorflow = functools.partial(self._tensorflow_forward, task, function, length, options)
        return _ForwardWithFallback(self, forward, in_tensorflow)

    def fall_back(self, failure: EngineFailure) -> None:
        """Moves to TensorFlow, and tells later calls not to try the engine."""
        engine = self.settings.engine
        if engine != TENSORFLOW:  # another thread may have been quicker
            self._leave_engine(failure)
            converted.note_failure(self._cache_key(), engine, failure)

    def _leave_engine(self, failure: EngineFailure) -> None:
        console.warn(f"TensorFlow answers in the place of {self.settings.engine}. {failure}")
        self.settings = dataclasses.replace(self.settings, engine=TENSORFLOW)

    def _cache_key(self) -> str:
        # The same config means another GELU under the name config.json than as bert_config.json.
        return self.digest() + self._config_as_read

    @functools.cached_property
    def _config_as_read(self) -> str:
        return json.dumps(self._config_owner.config(), sort_keys=True)

    @functools.cached_property
    def _heads(self) -> list[loading.Loaded]:
        hardware.require_unforked()
        heads: list[loading.Loaded] = []
        for model_class in loading.heads_of(self.stored) or [loading.head_class("encoder")]:
            encoder = heads[0].model.bert if heads else self._choice.config
            heads.append(
                loading.load_model(self.stored, model_class, encoder, dtype=self.settings.dtype)
            )
        if self._digest:
            self._require_digest(self._digest)
        return heads

    def _require_digest(self, digest: str) -> None:
        """Otherwise the cache would keep the loaded weights under the digest of others."""
        if digest != self._choice.digest():
            raise UserError(
                f"{self.name} has changed or been damaged since it was first read. "
                "Load it again, or name another checkpoint."
            )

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


def _has_gpu() -> bool:
    if not hardware.may_have_gpu():
        return False
    from bertlib.nn import devices

    return devices.one_device(devices.DeviceSettings()).device_type == "GPU"


def _as_converted(name: str) -> str:
    """A hub name that was converted before gets its commit, so that the hub need not be asked."""
    folder = hub.cached_folder(name)
    if folder and converted.knows_place(folder):
        return hub.pinned_name(name, folder)
    return name


class _ForwardWithFallback:
    """An engine's forward pass, and TensorFlow's for long rows and once the engine has failed."""

    def __init__(
        self, model: OnDisk, on_engine: batching.Model, in_tensorflow: Callable[[], batching.Model]
    ) -> None:
        self._model = model
        self._on_engine = on_engine
        self._in_tensorflow = functools.cache(in_tensorflow)

    def _forward_for(self, length: int) -> batching.Model:
        if self._model.settings.engine != TENSORFLOW and length <= _LONGEST_CONVERTED_ROW:
            return self._on_engine
        hardware.require_unforked()
        return self._in_tensorflow()

    def rows_at(self, length: int) -> int:
        return self._forward_for(length).rows_at(length)

    def __call__(self, batch: Mapping[str, np.ndarray]) -> batching.Arrays:
        length = batch["input_ids"].shape[-1]
        try:
            return self._forward_for(length)(batch)
        except EngineFailure as failure:
            self._model.fall_back(failure)
        return self._forward_for(length)(batch)


class InMemory(ServedModel):
    """A Keras model of the user's. Under --engine=auto it runs as it is, and may go on learning."""

    def __init__(
        self, model: "PretrainedModel", settings: PredictorSettings, tokenizer: Tokenizer | None
    ) -> None:
        settings = settings.with_chosen_engine(prefers_tensorflow=True)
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
    """The folder of `export_model.py --format=onnx`. ONNX Runtime stands in for TensorFlow."""

    stored: StoredModel

    @staticmethod
    def is_in(folder: str) -> bool:
        names = [EXPORT_MANIFEST, converted.MODEL_NAME]
        return all(os.path.isfile(os.path.join(os.path.expanduser(folder), n)) for n in names)

    def __init__(self, name: str, settings: PredictorSettings, tokenizer: Tokenizer | None) -> None:
        folder = os.path.expanduser(name)
        self.name = name
        self.stored = finding.describe_folder(name, folder, [])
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
        settings = settings.with_chosen_engine(prefers_tensorflow=False)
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
            key = self.digest()
            return converted.load_quantized(lambda: self._path, key, task, engine, samples)
        return hardware.load_onnx(self._path, engine, self.settings.precision)
