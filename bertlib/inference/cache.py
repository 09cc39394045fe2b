"""Converted models on disk. An entry is a folder, which appears whole or not at all."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from bertlib.data import files
from bertlib.errors import UserError

MAX_BYTES = 10 << 30

_PACKAGES = ("tensorflow", "keras", "tf2onnx", "onnx", "onnxruntime", "openvino")


def root() -> Path:
    general = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("BERT_CACHE_DIR") or general / "bert-tf2").expanduser() / "converted"


def digest_of_files(paths: Iterable[files.Path]) -> str:
    """Of their contents alone, so that a model may be moved."""
    digest = hashlib.sha256()
    for path in paths:
        with files.open_to_read(path) as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


@functools.cache
def _versions() -> list[str]:
    """The source stands for our own version, since a checkout changes without a new number."""
    package = Path(__file__).parents[1]
    sources = [*package.rglob("*.py"), *package.rglob("*.txt")]
    sources += [*package.parent.glob("modeling*.py"), *package.parent.glob("run_*.py")]
    found = (each for name in _PACKAGES for each in importlib.metadata.distributions(name=name))
    return [digest_of_files(sorted(sources)), *(each.version for each in found)]


def entry(key: Any, write: Callable[[str], None]) -> Path:
    """The folder for a key of plain values. If there is none yet, `write` fills a new one."""
    folder = root() / hashlib.sha256(json.dumps([key, _versions()]).encode()).hexdigest()[:32]
    if _is_whole(folder):
        with contextlib.suppress(OSError):  # a finished cache may be read-only
            folder.touch()
        return folder
    draft = Path(files.temporary_name(folder))
    try:
        draft.mkdir(parents=True)
        write(str(draft))
        for path in draft.iterdir():
            files.publish(path, path)  # which waits for the disk
        files.write_json(draft / "sizes.json", _sizes(draft))
        if not _is_whole(folder):  # or another process was quicker
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
    except OSError as error:
        if not _is_whole(folder):
            raise UserError(
                f"The converted model cannot be written to {root()} ({error.strerror}). "
                "Make room, or set BERT_CACHE_DIR to another folder."
            ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    _evict()
    return folder


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.stem != "sizes"}


def _is_whole(folder: Path) -> bool:
    try:
        return json.loads((folder / "sizes.json").read_text()) == _sizes(folder)
    except (OSError, ValueError):
        return False


def _evict() -> None:
    """Deletes the entries that were used longest ago, but never the newest."""
    with contextlib.suppress(OSError):  # another process may be doing the same
        folders = sorted(root().glob("[0-9a-f]" * 32), key=os.path.getmtime, reverse=True)
        total = sum(_sizes(folders[0]).values())
        for folder in folders[1:]:
            if (total := total + sum(_sizes(folder).values())) > MAX_BYTES:
                shutil.rmtree(folder)
