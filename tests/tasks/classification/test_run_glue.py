"""The sweep. Real training is held to single commands, and the rest runs on a stand-in."""

import csv
import dataclasses
import gzip
import json
import os
import shutil
import signal
import subprocess
import zipfile
from pathlib import Path

import pytest
from helpers import MICRO, ROOT, refusal, run
from training_helpers import (
    assert_same_tensors,
    log_of,
    results_of,
    save_small_encoder,
    saved_steps,
    write_config,
)

import run_classifier
import run_glue
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.frameworks import tf
from bertlib.models import loading
from bertlib.models.finding import find_model
from bertlib.models.weights import Weights
from bertlib.tasks.classification import glue, glue_checks, glue_published, glue_trials, reuse
from bertlib.training import steps

SENTENCES = ["the cat sat", "a dog ran home", "it rained all day", "we like the sea", "so it is"]


def write_task(data_dir, name, rows=12, test_rows=3):
    """Files with the task's own columns."""
    task = glue.find_task(name)
    folder = data_dir / task.folder
    folder.mkdir(parents=True, exist_ok=True)
    for split in task.all_splits:
        if split.suffix == "_diagnostic" and split.file != "diagnostic.tsv":
            continue
        layout = split.layout
        lines = [[f"column{n}" for n in range(layout.least_width)]] if layout.has_header else []
        for row in range(test_rows if split.kind == "test" else rows):
            cells = [str(row)] * layout.least_width
            for number, column in enumerate(layout.texts):
                cells[column] = SENTENCES[(row + number * row // 5) % 5]
            if layout.label is not None:
                labels = task.labels or ("0.5", "4.0", "2.2")
                cells[layout.label] = labels[row % len(labels)]
            lines.append(cells)
        (folder / split.file).write_text("".join("\t".join(cells) + "\n" for cells in lines))
    return folder


def table(flags, name):
    with open(flags["output_dir"] / name, newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def submission(flags):
    with zipfile.ZipFile(flags["output_dir"] / "submission.zip") as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def with_weights(flags):
    paths = flags["output_dir"].glob("*/*/model.ckpt-*")
    return sorted({f"{path.parent.parent.name}/{path.parent.name}" for path in paths})


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    dropout = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
    return save_small_encoder(tmp_path_factory.mktemp("encoder"), **dropout)


@pytest.fixture
def flags(tmp_path, encoder):
    for name in ("sts-b", "mnli", "rte"):
        write_task(tmp_path / "the data", name)
    return {
        "data_dir": tmp_path / "the data",
        "init_checkpoint": encoder,
        "output_dir": tmp_path / "my runs",
    }


# Real training.


def count_calls(monkeypatch, owner, name):
    calls = []
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(1) or original(*a, **k))
    return calls


def test_runs_that_share_a_model_have_their_own_commands_weights(flags, tmp_path, monkeypatch):
    for name in ("qqp", "qnli"):
        write_task(flags["data_dir"], name)
    common = {"optimizer": "adamw", "warmup_proportion": 0.3, "max_seq_length": 16}
    grid = {"learning_rates": "1e-2,3e-3", "batch_sizes": "4,6", "epochs": "1,2", "seeds": "1,2"}
    with monkeypatch.context() as patch:
        patch.setattr(glue_trials, "prune", lambda *_: None)
        traces = count_calls(patch, steps.TrainStep, "_on_all_replicas")
        readings = count_calls(patch, reuse, "read_splits")
        patch.delattr(tf.random, "set_seed")  # which makes TensorFlow compile again, and leak
        loadings = count_calls(patch, loading, "load_model")
        run(run_glue, tasks="qqp,qnli", do_predict=False, **grid, **common, **flags)
    assert len(with_weights(flags)) == 32
    # One for each batch size; for each task; and for each task and seed.
    assert (len(traces), len(readings), len(loadings)) == (2, 2, 4)

    for task, rate, size, epochs, seed in [("QQP", 3e-3, 4, 2, 1), ("QNLI", 1e-2, 6, 1, 2)]:
        alone = tmp_path / task
        run(
            run_classifier,
            "--do_train",
            "--do_eval",
            task_name=task,
            data_dir=flags["data_dir"] / task,
            init_checkpoint=flags["init_checkpoint"],
            output_dir=alone,
            learning_rate=rate,
            train_batch_size=size,
            num_train_epochs=epochs,
            random_seed=seed,
            **common,
        )
        swept = flags["output_dir"] / task / f"lr{rate}_batch{size}_epochs{epochs}_seed{seed}"
        assert_same_tensors(swept, alone, tolerance=0)
        assert log_of(swept) == log_of(alone)
        assert results_of(swept) == results_of(alone)
        records = [json.loads((path / "bert_record.json").read_text()) for path in (swept, alone)]
        for record in records:
            del record["flags"]["output_dir"], record["flags"]["task_name"]
        assert records[0] == records[1]


def test_a_diverged_run_and_a_stop_leave_no_trace_in_the_weights(flags, capsys, monkeypatch):
    flags |= {"tasks": "mnli", "batch_sizes": 4, "epochs": 2, "max_seq_length": 16}
    monkeypatch.setattr(glue_trials, "prune", lambda *_: None)
    take_step = steps.TrainStep.__call__
    fourth_steps = []

    def stop_in_the_second_sound_run(self, batch, step, *arguments):
        result = take_step(self, batch, step, *arguments)
        if step == 3 and result.learning_rate < 1:
            fourth_steps.append(step)
            if len(fourth_steps) == 2:
                signal.raise_signal(signal.SIGTERM)
        return result

    # The two sound rates are the same in float32, so the first shows what the second must give.
    rates = "1e30,0.01,0.0100000000001"
    monkeypatch.setattr(steps.TrainStep, "__call__", stop_in_the_second_sound_run)
    with pytest.raises(SystemExit) as stop:
        run(run_glue, learning_rates=rates, **flags)
    whole, stopped = sorted((flags["output_dir"] / "MNLI").glob("lr0.01*seed1"), reverse=True)
    assert (stop.value.code, saved_steps(whole), saved_steps(stopped)) == (143, [6], [4])
    states = [row["dev scores"].split()[0] for row in table(flags, "scores.tsv")]
    assert states == ["accuracy", "unfinished", "failed"]

    run(run_glue, learning_rates=rates.removeprefix("1e30,"), **flags)
    assert_same_tensors(whole, stopped, tolerance=0)
    assert table(flags, "summary.tsv")[0]["second metric"] == "accuracy_mismatched"
    zipped = submission(flags)
    assert list(zipped) == ["MNLI-m.tsv", "MNLI-mm.tsv", "AX.tsv"]
    assert all(len(text.splitlines()) == 4 for text in zipped.values())


def test_the_automatic_recipe_reports_what_it_chose(flags, capsys):
    flags |= {"preset": "auto", "tasks": "sts-b", "epochs": 2}
    run(run_glue, **flags)
    folder = flags["output_dir"] / "STS-B" / "auto_epochs2_seed1"
    chosen = json.loads((folder / "bert_record.json").read_text())["flags"]
    row = table(flags, "summary.tsv")[0]
    assert (chosen["recipe"], row["flags"], row["epochs"]) == ("auto", "--recipe=auto", "2")
    assert float(row["learning rate"]) == chosen["learning_rate"] != 2e-5
    assert int(row["batch size"]) == chosen["train_batch_size"]
    assert row["mean"] == f"{100 * results_of(folder)['eval_pearson']:.2f}"
    assert len(submission(flags)["STS-B.tsv"].splitlines()) == 4
    run(run_glue, **flags)
    assert "of which 1 are already finished" in capsys.readouterr().err


# The sweep's own logic.


class StandIn:
    """For the classifier's recipe. A score is the rate, plus the seed's own share of it."""

    def __init__(self):
        self.trained = []
        self.failing = {}
        self.luck = {}  # by the rate and the seed

    def __call__(self, run, read=None):
        settings = run.settings
        task = settings.task_name
        folder = Path(run.folder)
        suffixes = ["", "_mismatched"] if task == "mnli" else [""]
        if settings.do_train:
            self.trained.append(settings)
            if task in self.failing:
                raise self.failing[task]
            score = settings.learning_rate
            score += self.luck.get((score, settings.random_seed), 0)
            for name in ("model.ckpt-1.index", "model.ckpt-1.data-00000-of-00001", "checkpoint"):
                (folder / name).write_text(str(score))
            for suffix in suffixes:
                own = score / 2 if suffix else score
                text = f"eval_accuracy = {own}\neval_pearson = {own}\neval_spearman = {own / 2}\n"
                (folder / f"eval_results{suffix}.txt").write_text(text)
        if settings.do_predict:
            is_half = (folder / "model.ckpt-1.index").read_text() == "0.5"
            values = {
                "sts-b": ["-0.2", "2.5", "5.4"],
                "rte": ["entailment" if is_half else "not_entailment"] * 3,
                "mnli": ["neutral"] * 3,
            }[task]
            text = "row\tprediction\n" + "".join(f"{n}\t{v}\n" for n, v in enumerate(values))
            for suffix in [*suffixes, "_diagnostic"]:
                (folder / f"test_predictions{suffix}.tsv").write_text(text)


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(run_classifier, "classify", StandIn())
    return run_classifier.classify


def test_only_the_best_runs_keep_their_weights_and_fill_the_zip(flags, stand_in, capsys):
    run(run_glue, learning_rates="0.25,0.5,0.125", **flags)
    best = [f"{task}/lr0.5_epochs3_seed1" for task in ("MNLI", "RTE", "STS-B")]
    assert with_weights(flags) == best
    assert len(list(flags["output_dir"].glob("*/*/eval_results.txt"))) == 9
    scores = table(flags, "scores.tsv")
    assert sorted(f"{row['task']}/{row['run']}" for row in scores if row["best"]) == best
    assert scores[5]["dev scores"] == "accuracy 0.5000, accuracy_mismatched 0.2500"
    zipped = submission(flags)
    assert list(zipped) == ["STS-B.tsv", "RTE.tsv", "MNLI-m.tsv", "MNLI-mm.tsv", "AX.tsv"]
    assert zipped["STS-B.tsv"] == "index\tprediction\n0\t0.000\n1\t2.500\n2\t5.000\n"
    assert zipped["RTE.tsv"].split()[3::2] == ["entailment"] * 3
    messages = capsys.readouterr().err
    assert "lacks CoLA.tsv, SST-2.tsv, MRPC.tsv, QQP.tsv, QNLI.tsv, WNLI.tsv" in messages
    assert "Run 9 of 9, about 00:00 left" in messages
    assert messages.index("left out: CoLA, SST-2, MRPC, QQP, QNLI, WNLI") < messages.index("Run 1")


def test_the_summary_has_the_best_mean_and_not_the_best_seed(flags, stand_in, capsys):
    stand_in.luck = {(0.25, 1): 0.5, (0.25, 2): -0.25, (0.5, 1): 0.1, (0.5, 2): -0.1}
    run(run_glue, learning_rates="0.25,0.5", seeds="1,2", **flags)
    stsb, mnli, rte, average = table(flags, "summary.tsv")
    assert (rte["learning rate"], rte["mean"], rte["spread"]) == ("0.5", "50.00", "14.14")
    assert (rte["seeds"], rte["best run"]) == ("2", "lr0.25_epochs3_seed1")
    assert (stsb["second mean"], mnli["glue score"]) == ("25.00", "37.50")
    assert average["mean"] == "41.67"
    shown = capsys.readouterr().out
    assert "50.00/25.00  14.14/7.07" in shown
    assert "average lacks CoLA, SST-2, MRPC, QQP, QNLI, WNLI" in shown
    assert "too good" in shown and "No published figures" in shown
    assert "RTE: not comparable with GLUE's scores, since train.tsv has 12 of GLUE's 2,490" in shown

    run(run_glue, learning_rates="0.9", tasks="rte", **flags)
    rte = table(flags, "summary.tsv")[2]
    assert rte["learning rate"] == "0.5" and "fewer seeds has a higher mean" in rte["note"]
    assert "RTE/lr0.25_epochs3_seed1" not in with_weights(flags)
    assert len(submission(flags)) == 5


def test_a_score_of_nan_loses(flags, stand_in):
    stand_in.luck = {(0.25, 1): float("nan")}
    run(run_glue, learning_rates="0.25,0.5", tasks="sts-b", **flags)
    assert with_weights(flags) == ["STS-B/lr0.5_epochs3_seed1"]
    assert table(flags, "summary.tsv")[0]["mean"] == "50.00"


@pytest.mark.parametrize(
    ("arguments", "rates", "sizes", "epochs"),
    [
        ([], [2e-5], [32], 3),
        (["--preset=paper"], [5e-5, 4e-5, 3e-5, 2e-5], [32], 3),
        (["--preset=miniatures"], [3e-4, 1e-4, 5e-5, 3e-5], [8, 16, 32, 64, 128], 4),
        (["--preset=miniatures", "--batch_sizes=8", "--learning_rate=1"], [1], [8], 4),
        (["--", "--train_batch_size=16"], [2e-5], [16], 3),
    ],
)
def test_the_grid(flags, stand_in, arguments, rates, sizes, epochs):
    run(run_glue, *arguments, tasks="rte", **flags)
    grid = [(s.learning_rate, s.train_batch_size, s.num_train_epochs) for s in stand_in.trained]
    assert grid == [(rate, size, epochs) for rate in rates for size in sizes]


@pytest.mark.parametrize("error", [UserError("It diverged."), RuntimeError("It diverged.")])
def test_a_failed_run_spares_the_others_and_alone_is_repeated(flags, stand_in, capsys, error):
    stand_in.failing = {"sts-b": error}
    assert "STS-B" in refusal(capsys, run_glue, **flags)
    assert "RTE.tsv" in submission(flags) and "STS-B.tsv" not in submission(flags)
    stand_in.failing = {}
    run(run_glue, **flags)
    assert [each.task_name for each in stand_in.trained] == ["sts-b", "mnli", "rte", "sts-b"]


def test_a_kill_at_any_write_loses_nothing(flags, stand_in, monkeypatch):
    flags |= {"tasks": "rte", "learning_rates": "0.25,0.5,0.125"}
    writes_left = 0

    def mortal(function):
        def write(*arguments):
            nonlocal writes_left
            writes_left -= 1
            if writes_left < 0:
                raise KeyboardInterrupt
            return function(*arguments)

        return write

    monkeypatch.setattr(glue_trials.Trial, "save", mortal(glue_trials.Trial.save))
    remove = files.remove
    mortal_remove = mortal(remove)
    monkeypatch.setattr(files, "remove", lambda p: (mortal_remove if "ckpt" in p else remove)(p))
    for count in range(12):  # each run's two records, and each loser's two files and its record
        shutil.rmtree(flags["output_dir"], ignore_errors=True)
        writes_left = count
        with pytest.raises(SystemExit):
            run(run_glue, **flags)
        writes_left = 100
        run(run_glue, **flags)
        assert with_weights(flags) == ["RTE/lr0.5_epochs3_seed1"]
        assert [row["score"] for row in table(flags, "scores.tsv")] == ["0.125", "0.25", "0.5"]
        assert submission(flags)["RTE.tsv"].split()[3] == "entailment"


def test_weights_that_a_user_trains_again_stay(flags, stand_in):
    flags |= {"tasks": "rte"}
    run(run_glue, learning_rates="0.25,0.5", **flags)
    (flags["output_dir"] / "RTE/lr0.25_epochs3_seed1/model.ckpt-1.index").touch()
    run(run_glue, learning_rates="0.25,0.5,0.75", **flags)
    assert with_weights(flags) == ["RTE/lr0.25_epochs3_seed1", "RTE/lr0.75_epochs3_seed1"]


def test_a_folder_of_the_earlier_sweep_goes_on_and_keeps_its_weights(flags, stand_in, capsys):
    for rate, is_finished in [(0.25, True), (0.125, False)]:
        folder = flags["output_dir"] / "RTE" / f"lr{rate}_epochs3_seed1"
        folder.mkdir(parents=True)
        (folder / "model.ckpt-1.index").touch()
        (folder / "eval_results.txt").write_text("eval_accuracy = 0.25\n")
        record = {
            "task_name": "rte",
            "learning_rate": rate,
            "seed": 1,
            "epochs": 3.0,
            "model": str(flags["init_checkpoint"]),
            "data_dir": str(flags["data_dir"] / "RTE"),
            "extra_flags": ["--train_batch_size", "16", "--optimizer=adamw"],
            "seconds": 40.0,
            "is_finished": is_finished,
        }
        Path(f"{folder}.json").write_text(json.dumps(record))
    flags |= {"tasks": "rte", "learning_rates": "0.25,0.125,0.5"}
    assert "(--optimizer=adamw)" in refusal(
        capsys, run_glue, "--", "--train_batch_size=16", **flags
    )

    run(run_glue, "--", "--train_batch_size=16", "--optimizer=adamw", **flags)
    assert [each.learning_rate for each in stand_in.trained] == [0.125, 0.5]
    assert with_weights(flags) == [f"RTE/lr{rate}_epochs3_seed1" for rate in (0.125, 0.25, 0.5)]
    assert [row["seconds"] for row in table(flags, "scores.tsv")] == ["40", "40", "0"]

    run(run_glue, **flags)  # at the usual batch size, whose names are taken
    assert stand_in.trained[2].output_dir.endswith("lr0.25_batch32_epochs3_seed1")


def test_results_of_other_settings_are_not_passed_off(flags, stand_in, capsys, tmp_path):
    run(run_glue, tasks="rte", **flags)
    assert "other flags (none)" in refusal(capsys, run_glue, weight_decay=0, **flags)
    other = flags | {"init_checkpoint": MICRO}
    assert "another model" in refusal(capsys, run_glue, tasks="mnli", **other)
    moved = flags | {"data_dir": shutil.copytree(flags["data_dir"], tmp_path / "moved")}
    run(run_glue, tasks="rte", save_checkpoints_steps=5, **moved)
    write_task(flags["data_dir"], "rte", rows=13)
    assert "other data" in refusal(capsys, run_glue, seeds=2, **flags)
    assert len(stand_in.trained) == 1


def test_no_run_writes_through_a_link_or_beside_another_sweep(flags, stand_in, capsys, tmp_path):
    with files.training_lock(str(flags["output_dir"] / "MNLI")):
        assert "Another sweep" in refusal(capsys, run_glue, **flags)
        run(run_glue, tasks="sts-b", **flags)
    (tmp_path / "elsewhere").mkdir()
    (flags["output_dir"] / "RTE").symlink_to(tmp_path / "elsewhere")
    assert "RTE is a link" in refusal(capsys, run_glue, **flags)
    assert list((tmp_path / "elsewhere").iterdir()) == []


def test_the_time_left_follows_the_runs_most_alike():
    def trial(task, size, epochs, seconds=0):
        return glue_trials.Trial(
            "", task, 1.0, size, epochs, 1, {}, "", "", seconds=seconds, is_finished=seconds > 0
        )

    data = {
        name: glue_checks.TaskData(None, "", {}, characters, "", "")
        for name, characters in [("rte", 100), ("qqp", 1000)]
    }
    finished = [trial("rte", 8, 1, seconds=30), trial("rte", 64, 1, seconds=10)]
    waiting = [trial("rte", 8, 2), trial("qqp", 64, 1), trial("rte", 16, 1)]
    assert glue_trials.seconds_left(waiting, waiting, data) is None
    assert glue_trials.seconds_left(finished + waiting, waiting, data) == 60 + 100 + 20


# What is refused before the first run.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tasks=cola"], "no folder CoLA"),
        (["--seeds=one"], "--seeds is 'one'"),
        (["--batch_sizes=8,0"], "--train_batch_size is 0"),
        (["--learning_rates=1,2", "--", "--learning_rate=1"], "Give --learning_rates alone"),
        (["--batch_size=8"], "Did you mean --batch_sizes?"),
        (["--max_seq_length=999"], "max_position_embeddings"),
        (["--early_stopping_patience=2"], "Give --eval_steps too"),
        (["--init_checkpoint=/no/model.ckpt"], "does not exist"),
        (["--train_file=own.csv"], "Give it to run_classifier.py"),
        (["--preset=auto", "--recipe=bert"], "--preset=auto is --recipe=auto"),
        (["--nodo_eval"], "Every run trains and evaluates"),
    ],
)
def test_bad_flags(flags, stand_in, capsys, arguments, message):
    assert message in refusal(capsys, run_glue, *arguments, **flags)
    assert not stand_in.trained


