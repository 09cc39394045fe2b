"""Downloads the GLUE tasks into the folders that run_classifier.py and run_glue.py read.

A task's folder appears whole or not at all, and one that is already there is left alone.
"""

import os
import tempfile
import time
from collections.abc import Sequence

import requests
from tqdm import tqdm

from bertlib import command, console
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.settings import BaseSettings, require, setting
from bertlib.tasks.classification import glue

GLUE_PATH = "glue/data"
MRPC_PATH = "senteval/senteval_data"
ARCHIVES = {"QQP": "QQP-clean.zip", "QNLI": "QNLIv2.zip"}  # the others are named as their folders
DIAGNOSTIC = "diagnostic"

_TIMEOUT_SECONDS = 60
_PASSING_FAULTS = (408, 429)  # besides the server's own, from 500 up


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
    """The folders of the tasks that --tasks names, each once."""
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
    if "MNLI" in folders:
        folders.append(DIAGNOSTIC)
    return list(dict.fromkeys(folders))


def install(folder: str, settings: Settings) -> None:
    """Downloads one task's folder, unless it is already there."""
    target = os.path.join(settings.data_dir, folder)
    missing = missing_files(folder, target)
    if not missing:
        console.say(f"{target} is already there.")
        return
    if files.list_dir(target) or (files.exists(target) and not files.is_dir(target)):
        raise UserError(f"{target} exists, but lacks {missing[0]}. Move it away, and try again.")

    console.say(f"Fetching {folder}...")
    with files.atomic_folder(target, replace=True) as draft:
        with tempfile.TemporaryDirectory(dir=draft) as scratch:
            _download(folder, settings, scratch, draft)
        if missing := missing_files(folder, draft):
            raise UserError(f"the download lacks {', '.join(missing)}. Check --base_url.")
        if files.list_dir(target):
            raise UserError(f"{target} was filled during the download, and is left alone.")
    console.say(f"Wrote {target}.")


def _download(folder: str, settings: Settings, scratch: str, draft: str) -> None:
    """Puts a task's files into `draft`, by way of `scratch`."""

    def fetched(remote_folder: str, name: str) -> str:
        path = os.path.join(scratch, name)
        fetch(f"{settings.base_url.rstrip('/')}/{remote_folder}/{name}", path, settings.retries)
        return path

    if folder == DIAGNOSTIC:
        source = fetched(GLUE_PATH, "AX.tsv")
        read_table(source, width=3)
        os.rename(source, os.path.join(draft, "diagnostic.tsv"))
    elif folder == "MRPC":
        assemble_mrpc(
            read_table(fetched(MRPC_PATH, "msr_paraphrase_train.txt"), width=5),
            read_table(fetched(MRPC_PATH, "msr_paraphrase_test.txt"), width=5),
            read_table(fetched(GLUE_PATH, "mrpc_dev_ids.tsv"), width=2),
            draft,
        )
    else:
        unpacked = os.path.join(scratch, "unpacked")
        files.unpack(fetched(GLUE_PATH, ARCHIVES.get(folder, f"{folder}.zip")), unpacked)
        inside = [name for name in files.list_dir(unpacked) if name != "__MACOSX"]
        if folder in inside:
            unpacked = os.path.join(unpacked, folder)
        elif len(inside) == 1:
            unpacked = os.path.join(unpacked, inside[0])
        for name in files.list_dir(unpacked):
            os.rename(os.path.join(unpacked, name), os.path.join(draft, name))


def fetch(url: str, path: str, retries: int) -> None:
    """Downloads a file. The retries of requests would not cover a transfer that breaks off."""
    for attempt in range(retries + 1):
        try:
            return _fetch_once(url, path)
        except requests.RequestException as error:
            if attempt == retries:
                raise UserError(
                    f"{url} could not be fetched ({error}). Check the connection and try again."
                ) from error
            pause = min(2**attempt, 30)
            console.warn(f"{url}: {error}. Trying again in {pause} s.")
            time.sleep(pause)


def _fetch_once(url: str, path: str) -> None:
    with requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        status = response.status_code
        if 400 <= status < 500 and status not in _PASSING_FAULTS:
            raise UserError(f"{url} answered {status} {response.reason}. Check --base_url.")
        response.raise_for_status()
        size = response.raw.length_remaining
        bar = tqdm(desc=os.path.basename(url), total=size, unit="B", unit_scale=True, disable=None)
        with bar, files.atomic_write(path) as file:
            for block in response.iter_content(1 << 16):
                bar.update(file.write(block))


def missing_files(folder: str, path: str) -> list[str]:
    """Those of a task's files that `path` lacks."""
    names = ["diagnostic.tsv"]
    if folder != DIAGNOSTIC:
        splits = glue.find_task(folder).all_splits
        names = [split.file for split in splits if split.suffix != "_diagnostic"]
    return [name for name in names if not files.exists(os.path.join(path, name))]


def read_table(path: str, width: int) -> list[list[str]]:
    """A downloaded table, which a server's error page must not pass for."""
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
