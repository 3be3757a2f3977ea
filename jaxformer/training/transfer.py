"""`init_from`: taking over another model's architecture."""

import dataclasses
import logging

from jaxformer.config import ModelConfig
from jaxformer.config.presets import preset
from jaxformer.config.sources import extended, own_fields
from jaxformer.hf.families import FAMILIES
from jaxformer.hf.sentence_embeddings import Pooling
from jaxformer.storage.loaded import Loaded

log = logging.getLogger(__name__)


def adopt_architecture(own: ModelConfig, source: ModelConfig) -> ModelConfig:
    """The source's architecture. Regularisers, classes, their pooling and a subclass's fields belong to the new run."""
    names = [field.name for field in dataclasses.fields(ModelConfig) if field.name.endswith("dropout")]
    names += ["num_classes", "balance_weight", "siamese", *own_fields(own)]
    if own.siamese:
        keeps_pooling = source.siamese and own.pooling == ModelConfig.pooling
    else:
        keeps_pooling = bool(source.num_classes or source.pooler)
    if not keeps_pooling:
        names.append("pooling")
    lost = [
        f"model.{field.name}={value}"
        for field in dataclasses.fields(ModelConfig)
        if field.name not in (*names, "max_length")
        and (value := getattr(own, field.name)) not in (field.default, getattr(source, field.name))
    ]
    if lost:
        log.warning(f"{', '.join(lost)} {'are' if lost[1:] else 'is'} not used: the architecture is that of init_from.")
    for name in own_fields(own):
        if getattr(source, name, getattr(own, name)) != getattr(own, name):
            log.info(f"model.{name} is {getattr(own, name)}, but init_from was trained with {getattr(source, name)}.")
    return extended(own, dataclasses.asdict(source) | {name: getattr(own, name) for name in names})


def with_usual_pooler(config: ModelConfig, model_type: str | None, asked_pooling: str) -> ModelConfig:
    """With the layer that the family's classifiers add to the pretrained model, so that ours can be exported."""
    family = FAMILIES.get(model_type or "")
    if config.pooler or family is None or "pooler" not in family.names | family.heads | family.classifier_heads:
        return config
    pooling = preset(family.preset).pooling
    if config.num_classes and config.pooling != pooling:  # its head was trained here without one
        return config
    if "pooler" not in family.heads | family.classifier_heads and asked_pooling != pooling:  # the source goes without
        log.info(f"model.pooling={pooling} would add {model_type}'s pooler, which an export to Transformers needs.")
        return config
    return dataclasses.replace(config, pooler=True, pooling=pooling)


def as_siamese(source: Loaded) -> ModelConfig:
    """The source's architecture, pooling as its embeddings do. What a siamese model cannot follow is announced."""
    how = source.pooling if source.pooling and source.pooling.stated else Pooling()
    is_possible = len(how.modes) == 1 and how.modes[0] in ("mean", "first", "last")
    steps = {
        f"pooling ({', '.join(how.modes)})": not is_possible,
        f"default prompt {how.prompt!r}": how.prompt,
        "lower-casing": how.lower_case,
        f"truncate_dim={how.dimensions}": how.dimensions,
        f"further steps ({how.refusal})": how.refusal,
    }
    if lost := [name for name, is_used in steps.items() if is_used]:
        log.info(f"model.siamese trains, embeds and exports {source.name} without its {' and '.join(lost)}.")
    return dataclasses.replace(source.model.config, siamese=True, pooling=how.modes[0] if is_possible else "mean")
