"""The steps that fine-tuning takes in the same way, whatever the task."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from bertlib.cli import command, shared_flags
from bertlib.errors import UserError
from bertlib.features import windows
from bertlib.inference import batching
from bertlib.training import trainer
from bertlib.training.runs import Run


class TrainingRows(Protocol):
    def __len__(self) -> int: ...

    def batch(self, rows: np.ndarray) -> dict[str, np.ndarray]: ...


def check_flags(flags: command.Flags) -> None:
    shared_flags.require_an_action(flags)
    if flags.early_stopping_patience and not flags.eval_steps:
        raise UserError("--early_stopping_patience counts evaluations. Give --eval_steps too.")


def needs_dev_data(flags: command.Flags) -> bool:
    return bool(flags.do_eval or (flags.do_train and flags.eval_steps))


def make_tokenizer(run: Run, tokenizer_class: Any) -> Any:
    vocab_file = run.choice.require_tokens("[CLS]", "[SEP]", "[UNK]")
    run.record["do_lower_case"] = run.choice.casing()
    return tokenizer_class(vocab_file, run.record["do_lower_case"])


def train(
    run: Run,
    schedule: Any,
    examples: TrainingRows,
    evaluate: Callable[[], Mapping[str, float]],
    metric: str,
    last_step: int | None = None,  # by default, where the schedule ends
) -> None:
    """Trains on shuffled rows. With --eval_steps, ends with the weights where `metric` peaked."""
    flags, own_rows = run.flags, run.cluster.own_rows(run.flags.train_batch_size)

    def batches_from(step: int) -> Iterator[dict[str, np.ndarray]]:
        size, seed = flags.train_batch_size, flags.random_seed
        for rows in batching.shuffled_rows(len(examples), size, seed, step):
            yield examples.batch(rows[own_rows])

    patience = flags.early_stopping_patience
    validation = trainer.Validation(evaluate, flags.eval_steps, metric, patience)
    trainer.train(run, schedule, batches_from, last_step or schedule.num_train_steps, validation)
    run.use_best_checkpoint()


def forward(run: Run, batch_size: int) -> windows.Forward:
    return windows.Forward(
        functools.partial(run.forward, batch_size=batch_size),
        functools.partial(run.forward.rows_at, batch_size=batch_size),
    )
