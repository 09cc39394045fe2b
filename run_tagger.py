"""Fine-tunes BERT to give each word a tag, as in named entity recognition; evaluates; predicts.

The files are CoNLL, tables of words and tags, or texts with spans; to predict, also raw text:
  python run_tagger.py --train_file=train.conll --output_dir=entities --do_train
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import modeling
from bertlib import command, console
from bertlib.data import files
from bertlib.data.python_data import Data
from bertlib.data.table_files import FormSettings
from bertlib.errors import UserError
from bertlib.evaluation import entities
from bertlib.frameworks import keras, ops, tf
from bertlib.inference import batching
from bertlib.models.choice import ModelChoice
from bertlib.models.metadata import ModelMetadata
from bertlib.models.weights import Weights
from bertlib.nn.heads import HeadTransform, LabelledModel, Tensors, token_vectors
from bertlib.nn.layers import OutputLayer, ScopedLayer
from bertlib.nn.mode import Mode
from bertlib.nn.pretrained import POOLER, Head
from bertlib.report import tagger_report
from bertlib.settings import require, setting
from bertlib.tasks.tagging import automatic, reading, splits, word_windows
from bertlib.tasks.tagging.columns import Columns
from bertlib.tasks.tagging.word_windows import Chain
from bertlib.tokenizer import characters
from bertlib.training.loop import Validation
from bertlib.training.output_folder import Outputs
from bertlib.training.recipe import Recipe
from bertlib.training.run import Run
from bertlib.training.settings import AUTO, LabelSettings

TASK = "tagging"

TRANSITIONS = "cls/tagger/transitions"

_HEAD_DROPOUT = 0.1
_CRF_GAIN = 20.0  # at the encoder's learning rate, the transitions would otherwise hardly move


class Crf(ScopedLayer):
    """A linear-chain CRF: a score for each tag after each other, beside the words' own logits."""

    def __init__(self, size: int) -> None:
        scope, _, name = TRANSITIONS.rpartition("/")
        super().__init__(scope)
        self.table = self.new_weight(name, (size, size), "zeros")

    def transitions(self) -> tf.Tensor:
        """[from C, to C]."""
        return _CRF_GAIN * tf.convert_to_tensor(self.table)

    def losses(self, label_ids: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """-log p [B] of each row's tags, among all taggings. It skips negative `label_ids`."""
        transitions = self.transitions()

        def add_word(state: Sequence[tf.Tensor], word: Sequence[tf.Tensor]) -> tuple:
            # Each [B, C]: log of the summed paths into each tag, less the true path's score;
            # the last true tag; this word's true tag, or zeros; and its logits.
            paths, last = state
            true, own = word
            arriving = tf.reduce_logsumexp(paths[:, :, None] + transitions, axis=1)
            gain = tf.reduce_sum(true * (own + last @ transitions), axis=1, keepdims=True)
            longer = own + arriving * tf.reduce_sum(last, axis=1, keepdims=True) - gain
            is_word = tf.reduce_sum(true, axis=1, keepdims=True) > 0
            return tf.where(is_word, longer, paths), tf.where(is_word, true, last)

        tags = tf.one_hot(label_ids, transitions.shape[0])
        words = tf.transpose(tags, (1, 0, 2)), tf.transpose(logits, (1, 0, 2))  # [L, B, C] each
        zeros = tf.zeros_like(tags[:, 0])
        paths, last = tf.foldl(add_word, words, (zeros, zeros))
        return tf.reduce_logsumexp(paths, axis=1) * tf.reduce_sum(last, axis=1)


@keras.saving.register_keras_serializable("bert")
class BertTagger(LabelledModel):
    """BERT with one dense layer on each token. Calling it gives logits [B, L, num_labels].

    `labels` names the outputs, and may stand in for `num_labels`. With `crf`, it also learns
    which tags follow which.
    """

    HEAD = Head(
        TASK,
        weights=("cls/tagger/output_weights", "cls/tagger/output_bias"),
        inputs={"label_ids": "BL"},
        outputs={"logits": "BLC", "probabilities": "BLC"},
        optional_weights=(POOLER,),
        hugging_face_class="ForTokenClassification",
        tasks=("tag",),
        arguments=("labels",),
    )
    problem_type = TASK

    def __init__(
        self,
        config: modeling.BertConfig | Mapping[str, Any] | modeling.BertModel,
        num_labels: int | None = None,
        labels: Sequence[str] | None = None,
        crf: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.bert = modeling.as_encoder(config)
        self.bert.freeze_pooler()
        self.config = self.bert.config
        self.set_labels(num_labels, labels)
        self.transform = HeadTransform(self.config, "tagging", "tagger", _HEAD_DROPOUT)
        shape = (self.num_labels, self.config.hidden_size)
        self.head = OutputLayer("cls/tagger", shape, modeling.create_initializer())
        self.crf = Crf(self.num_labels) if crf else None
        self.tag_weights: np.ndarray | None = None  # [C], in the loss
        self.label_smoothing = 0.0
        if crf:
            outputs = {**self.HEAD.outputs, "transitions": "BCC"}
            self.HEAD = dataclasses.replace(self.HEAD, outputs=outputs)
        self.finish_building()

    def call(self, inputs: Tensors, training: bool = False) -> tf.Tensor:
        return self.logits(inputs, self.bert.keras_mode(training))

    def logits(self, inputs: Tensors, mode: Mode, is_needed: tf.Tensor | None = None) -> tf.Tensor:
        vectors = token_vectors(self.bert, inputs, mode, is_needed)
        return self.head(self.transform(vectors, mode=mode))

    def row_outputs(self, batch: Tensors, mode: Mode) -> Tensors:
        return self._with_transitions(self.logits(batch, mode))

    def _with_transitions(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        if not self.crf:
            return {"logits": logits}
        for_each_row = tf.tile(self.crf.transitions()[None], [tf.shape(logits)[0], 1, 1])
        return {"logits": logits, "transitions": for_each_row}

    def loss_sums(self, batch: Tensors, mode: Mode) -> Tensors:
        """`label_ids` [B, L or more] is negative wherever no word's first piece is."""
        label_ids = batch["label_ids"][:, : ops.shape(batch["input_ids"])[1]]
        is_labelled = label_ids >= 0
        logits = self.logits(batch, mode, is_labelled)
        if self.crf:
            return {"words": ops.sum(self.crf.losses(label_ids, logits))}
        losses = self.word_losses(ops.maximum(label_ids, 0), logits)
        return {"words": ops.sum(ops.where(is_labelled, losses, 0.0))}

    def word_losses(self, label_ids: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """[B, L]: each token's cross-entropy, with any smoothing and weights."""
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(label_ids, logits)
        if smoothing := self.label_smoothing:
            spread_evenly = -ops.mean(tf.nn.log_softmax(logits), axis=-1)
            losses = (1 - smoothing) * losses + smoothing * spread_evenly
        if self.tag_weights is not None:
            losses *= tf.gather(self.tag_weights, label_ids)
        return losses

    def loss_weights(self, batch: Tensors) -> Tensors:
        return {"words": ops.sum(ops.cast(batch["label_ids"] >= 0, "float32"))}

    def named_outputs(self, inputs: Tensors) -> dict[str, tf.Tensor]:
        logits = self(inputs, training=False)
        return self._with_transitions(logits) | {"probabilities": tf.nn.softmax(logits)}

    def head_record(self) -> dict[str, Any]:
        own = {"task": TASK, "problem_type": TASK}
        return super().head_record() | own | ({"crf": True} if self.crf else {})

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({"crf": True} if self.crf else {})

    @classmethod
    def stored_arguments(
        cls, metadata: ModelMetadata, stored: Weights, given: dict[str, Any]
    ) -> dict[str, Any]:
        own = {"crf": True} if TRANSITIONS in stored.shapes else {}
        return own | super().stored_arguments(metadata, stored, given)

    def unfit_names(self, metadata: ModelMetadata, stored: Weights) -> frozenset[str]:
        names = super().unfit_names(metadata, stored)
        return names | {TRANSITIONS} if names and TRANSITIONS in stored.shapes else names


class Settings(LabelSettings, FormSettings):
    """The script's flags, and the keywords of `fine_tune`."""

    train_file: str | None = setting(
        None,
        "Tagged sentences to train on: CoNLL, a table or spans. Several files may be "
        "given, with commas between them or as a glob.",
    )
    eval_file: str | None = setting(None, "Tagged sentences for --do_eval and --eval_steps.")
    eval_fraction: float | None = setting(
        None, "Without --eval_file, the share of --train_file to hold out."
    )
    predict_file: str | None = setting(None, "Words or raw text to tag. Any tags are scored.")
    word_column: int | None = setting(None, "From 0. By default by heading, or first.", least=0)
    tag_column: int | None = setting(None, "From 0. By default by heading, or last.", least=0)
    case_sensitive_tags: bool = setting(False, "Allow tags that differ only in letter case.")
    crf: bool = setting(False, "Add a CRF, which gives only valid tags.", follows_model=True)

    def data_files(self) -> dict[str, str]:
        """The files that the actions need, under "train", "eval" and "predict"."""
        paths = {}
        is_automatic = self.recipe == AUTO
        may_hold_out = is_automatic or self.eval_fraction or not self.do_train
        holds_out = self.train_file and may_hold_out and not self.eval_file
        wants_dev = self.needs_dev_data or (is_automatic and self.do_train and self.eval_file)
        if self.do_train or (wants_dev and holds_out):
            paths["train"] = self.train_file or ""
        if wants_dev and not holds_out:
            paths["eval"] = self.eval_file or ""
        if self.do_predict:
            paths["predict"] = self.predict_file or ""
        require(self, *(f"{kind}_file" for kind in paths))
        return paths


_REPORTS = ("eval_predictions.conll", "report.html")
_OUTPUTS = Outputs(
    eval=["eval_results.txt", "eval_entities.txt", *_REPORTS],
    predict=[
        "test_predictions.conll",
        "test_predictions.jsonl",
        "eval_results_predict.txt",
        "eval_entities_predict.txt",
    ],
)


class _Outcome(NamedTuple):
    tags: list[Sequence[str]]  # of each sentence
    probabilities: np.ndarray  # of those tags, through all sentences
    results: dict[str, float]  # empty without tags to score by
    table: str


def _read_files(
    settings: Settings, earlier: ModelMetadata, find_words: reading.WordFinder
) -> dict[str, reading.TaggedFile]:
    """Every file that the command needs, so that none can fail after training."""
    trained = Columns(**earlier.conll_columns) if earlier.conll_columns else None
    source = {}
    for kind, path in settings.data_files().items():
        paths = [path]
        if kind == "train":
            paths = files.training_files(path, settings.eval_file, settings.predict_file)
        source[kind] = reading.read(
            paths,
            kind != "predict",
            find_words,
            settings.table_options(),
            settings.word_column,
            settings.tag_column,
            trained,
        )
        if kind == "train" and source[kind].table.names:  # its headings, in whatever order
            trained = source[kind].columns
    return source


def _choose_model_and_read(run: Run[Settings], recipe: Recipe) -> dict[str, reading.TaggedFile]:
    """Without --init_checkpoint, the automatic recipe chooses the model by the sentences."""
    if recipe.needs_model:
        source = _read_files(run.settings, ModelMetadata(), characters.plain_word_spans)
        recipe.choose_model(automatic.sample(source["train"]))
        recipe.find_model()
        return source
    recipe.find_model()
    starts_anew = run.settings.do_train and not run.choice.is_continued
    earlier = ModelMetadata() if starts_anew else run.choice.metadata
    return _read_files(run.settings, earlier, run.tokenizer.word_spans)


def _hold_out(run: Run[Settings], recipe: Recipe, source: dict[str, reading.TaggedFile]) -> None:
    """Without an --eval_file, moves sentences from "train" to "eval": those of any earlier run."""
    settings = run.settings
    starts_anew = settings.do_train and not run.choice.is_continued
    stored = None if starts_anew else run.choice.metadata.own_data or {}
    fraction = settings.eval_fraction
    if starts_anew and (settings.eval_file or not (run.is_automatic or fraction)):
        fraction = 0
    needs_dev = settings.needs_dev_data
    held = splits.hold_out(source.pop("train"), stored, settings.random_seed, fraction, needs_dev)
    run.metadata.own_data = held.record if held.dev else None
    if held.choice:
        recipe.note("Held out", held.choice)
    if settings.do_train:
        source["train"] = held.train
    if held.dev:
        source.setdefault("eval", held.dev)
    elif "eval" in source and run.is_automatic:
        splits.warn_of_copies(held.train, source["eval"])
    if needs_dev and "eval" not in source:
        raise UserError("No sentences are held out to evaluate on. Give --eval_file.")


def _choose_labels(
    settings: Settings, choice: ModelChoice, train: reading.TaggedFile | None
) -> tuple[str, ...]:
    stored = tuple(choice.metadata.labels or ()) if choice.metadata.head == TASK else ()
    if train and settings.do_train:
        is_case_sensitive = settings.case_sensitive_tags
        return splits.for_training(train, stored, choice.is_continued, is_case_sensitive)
    if not stored:
        raise UserError(
            f"{settings.init_checkpoint or settings.output_dir} holds no tagger with named tags. "
            "Give a trained tagger as --init_checkpoint, or train one with --do_train."
        )
    return stored


def _tag(forward: batching.Model, split: splits.Split, model: BertTagger) -> _Outcome:
    labels = model.labels
    chain = Chain(model.crf.transitions().numpy(), labels) if model.crf else None
    tagging = word_windows.tag_words(forward, split.windows, chain)
    tags = split.windows.by_sentence([labels[index] for index in tagging.label_ids])
    if not split.has_tags:
        return _Outcome(tags, tagging.probabilities, {}, "")
    actual = [sentence.tags for sentence in split.file.sentences]
    results, table = entities.evaluate(entities.Scheme(labels), actual, tags)
    if splits.are_numbers(labels):  # F1 would be the words' accuracy, and so far too good
        results = {"eval_accuracy": results["eval_accuracy"]}
    results["eval_loss"] = float(np.nanmean(tagging.losses))
    return _Outcome(tags, tagging.probabilities, results, table)


def _report(run: Run, outcome: _Outcome, suffix: str = "") -> None:
    """Writes eval_results.txt, and the scores of each kind of entity."""
    table_name = f"eval_entities{suffix}.txt"
    if not outcome.results:
        run.output.set_aside(f"eval_results{suffix}.txt", table_name)
        return
    run.report(outcome.results, suffix, beside=[table_name] if suffix else [table_name, *_REPORTS])
    if run.is_chief:
        files.write_text(run.path(table_name), outcome.table + "\n")
        console.say(outcome.table)


def _write_page(
    run: Run, file: reading.TaggedFile, outcome: _Outcome, labels: Sequence[str]
) -> None:
    words, page = map(run.path, _REPORTS)
    files.write_text(words, file.as_conll(outcome.tags))
    tagger_report.write(page, run.model_folder(), file, outcome.tags, outcome.probabilities, labels)
    console.say(f"Wrote {page}, and each word's tags to {_REPORTS[0]}.")


def _write_predictions(
    run: Run, file: reading.TaggedFile, outcome: _Outcome, scheme: entities.Scheme
) -> None:
    contents = {
        "test_predictions.conll": file.as_conll(outcome.tags),
        "test_predictions.jsonl": file.as_spans(outcome.tags, scheme),
    }
    for name, content in contents.items():
        if content:
            files.write_text(run.path(name), content)
            console.say(f"Wrote {run.path(name)}.")
        else:
            run.output.set_aside(name)


def _train(
    run: Run[Settings],
    recipe: Recipe,
    model: BertTagger,
    train: splits.Split,
    dev: splits.Split | None,
    metric: str,
) -> None:
    """Each step takes shuffled sentences, and lowers the mean of their words' losses."""
    model.label_smoothing = run.settings.label_smoothing
    if run.settings.class_weights:
        counts = np.bincount(train.windows.label_ids, minlength=model.num_labels)
        balanced = counts.sum() / (model.num_labels * np.maximum(counts, 1))
        model.tag_weights = balanced.astype(np.float32)
    batches = run.shuffled(train.windows)
    if recipe.is_new:
        automatic.fit_head(run, recipe, model, train.windows)
    if run.is_automatic:
        recipe.prepare(batches, len(train.windows), len(dev.windows) if dev else 0)

    schedule = run.plan(train.windows, dev.windows if dev else None)
    run.metadata.conll_columns = train.file.columns._asdict()
    validation = Validation()
    if dev:
        validation = Validation(lambda: _tag(run.forward, dev, model).results, metric)
    run.fine_tune(batches, schedule, validation)


def _run(settings: Settings) -> dict[str, float]:
    """The recipe: read the sentences, build the model, train, evaluate and predict."""
    with Run(settings, _OUTPUTS) as run:
        recipe = Recipe(run)  # BERT's, or one that chooses from the data what no flag gives
        source = _choose_model_and_read(run, recipe)
        run.claim(TASK)
        tokenizer = run.tokenizer
        settings = run.settings

        labels = _choose_labels(settings, run.choice, source.get("train"))
        if "train" in source:
            _hold_out(run, recipe, source)
        if recipe.is_new:
            automatic.refuse_forgetting(run, labels)
            recipe.choose_length(automatic.sample(source["train"]))
        if settings.do_train and settings.crf:
            if settings.class_weights or settings.label_smoothing:
                raise UserError(
                    "--crf scores whole sentences. Drop --class_weights and --label_smoothing."
                )
            splits.prepare_for_crf(source["train"], labels)
        elif settings.do_train and run.earlier.crf:
            raise run.another_task("it has a CRF")
        length = run.settings.max_seq_length
        encoded = {
            kind: splits.encode(file, kind != "predict", labels, tokenizer, length)
            for kind, file in source.items()
        }
        train = encoded.get("train")
        dev = encoded.get("eval")
        test = encoded.get("predict")
        if train:
            texts = (" ".join(sentence.words) for sentence in train.file.sentences)
            run.require_known_text(texts, train.file.path)
            splits.show(train, dev, labels, tokenizer)
            if recipe.is_new:
                recipe.choose_training(train.windows.sequences.lengths)

        model = run.load_model(BertTagger, labels=labels, crf=settings.crf)

        metric = "eval_accuracy" if splits.are_numbers(labels) else "eval_f1"
        if train:
            _train(run, recipe, model, train, dev, metric)

        forward = run.finished_forward()
        dev_results = None
        if dev and settings.do_eval:
            outcome = _tag(forward, dev, model)
            dev_results = outcome.results
            _report(run, outcome)
            if run.is_chief:
                _write_page(run, dev.file, outcome, labels)
        elif dev and run.is_automatic:  # the figures, but none of the text
            dev_results = _tag(forward, dev, model).results
            run.report(dev_results)
        if test:
            outcome = _tag(forward.with_batch_size(settings.predict_batch_size), test, model)
            if run.is_chief:
                _write_predictions(run, test.file, outcome, entities.Scheme(labels))
            _report(run, outcome, "_predict")
        if train and run.is_automatic:
            if dev and dev_results:
                automatic.conclude(recipe, labels, dev, metric, dev_results[metric])
            else:
                console.say("No sentences were held out, so the model has no score.")
        return run.results()


def fine_tune(
    init_checkpoint: files.Path | None = None,
    output_dir: files.Path | None = None,
    train: Data | None = None,
    eval: Data | None = None,
    predict: Data | None = None,
    **settings: object,
) -> dict[str, float]:
    """The script from Python. It gives the figures of eval_results.txt.

    Each kind of data is a path, a list of dicts, a DataFrame or a Dataset, and implies its `do_`
    setting. The other settings are the flags.
    """
    return _run(
        Settings.of_call(
            init_checkpoint, output_dir, settings, train=train, eval=eval, predict=predict
        )
    )


def main(argv: Sequence[str] | None = None) -> None:
    """Runs a command line, by default the process's own."""
    command.run(__doc__, Settings, _run, argv)


if __name__ == "__main__":
    main()
