"""The automatic recipe: what it chooses for a user's own data, and what it says of the result.

A new head is first fitted on the frozen encoder, and all is then fine-tuned from there, as in
Kumar et al. (2022). This file has the choices that the classifier and the tagger share.
"""

import collections
import functools
import heapq
import math
import time
import zlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from py3langid import langid

import optimization
from bertlib import console
from bertlib.errors import UserError
from bertlib.models import checkpoints, mean_layer
from bertlib.models.finding import find_model
from bertlib.models.metadata import ModelMetadata
from bertlib.training import loop
from bertlib.training.loop import Batches
from bertlib.training.run import START_ANEW, Run
from bertlib.training.settings import AUTO, BERT, SHAPE_THE_WEIGHTS, LabelSettings

ENGLISH_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ENGLISH_PAIR_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

FEW_DEV_ROWS = 20

Texts = tuple[str, str]  # a row's, of which the second may be empty

# A run that is continued takes all of these from its folder, and the first cannot be changed.
_FIXED = {*SHAPE_THE_WEIGHTS, "early_stopping_patience", "best_metric"}
_RESTORED = {
    *_FIXED, "gradient_accumulation_steps", "eval_steps", "save_checkpoints_steps", "calibrate",
    "max_seq_length", "precision",
}  # fmt: skip

_DURATIONS = ("train_minutes", "num_train_steps", "num_train_epochs")

_SAMPLED_ROWS = 500
_MOST_FOREIGN = 0.1  # the share of texts in other languages that an English model may be given
_FOREIGN_ODDS = 10  # by which another language must be likelier than English, to count
_LENGTHS = (128, 256)  # sentence encoders have not been trained beyond these
_PAIR_LENGTHS = (128, 256, 512)

_UPDATES = 800  # that a model needs, however few the rows
_FEW_SHOTS = 20  # rows of a typical label, below which so many updates would learn them by heart
_FEW_SHOT_UPDATES = 100
_LEAST_EPOCHS = 3
_MOST_EPOCHS = 10
_FEW_ROWS = 4000
_CPU_BUDGET = 4e6  # tokens times layers: about 7 minutes for MiniLM on two cores
_MEMORY_BUDGET = 25e6  # tokens at once, times layers, times the hidden size: about 3 GB
_LARGE_VOCABULARY = 100_000
_CHECKPOINTS = 4
_FROZEN_TOKENS = 300_000  # that the linear head is fitted on, or so many for each ten minutes


class Baseline(NamedTuple):
    """What a model that ignores the text would score on the same rows."""

    answer: str  # in words
    score: float
    rows: int


def sample(rows: Iterable[Texts]) -> list[Texts]:
    """Some rows from all over a table. They depend neither on a seed nor on the rows' order."""
    return heapq.nsmallest(
        _SAMPLED_ROWS, rows, key=lambda row: zlib.crc32(" ".join(row).encode(errors="replace"))
    )


