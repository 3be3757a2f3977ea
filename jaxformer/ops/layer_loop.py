"""Running blocks one after another: as they are, rematerialised, or as one compiled loop."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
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
    kinds: Sequence[Any],
) -> Array:
    """`x = through(name, new_block(name=name), x)` for each name, within `stack`'s compact method.

    Args:
        shared: the first block serves all layers.
        custom: the blocks have a researcher's parts.
        plainly: something of each layer's own, such as its KV cache or an activation, has to come out.
        kinds: for each name; equal where `through` does the same.
    """
    plainly = plainly or stack.is_initializing()
    if compute.scan_layers and not plainly and not shared:
        if custom:
            raise InputError("scan_layers cannot tell a custom layer which block it is in; turn it off.")
        layers: list[Any] = [
            (name, stack.get_variable("params", name), kind) for name, kind in zip(names, kinds, strict=True)
        ]
        for _, alike in itertools.groupby(layers, lambda layer: (jax.tree.structure(layer[1]), layer[2])):
            (first, *_), params, _ = zip(*alike, strict=True)
            apply = functools.partial(new_block(parent=None).apply, method=lambda *given, n=first: through(n, *given))
            x = _scan(stack, params, apply, x, compute)
        return x
    for name in names:
        if name == names[0] or not shared:
            block = new_block(name=name)

        def layer(block: nn.Module, x: Array, name: str = name) -> Array:
            return through(name, block, x)

        x = (nn.remat(layer) if compute.remat and not plainly else layer)(block, x)
    return x


def _scan(stack: nn.Module, layers: Sequence[Any], apply: Callable[..., Any], x: Array, compute: Compute) -> Array:
    """One loop over layers that are alike. What they sow, `stack` sows in their place."""

    def layer(x: Array, own: tuple[Any, dict[str, Array]]) -> tuple[Array, Any]:
        params, keys = own
        return apply({"params": params}, x, rngs=keys, mutable=nn.DenyList(("params", "intermediates")))

    body: Any = jax.checkpoint(layer, prevent_cse=False) if compute.remat else layer
    keys = {"dropout": jax.random.split(stack.make_rng("dropout"), len(layers))} if stack.has_rng("dropout") else {}
    x, sown = jax.lax.scan(body, x, (jax.tree.map(lambda *each: jnp.stack(each), *layers), keys))
    for (collection, *_, name), (values,) in flatten_dict(sown).items():
        for value in values:
            stack.sow(collection, name, value)
    return x
