"""Serves a model that lies on disk. It is built in TensorFlow only if that cannot be avoided.

Once it is open, its own files may change or go. TensorFlow holds the weights from the start. For
the other engines the cache has a copy of them, which is held open for the tasks that come later.
"""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy

from bertlib import console, hardware
from bertlib.data import files, text_files
from bertlib.errors import UserError
from bertlib.hardware import AUTO, INT8, TENSORFLOW, EngineFailure
from bertlib.inference import batching, converted
from bertlib.inference.served_model import Description, PredictorSettings, ServedModel, by_task
from bertlib.models import dense_modules, finding, hub, loading, weights
from bertlib.models.choice import ModelChoice
from bertlib.models.formats.tensors import Tensor
from bertlib.models.stored_model import StoredModel
from bertlib.models.weights import Weights
from bertlib.tokenizer.interface import Tokenizer

if TYPE_CHECKING:
    from bertlib.nn.pretrained import PretrainedModel
    from modeling import BertConfig

_DESCRIPTION_NAME = "description.json"
_COPY_NAME = "weights.safetensors"
# A converted graph holds all heads' scores at once. On longer rows TensorFlow's heads take turns.
_LONGEST_CONVERTED_ROW = 2048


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
        self.files = self._choice.model_files()
        self.tokenizer = tokenizer or self._choice.tokenizer()
        self._config = (owner or self.stored).config()
        self._digest: str | None = None
        self._heads: list[loading.Loaded] = []
        self.stored.held_weights = self.stored.try_checkpoints(self._open)

    def _open(self, path: str) -> Weights:
        """Sets the description, and gives the weights that all answers are to come from."""
        if self.settings.engine != TENSORFLOW:
            try:
                return self._open_in_cache(path)
            except EngineFailure as failure:
                if not self._may_fall_back:
                    raise
                self._leave_engine(failure)
                self._digest = None
        return self._open_in_tensorflow(path)

    def _open_in_tensorflow(self, path: str) -> Weights:
        hardware.require_unforked()
        stored = weights.open_weights(path)
        self._heads = self._load_heads(stored, self._choice.config)
        self.description = Description.of([head.model for head in self._heads])
        for head in self._heads:
            if needed := head.needed_untrained():
                self.description.lacks[head.model.inference_task] = weights.summarize(needed)
        return stored

    def _open_in_cache(self, path: str) -> Weights:
        self._digest = self._choice.digest()  # anew for each checkpoint that is tried
        key = self._cache_key()
        if self._may_fall_back:
            converted.require_no_failure(key, self.settings.engine)
        folder = converted.cache_entry(key, "model", functools.partial(self._write_entry, path))
        try:
            self.description = Description(**text_files.read_json(folder / _DESCRIPTION_NAME))
            copy = _open_copy(folder / _COPY_NAME, path)
        except (OSError, UserError) as error:
            raise EngineFailure(f"{folder} was deleted while it was read. Try again.") from error
        # An archive is unpacked into another folder each time.
        is_archive = finding.is_archive(self.name)
        converted.note_place(key, self.name if is_archive else self.stored.folder)
        return copy

    def _write_entry(self, path: str, folder: str) -> None:
        stored = self._open_in_tensorflow(path)
        description = json.dumps(vars(self.description))
        files.write_text(os.path.join(folder, _DESCRIPTION_NAME), description)
        _write_copy(stored, os.path.join(folder, _COPY_NAME))
        # Otherwise the cache would keep these weights under the digest of others.
        if self._choice.digest() != self._digest:
            raise UserError(
                f"{self.name} has changed while it was read. Load it again, or name another "
                "checkpoint."
            )

    def _load_heads(
        self, stored: Weights, config: "BertConfig | dict[str, Any]"
    ) -> list[loading.Loaded]:
        """All heads get these same weights, and share one encoder."""
        source = dataclasses.replace(self.stored, held_weights=stored)
        heads: list[loading.Loaded] = []
        for model_class in loading.heads_of(source) or [loading.head_class("encoder")]:
            encoder = heads[0].model.bert if heads else config
            heads.append(
                loading.load_model(source, model_class, encoder, dtype=self.settings.dtype)
            )
        return heads

    def keras_model(self, task: str) -> "PretrainedModel":
        if not self._heads:  # after a start from the cache
            hardware.require_unforked()
            self._heads = self.stored.read(lambda held: self._load_heads(held, self._config))
        return by_task([head.model for head in self._heads])[task]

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
        return self.digest() + json.dumps(self._config, sort_keys=True)

    def digest(self) -> str:
        if self._digest is None:
            self._digest = self._choice.digest()
        return self._digest

    def weights_fingerprint(self) -> str:
        return self.stored.weights_fingerprint()


def _write_copy(stored: Weights, path: str) -> None:
    """Writes weights of any format into one file, without the optimizer's moments."""
    values = {}
    for name in stored.model_names():
        try:
            values[name] = np.asarray(stored.read(name), np.float32, order="C")
        except (ValueError, TypeError):
            # The heads have read theirs. Others may be of any type, such as an iterator's state.
            if name.startswith(dense_modules.SCOPE):
                raise
    if "global_step" in stored.shapes:
        values["global_step"] = np.asarray(stored.read("global_step"), np.int64)
    try:
        safetensors.numpy.save_file(values, path, {"prefix": stored.prefix})
    except safetensors.SafetensorError as error:  # such as a full disk
        raise OSError(None, str(error)) from error


def _open_copy(path: Path, original: str) -> Weights:
    """The file is mapped, and so stays readable after the cache has let it go."""
    file = safetensors.safe_open(path, framework="numpy")
    tensors = {}
    for name in file.keys():  # noqa: SIM118  (it is no dict)
        shape = tuple(file.get_slice(name).get_shape())
        tensors[name] = Tensor(shape, functools.partial(file.get_tensor, name))
    return Weights(original, tensors, file.metadata()["prefix"])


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
