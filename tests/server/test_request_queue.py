"""Who shares a batch, and who waits for whom."""

import asyncio

from bertlib.server.request_queue import RequestQueue


def outcome(*requests, budget=4, cancelled=()):
    """The batches, and each request's results. A request is its kind and its letters."""
    batches = []

    def compute(kind, items):
        batches.append("".join(items))
        if "!" in items:
            raise ValueError("bad")
        return [kind + item for item in items]

    async def play():
        queue = RequestQueue(compute, budget)
        answers = [queue.submit(k, s, [9 if c == "L" else 1 for c in s]) for k, s in requests]
        for number in cancelled:
            answers[number].cancel()
        return await asyncio.gather(*answers, return_exceptions=True)

    results = asyncio.run(play())
    return batches, results


def test_requests_of_a_kind_take_turns_within_the_budget():
    batches, results = outcome(("x", "abcdefgh"), ("y", "m"), ("x", "s"), ("x", "L"))
    assert batches == ["abcs", "m", "L", "defg", "h"]
    assert results == [["x" + c for c in "abcdefgh"], ["ym"], ["xs"], ["xL"]]


def test_a_bad_request_fails_alone():
    _, (before, bad, after) = outcome(("x", "a"), ("x", "b!"), ("x", "cde"))
    assert (before, str(bad), after) == (["xa"], "bad", ["xc", "xd", "xe"])


def test_a_cancelled_request_is_not_computed():
    assert outcome(("x", "abc"), ("x", "d"), cancelled=[0])[0] == ["d"]


def conversation(monkeypatch, clients):
    """The batches and the pauses, when each client sends a word, then the next once answered."""
    batches, pauses, sleep = [], [], asyncio.sleep

    async def pause(seconds):
        pauses.append(seconds)
        await sleep(0)

    async def client(queue, words):
        for word in words.split():
            await queue.submit("x", word, [1] * len(word))

    async def play():
        queue = RequestQueue(lambda _, items: batches.append("".join(items)) or items, 4)
        await asyncio.gather(*(client(queue, words) for words in clients))

    monkeypatch.setattr(asyncio, "sleep", pause)
    asyncio.run(play())
    return batches, pauses


def test_a_lone_client_never_waits(monkeypatch):
    assert conversation(monkeypatch, ["a bcdefg h"]) == (["a", "bcde", "fg", "h"], [])


def test_clients_that_come_back_join_those_that_were_left_waiting(monkeypatch):
    batches, pauses = conversation(monkeypatch, ["a A", "b B", "c C", "d", "e"])
    assert batches == ["abcd", "eABC"]
    assert 0 < sum(pauses) < 0.01
