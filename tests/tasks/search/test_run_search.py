"""Building an index, searching it in each way, and scoring the search."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import pytrec_eval
from helpers import MICRO, refusal, run
from released_runs import V1
from searching import CASES, CORPUS, TEXTS, WORDS, cosines, micro, relabelled, sentence_model
from training_helpers import results_of

import run_search
from bertlib.evaluation import retrieval
from bertlib.models.metadata import ModelMetadata
from bertlib.tasks.search import ranking
from run_inference import Predictor
from run_search import SearchIndex


@pytest.fixture(scope="module")
def model():
    return micro()


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    SearchIndex(folder := tmp_path_factory.mktemp("index"), model, CORPUS)
    return folder


@pytest.fixture
def loaded_once(monkeypatch):
    monkeypatch.setattr("bertlib.tasks.search.index.load_encoder", lambda *_, **__: micro())


def test_two_commands_search_a_file_of_lines(model, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("\n".join([TEXTS[0], "", *TEXTS[1:], "a, b\tc"]))
    index = tmp_path / "index"
    run(run_search, init_checkpoint=MICRO, corpus_file=tmp_path / "notes.txt", index_dir=index)
    run(run_search, "--query=a pear", index_dir=index, top_k=99)
    (line,) = map(json.loads, capsys.readouterr().out.splitlines())
    texts, ids = [*TEXTS, "a, b\tc"], [1, *range(3, 15)]
    scores = cosines(model, "a pear", texts)
    assert line["results"] == [
        {
            "id": str(ids[n]),
            "score": pytest.approx(scores[n], abs=1e-5),
            "text": texts[n],
            "passage": texts[n],
        }
        for n in np.argsort(-scores)
    ]


def test_scores_equal_trec_evals_with_ties_and_grades():
    random = np.random.RandomState(0)
    names = [f"d{n}" for n in range(100)]
    found = {f"q{n}": {d: float(random.randint(30)) for d in names} for n in range(40)}
    judged = {q: {f"d{random.randint(130)}": random.randint(3) for _ in range(9)} for q in found}
    judged["q0"] = {"d1": 0}
    measures = {"ndcg_cut.10", "recall.100", "recip_rank"}
    written = pytrec_eval.parse_run(retrieval.trec_lines(found))
    theirs = list(pytrec_eval.RelevanceEvaluator(judged, measures).evaluate(written).values())
    assert retrieval.evaluate(found, judged) == pytest.approx(
        {
            "ndcg_at_10": np.mean([row["ndcg_cut_10"] for row in theirs]),
            "recall_at_100": np.mean([row["recall_100"] for row in theirs]),
            "mrr_at_10": np.mean([r["recip_rank"] * (r["recip_rank"] >= 0.1) for r in theirs]),
        }
    )


@pytest.mark.usefixtures("loaded_once")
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


def test_prompts_and_dimensions_are_kept(model, tmp_path):
    SearchIndex(tmp_path, model, TEXTS, query_prompt="a ", document_prompt="b ", dimensions=5)
    ((hit,),) = SearchIndex(tmp_path, model).search("pear", 1)
    first, second = model.embed(["a pear", f"b {hit['text']}"], normalize=True, dimensions=5)
    assert hit["score"] == pytest.approx(np.dot(first["embedding"], second["embedding"]), abs=1e-5)


def test_the_models_own_similarity_is_followed_or_refused(model, tmp_path):
    dot = sentence_model(tmp_path / "dot", similarity_fn_name="dot")
    SearchIndex(tmp_path / "index", dot, [*TEXTS, TEXTS[0]])
    index = SearchIndex(tmp_path / "index", dot)
    query, *vectors = (row["embedding"] for row in model.embed(["a pear", *TEXTS]))
    scores = {hit["text"]: hit["score"] for hit in index.search("a pear", 13)[0]}
    assert [scores[text] for text in TEXTS] == pytest.approx(np.dot(vectors, query), rel=1e-5)
    assert [[hit["id"] for hit in group] for group in index.duplicates(1)] == [["1", "13"]]
    other = sentence_model(tmp_path / "other", similarity_fn_name="manhattan")
    with pytest.raises(ValueError, match=r"similarity_fn_name .* is manhattan"):
        SearchIndex(tmp_path / "refused", other, TEXTS)


def test_a_long_query_is_told_once(model, folder, capsys, monkeypatch):
    monkeypatch.setattr(model, "warns_of_truncation", True)
    index = SearchIndex(folder, model)
    for _ in range(2):
        index.search("door " * 70)
    assert capsys.readouterr().err.count("A query is longer than the model reads") == 1


def test_hybrid_blends_with_bm25(model, folder):
    index = SearchIndex(folder, model, hybrid=True, keyword_weight=0.7)
    hits, nothing = index.search(["Harbours", "the ?"], 12)
    dense = cosines(model, "Harbours", [f"Old {text}" for text in TEXTS])
    expected = 0.3 * (dense - dense.min()) / np.ptp(dense) + 0.7 * (np.arange(12) == 11)
    assert {hit["id"]: hit["score"] for hit in hits} == pytest.approx(
        {f"d{n}": score for n, score in enumerate(expected)}, abs=1e-3
    )
    assert nothing[0]["score"] == pytest.approx(0.3)


def test_a_reranker_orders_the_best_anew_by_its_relevant_class(model, folder, tmp_path):
    cross_encoder = relabelled(tmp_path / "model", ["match", "no_match"])
    (plain,) = SearchIndex(folder, model).search("a pear", 6)
    (hits,) = SearchIndex(folder, model, reranker=cross_encoder, rerank_depth=4).search("a pear", 6)
    verdicts = Predictor(cross_encoder).classify([("a pear", hit["text"]) for hit in plain[:4]])
    scores = sorted((verdict["probabilities"]["match"] for verdict in verdicts), reverse=True)
    assert [hit["score"] for hit in hits[:4]] == pytest.approx(scores)
    assert [hit["id"] for hit in hits[4:]] == [hit["id"] for hit in plain[4:]]


@pytest.mark.parametrize(
    ("case", "name", "query", "language"),
    [
        ("keywords-unspaced", "chinese", "图书馆", "none"),
        ("keywords-unspaced", "japanese", "図書館", "english"),
        ("keywords-unspaced", "korean", "도서관", "english"),
        ("keywords-vowel-signs", "hindi", "दिल", "hindi"),
        ("keywords-unicode-forms", "decomposed", "Brückner", "english"),
        ("keywords-unicode-forms", "ligature", "certificate", "english"),
        ("keywords-unicode-forms", "full-width", "XK200", "english"),
    ],
)
def test_keywords_in_every_script(model, tmp_path, case, name, query, language):
    path = CASES / case / f"{name}.txt"
    index = SearchIndex(tmp_path, model, path, hybrid=True, keyword_weight=1, language=language)
    (hits,) = index.search(query)
    text = path.read_text("utf-8").splitlines()[2]
    assert hits[0] == {"id": "3", "score": 1, "text": text, "passage": text}
    assert [hit["score"] for hit in hits[1:]] == [0, 0]


def test_a_query_finds_its_own_document_alone_in_any_form(model, tmp_path):
    pairs = {
        "ฝน": "พรุ่งนี้ฝนจะตกหนัก",
        "ភ្លៀង": "ថ្ងៃនេះមានភ្លៀងធ្លាក់",
        "猫": "我的猫在睡觉",
        "빵": "빵을 샀습니다",
        "iphone": "新しいiPhoneを15台",
        "ｺｰﾋｰ": "朝のコーヒーです",
        "கால்": "அவன் கால் வலி",
        "கல்": "ஒரு கல்",
        "ＳＴＲＡＳＳＥ": "die Straße",
        "cafe\u0301": "ein Café",
        "istanbul": "İSTANBUL",
        "boiler": "the boi\u00adler",
        "acme": "Acme™ tools",
        "كتاب": "هذا كِتَابٌ",
        "שלום": "שָׁלוֹם",
        "خانه": "خانه\u200cها",
    }
    index = SearchIndex(tmp_path, model, list(pairs.values()), hybrid=True, keyword_weight=1)
    found = [[hit["text"] for hit in hits if hit["score"]] for hits in index.search(list(pairs))]
    assert found == [[text] for text in pairs.values()]


def test_a_corpus_that_the_model_cannot_read_is_refused(model, tmp_path):
    thai = CASES / "corpus-unknown-script" / "thai.txt"
    with pytest.raises(ValueError, match=r"thai.txt: the model cannot read.*--allow_unknown_text"):
        SearchIndex(tmp_path / "a", model, thai)
    assert len(SearchIndex(tmp_path / "a", model, TEXTS, pooling="cls")) == 12  # nothing is left
    SearchIndex(tmp_path / "b", model, thai, allow_unknown_text=True)
    assert len(SearchIndex(tmp_path / "b", model)) == 3

    by_keywords = SearchIndex(tmp_path / "c", model, thai, hybrid=True, keyword_weight=1)
    for use_of_vectors in by_keywords.duplicates, lambda: SearchIndex(tmp_path / "c", model):
        with pytest.raises(ValueError, match="the model cannot read"):
            use_of_vectors()


def test_a_few_texts_that_the_model_cannot_read_are_copies_only_if_equal(model, tmp_path):
    corpus = [*TEXTS, "ฝน", "แมว", "ข้าว", "แมว", TEXTS[0].upper()]
    groups = SearchIndex(tmp_path, model, corpus).duplicates(1)
    assert [[hit["id"] for hit in group] for group in groups] == [["1", "17"], ["14", "16"]]


def test_a_query_does_not_find_itself_when_it_is_scored(model, tmp_path):
    case = CASES / "qrels-own-id"
    index = SearchIndex(tmp_path, model, case / "corpus.jsonl", hybrid=True, keyword_weight=1)
    figures = index.evaluate(case / "queries.jsonl", case / "qrels.tsv", tmp_path)
    assert figures == {"ndcg_at_10": 1, "recall_at_100": 1, "mrr_at_10": 1}
    assert "zoo-pro Q0 zoo-pro" not in (tmp_path / "run.trec").read_text()


@pytest.mark.parametrize(
    ("name", "query", "document", "grade", "is_own"),
    [
        ("7", "Zoos  help.", "Zoos help.", 0, True),
        ("zoo-1", "Zoos help.", "A long title above it. Zoos help.", 0, True),
        ("7", "rent", "The rent is due today.", 0, False),
        ("zoo-1", "Zoos help.", "Another text.", 0, False),
        ("7", "Zoos help.", "Zoos help.", 1, False),
    ],
)
def test_which_document_is_the_query_itself(name, query, document, grade, is_own):
    assert retrieval.is_own_document(name, query, document, {name: grade}) == is_own


def test_a_judged_document_that_is_missing_is_never_found(model, tmp_path, capsys):
    case = CASES / "qrels-missing-document"
    index = SearchIndex(tmp_path, model, case / "corpus.jsonl")
    figures = index.evaluate(case / "queries.tsv", case / "qrels.tsv")
    assert figures == {"ndcg_at_10": 0.5, "recall_at_100": 0.5, "mrr_at_10": 0.5}
    assert "lacks the document of 1 of the relevant judgements" in capsys.readouterr().err
    qrels = [{"qid": 1, "docid": 101, "score": 1}, {"qid": 1, "docid": 999, "score": 0}]
    assert index.evaluate(case / "queries.tsv", qrels)["ndcg_at_10"] == 1
    assert "lacks" not in capsys.readouterr().err


def classifier(labels, **metadata):
    """As much of a Predictor as tells its classes. It gives each class its position."""
    verdict = {"label": labels[0], "probabilities": {name: at for at, name in enumerate(labels)}}
    stored = SimpleNamespace(metadata=ModelMetadata(**metadata))
    return SimpleNamespace(name="model", stored=stored, classify=lambda texts: [verdict])


PAIRS = {"own_data": {"columns": {"texts": [0, 1]}}}


@pytest.mark.parametrize(
    "labels",
    [
        "1 0", "1 -1", "1.0 0.0", "LABEL_1 LABEL_0", "True False", "yes no", "Match No-Match",
        "match mismatch", "relevant irrelevant", "duplicate not_duplicate", "similar dissimilar",
        "entailment not_entailment", "same different", "related unrelated", "positive negative",
    ],
)  # fmt: skip
def test_the_relevant_class_is_known_by_its_name(labels):
    for position, names in enumerate([labels.split(), labels.split()[::-1]]):
        assert ranking.Reranker(classifier(names, **PAIRS)).scores("a", ["b"]) == [position]


@pytest.mark.parametrize(
    ("labels", "metadata"),
    [
        (["keep", "drop"], PAIRS),
        (["1", "2"], PAIRS),
        (["0", "1", "2"], PAIRS),
        (["contradiction", "entailment", "neutral"], PAIRS),
        (["NEGATIVE", "POSITIVE"], {}),
        (["0", "1"], {"task": "cola"}),
        (["0", "1"], {"own_data": {"columns": {"texts": [0]}}}),
    ],
)
def test_other_classifiers_are_asked_for_their_relevant_class(labels, metadata):
    predictor = classifier(labels, **metadata)
    with pytest.raises(ValueError, match="Give --relevant_label"):
        ranking.Reranker(predictor)
    with pytest.raises(ValueError, match="has no such class"):
        ranking.Reranker(predictor, "other")
    assert ranking.Reranker(predictor, labels[1]).scores("a", ["b"]) == [1]


@pytest.mark.usefixtures("loaded_once")
def test_the_command_takes_the_relevant_label(folder, capsys):
    flags = {"index_dir": folder, "query": "a pear", "reranker": V1 / "classifier"}
    assert "trained on single texts" in refusal(capsys, run_search, **flags)
    run(run_search, relevant_label="glad", top_k=1, **flags)
    (hit,) = json.loads(capsys.readouterr().out)["results"]
    (verdict,) = Predictor(V1 / "classifier").classify([("a pear", hit["text"])])
    assert hit["score"] == pytest.approx(verdict["probabilities"]["glad"])


def test_exact_search_over_blocks_and_faiss_agree_with_sorting(monkeypatch):
    monkeypatch.setattr(retrieval, "BLOCK_ROWS", 64)
    monkeypatch.setattr(retrieval, "_BLOCK_QUERIES", 3)
    vectors = retrieval.normalized(np.random.RandomState(0).randn(500, 16).astype(np.float32))
    expected = list(map(set, np.argsort(-vectors[:7] @ vectors.T)[:, :5]))
    assert list(map(set, retrieval.exact(vectors, vectors[:7], 5))) == expected
    firsts = np.array([0, 1, 3, 200, 201, 260, 261, 262, 499, 500])  # of documents of many rows
    best = np.stack([run.max(1) for run in np.split(vectors[:7] @ vectors.T, firsts[1:-1], 1)], 1)
    found = retrieval.exact(vectors, vectors[:7], 5, firsts)
    assert list(map(set, found)) == list(map(set, np.argsort(-best)[:, :5]))
    clusters = ranking.cluster(vectors)
    for probes, finds_all in (99, True), (1, False):
        found = map(set, ranking.approximate(clusters, vectors[:7], 20, probes))
        assert all(map(set.issubset, expected, found)) == finds_all


def test_approximate_search_gives_exact_scores(model, folder):
    exact = SearchIndex(folder, model).search(WORDS[:2])
    assert SearchIndex(folder, model, approximate=True).search(WORDS[:2]) == exact


@pytest.mark.usefixtures("loaded_once")
def test_near_copies_are_grouped_without_chains(model, tmp_path, capsys):
    angles = np.radians([0, 90, 20, 40, 91, 200])
    vectors = np.stack([np.cos(angles), np.sin(angles)], 1)
    groups = retrieval.near_copies(vectors, math.cos(math.radians(25)))
    assert [group.tolist() for group in groups] == [[0, 2], [1, 4]]
    SearchIndex(tmp_path, model, [*TEXTS, TEXTS[3].upper()])
    run(run_search, index_dir=tmp_path, duplicates=True, duplicate_threshold=1)
    assert [hit["id"] for hit in json.loads(capsys.readouterr().out)["group"]] == ["4", "13"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "Give --corpus_file, --query"),
        ({"query": "a"}, "holds no index"),
        ({"query": "a", "duplicates": True}, "but not both"),
        ({"query": "a", "probes": 3}, "no effect without --approximate"),
        ({"query": "a", "overwrite": True}, "no effect without --corpus_file"),
        ({"query": "a", "relevant_label": "1"}, "no effect without --reranker"),
        ({"query": "a", "qrels_file": __file__}, "Give --queries_file and --output_dir"),
        ({"queries_file": __file__, "output_file": __file__}, "would be overwritten"),
        ({"queries_file": __file__, "qrels_file": __file__, "output_dir": V1 / "mrpc"}, "a model"),
    ],
)
def test_flags_that_do_not_go_together(tmp_path, capsys, flags, message):
    assert message in refusal(capsys, run_search, index_dir=tmp_path, **flags)
