"""The series of model.ckpt-STEP checkpoints in an output folder."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping
from typing import Any

from bertlib import console
from bertlib.data import files, text_files
from bertlib.models import weights

LIST_NAME = "checkpoint"
TRAIN_LOG_NAME = "train_log.jsonl"
EVAL_LOG_NAME = "eval_log.jsonl"
KEPT = 5
_STEPS_UNTIL_SCALE_DOUBLES = 2000
_STATE_SUFFIX = ".state.json"


@dataclasses.dataclass
class LoopState:
    """What a run needs, beyond its variables, to go on as if it had never stopped.

    It lies beside the checkpoint, since converters of the original's format refuse variables
    that they do not know.
    """

    loss_scale: float = 2.0**15
    steps_since_overflow: int = 0
    best_step: int | None = None
    best_metric: str | None = None
    best_score: float | None = None
    dev_data: str | None = None  # what the scores were measured on
    evaluations_since_best: int = 0
    spared_steps: list[int] = dataclasses.field(default_factory=list)  # once best by another score
    first_score: float | None = None  # before any update
    kept_step: int | None = None  # whose weights a run's one remaining checkpoint has

    def adjust_loss_scale(self, overflowed: bool) -> None:
        """Halves the scale after an overflow, and doubles it after many steps without one."""
        self.steps_since_overflow = 0 if overflowed else self.steps_since_overflow + 1
        if overflowed:
            self.loss_scale /= 2
        elif self.steps_since_overflow % _STEPS_UNTIL_SCALE_DOUBLES == 0:
            self.loss_scale *= 2

    def note_score(self, step: int, metric: str, score: float) -> None:
        """Counts an evaluation, and takes its step for the best if it beats the earlier ones."""
        self.evaluations_since_best += 1
        sign = -1 if metric.endswith(("loss", "error", "perplexity")) else 1
        if not math.isnan(score) and (
            self.best_score is None or sign * score > sign * self.best_score
        ):
            self.best_step = step
            self.best_metric = metric
            self.best_score = float(score)
            self.evaluations_since_best = 0

    def compare_by(self, metric: str | None, dev_data: str | None) -> None:
        """Forgets a best step that was chosen by another metric, or on other data."""
        is_comparable = (metric, dev_data) == (self.best_metric, self.dev_data)
        self.dev_data = dev_data
        if self.best_step is None or is_comparable:
            return
        console.say(
            f"Scores will not be comparable with that of step {self.best_step}. "
            "Its checkpoint stays on disk, but no longer counts as the best."
        )
        self.spared_steps = [*self.spared_steps, self.best_step]
        self.best_step = self.best_metric = self.best_score = self.first_score = None
        self.evaluations_since_best = 0


def prefix_of(folder: str, step: int) -> str:
    """The prefix of a step's checkpoint."""
    return os.path.join(folder, f"model.ckpt-{step}")


def step_of(prefix: str) -> int | None:
    """The step in a checkpoint's name, if it is one of a series."""
    match = re.fullmatch(r"model\.ckpt-(\d+)", os.path.basename(prefix))
    return int(match[1]) if match else None


def step_in(stored: weights.Weights) -> int:
    """The step that weights were saved at, or 0 if they do not say."""
    has_step = "global_step" in stored.shapes
    return int(stored.read("global_step")) if has_step else step_of(stored.path) or 0


def _listed(folder: str, key: str) -> list[int]:
    """Steps in the list file. Its paths may be absolute, from before the folder was moved."""
    path = os.path.join(folder, LIST_NAME)
    if not files.exists(path) or files.is_dir(path):
        return []
    text = files.read_bytes(path).decode(errors="replace")
    return [int(step) for step in re.findall(rf'(?m)^{key}: *".*model\.ckpt-(\d+)"', text)]


def newest_first(folder: str) -> list[str]:
    """The prefixes to try: the one that the list file calls current, then the earlier ones."""
    current = _listed(folder, "model_checkpoint_path")
    steps = set()
    for name in files.list_dir(folder):
        match = re.fullmatch(r"model\.ckpt-(\d+)\.(index|data-.*)", name)
        # Data without an index is an unfinished write, unless the list says that it was finished.
        if match and (match[2] == "index" or int(match[1]) in current):
            steps.add(int(match[1]))
    if current and current[0] in steps:
        steps = {step for step in steps if step <= current[0]}
    return [prefix_of(folder, step) for step in sorted(steps, reverse=True)]


