"""Reading and replacing activations at the named points of the forward pass."""

import collections
import fnmatch
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxtyping import Array

from jaxformer import taps
from jaxformer.errors import InputError, suggest


def _apply(
    model: Any, variables: Any, inputs: tuple, options: dict, visitors: Mapping[str, Callable[[str, Array], Array]]
) -> Any:
    names: list[str] = []

    def visit(name: str, value: Array) -> Array:
        names.append(name)
        for pattern, visitor in visitors.items():
            if fnmatch.fnmatchcase(name, pattern):
                value = visitor(name, value)
        return value

    with taps.listen(visit):
        output = model.apply(variables, *inputs, **options)
    for pattern in visitors:
        if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
            raise InputError(f"the model has no activation {pattern}; {suggest(pattern, names)}")
    return output


def capture(
    model: Any, variables: Any, *inputs: Any, names: Iterable[str], **options: Any
) -> tuple[Any, dict[str, Array]]:
    """`model.apply`, and the activations whose names match one of `names`, in which `*` stands for any text."""
    captured: dict[str, Array] = collections.OrderedDict()  # jit would sort a plain dict

    def keep(name: str, value: Array) -> Array:
        captured.setdefault(name, value)  # a custom layer may pass one point twice
        return value

    patterns = [names] if isinstance(names, str) else names
    return _apply(model, variables, inputs, options, dict.fromkeys(patterns, keep)), captured


def patch(
    model: Any, variables: Any, *inputs: Any, edits: Mapping[str, Callable[[Array], Array]], **options: Any
) -> Any:
    """`model.apply`, with each activation that matches a name in `edits` replaced by that function's result."""

    def checked(edit: Callable[[Array], Array]) -> Callable[[str, Array], Array]:
        def visitor(name: str, value: Array) -> Array:
            new = edit(value)
            if (shape := getattr(new, "shape", None)) != value.shape:
                raise InputError(f"the edit of {name} returned shape {shape}; it must keep {value.shape}.")
            return new

        return visitor

    return _apply(model, variables, inputs, options, {name: checked(edit) for name, edit in edits.items()})
