"""A model behind a queue: checks a request's texts, counts their cost, and has them computed.

Nothing here knows of HTTP but the statuses, so it is imported without the server's libraries.
"""

import asyncio
import dataclasses
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from bertlib import console
from bertlib.errors import ModelFailure, UserError
from bertlib.inference.predictor import Predictor
from bertlib.inference.text_input import Result
from bertlib.server.request_queue import RequestQueue
from bertlib.settings import BaseSettings, setting
from bertlib.tasks.classification.explaining import Effort
from bertlib.tasks.search.index import SearchIndex
from bertlib.tasks.search.ranking import Reranker

SEARCH = "search"

TOO_MUCH = 413
BAD_INPUT = 422
LACKS_TASK = 424
OVERLOADED = 429

CHARACTERS_AS_A_TOKEN = 64  # tokenizing so many takes about as long as computing one

_SERVED = ("embed", "classify", "tag", "answer", "choose", "fill_mask", "generate")
_CHARACTERS_IN_LOOP = 4000  # more are tokenized in a thread, so that other requests go on
_MOST_MASKS = 32
_EXPLAINING_TOKENS = 128 * 128  # for a round of passes: each word of a text of 128 tokens
_CUT_OR_SHORTEN = 'Shorten it, send "truncate": true, or start the server with --auto_truncate.'

Item = tuple[str, ...]  # a text, a pair of texts, or a question and its choices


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


class TextTooLong(Refusal):
    """One of a request's texts is beyond a limit. page_requests.js parses this message."""

    def __init__(self, number: int, finding: str, remedy: str = "Split it.") -> None:
        self.number = number
        self.complaint = f"{finding}. {remedy}"
        super().__init__(TOO_MUCH, f"Text {number} {self.complaint}")


class Answered(NamedTuple):
    results: list[Result]
    tokens: int


