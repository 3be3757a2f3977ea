"""The description of a device, which is all that the fast paths know of it."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, Literal

import jax

Kernel = Literal["cudnn", "splash"]


@dataclasses.dataclass(frozen=True)
class Device:
    """What a program is compiled for.

    Attributes:
        platform: cpu, gpu or tpu.
        kind: the model, as JAX names it.
        fast_bfloat16: whether it has instructions for bfloat16 matmuls. Without them bfloat16 is slower than float32.
        attention_kernel: its fused attention kernel, if it has one.
        hopper_or_later: cuDNN then takes packed rows, and heads of up to 256 features.
        kernel_stands_in: the program will only be traced or planned, and must not depend on the kernel itself.
    """

    platform: str
    kind: str
    fast_bfloat16: bool
    attention_kernel: Kernel | None
    hopper_or_later: bool = False
    kernel_stands_in: bool = False

    @property
    def is_cpu(self) -> bool:
        """Whether XLA's CPU backend compiles for it."""
        return self.platform == "cpu"


def describe(device: Any) -> Device:
    """The description of a JAX device, which may be one that exists only for the compiler."""
    if device.platform == "cpu":
        return Device("cpu", device.device_kind, _cpu_has_bfloat16(), None)
    if device.platform == "tpu":
        return Device("tpu", device.device_kind, True, "splash")
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]  # AMD's read like gfx942
    ampere_or_later, hopper_or_later = (major.isdigit() and int(major) >= first for first in (8, 9))
    kernel: Kernel | None = "cudnn" if ampere_or_later else None
    return Device(device.platform, device.device_kind, ampere_or_later, kernel, hopper_or_later)


@functools.cache
def local_device() -> Device:
    """This process's first device."""
    return describe(jax.local_devices()[0])


def _cpu_has_bfloat16() -> bool:
    description = Path("/proc/cpuinfo")
    return description.exists() and "avx512_bf16" in description.read_text()
