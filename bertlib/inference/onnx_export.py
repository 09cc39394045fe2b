"""Serves an ONNX export, which needs no TensorFlow and has the graph of one task."""

import dataclasses
import hashlib
import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from bertlib import hardware
from bertlib.data import text_files
from bertlib.errors import UserError
from bertlib.hardware import FLOAT32, INT8, ONNXRUNTIME, TENSORFLOW
from bertlib.inference import batching, converted
from bertlib.inference.served_model import Description, PredictorSettings, ServedModel
from bertlib.models import finding, stored_model
from bertlib.models.metadata import ModelMetadata
from bertlib.models.stored_model import StoredModel
from bertlib.tokenizer.interface import Tokenizer

if TYPE_CHECKING:
    from bertlib.nn.pretrained import PretrainedModel

EXPORT_MANIFEST = "export.json"

# For the manifests of version 0.1.0, which hold no description.
_TASKS = {"classifier": "classify", "tagging": "tag", "squad": "answer", "encoder": "embed"}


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
        self._run: hardware.Run | None = None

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
        # One graph serves all poolings, whatever happens to its file between them.
        if self._run is None:
            self._run = self._load_own_graph(task, samples)
        return self._run

    def _load_own_graph(self, task: str, samples: list[batching.Arrays]) -> hardware.Run:
        engine = self.settings.engine
        if self.settings.precision == INT8 and not self._is_int8:
            key = self.digest()
            return converted.load_quantized(lambda: self._path, key, task, engine, samples)
        return hardware.load_onnx(self._path, engine, self.settings.precision)
