"""The files of one sharded output, and the rule that old shards never mix with different new ones.

Beside OUTPUT-00000-of-0000N lies a hidden manifest, .OUTPUT.json, of what they were made from.
"""

import contextlib
import dataclasses
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from bertlib import console
from bertlib.corpus.summary import Summary
from bertlib.errors import UserError
from bertlib.io import files, lock, text_files

# Raise this whenever the same settings would give other shards.
FORMAT_VERSION = 1


class ShardFolder:
    def __init__(self, output: str, num_shards: int) -> None:
        self.output, self.num_shards = output, num_shards
        self._folder, self._name = os.path.split(output)
        if not self._name or self._name.startswith(".") or files.is_dir(output):
            example = os.path.join(output, "train.tfrecord")
            raise UserError(
                f"--output_file={output} is a folder or a hidden name. Give the start of the "
                f"shards' names, such as {example}."
            )
        self._manifest = os.path.join(self._folder, f".{self._name}.json")
        self._tag = hashlib.sha256(os.fsencode(self._name)).hexdigest()[:12]

    def shard(self, index: int) -> str:
        return f"{self.output}-{index:05d}-of-{self.num_shards:05d}"

    def scratch(self, name: str) -> str:
        return os.path.join(self._folder, f"{files.TEMPORARY_PREFIX}{self._tag}-{name}")

    def existing_shards(self) -> list[str]:
        """The paths of this output's shards, for any number of shards."""
        names = filter(self._is_shard_name, files.list_dir(self._folder))
        return [os.path.join(self._folder, name) for name in names]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps a second run out, and leaves no scratch files behind."""
        refusal = (
            f"Another run is writing the shards of {self.output}. Wait for it, or choose another "
            "--output_file."
        )
        with lock.held(os.path.join(self._folder, f".{self._name}.lock"), refusal):
            self._tidy()
            try:
                yield
            finally:
                self._tidy()

    def require_same(self, settings: Mapping[str, Any]) -> None:
        """Refuses to go on if there are shards that these settings would not have made."""
        if not self.existing_shards():
            return
        remedy = f"Delete {self.output}-*-of-*, or choose another --output_file."
        if not files.exists(self._manifest):
            raise UserError(
                f"{self.existing_shards()[0]} exists, but not {self._manifest}, which would "
                f"tell what it was made from. {remedy}"
            )
        before = self._read_manifest()["settings"]
        changes = [
            f"{name} was {before.get(name)} and is now {value}"
            if name.startswith("--")
            else f"the {name} differs"
            for name, value in {"format": FORMAT_VERSION, **settings}.items()
            if before.get(name) != value
        ]
        if changes:
            raise UserError(
                f"The shards of {self.output} were made in another way: {'; '.join(changes)}. "
                + remedy
            )

    def begin(self, settings: Mapping[str, Any]) -> None:
        self.require_same(settings)
        if not self.existing_shards():
            manifest = {"settings": {"format": FORMAT_VERSION, **settings}, "shards": {}}
            files.write_json(self._manifest, manifest)

    def publish(self, index: int, path: str, summary: Summary) -> None:
        """Names a finished shard. Only the launcher writes the manifest, so it gets a note."""
        note = {"bytes": files.size_and_time(path)[0], "summary": dataclasses.asdict(summary)}
        files.write_json(self.scratch(f"note-{index}"), note)
        files.publish(path, self.shard(index))

    def finished_shards(self) -> dict[int, Summary]:
        """Moves the workers' notes into the manifest. A shard of another size is not finished."""
        existing = set(self.existing_shards())
        if not existing or not files.exists(self._manifest):
            return {}
        manifest = self._read_manifest()
        notes = self._notes()
        for path in notes:
            manifest["shards"][path.rpartition("-")[2]] = text_files.read_json(path)
        if notes:
            files.write_json(self._manifest, manifest)
        return {
            int(index): Summary(**note["summary"])
            for index, note in manifest["shards"].items()
            if (path := self.shard(int(index))) in existing
            and files.size_and_time(path)[0] == note["bytes"]
        }

    def warn_of_lookalikes(self) -> None:
        for name in files.list_dir(self._folder):
            if name.startswith(self._name) and not self._is_shard_name(name):
                console.warn(
                    f"{os.path.join(self._folder, name)} is not a shard, but matches "
                    f"{self.output}*. Train on '{self.output}-*-of-{self.num_shards:05d}'."
                )
                return

    def _tidy(self) -> None:
        """Removes all scratch files, also those of a killed run."""
        notes = self._notes()
        for path in set(self._scratch_files()).difference(notes):
            files.remove(path)
        self.finished_shards()  # only now, in case the disk was full
        for path in notes:
            files.remove(path)

    def _scratch_files(self) -> list[str]:
        return [
            os.path.join(self._folder, name)
            for name in files.list_dir(self._folder)
            if name.startswith(files.TEMPORARY_PREFIX) and self._tag in name
        ]

    def _notes(self) -> list[str]:
        return [path for path in self._scratch_files() if path.startswith(self.scratch("note-"))]

    def _is_shard_name(self, name: str) -> bool:
        return bool(re.fullmatch(rf"{re.escape(self._name)}-\d{{5,}}-of-\d{{5,}}", name))

    def _read_manifest(self) -> dict[str, Any]:
        manifest = text_files.read_json(self._manifest)
        if not isinstance(manifest, dict) or not {"settings", "shards"} <= manifest.keys():
            raise UserError(
                f"{self._manifest} is no manifest of shards. Choose another --output_file."
            )
        return manifest
