"""Times the tokenizer against tensorflow-text's FastBertTokenizer, from Python strings to ids.

python -m benchmarks.tokenizers_speed VOCAB_FILE TEXT_FILE [--cased]
"""

import argparse
import statistics
import time
from collections.abc import Callable

import tokenization
from bertlib import text_files, vocabulary

ROUNDS = 5
PEER_BATCH_SIZE = 2000  # lines; the peer is faster in batches than on a whole file
PLAIN_SHARE = 20  # the plain path is slow, so it gets every 20th line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vocab_file")
    parser.add_argument("text_file")
    parser.add_argument("--cased", action="store_true")
    arguments = parser.parse_args()

    from bertlib.frameworks import tf  # isort: skip

    import tensorflow_text

    lines = list(text_files.read_lines(arguments.text_file))
    ours = tokenization.FullTokenizer(arguments.vocab_file, not arguments.cased)
    peer = tensorflow_text.FastBertTokenizer(
        vocabulary.read_tokens(arguments.vocab_file),
        token_out_type=tf.int32,
        lower_case_nfd_strip_accents=not arguments.cased,
    )

    def run_peer(texts: list[str]) -> list[tf.RaggedTensor]:
        starts = range(0, len(texts), PEER_BATCH_SIZE)
        return [peer.tokenize(tf.constant(texts[at : at + PEER_BATCH_SIZE])) for at in starts]

    def run_peer_to_lists(texts: list[str]) -> object:
        return [row for batch in run_peer(texts) for row in batch.to_list()]

    def run_plain(texts: list[str]) -> object:
        return [ours.convert_tokens_to_ids(ours.tokenize(text)) for text in texts]

    contenders: dict[str, tuple[Callable[[list[str]], object], list[str]]] = {
        "FastBertTokenizer": (run_peer, lines),
        "encode_flat": (ours.encode_flat, lines),
        "the peer, to lists": (run_peer_to_lists, lines),
        "encode_batch": (ours.encode_batch, lines),
        "tokenize": (run_plain, lines[::PLAIN_SHARE]),
    }
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + ROUNDS):
        for name, (run, texts) in contenders.items():
            megabytes = sum(len(text.encode()) for text in texts) / 1e6
            start = time.process_time()
            run(texts)
            rates[name].append(megabytes / (time.process_time() - start))

    print("MB per second of processor time")
    peer_rate = statistics.median(rates["FastBertTokenizer"][1:])
    for name, (first, *later) in rates.items():
        rate = statistics.median(later)
        print(f"{name:18} {rate:5.1f}  {rate / peer_rate:4.2f} x the peer  (first run {first:.1f})")


if __name__ == "__main__":
    main()
