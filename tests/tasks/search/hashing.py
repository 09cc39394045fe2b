"""Updates an index without a model. As a program, it kills such updates at each of their steps."""

import itertools
import json
import os
import shutil
import signal
import sys
import zlib

import numpy as np

from bertlib.data.python_data import as_file
from bertlib.data.table_files import Options
from bertlib.tasks.search import documents, passages, ranking, store, updating

MANIFEST = store.Manifest("", 24, {"long_texts": "windows"}, digest="a", tokenizer="b")


class HashingEncoder:
    """A text's vector follows from its checksum, and a passage has at most 40 characters."""

    reads_passages = True

    def __init__(self, before_embedding=lambda: None):
        self.manifest = MANIFEST
        self.embedded = []
        self._before_embedding = before_embedding

    def cut(self, text):
        return passages.cut(text, lambda part: len(part) <= 40)

    def embed(self, texts, _):
        self._before_embedding()
        self.embedded += texts
        return np.array(list(map(vector_of, texts))), []

    def require_known_text(self, *_):
        pass


def vector_of(text):
    return np.random.default_rng(zlib.crc32(text.encode())).random(24, np.float32)


def update(folder, corpus, encoder=None, **options):
    rows = documents.read_corpus(as_file(corpus, "corpus"), Options())
    return updating.update(str(folder), rows, encoder or HashingEncoder(), **options)


def update_until_killed(folder, corpus, fatal_step):
    steps = itertools.count()

    def step(result=None):
        if next(steps) == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    def with_step(call):
        return lambda *arguments, **options: step(call(*arguments, **options))

    os.fsync = step  # a kill loses nothing that was written, so the disk need not be waited for
    for name in "replace", "rename", "remove", "unlink":
        setattr(os, name, with_step(getattr(os, name)))
    updating._CHUNK_PASSAGES = 2
    update(folder, corpus, HashingEncoder(step))


def kill_at_each_step(source, corpus):
    """Copy n of the source, beside it, is killed at step n. The last copy's update ends well."""
    if store.read_manifest(source):
        ranking.Bm25(store.open_store(source), "none")
    for fatal_step in itertools.count():
        folder = shutil.copytree(source, f"{source}-{fatal_step:03}")
        if not os.fork():
            update_until_killed(folder, corpus, fatal_step)
            os._exit(0)
        if (status := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
            assert status == 0
            return


if __name__ == "__main__":
    job = json.load(sys.stdin)
    for path in job["folders"]:
        kill_at_each_step(path, job["corpus"])
