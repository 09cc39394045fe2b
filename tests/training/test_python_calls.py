"""Training from Python gives what the released scripts gave."""

import csv
import json
import os
import random
import shutil
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import MICRO, ROOT
from released_runs import RUNS, V1
from training_helpers import assert_same_tensors, results_of, saved_steps

import run_classifier
import run_pretraining
import run_squad
import run_tagger
import run_translation
from bertlib.data import row_choice, text_files
from bertlib.data.python_data import as_file
from bertlib.training import run_log


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))


def settings_of(name, *left_out):
    flags = RUNS[name][1]
    kept = flags.keys() - {"do_train", "do_eval", *left_out}
    return {key: flags[key] for key in kept} | {"output_dir": "again"}


def assert_like_the_script(name, metrics):
    assert_same_tensors("again", V1 / name, 1e-4)
    assert metrics == pytest.approx(results_of(V1 / name), rel=1e-4)


def rows_in(data):
    return list(map(json.loads, text_files.read_lines(as_file(data, "train"))))


def test_a_data_frame_and_then_a_list_in_one_process(capsys):
    frame, settings = (
        pd.read_csv("data/moods.csv"),
        settings_of("classifier", "train_file", "eval_fraction"),
    )
    held = row_choice.split_by_position([None] * len(frame), 0.25, 12345, False)  # as it was then
    states = random.getstate(), np.random.get_state()[1].tolist()
    assert_like_the_script(
        "classifier", run_classifier.fine_tune(train=frame[~held], eval=frame[held], **settings)
    )
    assert states == (random.getstate(), np.random.get_state()[1].tolist())

    rows = frame.to_dict("records")
    metrics = run_classifier.fine_tune(output_dir="again", eval=rows, predict=["The cat."])
    with open("again/test_predictions.tsv") as file:
        assert [
            row["prediction"] in ("glad", "sad") for row in csv.DictReader(file, delimiter="\t")
        ] == [True]
    assert "Read 16 dev examples" in capsys.readouterr().err and 0 < metrics["eval_loss"] < 1


def test_tagging_from_a_dataset_and_a_data_frame():
    import datasets

    blocks = (V1 / "data/tags.conll").read_text().strip().split("\n\n")
    sentences = [zip(*map(str.split, block.splitlines()), strict=True) for block in blocks]
    rows = [{"tokens": list(words), "ner_tags": list(tags)} for words, tags in sentences]
    tags = datasets.ClassLabel(names=sorted({tag for row in rows for tag in row["ner_tags"]}))
    train = datasets.Dataset.from_list(rows).cast_column("ner_tags", datasets.Sequence(tags))
    settings = settings_of("tagger", "train_file", "eval_file")
    metrics = run_tagger.fine_tune(train=train, eval=pd.DataFrame(rows).iloc[:, ::-1], **settings)
    assert_like_the_script("tagger", metrics)


def as_dataset(rows):
    """A list or a DataFrame must give training the very lines that the Dataset gives."""
    import datasets

    dataset = datasets.Dataset.from_list(rows)
    for data in rows, pd.DataFrame(rows), dataset, dataset.to_pandas():
        assert rows_in(data) == rows
    return dataset


def test_squad_from_rows(capsys):
    rows = []
    for e in run_squad.read_squad_examples("data/squad.json", False):
        given = {"text": [a.text for a in e.answers], "answer_start": [a.start for a in e.answers]}
        rows.append({"context": e.context, "question": e.question_text, "answers": given})
    settings = settings_of("squad", "train_file", "eval_file")
    metrics = run_squad.fine_tune(train=as_dataset(rows), eval="data/squad.json", **settings)
    assert_like_the_script("squad", metrics)
    assert "7 questions have one, and 4 none" in capsys.readouterr().err


def test_translation_from_rows_and_from_a_pair_of_files(capsys):
    paths = "data/source.txt", "data/target.txt"
    pairs = zip(*map(text_files.read_lines, paths), strict=True)
    rows = [{"source": source, "target": target} for source, target in pairs]
    files = (f"{kind}_{side}_file" for kind in ("train", "eval") for side in rows[0])
    settings = settings_of("translation", *files)
    metrics = run_translation.train(train=as_dataset(rows), eval=paths, **settings)
    assert_like_the_script("translation", metrics)
    shown = capsys.readouterr().err
    assert "8 pairs, of 9.0 and 7.0 pieces" in shown and "##s old -> a old d ##o ##g\n" in shown


def test_pretraining_raises_on_a_signal_and_goes_on(monkeypatch):
    shards = sorted(V1.glob("shards/train-*"))
    settings = settings_of("pretraining", "input_file") | {"train": shards, "eval": shards}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run_log.RunLog, "add_step", lambda *_: signal.raise_signal(signal.SIGINT))
        run_pretraining.pretrain(**settings)
    assert saved_steps(V1.cwd() / "again") == [1]
    assert_like_the_script("pretraining", run_pretraining.pretrain(**settings))


def test_cells_of_a_data_frame():
    frame = pd.DataFrame(
        {"text": ["a\nb", None], 0: [1.0, np.nan], "n": pd.array([2, None], "Int64")}
        | {"tags": [np.array(["x", "y"]), {"z"}]},
        index=[7, 7],
    )
    assert rows_in(frame) == [
        {"text": "a\nb", "0": 1.0, "n": 2, "tags": ["x", "y"]},
        {"text": None, "0": None, "n": None, "tags": ["z"]},
    ]


def test_a_dataset_gives_its_classes_by_name():
    import datasets

    names = datasets.ClassLabel(names=["sad", "glad"])
    features = datasets.Features({"label": names, "tags": datasets.Sequence(names)})
    data = datasets.Dataset.from_dict({"label": [1, -1], "tags": [[0, 1], []]}, features)
    expected = [{"label": "glad", "tags": ["sad", "glad"]}, {"label": None, "tags": []}]
    assert rows_in(data) == rows_in(data.with_format("numpy")) == expected
    with pytest.raises(ValueError, match="one split of a Dataset"):
        rows_in(datasets.DatasetDict(train=data))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"train": "data/moods.csv", "epochs": 1}, "Unknown setting epochs"),
        ({}, "nothing to do"),
        ({"train": "data/moods.csv", "train_file": "other.csv"}, "not both"),
        ({"train": ["a text"]}, "row 1 is 'a text'"),
        ({"train": []}, "the train data is empty"),
        ({"train": [{"text": "a", "label": 1}, {"text": "b"}]}, "the train data, line 2"),
        ({"train": pd.DataFrame([[1, 2]], columns=["a", "a"])}, "two columns of one name"),
    ],
)
def test_bad_calls_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        run_classifier.fine_tune("pretraining", "again", **arguments)


def test_the_example():
    command = [sys.executable, ROOT / "examples" / "dataframe.py", MICRO, "example"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    output = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    accuracy = results_of(V1.cwd() / "example")["eval_accuracy"]
    assert f"Accuracy: {accuracy:.2f}" in output.stdout
