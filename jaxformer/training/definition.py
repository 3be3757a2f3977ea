"""From a config and the user's parts to a model and a task. Bad input is refused here, with nothing written."""

import dataclasses
import functools
import logging
import math
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import optax

from jaxformer.config import Config, ModelConfig, derived
from jaxformer.config.checks import stock
from jaxformer.config.lists import scored_metrics, source_weights
from jaxformer.config.sources import require_storable, undeclared_fields, with_fields
from jaxformer.data.datasets import DATA_SETS, PATH_FIELDS, QUESTION_SETS, STDLIB
from jaxformer.data.orders import Place
from jaxformer.data.sources import files_at
from jaxformer.data.token_files import is_token_path
from jaxformer.data.vocabularies import ENCODINGS, LEARNED, load_tokenizer
from jaxformer.distributed.layout import Layout
from jaxformer.errors import InputError
from jaxformer.evaluation.metrics import require_known
from jaxformer.nn.layers import Layer
from jaxformer.nn.models import Classifier, EncoderDecoderClassifier, Transformer
from jaxformer.ops import Compute
from jaxformer.params import weights
from jaxformer.storage import checkpoint
from jaxformer.storage.abstract import open_abstract
from jaxformer.storage.loading import Loaded, build, describe_custom, holds_custom_model, open_model
from jaxformer.storage.run_folder import Record, RunFolder, differences
from jaxformer.tasks import TASKS, Task
from jaxformer.tasks.base import FileTask
from jaxformer.tokenization.tokenizers import Tokenizer
from jaxformer.training import migrations
from jaxformer.training.fast_paths import FastPaths, choose_fast_paths
from jaxformer.training.optimizer import at_unit_rates
from jaxformer.training.trackers import require_client
from jaxformer.training.transfer import adopt_architecture, with_usual_pooler
from jaxformer.util.files import user_path
from jaxformer.util.reuse import reusing

log = logging.getLogger(__name__)


class Parts(NamedTuple):
    """What the user passed to `jf.train`. None stands for the stock part."""

    model: Any = None
    task: Task | type[Task] | None = None
    optimizer: optax.GradientTransformation | None = None


@dataclasses.dataclass(frozen=True)
class Definition:
    """A run whose data has been read, and that belongs in its folder. No batch has been drawn yet.

    Attributes:
        stored: what the folder held.
        source: the model that fresh weights are taken from.
        frozen: the (module, variables) of the task's other models, under their names.
    """

    run: RunFolder
    record: Record
    stored: Record | None
    model: Any
    task: Task
    parts: Parts
    layout: Layout
    fast_paths: FastPaths
    source: Loaded | None
    frozen: dict[str, tuple[Any, Any]]

    @property
    def frozen_variables(self) -> dict[str, Any]:
        """The variables of the task's other models, as the task gave them."""
        return {name: variables for name, (_, variables) in self.frozen.items()}

    @functools.cached_property
    def shape(self) -> Hashable:
        """Equal for runs that trace the same programs: they differ at most in their seeds and learning rates."""
        if self.parts.task is not None:  # its loss may read anything
            return object()
        record, config = self.record, self.record.config
        config = dataclasses.replace(config, seed=0, optimizer=at_unit_rates(config.optimizer))
        past = record.revision, repr(record.extensions), repr((self.stored and self.stored.roles) or {})
        return config, record.data_fingerprint, id(self.parts.model), id(self.parts.optimizer), past, self.layout


