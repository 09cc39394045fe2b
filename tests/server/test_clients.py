"""The routes for other servers' clients, explanations, and the guards on every route."""

import asyncio
import concurrent.futures
import json
import threading

import huggingface_hub
import numpy as np
import openai
import pytest
import requests
from scipy import special
from searching import cosines, micro, sentence_model
from servers import (  # noqa: F401
    app_for,
    keywords,
    listening,
    no_key,
    post,
    released,
    untrained,
)
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from bertlib.inference import batching
from bertlib.server import service, tei_routes
from run_search import SearchIndex

DOCUMENTS = ["the storm", "the sun", "the old boat"]
LONG = "door " * 100


def hub_client(url):
    return huggingface_hub.InferenceClient(url, token="none")


@pytest.fixture(scope="module")
def encoder():
    with listening(app_for(micro())) as url:
        yield url


@pytest.fixture(scope="module")
def reranker():
    with listening(app_for(keywords("reranker"))) as url:
        yield url


def test_tokens_have_their_own_text_and_offsets_in_bytes(encoder):
    text = "Zoë 北 😀 DOOR"
    tokenizer = micro().tokenizer
    (tokens,) = post(f"{encoder}/tokenize", inputs=text)
    first, *inner, last = tokens
    special = {"special": True, "start": None, "stop": None}
    assert first == {"id": tokenizer.vocab["[CLS]"], "text": "[CLS]"} | special
    assert last == {"id": tokenizer.vocab["[SEP]"], "text": "[SEP]"} | special
    assert [[token["id"] for token in inner]] == tokenizer.encode_batch([text])
    door = {"id": tokenizer.vocab["door"], "text": "DOOR", "special": False}
    assert inner[-1] == door | {"start": 14, "stop": 18}
    assert "".join(token["text"] for token in inner) == text.replace(" ", "")
    assert all(text.encode()[t["start"] : t["stop"]].decode() == t["text"] for t in inner)
    bare, long = post(f"{encoder}/tokenize", inputs=[text, LONG], add_special_tokens=False)
    assert bare == inner and len(long) == 100


def test_prompts_count_in_tokens_and_similarities(tmp_path):
    prompts = {"query": "map ", "usual": "gate "}
    model = sentence_model(tmp_path / "model", prompts=prompts, default_prompt_name="usual")
    model.task, model.tasks = "embed", ["embed"]  # which spares the warm-up of its heads
    client = TestClient(app_for(model))
    for name, prompt in (None, "gate"), ("query", "map"):
        body = {"inputs": "door", "prompt_name": name, "add_special_tokens": False}
        (tokens,) = client.post("/tokenize", json=body).json()
        assert [(t["text"], t["start"]) for t in tokens] == [(prompt, 0), ("door", len(prompt) + 1)]
    inputs = {"source_sentence": "door", "sentences": [LONG]}
    body = {"inputs": inputs, "parameters": {"prompt_name": "query", "truncate": True}}
    expected = cosines(micro(), "map door", [f"map {LONG}"])
    assert client.post("/similarity", json=body).json() == pytest.approx(expected, abs=1e-6)


def test_decode(encoder, monkeypatch):
    (tokens,) = post(f"{encoder}/tokenize", inputs="The lanterns, old-door.")
    ids = [token["id"] for token in tokens]
    assert post(f"{encoder}/decode", ids=ids) == ["the lanterns, old - door."]
    whole = post(f"{encoder}/decode", ids=[ids, ids[:2]], skip_special_tokens=False)
    assert whole == ["[CLS] the lanterns, old - door. [SEP]", "[CLS] the"]
    assert post(f"{encoder}/decode", ids=ids[1:2] * 300) == [" ".join(["the"] * 300)]
    monkeypatch.setattr(tei_routes, "_MOST_TOKENS", 150)
    for route, body in ("decode", {"ids": [ids] * 99}), ("tokenize", {"inputs": [LONG, LONG]}):
        response = requests.post(f"{encoder}/{route}", json=body)
        assert response.status_code == 413 and "more than 150 tokens" in response.text


def test_the_hub_clients_sentence_similarity(encoder):
    expected = cosines(micro(), "a storm", DOCUMENTS)
    for url in encoder, f"{encoder}/similarity":
        actual = hub_client(url).sentence_similarity("a storm", DOCUMENTS)
        assert actual == pytest.approx(expected, abs=1e-6)


