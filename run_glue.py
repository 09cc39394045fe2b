"""Fine-tunes a model on the GLUE tasks, and shows its dev scores beside the published ones.

  python run_glue.py --data_dir=glue_data --output_dir=runs --preset=miniatures \\
      --init_checkpoint=google/bert_uncased_L-2_H-128_A-2

Each task is trained with every combination of rate, batch size, epochs and seed. Any other flag
of run_classifier.py applies to all runs. The output folder gets scores.tsv, summary.tsv and
submission.zip. Only each task's best run keeps its weights. The same command again skips the
finished runs, and goes on with the others.
"""

import contextlib
import gc
import importlib
import itertools
import math
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence

from tqdm import tqdm

from bertlib import command, console
from bertlib.data import files, text_files
from bertlib.errors import UserError
from bertlib.models.choice import ModelChoice, length_limit
from bertlib.nn import devices
from bertlib.settings import BaseSettings, require, setting
from bertlib.tasks.classification import glue_checks, glue_published, glue_trials
from bertlib.tasks.classification.glue_checks import TaskData
from bertlib.tasks.classification.glue_report import Report
from bertlib.tasks.classification.glue_trials import USUAL_BATCH_SIZE, Flags, Trial
from bertlib.tasks.classification.reuse import Shared, SharingRun
from bertlib.tasks.classification.sources import SourceSettings
from bertlib.training.run import Run
from bertlib.training.settings import AUTO

PRESETS: dict[str, dict[str, list]] = {
    "paper": {"learning_rates": [5e-5, 4e-5, 3e-5, 2e-5], "batch_sizes": [32], "epochs": [3.0]},
    "miniatures": {
        "learning_rates": [3e-4, 1e-4, 5e-5, 3e-5],
        "batch_sizes": [8, 16, 32, 64, 128],
        "epochs": [4.0],
    },
    "auto": {"learning_rates": [None], "batch_sizes": [None], "epochs": [None]},
}
_DEFAULTS: dict[str, list] = {
    "learning_rates": [2e-5],
    "batch_sizes": [USUAL_BATCH_SIZE],
    "epochs": [3.0],
    "seeds": [1],
    "tasks": [],
}
# Each list of the sweep, the flag of run_classifier.py that takes one of its values, and its type.
_LISTS: dict[str, tuple[str, type]] = {
    "learning_rates": ("learning_rate", float),
    "batch_sizes": ("train_batch_size", int),
    "epochs": ("num_train_epochs", float),
    "seeds": ("random_seed", int),
    "tasks": ("task_name", str),
}
_CLASSIFIER = "run_classifier"  # imported on use, since no script imports another


class Settings(BaseSettings):
    """The sweep's own flags. It takes those of run_classifier.py too."""

    data_dir: str | None = setting(None, "The folder that holds a folder for each task.")
    init_checkpoint: str | None = setting(
        None, "The model: a checkpoint, a model's folder or a hub name."
    )
    output_dir: str | None = setting(None, "Gets a folder for each run, and the tables.")
    tasks: list[str] | None = setting(None, "Task names, with commas. By default all it finds.")
    preset: str | None = setting(
        None,
        "The search of BERT's paper, that of Google's small models, or the automatic recipe. "
        "A list that is given replaces the preset's.",
        choices=tuple(PRESETS),
    )
    learning_rates: list[str] | None = setting(None, "Rates to try, with commas. By default 2e-5.")
    batch_sizes: list[str] | None = setting(None, "Batch sizes to try. By default 32.")
    epochs: list[str] | None = setting(None, "Numbers of epochs to try. By default 3.")
    seeds: list[str] | None = setting(None, "Seeds to average over. By default 1.")


