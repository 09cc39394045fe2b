"""Measures how far the answer's probability falls without the heaviest words, and random ones.

python -m benchmarks.explanations SST-2/dev.tsv [--model MODEL] [--sentences 100] [--engine ENGINE]
"""

import argparse
import random
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

from bertlib.inference.text_input import Result
from run_inference import Predictor

COUNTS = (1, 3)  # of the words that are removed
DRAWS = 3  # of random words, for each sentence


def without(text: str, words: Sequence[Result]) -> str:
    for word in sorted(words, key=lambda word: -word["start"]):
        text = text[: word["start"]] + " " + text[word["end"] :]
    return text


def report(name: str, predictor: Predictor, texts: list[str], answers: list[Result]) -> None:
    """Prints what has become of each text's earlier answer."""
    pairs = list(zip(answers, predictor.classify(texts), strict=True))
    probability = statistics.mean(new["probabilities"][old["label"]] for old, new in pairs)
    changed = statistics.mean(new["label"] != old["label"] for old, new in pairs)
    print(f"{name:<12} mean probability {probability:.3f}, answers changed {changed:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dev_file", type=Path, help="a header, then a text in each first column")
    parser.add_argument(
        "--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    parser.add_argument("--sentences", type=int, default=100)
    parser.add_argument("--engine", default="tensorflow")
    arguments = parser.parse_args()

    lines = arguments.dev_file.read_text("utf-8").splitlines()[1 : arguments.sentences + 1]
    texts = [line.split("\t")[0] for line in lines]
    predictor = Predictor(arguments.model, engine=arguments.engine)
    predictor.classify(texts[0])
    start = time.process_time()
    answers = predictor.classify(texts, explain=True)
    print(f"Explained {len(texts)} texts in {time.process_time() - start:.0f} s of CPU time.")

    report("whole", predictor, texts, answers)
    generator = random.Random(0)
    for count in COUNTS:
        heaviest, drawn = [], []
        for text, answer in zip(texts, answers, strict=True):
            words = sorted(answer["explanation"], key=lambda word: -word["weight"])
            heaviest.append(without(text, words[:count]))
            for _ in range(DRAWS):
                drawn.append(without(text, generator.sample(words, min(count, len(words)))))
        report(f"{count} heaviest", predictor, heaviest, answers)
        report(f"{count} random", predictor, drawn, [a for a in answers for _ in range(DRAWS)])


if __name__ == "__main__":
    main()
