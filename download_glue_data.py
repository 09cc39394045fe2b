"""Downloads the GLUE tasks into the folders that run_classifier.py and scripts/glue.sh read.

A task's folder appears whole or not at all, and one that is already there is left alone.
"""

import os
import tempfile
from collections.abc import Sequence

from bertlib import command, console
from bertlib.data import downloads, files
from bertlib.errors import UserError
from bertlib.settings import BaseSettings, require, setting
from bertlib.tasks.classification import glue

__all__ = [
    "ARCHIVES", "DIAGNOSTIC", "GLUE_PATH", "MRPC_PATH", "Settings", "assemble_mrpc",
    "choose_folders", "install", "main", "missing_files", "read_table",
]  # fmt: skip

GLUE_PATH = "glue/data"
MRPC_PATH = "senteval/senteval_data"
ARCHIVES = {"QQP": "QQP-clean.zip", "QNLI": "QNLIv2.zip"}  # the others are named as their folders
DIAGNOSTIC = "diagnostic"


class Settings(BaseSettings):
    data_dir: str = setting("glue_data", "The folder that gets a folder for each task.")
    tasks: list[str] = setting(
        "all", "Task names with commas between them, or all. MNLI brings the diagnostic set."
    )
    base_url: str = setting(
        "https://dl.fbaipublicfiles.com",
        f"The server, or a mirror of it, with {GLUE_PATH}/ and {MRPC_PATH}/ below it.",
    )
    retries: int = setting(4, "How often to repeat a failed transfer.", least=0)


def _run(settings: Settings) -> None:
    require(settings, "data_dir")
    if files.is_remote(settings.data_dir):
        raise UserError("--data_dir must be a local folder. Copy it to the store afterwards.")
    if not settings.base_url.startswith(("http://", "https://")):
        raise UserError(f"--base_url is {settings.base_url!r}. Start it with http:// or https://.")
    folders = choose_folders(settings.tasks)
    files.make_dirs(settings.data_dir)
    failed = []
    for folder in folders:
        try:
            install(folder, settings)
        except UserError as error:
            console.warn(f"{folder}: {error}")
            failed.append(folder)
    if failed:
        raise UserError(f"Not downloaded: {', '.join(failed)}. A rerun fetches only these.")


def choose_folders(names: list[str]) -> list[str]:
    folders = []
    for name in names or ["all"]:
        if name.strip().lower() == "all":
            folders += [task.folder for task in glue.GLUE_TASKS]
        elif name.strip().lower() in (DIAGNOSTIC, "ax"):
            folders.append(DIAGNOSTIC)
        elif (task := glue.find_task(name)) in glue.GLUE_TASKS:
            folders.append(task.folder)
        else:
            raise UserError(f"{task.folder} is not part of the GLUE download. Leave it out.")
    return list(dict.fromkeys(folders + [DIAGNOSTIC] * ("MNLI" in folders)))


def install(folder: str, settings: Settings) -> None:
    target = os.path.join(settings.data_dir, folder)
    missing = missing_files(folder, target)
    if not missing:
        console.say(f"{target} is already there.")
        return
    if files.list_dir(target) or (files.exists(target) and not files.is_dir(target)):
        raise UserError(f"{target} exists, but lacks {missing[0]}. Move it away, and try again.")

    console.say(f"Fetching {folder}...")
    prefix = os.path.basename(files.temporary_name(target))
    with tempfile.TemporaryDirectory(prefix=prefix, dir=settings.data_dir) as scratch:

        def fetch(remote_folder: str, name: str) -> str:
            path = os.path.join(scratch, name)
            url = f"{settings.base_url.rstrip('/')}/{remote_folder}/{name}"
            downloads.fetch(url, path, settings.retries)
            return path

        staged = os.path.join(scratch, "staged")
        if folder == DIAGNOSTIC:
            read_table(source := fetch(GLUE_PATH, "AX.tsv"), width=3)
            files.make_dirs(staged)
            files.publish(source, os.path.join(staged, "diagnostic.tsv"))
        elif folder == "MRPC":
            assemble_mrpc(
                read_table(fetch(MRPC_PATH, "msr_paraphrase_train.txt"), width=5),
                read_table(fetch(MRPC_PATH, "msr_paraphrase_test.txt"), width=5),
                read_table(fetch(GLUE_PATH, "mrpc_dev_ids.tsv"), width=2),
                staged,
            )
        else:
            archive = ARCHIVES.get(folder, f"{folder}.zip")
            downloads.unzip(fetch(GLUE_PATH, archive), staged, archive)
            inside = files.list_dir(staged)
            if folder in inside or len(inside) == 1:
                staged = os.path.join(staged, folder if folder in inside else inside[0])
        if missing := missing_files(folder, staged):
            raise UserError(f"the download lacks {', '.join(missing)}. Check --base_url.")
        files.remove_link(target)
        os.replace(staged, target)
    console.say(f"Wrote {target}.")


def missing_files(folder: str, path: str) -> list[str]:
    names = ["diagnostic.tsv"]
    if folder != DIAGNOSTIC:
        splits = glue.find_task(folder).all_splits
        names = [split.file for split in splits if split.suffix != "_diagnostic"]
    return [name for name in names if not files.exists(os.path.join(path, name))]


def read_table(path: str, width: int) -> list[list[str]]:
    rows = glue.read_tsv(path)
    uneven = [number for number, cells in enumerate(rows, 1) if len(cells) != width]
    if uneven or not rows:
        raise UserError(
            f"{os.path.basename(path)}, row {min(uneven, default=1)}: this is not a table of "
            f"{width} columns. Check --base_url."
        )
    return rows


def assemble_mrpc(
    labelled: list[list[str]], test: list[list[str]], dev_ids: list[list[str]], folder: str
) -> None:
    """The corpus has no dev set: GLUE takes one from its training pairs, by their ids."""
    header, *pairs = labelled
    wanted = {(first.strip(), second.strip()) for first, second in dev_ids}
    if unknown := wanted - {(row[1], row[2]) for row in pairs}:
        raise UserError(
            f"mrpc_dev_ids.tsv names {len(unknown)} pairs that msr_paraphrase_train.txt lacks. "
            "Try again, or check --base_url."
        )
    numbered = [[str(index), *row[1:]] for index, row in enumerate(test[1:])]
    tables = {
        "train.tsv": [header, *(row for row in pairs if (row[1], row[2]) not in wanted)],
        "dev.tsv": [header, *(row for row in pairs if (row[1], row[2]) in wanted)],
        "test.tsv": [["index", *test[0][1:]], *numbered],
    }
    for name, rows in tables.items():
        files.write_text(os.path.join(folder, name), "".join("\t".join(row) + "\n" for row in rows))


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, Settings, _run, argv)


if __name__ == "__main__":
    main()
