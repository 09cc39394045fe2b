"""A model behind a queue: checks a request's texts, and waits for their results."""

import asyncio
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from starlette.requests import ClientDisconnect, Request

from bertlib import console
from bertlib.errors import UserError
from bertlib.inference.request_queue import RequestQueue
from bertlib.server.metrics import Metrics
from bertlib.server.refusals import BAD_INPUT, LACKS_TASK, TOO_MUCH, Refusal
from bertlib.server.settings import Limits

SEARCH = "search"

_SERVED = ("embed", "classify", "tag", "answer", "fill_mask")
_CHARACTERS_IN_LOOP = 4000  # more are tokenized in a thread, so that other requests go on

Item = str | tuple[str, str]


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
        task, options = kind
        return getattr(self._index if task == SEARCH else self.predictor, task)(
            items, **dict(options)
        )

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
        tokens, most = await self._tokens(items), self.max_tokens[task]
        for number, count in enumerate(tokens):
            if most and count > most and not may_cut:
                raise _too_long(number, f"has {count:,} tokens, and the model reads {most:,}")
        tokens = [min(count, most or count) for count in tokens]
        answer = self._queue.submit((task, tuple(options.items())), items, tokens)
        leaving = asyncio.ensure_future(request.receive())  # after the body, only that can come
        leaving.add_done_callback(lambda _: answer.cancel())
        try:
            results = await answer
        except asyncio.CancelledError:
            if leaving.done():
                raise ClientDisconnect from None
            raise
        except UserError as error:
            raise Refusal(BAD_INPUT, str(error)) from None
        except Exception as error:  # whose message may quote a text
            place = "".join(traceback.format_tb(error.__traceback__))
            console.warn(f"{task} failed with {type(error).__name__}:\n{place}")
            raise Refusal(500, "The model failed. See the server's log.") from None
        finally:
            leaving.cancel()
        for number, result in enumerate(results if task != SEARCH else ()):
            if result.get("truncated") and not may_cut:  # by its prompt, or as a question
                raise _too_long(number, "is too long for the model")
        return Answered(results, sum(tokens))

    async def _tokens(self, items: Sequence[Item]) -> list[int]:
        """Each item's, with the special ones."""
        limits, tokenizer = self.limits, self.predictor.tokenizer
        if len(items) > limits.max_client_batch_size:
            raise Refusal(
                TOO_MUCH,
                f"There are {len(items):,} texts. Send at most {limits.max_client_batch_size:,}.",
            )
        groups = [(item,) if isinstance(item, str) else item for item in items]
        for number, texts in enumerate(groups):
            if max(map(len, texts)) > (most := limits.max_text_characters):
                raise Refusal(
                    TOO_MUCH, f"Text {number} has more than {most:,} characters. Split it."
                )
        distinct = list({text for texts in groups for text in texts})

        def count() -> list[int]:
            sizes = dict(zip(distinct, map(len, tokenizer.encode_batch(distinct)), strict=True))
            return [
                sum(sizes[t] for t in own) + tokenizer.special_count(len(own) > 1) for own in groups
            ]

        is_small = sum(map(len, distinct)) <= _CHARACTERS_IN_LOOP
        return count() if is_small else await asyncio.to_thread(count)


def _too_long(number: int, finding: str) -> Refusal:
    remedy = 'Shorten it, send "truncate": true, or start the server with --auto_truncate.'
    return Refusal(TOO_MUCH, f"Text {number} {finding}. {remedy}")
