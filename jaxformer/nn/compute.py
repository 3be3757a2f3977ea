"""How the mathematics is computed: the precision of matrix products and the choice of attention kernel."""

import dataclasses
import typing
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxformer.errors import InputError

Precision = Literal["float32", "bfloat16"]


@dataclasses.dataclass(frozen=True)
class Compute:
    """Static choices that change speed, never parameters. The default is the plain path.

    With `precision="bfloat16"` the operands of matrix products are rounded to bfloat16. Their sums, and all else
    (weights, norms, softmax, losses), stay float32. That path has reverse-mode derivatives only.
    """

    precision: Precision = "float32"
    blockwise_attention: bool = False

    def __post_init__(self) -> None:
        if self.precision not in typing.get_args(Precision):
            raise InputError(f"precision={self.precision!r} is not allowed; use float32 or bfloat16.")


def matmul(
    a: Float[Array, "*batch m k"], b: Float[Array, "*#batch k n"], precision: Precision = "float32"
) -> Float[Array, "*batch m n"]:
    """`a @ b`, where `b` is one matrix or has the same batch axes as `a`."""
    if precision == "float32":
        # Left to themselves, GPUs and TPUs round float32 operands to fewer bits.
        return jnp.matmul(a, b, precision="highest")
    if b.ndim == 2:
        return _rounded_matmul(a.reshape(-1, a.shape[-1]), b).reshape(*a.shape[:-1], b.shape[-1])
    return _rounded_matmul(a, b)


def _product(a: Array, b: Array) -> Array:
    return jnp.matmul(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


@jax.custom_vjp
def _rounded_matmul(a: Array, b: Array) -> Array:
    """Automatic differentiation would multiply float32 gradients, which forgoes the fast instructions."""
    return _product(a, b)


def _forward(a: Array, b: Array) -> tuple[Array, tuple[Array, Array]]:
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    return _product(a, b), (a, b)


def _backward(operands: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    a, b = operands
    # On a CPU a product is fast only if its left operand is stored row by row. The barrier keeps XLA from folding
    # the transposition back into the product.
    return _product(gradient, b.mT), _product(jax.lax.optimization_barrier(a.mT), gradient)


_rounded_matmul.defvjp(_forward, _backward)
