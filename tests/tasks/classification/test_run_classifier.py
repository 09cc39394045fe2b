"""run_classifier.py from the command line: the original's outputs, tasks, tables and choices."""

import csv
import json
import shutil

import numpy as np
import pytest
from helpers import EXPECTED, MICRO, read_records, refusal, run, run_process
from training_helpers import log_of, mrpc_flags, results_of, saved_steps, tensors, write_config

import run_classifier
import tokenization
from bertlib.frameworks import tf

ORIGINAL_FLAGS = {
    "vocab_file": MICRO / "vocab.txt",
    "bert_config_file": MICRO / "bert_config.json",
    "init_checkpoint": MICRO / "bert_model.ckpt",
}


def assert_has_results(folder, reference):
    results, expected = results_of(folder), results_of(reference)
    assert {key: results[key] for key in expected} == pytest.approx(expected, abs=1e-4)


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def write_rows(path, rows, delimiter="\t"):
    path.parent.mkdir(exist_ok=True)
    with open(path, "w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return path


@pytest.mark.parametrize("jit_compile", [False, True])
def test_outputs_equal_the_original(tmp_path, jit_compile):
    flags = mrpc_flags(tmp_path, do_eval=True, do_predict=True, **ORIGINAL_FLAGS)
    run(run_classifier, jit_compile=jit_compile, **flags)
    out = tmp_path / "out"
    assert_has_results(out, EXPECTED / "classifier_eval_results.txt")
    assert read_records(out / "eval.tf_record") == read_records(EXPECTED / "eval.tf_record")
    expected = np.loadtxt(EXPECTED / "test_results.tsv")
    np.testing.assert_allclose(np.loadtxt(out / "test_results.tsv"), expected, atol=1e-4)
    predictions = table(out / "test_predictions.tsv")
    assert [row["prediction"] for row in predictions] == list(map(str, expected.argmax(axis=1)))


def test_a_folder_that_the_original_left_evaluates_and_goes_on(tmp_path):
    out = shutil.copytree(MICRO / "finetuned", tmp_path / "out")
    run(run_classifier, **mrpc_flags(tmp_path, do_eval=True, **ORIGINAL_FLAGS))
    assert_has_results(out, MICRO / "finetuned" / "eval_results.txt")

    run(run_classifier, **mrpc_flags(tmp_path, do_train=True, num_train_epochs=1.2))
    before, after = tensors(out / "model.ckpt-6"), tensors(out / "model.ckpt-7")
    assert {n: (v.shape, v.dtype) for n, v in after.items()} == {
        n: (v.shape, v.dtype) for n, v in before.items()
    }
    assert after["global_step"] == 7
    # Only if both moments were read does the new one follow from the old ones like this.
    gradient = (after["output_weights/adam_m"] - 0.9 * before["output_weights/adam_m"]) / 0.1
    square = 0.999 * before["output_weights/adam_v"] + 0.001 * gradient**2
    np.testing.assert_allclose(after["output_weights/adam_v"], square, rtol=1e-4)
    assert tf.train.latest_checkpoint(str(out)) == str(out / "model.ckpt-7")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    flags = mrpc_flags(folder, do_train=True, do_eval=True, save_checkpoints_steps=1)
    process = run_process("run_classifier", **flags)
    assert process.returncode == 0, process.stderr
    return folder / "out", process


@pytest.fixture
def out(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "out")


def test_a_run_prints_a_few_lines_and_no_noise(trained):
    text = trained[1].stdout + trained[1].stderr
    assert len(text.splitlines()) < 20 + 7  # with the overview of the data
    assert "examples/s" in text and "truncated" in text
    assert not any(noise in text for noise in ("WARNING", "I0000", "oneDNN", "cuda", "\r"))


def test_a_run_leaves_five_checkpoints_logs_and_its_description(out):
    assert saved_steps(out) == [2, 3, 4, 5, 6]
    assert (out / "vocab.txt").read_bytes() == (MICRO / "vocab.txt").read_bytes()
    record = json.loads((out / "bert_record.json").read_text())
    assert (record["task"], record["labels"], record["do_lower_case"]) == ("mrpc", ["0", "1"], True)
    events = tf.data.TFRecordDataset([str(path) for path in out.glob("events.*")])
    losses = {
        event.step: float(tf.make_ndarray(value.tensor))
        for event in map(tf.compat.v1.Event.FromString, events.as_numpy_iterator())
        for value in event.summary.value
        if value.tag == "loss"
    }
    assert losses[6] == pytest.approx(log_of(out)[-1]["loss"])


def test_the_folder_alone_is_enough(out, tmp_path, graph_optimizer):
    expected = results_of(out)
    run(run_classifier, output_dir=out, data_dir=MICRO / "MRPC", do_eval=True)
    assert results_of(out) == expected
    elsewhere = tmp_path / "elsewhere"
    run(
        run_classifier,
        init_checkpoint=out,
        output_dir=elsewhere,
        data_dir=MICRO / "MRPC",
        do_eval=1,
    )
    assert results_of(elsewhere) == expected | {"global_step": 0}


def test_a_finished_folder_trains_nothing_and_still_evaluates(out, tmp_path, capsys):
    (out / "eval_results.txt").unlink()
    run(run_classifier, **mrpc_flags(tmp_path, do_train=True, do_eval=True))
    assert "Nothing was trained" in capsys.readouterr().err
    assert results_of(out)["global_step"] == 6


def test_going_on_lists_what_changed(out, tmp_path, capsys):
    run(
        run_classifier, **mrpc_flags(tmp_path, do_train=True, num_train_epochs=2, max_seq_length=32)
    )
    message = capsys.readouterr().err
    assert "--max_seq_length from 48 to 32" in message
    assert "--num_train_epochs from 1.0 to 2.0" in message
    assert "the training data" in message
    assert results_of(out / "earlier_results" / "1")["global_step"] == 6
    assert saved_steps(out)[-1] == 12 and not (out / "eval_results.txt").exists()


def test_another_task_model_or_casing_is_refused(out, tmp_path, capsys):
    before = {path.name: path.read_bytes() for path in out.iterdir() if path.is_file()}
    other_vocab = tmp_path / "vocab.txt"
    other_vocab.write_text((MICRO / "vocab.txt").read_text().replace("[unused0]", "new"))
    other_start = shutil.copytree(out, tmp_path / "other") / "model.ckpt-2"
    for change, cause in [
        ({"task_name": "rte"}, "another task"),
        ({"vocab_file": other_vocab}, "another model"),
        ({"init_checkpoint": other_start}, "another model"),
        ({"do_lower_case": False}, "contradicts"),
    ]:
        assert cause in refusal(
            capsys, run_classifier, **mrpc_flags(tmp_path, do_train=1, **change)
        )
    assert {name: (out / name).read_bytes() for name in before} == before


def test_python_features_equal_the_original(tmp_path):
    processor = run_classifier.MrpcProcessor()
    tokenizer = tokenization.FullTokenizer(MICRO / "vocab.txt")
    examples = processor.get_dev_examples(str(MICRO / "MRPC"))
    arguments = processor.get_labels(), 48, tokenizer
    run_classifier.file_based_convert_examples_to_features(examples, *arguments, tmp_path / "r")
    expected = read_records(EXPECTED / "eval.tf_record")
    assert read_records(tmp_path / "r") == expected
    features = run_classifier.convert_single_example(0, examples[3], *arguments)
    assert (features.input_ids, [features.label_id]) == (
        expected[3]["input_ids"],
        expected[3]["label_ids"],
    )
    assert examples[0].guid == "dev-1"
    rows = list(run_classifier.classifier_dataset(tmp_path / "r", 48).as_numpy_iterator())
    assert [row["segment_ids"].tolist() for row in rows] == [row["segment_ids"] for row in expected]


@pytest.mark.parametrize(
    "a, b, expected",
    [(9, 9, (4, 3)), (2, 9, (2, 5)), (9, 1, (6, 1)), (3, 3, (3, 3)), (9, 0, (8, 0))],
)
def test_the_longer_text_is_cut(a, b, expected):
    tokenizer = tokenization.FullTokenizer(MICRO / "vocab.txt")
    example = run_classifier.InputExample("x", "! " * a, "? " * b, "0")
    ids = run_classifier.convert_single_example(0, example, ["0"], 10, tokenizer).input_ids
    assert (ids.count(tokenizer.vocab["!"]), ids.count(tokenizer.vocab["?"])) == expected
    assert ids.count(tokenizer.vocab["[SEP]"]) == (2 if b else 1)


def test_a_users_processor(tmp_path, monkeypatch):
    (tmp_path / "my_task.py").write_text(
        "import run_classifier\n"
        "class Mine(run_classifier.DataProcessor):\n"
        "    def get_labels(self): return [0, 1]\n"
        "    def get_dev_examples(self, data_dir):\n"
        "        rows = self._read_tsv(data_dir + '/dev.tsv')[1:]\n"
        "        return [run_classifier.InputExample(0, r[3], r[4], int(r[0])) for r in rows]\n"
    )
    monkeypatch.chdir(tmp_path)
    run(run_classifier, **mrpc_flags(tmp_path, task_name=None, processor="my_task:Mine", do_eval=1))
    assert_has_results(tmp_path / "out", EXPECTED / "classifier_eval_results.txt")


def test_mnli_has_its_mismatched_and_diagnostic_sets(tmp_path, capsys):
    labels = ["contradiction", "entailment", "neutral"]
    sizes = {"dev_matched": 3, "dev_mismatched": 4, "test_matched": 5, "test_mismatched": 6}
    for name, size in (sizes | {"train": 8}).items():
        rows = [[n, *"-" * 7, "the gate", "a map", labels[n % 3]] for n in range(size)]
        write_rows(tmp_path / "d" / f"{name}.tsv", [["index", *"abcdefghi", "gold_label"], *rows])
    write_rows(
        tmp_path / "d" / "diagnostic.tsv", [["index", "sentence1", "sentence2"], [0, "a", "b"]]
    )
    actions = {"do_train": True, "do_eval": True, "do_predict": True}
    run(
        run_classifier, **mrpc_flags(tmp_path, task_name="MNLI", data_dir=tmp_path / "d", **actions)
    )
    assert "is replaced" in capsys.readouterr().err
    out = tmp_path / "out"
    assert results_of(out)["eval_accuracy"] == pytest.approx(1 / 3)
    assert results_of(out / "eval_results_mismatched.txt")["eval_accuracy"] in (0.25, 0.5)
    counts = [
        len(table(out / f"test_predictions{s}.tsv")) for s in ("", "_mismatched", "_diagnostic")
    ]
    assert counts == [5, 6, 1]


WORDS = ["baker", "gate", "river", "map"]
TABLE_FLAGS = {
    "recipe": "bert",
    "task_name": None,
    "data_dir": None,
    "do_train": True,
    "do_eval": True,
}
LEARNING_FLAGS = TABLE_FLAGS | {
    "init_checkpoint": None,
    "vocab_file": MICRO / "vocab.txt",
    "train_batch_size": 32,
    "num_train_epochs": 150,
    "learning_rate": 2e-3,
    "max_seq_length": 16,
}


@pytest.mark.parametrize(
    "problem_type, labels, metric",
    [
        ("classification", ["person", "thing", "=place", "thing"], "eval_accuracy"),
        ("regression", ["0,5", "-1", "2", "1,5"], "eval_pearson"),
        ("multi_label", ["a", "b", "a,b", "b"], "eval_f1"),
    ],
)
def test_a_table_is_learned_and_its_labels_stored(tmp_path, problem_type, labels, metric):
    # Copies would stay on one side of the split, so each row ends otherwise.
    rows = [
        [f"the {word}" + "." * n, label]
        for n in range(10)
        for word, label in zip(WORDS, labels, strict=True)
    ]
    train_file = write_rows(tmp_path / "t.csv", [["Review", "Mood"], *rows], ";")
    columns = {"text_columns": "review", "label_column": "mood", "problem_type": problem_type}
    flags = mrpc_flags(tmp_path, train_file=train_file, eval_fraction=0.2, **LEARNING_FLAGS)
    flags |= {
        "bert_config_file": write_config(tmp_path, num_hidden_layers=2, initializer_range=0.1)
    }
    run(run_classifier, **flags, **columns)
    assert results_of(tmp_path / "out")[metric] > 0.95

    new = write_rows(
        tmp_path / "new.csv", [["id", "Review"], [1, "the river"], [2, "the baker"]], ","
    )
    run(run_classifier, output_dir=tmp_path / "out", predict_file=new, do_predict=True)
    predictions = [row["prediction"] for row in table(tmp_path / "out" / "test_predictions.tsv")]
    if problem_type == "regression":
        assert list(map(float, predictions)) == pytest.approx([2, 0.5], abs=0.4)
    else:
        assert predictions == [labels[2].replace("=", "'="), labels[0]]


def test_a_head_for_other_labels_is_replaced_and_one_for_the_same_is_kept(out, tmp_path, capsys):
    for name, labels in (("other", ["no", "yes"]), ("same", ["1", "0"])):
        rows = [["text", "label"], *[["the gate", label] for label in labels * 4]]
        flags = mrpc_flags(tmp_path, **TABLE_FLAGS) | {"do_eval": False, "learning_rate": 0}
        flags |= {"init_checkpoint": out, "output_dir": tmp_path / name}
        run(run_classifier, train_file=write_rows(tmp_path / "t.tsv", rows), **flags)
        is_kept = (
            tensors(tmp_path / name)["output_weights"] == tensors(out)["output_weights"]
        ).all()
        assert is_kept == (name == "same") == ("is replaced" not in capsys.readouterr().err)


def test_frozen_layers_stay_and_have_no_moments(tmp_path):
    run(run_classifier, **mrpc_flags(tmp_path, do_train=True, freeze_layers=2))
    before, after = tensors(MICRO / "bert_model.ckpt"), tensors(tmp_path / "out")
    for name in filter(lambda name: name.startswith("bert/"), before):
        is_frozen = any(part in name for part in ("embeddings", "layer_0", "layer_1"))
        assert (f"{name}/adam_m" not in after) == is_frozen
        if "bias" not in name:
            assert (after[name] == before[name]).all() == is_frozen


def test_the_best_checkpoint_is_kept_and_used_and_early_stopping_lasts(tmp_path, capsys):
    # With a rate of 0 nothing improves, so the first evaluation stays the best.
    flags = mrpc_flags(tmp_path, do_train=True, do_eval=True, learning_rate=0, num_train_epochs=5)
    flags |= {"eval_steps": 1, "early_stopping_patience": 7, "save_checkpoints_steps": 1}
    run(run_classifier, **flags)
    out = tmp_path / "out"
    assert saved_steps(out) == [1, 4, 5, 6, 7, 8]
    assert [line["step"] for line in log_of(out, "eval_log.jsonl")] == list(range(1, 9))
    assert results_of(out)["global_step"] == 1
    run(run_classifier, **flags)
    assert "Nothing was trained" in capsys.readouterr().err
    run(run_classifier, output_dir=out, data_dir=MICRO / "MRPC", do_eval=True)
    assert results_of(out)["global_step"] == 1
    run(run_classifier, **flags | {"early_stopping_patience": 9})
    assert "from step 8" in capsys.readouterr().err
    assert saved_steps(out) == [1, 6, 7, 8, 9, 10]
    # On other dev data the old best says nothing, but its checkpoint stays.
    run(run_classifier, **flags | {"max_seq_length": 20})
    assert results_of(out)["global_step"] == 11
    assert saved_steps(out) == [1, 11, 14, 15, 16, 17, 18]


def test_flags_win_over_stray_configs(tmp_path, capsys):
    model = shutil.copytree(MICRO, tmp_path / "m")
    write_config(model, num_hidden_layers=12).replace(model / "bert_config.json")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "config.json").write_text('{"note": "the settings of another tool"}')
    (tmp_path / "out" / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-9"')
    flags = mrpc_flags(tmp_path, do_eval=True, **ORIGINAL_FLAGS) | {"init_checkpoint": model}
    run(run_classifier, **flags)
    assert_has_results(tmp_path / "out", EXPECTED / "classifier_eval_results.txt")
    assert "model.ckpt-9 is listed as the latest, but is missing" in capsys.readouterr().err


def test_a_head_without_label_names_predicts_a_table(tmp_path):
    columns = {"predict_file": MICRO / "MRPC" / "test.tsv", "text_columns": "3,4"}
    flags = {"init_checkpoint": MICRO, "max_seq_length": 48, "do_predict": True}
    run(run_classifier, output_dir=tmp_path, **columns, **flags)
    expected = np.loadtxt(EXPECTED / "test_results.tsv")
    np.testing.assert_allclose(np.loadtxt(tmp_path / "test_results.tsv"), expected, atol=1e-4)


def test_a_subclass_may_make_its_own_examples():
    class Mine(run_classifier.MrpcProcessor):
        def _create_examples(self, lines, set_type):
            return [run_classifier.InputExample(set_type, line[4]) for line in lines]

    examples = Mine().get_dev_examples(str(MICRO / "MRPC"))
    assert (len(examples), examples[0].guid, examples[0].text_a) == (22, "dev", "#2 String")
