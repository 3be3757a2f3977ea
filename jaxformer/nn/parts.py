"""What lets a researcher's own parts take part: declared roles, the layer's index, and the keywords of the models."""

import contextlib
import re
import typing
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Literal

import flax.linen as nn

from jaxformer.config import ModelConfig, derived
from jaxformer.errors import InputError
from jaxformer.ops.attend import takes_blocks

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
        if role is not None and declared is not None and self.is_initializing():  # a frozen model is not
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


def build_block(block: Callable[..., nn.Module], parts: dict[str, Any], *arguments: Any, **options: Any) -> nn.Module:
    """A block with the model's other custom parts, which only a subclass of `Block` takes."""
    try:
        return block(*arguments, **parts, **options)
    except TypeError as error:
        if not any(f"keyword argument '{name}'" in str(error) for name in parts):
            raise
        raise InputError(f"the block does not take {'=, '.join(parts)}=; make it a subclass of jf.nn.Block.") from error


def enter_stock_attend(context: Any, queries: int, keys: int) -> None:
    """Refuse a mask that describes other tokens than these, and tell `expecting_stock_attend` of the call."""
    mask = context.visibility
    described = [] if mask.real_keys is None else [(mask.real_keys.shape[-1], keys)]
    if mask.segments is not None:
        described += [(mask.segments.shape[-1], queries), (mask.segments.shape[-1], keys)]
    if mask.causal and context.positions is not None and context.key_positions is not None:
        described += [(context.positions.shape[-1], queries), (context.key_positions.shape[-1], keys)]
    if any(expected != found for expected, found in described):
        raise InputError(
            f"attend has {queries} queries and {keys} keys, which are not those that its context's mask describes; "
            "give it a mask for them, with dataclasses.replace(context, mask=...)."
        )
    if (calls := _stock_calls.get()) is not None:
        calls.append(None)


@contextlib.contextmanager
def expecting_stock_attend(layer: Any, context: Any, length: int) -> Iterator[None]:
    """Refuse a subclass's `attend` that would go without a part of the config, by not calling the stock one."""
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
        "divide the scores by muP's further factor": derived.width_ratio(config) != 1 and not config.head_dim,
        "apply attention dropout": context.train and config.dropout_at("attention") > 0,
    }
    if calls or layer.attends_alone:
        return
    own = f"{type(layer).__name__}.attend does not call super().attend"
    way_out = (
        "Call it, with score_mod= to change the scores; or set attends_alone = True on the class if that is meant."
    )
    if due := [duty for duty, is_due in duties.items() if is_due]:
        raise InputError(f"{own}, so it must itself {'; '.join(due)}. {way_out}")
    if takes_blocks(length, context.visibility, layer.compute):
        warnings.warn(f"{own}, so it must itself keep its memory linear in the length. {way_out}", stacklevel=1)
