"""The ASGI application: its guard, the routes that tell of the server, and the form of errors."""

import asyncio
import dataclasses
import functools
import hmac
import ipaddress
import pathlib
import re
import time
from collections.abc import Collection, Sequence
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bertlib.errors import quoted
from bertlib.inference.predictor import Predictor
from bertlib.report import pages
from bertlib.server import routes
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

_GONE = 499  # as nginx counts a client that has left
_BODY_SECONDS = 30

_ERROR_TYPES = {
    401: "Unauthorized",
    403: "Forbidden",
    LACKS_TASK: "Backend",
    OVERLOADED: "Overloaded",
    500: "Backend",
}
_OPENAI_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    OVERLOADED: "rate_limit_error",
    500: "server_error",
}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, OVERLOADED: {"Retry-After": "1"}}


@dataclasses.dataclass(frozen=True)
class Access:
    """Who is answered. /health answers everyone, and the page needs no key."""

    key: str
    allows_anonymous: bool
    allowed_hosts: Sequence[str]  # names for the Host header besides loopback's, or "*"
    is_public: bool  # whether the server is told to listen beyond loopback

    def check(self, scope: Scope) -> None:
        """Raises a Refusal unless the request may go on."""
        is_reading = scope["method"] in ("GET", "HEAD")
        if is_reading and scope["path"] == "/health":
            return
        headers = Headers(scope=scope)
        # A server of the user's own may listen anywhere, so the request's address counts too.
        address, _ = scope.get("server") or ("", None)
        is_public = self.is_public or _is_loopback(address) is False
        if is_public and not (self.key or self.allows_anonymous):
            raise Refusal(403, "This address needs BERT_API_KEY, or else allow_anonymous=True.")
        host = headers.get("host", "")
        is_in_process = host == address == "testserver"  # Starlette's TestClient has no socket
        if self.allowed_hosts or not (self.key or is_public or is_in_process):
            self._check_host(host)
        if self.key and not (is_reading and scope["path"] == "/"):
            self._check_key(headers.get("authorization", ""))

    def _check_host(self, host: str) -> None:
        """A web page can point a name of its own at loopback, and then read what is served."""
        name = _host_name(host)
        is_own = name == "localhost" or name.endswith(".localhost") or _is_loopback(name)
        if not is_own and {name, "*"}.isdisjoint(map(_host_name, self.allowed_hosts)):
            raise Refusal(
                403,
                f"The Host {quoted(host)} is not this server's. Use localhost, or start the "
                "server with that name in --allowed_hosts.",
            )

    def _check_key(self, authorization: str) -> None:
        scheme, _, given = authorization.partition(" ")
        key = self.key.encode(errors="surrogateescape")
        is_right = hmac.compare_digest(given.strip().encode("latin-1"), key)
        if scheme.lower() != "bearer" or not is_right:
            raise Refusal(401, "The key is missing or wrong. Send 'Authorization: Bearer KEY'.")


def _host_name(host: str) -> str:
    """Without the port, the brackets of an IPv6 address, and a final dot."""
    return re.sub(r":\d+$", "", host.strip().lower()).strip("[]").removesuffix(".")


@functools.lru_cache(maxsize=16)
def _is_loopback(address: str) -> bool | None:
    """None for what is no IP address, such as a name or the path of a Unix socket."""
    try:
        return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return None


