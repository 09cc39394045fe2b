"""What a run keeps in its folder beside the model: results, and files that it would not redo."""

import glob
import hashlib
import itertools
import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bertlib import console
from bertlib.data import files, output_files
from bertlib.models import checkpoints, metadata
from bertlib.training.settings import TrainingSettings

EARLIER_RESULTS = "earlier_results"

_TRAINING_FILES = (
    checkpoints.LIST_NAME,
    metadata.FILE_NAME,
    checkpoints.TRAIN_LOG_NAME,
    checkpoints.EVAL_LOG_NAME,
)


class Outputs(NamedTuple):
    """The names of the files that a script writes for each action."""

    train: Sequence[str] = ()
    eval: Sequence[str] = ("eval_results.txt",)
    predict: Sequence[str] = ()


class OutputFolder:
    """The --output_dir. It refuses a command whose outputs would replace one of its inputs."""

    is_chief = True  # of several workers, only the chief writes

    def __init__(self, settings: TrainingSettings, outputs: Outputs) -> None:
        self._folder = settings.output_dir or ""
        self._outputs = outputs
        self._inputs = _input_paths(settings)
        self._temporary: list[tempfile.TemporaryDirectory] = []

        written: list[str] = []
        if settings.do_train:
            written += [*outputs.train, *_TRAINING_FILES]
        if settings.do_eval:
            written += outputs.eval
        if getattr(settings, "do_predict", False):
            written += outputs.predict
        for name in written:
            output_files.require_apart([self.path(name)], self._inputs, "output_dir")

    def close(self) -> None:
        for folder in self._temporary:
            folder.cleanup()

    def path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def kept(self, name: str, write: Callable[[str], None]) -> str:
        """The local path of a file with a `digest` in its name, which is written if it is missing.

        It is kept for a resumed run. Other workers, and runs in a bucket, use temporary files.
        """
        path = self.path(name)
        is_local = not files.is_remote(self._folder)
        if is_local and files.exists(path):
            return path
        if is_local and self.is_chief:
            files.remove_link(self.path(name.partition("/")[0]))
            outdated = re.compile(re.sub(r"[0-9a-f]{16}", "[0-9a-f]{16}", re.escape(name)))
            for other in filter(outdated.fullmatch, files.list_dir(self._folder)):
                files.remove(self.path(other))
        else:
            self._temporary.append(tempfile.TemporaryDirectory())
            path = os.path.join(self._temporary[-1].name, name)
        write(path)
        return path

    def write_results(
        self, name: str, results: Mapping[str, float], step: int, beside: Sequence[str]
    ) -> None:
        """Writes and shows figures. Earlier ones that differ are set aside with those `beside`."""
        values = {key: np.float32(value) for key, value in results.items()} | {"global_step": step}
        text = "".join(f"{key} = {value!s}\n" for key, value in sorted(values.items()))
        path = self.path(name)
        if files.exists(path) and files.read_bytes(path) != text.encode():
            self.set_aside(name, *beside)
        files.write_text(path, text)
        figures = ", ".join(f"{key} = {value:.4f}" for key, value in sorted(results.items()))
        console.say(f"Wrote {path}: {figures}")

    def set_aside_results(self) -> None:
        """For when the weights change."""
        self.set_aside(*self._outputs.eval, *self._outputs.predict)

    def set_aside(self, *names: str) -> None:
        """Moves results that no longer hold into a numbered folder. Records are simply redone."""
        inputs = set(map(os.path.realpath, self._inputs))
        stale = [
            name
            for name in sorted(set(names).intersection(files.list_dir(self._folder)))
            if not name.endswith(".tf_record") and os.path.realpath(self.path(name)) not in inputs
        ]
        if not stale or not self.is_chief:
            return
        places = (self.path(os.path.join(EARLIER_RESULTS, str(n))) for n in itertools.count(1))
        place = next(place for place in places if not files.exists(place))
        files.make_dirs(place)
        for name in stale:
            files.publish(self.path(name), os.path.join(place, name))
        console.say(f"Moved the earlier {', '.join(stale)} to {place}.")


def digest(paths: Sequence[str], *settings: object) -> str:
    """For the name of a kept file. It changes with any of the files or settings."""
    stamps = [(os.path.abspath(path), files.size_and_time(path)) for path in paths]
    return hashlib.sha256(repr((stamps, settings)).encode()).hexdigest()[:16]


def _input_paths(settings: TrainingSettings) -> list[str]:
    """Every file that a setting may name, alone, in a list or by a glob."""
    return [
        path
        for name, value in settings.values().items()
        if name.endswith(("_file", "_text")) and isinstance(value, str)
        for part in (value, *value.split(","))
        for path in (part, *glob.glob(part))
    ]
