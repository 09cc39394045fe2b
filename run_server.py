"""Serves a finished model over HTTP, to clients of OpenAI and of text-embeddings-inference.

python run_server.py --init_checkpoint=sentence-transformers/all-MiniLM-L6-v2 --port=8080
curl localhost:8080/embed -H 'Content-Type: application/json' -d '{"inputs": "A text."}'

With a key in BERT_API_KEY, requests need the header "Authorization: Bearer KEY".
"""

import ipaddress
import os
import signal
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from bertlib import command, console
from bertlib.errors import UserError, require_extra
from bertlib.hardware import ENGINE_KEYS, EngineSettings
from bertlib.inference.predictor import Predictor
from bertlib.models.choice import FinishedModelSettings
from bertlib.server.service import Limits
from bertlib.settings import require, require_effect, setting
from bertlib.tasks.search import store
from bertlib.tasks.search.index import SearchIndex
from bertlib.tasks.search.ranking import RANKING_NEEDS, RankingSettings

if TYPE_CHECKING:
    from starlette.types import ASGIApp

__all__ = ["Settings", "create_app", "main"]

KEY_VARIABLE = "BERT_API_KEY"

_MODEL_KEYS = ("bert_config_file", "vocab_file", "do_lower_case", "max_seq_length")
_CLOSING_SECONDS = 600  # after a signal, for answers that a client does not fetch


class Settings(FinishedModelSettings, EngineSettings, RankingSettings, Limits):
    """The script's flags, and the keywords of `create_app`."""

    host: str = setting("127.0.0.1", "The address to listen on; 0.0.0.0 for all.")
    port: int = setting(8080, "The port to listen on; 0 for any free one.", least=0, most=65535)
    index_dir: str | None = setting(None, "An index for /search. Its model is the default.")


def _load(settings: Settings) -> tuple[Predictor, SearchIndex | None]:
    ranking = {field.name for field in RankingSettings.declared()} & settings.given
    options = {key: getattr(settings, key) for key in (*_MODEL_KEYS, *ENGINE_KEYS)}
    if not settings.index_dir:
        if ranking:
            raise UserError(f"--{min(ranking)} belongs to /search. Give --index_dir too.")
        return Predictor(*require(settings, "init_checkpoint"), **options), None
    require_effect(settings, RANKING_NEEDS)
    if (manifest := store.read_manifest(os.path.expanduser(settings.index_dir))) is None:
        raise UserError(f"{settings.index_dir} holds no index. Build one with run_search.py.")
    options["max_seq_length"] = settings.max_seq_length or manifest.settings["max_seq_length"]
    predictor = Predictor(settings.init_checkpoint or manifest.model, **options)
    own = {key: getattr(settings, key) for key in (*ranking, *ENGINE_KEYS)}
    return predictor, SearchIndex(settings.index_dir, predictor, **own)


def _require_extra() -> None:
    require_extra("run_server.py", "server", "fastapi", "uvicorn", "prometheus_client")


def _key() -> str:
    return os.environ.get(KEY_VARIABLE, "").strip()


def _app(settings: Settings) -> "ASGIApp":
    from bertlib.server import app

    facts = {"engine": settings.engine, "precision": settings.precision}
    predictor, index = _load(settings)
    return app.create(predictor, index, settings, _key(), facts)


def create_app(**settings: Any) -> "ASGIApp":
    """The warmed-up ASGI application, for a server of your own. The settings are the flags."""
    _require_extra()
    return _app(Settings.of(settings))


def _reserve(host: str, port: int) -> socket.socket:
    """Binds before the model loads, to fail early. Until it listens, clients are refused."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = addresses[0]
        own = socket.socket(family, kind, protocol)
        own.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        own.bind(address)
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from error
    return own


def _warn_if_open(address: str) -> None:
    if not (ipaddress.ip_address(address).is_loopback or _key()):
        console.warn(f"Anyone who reaches {address} can use the model. Set {KEY_VARIABLE}.")


def _run(settings: Settings) -> None:
    _require_extra()
    import uvicorn

    with _reserve(*require(settings, "host", "port")) as listener:
        host, port = listener.getsockname()[:2]
        _warn_if_open(host)
        config = uvicorn.Config(
            _app(settings),
            http="h11",  # which, unlike httptools, limits the size of headers
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            timeout_graceful_shutdown=_CLOSING_SECONDS,
        )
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