@reusing()  # so that each file is hashed once
def define(
    config: Config,
    run: RunFolder,
    parts: Parts = Parts(),
    tokenizer: Tokenizer | None = None,
    plan_for: Sequence[Any] | None = None,
    devices: Sequence[Any] | None = None,
) -> Definition:
    """Read the data and build the model, once it is clear that the folder is free or holds this same experiment.

    `tokenizer` is one that another process has learned. `plan_for` gives the devices of a run that is only planned:
    nothing runs on them, and the weights of `init_from` are not read. A real run takes `devices`, by default all.
    """
    asked = _checked(config, parts.model)
    _require_apart(asked, run)
    layout = Layout.of(asked.train, plan_for or devices)
    task = parts.task or TASKS[asked.task]
    task = task() if isinstance(task, type) else task
    own_task = type(task) is not TASKS[asked.task]

    stored = run.record(like=asked)
    _require_honoured(asked, task)
    fingerprint, reading = migrations.reading_as_before(stored, task, asked)
    if stored is not None:
        with reading():
            _refuse_other_settings(run, stored, asked, fingerprint)
        if parts.task is not None:
            migrations.keep_reading_as_before(stored, task)
        tokenizer = migrations.tokenizer_as_before(run.tokenizer(), stored)
    source = _source(asked, run, stored, parts.model, own_task, planned=plan_for is not None)
    generation = _generation(source, stored)
    with reading():
        tokenizer = source.tokenizer if source else tokenizer
        resolved = _read_data(_with_architecture(asked, source, stored, task), task, tokenizer, generation, stored)

    fast_paths = choose_fast_paths(resolved, layout.devices[0], planned=plan_for is not None)
    model = build(parts.model or _model_class(task, source, stored), resolved.model, fast_paths.compute)
    if isinstance(model, Transformer) and not own_task and not isinstance(model, task.model_class):
        raise InputError(f"the task {asked.task} trains a {task.model_class.__name__}, not a {type(model).__name__}.")
    frozen = _frozen_models(task, fast_paths.compute)

    custom = _custom_parts(model, task if own_task else None, parts.optimizer, frozen)
    source_commit = stored.source_commit if stored else None
    record = Record(
        resolved,
        type(model).__name__,
        custom,
        fingerprint,
        task.labels,
        revision=stored.revision if stored else migrations.REVISION,
        generation=generation,
        columns=dict(task.columns) if isinstance(task, FileTask) else {},
        source_commit=source.provenance.commit if source else source_commit,
        model_type=source.provenance.model_type if source else stored.model_type if stored else None,
    )
    if stored is not None:
        if stored.origin and not run.environments():  # a branch that has not begun has only its parent's length
            stored = dataclasses.replace(stored, config=dataclasses.replace(stored.config, train=resolved.train))
        if stored.origin and resolved.train.steps <= stored.origin["step"]:
            raise InputError(
                f"the branch would end at step {resolved.train.steps:,}, where its parent already was; "
                "give it --cool-down, or raise train.steps."
            )
        found = [*differences(stored.config, resolved).values(), *_other_parts(stored, record)]
        run.refuse_if_different(found, resumable=not stored.custom)
        record = dataclasses.replace(
            record, extensions=stored.extensions, origin=stored.origin, kept_steps=_kept(run, stored, resolved)
        )
    return Definition(run, record, stored, model, task, parts, layout, fast_paths, source, frozen)


def _kept(run: RunFolder, stored: Record, config: Config) -> list[int]:
    """What was kept on purpose stays, when `train.keep_every` changes."""
    every = stock(stored.config.train, "keep_every")
    if every in (None, stock(config.train, "keep_every")):
        return stored.kept_steps
    return sorted(
        {*stored.kept_steps, *(step for step in checkpoint.saved_steps(run.checkpoints) if step % every == 0)}
    )


def _checked(config: Config, model: Any) -> Config:
    """The config, in which a model that was given as a module has put its own."""
    own = getattr(model, "config", None)
    if isinstance(own, ModelConfig):
        unused = differences(dataclasses.replace(config, model=own), config)
        if unused and config.model != ModelConfig():
            log.warning(f"the model has its own config, so {', '.join(unused)} of the run's config will not be used.")
        config = dataclasses.replace(config, model=own)
    if config.train.lora_rank and config.init_from is None:
        raise InputError("train.lora_rank adapts a trained model; name one in init_from.")
    if config.init_from is None and config.sequence_length < config.model.max_length:
        raise InputError("train.sequence_length is for init_from; from scratch, lower model.max_length instead.")
    if loose := undeclared_fields(config):
        log.warning(f"{loose[0]} is no field, so the run will not save it; make its class a frozen dataclass.")
    windows = (derived.window_at(config.model, layer) for layer in range(config.model.num_layers))
    if model is None and config.model.window and not any(windows):
        log.warning("no layer takes model.window: each is a global one, or a subclass has declared the field its own.")
    if model is None and config.model.num_experts and not derived.has_experts(config.model):
        raise InputError("a subclass declares model.num_experts, so the stock model does not read it; pass model=.")
    require_storable(config)
    return config


