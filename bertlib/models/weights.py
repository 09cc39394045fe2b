"""Weights on disk under the original's variable names: reading, writing, loading into a model."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from bertlib.configs import families
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.models import huggingface
from bertlib.models.formats import keras_preset, model_garden, tensors
from bertlib.models.formats.tensors import WORDS, Tensors

if TYPE_CHECKING:
    from bertlib.frameworks import keras

DATA_SUFFIX = ".data-00000-of-00001"
MOMENT_SUFFIXES = ("/adam_m", "/adam_v")
_WIDTHS = ("vocab_size", "hidden_size", "embedding_size", "intermediate_size", "type_vocab_size")
_DEPTHS = ("num_hidden_layers", "num_decoder_layers")
_SMALL_SIZE = 1024
# Not any name in a layer will do, since other optimizers' moments may lie beside the weights.
_SIGN_OF_SIZE = re.compile(
    r"(bert|transformer)/((en|de)coder/(layer_.*/kernel|relative_attention_bias)"
    r"|embeddings/(position_embeddings|conv/kernel)|embeddings_project/kernel)"
)


class DamagedCheckpoint(UserError):
    """Weights that cannot be read. An earlier checkpoint of the same run may still be whole."""

    def __init__(self, path: str, cause: object) -> None:
        reason = str(getattr(cause, "message", cause)).strip().partition("\n")[0][:200]
        super().__init__(
            f"The checkpoint {path} is damaged or incomplete ({reason}). Copy or fetch it again."
        )


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Turns whatever a format's library raises into a DamagedCheckpoint."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # the readers raise many kinds, IndexError among them
        raise DamagedCheckpoint(path, error) from error


class Weights:
    """The variables of a stored model, whatever its format, under the original's names.

    `shapes` has every variable's shape. `prefix` is what stood before "bert/" in the file.
    """

    def __init__(self, path: str, stored: Tensors, prefix: str = "") -> None:
        self.path = path
        self.prefix = prefix
        self.shapes = {name: tensor.shape for name, tensor in stored.items()}
        self._tensors = stored

    def read(self, name: str) -> np.ndarray:
        """A variable's values."""
        with reading(self.path):
            return self._tensors[name].read()

    def with_tensors(self, more: Tensors) -> "Weights":
        """These weights and some others."""
        return Weights(self.path, self._tensors | more, self.prefix)

    def model_names(self) -> list[str]:
        """The names of the model's own variables, without the optimizer's."""
        return [
            name
            for name in sorted(self.shapes)
            if name != "global_step" and not name.endswith(MOMENT_SUFFIXES)
        ]

    def digest(self) -> str | None:
        """A hash of one variable, which runs store as `initial_weights` to know their start."""
        names = [name for name in self.model_names() if name.endswith("/self/query/kernel")]
        if not names:
            return None
        values = np.ascontiguousarray(self.read(names[-1]), np.float32)
        return hashlib.sha256(values.tobytes()).hexdigest()[:16]

    def require_sizes(self, config: Mapping[str, Any]) -> None:
        """Refuses a config that is far too large before it is built. `load_into` finds the rest."""
        present = {size for shape in self.shapes.values() for size in shape}
        keys = [*_WIDTHS, "conv_kernel_size"]
        if config.get("position_embedding_type", "absolute") == "absolute":
            keys.append("max_position_embeddings")
        limits = dict.fromkeys(keys, _SMALL_SIZE)
        if not families.of(config).shares_layer:
            limits |= dict.fromkeys(_DEPTHS, len(self.shapes) // 4)
        for key, limit in limits.items():
            size = config.get(key)
            if isinstance(size, int) and size > limit and (key in _DEPTHS or size not in present):
                raise UserError(
                    f"{self.path} is a model of another size or architecture than its config's "
                    f"{key} of {size:,} describes. Use the config that belongs to this checkpoint."
                )

    def load_into(
        self, variables: Mapping[str, "keras.Variable"], skip: frozenset[str] = frozenset()
    ) -> list[str]:
        """Sets variables by name, except those in `skip`. Gives the names that it left alone.

        The encoder must be there whole, at the right size. The pooler and heads may be missing.
        """
        if self.prefix + WORDS in variables:  # the model has that scope too
            variables = {name.removeprefix(self.prefix): v for name, v in variables.items()}
            return [self.prefix + name for name in _load(variables, self, skip)]
        return _load(variables, self, skip)


def open_weights(path: str) -> Weights:
    """Opens a TensorFlow checkpoint's prefix, or the file that stands for another format."""
    with reading(path):
        if huggingface.is_weights_file(path):
            stored = huggingface.open_tensors(path)
        elif os.path.basename(path) == keras_preset.FILE_NAME:
            stored = keras_preset.open_tensors(path)
        elif os.path.basename(path) == model_garden.GRAPH_NAME:
            stored = model_garden.open_saved_model(path)
        elif tensors.is_object_based(path):
            stored = model_garden.open_checkpoint(path)
        else:
            stored = tensors.in_checkpoint(path)
    return _without_prefix(path, stored)


def _without_prefix(path: str, stored: Tensors) -> Weights:
    """TF-Hub modules and forks keep BERT under a scope of their own, as in module/bert/."""
    if families.is_google_electra(stored):
        names = families.google_electra_names(stored)
        return Weights(path, {ours: stored[theirs] for ours, theirs in names.items()}, "electra/")
    prefixes = [name.removesuffix(WORDS) for name in stored if name.endswith(WORDS)]
    if len(prefixes) != 1 or not prefixes[0].endswith("/"):
        return Weights(path, stored)
    prefix = prefixes[0]
    outer = {name: tensor for name, tensor in stored.items() if not name.startswith(prefix)}
    inner = {name.removeprefix(prefix): stored[name] for name in stored if name not in outer}
    return Weights(path, outer | inner, prefix)


def write_checkpoint(prefix: str, values: Mapping[str, Any]) -> None:
    """Writes the original's format. The index comes last, so a checkpoint with one is whole."""
    from bertlib.frameworks import tf

    temporary = files.temporary_name(prefix)
    try:
        with tf.device("CPU:0"):
            tf.raw_ops.SaveV2(
                prefix=temporary,
                tensor_names=list(values),
                shape_and_slices=[""] * len(values),
                tensors=[tf.convert_to_tensor(value) for value in values.values()],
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
    """Whether a variable belongs to the embeddings or the layers, and not to a pooler or head."""
    return bool(re.search(r"/(embeddings(_project)?/|encoder/|decoder/(layer_\d+/|rel))", name))


def _load(
    variables: Mapping[str, "keras.Variable"], weights: Weights, skip: frozenset[str]
) -> list[str]:
    scopes = [name.rsplit("/", 2)[0] for name in weights.shapes if name.endswith(WORDS)]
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
