"""Usage: scripts/glue.sh DATA_DIR MODEL OUT_DIR [flags] [-- flags for run_classifier.py]

Fine-tunes MODEL on each GLUE task in DATA_DIR, for each learning rate and seed. Prints the dev
scores of all runs in OUT_DIR, and packs the best runs' predictions into OUT_DIR/submission.zip.
Finished runs are skipped, and interrupted ones go on.
"""

import dataclasses
import io
import itertools
import math
import os
import subprocess
import sys
import time
import zipfile
from collections.abc import Mapping, Sequence

from bertlib import command as cli
from bertlib import console
from bertlib.data import files, text_files
from bertlib.data.labelled_text import parse_score
from bertlib.errors import UserError
from bertlib.settings import BaseSettings, require, setting
from bertlib.tasks.classification import glue

# The name in the zip, then the task and the suffix of the predictions that go there.
MEMBERS = {
    **{f"{task.folder}.tsv": (task.name, "") for task in glue.GLUE_TASKS if task.name != "mnli"},
    "MNLI-m.tsv": ("mnli", ""),
    "MNLI-mm.tsv": ("mnli", "_mismatched"),
    "AX.tsv": ("mnli", "_diagnostic"),
}


def write_submission(path: str, output_dirs: Mapping[str, str]) -> list[str]:
    """Packs the predictions in each task's folder, and returns the names that are missing."""
    content = io.BytesIO()
    missing = []
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, (task_name, suffix) in MEMBERS.items():
            source = os.path.join(output_dirs.get(task_name, ""), f"test_predictions{suffix}.tsv")
            if task_name in output_dirs and files.exists(source):
                archive.writestr(member, _submission(glue.find_task(task_name), source))
            else:
                missing.append(member)
    if len(missing) < len(MEMBERS):
        with files.atomic_write(path) as file:
            file.write(content.getvalue())
    return missing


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


_SET_BY_THE_SWEEP = {
    "task_name": "--tasks",
    "learning_rate": "--learning_rates",
    "random_seed": "--seeds",
    "num_train_epochs": "--epochs",
    "data_dir": "DATA_DIR",
    "init_checkpoint": "MODEL",
    "output_dir": "OUT_DIR",
}


@dataclasses.dataclass
class Run:
    """One fine-tuning, as it is recorded beside its folder."""

    task_name: str
    learning_rate: float
    seed: int
    epochs: float
    model: str
    data_dir: str
    extra_flags: list[str]
    seconds: float = dataclasses.field(default=0.0, compare=False)
    is_finished: bool = dataclasses.field(default=False, compare=False)

    @property
    def task(self) -> glue.Task:
        return glue.find_task(self.task_name)

    def folder(self, out_dir: str) -> str:
        name = f"lr{self.learning_rate:g}_epochs{self.epochs:g}_seed{self.seed}"
        return os.path.join(out_dir, self.task.folder, name)

    def save(self, out_dir: str) -> None:
        files.write_json(f"{self.folder(out_dir)}.json", dataclasses.asdict(self))

    def scores(self, out_dir: str) -> dict[str, float]:
        """The task's metrics on each dev set, the deciding one first. Empty until it is done."""
        scores: dict[str, float] = {}
        if not self.is_finished:
            return scores
        for suffix in ("", "_mismatched"):
            path = os.path.join(self.folder(out_dir), f"eval_results{suffix}.txt")
            if not files.exists(path):
                break
            results = dict(line.partition(" = ")[::2] for line in text_files.read_lines(path))
            try:
                for key in self.task.metrics:
                    scores[key.removeprefix("eval_") + suffix] = float(results[key])
            except (KeyError, ValueError) as error:
                raise UserError(f"{path} lacks {key}. Delete it, to evaluate again.") from error
        return scores


