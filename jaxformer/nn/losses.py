"""Cross-entropy: from logits, or straight from hidden states without ever holding all the logits."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxformer.nn.compute import Precision, matmul
from jaxformer.nn.functions import widen

Product = Callable[[Array, Array], Array]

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
    product, head = (
        functools.partial(matmul, precision=precision, transpose_b=tied),
        (kernel.T if tied else kernel, bias),
    )
    return _chunked(smoothing, product, split(hidden), head, split(targets), split(widen(weights)))


def _logits(hidden: Array, head: tuple[Array, Array | None], product: Product) -> Array:
    kernel, bias = head
    logits = product(hidden, kernel)
    return logits if bias is None else logits + bias


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _chunked(smoothing: float, product: Product, hidden: Array, head: Any, targets: Array, weights: Array) -> Array:
    def loss(chunk: tuple[Array, Array, Array]) -> Array:
        return summed_cross_entropy(_logits(chunk[0], head, product), *chunk[1:], smoothing)

    return jax.lax.map(loss, (hidden, targets, weights)).sum()


def _forward(
    smoothing: float, product: Product, hidden: Array, head: Any, targets: Array, weights: Array
) -> tuple[Array, Any]:
    def visit(head_gradient: Any, chunk: Any) -> Any:
        hidden, targets, weights = chunk
        logits, pull_back = jax.vjp(functools.partial(_logits, product=product), hidden, head)
        vocab = logits.shape[-1]
        wanted = (1 - smoothing) * (jnp.arange(vocab) == targets[:, None]) + smoothing / vocab
        largest = logits.max(axis=-1, keepdims=True)
        terms = jnp.exp(logits - largest)
        total = terms.sum(axis=-1, keepdims=True)
        to_hidden, to_head = pull_back(weights[:, None] * (terms * (1 / total) - wanted))
        loss = jnp.sum(weights * ((largest + jnp.log(total))[:, 0] - _target_logit(logits, targets, smoothing)))
        return jax.tree.map(jnp.add, head_gradient, to_head), (loss, to_hidden)

    zeros = jax.tree.map(jnp.zeros_like, head)
    results: Any = jax.lax.scan(visit, zeros, (hidden, targets, weights))
    head_gradient, (losses, hidden_gradient) = results
    return losses.sum(), (hidden_gradient, head_gradient)


def _backward(smoothing: float, product: Product, gradients: Any, scale: Array) -> tuple[Any, ...]:
    return *jax.tree.map(lambda gradient: gradient * scale, gradients), None, None


_chunked.defvjp(_forward, _backward)
