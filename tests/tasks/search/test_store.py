"""An index's folder: its model, its formats, its caches, and a disk that is full or read-only."""

import contextlib
import json
import os
import resource
import shutil
import signal
import sqlite3
import sys
import tempfile
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import MICRO, refusal
from released_runs import V1
from searching import (
    CORPUS,
    LONG,
    OWN_FILES,
    TEXTS,
    cosines,
    micro,
    names_in,
    sentence_model,
    stored_index,
)

import run_search
from bertlib.models import hub
from bertlib.tasks.search import store
from run_inference import Predictor
from run_search import SearchIndex

MORE = [
    {"_id": f"e{n}", "title": "New", "text": f"a lantern {word}"} for n, word in enumerate("abc")
]


@pytest.fixture(scope="module")
def model():
    return micro()


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    SearchIndex(folder := tmp_path_factory.mktemp("index"), model, CORPUS)
    return folder


def manifest(folder):
    return json.loads((folder / store.MANIFEST_NAME).read_text())


def found(folder, model, corpus=None, **settings):
    (hits,) = SearchIndex(folder, model, corpus, **settings).search("a pear", 99)
    return {hit["id"]: hit["score"] for hit in hits}


def expected(model, corpus):
    scores = cosines(model, "a pear", [f"{row['title']} {row['text']}" for row in corpus])
    return pytest.approx(dict(zip([row["_id"] for row in corpus], scores, strict=True)), abs=1e-5)


def test_an_index_of_format_1_opens_and_follows_its_corpus(model, tmp_path):
    folder = stored_index(1, tmp_path / "index")
    vectors = (folder / store.VECTORS_NAME).read_bytes()
    opened = SearchIndex(folder, model)
    assert opened.search("a pear")[0][0].keys() == {"id", "score", "text"}
    assert found(folder, model) == expected(model, CORPUS)
    assert manifest(folder)["format_version"] == 1
    with pytest.raises(ValueError, match="was built with other weights"):
        SearchIndex(folder, V1 / "mrpc")
    with pytest.raises(ValueError, match="was built with --long_texts='truncate'"):
        SearchIndex(folder, model, long_texts="windows")

    assert found(folder, model, CORPUS) == expected(model, CORPUS)
    assert manifest(folder)["format_version"] == 2 and "fingerprint" not in manifest(folder)
    changed = [*CORPUS[1:], {"_id": "long", "title": "Still cut", "text": LONG}, *MORE]
    assert found(folder, model, changed) == expected(model, changed)
    assert (folder / store.VECTORS_NAME).read_bytes().startswith(vectors[96:])
    assert len(opened) == 15


def test_an_index_of_format_2_opens_with_its_passages(model, tmp_path):
    index = SearchIndex(stored_index(2, tmp_path / "index"), model)
    hits = {hit["id"]: hit for hit in index.search("a pear", 99)[0]}
    long = hits.pop("long")
    assert {name: hit["score"] for name, hit in hits.items()} == expected(model, CORPUS)
    assert long["text"] == LONG and len(long["passage"]) < len(LONG) / 2
    assert long["score"] == pytest.approx(cosines(model, "a pear", [long["passage"]])[0], abs=1e-5)


def test_format_1_knows_its_model_by_its_vectors_too(model, tmp_path):
    """Two SavedModels of one shape had the same fingerprint, and so had any two vocabularies."""
    folder = stored_index(1, tmp_path / "index")
    vocab = tmp_path / "vocab.txt"
    lines = (MICRO / "vocab.txt").read_text("utf-8").splitlines()
    vocab.write_text("\n".join(lines[:5] + lines[:4:-1]), "utf-8")
    with pytest.raises(ValueError, match="was built with other weights"):
        SearchIndex(folder, Predictor(MICRO, vocab_file=vocab))
    path = folder / store.VECTORS_NAME
    np.fromfile(path, "<f4")[::-1].tofile(path)  # as other weights would have made them
    with pytest.raises(ValueError, match="was built with other weights"):
        SearchIndex(folder, model)