def _require_apart(config: Config, run: RunFolder) -> None:
    """A run folder inside the data folder is left out of the data, but the data folder itself cannot be."""
    named = [(field, getattr(config.data, field)) for field in PATH_FIELDS]
    for field, name in [*named, *(("mixture", name) for name in source_weights(config.data))]:
        if name and name not in (STDLIB, *DATA_SETS) and _same_folder(name, run.path):
            raise InputError(f"--workdir={run.path} is data.{field} itself; choose a folder inside it, or elsewhere.")


def _require_honoured(config: Config, task: Task) -> None:
    """Refuse the settings that this run could not carry out."""
    for field in "mixture", "packing":
        if stock(config.data, field) and not task.mixes_and_packs:
            raise InputError(f"the task {type(task).__name__} does not read data.{field}; lm and masked_lm do.")
    for metric, data in scored_metrics(config.train).values():
        require_known(metric, data)
        files_at(QUESTION_SETS.get(data, data))
    require_client(config)
    if stock(config.train, "metric_examples") and not stock(config.train, "metrics"):
        log.warning("train.metric_examples does nothing without train.metrics.")
    if stock(config.data, "mixture") and config.data.path != STDLIB:
        log.info(f"data.mixture stands in for data.path={config.data.path}.")


def _same_folder(name: str, folder: Path) -> bool:
    return not is_token_path(name) and user_path(name).resolve() == folder.resolve()


def _refuse_other_settings(run: RunFolder, stored: Record, config: Config, fingerprint: str) -> None:
    """Before the data is read. The model's fields are compared later, since the data and init_from decide some."""
    later = (
        "model.",
        "train.sequence_length",
        *["train.steps"] * bool(stock(config.train, "epochs") or stock(config.train, "tokens")),
    )
    found = [text for name, text in differences(stored.config, config).items() if not name.startswith(later)]
    changed = ["the data's content differs"] if stored.data_fingerprint != fingerprint else []
    if _tokenizer_has_changed(config, run):
        changed.append(f"the tokenizer in {config.data.tokenizer} has changed")
    # The stored config does not help if the files that it names have changed.
    same_files = not changed or stored.config.data != config.data
    run.refuse_if_different(found + changed, resumable=same_files and not stored.custom)


def _tokenizer_has_changed(config: Config, run: RunFolder) -> bool:
    """A tokenizer that is given as a path can change under its name."""
    name = config.data.tokenizer
    if config.init_from or name in (*LEARNED, "byte", *ENCODINGS) or not user_path(name).exists():
        return False
    saved = run.tokenizer()
    if saved is None or any(map(is_token_path, source_weights(config.data))):
        return False
    return saved.fingerprint != load_tokenizer(name).fingerprint


def _source(
    config: Config, run: RunFolder, stored: Record | None, model: Any, own_task: bool, planned: bool
) -> Loaded | None:
    """The model of `init_from`, unless the run has weights of its own by now."""
    if config.init_from is None or (stored is not None and (stored.origin or checkpoint.saved_steps(run.checkpoints))):
        return None
    own = model if holds_custom_model(config.init_from) else None
    name = (stored and stored.source) or config.init_from
    source = open_abstract(name, own) if planned else open_model(name, model=own, on_host=True)
    if source.tokenizer is None and not own_task and config.data.tokenizer in LEARNED:
        why = source.provenance.no_tokenizer
        raise InputError(f"init_from={source.name} needs its tokenizer, but {why} Or name that in data.tokenizer.")
    return source


