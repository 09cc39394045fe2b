"""What the readers of all formats share: the tensors in a file, and their names and shapes."""

import atexit
import functools
import glob
import math
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bertlib.data import files
from bertlib.errors import UserError

if TYPE_CHECKING:
    import h5py

WORDS = "bert/embeddings/word_embeddings"
FIRST_QUERY = "bert/encoder/layer_0/attention/self/query/kernel"
KEY_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"  # of each variable in an object-based checkpoint

_PICKLE = r".*\.(pt|pth|pkl)|.*model.*\.bin"
_UNREAD = {
    _PICKLE: "a pickled PyTorch file, and nothing is unpickled here",
    r"adapter_model\.safetensors": "a PEFT adapter that is not merged into its model",
    r".*\.msgpack": "a Flax file",
    r".*\.onnx": "an ONNX graph",
    r".*\.tflite": "a LiteRT (TFLite) file",
    r".*\.gguf": "a GGUF file",
    r".*\.keras": "a .keras file, which only keras.saving.load_model opens",
    r"model\.weights\.json": "a sharded keras-hub preset",
    r".*\.(h5|hdf5)": "a Keras HDF5 file that is neither tf_model.h5 nor a keras-hub preset's",
    r".*\.(pb|pbtxt)": "a TensorFlow graph without a SavedModel's variables",
}


class Tensor(NamedTuple):
    """A stored array, whose values are read only when they are asked for."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    def transposed(self) -> "Tensor":
        return Tensor(self.shape[::-1], lambda: self.read().T)


Tensors = dict[str, Tensor]


def scratch_folder() -> str:
    """A folder that lasts until this process ends, and not just until a forked child does."""
    folder = tempfile.mkdtemp()
    owner = os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)

    return folder


def local_copy(path: str) -> str:
    """safetensors maps its file into memory, so that must be on this machine."""
    if not files.is_remote(path):
        return path
    copy = os.path.join(scratch_folder(), os.path.basename(path))
    with files.open_to_read(path) as source, open(copy, "wb") as target:
        shutil.copyfileobj(source, target)
    return copy


def is_object_based(prefix: str) -> bool:
    """Whether TensorFlow 2 keyed a checkpoint by attribute paths. It imports no TensorFlow."""
    index = prefix + ".index"
    return files.exists(index) and KEY_SUFFIX.encode() in files.read_bytes(index)


def in_checkpoint(prefix: str) -> Tensors:
    """The tensors of a TensorFlow checkpoint, by their stored keys."""
    from bertlib.frameworks import tf

    if glob.has_magic(prefix) and not files.is_remote(prefix):
        # TensorFlow reads the path as a glob, so it could not open "run[1]/model.ckpt".
        links = scratch_folder()
        for path in glob.glob(glob.escape(prefix) + ".*"):
            os.symlink(os.path.abspath(path), f"{links}/model{path.removeprefix(prefix)}")
        prefix = f"{links}/model"
    reader = tf.train.load_checkpoint(prefix)
    return {
        key: Tensor(tuple(shape), functools.partial(reader.get_tensor, key))
        for key, shape in reader.get_variable_to_shape_map().items()
    }


def in_hdf5(path: str) -> Tensors:
    """The arrays in an HDF5 file, by their paths in it."""
    import h5py

    tensors = {}

    def note(name: str, item: h5py.HLObject) -> None:
        if not isinstance(item, h5py.Dataset):
            return
        if item.external or item.is_virtual:
            raise UserError(f"{path} takes {name} from another file. Give one that holds its data.")
        tensors[name] = Tensor(item.shape, functools.partial(_read_dataset, item))

    source = files.open_to_read(path) if files.is_remote(path) else path
    h5py.File(source, "r").visititems(note)
    return tensors


def _read_dataset(dataset: "h5py.Dataset") -> np.ndarray:
    import ml_dtypes

    values = dataset[()]
    if dataset.attrs.get("dtype") == "bfloat16":  # which Keras stores as opaque bytes
        values = values.view(ml_dtypes.bfloat16)
    return values.astype(np.float32, copy=False)


def translate(name: str, table: dict[str, str]) -> str | None:
    """The name as the first pattern that matches all of it rewrites it."""
    for pattern, replacement in table.items():
        if match := re.fullmatch(pattern, name):
            return match.expand(replacement)
    return None


def in_original_shapes(tensors: Tensors) -> Tensors:
    """Tensors of Keras layers, which keep the attention heads apart, in the original's shapes."""
    return {name: _in_original_shape(name, tensor) for name, tensor in tensors.items()}


