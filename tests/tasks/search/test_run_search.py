"""Building an index, searching it in each way, and scoring the search."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import pytrec_eval
from helpers import MICRO, refusal, run
from released_runs import V1
from training_helpers import results_of

import run_search
from bertlib.data.table_files import Options
from bertlib.evaluation import retrieval
from bertlib.models import sentence_settings
from bertlib.tasks.search import documents, nearest, store
from run_inference import Predictor
from run_search import SearchIndex

WORDS = ["door", "map", "gate", "coat", "coin", "engine", "basket", "pear", "river", "station"]
WORDS += ["storm", "harbour"]
TEXTS = [f"the {word} near {WORDS[n // 2]}" for n, word in enumerate(WORDS)]
CORPUS = [{"_id": f"d{n}", "title": "Old", "text": text} for n, text in enumerate(TEXTS)]


@pytest.fixture(scope="module")
def model():
    return Predictor(MICRO)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    SearchIndex(folder := tmp_path_factory.mktemp("index"), model, CORPUS)
    return folder


def cosines(model, query, texts):
    vectors = np.array([row["embedding"] for row in model.embed([query, *texts], normalize=True)])
    return vectors[1:] @ vectors[0]


def test_two_commands_search_a_file_of_lines(model, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("\n".join([TEXTS[0], "", *TEXTS[1:], "a, b\tc"]))
    index = tmp_path / "index"
    run(run_search, init_checkpoint=MICRO, corpus_file=tmp_path / "notes.txt", index_dir=index)
    run(run_search, "--query=a pear", index_dir=index, top_k=99)
    (line,) = map(json.loads, capsys.readouterr().out.splitlines())
    texts, ids = [*TEXTS, "a, b\tc"], [1, *range(3, 15)]
    scores = cosines(model, "a pear", texts)
    assert line["results"] == [
        {"id": str(ids[n]), "score": pytest.approx(scores[n], abs=1e-5), "text": texts[n]}
        for n in np.argsort(-scores)
    ]


def test_scores_equal_trec_evals_with_ties_and_grades():
    random = np.random.RandomState(0)
    names = [f"d{n}" for n in range(100)]
    ranking = {f"q{n}": {d: float(random.randint(30)) for d in names} for n in range(40)}
    judged = {q: {f"d{random.randint(130)}": random.randint(3) for _ in range(9)} for q in ranking}
    judged["q0"] = {"d1": 0}
    measures = {"ndcg_cut.10", "recall.100", "recip_rank"}
    written = pytrec_eval.parse_run(retrieval.trec_lines(ranking))
    theirs = list(pytrec_eval.RelevanceEvaluator(judged, measures).evaluate(written).values())
    assert retrieval.evaluate(ranking, judged) == pytest.approx(
        {
            "ndcg_at_10": np.mean([row["ndcg_cut_10"] for row in theirs]),
            "recall_at_100": np.mean([row["recall_100"] for row in theirs]),
            "mrr_at_10": np.mean([r["recip_rank"] * (r["recip_rank"] >= 0.1) for r in theirs]),
        }
    )


def test_one_command_indexes_and_scores_the_judged_queries(tmp_path):
    (tmp_path / "corpus.jsonl").write_text("\n".join(map(json.dumps, CORPUS)))
    (tmp_path / "queries.tsv").write_text(f"7\tOld {TEXTS[2]}\n8\tcoins\n9\tunjudged\n")
    (tmp_path / "qrels").write_text("7 0 d2 1\n8  0 d4 2\n8 0 d0 1\n")
    paths = {"corpus_file": "corpus.jsonl", "queries_file": "queries.tsv", "qrels_file": "qrels"}
    paths |= {"index_dir": "index", "output_dir": "out"}
    run(run_search, init_checkpoint=MICRO, **{k: tmp_path / name for k, name in paths.items()})
    written = pytrec_eval.parse_run((tmp_path / "out" / "run.trec").read_text().splitlines())
    assert written.keys() == {"7", "8"} and written["7"]["d2"] == pytest.approx(1)
    judged = pytrec_eval.parse_qrel((tmp_path / "qrels").read_text().splitlines())
    theirs = pytrec_eval.RelevanceEvaluator(judged, {"ndcg_cut.10"}).evaluate(written).values()
    expected = np.mean([row["ndcg_cut_10"] for row in theirs])
    assert results_of(tmp_path / "out")["ndcg_at_10"] == pytest.approx(expected)


def test_building_goes_on_after_a_stop_and_a_corpus_may_grow(model, folder, tmp_path):
    SearchIndex(tmp_path, model, CORPUS[:9])
    vectors = tmp_path / store.VECTORS_NAME
    vectors.write_bytes(b"\0" * 96 + vectors.read_bytes()[96:333])  # the first is not made again
    with pytest.raises(ValueError, match="not finished"):
        SearchIndex(tmp_path, model)
    assert len(SearchIndex(tmp_path, model, CORPUS)) == 12
    found, whole = (np.fromfile(path / store.VECTORS_NAME, "<f4") for path in (tmp_path, folder))
    np.testing.assert_allclose(found, np.r_[np.zeros(24), whole[24:]], atol=1e-6)


def test_it_knows_its_model_wherever_that_lies_and_refuses_all_else(model, folder, tmp_path):
    shutil.copytree(MICRO, tmp_path / "moved")
    assert len(SearchIndex(folder, tmp_path / "moved")) == 12
    for arguments, message in [
        ({"model": V1 / "classifier"}, "was built with other weights"),
        ({"model": model, "pooling": "cls"}, "was built without --pooling"),
        ({"model": model, "corpus": CORPUS[::-1]}, "line 1: .* has another document here"),
        ({"model": model, "corpus": CORPUS[:3]}, "has 12 documents, but the corpus 3"),
        ({"model": model, "corpus": [*CORPUS, CORPUS[0]]}, "line 13: the id 'd0' is there twice"),
    ]:
        with pytest.raises(ValueError, match=message):
            SearchIndex(folder, **arguments)
    assert len(SearchIndex(folder, model)) == 12


def test_changed_sentence_settings_are_another_model(folder, tmp_path):
    shutil.copytree(MICRO, tmp_path / "model")
    sentence_settings.write(sentence_settings.SentenceSettings("cls"), 24, tmp_path / "model")
    with pytest.raises(ValueError, match="other weights or settings"):
        SearchIndex(folder, tmp_path / "model")


def test_vectors_do_not_outlive_their_documents(model, tmp_path):
    SearchIndex(tmp_path, model, TEXTS, hybrid=True)
    (tmp_path / store.DOCUMENTS_NAME).unlink()
    ((hit,),) = SearchIndex(tmp_path, model, TEXTS[::-1], hybrid=True).search(TEXTS[-1], 1)
    assert hit == {"id": "1", "score": pytest.approx(1), "text": TEXTS[-1]}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "2\tone, two\n1\tthree\n", {"2": "one, two", "1": "three"}),
        ("a.txt", "Hi, you\nSo, question\n", {"1": "Hi, you", "2": "So, question"}),
        ("a.csv", "query;topic_id\na;7\n", {"7": "a"}),
    ],
)
def test_forms_of_queries(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert documents.read_queries(str(tmp_path / name), None) == expected


@pytest.mark.parametrize(
    ("content", "id_column", "expected"),
    [
        ("Contents\nb\n", None, {"1": "Contents", "2": "b"}),
        ("It needs a title, text, and more\n", None, {"1": "It needs a title, text, and more"}),
        ("docno,text\n7,a\n", None, {"7": "a"}),
        ("doc_id,text\n7,a\n7,b\n", "none", {"1": "a", "2": "b"}),
    ],
)
def test_forms_of_a_corpus(tmp_path, content, id_column, expected):
    (tmp_path / "a.txt").write_text(content)
    rows = documents.read_corpus(str(tmp_path / "a.txt"), Options(), None, id_column)
    assert documents.by_id(rows) == expected


@pytest.mark.parametrize(
    "content",
    [
        "query_id,doc_id,relevance,iteration\n1,2,3,0\n",
        ",docno,qid,label\n0,2,1,3\n",
        "1 4.5 2 3\n",
        "1\t2\t3.0\n",
    ],
)
def test_forms_of_judgements(tmp_path, content):
    (tmp_path / "a").write_text(content)
    assert documents.read_judgements(str(tmp_path / "a"), None, "012", "023") == {"1": {"2": 3}}


def test_prompts_and_dimensions_are_kept(model, tmp_path):
    SearchIndex(tmp_path, model, TEXTS, query_prompt="a ", document_prompt="b ", dimensions=5)
    ((hit,),) = SearchIndex(tmp_path, model).search("pear", 1)
    first, second = model.embed(["a pear", f"b {hit['text']}"], normalize=True, dimensions=5)
    assert hit["score"] == pytest.approx(np.dot(first["embedding"], second["embedding"]), abs=1e-5)


def test_hybrid_blends_with_bm25(model, folder):
    index = SearchIndex(folder, model, hybrid=True, keyword_weight=0.7)
    hits, nothing = index.search(["Harbours", "the ?"], 12)
    dense = cosines(model, "Harbours", [f"Old {text}" for text in TEXTS])
    expected = 0.3 * (dense - dense.min()) / np.ptp(dense) + 0.7 * (np.arange(12) == 11)
    assert {hit["id"]: hit["score"] for hit in hits} == pytest.approx(
        {f"d{n}": score for n, score in enumerate(expected)}, abs=1e-3
    )
    assert nothing[0]["score"] == pytest.approx(0.3)


def test_a_reranker_orders_the_best_anew(model, folder):
    (plain,) = SearchIndex(folder, model).search("a pear", 6)
    index = SearchIndex(folder, model, reranker=V1 / "mrpc", rerank_depth=4)
    (hits,) = index.search("a pear", 6)
    verdicts = Predictor(V1 / "mrpc").classify([("a pear", hit["text"]) for hit in plain[:4]])
    scores = sorted((verdict["probabilities"]["1"] for verdict in verdicts), reverse=True)
    assert [hit["score"] for hit in hits[:4]] == pytest.approx(scores)
    assert [hit["id"] for hit in hits[4:]] == [hit["id"] for hit in plain[4:]]


def test_exact_search_over_blocks_and_faiss_agree_with_sorting(monkeypatch, tmp_path):
    monkeypatch.setattr(nearest, "_BLOCK_ROWS", 64)
    monkeypatch.setattr(nearest, "_BLOCK_QUERIES", 3)
    vectors = nearest.normalized(np.random.RandomState(0).randn(500, 16).astype(np.float32))
    expected = list(map(set, np.argsort(-vectors[:7] @ vectors.T)[:, :5]))
    assert list(map(set, nearest.exact(vectors, vectors[:7], 5))) == expected
    clusters = nearest.Clusters(vectors, str(tmp_path / "clusters"))
    for probes, finds_all in (99, True), (1, False):
        found = map(set, clusters.search(vectors[:7], 20, probes))
        assert all(map(set.issubset, expected, found)) == finds_all


def test_approximate_search_gives_exact_scores(model, folder):
    exact = SearchIndex(folder, model).search(WORDS[:2])
    assert SearchIndex(folder, model, approximate=True).search(WORDS[:2]) == exact


def test_near_copies_are_grouped_without_chains(model, tmp_path, capsys):
    angles = np.radians([0, 90, 20, 40, 91, 200])
    vectors = np.stack([np.cos(angles), np.sin(angles)], 1)
    groups = nearest.near_copies(vectors, math.cos(math.radians(25)))
    assert [group.tolist() for group in groups] == [[0, 2], [1, 4]]
    SearchIndex(tmp_path, model, [*TEXTS, TEXTS[3].upper()])
    run(run_search, index_dir=tmp_path, duplicates=True, duplicate_threshold=1)
    assert [hit["id"] for hit in json.loads(capsys.readouterr().out)["group"]] == ["4", "13"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("query-id\tcorpus-id\tscore\nq\td\t1\nq\tx\t1\n", "line 3: the id 'x' is not in the corp"),
        ("x\td\t1\n", "line 1: the id 'x' is not in the queries"),
        ("q 0 d 1\nq 0 d high\n", "line 2: the grade is 'high'"),
        ("q 0 d 1\nq 0 d 2\n", "line 2: an earlier row gives this pair another grade"),
        ("query-id\tcorpus-id\tscore\n", "has no judgements"),
    ],
)
def test_bad_judgements_are_refused_with_their_place(tmp_path, content, message):
    (tmp_path / "qrels.tsv").write_text(content)
    with pytest.raises(ValueError, match=message):
        documents.read_judgements(str(tmp_path / "qrels.tsv"), None, {"q"}, {"d"})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "Give --corpus_file, --query"),
        ({"query": "a"}, "holds no index"),
        ({"query": "a", "duplicates": True}, "but not both"),
        ({"query": "a", "probes": 3}, "no effect without --approximate"),
        ({"query": "a", "qrels_file": __file__}, "Give --queries_file and --output_dir"),
        ({"queries_file": __file__, "output_file": __file__}, "would be overwritten"),
        ({"queries_file": __file__, "qrels_file": __file__, "output_dir": V1 / "mrpc"}, "a model"),
    ],
)
def test_flags_that_do_not_go_together(tmp_path, capsys, flags, message):
    assert message in refusal(capsys, run_search, index_dir=tmp_path, **flags)


def test_an_index_of_format_version_1_opens(model):
    """Never build it again with later code."""
    (hits,) = SearchIndex(Path(__file__).with_name("index_v1"), model).search("a pear", 12)
    expected = cosines(model, "a pear", [f"Old {text}" for text in TEXTS])
    scores = {hit["id"]: hit["score"] for hit in hits}
    assert scores == pytest.approx({f"d{n}": own for n, own in enumerate(expected)}, abs=1e-5)
