"""Measures the port beside its peers, each in a process of its own, in alternation.

python -m benchmarks.compare --mrpc glue_data/MRPC --corpus corpus.txt [--other_text text.txt]
  [--triplets triplets.tsv]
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
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub

from benchmarks.arithmetic import TRAINING_PASSES, forward_flops
from benchmarks.measuring import MARK, Job, processor
from bertlib.hardware import BFLOAT16, ENGINES, FLOAT32, INT8

ROOT = Path(__file__).resolve().parent.parent
PEER_PACKAGES = [
    "torch==2.13.0",
    "sentence-transformers",
    "onnxruntime",
    "onnx",
    "openvino",
    "nncf",
]
# transformers holds this package back to an older and much slower release, so it goes apart.
TOKENIZERS = "tokenizers>=1.0"
MODELS = {
    "tiny": "google/bert_uncased_L-2_H-128_A-2",
    "base": "google-bert/bert-base-uncased",
    "distilroberta": "distilbert/distilroberta-base",
    "english": "sentence-transformers/all-MiniLM-L12-v2",
    "multilingual": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
WORKS = ["tiny", "base", "distilroberta", "predict", "latency", "embed", "start", "many"]
WORKS += ["pretrain", "long", "recompute", "english", "other", "records"]
WORKS += ["commands", "multilingual", "cached", "server"]
PEERS = ("peers", "peer_engines")
SEED = 1
PEER_BATCH_SIZES = [4, 8, 16]


@dataclasses.dataclass
class Contender:
    name: str
    job: Job
    side: str = "port"  # the module that runs it
    flops: float | None = None  # needed for one example
    is_yardstick: bool = False  # of the others in its work, as a peer is
    results: list[dict[str, float]] = dataclasses.field(default_factory=list)

    def values(self, figure: str) -> list[float]:
        return [result[figure] for result in self.results if figure in result]


Work = tuple[str, list[Contender]]


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.folder = options, options.work_dir.resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.peer_python = options.peer_python or (
            "" if options.no_peers else self._install_peers()
        )
        self.vocab = huggingface_hub.hf_hub_download(MODELS["base"], "vocab.txt")
        self.shared: Job = {
            "folder": str(self.folder),
            "device": "cuda" if options.gpu else "cpu",
            "precision": FLOAT32,
            "batch_sizes": [0],
            "vocab": self.vocab,
        }
        self.data = self._prepare()

    def _install_peers(self) -> str:
        environment = self.folder / "environment"
        python = str(environment / "bin" / "python")
        if not (environment / "installed").exists():
            subprocess.run([sys.executable, "-m", "venv", environment], check=True)
            subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER_PACKAGES], check=True)
            subprocess.run(
                [python, "-m", "pip", "uninstall", "-y", "openvino-telemetry"], check=True
            )
            (environment / "installed").touch()
        return python

    def _install_tokenizers(self) -> str:
        folder = self.folder / "tokenizers"
        if not (self.options.no_peers or folder.exists()):
            install = [self.peer_python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
            subprocess.run([*install, "--target", folder, TOKENIZERS], check=True)
        return str(folder)

    def run(self, job: Job, side: str = "port") -> dict[str, float]:
        shutil.rmtree(self.folder / "output", ignore_errors=True)
        environment = os.environ | {"BERT_CACHE_DIR": str(self.folder / "cache")}
        environment["ORT_DISABLE_TELEMETRY"] = "1"
        if not self.options.gpu:
            environment["CUDA_VISIBLE_DEVICES"] = "-1"
        python = self.peer_python if side in PEERS else sys.executable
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
        words = self.options.corpus.read_text().split()
        passages = (" ".join(words[n : n + 520]) for n in range(0, min(len(words), 520_000), 520))
        rows = (json.dumps({"text": text, "label": n % 2}) for n, text in enumerate(passages))
        (self.folder / "long.jsonl").write_text("\n".join(rows))
        self.run(self._records_job(self.folder / "records", dupe_factor=1))
        places = {"mrpc": self.options.mrpc, "records": self.folder / "records"}
        self.run(
            {"kind": "prepare", "seed": SEED, "models": MODELS}
            | {k: str(v) for k, v in places.items()}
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

    def _training(self, script: str, size: str, steps: int, batch_size: int, *more: str) -> Job:
        flags = [
            "--do_train",
            f"--init_checkpoint={MODELS[size]}",
            f"--output_dir={self.folder}/output",
        ]
        # An accelerator must first meet each of its few shapes.
        warm_up = 50 if self.options.gpu else max(steps // 10, 1)
        return {
            "kind": "train",
            "script": script,
            "flags": [*flags, f"--random_seed={SEED}", f"--train_batch_size={batch_size}", *more],
            "model": MODELS[size],
            "warm_up": warm_up,
            "steps": 200 if self.options.gpu else steps,
            "batch_size": batch_size,
        }

    def _mean_flops(self, size: str, shapes: list[list[int]]) -> float:
        return statistics.mean(forward_flops(self.data["configs"][size], *row) for row in shapes)

    def _on_mrpc(self, name: str, size: str, steps: int, precision: str = FLOAT32) -> Contender:
        task = "--task_name=mrpc", f"--data_dir={self.options.mrpc}", f"--precision={precision}"
        job = self._training("run_classifier", size, steps, 32, *task) | {"precision": precision}
        batches = self.data["batches"][job["warm_up"] :][: job["steps"]]
        train = self.data["train"][MODELS[size]]
        lengths = [[len(train[row]["input_ids"])] for rows in batches for row in rows]
        return Contender(name, job, flops=TRAINING_PASSES * self._mean_flops(size, lengths))

    def _fine_tuning(self, size: str, steps: int) -> Iterator[Work]:
        for precision in [each for each in self.options.precisions if each != INT8]:
            port = self._on_mrpc("This port", size, steps, precision)
            peer = port.job | {"kind": "transformers_train"}
            flops = port.flops
            yield (
                f"Fine-tune {size.title()}, {precision}, examples/s",
                [
                    port,
                    Contender("transformers", peer | {"sorted": False}, "peers", flops),
                    Contender(
                        "transformers, grouped by length", peer | {"sorted": True}, "peers", flops
                    ),
                ],
            )

    def tiny(self) -> Iterator[Work]:
        return self._fine_tuning("tiny", 80)

    def base(self) -> Iterator[Work]:
        return self._fine_tuning("base", self.options.base_steps)

    def distilroberta(self) -> Iterator[Work]:
        return self._fine_tuning("distilroberta", self.options.base_steps)

    def multilingual(self) -> Iterator[Work]:
        english = self._on_mrpc("English", "english", 10)
        english.is_yardstick = True
        multilingual = self._on_mrpc("Multilingual", "multilingual", 10)
        yield "Fine-tune MiniLM-L12, examples/s", [english, multilingual]

    def cached(self) -> Iterator[Work]:
        job = {
            "kind": "train_ours",
            "data": str(self.options.triplets),
            "folder": f"{self.folder}/output",
            "bfloat16": False,
            "warm_up": 1,
        }
        small = job | {"batch_size": 32, "steps": 31}  # so that both meet the same rows
        large = job | {"batch_size": 512, "steps": 1}
        contenders = [
            Contender("Batches of 32", small, "sentence_vectors", is_yardstick=True),
            Contender("Cached batches of 512", large, "sentence_vectors"),
        ]
        yield "Train MiniLM-L6, triplets/s", contenders if self.options.triplets else []

    def commands(self) -> Iterator[Work]:
        def command(name: str, *arguments: str) -> Contender:
            return Contender(name, {"kind": "whole_command", "arguments": arguments})

        imports = command("`import tensorflow, keras`", "-c", "import tensorflow, keras")
        imports.is_yardstick = True
        answer = "run_inference.py", f"--init_checkpoint={EMBEDDER}", "--text=A quiet river."
        inference = command("`run_inference.py --text`, MiniLM-L6", *answer)
        self.run(inference.job)  # which converts the model
        flags = self._on_mrpc("", "base", 1).job["flags"]
        step = command("One step of Base", "run_classifier.py", *flags, "--num_train_steps=1")
        yield "Whole commands, seconds", [imports, inference, step]

    def server(self) -> Iterator[Work]:
        contenders = [
            Contender("`Predictor`, all at once", {"kind": "embed_at_once"}, is_yardstick=True),
            Contender("The server, 32 clients", {"kind": "serve"}),
        ]
        yield "Serve MiniLM-L6, sentences/s", contenders

    def _own_engines(self, kind: str, precision: str, model: str | None = None) -> list[Contender]:
        job = {"kind": kind, "precision": precision, "model": model or f"{self.folder}/classifier"}
        engines = [name for name in self.options.engines if precision in ENGINES[name]]
        return [Contender(f"This port, {name}", job | {"engine": name}) for name in engines]

    def _all_engines(self, kind: str, precision: str) -> list[Contender]:
        peers = {
            "transformers": {"engine": "transformers"} if precision != INT8 else None,
            "ONNX Runtime": {"engine": "onnxruntime"} if precision != BFLOAT16 else None,
            "OpenVINO": {"engine": "openvino"},
            "OpenVINO, parallel streams": {"engine": "openvino", "hint": "THROUGHPUT"}
            if kind == "predict"
            else None,
        }
        job = {
            "kind": kind,
            "precision": precision,
            "model": MODELS["base"],
            "batch_sizes": PEER_BATCH_SIZES,
        }
        return self._own_engines(kind, precision) + [
            Contender(name, job | own, "peer_engines") for name, own in peers.items() if own
        ]

    def predict(self) -> Iterator[Work]:
        flops = self._mean_flops("base", [[len(row["input_ids"])] for row in self.data["predict"]])
        for precision in self.options.precisions:
            group = [
                dataclasses.replace(c, flops=flops) for c in self._all_engines("predict", precision)
            ]
            yield f"Predict with Base, {precision}, examples/s", group

    def latency(self) -> Iterator[Work]:
        for precision in self.options.precisions:
            yield (
                f"One text at a time, Base, {precision}, texts/s",
                self._all_engines("latency", precision),
            )

    def embed(self) -> Iterator[Work]:
        peer = {
            "kind": "sentence_transformers_embed",
            "model": EMBEDDER,
            "batch_sizes": [16, 32, 64],
        }
        for precision in self.options.precisions:
            group = self._own_engines("embed", precision, EMBEDDER)
            if precision != INT8:
                group.append(
                    Contender(
                        "sentence-transformers", peer | {"precision": precision}, "peer_engines"
                    )
                )
            yield f"Embed with MiniLM-L6, {precision}, sentences/s", group

    def start(self) -> Iterator[Work]:
        for precision in self.options.precisions:
            yield (
                f"Whole commands, Base, {precision}, 1/s",
                self._own_engines("first_answer", precision),
            )

    def many(self) -> Iterator[Work]:
        yield (
            "Embed 100,000 texts with Tiny, texts/s",
            self._own_engines("many_texts", FLOAT32, MODELS["tiny"]),
        )

    def pretrain(self) -> Iterator[Work]:
        job = self._training(
            "run_pretraining", "tiny", 25, 32, f"--input_file={self.folder}/records"
        )
        flops = TRAINING_PASSES * self._mean_flops("tiny", self.data["pretraining"])
        yield "Pre-train Tiny, examples/s", [Contender("This port", job, flops=flops)]

    def long(self) -> Iterator[Work]:
        contenders = []
        for length, batch_size in ((128, 32), (512, 8)):
            more = (
                "--recipe=bert",
                f"--train_file={self.folder}/long.jsonl",
                f"--max_seq_length={length}",
            )
            job = self._training(
                "run_classifier", "tiny", 20, batch_size, *more, "--num_train_epochs=9"
            )
            flops = TRAINING_PASSES * self._mean_flops("tiny", [[length]])
            contenders.append(Contender(f"This port, {batch_size} × {length}", job, flops=flops))
        yield "Fine-tune Tiny on full rows, examples/s", contenders

    def recompute(self) -> Iterator[Work]:
        rows = "--recipe=bert", f"--train_file={self.folder}/long.jsonl", "--max_seq_length=512"
        contenders = [
            Contender(flag, self._training("run_classifier", "base", 1, 8, *rows, flag))
            for flag in ("--norecompute_activations", "--recompute_activations")
        ]
        yield "Fine-tune Base on full rows, 8 × 512, examples/s", contenders

    def _tokenizing(self, text: Path) -> list[Contender]:
        pipeline = huggingface_hub.hf_hub_download(MODELS["base"], "tokenizer.json")
        job = {"kind": "tokenize", "text": str(text), "tokenizer_json": pipeline}
        peer = {"kind": "tokenizers_encode", "packages": self._install_tokenizers()}
        return [
            Contender("This port, `encode_flat`", job | {"method": "encode_flat"}),
            Contender("This port, `encode_batch`", job | {"method": "encode_batch"}),
            Contender("FastBertTokenizer (inexact)", job | {"kind": "fast_bert_tokenizer"}),
            Contender("tokenizers", job | peer, "peers"),
        ]

    def english(self) -> Iterator[Work]:
        yield "Tokenize the corpus, MB/s", self._tokenizing(self.options.corpus)

    def other(self) -> Iterator[Work]:
        text = self.options.other_text
        yield "Tokenize the other text, MB/s", self._tokenizing(text) if text else []

    def records(self) -> Iterator[Work]:
        job = self._records_job(self.folder / "output" / "records", dupe_factor=5)
        yield "Exact records, whole process, MB/s", [Contender("This port", job)]


def print_table(works: list[Work], limits: list[Contender]) -> None:
    gigaflops = {each.name: statistics.median(each.values("rate")) for each in limits}
    print(f"\n{processor()}")
    print("\n| Work | Who | Median | Range | ÷ yardstick | Of the limit | Batch", end=" ")
    print("| Peak MB | Growth MB | Start-up s | Compile s |\n|---|---|" + "--:|" * 9)
    for title, contenders in [("Matrix products, GFLOP/s", limits), *works]:
        yardsticks = [each for each in contenders if each.is_yardstick or each.side in PEERS]
        peers = [statistics.median(each.values("rate")) for each in yardsticks]
        for contender in contenders:
            rate = statistics.median(rates := contender.values("rate"))
            cells = [title if contender is contenders[0] else "", contender.name, f"{rate:.4g}"]
            cells += [
                f"{min(rates):.4g}–{max(rates):.4g}",
                f"{rate / max(peers):.2f}" if peers else "",
            ]
            limit = gigaflops.get(contender.job.get("precision", FLOAT32))
            cells.append(
                f"{rate * contender.flops / limit / 1e9:.0%}" if contender.flops and limit else ""
            )
            for figure in ("batch_size", "megabytes", "growth", "start_up", "compiling"):
                values = [value for value in contender.values(figure) if value]
                cells.append(f"{round(statistics.median(values), 1):.4g}" if values else "")
            print(f"| {' | '.join(cells)} |")


def parse_options() -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--mrpc", type=path, required=True, help="the folder of GLUE's MRPC")
    add("--corpus", type=path, required=True, help="English text, a sentence a line")
    add("--other_text", type=path, help="text that is mostly not ASCII")
    add("--triplets", type=path, help="a TSV of anchor, positive and negative")
    add("--works", nargs="+", choices=WORKS, default=WORKS)
    add("--rounds", type=int, default=3)
    add("--base_steps", type=int, default=3, help="timed steps of BERT-Base in each round")
    add("--gpu", action="store_true", help="run the port and transformers on the GPU")
    add("--precisions", nargs="+", choices=ENGINES["openvino"], default=ENGINES["openvino"])
    add("--engines", nargs="+", choices=ENGINES, default=ENGINES, help="the port's")
    add("--work_dir", type=path, default=ROOT / "benchmarks" / ".peers")
    add("--peer_python", help="a Python that has the peers already")
    add("--no_peers", action="store_true", help="measure the port alone")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    bench = Bench(options)
    works = [work for name in options.works for work in getattr(bench, name)()]
    if options.no_peers:
        works = [(title, [c for c in group if c.side not in PEERS]) for title, group in works]
    floats = [each for each in options.precisions if each != INT8]
    limits = [Contender(each, {"kind": "matrix_rate", "precision": each}) for each in floats]
    for number in range(1, options.rounds + 1):
        for title, contenders in [("Matrix products, GFLOP/s", limits), *works]:
            for contender in contenders:
                contender.results.append(result := bench.run(contender.job, contender.side))
                contender.job = contender.job | {"batch_sizes": [result.get("batch_size")]}
                print(f"Round {number}. {title}. {contender.name}: {result}", file=sys.stderr)
    print_table(works, limits)


if __name__ == "__main__":
    main()
