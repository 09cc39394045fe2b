"""Serves a finished model over HTTP, to the clients of OpenAI, Cohere and Hugging Face.

python run_server.py --init_checkpoint=sentence-transformers/all-MiniLM-L6-v2 --port=8080
curl localhost:8080/embed -H 'Content-Type: application/json' -d '{"inputs": "A text."}'

With a key in BERT_API_KEY, requests need the header "Authorization: Bearer KEY".
To listen beyond loopback, the server needs a key or --allow_anonymous.
"""

import contextlib
import gc
import ipaddress
import os
import signal
import socket
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from bertlib import command, console
from bertlib.errors import UserError, require_extra
from bertlib.hardware import ENGINE_KEYS, AutoEngineSettings
from bertlib.inference.predictor import Predictor
from bertlib.models.choice import FinishedModelSettings
from bertlib.server.service import Limits
from bertlib.settings import require, require_effect, setting
from bertlib.tasks.search import store
from bertlib.tasks.search.index import SearchIndex, load_encoder
from bertlib.tasks.search.ranking import RANKING_NEEDS, RankingSettings

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from bertlib.server.guard import Access

__all__ = ["Settings", "create_app", "main"]

KEY_VARIABLE = "BERT_API_KEY"

_MODEL_KEYS = ("bert_config_file", "vocab_file", "do_lower_case", "max_seq_length")
_CLOSING_SECONDS = 600  # after a signal, for answers that a client does not fetch


class Settings(FinishedModelSettings, AutoEngineSettings, RankingSettings, Limits):
    """The script's flags, and the keywords of `create_app`."""

    host: str = setting("127.0.0.1", "The address to listen on; 0.0.0.0 for all.")
    port: int = setting(8080, "The port to listen on; 0 for any free one.", least=0, most=65535)
    allow_anonymous: bool = setting(
        False, f"Serve without a key also beyond loopback, or though {KEY_VARIABLE} is empty."
    )
    allowed_hosts: list[str] | None = setting(
        None, "The names that a request's Host header may have, besides loopback's; * for any."
    )
    index_dir: str | None = setting(None, "An index for /search. Its model is the default.")


def _load(settings: Settings) -> tuple[Predictor, SearchIndex | None]:
    ranking = {field.name for field in RankingSettings.declared()} & settings.given
    if not settings.reranker:
        ranking -= {"relevant_label"}  # which is then the served model's
    options = {key: getattr(settings, key) for key in (*_MODEL_KEYS, *ENGINE_KEYS)}
    if not settings.index_dir:
        if ranking:
            raise UserError(f"--{min(ranking)} belongs to /search. Give --index_dir too.")
        return Predictor(*require(settings, "init_checkpoint"), **options), None
    require_effect(settings, RANKING_NEEDS)
    if (manifest := store.read_manifest(os.path.expanduser(settings.index_dir))) is None:
        raise UserError(f"{settings.index_dir} holds no index. Build one with run_search.py.")
    options["max_seq_length"] = settings.max_seq_length or manifest.settings["max_seq_length"]
    predictor = load_encoder(settings.init_checkpoint, settings.index_dir, manifest, **options)
    own = {key: getattr(settings, key) for key in (*ranking, *ENGINE_KEYS)}
    return predictor, SearchIndex(settings.index_dir, predictor, **own)


def _require_extra() -> None:
    require_extra("run_server.py", "server", "fastapi", "uvicorn", "prometheus_client")


def _access(settings: Settings) -> "Access":
    """Refuses to leave the server open, unless that is said to be meant."""
    from bertlib.server.guard import Access

    host, port = require(settings, "host", "port")
    *_, address = _resolve(host, port)
    is_public = not ipaddress.ip_address(address[0]).is_loopback
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key or settings.allow_anonymous):
        remedy = "or give --allow_anonymous to serve without one"
        if KEY_VARIABLE in os.environ:
            raise UserError(f"{KEY_VARIABLE} is set, but empty. Put a key in it, {remedy}.")
        if is_public:
            raise UserError(
                f"With --host={host}, anyone who reaches this machine could use the server. "
                f"Put a key in {KEY_VARIABLE}, {remedy}."
            )
    return Access(key, settings.allow_anonymous, settings.allowed_hosts or (), is_public)


def _app(settings: Settings, access: "Access") -> "ASGIApp":
    from bertlib.server import app

    predictor, index = _load(settings)
    relevant_label = None if settings.reranker else settings.relevant_label
    return app.create(predictor, index, settings, access, relevant_label)


def create_app(**settings: object) -> "ASGIApp":
    """The warmed-up ASGI application, for a server of your own. The settings are the flags."""
    _require_extra()
    own = Settings.of(settings)
    return _app(own, _access(own))


@contextlib.contextmanager
def _address_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from error


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, int, tuple]:
    """The family, the protocol and the address to listen on."""
    with _address_errors(host, port):
        family, _, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return family, protocol, address


def _reserve(host: str, port: int) -> socket.socket:
    """Binds before the model loads, to fail early. Until it listens, clients are refused."""
    family, protocol, address = _resolve(host, port)
    with _address_errors(host, port):
        listener = socket.socket(family, socket.SOCK_STREAM, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind(address)
    return listener


def _run(settings: Settings) -> None:
    _require_extra()
    import uvicorn

    access = _access(settings)
    with _reserve(settings.host, settings.port) as listener:
        host, port = listener.getsockname()[:2]
        config = uvicorn.Config(
            _app(settings, access),
            http="h11",  # which, unlike httptools, limits the size of headers
            lifespan="off",
            ws="none",
            proxy_headers=False,  # nothing reads a client's address
            log_level="warning",
            access_log=False,
            timeout_graceful_shutdown=_CLOSING_SECONDS,
        )
        gc.freeze()  # or each full collection would visit all that has been loaded
        server = uvicorn.Server(config)
        # uvicorn finishes what it has accepted, and then passes the signal on to this handler.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        listener.listen(config.backlog)
        console.say(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}")
        server.run([listener])


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, Settings, _run, argv)


if __name__ == "__main__":
    main()