class Settings(BaseSettings):
    data_dir: str = setting(None, "DATA_DIR: holds a folder for each task.")
    model: str = setting(None, "MODEL: anything that --init_checkpoint takes.")
    out_dir: str = setting(None, "OUT_DIR: gets a folder for each run.")
    classifier: str = setting(None, "The script to run; glue.sh gives run_classifier.py.")
    tasks: list[str] | None = setting(None, "Task names, with commas. By default all it finds.")
    learning_rates: list[str] = setting("2e-5", "Learning rates to try, with commas between them.")
    seeds: list[str] = setting("1", "Seeds to try, with commas between them.")
    epochs: list[str] = setting("3", "Numbers of epochs to try, with commas between them.")


def run(settings: Settings, extra_flags: Sequence[str] = ()) -> None:
    require(settings, "data_dir", "model", "out_dir", "classifier")
    out_dir = settings.out_dir
    planned = _plan(settings, list(extra_flags))
    files.make_dirs(out_dir)
    earlier = {other.folder(out_dir): other for other in _recorded_runs(out_dir)}
    for new in planned:
        _take_over(new, earlier, out_dir)
        # Replacing such a link would hide the runs behind it.
        for folder in (os.path.dirname(new.folder(out_dir)), new.folder(out_dir)):
            if os.path.islink(folder) and not new.scores(out_dir):
                raise UserError(
                    f"{folder} is a link, so a run would write outside {out_dir}. "
                    "Put a folder in its place, or choose another OUT_DIR."
                )

    failed = []
    try:
        for position, current in enumerate(planned, 1):
            heading = f"Run {position} of {len(planned)}, {current.folder(out_dir)}"
            if current.scores(out_dir):
                console.say(f"{heading}: already finished.")
                continue
            console.say(f"{heading}:")
            if not _execute(current, settings.classifier, out_dir):
                failed.append(current.folder(out_dir))
    finally:
        _report(out_dir)
    if failed:
        raise UserError(
            f"These runs failed: {', '.join(failed)}. Their messages are above. "
            "The same command again repeats only them."
        )


def _plan(settings: Settings, extra_flags: list[str]) -> list[Run]:
    for flag in extra_flags:
        if instead := _SET_BY_THE_SWEEP.get(flag.lstrip("-").partition("=")[0]):
            raise UserError(f"{flag} would be the same for all runs. Give {instead} before the --.")
    data_dir = _absolute(settings.data_dir)
    present = {name.lower(): os.path.join(data_dir, name) for name in files.list_dir(data_dir)}
    tasks = [task for task in glue.GLUE_TASKS if task.name in present]
    if settings.tasks:
        tasks = list(dict.fromkeys(map(glue.find_task, settings.tasks)))
    if absent := [task.folder for task in tasks or glue.GLUE_TASKS if task.name not in present]:
        raise UserError(
            f"{settings.data_dir} has no folder {' or '.join(absent)}. "
            "Give the folder that download_glue_data.py wrote."
        )
    grid = itertools.product(
        _numbers(settings, "learning_rates", float),
        _numbers(settings, "seeds", int),
        _numbers(settings, "epochs", float),
    )
    model = _absolute(settings.model)
    return [
        Run(task.name, rate, seed, epochs, model, present[task.name], extra_flags)
        for task, (rate, seed, epochs) in itertools.product(tasks, list(grid))
    ]


def _absolute(name: str) -> str:
    """So that a path is recognized from another working folder. A hub name stays as it is."""
    is_local = not files.is_remote(name) and (files.exists(name) or files.exists(f"{name}.index"))
    return os.path.abspath(name) if is_local else name


def _numbers(settings: Settings, name: str, kind: type) -> list:
    texts = getattr(settings, name)
    try:
        numbers = list(dict.fromkeys(map(kind, texts)))
    except ValueError:
        numbers = []
    if not numbers or not all(0 <= number < math.inf for number in numbers):
        raise UserError(f"--{name} is {','.join(texts)!r}. Give numbers with commas between them.")
    return numbers


def _recorded_runs(out_dir: str) -> list[Run]:
    runs = []
    for task in glue.TASKS:
        for name in files.list_dir(os.path.join(out_dir, task.folder)):
            path = os.path.join(out_dir, task.folder, name)
            if name.startswith("lr") and name.endswith(".json"):
                try:
                    runs.append(Run(**text_files.read_json(path)))
                except TypeError as error:
                    raise UserError(f"{path} is not the record of a run. Move it away.") from error
    return runs


