"""The server on loopback, with the clients that people use."""

import asyncio
import concurrent.futures
import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
import threading
import time

import huggingface_hub
import numpy as np
import openai
import pytest
import requests
from helpers import MICRO, command, refusal
from released_runs import V1
from scipy import special
from searching import micro, relabelled
from servers import app_for, listening, no_key, post, released, until  # noqa: F401
from starlette.testclient import TestClient

import run_server
from run_inference import Predictor
from run_search import SearchIndex

TEXTS = ["the door", "a storm near the old harbour", "map"]
LONG = "door " * 100


@pytest.fixture(scope="module")
def model():
    return micro()


@pytest.fixture(scope="module")
def index(model, tmp_path_factory):
    SearchIndex(folder := tmp_path_factory.mktemp("index"), model, TEXTS)
    return folder


@pytest.fixture(scope="module")
def url(index):
    app = run_server.create_app(index_dir=index, payload_limit=100_000, max_client_batch_size=8)
    with listening(app) as url:
        yield url


@pytest.fixture(scope="module")
def classifier():
    with listening(app_for(released("mrpc"))) as url:
        yield url


def vectors(model, texts=TEXTS, **options):
    return [result["embedding"] for result in model.embed(texts, **{"normalize": True} | options)]


def test_the_openai_client(url, model):
    create = openai.OpenAI(base_url=f"{url}/v1", api_key="none").embeddings.create
    for options in {}, {"encoding_format": "float"}, {"dimensions": 5}:
        answer = create(input=TEXTS, model="any", **options)
        expected = vectors(model, dimensions=options.get("dimensions"))
        np.testing.assert_allclose([each.embedding for each in answer.data], expected, atol=1e-6)
    assert answer.usage.prompt_tokens == sum(len(model.tokenizer.tokenize(t)) + 2 for t in TEXTS)
    with pytest.raises(openai.APIStatusError, match="102 tokens") as refused:
        create(input=LONG, model="any")
    assert (refused.value.status_code, refused.value.type) == (413, "invalid_request_error")


def test_the_hugging_face_client(url, model, classifier):
    client = huggingface_hub.InferenceClient(f"{url}/embed", token="none")
    actual = client.feature_extraction(LONG, normalize=False, truncate=True)
    np.testing.assert_allclose(actual, vectors(model, LONG, normalize=False), atol=1e-6)
    expected = post(f"{classifier}/predict", inputs="the door")
    for address in classifier, f"{classifier}/predict":
        labels = huggingface_hub.InferenceClient(address, token="none").text_classification(
            "the door"
        )
        assert [{"label": each.label, "score": each.score} for each in labels] == expected


def test_predict_and_rerank(classifier):
    pairs = [("door", text) for text in TEXTS]
    results = released("mrpc").classify(pairs, logits=True)
    batch = post(f"{classifier}/predict", inputs=[["map"], *pairs])
    for ranking, result in zip(batch[1:], results, strict=True):
        assert ranking[0]["label"] == result["label"]
        assert {e["label"]: e["score"] for e in ranking} == pytest.approx(result["probabilities"])
    raw = post(f"{classifier}/predict", inputs=pairs[0], raw_scores=True)
    assert [e["score"] for e in raw] == pytest.approx(sorted(results[0]["logits"])[::-1], abs=1e-6)
    scores = special.softmax([result["logits"] for result in results], axis=1)[:, 1]
    assert post(f"{classifier}/rerank", query="door", texts=TEXTS, return_text=True) == [
        {"index": n, "score": pytest.approx(scores[n]), "text": TEXTS[n]}
        for n in np.argsort(-scores)
    ]


def test_our_own_routes_answer_as_in_python(url, model, index):
    assert post(f"{url}/fill_mask", inputs="a [MASK]", top_k=2) == model.fill_mask("a [MASK]", 2)
    assert post(f"{url}/search", queries="map") == SearchIndex(index, model).search("map")
    with listening(app_for(released("tagger"))) as tagger:
        assert post(f"{tagger}/tag", inputs=LONG) == released("tagger").tag(LONG)
        assert requests.post(f"{tagger}/tag", json={"inputs": "." * 9000}).status_code == 413
        question = {"inputs": {"question": "a", "context": "b"}}
        assert "cannot answer" in requests.post(tagger, json=question).text
        assert "cannot classify" in requests.post(f"{tagger}/explain", json={"inputs": "a"}).text
        assert post(tagger, inputs="a") == post(f"{tagger}/embed", inputs="a")
        assert (
            requests.post(f"{tagger}/rerank", json={"query": "a", "texts": ["b"]}).status_code
            == 424
        )
    with listening(app_for(released("squad"))) as reader:
        expected = released("squad").answer("Who?", LONG)
        assert post(f"{reader}/answer", questions="Who?", contexts=LONG) == expected