class _Sweep:
    """One command's runs. Making it checks all that can be known before the first of them."""

    def __init__(self, settings: Settings) -> None:
        data_dir, model, self.output_dir = require(
            settings, "data_dir", "init_checkpoint", "output_dir"
        )
        self.classifier = importlib.import_module(_CLASSIFIER)
        self.model = _absolute(model)
        self.flags = _common_flags(settings)
        self.lists = _lists(settings)
        self.shows_batch_size = bool(settings.batch_sizes or settings.preset)
        self.shared = Shared()
        self.trials: list[Trial] = []  # all runs in the folder, and the planned ones
        self.planned: list[Trial] = []
        self.waiting: list[Trial] = []
        self.failed: list[str] = []

        language = settings.values()["xnli_language"]
        encoding = settings.values()["encoding"]
        tasks = glue_checks.check_tasks(
            _absolute(data_dir), self.lists["tasks"], language, encoding
        )
        self.data = {data.task.name: data for data in tasks}

        common = self.classifier.Settings.of(self.flags | {"init_checkpoint": self.model})
        choice = ModelChoice(common)
        length_limit(choice.config, self.flags.get("max_seq_length"))
        choice.require_tokens()
        self.model_digest = choice.digest()
        self.known_model = glue_published.identify(choice.require_initial())

    def run(self) -> None:
        """Trains, and reports on all runs in the folder, also if it is interrupted."""
        with contextlib.ExitStack() as locks:
            for data in self.data.values():
                locks.enter_context(self._lock(data))
            self.trials = self._read_trials()
            self.planned = [trial for data in self.data.values() for trial in self._plan(data)]
            self.waiting = [trial for trial in self.planned if not trial.scores()]
            console.say(
                f"{len(self.planned)} run(s) on {len(self.data)} task(s), of which "
                f"{len(self.planned) - len(self.waiting)} are already finished."
            )
            start = time.monotonic()
            try:
                for data in self.data.values():
                    self._run_task(data)
            finally:
                report = self._write_tables()
                report.show()
            report.write_submission()
        console.say(f"The sweep took {tqdm.format_interval(time.monotonic() - start)}.")
        if self.failed:
            raise UserError(
                f"These runs failed: {', '.join(self.failed)}. Their messages are above. "
                "The same command again repeats only them."
            )

    def _lock(self, data: TaskData) -> contextlib.AbstractContextManager[None]:
        """One for each task, so that several sweeps may share out the tasks of one folder."""
        folder = os.path.join(self.output_dir, data.task.folder)
        _require_no_link(folder)
        return files.held(
            os.path.join(folder, files.LOCK_NAME),
            f"Another sweep is training in {folder}. Stop it, or give other --tasks.",
        )

    def _read_trials(self) -> list[Trial]:
        def parse(arguments: Sequence[str]) -> Flags:
            return _given(command.parse(self.classifier.Settings, arguments))

        return glue_trials.read_trials(self.output_dir, parse)

    def _write_tables(self) -> Report:
        report = Report(self.output_dir, self._read_trials(), self.known_model)
        report.write_tables()
        return report

    def _plan(self, data: TaskData) -> list[Trial]:
        """A task's runs. Those of one seed are neighbours, since they start alike."""
        begun = [trial for trial in self.trials if trial.scores() or trial.has_weights()]
        axes = [self.lists[name] for name in ("seeds", "epochs", "learning_rates", "batch_sizes")]
        planned = []
        for seed, epochs, rate, batch_size in itertools.product(*axes):
            trial = Trial(
                folder="",
                task_name=data.task.name,
                learning_rate=rate,
                batch_size=batch_size,
                epochs=epochs,
                seed=seed,
                flags=self.flags,
                model=self.model,
                data_dir=data.folder,
                model_digest=self.model_digest,
                data_digest=data.digest,
                shortfall=data.shortfall,
            )
            self._settings_of(trial).check()
            for other in begun:
                trial.require_same(other)
            self._place(trial)
            planned.append(trial)
        return planned

    def _place(self, trial: Trial) -> None:
        """Gives a run its folder: that of the same run in an earlier command, or a new one."""
        parent = os.path.join(self.output_dir, trial.task.folder)
        own = [other for other in self.trials if other.task_name == trial.task_name]
        same = [
            other for other in own if (other.setting, other.seed) == (trial.setting, trial.seed)
        ]
        if same:
            trial.folder = same[0].folder
            trial.seconds = same[0].seconds
            trial.is_finished = same[0].is_finished
            trial.may_prune = same[0].may_prune
            self.trials.remove(same[0])
        else:
            trial.folder = os.path.join(parent, trial.name(self.shows_batch_size))
            if any(other.folder == trial.folder for other in own):
                trial.folder = os.path.join(parent, trial.name(shows_batch_size=True))
        self.trials.append(trial)
        if not trial.scores():
            _require_no_link(trial.folder)

    def _run_task(self, data: TaskData) -> None:
        own = [trial for trial in self.trials if trial.task_name == data.task.name]
        glue_trials.prune(own, self.flags.values())  # a kill may have cut that short
        for trial in [trial for trial in self.waiting if trial in own]:
            self._announce(trial)
            self._train(trial)
            self.waiting.remove(trial)
            glue_trials.prune(own, self.flags.values())
            self._write_tables()
        best = glue_trials.best_of(own)
        if best and self.flags.get("do_predict", True) and _lacks_predictions(best, data):
            console.say(f"\nPredicting the test set with {best.folder}.")
            self._attempt(best, lambda: self._predict(best, data))

    def _announce(self, trial: Trial) -> None:
        number = len(self.planned) - len(self.waiting) + 1
        seconds = glue_trials.seconds_left(self.planned, self.waiting, self.data)
        left = "" if seconds is None else f", about {tqdm.format_interval(seconds)} left in all"
        console.say(f"\nRun {number} of {len(self.planned)}{left}: {trial.folder}")

    def _settings_of(self, trial: Trial) -> SourceSettings:
        """Those of the command of run_classifier.py that this run stands for."""
        own = {
            "task_name": trial.task_name,
            "data_dir": trial.data_dir,
            "init_checkpoint": trial.model,
            "output_dir": trial.folder or self.output_dir,
            "learning_rate": trial.learning_rate,
            "train_batch_size": trial.batch_size,
            "num_train_epochs": trial.epochs,
            "random_seed": trial.seed,
            "do_train": True,
            "do_eval": True,
            "do_predict": False,
        }
        return self.classifier.Settings.of(trial.flags | own)

    def _train(self, trial: Trial) -> None:
        if not trial.has_weights():
            trial.may_prune = True  # unlike weights that an earlier release or a user put there
            trial.seconds = 0.0
        trial.is_finished = False
        trial.save()
        start = time.monotonic()
        try:
            trial.is_finished = self._attempt(trial, lambda: self._classify(trial))
            trial.has_failed = not trial.is_finished
        finally:
            trial.seconds += time.monotonic() - start
            trial.save()

    def _classify(self, trial: Trial) -> None:
        settings = self._settings_of(trial)
        classifier = self.classifier
        # The first two change the model as they train, and connecting to a TPU clears its memory.
        if trial.is_auto or trial.flags.get("few_shot") or settings.use_tpu:
            gc.collect()
            with Run(settings, classifier.OUTPUTS) as run:
                classifier.classify(run)
            return
        start = self.shared.start
        with SharingRun(settings, classifier.OUTPUTS, self.shared) as run:
            classifier.classify(run, self.shared.read_splits)
        if self.shared.start is not start:
            gc.collect()  # a discarded Keras model has cycles, which Python would leave for long

    def _predict(self, trial: Trial, data: TaskData) -> None:
        own = {"task_name": trial.task_name, "data_dir": data.folder, "output_dir": trial.folder}
        # A calibration is already stored with the model.
        flags = trial.flags | own | {"do_predict": True, "calibrate": False}
        with Run(self.classifier.Settings.of(flags), self.classifier.OUTPUTS) as run:
            self.classifier.classify(run)

    def _attempt(self, trial: Trial, work: Callable[[], None]) -> bool:
        """Whether the work succeeded. Whatever went wrong, the other runs may still succeed."""
        try:
            work()
        except Exception as error:
            is_expected = isinstance(error, UserError | OSError)
            cause = str(error) if is_expected else traceback.format_exc()
            console.warn(f"{trial.folder} failed, and the sweep goes on. {cause}")
            self.failed.append(trial.folder)
            return False
        return True


