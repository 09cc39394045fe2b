"""A command's outputs: kept apart from its inputs, and written piece by piece."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from bertlib import console
from bertlib.data import files
from bertlib.errors import UserError

STANDARD_OUTPUT = ("-", "/dev/stdout")
_BROKEN_PIPE_STATUS = 141  # what a shell reports for other programs


def require_apart(outputs: Iterable[str | None], inputs: Iterable[str | None], flag: str) -> None:
    """Refuses an output that is also an input or another output, under whatever name."""
    read = {_identity("/dev/stdin" if path == "-" else path) for path in inputs if path}
    written = set()
    for output in (path for path in outputs if path and path not in STANDARD_OUTPUT):
        if (file := _identity(output)) in read:
            raise UserError(
                f"--{flag}: {output} is also an input or a file of the model, and would be "
                "overwritten. Choose another path, or a glob that leaves it out."
            )
        if file in written:
            raise UserError(f"--{flag} names {output} twice. Give each file once.")
        written.add(file)


def _identity(path: str) -> str | tuple[int, int]:
    if os.path.isfile(path):
        status = os.stat(path)
        return status.st_dev, status.st_ino
    return path if files.is_remote(path) or os.path.exists(path) else os.path.realpath(path)


@contextlib.contextmanager
def open_output(path: str) -> Iterator[BinaryIO]:
    """Standard output, or a file that appears whole or not at all."""
    if path in STANDARD_OUTPUT:
        if sys.stdout is None:
            raise UserError("Standard output is closed, so the results would be lost.")
        try:
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        except BrokenPipeError:
            # The reader has had enough. Python would complain when it flushes on exit.
            console.discard(sys.stdout)
            sys.exit(_BROKEN_PIPE_STATUS)
    elif path.endswith(".gz"):
        raise UserError(f"{path} would not be compressed. Give another name, or pipe - to gzip.")
    else:
        with files.atomic_write(path, follow_link=True) as file:
            yield file


def write_json_lines(file: BinaryIO, values: Iterable[Any], ascii_only: bool = True) -> None:
    """Writes each value as a line of JSON, and flushes the file."""
    for value in values:
        # A lone surrogate, which JSON input may hold, goes back out as its escape.
        line = json.dumps(value, ensure_ascii=ascii_only)
        line = line if ascii_only else console.printable(line)
        file.write(line.encode(errors="backslashreplace") + b"\n")
    file.flush()


def write_npy(file: BinaryIO, blocks: Iterable[np.ndarray], width: int) -> None:
    """Writes blocks of rows as one float32 matrix, holding only one block at a time."""
    if not file.seekable():
        with tempfile.TemporaryFile() as copy:
            write_npy(copy, blocks, width)
            copy.seek(0)
            shutil.copyfileobj(copy, file)
        return

    def write_header(rows: int) -> None:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
        np.lib.format.write_array_header_1_0(file, header)

    write_header(0)  # NumPy leaves room in it for any number of rows
    rows = 0
    for block in blocks:
        file.write(block.astype("<f4", copy=False).tobytes())
        rows += len(block)
    file.seek(0)
    write_header(rows)
