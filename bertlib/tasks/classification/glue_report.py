"""What a GLUE sweep reports: scores.tsv, summary.tsv and the leaderboard's submission.zip."""

import collections
import csv
import io
import os
import sys
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bertlib import console
from bertlib.data import files
from bertlib.data.labelled_text import parse_score
from bertlib.errors import UserError
from bertlib.models.metadata import ModelMetadata
from bertlib.tasks.classification import glue
from bertlib.tasks.classification.glue_published import PUBLISHED
from bertlib.tasks.classification.glue_trials import Trial, best_of, rank

_CHANGE_THE_MODEL = ("keep_layers", "vocab_file")
_SUMMARY_COLUMNS = (
    "task", "metric", "mean", "spread", "second metric", "second mean", "second spread",
    "glue score", "seeds", "learning rate", "batch size", "epochs", "flags", "published",
    "published set", "best run", "note",
)  # fmt: skip
# The name in the zip, then the task and the suffix of the predictions that go there.
MEMBERS = {
    **{f"{task.folder}.tsv": (task.name, "") for task in glue.GLUE_TASKS if task.name != "mnli"},
    "MNLI-m.tsv": ("mnli", ""),
    "MNLI-mm.tsv": ("mnli", "_mismatched"),
    "AX.tsv": ("mnli", "_diagnostic"),
}


class _Choice(NamedTuple):
    """The finished runs of one setting, and for each metric their scores in percent."""

    trials: list[Trial]
    scores: dict[str, np.ndarray]

    @property
    def mean(self) -> float:
        """Of the deciding metric."""
        return rank(next(iter(self.scores.values())).mean())

    @property
    def glue_score(self) -> float:
        """What the task adds to GLUE's average: the mean of its metrics."""
        return float(np.mean(list(self.scores.values())))


class Report:
    """The tables of all runs in a sweep's folder, whichever command made them.

    `model` is the key in `PUBLISHED` of the model that they start from, if it has one.
    """

    def __init__(self, output_dir: str, trials: Sequence[Trial], model: str | None) -> None:
        self._model = model
        self._published = PUBLISHED.get(model or "")
        self._output_dir = output_dir
        self._trials = trials
        self._best: dict[str, Trial] = {}
        self._choices: dict[glue.Task, _Choice] = {}
        self._notes: dict[glue.Task, list[str]] = collections.defaultdict(list)
        for task in glue.TASKS:
            own = [trial for trial in trials if trial.task_name == task.name]
            if best := best_of(own):
                self._best[task.name] = best
            if choices := _by_setting(own):
                self._choose(task, choices)

    def _choose(self, task: glue.Task, choices: list[_Choice]) -> None:
        """Only the settings with the most seeds compete, or one lucky seed would beat a mean."""
        chosen = max(choices, key=lambda choice: (len(choice.trials), choice.mean))
        self._choices[task] = chosen
        if any(choice.mean > chosen.mean for choice in choices):
            self._notes[task].append("a setting with fewer seeds has a higher mean")
        if shortfall := chosen.trials[0].shortfall:
            self._notes[task].append(f"not comparable with GLUE's scores, since {shortfall}")

    def write_tables(self) -> None:
        self._write("scores.tsv", self._scores())
        rows = [[row.get(name, "") for name in _SUMMARY_COLUMNS] for row in self._summary()]
        self._write("summary.tsv", [_SUMMARY_COLUMNS, *rows])

    def _write(self, name: str, rows: Iterable[Sequence[str]]) -> None:
        text = io.StringIO()
        csv.writer(text, delimiter="\t", lineterminator="\n").writerows(rows)
        files.write_text(os.path.join(self._output_dir, name), text.getvalue())

    def _scores(self) -> list[list[str]]:
        header = ["task", "dev scores", "best", "learning rate", "epochs", "seed", "seconds"]
        rows = [[*header, "batch size", "score", "run", "flags"]]
        for trial in self._trials:
            scores = trial.scores()
            shown = ", ".join(f"{key} {value:.4f}" for key, value in scores.items())
            setting = _setting_of([trial])
            rows.append(
                [
                    trial.task.folder,
                    shown or ("failed" if trial.has_failed else "unfinished"),
                    "*" if trial is self._best.get(trial.task_name) else "",
                    setting["learning rate"],
                    setting["epochs"],
                    str(trial.seed),
                    f"{trial.seconds:.0f}",
                    setting["batch size"],
                    str(next(iter(scores.values()), "")),
                    os.path.basename(trial.folder),
                    trial.other_flags,
                ]
            )
        return rows

    def _summary(self) -> list[dict[str, str]]:
        rows = []
        for task, choice in self._choices.items():
            row = {"task": task.folder, **_setting_of(choice.trials)}
            for prefix, metric in zip(("", "second "), choice.scores, strict=False):
                scores = choice.scores[metric]
                row[f"{prefix}metric"] = metric
                row[f"{prefix}mean"] = f"{scores.mean():.2f}"
                row[f"{prefix}spread"] = f"{scores.std(ddof=1):.2f}" if len(scores) > 1 else ""
            row["glue score"] = f"{choice.glue_score:.2f}"
            row["seeds"] = str(len(choice.trials))
            row["flags"] = choice.trials[0].other_flags
            row["note"] = "; ".join(self._notes[task])
            is_as_stored = choice.trials[0].flags.keys().isdisjoint(_CHANGE_THE_MODEL)
            if self._published and is_as_stored and (figures := self._published.of(task.name)):
                row["published"] = figures
                row["published set"] = self._published.split
            if best := self._best.get(task.name):
                row["best run"] = os.path.basename(best.folder)
            rows.append(row)
        counted = [self._choices[task] for task in glue.GLUE_TASKS if task in self._choices]
        if counted:
            average = f"{np.mean([choice.glue_score for choice in counted]):.2f}"
            row = {"task": "Average", "mean": average, "glue score": average}
            row["metric"] = f"{len(counted)} of {len(glue.GLUE_TASKS)} tasks"
            if missing := self._missing():
                row["note"] = f"lacks {missing}"
            rows.append(row)
        return rows

    def _missing(self) -> str:
        return ", ".join(task.folder for task in glue.GLUE_TASKS if task not in self._choices)

    def show(self) -> None:
        """Prints the summary, and how to read it."""
        if not self._choices:
            return
        setting = ["seeds", "learning rate", "batch size", "epochs"]
        table = [["task", "metric", "ours (dev)", "spread", "published", *setting]]
        if self._published:
            table[0][4] += f" ({self._published.split})"
        for row in self._summary():
            cells = [row["task"]]
            for name in ("metric", "mean", "spread"):
                cells.append("/".join(filter(None, [row.get(name), row.get(f"second {name}")])))
            table.append(cells + [row.get(name, "") for name in ("published", *setting)])
        if not self._published:
            table = [row[:4] + row[5:] for row in table]
        lines = [console.aligned(table, text_columns=2), "", *self._remarks()]
        console.write("\n".join(lines), sys.stdout)

    def _remarks(self) -> list[str]:
        remarks = [
            "Each row is the setting with the best mean over seeds. The spread is the seeds' "
            "standard deviation.",
            "A score that was chosen on the dev set is too good: expect less on new data.",
        ]
        if missing := self._missing():
            remarks.append(f"The average lacks {missing}, so it is not GLUE's score.")
        for task, notes in self._notes.items():
            remarks += [f"{task.folder}: {note}." for note in notes]
        if not self._published:
            remarks.append("No published figures are known for this model.")
            return remarks
        remarks.append(f"Published for {self._model} in {self._published.source}.")
        if self._published.split == "test":
            remarks.append(
                "Those figures are from the test sets, and ours from the dev sets. "
                "The two cannot be compared directly."
            )
        return remarks

    def write_submission(self) -> None:
        """Packs the test predictions of each task's best run."""
        members = {}
        for member, (task_name, suffix) in MEMBERS.items():
            best = self._best.get(task_name)
            if best and files.exists(best.predictions(suffix)):
                members[member] = _submission(best.task, best.predictions(suffix))
        if not members:
            console.warn("No best run has test predictions for GLUE, so no zip was written.")
            return
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
            for member, text in members.items():
                archive.writestr(member, text)
        path = os.path.join(self._output_dir, "submission.zip")
        with files.atomic_write(path) as file:
            file.write(content.getvalue())
        console.say(f"Wrote {path} from the runs marked * in scores.tsv.")
        if missing := [member for member in MEMBERS if member not in members]:
            console.warn(f"The zip lacks {', '.join(missing)}, which the leaderboard also needs.")


