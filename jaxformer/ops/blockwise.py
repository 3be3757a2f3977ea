"""Attention on blocks of queries, which never holds all the scores."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

BANDS = 4

Heads = Float[Array, "*batch heads length size"]


def blockwise(
    attend: Callable[..., Array], queries: Heads, keys: Heads, values: Heads, *tables: Any, triangular: bool, block: int
) -> Heads:
    """`attend(start, queries, keys, values, *tables)` on each block. A table is None or `[..., #queries, #keys]`.

    Under a `triangular` mask the blocks form a few bands, each given only the keys before its end: 5/8 of the work. A
    band is a loop whose scores are recomputed for the gradient, so memory is linear in the length and compile time
    constant.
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
            return jax.checkpoint(one_block, static_argnums=0)(start, *rows)
        blocks = jax.tree.map(lambda x: jnp.moveaxis(x.reshape(*x.shape[:-2], count, block, -1), -3, 0), rows)
        body = jax.checkpoint(lambda arguments: one_block(*arguments), prevent_cse=False)
        results = jnp.moveaxis(jax.lax.map(body, [np.arange(start, stop, block), *blocks]), 0, -3)
        return results.reshape(*results.shape[:-3], stop - start, -1)

    return jnp.concatenate(list(map(band, edges, edges[1:])), axis=-2)
