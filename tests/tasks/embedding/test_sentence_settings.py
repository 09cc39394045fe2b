import json
import shutil

import numpy as np
import pytest
from helpers import ROOT, run

import export_model
from run_inference import Predictor

TEXTS = ["the baker repaired the door.", "a boat"]


def sentence_model(folder, pooling_path="1_Pooling", **general):
    shutil.copytree(ROOT / "tests/releases/v1/huggingface", folder)
    paths = {"Transformer": "", "Pooling": pooling_path, "Normalize": "2_Normalize"}
    modules = [{"type": f"sentence_transformers.models.{k}", "path": p} for k, p in paths.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_max_tokens": true}')
    (folder / "config_sentence_transformers.json").write_text(json.dumps(general))
    return folder


def embed(folder, **options):
    return np.array([result["embedding"] for result in Predictor(folder).embed(TEXTS, **options)])


def test_pooling_normalization_and_truncate_dim_are_followed_and_exported(tmp_path):
    model = sentence_model(tmp_path / "model", truncate_dim=3)
    whole = embed(model, pooling="max")
    expected = (whole / np.linalg.norm(whole, axis=1, keepdims=True))[:, :3]
    np.testing.assert_allclose(embed(model), expected, atol=1e-6)
    for name in ("huggingface", "checkpoint"):
        out = tmp_path / name
        run(export_model, init_checkpoint=model, format=name, head="encoder", output_dir=out)
        np.testing.assert_allclose(embed(out), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"truncate_dim": 0}, "truncate_dim"), ({"pooling_path": "../other"}, "outside its folder")],
)
def test_bad_settings_are_refused(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        embed(sentence_model(tmp_path / "model", **settings))
