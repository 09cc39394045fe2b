"""What a request passes before its route: the key, a place in the queue, and the body's size."""

import asyncio
import hmac
import time
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bertlib.server.metrics import Metrics
from bertlib.server.refusals import OVERLOADED, TOO_MUCH, Refusal
from bertlib.server.settings import Limits

GONE = 499  # as nginx counts a client that has left

_OPEN_PATHS = ("/", "/health")
_BODY_SECONDS = 30


class Guard:
    def __init__(
        self, app: ASGIApp, limits: Limits, key: str, metrics: Metrics, paths: Collection[str]
    ) -> None:
        self._app, self._limits, self._metrics, self._paths = app, limits, metrics, paths
        self._key, self._accepted = key.encode(errors="surrogateescape"), 0
        metrics.accepted.set_function(lambda: self._accepted)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, start = GONE, time.perf_counter()

        async def noting_send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._check_key(scope)
            await (self._admit if scope["method"] == "POST" else self._app)(
                scope, receive, noting_send
            )
        except Refusal as refusal:
            await refusal.response(scope["path"])(scope, receive, noting_send)
        except ClientDisconnect:
            pass
        finally:
            route = scope["path"] if scope["path"] in self._paths else "other"
            self._metrics.requests.labels(route, status).inc()
            self._metrics.seconds.labels(route).observe(time.perf_counter() - start)

    def _check_key(self, scope: Scope) -> None:
        if not self._key or (scope["method"] in ("GET", "HEAD") and scope["path"] in _OPEN_PATHS):
            return
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode("latin-1"), self._key)
        if scheme.lower() != "bearer" or not is_right:
            raise Refusal(401, "The key is missing or wrong. Send 'Authorization: Bearer KEY'.")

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