def test_an_index_of_format_1_goes_on_with_the_default_prompt(model, tmp_path):
    """Format 1 put it before queries and documents, as sentence-transformers does not."""
    prompted = sentence_model(tmp_path / "model", prompts={"a": "Old "}, default_prompt_name="a")
    folder = stored_index(1, tmp_path / "index")
    keys = manifest(folder) | {"fingerprint": prompted.fingerprint()}
    (folder / store.MANIFEST_NAME).write_text(json.dumps(keys))
    for corpus in None, CORPUS, None:
        ((hit,),) = SearchIndex(folder, prompted, corpus).search(TEXTS[3], 1)
        assert (hit["id"], hit["score"]) == ("d3", pytest.approx(1, abs=1e-6))


def test_an_index_of_format_1_goes_on_with_the_originals_tokens(model, tmp_path):
    """Format 1 cut a literal [SEP] into pieces, also for a model from Hugging Face."""
    hub_model = shutil.copytree(MICRO, tmp_path / "model")
    (hub_model / "tokenizer_config.json").write_text("{}")
    keeps_sep = Predictor(hub_model)
    assert "[SEP]" in keeps_sep.tokenizer.tokenize("a [SEP]")
    folder = stored_index(1, tmp_path / "index")
    grown = [*CORPUS, {"_id": "e", "title": "New [SEP]", "text": "a lantern"}]
    for corpus in grown, None:
        assert found(folder, keeps_sep, corpus) == expected(model, grown)


def test_the_keywords_of_format_1_are_replaced(model, tmp_path):
    folder = stored_index(1, tmp_path / "index")
    (folder / "keywords-english-12").mkdir()
    (folder / "keywords-english-12" / "params.index.json").write_text("{}")
    scores = found(folder, model, hybrid=True, keyword_weight=1)
    assert [name for name, score in scores.items() if score] == ["d7"]
    assert set(names_in(folder)) == {*OWN_FILES, "keywords-v2-english-12"}


@contextlib.contextmanager
def as_a_reader(folder):
    """Permissions do not bind root, which therefore becomes nobody for a while."""
    user = os.getuid()
    for path in [folder, *folder.iterdir()]:
        path.chmod(0o555)
    try:
        if user == 0:
            os.setresuid(65534, 65534, 0)
        yield
    finally:
        if user == 0:
            os.setresuid(0, 0, 0)
        folder.chmod(0o755)


@pytest.mark.skipif(sys.platform != "linux", reason="it changes the user")
def test_a_read_only_index_of_format_1_serves_every_way(model, tmp_path, monkeypatch):
    ways = {"hybrid": True, "approximate": True}
    scores = found(stored_index(1, tmp_path / "writable"), model, **ways)
    for name in "digest", "fingerprint":  # nobody may be unable to read the checkout
        monkeypatch.setattr(model, name, Mock(return_value=getattr(model, name)()))
    with tempfile.TemporaryDirectory() as scratch:
        os.chmod(scratch, 0o755)
        folder = stored_index(1, Path(scratch) / "index")
        with as_a_reader(folder):
            assert found(folder, model, CORPUS, **ways) == scores
            with pytest.raises(ValueError, match="is read-only"):
                SearchIndex(folder, model, CORPUS + MORE)
        assert sorted(os.listdir(folder)) == OWN_FILES


def test_a_change_that_format_1_was_killed_in_is_rolled_back(model, tmp_path):
    folder = stored_index(1, tmp_path / "index")
    with contextlib.closing(sqlite3.connect(folder / store.DOCUMENTS_NAME)) as database:
        database.execute("PRAGMA cache_size = 1")  # so that the change reaches the file
        rows = [(row, str(row), "x" * 4000) for row in range(12, 99)]
        database.executemany("INSERT INTO documents VALUES (?, ?, ?)", rows)
        killed = shutil.copytree(folder, tmp_path / "killed")
    assert (killed / "documents.sqlite-journal").exists()
    assert found(killed, model) == expected(model, CORPUS)


def test_sigterm_leaves_no_unfinished_file(model, tmp_path, monkeypatch):
    folder = stored_index(2, tmp_path / "index")
    (tmp_path / "corpus.jsonl").write_text("\n".join(map(json.dumps, CORPUS)))
    monkeypatch.setattr("bertlib.tasks.search.index.load_encoder", lambda *_, **__: model)
    earlier = signal.signal(signal.SIGTERM, lambda *_: pytest.fail("The command has no handler."))
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    flags = [f"--index_dir={folder}", f"--init_checkpoint={MICRO}"]
    try:
        for flag in f"--corpus_file={tmp_path / 'corpus.jsonl'}", "--hybrid", "--approximate":
            with pytest.raises(SystemExit) as stop:
                run_search.main([*flags, flag, "--query=a"])
            assert (stop.value.code, names_in(folder)) == (143, OWN_FILES)
    finally:
        signal.signal(signal.SIGTERM, earlier)


