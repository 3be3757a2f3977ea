"""XLA's settings for our programs."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import ArrayLike

T = TypeVar("T")


def concrete(*arrays: ArrayLike | None) -> bool:
    """Whether the arrays' values can be read, as they cannot under jit or vmap."""
    return not any(isinstance(array, jax.core.Tracer) for array in arrays)


def compiler_options(deterministic: bool = False) -> dict[str, Any]:
    """XLA's settings for our programs."""
    if jax.default_backend() != "cpu":
        return {"xla_gpu_deterministic_ops": True} if deterministic else {}
    # This pass drops optimisation barriers before fusion, which undoes `pinned` and rematerialisation.
    return {"xla_disable_hlo_passes": "cse_barrier_expander"}


def tuned_jit(**settings: Any) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`jax.jit` with `compiler_options`, except inside another transformation, where JAX does not allow them."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @functools.cache
        def compiled(outermost: bool) -> Callable[..., T]:
            return jax.jit(function, compiler_options=compiler_options() if outermost else None, **settings)

        def call(*arguments: Any) -> T:
            probe = jax.lax.iota(np.int32, 1)  # under jit, even what has no input is traced
            return compiled(concrete(probe, *jax.tree.leaves(arguments)))(*arguments)

        return call

    return decorate
