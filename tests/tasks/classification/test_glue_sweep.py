import os
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT, refusal, run

from bertlib.tasks.classification import glue_sweep

# Stands in for run_classifier.py. Its score is its learning rate.
STAND_IN = r"""
import os, pathlib, sys
flags = dict(argument[2:].partition("=")[::2] for argument in sys.argv[1:])
task, out = flags["task_name"], pathlib.Path(flags["output_dir"])
with open(pathlib.Path(__file__).with_name("calls"), "a") as calls:
    print(task, flags.get("note"), file=calls)
if task == os.environ.get("FAILING_TASK"):
    sys.exit(3)
out.mkdir(parents=True, exist_ok=True)
rate = flags["learning_rate"]
predictions = {
    "sts-b": ["-0.2", "2.5", "5.4"],
    "rte": ["entailment" if rate == "0.5" else "not_entailment"],
    "mnli": ["neutral"],
}[task]
for suffix in ["", "_mismatched", "_diagnostic"] if task == "mnli" else [""]:
    keys = ["accuracy", "pearson", "spearman"]
    (out / f"eval_results{suffix}.txt").write_text("".join(f"eval_{k} = {rate}\n" for k in keys))
    rows = "".join(f"{row}\t{value}\n" for row, value in enumerate(predictions))
    if "do_predict" in flags:
        (out / f"test_predictions{suffix}.tsv").write_text("row\tprediction\n" + rows)
"""


@pytest.fixture
def flags(tmp_path):
    for name in ("RTE/test.tsv", "STS-B/test.tsv", "MNLI/test_matched.tsv"):
        (tmp_path / "the data" / name).parent.mkdir(parents=True)
        (tmp_path / "the data" / name).touch()
    (tmp_path / "stand_in.py").write_text(STAND_IN)
    return {
        "data_dir": tmp_path / "the data",
        "model": "some/model",
        "out_dir": tmp_path / "my runs",
        "classifier": tmp_path / "stand_in.py",
    }


def calls(flags):
    return flags["classifier"].with_name("calls").read_text().splitlines()


def submission(flags):
    with zipfile.ZipFile(flags["out_dir"] / "submission.zip") as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def test_the_best_runs_fill_the_zip(flags, capsys):
    run(glue_sweep, learning_rates="0.25,0.5,0.125", **flags)
    output = capsys.readouterr()
    assert submission(flags) == {
        "STS-B.tsv": "index\tprediction\n0\t0.000\n1\t2.500\n2\t5.000\n",
        "RTE.tsv": "index\tprediction\n0\tentailment\n",
        **dict.fromkeys(["MNLI-m.tsv", "MNLI-mm.tsv", "AX.tsv"], "index\tprediction\n0\tneutral\n"),
    }
    assert "lacks CoLA.tsv, SST-2.tsv, MRPC.tsv, QQP.tsv, QNLI.tsv, WNLI.tsv" in output.err
    assert len(output.out.splitlines()) == 10
    assert "accuracy 0.5000, accuracy_mismatched 0.5000  *" in output.out


def test_a_failed_run_spares_the_others_and_alone_is_repeated(flags, capsys, monkeypatch):
    monkeypatch.setenv("FAILING_TASK", "sts-b")
    assert "STS-B" in refusal(capsys, glue_sweep, **flags)
    assert "RTE.tsv" in submission(flags) and "STS-B.tsv" not in submission(flags)
    monkeypatch.delenv("FAILING_TASK")
    run(glue_sweep, **flags)
    assert [call.split()[0] for call in calls(flags)] == ["sts-b", "mnli", "rte", "sts-b"]


def test_later_commands_add_to_earlier_ones(flags):
    run(glue_sweep, tasks="rte", **flags)
    run(glue_sweep, tasks="stsb", **flags)
    assert set(submission(flags)) == {"RTE.tsv", "STS-B.tsv"}


def test_no_run_writes_through_a_linked_subfolder(flags, capsys, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    flags["out_dir"].mkdir()
    (flags["out_dir"] / "RTE").symlink_to(tmp_path / "elsewhere")
    assert "RTE is a link" in refusal(capsys, glue_sweep, **flags)
    assert list((tmp_path / "elsewhere").iterdir()) == []


def test_results_of_other_settings_are_not_passed_off(flags, capsys):
    run(glue_sweep, tasks="rte", **flags)
    assert "another OUT_DIR" in refusal(capsys, glue_sweep, "--", "--note=x", **flags)
    assert "some/model" in refusal(capsys, glue_sweep, tasks="mnli", **{**flags, "model": "other"})
    assert len(calls(flags)) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tasks=cola"], "no folder CoLA"),
        (["--seeds=one"], "--seeds is 'one'"),
        (["--", "--learning_rate=1"], "--learning_rates"),
    ],
)
def test_refusals(flags, capsys, arguments, message):
    assert message in refusal(capsys, glue_sweep, *arguments, **flags)


def test_the_shell_script_keeps_spaces(flags, tmp_path):
    command = [ROOT / "scripts" / "glue.sh", "the data", "some/model", "my runs", "--tasks=rte"]
    command += [f"--classifier={flags['classifier']}", "--", "--note=two words"]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "PYTHON": sys.executable}, check=True)
    assert calls(flags) == ["rte two words"]
    assert list(submission(flags)) == ["RTE.tsv"]
