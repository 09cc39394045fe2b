"""The server's page in a real browser, on a wide screen and on a phone."""

import asyncio
import base64
import contextlib
import itertools
import json
import re
import threading

import pytest
from helpers import MICRO
from playwright.sync_api import expect
from searching import cosines, micro, relabelled
from servers import app_for, keywords, listening, no_key, released, untrained  # noqa: F401
from starlette.datastructures import Headers
from starlette.responses import HTMLResponse

from modeling import BertModel
from run_inference import Predictor
from run_search import SearchIndex

VISITS = itertools.count()  # an address that differs only after its # would not be loaded
KEY = "clé à 🔑 voilà"
MARKUP = "<img src=x onerror=alert(1)>"
LONG = "the old door " * 277  # 3,600 characters
LONG_DOCUMENT = f"😀 {'the old door. ' * 40}A storm near the harbour. {'A quiet boat. ' * 40}"


class Proxy:
    """Puts an application under /bert. It may hold a request, fail, or ask for a login."""

    def __init__(self):
        self.app = None
        self.reset()

    def reset(self):
        self.login = None
        self.failures = {}  # a status for each route that fails
        self.held = {}  # for a route, an event that its next request waits for

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        route = scope["path"].removeprefix("/bert") or "/"
        status = self.failures.get(route) if scope["path"].startswith("/bert") else 404
        headers = {}
        if self.login and Headers(scope=scope).get("authorization") != self.login:
            status, headers = 401, {"WWW-Authenticate": 'Basic realm="staff"'}
        if status:
            return await HTMLResponse("<h1>No</h1>", status, headers)(scope, receive, send)
        if gate := self.held.pop(route, None):
            await asyncio.to_thread(gate.wait, 30)
        await self.app(scope | {"path": route}, receive, send)


class Visitor:
    """Uses the page as a person does."""

    def __init__(self, page, proxy, address):
        self.page = page
        self.proxy = proxy
        self.url = f"{address}/bert/"
        self.outcome = page.locator("#outcome")
        self.headline = page.locator("#outcome h2")
        self.alert = page.get_by_role("alert")

    def open(self, predictor, task="", **settings):
        self.proxy.app = app_for(predictor, **settings)
        self.page.goto(f"{self.url}?{next(VISITS)}#{task}")

    def send(self, *texts):
        for field, text in zip(["#first", "#second"], texts, strict=False):
            self.page.fill(field, text)
        self.page.locator("#send").dispatch_event("click")

    def fields(self):
        return [text.split(" (")[0] for text in self.texts("label:visible")]

    def texts(self, selector):
        return self.page.locator(selector).all_text_contents()

    def sees(self, locator, text):
        """The text is in view, on a page that is no wider than the screen."""
        expect(locator).to_contain_text(text)
        expect(locator).to_be_in_viewport()
        assert self.page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    def is_told(self, sentence, field):
        self.sees(self.alert, sentence)
        expect(self.page.locator(field)).to_be_focused()
        assert self.outcome.inner_text() == ""

    @contextlib.contextmanager
    def holding(self, route):
        gate = self.proxy.held[route] = threading.Event()
        try:
            yield
        finally:
            gate.set()


@pytest.fixture(scope="module")
def site():
    with listening(proxy := Proxy()) as address:
        yield proxy, address


@pytest.fixture(scope="module")
def tab(browser):
    """One for all tests, since opening it costs more than most of them. And its faults so far."""
    page, faults = browser.new_page(reduced_motion="reduce"), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    return page, faults


@pytest.fixture(params=[1280, 390])
def visitor(request, tab, site):
    page, faults = tab
    page.set_viewport_size({"width": request.param, "height": 660})
    proxy, address = site
    proxy.reset()
    faults.clear()
    yield Visitor(page, proxy, address)
    page.context.set_offline(False)
    assert not faults


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    corpus = [{"id": "short", "text": f"{MARKUP} map"}, {"id": "long", "text": LONG_DOCUMENT}]
    return SearchIndex(tmp_path_factory.mktemp("index"), micro(), corpus, allow_unknown_text=True)


