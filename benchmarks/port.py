"""The port's side of compare.py: the scripts themselves, with a clock on their steps."""

import importlib
import itertools
import json
import time
import types
from typing import Any

from benchmarks.measuring import Job, StepClock, report, run_job, time_tokenizer


def train(job: Job) -> None:
    script = importlib.import_module(job["script"])
    from bertlib.training import run_log

    clock, log = StepClock(job), run_log.RunLog
    open_log, add_step = log.__init__, log.add_step

    def timed(method: Any) -> Any:
        def wrapper(*arguments: Any) -> None:
            method(*arguments)
            clock.tick()

        return wrapper

    log.__init__, log.add_step = timed(open_log), timed(add_step)  # type: ignore[method-assign]
    script.main(job["flags"])
    raise SystemExit("The data ran out before the last timed step.")


def predict(job: Job) -> None:
    import run_classifier
    from bertlib.inference import batching

    outputs_in_order = batching.outputs_in_order

    def timed(forward: Any, rows: Any, **extras: Any) -> Any:
        ready, batch_size = time.time(), forward.rows_at(rows.max_length)
        first_rows: Any = types.SimpleNamespace(lengths=rows.lengths[:batch_size], batch=rows.batch)
        outputs_in_order(forward, first_rows, **extras)
        start = time.time()
        outputs_in_order(forward, rows, **extras)
        rate = len(rows) / (time.time() - start)
        report(
            rate=rate, start_up=ready - job["launched"], compiling=start - ready - batch_size / rate
        )

    batching.outputs_in_order = timed
    run_classifier.main(job["flags"])


def write_records(job: Job) -> None:
    import create_pretraining_data

    create_pretraining_data.main(job["flags"])
    report(rate=job["corpus_megabytes"] / (time.time() - job["launched"]))


def tokenize(job: Job) -> None:
    import tokenization

    time_tokenizer(job, getattr(tokenization.FullTokenizer(job["vocab"]), job["method"]))


def fast_bert_tokenizer(job: Job) -> None:
    from bertlib.frameworks import tf
    from bertlib.tokenizer import vocabulary

    peer = importlib.import_module("tensorflow_text").FastBertTokenizer(
        vocabulary.read_tokens(job["vocab"]),
        token_out_type=tf.int32,
        lower_case_nfd_strip_accents=True,
    )
    size = 2000  # lines; it is faster in batches than on a whole file

    def encode(lines: list[str]) -> object:
        return [peer.tokenize(tf.constant(lines[n : n + size])) for n in range(0, len(lines), size)]

    time_tokenizer(job, encode)


def matrix_rate(job: Job) -> None:
    """GFLOP/s on the largest product of BERT-Base, at the median of 40."""
    from bertlib.frameworks import tf

    left, right = tf.random.normal([2048, 768]), tf.random.normal([768, 3072])
    product, seconds = tf.function(lambda a, b: tf.matmul(a, b)[0, 0]), []
    for _ in range(41):
        start = time.perf_counter()
        product(left, right).numpy()
        seconds.append(time.perf_counter() - start)
    report(rate=2 * 2048 * 768 * 3072 / sorted(seconds)[20] / 1e9)


def prepare(job: Job) -> None:
    """Writes the ids and the order of batches, so that the peers get the very same work."""
    import run_classifier
    import run_pretraining
    import tokenization
    from bertlib.storage import model_finder
    from bertlib.training import data_order

    tokenizer = tokenization.FullTokenizer.from_pretrained(job["tiny"])
    processor = run_classifier.MrpcProcessor()

    def encoded(examples: list) -> list[dict[str, Any]]:
        rows = run_classifier.convert_examples_to_features(examples, ["0", "1"], 128, tokenizer)
        return [
            {
                "input_ids": row.input_ids[: sum(row.input_mask)],
                "token_type_ids": row.segment_ids[: sum(row.input_mask)],
                "label": row.label_id,
            }
            for row in rows
        ]

    train_rows = encoded(processor.get_train_examples(job["mrpc"]))
    order = data_order.shuffled_rows(len(train_rows), 32, job["seed"], 0)

    pretraining = run_pretraining.pretraining_dataset(job["records"])
    content = {
        "train": train_rows,
        "batches": [rows.tolist() for rows in itertools.islice(order, 400)],
        "predict": encoded(processor.get_test_examples(job["predict_dir"])),
        "pretraining": [
            [int(row["input_mask"].sum()), int(row["masked_lm_weights"].sum())]
            for row in pretraining.take(5000).as_numpy_iterator()
        ],
        "configs": {size: model_finder.find_model(job[size]).config() for size in ("tiny", "base")},
    }
    with open(job["data"], "w") as file:
        json.dump(content, file)
    report()


if __name__ == "__main__":
    kinds = train, predict, write_records, tokenize, fast_bert_tokenizer, matrix_rate, prepare
    run_job({kind.__name__: kind for kind in kinds})
