"""`init_from`: starting from another model's architecture and weights."""

import dataclasses
import logging
from typing import Any

import jax

from jaxformer import weights
from jaxformer.config import ModelConfig
from jaxformer.errors import InputError
from jaxformer.loading import Loaded

log = logging.getLogger(__name__)


def adopt_architecture(own: ModelConfig, source: ModelConfig) -> ModelConfig:
    """The source's architecture. Dropout, the classes and their pooling belong to the new run."""
    names = [field.name for field in dataclasses.fields(own) if field.name.endswith("dropout")]
    names += ["num_classes"] + ([] if source.num_classes or source.pooler else ["pooling"])
    return dataclasses.replace(source, **{name: getattr(own, name) for name in names})


def carry_over(fresh: Any, source: Loaded, labels: list[str] | None) -> Any:
    """`fresh` parameters with the source's values wherever it has the same name. What stays fresh is announced."""
    params, old = weights.flatten(fresh), weights.flatten(source.variables["params"])
    if labels != source.labels:
        old = {name: value for name, value in old.items() if not name.startswith("classifier/")}
    new = [name for name in params if name not in old and "/lora/" not in name]
    if stacks := [name for name in new if "/block_" in name and name.split("/")[0] not in source.variables["params"]]:
        kind = type(source.model).__name__
        raise InputError(f"init_from={source.name} is of the kind {kind}, and has nothing for this task's {stacks[0]}.")
    for name in params.keys() & old.keys():
        value = jax.device_put(old[name], params[name].sharding, may_alias=False)  # training will reuse its memory
        # A task may add special tokens after the source's last id. Their rows stay fresh.
        grown = value.shape != params[name].shape
        params[name] = params[name].at[tuple(map(slice, value.shape))].set(value) if grown else value
    log.info(f"starting from {source.name}" + (f"; newly initialised: {', '.join(new)}" if new else ""))
    return weights.nest(params)
