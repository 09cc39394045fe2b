"""Keeps a command from writing over its own inputs."""

import os
from collections.abc import Iterable

from bertlib.errors import UserError
from bertlib.io import files


def require_apart(outputs: Iterable[str], inputs: Iterable[str], flag: str) -> None:
    """Refuses an output that is also an input or another output, under whatever name."""
    input_paths, seen = set(map(_resolved, inputs)), set()
    for output in outputs:
        path = _resolved(output)
        if path in input_paths:
            raise UserError(
                f"--{flag}: {output} is also an input, and would be overwritten. Choose another "
                "path, or a glob that leaves it out."
            )
        if path in seen:
            raise UserError(f"--{flag} names {output} twice. Give each file once.")
        seen.add(path)


def _resolved(path: str) -> str:
    return path if files.is_remote(path) else os.path.realpath(path)
