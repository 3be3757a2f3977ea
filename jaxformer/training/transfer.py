"""`init_from`: taking over another model's architecture."""

import dataclasses
import logging

from jaxformer.config import ModelConfig
from jaxformer.config.model import SWITCHES
from jaxformer.config.sources import extended, own_fields
from jaxformer.hf.families import FAMILIES

log = logging.getLogger(__name__)


def adopt_architecture(own: ModelConfig, source: ModelConfig) -> ModelConfig:
    """The source's architecture. Regularisers, classes, their pooling and a subclass's fields belong to the new run."""
    names = [field.name for field in dataclasses.fields(ModelConfig) if field.name.endswith("dropout")]
    names += ["num_classes", "balance_weight", "siamese", *own_fields(own)]
    if own.siamese or not (source.num_classes or source.pooler):
        names.append("pooling")
    for name in SWITCHES:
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