@pytest.fixture(scope="module")
def embedder():
    return Predictor(BertModel.from_pretrained(MICRO))


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """A classifier with the labels 0 and 1, whose folder does not tell what it has learned."""
    folder = relabelled(tmp_path_factory.mktemp("numbered") / "model", ["0", "1"])
    path = folder / "bert_record.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"task": None}))
    return Predictor(folder)


def percent(probability):
    return f"{probability:.1%}"


@pytest.mark.parametrize("visitor", [1280], indirect=True)
def test_labels_have_bars_and_the_words_that_decided_them(visitor):
    page, model = visitor.page, keywords("moods")
    addresses = []
    visitor.open(model)
    page.on("request", lambda request: addresses.append(request.url))
    assert page.title() == page.inner_text("h1") == model.name
    assert (visitor.fields(), visitor.texts("nav a")) == (["Text"], ["Classify", "Embed"])
    text = f"😀 {MARKUP} it's a Storm 😀"
    with visitor.holding("/explain"):
        visitor.send(text)
        visitor.sees(visitor.headline, "bad")
        expect(page.locator("#words")).to_have_text("Weighing the words…")
    expect(page.locator("mark.heaviest")).to_have_text("Storm")
    assert visitor.texts(".text") == [text]
    probability = model.classify(text)[0]["probabilities"]["bad"]
    assert visitor.texts("tr.chosen > *") == ["bad", "", percent(probability)]
    filled, whole = (page.locator(f".chosen {own}").bounding_box() for own in (".bar div", ".bar"))
    assert filled["width"] / whole["width"] == pytest.approx(probability, abs=0.01)
    assert not page.is_visible("#request") and not page.is_visible("#response")
    assert json.loads(page.text_content("#response"))[0]["label"] == "bad"
    assert "it'\\''s a Storm" in page.text_content("#request")
    assert addresses == [f"{visitor.url}predict", f"{visitor.url}explain"]

    visitor.proxy.failures["/explain"] = 504
    visitor.send("the sun")
    expect(page.locator("#words")).to_contain_text("could not be weighed (status 504)")
    visitor.sees(visitor.headline, "=good")

    visitor.proxy.reset()
    visitor.open(keywords("topics"))
    visitor.send("the storm")
    visitor.sees(visitor.headline, "Labels: bad, 007")  # whose threshold is low
    assert keywords("topics").classify("the storm")[0]["labels"] == ["bad", "007"]
    expect(page.locator("#words h3")).to_have_text([re.compile("“bad”$"), re.compile("“007”$")])


def test_the_last_requests_answer_stays(visitor):
    visitor.open(keywords("moods"))
    with visitor.holding("/predict"):
        with visitor.page.expect_request("**/predict"):
            visitor.send("a storm")
        visitor.sees(visitor.page.get_by_role("status"), "Working")
        while visitor.proxy.held:
            visitor.page.wait_for_timeout(10)
        with visitor.page.expect_event("requestfailed"):  # so no late answer can come
            visitor.send("the sun")
        visitor.sees(visitor.headline, "=good")
    expect(visitor.page.locator("mark.heaviest")).to_have_text("sun")
    assert visitor.headline.inner_text() == "Label: =good"
    assert "the sun" in visitor.page.text_content("#request")
    assert "Working" not in visitor.page.inner_text("#status")


def test_a_long_text_leaves_the_answer_or_the_error_in_view(visitor):
    page = visitor.page
    visitor.open(keywords("moods"))
    visitor.send(f"storm {LONG}")
    visitor.is_told("“Text” has 834 tokens, and the model reads 64. Shorten it, or press", "#first")
    page.get_by_role("button", name="Read only what fits").click()
    visitor.sees(visitor.outcome, "The text was cut")
    expect(page.locator("mark.heaviest")).to_have_text("storm")
    visitor.send(LONG)
    page.fill("#first", "the sun")
    page.get_by_role("button", name="Read only what fits").click()
    visitor.sees(visitor.headline, "=good")
    assert "was cut" not in visitor.outcome.inner_text()

    visitor.open(keywords("moods"), auto_truncate=True)
    visitor.send(LONG)
    visitor.sees(visitor.outcome, "The text was cut")

    visitor.open(released("squad"))
    assert visitor.fields() == ["Question", "Context"]
    context = f"😀 {LONG}The cat sat on the mat."
    visitor.send("Who sat?", context)
    visitor.sees(visitor.headline, "The context holds no answer")
    visitor.open(micro(), "answer")
    (expected,) = micro().answer("Who sat?", context)
    visitor.send("Who sat?", context)
    visitor.sees(visitor.headline, expected["answer"])
    visitor.sees(page.locator("mark"), expected["answer"])
    before, marked, _ = page.eval_on_selector(
        ".text", "box => [...box.childNodes].map(n => n.textContent)"
    )
    assert (before, marked) == (context[: expected["start"]], expected["answer"])
    visitor.send(LONG[:900], context)
    visitor.is_told("“Question” is too long for the model. Shorten it", "#first")


