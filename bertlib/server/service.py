"""A model behind a queue: checks a request's texts, and waits for their results."""

import asyncio
import functools
import itertools
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from starlette.requests import ClientDisconnect, Request

from bertlib import console
from bertlib.errors import ModelFailure, UserError
from bertlib.server.metrics import Metrics
from bertlib.server.refusals import BAD_INPUT, LACKS_TASK, TOO_MUCH, Refusal
from bertlib.server.request_queue import RequestQueue
from bertlib.server.settings import Limits

SEARCH = "search"

_SERVED = ("embed", "classify", "tag", "answer", "fill_mask")
_CHARACTERS_IN_LOOP = 4000  # more are tokenized in a thread, so that other requests go on
_CHARACTERS_AS_A_TOKEN = 64  # tokenizing so many takes about as long as computing one
_MOST_MASKS = 32

Item = str | tuple[str, str]
Group = tuple[str, ...]


class Answered(NamedTuple):
    results: list[Any]
    tokens: int


class Service:
    """`predictor` is a Predictor, and `index` any SearchIndex of it. Both are warmed up here."""

    def __init__(self, predictor: Any, index: Any, limits: Limits, metrics: Metrics) -> None:
        self.predictor, self._index, self.limits = predictor, index, limits
        predictor.warns_of_truncation = False
        self._queue = RequestQueue(
            self._compute, limits.max_batch_tokens, metrics.batch_texts.observe
        )
        self.max_tokens: dict[str, int | None] = {}  # by task; None where any length is read
        self._lacks: dict[str, str] = {}
        self.samples: dict[str, Any] = {}
        tasks = [task for task in predictor.tasks if task in _SERVED]
        for task in tasks + [SEARCH] * (index is not None):
            text = f"a {predictor.tokenizer.special.mask}"
            try:
                self.samples[task] = self._compute(
                    (task, ()), [(text, text) if task == "answer" else text]
                )[0]
            except UserError as error:
                if task in (predictor.task, SEARCH):
                    raise
                self._lacks[task] = str(error)
            else:
                self.max_tokens[task] = predictor.max_tokens("embed" if task == SEARCH else task)

    def _compute(self, kind: tuple[str, Any], items: list[Item]) -> Sequence[Any]:
        task, options = kind[0], dict(kind[1])
        if task != SEARCH:
            return getattr(self.predictor, task)(items, **options)
        before = self._index.cut_count
        found = self._index.search(items, **options)
        if self._index.cut_count > before and len(items) > 1:  # to tell which
            return [self._compute(kind, [item])[0] for item in items]
        return [{"results": own, "truncated": self._index.cut_count > before} for own in found]

    def require(self, task: str) -> None:
        if task not in self.max_tokens:
            cause = "Start the server with --index_dir." if task == SEARCH else ""
            cause = cause or self._lacks.get(task, f"It can: {', '.join(self.max_tokens)}.")
            raise Refusal(LACKS_TASK, f"This model cannot {task}. {cause}")

    async def ask(
        self,
        request: Request,
        task: str,
        items: Sequence[Item],
        truncate: bool | None,
        **options: Any,
    ) -> Answered:
        self.require(task)
        may_cut = self.limits.auto_truncate if truncate is None else truncate
        work = asyncio.ensure_future(self._answer(task, items, may_cut, tuple(options.items())))
        leaving = asyncio.ensure_future(request.receive())  # after the body, only that can come
        leaving.add_done_callback(lambda _: work.cancel())
        try:
            return await work
        except asyncio.CancelledError:
            if leaving.done():
                raise ClientDisconnect from None
            raise
        finally:
            leaving.cancel()

    async def _answer(
        self, task: str, items: Sequence[Item], may_cut: bool, options: tuple
    ) -> Answered:
        groups: list[Group] = [(item,) if isinstance(item, str) else item for item in items]
        tokens = await self._tokens(groups, self.max_tokens[task], may_cut)
        costs = self._costs(task, groups, tokens)
        try:
            results = await self._queue.submit((task, options), items, costs)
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

    async def _tokens(self, groups: list[Group], most: int | None, may_cut: bool) -> list[int]:
        """How many the model will read of each item, with the special ones."""
        limits, tokenizer, counts = self.limits, self.predictor.tokenizer, []
        for number, texts in enumerate(groups):
            if max(map(len, texts)) > limits.max_text_characters:
                raise _too_much(number, f"{limits.max_text_characters:,} characters")
        is_small = sum(map(len, itertools.chain(*groups))) <= _CHARACTERS_IN_LOOP
        for number, texts in enumerate(groups):
            encode = functools.partial(tokenizer.encode_batch, texts)
            ids = encode() if is_small else await asyncio.to_thread(encode)
            count = sum(map(len, ids)) + tokenizer.special_count(len(texts) > 1)
            if not most and count > limits.max_text_tokens:
                raise _too_much(number, f"{limits.max_text_tokens:,} tokens")
            if most and count > most and not may_cut:
                raise _too_long(number, f"has {count:,} tokens, and the model reads {most:,}")
            counts.append(min(count, most or count))
        return counts

    def _costs(self, task: str, groups: list[Group], tokens: list[int]) -> list[int]:
        """Each item's work, counted in tokens."""
        if task == SEARCH and getattr(self.limits, "reranker", None):
            return [self.limits.max_batch_tokens] * len(groups)
        costs = []
        for number, (texts, count) in enumerate(zip(groups, tokens, strict=True)):
            masks = texts[0].count(self.predictor.tokenizer.special.mask) * (task == "fill_mask")
            if masks > _MOST_MASKS:  # each may need a window of its own
                raise _too_much(number, f"{_MOST_MASKS} masks")
            costs.append(count * max(masks, 1) + sum(map(len, texts)) // _CHARACTERS_AS_A_TOKEN)
        return costs


def _too_much(number: int, limit: str) -> Refusal:
    return Refusal(TOO_MUCH, f"Text {number} has more than {limit}. Split it.")


def _too_long(number: int, finding: str) -> Refusal:
    remedy = 'Shorten it, send "truncate": true, or start the server with --auto_truncate.'
    return Refusal(TOO_MUCH, f"Text {number} {finding}. {remedy}")
