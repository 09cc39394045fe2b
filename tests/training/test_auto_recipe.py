"""--recipe=auto: what it chooses, what it leaves, and what it says."""

import contextlib
import csv
import io
import json
import random
import shutil

import numpy as np
import pytest
from helpers import MICRO, refusal, run
from scipy import special
from sklearn.linear_model import LogisticRegression, Ridge
from training_helpers import (
    assert_same_tensors,
    log_of,
    results_of,
    save_small_encoder,
    saved_steps,
    tensors,
)

import export_model
import modeling
import run_classifier
import run_tagger
from bertlib.errors import UserError
from bertlib.models import checkpoints, loading, mean_layer, sentence_settings
from bertlib.models.finding import find_model
from bertlib.training import linear_head, recipe
from run_inference import Predictor

FILLERS = ["the", "wooden", "boat", "baker", "repaired", "it", "map", "gate"]
TOPICS = ["door", "river", "storm"]
QUICK = {"weight_decay": 0.1, "learning_rate": 3e-3, "num_train_steps": 160}


def sentences(count, topics=TOPICS, seed=0):
    draw = random.Random(seed)
    for number in range(count):
        topic = topics[number % len(topics)]
        words = [*draw.choices(FILLERS, k=draw.randint(3, 7)), topic]
        yield " ".join(draw.sample(words, len(words))), topic


def write_table(path, rows):
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("message", "queue"), *rows])
    return path


def as_dicts(rows):
    return [{"text": text, "label": label} for text, label in rows]


def flags_of(folder):
    return json.loads((folder / "bert_record.json").read_text())["flags"]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A sentence encoder, which stands in for the hub's English one."""
    folder = save_small_encoder(tmp_path_factory.mktemp("encoder"), hidden_dropout_prob=0.02)
    sentence_settings.write(sentence_settings.SentenceSettings(), 16, str(folder))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recipe, "ENGLISH_MODEL", str(folder))
        yield folder


@pytest.fixture(scope="module")
def first(encoder, tmp_path_factory):
    """The first command's flags and messages, and its folder as it was halfway."""
    folder = tmp_path_factory.mktemp("first")
    table = write_table(folder / "tickets.csv", sentences(450))
    flags = {"train_file": table, "output_dir": folder / "model", "do_train": True}
    save = checkpoints.save

    def save_and_copy(path, step, *rest):
        save(path, step, *rest)
        if step in (0, 80):
            shutil.copytree(path, folder / ("halfway" if step else "begun"))

    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stderr(io.StringIO()) as said:
        patch.setattr(checkpoints, "save", save_and_copy)
        run(run_classifier, **flags, **QUICK)
    return flags, said.getvalue(), folder / "halfway"


def test_it_chooses_what_no_flag_gives_and_says_why(first, encoder):
    flags, said, _ = first
    chosen = flags_of(flags["output_dir"])
    assert chosen["recipe"] == "auto" and chosen["init_checkpoint"] == str(encoder)
    assert (chosen["optimizer"], chosen["long_texts"]) == ("adamw", "windows")
    assert chosen["learning_rate"] == 3e-3 and "--learning_rate" not in said
    for topic in "Model", "Columns", "Held out", "Length", "Updates":
        assert f"  {topic}:" in said.partition("The automatic recipe chose")[2]

    scores = [row["eval_accuracy"] for row in log_of(flags["output_dir"], "eval_log.jsonl")]
    results = results_of(flags["output_dir"])
    assert results["eval_accuracy"] == pytest.approx(max(scores)) and max(scores) > 0.9
    assert "temperature" in results
    ending = " ".join(said.split())
    assert (
        f"This model {max(scores):.4f} A linear head on the frozen model {scores[0]:.4f}" in ending
    )
    assert "Always 'door' 0.3" in ending and "learned nothing" not in said


def test_the_folder_holds_one_model_and_none_of_the_text(first):
    flags, _, _ = first
    folder = flags["output_dir"]
    assert saved_steps(folder) == [160] and not list(folder.glob("*.tf_record"))
    assert not any("adam" in name for name in tensors(folder))
    content = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert not any(text.encode() in content for text, _ in sentences(450))


def test_a_killed_run_ends_with_the_same_model(first, tmp_path):
    flags, _, halfway = first
    folder = shutil.copytree(halfway, tmp_path / "model")
    run(run_classifier, **flags | {"output_dir": folder})  # the folder has the other flags
    assert_same_tensors(folder, flags["output_dir"], 0)
    assert results_of(folder) == results_of(flags["output_dir"])


def test_a_finished_run_is_kept_and_other_settings_are_refused(first, encoder, capsys):
    flags, _, _ = first
    run(run_classifier, init_checkpoint=encoder, **flags, **QUICK)
    said = capsys.readouterr().err
    assert "Nothing was trained" in said and "A linear head on the frozen model" in said
    for change in {"num_train_steps": 99}, {"recipe": "bert"}, {"early_stopping_patience": 5}:
        assert "goes on as it began" in refusal(capsys, run_classifier, **flags, **change)
    other = {"output_dir": flags["output_dir"] / "other", "recipe": "bert", "train_minutes": 1}
    assert "belongs to --recipe=auto" in refusal(capsys, run_classifier, **flags | other)


