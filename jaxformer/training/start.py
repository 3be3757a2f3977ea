"""The state that a run starts from: its newest sound checkpoint, another model's weights, or fresh ones."""

import logging
from collections.abc import Callable
from concurrent.futures import Executor

import jax

from jaxformer.distributed import hosts
from jaxformer.errors import InputError
from jaxformer.storage import checkpoint
from jaxformer.storage.loading import Loaded
from jaxformer.training.experiment import Experiment
from jaxformer.training.programs import Programs
from jaxformer.training.progress import Progress
from jaxformer.training.step import State
from jaxformer.training.transfer import carry_over

log = logging.getLogger(__name__)


def resume(experiment: Experiment) -> tuple[State, Progress] | None:
    """None if nothing was ever saved. Damaged checkpoints are set aside only once an older one has been read."""
    run, shapes = experiment.run, experiment.layout.placed(experiment.shapes)
    damaged: dict[int, InputError] = {}
    for step in reversed(hosts.by_leader(lambda: checkpoint.saved_steps(run.checkpoints))):
        try:
            state = State(*(checkpoint.restore(run.checkpoints, step, *item) for item in shapes._asdict().items()))
            progress = Progress(**checkpoint.read_progress(run.checkpoints, step))
        except InputError as error:
            damaged[step] = error
            continue
        with hosts.together():
            for bad in damaged if hosts.leads() else ():
                log.warning(f"{damaged[bad]} It was moved to {run.set_aside(bad)}.")
        if step < experiment.record.config.train.steps:
            log.info(f"resuming {run.path} from step {step:,}")
        return state, progress
    if damaged:
        raise InputError(
            f"none of the {len(damaged)} checkpoints can be read: {damaged[max(damaged)]} "
            "Restore them from a backup, or start again in a new --workdir."
        )
    return None


def beginning(experiment: Experiment, programs: Programs, pool: Executor) -> Callable[[], tuple[State, Progress]]:
    """A function that gives step 0. What it needs is compiled in `pool` meanwhile."""
    if (source := experiment.definition.source) is not None:
        return lambda: (_from_source(experiment, source), Progress())
    program = pool.submit(programs.lowered_init().compile)
    return lambda: (program.result()(experiment.example), Progress())


def _from_source(experiment: Experiment, source: Loaded) -> State:
    steps, sharding = experiment.steps, experiment.layout.shardings(experiment.shapes)
    params = carry_over(source, experiment.record.labels, steps, experiment.example)
    source.variables.clear()  # frees the source's copy of the weights
    return jax.jit(steps.begin, out_shardings=sharding, donate_argnums=0)(params)
