import json
import random

import numpy as np
import pytest
from helpers import MICRO, refusal, run
from training_helpers import results_of, saved_steps, write_config

import run_tagger
from bertlib.errors import UserError
from bertlib.frameworks import keras
from bertlib.nn.mode import Mode

LABELS = ("O", "B-thing", "B-who", "I-thing")
PHRASES = ["baker B-who", "sailor B-who", "wooden B-thing\nboat I-thing", "the O", "repaired O"]
BATCH = {
    "input_ids": np.array([[2, 40, 51, 62, 3], [2, 73, 3, 0, 0]], np.int32),
    "input_mask": np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]], np.int32),
    "label_ids": np.array([[-1, 2, -1, 3, -1, -1], [-1, 1, -1, -1, -1, -1]], np.int32),
}


def write_sentences(path, count, seed):
    rng = random.Random(seed)
    sentences = ("\n".join(rng.choices(PHRASES, k=rng.randint(1, 14))) for _ in range(count))
    path.write_text("\n\n".join(sentences) + "\n")
    return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, config_folder = tmp_path_factory.mktemp("tagger"), tmp_path_factory.mktemp("config")
    run(
        run_tagger,
        *("--do_train", "--do_eval"),
        # New weights learn surely. The stored ones are large and random, and may not.
        bert_config_file=write_config(config_folder, num_hidden_layers=2, initializer_range=0.1),
        vocab_file=MICRO / "vocab.txt",
        train_file=write_sentences(folder / "train.conll", 320, seed=1),
        eval_file=write_sentences(folder / "dev.conll", 60, seed=2),
        output_dir=folder,
        max_seq_length=16,
        train_batch_size=16,
        learning_rate=3e-3,
        num_train_epochs=15,
        eval_steps=40,
        early_stopping_patience=2,
    )
    return folder


def test_training_learns_and_stops_early(trained):
    assert "eval_f1 = 1.0\n" in (trained / "eval_results.txt").read_text()
    assert "thing     1.0000  1.0000  1.0000" in (trained / "eval_entities.txt").read_text()
    assert saved_steps(trained)[-1] == results_of(trained)["global_step"] + 2 * 40


def test_each_word_gets_one_tag_on_its_own_line(trained, tmp_path):
    long_sentence = ["the", "baker", "repaired", "the", "wooden", "boat"] * 9
    lines = ["-DOCSTART-", "", *long_sentence, "", "", "\u200b", "." * 70, "sailor"]
    (tmp_path / "words.txt").write_text("\n".join(lines))
    run(
        run_tagger,
        "--do_predict",
        init_checkpoint=trained,
        predict_file=tmp_path / "words.txt",
        output_dir=tmp_path,
    )
    text = (tmp_path / "test_predictions.conll").read_text()
    rows = [line.split("\t") for line in text.splitlines()]
    assert [row[0] for row in rows] == lines
    assert [len(row) for row in rows] == [1, 1, *[2] * 54, 1, 1, 2, 2, 2]
    assert [row[1] for row in rows[2:56]] == ["O", "B-who", "O", "O", "B-thing", "I-thing"] * 9
    assert not list(tmp_path.glob("eval_*"))


def test_spans_are_scored_and_raw_text_is_tagged(trained, tmp_path):
    text = "The baker repaired the wooden  boat"
    spans = [{"text": text, "label": [[4, 9, "who"], [23, 35, "thing"]]}]
    assert run_tagger.fine_tune(trained, tmp_path, eval=spans, predict=[text])["eval_f1"] == 1
    assert json.loads((tmp_path / "test_predictions.jsonl").read_text())["entities"] == [
        {"text": "baker", "label": "who", "start": 4, "end": 9},
        {"text": "wooden  boat", "label": "thing", "start": 23, "end": 35},
    ]


