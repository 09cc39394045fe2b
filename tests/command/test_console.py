"""Standard error that is closed, text that a terminal would obey, and a GPU that goes unused."""

import io
import json
import os
import subprocess
import sys

import pytest
from helpers import MICRO, ROOT

from bertlib import console
from bertlib.data import output_files
from bertlib.nn import devices

HOSTILE = "a\x1b]0;b\x07\r\x08\x7f\x9b2J\u202eé"
PROGRAM = """
import os, sys, warnings
from bertlib import console
from bertlib import command

def work(_):
    with open(sys.argv[1], "w") as file:
        {speak}
        file.write("saved")

command.run("", command.BaseSettings, work, [])
"""


@pytest.mark.parametrize("speak", ["console.warn('a'); console.say('b')", "warnings.warn('a')"])
def test_work_goes_on_when_the_reader_of_messages_has_left(tmp_path, speak):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-c", PROGRAM.format(speak=speak), tmp_path / "out"]
    subprocess.run(command, stdout=writer, stderr=writer, cwd=ROOT, check=True)
    os.close(writer)
    assert (tmp_path / "out").read_text() == "saved"


@pytest.mark.parametrize("closed", ["2>&-", "<&- >&- 2>&-"])
def test_no_file_takes_the_place_of_a_closed_standard_error(tmp_path, closed):
    program = PROGRAM.format(speak="console.say('a'); console.progress(1, 'a'); os.write(2, b'C')")
    command = ["sh", "-c", f'"$@" {closed}', "sh", sys.executable, "-c", program, tmp_path / "out"]
    assert subprocess.check_output(command, cwd=ROOT) == b""
    assert (tmp_path / "out").read_text() == "saved"


def test_control_characters_are_shown_and_not_obeyed(capsys):
    console.warn(HOSTILE)
    shown = r"a\u001b]0;b\u0007\u000d\u0008\u007f\u009b2J\u202eé"
    assert capsys.readouterr().err == f"Warning: {shown}\n"
    assert console.aligned([["a\nb", "1"], ["c", "22"]]) == "a\\u000ab   1\nc         22"
    output_files.write_json_lines(file := io.BytesIO(), [{"label": HOSTILE}], ascii_only=False)
    line = file.getvalue().decode().removesuffix("\n")
    assert line.isprintable() and "é" in line and json.loads(line) == {"label": HOSTILE}


@pytest.mark.parametrize(
    ("has_driver", "visible", "gpus", "warns"),
    [
        (True, "0", [], True),
        (True, "-1", [], False),
        (True, "0", [1], False),
        (False, "0", [], False),
    ],
)
def test_a_gpu_that_goes_unused_is_named(monkeypatch, capsys, has_driver, visible, gpus, warns):
    monkeypatch.setattr("bertlib.hardware._GPU_DRIVER_FILES", [__file__] * has_driver)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(devices.tf.config, "list_physical_devices", lambda _: gpus)
    devices._warn_of_unused_gpu.__wrapped__()
    assert ('pip install ".[cuda]"' in capsys.readouterr().err) == warns


def test_a_users_own_module_that_hides_ours_is_named(tmp_path):
    (tmp_path / "tokenization.py").write_text("")
    arguments = [sys.executable, "-m", "create_pretraining_data", "--output_file=out"]
    arguments += [f"--input_file={MICRO / 'corpus.txt'}", f"--vocab_file={MICRO / 'vocab.txt'}"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert f"The tokenization.py in {tmp_path} hides" in done.stderr


def test_importing_leaves_a_programs_frozen_objects_and_its_collector_alone():
    program = "import gc; gc.freeze(); import modeling; "
    program += "print(gc.get_freeze_count(), gc.isenabled())"
    output = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    frozen, is_enabled = output.split()
    assert int(frozen) > 1000 and is_enabled == "True"
