"""An index that follows its corpus, through kills and beside readers and other updates."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import hashing
import numpy as np
import pytest
from hashing import HashingEncoder, update, vector_of
from helpers import ROOT, refusal, run
from searching import CORPUS, OWN_FILES, TEXTS, micro, names_in, stored_index

import run_search
from bertlib.tasks.search import ranking, store, updating
from run_search import SearchIndex

LINES = [f"line {letter}" for letter in "abcdefgh"]
A, B, C, D, E, F, G, H = LINES
RENT = "家賃は、毎月、月末までに、振り込んでください。"


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


def with_ids(texts, ids="abcdefghij"):
    return [{"id": name, "text": text} for name, text in zip(ids, texts, strict=False)]


def content(folder):
    """All that a search depends on, or None where nothing can be searched."""
    stored = store.open_store(str(folder))
    if not (stored and stored.is_finished):
        return None
    documents = stored.documents
    return list(documents.items()), list(documents.passages()), stored.vectors.tolist()


def files_with(folder, word):
    paths = filter(Path.is_file, folder.rglob("*"))
    return [path.name for path in paths if word.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("before", "after", "changes", "embedded"),
    [
        (LINES, LINES, (0, 0, 0, 0), []),
        (LINES, ["new", *LINES], (1, 0, 0, 8), ["new"]),
        (LINES, LINES[::-1], (0, 0, 0, 8), []),
        (LINES, [A, C, D, "edited", F, G, H], (0, 1, 1, 5), ["edited"]),
        (LINES, [A, C, D, E, F, G, H, "new"], (1, 0, 1, 6), ["new"]),
        (LINES, [*LINES, A, "new", "new"], (3, 0, 0, 0), ["new"]),
        ([A, B, A, C], ["edited", B, A, C], (0, 1, 0, 0), ["edited"]),
        ([A, B, A, C], [A, B, C], (0, 0, 1, 1), []),
        (LINES, LINES[:4], (0, 0, 4, 0), []),
        (with_ids(LINES), with_ids(LINES)[::-1], (0, 0, 0, 0), []),
        (with_ids(LINES), with_ids([B, A, C, D, E, F, "x", H], "abcdefgz"), (1, 3, 1, 0), ["x"]),
        (with_ids(LINES), with_ids(["new", *LINES]), (1, 8, 0, 0), ["new"]),
        (with_ids([RENT]), with_ids([f"{RENT}以上"]), (0, 1, 0, 0), [f"{RENT}以上"]),
        (
            with_ids([A]),
            [{"id": "a", "title": "Titled", "text": A}],
            (0, 1, 0, 0),
            [f"Titled {A}"],
        ),
    ],
)
def test_an_update_counts_its_changes_and_embeds_only_new_texts(
    tmp_path, before, after, changes, embedded
):
    assert update(tmp_path / "index", before) == (len(before), 0, 0, 0)
    encoder = HashingEncoder()
    assert update(tmp_path / "index", after, encoder) == changes
    assert encoder.embedded == embedded
    update(tmp_path / "fresh", after)
    assert content(tmp_path / "index") == content(tmp_path / "fresh")
    assert names_in(tmp_path / "index") == OWN_FILES


def test_a_long_document_that_grows_keeps_its_earlier_passages(tmp_path):
    text = " ".join(f"word{n}" for n in range(300))
    update(tmp_path, [A, text])
    encoder = HashingEncoder()
    update(tmp_path, [f"{text} and more", A], encoder)
    _, passages, vectors = content(tmp_path)
    assert len(passages) > 70 and encoder.embedded in (passages[-2:-1], passages[-3:-1])
    np.testing.assert_array_equal(vectors, list(map(vector_of, passages)))


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (LINES, LINES[:3], "5 of the 8 documents in .* would go.*--overwrite"),
        (LINES, TEXTS, "8 of the 8 documents"),
        (with_ids(LINES), with_ids(TEXTS), "8 of the 8 documents"),
        (with_ids(LINES), with_ids(LINES, "ABCDEfgh"), "5 of the 8 documents"),
        (with_ids(LINES), LINES, "8 of the 8 documents .* lose their ids.*--id_column"),
        (with_ids(LINES, ["1", *"bcdefgh"]), LINES, "7 of the 8 documents"),
        (LINES, with_ids(LINES, "01234567"), "8 of the 8 documents"),
        (with_ids(["the map"]), with_ids([" ".join(TEXTS)]), "1 of the 1 documents"),
        (with_ids([RENT]), with_ids(["図書館は、毎月、十日に休みます。"]), "1 of the 1 documents"),
    ],
)
def test_over_half_goes_only_when_the_user_insists(tmp_path, before, after, message):
    update(tmp_path, before)
    earlier = content(tmp_path)
    with pytest.raises(ValueError, match=message):
        update(tmp_path, after)
    assert (content(tmp_path), names_in(tmp_path)) == (earlier, OWN_FILES)
    update(tmp_path, after, overwrite=True)
    assert len(content(tmp_path)[0]) == len(after)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "a.jsonl"),
        (b'{"text": ""}\n', "has no texts"),
        (b'{"id": 1, "text": "a"}\n{"id": 1, "text": "b"}\n', "line 2: the id '1' is there twice"),
        (b'{"text": "a"}\n' * 2000 + b'{"text": "cut', "line 2001"),
        (b'{"text": "a"}\n{"text": "caf\xe9"}\n', "line 2"),
    ],
    ids=["empty", "blank", "repeated", "cut", "undecodable"],
)
def test_a_bad_corpus_loses_nothing(tmp_path, data, message):
    update(folder := tmp_path / "index", LINES)
    earlier = content(folder)
    (tmp_path / "a.jsonl").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        update(folder, tmp_path / "a.jsonl", overwrite=True)
    assert (content(folder), names_in(folder)) == (earlier, OWN_FILES)


def test_a_stopped_build_goes_on_with_any_corpus(tmp_path, monkeypatch):
    def stop_after_four():
        if len(stopped.embedded) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(updating, "_CHUNK_PASSAGES", 2)
    stopped = HashingEncoder(stop_after_four)
    with pytest.raises(KeyboardInterrupt):
        update(tmp_path, LINES, stopped)
    with open(tmp_path / updating.PROGRESS_NAME, "ab") as file:
        file.write(b"a part of a vector")
    encoder = HashingEncoder()
    update(tmp_path, LINES[:0:-1], encoder)
    assert encoder.embedded == [H, G, F, E]
    np.testing.assert_array_equal(content(tmp_path)[2], list(map(vector_of, LINES[:0:-1])))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_a_kill_at_any_step_leaves_the_old_index_or_the_new(tmp_path):
    sources = [tmp_path / "none", stored_index(1, tmp_path / "first"), tmp_path / "second"]
    sources[0].mkdir()
    update(sources[2], CORPUS)
    corpus = [*CORPUS[:-1], {"_id": "long", "text": "a lantern, " * 9}]  # without the harbour
    subprocess.run(
        [sys.executable, hashing.__file__],
        input=json.dumps({"folders": list(map(str, sources)), "corpus": corpus}),
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        text=True,
        check=True,
        timeout=300,
    )
    for source in sources:
        copies = sorted(tmp_path.glob(f"{source.name}-*"))
        before = content(source)
        after = content(copies[-1])
        states = [[before, after].index(content(folder)) for folder in copies]
        assert states == sorted(states) and states.count(0) > 8 and states.count(1) > 3
        for folder in copies:
            update(folder, corpus)
            assert content(folder) == after
            assert not files_with(folder, "harbour")
            assert [name for name in names_in(folder) if "keywords-v2" not in name] == OWN_FILES


def test_a_reader_that_an_update_overtakes_begins_again(tmp_path, monkeypatch):
    update(tmp_path, LINES)
    mapped = store.mapped

    def update_between_documents_and_vectors(*arguments):
        monkeypatch.setattr(store, "mapped", mapped)
        update(tmp_path, LINES[::-1])
        return mapped(*arguments)

    monkeypatch.setattr(store, "mapped", update_between_documents_and_vectors)
    _, passages, vectors = content(tmp_path)
    assert passages == LINES[::-1]
    np.testing.assert_array_equal(vectors, list(map(vector_of, passages)))


def test_a_late_reader_does_not_store_deleted_words(tmp_path):
    update(tmp_path, [*LINES, "zanzibar"])
    late = store.open_store(str(tmp_path))
    update(tmp_path, LINES)
    assert ranking.Bm25(late, "none").scores("zanzibar").argmax() == 8
    assert names_in(tmp_path) == OWN_FILES


def test_a_second_update_is_refused_and_the_first_goes_on(tmp_path):
    def update_too():
        with pytest.raises(ValueError, match="Another run is building"):
            update(tmp_path, LINES[1:])

    update(tmp_path, LINES)
    assert update(tmp_path, [*LINES, "new"], HashingEncoder(update_too)).added == 1
    assert content(tmp_path)[1] == [*LINES, "new"]


def test_private_files_stay_private_and_the_users_own_stay(tmp_path):
    update(tmp_path, LINES)
    (tmp_path / store.DOCUMENTS_NAME).chmod(0o600)
    (tmp_path / "keywords-notes-2").write_text("the user's own")
    (tmp_path / "clusters-2024").mkdir()
    update(tmp_path, LINES[1:])
    assert (tmp_path / store.DOCUMENTS_NAME).stat().st_mode & 0o777 == 0o600
    assert set(names_in(tmp_path)) == {*OWN_FILES, "keywords-notes-2", "clusters-2024"}


@pytest.mark.parametrize("name", ["documents.sqlite", "clusters-8.faiss"])
def test_overwrite_spares_the_files_in_a_folder_that_is_no_index(tmp_path, name):
    (tmp_path / name).write_text("the user's own")
    with pytest.raises(ValueError, match=f"has {name}, but no search_index.json"):
        update(tmp_path, LINES, overwrite=True)
    assert files_with(tmp_path, "the user's own") == names_in(tmp_path) == [name]


def test_an_open_index_answers_throughout_and_forgets_what_is_deleted(
    tmp_path, monkeypatch, capsys
):
    def ask():
        return [hit["text"] for hit in served.search("zanzibar", 99)[0]]

    def replace_and_ask(*arguments):
        replace(*arguments)
        answers.append(sorted(ask()))

    before = [*TEXTS, "the zanzibar door"]
    after = ["a new map", *TEXTS]
    served = SearchIndex(tmp_path, micro(), before, hybrid=True, approximate=True)
    assert ask()[0] == before[-1] and len(files_with(tmp_path, "zanzibar")) == 2
    answers = []
    replace = os.replace
    monkeypatch.setattr(os, "replace", replace_and_ask)
    capsys.readouterr()
    assert SearchIndex(tmp_path, micro(), after).changes == (1, 0, 1, 12)
    states = [[sorted(before), sorted(after)].index(answer) for answer in answers]
    assert states == sorted(states) and set(states) == {0, 1}
    assert not files_with(tmp_path, "zanzibar")
    assert capsys.readouterr().err.count("Making") == 2  # by the update, and not again


def test_an_open_index_outlasts_its_folder(tmp_path, capsys):
    index = SearchIndex(folder := tmp_path / "index", micro(), TEXTS)
    SearchIndex(folder, micro(), TEXTS[1:])
    (folder / store.VECTORS_NAME).unlink()
    assert len(index.search("a map", 99)[0]) == 12
    shutil.rmtree(folder)
    assert len(index.search("a map", 99)[0]) == 12
    SearchIndex(folder, micro(), TEXTS[:5])
    assert len(index) == 5
    shutil.rmtree(folder)
    SearchIndex(folder, micro(), TEXTS[:3], dimensions=4)
    assert len(index.search("a map", 99)[0]) == 5
    assert "was built anew, with another model or other settings" in capsys.readouterr().err


def test_the_same_command_updates_and_says_so(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("bertlib.tasks.search.index.load_encoder", lambda *_, **__: micro())
    notes = tmp_path / "notes.txt"
    flags = {"init_checkpoint": "a", "corpus_file": notes, "index_dir": tmp_path / "index"}
    for lines in TEXTS, [*TEXTS[2:8], "an edited map", *TEXTS[9:]]:
        notes.write_text("\n".join(lines))
        run(run_search, **flags)
    said = capsys.readouterr().err
    assert "0 added, 1 changed, 2 removed" in said and "9 documents got another" in said
    notes.write_text("the wrong file")
    assert "give --overwrite" in refusal(capsys, run_search, **flags)
    run(run_search, overwrite=True, **flags)
    assert "holds 1 document." in capsys.readouterr().err
