"""The commands behind the fixtures in eacb7ad/, and what is asked of each fixture.

All paths are relative to the unpacked files.tar.xz. The commands spell out every flag that
decides the weights, so that a later change of a default does not touch them.
"""

from pathlib import Path

import numpy as np
from helpers import run

import run_classifier
import run_embedder
import run_pretraining
import run_squad
import run_tagger
import run_translation
from run_inference import Predictor
from run_search import SearchIndex

FOLDER = Path(__file__).parent / "eacb7ad"

# Adam can magnify rounding in proportion to the rate, so the rate is low.
_TRAINING = {
    "do_train": True,
    "optimizer": "bert_adam",
    "learning_rate": 2e-4,
    "num_train_steps": 4,
    "num_warmup_steps": 1,
    "train_batch_size": 6,
    "max_seq_length": 32,
    "random_seed": 7,
}
_TUNING = _TRAINING | {"init_checkpoint": "bert"}
_TABLE = _TUNING | {"recipe": "bert", "long_texts": "truncate", "frequency_bias": False}
_MOODS = _TABLE | {"train_file": "data/moods.csv", "eval_file": "data/moods_dev.csv"}
_TAGS = _TUNING | {"recipe": "bert", "train_file": "data/tags.conll"}
_PRETRAINING = _TRAINING | {"vocab_file": "data/vocab.txt", "max_predictions_per_seq": 5}
_RECORDS = _PRETRAINING | {"input_file": "data/records.tfrecord"}
_TEXT = _PRETRAINING | {"input_text": "data/corpus.txt"}

# For each name: a script and its flags. The weights that each gave are in weights.npz.
RUNS = {
    "mrpc": (run_classifier, _TUNING | {"task_name": "MRPC", "data_dir": "data/MRPC"}),
    "multi_label": (
        run_classifier,
        _TABLE
        | {"train_file": "data/topics.csv", "eval_file": "data/topics.csv"}
        | {"problem_type": "multi_label", "frequency_bias": True, "optimizer": "adamw"},
    ),
    "smoothed": (
        run_classifier,
        _MOODS
        | {"label_smoothing": 0.1, "class_weights": "balanced", "init_checkpoint": "electra"},
    ),
    "student": (
        run_classifier,
        _MOODS
        | {"teacher": "stored/temperature", "unlabelled_file": "data/documents.txt"}
        | {"teacher_weight": 0.7, "teacher_temperature": 3},
    ),
    "windows": (
        run_classifier,
        _MOODS | {"long_texts": "windows", "max_seq_length": 10, "max_windows": 4},
    ),
    "few_shot": (run_classifier, _MOODS | {"few_shot": True, "optimizer": "adamw"}),
    "squad": (
        run_squad,
        _TUNING
        | {"train_file": "data/squad.json", "version_2_with_negative": True}
        | {"max_query_length": 8, "doc_stride": 16, "learning_rate": 5e-5},
    ),
    "tagger": (run_tagger, _TAGS | {"layerwise_lr_decay": 0.8}),
    "crf": (run_tagger, _TAGS | {"crf": True}),
    "embedder": (
        run_embedder,
        _TUNING
        | {"train_file": "data/pairs.csv", "pooling": "mean"}
        | {"optimizer": None}  # this script has no such flag
        | {"query_prompt": "help: ", "document_prompt": "map: "},
    ),
    "pretraining": (run_pretraining, _RECORDS | {"bert_config_file": "data/bert.json"}),
    "fast": (
        run_pretraining,
        _TEXT | {"bert_config_file": "data/modernbert.json", "recipe": "fast", "optimizer": "muon"},
    ),
    "electra": (
        run_pretraining,
        _TEXT
        | {"bert_config_file": "data/bert.json", "objective": "electra", "generator_fraction": 0.5},
    ),
    "causal": (
        run_pretraining,
        _RECORDS | {"bert_config_file": "data/causal.json", "objective": "causal_lm"},
    ),
    "translation": (
        run_translation,
        _TRAINING
        | {"train_source_file": "data/source.txt", "train_target_file": "data/target.txt"}
        | {"vocab_file": "data/vocab.txt", "hidden_size": 12, "intermediate_size": 20}
        | {"num_attention_heads": 3, "num_hidden_layers": 2, "num_decoder_layers": 2},
    ),
}

