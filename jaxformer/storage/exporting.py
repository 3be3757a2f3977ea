"""`jaxformer export`: a model as a Transformers folder, or in our own format, which holds any model."""

import dataclasses
from pathlib import Path

from jaxformer.errors import InputError
from jaxformer.hf.checkpoints import write_model
from jaxformer.params import lora, weights
from jaxformer.storage.loading import Loaded
from jaxformer.util.files import require_free, staged, write_description


def export(loaded: Loaded, out: Path, own_format: bool, adapters_only: bool = False) -> None:
    """Write a new folder, whole or not at all."""
    require_free(out)
    kind, config, params = type(loaded.model).__name__, loaded.model.config, loaded.variables["params"]
    description = {"model_class": kind, "model": dataclasses.asdict(config), "labels": loaded.labels}
    if adapters_only:
        if loaded.unmerged is None or loaded.config is None:
            raise InputError(f"{loaded.name} is not a LoRA run; leave out --adapters.")
        params = weights.select(loaded.unmerged, lora.is_adapter)
        base = weights.select(loaded.unmerged, lambda name: not lora.is_adapter(name))
        description["base"] = {"name": loaded.config.init_from, "sha256": weights.digest(base)}
    with staged(out.resolve()) as draft:
        if not own_format:
            write_model(draft, kind, config, params, loaded.tokenizer, loaded.labels)
            return
        write_description(draft / "config.json", description)
        weights.write_file(draft / "model.safetensors", weights.flatten(params))
        if loaded.tokenizer is not None:
            loaded.tokenizer.save(draft / "tokenizer")
