"""The zip of test predictions that the GLUE leaderboard takes."""

import io
import os
import zipfile
from collections.abc import Mapping

from bertlib.errors import UserError
from bertlib.io import files
from bertlib.tables.labelled_text import parse_score
from bertlib.tasks.classification import glue

# The name in the zip, then the task and the suffix of the predictions that go there.
MEMBERS = {
    **{f"{task.folder}.tsv": (task.name, "") for task in glue.GLUE_TASKS if task.name != "mnli"},
    "MNLI-m.tsv": ("mnli", ""),
    "MNLI-mm.tsv": ("mnli", "_mismatched"),
    "AX.tsv": ("mnli", "_diagnostic"),
}


def write(path: str, output_dirs: Mapping[str, str]) -> list[str]:
    """Packs the predictions in each task's folder, and returns the names that are missing."""
    content, missing = io.BytesIO(), []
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
