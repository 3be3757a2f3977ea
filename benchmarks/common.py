"""What the benchmarks share: naming the machine, and timing sides in turn, each in a process of its own."""

import contextlib
import functools
import importlib.util
import json
import os
import platform
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from importlib import metadata
from pathlib import Path

from jaxformer.cli.process import HUGE_PAGES

ROOT = Path(__file__).parents[1]


def cpu_description() -> str:
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""


def machine(*packages: str) -> str:
    """One line to publish with the figures."""
    names = [line.partition(": ")[2] for line in cpu_description().splitlines() if line.startswith("model name")]
    sort = "with" if "avx512_bf16" in cpu_description() else "without"
    host = f"{names[0] if names else platform.processor()}, {os.cpu_count()} cores, {sort} avx512_bf16"
    return f"{host}; {accelerator() or 'no accelerator'}; {versions('jax', *packages)}"


def versions(*packages: str) -> str:
    return ", ".join(f"{name} {metadata.version(name)}" for name in packages)


def environment(huge_pages: bool) -> dict[str, str]:
    """`train.py` gives itself huge pages. A peer gets them only where its row says so."""
    fresh = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    return os.environ | fresh | {"GLIBC_TUNABLES": HUGE_PAGES if huge_pages else ""}


def _ask(code: str) -> str:
    """What another process prints. This one must not occupy the accelerator."""
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


@functools.cache
def _devices() -> list[str]:
    return _ask("import jax; print(*(device.device_kind for device in jax.devices()), sep='\\n')").splitlines()


def accelerator() -> str | None:
    """The kind of GPU or TPU that JAX finds, if any."""
    return None if _devices()[0] == "cpu" else _devices()[0]


def device_count() -> int:
    """The devices that the trainer spreads a batch over."""
    return len(_devices())


def pytorch_takes_part() -> bool:
    """False if PyTorch is missing, or would run on another device than JAX, as on a TPU or with its build for CPUs."""
    installed = importlib.util.find_spec("torch") is not None
    same = installed and (_ask("import torch; print(torch.cuda.is_available())") == "True") == bool(accelerator())
    if not same:
        print("PyTorch would not run on JAX's device, so there is no peer.", file=sys.stderr)
    return same


def peak_bytes() -> int:
    """The most memory that this process has held so far: on its accelerator, if it uses one."""
    if (jax := sys.modules.get("jax")) and jax.default_backend() != "cpu":
        return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def report(seconds: float) -> None:
    """In a worker: hand over one timing and the peak memory so far, and wait for the next turn."""
    print(json.dumps([seconds, peak_bytes()]), flush=True)
    if not sys.stdin.readline():
        os._exit(0)


def serve(work: Callable[[], object], per: int = 1) -> None:
    """In a worker: time `work`, which does `per` things, at each turn."""
    while True:
        start = time.perf_counter()
        work()
        report((time.perf_counter() - start) / per)


def take_turns(sides: dict[str, tuple[Sequence[object], bool]], rounds: int) -> dict[str, tuple[list[float], int]]:
    """Each side's (timings, peak bytes), given its (Python arguments, huge pages). The first turn only warms up."""
    timings: dict[str, list[float]] = {name: [] for name in sides}
    workers, peaks = {}, {}
    with contextlib.ExitStack() as stack:
        for _ in range(rounds + 1):
            for name, (arguments, huge_pages) in sides.items():
                if name in workers:
                    print(file=workers[name].stdin, flush=True)
                else:
                    command, pipe = [sys.executable, *map(str, arguments)], subprocess.PIPE
                    worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment(huge_pages))
                    workers[name] = stack.enter_context(worker)
                if not (line := workers[name].stdout.readline()):
                    sys.exit(f"{name} failed")
                seconds, peaks[name] = json.loads(line)
                timings[name].append(seconds)
                time.sleep(0.2)  # lets the side's threads stop spinning
    return {name: (timings[name][1:], peaks[name]) for name in sides}


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    """Round by round, so that a machine whose speed drifts changes both sides alike."""
    return [above / below for above, below in zip(numerators, denominators, strict=True)]


def torch_modes() -> tuple[str, ...]:
    """The modes that PyTorch may pick its best from. Without the instructions, bfloat16 takes hours."""
    rounded = "avx512_bf16" in cpu_description() or accelerator()
    return ("eager", "compile", "bfloat16", "compile-bfloat16") if rounded else ("eager", "compile")


def spread(values: Sequence[float], scale: float = 1, digits: int = 0) -> str:
    """The median, and the range."""
    low, middle, high = (f"{scale * pick(values):,.{digits}f}" for pick in (min, statistics.median, max))
    return middle if len(values) == 1 else f"{middle} ({low} to {high})"


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """As Markdown. The first row is the header."""
    for index, row in enumerate(rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
        if index == 0:
            print("|" + " --- |" * len(row))
