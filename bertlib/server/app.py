"""The ASGI application: the guard, the model's routes, and those that tell of the server."""

import functools
import time
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from bertlib.inference.predictor import Predictor
from bertlib.server import bodies, routes, trial_page
from bertlib.server.bodies import Json
from bertlib.server.guard import Access, Guard, Metrics, route_path
from bertlib.server.service import (
    BAD_INPUT,
    LACKS_TASK,
    OVERLOADED,
    TOO_MUCH,
    Limits,
    Refusal,
    Service,
)
from bertlib.tasks.search.index import SearchIndex


def create(
    predictor: Predictor,
    index: SearchIndex | None,
    limits: Limits,
    access: Access,
    relevant_label: str | None,
) -> ASGIApp:
    """Gives the warmed-up application."""
    metrics = Metrics()
    service = Service(predictor, index, limits, metrics.batch_texts.observe, relevant_label)
    # The pages of documentation would load scripts from elsewhere.
    app = FastAPI(title="BERT", docs_url=None, redoc_url=None)
    _describe_model_routes(app, service)
    facts = _facts(service)
    # The page needs no key, so it must not tell what a key guards.
    html = trial_page.html_for(service, None if access.key else facts)
    started = int(time.time())

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return Response(html, media_type="text/html")

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> dict[str, str]:
        """The server listens only once it is warmed up."""
        return {"status": "ready"}

    @app.get("/info")
    async def info() -> Json:
        """The model, the routes that it serves, and the limits."""
        used = predictor.settings  # an engine that fails gives way to TensorFlow
        return {"engine": used.engine, "precision": used.precision} | facts

    @app.get("/v1/models")
    async def models() -> Json:
        """The one model, as OpenAI lists models."""
        model = {"id": predictor.name, "object": "model", "created": started, "owned_by": "local"}
        return {"object": "list", "data": [model]}

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        refusal = Refusal(error.status_code, error.detail)
        response = bodies.error_response(refusal, route_path(request.scope))
        response.headers.update(error.headers or {})
        return response

    return Guard(app, service, access, metrics, set(app.openapi()["paths"]))


def _describe_model_routes(app: FastAPI, service: Service) -> None:
    """Lists the POST routes in /openapi.json. The guard runs them, with less work than FastAPI."""
    errors: dict[int | str, dict[str, Any]] = {
        status: {"model": bodies.Error} for status in (TOO_MUCH, BAD_INPUT, LACKS_TASK, OVERLOADED)
    }
    for path in routes.ROUTES:
        function = routes.function_for(path, {}, service)
        app.add_api_route(
            path,
            functools.partial(function, service),
            methods=["POST"],
            name=function.__name__,
            description=function.__doc__,
            response_model=None,
            responses=errors,
        )


def _facts(service: Service) -> Json:
    """The part of /info that is fixed at the start: the model's name, routes and limits."""
    predictor = service.predictor
    facts: Json = {
        "model_id": predictor.name,
        "routes": routes.served(service),
        "max_tokens": service.max_tokens,
        "max_input_length": service.max_tokens.get(predictor.task),
    }
    if "classify" in service.max_tokens:
        classifier = predictor.handler("classify")
        if classifier.thresholds:
            labels = classifier.labels or map(str, range(len(classifier.thresholds)))
            facts["thresholds"] = dict(zip(labels, classifier.thresholds, strict=True))
    return facts | {field.name: getattr(service.limits, field.name) for field in Limits.declared()}
