"""The devices: how work is spread over them, and which fast paths they have."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxformer.config import TrainConfig
from jaxformer.errors import InputError
from jaxformer.nn.compute import Compute

AXIS = "data"


@functools.cache
def bfloat16_is_faster() -> bool:
    """TPUs, NVIDIA GPUs from Ampere on, and CPUs with AVX-512's bfloat16 instructions. Elsewhere it is slower."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        description = Path("/proc/cpuinfo")
        return description.exists() and "avx512_bf16" in description.read_text()
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return device.platform == "tpu" or (major.isdigit() and int(major) >= 8)


def choose_compute(train: TrainConfig) -> Compute:
    """The fast paths for training on this machine."""
    rounded = bfloat16_is_faster() if train.precision == "auto" else train.precision == "bfloat16"
    return Compute("bfloat16" if rounded else "float32", blockwise_attention=True)


@dataclasses.dataclass(frozen=True)
class DataParallel:
    """Every device holds all the state and takes an equal share of each batch."""

    devices: tuple[Any, ...] = dataclasses.field(default_factory=lambda: tuple(jax.local_devices()))
    deterministic: bool = False

    @property
    def size(self) -> int:
        """The number of shares of a batch."""
        return len(self.devices)

    @property
    def replicated(self) -> NamedSharding:
        """The placement of parameters and optimiser state."""
        return NamedSharding(Mesh(np.array(self.devices), (AXIS,)), PartitionSpec())

    def check(self, train: TrainConfig) -> None:
        """Refuse a batch that cannot be shared evenly."""
        parts = self.size * train.accumulation
        if train.batch_size % parts:
            below = train.batch_size // parts * parts
            micro = f" and train.accumulation={train.accumulation}" if train.accumulation > 1 else ""
            raise InputError(
                f"train.batch_size={train.batch_size} does not divide over {self.size} devices{micro}; "
                f"use {f'{below} or ' if below else ''}{below + parts}."
            )

    def wrap(self, function: Callable[..., Any], donate: bool = False) -> jax.stages.Wrapped:
        """Compile `function(state, batch, shared)`, where only `batch` has a leading axis over the devices."""
        mapped = jax.pmap(function, AXIS, in_axes=(None, 0, None), out_axes=None)
        options = {"xla_gpu_deterministic_ops": True} if self.deterministic else {}
        return jax.jit(mapped, donate_argnums=(0,) if donate else (), compiler_options=options)
