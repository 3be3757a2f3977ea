"""The versions and the hardware that a result came from."""

import contextlib
import datetime
import os
import platform
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_PACKAGES = ("jaxformer", "jax", "jaxlib", "flax", "optax", "orbax.checkpoint", "numpy")


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory() -> int | None:
    """The bytes that this process may use: the machine's, its container's, or its own limit."""
    limits = []
    with contextlib.suppress(AttributeError, ImportError, ValueError):
        import resource

        limits += [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    for name in "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes":
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return min((limit for limit in limits if limit > 0), default=None)


def describe(devices: Sequence[Any]) -> dict[str, str]:
    """This process on these JAX devices. It names no host, user or path, since run folders get shared."""
    return {
        "started": datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M:%S UTC"),
        "devices": f"{len(devices)} x {devices[0].device_kind}",
        "processor": f"{_processor()}, {cores()} cores",
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "python": platform.python_version(),
        # The modules in use: what is installed may be another copy, or may have changed since.
        **{name: sys.modules[name].__version__ for name in _PACKAGES if name in sys.modules},
    }


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
