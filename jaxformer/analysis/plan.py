"""Whether a run will start and fit, and with which kernel: from the trainer's own programs, compiled but never run."""

import contextlib
import dataclasses
import logging
import math
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from jaxformer.config import Config, override
from jaxformer.distributed import memory
from jaxformer.errors import OutOfMemory
from jaxformer.ops.attend import Choice
from jaxformer.params.roles import Inventory
from jaxformer.storage.run_folder import RunFolder
from jaxformer.tasks.base import OnPolicy
from jaxformer.tokenization.tokenizers import Tokenizer
from jaxformer.training.definition import Definition, Parts, define
from jaxformer.training.experiment import Experiment, build_experiment
from jaxformer.training.programs import Programs

log = logging.getLogger(__name__)

MOST_TRIES = 6
_BATCH_BYTES_PER_TOKEN = 64  # on the host, while a batch is being made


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
    """The run that `jf.train` would start on `devices`. The data is read, but no weights."""
    with tempfile.TemporaryDirectory() as unused:
        return define(config, RunFolder(unused), parts, tokenizer, plan_for=devices)


def make_plan(definition: Definition, capacity: int | None, all_programs: bool = True) -> Plan:
    """Compile the train step; and if that fits and `all_programs` are wanted, initialisation and validation too."""
    config = definition.record.config
    least = memory.least_activation_bytes(config, definition.layout)
    host = memory.capacity(tuple(jax.local_devices(backend="cpu")[:1]))
    batch_bytes = _BATCH_BYTES_PER_TOKEN * config.train.batch_size * config.sequence_length
    if host is not None and min(least, batch_bytes) > host:  # not even a batch can be drawn here
        return Plan(definition, least, None, capacity)
    experiment = build_experiment(definition)
    programs, state, inventory = Programs(experiment), experiment.state_bytes, experiment.steps.inventory
    try:
        with memory.explaining_exhaustion(state, experiment.layout, capacity):
            step = programs.largest_train()
            plan = Plan(
                definition, memory.program_bytes(step), state, capacity, step, tuple(programs.attention), inventory
            )
            if all_programs and plan.fits is not False:
                plan = dataclasses.replace(plan, needed=max(plan.needed, _other_programs_bytes(experiment, programs)))
            return plan
    except OutOfMemory as refusal:  # a TPU's compiler gives no program that does not fit
        if capacity is None or refusal.in_kernel:
            raise
        needed = max(refusal.needed or 0, state + least, capacity + 1)
        return Plan(definition, needed, state, capacity, None, tuple(programs.attention), inventory)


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
    for _ in range(MOST_TRIES):
        if (change := _next_change(plan)) is None:
            break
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
    rows = train.batch_size // layout.size
    larger = [count for count in range(train.accumulation + 1, rows + 1) if rows % count == 0]
    if larger:
        wanted = train.accumulation * (plan.needed - fixed) / (capacity - fixed) if capacity > fixed else math.inf
        return {"train.accumulation": str(next((count for count in larger if count >= wanted), larger[-1]))}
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
