"""A sweep's runs on disk: OUT/TASK/RUN/, and the record OUT/TASK/RUN.json beside it."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from bertlib.data import files, text_files
from bertlib.errors import UserError
from bertlib.models import checkpoints
from bertlib.tasks.classification import glue
from bertlib.tasks.classification.glue_checks import TaskData
from bertlib.tokenizer import stored
from bertlib.training.settings import AUTO

USUAL_BATCH_SIZE = 32
# These may change between the commands of one sweep, since no score depends on them.
_HARMLESS_FLAGS = ("do_predict", "predict_batch_size", "eval_batch_size", "save_checkpoints_steps")

Flags = dict[str, Any]


@dataclasses.dataclass(eq=False)
class Trial:
    """One run of a sweep. A setting of None is left to the automatic recipe."""

    folder: str
    task_name: str
    learning_rate: float | None
    batch_size: int | None
    epochs: float | None
    seed: int
    flags: Flags  # the other flags of run_classifier.py
    model: str
    data_dir: str
    model_digest: str | None = None
    data_digest: str | None = None
    shortfall: str = ""  # how the data falls short of GLUE's
    seconds: float = 0.0
    is_finished: bool = False
    has_failed: bool = False
    may_prune: bool = False  # the sweep may delete its weights, once another run is better

    @property
    def task(self) -> glue.Task:
        return glue.find_task(self.task_name)

    @property
    def is_auto(self) -> bool:
        return self.flags.get("recipe") == AUTO

    @property
    def setting(self) -> tuple[bool, float, int, float]:
        """Its place in the grid, apart from the seed."""
        return self.is_auto, self.learning_rate or 0, self.batch_size or 0, self.epochs or 0

    @property
    def other_flags(self) -> str:
        """Those that bear on its scores, as they are typed."""
        names = sorted(self.flags.keys() - _HARMLESS_FLAGS)
        return " ".join(f"--{name}={self.flags[name]}" for name in names)

    def name(self, shows_batch_size: bool) -> str:
        """For its folder, such as lr0.0001_batch8_epochs4_seed1."""
        parts = {
            "lr": self.learning_rate,
            "batch": self.batch_size if shows_batch_size else None,
            "epochs": self.epochs,
            "seed": self.seed,
        }
        name = "_".join(f"{key}{value:.15g}" for key, value in parts.items() if value is not None)
        return f"auto_{name}" if self.is_auto else name

    def save(self) -> None:
        record = dataclasses.asdict(self)
        del record["folder"]  # so that the sweep's folder may be moved
        files.write_json(f"{self.folder}.json", record)

    def scores(self) -> dict[str, float]:
        """The task's metrics on each dev set, the deciding one first. Empty until it is done."""
        scores: dict[str, float] = {}
        if not self.is_finished:
            return scores
        for suffix in ("", "_mismatched"):
            path = os.path.join(self.folder, f"eval_results{suffix}.txt")
            if not files.exists(path):
                break
            results = dict(line.partition(" = ")[::2] for line in text_files.read_lines(path))
            try:
                for key in self.task.metrics:
                    scores[key.removeprefix("eval_") + suffix] = float(results[key])
            except (KeyError, ValueError) as error:
                raise UserError(f"{path} lacks {key}. Delete it, to evaluate again.") from error
        return scores

    def has_weights(self) -> bool:
        return bool(checkpoints.newest_first(self.folder))

    def predictions(self, suffix: str = "") -> str:
        return os.path.join(self.folder, f"test_predictions{suffix}.tsv")

    def require_same(self, earlier: "Trial") -> None:
        """Refuses a folder whose results would be passed off as this run's, or be mixed with it."""
        is_same_task = earlier.task_name == self.task_name
        is_same_run = is_same_task and (earlier.setting, earlier.seed) == (self.setting, self.seed)
        is_same_model = earlier.model == self.model
        if earlier.model_digest:
            is_same_model = earlier.model_digest == self.model_digest
        is_same_data = not is_same_run or earlier.data_dir == self.data_dir
        if earlier.data_digest:
            is_same_data = not is_same_task or earlier.data_digest == self.data_digest

        if not is_same_model:
            finding = f"another model, from {earlier.model}"
        elif not is_same_data:
            finding = f"other data, from {earlier.data_dir}"
        elif is_same_run and earlier.other_flags != self.other_flags:
            finding = f"other flags ({earlier.other_flags or 'none'})"
        else:
            return
        raise UserError(
            f"{earlier.folder} was run with {finding}. Give the same again, or another "
            "--output_dir."
        )


