"""Times the embedding of one long text beside transformers, each in a process of its own.

python -m benchmarks.long_input [--peer_python PYTHON] [--model MODEL] [--lengths 2048 8192]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.measuring import MARK, Job, report

ROOT = Path(__file__).resolve().parent.parent
SENTENCE = "On day {} the ferry left late, and the harbour master wrote down why. "


def port(job: Job) -> Callable[[str], Any]:
    import run_inference

    predictor = run_inference.Predictor(job["model"], max_seq_length=job["length"])
    return lambda text: predictor.embed([text], "mean", normalize=False)[0]["embedding"]


def peer(job: Job) -> Callable[[str], Any]:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    model = transformers.AutoModel.from_pretrained(job["model"], attn_implementation="sdpa").eval()

    @torch.inference_mode()
    def embed(text: str) -> Any:
        inputs = tokenizer(text, truncation=True, max_length=job["length"], return_tensors="pt")
        return model(**inputs).last_hidden_state[0].mean(0).tolist()

    return embed


def measure(job: Job) -> None:
    """The first call, which traces the model, is not counted."""
    embed = (peer if job["is_peer"] else port)(job)
    text, seconds = "".join(map(SENTENCE.format, range(job["length"] // 10 + 1))), []
    for _ in range(1 + job["calls"]):
        start = time.perf_counter()
        vector = embed(text)
        seconds.append(time.perf_counter() - start)
    report(seconds=statistics.median(seconds[1:]), vector=vector)


def launch(python: str, job: Job, threads: int) -> dict[str, Any]:
    names = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
    environment = os.environ | dict.fromkeys(names, str(threads)) | {"CUDA_VISIBLE_DEVICES": "-1"}
    command = [python, "-m", "benchmarks.long_input", f"--job={json.dumps(job)}"]
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if MARK not in process.stdout:
        sys.exit(f"{job} failed:\n{process.stderr[-3000:]}")
    return json.loads(process.stdout.rpartition(MARK)[2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="answerdotai/ModernBERT-base")
    parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 8192])
    parser.add_argument("--calls", type=int, default=2)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--peer_python", help="one that has transformers and PyTorch")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        measure(options.job)

    print("| Tokens | Library | Seconds | Peak MB | Difference |\n|--:|---|--:|--:|--:|")
    sides = {"This port": sys.executable, "transformers": options.peer_python}
    for length in options.lengths:
        vectors = []
        for name in filter(sides.get, sides):
            job = {"model": options.model, "length": length, "calls": options.calls}
            result = launch(sides[name], job | {"is_peer": name != "This port"}, options.threads)
            vectors.append(result["vector"])
            gap = max(abs(a - b) for a, b in zip(vectors[0], vectors[-1], strict=True))
            difference = f"{gap / max(map(abs, vectors[0])):.0e}" if vectors[1:] else ""
            figures = f"{result['seconds']:.2f} | {result['megabytes']:,.0f} | {difference}"
            print(f"| {length:,} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
