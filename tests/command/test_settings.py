import dataclasses
import pathlib

import numpy as np
import pytest
from absl import flags as absl_flags
from helpers import ROOT

import run_classifier
import run_squad
from bertlib import command


def test_the_flag_reference_is_current():
    scripts = [path.stem for path in ROOT.glob("*.py")]
    assert (ROOT / "docs" / "flags.md").read_text("utf-8") == command.flag_reference(scripts)


def test_flags_and_keywords_give_the_same_settings():
    flags = absl_flags.FlagValues()
    command.define(run_classifier.Settings, flags)
    flags(["x", "--text_columns=0,b", "--label_column=2", "--num_train_epochs=2", "--quoting=CSV"])
    flags.output_dir, flags.random_seed = "out", 3
    keywords = {
        "text_columns": [0, "b"],
        "label_column": 2,
        "num_train_epochs": 2,
        "quoting": "CSV",
        "output_dir": pathlib.Path("out"),
        "random_seed": np.int64(3),
        "vocab_file": None,
    }
    settings = run_classifier.Settings.of(keywords)
    assert settings == command.read(run_classifier.Settings, flags)
    assert (settings.quoting, type(settings.random_seed)) == ("csv", int)
    with pytest.raises(dataclasses.FrozenInstanceError):
        settings.random_seed = 4


@pytest.mark.parametrize(
    "values, message",
    [
        ({"lerning_rate": 1}, "Did you mean learning_rate"),
        ({"do_train": "false"}, "do_train is 'false', but must be of the type bool"),
        ({"train_batch_size": 2.5}, "of the type int"),
        ({"train_batch_size": True}, "of the type int"),
        ({"precision": "half"}, "one of float32"),
        ({"num_train_epochs": 1e308}, "num_train_epochs is 1e"),
        ({"num_train_steps": 10**400}, "num_train_steps is 1000"),
        ({"learning_rate": 10**400}, "learning_rate is"),
        ({"null_score_diff_threshold": float("nan")}, "is nan, but must be a number"),
    ],
)
def test_bad_values(values, message):
    with pytest.raises(ValueError, match=message):
        run_squad.Settings.of(values)


@pytest.mark.parametrize(
    "values, steps",
    [
        ({}, (30, 3)),
        ({"num_train_steps": 100}, (100, 10)),
        ({"num_warmup_steps": 0}, (30, 0)),
        ({"num_train_steps": 7, "num_warmup_steps": 2, "num_train_epochs": 0}, (7, 2)),
    ],
)
def test_steps_may_stand_in_for_epochs(values, steps):
    assert run_classifier.Settings.of(values | {"do_train": True}).steps(320) == steps
