"""Times eight short runs on RTE as one sweep and as eight commands, and compares their results.

  python -m benchmarks.glue_sweep GLUE_DIR MODEL [EPOCHS]

Both sides train and evaluate, and neither predicts the test set. Every run's losses and scores
must be equal on both sides, and so must the checkpoint that the sweep keeps.
"""

import filecmp
import glob
import itertools
import os
import subprocess
import sys
import tempfile
import time

ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
RATES = ("0.0001", "0.0003")
BATCH_SIZES = ("16", "32")
SEEDS = ("1", "2")


def timed(script: str, **flags: object) -> float:
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    command = [sys.executable, os.path.join(ROOT, script), *arguments]
    start = time.perf_counter()
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    return time.perf_counter() - start


def compare(swept: str, alone: str) -> int:
    """Ends the program if two runs differ. Gives the number of checkpoints that were compared."""
    checkpoints = glob.glob("model.ckpt-*.data-*", root_dir=swept)
    for name in ("train_log.jsonl", "eval_results.txt", "eval_predictions.tsv", *checkpoints):
        if not filecmp.cmp(os.path.join(swept, name), os.path.join(alone, name), shallow=False):
            sys.exit(f"{os.path.basename(swept)}: {name} differs from that of its own command.")
    return len(checkpoints)


def main(data_dir: str, model: str, epochs: str = "0.25") -> None:
    with tempfile.TemporaryDirectory() as folder:
        sweep_seconds = timed(
            "run_glue.py",
            data_dir=data_dir,
            init_checkpoint=model,
            output_dir=folder,
            tasks="rte",
            learning_rates=",".join(RATES),
            batch_sizes=",".join(BATCH_SIZES),
            seeds=",".join(SEEDS),
            epochs=epochs,
            do_predict=False,
        )
        print(f"One sweep: {sweep_seconds:.1f} s", flush=True)
        command_seconds = 0.0
        checkpoints = 0
        for rate, batch_size, seed in itertools.product(RATES, BATCH_SIZES, SEEDS):
            name = f"lr{rate}_batch{batch_size}_epochs{float(epochs):g}_seed{seed}"
            command_seconds += timed(
                "run_classifier.py",
                task_name="rte",
                data_dir=os.path.join(data_dir, "RTE"),
                init_checkpoint=model,
                output_dir=os.path.join(folder, name),
                learning_rate=rate,
                train_batch_size=batch_size,
                random_seed=seed,
                num_train_epochs=epochs,
                do_train=True,
                do_eval=True,
            )
            checkpoints += compare(os.path.join(folder, "RTE", name), os.path.join(folder, name))
    ratio = command_seconds / sweep_seconds
    print(f"Eight commands: {command_seconds:.1f} s, or {ratio:.2f} times as long")
    print(f"Equal: all runs' losses, scores and dev predictions, and {checkpoints} checkpoint(s).")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
