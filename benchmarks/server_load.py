"""The server under load, beside Predictor and beside a plain wrapper of sentence-transformers.

python -m benchmarks.server_load STS-B/dev.tsv [PEER_PYTHON] [--overload_minutes N] [--engine NAME]

PEER_PYTHON has sentence-transformers, FastAPI and uvicorn. Without it, a run takes half a minute.
This process makes the load, and each server is another.
"""

import argparse
import asyncio
import collections
import contextlib
import itertools
import json
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CLIENTS = 32
ROUNDS = 3  # in which Predictor and the server take turns
SECONDS = 4
LONE_REQUESTS = 200


def peer_app() -> Any:
    """As people write it: a call of `encode` for each request, in FastAPI's threads."""
    from fastapi import FastAPI
    from sentence_transformers import SentenceTransformer

    app, model = FastAPI(), SentenceTransformer(MODEL)

    @app.post("/embed")
    def embed(body: dict[str, str]) -> list[list[float]]:
        return model.encode([body["inputs"]]).tolist()

    return app


@contextlib.contextmanager
def started(*command: str) -> Iterator[tuple[int, int]]:
    """A server's port and process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([*command, f"--port={port}"]) as process:
        while process.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.2)
        try:
            yield port, process.pid
        finally:
            process.terminate()


class Client:
    """Bare HTTP on kept connections, since the load shares the cores with the server."""

    def __init__(self, port: int) -> None:
        self._port, self._idle = port, list[Any]()

    async def embed(self, text: str) -> tuple[int, bytes]:
        while self._idle and self._idle[-1][2] < time.monotonic():
            self._idle.pop()[1].close()
        own = (
            self._idle.pop()
            if self._idle
            else await asyncio.open_connection("127.0.0.1", self._port)
        )
        (reader, writer), body = own[:2], json.dumps({"inputs": text}).encode()
        start = b"POST /embed HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        writer.write(start + b"Content-Length: %d\r\n\r\n" % len(body) + body)
        head = await reader.readuntil(b"\r\n\r\n")
        answer = await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
        self._idle.append((reader, writer, time.monotonic() + 2))  # before the server closes it
        return int(head.split()[1]), answer


async def rate(port: int, texts: list[str], seconds: float) -> float:
    client, cycle, start = Client(port), itertools.cycle(texts), time.perf_counter()

    async def one_client() -> int:
        count = 0
        while time.perf_counter() - start < seconds:
            status, answer = await client.embed(next(cycle))
            if status != 200:
                raise RuntimeError(f"The server answered with {status}: {answer!r}")
            count += 1
        return count

    counts = await asyncio.gather(*(one_client() for _ in range(CLIENTS)))
    return sum(counts) / (time.perf_counter() - start)


async def lone_milliseconds(port: int, texts: list[str], predictor: Any) -> list[float]:
    """The server's and the predictor's, taking turns of 20 texts."""
    client, served, direct = Client(port), list[float](), list[float]()
    for first in range(0, LONE_REQUESTS, 20):
        for own in served, direct:
            for text in texts[first : first + 20]:
                start = time.perf_counter()
                await client.embed(text) if own is served else predictor.embed(text)
                own.append(time.perf_counter() - start)
    return [1000 * statistics.median(own) for own in (served, direct)]


async def overload(port: int, pid: int, vectors: dict[str, Any], pace: float, minutes: int) -> None:
    """Sends `pace` requests a second, whatever comes back."""
    client, cycle, start = Client(port), itertools.cycle(vectors), time.monotonic()
    outcomes, sent = collections.Counter[str](), 0

    async def one_request(text: str) -> None:
        status, answer = await client.embed(text)
        is_wrong = status == 200 and abs(json.loads(answer)[0] - vectors[text]).max() > 1e-5
        outcomes["wrong" if is_wrong else str(status)] += 1

    async with asyncio.TaskGroup() as group:
        for minute in range(1, minutes + 1):
            while (elapsed := time.monotonic() - start) < 60 * minute:
                while sent < elapsed * pace:
                    group.create_task(one_request(next(cycle)))
                    sent += 1
                await asyncio.sleep(0.01)
            kilobytes = Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]
            print(f"Minute {minute}: {int(kilobytes) / 1000:.0f} MB, {dict(outcomes)}", flush=True)
    print(f"Sent {sent}: {dict(outcomes)}")


def main() -> None:
    import numpy as np

    from run_inference import Predictor

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("peer_python", nargs="?")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--overload_minutes", type=int, default=0)
    options = parser.parse_args()
    texts = [line.split("\t")[7] for line in options.data.read_text("utf-8").splitlines()[1:]]
    texts = np.random.RandomState(0).permutation(texts).tolist()

    predictor = Predictor(MODEL, engine=options.engine)
    vectors = {
        t: np.array(r["embedding"]) for t, r in zip(texts, predictor.embed(texts), strict=True)
    }
    flags = f"--init_checkpoint={MODEL}", f"--engine={options.engine}"
    with started(sys.executable, "-m", "run_server", *flags) as (port, pid):
        asyncio.run(rate(port, texts, 1))
        batch_rates, server_rates = [], []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            predictor.embed(texts)
            batch_rates.append(len(texts) / (time.perf_counter() - start))
            server_rates.append(asyncio.run(rate(port, texts, SECONDS)))
        batch_rate = statistics.median(batch_rates)
        capacity = statistics.median(server_rates)
        print(f"Predictor on {predictor.settings.engine}: {batch_rate:.0f} texts a second")
        print(f"Server for {CLIENTS} clients: {capacity:.0f}, or {capacity / batch_rate:.0%}")
        served, direct = asyncio.run(lone_milliseconds(port, texts, predictor))
        print(f"A lone text: {served:.2f} ms, and {direct:.2f} in Predictor", flush=True)
        if options.overload_minutes:
            asyncio.run(overload(port, pid, vectors, 2 * capacity, options.overload_minutes))
    if not options.peer_python:
        return
    peer = "-m", "uvicorn", "--factory", "benchmarks.server_load:peer_app", "--log-level=error"
    with started(options.peer_python, *peer) as (port, _):
        asyncio.run(rate(port, texts, 3))
        print(f"Plain wrapper: {asyncio.run(rate(port, texts, ROUNDS * SECONDS)):.0f}")


if __name__ == "__main__":
    main()
