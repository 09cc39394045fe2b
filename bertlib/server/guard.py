"""What a request passes before its route: access, a place in the queue, and its size."""

import asyncio
import dataclasses
import functools
import hmac
import ipaddress
import re
import time
from collections.abc import Collection, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bertlib.errors import quoted
from bertlib.server import bodies, routes
from bertlib.server.service import OVERLOADED, TOO_MUCH, Refusal, Service

_GONE = 499  # as nginx counts a client that has left
_BODY_SECONDS = 30


def route_path(scope: Scope) -> str:
    """A request's path, without the prefix under which the application is mounted."""
    path, prefix = scope["path"], scope.get("root_path", "")
    return path.removeprefix(prefix) if path.startswith(f"{prefix}/") else path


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
        path = route_path(scope)
        if is_reading and path == "/health":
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
        if self.key and not (is_reading and path == "/"):
            self._check_key(headers)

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

    def _check_key(self, headers: Headers) -> None:
        """X-API-Key is for clients behind a proxy whose own login takes up Authorization."""
        offered = [headers.get("x-api-key", "")]
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            offered.append(credentials)
        key = self.key.encode(errors="surrogateescape")
        # Stripped as bytes, since the last byte of "à" in UTF-8 is a space in Latin-1.
        if not any(hmac.compare_digest(own.encode("latin-1").strip(), key) for own in offered):
            if scheme.lower() == "basic" and "x-api-key" in headers:
                # On a 401, a browser would forget the proxy's login, and ask for it again.
                raise Refusal(403, "The key in X-API-Key is missing or wrong.")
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


class Guard:
    """Checks and counts each request. It hands the model's to their routes, and others to `app`."""

    def __init__(
        self,
        app: ASGIApp,
        service: Service,
        access: Access,
        metrics: Metrics,
        paths: Collection[str],
    ) -> None:
        self._app = app
        self._service = service
        self._access = access
        self._metrics = metrics
        self._paths = paths
        self._accepted = 0
        metrics.accepted.set_function(lambda: self._accepted)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # the server's startup and shutdown
            return await self._app(scope, receive, send)
        path = route_path(scope)
        status = 500  # unless a response is sent
        start = time.perf_counter()

        async def noting_send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._access.check(scope)
            if scope["method"] == "POST" and path in routes.ROUTES:
                await self._admit(path, Request(scope, receive), noting_send)
            else:
                await self._app(scope, receive, noting_send)
        except Refusal as refusal:
            await bodies.error_response(refusal, path)(scope, receive, noting_send)
        except ClientDisconnect:
            status = _GONE
        finally:
            route = path if path in self._paths else "other"
            self._metrics.requests.labels(route, status).inc()
            self._metrics.seconds.labels(route).observe(time.perf_counter() - start)

    async def _admit(self, path: str, request: Request, send: Send) -> None:
        self._check_size(int(request.headers.get("content-length", 0)))
        if self._accepted >= self._service.limits.max_concurrent_requests:
            raise Refusal(OVERLOADED, f"{self._accepted} requests are under way. Try again soon.")
        self._accepted += 1
        try:
            response = await routes.respond(self._service, path, request, await self._body(request))
            await response(request.scope, request.receive, send)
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
        if size > (limit := self._service.limits.payload_limit):
            raise Refusal(TOO_MUCH, f"The body has more than {limit:,} bytes. Send fewer texts.")
