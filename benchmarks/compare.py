"""Measures the port beside its peers, each in a process of its own, in alternation.

python -m benchmarks.compare --mrpc glue_data/MRPC --corpus corpus.txt [--other_text text.txt]
"""

import argparse
import dataclasses
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import huggingface_hub

from benchmarks.arithmetic import TRAINING_PASSES, forward_flops
from benchmarks.measuring import MARK, Job

ROOT = Path(__file__).resolve().parent.parent
PEER_PACKAGES = ["torch==2.13.0", "transformers", "onnxruntime", "onnx", "onnxscript"]
# transformers holds this package back to an older and much slower release, so it goes apart.
TOKENIZERS = "tokenizers>=1.0"
MODELS = {"tiny": "google/bert_uncased_L-2_H-128_A-2", "base": "google-bert/bert-base-uncased"}
WORKS = ["tiny", "base", "pretrain", "predict", "long", "english", "other", "records"]
SEED = 1
PREDICTED_EXAMPLES = 128
# The batch sizes that predicted fastest on 2 cores: in file order, and sorted by length.
PEER_BATCHES = {"transformers": (4, 8), "ONNX Runtime": (1, 8)}


@dataclasses.dataclass
class Contender:
    name: str
    job: Job
    is_peer: bool = False  # runs in the peers' environment
    flops: float | None = None  # needed for one example
    results: list[dict[str, float]] = dataclasses.field(default_factory=list)

    def values(self, figure: str) -> list[float]:
        return [result[figure] for result in self.results if figure in result]


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.folder = options, options.work_dir.resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.peer_python = options.peer_python or (
            "" if options.no_peers else self._install_peers()
        )
        self.vocab = huggingface_hub.hf_hub_download(MODELS["base"], "vocab.txt")
        self.shared: Job = {
            "data": str(self.folder / "data.json"),
            "onnx": str(self.folder / "base.onnx"),
            "device": "cuda" if options.gpu else "cpu",
            "precision": options.precision,
            "threads": options.threads,
            "vocab": self.vocab,
        }
        self.data = self._prepare()

    def _install_peers(self) -> str:
        environment = self.folder / "environment"
        python = str(environment / "bin" / "python")
        if not (environment / "installed").exists():
            subprocess.run([sys.executable, "-m", "venv", environment], check=True)
            subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER_PACKAGES], check=True)
            (environment / "installed").touch()
        return python

    def _install_tokenizers(self) -> str:
        folder = self.folder / "tokenizers"
        if not (self.options.no_peers or folder.exists()):
            install = [self.peer_python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
            subprocess.run([*install, "--target", folder, TOKENIZERS], check=True)
        return str(folder)

    def run(self, job: Job, is_peer: bool = False) -> dict[str, float]:
        shutil.rmtree(self.folder / "output", ignore_errors=True)
        threads = str(self.options.threads)
        names = ("OMP_NUM_THREADS", "RAYON_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
        environment = os.environ | dict.fromkeys(names, threads)
        if not self.options.gpu:
            environment["CUDA_VISIBLE_DEVICES"] = "-1"
        python, side = (self.peer_python, "peers") if is_peer else (sys.executable, "port")
        argument = json.dumps(self.shared | job | {"launched": time.time()})
        process = subprocess.run(
            [python, "-m", f"benchmarks.{side}", argument],
            cwd=ROOT,
            env=environment,
            capture_output=True,
            text=True,
        )
        if MARK not in process.stdout:
            sys.exit(f"{job['kind']} failed:\n{process.stderr[-3000:]}")
        return json.loads(process.stdout.rpartition(MARK)[2])

    def _prepare(self) -> dict:
        lines = (self.options.mrpc / "test.tsv").read_bytes().splitlines(keepends=True)
        (self.folder / "test.tsv").write_bytes(b"".join(lines[: 1 + PREDICTED_EXAMPLES]))
        words = self.options.corpus.read_text().split()
        passages = (" ".join(words[n : n + 520]) for n in range(0, min(len(words), 520_000), 520))
        rows = (json.dumps({"text": text, "label": n % 2}) for n, text in enumerate(passages))
        (self.folder / "long.jsonl").write_text("\n".join(rows))
        self.run(self._records_job(self.folder / "records", dupe_factor=1))
        places = {"mrpc": self.options.mrpc, "predict_dir": self.folder}
        places["records"] = self.folder / "records"
        self.run(
            {"kind": "prepare", "seed": SEED, **MODELS} | {k: str(v) for k, v in places.items()}
        )
        return json.loads((self.folder / "data.json").read_text())

    def _records_job(self, output: Path, dupe_factor: int) -> Job:
        corpus = self.options.corpus
        flags = [f"--input_file={corpus}", f"--output_file={output}", f"--vocab_file={self.vocab}"]
        return {
            "kind": "write_records",
            "flags": [*flags, f"--dupe_factor={dupe_factor}"],
            "corpus_megabytes": corpus.stat().st_size / 1e6,
        }

    def _flags(self, size: str, *more: str) -> list[str]:
        return [
            f"--init_checkpoint={MODELS[size]}",
            f"--output_dir={self.folder / 'output'}",
            f"--precision={self.options.precision}",
            f"--random_seed={SEED}",
            *more,
        ]

    def _training(self, script: str, size: str, steps: int, batch_size: int, *more: str) -> Job:
        # An accelerator must first meet each of its few shapes.
        warm_up = 50 if self.options.gpu else max(steps // 10, 1)
        return {
            "kind": "train",
            "script": script,
            "flags": self._flags(size, "--do_train", f"--train_batch_size={batch_size}", *more),
            "model": MODELS[size],
            "warm_up": warm_up,
            "steps": 200 if self.options.gpu else steps,
            "batch_size": batch_size,
        }

    def _mean_flops(self, size: str, shapes: list[list[int]]) -> float:
        return statistics.mean(forward_flops(self.data["configs"][size], *row) for row in shapes)

    def _fine_tuning(self, size: str, steps: int) -> list[Contender]:
        task = "--task_name=mrpc", f"--data_dir={self.options.mrpc}"
        job = self._training("run_classifier", size, steps, 32, *task)
        batches = self.data["batches"][job["warm_up"] :][: job["steps"]]
        lengths = [[len(self.data["train"][row]["input_ids"])] for rows in batches for row in rows]
        flops = TRAINING_PASSES * self._mean_flops(size, lengths)
        peer = job | {"kind": "transformers_train"}
        return [
            Contender("This port", job, flops=flops),
            Contender("transformers", peer | {"sorted": False}, True, flops),
            Contender("transformers, grouped by length", peer | {"sorted": True}, True, flops),
        ]

    def tiny(self) -> tuple[str, list[Contender]]:
        return "Fine-tune Tiny, examples/s", self._fine_tuning("tiny", 80)

    def base(self) -> tuple[str, list[Contender]]:
        return "Fine-tune Base, examples/s", self._fine_tuning("base", self.options.base_steps)

    def pretrain(self) -> tuple[str, list[Contender]]:
        job = self._training(
            "run_pretraining", "tiny", 25, 32, f"--input_file={self.folder}/records"
        )
        flops = TRAINING_PASSES * self._mean_flops("tiny", self.data["pretraining"])
        return "Pre-train Tiny, examples/s", [Contender("This port", job, flops=flops)]

    def long(self) -> tuple[str, list[Contender]]:
        contenders = []
        for length, batch_size in ((128, 32), (512, 8)):
            more = f"--train_file={self.folder}/long.jsonl", f"--max_seq_length={length}"
            job = self._training(
                "run_classifier", "tiny", 20, batch_size, *more, "--num_train_epochs=9"
            )
            flops = TRAINING_PASSES * self._mean_flops("tiny", [[length]])
            contenders.append(Contender(f"This port, {batch_size} × {length}", job, flops=flops))
        return "Fine-tune Tiny on full rows, examples/s", contenders

    def predict(self) -> tuple[str, list[Contender]]:
        flags = self._flags("base", "--do_predict", "--task_name=mrpc", f"--data_dir={self.folder}")
        flops = self._mean_flops("base", [[len(row["input_ids"])] for row in self.data["predict"]])
        contenders = [Contender("This port", {"kind": "predict", "flags": flags}, flops=flops)]
        peers = {"transformers": "transformers_predict"}
        if not (self.options.gpu or self.options.no_peers):
            self.run({"kind": "onnx_export", "model": MODELS["base"]}, is_peer=True)
            peers["ONNX Runtime"] = "onnx_predict"
        for name, kind in peers.items():
            for is_sorted, size in enumerate((32, 32) if self.options.gpu else PEER_BATCHES[name]):
                job = {
                    "kind": kind,
                    "model": MODELS["base"],
                    "sorted": is_sorted,
                    "batch_size": size,
                }
                contenders.append(
                    Contender(name + ", sorted by length" * is_sorted, job, True, flops)
                )
        return "Predict with Base, examples/s", contenders

    def _tokenizing(self, text: Path) -> list[Contender]:
        pipeline = huggingface_hub.hf_hub_download(MODELS["base"], "tokenizer.json")
        job = {"kind": "tokenize", "text": str(text), "tokenizer_json": pipeline}
        peer = {"kind": "tokenizers_encode", "packages": self._install_tokenizers()}
        return [
            Contender("This port, `encode_flat`", job | {"method": "encode_flat"}),
            Contender("This port, `encode_batch`", job | {"method": "encode_batch"}),
            Contender("FastBertTokenizer (inexact)", job | {"kind": "fast_bert_tokenizer"}),
            Contender("tokenizers", job | peer, True),
        ]

    def english(self) -> tuple[str, list[Contender]]:
        return "Tokenize the corpus, MB/s", self._tokenizing(self.options.corpus)

    def other(self) -> tuple[str, list[Contender]]:
        text = self.options.other_text
        return "Tokenize the other text, MB/s", self._tokenizing(text) if text else []

    def records(self) -> tuple[str, list[Contender]]:
        job = self._records_job(self.folder / "output" / "records", dupe_factor=5)
        return "Exact records, whole process, MB/s", [Contender("This port", job)]


def print_table(works: list[tuple[str, list[Contender]]], limit: Contender) -> None:
    rates = limit.values("rate")
    gigaflops = statistics.median(rates)
    print(
        f"\nFloat32 matrix products: {gigaflops:.0f} GFLOP/s ({min(rates):.0f}–{max(rates):.0f})\n"
    )
    print("| Work | Who | Median | Range | First row ÷ this | Of the limit", end=" ")
    print("| Peak MB | Start-up s | Compile s |")
    print("|---|---|" + "--:|" * 7)
    for title, contenders in works:
        for contender in contenders:
            rates = contender.values("rate")
            rate, first = statistics.median(rates), statistics.median(contenders[0].values("rate"))
            cells = [title if contender is contenders[0] else "", contender.name, f"{rate:.4g}"]
            cells += [f"{min(rates):.4g}–{max(rates):.4g}", f"{first / rate:.2f}"]
            cells.append(
                f"{rate * contender.flops / gigaflops / 1e9:.0%}" if contender.flops else ""
            )
            for figure, digits in (("megabytes", 0), ("start_up", 1), ("compiling", 1)):
                values = contender.values(figure)
                cells.append(f"{statistics.median(values):.{digits}f}" if values else "")
            print(f"| {' | '.join(cells)} |")


def parse_options() -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--mrpc", type=path, required=True, help="the folder of GLUE's MRPC")
    add("--corpus", type=path, required=True, help="English text, a sentence a line")
    add("--other_text", type=path, help="text that is mostly not ASCII")
    add("--works", nargs="+", choices=WORKS, default=WORKS)
    add("--rounds", type=int, default=3)
    add("--base_steps", type=int, default=3, help="timed steps of BERT-Base in each round")
    add("--threads", type=int, default=os.cpu_count())
    add("--gpu", action="store_true", help="run the port and transformers on the GPU")
    add("--precision", choices=["float32", "mixed_bfloat16"], default="float32")
    add("--work_dir", type=path, default=ROOT / "benchmarks" / ".peers")
    add("--peer_python", help="a Python that has the peers already")
    add("--no_peers", action="store_true", help="measure the port alone")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    bench = Bench(options)
    works = [getattr(bench, name)() for name in options.works]
    if options.no_peers:
        works = [(title, [c for c in group if not c.is_peer]) for title, group in works]
    limit = Contender("", {"kind": "matrix_rate"})
    for number in range(1, options.rounds + 1):
        for title, contenders in [("Matrix products, GFLOP/s", [limit]), *works]:
            for contender in contenders:
                contender.results.append(bench.run(contender.job, contender.is_peer))
                rate = contender.results[-1]["rate"]
                print(f"Round {number}. {title}. {contender.name}: {rate:.4g}", file=sys.stderr)
    print_table(works, limit)


if __name__ == "__main__":
    main()
