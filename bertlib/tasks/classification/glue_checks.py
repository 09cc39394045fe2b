"""Finds the GLUE tasks in a folder, and reads all their files before a sweep's first run."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from bertlib import console
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.models.stored_model import digest_of_files
from bertlib.tasks.classification import glue

# The rows of GLUE's own files, by the kind of split and its suffix.
_ROWS = {
    "cola": {"train": 8_551, "dev": 1_043, "test": 1_063},
    "sst-2": {"train": 67_349, "dev": 872, "test": 1_821},
    "mrpc": {"train": 3_668, "dev": 408, "test": 1_725},
    "sts-b": {"train": 5_749, "dev": 1_500, "test": 1_379},
    "qqp": {"train": 363_846, "dev": 40_430, "test": 390_965},
    "mnli": {
        "train": 392_702,
        "dev": 9_815,
        "dev_mismatched": 9_832,
        "test": 9_796,
        "test_mismatched": 9_847,
        "test_diagnostic": 1_104,
    },
    "qnli": {"train": 104_743, "dev": 5_463, "test": 5_463},
    "rte": {"train": 2_490, "dev": 277, "test": 3_000},
    "wnli": {"train": 635, "dev": 71, "test": 146},
}


class TaskData(NamedTuple):
    """A task's folder, and what its files were found to hold."""

    task: glue.Task
    folder: str
    test_rows: dict[str, int]  # by the split's suffix
    characters: int  # of the training texts
    digest: str  # of the training and dev files
    shortfall: str  # in words, if one of those has fewer rows than GLUE's own


def check_tasks(
    data_dir: str, names: Sequence[str], language: str, encoding: str | None
) -> list[TaskData]:
    """The named tasks, or else all that can be trained. One refusal lists every task's fault."""
    checked = []
    faults = []
    for task, folder in _find_tasks(data_dir, names).items():
        try:
            checked.append(_check_task(task, folder, language, encoding))
        except UserError as error:
            faults.append(f"{task.folder}: {error}")
    if faults:
        others = ",".join(data.task.name for data in checked)
        remedy = f"\nTo run only the other tasks, give --tasks={others}." if checked else ""
        raise UserError("No run was started.\n" + "\n".join(faults) + remedy)
    return checked


def _find_tasks(data_dir: str, names: Sequence[str]) -> dict[glue.Task, str]:
    folders = _task_folders(data_dir)
    if not folders:
        raise _wrong_folder(data_dir)
    if names:
        tasks = list(map(glue.find_task, names))
        if absent := [task.folder for task in tasks if task not in folders]:
            raise UserError(
                f"{data_dir} has no folder {' or '.join(absent)}. "
                "Fetch it with download_glue_data.py, or leave it out of --tasks."
            )
        return {task: folders[task] for task in tasks}

    found = {}
    missing = []
    for task in glue.GLUE_TASKS:
        if task not in folders:
            missing.append(task.folder)
        elif not files.exists(task.path(task.splits("train", folders[task])[0], folders[task])):
            missing.append(f"{task.folder} (its folder has no train.tsv)")
        else:
            found[task] = folders[task]
    if not found:
        raise UserError(f"No task in {data_dir} has a train.tsv. Run download_glue_data.py.")
    if missing:
        console.warn(f"Missing from {data_dir}, and so left out: {', '.join(missing)}.")
    return found


def _task_folders(data_dir: str) -> dict[glue.Task, str]:
    present = {name.lower(): os.path.join(data_dir, name) for name in files.list_dir(data_dir)}
    return {task: present[task.name] for task in glue.TASKS if task.name in present}


def _wrong_folder(data_dir: str) -> UserError:
    if not files.is_dir(data_dir):
        return UserError(f"{data_dir} is no folder. Give the one that download_glue_data.py wrote.")
    parent, name = os.path.split(data_dir.rstrip("/"))
    if name.lower() in _ROWS:
        return UserError(
            f"{data_dir} is the folder of one task. Give --data_dir={parent} --tasks={name}."
        )
    inner = (os.path.join(data_dir, name) for name in files.list_dir(data_dir))
    meant = next(filter(_task_folders, inner), "the folder that download_glue_data.py wrote")
    return UserError(f"{data_dir} has no folder of a GLUE task, such as CoLA or RTE. Give {meant}.")


def _check_task(task: glue.Task, folder: str, language: str, encoding: str | None) -> TaskData:
    expected = _ROWS.get(task.name, {})
    counts: dict[str, int] = {}
    test_rows = {}
    labelled_paths = []
    shortfalls = []
    characters = 0
    for kind in ("train", "dev", "test"):
        for split in task.splits(kind, folder):
            path = task.path(split, folder, language)
            if kind == "test" and not files.exists(path):
                console.warn(f"{path} is missing, so {task.folder} gets no test predictions.")
                break
            rows = task.read(split, folder, language=language, encoding=encoding)
            lengths = [len(row.text_a) + len(row.text_b or "") for row in rows]
            counts[kind + split.suffix] = len(lengths)
            shortfall = _shortfall(path, len(lengths), expected.get(kind + split.suffix, 0))
            if kind == "test":
                test_rows[split.suffix] = len(lengths)
                continue
            labelled_paths.append(path)
            if shortfall:
                shortfalls.append(shortfall)
            if kind == "train":
                characters = sum(lengths)

    for other, rows_of_other in _ROWS.items():
        if other != task.name and all(counts[k] == rows_of_other[k] for k in ("train", "dev")):
            raise UserError(
                f"{folder} seems to hold the files of {glue.find_task(other).folder}: they have "
                "just as many rows. Fetch the task again."
            )
    if "dev_mismatched" in expected and "dev_mismatched" not in counts:
        shortfalls.append("dev_mismatched.tsv is missing")
        console.warn(f"{folder} has no dev_mismatched.tsv, so only the matched set is scored.")
    digest = digest_of_files(labelled_paths)
    return TaskData(task, folder, test_rows, characters, digest, "; ".join(shortfalls))


def _shortfall(path: str, rows: int, expected: int) -> str:
    """Says that a file is shorter than GLUE's. A sample is allowed, but not a broken last row."""
    if rows >= expected:
        return ""
    finding = f"has {rows:,} of GLUE's {expected:,} rows"
    if not _ends_whole(path):
        raise UserError(
            f"{path} seems cut short: it {finding}, and its last line has no end. Fetch it again. "
            "If it is meant as a sample, end that line."
        )
    console.warn(f"{path} {finding}. Unless it is meant as a sample, fetch it again.")
    return f"{os.path.basename(path)} {finding}"


def _ends_whole(path: str) -> bool:
    with files.open_to_read(path) as file:
        if file.read(2) == b"\x1f\x8b":  # gzip, whose own checksum has been read
            return True
        file.seek(max(files.size_and_time(path)[0] - 4, 0))
        return file.read().rstrip(b"\0").endswith((b"\n", b"\r"))  # UTF-16 pads with zeros
