"""The queue before the model: who shares a batch, and who waits for whom."""

import asyncio
import collections
import concurrent.futures
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

_PAUSE_SECONDS = 0.001
_MOST_PAUSES = 18
_ENOUGH_REQUESTS = 32

Compute = Callable[[Any, list[Any]], Sequence[Any]]  # from a kind of work and items, to results


@dataclasses.dataclass(eq=False)
class _Request:
    kind: object  # only requests of equal kinds share a batch
    items: Sequence[Any]
    tokens: Sequence[int]
    answer: asyncio.Future
    results: list[Any] = dataclasses.field(default_factory=list)


class RequestQueue:
    """Gathers the items of concurrent requests into batches, for one thread to compute.

    A lone request never waits. Under load, a batch waits only while requests keep coming.
    Requests take turns, an item at a time, so a large one holds up no other for long.
    """

    def __init__(
        self, compute: Compute, batch_tokens: int, observe: Callable[[int], None] = lambda _: None
    ) -> None:
        self._compute = compute
        self._batch_tokens = batch_tokens
        self._observe = observe
        self._waiting: collections.deque[_Request] = collections.deque()
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "model")
        self._task: asyncio.Task | None = None

    def submit(self, kind: object, items: Sequence[Any], tokens: Sequence[int]) -> asyncio.Future:
        """Gives a result for each of one item or more. Cancelling it drops what is left."""
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append(_Request(kind, items, tokens, answer))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._work())
        return answer

    async def _work(self) -> None:
        while shares := self._next_batch():
            await self._run(shares)
            has_company = len(shares) + len(self._waiting) > 1
            self._waiting.extend(request for request in shares if not request.answer.done())
            if has_company:
                await self._gather()

    async def _gather(self) -> None:
        """Clients that have just been answered often come back, and a fuller batch is cheaper."""
        counts = [-1, -1]  # of the waiting requests, before each pause
        for _ in range(_MOST_PAUSES):
            if not counts[-2] < len(self._waiting) < _ENOUGH_REQUESTS:
                break
            counts.append(len(self._waiting))
            await asyncio.sleep(_PAUSE_SECONDS)

    def _next_batch(self) -> dict[_Request, int]:
        """How many of its next items each request adds. Those that add any leave the queue."""
        waiting = [request for request in self._waiting if not request.answer.done()]
        turns = collections.deque(r for r in waiting if r.kind == waiting[0].kind)
        shares: dict[_Request, int] = {}
        room = self._batch_tokens
        while turns:
            request = turns.popleft()
            item = len(request.results) + shares.get(request, 0)
            if item < len(request.items) and (request.tokens[item] <= room or not shares):
                shares[request] = shares.get(request, 0) + 1
                room -= request.tokens[item]
                turns.append(request)
        self._waiting = collections.deque(r for r in waiting if r not in shares)
        return shares

    async def _run(self, shares: dict[_Request, int]) -> None:
        items: list[Any] = []
        for request, count in shares.items():
            done = len(request.results)
            items += request.items[done : done + count]
        kind = next(iter(shares)).kind
        loop = asyncio.get_running_loop()
        self._observe(len(items))
        try:
            results = iter(await loop.run_in_executor(self._thread, self._compute, kind, items))
        except Exception as error:
            for request, count in shares.items():
                if len(shares) > 1 and not request.answer.done():  # to find the one at fault
                    await self._run({request: count})
                elif not request.answer.done():
                    request.answer.set_exception(error)
            return
        for request, count in shares.items():
            request.results += [next(results) for _ in range(count)]
            if len(request.results) == len(request.items) and not request.answer.done():
                request.answer.set_result(request.results)
