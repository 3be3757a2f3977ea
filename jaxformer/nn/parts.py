"""What lets a researcher's own parts take part: declared roles, the layer's index, and the keywords of the models."""

import contextlib
import functools
import re
import typing
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Literal

import flax.linen as nn

from jaxformer.config import ModelConfig
from jaxformer.errors import InputError
from jaxformer.ops.attend import CPU_BLOCK

Role = Literal["embedding", "head", "matrix", "vector"]
ROLES: tuple[Role, ...] = typing.get_args(Role)

_declared: ContextVar[dict[str, Role] | None] = ContextVar("declared", default=None)
_stock_calls: ContextVar[list[None] | None] = ContextVar("stock_calls", default=None)


class DeclaresRoles(nn.Module):
    """A module whose `self.param` also takes `role=`, which tells the trainer how to treat the parameter."""

    @nn.nowrap
    def param(self, name: str, init_fn: Callable[..., Any], *args: Any, role: Role | None = None, **kwargs: Any) -> Any:
        if role not in (None, *ROLES):
            raise InputError(f"the parameter {name} has role={role!r}; use one of {', '.join(ROLES)}.")
        value = super().param(name, init_fn, *args, **kwargs)
        if role in ("matrix", "head", "embedding") and len(getattr(value, "shape", (1, 1))) < 2:
            raise InputError(f"the parameter {name} has role={role!r}, but shape {value.shape}; use role='vector'.")
        declared = _declared.get()
        if role is not None and declared is not None:
            declared["/".join((*self.path, name))] = role
        return value


@contextlib.contextmanager
def declared_roles() -> Iterator[dict[str, Role]]:
    """Yields the roles that are declared within, under their parameters' names."""
    declared: dict[str, Role] = {}
    token = _declared.set(declared)
    try:
        yield declared
    finally:
        _declared.reset(token)


def layer_index(module: nn.Module) -> int | None:
    """The number of the block that `module` is, or is part of, counted from 0 in its stack. None outside the blocks."""
    numbers = [int(match[1]) for name in module.path if (match := re.fullmatch(r"block_(\d+)", name))]
    if not numbers:
        return None
    owner: Any = module
    while owner is not None:
        if getattr(getattr(owner, "config", None), "share_layers", False):
            raise InputError("with model.share_layers one block is all the layers, so it has no layer_index.")
        owner = owner.parent if isinstance(owner.parent, nn.Module) else None
    return numbers[0]


class TakesParts(nn.Module):
    """A module that takes `block=` and `norm=`, and keeps them in the fields `block_part` and `norm_part`.

    Flax would forbid a subclass to have a submodule, method or field of the same name as a field, and `self.norm` is
    a common one. `module.norm` gives the part unless the subclass has its own.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        initialise = cls.__init__

        @functools.wraps(initialise)
        def with_keywords(self: Any, *args: Any, **fields: Any) -> None:
            for name in {"block", "norm"} & fields.keys() - self.__dataclass_fields__.keys():
                fields[f"{name}_part"] = fields.pop(name)
            initialise(self, *args, **fields)

        cls.__init__ = with_keywords  # type: ignore[method-assign]

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name not in ("block", "norm"):
                raise
            return getattr(self, f"{name}_part")


def note_stock_attend() -> None:
    """Tell `expecting_stock_attend` that it has been called."""
    if (calls := _stock_calls.get()) is not None:
        calls.append(None)


@contextlib.contextmanager
def expecting_stock_attend(layer: Any, context: Any, length: int) -> Iterator[None]:
    """Warn of what a subclass's `attend` goes without, if it does not call the stock one."""
    calls: list[None] = []
    token = _stock_calls.set(calls)
    try:
        yield
    finally:
        _stock_calls.reset(token)
    config: ModelConfig = layer.config
    duties = {
        "apply the position bias, context.bias": context.bias is not None,
        "apply model.attention_scale": config.attention_scale is not None,
        "apply attention dropout": context.train and config.dropout_at("attention") > 0,
        "keep its memory linear in the length": layer.compute.blockwise_attention and length > CPU_BLOCK,
    }
    if not calls and not layer.attends_alone and any(duties.values()):
        warnings.warn(
            f"{type(layer).__name__}.attend does not call super().attend, so it must itself "
            f"{'; '.join(duty for duty, due in duties.items() if due)}. Call super().attend, with score_mod= to "
            "change the scores; or set attends_alone = True on the class if it does all that it should.",
            stacklevel=1,
        )
