"""Multiple choice, from a table to a model, and on to each of its uses."""

import csv
import itertools
import json
import random
import subprocess
import sys

import numpy as np
import pytest
from export_helpers import export
from fastapi.testclient import TestClient
from helpers import MICRO, ROOT, refusal, run
from training_helpers import assert_same_tensors, log_of, results_of, save_small_encoder

import run_classifier
import run_inference
import run_server
from bertlib.errors import Stopped, UserError
from bertlib.frameworks import tf
from bertlib.training import loop

RIGHT = ["sun", "river", "garden"]
WRONG = ["door", "map", "gate", "coat", "coin", "clock"]
FILLERS = ["old", "blue", "quiet", "worn", "seven", "two", "near", "behind"]
ASKED = [("old blue two near", ["door", "sun", "map"]), ("worn two old seven", ["river", "coin"])]


def questions(count, seed):
    """Each has from two to four choices, of which the right one is out of doors."""
    draw = random.Random(seed)
    rows = []
    for number in range(count):
        choices = [draw.choice(RIGHT), *draw.sample(WRONG, 1 + number % 3)]
        text = " ".join(draw.sample(FILLERS, 4))
        rows.append({"id": f"q{number}", "question": text, "choices": choices, "label": choices[0]})
        draw.shuffle(choices)
    return rows


def table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_small_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def trained(encoder, tmp_path_factory):
    """A run of the automatic recipe, on a table whose columns have names of their own."""
    folder = tmp_path_factory.mktemp("choices")
    lines = [["id", "frage", "w", "x", "y", "z", "label"]]
    for row in questions(420, 0):
        choices = row["choices"] + [""] * (4 - len(row["choices"]))
        lines.append([row["id"], row["question"], *choices, "ABCD"[choices.index(row["label"])]])
    (folder / "train.csv").write_text("".join(",".join(line) + "\n" for line in lines))
    (folder / "new.csv").write_text(
        f"id,frage,w,x,y,z\n=a,{ASKED[0][0]},door,sun,map,\n,,,,,\nb,{ASKED[1][0]},river,,coin,\n"
    )
    flags = {"train_file": folder / "train.csv", "predict_file": folder / "new.csv"}
    flags |= {"text_columns": "frage", "choice_columns": "w,x,y,z", "keep_columns": "id"}
    flags |= {"init_checkpoint": encoder, "output_dir": folder / "model", "num_train_steps": 60}
    flags |= {"learning_rate": 3e-3, "output_file": folder / "answers.csv"}
    run(run_classifier, "--do_train", "--do_eval", "--do_predict", **flags)
    return folder / "model"


@pytest.fixture(scope="module")
def predictor(trained):
    return run_inference.Predictor(trained, engine="tensorflow")


def probabilities(results):
    return np.concatenate([result["probabilities"] for result in results])


def test_it_learns_and_reports_beside_chance(trained):
    results = results_of(trained)
    rows = table(trained / "eval_predictions.tsv")
    assert len(rows) == 42 and results["eval_accuracy"] == 1
    assert all(row["prediction"] == row["actual"] and row["actual"] in RIGHT for row in rows)
    counts = [2 + int(row["id"][1:]) % 3 for row in rows]
    assert results["chance_accuracy"] == pytest.approx(np.mean(np.divide(1, counts)))
    first_head = log_of(trained, "eval_log.jsonl")[0]
    assert first_head["step"] == 0 and first_head["eval_accuracy"] > 0.7
    assert "On 42 questions" in (trained / "report.html").read_text("utf-8")


def test_predictions_are_those_of_a_predictor(trained, predictor):
    first, second = predictor.choose(ASKED)
    assert (first["choice"], first["index"], second["index"]) == ("sun", 1, 0)
    river, coin = second["probabilities"]
    expected = [[*first["probabilities"], 0], [river, 0, coin, 0]]
    np.testing.assert_allclose(np.loadtxt(trained / "test_results.tsv"), expected, atol=1e-5)
    rows = table(trained / "test_predictions.tsv")
    assert [(row["id"], row["prediction"]) for row in rows] == [("'=a", "sun"), ("b", "river")]


