"""Made eacb7ad/. It is kept to show how: never run it with the code of a later commit.

PYTHONPATH=CHECKOUT_OF_EACB7AD:tests python tests/releases/make_eacb7ad.py EMPTY_FOLDER
"""

import contextlib
import itertools
import json
import os
import pkgutil
import random
import shutil
import signal
import sys
import tarfile
from pathlib import Path
from unittest import mock

import eacb7ad_commands as commands
import keras
import numpy as np
from helpers import MICRO, run
from released_runs import V1

import create_pretraining_data
import export_model
import modeling
import optimization
import run_classifier
import run_embedder
import run_pretraining
import run_squad
import run_tagger
import tokenization
from run_search import SearchIndex

SIZES = {
    "vocab_size": 198,
    "hidden_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "intermediate_size": 20,
    "max_position_embeddings": 40,
    "initializer_range": 0.2,
}
BERT = SIZES | {"type_vocab_size": 2}
CONFIGS = {
    "bert": BERT,
    "causal": BERT | {"is_decoder": True},
    "relative": BERT | {"position_embedding_type": "relative"},
    "rotary": BERT | {"position_embedding_type": "rotary"},
    "sinusoidal": BERT | {"position_embedding_type": "sinusoidal"},
    "roberta": SIZES | {"model_type": "roberta", "type_vocab_size": 1},
    "electra": BERT | {"model_type": "electra", "embedding_size": 10},
    "mpnet": SIZES | {"model_type": "mpnet"},
    "distilbert": {"model_type": "distilbert", "vocab_size": 198, "max_position_embeddings": 40}
    | {"dim": 12, "n_layers": 2, "n_heads": 3, "hidden_dim": 20},
    "modernbert": SIZES
    | {"model_type": "modernbert", "global_attn_every_n_layers": 2, "local_attention": 6}
    | {"embedding_dropout": 0.1, "attention_dropout": 0.1, "mlp_dropout": 0.1}
    | {"classifier_pooling": "mean"},
}
MOODS = {"blue": "glad", "quiet": "glad", "old": "sad", "worn": "sad", "seven": "calm"}
THINGS = ["boat", "kettle", "lantern", "coat", "door", "basket"]
PLACES = ["river", "station", "harbour", "garden"]


def write(name, lines):
    Path("data", name).write_text("".join(f"{line}\n" for line in lines))


def write_data():
    shutil.copytree(MICRO / "MRPC", "data/MRPC")
    for name in ("vocab.txt", "corpus.txt", "squad.json"):
        shutil.copy(V1 / "data" / name, "data")
    for name, config in CONFIGS.items():
        write(f"{name}.json", [json.dumps(config)])

    draw = random.Random(0)
    phrases = list(itertools.product(MOODS, THINGS, PLACES))
    draw.shuffle(phrases)
    texts, moods, topics, pairs, tags = [], [], [], [], []
    for kind, thing, place in phrases:
        text = f"the {kind} {thing} near the {place}" + " during the storm" * draw.randrange(4)
        texts.append(text)
        moods.append(f"{text},{MOODS[kind] if draw.random() < 0.8 else 'calm'}")
        topics.append(f"{text},{MOODS[kind]}" + (";wet" if place in ("river", "harbour") else ""))
        pairs.append(f"{kind} {thing} at {place},{text}")
        tags.append(f"the O\n{kind} B-THING\n{thing}s I-THING\nnear O\n{place} B-PLACE\n")
    repeats = [f"{text},{draw.choice(['glad', 'sad'])}" for text in texts[:16]] * 3
    scores = [f"{text},{draw.uniform(0, 100):.1f}" for text in texts[:16]] * 3

    write("documents.txt", texts)
    write("moods.csv", ["text,label", *moods[:60]])
    write("moods_dev.csv", ["text,label", *moods[60:]])
    write("topics.csv", ["text,labels", *topics])
    write("repeats.csv", ["text,label", *repeats])
    write("scores.csv", ["text,score", *scores])
    write("pairs.csv", ["query,document", *pairs[:30]])
    write("tags.conll", tags[:30])
    write("source.txt", texts[:30])
    write("target.txt", [" ".join(phrase) for phrase in phrases[:30]])
    run(
        create_pretraining_data,
        input_file="data/corpus.txt",
        vocab_file="data/vocab.txt",
        output_file="data/records.tfrecord",
        dupe_factor=2,
        max_seq_length=32,
        max_predictions_per_seq=5,
    )


