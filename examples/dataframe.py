"""Fine-tunes a classifier on a pandas DataFrame, and uses it.

python examples/dataframe.py [MODEL [OUTPUT_DIR]]
"""

import pathlib
import sys

import pandas as pd

import run_classifier
from run_inference import Predictor


def main(model: str | None = None, output_dir: str = "moods") -> None:
    folder = pathlib.Path(__file__).parent / "reviews"
    train, dev = (pd.read_csv(folder / name, sep="\t") for name in ("train.tsv", "dev.tsv"))
    metrics = run_classifier.fine_tune(model, output_dir, train=train, eval=dev)
    print(f"Accuracy: {metrics['eval_accuracy']:.2f}")

    dev["predicted"] = [result["label"] for result in Predictor(output_dir).classify(dev["text"])]
    print(dev.head())


if __name__ == "__main__":
    main(*sys.argv[1:])
