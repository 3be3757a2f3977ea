"""`jf.load`: a model with its weights and tokenizer."""

import dataclasses
import os
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxformer import checkpoint as checkpoints
from jaxformer.config import Config, ModelConfig
from jaxformer.data.tokenizers import Tokenizer
from jaxformer.errors import InputError
from jaxformer.nn.compute import Compute, Precision
from jaxformer.nn.layers import Layer
from jaxformer.nn.models import MODELS, Transformer
from jaxformer.run_folder import RunFolder


@dataclasses.dataclass(frozen=True)
class Loaded:
    """All that the commands need of a stored model. `config` is that of its run, or the default."""

    name: str
    model: Any
    variables: Any
    tokenizer: Any
    labels: list[str] | None = None
    config: Config = dataclasses.field(default_factory=Config)

    @property
    def class_names(self) -> list[str]:
        """A classifier's labels, or its class numbers if it has none."""
        return self.labels or [str(index) for index in range(self.model.config.num_classes)]

    def require(self, purpose: str, *kinds: type) -> None:
        """Refuse a model that cannot serve `purpose`."""
        if not isinstance(self.model, kinds):
            wanted, found = " or ".join(kind.__name__ for kind in kinds), type(self.model).__name__
            raise InputError(f"{purpose} needs a model of the kind {wanted}, but {self.name} is of the kind {found}.")
        if self.tokenizer is None:
            raise InputError(f"{purpose} needs a tokenizer, but {self.name} has none; use jf.load from Python.")


def build(model: Any, config: ModelConfig, compute: Compute) -> Any:
    """A module for `config`, from a class, a function of the config, or an instance that serves as a pattern."""
    if not isinstance(model, nn.Module):
        model = model(config)
    return model.clone(config=config, compute=compute) if isinstance(model, Layer) else model


def describe_custom(model: Any) -> str | None:
    """What sets `model` apart from a stock one, by name. None if nothing does."""

    def name(part: Any) -> str:
        if hasattr(part, "func"):  # functools.partial: its plain arguments change the mathematics too
            settings = {k: v for k, v in part.keywords.items() if isinstance(v, bool | int | float | str)}
            return f"{name(part.func)}{settings or ''}"
        return getattr(part, "__name__", type(part).__name__)

    fields = ("attention", "feed_forward") if isinstance(model, Transformer) else ()
    parts = [f"{f}={name(getattr(model, f))}" for f in fields if getattr(model, f) is not getattr(Transformer, f)]
    if type(model) in MODELS.values() and not parts:
        return None
    return f"{type(model).__name__}({', '.join(parts)})"


def example_inputs(model: Any) -> tuple[jax.Array, ...]:
    """The smallest arguments that a stock model takes."""
    tokens = jnp.zeros((1, 1), jnp.int32)
    if isinstance(model, MODELS["Decoder"]):
        return tokens, jnp.zeros((1, 1, model.config.d_model))
    return (tokens, tokens) if isinstance(model, MODELS["EncoderDecoder"]) else (tokens,)


def load(
    source: str | os.PathLike[str], *, checkpoint: str | int = "latest", model: Any = None, precision: Precision = "float32"
) -> tuple[Any, Any, Tokenizer]:
    """(model, variables, tokenizer) from a run folder.

    Args:
        checkpoint: "latest", "best" (lowest validation loss), or a saved step.
        model: for a run that trained a custom model, what `jf.train` was given.
        precision: of the returned model's matrix products.
    """
    loaded = open_model(source, checkpoint, model, precision)
    return loaded.model, loaded.variables, loaded.tokenizer


def open_model(
    source: str | os.PathLike[str], checkpoint: str | int = "latest", model: Any = None, precision: Precision = "float32"
) -> Loaded:
    """`load`, with the labels and the run's config too."""
    run = RunFolder(os.fspath(source))
    record = run.record() if (run.path / "config.json").is_file() else None
    if record is None:
        raise InputError(f"{source} is not a run folder: it has no config.json.")
    if model is not None or record.model_class in MODELS:
        model = build(model or MODELS[record.model_class], record.config.model, Compute(precision, True))
    if "model" in record.custom and (model is None or describe_custom(model) is None):
        raise InputError(
            f"{source} was trained with the custom model {record.custom['model']}; "
            "load it from Python with jf.load(path, model=...)."
        )
    step = _choose_step(run, checkpoint)
    like = None
    if isinstance(model, Transformer) and "task" not in record.custom:
        like = jax.eval_shape(model.init, jax.random.key(0), *example_inputs(model))["params"]
    sharding = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    params = checkpoints.restore(run.checkpoints, step, "params", like, sharding)
    return Loaded(str(source), model, {"params": params}, run.tokenizer(), record.labels, record.config)


def _choose_step(run: RunFolder, checkpoint: str | int) -> int:
    steps = checkpoints.saved_steps(run.checkpoints)
    if not steps:
        raise InputError(f"{run.path} has no checkpoint yet; train it further.")
    step = {"latest": steps[-1]}.get(str(checkpoint), checkpoint)
    if checkpoint == "best":
        step = checkpoints.read_progress(run.checkpoints, steps[-1])["best_step"]
    if not str(step).isdigit() or int(step) not in steps:
        raise InputError(f"{run.path} has no checkpoint {checkpoint}; use latest, or one of the steps {steps}.")
    return int(step)
