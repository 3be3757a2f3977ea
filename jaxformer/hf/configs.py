"""config.json to `ModelConfig` and back."""

import dataclasses
import math
from typing import Any

from jaxformer.config import ModelConfig
from jaxformer.config.presets import preset
from jaxformer.errors import InputError
from jaxformer.hf.families import FAMILIES, Family, Options

_NEVER = {"quantization_config": None, "pruned_heads": None}


def identify(options: Options, source: str) -> tuple[Family, str]:
    """The family, and the name of our model class."""
    family = FAMILIES.get(str(options.get("model_type")))
    architecture = (options.get("architectures") or [next(iter(family.classes)) if family else None])[0]
    if family is None or architecture not in family.classes:
        supported = "; ".join(f"{name} ({', '.join(family.classes)})" for name, family in FAMILIES.items())
        raise InputError(
            f"{source} is a {architecture or 'model'} of the type {options.get('model_type')}, which is not supported. "
            f"These are: {supported}."
        )
    return family, family.classes[architecture]


def read_config(family: Family, options: Options, source: str) -> ModelConfig:
    """The architecture that their config describes."""
    try:
        for key, value in (family.fixed | _NEVER).items():
            if (options.get(key) or None) not in (None, value):
                raise InputError(f"{key}={options[key]} is not implemented")
        fields = {
            field: default if options.get(key) is None else options[key]
            for field, (key, default) in family.keys.items()
        }
        if fields["activation"] not in family.activations:
            key = family.keys["activation"][0]
            raise InputError(f"{key}={options[key]} is not implemented; {', '.join(family.activations)} are")
        fields["activation"] = family.activations[fields["activation"]]
        return preset(family.preset, **fields, **family.read(options))
    except (InputError, KeyError, TypeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(f"the config.json of {source} cannot be used: {reason}.") from error


def _explicit(config: ModelConfig) -> dict[str, Any]:
    """Every field, with the derived ones filled in."""
    derived = {"d_ff": config.hidden_size, "head_dim": config.key_size, "value_dim": config.value_size}
    derived |= {"num_kv_heads": config.kv_heads, "num_decoder_layers": config.decoder_layers}
    rates = {f"{site}_dropout": config.dropout_at(site) for site in ("embedding", "attention", "residual")}
    return dataclasses.asdict(config) | derived | rates


def _differences(wanted: ModelConfig, possible: ModelConfig, kind: str) -> list[str]:
    """The fields in which two configs make a model of this kind compute different things."""
    idle = {
        ("init", "num_classes", "dropout"): True,
        ("pooling",): kind != "Classifier",
        ("pooler",): kind in ("Encoder", "MaskedLM"),
        ("num_decoder_layers", "start_id"): kind != "EncoderDecoder",
        ("tie_embeddings", "head_bias", "head_transform", "scale_logits"): kind in ("Encoder", "Classifier"),
        ("norm_bias",): wanted.norm == "rmsnorm",
        ("rotary_", "position_base"): "rotary" not in wanted.positions,
        ("relative_",): wanted.positions != "relative",
    }
    parts = [part for group, holds in idle.items() if holds for part in group]
    found = []
    for (name, ours), theirs in zip(_explicit(wanted).items(), _explicit(possible).values(), strict=True):
        close = isinstance(ours, float) and isinstance(theirs, float) and math.isclose(ours, theirs)
        if ours != theirs and not close and not any(part in name for part in parts):
            found.append(f"{name}={theirs} (not {ours})")
    return found


def write_config(config: ModelConfig, kind: str) -> tuple[Family, Options]:
    """The family that can represent a model, and its config. It can if reading that back gives the same model."""
    obstacles = []
    for model_type, family in FAMILIES.items():
        if kind not in family.classes.values():
            continue
        architecture = next(theirs for theirs, ours in family.classes.items() if ours == kind)
        activations = [theirs for theirs, ours in family.activations.items() if ours == config.activation]
        fields = _explicit(config) | {"activation": (activations or list(family.activations))[0]}
        options = {key: fields[field] for field, (key, _) in family.keys.items()} | family.write(config)
        try:
            changes = _differences(config, read_config(family, options, model_type), kind)
        except InputError as error:
            changes = [f"another shape ({error.__cause__})"]
        if not changes:
            return family, {"architectures": [architecture], "model_type": model_type, "dtype": "float32", **options}
        obstacles.append(f"{model_type} needs {', '.join(changes)}")
    raise InputError(
        f"no Transformers family can represent this {kind}: {'; '.join(obstacles) or 'none has that kind'}. "
        "Use --format=jaxformer."
    )
