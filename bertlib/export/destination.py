"""An export's folder: it appears whole, and takes the place of nothing but an earlier export."""

import contextlib
import os
import pathlib
import shutil
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bertlib.data import files, text_files
from bertlib.errors import UserError
from bertlib.inference.onnx_export import MANIFEST_NAME


class ExportFolder:
    def __init__(self, path: str, overwrite: bool) -> None:
        self._name, self._overwrite = path, overwrite
        self._path = pathlib.Path(os.path.realpath(os.path.expanduser(path)))
        if files.is_remote(path):
            raise self._error(
                "is in an object store, where a folder cannot appear in one step",
                "Export to a local folder, and copy that.",
            )
        if self._path == pathlib.Path.cwd() or self._path.is_mount():
            raise self._error("is the working folder or a mount point, which cannot be replaced")
        self._require_replaceable()

    def require_apart(self, sources: Iterable[str]) -> None:
        for source in map(pathlib.Path, sources):
            # A link and the file that it leads to must both stay.
            if any(place.resolve().is_relative_to(self._path) for place in (source, source.parent)):
                raise self._error(f"holds {source}, which the export is made from")

    @contextlib.contextmanager
    def draft(self) -> Iterator[str]:
        """An empty folder that gets the real name once the block has ended well."""
        draft, earlier = files.temporary_name(self._path), files.temporary_name(self._path)
        files.make_dirs(draft)
        try:
            yield draft
            for name in _files_in(draft):
                with open(os.path.join(draft, name), "rb+") as file:
                    os.fsync(file.fileno())
            self._require_replaceable()  # again, since files may have come in the meantime
            if self._path.exists():
                os.rename(self._path, earlier)
            os.rename(draft, self._path)
        finally:
            if os.path.exists(earlier) and not self._path.exists():
                os.rename(earlier, self._path)
            for folder in (draft, earlier):
                shutil.rmtree(folder, ignore_errors=True)

    def _require_replaceable(self) -> None:
        if self._path.exists() and not self._path.is_dir():
            raise self._error("is a file")
        present, exported = set(_files_in(self._path)), set()
        with contextlib.suppress(UserError, KeyError, TypeError):
            manifest = text_files.read_json(self._path / MANIFEST_NAME)
            exported = {MANIFEST_NAME, *manifest["exported_files"]}
        if foreign := sorted(present - exported):
            names = ", ".join(foreign[:3]) + f" and {len(foreign) - 3} more" * (len(foreign) > 3)
            raise self._error(f"holds {names}, which no export wrote and --overwrite leaves alone")
        if present and not self._overwrite:
            raise self._error(
                "already holds an export", "Choose a new folder, or give --overwrite."
            )

    def _error(self, cause: str, remedy: str = "Choose a new folder.") -> UserError:
        return UserError(f"--output_dir: {self._name} {cause}. {remedy}")


def write_manifest(folder: str, description: Mapping[str, Any]) -> None:
    """Says what the export is, and lists the files that a later one may replace."""
    manifest = {**description, "exported_files": _files_in(folder)}
    files.write_json(os.path.join(folder, MANIFEST_NAME), manifest)


def size_of(folder: str) -> int:
    return sum(os.path.getsize(os.path.join(folder, name)) for name in _files_in(folder))


def _files_in(folder: files.Path) -> list[str]:
    paths = (p for p in pathlib.Path(folder).rglob("*") if p.is_symlink() or not p.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)
