"""A model that is still in the archive that it was downloaded as."""

import functools
import os
import re
import shutil
import tarfile
import tempfile
import zipfile

from bertlib.data import files
from bertlib.errors import UserError
from bertlib.models.formats.contents import scratch_folder

MAX_BYTES = 16 << 30
MAX_MEMBERS = 10_000
_SUFFIX = re.compile(r"\.(zip|tgz|tar|tar\.(gz|xz|bz2))$", re.IGNORECASE)


def is_archive(path: str) -> bool:
    return bool(_SUFFIX.search(path)) and files.exists(path) and not files.is_dir(path)


def unpack(path: str) -> str:
    """The model's folder, which lasts until the process ends."""
    return _unpack(path, files.size_and_time(path))


@functools.cache
def _unpack(path: str, _version: tuple[int, int]) -> str:
    # Under the archive's name, which may state the casing. Nothing sees it until it is whole.
    scratch = scratch_folder()
    folder = os.path.join(scratch, _SUFFIX.sub("", os.path.basename(path)).lstrip("."))
    try:
        _extract(path, folder)
        return _only_model_folder(path, folder)
    except Exception as error:  # each kind of compression has errors of its own
        shutil.rmtree(scratch, ignore_errors=True)
        if isinstance(error, UserError):
            raise
        raise UserError(
            f"{path} could not be unpacked into {tempfile.gettempdir()} ({error!s:.200}). "
            "Fetch it again, or unpack it yourself and give the folder."
        ) from error


def _extract(path: str, folder: str) -> None:
    def check(count: int, size: int) -> None:
        if count > MAX_MEMBERS or size > MAX_BYTES:
            raise UserError(
                f"{path} holds more than {MAX_BYTES >> 30} GiB or {MAX_MEMBERS:,} files. "
                "Unpack it yourself, and give the model's folder."
            )

    with files.open_to_read(path) as file:
        if path.lower().endswith(".zip"):
            with zipfile.ZipFile(file) as zipped:
                check(len(zipped.filelist), sum(entry.file_size for entry in zipped.filelist))
                zipped.extractall(folder)  # which drops ".." and a leading "/" from names
            return
        with tarfile.open(fileobj=file, mode="r|*") as tarred:
            size = 0
            for count, member in enumerate(tarred, 1):
                check(count, size := size + member.size)
                if member.isfile():
                    tarred.extract(member, folder, filter="data")


def _only_model_folder(path: str, top: str) -> str:
    found = []
    for folder, inner, names in os.walk(top):
        inner[:] = sorted(name for name in inner if not name.startswith((".", "__MACOSX")))
        if any(re.fullmatch(r"[^.].*\.(index|pb|h5|safetensors|bin)", name) for name in names):
            found.append(folder)
            inner.clear()
    if len(found) != 1:
        names = [os.path.relpath(folder, top) for folder in found[:5]]
        cause = f"several models ({', '.join(names)})" if found else "no model's weights"
        raise UserError(f"{path} holds {cause}. Unpack it, and give one model's folder.")
    return found[0]