def test_several_machines_are_refused(flags, capsys, monkeypatch):
    cluster = {"worker": ["localhost:1", "localhost:2"]}
    config = {"cluster": cluster, "task": {"type": "worker", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    assert "one machine" in refusal(capsys, run_glue, **flags)


def test_every_damaged_task_is_named(flags, stand_in, capsys):
    def cut(path, count):
        path.write_bytes(path.read_bytes()[:-count])

    data = flags["data_dir"]
    cut(data / "RTE/train.tsv", 20)
    cut(write_task(data, "mrpc") / "test.tsv", 3)  # inside a text, so the row can still be read
    (data / "STS-B/dev.tsv").unlink()
    packed = write_task(data, "qqp") / "dev.tsv"
    packed.write_bytes(gzip.compress(packed.read_bytes())[:-9])
    write_task(data, "wnli", rows=3).rename(data / "QNLI")
    message = refusal(capsys, run_glue, **flags)
    assert "RTE/train.tsv, line 13: the row has 3 of the 4" in message
    assert "MRPC/test.tsv seems cut short: it has 3 of GLUE's 1,725 rows" in message
    assert "STS-B/dev.tsv does not exist" in message
    assert "QQP/dev.tsv: the gzip data is damaged or cut short" in message
    assert "QNLI/train.tsv, line 2: '0' is not a label" in message
    assert "give --tasks=mnli." in message
    assert not flags["output_dir"].exists()


def test_wrong_folders(flags, stand_in, capsys, monkeypatch):
    data = flags.pop("data_dir")
    assert f"{data} --tasks=RTE" in refusal(capsys, run_glue, data_dir=data / "RTE", **flags)
    assert f"Give {data}." in refusal(capsys, run_glue, data_dir=data.parent, **flags)
    assert "is no folder" in refusal(capsys, run_glue, data_dir=data / "none", **flags)
    monkeypatch.setitem(glue_checks._ROWS, "qnli", {"train": 12, "dev": 12})
    assert "the files of QNLI" in refusal(capsys, run_glue, data_dir=data, tasks="rte", **flags)


def test_a_task_without_training_data_or_test_data_is_named(flags, stand_in, capsys):
    (flags["data_dir"] / "MNLI/train.tsv").unlink()
    (flags["data_dir"] / "RTE/test.tsv").unlink()
    run(run_glue, **flags)
    before = capsys.readouterr().err.partition("Run 1")[0]
    assert "MNLI (its folder has no train.tsv)" in before and "RTE/test.tsv is missing" in before
    assert list(submission(flags)) == ["STS-B.tsv"]
    assert "MNLI/train.tsv does not exist" in refusal(capsys, run_glue, tasks="mnli", **flags)


# Published figures.


@pytest.mark.parametrize(
    ("model", "split", "figures"),
    [("BERT-Tiny", "test", "74.3/73.6"), ("BERT-Base, cased", "dev", "88.64/88.48")],
)
def test_published_figures_name_their_set(
    flags, stand_in, capsys, monkeypatch, model, split, figures
):
    digest = find_model(flags["init_checkpoint"]).read(Weights.digest)
    monkeypatch.setitem(glue_published._BY_WEIGHTS, digest, model)
    run(run_glue, tasks="sts-b", **flags)
    row = table(flags, "summary.tsv")[0]
    assert (row["published"], row["published set"]) == (figures, split)
    shown = capsys.readouterr().out
    assert f"published ({split})" in shown and figures in shown
    assert ("cannot be compared directly" in shown) == (split == "test")

    run(run_glue, tasks="rte", keep_layers=1, **flags)
    assert table(flags, "summary.tsv")[1]["published"] == ""


def test_a_model_is_never_guessed(tmp_path):
    def identify(folder, hub_name=None, layers=4, width=256):
        sizes = {"num_hidden_layers": layers, "hidden_size": width, "vocab_size": 30522}
        config = write_config(tmp_path, num_attention_heads=width // 64, **sizes)
        changes = {"folder": folder, "hub_name": hub_name, "config_file": str(config)}
        return glue_published.identify(dataclasses.replace(find_model(MICRO), **changes))

    assert identify("models/uncased_L-4_H-256_A-4/") == "BERT-Mini"
    assert identify("cache", "google/bert_uncased_L-4_H-256_A-4@abc") == "BERT-Mini"
    assert identify("cache", "other/bert_uncased_L-4_H-256_A-4@abc") is None
    assert identify("my_mini") is None
    assert identify("uncased_L-4_H-256_A-4", layers=3) is None
    assert identify("uncased_L-2_H-128_A-2", layers=2, width=128) is None  # not Tiny's weights


def test_the_shell_script_keeps_spaces(tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    python.chmod(0o755)
    command = [ROOT / "scripts" / "glue.sh", "the data", "a/model", "my runs", "--", "--a=b c"]
    environment = os.environ | {"PYTHON": str(python)}
    script, *arguments = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert Path(script).samefile(ROOT / "run_glue.py")
    own = ["--data_dir=the data", "--init_checkpoint=a/model", "--output_dir=my runs"]
    assert arguments == [*own, "--", "--a=b c"]