def _lacks_predictions(trial: Trial, data: TaskData) -> bool:
    """Whether some are missing, or were made before a test file that was cut short was mended."""
    for suffix, rows in data.test_rows.items():
        path = trial.predictions(suffix)
        if not files.exists(path) or sum(1 for _ in text_files.read_lines(path)) != rows + 1:
            return trial.has_weights()
    return False


def _given(settings: BaseSettings) -> Flags:
    return {name: value for name, value in settings.values().items() if name in settings.given}


def _common_flags(settings: Settings) -> Flags:
    """The flags of run_classifier.py that all runs get."""
    given = _given(settings)
    for name in ("train_file", "eval_file", "predict_file", "processor"):
        if name in given:
            raise UserError(f"--{name} is for data of your own. Give it to run_classifier.py.")
    for name in ("do_train", "do_eval"):
        if not given.pop(name, True):
            raise UserError(f"Every run trains and evaluates. Leave out --{name}=false.")
    if settings.preset == "auto" and given.setdefault("recipe", AUTO) != AUTO:
        raise UserError("--preset=auto is --recipe=auto. Leave out one of them.")
    own = {field.name for field in Settings.declared()} | {flag for flag, _ in _LISTS.values()}
    return {name: value for name, value in given.items() if name not in own}


def _lists(settings: Settings) -> dict[str, list]:
    """The values to try: those given, or else the preset's, or else the defaults."""
    given = _given(settings)
    preset = settings.preset or ("auto" if given.get("recipe") == AUTO else "")
    lists = _DEFAULTS | PRESETS.get(preset, {})
    for name, (flag, kind) in _LISTS.items():
        if name in given and flag in given:
            raise UserError(f"--{flag} would be the same for all runs. Give --{name} alone.")
        if flag in given:
            lists[name] = [given[flag]]
        elif name in given:
            lists[name] = given[name] if kind is str else _numbers(name, given[name], kind)
    return lists


