"""A stored model with shapes in place of its weights, which are neither read nor downloaded."""

import os
from pathlib import Path
from typing import Any

import jax

from jaxformer.config import TrainConfig, from_dict
from jaxformer.data.vocabularies import load_tokenizer
from jaxformer.errors import InputError
from jaxformer.hf.headers import read_architecture
from jaxformer.hf.hub import ModelFiles
from jaxformer.hf.tokenizer import read_tokenizer
from jaxformer.nn.models import MODELS, parameter_shapes
from jaxformer.params import lora
from jaxformer.storage.loading import Loaded
from jaxformer.storage.run_folder import RunFolder
from jaxformer.util.files import read_description


def open_outline(source: str | os.PathLike[str]) -> Loaded:
    """As `open_model`, with `jax.ShapeDtypeStruct`s as variables. A run keeps its LoRA adapters apart."""
    files = ModelFiles(os.fspath(source))
    if not (description := files.json("config.json")):
        raise InputError(f"{files.name} has no config.json, so it is neither a run folder nor a model.")
    if "format_version" not in description:
        kind, config = read_architecture(files)
        return _outline(files.name, MODELS[kind](config), read_tokenizer(files))
    folder = Path(files.name).expanduser()
    return _of_run(RunFolder(folder)) if "run" in description else _of_export(folder)


def adapted_shapes(model: Any, train: TrainConfig) -> Any:
    """The shapes of the model's parameters, and of the LoRA adapters that `train` adds."""
    return jax.eval_shape(lambda params: lora.add_adapters(params, train, jax.random.key(0)), parameter_shapes(model))


def _outline(name: str, model: Any, tokenizer: Any) -> Loaded:
    return Loaded(name, model, {"params": parameter_shapes(model)}, tokenizer)


def _of_run(run: RunFolder) -> Loaded:
    record = run.record()
    assert record is not None
    if "model" in record.custom:
        raise InputError(
            f"{run.path} was trained with the custom model {record.custom['model']}; "
            "load it from Python with jf.load(path, model=...)."
        )
    model = MODELS[record.model_class](record.config.model)
    params = adapted_shapes(model, record.config.train)
    return Loaded(str(run.path), model, {"params": params}, run.tokenizer(), record.labels, record.config)


def _of_export(folder: Path) -> Loaded:
    description = read_description(folder / "config.json")
    try:
        model = MODELS[description["model_class"]](from_dict({"model": description["model"]}).model)
    except (KeyError, AttributeError) as error:
        raise InputError(f"{folder / 'config.json'} is damaged: {error!r}") from error
    return _outline(str(folder), model, load_tokenizer(folder) if (folder / "tokenizer").is_dir() else None)
