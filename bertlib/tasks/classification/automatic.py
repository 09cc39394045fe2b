"""The classifier's part of the automatic recipe: its texts, its first head, and its baseline."""

import re
from typing import NamedTuple

import numpy as np

from bertlib import console
from bertlib.errors import listed
from bertlib.evaluation import metrics
from bertlib.evaluation.metrics import MULTI_LABEL, REGRESSION
from bertlib.nn.heads import LabelledModel
from bertlib.tasks.classification import sources
from bertlib.tasks.classification.examples import Examples
from bertlib.tasks.classification.long_texts import WINDOWS
from bertlib.tasks.classification.outcome import Outcome
from bertlib.tasks.classification.sources import OWN_TASK, Source
from bertlib.training import linear_head
from bertlib.training.recipe import FEW_DEV_ROWS, Baseline, Recipe, Texts, sample, warn_if_useless
from bertlib.training.run import Run


class Frozen(NamedTuple):
    """Training rows as the head's last layer gets them. N = rows."""

    vectors: np.ndarray  # [N, H]
    targets: np.ndarray  # as `Examples` has them


def choose_model_and_source(run: Run, recipe: Recipe) -> Source:
    """For a new run. Without --init_checkpoint, the texts choose the model."""
    if recipe.needs_model:
        source = sources.choose_source(run.settings, None)
        rows = _sample(source)
        recipe.choose_model(rows, _may_relate_texts(source))
        recipe.find_model(reads_whole_texts=True)
    else:
        recipe.find_model(reads_whole_texts=True)
        source = sources.choose_source(run.settings, run.choice)
        rows = _sample(source)
    earlier = run.choice.metadata
    if earlier.task == OWN_TASK and source.labels:
        linear_head.refuse_forgetting(run, earlier.labels or (), source.labels)
    for topic, choice in source.choices if isinstance(source, sources.TableSource) else ():
        recipe.note(topic, choice)
    cutting = {} if run.settings.few_shot else {"long_texts": WINDOWS}
    recipe.choose_length(rows, **cutting)
    return source


def _may_relate_texts(source: Source) -> bool:
    """A relation is a score or one of a few classes. A title and its body are just one text."""
    names = (source.record() or {}).get("columns", {}).get("text_names", ())
    has_title = any(re.search("title|subject|headline|summary", name.lower()) for name in names)
    return source.problem_type != MULTI_LABEL and len(source.labels) <= 3 and not has_title


def _sample(source: Source) -> list[Texts]:
    return sample((row.text_a, row.text_b or "") for row in source.splits("train")[""])


def start(
    run: Run, recipe: Recipe, model: LabelledModel, train: Examples, dev: Examples | None
) -> Frozen | None:
    """Gives a new run its first head, and asks for what the dev rows make possible."""
    if dev and run.settings.class_weights and model.problem_type != REGRESSION:
        recipe.choose(
            "Metric", "--class_weights counts all labels alike", best_metric="eval_macro_f1"
        )
    if dev and len(dev) >= FEW_DEV_ROWS and model.problem_type != REGRESSION:
        recipe.choose("Scores", "so that a probability means what it says", calibrate=True)
    return _fit_head(run, model, train, recipe.frozen_rows(train.lengths))


def _fit_head(run: Run, model: LabelledModel, train: Examples, rows: np.ndarray) -> Frozen | None:
    """Sets the head from these rows. Gives their vectors, if the whole head is new."""
    known = linear_head.known_labels(run, model)
    if len(known) == model.num_labels:
        linear_head.assign(model, linear_head.stacked(known))
        return None
    rows = _with_each_label(train, rows)
    vectors = _head_inputs(run, model, train, rows, resets_pooler=not known)
    targets = linear_head.as_matrix(train.targets[rows], model.problem_type, model.num_labels)
    if model.problem_type == REGRESSION:
        targets = (targets - model.score_mean) / model.score_scale
    linear_head.assign(model, linear_head.fit(vectors, targets, model.problem_type, known=known))
    return None if known else Frozen(vectors, train.targets[rows])


def _with_each_label(train: Examples, rows: np.ndarray, least: int = 4) -> np.ndarray:
    """A sample of the rows may have missed a rare label."""
    extra = [rows]
    for index in range(len(train.source.labels)):
        applies = train.targets[:, index] if train.targets.ndim > 1 else train.targets == index
        extra.append(np.flatnonzero(applies)[:least])
    return np.unique(np.concatenate(extra))


def _head_inputs(
    run: Run, model: LabelledModel, train: Examples, rows: np.ndarray, resets_pooler: bool
) -> np.ndarray:
    """[rows, H]. A text in windows has their mean."""
    counts = train.texts.counts[rows]
    starts = np.cumsum(counts) - counts
    windows = np.repeat(train.texts.firsts[rows] - starts, counts) + np.arange(counts.sum())
    inputs = linear_head.head_inputs(run, model, train.sequences, windows, resets_pooler)
    return np.add.reduceat(inputs, starts) / counts[:, None].astype(np.float32)


def _baseline(source: Source, targets: np.ndarray, metric: str) -> Baseline:
    """How the best constant answer scores on these targets, as in the report."""
    answer = metrics.best_constant(source.problem_type, targets)
    answers = np.broadcast_to(answer, targets.shape)
    score = metrics.evaluate(source.problem_type, source.labels, targets, answers)[metric]
    if source.problem_type == REGRESSION:
        return Baseline(f"the median, {answer:.3g}", score, len(targets))
    given = np.flatnonzero(answer) if source.problem_type == MULTI_LABEL else [answer]
    return Baseline(listed([source.labels[at] for at in given]), score, len(targets))


def conclude(
    run: Run, recipe: Recipe, train: Examples, dev: Outcome | None, frozen: Frozen | None
) -> None:
    """Says how good the model is. The figures go into eval_results.txt, but no text does."""
    if dev is None:
        console.say("No rows were held out, so the fine-tuned model has no score.")
        counts = list(train.label_counts().values())
        if frozen and np.median(counts or len(train)) > 2:  # or a row's class is seldom known
            _cross_validate(train, frozen)
        return
    if not run.settings.do_eval:
        run.report(dev.results(run.settings.eval_batch_size))
    metric = run.state.best_metric or ""
    if metric not in train.source.metrics or metric.endswith("error"):
        metric = train.source.metrics[0]
    baseline = _baseline(train.source, dev.examples.targets, metric)
    recipe.conclude(metric, dev.figures()[metric], baseline)


def _cross_validate(train: Examples, frozen: Frozen) -> None:
    """With no rows to spare, the linear head can still be scored. This prints its score."""
    source = train.source
    problem_type = source.problem_type
    metric = source.metrics[0]
    targets = linear_head.as_matrix(frozen.targets, problem_type, len(source.labels))
    logits = linear_head.cross_validated(frozen.vectors, targets, problem_type)
    scores = metrics.scores_of(problem_type, logits)
    score = metrics.evaluate(problem_type, source.labels, frozen.targets, scores)[metric]
    constant = _baseline(source, frozen.targets, metric)
    table = [
        [f"Cross-validated on {constant.rows:,} rows", metric.removeprefix("eval_")],
        ["A linear head on the frozen model", f"{score:.4f}"],
        [f"Always {constant.answer}", f"{constant.score:.4f}"],
    ]
    console.say(console.aligned(table))
    warn_if_useless(metric, score, constant)
