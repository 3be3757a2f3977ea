"""Frozen dataclasses that describe an experiment, and the ways to load and change them. No JAX here."""

from jaxformer.config.model import ModelConfig
from jaxformer.config.run import Config, DataConfig, OptimizerConfig, TrainConfig
from jaxformer.config.sources import flatten, from_dict, load_config, override, with_flags

__all__ = [
    "Config",
    "DataConfig",
    "ModelConfig",
    "OptimizerConfig",
    "TrainConfig",
    "flatten",
    "from_dict",
    "load_config",
    "override",
    "with_flags",
]
