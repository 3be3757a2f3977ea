"""A checkpoint's architecture, from its config and the headers of its safetensors files."""

import dataclasses
import logging
from pathlib import Path

import numpy as np
import safetensors

from jaxformer.config import ModelConfig
from jaxformer.errors import InputError
from jaxformer.hf.configs import identify, read_config
from jaxformer.hf.hub import ModelFiles, is_hub_id

log = logging.getLogger(__name__)

ROWS = 64  # of a head and an embedding, to tell a second copy from weights of its own


def read_architecture(files: ModelFiles) -> tuple[str, ModelConfig]:
    """The class and config that `checkpoints.read_model` gives, where the weights overrule config.json."""
    options = files.json("config.json")
    family, kind = identify(options, files.name)
    config = read_config(family, options, files.name)
    if (stored := _stored(files)) is None:
        log.warning(f"the weights of {files.name} are not within reach, so this goes by its config.json alone.")
    else:
        layers = {name.removeprefix(family.prefix).removesuffix(".weight"): name for name in stored}
        if not options.get("architectures"):
            heads = {"Classifier": "classifier", "MaskedLM": "transform/dense"}
            kind = next((other for other, head in heads.items() if family.heads.get(head) in layers), kind)
        tied, pair = config.tie_embeddings, (layers.get(family.names["tokens"]), layers.get(family.heads["head"]))
        if tied and pair[0] and pair[1]:
            table, head = (_first_rows(stored[name], name) for name in (pair[0], pair[1]))
            if table is None or head is None:
                log.warning(f"{files.name} stores a head that its config.json calls tied; it is counted as a copy.")
            else:
                tied = np.array_equal(table, head)
        pooler = config.pooler and (kind == "Classifier" or family.names["pooler"] in layers)
        config = dataclasses.replace(config, tie_embeddings=tied, pooler=pooler)
    if kind == "Classifier":
        classes = len(options.get("id2label") or range(options.get("num_labels", 2)))
        config = dataclasses.replace(config, num_classes=classes)
    return kind, config


def _stored(files: ModelFiles) -> dict[str, Path | None] | None:
    """Each tensor's name, with its file if that is on this machine. None if the names cannot be had."""
    if (single := files.local("model.safetensors")) is not None:
        try:
            with safetensors.safe_open(single, "numpy") as tensors:
                return dict.fromkeys(tensors.keys(), single)
        except (safetensors.SafetensorError, OSError) as error:
            raise InputError(f"{single} is cut short or damaged ({error}); get or export it again.") from error
    if shards := files.json("model.safetensors.index.json").get("weight_map"):
        paths = {shard: files.local(shard) for shard in set(shards.values())}
        return {name: paths[shard] for name, shard in shards.items()}
    if not is_hub_id(files.name):
        return None
    import huggingface_hub

    try:  # asks for the file's first bytes only
        header = huggingface_hub.parse_safetensors_file_metadata(
            files.repo, "model.safetensors", revision=files.revision
        )
        return dict.fromkeys(header.tensors)
    except Exception:  # the HTTP client's errors differ between releases of huggingface_hub
        return None


def _first_rows(path: Path | None, name: str) -> np.ndarray | None:
    if path is None:
        return None
    with safetensors.safe_open(path, "numpy") as tensors:
        rows = tensors.get_slice(name)
        return rows[: min(ROWS, rows.get_shape()[0])]