def test_other_tags_replace_the_head(trained, tmp_path, capsys):
    (tmp_path / "pos.conll").write_text("the DT\nbaker NN\nrepaired VB\nit PRP\n\n" * 2)
    flags = {"recipe": "bert", "train_file": tmp_path / "pos.conll", "train_batch_size": 2}
    assert "another task" in refusal(capsys, run_tagger, "--do_train", output_dir=trained, **flags)
    run(
        run_tagger,
        *("--do_train", "--do_predict", "--jit_compile"),
        predict_file=tmp_path / "pos.conll",
        init_checkpoint=trained,
        output_dir=tmp_path / "out",
        max_seq_length=16,
        freeze_layers=2,
        **flags,
    )
    assert "is replaced" in capsys.readouterr().err
    assert "eval_accuracy" in (tmp_path / "out" / "eval_results_predict.txt").read_text()
    before, after = map(run_tagger.BertTagger.from_pretrained, (trained, tmp_path / "out"))
    assert after.labels == ("DT", "NN", "PRP", "VB")
    for old, new in zip(before.bert.weights, after.bert.weights, strict=True):
        np.testing.assert_array_equal(old, new)


def test_the_folder_remembers_the_columns(tmp_path):
    (path := tmp_path / "tags_first.conll").write_text("O the\nB-who baker\n\n" * 2)
    flags = {"max_seq_length": 16, "train_batch_size": 2, "word_column": 1, "tag_column": 0}
    run(
        run_tagger,
        *("--do_train", "--do_eval"),
        init_checkpoint=MICRO,
        train_file=path,
        eval_file=path,
        output_dir=tmp_path,
        **flags,
    )
    run(run_tagger, "--do_predict", predict_file=path, output_dir=tmp_path)
    assert results_of(tmp_path / "eval_results_predict.txt") == results_of(tmp_path)


@pytest.mark.parametrize("unpadded", [False, True])
def test_the_loss_is_the_mean_over_first_pieces(unpadded):
    keras.utils.set_random_seed(0)
    model = run_tagger.BertTagger.from_pretrained(MICRO, labels=LABELS)
    logits = model(BATCH).numpy()[[0, 0, 1], [1, 3, 1]]
    expected = np.log(np.exp(logits).sum(axis=1)) - logits[[0, 1, 2], [2, 3, 1]]
    loss = model.total_loss(model.loss_sums(BATCH, Mode(unpadded)), model.loss_weights(BATCH))
    assert float(loss) == pytest.approx(expected.mean(), abs=1e-5)


def test_the_model_survives_both_ways_of_saving(trained, tmp_path):
    model = run_tagger.BertTagger.from_pretrained(trained)
    model.save_pretrained(tmp_path / "folder")
    model.save(tmp_path / "model.keras")
    for copy in (
        run_tagger.BertTagger.from_pretrained(tmp_path / "folder"),
        keras.saving.load_model(tmp_path / "model.keras"),
    ):
        assert copy.labels == LABELS
        np.testing.assert_array_equal(copy(BATCH), model(BATCH))
    with pytest.raises(UserError, match="no tagging head"):
        run_tagger.BertTagger.from_pretrained(MICRO)


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("train", "a B-x\nb b-X\n", "line 2: the tag 'b-X' differs only in case"),
        ("train", "a O\nb O\n", "nothing to learn"),
        ("eval", "a O\nb NN\n", "line 2: the model has the tags"),
        ("eval", "a\nb\n", "no column of tags"),
        ("predict", "\n\n", "is empty"),
    ],
)
def test_bad_input_is_refused_before_training(capsys, tmp_path, kind, text, message):
    good = write_sentences(tmp_path / "good.conll", 40, seed=3)
    (tmp_path / "bad.conll").write_text(text)
    paths = dict.fromkeys(("train_file", "eval_file", "predict_file"), good)
    paths[f"{kind}_file"] = tmp_path / "bad.conll"
    actions = "--do_train", "--do_eval", "--do_predict"
    flags = {"init_checkpoint": MICRO, "max_seq_length": 16, "output_dir": tmp_path}
    assert message in refusal(capsys, run_tagger, *actions, **paths, **flags)
    assert not list(tmp_path.glob("model.ckpt*"))