def missing_latest(folder: str) -> str | None:
    """The checkpoint that the list file calls current, if it is not there."""
    listed = [prefix_of(folder, step) for step in _listed(folder, "model_checkpoint_path")]
    return listed[0] if listed and listed[0] not in newest_first(folder) else None


def read_state(prefix: str) -> LoopState:
    """The state beside a checkpoint. One that has none is in the initial state."""
    path = prefix + _STATE_SUFFIX
    if not files.exists(path):
        return LoopState()
    try:
        return LoopState(**text_files.read_json(path, limit=text_files.MAX_CONFIG_SIZE))
    except (ValueError, TypeError) as error:
        raise weights.DamagedCheckpoint(prefix, error) from error


def for_inference(folder: str) -> list[str]:
    """The prefixes to try: the best one, if the run chose one, then the newest first."""
    prefixes = newest_first(folder)
    for prefix in prefixes:
        try:
            best_step = read_state(prefix).best_step
        except weights.DamagedCheckpoint:
            continue
        if best_step is not None and prefix_of(folder, best_step) in prefixes:
            return list(dict.fromkeys([prefix_of(folder, best_step), *prefixes]))
        break
    return prefixes


def save(folder: str, step: int, tensors: Mapping[str, Any], state: LoopState) -> None:
    """Adds a checkpoint, and only then prunes all but the last few and the best."""
    prefix = prefix_of(folder, step)
    if state == LoopState():
        files.remove(prefix + _STATE_SUFFIX)
    else:
        files.write_json(prefix + _STATE_SUFFIX, dataclasses.asdict(state))
    weights.write_checkpoint(prefix, tensors)

    earlier = sorted(s for s in _listed(folder, "all_model_checkpoint_paths") if s < step)
    steps = [*earlier, step]
    protected = {state.best_step, *state.spared_steps}
    if earlier:  # the checkpoint before this one is the fallback, so its best one must stay too
        protected.add(_best_step(folder, earlier[-1]))
    _prune(folder, steps, [s for s in steps if s in steps[-KEPT:] or s in protected])


def keep_only(folder: str, step: int) -> None:
    """Deletes all checkpoints before this one."""
    steps = [step_of(prefix) or 0 for prefix in newest_first(folder)]
    _prune(folder, steps, [step])


def remove_start(folder: str) -> None:
    """Deletes the checkpoint of step 0, if the run never saved another."""
    if newest_first(folder) == [prefix_of(folder, 0)]:
        files.remove(os.path.join(folder, LIST_NAME))
        _remove(folder, [0])


def _prune(folder: str, steps: list[int], kept: list[int]) -> None:
    lines = [f'model_checkpoint_path: "model.ckpt-{kept[-1]}"\n']
    lines += [f'all_model_checkpoint_paths: "model.ckpt-{s}"\n' for s in kept]
    files.write_text(os.path.join(folder, LIST_NAME), "".join(lines))
    _remove(folder, [step for step in steps if step not in kept])


def _remove(folder: str, steps: list[int]) -> None:
    pruned = tuple(f"model.ckpt-{step}." for step in steps)
    # An index goes first, since a checkpoint that has one counts as whole.
    for name in sorted(files.list_dir(folder), key=lambda name: not name.endswith(".index")):
        if name.startswith(pruned):
            files.remove(os.path.join(folder, name))


def _best_step(folder: str, step: int) -> int | None:
    try:
        return read_state(prefix_of(folder, step)).best_step
    except weights.DamagedCheckpoint:
        return None


def remove_unfinished(folder: str) -> None:
    """Deletes what a killed training run was writing. Only the lock's holder may call this."""
    for name in files.list_dir(folder):
        if name.startswith(files.TEMPORARY_PREFIX) and re.search(r"-(model\.ckpt|train)", name):
            files.remove(os.path.join(folder, name))
