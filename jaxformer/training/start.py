"""The state that a run starts from: its newest sound checkpoint, another model's weights, or fresh ones."""

import logging

import jax

from jaxformer import checkpoint, hosts
from jaxformer.errors import InputError
from jaxformer.training.experiment import Experiment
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
        _announce(experiment, step)
        return state, progress
    if damaged:
        raise InputError(
            f"none of the {len(damaged)} checkpoints can be read: {damaged[max(damaged)]} "
            "Restore them from a backup, or start again in a new --workdir."
        )
    return None


def _announce(experiment: Experiment, step: int) -> None:
    steps = experiment.record.config.train.steps
    if step < steps:
        log.info(f"resuming {experiment.run.path} from step {step:,}")
    if experiment.stored and (before := experiment.stored.config.train.steps) != steps:
        log.info(f"train.steps rose from {before:,} to {steps:,}; continuing on the new schedule.")


def begin(experiment: Experiment) -> tuple[State, Progress]:
    """Step 0."""
    steps, sharding = experiment.steps, experiment.layout.shardings(experiment.shapes)
    if experiment.source is None:
        return jax.jit(steps.init, out_shardings=sharding)(steps.example_batch()), Progress()
    params = carry_over(experiment.shapes.params, experiment.source, experiment.record.labels, steps)
    experiment.source.variables.clear()  # frees the source's copy of the weights
    return jax.jit(steps.begin, out_shardings=sharding, donate_argnums=0)(params), Progress()
