"""Frozen, typed settings. A field is at once a flag, a keyword in Python and a line of the docs."""

import dataclasses
import difflib
import math
import numbers
import os
import sys
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from bertlib.errors import UserError


class UnknownSetting(UserError, TypeError):
    """Also a TypeError, as any other unknown keyword is."""


class Rules(NamedTuple):
    help: str
    least: float | None = None  # by default 1 for an int, and 0 for a float
    most: float = math.inf
    choices: Sequence[str] = ()
    ignores_case: bool = False
    follows_model: bool = False  # unless it is given, it is as a stored model was trained
    repeats: bool = False  # a list's flag is given once for each item, and not with commas


def setting(default: Any, help: str, **rules: Any) -> Any:
    """Declares a field. `rules` are those of `Rules`."""
    return dataclasses.field(default=default, metadata={"rules": Rules(help, **rules)})


class Declared(NamedTuple):
    name: str
    kind: Any  # bool, int, float, str or list
    default: Any
    rules: Rules

    def checked(self, value: Any) -> Any:
        """The value as its own type, whether it comes from a flag or from Python."""
        if value is None and self.default is None:
            return None
        value = value.item() if isinstance(value, np.generic) else value
        if self.kind is list:
            items = value.split(",") if isinstance(value, str) else value
            return list(map(str, items if isinstance(items, Iterable) else [items]))
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        value = str(value) if self.kind is str and type(value) is int else value  # a column
        wanted: Any = {int: numbers.Integral, float: numbers.Real}.get(self.kind, self.kind)
        if not isinstance(value, wanted) or isinstance(value, bool) != (self.kind is bool):
            raise self._refusal(repr(value), f"of the type {self.kind.__name__}")
        if self.kind in (int, float):
            return self.kind(self._in_range(value))
        if choices := self.rules.choices:
            value = str(value).lower() if self.rules.ignores_case else value
            if value not in choices:
                raise self._refusal(repr(value), f"one of {', '.join(choices)}")
        return value

    def _in_range(self, value: Any) -> Any:
        least = self.rules.least
        most = self.rules.most
        least = int(self.kind is int) if least is None else least
        if least == -math.inf and value != value:
            raise self._refusal(value, "a number")
        if least > -math.inf and not (least <= value <= most and value <= sys.float_info.max):
            limits = f"at least {least}"
            if most < math.inf:
                limits += f" and at most {most}"
            raise self._refusal(value, limits)
        return value

    def _refusal(self, value: object, expected: str) -> UserError:
        return UserError(f"--{self.name} is {value!s:.60}, but must be {expected}.")


@typing.dataclass_transform(frozen_default=True, kw_only_default=True)
class _Frozen:
    def __init_subclass__(cls) -> None:
        inherited = getattr(cls, "__dataclass_fields__", {})
        for name in vars(cls).keys() & inherited.keys():
            if not isinstance(default := vars(cls)[name], dataclasses.Field):
                metadata = inherited[name].metadata
                setattr(cls, name, dataclasses.field(default=default, metadata=metadata))
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)


class BaseSettings(_Frozen):
    """A subclass declares fields with `setting`, or gives an inherited one a new default."""

    given: frozenset[str] = frozenset()  # the names that the user set

    def __post_init__(self) -> None:
        for field in self.declared():
            object.__setattr__(self, field.name, field.checked(getattr(self, field.name)))

    @classmethod
    def declared(cls) -> list[Declared]:
        return [
            Declared(field.name, _kind_of(field.type), field.default, field.metadata["rules"])
            for field in dataclasses.fields(cls)
            if field.metadata
        ]

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """The defaults, but for these values. None counts as not given."""
        names = [field.name for field in cls.declared()]
        for name in values.keys() - names:
            close = difflib.get_close_matches(name, names, n=1)
            hint = f"Did you mean {close[0]}?" if close else "Settings have the flags' names."
            raise UnknownSetting(f"Unknown setting {name}. {hint}")
        given = {name: value for name, value in values.items() if value is not None}
        return cls(**given, given=frozenset(given))

    def values(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in self.declared()}


def _kind_of(annotation: Any) -> type:
    if isinstance(annotation, types.UnionType):  # "int | None"
        annotation = typing.get_args(annotation)[0]
    return typing.get_origin(annotation) or annotation


def require(settings: object, *names: str) -> list[Any]:
    """These settings' values, none of which may be missing."""
    if missing := [f"--{name}" for name in names if getattr(settings, name) in (None, "")]:
        raise UserError(f"Give {' and '.join(missing)}. See --help.")
    return [getattr(settings, name) for name in names]


def require_effect(settings: BaseSettings, needs: dict[str, str]) -> None:
    """Each key, if it is given, needs the setting that is its value."""
    for name, needed in needs.items():
        if name in settings.given and not getattr(settings, needed):
            raise UserError(f"--{name} has no effect without --{needed}. Give that too.")


class EncodingSettings(BaseSettings):
    encoding: str | None = setting(
        None, "The encoding of files that are neither UTF-8 nor UTF-16, such as cp1252."
    )
