"""Weights on disk under the original's variable names: reading, writing, loading into a model."""

import contextlib
import dataclasses
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from bertlib.data import files
from bertlib.errors import UserError
from bertlib.models import huggingface
from bertlib.models.families import electra
from bertlib.models.formats import readers

DATA_SUFFIX = ".data-00000-of-00001"
MOMENT_SUFFIXES = ("/adam_m", "/adam_v")
_WORDS = "bert/embeddings/word_embeddings"
_DEPTHS = ("num_hidden_layers", "num_decoder_layers")
_SMALL_SIZE = 1024
# Not any name in a layer will do, since other optimizers' moments may lie beside the weights.
_SIGN_OF_SIZE = re.compile(
    r"(bert|transformer)/((en|de)coder/(layer_.*/kernel|relative_attention_bias)"
    r"|embeddings/position_embeddings|embeddings_project/kernel)"
)


class DamagedCheckpoint(UserError):
    def __init__(self, path: str, cause: object) -> None:
        reason = str(getattr(cause, "message", cause)).strip().partition("\n")[0][:200]
        super().__init__(
            f"The checkpoint {path} is damaged or incomplete ({reason}). Copy or fetch it again."
        )


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # the readers raise many kinds, IndexError among them
        raise DamagedCheckpoint(path, error) from error


@dataclasses.dataclass
class Weights:
    path: str
    shapes: dict[str, tuple[int, ...]]
    _read: Callable[[str], np.ndarray]
    prefix: str = ""  # what stood before "bert/" in the stored names

    def read(self, name: str) -> np.ndarray:
        with reading(self.path):
            return self._read(name)

    def model_names(self) -> list[str]:
        """The names of the model's own variables, without the optimizer's."""
        return [
            name
            for name in sorted(self.shapes)
            if name != "global_step" and not name.endswith(MOMENT_SUFFIXES)
        ]

    def digest(self) -> str | None:
        """Of one variable, to tell models of one size apart."""
        names = [name for name in self.model_names() if name.endswith("/self/query/kernel")]
        if not names:
            return None
        values = np.ascontiguousarray(self.read(names[-1]), np.float32)
        return hashlib.sha256(values.tobytes()).hexdigest()[:16]

    def require_sizes(self, config: Mapping[str, Any]) -> None:
        """Refuses a config that is far too large before it is built. `load_into` finds the rest."""
        present = {size for shape in self.shapes.values() for size in shape}
        keys = [
            "vocab_size",
            "hidden_size",
            "embedding_size",
            "intermediate_size",
            "type_vocab_size",
        ]
        if config.get("position_embedding_type", "absolute") == "absolute":
            keys.append("max_position_embeddings")
        limits = dict.fromkeys(keys, _SMALL_SIZE) | dict.fromkeys(_DEPTHS, len(self.shapes) // 4)
        for key, limit in limits.items():
            size = config.get(key)
            if isinstance(size, int) and size > limit and (key in _DEPTHS or size not in present):
                raise UserError(
                    f"{self.path} is a model of another size or architecture than its config's "
                    f"{key} of {size:,} describes. Use the config that belongs to this checkpoint."
                )

    def load_into(
        self, variables: Mapping[str, Any], skip: frozenset[str] = frozenset()
    ) -> list[str]:
        """Sets variables by name, except those in `skip`. Gives the names that it left alone.

        The encoder must be there whole, at the right size. The pooler and heads may be missing.
        """
        if self.prefix + _WORDS in variables:  # the model has that scope too
            variables = {name.removeprefix(self.prefix): v for name, v in variables.items()}
            return [self.prefix + name for name in _load(variables, self, skip)]
        return _load(variables, self, skip)

    def without_prefix(self) -> "Weights":
        """TF-Hub modules and forks keep BERT under a scope of their own, as in module/bert/."""
        if electra.is_from_google(self.shapes):
            return self._renamed(electra.google_names(self.shapes), "electra/")
        prefixes = [name.removesuffix(_WORDS) for name in self.shapes if name.endswith(_WORDS)]
        if len(prefixes) != 1 or not prefixes[0].endswith("/"):
            return self
        inner_last = sorted(self.shapes, key=lambda name: name.startswith(prefixes[0]))
        return self._renamed({n.removeprefix(prefixes[0]): n for n in inner_last}, prefixes[0])

    def _renamed(self, stored: dict[str, str], prefix: str) -> "Weights":
        shapes = {name: self.shapes[whole] for name, whole in stored.items()}
        return Weights(self.path, shapes, lambda name: self._read(stored[name]), prefix)


def open_weights(path: str) -> Weights:
    """Opens a TensorFlow checkpoint's prefix, or the file that stands for another format."""
    opener = huggingface.open_tensors if huggingface.is_weights_file(path) else readers.open_tensors
    with reading(path):
        return Weights(path, *opener(path)).without_prefix()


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
    return bool(re.search(r"/(embeddings(_project)?/|encoder/|decoder/(layer_\d+/|rel))", name))


def _load(variables: Mapping[str, Any], weights: Weights, skip: frozenset[str]) -> list[str]:
    scopes = [name.rsplit("/", 2)[0] for name in weights.shapes if name.endswith(_WORDS)]
    encoder = [name for name in variables if is_encoder(name)]
    if len(scopes) > 1 and weights.shapes.keys().isdisjoint(encoder):
        raise UserError(
            f"{weights.path} holds several encoders: {', '.join(sorted(scopes))}. Load one with "
            "BertModel.from_pretrained(path, scope=...)."
        )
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