def test_a_stopped_build_of_format_1_goes_on(model, tmp_path, capsys):
    folder = stored_index(1, tmp_path / "index")
    vectors = folder / store.VECTORS_NAME
    vectors.write_bytes(vectors.read_bytes()[:333])  # three vectors and a part of the fourth
    with pytest.raises(ValueError, match="not finished"):
        SearchIndex(folder, model)
    assert found(folder, model, CORPUS) == expected(model, CORPUS)
    assert "Embedding 9 of 12 passages" in capsys.readouterr().err


def test_vectors_do_not_outlive_their_documents(model, tmp_path):
    SearchIndex(tmp_path, model, TEXTS, hybrid=True)
    (tmp_path / store.DOCUMENTS_NAME).unlink()
    ((hit,),) = SearchIndex(tmp_path, model, TEXTS[::-1], hybrid=True).search(TEXTS[-1], 1)
    assert hit == {"id": "1", "score": pytest.approx(1), "text": TEXTS[-1], "passage": TEXTS[-1]}


def test_damaged_keywords_and_clusters_are_made_again(model, tmp_path):
    scores = found(tmp_path, model, CORPUS, hybrid=True, approximate=True)
    for path in [*tmp_path.glob("keywords-*/data*"), *tmp_path.glob("clusters-*")]:
        path.write_bytes(path.read_bytes()[:140])
    assert found(tmp_path, model, hybrid=True, approximate=True) == scores


@pytest.mark.parametrize("way", ["hybrid", "approximate"])
def test_a_full_disk_is_named(model, tmp_path, capsys, monkeypatch, way):
    SearchIndex(tmp_path, model, [f"the door {n} near gate {n + 1}" for n in range(400)])
    monkeypatch.setattr("bertlib.tasks.search.index.load_encoder", lambda *_, **__: model)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        message = refusal(capsys, run_search, index_dir=tmp_path, query="a", **{way: True})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Free some space" in message and str(tmp_path) in message
    assert names_in(tmp_path) == OWN_FILES


def test_other_settings_and_foreign_files_are_refused(model, folder, tmp_path):
    with pytest.raises(ValueError, match="was built without --pooling"):
        SearchIndex(folder, model, pooling="cls")
    (tmp_path / store.VECTORS_NAME).write_text("the user's own")
    with pytest.raises(ValueError, match=r"has vectors.f32, but no search_index.json"):
        SearchIndex(tmp_path, model, CORPUS)


def test_a_model_that_has_moved_is_asked_for_and_known(tmp_path):
    SearchIndex(tmp_path / "index", shutil.copytree(MICRO, tmp_path / "first"), CORPUS)
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    with pytest.raises(ValueError, match=r"The index .* names .*first as its .* --init_checkpoint"):
        SearchIndex(tmp_path / "index")
    assert len(SearchIndex(tmp_path / "index", moved)) == 12


def test_another_tokenizer_or_other_sentence_settings_are_refused(folder, tmp_path):
    with pytest.raises(ValueError, match="other weights or settings"):
        SearchIndex(folder, sentence_model(tmp_path / "model"))

    vocab = shutil.copytree(MICRO, tmp_path / "swapped") / "vocab.txt"
    *first, a, b = vocab.read_text("utf-8").splitlines()
    vocab.write_text("\n".join([*first, b, a, ""]), "utf-8")
    for swapped in vocab.parent, Predictor(MICRO, vocab_file=vocab):
        with pytest.raises(ValueError, match="another tokenizer"):
            SearchIndex(folder, swapped)


def test_an_index_of_a_hub_model_keeps_to_its_commit(tmp_path, monkeypatch):
    first = shutil.copytree(MICRO, tmp_path / ("a" * 40))
    second = shutil.copytree(V1 / "mrpc", tmp_path / ("b" * 40))
    commits = {"maker/model": first, f"maker/model@{first.name}": first}
    monkeypatch.setattr(hub, "download", lambda name, *_, **__: str(commits[name]))
    SearchIndex(tmp_path / "index", "maker/model", CORPUS)
    commits["maker/model"] = second
    for name in None, "maker/model":
        assert SearchIndex(tmp_path / "index", name).predictor.stored.folder == str(first)
