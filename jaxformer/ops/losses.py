"""Cross-entropy straight from hidden states, without ever holding all the logits."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxformer.ops.compute import Compute, Precision
from jaxformer.ops.matmuls import matmul, rounded
from jaxformer.ops.reductions import widen

CPU_CHUNK, ACCELERATOR_CHUNK = 512, 4096  # tokens; a CPU's chunk should stay near its cache


def target_logit(logits: Array, targets: Array, smoothing: float) -> Array:
    """Σ qz, where q puts `smoothing` of its weight on all classes evenly and the rest on the target."""
    chosen = jnp.take_along_axis(logits, targets[..., None], axis=-1, mode="fill", wrap_negative_indices=False)[..., 0]
    return (1 - smoothing) * chosen + smoothing * logits.mean(axis=-1) if smoothing else chosen


def chunked_cross_entropy(
    hidden: Float[Array, "*batch d_model"],
    kernel: Float[Array, "d_model vocab"],
    bias: Float[Array, " vocab"] | None,
    targets: Int[Array, "*batch"],
    weights: Array,
    smoothing: float = 0.0,
    precision: Precision = "float32",
    tied: bool = False,
    *,
    compute: Compute | None = None,
) -> Float[Array, ""]:
    """The weighted sum of the cross-entropy of `hidden @ kernel + bias`, a chunk of tokens at a time.

    Each chunk's gradient is taken while its logits exist, so nothing is computed twice. First-order, reverse-mode
    derivatives only; `weights` count as constants. `tied` says that `kernel` is a transposed embedding table, which
    is then read as it lies in memory. `precision` is short for `compute=Compute(precision)`.
    """
    compute = compute or Compute(precision)
    chunks = -(-targets.size // (CPU_CHUNK if compute.target.is_cpu else ACCELERATOR_CHUNK))
    rows = -(-targets.size // chunks)

    def split(x: Array) -> Array:
        x = x.reshape(targets.size, *x.shape[targets.ndim :])
        x = jnp.pad(x, [(0, chunks * rows - targets.size)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(chunks, rows, *x.shape[1:])

    targets = jnp.where(weights != 0, targets, 0)
    head = kernel.T if tied else kernel, bias
    return _chunked(_Options(smoothing, compute, tied), split(hidden), head, split(targets), split(widen(weights)))


class _Options(NamedTuple):
    smoothing: float
    compute: Compute
    tied: bool


def _chunk_loss(options: _Options, kernel: Array, bias: Array | None, chunk: Any) -> tuple[Array, Array]:
    """One chunk's summed loss, and its probabilities."""
    hidden, targets, weights = chunk
    logits = matmul(hidden, kernel, options.compute, options.tied)
    logits = widen(logits if bias is None else logits + bias)
    largest = logits.max(axis=-1, keepdims=True)
    terms = jnp.exp(logits - largest)
    total = terms.sum(axis=-1, keepdims=True)
    losses = (largest + jnp.log(total))[:, 0] - target_logit(logits, targets, options.smoothing)
    return jnp.sum(weights * losses), terms * (1 / total)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(options: _Options, hidden: Array, head: Any, targets: Array, weights: Array) -> Array:
    kernel, bias = rounded(head[0], options.compute), head[1]
    return jax.lax.map(lambda chunk: _chunk_loss(options, kernel, bias, chunk)[0], (hidden, targets, weights)).sum()


def _forward(options: _Options, hidden: Array, head: Any, targets: Array, weights: Array) -> tuple[Array, Any]:
    smoothing, compute, tied = options
    kernel, bias = rounded(head[0], compute), head[1]

    def visit(head_gradient: Any, chunk: Any) -> Any:
        hidden, targets, weights = chunk
        loss, probabilities = _chunk_loss(options, kernel, bias, chunk)
        vocab = probabilities.shape[-1]
        wanted = (1 - smoothing) * (jnp.arange(vocab) == targets[:, None]) + smoothing / vocab
        to_logits = weights[:, None] * (probabilities - wanted)
        to_head = matmul(hidden.T, to_logits, compute), None if bias is None else to_logits.sum(axis=0)
        return jax.tree.map(jnp.add, head_gradient, to_head), (loss, matmul(to_logits, kernel, compute, not tied))

    # The kernel's gradient is added up as [d_model, vocab], so that no chunk of logits is ever transposed.
    zeros = jax.tree.map(jnp.zeros_like, (head[0].T if tied else head[0], bias))
    results: Any = jax.lax.scan(visit, zeros, (hidden, targets, weights))
    (to_kernel, to_bias), (losses, to_hidden) = results
    return losses.sum(), (to_hidden, (to_kernel.T if tied else to_kernel, to_bias))


def _backward(options: _Options, gradients: Any, scale: Array) -> tuple[Any, ...]:
    return *jax.tree.map(lambda gradient: gradient * scale, gradients), None, None


_chunked.defvjp(_forward, _backward)