def test_a_reranker_and_an_index_open_on_their_own_forms(visitor, index):
    page = visitor.page
    visitor.open(keywords("reranker"))
    assert visitor.fields() == ["Query", "Texts"]
    visitor.send("door", f"the storm\n\n{MARKUP} sun sun\nשלום boat")
    visitor.sees(visitor.headline, "Best first")
    assert visitor.texts("li > p") == [f"{MARKUP} sun sun", "שלום boat", "the storm"]
    assert page.locator("li > p:dir(rtl)").all_text_contents() == ["שלום boat"]
    visitor.send("door", f"a\n\n{LONG}")
    visitor.is_told("Line 3 of “Texts”, together with “Query”, has 835 tokens", "#second")
    visitor.send("door", "a\n" * 257)
    visitor.is_told("“Texts” has too many lines. Keep at most 256.", "#second")
    page.get_by_role("link", name="Score").click()
    expect(page.locator("#send")).to_have_text("Score")
    visitor.send("the sun", "")
    (expected,) = keywords("reranker").classify("the sun")
    visitor.sees(visitor.headline, f"Score: {expected['score']:.4g}")
    expect(page.locator("mark.heaviest")).to_have_text("sun")

    visitor.open(micro(), index=index)
    assert visitor.fields() == ["Query"]
    page.fill("#first", "a query of many words, which was pasted\nwith a line break")
    assert page.eval_on_selector("#first", "field => field.scrollHeight <= field.clientHeight")
    page.fill("#first", "")
    for composing in {"isComposing": True}, {"keyCode": 229}:
        page.dispatch_event("#first", "keydown", {"key": "Enter"} | composing)
    page.fill("#first", "a storm")
    assert not visitor.alert.is_visible()  # as it would be, had the empty query been sent
    page.press("#first", "Enter")
    visitor.sees(visitor.headline, "The 2 best documents")
    (hits,) = index.search("a storm")
    assert visitor.texts("li > p[dir]") == [hit["passage"] for hit in hits]
    assert visitor.texts("li mark") == [hit["passage"] for hit in hits if hit["id"] == "long"]
    assert page.locator(".clamped").bounding_box()["height"] < 120  # five lines
    assert visitor.texts("li .text") == [hit["text"] for hit in hits if hit["id"] == "long"]


def test_only_a_model_of_pairs_offers_ranking_and_back_restores_the_fields(visitor, numbered):
    page = visitor.page
    visitor.open(numbered, "rerank")
    assert visitor.texts("nav a") == ["Classify", "Embed"]
    assert visitor.fields() == ["Text", "Second text"]
    visitor.open(numbered, relevant_label="1")
    assert visitor.fields() == ["Query", "Texts"]

    visitor.open(released("mrpc"))
    assert visitor.fields() == ["First text", "Second text"]
    page.get_by_role("link", name="Rank").click()
    page.get_by_label("Query").fill("door")
    page.goto(f"{visitor.url}health")
    page.go_back()
    assert (visitor.fields(), page.inner_text("[aria-current]")) == (["Query", "Texts"], "Rank")
    page.fill("#second", "a map")
    page.press("#second", "Control+Enter")
    visitor.sees(visitor.headline, "Best first")
    assert '"query":"door"' in page.text_content("#request")
    page.go_back()
    expect(page.get_by_label("First text")).to_be_visible()
    assert visitor.outcome.inner_text() == ""


