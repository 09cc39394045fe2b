"""The table of the routes that use the model, and the way from a request to its function."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import pydantic_core
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from bertlib.server import bodies, hub_routes, own_routes, tei_routes, versioned_routes
from bertlib.server.service import BAD_INPUT, Refusal, Service

# It takes the service and a `body` of the class that its annotation names, and gives plain values.
Route = Callable[[Service, Any], Awaitable[object]]

ROUTES: dict[str, Route] = {
    "/": tei_routes.embed,  # for a client that is given the address alone; see `function_for`
    "/embed": tei_routes.embed,
    "/predict": tei_routes.predict,
    "/rerank": tei_routes.rerank,
    "/similarity": tei_routes.similarity,
    "/tokenize": tei_routes.tokenize,
    "/decode": tei_routes.decode,
    "/v1/embeddings": versioned_routes.embeddings,
    "/v1/rerank": versioned_routes.rerank,
    "/v2/rerank": versioned_routes.rerank,
    "/explain": own_routes.explain,
    "/tag": own_routes.tag,
    "/fill_mask": own_routes.fill_mask,
    "/answer": own_routes.answer,
    "/choose": own_routes.choose,
    "/generate": own_routes.generate,
    "/search": own_routes.search,
}

_NEEDED_TASKS = {
    "/predict": "classify",
    "/explain": "classify",
    "/similarity": "embed",
    "/v1/embeddings": "embed",
}
_HUB_ROUTES: dict[str, Route] = {
    "tag": hub_routes.token_classification,
    "fill_mask": hub_routes.fill_mask,
}


def served(service: Service) -> list[str]:
    """The paths at which this model answers."""

    def is_served(path: str) -> bool:
        if path.endswith("/rerank"):
            return service.reranker is not None
        task = _NEEDED_TASKS.get(path, path.removeprefix("/"))
        return task in ("tokenize", "decode", *service.max_tokens)

    return list(filter(is_served, ROUTES))


def function_for(path: str, body: bodies.Json, service: Service) -> Route:
    """The function that answers a body at this path.

    huggingface_hub sends each call to the one address that it was given. Its bodies show which
    call it is: they have an object as `inputs`, or else `parameters`, unless they ask for vectors.
    """
    inputs = body.get("inputs")
    task = service.predictor.task if path == "/" else path.removeprefix("/")
    if isinstance(inputs, dict) and path in ("/", "/answer"):
        is_question = path == "/answer" or "question" in inputs
        return hub_routes.question_answering if is_question else tei_routes.similarity
    if isinstance(inputs, str) and isinstance(body.get("parameters"), dict):
        has_mask = service.predictor.tokenizer.special.mask in inputs
        if path == "/" and has_mask and "fill_mask" in service.max_tokens:  # as one of its heads
            task = "fill_mask"
        if task in _HUB_ROUTES:
            return _HUB_ROUTES[task]
    return tei_routes.predict if task == "classify" else ROUTES[path]


async def respond(service: Service, path: str, request: Request, content: bytes) -> Response:
    """Answers a request whose body has been read as `content`, or raises a Refusal."""
    keys = bodies.read(content, request.headers.get("content-type", ""))
    bodies.require_few_texts(keys, service.limits.max_client_batch_size)
    function = function_for(path, keys, service)
    body = bodies.checked(keys, function.__annotations__["body"])
    result = await _unless_gone(request, function(service, body))
    try:
        answer = pydantic_core.to_json(result)  # many times as fast as json, for vectors
    except pydantic_core.PydanticSerializationError:  # of what a route gives back as it came
        raise Refusal(BAD_INPUT, "The body is nested too deeply, or is no valid Unicode.") from None
    return Response(answer, media_type="application/json")


async def _unless_gone(request: Request, work: Awaitable[object]) -> object:
    """Waits for the work's result. If the client leaves first, the work is dropped."""
    answer = asyncio.ensure_future(work)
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
