"""Hub names, through the real client, against a small hub on this machine."""

import hashlib
import http.server
import json
import os
import threading
import urllib.parse

import numpy as np
import pytest
from export_helpers import add_sentence_settings
from helpers import MICRO, ROOT, refusal, run, unpack_into
from huggingface_hub import constants, errors, hf_hub_download, snapshot_download
from test_huggingface_heads import sharded
from test_models_on_disk import INPUTS, REFERENCE, hugging_face_folder

import export_model
import modeling
import run_classifier
import run_inference
from bertlib.errors import UserError
from bertlib.models import sentence_settings
from bertlib.models.finding import find_model


def sha(data):
    return hashlib.sha1(data).hexdigest()


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        path = urllib.parse.urlsplit(self.path).path.removeprefix("/api/models")
        _, _, name, action, revision, *file = map(urllib.parse.unquote, path.split("/"))
        revisions = self.server.models.get(name, {})
        revision = self.server.moved.get(revision, revision)
        commits = {sha(key.encode()): folder for key, folder in revisions.items()}
        commit = revision if revision in commits else sha(revision.encode())
        if commit not in commits:
            return self.fail(404, "RevisionNotFound" if revisions else "RepoNotFound")
        folder = commits[commit]
        if action == "revision":
            body = json.dumps({"id": f"us/{name}", "sha": commit}).encode()
        elif action == "tree":
            paths = [str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file()]
            entries = [
                {"type": "file", "path": path, "size": len(data), "oid": sha(data)}
                for path in paths
                for data in [(folder / path).read_bytes()]
            ]
            body = json.dumps(entries).encode()
        elif name == "gated":  # whose list of files is public
            return self.fail(401, "GatedRepo")
        elif not folder.joinpath(*file).exists():
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b"")
        else:
            self.server.fetched.add("/".join(file))
            body = folder.joinpath(*file).read_bytes()
        self.answer(200, {"X-Repo-Commit": commit, "ETag": sha(body)}, body)

    do_HEAD = do_GET

    def fail(self, status, code):
        self.answer(status, {"X-Error-Code": code}, b"")

    def answer(self, status, headers, body):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.models, server.fetched, server.requests = {}, set(), 0
        server.moved = {}  # branches that now stand for another revision
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def revisions(hub, tmp_path):
    """The main branch has the micro model rounded, and the others have it as it is."""
    exact = hugging_face_folder(tmp_path / "exact")
    rounded = hugging_face_folder(tmp_path / "rounded", dtype=np.float16)
    hub.models["bert"] = {"main": rounded, "v1.0": exact, "refs/pr/3": exact}


@pytest.mark.parametrize("revision", ["", "@v1.0", "@refs/pr/3", f"@{sha(b'v1.0')}"])
def test_a_name_pins_a_revision_also_offline(revisions, monkeypatch, revision):
    online = find_model("us/bert" + revision)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model = modeling.BertModel.from_pretrained("us/bert" + revision)
    assert model.origin.folder == online.folder == find_model(online.hub_name).folder
    assert online.hub_name == f"us/bert@{os.path.basename(online.folder)}"
    error = np.abs(model(INPUTS)["pooled_output"] - REFERENCE["pooled_output"]).max()
    assert (error < 1e-4) == bool(revision)


def test_a_converted_model_asks_the_hub_only_at_main(revisions, hub, real_auto):
    def commit(name):
        predictor = run_inference.Predictor(name)
        assert predictor.name == name and predictor.max_tokens("embed") == 64
        return predictor.stored.hub_name.removeprefix("us/bert@")

    assert commit("us/bert") == sha(b"main")
    hub.moved, hub.requests = {"main": "v1.0"}, 0
    assert commit("us/bert") == commit(f"us/bert@{sha(b'main')}") == sha(b"main")
    assert hub.requests == 0
    assert commit("us/bert@main") == sha(b"v1.0")
    hub.requests = 0
    assert (commit("us/bert"), hub.requests) == (sha(b"v1.0"), 0)

    os.remove(os.path.join(find_model("us/bert").folder, "model.safetensors"))
    assert commit("us/bert") == sha(b"v1.0")


