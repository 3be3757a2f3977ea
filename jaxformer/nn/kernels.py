"""Ways to compute attention without holding all its scores. `Attention.attend` picks one."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxformer.nn.positions import causal_mask
from jaxformer.ops.compute import Kernel

BANDS = 4

Heads = Float[Array, "*batch heads length size"]


class Rules(NamedTuple):
    """A mask that is no more than causality and padding, as the two of them."""

    causal: bool
    real_keys: Bool[Array, "*batch keys"] | None


def blockwise(
    attend: Callable[..., Array], queries: Heads, keys: Heads, values: Heads, *tables: Any, causal: bool, block: int
) -> Heads:
    """`attend(start, queries, keys, values, *tables)` on blocks of queries. Tables are `[..., #queries, keys]`.

    If `causal`, the blocks form a few bands, each given only the keys before its end: 5/8 of the work. A band is a
    loop whose scores are recomputed for the gradient, so memory is linear in the length and compile time constant.
    """
    whole, length = queries.shape[-2] // block, queries.shape[-2]
    bands = max(min(BANDS if causal else 1, whole), 1)
    edges = sorted({whole * band // bands * block for band in range(bands + 1)} | {length})

    def band(start: int, stop: int) -> Array:
        seen, count = slice(stop if causal else None), math.ceil((stop - start) / block)
        cut = [None if table is None else table[..., seen] for table in tables]
        visible = keys[..., seen, :], values[..., seen, :]

        def rows(x: Array | None) -> Array | None:
            return None if x is None or x.shape[-2] < length else x[..., start:stop, :]

        def one(first: Any, queries: Any, *own: Array | None) -> Array:
            return attend(first, queries, *visible, *(c if o is None else o for c, o in zip(cut, own, strict=True)))

        parts = [rows(x) for x in (queries, *cut)]
        if count == 1:
            return jax.checkpoint(one, static_argnums=0)(start, *parts)
        parts = jax.tree.map(lambda x: jnp.moveaxis(x.reshape(*x.shape[:-2], count, block, -1), -3, 0), parts)
        again = jax.checkpoint(lambda parts: one(*parts), prevent_cse=False)
        results = jnp.moveaxis(jax.lax.map(again, [np.arange(start, stop, block), *parts]), 0, -3)
        return results.reshape(*results.shape[:-3], stop - start, -1)

    return jnp.concatenate(list(map(band, edges, edges[1:])), axis=-2)


def fits(kernel: Kernel, queries: Heads, keys: Heads, values: Heads) -> bool:
    """Whether a fused kernel takes these shapes."""
    size, lengths = queries.shape[-1], (queries.shape[-2], keys.shape[-2])
    if kernel == "cudnn":
        return size == values.shape[-1] and size % 8 == 0 and size <= 128 and all(n % 2 == 0 for n in lengths)
    return all(n % 128 == 0 for n in lengths)


def fused(kernel: Kernel, queries: Heads, keys: Heads, values: Heads, rules: Rules, scale: float) -> Heads:
    """Attention in bfloat16 by a GPU's or a TPU's own kernel."""
    batch, real = queries.shape[:-3], rules.real_keys
    flat = [x.reshape(-1, *x.shape[-3:]).astype(jnp.bfloat16) for x in (queries * scale, keys, values)]
    if real is not None:
        real = jnp.broadcast_to(real, (*batch, keys.shape[-2])).reshape(-1, keys.shape[-2])
    result = (_cudnn if kernel == "cudnn" else _splash)(flat[0], flat[1], flat[2], Rules(rules.causal, real))
    if real is not None:  # for a query that sees no key, the kernels give the mean of the values
        sees = jnp.cumsum(real, axis=-1) > 0 if rules.causal else real.any(axis=-1, keepdims=True)
        result = jnp.where(sees[:, None, :, None], result, 0)
    return result.astype(jnp.float32).reshape(*batch, *result.shape[1:])


def _cudnn(queries: Array, keys: Array, values: Array, rules: Rules) -> Array:
    mask, shape = None, (len(queries), 1, queries.shape[-2], keys.shape[-2])
    if rules.real_keys is not None:
        mask = jnp.broadcast_to(rules.real_keys[:, None, None, :], shape)
        mask = mask & causal_mask(shape[2]) if rules.causal else mask
    inputs = [x.swapaxes(1, 2) for x in (queries, keys, values)]
    options: dict[str, Any] = {"mask": mask, "is_causal": rules.causal and mask is None, "scale": 1.0}
    return jax.nn.dot_product_attention(*inputs, **options, implementation="cudnn").swapaxes(1, 2)


def _splash(queries: Array, keys: Array, values: Array, rules: Rules) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    shape = queries.shape[-2], keys.shape[-2]
    rows, columns = (math.gcd(length, 512) for length in shape)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([(splash.CausalMask if rules.causal else splash.FullMask)(shape)] * queries.shape[1]),
        block_sizes=splash.BlockSizes(
            rows, columns, block_q_dkv=rows, block_kv_dkv=columns, block_q_dq=rows, block_kv_dq=columns
        ),
        interpret=jax.default_backend() != "tpu",
    )
    segments = None
    if rules.real_keys is not None:  # every query is in the segment of the real keys
        segments = splash.SegmentIds(jnp.ones((len(queries), shape[0]), jnp.int32), rules.real_keys.astype(jnp.int32))
    return jax.vmap(kernel)(queries, keys, values, segments)
