"""From a config and the user's parts to all that the loop needs. Bad input is refused here, with nothing written."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import optax

from jaxformer.config import Config, ModelConfig
from jaxformer.data.token_files import is_token_path
from jaxformer.data.vocabularies import ENCODINGS, LEARNED, load_tokenizer
from jaxformer.distributed import memory
from jaxformer.distributed.layout import Layout
from jaxformer.errors import InputError
from jaxformer.nn.models import Transformer
from jaxformer.storage import checkpoint
from jaxformer.storage.loading import Loaded, build, describe_custom, open_model
from jaxformer.storage.outline import open_outline
from jaxformer.storage.run_folder import Record, RunFolder, differences
from jaxformer.tasks import TASKS, Task, stock_task
from jaxformer.tokenization.tokenizers import Tokenizer
from jaxformer.training.fast_paths import choose_compute
from jaxformer.training.optimizer import make_optimizer
from jaxformer.training.step import State, Steps
from jaxformer.training.transfer import adopt_architecture

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A checked run. `stored` is what its folder held; `source` is the model that fresh weights are taken from."""

    run: RunFolder
    record: Record
    stored: Record | None
    steps: Steps
    layout: Layout
    source: Loaded | None

    @functools.cached_property
    def shapes(self) -> State:
        """The state, without its values."""
        return jax.eval_shape(self.steps.init, self.steps.example_batch())

    def require_room(self) -> None:
        """Refuse what is far too large for the devices, before a batch is drawn or a step compiled."""
        memory.require_room(0, memory.least_activation_bytes(self.record.config, self.layout.size), self.layout)
        if replicas := self.layout.better_replicas(self.shapes.params):
            log.warning(
                f"the model's sizes do not divide over {self.layout}, so much of it stays whole on each device; "
                f"set train.replicas={replicas}."
            )
        memory.require_room(memory.tree_bytes(self.layout.placed(self.shapes)), 0, self.layout)


def set_up(
    config: Config,
    run: RunFolder,
    model: Any,
    task: Task | None,
    optimizer: optax.GradientTransformation | None,
    tokenizer: Tokenizer | None = None,
    plan_for: Sequence[Any] | None = None,
) -> Experiment:
    """Read the data and build the model, once it is clear that the folder is free or holds this same experiment.

    `tokenizer` is one that another process has learned. `plan_for` gives the devices of a run that is only planned:
    the weights of `init_from` are not read then.
    """
    layout = Layout.of(config.train, plan_for)
    if config.train.lora_rank and config.init_from is None:
        raise InputError("train.lora_rank adapts a trained model; name one in init_from.")
    if config.init_from is None and config.sequence_length < config.model.max_length:
        raise InputError("train.sequence_length is for init_from; from scratch, lower model.max_length instead.")
    task = task() if isinstance(task, type) else task
    custom = {} if task is None or type(task) is TASKS[config.task] else {"task": type(task).__name__}
    task = task or stock_task(config)
    if isinstance(getattr(model, "config", None), ModelConfig):
        config = dataclasses.replace(config, model=model.config)
    custom |= {} if optimizer is None else {"optimizer": "an optax transformation"}

    stored, fingerprint = run.record(), task.fingerprint(config)
    if stored is not None:
        # These are compared later: the data and init_from decide some of them.
        later = "model.", "train.sequence_length"
        found = [text for name, text in differences(stored.config, config).items() if not name.startswith(later)]
        changed = [] if stored.data_fingerprint == fingerprint else ["the data's content differs"]
        run.refuse_if_different(found + changed + _tokenizer_changes(config, run))

    tokenizer, source = run.tokenizer() if stored else tokenizer, None
    if config.init_from is not None:
        if stored is None or not checkpoint.saved_steps(run.checkpoints):
            own = model if _is_custom(config.init_from) else None
            source = (
                open_outline(config.init_from) if plan_for else open_model(config.init_from, model=own, on_host=True)
            )
            architecture, tokenizer = source.model.config, source.tokenizer
            if tokenizer is None and "task" not in custom and config.data.tokenizer in LEARNED:
                raise InputError(f"init_from={source.name} has no tokenizer; name the one it knows in data.tokenizer.")
        else:
            architecture = stored.config.model
        # The config's own max_length still says how long the training sequences are.
        train = dataclasses.replace(
            config.train, sequence_length=config.train.sequence_length or config.model.max_length
        )
        config = dataclasses.replace(config, model=adopt_architecture(config.model, architecture), train=train)
    config = task.config = dataclasses.replace(config, model=task.setup(config, tokenizer))
    compute = choose_compute(config)
    model = build(model or task.model_class, config.model, compute)
    if isinstance(model, Transformer) and "task" not in custom and not isinstance(model, task.model_class):
        raise InputError(f"the task {config.task} trains a {task.model_class.__name__}, not a {type(model).__name__}.")
    custom |= {"model": description} if (description := describe_custom(model)) else {}

    record = Record(config, type(model).__name__, custom, fingerprint, task.labels)
    if stored is not None:
        there, here = (
            dict.fromkeys(("model", "task", "optimizer"), "the stock one") | c for c in (stored.custom, custom)
        )
        parts = [
            f"the {part} is {there[part]} there and {here[part]} here" for part in here if here[part] != there[part]
        ]
        run.refuse_if_different([*differences(stored.config, config).values(), *parts])
    optimizer = optimizer or make_optimizer(config.optimizer, config.train.steps, compute.precision)
    steps = Steps(model, task, optimizer, config, layout, stock=not custom.keys() & {"model", "task"})
    return Experiment(run, record, stored, steps, layout, source)


def _tokenizer_changes(config: Config, run: RunFolder) -> list[str]:
    """A tokenizer that is given as a folder can change under its name."""
    name = config.data.tokenizer
    if config.init_from or name in (*LEARNED, "byte", *ENCODINGS) or not Path(name).expanduser().is_dir():
        return []
    saved = run.tokenizer()
    same = saved is None or is_token_path(config.data.path) or saved.fingerprint == load_tokenizer(name).fingerprint
    return [] if same else [f"the tokenizer in {name} has changed"]


def _is_custom(source: str) -> bool:
    run = RunFolder(source)
    record = run.record() if (run.path / "checkpoints").is_dir() or run.store.pointer.exists() else None
    return record is not None and "model" in record.custom
