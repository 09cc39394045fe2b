"""The folder of `export_model.py --format=onnx`, as a model to serve."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable
from typing import Any

from bertlib.data import text_files
from bertlib.errors import UserError
from bertlib.hardware import FLOAT32, INT8, ONNXRUNTIME, TENSORFLOW, EngineSettings
from bertlib.inference import cache, converted
from bertlib.inference.served_model import Description, Heads, ServedModel
from bertlib.models import stored_model
from bertlib.models.metadata import ModelMetadata

MANIFEST_NAME = "export.json"

# For the manifests of version 0.1.0, which hold no description.
_TASKS = {"classifier": "classify", "tagging": "tag", "squad": "answer", "encoder": "embed"}


def is_in(folder: str) -> bool:
    names = MANIFEST_NAME, converted.MODEL_NAME
    return all(os.path.isfile(os.path.join(os.path.expanduser(folder), name)) for name in names)


class OnnxExport(ServedModel):
    """TensorFlow cannot run it, so there it falls to ONNX Runtime."""

    def __init__(self, name: str, settings: EngineSettings) -> None:
        folder = os.path.expanduser(name)
        self._path, place = (os.path.join(folder, n) for n in (converted.MODEL_NAME, MANIFEST_NAME))
        manifest = text_files.read_json(place, limit=text_files.MAX_CONFIG_SIZE)
        origin = stored_model.describe_folder(name, folder, [])
        try:
            self._is_int8 = manifest["int8"]
            flags = manifest.get("flags", {"max_seq_length": manifest["max_seq_length"]})
            origin.metadata = ModelMetadata.from_dict(manifest | {"flags": flags}, place)
            self.description = _description(manifest, origin)
        except (KeyError, TypeError) as error:
            raise UserError(f"{place} is damaged ({error!r}). Export the model again.") from error
        if self._is_int8 and settings.calibration_file:
            raise UserError(f"{name} is in int8 already. Give --calibration_file to the export.")
        if settings.precision == INT8 and not (self._is_int8 or "description" in manifest):
            raise UserError(f"{name} is too old to be rounded here. Export it again with --int8.")
        if self._is_int8 and settings.precision not in (FLOAT32, INT8):
            raise UserError(f"{name} is in int8 already. Leave out --precision.")
        settings = dataclasses.replace(
            settings,
            engine=ONNXRUNTIME if settings.engine == TENSORFLOW else settings.engine,
            precision=INT8 if self._is_int8 else settings.precision,
        )
        digest = functools.partial(cache.digest_of_files, [self._path])
        super().__init__(settings, origin, self._refuse, digest, digest)

    def _refuse(self) -> Heads:
        raise UserError(f"{self._path} is an export. Give the model that it was made from.")

    def graph(self, task: str, function: Callable, options: dict[str, Any]) -> converted.Graph:
        needs_int8 = self.settings.precision == INT8 and not self._is_int8
        return converted.Graph(needs_int8 and self.digest(), lambda _: self._path, self._is_int8)


def _description(manifest: dict[str, Any], origin: stored_model.StoredModel) -> Description:
    if "description" in manifest:
        return Description(
            **manifest["description"] | {"longest": manifest["description"]["longest"] or math.inf}
        )
    word_task = "generate" if manifest.get("objective") == "causal_lm" else "fill_mask"
    tasks = {_TASKS.get(manifest["head"], word_task): manifest}
    length, stored = manifest["max_seq_length"], origin.stored_tokenizer()
    return Description(tasks, {}, len(stored.tokens) if stored else 0, 2, length, length)
