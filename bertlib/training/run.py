"""A run's output folder: whose it is, what it held before, and what is written to it."""

import contextlib
import dataclasses
import glob
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from bertlib import console
from bertlib.data import files, output_files
from bertlib.errors import UserError
from bertlib.models import checkpoints, metadata, model_folder
from bertlib.models.choice import ModelChoice
from bertlib.models.metadata import ModelMetadata
from bertlib.models.weights import Weights
from bertlib.nn import devices
from bertlib.training.settings import TrainingSettings

EARLIER_RESULTS = "earlier_results"

_ALWAYS_TRAINED = (
    *(checkpoints.LIST_NAME, metadata.FILE_NAME),
    *(model_folder.TRAIN_LOG_NAME, model_folder.EVAL_LOG_NAME),
)
_LEAVE_TRAINING_ALONE = {
    *("output_dir", "do_train", "do_eval", "do_predict", "predict_file", "predict_batch_size"),
    *("init_checkpoint", "bert_config_file", "vocab_file", "do_lower_case"),
    *("calibrate", "keep_columns"),
}


class Outputs(NamedTuple):
    """The names of the files that a script writes for each action."""

    train: Sequence[str] = ()
    eval: Sequence[str] = ("eval_results.txt",)
    predict: Sequence[str] = ()


