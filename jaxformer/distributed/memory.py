"""Whether a run fits in a device's memory."""

import contextlib
import ctypes
import math
import os
from pathlib import Path
from typing import Any

import jax

from jaxformer.config import Config
from jaxformer.errors import InputError


def capacity(devices: tuple[Any, ...]) -> int | None:
    """The bytes that one device can use, if that is known. CPU devices share the machine's, or its container's."""
    if devices[0].platform != "cpu":
        return (devices[0].memory_stats() or {}).get("bytes_limit")
    limits = []
    with contextlib.suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for name in "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes":
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return min(limits) // len(devices) if limits else None


def tree_bytes(tree: Any) -> int:
    """What one device holds of all arrays, or of the arrays that shapes stand for."""

    def size(x: Any) -> int:
        sharding = getattr(x, "sharding", None)
        return math.prod(sharding.shard_shape(x.shape) if sharding else x.shape) * x.dtype.itemsize

    return sum(map(size, jax.tree.leaves(tree)))


def release_freed() -> None:
    """Give freed memory back to the system. glibc would keep the compiler's, which is of no use for large arrays."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def program_bytes(compiled: jax.stages.Compiled) -> int:
    """What one device needs to run a program, by the compiler's own analysis."""
    if (use := compiled.memory_analysis()) is None:
        return 0
    return use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes + use.temp_size_in_bytes


def least_activation_bytes(config: Config, devices: int) -> int:
    """A bound that needs no batch: two bytes for each feature of each block's input, at one token an example."""
    rows = config.train.batch_size // config.train.accumulation // devices
    tokens = config.sequence_length if config.task in ("lm", "masked_lm") else 1
    return 2 * rows * tokens * config.model.d_model * config.model.num_layers


def require_room(state: int, rest: int, layout: Any) -> None:
    """Refuse a run whose weights and optimiser `state` and the `rest`, in bytes, exceed a device."""
    if (room := capacity(layout.devices)) is None or state + rest <= room:
        return
    remedy = "raise train.accumulation, set train.remat, or lower train.batch_size or model.max_length"
    if state > 0.75 * room:
        remedy = "lower model.d_model or model.num_layers, or train a part with train.lora_rank or train.freeze"
        remedy = f"set train.parallel=fsdp, {remedy}" if layout.mesh.devices.shape[0] > 1 else remedy
    share = f", {state / 1e9:,.2f} of it for weights and optimiser state" if state else ""
    raise InputError(
        f"training needs at least {(state + rest) / 1e9:,.2f} GB on each device{share}, "
        f"but there are {room / 1e9:,.2f} GB; {remedy}."
    )