class Recipe:
    """Settles a run's --recipe. If that is automatic and the run `is_new`, it chooses the rest.

    A run that is continued gets back what was chosen when it began.
    """

    def __init__(self, run: Run[LabelSettings]) -> None:
        self._run = run
        self._started = time.monotonic()
        self._choices: list[tuple[str, str]] = []
        settings = run.settings
        earlier = ModelMetadata.read(run.folder) or ModelMetadata()
        was_automatic = earlier.trained_with("recipe") == AUTO
        if was_automatic and settings.do_train:
            if run.is_chief:  # a linear head is soon fitted again, and maybe with other flags
                checkpoints.remove_start(run.folder)
            run.cluster.from_each_worker(0)
        is_continued = bool(checkpoints.newest_first(run.folder))
        name = settings.recipe or settings.default_recipe
        if is_continued:
            name = AUTO if was_automatic else BERT
            if settings.do_train:
                self._continue(earlier, name)
        run.settle(recipe=name)
        if settings.train_minutes and name != AUTO:
            raise UserError("--train_minutes belongs to --recipe=auto. Give --num_train_epochs.")
        run.is_automatic = name == AUTO
        self.is_new = run.is_automatic and settings.do_train and not is_continued

    def _continue(self, earlier: ModelMetadata, name: str) -> None:
        settings = self._run.settings
        changes = []
        if settings.recipe not in (None, name):
            changes.append(f"--recipe from {name} to {settings.recipe}")
        elif name == AUTO:  # whose choices rest on each other
            changes = settings.changes_since(earlier, settings.given & _FIXED)
            stored = earlier.flags or {}
            names = _RESTORED & stored.keys() & settings.values().keys()
            self._settle(**{flag: stored[flag] for flag in names})
        if changes:
            raise UserError(
                f"The run in {self._run.folder} goes on as it began, and cannot change "
                f"{'; '.join(changes)}. {START_ANEW}"
            )

    def _settle(self, **values: Any) -> None:
        """Sets those settings that the user did not give."""
        given = self._run.settings.given
        self._run.settle(**{name: value for name, value in values.items() if name not in given})

    def note(self, topic: str, choice: str) -> None:
        """Keeps a choice and its reason, to be printed and stored."""
        self._choices.append((topic, choice))

    def choose(self, topic: str, reason: str, **values: Any) -> None:
        """Sets and notes those of the settings that were not given."""
        given = self._run.settings.given
        flags = [_as_flag(name, value) for name, value in values.items() if name not in given]
        if flags:
            self._settle(**values)
            self.note(topic, f"{' '.join(flags)}: {reason}")

    # The model, and how it reads.

    @property
    def needs_model(self) -> bool:
        settings = self._run.settings
        return self.is_new and not (settings.init_checkpoint or settings.bert_config_file)

    def choose_model(self, rows: Sequence[Texts], relates_texts: bool = False) -> None:
        """Sets --init_checkpoint to a model that suits the texts' language.

        `relates_texts` says whether a pair's label would tell how its texts relate.
        """
        foreign = _foreign_languages([text for row in rows for text in row if text.strip()])
        if sum(foreign.values()) > _MOST_FOREIGN:
            name = MULTILINGUAL_MODEL
            reason = (
                f"{sum(foreign.values()):.0%} of the texts are not English, and most of those "
                f"are in {max(foreign, key=foreign.__getitem__)!r}"
            )
        elif relates_texts and any(second for _, second in rows):
            name = ENGLISH_PAIR_MODEL
            reason = "the texts are English pairs, and it has learned to read two texts together"
        else:
            name = ENGLISH_MODEL
            reason = "the texts are English"
        try:
            find_model(name)
        except UserError as error:
            raise UserError(
                f"The automatic recipe chose the model {name}, since {reason}, but could not "
                f"fetch it. Where the hub can be reached, run `hf download {name} --local-dir "
                "FOLDER`. Then give that folder, or any other model, as --init_checkpoint."
            ) from error
        self.choose("Model", reason, init_checkpoint=name)

    def find_model(self, reads_whole_texts: bool = False) -> None:
        """`Run.choose_model`. Under a head for whole texts, a sentence encoder gets a layer."""
        run = self._run
        may_grow = run.is_automatic and reads_whole_texts and not run.settings.bert_config_file
        run.choose_model(adapt=mean_layer.add_if_useful if may_grow else None)
        if self.is_new and isinstance(run.choice.initial, mean_layer.WithMeanLayer):
            self.note("Pooling", "one more layer, for the mean: this model was trained on that")

    def choose_length(self, rows: Sequence[Texts], **cutting: Any) -> None:
        """The shortest usual length that holds the texts. `cutting` is for longer ones."""
        tokenizer = self._run.tokenizer
        is_pair = any(second for _, second in rows)
        lengths = [sum(map(len, tokenizer.encode_batch(list(row)))) for row in rows]
        longest = max(lengths, default=0) + tokenizer.special_count(is_pair)
        usual = _PAIR_LENGTHS if is_pair else _LENGTHS
        length = next((length for length in usual if length >= longest), usual[-1])
        length = int(min(length, self._run.config.length_limit()))
        reason = f"the longest of {len(rows):,} rows has {longest:,} tokens"
        self.choose("Length", reason, max_seq_length=length, **cutting)

    # The training.

    def choose_training(
        self, lengths: np.ndarray, label_counts: Collection[int] = (), largest_batch: int = 32
    ) -> None:
        """The optimizer, the batch and the epochs. `lengths` has each training row's tokens."""
        run = self._run
        config = run.config
        layers = config.num_hidden_layers
        rate = min(1e-4 * 384 / config.hidden_size * math.sqrt(7 / layers), 3e-4)
        reason = f"for {layers} layers of width {config.hidden_size}"
        self.choose("Updates", reason, optimizer="adamw", learning_rate=float(f"{rate:.0e}"))

        self._choose_passes(lengths, label_counts, largest_batch)
        self._choose_micro_batches(lengths)

    def _choose_passes(
        self, lengths: np.ndarray, label_counts: Collection[int], largest_batch: int
    ) -> None:
        run = self._run
        rows = len(lengths)
        size = min(16, rows) if rows < _FEW_ROWS else largest_batch
        if lengths.mean() > _LENGTHS[-1]:  # a long text has as much to learn from as many others
            size = min(8, rows)
        parts = run.cluster.replicas * run.settings.gradient_accumulation_steps
        self._settle(train_batch_size=math.ceil(size / parts) * parts)
        size = run.settings.train_batch_size

        is_few_shot = label_counts and np.median(list(label_counts)) < _FEW_SHOTS
        updates = _FEW_SHOT_UPDATES if is_few_shot else _UPDATES
        epochs = float(np.clip(updates * size / rows, _LEAST_EPOCHS, _MOST_EPOCHS))
        reason = f"for {rows:,} rows of about {lengths.mean():.0f} tokens"
        is_open = run.settings.given.isdisjoint(_DURATIONS)
        affordable = max(_CPU_BUDGET / (lengths.sum() * run.config.num_hidden_layers), 1)
        if is_open and run.cluster.device_type == "CPU" and affordable < epochs:
            epochs = affordable
            reason += ", in a short time. --train_minutes gives it more"
        epochs = max(round(epochs, 1), math.ceil(size / rows))  # at least one step
        if is_open:
            self.choose("Passes", reason, train_batch_size=size, num_train_epochs=epochs)
        else:
            self.choose("Passes", reason, train_batch_size=size)
            self._settle(num_train_epochs=epochs)  # which limits the steps of --train_minutes

    def _choose_micro_batches(self, lengths: np.ndarray) -> None:
        """As few as leave room for usual rows beside the longest."""
        run = self._run
        rows = max(run.settings.train_batch_size // run.cluster.replicas, 1)
        room = _MEMORY_BUDGET / (run.config.num_hidden_layers * run.config.hidden_size)
        fitting = int(np.clip(1 + (room - lengths.max()) / lengths.mean(), 1, rows))
        at_once = next(size for size in range(fitting, 0, -1) if rows % size == 0)
        if at_once < rows:
            reason = f"so that only {at_once} row(s) are in memory at once"
            self.choose("Memory", reason, gradient_accumulation_steps=rows // at_once)

    def prepare(self, batches: Batches, rows: int, dev_rows: int) -> None:
        """The last choices before training. A new run prints all, and stores them in its folder."""
        run = self._run
        self._freeze_large_vocabulary()
        if not self.is_new:
            run.metadata.choices = run.earlier.choices
            run.metadata.inherits_head = run.earlier.inherits_head
        else:
            self._choose_steps(batches, rows, dev_rows)
            run.metadata.choices = [f"{topic}: {choice}" for topic, choice in self._choices]
            console.say("The automatic recipe chose the following. A flag overrides any of it.")
            for topic, choice in self._choices:
                console.say(f"  {topic + ':':9} {choice}")

    def _freeze_large_vocabulary(self) -> None:
        """Most words of many languages never occur, yet updating their table would take longest."""
        run = self._run
        is_large = run.config.vocab_size > _LARGE_VOCABULARY
        freezes = is_large and "freeze_layers" not in run.settings.given
        if not self.is_new:
            freezes = any(choice.startswith("Frozen:") for choice in run.earlier.choices or ())
        if freezes:
            run.model.bert.embedding_lookup.trainable = False
            self.note(
                "Frozen", "the table of word embeddings: it is large, and little of it is used"
            )

    def frozen_rows(self, lengths: np.ndarray, tokens: int = _FROZEN_TOKENS) -> np.ndarray:
        """The rows that the linear head is fitted on: all, or as many as there is time for."""
        settings = self._run.settings
        order = np.random.RandomState(settings.random_seed % 2**32).permutation(len(lengths))
        budget = tokens * np.clip((settings.train_minutes or 10) / 10, 0.1, 2)
        return np.sort(order[: max(np.searchsorted(lengths[order].cumsum(), budget), 2)])

    def _choose_steps(self, batches: Batches, rows: int, dev_rows: int) -> None:
        """Fits the steps into --train_minutes, and spreads the evaluations over them."""
        run = self._run
        steps = run.settings.steps(rows).steps
        if minutes := run.settings.train_minutes:
            fitting = self._steps_until(self._started + 60 * minutes, batches, dev_rows)
            reason = f"so many fit into {minutes:g} minutes"
            if fitting > 2 * steps:
                reason = "more would fit into the time, but would only learn the rows by heart"
            self.choose("Steps", reason, num_train_steps=min(fitting, 2 * steps))
            steps = run.settings.steps(rows).steps
            if "warmup_proportion" not in run.settings.given:
                self._settle(num_warmup_steps=math.ceil(steps / 10))  # so even a lone step is safe
        every = math.ceil(steps / _CHECKPOINTS)
        self._settle(save_checkpoints_steps=min(every, run.settings.save_checkpoints_steps))
        if dev_rows:  # about once an epoch, since a model seldom gets worse on rows that are new
            epochs = math.ceil(round(steps * run.settings.train_batch_size / rows, 1))
            self._settle(eval_steps=math.ceil(steps / min(max(epochs, 1), _CHECKPOINTS)))

    def _steps_until(self, deadline: float, batches: Batches, dev_rows: int) -> int:
        """By timing a few steps at a rate of zero, which leaves the weights as they are."""
        run = self._run
        before = time.monotonic()
        seconds = max(deadline - before, 1)
        rate = optimization.WarmupLinearDecay(0.0, 1, 0)
        trial = run.train_step(lambda: optimization.create_named_optimizer("adamw", rate, 0.0))
        per_second = loop.steps_in(seconds, trial, batches) / seconds
        now = time.monotonic()
        left = deadline - now - (now - before) / 2  # training is traced again
        # Evaluating a row takes a third of the time of training on it.
        evaluating = (_CHECKPOINTS + 2) * dev_rows / (3 * run.settings.train_batch_size)
        return run.cluster.from_each_worker(max(int(left * per_second - evaluating), 1))[0]

    # The result.

    def conclude(self, metric: str, score: float, baseline: Baseline) -> None:
        """Says how the model did on the dev rows, beside the linear head and a constant answer."""
        state = self._run.state
        name = metric.removeprefix("eval_")
        scores = [["This model", f"{score:.4f}"]]
        is_inherited = self._run.metadata.inherits_head
        if state.best_metric == metric and state.first_score is not None:
            start = "Before fine-tuning" if is_inherited else "A linear head on the frozen model"
            scores.append([start, f"{state.first_score:.4f}"])
        scores.append([f"Always {baseline.answer}", f"{baseline.score:.4f}"])
        heading = [f"On {baseline.rows:,} held-out rows", name]
        console.say(console.aligned([heading, *scores]))
        if state.kept_step == 0:
            console.say("Fine-tuning did not beat the linear head, so the model is that head.")
        elif state.kept_step:
            console.say(f"The model has the weights of step {state.kept_step}, which scored best.")
        if is_inherited:
            console.say("If the earlier model was trained on these rows, the scores are too good.")
        warn_if_useless(metric, score, baseline)


def warn_if_useless(metric: str, score: float, baseline: Baseline) -> None:
    """Warns if a score is not two standard errors above that of ignoring the text."""
    share = min(max(baseline.score, 1 / baseline.rows), 1)
    variance = 1 if metric.endswith(("pearson", "spearman", "matthews")) else share * (1 - share)
    remedy = "Check the columns and the labels, or add rows."
    if baseline.rows < FEW_DEV_ROWS:
        console.warn("These rows are too few to tell whether the model has learned anything.")
    elif score <= baseline.score:
        console.warn(f"The model has learned nothing: it does not beat a constant answer. {remedy}")
    elif score < baseline.score + 2 * math.sqrt(variance / baseline.rows):
        console.warn(
            "The model may have learned nothing: its lead over a constant answer could be chance. "
            + remedy
        )


def _as_flag(name: str, value: Any) -> str:
    return f"--{name}" if value is True else f"--{name}={value}"


@functools.cache
def _identifier() -> langid.LanguageIdentifier:
    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE, norm_probs=True)


def _foreign_languages(texts: Sequence[str]) -> dict[str, float]:
    """The share of the texts in each language but English, by its ISO 639 code."""
    counts: collections.Counter[str] = collections.Counter()
    for text in texts:
        odds = dict(_identifier().rank(text[:1000]))
        likeliest = next(iter(odds))
        if odds[likeliest] > _FOREIGN_ODDS * odds["en"] and likeliest != "zxx":  # no language
            counts[likeliest] += 1
    return {language: count / len(texts) for language, count in counts.items()}
