"""What a task runs texts on: a finished model with its tokenizer, on an engine.

A model in memory is served here. `on_disk` and `onnx_export` have the other two kinds.
"""

import abc
import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

from bertlib import hardware
from bertlib.errors import UserError
from bertlib.hardware import FLOAT32, TENSORFLOW, AutoEngineSettings
from bertlib.inference import batching, converted
from bertlib.models import finding, sentence_settings
from bertlib.models.choice import FinishedModelSettings, length_limit
from bertlib.models.metadata import ModelMetadata
from bertlib.models.sentence_settings import SentenceSettings
from bertlib.models.stored_model import StoredModel
from bertlib.settings import EncodingSettings, setting
from bertlib.tokenizer.interface import Tokenizer

if TYPE_CHECKING:
    from bertlib.nn.mode import Mode
    from bertlib.nn.pretrained import PretrainedModel, Tensors

EMBED = "embed"  # which any encoder serves

SentenceReader = Callable[[StoredModel], SentenceSettings]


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
            tasks={task: model.head_record() for task, model in by_task(models).items()},
            lacks={},
            vocab_size=config.vocab_size,
            segment_count=config.segment_count(),
            max_position_embeddings=config.max_position_embeddings,
            longest=config.length_limit(),
        )

    def length_limit(self) -> float:
        return self.longest


def by_task(models: "Sequence[PretrainedModel]") -> "dict[str, PretrainedModel]":
    """Models that share an encoder, and that encoder, under the tasks that they serve."""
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
    _sentence_settings: dict[SentenceReader, SentenceSettings | UserError]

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

    def read_sentence_settings(self) -> None:
        """Reads them for all tasks, before the folder can change. A refusal waits for its task."""
        self._sentence_settings = {}
        for reader in (
            sentence_settings.read,
            sentence_settings.prompts_of,
            sentence_settings.read_for_classifier,
        ):
            try:
                found = reader(self.stored) if self.stored else SentenceSettings()
                self._sentence_settings[reader] = found
            except UserError as refusal:
                self._sentence_settings[reader] = refusal

    def as_opened(self, reader: SentenceReader) -> SentenceSettings:
        """What a reader of `sentence_settings` gave when the model was opened."""
        found = self._sentence_settings[reader]
        if isinstance(found, UserError):
            raise found.with_traceback(None)  # which would grow with each call
        return found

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
        return by_task([self._model])[task]

    def digest(self) -> str:
        settings = sentence_settings.digest(self.stored) if self.stored else ""
        config = json.dumps(self._model.config.to_dict(), sort_keys=True)
        return hashlib.sha256((self.weights_fingerprint() + config + settings).encode()).hexdigest()

    def weights_fingerprint(self) -> str:
        return converted.digest_of_weights(self._model)

    def _cache_key(self) -> str:
        return converted.cache_key(self._model)
