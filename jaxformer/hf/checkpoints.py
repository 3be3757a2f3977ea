"""Reading and writing a Transformers folder's weights."""

import collections
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxformer.config import ModelConfig
from jaxformer.errors import InputError
from jaxformer.hf.configs import identify, read_config, write_config
from jaxformer.hf.families import Family
from jaxformer.hf.hub import ModelFiles
from jaxformer.hf.tokenizer import HubTokenizer, write_tokenizer
from jaxformer.nn.models import MODELS, parameter_shapes
from jaxformer.params import weights
from jaxformer.tokenization.tokenizers import Tokenizer


class Place(NamedTuple):
    """Where one of our parameters lies in their checkpoint."""

    name: str
    in_body: bool
    transposed: bool
    third: int | None


def _place(family: Family, config: ModelConfig, name: str) -> Place:
    layer, _, leaf = name.rpartition("/")
    pattern = re.sub(r"block_\d+", "block_{}", layer)
    gated = "_1" if config.activation.endswith("glu") else ""
    theirs, _, third = (
        (family.names | family.heads)[pattern].format(*re.findall(r"\d+", layer), gated=gated).partition("#")
    )
    in_body = pattern in family.names
    transposed = leaf == "kernel" and (family.transposed or not in_body)
    return Place(
        f"{theirs}.{'bias' if leaf == 'bias' else 'weight'}", in_body, transposed, int(third) if third else None
    )


def _read_tensors(files: ModelFiles, family: Family) -> dict[str, np.ndarray]:
    """Under the names of the family's tables: without prefix, old spellings, buffers or second copies."""
    single = files.find("model.safetensors")
    shards = (
        ["model.safetensors"] if single else files.json("model.safetensors.index.json").get("weight_map", {}).values()
    )
    if not shards:
        raise InputError(f"{files.name} has no model.safetensors within reach; pickled weights (.bin) are not read.")
    tensors = {}
    for shard in sorted(set(shards)):
        if (path := files.find(shard)) is None:
            raise InputError(f"{files.name} lacks {shard}, which its index names.")
        for name, value in weights.read_file(path).items():
            name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name.removeprefix(family.prefix)))
            if not re.fullmatch(family.skipped, name):
                tensors[name] = value
    for copy, original in family.copies.items():
        if copy in tensors:
            tensors.setdefault(original, tensors.pop(copy))
    return tensors


def read_model(files: ModelFiles) -> tuple[str, ModelConfig, Any, list[str] | None]:
    """(the name of our class, its config, float32 parameters, a classifier's labels)"""
    options = files.json("config.json")
    family, kind = identify(options, files.name)
    config = read_config(family, options, files.name)
    tensors = _read_tensors(files, family)
    if not options.get("architectures"):  # then the heads tell
        layers = {name.rpartition(".")[0] for name in tensors}
        heads = {"Classifier": "classifier", "MaskedLM": "transform/dense"}
        kind = next((other for other, head in heads.items() if family.heads.get(head) in layers), kind)

    # The weights overrule the config on these: checkpoints of one model differ from release to release.
    changes: dict[str, Any] = {"pooler": config.pooler and (kind == "Classifier" or "pooler.dense.weight" in tensors)}
    table, head = f"{family.names['tokens']}.weight", f"{family.heads['head']}.weight"
    if config.tie_embeddings and head in tensors:
        changes["tie_embeddings"] = np.array_equal(tensors.setdefault(table, tensors[head]), tensors[head])
        if changes["tie_embeddings"]:
            del tensors[head]
    labels = None
    if kind == "Classifier":
        names = options.get("id2label") or {
            str(index): f"LABEL_{index}" for index in range(options.get("num_labels", 2))
        }
        labels = [str(names[key]) for key in sorted(names, key=int)]
        changes["num_classes"] = len(labels)
    config = ModelConfig(**vars(config) | changes)

    shapes = weights.flatten(parameter_shapes(MODELS[kind](config)))
    places = {name: _place(family, config, name) for name in shapes}
    wanted = {}
    for name, place in places.items():
        *rows, columns = shapes[name].shape[:: -1 if place.transposed else 1]
        wanted[place.name] = (*rows, columns if place.third is None else 3 * columns)
    weights.check_fit(files.name, tensors, wanted)
    params = {}
    for name, place in places.items():
        value = (
            tensors.pop(place.name) if place.third is None else np.split(tensors[place.name], 3, axis=-1)[place.third]
        )
        if value.dtype.kind in "iub":
            raise InputError(f"{files.name} stores {place.name} as {value.dtype}; quantised weights are not supported.")
        params[name] = np.ascontiguousarray(value.T if place.transposed else value, np.float32)
    return kind, config, weights.nest(params), labels


def write_model(
    folder: Path,
    kind: str,
    config: ModelConfig,
    params: Any,
    tokenizer: Tokenizer | None,
    labels: list[str] | None,
    problem_type: str | None = None,
    trained: bool = False,
) -> None:
    """A new folder that Transformers' `Auto` classes load. A `trained` model has learned its tokenizer's end token."""
    family, options = write_config(config, kind)
    prefix = "" if kind == "Encoder" else family.prefix
    parts: dict[str, dict[int, np.ndarray]] = collections.defaultdict(dict)
    for name, value in weights.flatten(params).items():
        place = _place(family, config, name)
        parts[prefix * place.in_body + place.name][place.third or 0] = np.asarray(
            value.T if place.transposed else value
        )
    tensors = {name: np.concatenate([part[i] for i in sorted(part)], axis=-1) for name, part in parts.items()}
    tensors |= {
        copy: tensors[original]
        for copy, original in family.copies.items()
        if original.endswith("bias") and original in tensors
    }

    if labels:
        options |= {"id2label": dict(enumerate(labels)), "label2id": {name: i for i, name in enumerate(labels)}}
    if problem_type:
        options["problem_type"] = problem_type
    named = tokenizer.named_tokens if tokenizer else {}
    for role in "bos_token", "eos_token", "pad_token":
        options[f"{role}_id"] = tokenizer.special_tokens.get(named[role]) if tokenizer and role in named else None
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(options, indent=2) + "\n")
    weights.write_file(folder / "model.safetensors", tensors)
    if tokenizer is not None:
        write_tokenizer(tokenizer, folder)
    if isinstance(tokenizer, HubTokenizer) and tokenizer.generation:
        starts = {name: value for name, value in options.items() if name.endswith("_token_id") and value is not None}
        ends = {"eos_token_id": tokenizer.stop_ids} if trained and len(tokenizer.stop_ids) > 1 else {}
        (folder / "generation_config.json").write_text(
            json.dumps(starts | tokenizer.generation | ends, indent=2) + "\n"
        )
