"""--keep_layers: a model without its upper layers, as a model to start from."""

import dataclasses
import os
import re
from typing import Any

from bertlib.errors import UserError
from bertlib.models import metadata, model_folder
from bertlib.models.stored_model import find_model
from bertlib.models.weights import Weights
from bertlib.training import kept_files
from bertlib.training.run import OutputFolder


def as_start(settings: Any, folder: OutputFolder) -> Any:
    """The settings, with --init_checkpoint cut down and kept in the output folder."""
    count = settings.keep_layers
    if not count or (not settings.init_checkpoint and metadata.ModelMetadata.read(folder.name)):
        return settings
    if settings.bert_config_file or not settings.init_checkpoint:
        raise UserError("--keep_layers needs --init_checkpoint, and no --bert_config_file.")
    found = find_model(settings.init_checkpoint)
    config = found.config()
    if count > (depth := config["num_hidden_layers"]):
        raise UserError(f"--keep_layers is {count}, but {found.name} has only {depth}. Lower it.")

    def lower_part(stored: Weights) -> dict[str, Any]:
        return {
            name: stored.read(name)
            for name in stored.model_names()
            if all(int(layer) < count for layer in re.findall(r"/layer_(\d+)/", name))
        }

    def write(path: str) -> None:
        model_folder.save(
            os.path.dirname(path),
            found.read(lower_part),
            config | {"num_hidden_layers": count},
            found.stored_tokenizer(),
            dataclasses.replace(found.metadata.without_calibration(), last_step=None),
            overwrite=True,
        )

    digest = kept_files.digest([], found.read(Weights.digest), count)
    path = kept_files.kept(folder, f"first_layers-{digest}/{metadata.FILE_NAME}", write)
    return dataclasses.replace(settings, init_checkpoint=os.path.dirname(path))
