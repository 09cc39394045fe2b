"""Small training runs, and what they leave on disk."""

import json

import numpy as np
from helpers import EXPECTED, MICRO

import modeling
import tokenization
from bertlib.data import tfrecords
from bertlib.frameworks import keras, tf

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
RECORDS = EXPECTED / "pretraining.tfrecord"


def write_config(folder, **changes):
    """The micro model's config with some changes."""
    config = json.loads((MICRO / "bert_config.json").read_text()) | changes
    folder.mkdir(exist_ok=True)
    path = folder / "changed_config.json"
    path.write_text(json.dumps(config))
    return path


def pretraining_flags(folder, config=None, **flags):
    """Flags that train a two-layer model from scratch, which is quick to trace."""
    return {
        "input_file": RECORDS,
        "bert_config_file": write_config(folder, **{"num_hidden_layers": 2, **(config or {})}),
        "vocab_file": MICRO / "vocab.txt",
        "output_dir": folder / "out",
        "max_seq_length": 48,
        "max_predictions_per_seq": 7,
        "train_batch_size": 8,
        "num_train_steps": 6,
        "num_warmup_steps": 1,
        "learning_rate": 1e-3,
        "do_train": True,
    } | flags


def mrpc_flags(folder, **flags):
    return {
        "task_name": "MRPC",
        "data_dir": MICRO / "MRPC",
        "init_checkpoint": MICRO,
        "output_dir": folder / "out",
        "max_seq_length": 48,
        "train_batch_size": 8,
        "num_train_epochs": 1,
        "learning_rate": 1e-3,
    } | flags


def write_records(path, features, compress=False):
    tfrecords.write(path, tfrecords.encode_examples(features), compress)
    return path


def tensors(prefix):
    """A checkpoint's content, read by TensorFlow itself. A folder means its latest."""
    reader = tf.train.load_checkpoint(str(prefix))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def assert_same_tensors(first, second, tolerance=1e-6):
    first, second = tensors(first), tensors(second)
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=tolerance, rtol=0, err_msg=name)


def log_of(folder, name="train_log.jsonl"):
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]


def results_of(path):
    path = path / "eval_results.txt" if path.is_dir() else path
    pairs = (line.split(" = ") for line in path.read_text().splitlines())
    return {key: float(value) for key, value in pairs}


def saved_steps(folder):
    return sorted(int(path.stem.rpartition("-")[2]) for path in folder.glob("model.ckpt-*.index"))


def save_small_encoder(folder, layers=2, **keys):
    """Without dropout, and with weights large enough to learn from in a few steps."""
    keras.utils.set_random_seed(0)
    config = modeling.BertConfig(198, 16, layers, 2, 24, initializer_range=0.2).to_dict()
    tokenizer = tokenization.FullTokenizer(MICRO / "vocab.txt")
    modeling.BertModel(config | NO_DROPOUT | keys).save_pretrained(folder, tokenizer)
    return folder


def save_with_unused_words(folder, **keys):
    """An encoder of three layers, whose vocabulary has 1,200 words that no test's text has."""
    words = (MICRO / "vocab.txt").read_text("utf-8").splitlines()
    words += [f"rare{number}" for number in range(1200)]
    (folder / "vocab.txt").write_text("\n".join(words), "utf-8")
    keras.utils.set_random_seed(0)
    config = modeling.BertConfig(len(words), 8, 3, 2, 12, initializer_range=0.2).to_dict()
    tokenizer = tokenization.FullTokenizer(folder / "vocab.txt")
    modeling.BertModel(config | keys).save_pretrained(folder / "model", tokenizer)
    return folder / "model"
