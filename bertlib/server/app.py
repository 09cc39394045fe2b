"""The application: the model's routes, those that tell of the server, and its errors."""

import pathlib
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from bertlib.report import page
from bertlib.server import bodies, routes
from bertlib.server.guard import GONE, Guard
from bertlib.server.metrics import Metrics
from bertlib.server.refusals import BAD_INPUT, LACKS_TASK, OVERLOADED, TOO_MUCH, Refusal
from bertlib.server.service import Service
from bertlib.server.settings import Limits

_ROUTES = {"classify": "/predict"}  # where a route is not named as its task


def create(predictor: Any, index: Any, limits: Limits, key: str, facts: dict[str, Any]) -> ASGIApp:
    """`facts` join those of /info."""
    errors: Any = {
        n: {"model": bodies.Error} for n in (TOO_MUCH, BAD_INPUT, LACKS_TASK, OVERLOADED)
    }
    # The pages of documentation would load scripts from elsewhere.
    app, metrics = FastAPI(title="BERT", docs_url=None, redoc_url=None), Metrics()
    app.state.service = service = Service(predictor, index, limits, metrics)
    app.include_router(routes.router, responses=errors)
    served = [_ROUTES.get(task, f"/{task}") for task in service.max_tokens]
    served += ["/rerank"] * routes.can_rerank(service) + ["/v1/embeddings"] * ("/embed" in served)
    own_route = routes.predict if predictor.task == "classify" else routes.embed
    # For a client that is given the address alone.
    app.post("/", responses=errors, dependencies=routes.router.dependencies)(own_route)
    options = "".join(f"<option>{route}</option>" for route in served)
    html = page.filled(pathlib.Path(__file__).with_name("page"), options=options)
    facts = facts | {"model_id": predictor.name, "routes": served, "max_tokens": service.max_tokens}
    facts |= {"max_input_length": service.max_tokens.get(predictor.task)}
    facts |= {field.name: getattr(limits, field.name) for field in Limits.declared()}

    @app.get("/", include_in_schema=False)
    async def trial_page() -> Response:
        return Response(html, media_type="text/html")

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> dict[str, str]:
        """The server listens only once it is warmed up."""
        return {"status": "ready"}

    @app.get("/info")
    async def info() -> dict[str, Any]:
        """The model, the routes that it serves, and the limits."""
        return facts

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    for kind in (Refusal, RequestValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    return Guard(app, limits, key, metrics, set(app.openapi()["paths"]))


async def _refuse(request: Request, error: Any) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=GONE)
    headers = getattr(error, "headers", None) or {}
    if isinstance(error, RequestValidationError):
        error = Refusal(BAD_INPUT, _fault(error))
    elif isinstance(error, HTTPException):
        error = Refusal(BAD_INPUT if error.status_code == 400 else error.status_code, error.detail)
    response = error.response(request.scope["path"])
    response.headers.update(headers)
    return response


def _fault(error: RequestValidationError) -> str:
    """Of the forms that a key may have, the one that the value comes closest to."""

    def closeness(fault: Any) -> tuple:
        return [at for at in fault["loc"] if isinstance(at, int)], not fault["type"].endswith(
            "_type"
        )

    fault = max(error.errors(), key=closeness)
    if fault["type"] == "json_invalid" or len(fault["loc"]) == 1:
        return "The body must be a JSON object, sent with 'Content-Type: application/json'."
    if any(own["type"] == "too_long" for own in error.errors()):
        return "inputs: a pair has at most two texts. Write a batch as [[a], [b], [c]]."
    _, key, *inner = fault["loc"]
    place = key + "".join(f"[{part}]" for part in inner if isinstance(part, int))
    if key == "input" and isinstance(fault["input"], int | list) and fault["input"]:
        return "input: send texts, not ids. In LangChain, set check_embedding_ctx_length=False."
    return f"{place}: {fault['msg']}."