def read_trials(output_dir: str, parse: Callable[[Sequence[str]], Flags]) -> list[Trial]:
    """All runs in a sweep's folder, in the grid's order. `parse` reads a command line's flags."""
    trials = []
    for task in glue.TASKS:
        for name in files.list_dir(os.path.join(output_dir, task.folder)):
            if not (name.startswith(("lr", "auto_")) and name.endswith(".json")):
                continue
            path = os.path.join(output_dir, task.folder, name)
            record = text_files.read_json(path)
            try:
                if "extra_flags" in record:  # an earlier release's, whose weights all stay
                    record["flags"] = parse(record.pop("extra_flags"))
                    record["batch_size"] = record["flags"].pop("train_batch_size", USUAL_BATCH_SIZE)
                trials.append(Trial(path.removesuffix(".json"), **record))
            except TypeError as error:
                raise UserError(f"{path} is not the record of a run. Move it away.") from error
    return sorted(trials, key=lambda one: (glue.TASKS.index(one.task), one.setting, one.seed))


def seconds_left(
    planned: Sequence[Trial], waiting: Sequence[Trial], data: dict[str, TaskData]
) -> float | None:
    """From the finished runs' time for each character that they trained on, or None without any.

    A run is judged by those most like it: of its task and batch size, if there are such.
    """
    finished = [trial for trial in planned if trial.is_finished]
    if not finished:
        return None

    def work(trial: Trial) -> float:
        return max(data[trial.task_name].characters, 1) * (trial.epochs or 1)

    total = 0.0
    for trial in waiting:
        of_size = [other for other in finished if other.batch_size == trial.batch_size]
        alike = [other for other in of_size if other.task_name == trial.task_name]
        alike = alike or of_size or finished
        total += work(trial) * sum(other.seconds for other in alike) / sum(map(work, alike))
    return total


def rank(score: float) -> float:
    """Constant predictions have a correlation of NaN, which loses to any other."""
    return -math.inf if math.isnan(score) else score


def best_of(trials: Iterable[Trial]) -> Trial | None:
    """The run of a task with the highest dev score, of those that can still give predictions."""
    ranks = []
    for trial in trials:
        scores = list(trial.scores().values())
        if scores and (trial.has_weights() or files.exists(trial.predictions())):
            ranks.append((rank(scores[0]), trial))
    if not ranks:
        return None
    # A tie goes by the name, and so not by the order in which the runs were made.
    return min(ranks, key=lambda pair: (-pair[0], pair[1].folder))[1]


def prune(trials: Sequence[Trial], inputs: Iterable[object]) -> None:
    """Deletes the weights of a task's finished runs, except the best one's and those of `inputs`.

    Scores never change, so a run that has lost is not needed again. It is pruned only once:
    weights that a user puts there later stay.
    """
    best = best_of(trials)
    used = [os.path.realpath(path) + os.sep for path in inputs if isinstance(path, str)]
    for trial in trials:
        if trial is best or not (trial.may_prune and trial.scores()):
            continue
        own = os.path.realpath(trial.folder) + os.sep
        if any(path.startswith(own) for path in used) or os.path.islink(trial.folder):
            continue
        _remove_model(trial.folder)
        trial.may_prune = False
        trial.save()


def _remove_model(folder: str) -> None:
    """The list and the indexes go first, so that what a kill leaves counts as no checkpoint."""
    files.remove(os.path.join(folder, checkpoints.LIST_NAME))
    for name in sorted(files.list_dir(folder), key=lambda name: not name.endswith(".index")):
        path = os.path.join(folder, name)
        is_large = name.startswith(("model.ckpt-", "bert_model.ckpt.")) or name in stored.FILE_NAMES
        if name.startswith("first_layers-") and not os.path.islink(path):  # of --keep_layers
            _remove_model(path)
        elif is_large or name.endswith(".tf_record"):
            files.remove(path)