def test_the_hub_clients_fill_mask(encoder):
    text, vocab = "The [MASK] door", micro().tokenizer.vocab
    everything = micro().fill_mask(text, top_k=len(vocab))[0]["masks"][0]["candidates"]
    probabilities = {own["token"]: own["probability"] for own in everything}
    for url in encoder, f"{encoder}/fill_mask":
        found = hub_client(url).fill_mask(text, top_k=3)
        assert [own.token_str for own in found] == list(probabilities)[:3]
        assert [own.token for own in found] == [vocab[own.token_str] for own in found]
    client = hub_client(encoder)
    found = client.fill_mask(text, targets=["Storm", "##s"])
    assert {own.sequence: own.score for own in found} == pytest.approx(
        {"The storm door": probabilities["storm"], "Thes door": probabilities["##s"]}
    )
    (first,), (second,) = client.fill_mask("[MASK] or [MASK]", targets=["map"])
    assert (first.sequence, second.sequence) == ("map or [MASK]", "[MASK] or map")


def test_the_hub_clients_token_classification():
    text = "😀 The cat sat near the river in Paris."
    entities = released("tagger").tag(text)[0]["entities"]
    assert entities
    with listening(app_for(released("tagger"))) as url:
        for address in url, f"{url}/tag":
            found = hub_client(address).token_classification(text, aggregation_strategy="simple")
            assert [(e.word, e.entity_group, e.start, e.end, e.score) for e in found] == [
                (e["text"], e["label"], e["start"], e["end"], e["probability"]) for e in entities
            ]
        label = entities[0]["label"]
        others = hub_client(url).token_classification(text, ignore_labels=[label])
        assert others == [entity for entity in found if entity.entity_group != label]
        with pytest.raises(huggingface_hub.errors.HfHubHTTPError, match="aggregation_strategy"):
            hub_client(url).token_classification(text, aggregation_strategy="none")


def test_the_hub_clients_question_answering():
    question, context = "Who sat?", "😀 The cat sat on the mat near the old door."
    (expected,) = released("squad").answer(question, context, max_answer_length=2)
    with listening(app_for(released("squad"))) as url:
        for address in url, f"{url}/answer":
            found = hub_client(address).question_answering(question, context, max_answer_len=2)
            assert (found.answer, found.score) == (expected["answer"], expected["probability"])
        best = hub_client(url).question_answering(question, context, max_answer_len=2, top_k=3)
        assert released("squad").answer(question, LONG)[0]["answer"] == ""
        assert hub_client(url).question_answering(question, LONG).answer == ""
        forced = hub_client(url).question_answering(question, LONG, handle_impossible_answer=False)
    assert "door" in forced.answer
    assert best[0] == found and len({own.answer for own in best}) == 3
    assert best[0].score >= best[1].score >= best[2].score
    assert all(context[own.start : own.end] == own.answer for own in best)


def test_openais_list_of_models(encoder):
    (model,) = openai.OpenAI(base_url=f"{encoder}/v1", api_key="none").models.list()
    assert (model.id, model.object) == (micro().name, "model")


def relevance(texts):
    results = keywords("reranker").classify([("door", text) for text in texts])
    return special.expit([result["score"] for result in results])


def test_coheres_client(reranker):
    cohere = pytest.importorskip("cohere", reason="cohere is installed by .ci/run")
    scores = relevance(DOCUMENTS)
    for client_class in cohere.Client, cohere.ClientV2:
        client = client_class(api_key="none", base_url=reranker)
        results = client.rerank(model="any", query="door", documents=DOCUMENTS, top_n=2).results
        assert [own.index for own in results] == [1, 2]
        assert [own.relevance_score for own in results] == pytest.approx(scores[1:], abs=1e-6)
        with pytest.raises(cohere.UnprocessableEntityError, match="top_n"):
            client.rerank(model="any", query="door", documents=DOCUMENTS, top_n=0)
    client = cohere.Client(api_key="none", base_url=reranker)
    found = client.rerank(query="door", documents=DOCUMENTS, return_documents=True)
    assert found.results[0].document.text == "the sun"


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_coheres_bodies(reranker, version):
    url = f"{reranker}/{version}/rerank"
    scores = relevance(DOCUMENTS)
    assert post(url, model="any", query="door", documents=DOCUMENTS, top_n=2)["results"] == [
        {"index": n, "relevance_score": pytest.approx(scores[n], abs=1e-6)} for n in (1, 2)
    ]
    documents = [{"title": "storm", "text": "sun", "id": 7}, {"title": "sun", "text": "boat"}]
    for fields, best in (None, 0), (["title"], 1):
        body = {"documents": documents, "rank_fields": fields, "return_documents": True}
        assert post(url, query="door", **body)["results"][0]["document"] == documents[best]
    (found,) = post(url, query="door", documents=["the sun storm"], max_tokens_per_doc=2)["results"]
    assert found["relevance_score"] == pytest.approx(scores[1], abs=1e-6)
    (warning,) = post(url, query="door", documents=["a", LONG], top_n=9)["meta"]["warnings"]
    assert warning.startswith("Document 1 was cut")
    for body, status, message in [
        ({"documents": [LONG], "truncate": False}, 413, "Text 0 has 104 tokens"),
        ({"documents": ["a", {"title": "b"}]}, 422, "documents[1] must have text under 'text'"),
        ({"documents": [{"text": "\ud800"}], "return_documents": True}, 422, "Unicode"),
    ]:
        response = requests.post(url, json={"query": "door"} | body)
        assert response.status_code == status and message in response.json()["message"]


