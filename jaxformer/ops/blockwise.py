"""Attention on blocks of queries, which never holds all the scores."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxformer.ops.masks import Mask

BANDS = 4

Heads = Float[Array, "*batch heads length size"]


def blockwise(
    attend: Callable[..., Array],
    queries: Heads,
    keys: Heads,
    values: Heads,
    *tables: Any,
    triangular: bool,
    block: int,
    keep_scores: bool = False,
) -> Heads:
    """`attend(start, queries, keys, values, *tables)` on each block. A table is None or `[..., #queries, #keys]`.

    Under a `triangular` mask the blocks form a few bands, each given only the keys before its end: 5/8 of the work. A
    band is a loop whose scores are recomputed for the gradient, so memory is linear in the length and compile time
    constant. With `keep_scores`, a band of one block keeps them instead.
    """
    length = queries.shape[-2]
    whole_blocks = length // block
    bands = max(min(BANDS if triangular else 1, whole_blocks), 1)
    edges = sorted({whole_blocks * band // bands * block for band in range(bands + 1)} | {length})

    def band(start: int, stop: int) -> Array:
        seen, count = slice(stop if triangular else None), math.ceil((stop - start) / block)
        band_keys, band_values = keys[..., seen, :], values[..., seen, :]
        band_tables = [None if table is None else jnp.atleast_2d(table)[..., seen] for table in tables]

        def own_rows(x: Array | None) -> Array | None:
            """None for a table whose one row serves all queries."""
            return None if x is None or x.shape[-2] < length else x[..., start:stop, :]

        def one_block(first: Any, queries: Any, *rows: Array | None) -> Array:
            chosen = (table if own is None else own for table, own in zip(band_tables, rows, strict=True))
            return attend(first, queries, band_keys, band_values, *chosen)

        rows = [own_rows(x) for x in (queries, *band_tables)]
        if count == 1:
            return (one_block if keep_scores else jax.checkpoint(one_block, static_argnums=0))(start, *rows)
        blocks = jax.tree.map(lambda x: jnp.moveaxis(x.reshape(*x.shape[:-2], count, block, -1), -3, 0), rows)
        body = jax.checkpoint(lambda arguments: one_block(*arguments), prevent_cse=False)
        results = jnp.moveaxis(jax.lax.map(body, [np.arange(start, stop, block), *blocks]), 0, -3)
        return results.reshape(*results.shape[:-3], stop - start, -1)

    return jnp.concatenate(list(map(band, edges, edges[1:])), axis=-2)


def window_blocks(window: int, block: int, causal: bool) -> tuple[int, int, int]:
    """(queries in a block, blocks of keys before it, after it) that cover a sliding window."""
    size = block * max(math.ceil((window - 1) / (BANDS * block)), 1)
    reach = math.ceil((window - 1) / size)
    return size, reach, 0 if causal else reach


def sliding(
    attend: Callable[..., Array], queries: Heads, keys: Heads, values: Heads, *tables: Any, mask: Mask, block: int
) -> Heads:
    """`blockwise` under a window: each block gets only the keys near it, so the work is linear in the length.

    `attend` is also told the `first_key` that it is given. Keys beyond the ends are zeros, as are their table entries.
    """
    assert mask.window and isinstance(mask.offset, int)
    length, (size, before, after) = queries.shape[-2], window_blocks(mask.window, block, mask.causal)
    count, span = math.ceil(length / size), before + 1 + after
    first_key = mask.offset - before * size

    def stretch(x: Array, axis: int, first: int, blocks: int) -> Array:
        """So many blocks of `x` from `first` on."""
        widths = [(0, 0, 0)] * x.ndim
        widths[axis] = -first, first + blocks * size - x.shape[axis], 0
        return jax.lax.pad(x, jnp.zeros((), x.dtype), widths)

    def in_blocks(x: Array, first: int, each: int) -> Array:
        """[count, ..., each * size, features]. Slices, since the gradient of a gather would scatter."""
        x = stretch(x, -2, first, count + each - 1).reshape(*x.shape[:-2], -1, size, x.shape[-1])
        return jnp.moveaxis(jnp.concatenate([x[..., i : i + count, :, :] for i in range(each)], axis=-2), -3, 0)

    def part(table: Array, start: Array) -> Array:
        table = jnp.atleast_2d(table)
        for axis, first, each in (-2, 0, 1), (-1, first_key, span):
            if table.shape[axis] > 1:
                table = jax.lax.dynamic_slice_in_dim(
                    stretch(table, axis, first, count + each - 1), start, each * size, axis
                )
        return table

    def one_block(arguments: Any) -> Array:
        start, *heads = arguments
        own = (None if table is None else part(table, start) for table in tables)
        return attend(start, *heads, *own, first_key=first_key + start)

    @jax.checkpoint  # or the gradient would keep the overlapping copies of the keys
    def all_blocks(queries: Array, keys: Array, values: Array) -> Array:
        blocks = in_blocks(queries, 0, 1), in_blocks(keys, first_key, span), in_blocks(values, first_key, span)
        return jax.lax.map(jax.checkpoint(one_block, prevent_cse=False), (np.arange(count) * size, *blocks))

    results = jnp.moveaxis(all_blocks(queries, keys, values), 0, -3)
    return results.reshape(*results.shape[:-3], count * size, -1)[..., :length, :]
