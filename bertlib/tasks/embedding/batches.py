"""Which texts make up a contrastive batch, and what each is to the others.

Each kind of data has a length, and `draw(examples, random)`, which gives the numbers of the texts
and a row of targets for each, as `losses` reads them.
"""

import collections
import itertools
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from bertlib.features.sequences import Sequences
from bertlib.tasks.embedding.losses import IGNORED, NEGATIVE, POSITIVE
from bertlib.training import data_order, whole_batch
from bertlib.training.trainer import Batches, Trainer

Drawn = tuple[np.ndarray, np.ndarray]

MOST_NEGATIVES = 8  # of one example in one batch; of more, each step draws others


class Pairs:
    """Each example is a query, its positive, and any hard negatives.

    `identities` has a number for each text, which is equal where only the prompt differs.
    """

    def __init__(self, examples: Sequence[Sequence[int]], identities: np.ndarray) -> None:
        self.examples, self._identities = examples, identities
        self.related: dict[int, set[int]] = collections.defaultdict(set)
        for pair in examples:
            query, positive = identities[list(pair[:2])].tolist()
            self.related[query].update((query, positive))
            self.related[positive].add(query)
        self._negative_count = min(max(map(len, examples)) - 2, MOST_NEGATIVES)

    def __len__(self) -> int:
        return len(self.examples)

    def draw(self, examples: np.ndarray, random: np.random.RandomState) -> Drawn:
        chosen, count = [], self._negative_count
        for query, positive, *negatives in (self.examples[at] for at in examples):
            # Copies of the positive fill up, since a copy is ignored.
            filled = [*random.permutation(negatives), *[positive] * count]
            chosen.append([query, positive, *filled[:count]])
        rows, size = np.array(chosen, np.int64).T.ravel(), len(examples)
        queries, candidates = np.split(self._identities[rows], [size])
        first_places: dict[int, int] = {}
        for place, text in enumerate(candidates.tolist(), size):
            first_places.setdefault(text, place)
        targets = np.full((len(rows), size), IGNORED, np.int8)
        targets[list(first_places.values())] = NEGATIVE
        for column, query in enumerate(queries.tolist()):
            known = first_places.keys() & self.related[query]
            targets[[first_places[text] for text in known], column] = IGNORED
            targets[size + column, column] = POSITIVE
        return rows, targets


class Scored:
    def __init__(self, examples: Sequence[Sequence[int]], scores: Sequence[float]) -> None:
        self._pairs, self._scores = np.array(examples), np.array(scores, np.float32)

    def __len__(self) -> int:
        return len(self._pairs)

    def draw(self, examples: np.ndarray, random: np.random.RandomState) -> Drawn:
        return self._pairs[examples].T.ravel(), np.tile(self._scores[examples], 2)[:, None]


class Classes:
    """Each text gets a partner of its class, so that it has a positive among any number of classes.

    `identities` are equal for equal texts.
    """

    def __init__(self, texts: np.ndarray, labels: Any, identities: np.ndarray) -> None:
        self._texts, self._identities = texts, identities
        self._classes = np.unique(labels, axis=0, return_inverse=True)[1].ravel()
        ends = np.cumsum(np.bincount(self._classes))
        self._members = np.split(np.argsort(self._classes, kind="stable"), ends)

    def __len__(self) -> int:
        return len(self._texts)

    def _partner(self, example: int, random: np.random.RandomState) -> int:
        """Another member, or for a class of one, the text itself under other dropout."""
        members = self._members[self._classes[example]]
        drawn = members[random.randint(max(len(members) - 1, 1))]
        return members[-1] if drawn == example else drawn

    def draw(self, examples: np.ndarray, random: np.random.RandomState) -> Drawn:
        both = [*examples, *(self._partner(example, random) for example in examples)]
        identities, classes = self._identities[both], self._classes[both]
        targets = np.where(identities[:, None] == identities, IGNORED, NEGATIVE)
        targets[classes[:, None] == classes] = POSITIVE
        np.fill_diagonal(targets, IGNORED)
        return self._texts[both], targets


def shuffled(data: Pairs | Scored | Classes, sequences: Sequences, trainer: Trainer) -> Batches:
    size, seed = trainer.settings.train_batch_size, trainer.settings.random_seed

    def batches(first_step: int) -> Generator[dict[str, np.ndarray], None, None]:
        order = data_order.shuffled_rows(len(data), size, seed, first_step)
        for step, examples in zip(itertools.count(first_step), order):
            drawn = data.draw(examples, data_order.generator(seed, step, 0))
            yield whole_batch.own_part(sequences, *drawn, trainer.cluster)

    return batches