# Runs that were stopped after step 2, in unfinished/. Their last weights are in weights.npz too.
UNFINISHED = {
    "scores": (
        run_classifier,
        _TABLE
        | {"train_file": "data/scores.csv", "problem_type": "regression", "eval_fraction": 0.25}
        | {"eval_steps": 2, "do_eval": True, "recipe": None},  # which follows the folder
    ),
    "fast": RUNS["fast"],
}

# Finished runs, in stored/. Some train for longer, so that there is something to calibrate.
_LEARNING = {"optimizer": "adamw", "learning_rate": 3e-3, "num_train_steps": 200, "do_eval": True}
_SPLIT = _TABLE | {"eval_fraction": 0.25, "do_eval": True}
STORED = {
    "temperature": (run_classifier, _MOODS | _LEARNING | {"calibrate": True}),
    "thresholds": (run_classifier, RUNS["multi_label"][1] | _LEARNING | {"calibrate": True}),
    "split": (run_classifier, _SPLIT | {"train_file": "data/repeats.csv"}),
    "regression": (
        run_classifier,
        _SPLIT | {"train_file": "data/scores.csv", "problem_type": "regression"},
    ),
    "windows": (run_classifier, RUNS["windows"][1] | _LEARNING),
    "crf": (run_tagger, RUNS["crf"][1] | _LEARNING | {"num_train_steps": 40, "do_eval": False}),
    "embedder": RUNS["embedder"],
}

# For each folder in exports/: the stored run that it came from, and its format.
EXPORTS = {
    "onnx_thresholds": ("thresholds", "onnx"),
    "onnx_crf": ("crf", "onnx"),
    "huggingface_temperature": ("temperature", "huggingface"),
    "huggingface_embedder": ("embedder", "huggingface"),
}

SEARCHES = {
    "exact": {},
    "hybrid": {"hybrid": True},
    "approximate": {"approximate": True, "probes": 1},
}

TEXTS = [
    "the blue boat near the river",
    "an old lantern behind the station",
    "our quiet kettle in the garden and the worn coat on the door of the old harbour",
]
IDS = {
    "input_ids": np.array([[4, 120, 156, 131, 5, 137, 170, 144, 5], [4, 180, 150, 5] + [0] * 5]),
    "input_mask": np.array([[1] * 9, [1] * 4 + [0] * 5]),
    "segment_ids": np.array([[0] * 5 + [1] * 4, [0] * 9]),
}


def train(command, output_dir, **changes):
    script, flags = command
    run(script, **flags | changes, output_dir=output_dir)


def weights_of(folder):
    """The latest checkpoint's weights by name, without the optimizer's state."""
    import tensorflow as tf  # after the scripts, which choose its settings

    reader = tf.train.load_checkpoint(str(folder))
    return {
        name: reader.get_tensor(name)
        for name in sorted(reader.get_variable_to_shape_map())
        if name != "global_step" and not name.endswith(("/adam_m", "/adam_v"))
    }


def scores_of(folder):
    lines = Path(folder, "eval_results.txt").read_text().splitlines()
    return {key: float(value) for key, value in (line.split(" = ") for line in lines)}


def predictions(folder):
    predictor = Predictor(folder)
    if predictor.task == "embed":
        return predictor.embed(TEXTS) + predictor.embed(TEXTS, prompt_name="query")
    return getattr(predictor, predictor.task)(TEXTS)


def search(way):
    return SearchIndex("index", **SEARCHES[way]).search(TEXTS, top_k=4)


def keras_outputs(path):
    """The first values of each output of a .keras file's model, leaving out the padding."""
    import keras

    outputs = keras.saving.load_model(path)(keras.tree.map_structure(np.int32, IDS))
    return [
        (values.numpy()[IDS["input_mask"] == 1] if values.ndim == 3 else values.numpy())[:, :3]
        .astype(float)
        .round(7)
        .tolist()
        for values in keras.tree.flatten(outputs)
    ]
