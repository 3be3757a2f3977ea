"""Whether a run will start and fit, and with which kernel: from the trainer's own programs, compiled but never run."""

import contextlib
import dataclasses
import logging
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from jaxformer.config import Config, override
from jaxformer.config.checks import stock
from jaxformer.config.lists import source_weights
from jaxformer.config.sources import with_fields
from jaxformer.data.shards import write_blank
from jaxformer.data.vocabularies import LEARNED
from jaxformer.distributed import memory
from jaxformer.errors import OutOfMemory
from jaxformer.hf.paths import SCHEME
from jaxformer.ops.attend import Choice
from jaxformer.params.roles import Inventory
from jaxformer.storage.run_folder import RunFolder
from jaxformer.tasks.base import OnPolicy
from jaxformer.tokenization.tokenizers import Tokenizer
from jaxformer.training.accumulation import budget, until_it_fits
from jaxformer.training.definition import Definition, Parts, define
from jaxformer.training.experiment import Experiment, build_experiment
from jaxformer.training.programs import Programs

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a run needs on each device, in bytes.

    Attributes:
        needed: by the compiler's analysis if there is a `program`; otherwise a lower bound.
        state: the part of it that is weights and optimiser state, if known.
        capacity: what a device has, if known.
        program: the train step for the largest batch, unless it was too large to compile.
        attention: the paths that attention takes in that step.
        inventory: the parameters, unless not even a batch could be drawn.
    """

    definition: Definition
    needed: int
    state: int | None
    capacity: int | None
    program: jax.stages.Compiled | None = None
    attention: Sequence[Choice] = ()
    inventory: Inventory | None = None

    @property
    def fits(self) -> bool | None:
        """None if the capacity is not known."""
        return None if self.capacity is None else self.needed <= self.capacity


def define_planned(
    config: Config, devices: Sequence[Any], parts: Parts = Parts(), tokenizer: Tokenizer | None = None
) -> Definition:
    """The run that `jf.train` would start on `devices`. The data is read where it shapes a step, but no weights."""
    with tempfile.TemporaryDirectory() as scratch:
        run = RunFolder(Path(scratch, "run"))
        if parts.task is not None or not _is_hub_text(config):
            return define(config, run, parts, tokenizer, plan_for=devices)
        log.info("the data on the hub is not fetched: the plan is for full windows of text.")
        write_blank(tokens := Path(scratch, "tokens.bin"), 20 * config.sequence_length)
        stand_in = {"data.path": str(tokens), "data.valid_path": None, "train.metrics": None}
        with _quiet():
            return define(with_fields(config, stand_in), run, parts, tokenizer, plan_for=devices)


def _is_hub_text(config: Config) -> bool:
    """Whether some data is on the hub, and has no say in the vocabulary or in a batch's shape."""
    data = config.data
    is_windows = config.task in ("lm", "masked_lm", "distillation") and not stock(data, "packing")
    has_tokenizer = config.init_from is not None or data.tokenizer not in LEARNED
    return is_windows and has_tokenizer and any(name.startswith(SCHEME) for name in source_weights(data))


def make_plan(definition: Definition, capacity: int | None, all_programs: bool = True) -> Plan:
    """Compile the train step; and if that fits and `all_programs` are wanted, initialisation and validation too."""
    config, layout = definition.task.config, definition.layout
    if memory.exceeds_host(config, layout):
        return Plan(definition, memory.least_activation_bytes(config, layout), None, capacity)
    tried: list[Plan] = []

    def attempt(experiment: Experiment) -> None:
        tried.append(plan := _plan_as_it_is(experiment, capacity, all_programs))
        if available := budget(experiment, capacity):
            memory.require_fit(0, plan.needed, layout, available)

    try:
        until_it_fits(build_experiment(definition), attempt, capacity)
    except OutOfMemory as refusal:
        if capacity is None or refusal.in_kernel:
            raise
    return tried[-1]


def _plan_as_it_is(experiment: Experiment, capacity: int | None, all_programs: bool) -> Plan:
    programs, state, layout = Programs(experiment), experiment.state_bytes, experiment.layout
    plan = Plan(experiment.definition, 0, state, capacity, inventory=experiment.steps.inventory)
    try:
        with memory.explaining_exhaustion(state, layout, capacity):
            step = programs.largest_train()
            needed, attention = memory.program_bytes(step), tuple(programs.attention)
            if all_programs and needed <= (budget(experiment, capacity) or needed):
                needed = max(needed, _other_programs_bytes(experiment, programs))
            return dataclasses.replace(plan, needed=needed, program=step, attention=attention)
    except OutOfMemory as refusal:  # a TPU's compiler gives no program that does not fit
        if capacity is None or refusal.in_kernel:
            raise
        least = state + memory.least_activation_bytes(experiment.steps.config, layout)
        needed = max(refusal.needed or 0, least, capacity + 1)
        return dataclasses.replace(plan, needed=needed, attention=tuple(programs.attention))


def _other_programs_bytes(experiment: Experiment, programs: Programs) -> int:
    with ThreadPoolExecutor(1) as pool:
        sizes = [memory.program_bytes(programs.init(pool).result())]
    idle = memory.tree_bytes(experiment.layout.placed(experiment.shapes.optimizer))
    for batch in experiment.task.valid_batches():
        sizes.append(idle + memory.program_bytes(programs.evaluate(programs.split_for_evaluation(batch)[1])))
    if isinstance(task := experiment.task, OnPolicy):
        for train, batch in (True, task.largest_batch()), *((False, batch) for batch in task.valid_batches()):
            sizes.append(idle + memory.program_bytes(programs.rollout(programs.split_for_evaluation(batch)[1], train)))
    return max(sizes)


def find_remedy(config: Config, plan: Plan, parts: Parts) -> tuple[dict[str, str], Plan] | None:
    """Fields that make the run fit and leave what it learns as it is, with the plan that shows it. None if none do."""
    changes: dict[str, str] = {}
    devices, tokenizer = list(plan.definition.layout.mesh.devices.flat), plan.definition.task.tokenizer
    while change := _next_change(plan):
        changes |= change
        log.info(f"trying {', '.join(f'{name}={value}' for name, value in changes.items())}")
        with _quiet():
            plan = make_plan(define_planned(override(config, changes), devices, parts, tokenizer), plan.capacity, False)
        if plan.fits:
            return changes, plan
    return None


def _next_change(plan: Plan) -> dict[str, str] | None:
    """The cheapest that may help: sharding for a large state, then accumulation, then remat, then sharding anyway."""
    train, layout, capacity = plan.definition.record.config.train, plan.definition.layout, plan.capacity
    if plan.state is None or capacity is None:
        return None
    sharding = {"train.parallel": "fsdp"} | ({"train.replicas": "1"} if train.replicas > 1 else {})
    fixed = min(plan.state * 4 / 3, plan.needed)  # with the gradient, which no smaller micro-batch shrinks
    if layout.replicas > 1 and fixed > 0.75 * capacity:
        return sharding
    if plan.state >= capacity:
        return None
    if train.accumulation != "auto" and train.micro_batches < train.batch_size // layout.size:
        return {"train.accumulation": "auto"}
    if not train.remat:
        return {"train.remat": "true"}
    return sharding if layout.replicas > 1 else None


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The data and the attention paths have been described once."""
    logger = logging.getLogger("jaxformer")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
