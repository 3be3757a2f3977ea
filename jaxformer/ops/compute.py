"""How the mathematics is computed: the precision of matrix products and the choice of attention kernel."""

import dataclasses
import functools
import typing
from typing import Literal

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float

from jaxformer.errors import InputError

Precision = Literal["float32", "bfloat16"]
Kernel = Literal["cudnn", "splash"]
FEW_ROWS = 64
T = typing.TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Compute:
    """Static choices that change speed, never parameters. The default is the plain path.

    With `precision="bfloat16"` the operands of matrix products are rounded to bfloat16. Their sums, and all else
    (weights, norms, softmax, losses), stay float32. That path has reverse-mode derivatives only.

    Attributes:
        blockwise_attention: never hold all the scores of a long sequence, and skip most that causality hides.
        attention_kernel: a GPU's or a TPU's fused kernel, for bfloat16 attention wherever shape and mask allow.
        remat: keep only each block's input for the gradient, and compute the rest again.
        scan_layers: compile one block and loop over the layers.
    """

    precision: Precision = "float32"
    blockwise_attention: bool = False
    attention_kernel: Kernel | None = None
    remat: bool = False
    scan_layers: bool = False

    def __post_init__(self) -> None:
        if self.precision not in typing.get_args(Precision):
            raise InputError(f"precision={self.precision!r} is not allowed; use float32 or bfloat16.")
        if self.attention_kernel not in (None, *typing.get_args(Kernel)):
            raise InputError(f"attention_kernel={self.attention_kernel!r} is not allowed; use cudnn, splash or None.")


def matmul(
    a: Float[Array, "*batch m k"], b: Array, precision: Precision = "float32", transpose_b: bool = False
) -> Float[Array, "*batch m n"]:
    """`a @ b` or `a @ bᵀ`, where `b` is one matrix or has the same batch axes as `a`."""
    if b.ndim == 2 and a.ndim != 2:  # with batch axes, the gradient of `b` would start by transposing `a`
        return matmul(a.reshape(-1, a.shape[-1]), b, precision, transpose_b).reshape(*a.shape[:-1], -1)
    if b.ndim == 2:  # so that both gradients are taken at once, and what they read is freed
        a, b = pinned((a, b))
    few_rows = a.shape[-2] <= (FEW_ROWS if b.ndim == 2 else 1) < b.shape[-2]
    if transpose_b and few_rows and jax.default_backend() == "cpu":
        return fenced(matmul(b, a, precision, transpose_b=True)).mT  # a CPU first copies the right operand
    if precision == "float32":
        # Left to themselves, GPUs and TPUs round float32 operands to fewer bits.
        if a.ndim == 2 and b.ndim == 2:
            return jax.lax.dot_general(a, b, (((1,), (int(transpose_b),)), ((), ())), precision="highest")
        return jnp.matmul(a, b.mT if transpose_b else b, precision="highest")
    return _bfloat16_product(a, b, transpose_b)


def _product(a: Array, b: Array, transpose_b: bool) -> Array:
    batch = tuple(range(a.ndim - 2))
    axes = ((a.ndim - 1,), (b.ndim - (1 if transpose_b else 2),)), (batch, batch)
    return pinned(jax.lax.dot_general(rounded(a), rounded(b), axes, preferred_element_type=jnp.float32))


def rounded(x: Array, precision: Precision = "bfloat16") -> Array:
    """`x` as a product reads it. In bfloat16 it lies row by row, or XLA's CPU backend would widen it or fail."""
    if precision == "float32":
        return x
    x = x.astype(jnp.bfloat16)
    return pinned(with_layout_constraint(x, Layout(tuple(range(x.ndim))))) if jax.default_backend() == "cpu" else x


def pinned(x: T) -> T:
    """`x`, computed once. XLA's CPU backend would repeat cheap operations, such as residual sums, in each reader."""
    return jax.lax.optimization_barrier(x) if jax.default_backend() == "cpu" else x


def fenced(x: Array) -> Array:
    """`x`, hidden from XLA's CPU backend, whose sums run up to 30 times slower with earlier operations merged in."""
    return pinned(x.ravel()).reshape(x.shape) if jax.default_backend() == "cpu" else x


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def spread(x: Array, shape: tuple[int, ...]) -> Array:
    """`x` broadcast to `shape`. Its gradient is a sum, which is `fenced`."""
    return jnp.broadcast_to(x, shape)


@spread.defjvp
def _spread_derivative(shape: tuple[int, ...], primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return spread(primals[0], shape), fenced(jnp.broadcast_to(tangents[0], shape))


# Automatic differentiation would multiply float32 gradients, which forgoes the fast instructions.
_bfloat16_product = jax.custom_vjp(_product, nondiff_argnums=(2,))


def _forward(a: Array, b: Array, transpose_b: bool) -> tuple[Array, tuple[Array, Array]]:
    # Weights stay in memory anyway, so a rounded copy of them is not kept.
    a, b = a.astype(jnp.bfloat16), b if b.ndim == 2 else b.astype(jnp.bfloat16)
    return _product(a, b, transpose_b), (a, b)


def _backward(transpose_b: bool, operands: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    (a, b), gradient = pinned((operands, gradient))  # or the compiler would round and transpose early, and keep that
    to_a = _product(gradient, b, not transpose_b)
    left, right = (gradient, a) if transpose_b else (a, gradient)
    if left.size > 2 * right.size + 2 * b.size:  # two small transpositions cost less than a large one
        return to_a, _product(right.mT, left, False).mT
    return to_a, _product(left.mT, right, False)


_bfloat16_product.defvjp(_forward, _backward)
