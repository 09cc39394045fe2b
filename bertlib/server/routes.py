"""The routes that use the model: those of text-embeddings-inference and OpenAI, and our own."""

import asyncio
import base64
import contextlib
import difflib
from collections.abc import Callable, Coroutine, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pydantic_core
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field, model_validator
from starlette.requests import ClientDisconnect

from bertlib.errors import quoted
from bertlib.evaluation import metrics
from bertlib.evaluation.metrics import CLASSIFICATION, MULTI_LABEL
from bertlib.inference.text_input import Result
from bertlib.server.service import (
    BAD_INPUT,
    LACKS_TASK,
    SEARCH,
    TOO_MUCH,
    Answered,
    Refusal,
    Service,
    Work,
)

_FUNCTIONS = {"softmax": CLASSIFICATION, "sigmoid": MULTI_LABEL}
_MOST_UNKNOWN_KEYS = 20  # that are compared with the known ones

Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], Field(min_length=1, fail_fast=True)]
Pair = Annotated[list[Text], Field(min_length=1, max_length=2, fail_fast=True)]  # or one text
Count = Annotated[int, Field(ge=1, le=100)]
Dimensions = Annotated[int, Field(ge=1)] | None


class Body(BaseModel):
    # What every route takes. Other keys are ignored, since clients send more than is needed.
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    truncate: bool | None = None
    truncation_direction: Literal["right", "Right"] = "right"

    @model_validator(mode="before")
    @classmethod
    def _refuse_misspelt_keys(cls, body: object) -> object:
        if isinstance(body, dict):
            absent = [name for name in cls.model_fields if name not in body]
            unknown = [key for key in body if key not in cls.model_fields]
            for key in unknown[:_MOST_UNKNOWN_KEYS]:
                if close := difflib.get_close_matches(key.lower(), absent, n=1, cutoff=0.85):
                    raise Refusal(BAD_INPUT, f"Unknown key {quoted(key)}. Did you mean {close[0]}?")
        return body


class Embeddings(Body):
    input: Text | Texts
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Dimensions = None


class Embed(Body):
    inputs: Text | Texts
    normalize: bool = True
    prompt_name: str | None = None
    dimensions: Dimensions = None


class Parameters(BaseModel):
    """As huggingface_hub sends them."""

    top_k: Annotated[int, Field(ge=1)] | None = None
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None


class Predict(Body):
    inputs: Text | Pair | Annotated[list[Pair], Field(min_length=1, fail_fast=True)]
    raw_scores: bool = False
    parameters: Parameters | None = None


class Rerank(Body):
    query: Text
    texts: Texts
    return_text: bool = False
    raw_scores: bool = False


class Tag(Body):
    inputs: Text | Texts


class FillMask(Tag):
    top_k: Count = 5


class Answer(Body):
    questions: Text | Texts
    contexts: Text | Texts
    max_answer_length: Annotated[int, Field(ge=1, le=512)] = 30
    null_score_diff_threshold: float | None = None


class Choose(Body):
    question: Text
    choices: Annotated[list[Text], Field(min_length=2, fail_fast=True)]


class Search(Body):
    queries: Text | Texts
    top_k: Count = 10


class Error(BaseModel):
    error: str
    error_type: str


def _json(value: Any) -> Response:
    """Many times as fast, for vectors, as FastAPI's own way."""
    return Response(pydantic_core.to_json(value), media_type="application/json")


def _service(request: Request) -> Service:
    return request.app.state.service


async def _require_few_texts(request: Request) -> None:
    """It comes before the check of each text, which would hold up all other requests."""
    most = _service(request).limits.max_client_batch_size
    with contextlib.suppress(ValueError, AttributeError, RecursionError):  # that check names those
        for values in (await request.json()).values():
            if isinstance(values, list) and len(values) > most:
                raise Refusal(TOO_MUCH, f"There are {len(values):,} texts. Send at most {most:,}.")


