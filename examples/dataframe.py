"""Fine-tunes a classifier on a pandas DataFrame, and uses it.

python examples/dataframe.py [MODEL [OUTPUT_DIR]]
"""

import pathlib
import sys

import pandas as pd

import run_classifier
from run_inference import Predictor


def main(model: str = "google/bert_uncased_L-2_H-128_A-2", output_dir: str = "moods") -> None:
    folder = pathlib.Path(__file__).parent / "reviews"
    train, dev = (pd.read_csv(folder / name, sep="\t") for name in ("train.tsv", "dev.tsv"))
    metrics = run_classifier.fine_tune(
        init_checkpoint=model,
        output_dir=output_dir,
        train=train,
        eval=dev,
        learning_rate=3e-4,
        num_train_epochs=30,
    )
    print(f"Accuracy: {metrics['eval_accuracy']:.2f}")

    dev["predicted"] = [result["label"] for result in Predictor(output_dir).classify(dev["text"])]
    print(dev.head())


if __name__ == "__main__":
    main(*sys.argv[1:])
