"""TensorFlow 1's ways: variables that are named under the current scope, and input functions."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bertlib.frameworks import keras, tf
from bertlib.tokenizer.sequences import TOKEN_FEATURES

InputFn = Callable[[Mapping[str, Any]], tf.data.Dataset]

_SHUFFLED_ROWS = 50_000
_RENAMED: contextvars.ContextVar[Mapping[str, str] | None] = contextvars.ContextVar(
    "renamed", default=None
)


def in_graph() -> bool:
    """True in a graph that a Session will run, and false in a tf.function."""
    return not tf.compat.v1.executing_eagerly_outside_functions()


def is_active() -> bool:
    """Whether new weights come from the variable scope: in a graph, or under `naming`."""
    return in_graph() or _RENAMED.get() is not None


@contextlib.contextmanager
def naming(renamed: Mapping[str, str] | None = None) -> Iterator[None]:
    """Layers made in here use the variable scope, outside a graph too.

    `renamed` maps the start of a weight's checkpoint name to what the variable has instead.
    """
    token = _RENAMED.set(renamed or {})
    try:
        yield
    finally:
        _RENAMED.reset(token)


@contextlib.contextmanager
def model_scope(scope: str | tf.compat.v1.VariableScope | None, default_name: str) -> Iterator[str]:
    """Gives the start of a model's checkpoint names. In a graph, it opens that variable scope."""
    name: str = getattr(scope, "name", scope) or default_name
    with contextlib.ExitStack() as stack:
        if in_graph():
            stack.enter_context(tf.compat.v1.variable_scope(scope, default_name))
            stack.enter_context(naming({name: ""}))
        yield name


def unused_scope(name: str) -> str:
    """`name`, or "name_1" and so on if the current variable scope has given that out."""
    with tf.compat.v1.variable_scope(None, name) as scope:
        return scope.name.rpartition("/")[2]


def get_weight(
    name: str, shape: tuple[int, ...], initializer: keras.Initializer | str
) -> keras.Variable:
    """Makes or reuses a variable under the current scope, as a weight for a Keras layer."""
    leaf = name.rpartition("/")[2]
    for old, new in (_RENAMED.get() or {}).items():
        if f"{name}/".startswith(f"{old}/"):
            name = (new + name.removeprefix(old)).lstrip("/")
            break
    variable = tf.compat.v1.get_variable(
        name, shape, tf.float32, keras.initializers.get(initializer), use_resource=True
    )
    weight_class = _GraphWeight if in_graph() else keras.Variable
    return weight_class(variable, autocast=False, name=leaf)


def get_slot(variable: tf.Variable, name: str) -> tf.Variable:
    """An optimizer's state for a variable, such as "bert/pooler/dense/bias/adam_m"."""
    return tf.compat.v1.get_variable(
        f"{variable.op.name}/{name}",
        variable.shape,
        variable.dtype.base_dtype,
        tf.zeros_initializer(),
        trainable=False,
        use_resource=True,
    )


class _GraphWeight(keras.Variable):
    def assign(self, value: Any) -> None:
        """Nobody would run the assignment, so it becomes what the variable is initialized with.

        TensorFlow's init_from_checkpoint replaces the same attribute.
        """
        with tf.init_scope():
            self.value._initializer_op = self.value.assign(value, read_value=False)


def token_inputs(
    input_ids: tf.Tensor | None, input_mask: tf.Tensor | None, segment_ids: tf.Tensor | None
) -> dict[str, tf.Tensor]:
    """The dict that a model is called on, of those arguments that are given."""
    inputs = {}
    for name, ids in zip(TOKEN_FEATURES, (input_ids, input_mask, segment_ids), strict=True):
        if ids is not None:
            inputs[name] = ids if keras.backend.is_keras_tensor(ids) else tf.convert_to_tensor(ids)
    return inputs


def input_fn(
    rows: Callable[[], tf.data.Dataset], is_training: bool, drop_remainder: bool
) -> InputFn:
    """From `params` to batches of its "batch_size". In training they are shuffled and endless."""

    def batches(params: Mapping[str, Any]) -> tf.data.Dataset:
        dataset = rows().shuffle(_SHUFFLED_ROWS).repeat() if is_training else rows()
        return dataset.batch(params["batch_size"], drop_remainder)

    return batches


def rows_of(features: Sequence[Any], *names: str, **renamed: str) -> tf.data.Dataset:
    """These attributes of each object, as int32."""
    fields = {name: name for name in names} | renamed
    return tf.data.Dataset.from_tensor_slices(
        {k: np.array([getattr(row, fields[k]) for row in features], np.int32) for k in fields}
    )
