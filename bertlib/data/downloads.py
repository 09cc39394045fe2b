"""Fetching a file over HTTP, with progress and retries, and unpacking a zip archive safely."""

import os
import shutil
import time
import zipfile
import zlib

import requests
from tqdm import tqdm

from bertlib import console
from bertlib.data import files
from bertlib.errors import UserError

_TIMEOUT_SECONDS = 60
_PASSING_FAULTS = (408, 429)  # besides the server's own, from 500 up


def fetch(url: str, path: str, retries: int) -> None:
    """The retries of requests would not cover a transfer that breaks off."""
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
        if 400 <= (status := response.status_code) < 500 and status not in _PASSING_FAULTS:
            raise UserError(f"{url} answered {status} {response.reason}. Check --base_url.")
        response.raise_for_status()
        size = response.raw.length_remaining
        bar = tqdm(desc=os.path.basename(url), total=size, unit="B", unit_scale=True, disable=None)
        with bar, files.atomic_write(path) as file:
            for block in response.iter_content(1 << 16):
                bar.update(file.write(block))


def unzip(path: str, folder: str, source: str) -> None:
    """Writes plain files only, so that no link can lead out of `folder`."""
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                parts = member.filename.replace("\\", "/").split("/")
                if not parts[0] or ".." in parts or ":" in member.filename:
                    raise UserError(
                        f"{source} holds {member.filename!r}, which would land outside the "
                        "target folder. Do not use this source."
                    )
                if member.is_dir() or parts[0] == "__MACOSX":
                    continue
                target = os.path.join(folder, *parts)
                with archive.open(member) as content, files.atomic_write(target) as file:
                    shutil.copyfileobj(content, file)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise UserError(
            f"{source} is not a whole zip archive ({error}). Try again, or check --base_url."
        ) from error