def _by_setting(trials: Sequence[Trial]) -> list[_Choice]:
    """A task's finished runs, grouped by all but their seeds."""
    groups = collections.defaultdict(list)
    for trial in trials:
        if scores := trial.scores():
            if trial.task_name == "cola":
                del scores["accuracy"]  # which GLUE does not count
            groups[trial.setting, trial.other_flags, tuple(scores)].append((trial, scores))
    choices = []
    for (_, _, metrics), runs in groups.items():
        percent = {key: 100 * np.array([scores[key] for _, scores in runs]) for key in metrics}
        choices.append(_Choice([trial for trial, _ in runs], percent))
    return choices


def _setting_of(trials: Sequence[Trial]) -> Mapping[str, str]:
    """The runs' rate, batch size and epochs. The automatic recipe may choose anew for each seed."""
    found: dict[str, list[float | None]] = collections.defaultdict(list)
    for trial in trials:
        chosen = (ModelMetadata.read(trial.folder) if trial.is_auto else None) or ModelMetadata()
        found["learning rate"].append(chosen.trained_with("learning_rate", trial.learning_rate))
        found["batch size"].append(chosen.trained_with("train_batch_size", trial.batch_size))
        found["epochs"].append(chosen.trained_with("num_train_epochs", trial.epochs))
    return {
        name: ",".join(f"{value:g}" for value in dict.fromkeys(values) if value is not None)
        for name, values in found.items()
    }


def _submission(task: glue.Task, source: str) -> str:
    lines = ["index\tprediction\n"]
    for index, cells in enumerate(glue.read_tsv(source)[1:]):
        place = f"{source}, line {index + 2}"
        if (
            len(cells) < 2
            or cells[0] != str(index)
            or (task.labels and cells[1] not in task.labels)
        ):
            raise UserError(f"{place}: this is no prediction of {task.name}. Run the task again.")
        prediction = cells[1]
        if not task.labels:
            prediction = f"{min(max(0.0, parse_score(prediction, place)), 5.0):.3f}"
        lines.append(f"{index}\t{prediction}\n")
    return "".join(lines)
