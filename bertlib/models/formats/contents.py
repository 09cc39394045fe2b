"""What the reader of a format gives: tensors under the original's names, and a description."""

import atexit
import dataclasses
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bertlib.errors import UserError

WORDS = "bert/embeddings/word_embeddings"
FIRST_QUERY = "bert/encoder/layer_0/attention/self/query/kernel"


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


Tensors = dict[str, Tensor]


@dataclasses.dataclass
class Description:
    """What a format's own files show of a model. A bert_config.json may say more."""

    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    vocab_file: str | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)


def scratch_folder() -> str:
    """A folder that lasts until this process ends, and not just until a forked child does."""
    folder, owner = tempfile.mkdtemp(), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, True) if os.getpid() == owner else None)
    return folder


def translate(name: str, table: dict[str, str]) -> str | None:
    """The name as the first pattern that matches all of it rewrites it."""
    for pattern, replacement in table.items():
        if match := re.fullmatch(pattern, name):
            return match.expand(replacement)
    return None


def in_original_shapes(tensors: Tensors) -> Tensors:
    return {name: _in_original_shape(name, tensor) for name, tensor in tensors.items()}


def _in_original_shape(name: str, tensor: Tensor) -> Tensor:
    shape = tensor.shape
    if name.endswith("output_weights"):  # a Keras kernel is [in, out], and these are [out, in]
        return Tensor(shape[::-1], lambda: tensor.read().T)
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
    if len(query := tensors[FIRST_QUERY].shape) == 3:
        sizes["num_attention_heads"] = query[1]
    return sizes


def require_bert(tensors: Tensors, strangers: list[str], place: str, format_name: str) -> None:
    """`strangers` are stored variables that belong to the encoder, but that BERT lacks."""
    if strangers and WORDS in tensors:
        cause = f"it has {min(strangers)}, which BERT lacks"
    elif WORDS not in tensors or FIRST_QUERY not in tensors:
        cause = "it has no BERT encoder under names that are known here"
    else:
        return
    raise unreadable(place, format_name, cause)


def unreadable(place: str, format_name: str, cause: str) -> UserError:
    return UserError(
        f"{place} is {format_name} that cannot be run faithfully: {cause}. "
        "Choose a plain BERT encoder, as its own library saves it. For an export, give the "
        "model that it was made from."
    )