def test_run_inference_writes_the_same_table_without_flags(trained, tmp_path):
    flags = {"input_file": trained.parent / "new.csv", "output_file": tmp_path / "answers.csv"}
    run(run_inference, init_checkpoint=trained, engine="tensorflow", **flags)
    for rows in map(table, (tmp_path / "answers.csv", trained.parent / "answers.csv")):
        answers = [(row["prediction"], row["prediction_index"]) for row in rows]
        assert answers == [("sun", "1"), ("", ""), ("river", "0")]


def test_run_inference_reads_lines_and_json(trained, tmp_path, capsys):
    text = ASKED[0][0]
    lines = [{"question": text, "options": ["map", "sun"]}, {"frage": text, "w": "sun", "x": "map"}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = {"init_checkpoint": trained, "engine": "tensorflow"}
    run(run_inference, input_file=tmp_path / "in.jsonl", **flags)
    run(run_inference, f"--text={text} ||| map ||| coin ||| sun", "--text=", **flags)
    results = map(json.loads, capsys.readouterr().out.splitlines())
    assert [result["index"] for result in results] == [1, 0, 2, None]
    assert "QUESTION ||| A ||| B" in refusal(capsys, run_inference, text="a ||| b", **flags)


def test_a_later_command_scores_the_same_held_out_rows(trained, tmp_path):
    data = trained.parent / "train.csv"
    results = run_classifier.fine_tune(trained, tmp_path, train_file=data, do_eval=True)
    assert results["eval_loss"] == pytest.approx(results_of(trained)["eval_loss"], abs=1e-6)


def test_reordering_the_choices_reorders_the_answer_and_nothing_else(predictor):
    for choices in (["door", "sun", "old map", "river"], ["Door", "door", "DOOR"]):  # also in a tie
        (first,) = predictor.choose("the boat", choices)
        by_text = dict(zip(choices, first["probabilities"], strict=True))
        for order in itertools.permutations(choices):
            expected = {"index": order.index(first["choice"])}
            expected["probabilities"] = [by_text[text] for text in order]
            assert predictor.choose("the boat", order) == [first | expected]


def test_the_forms_of_a_call(predictor):
    texts, lists = zip(*ASKED, strict=True)
    flat = [(text, *choices) for text, choices in ASKED]
    assert predictor.choose(ASKED) == predictor.choose(texts, lists) == predictor.choose(flat)
    assert predictor.choose("old " * 200, ["sun", "map"])[0]["truncated"]
    for arguments, cause in [
        ((["Who?"],), "a question with its choices"),
        (("Who?", ["sun", " "]), "1 choice"),
        (("Who?", ["sun", 3, "map"]), "all strings"),
        ((texts, lists[:1]), "2 questions and 1 lists"),
    ]:
        with pytest.raises(UserError, match=cause):
            predictor.choose(*arguments)


def test_an_onnx_export_answers_alike_without_tensorflow(trained, predictor, tmp_path):
    program = (
        "import json, sys, run_inference\n"
        f"print(json.dumps(run_inference.Predictor(sys.argv[1]).choose({ASKED})))\n"
        "assert 'tensorflow' not in sys.modules"
    )
    command = [sys.executable, "-c", program, export(trained, "onnx", tmp_path / "onnx")]
    results = json.loads(subprocess.check_output(command, cwd=ROOT))
    expected = probabilities(predictor.choose(ASKED))
    np.testing.assert_allclose(probabilities(results), expected, atol=1e-5)


def test_a_saved_model_gives_a_logit_for_each_pair(trained, predictor, tmp_path):
    loaded = tf.saved_model.load(export(trained, "saved_model", tmp_path / "saved"))
    text, choices = ASKED[0]
    outputs = loaded.signatures["text_pair"](text_a=[text] * 3, text_b=choices)
    expected = probabilities(predictor.choose(text, choices))
    np.testing.assert_allclose(tf.nn.softmax(outputs["logits"][:, 0]), expected, atol=1e-5)


def test_the_server_chooses(trained, predictor):
    client = TestClient(run_server.create_app(init_checkpoint=trained, engine="tensorflow"))
    text, choices = ASKED[0]
    answer = client.post("/choose", json={"question": text, "choices": choices}).json()
    assert [answer] == predictor.choose(text, choices)
    assert client.post("/choose", json={"question": text, "choices": ["a"]}).status_code == 422


def test_neither_a_stop_nor_the_order_of_choices_changes_a_training(tmp_path, monkeypatch):
    flags = {"problem_type": "multiple_choice", "recipe": "bert", "num_train_steps": 4}
    flags |= {"train_batch_size": 4, "max_seq_length": 16, "save_checkpoints_steps": 2}
    flags |= {"learning_rate": 1e-3, "label_smoothing": 0.1, "eval_fraction": 0.25}
    rows = questions(12, 1)
    whole = run_classifier.fine_tune(MICRO, tmp_path / "whole", rows, **flags)

    turned = [row | {"choices": row["choices"][::-1]} for row in rows]
    save = loop.Loop._save

    def save_and_stop(self, log):
        save(self, log)
        raise Stopped(15)

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(loop.Loop, "_save", save_and_stop)
        run_classifier.fine_tune(MICRO, tmp_path / "parts", turned, **flags)
    assert run_classifier.fine_tune(MICRO, tmp_path / "parts", turned, **flags) == whole
    assert_same_tensors(tmp_path / "whole", tmp_path / "parts", 0)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ({"class_weights": "balanced"}, "no use for --class_weights"),
        ({"long_texts": "windows", "stratify": True}, "--long_texts and --stratify"),
        ({"teacher": "other"}, "no use for --teacher"),
        ({"empty_labels": "keep"}, "--empty_labels=keep"),
        ({"text_columns": "question,A,B"}, "--choice_columns"),
        ({"recipe": "bert", "do_eval": True}, "--eval_file"),
        ({"problem_type": None}, "Give --problem_type=multiple_choice"),
        ({"problem_type": "regression", "choice_columns": "A,B"}, "--choice_columns needs"),
    ],
)
def test_flags_that_do_not_fit_are_refused_by_name(encoder, tmp_path, capsys, flags, cause):
    (tmp_path / "q.csv").write_text("question,A,B,label\nWho?,sun,map,A\nWhy?,map,sun,B\n")
    usual = {"problem_type": "multiple_choice", "train_file": tmp_path / "q.csv", "do_train": True}
    usual |= {"init_checkpoint": encoder, "output_dir": tmp_path / "out"}
    assert cause in refusal(capsys, run_classifier, **usual | flags)