def _numbers(name: str, texts: list[str], kind: type) -> list:
    try:
        numbers = list(dict.fromkeys(map(kind, texts)))
    except ValueError:
        numbers = []
    if not numbers or not all(0 <= number < math.inf for number in numbers):
        raise UserError(f"--{name} is {','.join(texts)!r}. Give numbers with commas between them.")
    return numbers


def _absolute(name: str) -> str:
    """So that a path is recognized from another working folder. A hub name stays as it is."""
    is_local = not files.is_remote(name) and (files.exists(name) or files.exists(f"{name}.index"))
    return os.path.abspath(name) if is_local else name


def _require_no_link(folder: str) -> None:
    """Replacing such a link would hide the runs behind it."""
    if os.path.islink(folder):
        raise UserError(
            f"{folder} is a link, so a run would write outside --output_dir. "
            "Put a folder in its place, or choose another --output_dir."
        )


def _run(settings: Settings) -> None:
    if devices.worker_count() > 1:
        raise UserError(
            "A sweep runs on one machine. Unset TF_CONFIG, and give each machine its own --tasks."
        )
    _Sweep(settings).run()


def main(argv: Sequence[str] | None = None) -> None:
    """Runs a command line, by default the process's own. A lone -- in it is passed over."""
    arguments = [word for word in (sys.argv[1:] if argv is None else argv) if word != "--"]
    all_settings = type(
        "AllSettings", (Settings, importlib.import_module(_CLASSIFIER).Settings), {}
    )
    command.run(__doc__, all_settings, _run, arguments)


if __name__ == "__main__":
    main()
