"""Small functions without parameters: softmax, norms, activations and dropout."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxformer.errors import InputError
from jaxformer.ops.compute import fenced, spread

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu_squared": lambda x: jnp.square(jax.nn.relu(x)),
    "swiglu": jax.nn.silu,
    "geglu": functools.partial(jax.nn.gelu, approximate=True),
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
    if mask is not None and jnp.asarray(mask).dtype != bool:
        raise InputError("a mask must be boolean, True where a value counts; to add to attention's scores, use bias=.")
    x = widen(x) if mask is None else jnp.where(mask, widen(x), -jnp.inf)
    if not (isinstance(temperature, float) and temperature == 1):
        cold = temperature == 0
        x = x - _largest(x, axis)
        x = jnp.where(cold & (x < 0), -jnp.inf, x / jnp.where(cold, 1, temperature))
    return _softmax(x, axis)


def _largest(x: Array, axis: int) -> Array:
    return jnp.max(jax.lax.stop_gradient(x), axis, keepdims=True, initial=jnp.finfo(x.dtype).min)


# Softmax and the norm state their derivatives in terms of their results. That halves what training has to keep.
@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _softmax(x: Array, axis: int) -> Array:
    terms = jnp.exp(x - _largest(x, axis))
    return terms * (
        1 / jnp.maximum(fenced(terms).sum(axis, keepdims=True), 1)
    )  # the sum is 0 if all is masked, else >= 1


@_softmax.defjvp
def _softmax_derivative(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = _softmax(primals[0], axis)
    change = y * tangents[0]
    return y, change - y * fenced(jnp.broadcast_to(change.sum(axis, keepdims=True), y.shape))


def rms_norm(x: Float[Array, "*batch features"], epsilon: float = 1e-5) -> Float[Array, "*batch features"]:
    """x / √(mean(x²) + ε) (Zhang and Sennrich, 2019)."""
    return _normalised(widen(x), epsilon)[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _normalised(x: Array, epsilon: float) -> tuple[Array, Array]:
    scale = jax.lax.rsqrt(jnp.mean(fenced(jnp.square(x)), axis=-1, keepdims=True) + epsilon)
    return x * scale, scale


@_normalised.defjvp
def _normalised_derivative(epsilon: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple, tuple]:
    y, scale = _normalised(primals[0], epsilon)
    change = tangents[0] * scale
    along = jnp.mean(y * change, axis=-1, keepdims=True)
    return (y, scale), (change - y * fenced(jnp.broadcast_to(along, y.shape)), -scale * along)


def layer_norm(x: Float[Array, "*batch features"], epsilon: float = 1e-5) -> Float[Array, "*batch features"]:
    """(x - mean) / √(variance + ε) (Ba et al., 2016)."""
    x = widen(x)
    return rms_norm(x - spread(x.mean(axis=-1, keepdims=True), x.shape), epsilon)


def dropout(x: Float[Array, "*shape"], rate: float, key: PRNGKeyArray) -> Float[Array, "*shape"]:
    """Zero each entry with probability `rate` and scale the rest to keep the mean (Srivastava et al., 2014).

    The mask is a keyed hash of each entry's index. That fuses into the neighbouring operations, whereas
    `jax.random.bernoulli` costs a CPU more than the matrix product that made `x`.
    """
    words = jax.random.key_data(key)
    bits = jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape)
    for word in words[0], words[-1]:
        bits = _scramble(bits ^ _scramble(word + jnp.uint32(0x9E3779B9)))
    return jnp.where(bits >= jnp.uint32(int(rate * 2**32)), x / (1 - rate), 0)


def _scramble(bits: Array) -> Array:
    """MurmurHash3's finaliser: each input bit flips each output bit half of the time."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
