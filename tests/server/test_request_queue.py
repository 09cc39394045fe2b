"""Who shares a batch, and who waits for whom."""

import asyncio

from bertlib.inference.request_queue import RequestQueue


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
