"""Pre-trains a model on raw text or on the records of create_pretraining_data.py.

python run_pretraining.py --recipe=fast --input_text=corpus.txt --output_dir=new --do_train \\
    --train_minutes=10
python run_pretraining.py --input_file=corpus.tfrecord --output_dir=pretrained \\
    --init_checkpoint=google/bert_uncased_L-2_H-128_A-2 --do_train --do_eval \\
    --num_train_steps=300 --num_warmup_steps=30
"""

import collections
import dataclasses
import os
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import modeling
import modeling_descendants
import optimization
from bertlib import command, console
from bertlib.configs.family import TRANSFORM
from bertlib.corpus import reading, vocab_learning
from bertlib.corpus.masking import restored_ids
from bertlib.data import files, record_features
from bertlib.data.python_data import Files
from bertlib.errors import UserError
from bertlib.frameworks import keras, ops, tf
from bertlib.models import checkpoints
from bertlib.models.metadata import ModelMetadata
from bertlib.models.weights import Weights
from bertlib.nn.heads import TaskModel, Tensors, cross_entropy, transform_dense
from bertlib.nn.layers import LayerNorm, OutputLayer, ScopedLayer, add_bias
from bertlib.nn.layout import Layout
from bertlib.nn.mode import Mode
from bertlib.nn.pretrained import NEXT_SENTENCE, POOLER, Head
from bertlib.settings import setting
from bertlib.tasks.pretraining import data, electra, recipes, repeats
from bertlib.tasks.pretraining.data import OBJECTIVES, DataSettings, PretrainingData
from bertlib.tf1 import scopes
from bertlib.tokenizer import splitters
from bertlib.tokenizer import stored as tokenizer_files
from bertlib.tokenizer.reading import find_vocab_file
from bertlib.training import data_order, loop
from bertlib.training.loop import Batches, Validation
from bertlib.training.output_folder import Outputs, digest
from bertlib.training.run import Run
from bertlib.training.settings import Schedule, default_warmup, steps_setting

_REPEATS_WEIGHT = 2.0
_WEIGHT_EPSILON = 1e-5  # keeps a batch without masked tokens from dividing by zero


class Settings(DataSettings):
    """The script's flags, and the keywords of `pretrain`. --help says what each one means."""

    # The original's flags and defaults, apart from those for a TPU.
    bert_config_file: str | None = None
    input_file: str | None = None
    output_dir: str | None = None
    init_checkpoint: str | None = None
    max_seq_length: int = 128
    max_predictions_per_seq: int = 20
    do_train: bool = False
    do_eval: bool = False
    train_batch_size: int = 32
    eval_batch_size: int = 8
    learning_rate: float = 5e-5
    num_train_steps: int = steps_setting(100000, "The step at which training ends.")
    num_warmup_steps: int = steps_setting(
        10000,
        "Steps in which the rate rises. From text, by default at most a tenth of all.",
        least=0,
    )
    save_checkpoints_steps: int = 1000
    max_eval_steps: int = 100

    # The port's own. The base class adds those for raw text, objectives and masking.
    model_size: str | None = setting(
        None, "In place of a config.", choices=list(vocab_learning.MODEL_SIZES), ignores_case=True
    )
    vocab_size: int = setting(
        8000, "Tokens to learn from --input_text, if none are given.", least=10
    )
    train_minutes: float | None = setting(
        None, "Sets --num_train_steps, by timing a few.", least=0.001, most=10**6
    )
    warmup_proportion: float | None = setting(
        None, "Sets --num_warmup_steps, as a share. With --train_minutes, 0.1.", most=1
    )
    decay_proportion: float = setting(1.0, "The last share of steps, where the rate falls.", most=1)
    weight_decay: float = setting(0.01, "Of kernels and tables, times the learning rate.")
    frequency_bias: bool = setting(False, "Start a new model at the words' log frequencies.")
    neighbour_bias: bool = setting(False, "Start a new rotary model with attention to neighbours.")
    repeats_proportion: float = setting(
        0.0, "The last share of steps, which also ask whether a token recurs. For pairs.", most=1
    )
    generator_fraction: float = setting(
        0.25, "With electra, the generator's share of the width.", most=1, follows_model=True
    )

    def check(self) -> None:
        super().check()
        for first, second in (
            ("model_size", "init_checkpoint"),
            ("model_size", "bert_config_file"),
            ("vocab_size", "init_checkpoint"),
            ("vocab_size", "vocab_file"),
            ("train_minutes", "num_train_steps"),
            ("warmup_proportion", "num_warmup_steps"),
        ):
            if {first, second} <= self.given:
                raise UserError(f"Give --{first} or --{second}, but not both.")