class Metrics:
    """What /metrics shows."""

    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("bert_requests", "Ended.", ["route", "status"], registry=own)
        self.seconds = Histogram("bert_request_seconds", "To the answer.", ["route"], registry=own)
        self.accepted = Gauge("bert_accepted_requests", "Waiting or running.", registry=own)
        self.batch_texts = Histogram(
            "bert_batch_texts", "Computed together.", buckets=[2**n for n in range(9)], registry=own
        )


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
    app.state.service = service
    errors: dict[int | str, dict[str, Any]] = {
        status: {"model": routes.Error} for status in (TOO_MUCH, BAD_INPUT, LACKS_TASK, OVERLOADED)
    }
    app.include_router(routes.router, responses=errors)
    # For a client that is given the address alone.
    own_route = routes.predict if predictor.task == "classify" else routes.embed
    app.router.add_api_route(
        "/", own_route, methods=["POST"], responses=errors, route_class_override=routes.ModelRoute
    )

    served = _served_routes(service)
    options = "".join(f"<option>{route}</option>" for route in served)
    html = pages.filled(pathlib.Path(__file__).with_name("page"), options=options)
    facts = {
        "model_id": predictor.name,
        "routes": served,
        "max_tokens": service.max_tokens,
        "max_input_length": service.max_tokens.get(predictor.task),
    }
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
        used = predictor.settings  # an engine that fails gives way to TensorFlow
        return {"engine": used.engine, "precision": used.precision} | facts

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    for kind in (Refusal, RequestValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    return Guard(app, limits, access, metrics, set(app.openapi()["paths"]))


def _served_routes(service: Service) -> list[str]:
    served = ["/predict" if task == "classify" else f"/{task}" for task in service.max_tokens]
    if service.reranker:
        served.append("/rerank")
    if "/embed" in served:
        served.append("/v1/embeddings")
    return served


def _error_response(refusal: Refusal, path: str) -> JSONResponse:
    """In the form of text-embeddings-inference or, under /v1, of OpenAI."""
    status, message = refusal.status, refusal.message
    body: dict[str, Any] = {"error": message, "error_type": _ERROR_TYPES.get(status, "Validation")}
    if path.startswith("/v1/"):
        kind = _OPENAI_TYPES.get(status, "invalid_request_error")
        body = {"error": {"message": message, "type": kind, "param": None, "code": None}}
    return JSONResponse(body, status, _ERROR_HEADERS.get(status))


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, Refusal):
        return _error_response(error, path)
    if isinstance(error, RequestValidationError):
        return _error_response(Refusal(BAD_INPUT, _fault(error)), path)
    if isinstance(error, HTTPException):
        status = BAD_INPUT if error.status_code == 400 else error.status_code
        response = _error_response(Refusal(status, error.detail), path)
        response.headers.update(error.headers or {})
        return response
    return Response(status_code=_GONE)


def _fault(error: RequestValidationError) -> str:
    """Of the forms that a key may have, the one that the value comes closest to."""

    def closeness(fault: dict[str, Any]) -> tuple[list[int], bool]:
        positions = [at for at in fault["loc"] if isinstance(at, int)]
        has_right_type = not fault["type"].endswith("_type")
        return positions, has_right_type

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


class Guard:
    """What a request passes before its route: access, a place in the queue, and its size."""

    def __init__(
        self, app: ASGIApp, limits: Limits, access: Access, metrics: Metrics, paths: Collection[str]
    ) -> None:
        self._app = app
        self._limits = limits
        self._access = access
        self._metrics = metrics
        self._paths = paths
        self._accepted = 0
        metrics.accepted.set_function(lambda: self._accepted)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # the server's startup and shutdown
            return await self._app(scope, receive, send)
        status = _GONE
        start = time.perf_counter()

        async def noting_send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._access.check(scope)
            if scope["method"] == "POST":
                await self._admit(scope, receive, noting_send)
            else:
                await self._app(scope, receive, noting_send)
        except Refusal as refusal:
            await _error_response(refusal, scope["path"])(scope, receive, noting_send)
        except ClientDisconnect:
            pass
        finally:
            route = scope["path"] if scope["path"] in self._paths else "other"
            self._metrics.requests.labels(route, status).inc()
            self._metrics.seconds.labels(route).observe(time.perf_counter() - start)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        self._check_size(int(request.headers.get("content-length", 0)))
        if self._accepted >= self._limits.max_concurrent_requests:
            raise Refusal(OVERLOADED, f"{self._accepted} requests are under way. Try again soon.")
        self._accepted += 1
        try:
            unread = [{"type": "http.request", "body": await self._body(request)}]

            async def replay() -> Message:
                return unread.pop() if unread else await receive()

            await self._app(scope, replay, send)
        finally:
            self._accepted -= 1

    async def _body(self, request: Request) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_SECONDS):  # or a stalled client would keep its place
                async for chunk in request.stream():
                    body += chunk
                    self._check_size(len(body))
        except TimeoutError:
            raise Refusal(408, f"The body did not arrive within {_BODY_SECONDS} seconds.") from None
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._limits.payload_limit):
            raise Refusal(TOO_MUCH, f"The body has more than {limit:,} bytes. Send fewer texts.")