def test_the_result_is_an_ordinary_bert(first, tmp_path):
    folder = first[0]["output_dir"]
    run(export_model, init_checkpoint=folder, format="huggingface", output_dir=tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["architectures"] == ["BertForSequenceClassification"]
    texts = [text for text, _ in sentences(6, seed=1)]
    ours, exported = (Predictor(model).classify(texts) for model in (folder, tmp_path))
    for own, other in zip(ours, exported, strict=True):
        assert own["probabilities"] == pytest.approx(other["probabilities"], abs=1e-5)


@pytest.mark.parametrize("keys", [{}, {"model_type": "distilbert", "type_vocab_size": 0}])
def test_the_added_layer_gives_the_mean(tmp_path, keys):
    folder = save_small_encoder(tmp_path, **keys)
    assert type(mean_layer.add_if_useful(find_model(folder))) is not mean_layer.WithMeanLayer
    sentence_settings.write(sentence_settings.SentenceSettings(), 16, str(folder))
    model = loading.load_model(mean_layer.add_if_useful(find_model(folder)), modeling.BertModel)
    ids = np.array([[2, 130, 131, 140, 3], [2, 150, 3, 0, 0]])
    *_, tokens, pooled = model.model({"input_ids": ids, "input_mask": np.sign(ids)})[
        "all_encoder_layers"
    ]
    for row, length in enumerate([5, 3]):
        mean = np.mean(tokens[row, :length], axis=0)
        assert np.corrcoef(mean, pooled[row, 0])[0, 1] > 0.999
        assert np.corrcoef(mean, tokens[row, 0])[0, 1] < 0.99


def test_the_linear_head_stays_if_training_spoils_it(first, encoder, tmp_path, capsys):
    # A run that stopped before its first update binds no later one to its data or flags.
    shutil.copytree(first[2].with_name("begun"), tmp_path, dirs_exist_ok=True)
    train, dev = as_dicts(sentences(90)), as_dicts(sentences(60, seed=1))
    settings = {"learning_rate": 3.0, "num_train_steps": 4}
    results = run_classifier.fine_tune(encoder, tmp_path, train, dev, **settings)
    assert "so the model is that head" in capsys.readouterr().err
    start, *later = (row["eval_accuracy"] for row in log_of(tmp_path, "eval_log.jsonl"))
    assert results["eval_accuracy"] == pytest.approx(start) and start > max(later) + 0.2
    name = "bert/encoder/layer_1/output/dense/kernel"
    np.testing.assert_array_equal(
        tensors(tmp_path)[name], tensors(encoder / "bert_model.ckpt")[name]
    )


def test_a_small_table_of_noise_gives_up_no_row_and_is_said_to_teach_nothing(
    encoder, tmp_path, capsys
):
    draw = random.Random(3)
    rows = as_dicts((text, draw.choice("aab")) for text, _ in sentences(120))
    run_classifier.fine_tune(encoder, tmp_path, rows, train_minutes=0.001)
    said = capsys.readouterr().err
    assert "Read 120 train examples" in said and "Cross-validated on" in said
    assert "learned nothing" in said
    assert saved_steps(tmp_path) == [1]  # the time was up before the first step


def test_known_labels_keep_their_weights_beside_a_new_one(first, tmp_path, capsys):
    flags, _, _ = first
    earlier = flags["output_dir"]
    new = write_table(tmp_path / "new.csv", sentences(60, ["cat", "door"]))
    flags = flags | {"init_checkpoint": earlier, "output_dir": tmp_path / "more"}
    message = refusal(capsys, run_classifier, **flags | {"train_file": new})
    both = f"{flags['train_file']},{new}"
    assert "'river', 'storm'" in message and f"--train_file={both}" in message

    run(run_classifier, **flags | {"train_file": both}, learning_rate=0.0, num_train_steps=1)
    # The start ties, but it may have seen the held-out rows, and has not learned the new ones.
    assert "has the weights of step 1" in capsys.readouterr().err
    before, after = tensors(earlier), tensors(tmp_path / "more")
    np.testing.assert_array_equal(after["output_weights"][1:], before["output_weights"])
    assert after.keys() == before.keys()  # so no further layer was added
    texts, topics = zip(*sentences(40, ["cat", *TOPICS], seed=2), strict=True)
    labels = [result["label"] for result in Predictor(tmp_path / "more").classify(texts)]
    is_right = np.array(labels) == topics
    assert is_right[::4].mean() >= 0.5 and is_right.mean() > 0.75


def test_a_student_gets_a_head_of_its_own_and_class_weights_are_obeyed(first, tmp_path, capsys):
    flags = first[0] | {"init_checkpoint": first[0]["output_dir"], "output_dir": tmp_path}
    run(run_classifier, **flags, keep_layers=2, class_weights="balanced", num_train_steps=1)
    said = capsys.readouterr().err
    assert "keep their weights" not in said and "has the weights of step 1" in said
    assert flags_of(tmp_path)["best_metric"] == "eval_macro_f1"
    assert [path.name for path in tmp_path.rglob("*.index")] == ["model.ckpt-1.index"]


def test_scores_of_long_texts_are_read_to_their_end(encoder, tmp_path):
    def rows(count, seed):
        pairs = sentences(count, seed=seed)
        return as_dicts(("the " * 16 + f"{t} " * 6, 100.5 + 10 * TOPICS.index(t)) for _, t in pairs)

    settings = {"problem_type": "regression", "max_seq_length": 12, "num_train_steps": 2}
    results = run_classifier.fine_tune(encoder, tmp_path, rows(60, 0), rows(9, 1), **settings)
    assert results["eval_pearson"] > 0.99 and results["eval_mean_absolute_error"] < 1


def test_the_tagger_holds_out_sentences_and_fits_a_head_first(encoder, tmp_path, capsys):
    def tagged(text):
        return "".join(f"{w} {'B-' + w if w in TOPICS else 'O'}\n" for w in text.split())

    path = tmp_path / "train.conll"
    path.write_text("\n".join(tagged(text) for text, _ in sentences(450)))
    flags = {"train_file": path, "output_dir": tmp_path / "model"}
    run(run_tagger, "--do_train", **flags, **QUICK)
    said = " ".join(capsys.readouterr().err.split())
    assert "On 45 held-out rows" in said and "Always 'O' 0.0000" in said
    assert log_of(tmp_path / "model", "eval_log.jsonl")[0]["eval_f1"] > 0.5
    results = results_of(tmp_path / "model")
    assert results["eval_f1"] > 0.95 and saved_steps(tmp_path / "model") == [160]
    assert not list((tmp_path / "model").glob("*.conll"))

    run(run_tagger, "--do_eval", **flags)  # on the same sentences
    assert results_of(tmp_path / "model") == results

    path.write_text("\n".join(tagged(text) for text, _ in sentences(9, ["door"])))
    more = flags | {"init_checkpoint": flags["output_dir"], "output_dir": tmp_path / "more"}
    assert "'river', 'storm'" in refusal(capsys, run_tagger, "--do_train", **more)


ENGLISH = ["My card has not arrived yet.", "How do I close my account?", "refund please", "4711"]
GERMAN = ["Meine Karte ist noch nicht angekommen.", "Wie kann ich mein Konto schliessen?"]


@pytest.mark.parametrize(
    ("texts", "second", "model"),
    [
        (ENGLISH, "", "ENGLISH_MODEL"),
        (ENGLISH, "claim", "ENGLISH_PAIR_MODEL"),
        (ENGLISH, "subject", "ENGLISH_MODEL"),
        (GERMAN, "", "MULTILINGUAL_MODEL"),
        (ENGLISH * 2 + GERMAN, "", "MULTILINGUAL_MODEL"),
        (["部屋が広い", "朝食がまずかった"], "", "MULTILINGUAL_MODEL"),
    ],
)
def test_offline_it_names_the_model_for_the_language(tmp_path, monkeypatch, texts, second, model):
    def offline(name, weights):
        raise UserError("The hub did not answer.")

    monkeypatch.setattr("bertlib.models.hub.download", offline)
    monkeypatch.setattr(recipe, model, "some/model")
    rows = [
        {"text": text, "claim": "Is it lost?", "subject": "Help", "label": n % 2}
        for n, text in enumerate(texts)
    ]
    with pytest.raises(UserError, match="hf download some/model"):
        run_classifier.fine_tune(None, tmp_path, rows, text_columns=f"text,{second}".strip(","))


@pytest.mark.parametrize(
    "flags",
    [
        {"task_name": "MRPC", "init_checkpoint": "model"},
        {"processor": "own:Processor", "init_checkpoint": "model"},
        {"train_file": "a.csv", "bert_config_file": MICRO / "bert_config.json"},
    ],
)
def test_tasks_processors_and_random_weights_keep_berts_recipe(flags):
    assert run_classifier.Settings.of(flags | {"do_train": True}).default_recipe == "bert"


def test_the_linear_heads_are_scikit_learns():
    draw = np.random.RandomState(0)
    classes = np.arange(60) % 3
    vectors = (draw.randn(60, 5) + np.eye(5)[classes] + 7).astype(np.float32)
    penalty = 0.01 * vectors.var(axis=0).sum()
    head = linear_head.fit(vectors, np.eye(3, dtype="f4")[classes], "classification", 0.01)
    theirs = LogisticRegression(C=1 / penalty).fit(vectors, classes).predict_proba(vectors)
    np.testing.assert_allclose(special.softmax(head.logits(vectors), axis=1), theirs, atol=0.01)

    head = linear_head.fit(vectors, classes[:, None].astype("f4"), "regression", 0.01)
    theirs = Ridge(penalty).fit(vectors, classes).predict(vectors)
    np.testing.assert_allclose(head.logits(vectors)[:, 0], theirs, atol=1e-4)
