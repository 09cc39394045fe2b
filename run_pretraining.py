"""Pre-trains BERT on the records of create_pretraining_data.py, and evaluates it.

python run_pretraining.py --input_file=corpus.tfrecord --output_dir=pretrained \\
    --init_checkpoint=google/bert_uncased_L-2_H-128_A-2 --do_train --do_eval \\
    --num_train_steps=300 --num_warmup_steps=30
"""

import dataclasses
import functools
import os
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import modeling
import optimization
import tokenization
from bertlib import console
from bertlib.cli import command
from bertlib.cli.settings import require, setting
from bertlib.corpus.masking import Masker, restored_ids
from bertlib.errors import UserError
from bertlib.features import record_features
from bertlib.frameworks import keras, ops, tf
from bertlib.inference.forward import Forward
from bertlib.io import files
from bertlib.nn import v1
from bertlib.nn.head import NEXT_SENTENCE, POOLER, Head
from bertlib.nn.head_forms import transform_dense
from bertlib.nn.layers import LayerNorm, OutputLayer, ScopedLayer, add_bias
from bertlib.nn.layout import Layout
from bertlib.nn.losses import cross_entropy
from bertlib.nn.mode import Mode
from bertlib.nn.task_model import TaskModel, Tensors
from bertlib.storage.families.family import TRANSFORM
from bertlib.storage.model_choice import ModelChoice
from bertlib.storage.weights import Weights
from bertlib.tasks.pretraining import record_batches
from bertlib.training import devices, record_order
from bertlib.training.output_folder import OutputFolder, Outputs
from bertlib.training.python_data import Files, data_settings
from bertlib.training.settings import TrainingSettings, steps_setting
from bertlib.training.trainer import Batches, Trainer, Validation

__all__ = [
    "BertPretrainer", "MaskedLmHead", "OBJECTIVES", "Settings", "define_flags", "evaluate",
    "gather_indexes", "get_masked_lm_output", "get_next_sentence_output", "input_fn_builder",
    "main", "pretrain", "pretraining_dataset", "run",
]  # fmt: skip

OBJECTIVES = ["mlm_nsp", "mlm", "causal_lm"]
_WEIGHT_EPSILON = 1e-5  # keeps a batch without masked tokens from dividing by zero