def _model_class(task: Task, source: Loaded | None, stored: Record | None) -> type:
    """A classifier that starts from an encoder-decoder has both its stacks."""
    name = type(source.model).__name__ if source else stored.model_class if stored else ""
    has_both = task.model_class is Classifier and name in ("EncoderDecoder", "EncoderDecoderClassifier")
    return EncoderDecoderClassifier if has_both else task.model_class


def _with_architecture(config: Config, source: Loaded | None, stored: Record | None, task: Task) -> Config:
    """With `init_from`, the config's own max_length says only how long the training sequences are."""
    if source is not None:
        architecture = source.model.config
        if issubclass(task.model_class, Classifier) and not (config.train.lora_rank or config.model.siamese):
            architecture = with_usual_pooler(architecture, source.provenance.model_type)
    elif stored is not None and config.init_from is not None:
        architecture = stored.config.model
    else:
        return config
    train = dataclasses.replace(config.train, sequence_length=config.train.sequence_length or config.model.max_length)
    return dataclasses.replace(config, model=adopt_architecture(config.model, architecture), train=train)


def _generation(source: Loaded | None, stored: Record | None) -> int:
    if stored is not None:
        return stored.generation
    return 0 if source is None else source.provenance.runs


def _read_data(
    config: Config, task: Task, tokenizer: Tokenizer | None, generation: int, stored: Record | None
) -> Config:
    """The config with what the data decides."""
    if isinstance(task, FileTask):
        task.generation, task.data_place = generation, stored.data_place if stored else Place()
    task.config = dataclasses.replace(config, model=task.setup(config, tokenizer))
    task.config = _in_steps(task.config, task, stored)
    return task.config


def _in_steps(config: Config, task: Task, stored: Record | None) -> Config:
    """With a length that was given in epochs or tokens as `train.steps`."""
    train, per_example = config.train, task.tokens_per_example
    if epochs := stock(train, "epochs"):
        field, steps = "epochs", task.steps_for_epochs(epochs)
    elif tokens := stock(train, "tokens"):
        origin = stored.origin if stored else {}
        left = tokens - origin.get("tokens", 0)
        field, steps = (
            "tokens",
            origin.get("step", 0) + math.ceil(left / per_example / train.batch_size) if per_example else None,
        )
    else:
        return config
    if steps is None:
        raise InputError(f"the task {type(task).__name__} cannot count its {field}; set train.steps instead.")
    log.info(f"train.{field}={epochs or tokens:,} stands in for train.steps.")
    return with_fields(config, {"train.steps": max(steps, 1), f"train.{field}": None})


def _frozen_models(task: Task, compute: Compute) -> dict[str, tuple[Any, Any]]:
    """They compute as the trained model does, but keep nothing for a gradient that would need remat."""
    compute = dataclasses.replace(compute, remat=False, scan_layers=False)
    return {
        name: (model.clone(compute=compute) if isinstance(model, Layer) else model, variables)
        for name, (model, variables) in task.frozen_models().items()
    }


def _custom_parts(model: Any, task: Task | None, optimizer: Any, frozen: dict[str, tuple[Any, Any]]) -> dict[str, str]:
    parts = {
        "task": task and type(task).__name__,
        "optimizer": optimizer and "an optax transformation",
        "model": describe_custom(model),
    }
    for name, (_, variables) in frozen.items():
        parts[f"frozen model {name}"] = f"the one with the hash {weights.digest(variables)[:16]}"
    return {part: description for part, description in parts.items() if description}


def _other_parts(stored: Record, record: Record) -> list[str]:
    found = []
    for part in dict.fromkeys(("model", "task", "optimizer", *stored.custom, *record.custom)):
        default = "absent" if part.startswith("frozen") else "the stock one"
        there, here = stored.custom.get(part, default), record.custom.get(part, default)
        if there != here:
            found.append(f"the {part} is {there} there and {here} here")
    return found
