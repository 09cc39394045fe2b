"""Variables as TensorFlow 1 has them: named under the current variable scope, and reusable."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from bertlib.frameworks import keras, tf

_RENAMED: contextvars.ContextVar[Mapping[str, str] | None] = contextvars.ContextVar(
    "renamed", default=None
)


def in_graph() -> bool:
    """True in a graph that a Session will run, and false in a tf.function."""
    return not tf.compat.v1.executing_eagerly_outside_functions()


def is_active() -> bool:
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
def model_scope(scope: Any, default_name: str) -> Iterator[str]:
    """Gives the start of a model's checkpoint names. In a graph, it opens that variable scope."""
    name = getattr(scope, "name", scope) or default_name
    with contextlib.ExitStack() as stack:
        if in_graph():
            stack.enter_context(tf.compat.v1.variable_scope(scope, default_name))
            stack.enter_context(naming({name: ""}))
        yield name


def unused_scope(name: str) -> str:
    """`name`, or "name_1" and so on if the current variable scope has given that out."""
    with tf.compat.v1.variable_scope(None, name) as scope:
        return scope.name.rpartition("/")[2]


def get_weight(name: str, shape: tuple[int, ...], initializer: Any) -> keras.Variable:
    leaf = name.rpartition("/")[2]
    for old, new in (_RENAMED.get() or {}).items():
        if f"{name}/".startswith(f"{old}/"):
            name = (new + name.removeprefix(old)).lstrip("/")
            break
    variable = tf.compat.v1.get_variable(
        name, shape, tf.float32, keras.initializers.get(initializer), use_resource=True
    )
    return (_GraphWeight if in_graph() else keras.Variable)(variable, autocast=False, name=leaf)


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


def also_accepts(other_form: Callable) -> Callable[[Callable], Callable]:
    """Decorates a function, so that a call with more arguments than it has goes to `other_form`."""

    def decorate(function: Callable) -> Callable:
        own = inspect.signature(function)

        @functools.wraps(function)
        def either(*args: Any, **kwargs: Any) -> Any:
            is_other = len(args) + len(kwargs) > len(own.parameters)
            return (other_form if is_other else function)(*args, **kwargs)

        further = [
            parameter.replace(kind=parameter.KEYWORD_ONLY, default=None)
            for name, parameter in inspect.signature(other_form).parameters.items()
            if name not in own.parameters
        ]
        vars(either)["__signature__"] = own.replace(parameters=[*own.parameters.values(), *further])
        return either

    return decorate
