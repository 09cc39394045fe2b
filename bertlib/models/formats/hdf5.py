"""The arrays in an HDF5 file."""

import functools
from typing import Any

import numpy as np

from bertlib.data import files
from bertlib.errors import UserError
from bertlib.models.formats.contents import Tensor, Tensors


def open_tensors(path: str) -> Tensors:
    import h5py

    tensors = {}

    def note(name: str, item: Any) -> None:
        if not isinstance(item, h5py.Dataset):
            return
        if item.external or item.is_virtual:
            raise UserError(f"{path} takes {name} from another file. Give one that holds its data.")
        tensors[name] = Tensor(item.shape, functools.partial(_read, item))

    h5py.File(files.open_to_read(path) if files.is_remote(path) else path, "r").visititems(note)
    return tensors


def _read(dataset: Any) -> np.ndarray:
    import ml_dtypes

    values = dataset[()]
    if dataset.attrs.get("dtype") == "bfloat16":  # which Keras stores as opaque bytes
        values = values.view(ml_dtypes.bfloat16)
    return values.astype(np.float32, copy=False)