class OutputFolder(contextlib.ExitStack):
    """While it is entered, no other run trains there. Of several workers, only the chief writes."""

    choice: ModelChoice

    def __init__(self, settings: TrainingSettings, is_chief: bool, outputs: Outputs) -> None:
        super().__init__()
        self.name, self.is_chief = settings.output_dir or "", is_chief
        self._settings, self._outputs = settings, outputs
        self.metadata = ModelMetadata()  # what is set here is stored with the first checkpoint
        self.earlier = ModelMetadata()  # that of the run which this one continues
        self.metrics: dict[str, Any] = {}  # all that has been reported
        self.companions: list[Callable[[], None]] = []  # write further files that describe it
        self._is_described = False
        self._inputs = [
            path
            for name, value in settings.values().items()
            if name.endswith(("_file", "_text")) and isinstance(value, str)
            for part in (value, *value.split(","))
            for path in (part, *glob.glob(part))
        ]

    def __enter__(self) -> Self:
        names = self._outputs._replace(train=(*self._outputs.train, *_ALWAYS_TRAINED))._asdict()
        for action, own in names.items():
            for name in own if getattr(self._settings, f"do_{action}", False) else ():
                output_files.require_apart([self.path(name)], self._inputs, "output_dir")
        if self._settings.do_train and self.is_chief:
            self.enter_context(files.training_lock(self.name))
            checkpoints.remove_unfinished(self.name)
        return self

    def path(self, name: str) -> str:
        return os.path.join(self.name, name)

    def model_folder(self) -> str:
        """Where the model lies that the run ends with."""
        is_here = self._settings.do_train or not self.choice.initial or self.choice.is_continued
        return (self.name if is_here else self.choice.require_initial().folder).rstrip("/")

    def choose_model(
        self,
        sizes: dict[str, Any] | None = None,
        settings: TrainingSettings | None = None,
        is_translation: bool = False,
    ) -> ModelChoice:
        """`settings` replace the folder's, where a script has since found a vocabulary."""
        settings = self._settings = settings or self._settings
        self.choice = ModelChoice(settings, sizes, self.name, settings.do_train, is_translation)
        self.config = self.choice.config
        if self.choice.is_continued:
            self.earlier = self.choice.output.metadata
            self.metadata.initial_weights = self.earlier.initial_weights
        self.metadata.base_model = self.choice.metadata.base_model
        return self.choice

    def tokenizer(self) -> Any:
        tokenizer = self.choice.tokenizer()
        self.metadata.do_lower_case = tokenizer.do_lower_case
        return tokenizer

    def claim(self, task: str) -> None:
        """Names the run's task, and refuses a folder that holds another."""
        if self.earlier.task not in (None, task):
            raise self.another_task(f"{self.earlier.task}, not {task}")
        self.metadata.task = task

    def another_task(self, reason: str) -> UserError:
        return UserError(
            f"{self.name} holds a model for another task ({reason}). Choose a new "
            "--output_dir. To start from that model, give its folder as --init_checkpoint."
        )

    def require_same_start(self) -> None:
        """Refuses to pass off one model's run as that of another of the same size."""
        initial = self.choice.initial
        if not (self._settings.do_train and initial and self.earlier.flags):
            return
        given = initial.read(Weights.digest)
        if given in (self.earlier.initial_weights, self.choice.output.read(Weights.digest)):
            self.metadata.initial_weights = given  # it may be a copy of the run's own checkpoint
            return
        is_same_name = self.earlier.trained_with("init_checkpoint") == initial.name
        if not is_same_name or checkpoints.step_of(initial.weight_paths[0]) is None:
            raise UserError(
                f"{self.name} holds another model: its run did not start from {initial.name}. "
                "Choose a new --output_dir, or leave out --init_checkpoint to go on with that run."
            )
        console.warn(f"{initial.name} has changed since this run started from it.")

    def changes(self, settings: TrainingSettings) -> str:
        """How this training differs from the one that it continues, in words."""
        before, data = self.earlier.flags or {}, self.metadata.train_data
        changes = [
            f"--{name} from {before[name]} to {value}"
            for name, value in sorted(settings.values().items())
            if before.get(name, value) != value and name not in _LEAVE_TRAINING_ALONE
        ]
        if self.earlier.train_data not in (None, data):
            changes.append(f"the training data from {self.earlier.train_data} to {data}")
        return "; ".join(filter(None, [*changes, self.choice.changed_dropout()]))

    def save(self, step: int, tensors: Mapping[str, Any], state: checkpoints.LoopState) -> None:
        if not self._is_described:
            self.set_aside(*self._outputs.eval, *self._outputs.predict)  # of the earlier weights
            config = self.choice.config.to_dict()
            model_folder.describe(self.name, config, self.choice.stored, self.metadata)
            for write in self.companions:
                write()
            self._is_described = True
        checkpoints.save(self.name, step, tensors, state)

    def note_early_end(self, step: int) -> None:
        if self.is_chief:
            dataclasses.replace(self.metadata, last_step=step).write(self.name)

    def report(
        self, step: int, results: Mapping[str, Any], suffix: str = "", beside: Sequence[str] = ()
    ) -> None:
        """Writes and shows eval_results.txt. Call it before writing the reports `beside` that."""
        self.metrics |= {f"{key}{suffix}": float(value) for key, value in results.items()}
        if not self.is_chief:
            return
        name = f"eval_results{suffix}.txt"
        lines = {key: np.float32(value) for key, value in results.items()} | {"global_step": step}
        text = "".join(f"{key} = {value!s}\n" for key, value in sorted(lines.items()))
        if files.exists(path := self.path(name)) and files.read_bytes(path) != text.encode():
            self.set_aside(name, *beside)
        files.write_text(path, text)
        figures = ", ".join(f"{key} = {value:.4f}" for key, value in sorted(results.items()))
        console.say(f"Wrote {path}: {figures}")

    def set_aside(self, *names: str) -> None:
        """Moves results that no longer hold into a numbered folder. Records are simply redone."""
        inputs = set(map(os.path.realpath, self._inputs))
        stale = [
            name
            for name in sorted(set(names).intersection(files.list_dir(self.name)))
            if not name.endswith(".tf_record") and os.path.realpath(self.path(name)) not in inputs
        ]
        if not stale or not self.is_chief:
            return
        places = (self.path(os.path.join(EARLIER_RESULTS, str(n))) for n in itertools.count(1))
        files.make_dirs(place := next(itertools.filterfalse(files.exists, places)))
        for name in stale:
            files.publish(self.path(name), os.path.join(place, name))
        console.say(f"Moved the earlier {', '.join(stale)} to {place}.")


@contextlib.contextmanager
def start_run(
    settings: TrainingSettings, outputs: Outputs
) -> Iterator[tuple[devices.Cluster, OutputFolder]]:
    """Checks the settings, finds the devices and takes the folder."""
    settings.check()
    with (
        devices.connect(settings) as cluster,
        OutputFolder(settings, cluster.is_chief, outputs) as folder,
    ):
        yield cluster, folder
