"""A run that is killed, interrupted or out of space loses nothing, and ends as if it were not."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from helpers import ROOT, as_flags, command, refusal, run
from training_helpers import (
    RECORDS,
    assert_same_tensors,
    log_of,
    pretraining_flags,
    results_of,
    saved_steps,
    tensors,
)

import run_pretraining
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.models import checkpoints
from bertlib.training import run_log

pytestmark = pytest.mark.as_shipped

OPTIONS = {
    "num_train_steps": 12,  # more than one pass over the records
    "save_checkpoints_steps": 3,
    "dynamic_masking": True,
    "eval_file": RECORDS,
    "eval_steps": 4,
    "max_eval_steps": 1,
}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    run(run_pretraining, **pretraining_flags(folder, **OPTIONS))
    return folder / "out"


def assert_ends_like(undisturbed, folder):
    run(run_pretraining, **pretraining_flags(folder, **OPTIONS))
    assert_same_tensors(folder / "out", undisturbed)
    for name in ("train_log.jsonl", "eval_log.jsonl"):
        expected = [pytest.approx(line) for line in log_of(undisturbed, name)]
        assert log_of(folder / "out", name) == expected
    assert not list((folder / "out").glob(".unfinished*"))


def run_after(preamble, flags):
    """Runs the script in a new process, after some lines that set a fault up."""
    program = f"import os, signal, resource, run_pretraining\n{preamble}\nrun_pretraining.main()"
    arguments = [sys.executable, "-c", program, *as_flags(**flags)]
    return subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, timeout=300)


def test_kill_while_a_checkpoint_is_written(undisturbed, tmp_path):
    preamble = (
        "replace = os.replace\n"
        "os.replace = lambda old, new: os.kill(os.getpid(), signal.SIGKILL) "
        "if str(new).endswith('ckpt-9.index') else replace(old, new)"
    )
    assert run_after(preamble, pretraining_flags(tmp_path, **OPTIONS)).returncode == -signal.SIGKILL
    assert saved_steps(tmp_path / "out") == [3, 6]
    with open(tmp_path / "out" / "train_log.jsonl", "a") as log:
        log.write('{"step": 10, "lo')
    assert_ends_like(undisturbed, tmp_path)


def test_every_moment_of_a_save_leaves_a_whole_checkpoint(tmp_path, monkeypatch):
    folder, seen = str(tmp_path), []

    def inspecting(function):
        def wrapper(*arguments):
            function(*arguments)
            for prefix in checkpoints.newest_first(folder):
                assert tensors(prefix)["x"] == checkpoints.step_of(prefix)
            seen.append(checkpoints.newest_first(folder)[:1])

        return wrapper

    checkpoints.save(folder, 1, {"x": 1}, checkpoints.LoopState())
    for name in ("publish", "remove"):
        monkeypatch.setattr(files, name, inspecting(getattr(files, name)))
    for step in range(2, 9):
        checkpoints.save(folder, step, {"x": step}, checkpoints.LoopState(loss_scale=step))
    assert len(seen) > 40 and all(seen)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_first(undisturbed, tmp_path, monkeypatch, number):
    add_step = run_log.RunLog.add_step

    def signalling(log, step, values):
        add_step(log, step, values)
        if step == 5:
            os.kill(os.getpid(), number)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(run_log.RunLog, "add_step", signalling)
        run(run_pretraining, **pretraining_flags(tmp_path, **OPTIONS))
    assert stop.value.code == 128 + number
    assert saved_steps(tmp_path / "out") == [3, 5]
    if number == signal.SIGTERM:  # both save the same, so one goes on
        assert_ends_like(undisturbed, tmp_path)


def test_a_damaged_checkpoint_falls_back_and_a_full_disk_harms_none(undisturbed, tmp_path):
    out = shutil.copytree(undisturbed, tmp_path / "out")
    data = out / "model.ckpt-12.data-00000-of-00001"
    data.write_bytes(data.read_bytes()[:-50] + bytes(range(50)))
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    process = run_after(limit, pretraining_flags(tmp_path, **OPTIONS))
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert "model.ckpt-12 is damaged. Falling back" in process.stderr
    assert "Earlier checkpoints are whole" in process.stderr
    assert_ends_like(undisturbed, tmp_path)


def test_a_full_disk_under_a_result_file_keeps_the_old_one(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    files.write_text(tmp_path / "results", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="results"):
        files.write_text(tmp_path / "results", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"results": "old"}


def test_divergence_stops_the_run_and_saves_nothing(undisturbed, tmp_path, capsys):
    out = shutil.copytree(undisturbed, tmp_path / "out")
    flags = pretraining_flags(tmp_path, num_train_steps=20, learning_rate=1e30)
    assert "at step 14" in refusal(capsys, run_pretraining, **flags)
    assert saved_steps(out) == saved_steps(undisturbed)
    assert_same_tensors(out, undisturbed, 0)


def test_an_overflow_costs_a_step_and_the_loss_scale_is_resumed(undisturbed, tmp_path):
    out = shutil.copytree(undisturbed, tmp_path / "out")
    (out / "model.ckpt-12.state.json").write_text('{"loss_scale": 1099511627776.0}')
    for last_step in (14, 15):
        run(
            run_pretraining,
            **pretraining_flags(tmp_path, num_train_steps=last_step, precision="mixed_float16"),
        )
    assert [line["loss_scale"] for line in log_of(out)[12:]] == [2**40, 2**39, 2**38]
    before, after = tensors(undisturbed), tensors(out)
    assert [name for name in before if (before[name] != after[name]).any()] == ["global_step"]


def test_a_folder_in_use_refuses_training_but_not_evaluation(tmp_path, capsys):
    flags = pretraining_flags(tmp_path, num_train_steps=10**7, save_checkpoints_steps=50)
    out = tmp_path / "out"
    with subprocess.Popen(command("run_pretraining", **flags), stderr=subprocess.DEVNULL) as first:
        try:
            while not (out / "checkpoint").exists():
                assert first.poll() is None
                time.sleep(0.05)
            assert "Another run is training" in refusal(capsys, run_pretraining, **flags)
            run(
                run_pretraining, **flags | {"do_train": False, "do_eval": True, "max_eval_steps": 1}
            )
            assert results_of(out)["global_step"] >= 50
        finally:
            first.kill()
    run(run_pretraining, **flags | {"num_train_steps": 1})
    assert "Nothing was trained" in capsys.readouterr().err


def test_a_folder_behind_gfile_resumes(undisturbed, tmp_path):
    out = shutil.copytree(undisturbed, tmp_path / "out")
    (out / "checkpoint").write_text('model_checkpoint_path: "/moved/model.ckpt-6"\n')
    remote = {"output_dir": f"file://{out}", "input_file": f"file://{RECORDS}", "do_eval": True}
    run(run_pretraining, **pretraining_flags(tmp_path, **OPTIONS, **remote))
    assert_same_tensors(out, undisturbed)
    assert log_of(out) == [pytest.approx(line) for line in log_of(undisturbed)]
    assert results_of(out)["global_step"] == 12


def test_the_lock_of_an_object_store(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "HEARTBEAT_SECONDS", 0.3)
    (tmp_path / files.LOCK_NAME).write_text("the last beat of a dead run")
    folder = f"file://{tmp_path}"
    with files.training_lock(folder), pytest.raises(UserError, match="Another run"):
        files.training_lock(folder).__enter__()
    assert not list(tmp_path.iterdir())
