"""The port's side of compare.py: the scripts themselves, with a clock on their steps."""

import asyncio
import importlib
import itertools
import json
import random
import subprocess
import sys
import time
from typing import Any

from benchmarks import server_load
from benchmarks.measuring import (
    Job,
    StepClock,
    best_rate,
    job_data,
    median_seconds,
    peak_bytes,
    report,
    run_job,
    seconds,
    time_tokenizer,
)

PREDICTED_PAIRS, EMBEDDED_SENTENCES = 128, 1024
ONE_TEXT = "I went to the bank on Monday to deposit some money before it closed"  # 16 tokens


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


def _predictor(job: Job) -> Any:
    from run_inference import Predictor

    return Predictor(job["model"], engine=job["engine"], precision=job["precision"])


def predict(job: Job) -> None:
    predictor, pairs = _predictor(job), job_data(job)["pairs"]
    predictor.classify(pairs[:8])
    best_rate(job, len(pairs), lambda _: lambda: predictor.classify(pairs))


def embed(job: Job) -> None:
    predictor, texts = _predictor(job), job_data(job)["sentences"]
    predictor.embed(texts[:8])
    best_rate(job, len(texts), lambda _: lambda: predictor.embed(texts))


def latency(job: Job) -> None:
    predictor = _predictor(job)
    report(rate=1 / median_seconds(lambda: predictor.classify([ONE_TEXT])))


def first_answer(job: Job) -> None:
    import run_inference

    flags = (f"--{name}={job[name]}" for name in ("engine", "precision"))
    run_inference.main([f"--init_checkpoint={job['model']}", f"--text={ONE_TEXT}", *flags])
    report(rate=1 / (time.time() - job["launched"]))


def whole_command(job: Job) -> None:
    """Its `rate` is the seconds from its start to its end."""
    taken = seconds(lambda: subprocess.run([sys.executable, *job["arguments"]], check=True))
    report(rate=taken, megabytes=0)


def embed_at_once(job: Job) -> None:
    from run_inference import Predictor

    predictor = Predictor(server_load.MODEL)
    texts = job_data(job)["sentences"]
    best_rate(job, len(texts), lambda _: lambda: predictor.embed(texts))


def serve(job: Job) -> None:
    texts = job_data(job)["sentences"]
    command = sys.executable, "-m", "run_server", f"--init_checkpoint={server_load.MODEL}"
    with server_load.started(*command) as (port, _):
        asyncio.run(server_load.rate(port, texts, 2))
        rate = asyncio.run(server_load.rate(port, texts, 8))
    report(rate=rate, megabytes=0)


def many_texts(job: Job) -> None:
    """100,000 texts of 1 to 100 words, in calls of 1 to 200. It notes the peak after a tenth."""
    predictor, rng = _predictor(job), random.Random(0)
    words, done, early, start = " ".join(job_data(job)["sentences"]).split(), 0, 0, time.time()
    while done < 100_000:
        lengths = [rng.randint(1, 100) for _ in range(rng.randint(1, 200))]
        done += len(predictor.embed([" ".join(rng.choices(words, k=n)) for n in lengths]))
        early = early or (peak_bytes() if done > 10_000 else 0)
    report(rate=done / (time.time() - start), growth=(peak_bytes() - early) / 1e6)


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
    """GFLOP/s on the largest product of BERT-Base."""
    from bertlib.frameworks import tf

    dtype = job["precision"].removeprefix("mixed_")
    left, right = (tf.random.normal(shape, dtype=dtype) for shape in ([2048, 768], [768, 3072]))
    product = tf.function(lambda a, b: tf.matmul(a, b)[0, 0])
    report(rate=2 * 2048 * 768 * 3072 / median_seconds(lambda: product(left, right).numpy()) / 1e9)


def prepare(job: Job) -> None:
    """Writes the ids and the order of batches, so that the peers get the very same work."""
    import run_classifier
    import run_pretraining
    import tokenization
    from bertlib.models import finding
    from bertlib.training import data_order

    models, processor = job["models"], run_classifier.MrpcProcessor()

    def encoded(examples: list, model: str = models["base"]) -> list[dict[str, Any]]:
        tokenizer = tokenization.FullTokenizer.from_pretrained(model)
        rows = run_classifier.convert_examples_to_features(examples, ["0", "1"], 128, tokenizer)
        return [
            {
                "input_ids": row.input_ids[: sum(row.input_mask)],
                "token_type_ids": row.segment_ids[: sum(row.input_mask)],
                "label": row.label_id,
            }
            for row in rows
        ]

    examples = processor.get_train_examples(job["mrpc"])
    order = data_order.shuffled_rows(len(examples), 32, job["seed"], 0)

    test = processor.get_test_examples(job["mrpc"])
    classifier = run_classifier.BertClassifier.from_pretrained(models["base"], num_labels=2)
    classifier.save_pretrained(f"{job['folder']}/classifier", overwrite=True)
    pretraining = run_pretraining.pretraining_dataset(job["records"])
    content = {
        "train": {model: encoded(examples, model) for model in models.values()},
        "batches": [rows.tolist() for rows in itertools.islice(order, 400)],
        "predict": encoded(test[:PREDICTED_PAIRS]),
        "pairs": [(pair.text_a, pair.text_b) for pair in test[:PREDICTED_PAIRS]],
        "sentences": [pair.text_a for pair in test[:EMBEDDED_SENTENCES]],
        "one_text": encoded([run_classifier.InputExample(0, ONE_TEXT)])[0],
        "pretraining": [
            [int(row["input_mask"].sum()), int(row["masked_lm_weights"].sum())]
            for row in pretraining.take(5000).as_numpy_iterator()
        ],
        "configs": {size: finding.find_model(name).config() for size, name in models.items()},
    }
    with open(f"{job['folder']}/data.json", "w") as file:
        json.dump(content, file)
    report()


if __name__ == "__main__":
    run_job(globals())
