"""TensorFlow's checkpoint files, whichever library named the variables in them."""

import functools
import glob
import os

from bertlib.data import files
from bertlib.models.formats.contents import Tensor, Tensors, scratch_folder

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
KEY_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"


def is_object_based(prefix: str) -> bool:
    """Whether TensorFlow 2 keyed it by attribute paths. This spares the import of TensorFlow."""
    index = prefix + ".index"
    return files.exists(index) and KEY_SUFFIX.encode() in files.read_bytes(index)


def open_tensors(prefix: str) -> Tensors:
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


def variable_names(tensors: Tensors) -> dict[str, str]:
    """By key, the names that an object-based checkpoint's variables had in their model."""
    from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

    if OBJECT_GRAPH not in tensors:
        return {}
    graph = TrackableObjectGraph.FromString(tensors[OBJECT_GRAPH].read())
    return {
        value.checkpoint_key: value.full_name for node in graph.nodes for value in node.attributes
    }
