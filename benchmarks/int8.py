"""Scores and times a classifier's ONNX export on a GLUE dev set, in float32 and in int8.

python -m benchmarks.int8 MODEL DATA_DIR [--task_name=mrpc]

The times leave out tokenizing, and are medians over the rounds, in which the two take turns.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import numpy as np

import export_model
import tokenization
from bertlib.evaluation import metrics
from bertlib.export import destination, onnx
from bertlib.export.source import Arrays
from bertlib.features.sequences import Sequences
from bertlib.io import text_files
from bertlib.tasks.classification import glue

SINGLE_ROWS = 100  # timed one at a time


def batches_of(sequences: Sequences, rows: np.ndarray, size: int) -> list[Arrays]:
    """Each is padded only to its longest row."""
    return [
        {
            name: ids[:, : sequences.lengths[part].max()]
            for name, ids in sequences.batch(part).items()
        }
        for part in np.split(rows, range(size, len(rows), size))
    ]


def timed(run: Callable[[Arrays], Arrays], batches: list[Arrays]) -> tuple[float, np.ndarray]:
    """The seconds that the batches take, and their probabilities or regression values."""
    start = time.perf_counter()
    outputs = [run(batch) for batch in batches]
    seconds = time.perf_counter() - start
    return seconds, np.concatenate([out.get("probabilities", out["logits"]) for out in outputs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a classifier that was fine-tuned on the task")
    parser.add_argument("data_dir")
    parser.add_argument("--task_name", help="by default, the name of DATA_DIR")
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--threads", type=int, default=0, help="by default, one for each core")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    task = glue.find_task(arguments.task_name or os.path.basename(arguments.data_dir.rstrip("/")))
    rows = list(task.read(task.splits("dev", arguments.data_dir)[0], arguments.data_dir))

    with tempfile.TemporaryDirectory() as folder:
        model_flags = [f"--init_checkpoint={arguments.model}", "--head=classifier"]
        export_model.main([*model_flags, "--format=onnx", f"--output_dir={folder}"])
        about = text_files.read_json(f"{folder}/{destination.MANIFEST_NAME}")
        paths = {"float32": f"{folder}/{onnx.MODEL_NAME}", "int8": f"{folder}/int8.onnx"}
        onnx.quantize(paths["float32"], paths["int8"])
        megabytes = {name: os.path.getsize(path) / 1e6 for name, path in paths.items()}
        runners = {name: onnx.runner(p, arguments.threads) for name, p in paths.items()}
        tokenizer = tokenization.FullTokenizer(f"{folder}/vocab.txt", about["do_lower_case"])

    pairs = [(row.text_a, row.text_b) for row in rows]
    sequences = Sequences.from_texts(pairs, tokenizer, about["max_seq_length"])
    order = np.argsort(sequences.lengths, kind="stable")
    batches = batches_of(sequences, order, arguments.batch_size)
    singles = batches_of(sequences, np.arange(min(SINGLE_ROWS, len(rows))), 1)
    labels = [label.casefold() for label in about["labels"] or task.labels]
    targets = [labels.index(str(rows[n].label)) if labels else rows[n].label for n in order]

    scores = {}
    speeds: dict[str, list[float]] = {name: [] for name in runners}
    latencies: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(arguments.rounds):
        for name, run in runners.items():
            run(batches[-1])  # the first call allocates
            seconds, scores[name] = timed(run, batches)
            speeds[name].append(len(rows) / seconds)
            latencies[name] += [1000 * timed(run, [single])[0] for single in singles]

    print(f"{task.folder}: {len(rows)} rows of {sequences.lengths.mean():.0f} tokens on average\n")
    columns = ["MB", *task.metrics, f"Rows a second, batch {arguments.batch_size}", "ms, one row"]
    print("| Weights |", " | ".join(columns), "|\n|---|" + "---|" * len(columns))
    for name in runners:
        figures = metrics.evaluate(task.problem_type, labels, np.array(targets), scores[name])
        cells = [f"{megabytes[name]:.1f}", *(f"{figures[key]:.4f}" for key in task.metrics)]
        cells += [f"{statistics.median(times[name]):.1f}" for times in (speeds, latencies)]
        print(f"| {name} |", " | ".join(cells), "|")
    print(f"\nLargest change in a score: {np.abs(scores['int8'] - scores['float32']).max():.3f}")
    if labels:
        changed = (scores["int8"].argmax(1) != scores["float32"].argmax(1)).sum()
        print(f"Predictions that change: {changed} of {len(rows)}")


if __name__ == "__main__":
    main()