def test_concurrent_answers_are_each_ones_own(url, model):
    texts = [f"{n} " + "door " * (n % 7) for n in range(48)]
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        actual = list(pool.map(lambda text: post(f"{url}/embed", inputs=text)[0], texts))
    np.testing.assert_allclose(actual, vectors(model, texts), atol=1e-5)
    assert 'bert_requests_total{route="/embed",status="200"}' in requests.get(f"{url}/metrics").text
    assert requests.get(f"{url}/info").json()["max_tokens"]["embed"] == 64


def similarity(source, *sentences):
    return {"inputs": {"source_sentence": source, "sentences": sentences}}


@pytest.mark.parametrize(
    "route, body, status, message",
    [
        ("embed", {"inputs": ["a", LONG]}, 413, "Text 1 has 102 tokens, and the model reads 64"),
        ("search", {"queries": LONG}, 413, "102 tokens"),
        ("embed", {"inputs": ["a"] * 9}, 413, "at most 8"),
        ("embed", {"inputs": "a" * 50_001, "truncate": True}, 413, "50,000 characters"),
        ("embed", {"inputs": ["a", 1]}, 422, "inputs[1]: Input should be a valid string"),
        ("fill_mask", {"inputs": "[MASK]" * 33, "truncate": True}, 413, "more than 32 masks"),
        ("predict", {"inputs": [["a", "b"], "c"]}, 422, "inputs[1]: Input should be a valid list"),
        ("embed", {"inputs": "a", "normalise": False}, 422, "Did you mean normalize?"),
        ("embed", {"inputs": []}, 422, "at least 1 item"),
        ("embed", {"inputs": "\ud800"}, 422, "inputs"),
        ("embed", {"inputs": "a", "prompt_name": "x"}, 422, "'x'"),
        ("embed", {"inputs": "a", "dimensions": 99}, 422, "have 24"),
        ("embed", b'{"inputs": ', 422, "JSON object"),
        ("embed", b"[" * 90_000, 422, "body"),
        ("predict", {"inputs": TEXTS}, 422, "[[a], [b], [c]]"),
        ("tag", {"inputs": "a"}, 424, "cannot tag"),
        ("fill_mask", {"inputs": "a", "parameters": {}}, 422, "has no [MASK]"),
        ("", {"inputs": "[MASK]", "parameters": {"targets": [" "]}}, 422, "has no token"),
        ("", {"inputs": "[MASK]" + " " * 2000, "parameters": {"top_k": 99}}, 413, "Lower top_k"),
        ("similarity", {"inputs": {"sentences": ["a"]}}, 422, "inputs.source_sentence: Field"),
        ("similarity", similarity(LONG, "a"), 413, "The source sentence has 102 tokens"),
        ("similarity", similarity("a", "b", LONG), 413, "Text 1 has 102 tokens"),
        ("tokenize", {"inputs": "a", "prompt_name": "x"}, 422, "no prompt 'x'"),
        ("tokenize", {"inputs": ""}, 422, "at least 1 character"),
        ("decode", {"ids": []}, 422, "at least 1 item"),
        ("decode", {"ids": [5, 10**9]}, 422, "no id 1000000000"),
        ("decode", {"ids": [5, [6]]}, 422, "ids[1]"),
    ],
    ids=lambda value: str(value)[:20].encode(errors="replace").decode(),
)
def test_refusals(url, route, body, status, message):
    data = body if isinstance(body, bytes) else json.dumps(body)
    response = requests.post(f"{url}/{route}", data, headers={"Content-Type": "application/json"})
    assert (response.status_code, set(response.json())) == (status, {"error", "error_type"})
    assert message in response.json()["error"]


