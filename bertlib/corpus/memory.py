"""Tells from the files' sizes, before any long work, whether a corpus's records fit in memory."""

import contextlib
import os
import pathlib
import sys
import zlib
from collections.abc import Sequence

from bertlib.errors import UserError
from bertlib.io import files

BYTES_PER_TOKEN = 5  # English; most other languages give more tokens
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SAMPLE_SIZE = 1 << 16


def usable_memory() -> int:
    """Bytes: the least of the machine's memory, a container's limit and `ulimit -v`."""
    if sys.platform == "win32":
        return 16 << 30  # a guess, since the standard library cannot ask
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(pathlib.Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)


def text_bytes(path: str) -> int:
    """A file's size. For gzip, its size unpacked, judged by how its start unpacks."""
    size, _ = files.size_and_time(path)
    if not size:  # perhaps a pipe, which must not be read twice
        return 0
    with files.open_to_read(path) as file:
        packed = file.read(_SAMPLE_SIZE)
    if packed.startswith(b"\x1f\x8b"):
        with contextlib.suppress(zlib.error):  # the reader of the text names the damage
            unpacker = zlib.decompressobj(wbits=31)
            unpacked = unpacker.decompress(packed)
            return size * len(unpacked) // (len(packed) - len(unpacker.unused_data))
    return size


def estimate_tokens(paths: Sequence[str]) -> int:
    return sum(map(text_bytes, paths)) // BYTES_PER_TOKEN


def require_room(tokens: int, documents: int, max_seq_length: int, dupe_factor: int) -> None:
    """Refuses a corpus whose tokens and serialized records cannot all be held at once."""
    instances = dupe_factor * max(1.15 * tokens / max_seq_length, documents)
    needed = 12 * tokens + instances * (5 * max_seq_length + 300)
    if needed > 0.8 * (memory := usable_memory()):
        shards = max(8, round(needed / 200e6))
        raise UserError(
            f"This corpus is too large for memory: its records would take about "
            f"{needed / 1e9:,.1f} GB with --dupe_factor={dupe_factor}, of {memory / 1e9:,.1f} GB "
            f"in all. Add --num_shards={shards}, which streams a corpus of any size."
        )