class ModelRoute(APIRoute):
    """Hands a good body straight to its function. FastAPI's slower way names a bad one's fault."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        usual_way = super().get_route_handler()
        body_class: type[Body] = self.endpoint.__annotations__["body"]

        async def handle(request: Request) -> Response:
            await _require_few_texts(request)
            body = None
            if request.headers.get("content-type") == "application/json":
                with contextlib.suppress(ValueError, RecursionError):
                    body = body_class.model_validate(await request.json())
            return await (usual_way(request) if body is None else self.endpoint(body, request))

        return handle


router = APIRouter(route_class=ModelRoute)


async def _ask(
    request: Request,
    task: str,
    inputs: str | Sequence[str | Sequence[str]],
    body: Body,
    **options: Any,
) -> Answered:
    """Waits for the results of a text, or of a list of texts or pairs, unless the client leaves."""
    inputs = [inputs] if isinstance(inputs, str) else inputs
    items = [(each,) if isinstance(each, str) else tuple(each) for each in inputs]
    work = Work(task, tuple(options.items()))
    answer = asyncio.ensure_future(_service(request).answer(work, items, body.truncate))
    leaving = asyncio.ensure_future(request.receive())  # after the body, only that can come
    leaving.add_done_callback(lambda _: answer.cancel())
    try:
        return await answer
    except asyncio.CancelledError:
        if leaving.done():
            raise ClientDisconnect from None
        raise
    finally:
        leaving.cancel()


@router.post("/v1/embeddings")
async def embeddings(body: Embeddings, request: Request) -> Response:
    """Vectors of length 1, as OpenAI gives them."""
    options = {"normalize": True, "prompt_name": None, "dimensions": body.dimensions}
    results, tokens = await _ask(request, "embed", body.input, body, **options)
    vectors = [result["embedding"] for result in results]
    if body.encoding_format == "base64":
        vectors = [base64.b64encode(np.array(own, "<f4").tobytes()).decode() for own in vectors]
    data = [{"object": "embedding", "index": n, "embedding": own} for n, own in enumerate(vectors)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    name = _service(request).predictor.name
    return _json({"object": "list", "data": data, "model": name, "usage": usage})


@router.post("/embed")
async def embed(body: Embed, request: Request) -> Response:
    """A vector for each text."""
    options = body.model_dump(include={"normalize", "prompt_name", "dimensions"})
    results, _ = await _ask(request, "embed", body.inputs, body, **options)
    return _json([result["embedding"] for result in results])


@router.post("/predict")
async def predict(body: Predict, request: Request) -> Response:
    """The labels of a text or a pair, best first; for a batch, a list of those."""
    is_batch = isinstance(body.inputs[0], list)
    inputs: Any = body.inputs if is_batch else [body.inputs]
    results, _ = await _ask(request, "classify", inputs, body, logits=True)
    asked = body.parameters or Parameters()
    function = "none" if body.raw_scores else asked.function_to_apply
    rankings = [_ranking(result, function)[: asked.top_k] for result in results]
    # huggingface_hub sends parameters, and takes the first of a list of answers.
    return _json(rankings if is_batch or body.parameters else rankings[0])


def _ranking(result: Result, function: str | None) -> list[Result]:
    scores = result.get("probabilities") or {"score": result["score"]}
    values = result["logits"] if function else scores.values()
    if function in _FUNCTIONS:
        values = metrics.scores_of(_FUNCTIONS[function], np.array([values]))[0].tolist()
    entries = ({"label": label, "score": own} for label, own in zip(scores, values, strict=True))
    return sorted(entries, key=lambda entry: -entry["score"])


@router.post("/rerank")
async def rerank(body: Rerank, request: Request) -> Response:
    """How well each text suits the query, best first."""
    service = _service(request)
    if service.reranker is None:
        raise Refusal(LACKS_TASK, service.why_no_reranker)
    pairs = [(body.query, text) for text in body.texts]
    results, _ = await _ask(request, "classify", pairs, body, logits=True)
    odds = service.reranker.log_odds(np.array([result["logits"] for result in results]))
    scores = (odds if body.raw_scores else metrics.scores_of(MULTI_LABEL, odds)).tolist()
    entries = []
    for at in np.argsort(-odds, kind="stable").tolist():
        entries.append({"index": at, "score": scores[at]})
        if body.return_text:
            entries[-1]["text"] = body.texts[at]
    return _json(entries)


@router.post("/tag")
async def tag(body: Tag, request: Request) -> Response:
    """The entities in each text."""
    return _json((await _ask(request, "tag", body.inputs, body)).results)


@router.post("/fill_mask")
async def fill_mask(body: FillMask, request: Request) -> Response:
    """The candidates for each mask in each text."""
    return _json((await _ask(request, "fill_mask", body.inputs, body, top_k=body.top_k)).results)


@router.post("/answer")
async def answer(body: Answer, request: Request) -> Response:
    """The answer to each question, in its own context or in one for all."""
    questions = [body.questions] if isinstance(body.questions, str) else body.questions
    contexts = [body.contexts] * len(questions) if isinstance(body.contexts, str) else body.contexts
    if len(contexts) != len(questions):
        raise Refusal(BAD_INPUT, "Give a context for each question, or one string for all.")
    options = body.model_dump(include={"max_answer_length", "null_score_diff_threshold"})
    pairs = list(zip(questions, contexts, strict=True))
    return _json((await _ask(request, "answer", pairs, body, **options)).results)


@router.post("/choose")
async def choose(body: Choose, request: Request) -> Response:
    """The best of a question's choices, and the probability of each."""
    results, _ = await _ask(request, "choose", [(body.question, *body.choices)], body)
    return _json(results[0])


@router.post("/search")
async def search(body: Search, request: Request) -> Response:
    """The best documents for each query."""
    results, _ = await _ask(request, SEARCH, body.queries, body, top_k=body.top_k)
    return _json([result["results"] for result in results])