def test_its_folder_is_not_taken_for_a_classifier(trained, capsys):
    flags = {"eval_file": trained.parent / "train.csv", "problem_type": "classification"}
    message = refusal(capsys, run_classifier, "--do_eval", output_dir=trained, **flags)
    assert "trained for multiple_choice" in message


def test_choices_beside_a_usual_text_and_label_are_not_taken_for_classes(encoder, tmp_path, capsys):
    (tmp_path / "q.csv").write_text("sentence,option1,option2,label\nA _.,sun,map,1\nB _.,a,b,2\n")
    flags = {"train_file": tmp_path / "q.csv", "init_checkpoint": encoder, "do_train": True}
    message = refusal(capsys, run_classifier, output_dir=tmp_path / "out", **flags)
    assert "Give --problem_type=multiple_choice" in message


def test_a_blank_row_gets_no_answer(trained, tmp_path):
    (tmp_path / "q.csv").write_text("id,frage,w,x\n1,old blue,sun,map\n2,,,\n")
    flags = {"init_checkpoint": trained, "output_file": tmp_path / "a.csv"}
    run(run_inference, input_file=tmp_path / "q.csv", **flags)
    flags |= {"output_file": tmp_path / "b.csv", "output_dir": tmp_path / "out"}
    run(run_classifier, "--do_predict", predict_file=tmp_path / "q.csv", **flags)
    for name in ("a.csv", "b.csv"):
        assert [row["prediction"] for row in table(tmp_path / name)] == ["sun", ""]
