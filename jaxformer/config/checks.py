"""Validation of config fields against their annotations."""

import dataclasses
import functools
import math
import numbers
import os
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from jaxformer.errors import InputError


@dataclasses.dataclass(frozen=True)
class Range:
    """The values that a number may take, as a test and in words."""

    holds: Callable[[float], bool]
    words: str


Count = Annotated[int, Range(lambda x: x >= 1, "of at least 1")]
Index = Annotated[int, Range(lambda x: 0 <= x < 2**31, "from 0 to 2**31 - 1")]
Positive = Annotated[float, Range(lambda x: x > 0, "above 0")]
NonNegative = Annotated[float, Range(lambda x: x >= 0, "of at least 0")]
Fraction = Annotated[float, Range(lambda x: 0 <= x <= 1, "from 0 to 1")]
Rate = Annotated[float, Range(lambda x: 0 <= x < 1, "from 0 to just under 1")]

_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): "None"}


def options(hint: Any) -> tuple[Any, ...]:
    """The members of a union, or the one type."""
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def _describe(hint: Any) -> str:
    if typing.get_origin(hint) is Literal:
        return "one of " + ", ".join(typing.get_args(hint))
    if typing.get_origin(hint) is Annotated:
        kind, limits = typing.get_args(hint)
        return f"{_WORDS[kind]} {limits.words}"
    return _WORDS.get(hint) or f"a {hint.__name__}"


def _convert(value: Any, hint: Any) -> Any:
    """`value` as the plain Python type that `hint` names (a path as text, a NumPy integer as int), or TypeError."""
    if typing.get_origin(hint) is Literal:
        if value in typing.get_args(hint):
            return value
    elif typing.get_origin(hint) is Annotated:
        kind, limits = typing.get_args(hint)
        number = isinstance(value, numbers.Integral if kind is int else numbers.Real) and not isinstance(value, bool)
        if number and math.isfinite(value) and limits.holds(value):
            return kind(value)
    elif hint is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif isinstance(value, hint):
        return value
    raise TypeError


@functools.cache
def hints(group: Any) -> dict[str, Any]:
    """Each field's annotation."""
    annotations = typing.get_type_hints(group, include_extras=True)
    return {field.name: annotations[field.name] for field in dataclasses.fields(group)}


class Checked:
    """Base of the config groups: every field is checked, and made a plain JSON value, on construction."""

    prefix: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for name, hint in hints(typing.cast(Any, type(self))).items():
            value = getattr(self, name)
            for option in options(hint):
                try:
                    object.__setattr__(self, name, _convert(value, option))
                    break
                except TypeError:
                    continue
            else:
                wanted = ", or ".join(map(_describe, options(hint)))
                raise InputError(f"{self.prefix}{name}={value!r} is not allowed; use {wanted}.")
