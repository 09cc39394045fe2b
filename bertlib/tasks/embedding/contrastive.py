"""Contrastive training: which texts make up a batch, and the losses on their cosines."""

import collections
from collections.abc import Generator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from bertlib.frameworks import tf
from bertlib.tokenizer.sequences import Sequences
from bertlib.training import data_order, grad_cache
from bertlib.training.loop import Shuffled
from bertlib.training.run import Run

POSITIVE = 1
NEGATIVE = 0
IGNORED = -1
SCALE = 20.0  # of a cosine, to make it a logit

_NEVER = -1e9


def contrastive_loss(vectors: tf.Tensor, targets: tf.Tensor, scale: float = SCALE) -> tf.Tensor:
    """The first Q rows are queries. `targets` [N, Q] says what each row is to each of them.

    A query's loss is the cross-entropy of finding a positive, averaged over its positives.
    """
    vectors = tf.math.l2_normalize(vectors, axis=1)
    logits = scale * tf.matmul(vectors, vectors[: targets.shape[1]], transpose_b=True)
    totals = tf.reduce_logsumexp(tf.where(targets == IGNORED, _NEVER, logits), axis=0)
    shares = tf.cast(targets == POSITIVE, tf.float32)
    shares /= tf.reduce_sum(shares, axis=0)
    return tf.reduce_mean(totals - tf.reduce_sum(shares * logits, axis=0))


def cosent_loss(vectors: tf.Tensor, targets: tf.Tensor, scale: float = SCALE) -> tf.Tensor:
    """Of two pairs, that with the higher score should have the higher cosine (Su 2022).

    The pairs' first texts come first, then their second ones. `targets` [N, 1] are the scores.
    """
    first, second = tf.split(tf.math.l2_normalize(vectors, axis=1), 2)
    logits = scale * tf.reduce_sum(first * second, axis=1)
    scores, _ = tf.split(targets[:, 0], 2)
    excess = tf.where(scores[:, None] < scores, logits[:, None] - logits, _NEVER)
    return tf.reduce_logsumexp(tf.concat([[0.0], tf.reshape(excess, [-1])], 0))


# Which texts make up a contrastive batch, and what each is to the others.
#
# Each kind of data has a length, and `draw(examples, random)`, which gives the numbers of the texts
# and a row of targets for each, as the losses above read them.


Drawn = tuple[np.ndarray, np.ndarray]

MOST_NEGATIVES = 8  # of one example in one batch; of more, each step draws others


class Pairs:
    """Each example is a query, its positive, and any hard negatives.

    `identities` has a number for each text, which is equal where only the prompt differs.
    """

    def __init__(self, examples: Sequence[Sequence[int]], identities: np.ndarray) -> None:
        self.examples = examples
        self._identities = identities
        self.related: dict[int, set[int]] = collections.defaultdict(set)
        for pair in examples:
            query, positive = identities[list(pair[:2])].tolist()
            self.related[query].update((query, positive))
            self.related[positive].add(query)
        self._negative_count = min(max(map(len, examples)) - 2, MOST_NEGATIVES)

    def __len__(self) -> int:
        return len(self.examples)

    def draw(self, examples: np.ndarray, random: np.random.RandomState) -> Drawn:
        count = self._negative_count
        chosen = []
        for example in examples:
            query, positive, *negatives = self.examples[example]
            # Copies of the positive fill up, since a copy is ignored.
            filled = list(random.permutation(negatives)) + [positive] * count
            chosen.append([query, positive, *filled[:count]])
        rows = np.array(chosen, np.int64).T.ravel()  # all queries, then all positives, and so on
        size = len(examples)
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
        self._pairs = np.array(examples)
        self._scores = np.array(scores, np.float32)

    def __len__(self) -> int:
        return len(self._pairs)

    def draw(self, examples: np.ndarray, random: np.random.RandomState) -> Drawn:
        return self._pairs[examples].T.ravel(), np.tile(self._scores[examples], 2)[:, None]


class Classes:
    """Each text gets a partner of its class, so that it has a positive among any number of classes.

    `identities` are equal for equal texts.
    """

    def __init__(self, texts: np.ndarray, labels: ArrayLike, identities: np.ndarray) -> None:
        self._texts = texts
        self._identities = identities
        _, classes = np.unique(np.asarray(labels), axis=0, return_inverse=True)
        self._classes = classes.ravel()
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
        identities = self._identities[both]
        classes = self._classes[both]
        targets = np.where(identities[:, None] == identities, IGNORED, NEGATIVE)
        targets[classes[:, None] == classes] = POSITIVE
        np.fill_diagonal(targets, IGNORED)
        return self._texts[both], targets


def shuffled(data: Pairs | Scored | Classes, sequences: Sequences, run: Run) -> Shuffled:
    size, seed = run.settings.train_batch_size, run.settings.random_seed

    def batches(first_step: int) -> Generator[dict[str, np.ndarray], None, None]:
        order = data_order.shuffled_rows(len(data), size, seed, first_step)
        for step, examples in enumerate(order, first_step):
            rows, targets = data.draw(examples, data_order.generator(seed, step, 0))
            yield grad_cache.own_part(sequences, rows, targets, run.cluster)

    return Shuffled(batches, sequences)
