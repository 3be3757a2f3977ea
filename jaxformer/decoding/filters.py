"""Edits of logits before a token is chosen. Tokens that tie at a cut-off are all kept."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

Logits = Float[Array, "*batch vocab"]


def top_k(logits: Logits, k: int) -> Logits:
    """Keep the `k` likeliest tokens (Fan et al., 2018)."""
    best, _ = jax.lax.top_k(logits, min(k, logits.shape[-1]))
    return jnp.where(logits < best[..., -1:], -jnp.inf, logits)


def top_p(logits: Logits, p: float | Array) -> Logits:
    """Keep the smallest set of likeliest tokens that has probability `p` or more (Holtzman et al., 2020)."""
    ascending = jnp.sort(logits, axis=-1)
    # Summed from the unlikely end, so that rounding cannot drop anything at p = 1.
    dropped = jnp.cumsum(jax.nn.softmax(ascending), axis=-1)[..., :-1] <= 1 - p
    least_kept = jnp.take_along_axis(ascending, dropped.sum(axis=-1, keepdims=True), axis=-1)
    return jnp.where(logits < least_kept, -jnp.inf, logits)


def min_p(logits: Logits, p: float | Array) -> Logits:
    """Keep the tokens that are at least `p` times as likely as the likeliest (Nguyen et al., 2024)."""
    return jnp.where(logits < logits.max(axis=-1, keepdims=True) + jnp.log(p), -jnp.inf, logits)


def repetition_penalty(logits: Logits, seen: Bool[Array, "*batch vocab"], penalty: float | Array) -> Logits:
    """Divide the positive logits of tokens already seen by `penalty`, and multiply the negative ones."""
    return jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)


def ban(logits: Logits, ids: Int[ArrayLike, " banned"]) -> Logits:
    """Rule out the tokens `ids`."""
    return jnp.where(jnp.zeros(logits.shape[-1], bool).at[jnp.asarray(ids, int)].set(True), -jnp.inf, logits)


def no_repeat_ngram(
    logits: Float[Array, "batch vocab"], tokens: Int[Array, "batch length"], count: Array, n: int
) -> Float[Array, "batch vocab"]:
    """Rule out each token that would repeat `n` in a row of the first `count` tokens (Paulus et al., 2018)."""
    places = jnp.arange(tokens.shape[-1])
    repeats = jnp.broadcast_to((places >= n - 1) & (places < count), tokens.shape)
    for back in range(1, min(n, len(places))):
        repeats &= jnp.roll(tokens, back, axis=-1) == tokens[:, count - back, None]
    return logits.at[jnp.arange(len(tokens))[:, None], tokens].min(jnp.where(repeats, -jnp.inf, jnp.inf))
