"""Which fast paths this machine has: the precision, the attention kernel and the compiler's settings."""

import functools
import logging
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxformer.config import Config
from jaxformer.nn import kernels
from jaxformer.nn.multihead import attention
from jaxformer.nn.positions import causal_mask
from jaxformer.ops.compute import Compute, Kernel

log = logging.getLogger(__name__)


KERNELS: dict[str, Kernel] = {"gpu": "cudnn", "tpu": "splash"}
KERNEL_TOLERANCE = 0.03  # of a result's norm; bfloat16's rounding makes about 0.005


@functools.cache
def bfloat16_is_faster() -> bool:
    """TPUs, NVIDIA GPUs from Ampere on, and CPUs with AVX-512's bfloat16 instructions. Elsewhere it is slower."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        description = Path("/proc/cpuinfo")
        return description.exists() and "avx512_bf16" in description.read_text()
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return device.platform == "tpu" or (major.isdigit() and int(major) >= 8)


def choose_compute(config: Config) -> Compute:
    """The fast paths for training on this machine."""
    train, sizes = config.train, (config.model.key_size, config.model.value_size)
    rounded = bfloat16_is_faster() if train.precision == "auto" else train.precision == "bfloat16"
    kernel = KERNELS.get(jax.default_backend()) if rounded and train.fused_attention else None
    if kernel and (fault := kernel_fault(kernel, *sizes)):
        log.warning(f"attention does without the {kernel} kernel, and so is slower: {fault}.")
        kernel = None
    return Compute("bfloat16" if rounded else "float32", True, kernel, train.remat, train.scan_layers)


def kernel_fault(kernel: Kernel, key_size: int, value_size: int, length: int = 256) -> str | None:
    """Why `kernel` cannot be trusted, if its results or gradients differ from the plain path's or it does not run."""
    rng = np.random.default_rng(0)
    sizes = key_size, key_size, value_size, value_size
    *inputs, direction = (jnp.asarray(rng.standard_normal((2, 2, length, size), np.float32)) for size in sizes)
    if not kernels.fits(kernel, *inputs):
        return f"it does not take heads of {key_size} features"
    real: Any = np.stack([np.arange(length) >= 5, np.arange(length) < length - 5])

    @jax.jit
    def both(*inputs: Any) -> Any:
        pairs: list[Any] = []
        for rules in kernels.Rules(True, None), kernels.Rules(True, real), kernels.Rules(False, real):
            mask: Any = np.ones(length, bool) if rules.real_keys is None else real[:, None, None, :]
            plain = functools.partial(attention, mask=mask & causal_mask(length) if rules.causal else mask)
            fast = functools.partial(kernels.fused, kernel, rules=rules, scale=key_size**-0.5)
            results = [(result, *pull(direction)) for result, pull in (jax.vjp(f, *inputs) for f in (fast, plain))]
            pairs += zip(*results, strict=True)
        return pairs

    try:
        error = np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in jax.device_get(both(*inputs))])
    except Exception as failure:  # drivers, cuDNN and Mosaic each raise their own kinds
        return f"{type(failure).__name__}: {str(failure).strip().partition(chr(10))[0][:200].rstrip('.')}"
    return None if error <= KERNEL_TOLERANCE else f"it differs from the plain path by {error:.1%}"
