"""Training only those rows of the word table that the examples use.

The other rows never get a gradient, so their moments stay zero, and only weight decay moves them.
No step reads them, so their decay can wait, and is then done for many steps in one pass.
"""

import functools
import math
import mmap
from collections.abc import Iterable, Mapping
from typing import Protocol

import numpy as np

from bertlib.frameworks import keras, tf
from bertlib.nn.layers import checkpoint_name

LEAST_UNUSED = 1000  # rows, below which skipping them saves nothing

_SCANNED_ROWS = 256
_STEPS_IN_A_PASS = 32


class Batchable(Protocol):
    def __len__(self) -> int: ...

    def batch(self, rows: np.ndarray) -> Mapping[str, np.ndarray]: ...


def find(examples: Batchable, vocab_size: int, moments: Iterable[np.ndarray]) -> np.ndarray:
    """[vocab_size]: true for the examples' ids, and where earlier data has left `moments`."""
    is_used = np.zeros(vocab_size, bool)
    for start in range(0, len(examples), _SCANNED_ROWS):
        rows = np.arange(start, min(start + _SCANNED_ROWS, len(examples)))
        for name, values in examples.batch(rows).items():
            if name.endswith("input_ids"):  # a long text's windows have an input of their own
                is_used[values] = True
    for moment in moments:
        is_used |= moment.any(axis=1)
    return is_used


class UsedRows:
    """Its `variable` [U, H] stands in for the `table` [V, H] before the optimizer."""

    def __init__(self, table: keras.Variable, is_used: np.ndarray, decay_rate: float) -> None:
        self.table = table
        self.is_used = is_used
        self._rows = np.flatnonzero(is_used)
        self._decay_rate = decay_rate
        self._waiting_rates: list[float] = []
        self._copies = tf.distribute.get_strategy().experimental_local_results(table.value)
        # Each device's copy has a function, since a trace may keep the variable of its first call.
        self._compiled_decays = [
            tf.function(functools.partial(self._decay, copy), autograph=False, jit_compile=True)
            for copy in self._copies
        ]
        self.variable = keras.Variable(tf.gather(table.value, self._rows), name="used_rows")
        self.variable.checkpoint_name = checkpoint_name(table)

    def restart(self) -> None:
        """Takes the table's rows again, after it has been set from outside."""
        self.variable.assign(tf.gather(self.table.value, self._rows))
        self._waiting_rates.clear()

    def gradient(self, of_table: tf.IndexedSlices) -> tf.Tensor:
        """[U, H]. An unused id points beyond these rows, which is an error."""
        count = len(self._rows)
        slots = np.where(self.is_used, np.cumsum(self.is_used) - 1, count)
        own = tf.gather(slots, of_table.indices)
        return tf.math.unsorted_segment_sum(of_table.values, own, count)

    def write_back(self) -> None:
        """Copies the updated rows into the table, which the next forward pass reads."""
        self.table.value.scatter_update(tf.IndexedSlices(self.variable.value, self._rows))

    def compact(self, moment: np.ndarray) -> np.ndarray:
        """[V, H] to [U, H]."""
        return moment[self._rows]

    def expanded(self, moment: tf.Tensor) -> tf.Tensor:
        """[U, H] to [V, H], as a checkpoint has it."""
        # Pages that are never written take no memory, as long as TensorFlow makes no copy.
        zeros = mmap.mmap(-1, 4 * math.prod(self.table.shape), access=mmap.ACCESS_COPY)
        whole = np.frombuffer(zeros, np.float32).reshape(self.table.shape)
        whole[self._rows] = moment.numpy()
        return tf.experimental.dlpack.from_dlpack(whole.__dlpack__())

    def note_update(self, learning_rate: float) -> None:
        """The unused rows owe this step's decay."""
        if self._decay_rate:
            self._waiting_rates.append(learning_rate)
        if len(self._waiting_rates) == _STEPS_IN_A_PASS:
            self.catch_up()

    def catch_up(self) -> None:
        """Decays the unused rows. Call it before they are read."""
        if self._waiting_rates:
            idle = [0.0] * (_STEPS_IN_A_PASS - len(self._waiting_rates))
            for copy, decay in zip(self._copies, self._compiled_decays, strict=True):
                with tf.device(copy.device):
                    decay(tf.constant(self._waiting_rates + idle))
            self._waiting_rates.clear()

    def _decay(self, table: tf.Variable, learning_rates: tf.Tensor) -> None:
        # One product of all factors would round otherwise, depending on where a run was stopped.
        decayed = before = tf.convert_to_tensor(table)
        for rate in tf.unstack(learning_rates):
            decayed -= rate * (self._decay_rate * decayed)
        table.assign(tf.where(self.is_used[:, None], before, decayed))
