"""The tagger's part of the automatic recipe: its texts, its first head, and its baseline."""

import collections

import numpy as np

from bertlib.errors import quoted
from bertlib.evaluation import entities
from bertlib.evaluation.entities import OUTSIDE, Scheme
from bertlib.evaluation.metrics import CLASSIFICATION
from bertlib.frameworks import tf
from bertlib.inference import batching
from bertlib.inference.forward import Forward
from bertlib.nn.heads import LabelledModel, Tensors, token_vectors
from bertlib.nn.mode import Mode
from bertlib.tasks.tagging.reading import TaggedFile
from bertlib.tasks.tagging.splits import Split
from bertlib.tasks.tagging.word_windows import WordWindows
from bertlib.training import linear_head, recipe
from bertlib.training.recipe import Baseline, Recipe, Texts
from bertlib.training.run import Run

_MOST_TOKENS = 100_000  # each has a vector of its own to fit


def sample(file: TaggedFile) -> list[Texts]:
    return recipe.sample((one.text or " ".join(one.words), "") for one in file.sentences)


def refuse_forgetting(run: Run, labels: tuple[str, ...]) -> None:
    """It goes by the kinds of entities, since a file may well lack one kind's I- tag."""
    earlier = run.choice.metadata
    if earlier.head == "tagging" and earlier.conll_columns:
        linear_head.refuse_forgetting(run, _kinds(earlier.labels or []), _kinds(list(labels)))


def _kinds(tags: list[str]) -> list[str]:
    scheme = Scheme(tags)
    return list(dict.fromkeys(scheme.split(tag)[1] for tag in tags if tag != OUTSIDE))


def fit_head(run: Run, chosen: Recipe, model: LabelledModel, windows: WordWindows) -> None:
    """Fits the head to the frozen encoder's vectors of the words' first pieces."""
    known = linear_head.known_labels(run, model)
    if len(known) == model.num_labels:
        linear_head.assign(model, linear_head.stacked(known))
        return

    def head_inputs(batch: Tensors, mode: Mode) -> Tensors:
        vectors = model.transform(token_vectors(model.bert, batch, mode), mode=mode)
        return {"vectors": tf.cast(vectors, tf.float32)}

    forward = Forward(head_inputs, run.shapes, run.settings.eval_batch_size, run.cluster)
    rows = chosen.frozen_rows(windows.sequences.lengths, _MOST_TOKENS)
    vectors, tags = [], []
    sequences = linear_head.ChosenRows(windows.sequences, rows)
    for index, outputs in batching.token_outputs(forward, sequences):
        words, positions = windows.rows[rows[index]]
        vectors.append(outputs["vectors"][positions])
        tags.append(windows.label_ids[words])
    targets = linear_head.as_matrix(np.concatenate(tags), CLASSIFICATION, model.num_labels)
    head = linear_head.fit(np.concatenate(vectors), targets, CLASSIFICATION, known=known)
    linear_head.assign(model, head)


def conclude(
    chosen: Recipe, labels: tuple[str, ...], dev: Split, metric: str, score: float
) -> None:
    """Says how good the model is, beside giving every word the commonest tag."""
    actual = [sentence.tags for sentence in dev.file.sentences]
    [(commonest, _)] = collections.Counter(tag for tags in actual for tag in tags).most_common(1)
    constant = [[commonest] * len(tags) for tags in actual]
    figures, _ = entities.evaluate(Scheme(labels), actual, constant)
    chosen.conclude(metric, score, Baseline(quoted(commonest), figures[metric], len(actual)))
