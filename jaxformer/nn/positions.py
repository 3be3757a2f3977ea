"""Where each token stands, and what it may attend to."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int


def token_positions(mask: Bool[Array, "*batch length"]) -> Int[Array, "*batch length"]:
    """The number of real tokens before each one, so that padding shifts nothing."""
    return jnp.maximum(jnp.cumsum(mask, axis=-1) - 1, 0)


def causal_mask(queries: int, keys: int | None = None, offset: int | Array = 0) -> Bool[Array, "queries keys"]:
    """True where the key is not after the query. The first query stands at key number `offset`."""
    return jnp.arange(queries if keys is None else keys) <= jnp.arange(queries)[:, None] + offset


def padding_mask(mask: Bool[Array, "*batch keys"]) -> Bool[Array, "*batch 1 keys"]:
    """Lets every query see the real keys. Masks combine with `&`."""
    return mask[..., None, :]


def _angles(positions: Int[ArrayLike, "*shape"], features: int, base: float) -> Float[Array, "*shape half"]:
    return jnp.asarray(positions)[..., None] * jnp.asarray(base ** -(np.arange(0, features, 2) / features))


def sinusoidal_positions(
    positions: Int[ArrayLike, "*shape"], d_model: int, base: float = 10_000.0
) -> Float[Array, "*shape d_model"]:
    """sin(p / base^(2i/d)) at feature 2i and its cosine at 2i + 1 (Vaswani et al., 2017, section 3.5)."""
    angles = _angles(positions, d_model, base)
    pairs = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1)
    return pairs.reshape(*angles.shape[:-1], -1)[..., :d_model]


def rotary(
    x: Float[Array, "*batch length features"], positions: Int[ArrayLike, "*#batch length"], base: float = 10_000.0
) -> Float[Array, "*batch length features"]:
    """Turn features i and i + d/2 together by the angle p / base^(2i/d) (Su et al., 2021)."""
    angles = _angles(positions, x.shape[-1], base)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
