"""Short masked LM runs of equal budget, which differ only in attention and positions.

python -m benchmarks.ablations CORPUS HELD_OUT OUT_DIR

The same command goes on after a stop.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bertlib.data import files

ROOT = Path(__file__).resolve().parent.parent
VARIANTS = [
    ("two-way", "absolute"),
    ("causal", "absolute"),
    ("two-way", "sinusoidal"),
    ("two-way", "none"),
]
# In longer rows, a model takes many times as long to find a token's neighbours.
RECORDS = {"max_seq_length": 16, "max_predictions_per_seq": 3, "masked_lm_prob": 0.2}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def run(script: str, **flags: object) -> None:
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    if subprocess.run([sys.executable, str(ROOT / f"{script}.py"), *arguments]).returncode:
        sys.exit(f"{script}.py failed.")


def prepare(options: argparse.Namespace) -> None:
    out = options.out_dir
    if not (out / "vocab.txt").exists():
        sizes = {"vocab_size": 8000, "model_size": "tiny", "initializer_range": 0.08}
        run("build_vocab", input_file=options.corpus, output_dir=out, **sizes)
    for name, text in (("train", options.corpus), ("held_out", options.held_out)):
        if not (out / name).exists():
            paths = {"input_file": text, "output_file": out / name, "vocab_file": out / "vocab.txt"}
            run("create_pretraining_data", dupe_factor=4, **paths, **RECORDS)


def train(options: argparse.Namespace, attention: str, positions: str) -> dict[str, str]:
    out, name = options.out_dir, f"{attention}_{positions}"
    config = json.loads((out / "bert_config.json").read_text()) | NO_DROPOUT
    config |= {"is_decoder": attention == "causal", "position_embedding_type": positions}
    files.write_json(out / f"{name}.json", config)
    run(
        "run_pretraining",
        input_file=out / "train",
        eval_file=out / "held_out",
        vocab_file=out / "vocab.txt",
        bert_config_file=out / f"{name}.json",
        output_dir=out / name,
        do_train=True,
        do_eval=True,
        objective="mlm",
        train_batch_size=64,
        eval_batch_size=64,
        num_train_steps=options.steps,
        num_warmup_steps=options.steps // 5,
        learning_rate=options.learning_rate,
        random_seed=options.seed,
        max_seq_length=RECORDS["max_seq_length"],
        max_predictions_per_seq=RECORDS["max_predictions_per_seq"],
    )
    lines = (out / name / "eval_results.txt").read_text().splitlines()
    return dict(line.split(" = ") for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("corpus", "held_out", "out_dir"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--learning_rate", type=float, default=2e-3)
    parser.add_argument("--seed", type=int, default=12345)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    options = parser.parse_args()

    prepare(options)
    with ThreadPoolExecutor(options.jobs) as pool:
        outcomes = list(pool.map(lambda variant: train(options, *variant), VARIANTS))
    print("| Attention | Positions | Held-out loss | Accuracy |\n|---|---|--:|--:|")
    for (attention, positions), results in zip(VARIANTS, outcomes, strict=True):
        loss, accuracy = (float(results[f"masked_lm_{name}"]) for name in ("loss", "accuracy"))
        print(f"| {attention} | `{positions}` | {loss:.2f} | {accuracy:.1%} |")


if __name__ == "__main__":
    main()
