"""Long documents: how they are cut, and how each way of ranking finds their passages."""

import itertools
import random
from types import SimpleNamespace

import pytest
from searching import LONG, TEXTS, WORDS, cosines, micro

from bertlib.tasks.search import documents, passages, store
from run_search import SearchIndex

BOOK = " ".join(random.Random(0).choices(WORDS[:3], k=30_000)) + " zanzibar " + LONG


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    SearchIndex(folder := tmp_path_factory.mktemp("index"), micro(), [*TEXTS, BOOK])
    return folder


def stored_passages(folder):
    return list(store.open_store(str(folder)).documents.passages())


@pytest.mark.parametrize(
    "text", [LONG * 9, "图书馆在哪里" * 700, f"a {'b' * 999} c\n\nd " * 3], ids=["en", "zh", "blob"]
)
@pytest.mark.parametrize("most", [50, 1500])
def test_passages_fit_overlap_and_cover_the_text(text, most):
    spans = passages.cut(text, lambda part: len(part) <= most)
    assert (spans[0][0], spans[-1][1]) == (0, len(text))
    assert all(stop - start <= most for start, stop in spans)
    for (start, stop), (following, _) in itertools.pairwise(spans):
        assert stop - start > 0.7 * most
        assert 0.2 <= (stop - following) / (stop - start) <= 0.5
        if text.startswith(LONG):
            assert text[stop] == text[following - 1] == " "


def test_cutting_ends_where_nothing_fits():
    assert passages.cut("abc", lambda part: not part) == [(0, 1), (1, 2), (2, 3)]
    assert passages.cut("", lambda part: not part) == [(0, 0)]


def test_each_passage_is_read_whole_after_the_prompt(tmp_path):
    prompt = "the old door " * 9
    SearchIndex(
        tmp_path / "index",
        micro(),
        [LONG, "门," * 90],
        document_prompt=prompt,
        hybrid=True,
        keyword_weight=1,
    )
    texts = stored_passages(tmp_path / "index")
    assert len(texts) > 8 and not any(r["truncated"] for r in micro().embed(texts, prompt=prompt))
    with pytest.raises(ValueError, match="leaves no room"):
        SearchIndex(tmp_path / "refused", micro(), [LONG], document_prompt=prompt * 3)


def test_a_document_scores_as_its_best_passage(folder):
    texts = stored_passages(folder)[12:]
    scores = cosines(micro(), "a pear", texts[-9:])
    by_text, by_pear = SearchIndex(folder, micro()).search([texts[-2], "a pear"], 99)
    score = pytest.approx(1, abs=1e-5)
    assert by_text[0] == {"id": "13", "score": score, "text": BOOK, "passage": texts[-2]}
    (hit,) = [hit for hit in by_pear if hit["id"] == "13"]
    assert hit["score"] > scores.max() - 1e-5


@pytest.mark.parametrize("way", [{}, {"hybrid": True}, {"approximate": True, "probes": 1}])
def test_hundreds_of_passages_crowd_out_no_document(folder, way):
    texts = stored_passages(folder)
    (hits,) = SearchIndex(folder, micro(), **way).search(texts[99], 13)
    assert len(texts) > 600 and hits[0]["id"] == "13"
    assert sorted(int(hit["id"]) for hit in hits) == list(range(1, 14))


def test_keywords_choose_the_passage_that_the_reranker_reads(folder):
    index = SearchIndex(folder, micro(), hybrid=True, keyword_weight=0.9)
    index.reranker = SimpleNamespace(scores=lambda _, texts: list(map(len, texts)))
    ((hit,),) = index.search("zanzibar", 1)
    assert "zanzibar" in hit["passage"] and hit["score"] == len(hit["passage"]) < 400


def test_truncating_reads_the_beginning_and_is_kept(tmp_path, capsys):
    SearchIndex(tmp_path, micro(), [LONG], long_texts="truncate")
    assert "1 documents are longer than the model reads" in capsys.readouterr().err
    ((hit,),) = SearchIndex(tmp_path, micro(), [LONG]).search("a pear")
    score = pytest.approx(cosines(micro(), "a pear", [LONG])[0], abs=1e-5)
    assert hit == {"id": "1", "score": score, "text": LONG}


def test_a_common_beginning_makes_no_copy(tmp_path):
    corpus = [LONG, "a map", LONG + " storm, a coin?" * 60, LONG.upper()]
    groups = SearchIndex(tmp_path, micro(), corpus).duplicates(1)
    assert [[hit["id"] for hit in group] for group in groups] == [["1", "4"]]


def test_a_document_beyond_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_LINE_LENGTH", 100)
    with pytest.raises(ValueError, match="line 2: the text has over 100 characters"):
        SearchIndex(tmp_path, micro(), ["a map", LONG])