@dataclasses.dataclass(frozen=True)
class Work:
    """A task with its keyword arguments. Only requests for equal work share a batch."""

    task: str
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    function: Callable[..., Iterable] | None = None  # in place of the predictor's method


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
        self.is_told_to_rerank = bool(relevant_label)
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
        sample = {"answer": (text, text), "choose": (text, "a", "b")}.get(task, text)
        try:
            self._compute(Work(task), [sample])
        except UserError as error:
            if task in (self.predictor.task, SEARCH):
                raise
            self._lacks[task] = str(error)
        else:
            self.max_tokens[task] = self.predictor.max_tokens("embed" if task == SEARCH else task)

    def _compute(self, work: Work, inputs: list[Any]) -> list[Any]:
        if work.function:
            function = work.function
        elif work.task == SEARCH and self._index is not None:
            function = self._index.answers
        else:
            function = getattr(self.predictor, work.task)
        return list(function(inputs, **work.options))

    def require(self, task: str) -> None:
        """Raises a Refusal unless the task is served."""
        if task not in self.max_tokens:
            cause = self._lacks.get(task, f"It can: {', '.join(self.max_tokens)}.")
            raise Refusal(LACKS_TASK, f"This model cannot {task}. {cause}")

    def require_few_characters(self, items: Sequence[Item]) -> None:
        """Raises a Refusal for a text that is too long even to be tokenized."""
        most = self.limits.max_text_characters
        for number, item in enumerate(items):
            if max(map(len, item)) > most:
                raise TextTooLong(number, f"has more than {most:,} characters")

    async def answer(self, work: Work, items: Sequence[Item], truncate: bool | None) -> Answered:
        """Gives a result for each item, or raises a Refusal. Cancelling it drops the work."""
        may_cut = self.limits.auto_truncate if truncate is None else truncate
        tokens = await self._count_tokens(work.task, items, may_cut)
        costs = [
            self._cost(work, number, item, tokens[number]) for number, item in enumerate(items)
        ]
        inputs = [item if len(item) > 1 else item[0] for item in items]
        results = await self.run(work, inputs, costs)
        if not may_cut:
            _require_whole(results)
        return Answered(results, sum(tokens))

    async def explain(self, item: Item, truncate: bool | None) -> Result:
        """Classifies a text or a pair, and weighs its words, or raises a Refusal.

        That takes many passes. They join the queue a batch at a time, so others go on meanwhile.
        """
        may_cut = self.limits.auto_truncate if truncate is None else truncate
        await self._count_tokens("classify", [item], may_cut)
        pair = (item[0], item[1] if len(item) > 1 else "")
        batch_tokens = self.limits.max_batch_tokens
        effort = Effort(_EXPLAINING_TOKENS, batch_tokens)
        steps = self.predictor.handler("classify").explain_in_steps(pair, effort)
        result = None
        while result is None:
            (result,) = await self.run(Work("explain", function=_advance), [steps], [batch_tokens])
        if not may_cut:
            _require_whole([result])
        return result

    async def run(self, work: Work, inputs: Sequence[Any], costs: Sequence[int]) -> list[Any]:
        """Waits for the queue to compute checked inputs. `costs` are counted in tokens."""
        try:
            return await self._queue.submit(work, inputs, costs)
        except ModelFailure as error:
            console.warn(str(error))
            raise Refusal(LACKS_TASK, str(error)) from None
        except UserError as error:
            raise Refusal(BAD_INPUT, str(error)) from None
        except Exception as error:  # whose message may quote a text
            place = "".join(traceback.format_tb(error.__traceback__))
            console.warn(f"{work.task} failed with {type(error).__name__}:\n{place}")
            raise Refusal(500, "The model failed. See the server's log.") from None

    async def _count_tokens(self, task: str, items: Sequence[Item], may_cut: bool) -> list[int]:
        """How many tokens the model will read of each item, with the special ones."""
        self.require(task)
        self.require_few_characters(items)
        is_small = sum(len(text) for item in items for text in item) <= _CHARACTERS_IN_LOOP
        most = self.max_tokens[task]
        counts = []
        for number, item in enumerate(items):
            if is_small:
                count = self._length(task, item)
            else:
                count = await asyncio.to_thread(self._length, task, item)
            if not most and count > self.limits.max_text_tokens:
                raise TextTooLong(number, f"has more than {self.limits.max_text_tokens:,} tokens")
            if most and count > most and not may_cut:
                finding = f"has {count:,} tokens, and the model reads {most:,}"
                raise TextTooLong(number, finding, _CUT_OR_SHORTEN)
            counts.append(min(count, most or count))
        return counts

    def _length(self, task: str, item: Item) -> int:
        tokenizer = self.predictor.tokenizer
        special_count = tokenizer.special_count(len(item) > 1)
        if task == "choose":  # each choice is read beside the question
            question, *choices = (len(tokenizer.tokenize(text)) for text in item)
            return question + max(choices) + special_count
        if task != "fill_mask":
            return sum(len(tokenizer.tokenize(text)) for text in item) + special_count
        parts = tokenizer.encode_around_masks(item[0])
        mask_count = len(parts) - 1
        return sum(map(len, parts)) + mask_count + special_count

    def _cost(self, work: Work, number: int, item: Item, tokens: int) -> int:
        """An item's work, counted in tokens. One that would hold up the queue is refused."""
        most = self.limits.max_text_tokens
        if work.task == SEARCH and self._index is not None and self._index.reranker:
            return self.limits.max_batch_tokens
        if work.task == "fill_mask":  # where each mask may need a window of its own
            masks = item[0].count(self.predictor.tokenizer.special.mask)
            if masks > _MOST_MASKS:
                raise TextTooLong(number, f"has more than {_MOST_MASKS} masks")
            tokens *= max(masks, 1)
        elif work.task == "choose":  # whose choices cannot be spread over batches
            tokens *= len(item) - 1
            if tokens > most:
                raise TextTooLong(number, f"has more than {most:,} tokens in all its choices")
        elif work.task == "generate":  # which reads the text again for each new token
            new = work.options["max_new_tokens"]
            tokens = sum(min(tokens + done, self.predictor.max_seq_length) for done in range(new))
            if tokens > most:
                finding = f"is too long to be continued by {new} tokens"
                raise TextTooLong(number, finding, "Shorten it, or lower max_new_tokens.")
        return tokens + sum(map(len, item)) // CHARACTERS_AS_A_TOKEN


def _advance(explanations: Sequence[Iterator[Result | None]]) -> list[Result | None]:
    return [next(steps) for steps in explanations]


def _require_whole(results: Sequence[Result]) -> None:
    """Refuses a text that was cut though its tokens fit, as after a prompt or in a question."""
    for number, result in enumerate(results):
        if result.get("truncated"):
            raise TextTooLong(number, "is too long for the model", _CUT_OR_SHORTEN)
