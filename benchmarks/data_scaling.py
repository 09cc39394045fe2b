"""Measures the sharded create_pretraining_data.py from a corpus to ten times its size.

    python -m benchmarks.data_scaling CORPUS VOCAB [--times 1 3 10] [script flags ...]

The larger corpora are copies of the given one in a single file. The number of shards stays the
same, so each shard grows too. Needs Linux or macOS, and free disk for about 30 times the largest
corpus.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = Path(__file__).resolve().parent.parent / "create_pretraining_data.py"
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def write_copies(corpus: Path, times: int, path: Path) -> None:
    with open(path, "wb") as target:
        for _ in range(times):
            with open(corpus, "rb") as source:
                shutil.copyfileobj(source, target)
            target.write(b"\n\n")


def measure(flags: list[str]) -> tuple[int, float, float, int]:
    """Instances, wall and CPU seconds, and the peak bytes of the largest process."""
    start = time.perf_counter()
    command = [sys.executable, str(SCRIPT), *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        messages = process.stderr.read() if process.stderr else ""
        _, status, usage = os.wait4(process.pid, 0)  # covers the workers too
    seconds = time.perf_counter() - start
    summary = re.search(r"([\d,]+) instances", messages)
    if status or not summary:
        sys.exit(messages)
    instances = int(summary[1].replace(",", ""))
    return instances, seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * _RSS_UNIT


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path, help="plain UTF-8 text")
    parser.add_argument("vocab", type=Path)
    parser.add_argument("--times", type=int, nargs="+", default=[1, 3, 10])
    parser.add_argument("--scratch", help="the folder for the copies and their shards")
    arguments, script_flags = parser.parse_known_args()

    print("| Corpus, MB | Instances | Seconds | CPU seconds | Instances a second | Peak MB |")
    print("|---|---|---|---|---|---|")
    for times in arguments.times:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
            corpus = Path(folder, "corpus.txt")
            write_copies(arguments.corpus, times, corpus)
            flags = [
                f"--input_file={corpus}",
                f"--vocab_file={arguments.vocab}",
                f"--output_file={folder}/train.tfrecord",
                "--num_shards=8",
                "--num_workers=2",
            ]
            instances, seconds, cpu_seconds, peak = measure(flags + script_flags)
            print(
                f"| {corpus.stat().st_size / 1e6:.1f} | {instances:,} | {seconds:.1f} "
                f"| {cpu_seconds:.1f} | {instances / seconds:,.0f} | {peak / 1e6:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
