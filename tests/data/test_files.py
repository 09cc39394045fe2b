"""Links, leftovers, locks and object stores."""

import errno
import fcntl
import itertools
import os
import signal
import types

import pytest

from bertlib import command
from bertlib.data import files, output_files, tfrecords
from bertlib.errors import UserError
from bertlib.frameworks import tf
from bertlib.settings import BaseSettings
from bertlib.training import data_order, run_log


def append(path):
    with files.open_to_append(path) as file:
        file.write(b"new")


def hold(path):
    with files.held(str(path), "busy"):
        pass


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("target", ["precious", "absent", ".", os.devnull])
@pytest.mark.parametrize(
    "write", [lambda p: files.write_text(p, "new"), lambda p: tfrecords.write(p, []), append, hold]
)
def test_a_link_inside_a_folder_is_itself_replaced(tmp_path, write, target):
    (tmp_path / "precious").write_text("mine")
    (tmp_path / "out").mkdir()
    (path := tmp_path / "out" / "result").symlink_to(tmp_path / target)
    write(path)
    assert path.is_file() and not path.is_symlink()
    assert names_in(tmp_path) == ["out", "precious"]
    assert (tmp_path / "precious").read_text() == "mine"


def test_logs_and_summaries_stay_inside_their_folder(tmp_path):
    (out := tmp_path / "out").mkdir()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "precious").write_text("mine\n")
    (out / "eval").symlink_to(elsewhere)
    (out / "train_log.jsonl").symlink_to(elsewhere / "precious")
    os.link(elsewhere / "precious", out / "eval_log.jsonl")
    with run_log.RunLog(str(out), 0, 1, 8) as log:
        log.add_step(1, {"loss": 0.5, "learning_rate": 0.1})
        log.add_evaluation(1, {"loss": 0.25})
    assert {path.name: path.read_text() for path in elsewhere.iterdir()} == {"precious": "mine\n"}
    assert (out / "eval_log.jsonl").read_text() == '{"step": 1, "loss": 0.25}\n'
    assert names_in(out / "eval")[0].startswith("events")


def test_summaries_wait_for_the_logs_own_flush(tmp_path, monkeypatch):
    monkeypatch.setattr(run_log, "_FLUSH_SECONDS", float("inf"))

    with run_log.RunLog(str(tmp_path), 0, 200, 8) as log:
        for step in range(1, 201):
            log.add_step(step, {"loss": 0.5, "learning_rate": 0.1})
        assert names_in(tmp_path) == []
    with tfrecords.Reader(next(tmp_path.glob("events*"))) as reader:
        steps = [tf.compat.v1.Event.FromString(event).step for event in reader]
    assert steps[1:] == sorted([1, *range(10, 201, 10)] * 2)  # the first names the format


def test_an_output_that_the_user_names_may_be_a_link_or_a_pipe(tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "real")
    reader, writer = os.pipe()
    for path in (str(link), f"/dev/fd/{writer}"):
        with output_files.open_output(path) as file:
            file.write(b"new")
    assert link.is_symlink() and (tmp_path / "real").read_bytes() == os.read(reader, 9) == b"new"
    os.close(reader)
    os.close(writer)


def test_what_a_killed_writer_left_goes_after_a_day(tmp_path):
    recent, notes = ".unfinished-0123abcd-recent", ".unfinished-notes"
    old = [".unfinished-0123abcd-old", ".unfinished-0123abcd.7@1-old"]
    for name in (recent, notes, *old):
        (tmp_path / name).touch()
    (tmp_path / ".unfinished-a_1bcdef-" / "draft").mkdir(parents=True)
    for name in (notes, *old, ".unfinished-a_1bcdef-"):
        os.utime(tmp_path / name, (0, 0))
    with files.atomic_write(tmp_path / "slow"):
        files.write_text(tmp_path / ("n" * 255), "")
    assert names_in(tmp_path) == [recent, notes, "n" * 255, "slow"]


def test_sigterm_leaves_no_unfinished_file(tmp_path):
    def write(_settings):
        with files.atomic_folder(tmp_path / "folder"), files.atomic_write(tmp_path / "file"):
            assert len(names_in(tmp_path)) == 2
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit) as stop:
        command.run("", BaseSettings, write, [])
    assert stop.value.code == 143 and names_in(tmp_path) == []


def fill(path, name, error=None, **options):
    with files.atomic_folder(path, **options) as draft:
        files.write_text(os.path.join(draft, name), "")
        if error:
            raise error


def test_a_folder_appears_whole_or_not_at_all(tmp_path):
    folder = tmp_path / "made" / "folder"
    fill(folder, "first")
    assert folder.stat().st_mode == folder.parent.stat().st_mode
    fill(folder, "slower")
    with pytest.raises(SystemExit):
        fill(folder, "stopped", SystemExit(143), replace=True)
    assert names_in(folder) == ["first"]
    fill(folder, "second", replace=True)
    assert names_in(folder) == ["second"] and names_in(folder.parent) == ["folder"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_only_a_live_run_blocks(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(files, "HEARTBEAT_SECONDS", 0.1)
    (path := tmp_path / "lock").write_text("123\nanother-machine\n")
    with files.held(str(path), "busy"), pytest.raises(UserError, match="busy"):
        hold(path)
    assert names_in(tmp_path) == []


def test_a_remote_glob_leaves_out_hidden_files():
    for name in ("a", ".a.json", ".a.lock"):
        files.write_text(f"ram://.globbed/{name}", "x")
    assert files.expand_globs("ram://.globbed/*", "f") == ["ram://.globbed/a"]
    assert files.expand_globs("ram://.globbed/.*.json", "f") == ["ram://.globbed/.a.json"]


def test_an_unknown_scheme_is_met_with_the_known_ones():
    with pytest.raises(UserError, match="'nosuch' not implemented.*knows only .*ram://.*Mount"):
        files.read_bytes("nosuch://bucket/file")


def test_remote_records_are_fetched_once_in_the_local_order(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(data_order, "RECORDS_IN_BLOCK", 4)
    monkeypatch.setattr(data_order, "BLOCKS_IN_WINDOW", 20)
    fetched, readinto = [], files._RemoteFile.readinto
    monkeypatch.setattr(
        files._RemoteFile, "readinto", lambda *a: fetched.append(readinto(*a)) or fetched[-1]
    )

    def epoch(path):
        tfrecords.write(path, (b"%4d" % number * 1000 for number in range(800)))
        order = data_order.shuffled([data_order.RecordFile(path, 800, False)], 1, 0)
        return [record for record, *_ in itertools.islice(order, 800)]

    expected, size = epoch(str(tmp_path / "records")), 800 * 4016
    assert epoch("ram://fetched/records") == expected
    assert sum(fetched) == size
    monkeypatch.setattr(data_order.shutil, "disk_usage", lambda _: types.SimpleNamespace(free=9))
    assert epoch("ram://fetched/records") == expected
    assert sum(fetched) > 5 * size and "TMPDIR" in capsys.readouterr().err
    files.remove("ram://fetched/records")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["Hi\n", "A first sentence.\nAnother.\n"])
def test_raw_text_is_not_called_damaged(text, encoding):
    with pytest.raises(UserError, match="not a TFRecord file.*create_pretraining_data.py"):
        next(tfrecords.Reader(files.MemoryFile.holding(text.encode(encoding), "corpus.txt")))
