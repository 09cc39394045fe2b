"""Fetching a file over HTTP, with progress and retries, and unpacking a zip archive safely."""

import http.client
import os
import shutil
import time
import urllib.error
import urllib.request
import zipfile
import zlib

from tqdm import tqdm

from bertlib import console
from bertlib.errors import UserError
from bertlib.io import files

_TIMEOUT_SECONDS = 60
_PASSING_FAULTS = (408, 429)  # besides the server's own, from 500 up


class _NetworkError(Exception):
    """Keeps the connection's faults, which a retry may cure, apart from the disk's."""


def fetch(url: str, path: str, retries: int) -> None:
    for attempt in range(retries + 1):
        try:
            return _fetch_once(url, path)
        except _NetworkError as error:
            if attempt == retries:
                raise UserError(
                    f"{url} could not be fetched ({error}). Check the connection and try again."
                ) from error
            pause = min(2**attempt, 30)
            console.warn(f"{url}: {error}. Trying again in {pause} s.")
            time.sleep(pause)


def _fetch_once(url: str, path: str) -> None:
    try:
        response = urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code < 500 and error.code not in _PASSING_FAULTS:
            raise UserError(f"{url} answered {error}. Check --base_url.") from error
        raise _NetworkError(error) from error
    except (OSError, http.client.HTTPException) as error:
        raise _NetworkError(error) from error

    size, received = response.length, 0
    bar = tqdm(desc=os.path.basename(url), total=size, unit="B", unit_scale=True, disable=None)
    with response, bar, files.atomic_write(path) as file:
        while True:
            try:
                block = response.read(1 << 16)
            except (OSError, http.client.HTTPException) as error:
                raise _NetworkError(error) from error
            if not block:
                break
            received += file.write(block)
            bar.update(len(block))
        if size is not None and received < size:
            raise _NetworkError(f"the connection ended after {received:,} of {size:,} bytes")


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
