"""Stateless dropout: a mask follows from a key and a site, so a resumed run repeats it."""

import zlib

from bertlib.frameworks import keras, tf
from bertlib.nn import v1

_LEVELS = 1 << 16


def make_key(seed: tf.Tensor, *numbers: tf.Tensor | int) -> tf.Tensor:
    """A key that differs for each pair of ints `seed`, each of `numbers`, and each replica."""
    context = tf.distribute.get_replica_context()
    key = tf.cast(seed, tf.int32)
    for number in (*numbers, context.replica_id_in_sync_group if context else 0):
        key = tf.random.fold_in(key, tf.cast(number, tf.int32))
    return key


def seed_generator() -> keras.random.SeedGenerator | None:
    """None in a graph, where a Saver would look for the generator's state in checkpoints."""
    return None if v1.in_graph() else keras.random.SeedGenerator()


def fresh_key(seeds: keras.random.SeedGenerator | None = None) -> tf.Tensor:
    """Another key at each call, and at each run of a graph."""
    if seeds is None:
        return make_key(tf.random.uniform([2], 0, tf.int32.max, tf.int32))
    return make_key(seeds.next())


def dropout(values: tf.Tensor, rate: float, key: tf.Tensor | None, site: str) -> tf.Tensor:
    """Zeroes a share `rate` of the values and scales up the rest. No key means no dropout."""
    if key is None or rate == 0:
        return values
    site_key = tf.bitwise.bitwise_xor(key, [zlib.crc32(site.encode()) >> 1, 0])
    # Drawing is the costly part, so each 32 random bits serve two values.
    size = tf.size(values)
    bits = tf.random.stateless_uniform([(size + 1) // 2], site_key, None, None, tf.int32)
    levels = tf.reshape(tf.bitcast(bits, tf.int16), [-1])[:size]
    dropped_levels = min(round(rate * _LEVELS), _LEVELS - 1)
    is_kept = levels >= dropped_levels - _LEVELS // 2
    factors = tf.cast(is_kept, values.dtype) * (_LEVELS / (_LEVELS - dropped_levels))
    return values * tf.ensure_shape(tf.reshape(factors, tf.shape(values)), values.shape)
