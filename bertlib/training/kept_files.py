"""What is made once, and kept in the output folder for a resumed run."""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Sequence

from bertlib.data import files
from bertlib.training.run import OutputFolder


def digest(corpus: Sequence[str], *settings: object) -> str:
    """It changes with any of the files or settings."""
    stamps = [(os.path.abspath(path), files.size_and_time(path)) for path in corpus]
    return hashlib.sha256(repr((stamps, settings)).encode()).hexdigest()[:16]


def kept(folder: OutputFolder, name: str, write: Callable[[str], None]) -> str:
    """The local path of a file with a digest in its name, which is written if it is missing.

    Only the chief writes to the folder. Other workers, and runs in a bucket, use temporary files.
    """
    path, is_local = folder.path(name), not files.is_remote(folder.name)
    if is_local and files.exists(path):
        return path
    if is_local and folder.is_chief:
        files.remove_link(folder.path(name.partition("/")[0]))
        outdated = re.compile(re.sub(r"[0-9a-f]{16}", "[0-9a-f]{16}", re.escape(name)))
        for other in filter(outdated.fullmatch, files.list_dir(folder.name)):
            files.remove(folder.path(other))
    else:
        path = os.path.join(folder.enter_context(tempfile.TemporaryDirectory()), name)
    write(path)
    return path