def test_a_key_with_accents_and_a_proxys_login_work_together(visitor):
    page, model = visitor.page, keywords("topics")
    visitor.proxy.login = f"Basic {base64.b64encode(b'ann:secret').decode()}"
    visitor.url = visitor.url.replace("//", "//ann:secret@").removesuffix("/")
    visitor.open(model, key=KEY)
    assert model.name not in page.content()
    page.get_by_label("Key").fill(KEY)
    visitor.send("the storm")
    visitor.sees(visitor.headline, "bad, 007")
    expect(page.locator("mark.heaviest").first).to_have_text("storm")
    assert page.inner_text("h1") == model.name and KEY not in page.content()

    # A wrong key must not cost the login: the browser would ask again, and nothing would come.
    for key, finding in ("", "is empty"), ("ключ", "does not hold the right key"):
        page.get_by_label("Key").fill(key)
        visitor.send("the storm")
        visitor.is_told(f"“Key” {finding}.", "#key")
    page.get_by_label("Key").fill(KEY)
    visitor.send("the storm")
    visitor.sees(visitor.headline, "bad, 007")


def test_bad_input_and_a_failing_proxy_get_a_sentence(visitor):
    page = visitor.page
    visitor.open(micro(), "fill_mask", payload_limit=60_000)
    for text, sentence in [
        ("", "“Text” is empty. Type or paste"),
        (" \n\u200b\u3000", "“Text” holds only white space. Type or paste"),
        ("[MASK]" + " " * 50_000, "“Text” has more than 50,000 characters. Shorten it."),
        ("[MASK]" + " " * 60_000, "“Text” is too long to be sent (status 413). Shorten it."),
        ("😀 the ", "“Text” has no [MASK]. Write it in place of a word, or press"),
    ]:
        visitor.send(text)
        visitor.is_told(sentence, "#first")
    page.get_by_role("button", name="Insert [MASK]").click()
    visitor.send()
    visitor.sees(visitor.headline, "The likeliest reading")
    candidates = micro().fill_mask("😀 the [MASK]")[0]["masks"][0]["candidates"]
    assert visitor.texts("th") == [own["token"] for own in candidates]
    assert candidates[0]["token"] == "##z" and visitor.texts(".text") == ["😀 the z"]

    for status in 502, 401, 200:  # the last as from a page for logging in
        visitor.proxy.failures["/fill_mask"] = status
        visitor.send()
        visitor.sees(visitor.alert, f"The reply has status {status}")
    page.context.set_offline(True)
    visitor.send()
    visitor.sees(visitor.alert, "The server cannot be reached")


def test_entities_choices_continuations_and_vectors(visitor, embedder):
    text = f"😀 The cat sat {MARKUP} in Paris."
    visitor.open(released("tagger"))
    visitor.send(text)
    entities = released("tagger").tag(text)[0]["entities"]
    visitor.sees(visitor.headline, f"{len(entities)} entit")
    marks = visitor.page.eval_on_selector_all(
        "mark", "all => all.map(m => [m.textContent, m.dataset.label])"
    )
    assert marks == [[entity["text"], entity["label"]] for entity in entities]
    assert visitor.texts(".text") == [text]

    visitor.open(untrained("choose"))
    visitor.send("Which?", "a map")
    visitor.is_told("“Choices” needs 2 or more.", "#second")
    visitor.send("Which?", "a map\nthe door")
    (expected,) = untrained("choose").choose("Which?", ["a map", "the door"])
    visitor.sees(visitor.headline, expected["choice"])
    assert visitor.texts(".chosen .number") == [percent(max(expected["probabilities"]))]

    visitor.open(untrained("generate"))
    visitor.send("The door")
    visitor.sees(visitor.headline, "The model writes")
    assert visitor.texts(".text") == [untrained("generate").generate("The door")[0]["text"]]

    visitor.open(embedder)
    visitor.send("a map")
    visitor.sees(visitor.headline, "A vector of 24 values")
    vector = embedder.embed("a map", normalize=True)[0]["embedding"]
    assert visitor.texts(".text") == [", ".join(f"{value:.4f}" for value in vector[:8]) + "\xa0…"]
    visitor.page.get_by_role("link", name="Compare").click()
    visitor.page.get_by_label("Others").fill("the door\na map")
    visitor.send()
    visitor.sees(visitor.headline, "Best first")
    (cosine,) = cosines(embedder, "a map", ["the door"])
    assert visitor.texts("li") == ["a mapcosine 1.000", f"the doorcosine {cosine:.3f}"]
