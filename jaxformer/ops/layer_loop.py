"""Running blocks one after another: as they are, rematerialised, or as one compiled loop."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxformer.errors import InputError
from jaxformer.ops.compute import Compute


def run_layers(
    stack: nn.Module,
    names: Sequence[str],
    new_block: Callable[..., nn.Module],
    through: Callable[[str, Any, Array], Array],
    x: Array,
    compute: Compute,
    *,
    shared: bool,
    custom: bool,
    plainly: bool,
) -> Array:
    """`x = through(name, new_block(name=name), x)` for each name, within `stack`'s compact method.

    Args:
        shared: the first block serves all layers.
        custom: the blocks have a researcher's parts.
        plainly: something of each layer's own, such as its KV cache or an activation, has to come out.
    """
    plainly = plainly or stack.is_initializing()
    if compute.scan_layers and not plainly and not shared:
        if custom:
            raise InputError("scan_layers cannot tell a custom layer which block it is in; turn it off.")
        apply = functools.partial(new_block(parent=None).apply, method=lambda block, x: through(names[0], block, x))
        return _scan(stack, names, apply, x, compute)
    for name in names:
        if name == names[0] or not shared:
            block = new_block(name=name)

        def layer(block: nn.Module, x: Array, name: str = name) -> Array:
            return through(name, block, x)

        x = (nn.remat(layer) if compute.remat and not plainly else layer)(block, x)
    return x


def _scan(stack: nn.Module, names: Sequence[str], apply: Callable[..., Any], x: Array, compute: Compute) -> Array:
    """One loop for each run of layers with like parameters: all of them, unless LoRA adapts only some."""

    def layer(x: Array, own: tuple[Any, dict[str, Array]]) -> tuple[Array, None]:
        params, keys = own
        return apply({"params": params}, x, rngs=keys), None

    body: Any = jax.checkpoint(layer, prevent_cse=False) if compute.remat else layer
    for _, alike in itertools.groupby((stack.get_variable("params", name) for name in names), jax.tree.structure):
        layers, keys = list(alike), {}
        if stack.has_rng("dropout"):
            keys["dropout"] = jax.random.split(stack.make_rng("dropout"), len(layers))
        x, _ = jax.lax.scan(body, x, (jax.tree.map(lambda *each: jnp.stack(each), *layers), keys))
    return x
