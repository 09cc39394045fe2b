"""Pre-trains BERT on the records of create_pretraining_data.py, and evaluates it.

python run_pretraining.py --input_file=corpus.tfrecord --output_dir=pretrained \\
    --init_checkpoint=google/bert_uncased_L-2_H-128_A-2 --do_train --do_eval \\
    --num_train_steps=300 --num_warmup_steps=30
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import modeling
import optimization
from bertlib import console
from bertlib.cli import command, shared_flags
from bertlib.corpus.masking import Masker, restored_ids
from bertlib.errors import UserError
from bertlib.features import record_features
from bertlib.frameworks import keras, ops, tf
from bertlib.io import files
from bertlib.nn.layers import Dense, LayerNorm, OutputLayer, ScopedLayer, add_bias
from bertlib.nn.losses import cross_entropy
from bertlib.nn.mode import Mode
from bertlib.nn.task_model import TaskModel, Tensors
from bertlib.storage.weights import Weights
from bertlib.tasks.pretraining import record_batches
from bertlib.training import record_order, runs, trainer

OBJECTIVES = ["mlm_nsp", "mlm", "causal_lm"]
_WEIGHT_EPSILON = 1e-5  # keeps a batch without masked tokens from dividing by zero


class MaskedLmHead(ScopedLayer):
    """Scores every word of the vocabulary, by its likeness to a masked position's vector."""

    def __init__(self, config: modeling.BertConfig, scope: str = "cls/predictions") -> None:
        super().__init__(scope)
        width, initializer = (
            config.hidden_size,
            modeling.create_initializer(config.initializer_range),
        )
        self.dense = Dense(
            f"{scope}/transform/dense", (width, width), initializer, config.activation()
        )
        self.norm = LayerNorm(f"{scope}/transform", width, config.layer_norm_eps)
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
    and the model gives `next_token_logits` [B, L, words] alone.
    """

    def __init__(
        self,
        config: modeling.BertConfig | Mapping[str, Any],
        objective: str = "mlm_nsp",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.bert = modeling.BertModel(config)
        self.config, self.objective = self.bert.config, objective
        _check_objective(objective, self.config)
        self.masked_lm = MaskedLmHead(self.config)
        self._word_term = "causal_lm" if objective == "causal_lm" else "masked_lm"
        self.next_sentence = OutputLayer(
            "cls/seq_relationship",
            (2, self.config.hidden_size),
            modeling.create_initializer(self.config.initializer_range),
        )
        if objective != "mlm_nsp":  # they are still saved, so that the checkpoint is complete
            self.bert.pooler.trainable = self.next_sentence.trainable = False
        self.finish_building()

    def call(self, inputs: Tensors, training: bool = False) -> dict[str, tf.Tensor]:
        positions = inputs.get("masked_lm_positions")
        if positions is None or self.objective == "causal_lm":
            positions = _all_positions(inputs["input_ids"])
        mode = self.bert.keras_mode(training)
        word_logits, next_logits = self._logits(inputs, mode, positions, ops.ones_like(positions))
        if self.objective == "causal_lm":
            return {"next_token_logits": mode.layout(positions).to_rows(word_logits)}
        return {
            "masked_lm_logits": mode.layout(positions).to_rows(word_logits),
            "next_sentence_logits": next_logits,
        }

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
            self.next_sentence(self.bert.pooler(rows[:, 0])),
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

        return {
            f"{self._word_term}_loss": sum_by_row(cross_entropy(word_ids, word_logits)),
            f"{self._word_term}_accuracy": sum_by_row(_is_right(word_ids, word_logits)),
            "next_sentence_loss": cross_entropy(next_labels, next_logits),
            "next_sentence_accuracy": _is_right(next_labels, next_logits),
        }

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

    def head_record(self) -> dict[str, Any]:
        return {"objective": self.objective}

    @classmethod
    def stored_arguments(
        cls, record: dict[str, Any], stored: Weights, given: dict[str, Any]
    ) -> dict[str, Any]:
        is_causal_lm = record.get("objective") == "causal_lm"
        return {"objective": "causal_lm"} | given if is_causal_lm else given

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"objective": self.objective}


def _check_objective(objective: str, config: modeling.BertConfig) -> None:
    if objective not in OBJECTIVES:
        raise UserError(f"The objective {objective!r} is not one of {', '.join(OBJECTIVES)}.")
    if objective == "causal_lm" and not config.is_decoder:
        raise UserError(
            "The objective causal_lm needs causal attention: without it, the model would see the "
            'tokens that it is to guess. Give a --bert_config_file with "is_decoder": true.'
        )


def _all_positions(ids: tf.Tensor) -> tf.Tensor:
    return ops.cumsum(ops.ones_like(ids), axis=1) - 1


def _as_next_token_task(batch: Tensors) -> Tensors:
    """The records' text without masks, where each token is to give the one after it."""
    ids, shift = restored_ids(batch), [[0, 0], [0, 1]]
    return dict(batch) | {
        "input_ids": ids,
        "masked_lm_positions": _all_positions(ids),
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
    run: runs.Run, paths: Sequence[str], parser: record_batches.BatchParser
) -> dict[str, float]:
    size, count = run.flags.eval_batch_size, run.flags.max_eval_steps
    sums, weights, losses = [], [], []
    for batch in record_batches.evaluation_batches(paths, parser, size, count):
        sums.append({name: rows.sum() for name, rows in run.forward(batch, size).items()})
        weights.append(run.model.loss_weights(batch))
        loss_sums = {term: sums[-1][f"{term}_loss"] for term in weights[-1]}
        losses.append(run.model.total_loss(loss_sums, weights[-1]))
    results = {"loss": float(np.mean(losses))}
    for term in weights[0]:
        weight = sum(float(batch[term]) for batch in weights) or 1.0
        for name in (f"{term}_loss", f"{term}_accuracy"):
            results[name] = sum(float(batch[name]) for batch in sums) / weight
    if "causal_lm_loss" in results:
        results["perplexity"] = float(np.exp(results["causal_lm_loss"]))
    return results


