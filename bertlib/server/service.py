"""A model behind a queue: checks a request's texts, batches them with others, and computes them.

Nothing here knows of HTTP but the statuses, so it is imported without the server's libraries.
"""

import asyncio
import collections
import concurrent.futures
import dataclasses
import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from bertlib import console
from bertlib.errors import ModelFailure, UserError
from bertlib.inference.predictor import Predictor
from bertlib.inference.text_input import Result
from bertlib.settings import BaseSettings, setting
from bertlib.tasks.search.index import SearchIndex
from bertlib.tasks.search.ranking import Reranker

SEARCH = "search"

TOO_MUCH = 413
BAD_INPUT = 422
LACKS_TASK = 424
OVERLOADED = 429

_SERVED = ("embed", "classify", "tag", "answer", "choose", "fill_mask")
_CHARACTERS_IN_LOOP = 4000  # more are tokenized in a thread, so that other requests go on
_CHARACTERS_AS_A_TOKEN = 64  # tokenizing so many takes about as long as computing one
_MOST_MASKS = 32
_PAUSE_SECONDS = 0.001
_MOST_PAUSES = 18
_ENOUGH_REQUESTS = 32

Item = tuple[str, ...]  # a text, a pair of texts, or a question and its choices
Compute = Callable[[Any, list[Any]], Sequence[Any]]  # from a kind of work and items, to results


class Limits(BaseSettings):
    max_concurrent_requests: int = setting(256, "Requests that wait or run. More get a 429.")
    max_batch_tokens: int = setting(2048, "Tokens that are computed together.")
    max_client_batch_size: int = setting(256, "Texts in a request.")
    max_text_characters: int = setting(50_000, "Characters in a text.")
    max_text_tokens: int = setting(8192, "Tokens in a text that is read in windows.")
    payload_limit: int = setting(2_000_000, "Bytes in a request's body.")
    auto_truncate: bool = setting(
        False, "Cut a text that is too long, unless its request forbids it."
    )


class Refusal(Exception):
    """A request that is not answered, with its HTTP status and the message for the client."""

    def __init__(self, status: int, message: str) -> None:
        self.status = status
        self.message = message.encode(errors="replace").decode()  # it may quote a lone surrogate


class Answered(NamedTuple):
    results: list[Result]
    tokens: int


class Work(NamedTuple):
    """A task with its keyword arguments. Only requests for the same work share a batch."""

    task: str
    options: tuple[tuple[str, Any], ...] = ()