def test_generate():
    model = untrained("generate")
    client = TestClient(app_for(model, max_text_tokens=100))
    options = {"max_new_tokens": 3, "temperature": 1.0, "random_seed": 5}
    found = client.post("/generate", json={"inputs": DOCUMENTS} | options).json()
    assert found == model.generate(DOCUMENTS, **options)
    response = client.post("/generate", json={"inputs": "the"})
    assert response.status_code == 413 and "lower max_new_tokens" in response.text


@pytest.mark.parametrize("name", ["moods", "topics"])
def test_an_explanation_is_pythons_however_it_is_cut_into_batches(name):
    pair = ("the storm near the old door", "a quiet sun")
    client = TestClient(app_for(keywords(name), max_batch_tokens=40))
    found = client.post("/explain", json={"inputs": pair}).json()
    (expected,) = keywords(name).classify([pair], explain=True)
    words = [pytest.approx(word, abs=1e-4) for word in expected["explanation"]]
    assert words and found == expected | {"explanation": words}
    assert client.post("/explain", json={"inputs": LONG}).status_code == 413
    assert client.post("/explain", json={"inputs": LONG, "truncate": True}).json()["truncated"]


def test_a_long_explanation_is_bounded_lets_others_pass_and_can_be_dropped(monkeypatch):
    served = service.Service(keywords("long"), None, service.Limits(max_batch_tokens=256), int)
    passes, run_rows = [], batching.outputs_in_order

    def counting(forward, rows):
        passes.append(int(rows.lengths.sum()))
        return run_rows(forward, rows)

    monkeypatch.setattr(batching, "outputs_in_order", counting)
    monkeypatch.setattr(service, "_EXPLAINING_TOKENS", 1500)
    item = (f"{LONG}storm the old boat",)
    classify = service.Work("classify")

    async def play():
        whole = await served.explain(item, None)
        spent = passes.copy()
        passes.clear()
        explaining = asyncio.ensure_future(served.explain(item, None))
        for _ in range(2):
            await served.answer(classify, [("sun",)], None)
        assert not explaining.done()
        explaining.cancel()
        for _ in range(9):
            await served.answer(classify, [("sun",)], None)
        return whole, spent

    whole, spent = asyncio.run(play())
    assert max(whole["explanation"], key=lambda word: abs(word["weight"]))["word"] == "storm"
    assert max(spent) <= 256 and sum(spent) < 2.5 * 1500
    assert len([tokens for tokens in passes if tokens > 3]) <= 5 < len(spent)


def bodies_with(text, count=2):
    """For each route, a model that serves it, and a body that has this text `count` times."""
    texts = [text] * count
    documents = {"query": "a", "documents": texts}
    similarity = {"inputs": {"source_sentence": "a", "sentences": texts}}
    return {
        "/": (micro(), similarity),
        "/embed": (micro(), {"inputs": texts}),
        "/similarity": (micro(), similarity),
        "/tokenize": (micro(), {"inputs": texts}),
        "/decode": (micro(), {"ids": [[5] * len(text)] * count}),
        "/fill_mask": (micro(), {"inputs": texts}),
        "/search": (micro(), {"queries": texts}),
        "/v1/embeddings": (micro(), {"input": texts}),
        "/predict": (keywords("reranker"), {"inputs": [[text]] * count}),
        "/explain": (keywords("reranker"), {"inputs": texts}),
        "/rerank": (keywords("reranker"), {"query": "a", "texts": texts}),
        "/v1/rerank": (keywords("reranker"), documents),
        "/v2/rerank": (keywords("reranker"), documents | {"max_tokens_per_doc": 3}),
        "/tag": (released("tagger"), {"inputs": texts}),
        "/answer": (released("squad"), {"questions": texts, "contexts": "a"}),
        "/choose": (untrained("choose"), {"question": "a", "choices": texts}),
        "/generate": (untrained("generate"), {"inputs": texts, "max_new_tokens": 1}),
    }


