"""Test scores of the first command, with no flag but the files, beside two baselines.

python -m benchmarks.own_data DATA_DIR OUT_DIR [--tables trec ...] [--seeds 1 2] [--contenders ...]

`tfidf` is a linear model on words and characters. `frozen` is one on the mean vectors of the
recipe's encoder. Both choose their penalty on a fifth of the training rows, and need scikit-learn.
A run that OUT_DIR already holds is scored, and not repeated.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import train_test_split
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_union
from sklearn.preprocessing import MultiLabelBinarizer

from bertlib.training.recipe import ENGLISH_MODEL, MULTILINGUAL_MODEL
from run_inference import Predictor


class Table(NamedTuple):
    files: str  # with train or test in the braces
    label: str  # "labels" holds several, and "score" a number
    encoder: str = ENGLISH_MODEL
    shots: int | None = None  # rows of each class to train on, drawn by the seed


TABLES = {
    "banking77": Table("banking77/{}.csv", "category"),
    "nlupp": Table("tables/nlupp_banking/{}.csv.gz", "labels"),
    "trec": Table("tables/trec/{}.csv.gz", "label"),
    "emobank": Table("tables/emobank/{}.csv.gz", "score"),
    "jrte": Table("tables/jrte_ja/{}.csv.gz", "label", MULTILINGUAL_MODEL),
    "few": Table("banking77/{}.csv", "category", shots=8),
    "long": Table("long_documents/{}.csv", "label"),
}


def read(path: Path, table: Table) -> tuple[list[str], list[Any]]:
    rows = pd.read_csv(path, keep_default_na=False)
    labels = rows[table.label].tolist()
    if table.label == "labels":
        labels = [list(filter(None, cell.split(","))) for cell in labels]
    return rows["text"].tolist(), labels


def score(table: Table, actual: list[Any], predicted: list[Any]) -> float:
    """Pearson's r, micro F1 or accuracy."""
    if table.label == "score":
        return np.corrcoef(actual, predicted)[0, 1]
    if table.label == "labels":
        ticks = MultiLabelBinarizer().fit([*actual, *predicted]).transform
        return metrics.f1_score(ticks(actual), ticks(predicted), average="micro")
    return metrics.accuracy_score(actual, predicted)


def linear(table: Table, train: Any, labels: list[Any], test: Any) -> list[Any]:
    def predict(strength: float, rows: Any, own: list[Any], others: Any) -> list[Any]:
        if table.label == "score":
            return Ridge(1 / strength).fit(rows, own).predict(others)
        model = LogisticRegression(C=10 * strength, max_iter=300)
        if table.label != "labels":
            return model.fit(rows, own).predict(others)
        ticks = MultiLabelBinarizer().fit(own)
        several = OneVsRestClassifier(model).fit(rows, ticks.transform(own))
        return ticks.inverse_transform(several.predict(others))

    rows, dev, own, actual = train_test_split(train, labels, test_size=0.2, random_state=0)
    best = max((0.1, 1, 10), key=lambda each: score(table, actual, predict(each, rows, own, dev)))
    return predict(best, train, labels, test)


def baseline(contender: str, table: Table, train_file: Path, texts: list[str]) -> list[Any]:
    train, labels = read(train_file, table)
    if contender == "tfidf":
        words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
        letters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
        encode = make_union(words, letters).fit(train).transform
        return linear(table, encode(train), labels, encode(texts))
    embedded = Predictor(table.encoder).embed(train + texts, normalize=True)
    vectors = np.array([result["embedding"] for result in embedded])
    return linear(table, vectors[: len(train)], labels, vectors[len(train) :])


def automatic(train_file: Path, folder: Path, seed: int, texts: list[str]) -> list[Any]:
    if not (folder / "bert_record.json").exists():
        flags = [f"--train_file={train_file}", f"--output_dir={folder}", f"--random_seed={seed}"]
        start = time.monotonic()
        subprocess.run([sys.executable, "-m", "run_classifier", "--do_train", *flags], check=True)
        print(f"{folder.name} took {(time.monotonic() - start) / 60:.1f} minutes.")
    results = Predictor(folder).classify(texts)
    key = next(key for key in ("label", "labels", "score") if key in results[0])
    return [result[key] for result in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    contenders = ["tfidf", "frozen", "auto"]
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=contenders)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    for name in options.tables:
        table = TABLES[name]
        texts, actual = read(options.data / table.files.format("test"), table)
        for seed in options.seeds:
            train_file = options.data / table.files.format("train")
            if table.shots:
                rows = pd.read_csv(train_file).sample(frac=1, random_state=seed)
                train_file = options.out / f"{name}-{seed}.csv"
                rows.groupby(table.label).head(table.shots).to_csv(train_file, index=False)
            for contender in options.contenders:
                if contender == "auto":
                    predicted = automatic(train_file, options.out / f"{name}-{seed}", seed, texts)
                elif table.shots or seed == options.seeds[0]:  # they draw nothing
                    predicted = baseline(contender, table, train_file, texts)
                else:
                    continue
                print(f"{name}, {contender}, seed {seed}: {score(table, actual, predicted):.4f}")
                sys.stdout.flush()


if __name__ == "__main__":
    main()
