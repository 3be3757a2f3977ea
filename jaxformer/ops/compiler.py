"""XLA's settings for our programs."""

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jaxtyping import ArrayLike

from jaxformer.ops.compute import Compute
from jaxformer.ops.device import Device

T = TypeVar("T")


def concrete(*arrays: ArrayLike | None) -> bool:
    """Whether the arrays' values can be read, as they cannot under jit or vmap."""
    return not any(isinstance(array, jax.core.Tracer) for array in arrays)


def compiler_options(device: Device, deterministic: bool = False) -> dict[str, Any]:
    """The options for a program on `device`."""
    if device.is_cpu:
        # One pass drops optimisation barriers before fusion, which undoes ours and remat's. The other makes one
        # kernel of a tiny loop, and fails on a barrier in it.
        return {"xla_disable_hlo_passes": "cse_barrier_expander,small-while-loop-hoisting"}
    return {"xla_gpu_deterministic_ops": True} if deterministic and device.platform == "gpu" else {}


def compute_of(model: Any) -> Compute:
    """A model's `Compute`. Any other Flax module gets the default."""
    compute = getattr(model, "compute", None)
    return compute if isinstance(compute, Compute) else Compute()


class ModelProgram(Generic[T]):
    """`jax.jit(function, **settings)`, with the options for the device of its first argument, which is a model."""

    def __init__(self, function: Callable[..., T], **settings: Any) -> None:
        def jit(device: Device | None) -> Any:
            return jax.jit(function, compiler_options=compiler_options(device) if device else None, **settings)

        self._jit = functools.cache(jit)

    def __call__(self, model: Any, *arguments: Any) -> T:
        probe = jax.lax.iota(np.int32, 1)  # under jit, even what has no input is traced
        outermost = concrete(probe, *jax.tree.leaves(arguments))  # JAX allows no options inside a transformation
        return self._jit(compute_of(model).target if outermost else None)(model, *arguments)
