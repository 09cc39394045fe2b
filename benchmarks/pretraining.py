"""Pre-trains by each recipe for a time, fine-tunes each result, and plots loss against minutes.

python -m benchmarks.pretraining 'CORPUS/*.txt' HELD_OUT GLUE_DIR OUT_DIR [--runs fast electra]

Runs that OUT_DIR has finished already are only reported.
"""

import argparse
import json
import math
import statistics
import time
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import build_vocab
import run_classifier
import run_pretraining
from bertlib.data import files
from bertlib.models.checkpoints import EVAL_LOG_NAME

FAST = {"recipe": "fast", "model_size": "tiny"}
RUNS: dict[str, dict[str, Any]] = {
    "untrained": FAST | {"num_train_steps": 1, "learning_rate": 1e-9, "neighbour_bias": False},
    "bert": {"train_minutes": 10, "learning_rate": 2e-3, "warmup_proportion": 0.2},
    "fast": FAST | {"train_minutes": 10},
    "electra": FAST | {"train_minutes": 10, "objective": "electra"},
    "steps": FAST | {"num_train_steps": 1200},
    "long": FAST | {"train_minutes": 27},
    "long_electra": FAST | {"train_minutes": 45, "objective": "electra"},
}
# The score and the epochs, as for Google's BERT-Tiny in docs/performance.md.
TASKS = {"SST-2": ("eval_accuracy", 1), "MRPC": ("eval_accuracy", 3), "STS-B": ("eval_pearson", 4)}
PLOTTED = {"bert": "BERT's recipe", "long": "--recipe=fast"}


def pretrain(options: argparse.Namespace, name: str) -> dict[str, float]:
    out, start = options.out_dir, time.monotonic()
    config = {} if "recipe" in RUNS[name] else {"bert_config_file": out / "bert_config.json"}
    results = run_pretraining.pretrain(
        output_dir=out / name,
        input_text=options.corpus,
        eval_text=options.held_out,
        vocab_file=out / "vocab.txt",
        eval_steps=500,
        **RUNS[name] | config,
    )
    return results | {"minutes": (time.monotonic() - start) / 60}


def fine_tune(options: argparse.Namespace, name: str, task: str) -> float:
    score, epochs = TASKS[task]
    return run_classifier.fine_tune(
        init_checkpoint=options.out_dir / name,
        output_dir=options.out_dir / f"{name}_{task}",
        task_name=task,
        data_dir=options.glue_dir / task,
        do_train=True,
        do_eval=True,
        optimizer="adamw",
        learning_rate=3e-4,
        num_train_epochs=epochs,
        random_seed=1,
    )[score]


def plot(out: Path, results: dict[str, dict[str, float]]) -> None:
    """A run's minutes are spread evenly over its steps."""
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, label in PLOTTED.items():
        log = map(json.loads, (out / name / EVAL_LOG_NAME).read_text().splitlines())
        last = results[name]
        losses = {row["step"]: row["masked_lm_loss"] for row in log}
        losses[last["global_step"]] = last["masked_lm_loss"]
        minutes = [step * last["minutes"] / last["global_step"] for step in losses]
        axes.plot(minutes, list(losses.values()), marker=".", label=label)
    axes.set(xlabel="Minutes", ylabel="Held-out masked LM loss", xlim=0)
    axes.legend()
    axes.grid(alpha=0.3)
    figure.savefig(out / "recipes.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in (("corpus", str), ("held_out", str), ("glue_dir", Path), ("out_dir", Path)):
        parser.add_argument(name, type=kind)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    options = parser.parse_args()

    out, results = options.out_dir, {}
    if not (out / "vocab.txt").exists():
        sizes = ["--vocab_size=8000", "--model_size=tiny", "--initializer_range=0.08"]
        build_vocab.main([f"--input_file={options.corpus}", f"--output_dir={out}", *sizes])
    for name in options.runs:  # all that is timed comes first
        if not (path := out / f"{name}.json").exists():
            files.write_json(path, pretrain(options, name))
        results[name] = json.loads(path.read_text())
    for name, figures in results.items():
        for task in [task for task in TASKS if task not in figures and name != "steps"]:
            figures[task] = fine_tune(options, name, task)
            files.write_json(out / f"{name}.json", figures)
    if PLOTTED.keys() <= results.keys():
        plot(out, results)
    print(f"| Run | Minutes | Steps | Loss | {' | '.join(TASKS)} | Mean |\n|---|" + "--:|" * 7)
    for name, figures in results.items():
        scores = [figures.get(task, math.nan) for task in TASKS]
        cells = [name, f"{figures['minutes']:.1f}", f"{figures['global_step']:,.0f}"]
        cells.append(f"{figures['masked_lm_loss']:.2f}" if "masked_lm_loss" in figures else "")
        cells += [f"{score:.3f}" for score in (*scores, statistics.mean(scores))]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
