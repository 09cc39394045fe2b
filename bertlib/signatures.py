"""For a function that was released with other arguments than the original's, and takes both."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def also_accepts(other_form: Callable, is_other: Callable[..., bool] | None = None) -> Callable:
    """Decorates a function, so that some calls go to `other_form`.

    They are those with more arguments than it has, and those of whose arguments `is_other` holds.
    """

    def decorate(function: Callable) -> Callable:
        own = inspect.signature(function)

        @functools.wraps(function)
        def either(*args: Any, **kwargs: Any) -> Any:
            has_more = len(args) + len(kwargs) > len(own.parameters)
            if has_more or is_other and is_other(*args, **kwargs):
                return other_form(*args, **kwargs)
            return function(*args, **kwargs)

        further = [
            parameter.replace(kind=parameter.KEYWORD_ONLY, default=None)
            for name, parameter in inspect.signature(other_form).parameters.items()
            if name not in own.parameters
        ]
        vars(either)["__signature__"] = own.replace(parameters=[*own.parameters.values(), *further])
        return either

    return decorate


def also_construct(cls: Any, other_form: Callable, is_other: Callable | None = None) -> None:
    """The same for a dataclass's constructor."""
    cls.__init__ = also_accepts(other_form, is_other)(cls.__init__)
