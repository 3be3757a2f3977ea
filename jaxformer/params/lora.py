"""Training only part of a model: frozen parameters, and low-rank adapters (Hu et al., 2021).

An adapter lives beside the kernel that it changes, as `lora/down`, `lora/up` and `lora/scale`. `nn.layers.Dense`
applies one wherever it finds it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxformer.config import TrainConfig
from jaxformer.errors import InputError
from jaxformer.ops.compute import matmul
from jaxformer.params import weights


def add_adapters(params: Any, config: TrainConfig, key: PRNGKeyArray) -> Any:
    """Adapters for the blocks' layers that `lora_targets` names. They start as no change."""
    if not (rank := config.lora_rank):
        return params
    flat = weights.flatten(params)
    layers = [name.removesuffix("/kernel") for name in flat if name.endswith("/kernel") and "/block_" in name]
    for index, layer in enumerate(sorted(weights.matching(layers, config.lora_targets, "train.lora_targets"))):
        inputs, outputs = flat[f"{layer}/kernel"].shape
        draw = jax.random.uniform(jax.random.fold_in(key, index), (inputs, rank), minval=-1)
        flat[f"{layer}/lora/down"], flat[f"{layer}/lora/up"] = draw / inputs**0.5, jnp.zeros((rank, outputs))
        flat[f"{layer}/lora/scale"] = jnp.float32((config.lora_alpha or rank) / rank)
    return weights.nest(flat)


def is_adapter(name: str) -> bool:
    """Whether a parameter is not the base model's in a LoRA run: an adapter, or a classifier's new head."""
    return "/lora/" in name or name.startswith("classifier/")


def trainable(params: Any, config: TrainConfig) -> Any:
    """The part of `params` that gets gradients and optimiser state."""
    if config.freeze is None and config.lora_rank is None:
        return params
    frozen = weights.matching(weights.flatten(params), config.freeze, "train.freeze") if config.freeze else set()

    def learns(name: str) -> bool:
        return name not in frozen and (not config.lora_rank or (is_adapter(name) and not name.endswith("/scale")))

    if not (part := weights.select(params, learns)):
        raise InputError(f"train.freeze={config.freeze} leaves nothing to train.")
    return part


def merge(params: Any) -> Any:
    """Plain parameters, with each adapter added into its kernel. Those on the host stay there."""
    flat = weights.flatten(params)
    for layer in [name.removesuffix("/lora/up") for name in flat if name.endswith("/lora/up")]:
        down, up, scale = (flat.pop(f"{layer}/lora/{part}") for part in ("down", "up", "scale"))
        kernel = flat[f"{layer}/kernel"]
        merged = kernel + scale * matmul(down, up)
        flat[f"{layer}/kernel"] = np.asarray(merged) if isinstance(kernel, np.ndarray) else merged
    return weights.nest(flat)
