"""What a training line says besides the step's own sums: the learning rate, the epoch and MFU."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxformer.nn.layers import Layer
from jaxformer.params import weights
from jaxformer.training import flops
from jaxformer.training.experiment import Experiment
from jaxformer.training.optimizer import at_unit_rates
from jaxformer.training.progress import Progress
from jaxformer.training.schedules import schedule
from jaxformer.util.reuse import once

RATES_AT_ONCE = 4096  # asking a device for each would make the host wait for the steps in flight


class Gauges:
    """`add` each finished step, and `read` for each training line."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, config, layout = experiment, experiment.record.config, experiment.layout
        curve = at_unit_rates(config.optimizer), config.train.steps, tuple(map(tuple, experiment.record.extensions))
        rates = once(("schedule", curve), lambda: jax.jit(schedule(*curve)))
        self._rates = functools.lru_cache(1)(lambda first: np.asarray(rates(np.arange(first, first + RATES_AT_ONCE))))
        model = experiment.definition.model  # a stranger's computes in a precision that we do not know
        peak = flops.peak(layout.devices[0].device_kind, model.compute.precision) if isinstance(model, Layer) else None
        self._peak = peak and peak * len(layout.devices)
        self._flops_of = functools.cache(functools.partial(step_flops, experiment))
        self._flops = self._seconds = 0.0

    def add(self, shape: Any, seconds: float) -> None:
        """Count a step on this process's part of a batch, whose tree structure and leaves are `shape`."""
        if self._peak:
            self._flops, self._seconds = self._flops + self._flops_of(shape), self._seconds + seconds

    def read(self, progress: Progress) -> dict[str, float]:
        """`mfu` covers the steps since the last reading."""
        record, line = self._experiment.record, {}
        if "optimizer" not in record.custom:
            block, index = divmod(max(progress.updates - 1, 0), RATES_AT_ONCE)
            line["learning_rate"] = record.config.optimizer.learning_rate * float(
                self._rates(block * RATES_AT_ONCE)[index]
            )
        line |= self._experiment.task.epochs_at_step(progress.step)
        if self._peak:
            line["mfu"], self._flops, self._seconds = self._flops / self._seconds / self._peak, 0.0, 0.0
        return line


def step_flops(experiment: Experiment, shape: Any) -> int:
    """The plain model's forward and backward matmuls on a batch (Chowdhery et al., 2022, appendix B)."""
    return once(("flops", experiment.definition.shape, shape), lambda: _count(experiment, shape))


def _count(experiment: Experiment, shape: Any) -> int:
    steps, params = experiment.steps, experiment.shapes.params

    def plain(model: Any) -> Any:
        return model.clone(compute=flops.UNPADDED) if isinstance(model, Layer) else model

    frozen_models = {name: plain(model) for name, model in steps.objective.frozen_models.items()}
    objective = dataclasses.replace(steps.objective, model=plain(steps.objective.model), frozen_models=frozen_models)
    steps = dataclasses.replace(steps, objective=objective)

    def loss(part: Any, params: Any, frozen: Any, batch: Any) -> jax.Array:
        return steps.loss(weights.overlay(params, part), frozen, batch, jax.random.key(0))[0]

    batch = jax.tree.unflatten(*shape)
    return flops.count(jax.grad(loss), steps.trainable(params), params, steps.frozen_shapes, batch)