class MaskedLmHead(ScopedLayer):
    """Scores every word of the vocabulary, by its likeness to a masked position's vector."""

    def __init__(self, config: modeling.BertConfig, scope: str = "cls/predictions") -> None:
        super().__init__(scope)
        form, width = config.family.heads["pretraining"], config.embedding_width()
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
            **dict.fromkeys(("masked_lm_positions", "masked_lm_ids", "masked_lm_weights"), "BP"),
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
        self.objective = objective = _usable(objective, self.config)
        _check_objective(objective, self.config)
        self.masked_lm = MaskedLmHead(self.config)
        self._word_term = "causal_lm" if objective == "causal_lm" else "masked_lm"
        self.next_sentence: Any = None
        if _has_next_sentence(self.config):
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
        word_logits, next_logits = self._logits(inputs, mode, positions, ops.ones_like(positions))
        if self.objective == "causal_lm":
            return {"next_token_logits": mode.layout(positions).to_rows(word_logits)}
        outputs = {"masked_lm_logits": mode.layout(positions).to_rows(word_logits)}
        return outputs | ({"next_sentence_logits": next_logits} if self.next_sentence else {})

    def _logits(
        self, inputs: Tensors, mode: Mode, positions: tf.Tensor, is_masked: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        # The last layer is needed only at [CLS] and at the masked positions.
        positions = tf.concat([self.bert.summary_position(inputs), ops.cast(positions, "int32")], 1)
        is_needed = tf.pad(ops.cast(is_masked, "int32"), [[0, 0], [1, 0]], constant_values=1)
        rows = self.bert.encode(inputs, mode, positions, is_needed)
        masked = mode.layout(is_masked).from_rows(rows[:, 1:])
        return (
            self.masked_lm(masked, tf.convert_to_tensor(self.bert.get_embedding_table())),
            self.next_sentence and self.next_sentence(self.bert.pooler(rows[:, 0])),
        )

    def row_outputs(self, batch: Tensors, mode: Mode) -> dict[str, tf.Tensor]:
        """For each row, the sums of its losses and of its right answers."""
        if self.objective == "causal_lm":
            batch = _as_next_token_task(batch)
        weights = batch["masked_lm_weights"]  # [B, P], 0 where a row has fewer predictions
        layout = mode.layout(weights != 0)
        word_logits, next_logits = self._logits(
            batch, mode, batch["masked_lm_positions"], layout.mask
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
        return outputs

    def loss_weights(self, batch: Tensors) -> Tensors:
        if self.objective == "causal_lm":
            batch = _as_next_token_task(batch)
        weights = {self._word_term: ops.sum(batch["masked_lm_weights"])}
        if self.objective == "mlm_nsp":
            weights["next_sentence"] = ops.cast(ops.shape(batch["input_ids"])[0], "float32")
        return weights

    def loss_sums(self, batch: Tensors, mode: Mode) -> Tensors:
        rows = self.row_outputs(batch, mode)
        return {term: ops.sum(rows[f"{term}_loss"]) for term in self.loss_weights(batch)}

    def total_loss(self, sums: Tensors, weights: Tensors) -> tf.Tensor:
        word_weight = weights[self._word_term] + _WEIGHT_EPSILON
        return super().total_loss(sums, {**weights, self._word_term: word_weight})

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
        cls, record: dict[str, Any], stored: Weights, given: dict[str, Any]
    ) -> dict[str, Any]:
        is_causal_lm = record.get("objective") == "causal_lm"
        return {"objective": "causal_lm"} | given if is_causal_lm else given


def _has_next_sentence(config: modeling.BertConfig) -> bool:
    return NEXT_SENTENCE.rstrip("/") in config.family.heads["pretraining"].names


def _usable(objective: str, config: modeling.BertConfig) -> str:
    return "mlm" if objective == "mlm_nsp" and not _has_next_sentence(config) else objective


def _check_objective(objective: str, config: modeling.BertConfig) -> None:
    if objective not in OBJECTIVES:
        raise UserError(f"The objective {objective!r} is not one of {', '.join(OBJECTIVES)}.")
    if objective == "causal_lm" and not config.is_decoder:
        raise UserError(
            "The objective causal_lm needs causal attention: without it, the model would see the "
            'tokens that it is to guess. Give a --bert_config_file with "is_decoder": true.'
        )


def _as_next_token_task(batch: Tensors) -> Tensors:
    """The records' text without masks, where each token is to give the one after it."""
    ids, shift = restored_ids(batch), [[0, 0], [0, 1]]
    return dict(batch) | {
        "input_ids": ids,
        "masked_lm_positions": Layout(ids).row_positions(),
        "masked_lm_ids": tf.pad(ids[:, 1:], shift),
        "masked_lm_weights": ops.cast(tf.pad(batch["input_mask"][:, 1:], shift), "float32"),
    }


def _is_right(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return ops.cast(ops.argmax(logits, axis=-1) == ops.cast(labels, "int32"), "float32")


def pretraining_dataset(
    input_files: record_features.Paths, max_seq_length: int = 128, max_predictions_per_seq: int = 20
) -> tf.data.Dataset:
    """The records in plain or gzip files (a list, or globs), in order and not yet batched."""
    features = record_batches.features(max_seq_length, max_predictions_per_seq)
    return record_features.dataset(input_files, features)


def evaluate(
    model: BertPretrainer, forward: Callable, batches: Iterable[Tensors]
) -> dict[str, float]:
    """The figures for eval_results.txt. `forward` gives a batch's `row_outputs`, as arrays."""
    sums, weights, losses = [], [], []
    for batch in batches:
        sums.append({name: rows.sum() for name, rows in forward(batch).items()})
        weights.append(model.loss_weights(batch))
        loss_sums = {term: sums[-1][f"{term}_loss"] for term in weights[-1]}
        losses.append(model.total_loss(loss_sums, weights[-1]))
    results = {"loss": float(np.mean(losses))}
    for term in weights[0]:
        weight = sum(float(batch[term]) for batch in weights) or 1.0
        for name in (f"{term}_loss", f"{term}_accuracy"):
            results[name] = sum(float(batch[name]) for batch in sums) / weight
    if "causal_lm_loss" in results:
        results["perplexity"] = float(np.exp(results["causal_lm_loss"]))
    return results


class Settings(TrainingSettings):
    """The script's flags, and the keywords of `pretrain`."""

    input_file: str | None = setting(None, "TFRecords, plain or gzip: globs with commas between.")
    eval_file: str | None = setting(None, "Held-out TFRecords. By default, --input_file.")
    max_predictions_per_seq: int = setting(
        20, "The records' number of masked positions.", follows_model=True
    )
    num_train_steps: int = steps_setting(100000, "The step at which training ends.")
    num_warmup_steps: int = steps_setting(10000, "Steps in which the learning rate rises.", least=0)
    max_eval_steps: int = steps_setting(100, "Batches in one evaluation.")
    objective: str = setting(
        "mlm_nsp",
        "mlm leaves out the next sentence loss; causal_lm predicts each next token.",
        choices=OBJECTIVES,
        follows_model=True,
    )
    dynamic_masking: bool = setting(False, "Mask afresh on each pass over the records.")
    do_whole_word_mask: bool = setting(False, "With --dynamic_masking, mask whole words.")
    masked_lm_prob: float = setting(0.15, "With --dynamic_masking, the share to mask.", most=1)

    def check(self) -> None:
        super().check()
        if self.do_train or not self.eval_file:
            require(self, "input_file")
        if self.do_train and self.eval_steps and not self.eval_file:
            raise UserError("--eval_steps follows the loss on held-out records. Give --eval_file.")
        for name in ("do_whole_word_mask", "masked_lm_prob"):
            if name in self.given and not self.dynamic_masking:
                console.warn(f"--{name} has no effect without --dynamic_masking.")


def _masker(settings: Settings, choice: ModelChoice) -> Masker | None:
    if not settings.dynamic_masking:
        return None
    if settings.objective == "causal_lm":
        console.warn("--dynamic_masking has no effect with causal_lm, which masks nothing.")
        return None
    tokenizer = choice.require_tokens("cls", "sep", "mask").build(tokenization.FullTokenizer, None)
    rules = settings.masked_lm_prob, settings.do_whole_word_mask
    return Masker(tokenizer, choice.config.vocab_size, *rules)


def _warn_of_mismatch(settings: Settings, choice: ModelChoice) -> None:
    objective, trained_for = settings.objective, choice.metadata.trained_with("objective")
    if settings.do_train:
        if choice.config.is_decoder and objective != "causal_lm":
            console.warn(
                'With "is_decoder", a masked token is guessed from the text before it alone. '
                "For a model that writes text, give --objective=causal_lm."
            )
    elif trained_for not in (None, objective) and (trained_for, objective) != ("mlm_nsp", "mlm"):
        console.warn(f"The model was trained with --objective={trained_for}, not {objective}.")


def _run(settings: Settings) -> dict[str, float]:
    settings.check()
    paths = files.expand_globs(settings.input_file, "input_file") if settings.input_file else []
    eval_paths = (
        files.expand_globs(settings.eval_file, "eval_file") if settings.eval_file else paths
    )
    outputs = Outputs(train=[record_order.COUNTS_NAME])
    with (
        devices.connect(settings) as cluster,
        OutputFolder(settings, cluster.is_chief, outputs) as folder,
    ):
        settings = settings.following(choice := folder.choose_model(modeling.BertConfig))
        folder.claim(BertPretrainer.HEAD.name)
        if (usable := _usable(settings.objective, choice.config)) != settings.objective:
            if "objective" in settings.given:
                raise UserError("Only BERT has a next sentence head. Give --objective=mlm.")
            console.say("Using --objective=mlm, as this model has no next sentence head.")
            settings = dataclasses.replace(settings, objective=usable)
        _check_objective(settings.objective, choice.config)
        _warn_of_mismatch(settings, choice)
        folder.metadata.do_lower_case = choice.stated_casing()

        lengths = settings.max_seq_length, settings.max_predictions_per_seq
        parser = record_batches.BatchParser(choice.config, *lengths)
        held_out = functools.partial(
            record_batches.evaluation_batches,
            *(eval_paths, parser, settings.eval_batch_size, settings.max_eval_steps),
        )
        if settings.do_train:
            record_order.warn_of_missing_shards(paths)
            counts = record_order.RecordCounts(folder.name, parser.settings)
            sources = counts.count(paths, parser)
            if not (total := sum(source.records for source in sources)):
                raise record_order.no_records(paths)
            folder.metadata.train_data = f"{total} records in {len(paths)} file(s)"
            size, seed = settings.train_batch_size, settings.random_seed
            batches_from: Batches = functools.partial(
                record_batches.training_batches,
                *(sources, parser, size, cluster.own_rows(size), seed, _masker(settings, choice)),
            )
            # A fault in the held-out records should not wait until training is over.
            for _ in held_out() if settings.needs_dev_data else ():
                pass

        steps, warmup = settings.num_train_steps, settings.num_warmup_steps
        rates = optimization.WarmupLinearDecay(settings.learning_rate, steps, warmup)
        recipe = functools.partial(optimization.create_named_optimizer, settings.optimizer, rates)
        objective = settings.objective
        trainer = Trainer(settings, cluster, folder, BertPretrainer, recipe, objective=objective)
        forward = Forward(
            trainer.model.row_outputs, trainer.shapes, settings.eval_batch_size, cluster
        )
        validation = Validation(lambda: evaluate(trainer.model, forward, held_out()))
        if settings.do_train:
            if cluster.is_chief:
                counts.save()
            trainer.train(batches_from, steps, validation)
        if settings.do_eval:
            trainer.report(validation.evaluate())
        return trainer.metrics()


def pretrain(
    init_checkpoint: files.Path | None = None,
    output_dir: files.Path | None = None,
    train: record_features.Paths | None = None,
    eval: record_features.Paths | None = None,
    **settings: Any,
) -> dict[str, float]:
    """The script from Python. It gives the figures of eval_results.txt.

    `train` and `eval` are TFRecord files, as a glob or a list, and imply their `do_` settings.
    The other settings are the flags.
    """

    def as_files(name: str, paths: Any) -> Files | None:
        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        if paths is not None and not (
            isinstance(paths, list | tuple) and all(isinstance(p, str | os.PathLike) for p in paths)
        ):
            raise UserError("Pre-training reads files of records. See create_pretraining_data.py.")
        return None if paths is None else Files({name: ",".join(map(os.fspath, paths))})

    settings |= {"init_checkpoint": init_checkpoint, "output_dir": output_dir}
    data = {"train": as_files("input_file", train), "eval": as_files("eval_file", eval)}
    return _run(Settings.of(data_settings(settings, **data)))


def define_flags(flags: command.Flags) -> None:
    command.define(Settings, flags)


def run(flags: command.Flags) -> None:
    _run(command.read(Settings, flags))


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, define_flags, run, argv)


# The script ends here. What follows is for programs that were written for the original. The heads
# get their variables from the current `tf.compat.v1` scope. Each gives its loss, the loss of each
# prediction, and the log probabilities.


def gather_indexes(sequence_tensor: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    """[B * P, H]: the vectors at `positions` [B, P]."""
    return modeling.reshape_to_matrix(tf.gather(sequence_tensor, positions, batch_dims=1))


def get_masked_lm_output(
    bert_config: modeling.BertConfig,
    input_tensor: tf.Tensor,
    output_weights: tf.Tensor,
    positions: tf.Tensor,
    label_ids: tf.Tensor,
    label_weights: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    with v1.naming():
        head = MaskedLmHead(bert_config)
    logits = head(gather_indexes(input_tensor, positions), tf.convert_to_tensor(output_weights))
    losses = cross_entropy(tf.reshape(label_ids, [-1]), logits)
    weights = tf.reshape(tf.cast(label_weights, tf.float32), [-1])
    loss = ops.sum(losses * weights) / (ops.sum(weights) + _WEIGHT_EPSILON)
    return loss, losses, tf.nn.log_softmax(logits)


def get_next_sentence_output(
    bert_config: modeling.BertConfig, input_tensor: tf.Tensor, labels: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    initializer = modeling.create_initializer(bert_config.initializer_range)
    with v1.naming():
        head = OutputLayer("cls/seq_relationship", (2, bert_config.hidden_size), initializer)
    logits = head(tf.convert_to_tensor(input_tensor))
    losses = cross_entropy(tf.reshape(labels, [-1]), logits)
    return ops.mean(losses), losses, tf.nn.log_softmax(logits)


def input_fn_builder(
    input_files: Sequence[files.Path],
    max_seq_length: int,
    max_predictions_per_seq: int,
    is_training: bool,
    num_cpu_threads: int = 4,
) -> v1.InputFn:
    """Full batches without end, in evaluation too. Training mixes `num_cpu_threads` files."""

    def rows() -> tf.data.Dataset:
        lengths, count = (max_seq_length, max_predictions_per_seq), num_cpu_threads
        if not is_training:
            return pretraining_dataset(input_files, *lengths).repeat()
        paths = random.Random().sample(list(input_files), len(input_files))
        parts = [pretraining_dataset(paths[n::count], *lengths) for n in range(len(paths))[:count]]
        return tf.data.Dataset.sample_from_datasets(parts)

    return v1.input_fn(rows, is_training, drop_remainder=True)


if __name__ == "__main__":
    main()