def test_pooling_settings_come_from_the_pinned_revision(revisions, hub, tmp_path):
    kinds = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [{"type": f"sentence_transformers.models.{k}", "path": p} for k, p in kinds.items()]
    (tmp_path / "exact/modules.json").write_text(json.dumps(modules))
    (tmp_path / "exact/1_Pooling").mkdir()
    (tmp_path / "exact/1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    assert sentence_settings.read(find_model("us/bert@v1.0")).pooling == "cls"


@pytest.mark.parametrize("filled_by", ["transformers", "an earlier release"])
def test_half_a_cache_is_not_taken_for_a_model_without_sentence_settings(
    hub, tmp_path, monkeypatch, filled_by
):
    hub.models["bert"] = {"main": add_sentence_settings(hugging_face_folder(tmp_path / "model"))}
    names = ["config.json", "vocab.txt", "model.safetensors"]
    if filled_by == "transformers":
        for name in names:
            hf_hub_download("us/bert", name)
    else:
        snapshot_download("us/bert", allow_patterns=names)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    predictor = run_inference.Predictor("us/bert")
    with pytest.raises(UserError, match="lacks modules.json, .*Pooling/config.json"):
        predictor.embed(["a door"])
    assert len(predictor.embed(["a door"], pooling="mean")[0]["embedding"]) == 24

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    find_model("us/bert")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert sentence_settings.read(find_model("us/bert")).normalize


def test_a_cache_that_knows_of_no_sentence_settings_serves_offline(revisions, monkeypatch):
    for name in ("config.json", "vocab.txt", "model.safetensors"):
        hf_hub_download("us/bert", name)
    with pytest.raises(errors.EntryNotFoundError):
        hf_hub_download("us/bert", "modules.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert sentence_settings.read(find_model("us/bert")).pooling == "mean"


def test_shards_of_any_name_are_fetched(hub, tmp_path):
    folder = sharded(tmp_path / "model", "one.safetensors", "more/two.safetensors")
    hub.models["bert"] = {"main": folder}
    assert find_model("us/bert").digest() == find_model(folder).digest()


def test_a_run_and_an_export_remember_the_revision(revisions, tmp_path, capsys):
    name, output = "us/bert@v1.0", tmp_path / "out"
    flags = {"task_name": "mrpc", "data_dir": MICRO / "MRPC", "output_dir": output}
    flags |= {"do_train": True, "num_train_steps": 1, "train_batch_size": 32, "max_seq_length": 16}
    run(run_classifier, init_checkpoint=name, **flags)
    message = refusal(capsys, run_classifier, init_checkpoint="us/bert", **flags)
    assert "did not start from us/bert." in message
    run(run_classifier, **flags)
    assert find_model(output).metadata.base_model == name
    for index, source in enumerate((name, output)):
        exported = tmp_path / f"export{index}"
        run(export_model, init_checkpoint=source, format="checkpoint", output_dir=exported)
        assert json.loads((exported / "export.json").read_text())["base_model"] == name


@pytest.mark.parametrize(
    "name, cause",
    [
        ("gated", "gated model. Accept its terms"),
        ("pickled", "pytorch_model.bin, a pickled PyTorch file"),
        ("pickled@v9", "no such revision"),
        ("absent", "no model of that name"),
    ],
)
def test_what_the_hub_cannot_give(hub, tmp_path, name, cause):
    folder = hugging_face_folder(tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    hub.models |= {"gated": {"main": folder}, "pickled": {"main": folder}}
    with pytest.raises(UserError, match=cause):
        find_model(f"us/{name}")
    assert "pytorch_model.bin" not in hub.fetched


@pytest.mark.parametrize("name", ["h5_classifier", "h5_sharded", "preset_classifier"])
def test_tensorflows_formats_come_from_the_hub_too(hub, tmp_path, name):
    unpack_into(tmp_path, ROOT / f"tests/models/formats/files/{name}.tar.xz")
    hub.models["bert"] = {"main": tmp_path / "model"}
    fetched, local = find_model("us/bert"), find_model(tmp_path / "model")
    local.metadata.base_model = "us/bert"
    assert (fetched.config(), fetched.metadata) == (local.config(), local.metadata)
    assert fetched.read(lambda stored: stored.shapes) == local.read(lambda stored: stored.shapes)
    assert fetched.vocab_file