class MaskedLmHead(ScopedLayer):
    """Scores every word of the vocabulary, by its likeness to a masked position's vector."""

    def __init__(self, config: modeling.BertConfig, scope: str = "cls/predictions") -> None:
        super().__init__(scope)
        form = config.family.heads["pretraining"]
        width = config.embedding_width()
        inner = f"{scope}/transform" if form.scope != TRANSFORM else form.scope
        self.dense = transform_dense(config, inner, width, form.activation)
        self.norm = LayerNorm.of(config, inner, width)
        self.output_bias = self.new_weight("output_bias", (config.vocab_size,), "zeros")

    def call(self, tokens: tf.Tensor, embedding_table: tf.Tensor) -> tf.Tensor:
        scores = tf.matmul(self.norm(self.dense(tokens)), embedding_table, transpose_b=True)
        return add_bias(ops.cast(scores, "float32"), self.output_bias.value)  # [T, words]


@keras.saving.register_keras_serializable("bert")
class BertPretrainer(TaskModel):
    """BERT with its masked LM and next sentence heads.

    Called on a batch of records, it gives `masked_lm_logits` [B, P, words] for the P
    `masked_lm_positions` (for every position without them), and `next_sentence_logits` [B, 2].
    With the objective "causal_lm", the first head guesses the token after each position instead,
    and the model gives `next_token_logits` [B, L, words] alone. BERT's descendants have no next
    sentence head, so for them "mlm_nsp" is "mlm".
    """

    HEAD = Head(
        "pretraining",
        weights=("cls/predictions/transform/", "cls/predictions/output_bias", NEXT_SENTENCE),
        inputs={
            "masked_lm_positions": "BP",
            "masked_lm_ids": "BP",
            "masked_lm_weights": "BP",
            "next_sentence_labels": "B",
        },
        outputs={
            "masked_lm_logits": "BLC",
            "next_sentence_logits": "BC",
            "next_token_logits": "BLC",
        },
        optional_weights=(POOLER, NEXT_SENTENCE),
        optional_outputs=("next_sentence_logits",),
        hugging_face_class="ForPreTraining",
        tasks=("fill_mask", "generate"),
        arguments=("objective",),
    )

    def __init__(
        self,
        config: modeling.BertConfig | Mapping[str, Any] | modeling.BertModel,
        objective: str = "mlm_nsp",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.bert = modeling.as_encoder(config)
        self.config = self.bert.config
        if objective == "mlm_nsp" and not recipes.has_next_sentence(self.config):
            objective = "mlm"
        self.objective = objective
        recipes.check_objective(
            objective, self.config, [name for name in OBJECTIVES if name != "electra"]
        )
        self.masked_lm = MaskedLmHead(self.config)
        self._word_term = "causal_lm" if objective == "causal_lm" else "masked_lm"
        self.next_sentence: OutputLayer | None = None
        if recipes.has_next_sentence(self.config):
            self.next_sentence = OutputLayer(
                "cls/seq_relationship",
                (2, self.config.hidden_size),
                modeling.create_initializer(self.config.initializer_range),
            )
            # Unused, it is still saved with the pooler, so that the checkpoint is complete.
            self.next_sentence.trainable = objective == "mlm_nsp"
        if objective != "mlm_nsp":
            self.bert.freeze_pooler()
        self.finish_building()

    def call(self, inputs: Tensors, training: bool = False) -> dict[str, tf.Tensor]:
        positions = inputs.get("masked_lm_positions")
        if positions is None or self.objective == "causal_lm":
            positions = Layout(inputs["input_ids"]).row_positions()
        mode = self.bert.keras_mode(training)
        word_logits, next_logits, _ = self._logits(
            inputs, mode, positions, ops.ones_like(positions)
        )
        if self.objective == "causal_lm":
            return {"next_token_logits": mode.layout(positions).to_rows(word_logits)}
        outputs = {"masked_lm_logits": mode.layout(positions).to_rows(word_logits)}
        if self.next_sentence:
            outputs["next_sentence_logits"] = next_logits
        return outputs

    def _logits(
        self,
        inputs: Tensors,
        mode: Mode,
        positions: tf.Tensor,
        is_masked: tf.Tensor,
        asked: repeats.Questions | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Both heads' logits, and the vectors at the positions that a side task has `asked` for."""
        # The last layer is needed only at [CLS] and at those positions.
        first = self.bert.summary_position(inputs)
        wanted = [first, ops.cast(positions, "int32")]
        is_needed = [ops.ones_like(first), ops.cast(is_masked, "int32")]
        if asked:
            wanted.append(asked.positions)
            is_needed.append(asked.is_asked)
        rows = self.bert.encode(inputs, mode, tf.concat(wanted, 1), tf.concat(is_needed, 1))

        end = 1 + ops.shape(positions)[1]
        masked = mode.layout(is_masked).from_rows(rows[:, 1:end])  # [masked tokens, H]
        word_logits = self.masked_lm(masked, tf.convert_to_tensor(self.bert.get_embedding_table()))
        next_logits = None
        if self.next_sentence and self.bert.pooler:
            next_logits = self.next_sentence(self.bert.pooler(rows[:, 0]))  # [B, 2]
        return word_logits, next_logits, rows[:, end:]

    def row_outputs(self, batch: Tensors, mode: Mode) -> dict[str, tf.Tensor]:
        """For each row, the sums of its losses and of its right answers."""
        if self.objective == "causal_lm":
            batch = _as_next_token_task(batch)
        weights = batch["masked_lm_weights"]  # [B, P], 0 where a row has fewer predictions
        layout = mode.layout(weights != 0)
        asked = repeats.questions(batch)
        word_logits, next_logits, answers = self._logits(
            batch, mode, batch["masked_lm_positions"], layout.mask, asked
        )
        word_ids = layout.from_rows(batch["masked_lm_ids"])
        next_labels = tf.reshape(batch["next_sentence_labels"], [-1])

        def sum_by_row(values: tf.Tensor) -> tf.Tensor:
            return ops.sum(layout.to_rows(values) * weights, axis=1)

        outputs = {
            f"{self._word_term}_loss": sum_by_row(cross_entropy(word_ids, word_logits)),
            f"{self._word_term}_accuracy": sum_by_row(_is_right(word_ids, word_logits)),
        }
        if self.next_sentence:
            outputs["next_sentence_loss"] = cross_entropy(next_labels, next_logits)
            outputs["next_sentence_accuracy"] = _is_right(next_labels, next_logits)
        if asked:
            outputs[f"{repeats.TERM}_loss"] = _REPEATS_WEIGHT * repeats.row_losses(
                batch, asked, answers
            )
        return outputs

    def loss_weights(self, batch: Tensors) -> Tensors:
        if self.objective == "causal_lm":
            batch = _as_next_token_task(batch)
        weights = {self._word_term: ops.sum(batch["masked_lm_weights"])}
        if self.objective == "mlm_nsp":
            weights["next_sentence"] = ops.cast(ops.shape(batch["input_ids"])[0], "float32")
        return weights | repeats.loss_weights(batch)

    def loss_sums(self, batch: Tensors, mode: Mode) -> Tensors:
        rows = self.row_outputs(batch, mode)
        return {term: ops.sum(rows[f"{term}_loss"]) for term in self.loss_weights(batch)}

    def total_loss(self, sums: Tensors, weights: Tensors) -> tf.Tensor:
        word_weight = weights[self._word_term] + _WEIGHT_EPSILON
        return super().total_loss(sums, {**weights, self._word_term: word_weight})

    @property
    def word_bias(self) -> keras.Variable:
        return self.masked_lm.output_bias

    @property
    def inference_task(self) -> str:
        return "generate" if self.objective == "causal_lm" else "fill_mask"

    @classmethod
    def is_in(cls, stored: Weights) -> bool:
        """ModernBERT's heads all begin with one layer, so only the last one tells them apart."""
        names = {f"{TRANSFORM}/LayerNorm/gamma", "cls/predictions/output_bias"}
        return super().is_in(stored) or names <= stored.shapes.keys()

    @classmethod
    def stored_arguments(
        cls, metadata: ModelMetadata, stored: Weights, given: dict[str, Any]
    ) -> dict[str, Any]:
        is_causal_lm = metadata.objective == "causal_lm"
        return {"objective": "causal_lm"} | given if is_causal_lm else given


class ElectraPretrainer(electra.ReplacedTokenDetection):
    """The encoder as a discriminator, beside a generator with a `fraction` of its width."""

    def __init__(
        self,
        config: modeling.BertConfig | modeling.BertModel,
        fraction: float = 0.25,
        **kwargs: Any,
    ) -> None:
        bert = modeling.as_encoder(config)
        small = modeling.BertConfig.from_dict(electra.generator_config(bert.config, fraction))
        stack = modeling_descendants.TransformerModel(small, "generator")
        super().__init__(bert, small, stack, MaskedLmHead(small, "generator_predictions"), **kwargs)


def _as_next_token_task(batch: Tensors) -> Tensors:
    """The records' text without masks, where each token is to give the one after it."""
    ids = restored_ids(batch)
    shift = [[0, 0], [0, 1]]  # pads the last column, which has no next token
    starts = batch.get("document_starts", ops.zeros_like(ids))
    has_next = (batch["input_mask"][:, 1:] > 0) & ops.equal(starts[:, 1:], starts[:, :-1])
    return dict(batch) | {
        "input_ids": ids,
        "masked_lm_positions": Layout(ids).row_positions(),
        "masked_lm_ids": tf.pad(ids[:, 1:], shift),
        "masked_lm_weights": tf.pad(ops.cast(has_next, "float32"), shift),
    }


def _is_right(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return ops.cast(tf.equal(ops.argmax(logits, axis=-1), ops.cast(labels, "int32")), "float32")


def get_masked_lm_output(
    bert_config: modeling.BertConfig,
    input_tensor: tf.Tensor,
    output_weights: tf.Tensor,
    positions: tf.Tensor,
    label_ids: tf.Tensor,
    label_weights: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The masked LM's loss, each prediction's loss, and the log probabilities.

    The head's variables come from the current `tf.compat.v1` scope.
    """
    with scopes.naming():
        head = MaskedLmHead(bert_config)
    logits = head(gather_indexes(input_tensor, positions), tf.convert_to_tensor(output_weights))
    losses = cross_entropy(tf.reshape(label_ids, [-1]), logits)
    weights = tf.reshape(tf.cast(label_weights, tf.float32), [-1])
    loss = ops.sum(losses * weights) / (ops.sum(weights) + _WEIGHT_EPSILON)
    return loss, losses, tf.nn.log_softmax(logits)


def get_next_sentence_output(
    bert_config: modeling.BertConfig, input_tensor: tf.Tensor, labels: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The same for the next sentence head, on the pooled output. Label 1 means a random one."""
    initializer = modeling.create_initializer(bert_config.initializer_range)
    with scopes.naming():
        head = OutputLayer("cls/seq_relationship", (2, bert_config.hidden_size), initializer)
    logits = head(tf.convert_to_tensor(input_tensor))
    losses = cross_entropy(tf.reshape(labels, [-1]), logits)
    return ops.mean(losses), losses, tf.nn.log_softmax(logits)


def gather_indexes(sequence_tensor: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    """[B * P, H]: the vectors at `positions` [B, P]."""
    return modeling.reshape_to_matrix(tf.gather(sequence_tensor, positions, batch_dims=1))


def pretraining_dataset(
    input_files: record_features.Paths, max_seq_length: int = 128, max_predictions_per_seq: int = 20
) -> tf.data.Dataset:
    """The records in plain or gzip files (a list, or globs), in order and not yet batched."""
    features = data.features(max_seq_length, max_predictions_per_seq)
    return record_features.dataset(input_files, features)


def input_fn_builder(
    input_files: Sequence[files.Path],
    max_seq_length: int,
    max_predictions_per_seq: int,
    is_training: bool,
    num_cpu_threads: int = 4,
) -> scopes.InputFn:
    """Full batches without end, in evaluation too. Training mixes `num_cpu_threads` files."""

    def read(paths: Sequence[files.Path]) -> tf.data.Dataset:
        return pretraining_dataset(paths, max_seq_length, max_predictions_per_seq)

    def rows() -> tf.data.Dataset:
        if not is_training:
            return read(input_files).repeat()
        paths = random.Random().sample(list(input_files), len(input_files))
        count = min(num_cpu_threads, len(paths))
        return tf.data.Dataset.sample_from_datasets([read(paths[n::count]) for n in range(count)])

    return scopes.input_fn(rows, is_training, drop_remainder=True)


def evaluate(model: TaskModel, forward: Callable, batches: Iterable[Tensors]) -> dict[str, float]:
    """The figures for eval_results.txt. `forward` gives a batch's `row_outputs`, as arrays."""
    totals: dict[str, float] = collections.defaultdict(float)  # of the outputs, over all rows
    counts: dict[str, float] = collections.defaultdict(float)  # what each term is a sum over
    batch_losses = []
    for batch in batches:
        sums = {name: rows.sum() for name, rows in forward(batch).items()}
        weights = model.loss_weights(batch)
        loss_sums = {term: sums[f"{term}_loss"] for term in weights}
        batch_losses.append(model.total_loss(loss_sums, weights))
        for name, value in (sums | loss_sums).items():
            totals[name] += float(value)
        for term, weight in weights.items():
            counts[term] += float(weight)

    results = {"loss": float(np.mean(batch_losses))}
    for term, count in counts.items():
        for name in (f"{term}_loss", f"{term}_accuracy"):
            results[name] = totals[name] / (count or 1.0)
    if "causal_lm_loss" in results:
        results["perplexity"] = float(np.exp(results["causal_lm_loss"]))
    return results | model.figures({name: totals[name] for name in model.TALLIES})


def _choose_vocabulary(run: Run[Settings]) -> None:
    """A new model without one takes the output folder's, or else learns one from its text."""
    settings = run.settings
    if settings.vocab_file or settings.init_checkpoint or not settings.input_text:
        return
    if path := find_vocab_file(run.folder):
        size = (ModelMetadata.read(run.folder) or ModelMetadata()).trained_with("vocab_size")
        if "vocab_size" in settings.given and size != settings.vocab_size:
            raise UserError(
                f"{path} would be used. Leave out --vocab_size, or choose a new folder."
            )
        run.settle(vocab_size=size or settings.vocab_size)
    elif settings.do_train:
        if not (settings.bert_config_file or _named_sizes(settings)):
            raise UserError(
                "No model is given. Add --recipe=fast, --model_size, --bert_config_file or "
                "--init_checkpoint."
            )
        size = settings.vocab_size
        if settings.bert_config_file and "vocab_size" not in settings.given:
            size = modeling.BertConfig.from_json_file(settings.bert_config_file).vocab_size
        paths = settings.paths("input_text")
        splitter = settings.word_splitter or _suited_splitter(settings)

        def learn(path: str) -> None:
            console.say("Learning a vocabulary, which can take minutes.")
            tokenizer, do_lower_case = vocab_learning.learn_vocabulary(
                paths, size, settings.do_lower_case, settings.encoding, word_splitter=splitter
            )
            ModelMetadata(do_lower_case).write(os.path.dirname(path))
            tokenizer.write(os.path.dirname(path))

        key = digest(paths, size, settings.do_lower_case, settings.encoding, splitter)
        path = run.output.kept(f"vocabulary-{key}/{tokenizer_files.VOCAB}", learn)
    run.settle(vocab_file=path)


def _suited_splitter(settings: Settings) -> str | None:
    """The word splitter for the script of --input_text, if it needs one and that is installed."""
    name = reading.suited_splitter(settings.paths("input_text"), settings.encoding)
    if name is None:
        return None
    try:
        splitters.require(name)
    except UserError as error:
        console.warn(f"The text's words are not found, as it has no spaces between them. {error}")
        return None
    console.say(f"Using --word_splitter={name}, as the text has no spaces between its words.")
    return name


def _choose_splitter(run: Run[Settings]) -> None:
    """Gives the run's tokenizer its word splitter. One that nobody asked for changes no id."""
    settings = run.settings
    choice = run.choice
    masks_words = settings.do_train and settings.input_text and settings.do_whole_word_mask
    if settings.word_splitter:
        lower_case = choice.tokenizer().do_lower_case
        earlier = choice.require_tokens()
        choice.stored = earlier.with_splitter(settings.word_splitter, lower_case)
        if choice.is_continued and choice.stored.style != earlier.style:
            raise UserError(
                f"--word_splitter={settings.word_splitter} would change the ids that the run in "
                f"{run.folder} has learned. Leave it out, or choose a new --output_dir."
            )
    elif choice.stored and masks_words and not (choice.stored.word_splitter or choice.is_continued):
        choice.stored = dataclasses.replace(choice.stored, word_splitter=_suited_splitter(settings))
    run.settle(word_splitter=choice.stored.word_splitter if choice.stored else None)


def _named_sizes(settings: Settings) -> dict[str, Any] | None:
    """The keys of the config that --model_size means under this recipe."""
    is_fast = settings.recipe == "fast"
    size = settings.model_size
    if is_fast and not (size or settings.init_checkpoint or settings.bert_config_file):
        is_continued = checkpoints.newest_first(settings.output_dir or "")
        size = None if is_continued else "tiny"
    if not size:
        return None
    config = vocab_learning.named_config(size, 0)  # the vocabulary will give its size
    return recipes.fast_config(config) if is_fast else config


def _load_model(run: Run[Settings]) -> BertPretrainer | ElectraPretrainer:
    if run.settings.objective == "electra":
        return run.load_model(ElectraPretrainer, fraction=run.settings.generator_fraction)
    return run.load_model(BertPretrainer, objective=run.settings.objective)


def _create_optimizer(settings: Settings) -> optimization.AdamWeightDecayOptimizer:
    rate = optimization.WarmupLinearDecay(
        settings.learning_rate,
        settings.num_train_steps,
        settings.num_warmup_steps,
        settings.decay_proportion,
    )
    return optimization.create_named_optimizer(settings.optimizer, rate, settings.weight_decay)


def _with_repeats(settings: Settings, batches_from: Batches, steps: int = 0) -> Batches:
    if not settings.repeats_proportion:
        return batches_from
    if settings.objective == "causal_lm":
        raise UserError("A causal model cannot see if a token recurs. Drop --repeats_proportion.")
    return repeats.asking(batches_from, steps * (1 - settings.repeats_proportion))


def _schedule(run: Run[Settings], batches: Batches) -> Schedule:
    """A run is timed once. Its steps are stored with its flags, so that it resumes exactly."""
    settings = run.settings
    steps = settings.num_train_steps
    minutes = settings.train_minutes
    if minutes and (earlier_minutes := run.earlier.trained_with("train_minutes")):
        steps = round(run.earlier.trained_with("num_train_steps") * minutes / earlier_minutes)
    elif minutes:
        console.say(f"Timing a few steps, to see how many fit in {minutes:g} minutes.")
        console.mute(True)  # loading the real model will say the same
        _load_model(run)
        console.mute(not run.is_chief)
        train_step = run.train_step(lambda: _create_optimizer(settings))
        steps = loop.steps_in(60 * minutes, train_step, _with_repeats(settings, batches))

    warmup = settings.num_warmup_steps
    if "num_warmup_steps" not in settings.given:
        if settings.warmup_proportion is not None:
            warmup = int(steps * settings.warmup_proportion)
        elif minutes:
            warmup = int(steps * 0.1)
        elif not settings.is_original:
            warmup = default_warmup(warmup, steps, run.earlier)
    return Schedule(max(steps, 1), warmup)


def _run(settings: Settings) -> dict[str, float]:
    """The recipe: find the records or the text, build the model, train and evaluate."""
    with Run(settings, Outputs(train=[data_order.COUNTS_NAME])) as run:
        _choose_vocabulary(run)
        run.choose_model(_named_sizes(run.settings))
        _choose_splitter(run)
        settings = run.settings
        run.claim(BertPretrainer.HEAD.name)
        is_fresh = not (settings.init_checkpoint or run.earlier.initial_weights)
        settings = run.settle(**recipes.defaults(settings, run.config, is_fresh))
        recipes.warn_of_mismatch(settings, run.choice)
        run.metadata.do_lower_case = run.choice.stated_casing()

        examples = PretrainingData(run, widens=settings.recipe == "fast")
        if settings.do_train:
            schedule = _schedule(run, examples.batches)
            settings = run.settle(num_train_steps=schedule.steps, num_warmup_steps=schedule.warmup)
            batches = _with_repeats(settings, examples.batches, schedule.steps)
            examples.warn_of_passes(schedule.steps)

        model = _load_model(run)
        validation = Validation(lambda: evaluate(model, run.forward, examples.held_out()))

        if settings.do_train:
            if settings.frequency_bias and not run.choice.source:
                model.word_bias.assign(examples.log_frequencies())
            if settings.neighbour_bias and not run.choice.source:
                recipes.apply_neighbour_bias(model)
            train_step = run.train_step(lambda: _create_optimizer(settings))
            run.train(train_step, batches, schedule, validation)

        if settings.do_eval:
            run.report(validation.evaluate())
        return run.results()


def pretrain(
    init_checkpoint: files.Path | None = None,
    output_dir: files.Path | None = None,
    train: record_features.Paths | None = None,
    eval: record_features.Paths | None = None,
    **settings: object,
) -> dict[str, float]:
    """The script from Python. It gives the figures of eval_results.txt.

    `train` and `eval` are files of records, and `input_text` and `eval_text` files of raw text.
    Each is a glob or a list, and implies its `do_` setting. The other settings are the flags.
    """
    data = {"train": _files("input", train, settings), "eval": _files("eval", eval, settings)}
    return _run(Settings.of_call(init_checkpoint, output_dir, settings, **data))


def _files(
    kind: str, records: record_features.Paths | None, settings: dict[str, Any]
) -> Files | None:
    """The flag for these records, or else for the text that it takes out of `settings`."""
    flag = f"{kind}_text" if records is None else f"{kind}_file"
    paths = settings.pop(flag, None) if records is None else records
    if paths is None:
        return None
    if not isinstance(paths, list | tuple):
        paths = [paths]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise UserError("Pre-training reads files of records, or of text as input_text.")
    return Files({flag: ",".join(map(os.fspath, paths))})


def main(argv: Sequence[str] | None = None) -> None:
    """Runs a command line, by default the process's own."""
    command.run(__doc__, Settings, _run, argv)


if __name__ == "__main__":
    main()
