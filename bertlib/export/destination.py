"""An export's folder: it appears whole, and takes the place of nothing but an earlier export."""

import contextlib
import os
import pathlib
import shutil
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bertlib.errors import UserError
from bertlib.io import files, text_files

MANIFEST_NAME = "export.json"


class ExportFolder:
    def __init__(self, path: str, overwrite: bool) -> None:
        if files.is_remote(path):
            raise UserError(
                f"--output_dir: {path} is in an object store, where a folder cannot appear in one "
                "step. Export to a local folder, and copy that."
            )
        self._name, self._overwrite = path, overwrite
        self._path = os.path.realpath(os.path.expanduser(path))
        if self._path == os.path.realpath(os.curdir) or os.path.ismount(self._path):
            raise UserError(
                f"--output_dir: {path} is the working folder or a mount point, which an export "
                "cannot take the place of. Name a new folder inside it."
            )
        self._require_replaceable()

    def require_apart(self, sources: Iterable[str | None]) -> None:
        for source in filter(None, sources):
            # A link and the file that it leads to must both stay.
            places = (os.path.realpath(os.path.dirname(source)), os.path.realpath(source))
            if any(pathlib.Path(place).is_relative_to(self._path) for place in places):
                raise UserError(
                    f"--output_dir: {self._name} holds {source}, which the export is made from. "
                    "Choose a new folder."
                )

    @contextlib.contextmanager
    def draft(self) -> Iterator[str]:
        """An empty folder that gets the real name once the block has ended well."""
        draft = files.temporary_name(self._path)
        files.make_dirs(draft)
        try:
            yield draft
            self._publish(draft)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _publish(self, draft: str) -> None:
        for name in _files_in(draft):
            with open(os.path.join(draft, name), "rb+") as file:
                os.fsync(file.fileno())
        self._require_replaceable()  # again, since files may have come in the meantime
        earlier = files.temporary_name(self._path)
        try:
            if os.path.exists(self._path):
                os.rename(self._path, earlier)
            os.rename(draft, self._path)
        except BaseException:
            if os.path.exists(earlier) and not os.path.exists(self._path):
                os.rename(earlier, self._path)
            raise
        shutil.rmtree(earlier, ignore_errors=True)

    def _require_replaceable(self) -> None:
        if os.path.exists(self._path) and not os.path.isdir(self._path):
            raise UserError(f"--output_dir: {self._name} is a file. Choose a new folder.")
        present = _files_in(self._path)
        foreign = sorted(set(present) - self._exported_files())
        if foreign:
            more = f" and {len(foreign) - 3} more" if len(foreign) > 3 else ""
            raise UserError(
                f"--output_dir: {self._name} holds {', '.join(foreign[:3])}{more}, which no export "
                "wrote, and which even --overwrite leaves alone. Choose a new folder."
            )
        if present and not self._overwrite:
            raise UserError(
                f"--output_dir: {self._name} already holds an export. "
                "Choose a new folder, or give --overwrite."
            )

    def _exported_files(self) -> set[str]:
        try:
            listed = text_files.read_json(os.path.join(self._path, MANIFEST_NAME))["exported_files"]
            return {MANIFEST_NAME, *listed}
        except (UserError, KeyError, TypeError):
            return set()


def write_manifest(folder: str, description: Mapping[str, Any]) -> None:
    """Says what the export is, and lists the files that a later one may replace."""
    manifest = {**description, "exported_files": _files_in(folder)}
    files.write_json(os.path.join(folder, MANIFEST_NAME), manifest)


def size_of(folder: str) -> int:
    return sum(os.path.getsize(os.path.join(folder, name)) for name in _files_in(folder))


def _files_in(folder: str) -> list[str]:
    paths = pathlib.Path(folder).rglob("*")
    return sorted(
        path.relative_to(folder).as_posix()
        for path in paths
        if path.is_symlink() or not path.is_dir()
    )