def _take_over(new: Run, earlier: dict[str, Run], out_dir: str) -> None:
    """Goes on from an earlier run's record, unless its results came from other settings."""
    for folder, old in earlier.items():
        is_same_folder = folder == new.folder(out_dir)
        has_work = old.scores(out_dir) or files.exists(os.path.join(folder, "checkpoint"))
        if has_work and (old.model != new.model or (is_same_folder and old != new)):
            raise UserError(
                f"{folder} was run with the model {old.model}, the data in {old.data_dir} and the "
                f"extra flags {old.extra_flags}. Give the same again, or another OUT_DIR."
            )
        if has_work and is_same_folder:
            new.seconds = old.seconds
            new.is_finished = old.is_finished


def _execute(current: Run, script: str, out_dir: str) -> bool:
    task = current.task
    test_file = task.path(task.splits("test", current.data_dir)[0], current.data_dir)
    command = [
        sys.executable,
        script,
        f"--task_name={task.name}",
        f"--data_dir={current.data_dir}",
        f"--init_checkpoint={current.model}",
        f"--output_dir={current.folder(out_dir)}",
        f"--learning_rate={current.learning_rate}",
        f"--random_seed={current.seed}",
        f"--num_train_epochs={current.epochs}",
        "--do_train",
        "--do_eval",
        *(["--do_predict"] if files.exists(test_file) else []),
        *current.extra_flags,
    ]
    current.is_finished = False
    current.save(out_dir)
    start = time.monotonic()
    try:
        # Standard output is kept for the table.
        status = subprocess.run(command, stdout=2).returncode
        current.is_finished = status == 0
    finally:
        current.seconds += time.monotonic() - start
        current.save(out_dir)
    if status:
        console.warn(f"The run ended with status {status}. Going on with the others.")
    return bool(current.scores(out_dir))


def _report(out_dir: str) -> None:
    runs = _recorded_runs(out_dir)
    runs.sort(key=lambda r: (glue.TASKS.index(r.task), r.learning_rate, r.epochs, r.seed))
    scored = [(each, each.scores(out_dir)) for each in runs]
    best: dict[str, tuple[float, str]] = {}
    for each, scores in scored:
        score = next(iter(scores.values()), math.nan)
        if score > best.get(each.task_name, (-math.inf, ""))[0]:
            best[each.task_name] = (score, each.folder(out_dir))
    best_folders = {name: folder for name, (_, folder) in best.items()}

    rows = [["task", "dev scores", "best", "learning rate", "epochs", "seed", "seconds"]]
    for each, scores in scored:
        rows.append(
            [
                each.task.folder,
                ", ".join(f"{key} {value:.4f}" for key, value in scores.items()) or "unfinished",
                "*" * (each.folder(out_dir) in best_folders.values()),
                f"{each.learning_rate:g}",
                f"{each.epochs:g}",
                str(each.seed),
                f"{each.seconds:.0f}",
            ]
        )
    console.write(console.aligned(rows, text_columns=3), sys.stdout)
    table = "".join("\t".join(row) + "\n" for row in rows)
    files.write_text(os.path.join(out_dir, "scores.tsv"), table)

    zip_path = os.path.join(out_dir, "submission.zip")
    missing = write_submission(zip_path, best_folders)
    if len(missing) == len(MEMBERS):
        console.warn("No run has test predictions for GLUE, so no zip was written.")
        return
    console.say(f"Wrote {zip_path} from the runs marked *.")
    if missing:
        console.warn(f"The zip lacks {', '.join(missing)}, which the leaderboard also needs.")


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    end = arguments.index("--") if "--" in arguments else len(arguments)
    own = arguments[:end]
    extra = arguments[end + 1 :]
    cli.run(__doc__, Settings, lambda settings: run(settings, extra), own)


if __name__ == "__main__":
    main()