def _in_original_shape(name: str, tensor: Tensor) -> Tensor:
    shape = tensor.shape
    if name.endswith("output_weights"):  # a Keras kernel is [in, out], and these are [out, in]
        return tensor.transposed()
    if name.endswith("attention/output/dense/kernel"):  # [heads, size, hidden]
        shape = (math.prod(shape[:-1]), shape[-1])
    elif "/attention/self/" in name:  # [hidden, heads, size], and [heads, size] for a bias
        shape = (shape[0], math.prod(shape[1:])) if name.endswith("kernel") else (math.prod(shape),)
    return Tensor(shape, lambda: tensor.read().reshape(shape))


def sizes_of(tensors: Tensors) -> dict[str, int]:
    """The keys of a config that show in the stored shapes."""
    sizes = {"num_hidden_layers": sum(name.endswith("/query/kernel") for name in tensors)}
    for key, name, axis in (
        ("vocab_size", WORDS, 0),
        ("hidden_size", WORDS, 1),
        ("max_position_embeddings", "bert/embeddings/position_embeddings", 0),
        ("type_vocab_size", "bert/embeddings/token_type_embeddings", 0),
        ("intermediate_size", "bert/encoder/layer_0/intermediate/dense/kernel", 1),
    ):
        if name in tensors:
            sizes[key] = tensors[name].shape[axis]
    query = tensors[FIRST_QUERY].shape
    if len(query) == 3:
        sizes["num_attention_heads"] = query[1]
    return sizes


def require_bert(tensors: Tensors, strangers: list[str], place: str, format_name: str) -> None:
    """Refuses another encoder. `strangers` are the variables in its layers that BERT lacks."""
    if strangers and WORDS in tensors:
        cause = f"it has {min(strangers)}, which BERT lacks"
    elif WORDS not in tensors or FIRST_QUERY not in tensors:
        cause = "it has no BERT encoder under names that are known here"
    else:
        return
    raise unreadable(place, format_name, cause)


def unreadable(place: str, format_name: str, cause: str) -> UserError:
    """The refusal of a model in a known format that is not a BERT."""
    return UserError(
        f"{place} is {format_name} that cannot be run faithfully: {cause}. "
        "Choose a plain BERT encoder, as its own library saves it. For an export, give the "
        "model that it was made from."
    )


def how_to_unpickle(file_name: str = "pytorch_model.bin") -> str:
    """The command that writes a pickle's tensors, or those of all its shards, as safetensors."""
    is_usual = re.fullmatch(r"pytorch_model.*\.bin", file_name)
    return (
        "To convert it, install torch and run this in its folder (`hf download NAME --local-dir "
        'FOLDER` fetches a hub model): `python -c "import sys, torch, safetensors.torch as s; '
        "s.save_file({k: v.contiguous().clone() for f in sys.argv[1:] for k, v in torch.load(f, "
        "'cpu', weights_only=True).items()}, 'model.safetensors', {'format': 'pt'})\" "
        f"{'pytorch_model*.bin' if is_usual else shlex.quote(file_name)}`."
    )


def refuse_unread(name: str, file_names: Iterable[str]) -> None:
    """Refuses by name a format that is known, but not read."""
    # A trainer leaves other pickles beside the model's.
    file_names = sorted(file_names, key=lambda each: (not each.startswith("pytorch_model"), each))
    for pattern, format_name in _UNREAD.items():
        for file_name in file_names:
            if re.fullmatch(pattern, file_name):
                remedy = "Give the model that it was made from, or convert it to model.safetensors."
                if pattern == _PICKLE:
                    remedy = how_to_unpickle(file_name)
                raise UserError(
                    f"{name} cannot be read: its weights are in {file_name}, {format_name}. "
                    + remedy
                )
