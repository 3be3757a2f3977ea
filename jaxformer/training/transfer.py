"""`init_from`: starting from another model's architecture and weights."""

import dataclasses
import logging
from typing import Any

import jax
import numpy as np

from jaxformer.config import ModelConfig
from jaxformer.config.sources import extended, own_fields
from jaxformer.data.labels import match_classes
from jaxformer.distributed import hosts
from jaxformer.errors import InputError
from jaxformer.hf.families import FAMILIES
from jaxformer.params import lora, weights
from jaxformer.storage.loading import Loaded
from jaxformer.training.step import Steps

log = logging.getLogger(__name__)


def adopt_architecture(own: ModelConfig, source: ModelConfig) -> ModelConfig:
    """The source's architecture. Regularisers, classes, their pooling and a subclass's fields belong to the new run."""
    names = [field.name for field in dataclasses.fields(ModelConfig) if field.name.endswith("dropout")]
    names += ["num_classes", "balance_weight", "siamese", *own_fields(own)]
    if own.siamese or not (source.num_classes or source.pooler):
        names.append("pooling")
    for name in "window", "num_experts":
        if name not in names and getattr(own, name) not in (None, getattr(source, name)):
            log.warning(f"model.{name}={getattr(own, name)} is not used: the architecture is that of init_from.")
    for name in own_fields(own):
        if getattr(source, name, getattr(own, name)) != getattr(own, name):
            log.warning(
                f"model.{name} is {getattr(own, name)}, but init_from was trained with {getattr(source, name)}."
            )
    return extended(own, dataclasses.asdict(source) | {name: getattr(own, name) for name in names})


def with_usual_pooler(config: ModelConfig, model_type: str | None) -> ModelConfig:
    """With the layer that the family's classifiers add to the pretrained model, so that ours can be exported."""
    family = FAMILIES.get(model_type or "")
    adds_pooler = family is not None and "pooler" in family.heads | family.classifier_heads
    return dataclasses.replace(config, pooler=True) if adds_pooler else config


def carry_over(source: Loaded, labels: list[str] | None, steps: Steps, example: Any) -> Any:
    """The run's parameters, with the source's values wherever it has the same name. The rest is announced."""
    wanted, old = weights.flatten(steps.inventory.shapes), weights.flatten(source.variables["params"])
    head = {name: old.pop(name) for name in list(old) if name.startswith("classifier/")}
    if labels == source.labels or (labels is None and len(source.labels or ()) == 1):  # the latter is a score
        old |= head
    elif columns := _class_columns(labels or [], source):
        old |= {name: np.asarray(value)[..., columns] for name, value in head.items()}
    for name in [name for name in wanted if name in old and not _carries(name, old[name].shape, wanted[name].shape)]:
        log.warning(
            f"{name} has the shape {wanted[name].shape}, but {old.pop(name).shape} in {source.name}; it starts anew."
        )
    new = [name for name in wanted if name not in old and "/lora/" not in name]
    if stacks := [name for name in new if "/block_" in name and name.split("/")[0] not in source.variables["params"]]:
        kind = type(source.model).__name__
        raise InputError(f"init_from={source.name} is of the kind {kind}, and has nothing for this task's {stacks[0]}.")
    if getattr(source.model, "causal", None) != getattr(steps.objective.model, "causal", None):
        log.warning(f"only one of {source.name} and this task's model is causal, so the weights were not made for it.")
    whole = {name: old[name] for name in wanted if name in old and old[name].shape == wanted[name].shape}
    shardings = steps.layout.shardings(wanted)
    places = {name: shardings[name] for name in wanted if name not in whole}

    def draw(batch: Any) -> dict[str, Any]:
        return {name: x for name, x in weights.flatten(steps.init(batch).params).items() if name in places}

    fresh = jax.jit(draw, out_shardings=places)(example) if places else {}
    if steps.config.train.lora_rank and (idle := [name for name in fresh if not lora.is_adapter(name)]):
        raise InputError(
            f"{source.name} lacks all or part of {idle[0]}, and LoRA would not train it; use train.freeze."
        )
    for name in [name for name in fresh if name in old]:  # a task has added special tokens; only their rows stay fresh
        whole[name] = np.array(hosts.whole(fresh[name]))
        whole[name][tuple(map(slice, old[name].shape))] = old[name]
    log.info(f"starting from {source.name}" + (f"; newly initialised: {', '.join(new)}" if new else ""))
    return weights.nest(fresh | steps.layout.place(whole))


def _class_columns(labels: list[str], source: Loaded) -> list[int] | None:
    """Where each label's logit lies in the source's head, if that has learned them all."""
    places = match_classes(labels, source.labels or [], or_numbers=source.config is None)
    columns = [place for place in places.values() if place is not None]
    return columns if len(set(columns)) == len(labels) else None


def _carries(name: str, old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    """Whether a value of the `old` shape means the same in the `new`. Only the vocabulary may grow."""
    if name in ("tokens/embedding", "head/kernel", "head/bias") and len(old) == len(new):
        return all(before <= after for before, after in zip(old, new, strict=True))
    return old == new
