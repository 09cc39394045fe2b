"""Small models of every kind, and their exports."""

import json

import numpy as np
from helpers import MICRO, run

import export_model
import modeling
import tokenization
from bertlib.models import loading

IDS = {
    "input_ids": np.array([[2, 120, 156, 3, 137, 3], [2, 180, 3, 0, 0, 0]], np.int32),
    "input_mask": np.array([[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]], np.int32),
    "segment_ids": np.array([[0, 0, 0, 0, 1, 1], [0, 0, 0, 0, 0, 0]], np.int32),
}
# For each kind of model: its head, its constructor's arguments, and changes to its config.
KINDS = {
    "encoder": ("encoder", {}, {"hidden_act": "relu", "hidden_dropout_prob": None}),
    "classification": ("classifier", {"labels": [f"é{n}" for n in range(11, 0, -1)]}, {}),
    "multi_label": ("classifier", {"labels": ["b", "a"], "problem_type": "multi_label"}, {}),
    "regression": ("classifier", {"problem_type": "regression"}, {"layer_norm_eps": 0.01}),
    "tagging": ("tagging", {"labels": ["O", "B-x", "I-x"]}, {"exact_gelu": True}),
    "squad": ("squad", {}, {}),
    "pretraining": ("pretraining", {}, {"exact_gelu": True}),
}


def saved(folder, kind, options=None, **changes):
    """A two-layer model with seeded weights, which is also written to `folder`."""
    head, arguments, own_changes = KINDS[kind]
    config = modeling.BertConfig.from_json_file(MICRO / "bert_config.json").to_dict()
    config |= {"num_hidden_layers": 2} | own_changes | changes
    model = loading.head_class(head)(config, **arguments | (options or {}))
    rng = np.random.RandomState(0)
    for weight in model.weights:
        weight.assign(rng.normal(weight.name == "gamma", 0.3, weight.shape))
    model.save_pretrained(folder, tokenization.FullTokenizer(MICRO / "vocab.txt"))
    return model


def edit_json(path, **changes):
    """Replaces keys in a JSON file, which is made if it is missing."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def add_sentence_settings(folder, steps=("Transformer", "Pooling", "Normalize"), **general):
    """As sentence-transformers stores them: the largest of each feature, over 9 tokens."""
    modules = [
        {"path": f"{index}_{step}" if index else "", "type": f"sentence_transformers.models.{step}"}
        for index, step in enumerate(steps)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    edit_json(folder / "1_Pooling/config.json", pooling_mode_max_tokens=True)
    edit_json(folder / "sentence_bert_config.json", max_seq_length=9)
    edit_json(folder / "config_sentence_transformers.json", **general)
    return folder


def export(source, format, folder, **flags):
    run(export_model, init_checkpoint=source, format=format, output_dir=folder, **flags)
    return folder


def raw_outputs(model, inputs=IDS):
    """A model's logits or vectors, under the names that exports give them."""
    result = model(inputs)
    if not isinstance(result, dict):
        return {"logits": result.numpy()}
    inner = ("embedding_output", "all_encoder_layers")
    return {name: values.numpy() for name, values in result.items() if name not in inner}


def assert_close(actual, expected):
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=2e-5, rtol=0, err_msg=name)
