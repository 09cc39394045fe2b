"""Choosing sequences token by token, for any model that can score the next token."""

from collections.abc import Callable

import numpy as np

# Takes R unfinished sequences: for each, the row that it continues in the call before (at first,
# the number of its input), and its tokens so far, [R, length]. Gives log probabilities [R, words].
Step = Callable[[np.ndarray, np.ndarray], np.ndarray]


def likeliest(log_probabilities: np.ndarray, _inputs: np.ndarray) -> np.ndarray:
    return log_probabilities.argmax(axis=1)


def greedy_decode(
    step: Step,
    limits: np.ndarray,
    end_id: int,
    choose: Callable[[np.ndarray, np.ndarray], np.ndarray] = likeliest,
) -> list[list[int]]:
    """For each input, tokens until the end or its limit. No choice is ever taken back.

    `choose` is given a step's log probabilities, and the input that each row belongs to.
    """
    results: list[list[int]] = [[] for _ in limits]
    parents = inputs = np.flatnonzero(limits > 0)
    written = np.zeros((len(inputs), 0), np.int32)
    while len(inputs):
        tokens = choose(step(parents, written), inputs)
        for number, token in zip(inputs, tokens.tolist(), strict=True):
            if token != end_id:
                results[number].append(token)
        written = np.column_stack([written, tokens]).astype(np.int32)
        parents = np.flatnonzero((tokens != end_id) & (written.shape[1] < limits[inputs]))
        inputs, written = inputs[parents], written[parents]
    return results


def beam_decode(
    step: Step, limits: np.ndarray, end_id: int, size: int, length_penalty: float
) -> list[list[int]]:
    """For each input, follows the `size` likeliest sequences until each has ended.

    The winner has the highest log probability over ((5 + length) / 6) ** length_penalty. Every
    token lowers the probability, so without that divisor short sequences would be favoured.
    """
    ended: list[list[tuple[float, list[int]]]] = [[] for _ in limits]
    parents = inputs = np.flatnonzero(limits > 0)
    written = np.zeros((len(inputs), 0), np.int32)
    scores = np.zeros(len(inputs))
    while len(inputs):
        log_probabilities = step(parents, written)
        length = written.shape[1] + 1
        going_on = []
        for number in np.unique(inputs):
            rows = np.flatnonzero(inputs == number)
            totals = scores[rows, None] + log_probabilities[rows]
            for row, token in _highest(totals, size - len(ended[number])):
                if token != end_id and length < limits[number]:
                    going_on.append((rows[row], token, totals[row, token]))
                    continue
                score = totals[row, token] / ((5 + length) / 6) ** length_penalty
                tokens = written[rows[row]].tolist()
                if token != end_id:
                    tokens.append(token)
                ended[number].append((score, tokens))
        if not going_on:
            break
        parents, next_tokens, scores = map(np.array, zip(*going_on, strict=True))
        inputs = inputs[parents]
        written = np.column_stack([written[parents], next_tokens]).astype(np.int32)
    return [max(own, key=lambda pair: pair[0])[1] if own else [] for own in ended]


def _highest(matrix: np.ndarray, count: int) -> list[tuple[int, int]]:
    """The rows and columns of the `count` highest finite values, from the highest down."""
    values = matrix.ravel()
    highest = np.argpartition(-values, min(count, values.size) - 1)[:count]
    places = sorted(highest[np.isfinite(values[highest])].tolist(), key=lambda p: (-values[p], p))
    return [divmod(place, matrix.shape[1]) for place in places]
