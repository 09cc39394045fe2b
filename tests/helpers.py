"""Paths and small functions that many tests share."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest

from bertlib.data import files

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "tests" / "reference"
MICRO = REFERENCE / "micro"
EXPECTED = MICRO / "expected"


def as_flags(**flags):
    return [f"--{name}={value}" for name, value in flags.items() if value is not None]


def run(script, *arguments, **flags):
    """Runs a script module's command line in this process."""
    script.main([*as_flags(**flags), *arguments])


def refusal(capsys, script, *arguments, **flags):
    """The message with which a script refuses a command line."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        run(script, *arguments, **flags)
    assert stop.value.code not in (0, None)
    output = capsys.readouterr().err
    return output[output.index("Error: ") :]


def command(script_name, **flags):
    return [sys.executable, str(ROOT / f"{script_name}.py"), *as_flags(**flags)]


def run_process(script_name, env=None, **flags):
    return subprocess.run(
        command(script_name, **flags), capture_output=True, text=True, env=env, timeout=300
    )


def read_records(*paths, compression=""):
    """Each record's features as lists, read by TensorFlow itself."""
    from bertlib.frameworks import tf

    records = tf.data.TFRecordDataset([str(path) for path in paths], compression)
    return [
        {
            name: list(getattr(feature, feature.WhichOneof("kind")).value)
            for name, feature in tf.train.Example.FromString(record).features.feature.items()
        }
        for record in records.as_numpy_iterator()
    ]


@functools.cache
def hub_file(name, filename):
    """The path of a file from the model hub. Skips the test if it cannot be had."""
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(name, filename)
    except Exception as error:
        pytest.skip(f"{name} cannot be fetched from the model hub ({type(error).__name__})")


def as_forward(function):
    """A plain function of a batch, where a model's forward pass is expected."""
    function.rows_at = lambda length: 8
    return function


def unpack_into(folder, archive):
    files.unpack(str(archive), str(folder))