def test_the_key_the_limits_and_the_queue_hold_on_every_route(tmp_path, monkeypatch):
    index = SearchIndex(tmp_path, micro(), DOCUMENTS)
    limits = {"max_client_batch_size": 3, "max_text_characters": 20, "payload_limit": 500}
    good, too_long, too_many = bodies_with("a"), bodies_with("a" * 21), bodies_with("a", 4)
    key = {"Authorization": "Bearer secret"}
    clients = {}
    for model, _ in good.values():
        own_index = index if model is micro() else None
        if model not in clients:
            clients[model] = TestClient(app_for(model, own_index, "secret", **limits), headers=key)
    paths = clients[micro()].get("/openapi.json").json()["paths"]
    assert {path for path, methods in paths.items() if "post" in methods} == set(good)
    for path in paths.keys() - {"/health"}:
        (method,) = paths[path]
        stranger = clients[micro()].request(method, path, headers={"Authorization": "Bearer no"})
        assert stranger.status_code == 401, path

    def batch_count(client):
        return float(client.get("/metrics").text.split("\nbert_batch_texts_count ")[1].split()[0])

    for path, (model, body) in good.items():
        client = clients[model]
        assert path == "/" or path in client.get("/info").json()["routes"]
        before = batch_count(client)
        for bad in too_long[path][1], too_many[path][1], body | {"more": " " * 500}:
            assert client.post(path, json=bad).status_code == 413, (path, bad)
        assert batch_count(client) == before
        assert client.post(path, json=body).status_code == 200, path
        assert batch_count(client) > before, path

    long = "[MASK]" + "a" * 15
    for model, inputs in [  # as huggingface_hub sends them
        (micro(), long),
        (released("tagger"), long),
        (released("squad"), {"question": "a", "context": long}),
    ]:
        response = clients[model].post("/", json={"inputs": inputs, "parameters": {}})
        assert response.status_code == 413
    for path in "/embed%0A", "/embed/", "/%65mbed":  # no other spelling may pass the guard by
        response = clients[micro()].post(path, json=too_many["/embed"][1])
        assert response.status_code in (404, 413), path

    with listening(app_for(micro(), max_concurrent_requests=1)) as url:
        entered, gate = threading.Event(), threading.Event()

        def held(texts, **options):
            entered.set()
            gate.wait(30)
            return [{"embedding": [1.0]}]

        monkeypatch.setattr(micro(), "embed", held)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            first = pool.submit(post, f"{url}/embed", inputs="a")
            entered.wait(30)
            statuses = {requests.post(url + path, json=good[path][1]).status_code for path in good}
            gate.set()
        assert statuses == {429} and first.result() == [[1.0]]


@pytest.mark.parametrize("key", ["voilà", "Å ключ 🔑"])
def test_a_key_beyond_ascii_in_either_header(key):
    with listening(Starlette(routes=[Mount("/bert", app_for(micro(), key=key))])) as url:

        def status(path, **headers):
            encoded = {name.replace("_", "-"): own.encode() for name, own in headers.items()}
            return requests.get(f"{url}/bert/{path}", headers=encoded).status_code

        assert status("info", Authorization=f"Bearer {key}") == 200
        assert status("info", Authorization="Basic YTpi", X_API_Key=key) == 200
        assert status("info", X_API_Key=key[:-1]) == status("info", Authorization=key) == 401
        assert status("info", Authorization="Basic YTpi", X_API_Key="") == 403
        assert status("info", Authorization="Basic YTpi") == 401
        assert status("") == status("health") == 200


def test_a_body_must_say_that_it_is_json(encoder):
    def status(content_type):
        body, headers = json.dumps({"inputs": "a"}), {"Content-Type": content_type}
        return requests.post(f"{encoder}/embed", body, headers=headers).status_code

    assert status("Application/JSON; charset=utf-8") == status("application/vnd.a+json") == 200
    assert status("text/plain") == status("text/plain; application/json") == status(None) == 422
    assert np.shape(post(f"{encoder}/embed/", inputs="a")) == (1, 24)
