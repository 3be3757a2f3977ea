"""Cross-entropy: from logits, or straight from hidden states without ever holding all the logits."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxformer.nn.functions import widen
from jaxformer.ops.compute import Precision, matmul, rounded

CPU_CHUNK, ACCELERATOR_CHUNK = 512, 4096  # tokens; a CPU's chunk should stay near its cache


def cross_entropy(
    logits: Float[Array, "*batch vocab"], targets: Int[Array, "*batch"], smoothing: float = 0.0
) -> Float[Array, "*batch"]:
    """-log p(target) in nats. `smoothing` moves that share of the target's weight to all classes evenly."""
    logits = widen(logits)
    return jax.nn.logsumexp(logits, axis=-1) - _target_logit(logits, targets, smoothing)


def _target_logit(logits: Array, targets: Array, smoothing: float) -> Array:
    chosen = jnp.take_along_axis(logits, targets[..., None], axis=-1, mode="fill", wrap_negative_indices=False)[..., 0]
    return (1 - smoothing) * chosen + smoothing * logits.mean(axis=-1) if smoothing else chosen


def summed_cross_entropy(
    logits: Float[Array, "*batch vocab"], targets: Int[Array, "*batch"], weights: Array, smoothing: float = 0.0
) -> Float[Array, ""]:
    """The weighted sum of `cross_entropy`. Targets of weight zero are never read."""
    return jnp.sum(weights * cross_entropy(logits, jnp.where(weights != 0, targets, 0), smoothing))


def chunked_cross_entropy(
    hidden: Float[Array, "*batch d_model"],
    kernel: Float[Array, "d_model vocab"],
    bias: Float[Array, " vocab"] | None,
    targets: Int[Array, "*batch"],
    weights: Array,
    smoothing: float = 0.0,
    precision: Precision = "float32",
    tied: bool = False,
) -> Float[Array, ""]:
    """`summed_cross_entropy` of `hidden @ kernel + bias`, a chunk of tokens at a time.

    Each chunk's gradient is taken while its logits exist, so nothing is computed twice. First-order, reverse-mode
    derivatives only; `weights` count as constants. `tied` says that `kernel` is a transposed embedding table, which
    is then read as it lies in memory.
    """
    chunks = -(-targets.size // (CPU_CHUNK if jax.default_backend() == "cpu" else ACCELERATOR_CHUNK))
    rows = -(-targets.size // chunks)

    def split(x: Array) -> Array:
        x = x.reshape(targets.size, *x.shape[targets.ndim :])
        x = jnp.pad(x, [(0, chunks * rows - targets.size)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(chunks, rows, *x.shape[1:])

    targets = jnp.where(weights != 0, targets, 0)
    head = kernel.T if tied else kernel, bias
    return _chunked(_Options(smoothing, precision, tied), split(hidden), head, split(targets), split(widen(weights)))


class _Options(NamedTuple):
    smoothing: float
    precision: Precision
    tied: bool


def _logits(options: _Options, hidden: Array, kernel: Array, bias: Array | None) -> Array:
    logits = matmul(hidden, kernel, options.precision, options.tied)
    return logits if bias is None else logits + bias


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(options: _Options, hidden: Array, head: Any, targets: Array, weights: Array) -> Array:
    kernel = rounded(head[0], options.precision)

    def loss(chunk: tuple[Array, Array, Array]) -> Array:
        return summed_cross_entropy(_logits(options, chunk[0], kernel, head[1]), *chunk[1:], options.smoothing)

    return jax.lax.map(loss, (hidden, targets, weights)).sum()


def _forward(options: _Options, hidden: Array, head: Any, targets: Array, weights: Array) -> tuple[Array, Any]:
    (smoothing, precision, tied), kernel, bias = options, rounded(head[0], options.precision), head[1]

    def visit(head_gradient: Any, chunk: Any) -> Any:
        hidden, targets, weights = chunk
        logits = _logits(options, hidden, kernel, bias)
        vocab = logits.shape[-1]
        wanted = (1 - smoothing) * (jnp.arange(vocab) == targets[:, None]) + smoothing / vocab
        largest = logits.max(axis=-1, keepdims=True)
        terms = jnp.exp(logits - largest)
        total = terms.sum(axis=-1, keepdims=True)
        loss = jnp.sum(weights * ((largest + jnp.log(total))[:, 0] - _target_logit(logits, targets, smoothing)))
        to_logits = weights[:, None] * (terms * (1 / total) - wanted)
        to_head = matmul(hidden.T, to_logits, precision), None if bias is None else to_logits.sum(axis=0)
        return jax.tree.map(jnp.add, head_gradient, to_head), (loss, matmul(to_logits, kernel, precision, not tied))

    # The kernel's gradient is added up as [d_model, vocab], so that no chunk of logits is ever transposed.
    zeros = jax.tree.map(jnp.zeros_like, (head[0].T if tied else head[0], bias))
    results: Any = jax.lax.scan(visit, zeros, (hidden, targets, weights))
    (to_kernel, to_bias), (losses, to_hidden) = results
    return losses.sum(), (to_hidden, (to_kernel.T if tied else to_kernel, to_bias))


def _backward(options: _Options, gradients: Any, scale: Array) -> tuple[Any, ...]:
    return *jax.tree.map(lambda gradient: gradient * scale, gradients), None, None


_chunked.defvjp(_forward, _backward)
