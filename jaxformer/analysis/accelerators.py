"""GPUs and TPUs that are not here, as JAX devices that their makers' compilers compile for. Nothing can run on them.

Importing this loads no JAX, so that `offline_environment` can be applied before JAX starts.
"""

import dataclasses
import importlib.util
import os
from typing import Any, Literal

from jaxformer.errors import InputError, suggest

Name = Literal["h100", "a100", "t4", "tpu-v5e", "tpu-v6e"]

GPUS_PER_HOST = 8
TPU_SLICES = {4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}


@dataclasses.dataclass(frozen=True)
class Gpu:
    """What XLA needs to know of an NVIDIA GPU. Sizes are in bytes; `fpus`, `threads` and `shared_memory` are of
    one multiprocessor.
    """

    kind: str
    compute_capability: tuple[int, int]
    multiprocessors: int
    fpus: int
    threads: int
    clock_ghz: float
    memory: int
    bandwidth: int
    l2_cache: int
    shared_memory: int
    shared_memory_per_block: int

    extra = "cuda"

    @property
    def capacity(self) -> int:
        """JAX takes three quarters of a GPU's memory, unless the environment says otherwise."""
        given = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
        try:
            return int(self.memory * float(given or 0.75))
        except ValueError:
            raise InputError(f"XLA_PYTHON_CLIENT_MEM_FRACTION={given} is not a number; use one such as 0.9.") from None

    def is_installed(self) -> bool:
        """Whether its compiler is."""
        plugins = "jax_cuda13_plugin", "jax_cuda12_plugin"
        return any(map(importlib.util.find_spec, plugins))

    def devices(self, count: int) -> list[Any]:
        """So many, in hosts of eight if that divides."""
        per_host = GPUS_PER_HOST if count % GPUS_PER_HOST == 0 else count
        topology = f"1x{count // per_host}x{per_host}"
        devices = _topology(self.extra, "", "cuda", target_config=self._target(), topology=topology)
        # JAX asks this machine's GPU what cuDNN can do. `ops/kernels.py` has asked the target before each call.
        from jax._src.cudnn import fused_attention_stablehlo

        fused_attention_stablehlo.check_compute_capability = lambda capability: True
        return devices

    def _target(self) -> str:
        """XLA's GpuTargetConfigProto, as text."""
        major, minor = self.compute_capability
        hardware = {
            "core_count": self.multiprocessors,
            "fpus_per_core": self.fpus,
            "threads_per_core_limit": self.threads,
            "clock_rate_ghz": self.clock_ghz,
            "device_memory_size": self.memory,
            "memory_bandwidth": self.bandwidth,
            "l2_cache_size": self.l2_cache,
            "shared_memory_per_core": self.shared_memory,
            "shared_memory_per_block_optin": self.shared_memory_per_block,
            # The rest is the same in all generations.
            "shared_memory_per_block": 48 << 10,
            "registers_per_core_limit": 1 << 16,
            "registers_per_block_limit": 1 << 16,
            "threads_per_warp": 32,
            "threads_per_block_limit": 1024,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 65535,
            "block_dim_limit_z": 65535,
        }
        fields = " ".join(f"{name}: {value}" for name, value in hardware.items())
        return (
            f'platform_name: "CUDA" device_description_str: "{self.kind}" '
            "dnn_version_info { major: 9 minor: 20 } runtime_version { major: 13 } "
            f"gpu_device_info {{ cuda_compute_capability {{ major: {major} minor: {minor} }} {fields} }}"
        )


@dataclasses.dataclass(frozen=True)
class Tpu:
    """A generation of TPU. `capacity` is the bytes of HBM that its compiler lets a program use."""

    generation: str
    capacity: int

    extra = "tpu"

    def is_installed(self) -> bool:
        """Whether its compiler is."""
        return importlib.util.find_spec("libtpu") is not None

    def devices(self, count: int) -> list[Any]:
        """A whole slice, or part of the smallest one."""
        if count not in (1, 2, *TPU_SLICES):
            raise InputError(f"no {self.generation} slice has {count} chips; use one of {[1, 2, *TPU_SLICES]}.")
        if os.environ.get("TPU_SKIP_MDS_QUERY") != "1":
            needed = " ".join(f"{name}={value}" for name, value in offline_environment().items())
            raise InputError(f"libtpu would ask a cloud's metadata address; start Python with {needed}.")
        return _topology(self.extra, f"{self.generation}:{TPU_SLICES[max(count, 4)]}", "tpu")[:count]


def _topology(extra: str, *arguments: str, **options: str) -> list[Any]:
    from jax.experimental import topologies

    try:
        return topologies.get_topology_desc(*arguments, **options).devices
    except (NotImplementedError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f'the compiler does not load ({reason}); reinstall it: pip install ".[{extra}]".') from error


# The H100 and the A100 are from openxla/xla, xla/backends/gpu/target_config/specs; the T4's from deviceQuery.
ACCELERATORS: dict[str, Gpu | Tpu] = {
    "h100": Gpu(
        "NVIDIA H100 80GB HBM3", compute_capability=(9, 0), memory=84_978_434_048, bandwidth=3_352_320_000_000,
        multiprocessors=132, fpus=128, threads=2048, clock_ghz=1.98,
        l2_cache=50 << 20, shared_memory=228 << 10, shared_memory_per_block=227 << 10,
    ),
    "a100": Gpu(
        "NVIDIA A100-SXM4-40GB", compute_capability=(8, 0), memory=42_298_834_944, bandwidth=1_555_200_000_000,
        multiprocessors=108, fpus=64, threads=2048, clock_ghz=1.41,
        l2_cache=40 << 20, shared_memory=164 << 10, shared_memory_per_block=163 << 10,
    ),
    "t4": Gpu(
        "Tesla T4", compute_capability=(7, 5), memory=15_843_721_216, bandwidth=320_064_000_000,
        multiprocessors=40, fpus=64, threads=1024, clock_ghz=1.59,
        l2_cache=4 << 20, shared_memory=64 << 10, shared_memory_per_block=64 << 10,
    ),
    "tpu-v5e": Tpu("v5e", int(15.75 * 2**30)),
    "tpu-v6e": Tpu("v6e", int(31.25 * 2**30)),
}  # fmt: skip


def offline_environment() -> dict[str, str]:
    """The variables under which JAX takes no accelerator of this machine, and libtpu contacts no host."""
    return {
        "JAX_PLATFORMS": "cpu",
        "TPU_SKIP_MDS_QUERY": "1",
        # What libtpu would have asked the metadata service.
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # its lock guards chips, and we use none
    }


def installed(name: str) -> Gpu | Tpu:
    """The accelerator of this name, if its compiler is there."""
    if name not in ACCELERATORS:
        raise InputError(f"there is no accelerator {name}; {suggest(name, ACCELERATORS)}")
    accelerator = ACCELERATORS[name]
    if not accelerator.is_installed():
        extra = accelerator.extra
        raise InputError(f'--accelerator={name} needs its compiler, from the {extra} extra: pip install ".[{extra}]".')
    return accelerator
