"""The speed of contrastive training beside its peer, search at scale, and an index's update.

python -m benchmarks.sentence_vectors training TRIPLETS.tsv PEER_PYTHON
python -m benchmarks.sentence_vectors search COUNT
python -m benchmarks.sentence_vectors updating LINES.txt

PEER_PYTHON has sentence-transformers. Each measurement is a process of its own.
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks import measuring
from benchmarks.measuring import Job

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WIDTH = 384


def measure(python: str = sys.executable, **job: Any) -> dict[str, float]:
    command = [
        python,
        "-m",
        "benchmarks.sentence_vectors",
        json.dumps(job | {"launched": time.time()}),
    ]
    output = subprocess.run(command, capture_output=True, text=True)
    if measuring.MARK not in output.stdout:
        sys.exit(output.stderr)
    return json.loads(output.stdout.rpartition(measuring.MARK)[2])


def read_rows(path: str, **form: Any) -> list[dict[str, str]]:
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, **form))


def triplets(job: Job) -> list[dict[str, str]]:
    rows = read_rows(job["data"], delimiter="\t", quoting=csv.QUOTE_NONE)
    return rows[: (job["warm_up"] + job["steps"]) * job["batch_size"]]


def train_ours(job: Job) -> None:
    import run_embedder
    from bertlib.training.run_log import RunLog

    clock = measuring.StepClock(job)
    clock.tick()
    RunLog.add_step = lambda *_: clock.tick()  # type: ignore[method-assign]
    run_embedder.fine_tune(
        *(MODEL, job["folder"], triplets(job)),
        train_batch_size=job["batch_size"],
        gradient_accumulation_steps=job["batch_size"] // 32,
        precision="mixed_bfloat16" if job["bfloat16"] else "float32",
    )


def train_peer(job: Job) -> None:
    """Its own model and loss in a bare loop, with the texts tokenized beforehand."""
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import losses

    model, rows, size = SentenceTransformer(MODEL).train(), triplets(job), job["batch_size"]
    loss = losses.MultipleNegativesRankingLoss(model)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    batches = [
        [model.preprocess([row[name] for row in rows[at : at + size]]) for name in rows[0]]
        for at in range(0, len(rows), size)
    ]
    clock = measuring.StepClock(job)
    clock.tick()
    while batches:
        with torch.autocast("cpu", torch.bfloat16, enabled=job["bfloat16"]):
            value = loss(batches.pop(), None)
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.tick()


def search(job: Job) -> None:
    """Random vectors have no clusters, and so are the worst case for the approximate search."""
    import numpy as np

    from bertlib.evaluation import retrieval
    from bertlib.tasks.search import ranking, store, updating
    from bertlib.tasks.search.documents import Corpus, Document

    generator, folder = np.random.default_rng(0), job["folder"]

    def draw(texts: Any) -> np.ndarray:
        return retrieval.normalized(generator.standard_normal((len(texts), WIDTH), np.float32))

    if job["way"] == "storing":
        manifest = store.Manifest(model="", width=WIDTH, settings={}, digest="", tokenizer="")
        rows = (Document(str(n), f"{n} " + "word " * 50, "") for n in range(job["count"]))
        encoder: Any = SimpleNamespace(
            manifest=manifest,
            reads_passages=False,
            require_known_text=lambda *_: None,
            embed=lambda texts, _: (draw(texts), []),
        )
        corpus = Corpus("", True, rows)
        measuring.report(
            seconds=measuring.seconds(lambda: updating.update(folder, corpus, encoder))
        )
    stored = store.open_store(folder)
    assert stored
    matrix = stored.vectors
    queries = draw(range(256))
    path = f"{folder}/faiss"
    if job["way"] == "clustering":
        measuring.report(
            seconds=measuring.seconds(lambda: ranking.write_clusters(ranking.cluster(matrix), path))
        )
    clusters = ranking.read_clusters(path) if job["way"] == "approximate" else None

    def find(part: np.ndarray) -> list[np.ndarray]:
        return list(
            ranking.approximate(clusters, part, 100, 32)
            if clusters
            else retrieval.exact(matrix, part, 100)
        )

    one = statistics.median(measuring.seconds(lambda: find(queries[:1])) for _ in range(9))
    measuring.report(
        one_ms=1000 * one, rate=len(queries) / measuring.seconds(lambda: find(queries))
    )


def time_update(path: str, folder: str) -> None:
    """Times the command that indexes 60,000 lines, and again after an edit and a deletion."""
    lines = list(dict.fromkeys(filter(None, Path(path).read_text("utf-8").splitlines())))
    lines += [f"Again: {line}" for line in lines]  # for a shorter file; copies would cost nothing
    lines = lines[:60_000]
    edited = [*lines[:100], *lines[101:200], "This line was edited.", *lines[201:]]
    corpus = Path(folder, "corpus.txt")
    command = [sys.executable, "-m", "run_search", f"--init_checkpoint={MODEL}"]
    command += [f"--corpus_file={corpus}", f"--index_dir={folder}/index"]
    for step, texts in ("first build", lines), ("update", edited):
        corpus.write_text("\n".join(texts), "utf-8")
        before = os.times()
        subprocess.run(command, check=True)
        after = os.times()
        cpu = after.children_user - before.children_user
        cpu += after.children_system - before.children_system
        print(f"{step}: {after.elapsed - before.elapsed:.1f} s, {cpu:.1f} s of CPU")


def main() -> None:
    if sys.argv[1:] and sys.argv[1].startswith("{"):
        measuring.run_job({f.__name__: f for f in (train_ours, train_peer, search)})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["training", "search", "updating"])
    parser.add_argument("data")
    parser.add_argument("peer_python", nargs="?")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.work == "training":
            job = {"data": options.data, "batch_size": 32, "warm_up": 3, "steps": 20}
            for number, bfloat16 in enumerate((False, True)):
                job |= {"bfloat16": bfloat16, "folder": str(Path(folder, str(number)))}
                print(f"{bfloat16=}, ours", measure(kind="train_ours", **job))
                print(f"{bfloat16=}, peer", measure(options.peer_python, kind="train_peer", **job))
        if options.work == "updating":
            time_update(options.data, folder)
        ways = ("storing", "exact", "clustering", "approximate") if options.work == "search" else ()
        for way in ways:
            print(way, measure(kind="search", way=way, count=int(options.data), folder=folder))


if __name__ == "__main__":
    main()
