"""Which fast paths a run takes on its device: the precision, and the attention kernel once it has passed a check."""

import dataclasses
import functools
import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxformer.config import Config
from jaxformer.config.checks import stock
from jaxformer.nn.multihead import attention
from jaxformer.ops import Compute, Mask, kernels
from jaxformer.ops.compiler import compiler_options
from jaxformer.ops.device import Device, Kernel, describe
from jaxformer.util.reuse import once

log = logging.getLogger(__name__)

KERNEL_TOLERANCE = 0.03  # of a result's norm; bfloat16's rounding makes about 0.005
CHECK_LENGTH = 255  # one that both kernels have to round up
CHECK_WINDOW = 4  # so short that a key too many or too few shows


class FastPaths(NamedTuple):
    """How a run computes, and why that is without a fused attention kernel, if so."""

    compute: Compute
    no_kernel: str | None


def choose_fast_paths(config: Config, device: Any, planned: bool = False) -> FastPaths:
    """The fast paths on a JAX device. For a run that is only `planned`, the kernel's check is compiled but not run."""
    train, target = config.train, describe(device)
    bfloat16 = target.fast_bfloat16 if train.precision == "auto" else train.precision == "bfloat16"
    compute = Compute("bfloat16" if bfloat16 else "float32", True, None, train.remat, train.scan_layers, target)
    kernel, sizes = target.attention_kernel, (config.model.key_size, config.model.value_size)
    if kernel is None:
        return FastPaths(compute, f"{'a CPU' if target.is_cpu else target.kind} has no fused kernel")
    if not train.fused_attention:
        return FastPaths(compute, "train.fused_attention is off")
    if not bfloat16:
        return FastPaths(compute, f"{kernel} needs train.precision=bfloat16")
    if refusal := kernels.head_refusal(kernel, *sizes):
        return FastPaths(compute, refusal)
    check = kernel, device, *sizes, planned, bool(config.model.window), config.model.kv_heads < config.model.num_heads
    packed = stock(config.data, "packing")
    if fault := once((check, packed), lambda: kernel_fault(*check, packed)):
        log.warning(f"attention does without the {kernel} kernel, and so is slower: {fault}.")
        return FastPaths(compute, f"{kernel} failed its check")
    return FastPaths(dataclasses.replace(compute, attention_kernel=kernel), None)


def kernel_fault(
    kernel: Kernel,
    device: Any,
    key_size: int,
    value_size: int,
    planned: bool = False,
    windows: bool = False,
    grouped: bool = False,
    packed: bool = False,
) -> str | None:
    """Why `kernel` cannot be trusted, if its results or gradients differ from the plain path's or it does not run."""
    rng, target = np.random.default_rng(0), describe(device)
    heads = 4 if grouped else 2
    shapes = (heads, key_size), (2, key_size), (2, value_size), (heads, value_size)
    inputs = [rng.standard_normal((3, count, CHECK_LENGTH, size), np.float32) for count, size in shapes]
    places = np.arange(CHECK_LENGTH)
    inputs.append(np.stack([places >= 5, places < CHECK_LENGTH - 5, places < 0]))  # padding: left, right and only
    check = jax.jit(
        functools.partial(_relative_errors, kernel, target, windows, packed),
        in_shardings=NamedSharding(Mesh(np.array([device]), ("device",)), PartitionSpec()),
        compiler_options=compiler_options(target),
    )
    try:
        program = check.lower(*inputs).compile()
        error = 0.0 if planned else np.max(jax.device_get(program(*inputs)))
    except Exception as failure:  # drivers, cuDNN and Mosaic each raise their own kinds
        first_line = str(failure).strip().partition("\n")[0]
        return f"{type(failure).__name__}: {first_line[:200].rstrip('.')}"
    return None if error <= KERNEL_TOLERANCE else f"it differs from the plain path by {error:.1%}"


def _relative_errors(kernel: Kernel, target: Device, windows: bool, packed: bool, *inputs: Any) -> list[jax.Array]:
    *heads, cotangent, real = inputs
    errors, masks = [], [Mask(causal=True), Mask(True, real), Mask(False, real)]
    if packed:
        segments = jnp.where(real, 1 + jnp.arange(CHECK_LENGTH) * 3 // CHECK_LENGTH, 0)
        masks += [dataclasses.replace(mask, segments=segments) for mask in masks]
    masks += [dataclasses.replace(mask, window=CHECK_WINDOW) for mask in masks if windows]
    for mask in (mask for mask in masks if kernels.refusal(kernel, heads[0], heads[1], heads[2], mask) is None):
        dense = mask.dense(CHECK_LENGTH, CHECK_LENGTH)
        plain: Any = functools.partial(attention, mask=dense, compute=Compute(device=target))
        fused = functools.partial(kernels.fused, kernel, mask=mask, scale=heads[0].shape[-1] ** -0.5, device=target)
        found, wanted = ((result, *pull(cotangent)) for result, pull in (jax.vjp(f, *heads) for f in (fused, plain)))
        errors += [jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in zip(found, wanted, strict=True)]
    return errors
