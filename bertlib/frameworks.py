"""TensorFlow and Keras, imported without their start-up noise. Take them from here."""

import contextlib
import gc
import os
import platform
import re
import sys
import tempfile
from collections.abc import Iterator

from bertlib import console

_NOISE = re.compile(rb"(?m)^(WARNING: All log messages before|[IWE]\d{4} ).*\n")


@contextlib.contextmanager
def _without_noise() -> Iterator[None]:
    """TensorFlow's C++ prints some lines before it reads any setting. Others are passed on."""
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "0" or sys.__stderr__ is None:
        yield
        return
    with tempfile.TemporaryFile() as caught, open(os.dup(2), "wb") as real:
        os.dup2(caught.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(real.fileno(), 2)
            caught.seek(0)
            console.write(_NOISE.sub(b"", caught.read()).decode(errors="replace"), sys.stderr, "")


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """The imports make a million objects and little garbage. Collecting is a sixth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # what a program has frozen must stay so
            gc.freeze()
            gc.unfreeze()  # the new objects now count as old, without having been visited
        if was_enabled:
            gc.enable()


# A value that the user has set always wins.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # or one process takes all memory
os.environ.setdefault("KERAS_BACKEND", "tensorflow")
if (platform.system(), platform.machine()) == ("Linux", "x86_64"):
    # TensorFlow leaves oneDNN off on older processors, though it is faster there too.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

with _without_noise(), _without_collecting():
    import keras
    import tensorflow as tf
    from keras import ops

if keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"Keras is set to {keras.backend.backend()}, but this package needs TensorFlow. "
        "Set KERAS_BACKEND=tensorflow."
    )


__all__ = ["keras", "ops", "tf"]