def random_model(model_class, config_name, *arguments):
    """Biases and norms get values of their own too, so that no two weights can be swapped."""
    model = model_class(modeling.BertConfig.from_json_file(f"data/{config_name}.json"), *arguments)
    model(commands.IDS)
    for weight in model.trainable_weights:
        weight.assign_add(np.random.normal(0, 0.1, weight.shape))
    return model


def write_models():
    keras.utils.set_random_seed(0)
    tokenizer = tokenization.FullTokenizer("data/vocab.txt")
    for name in ("bert", "electra"):
        random_model(modeling.BertModel, name).save_pretrained(name, tokenizer)

    models = {name: random_model(run_classifier.BertClassifier, name, 5) for name in CONFIGS}
    models["bert_tagger"] = random_model(run_tagger.BertTagger, "bert", 5)
    models["bert_embedder"] = random_model(run_embedder.BertEmbedder, "bert")
    models["modernbert_squad"] = random_model(run_squad.BertQuestionAnswerer, "modernbert")
    models["bert_pretrainer"] = random_model(run_pretraining.BertPretrainer, "bert")
    models["mpnet_encoder"] = random_model(modeling.BertModel, "mpnet")

    inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in commands.IDS}
    pooled = random_model(modeling.BertModel, "bert")(inputs)["pooled_output"]
    models["compiled"] = keras.Model(inputs, keras.layers.Dense(5)(pooled))
    models["compiled"].compile(optimization.create_optimizer(1e-3, 10, 1), "mse")
    models["compiled"].fit(commands.IDS, np.ones((2, 5)), epochs=2, verbose=0)

    os.mkdir("keras")
    for name, model in models.items():
        model.save(f"keras/{name}.keras")


def train_two_steps(command, output_dir):
    """Sends the run SIGTERM during its second step."""
    step_class = pkgutil.resolve_name("bertlib.training.steps:TrainStep")
    take_step = step_class.__call__

    def take_step_and_signal(self, batch, step, *arguments):
        if step == 1:
            signal.raise_signal(signal.SIGTERM)
        return take_step(self, batch, step, *arguments)

    with (
        mock.patch.object(step_class, "__call__", take_step_and_signal),
        contextlib.suppress(SystemExit),
    ):
        commands.train(command, output_dir)


def write_stored_work():
    for name, command in commands.STORED.items():
        commands.train(command, f"stored/{name}")
    for name, command in commands.UNFINISHED.items():
        train_two_steps(command, f"unfinished/{name}")
    for name, (source, format) in commands.EXPORTS.items():
        flags = {"init_checkpoint": f"stored/{source}", "output_dir": f"exports/{name}"}
        run(export_model, format=format, **flags)

    SearchIndex("index", "stored/embedder", "data/documents.txt", hybrid=True, approximate=True)
    # An index names its model by an absolute path. This is the one edit to what was written.
    manifest = Path("index/search_index.json")
    manifest.write_text(manifest.read_text().replace(f"{Path.cwd()}/", ""))


def record_answers():
    models = [*Path("stored").iterdir(), *Path("exports").iterdir()]
    scored = [path.parent for path in Path("stored").glob("*/eval_results.txt")]
    answers = {
        "predictions": {str(path): commands.predictions(path) for path in models},
        "scores": {path.name: commands.scores_of(path) for path in scored},
        "searches": {way: commands.search(way) for way in commands.SEARCHES},
        "keras": {path.name: commands.keras_outputs(path) for path in Path("keras").iterdir()},
    }
    (commands.FOLDER / "expected.json").write_text(json.dumps(answers, sort_keys=True) + "\n")


def record_weights():
    """Each run's weights are joined into one vector, which takes the least room."""
    vectors, shapes = {}, {}
    for name, command in (commands.RUNS | commands.UNFINISHED).items():
        commands.train(command, f"runs/{name}")
        weights = commands.weights_of(f"runs/{name}")
        vectors[name] = np.concatenate([values.ravel() for values in weights.values()])
        shapes[name] = {key: values.shape for key, values in weights.items()}
    np.savez_compressed(commands.FOLDER / "weights.npz", shapes=json.dumps(shapes), **vectors)


def pack():
    def without_extras(member):
        name = Path(member.name).name
        if name in ("eval", "report.html") or name.startswith("events.") or "tf_record" in name:
            return None
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(commands.FOLDER / "files.tar.xz", "w:xz") as archive:
        for name in sorted(set(os.listdir()) - {"runs"}):
            archive.add(name, filter=without_extras)


if __name__ == "__main__":
    print("The code is that of", Path(modeling.__file__).parent)
    commands.FOLDER.mkdir()
    os.chdir(sys.argv[1])
    write_data()
    write_models()
    write_stored_work()
    record_answers()
    record_weights()
    pack()