class Service:
    """Serves a model's tasks, and search in an `index` of that model. Both are warmed up here.

    `observe` is told the number of texts in each batch. `relevant_label` is for reranking.
    """

    def __init__(
        self,
        predictor: Predictor,
        index: SearchIndex | None,
        limits: Limits,
        observe: Callable[[int], None],
        relevant_label: str | None = None,
    ) -> None:
        self.predictor = predictor
        self.limits = limits
        self.max_tokens: dict[str, int | None] = {}  # by task; None where any length is read
        self.reranker: Reranker | None = None
        self.why_no_reranker = "Reranking needs a classifier of pairs."
        self._index = index
        self._lacks = {SEARCH: "Start the server with --index_dir."}  # why a task is not served
        self._queue = RequestQueue(self._compute, limits.max_batch_tokens, observe)
        predictor.warns_of_truncation = False
        for task in predictor.tasks:
            if task in _SERVED:
                self._warm_up(task)
        if index is not None:
            self._warm_up(SEARCH)
        if relevant_label or "classify" in self.max_tokens:
            try:
                self.reranker = Reranker(predictor, relevant_label)
            except UserError as error:
                if relevant_label:
                    raise
                self.why_no_reranker = str(error)

    def _warm_up(self, task: str) -> None:
        text = f"a {self.predictor.tokenizer.special.mask}"
        item = {"answer": (text, text), "choose": (text, "a", "b")}.get(task, (text,))
        try:
            self._compute(Work(task), [item])
        except UserError as error:
            if task in (self.predictor.task, SEARCH):
                raise
            self._lacks[task] = str(error)
        else:
            self.max_tokens[task] = self.predictor.max_tokens("embed" if task == SEARCH else task)

    def _compute(self, work: Work, items: list[Item]) -> list[Result]:
        options = dict(work.options)
        if work.task == SEARCH:
            assert self._index is not None
            return list(self._index.answers([query for (query,) in items], **options))
        inputs = [item if len(item) > 1 else item[0] for item in items]
        return getattr(self.predictor, work.task)(inputs, **options)

    async def answer(self, work: Work, items: Sequence[Item], truncate: bool | None) -> Answered:
        """Gives a result for each item, or raises a Refusal. Cancelling it drops the work."""
        task = work.task
        if task not in self.max_tokens:
            cause = self._lacks.get(task, f"It can: {', '.join(self.max_tokens)}.")
            raise Refusal(LACKS_TASK, f"This model cannot {task}. {cause}")
        may_cut = self.limits.auto_truncate if truncate is None else truncate
        tokens = await self._count_tokens(task, items, may_cut)
        costs = self._costs(task, items, tokens)
        try:
            results = await self._queue.submit(work, items, costs)
        except ModelFailure as error:
            console.warn(str(error))
            raise Refusal(LACKS_TASK, str(error)) from None
        except UserError as error:
            raise Refusal(BAD_INPUT, str(error)) from None
        except Exception as error:  # whose message may quote a text
            place = "".join(traceback.format_tb(error.__traceback__))
            console.warn(f"{task} failed with {type(error).__name__}:\n{place}")
            raise Refusal(500, "The model failed. See the server's log.") from None
        for number, result in enumerate(results):
            if result.get("truncated") and not may_cut:  # by its prompt, or as a question
                raise _too_long(number, "is too long for the model")
        return Answered(results, sum(tokens))

    async def _count_tokens(self, task: str, items: Sequence[Item], may_cut: bool) -> list[int]:
        """How many tokens the model will read of each item, with the special ones."""
        limits = self.limits
        for number, item in enumerate(items):
            if max(map(len, item)) > limits.max_text_characters:
                raise _too_much(number, f"{limits.max_text_characters:,} characters")
        is_small = sum(len(text) for item in items for text in item) <= _CHARACTERS_IN_LOOP
        most = self.max_tokens[task]
        counts = []
        for number, item in enumerate(items):
            if is_small:
                count = self._length(task, item)
            else:
                count = await asyncio.to_thread(self._length, task, item)
            if not most and count > limits.max_text_tokens:
                raise _too_much(number, f"{limits.max_text_tokens:,} tokens")
            if most and count > most and not may_cut:
                raise _too_long(number, f"has {count:,} tokens, and the model reads {most:,}")
            counts.append(min(count, most or count))
        return counts

    def _length(self, task: str, item: Item) -> int:
        tokenizer = self.predictor.tokenizer
        special_count = tokenizer.special_count(len(item) > 1)
        if task == "choose":  # each choice is read beside the question
            question, *choices = map(len, tokenizer.encode_batch(item))
            return question + max(choices) + special_count
        if task != "fill_mask":
            return sum(map(len, tokenizer.encode_batch(item))) + special_count
        parts = tokenizer.encode_around_masks(item[0])
        mask_count = len(parts) - 1
        return sum(map(len, parts)) + mask_count + special_count

    def _costs(self, task: str, items: Sequence[Item], tokens: list[int]) -> list[int]:
        """Each item's work, counted in tokens."""
        if task == SEARCH and self._index is not None and self._index.reranker:
            return [self.limits.max_batch_tokens] * len(items)
        mask = self.predictor.tokenizer.special.mask
        costs = []
        for number, (item, count) in enumerate(zip(items, tokens, strict=True)):
            masks = item[0].count(mask) if task == "fill_mask" else 0
            if masks > _MOST_MASKS:  # each may need a window of its own
                raise _too_much(number, f"{_MOST_MASKS} masks")
            if task == "choose":  # whose choices cannot be spread over batches
                count *= len(item) - 1
                if count > self.limits.max_text_tokens:
                    limit = f"{self.limits.max_text_tokens:,} tokens in all its choices"
                    raise _too_much(number, limit)
            costs.append(count * max(masks, 1) + sum(map(len, item)) // _CHARACTERS_AS_A_TOKEN)
        return costs


def _too_much(number: int, limit: str) -> Refusal:
    return Refusal(TOO_MUCH, f"Text {number} has more than {limit}. Split it.")


def _too_long(number: int, finding: str) -> Refusal:
    remedy = 'Shorten it, send "truncate": true, or start the server with --auto_truncate.'
    return Refusal(TOO_MUCH, f"Text {number} {finding}. {remedy}")


@dataclasses.dataclass(eq=False)
class _Request:
    kind: Hashable  # only requests of one kind share a batch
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

    def submit(self, kind: Hashable, items: Sequence[Any], tokens: Sequence[int]) -> asyncio.Future:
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