def begun(url, start, **headers):
    """A connection that has sent the start of a request."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)
    connection.putrequest("POST", "/embed")
    for name, value in {"content_type": "application/json", **headers}.items():
        connection.putheader(name.replace("_", "-"), value)
    connection.endheaders(start)
    return contextlib.closing(connection)


def test_a_large_body_is_refused_before_its_end(url):
    with begun(url, b"{", content_length=10**9) as connection:
        assert connection.getresponse().status == 413
    with begun(url, b"fffff\r\n" + b" " * 100_001, transfer_encoding="chunked") as connection:
        assert connection.getresponse().status == 413


def test_a_full_queue_refuses_and_a_client_that_left_is_dropped(model, monkeypatch):
    with listening(app_for(model, max_concurrent_requests=2, auto_truncate=True)) as url:
        seen, gate, embed = [], threading.Event(), Predictor.embed

        def slow(self, texts, **options):
            seen.extend(texts)
            gate.wait(30)
            return embed(self, texts, **options)

        def accepted(count):
            return lambda: f"bert_accepted_requests {count}" in requests.get(f"{url}/metrics").text

        monkeypatch.setattr(Predictor, "embed", slow)
        with begun(url, b'{"inputs": "a"}', content_length=15) as first:
            until(lambda: seen)
            with begun(url, b'{"inputs": "b"}', content_length=15):
                until(accepted(2))
                assert requests.post(f"{url}/embed", json={"inputs": "c"}).status_code == 429
                assert requests.get(f"{url}/health").ok
            until(accepted(1))
            gate.set()
            assert first.getresponse().status == 200
        post(f"{url}/embed", inputs=LONG)
        assert seen == ["a", LONG]


def test_the_command_with_a_key_finishes_its_work_on_sigterm():
    key, flags = {"Authorization": "Bearer secret"}, {"init_checkpoint": V1 / "onnx", "port": 0}
    environment = os.environ | {"BERT_API_KEY": "secret"}
    with subprocess.Popen(
        command("run_server", **flags), stderr=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            url = next(line for line in process.stderr if "Serving on" in line).split()[-1]
            assert url.startswith("http://127.0.0.1:")
            paths = "", "health", "info", "metrics", "openapi.json"
            assert [requests.get(f"{url}/{p}").status_code for p in paths] == [200] * 2 + [401] * 3
            wrong = {"Authorization": "Bearer secré"}
            assert requests.post(url, json={"inputs": "a"}, headers=wrong).status_code == 401
            body = b'{"inputs": "a private text"}'
            with begun(url, body[:5], content_length=len(body), **key) as connection:
                until(
                    lambda: (
                        "accepted_requests 1" in requests.get(f"{url}/metrics", headers=key).text
                    )
                )
                process.send_signal(signal.SIGTERM)
                time.sleep(0.3)
                connection.send(body[5:])
                assert connection.getresponse().status == 424  # it is a classifier's export
            assert process.wait(30) == 0 and "private" not in process.stderr.read()
        finally:
            process.kill()


def test_an_address_that_is_taken(url, capsys):
    flags = {"init_checkpoint": MICRO, "port": url.rpartition(":")[2]}
    assert "Choose another --host or --port" in refusal(capsys, run_server, **flags)


@pytest.fixture
def application(model, monkeypatch):
    """Makes an application around the shared model. It listens nowhere."""
    monkeypatch.setattr(run_server, "_load", lambda _: (model, None))
    monkeypatch.setattr(run_server, "_reserve", lambda *_: pytest.fail("It would listen."))
    return run_server.create_app


@pytest.mark.parametrize(
    ("host", "key"), [("0.0.0.0", None), ("::", None), ("127.0.0.1", ""), ("0.0.0.0", " ")]
)
def test_an_open_server_is_refused_unless_it_is_meant(application, monkeypatch, capsys, host, key):
    if key is not None:
        monkeypatch.setenv("BERT_API_KEY", key)
    message = refusal(capsys, run_server, host=host)
    assert "BERT_API_KEY" in message and "--allow_anonymous" in message
    with pytest.raises(ValueError, match="--allow_anonymous"):
        application(host=host)
    assert TestClient(application(host=host, allow_anonymous=True)).get("/info").status_code == 200


def test_a_server_of_ones_own_is_not_open_beyond_loopback(application):
    for settings, status in ({}, 403), ({"allow_anonymous": True}, 200):
        client = TestClient(application(**settings), "http://192.0.2.1")  # which has no socket
        assert client.get("/info", headers={"Host": "localhost"}).status_code == status


def test_a_foreign_host_is_refused_on_loopback(url):
    def status(host, path="info"):
        return requests.get(f"{url}/{path}", headers={"Host": host}).status_code

    for host in "localhost", "LOCALHOST.:80", "127.0.0.1:8080", "[::1]", "[::1]:1", "a.localhost":
        assert status(host) == 200
    for host in "bert", "testserver", "localhost.example", "127.0.0.1.example:80", "notlocalhost":
        assert (status(host), status(host, ""), status(host, "health")) == (403, 403, 200)
    response = requests.post(f"{url}/search", json={"queries": "a"}, headers={"Host": "a.example"})
    assert response.status_code == 403 and "--allowed_hosts" in response.json()["error"]


@pytest.mark.parametrize(
    ("settings", "key", "statuses"),
    [
        ({"allowed_hosts": "Bert,other"}, None, [200, 200, 403]),
        ({"allowed_hosts": "*"}, None, [200, 200, 200]),
        ({"allow_anonymous": True}, None, [200, 403, 403]),
        ({"allow_anonymous": True, "host": "0.0.0.0"}, None, [200, 200, 200]),
        ({"host": "0.0.0.0"}, "secret", [200, 200, 200]),
        ({"allowed_hosts": "bert"}, "secret", [200, 200, 403]),
    ],
)
def test_which_hosts_are_answered(application, monkeypatch, settings, key, statuses):
    if key:
        monkeypatch.setenv("BERT_API_KEY", key)
    client = TestClient(application(**settings), headers={"Authorization": "Bearer secret"})
    hosts = "localhost", "bert:8080", "a.example"
    assert [client.get("/info", headers={"Host": own}).status_code for own in hosts] == statuses


def test_startup_and_shutdown_are_answered(application):
    events = [{"type": "lifespan.startup"}, {"type": "lifespan.shutdown"}]
    answers = []

    async def receive():
        return events.pop(0)

    async def send(message):
        answers.append(message["type"])

    asyncio.run(application()({"type": "lifespan"}, receive, send))
    assert answers == ["lifespan.startup.complete", "lifespan.shutdown.complete"]


def test_a_mask_counts_as_one_token(url):
    text = "[MASK] door " * 31
    assert len(post(f"{url}/fill_mask", inputs=text, top_k=1)[0]["masks"]) == 31
    response = requests.post(f"{url}/fill_mask", json={"inputs": text + "[MASK]"})
    assert response.status_code == 413 and "has 65 tokens" in response.text


def test_reranking_follows_the_relevant_class(classifier, tmp_path, monkeypatch):
    def scores(client):
        ranking = client.post("/rerank", json={"query": "door", "texts": TEXTS}).json()
        return [(entry["index"], entry["score"]) for entry in ranking]

    of_second = post(f"{classifier}/rerank", query="door", texts=TEXTS)
    of_first = [(entry["index"], pytest.approx(1 - entry["score"])) for entry in of_second[::-1]]
    named = relabelled(tmp_path / "named", ["match", "no_match"])
    assert scores(TestClient(run_server.create_app(init_checkpoint=named))) == of_first

    unusual = Predictor(relabelled(tmp_path / "unusual", ["keep", "drop"]))
    monkeypatch.setattr(run_server, "_load", lambda _: (unusual, None))
    client = TestClient(run_server.create_app())
    response = client.post("/rerank", json={"query": "door", "texts": TEXTS})
    assert response.status_code == 424 and "--relevant_label" in response.text
    assert "/rerank" not in client.get("/info").json()["routes"]
    told = run_server.create_app(relevant_label="keep")
    assert scores(TestClient(told)) == of_first


def test_a_ranking_flag_without_effect_is_refused(tmp_path, capsys):
    assert "Give --index_dir too" in refusal(capsys, run_server, port=0, probes=3)
    assert "--approximate" in refusal(capsys, run_server, port=0, probes=3, index_dir=tmp_path)


def test_schemathesis_finds_no_server_error(url, tmp_path):
    options = "--checks=not_a_server_error --max-examples=10 --seed=1 --phases=coverage,fuzzing"
    # These need another model, or have the function of another route.
    options += " --exclude-path-regex=^/(tag|choose|generate|v2/rerank)?$"
    program = [sys.executable, "-m", "schemathesis.cli", "run", f"{url}/openapi.json"]
    result = subprocess.run(
        [*program, *options.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0 and "Tested: 16" in result.stdout, result.stdout + result.stderr
