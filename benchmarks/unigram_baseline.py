"""What word counts alone score on the masked LM task, for a pre-trained model to beat.

python -m benchmarks.unigram_baseline TRAINING_RECORDS HELD_OUT_RECORDS VOCAB_FILE
"""

import argparse

import numpy as np

import run_pretraining
from bertlib.tokenizer import vocabulary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("training_records", "held_out_records", "vocab_file"):
        parser.add_argument(name)
    parser.add_argument("--max_seq_length", type=int, default=32)
    parser.add_argument("--max_predictions_per_seq", type=int, default=5)
    parser.add_argument("--held_out_count", type=int, default=800, help="as 100 batches of 8")
    options = parser.parse_args()

    def masked_ids(records: str, count: int) -> np.ndarray:
        lengths = options.max_seq_length, options.max_predictions_per_seq
        batches = run_pretraining.pretraining_dataset(records, *lengths).take(count).batch(4096)
        return np.concatenate([b["masked_lm_ids"][b["masked_lm_weights"] > 0] for b in batches])

    tokens = vocabulary.read_tokens(options.vocab_file)
    counts = 1 + np.bincount(masked_ids(options.training_records, -1), minlength=len(tokens))
    targets = masked_ids(options.held_out_records, options.held_out_count)
    print(f"Always {tokens[counts.argmax()]!r}: accuracy {np.mean(targets == counts.argmax()):.4f}")
    print(f"Token frequencies: loss {-np.log(counts[targets] / counts.sum()).mean():.4f}")


if __name__ == "__main__":
    main()
