"""The learning rate of each update, counted from 0."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import optax

from jaxformer.config import OptimizerConfig

# Each time that train.steps was raised: the updates made by then, and the total before.
Extensions = Sequence[Sequence[int]]
LAST_STEP = 2**31 - 1  # that the optimiser's counter holds; a larger total means no end


def schedule(config: OptimizerConfig, steps: int, extensions: Extensions = ()) -> optax.Schedule:
    """A linear rise, a plateau, and a fall over the last part.

    A run that has been extended keeps its first warm-up, and from then on follows the new total's curve, pressed
    towards its final rate where the rate would otherwise rise again.
    """
    totals = [*(total for _, total in extensions), steps]
    warmup = min(round(config.warmup * totals[0]), LAST_STEP)
    floor = 0.0 if config.schedule == "inverse_sqrt" else config.learning_rate * config.final_rate_scale
    rate = _curve(config, totals[0], warmup)
    for (updates, _), total in zip(extensions, totals[1:], strict=True):
        rate = _continued(rate, _curve(config, total, warmup), updates, floor, still_warming=updates < max(warmup, 1))
    return rate


def _curve(config: OptimizerConfig, steps: int, warmup: int) -> optax.Schedule:
    peak, falling = config.learning_rate, max(min(round(config.decay * steps), steps - warmup), 1)

    def rise(step: Any) -> Any:
        return peak * (step + 1) / max(warmup, 1)

    if config.schedule == "inverse_sqrt":
        return lambda step: jnp.where(step < warmup, rise(step), peak * jnp.sqrt(max(warmup, 1) / (step + 1)))
    if config.schedule == "cosine":
        fall = optax.cosine_decay_schedule(peak, falling, alpha=config.final_rate_scale)
    else:
        fall = optax.linear_schedule(peak, peak * config.final_rate_scale, min(falling, LAST_STEP))
    return optax.join_schedules(
        [rise, optax.constant_schedule(peak), fall], [warmup, min(max(steps - falling, warmup), LAST_STEP)]
    )


def _continued(
    before: optax.Schedule, after: optax.Schedule, start: int, floor: float, still_warming: bool
) -> optax.Schedule:
    last, first = max(float(before(start - 1)), floor), float(after(start))
    scale = 1.0 if still_warming or first <= last else (last - floor) / (first - floor)
    return lambda step: jnp.where(step < start, before(step), floor + scale * (after(step) - floor))
