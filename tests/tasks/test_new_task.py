"""The task that docs/architecture.md adds, in a copy of the source."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from helpers import MICRO, ROOT, as_flags
from training_helpers import log_of

PROGRAM = """
import json, runpy, sys
runpy.run_path("run_counter.py", run_name="__main__")
import export_model, run_inference
export_model.main(["--init_checkpoint=out", "--format=saved_model", "--output_dir=served"])
run_inference.main(["--init_checkpoint=out", "--text=the cat sat"])
predictor = run_inference.Predictor("out", engine="onnxruntime")
print(json.dumps(predictor.predict("count", ["the cat sat"])[0]))
"""


def test_it_trains_and_is_served_and_exported(tmp_path):
    shutil.copytree(ROOT / "bertlib", tmp_path / "bertlib")
    for path in ROOT.glob("*.py"):
        shutil.copy(path, tmp_path)
    with open(tmp_path / "bertlib" / "models" / "loading.py", "a") as tables:
        tables.write('HEADS["counter"] = "run_counter:BertCounter"\n')
        tables.write('TASKS["count"] = "bertlib.tasks.counting.predicting:WordCounter"\n')
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(code)
    (tmp_path / "texts.txt").write_text("the cat sat\na dog ran\n" * 4)
    flags = as_flags(init_checkpoint=MICRO, output_dir="out", train_file="texts.txt", do_train=True)
    flags += as_flags(num_train_steps=60, learning_rate=0.01, train_batch_size=4)

    command = [sys.executable, "-c", PROGRAM, *flags]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert process.returncode == 0, process.stderr
    assert log_of(tmp_path / "out")[0]["loss"] > 4
    from_script, on_engine = (json.loads(line)["words"] for line in process.stdout.splitlines())
    assert from_script == pytest.approx(3, abs=0.3)
    assert on_engine == pytest.approx(from_script, abs=1e-4)
    assert json.loads((tmp_path / "served" / "export.json").read_text())["head"] == "counter"