def _training_input(
    run: runs.Run,
    paths: Sequence[str],
    parser: record_batches.BatchParser,
    counts: record_order.RecordCounts,
) -> Callable[[int], Iterator[Tensors]]:
    flags = run.flags
    record_order.warn_of_missing_shards(paths)
    sources = counts.count(paths, parser)
    total = sum(source.records for source in sources)
    if not total:
        raise record_order.no_records(paths)
    run.record["train_data"] = f"{total} records in {len(paths)} file(s)"
    masker = None
    if flags.dynamic_masking and flags.objective == "causal_lm":
        console.warn("--dynamic_masking has no effect with causal_lm, which masks nothing.")
    elif flags.dynamic_masking:
        run.choice.require_tokens("[CLS]", "[SEP]", "[MASK]")
        tokens, size = run.choice.tokens or [], run.config.vocab_size
        masker = Masker(tokens, size, flags.masked_lm_prob, flags.do_whole_word_mask)
    own_rows = run.cluster.own_rows(flags.train_batch_size)
    return functools.partial(
        record_batches.training_batches,
        *(sources, parser, flags.train_batch_size, own_rows, flags.random_seed, masker),
    )


def define_flags(flags: command.Flags) -> None:
    define = shared_flags.Definer(flags)
    shared_flags.define_training_flags(define)
    define.text("input_file", None, "TFRecord files, plain or gzip: globs with commas between.")
    define.text(
        "eval_file", None, "Held-out TFRecord files. By default, --input_file is evaluated."
    )
    define.count("max_predictions_per_seq", 20, "The records' number of masked positions.")
    define.count("num_train_steps", 100000, "The step at which training ends.")
    define.count("num_warmup_steps", 10000, "Steps in which the learning rate rises.", least=0)
    define.count("max_eval_steps", 100, "Batches in one evaluation.")
    define.choice(
        "objective",
        "mlm_nsp",
        OBJECTIVES,
        "mlm leaves out the next sentence loss; causal_lm predicts each next token.",
    )
    define.switch("dynamic_masking", False, "Mask afresh on each pass over the records.")
    define.switch("do_whole_word_mask", False, "With --dynamic_masking, mask whole words.")
    define.number("masked_lm_prob", 0.15, "With --dynamic_masking, the share to mask.", most=1)


def _check_flags(flags: command.Flags) -> None:
    shared_flags.require_an_action(flags)
    if flags.do_train or not flags.eval_file:
        command.require(flags, "input_file")
    if flags.do_train and flags.eval_steps and not flags.eval_file:
        raise UserError("--eval_steps follows the loss on held-out records. Give --eval_file.")
    for name in ("do_whole_word_mask", "masked_lm_prob"):
        if flags[name].present and not flags.dynamic_masking:
            console.warn(f"--{name} has no effect without --dynamic_masking.")


def _warn_of_mismatch(run: runs.Run) -> None:
    objective, trained_for = run.flags.objective, run.stored_settings().get("objective")
    if run.flags.do_train:
        if run.config.is_decoder and objective != "causal_lm":
            console.warn(
                'With "is_decoder", a masked token is guessed from the text before it alone. '
                "For a model that writes text, give --objective=causal_lm."
            )
    elif trained_for not in (None, objective) and (trained_for, objective) != ("mlm_nsp", "mlm"):
        console.warn(f"The model was trained with --objective={trained_for}, not {objective}.")


def run(flags: command.Flags) -> None:
    _check_flags(flags)
    paths = files.expand_globs(flags.input_file, "input_file") if flags.input_file else []
    eval_paths = files.expand_globs(flags.eval_file, "eval_file") if flags.eval_file else paths

    with runs.start(flags, modeling.BertConfig) as run:
        run.claim("pretraining")
        _check_objective(flags.objective, run.config)
        _warn_of_mismatch(run)
        run.record["do_lower_case"] = run.choice.stated_casing()
        parser = record_batches.BatchParser(
            run.config, flags.max_seq_length, flags.max_predictions_per_seq
        )
        if flags.do_train:
            counts = record_order.RecordCounts(flags.output_dir, parser.settings)
            batches_from = _training_input(run, paths, parser, counts)
        if flags.do_train and (flags.do_eval or flags.eval_steps):
            # A fault in the held-out records should not wait until training is over.
            size, count = flags.eval_batch_size, flags.max_eval_steps
            for _ in record_batches.evaluation_batches(eval_paths, parser, size, count):
                pass

        recipe = flags.learning_rate, flags.num_train_steps, flags.num_warmup_steps
        run.build(
            functools.partial(BertPretrainer, run.config, flags.objective),
            functools.partial(optimization.create_optimizer, *recipe),
        )
        held_out = functools.partial(evaluate, run, eval_paths, parser)
        if flags.do_train:
            if run.cluster.is_chief:
                counts.save()
            validation = trainer.Validation(held_out, flags.eval_steps)
            schedule = optimization.WarmupLinearDecay(*recipe)
            trainer.train(run, schedule, batches_from, flags.num_train_steps, validation)
        if flags.do_eval:
            run.report(held_out())


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, define_flags, run, argv)


if __name__ == "__main__":
    main()
