"""Weights on disk under the original's variable names: reading, writing, loading into a model."""

import dataclasses
import glob
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bertlib.errors import UserError
from bertlib.io import files
from bertlib.storage import huggingface

DATA_SUFFIX = ".data-00000-of-00001"
MOMENT_SUFFIXES = ("/adam_m", "/adam_v")
# Not any name in a layer will do, since other optimizers' moments may lie beside the weights.
_SIGN_OF_SIZE = re.compile(
    r"(bert|transformer)/((en|de)coder/layer_.*/kernel|embeddings/position_embeddings)"
)


class DamagedCheckpoint(UserError):
    def __init__(self, path: str, cause: object) -> None:
        reason = str(getattr(cause, "message", cause)).strip().partition("\n")[0][:200]
        super().__init__(
            f"The checkpoint {path} is damaged or incomplete ({reason}). Copy or fetch it again."
        )


@dataclasses.dataclass
class Weights:
    path: str
    shapes: dict[str, tuple[int, ...]]
    _read: Callable[[str], np.ndarray]

    def read(self, name: str) -> np.ndarray:
        try:
            return self._read(name)
        except MemoryError:
            raise
        except Exception as error:  # the readers raise many kinds, IndexError among them
            raise DamagedCheckpoint(self.path, error) from error

    def model_names(self) -> list[str]:
        """The names of the model's own variables, without the optimizer's."""
        return [
            name
            for name in sorted(self.shapes)
            if name != "global_step" and not name.endswith(MOMENT_SUFFIXES)
        ]


def open_weights(path: str) -> Weights:
    """Opens a TensorFlow checkpoint's prefix, or a safetensors file or index."""
    opener = huggingface.open_tensors if huggingface.is_weights_file(path) else _open_checkpoint
    try:
        return Weights(path, *opener(path))
    except UserError:
        raise
    except Exception as error:
        raise DamagedCheckpoint(path, error) from error


def _open_checkpoint(prefix: str) -> tuple[dict[str, tuple[int, ...]], Callable]:
    from bertlib.frameworks import tf

    links = None
    if glob.has_magic(prefix) and not files.is_remote(prefix):
        # TensorFlow reads the path as a glob, so it could not open "run[1]/model.ckpt".
        links = tempfile.TemporaryDirectory()
        for path in glob.glob(glob.escape(prefix) + ".*"):
            os.symlink(os.path.abspath(path), f"{links.name}/model{path.removeprefix(prefix)}")
        prefix = f"{links.name}/model"
    reader = tf.train.load_checkpoint(prefix)
    shapes = {name: tuple(shape) for name, shape in reader.get_variable_to_shape_map().items()}
    return shapes, lambda name, _keep_alive=links: reader.get_tensor(name)


def write_checkpoint(prefix: str, tensors: Mapping[str, Any]) -> None:
    """Writes the original's format. The index comes last, so a checkpoint with one is whole."""
    from bertlib.frameworks import tf

    temporary = files.temporary_name(prefix)
    try:
        with tf.device("CPU:0"):
            tf.raw_ops.SaveV2(
                prefix=temporary,
                tensor_names=list(tensors),
                shape_and_slices=[""] * len(tensors),
                tensors=[tf.convert_to_tensor(tensor) for tensor in tensors.values()],
            )
        files.remove(prefix + ".index")
        for suffix in (DATA_SUFFIX, ".index"):
            files.publish(temporary + suffix, prefix + suffix)
    except tf.errors.OpError as error:
        cause = error.message.rpartition(";")[2].partition("[Op:")[0].strip()
        raise UserError(
            f"{prefix} could not be written ({cause}). Earlier checkpoints are whole. "
            "Free some disk space, check the folder's permissions, and run the command again."
        ) from error
    finally:
        folder, start = os.path.split(temporary)
        for name in files.list_dir(folder):
            if name.startswith(start):
                files.remove(os.path.join(folder, name))


def is_encoder(name: str) -> bool:
    return bool(re.search(r"/(embeddings|encoder|decoder/layer_\d+)/", name))


def load_into(
    variables: Mapping[str, Any], weights: Weights, skip: frozenset[str] = frozenset()
) -> list[str]:
    """Sets variables by name, except those in `skip`. Gives the names that it left as they were.

    The encoder must be there whole, at the right size. The pooler and heads may be missing.
    """
    encoder = [name for name in variables if is_encoder(name)]
    wanted = [name for name in variables if name in weights.shapes and name not in skip]
    for name in wanted:
        if weights.shapes[name] != tuple(variables[name].shape):
            raise UserError(
                f"{weights.path} is a model of another size: {name} has the shape "
                f"{list(weights.shapes[name])}, but {list(variables[name].shape)} is needed. "
                "Use the config and the task that belong to this checkpoint."
            )
    missing = [name for name in encoder if name not in weights.shapes]
    surplus = [
        name
        for name in weights.model_names()
        if _SIGN_OF_SIZE.fullmatch(name) and name not in variables
    ]
    for names, verb in ((missing, "lacks"), (surplus, "has, beyond the config,")):
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise UserError(
                f"{weights.path} is a model of another size or architecture: it {verb} "
                f"{', '.join(names[:3])}{more}. Use a fitting checkpoint with its own config."
            )
    for name in wanted:
        variables[name].assign(np.asarray(weights.read(name), np.float32))
    return [name for name in variables if name not in wanted]


def summarize(names: list[str]) -> str:
    """Variable names, shortened to the parts of the model that they make up."""
    return ", ".join(dict.fromkeys("/".join(name.split("/")[:2]) for name in names))
