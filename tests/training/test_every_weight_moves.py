"""Each script, objective and family trains all of its weights, and alike on one device and two."""

import importlib
import json
import subprocess
import sys

import numpy as np
import pytest
from export_helpers import add_sentence_settings, edit_json
from helpers import MICRO, ROOT, as_flags, unpack_into
from released_runs import V1
from safetensors.numpy import save_file
from training_helpers import RECORDS, assert_same_tensors, tensors

DATA = V1 / "data"
FAMILIES = ("albert", "deberta-v2", "distilbert", "electra", "modernbert", "mpnet", "roberta")
# The first step has the whole learning rate, and the second shows the moments at work.
STEPS = {"do_train": True, "train_batch_size": 4, "num_train_steps": 2, "num_warmup_steps": 0}
STEPS |= {"save_checkpoints_steps": 1, "learning_rate": 1e-3, "max_seq_length": 32}
TUNING = STEPS | {"init_checkpoint": MICRO, "weight_decay": 0}
MOODS = TUNING | {"recipe": "bert", "train_file": DATA / "moods.csv"}
TEXT = STEPS | {"input_text": DATA / "corpus.txt", "init_checkpoint": MICRO}
# Tracing takes the time, so each descendant shares a run with a script. The others are BERTs.
RUNS = {
    "distilbert": ("run_classifier", MOODS | {"optimizer": "adamw", "layerwise_lr_decay": 0.8}),
    "roberta": (
        "run_tagger",
        TUNING | {"recipe": "bert", "train_file": DATA / "tags.conll", "crf": True},
    ),
    "mpnet": (
        "run_squad",
        TUNING
        | {"train_file": DATA / "squad.json", "version_2_with_negative": True}
        | {"max_query_length": 8, "doc_stride": 16},
    ),
    "modernbert": ("run_embedder", MOODS),
    "albert": ("run_embedder", MOODS),  # with a Dense module
    "deberta-v2": ("run_classifier", MOODS),
    "electra": ("run_pretraining", TEXT | {"objective": "electra", "optimizer": "muon"}),
    "masked_lm": (
        "run_pretraining",
        STEPS
        | {"input_file": RECORDS, "init_checkpoint": MICRO}
        | {"max_seq_length": 48, "max_predictions_per_seq": 7},
    ),
    "causal_lm": (
        "run_pretraining",
        TEXT
        | {"objective": "causal_lm", "init_checkpoint": None, "vocab_file": MICRO / "vocab.txt"},
    ),
    "translation": (
        "run_translation",
        STEPS
        | {"train_source_file": DATA / "source.txt", "train_target_file": DATA / "target.txt"}
        | {"vocab_file": DATA / "vocab.txt", "hidden_size": 8, "intermediate_size": 12}
        | {"num_attention_heads": 2, "num_hidden_layers": 2, "num_decoder_layers": 3}
        | {"num_warmup_steps": 1},
    ),
}
# Each replica draws masks of its own, so the comparison needs a run without dropout.
ON_TWO_DEVICES = """
import importlib, json, sys
from bertlib.frameworks import tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})  # for speed
import modeling
from bertlib.training import used_rows
used_rows.LEAST_UNUSED = 1  # unlike in the run on one device
modeling.Mode.dropout = lambda self, values, rate, site: values
for script, flags in json.loads(sys.argv[1]):
    importlib.import_module(script).main(flags)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    for family in FAMILIES:
        unpack_into(folder / family, ROOT / f"tests/models/families/files/{family}.tar.xz")
        model = folder / family / "pretraining"
        vocab = (MICRO / "vocab.txt").read_text("utf-8")
        if family == "mpnet":
            vocab = vocab.replace("[PAD]", "<pad>").replace("[MASK]", "<mask>")
            vocab = vocab.replace("[CLS]", "<s>").replace("[SEP]", "</s>")
        (model / "vocab.txt").write_text(vocab, "utf-8")
        settings = {"tokenizer_class": "BertTokenizer", "do_lower_case": True}
        (model / "tokenizer_config.json").write_text(json.dumps(settings))
    model = folder / "albert" / "pretraining"
    add_sentence_settings(model, ("Transformer", "Pooling", "Dense"))
    edit_json(model / "2_Dense/config.json", in_features=8, out_features=5, bias=False)
    weight = np.random.RandomState(0).normal(0, 0.2, (5, 8)).astype("f4")
    save_file({"linear.weight": weight}, model / "2_Dense/model.safetensors")
    config = json.loads((MICRO / "bert_config.json").read_text())
    config |= {"is_decoder": True, "num_hidden_layers": 2}
    (folder / "causal.json").write_text(json.dumps(config))
    return folder


def command_line(folder, name, devices):
    script, flags = RUNS[name]
    flags = flags | {"output_dir": folder / devices / name}
    if name in FAMILIES:
        flags["init_checkpoint"] = folder / name / "pretraining"
    if name == "causal_lm":
        flags["bert_config_file"] = folder / "causal.json"
    return script, as_flags(**flags)


@pytest.fixture(scope="module")
def on_two_devices(folder, request):
    """One process trains for all of the tests that were chosen."""
    chosen = [item for item in request.session.items if item.path == request.path]
    names = [item.callspec.params["name"] for item in chosen]
    commands = json.dumps([command_line(folder, name, "two") for name in names])
    process = subprocess.run(
        [sys.executable, "-c", ON_TWO_DEVICES, commands], cwd=ROOT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("on 2 CPU device(s)") == len(names)
    return folder / "two"


@pytest.mark.parametrize("name", RUNS)
def test_two_devices_move_every_weight_as_one_does(folder, on_two_devices, monkeypatch, name):
    monkeypatch.setattr("modeling.Mode.dropout", lambda self, values, rate, site: values)
    script, flags = command_line(folder, name, "one")
    importlib.import_module(script).main(flags)
    assert_same_tensors(on_two_devices / name, folder / "one" / name, 1e-5)

    first, second = (tensors(on_two_devices / name / f"model.ckpt-{step}") for step in (1, 2))
    trained = [weight for weight in first if f"{weight}/adam_m" in first]
    assert {weight for weight in first if "/layer_" in weight and "/adam_" not in weight} <= {
        *trained
    }
    # A softmax ignores what is added to all of its logits, so these have no gradient.
    inert = ("key/bias", "cls/squad/output_bias")
    if script == "run_squad":
        inert += (max(weight for weight in trained if weight.endswith("output/LayerNorm/beta")),)
    for weight in trained:
        if not weight.endswith(inert):
            assert np.any(first[weight] != second[weight]), weight
            assert np.any(second[f"{weight}/adam_m"]), weight
