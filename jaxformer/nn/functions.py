"""Small functions without parameters: softmax, norms, activations and dropout."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu_squared": lambda x: jnp.square(jax.nn.relu(x)),
    "swiglu": jax.nn.silu,
}


def widen(x: ArrayLike) -> Array:
    """`x` as float32 or wider: sums of many bfloat16 terms stall, since bfloat16 has no 257."""
    x = jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def softmax(
    x: Float[ArrayLike, "..."],
    axis: int = -1,
    temperature: float | Array = 1.0,
    mask: Bool[Array, "..."] | None = None,
) -> Float[Array, "..."]:
    """exp(x / T) / Σ exp(x / T) over the entries that `mask` keeps; zeros where it keeps none.

    At temperature 0 the largest entries share the probability evenly.
    """
    x = widen(x) if mask is None else jnp.where(mask, widen(x), -jnp.inf)
    largest = jnp.max(jax.lax.stop_gradient(x), axis, keepdims=True, initial=jnp.finfo(x.dtype).min)
    x = x - largest
    if isinstance(temperature, float) and temperature == 1:
        terms = jnp.exp(x)
    else:
        cold = temperature == 0
        terms = jnp.where(cold, x == 0, jnp.exp(x / jnp.where(cold, 1, temperature)))
    total = terms.sum(axis, keepdims=True)
    return terms / jnp.where(total == 0, 1, total)


def rms_norm(x: Float[Array, "*batch features"], epsilon: float = 1e-5) -> Float[Array, "*batch features"]:
    """x / √(mean(x²) + ε) (Zhang and Sennrich, 2019)."""
    x = widen(x)
    return x * jax.lax.rsqrt(jnp.mean(jnp.square(x), axis=-1, keepdims=True) + epsilon)


def layer_norm(x: Float[Array, "*batch features"], epsilon: float = 1e-5) -> Float[Array, "*batch features"]:
    """(x - mean) / √(variance + ε) (Ba et al., 2016)."""
    x = widen(x)
    return rms_norm(x - x.mean(axis=-1, keepdims=True), epsilon)


def dropout(x: Float[Array, "*shape"], rate: float, key: PRNGKeyArray) -> Float[Array, "*shape"]:
    """Zero each entry with probability `rate` and scale the rest to keep the mean (Srivastava et al., 2014).

    The mask is a keyed hash of each entry's index. That fuses into the neighbouring operations, whereas
    `jax.random.bernoulli` costs a CPU more than the matrix product that made `x`.
    """
    words = jax.random.bits(key, (2,), jnp.uint32)
    bits = jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape)
    for word in words[0], words[1]:
        bits = _scramble(bits ^ word)
    return jnp.where(bits >= jnp.uint32(int(rate * 2**32)), x / (1 - rate), 0)


def _scramble(bits: Array) -> Array:
    """MurmurHash3's finaliser: each input bit flips each output bit half of the time."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
