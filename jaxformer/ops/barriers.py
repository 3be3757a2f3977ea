"""Optimisation barriers for XLA's CPU backend. For any other device they leave nothing in the program."""

from typing import TypeVar

import jax
from jaxtyping import Array

from jaxformer.ops.compute import Compute

T = TypeVar("T")


def pinned(x: T, compute: Compute) -> T:
    """`x`, computed once. The backend would repeat cheap operations, such as residual sums, in each reader."""
    return jax.lax.optimization_barrier(x) if compute.target.is_cpu else x


def fenced(x: Array, compute: Compute) -> Array:
    """`x`, hidden from the backend, whose sums run up to 30 times slower with earlier operations fused in."""
    return pinned(x.ravel(), compute).reshape(x.shape) if compute.target.is_cpu else x
