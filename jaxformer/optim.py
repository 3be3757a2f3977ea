"""The optimiser and its schedule, assembled from optax. What a parameter gets depends on its role."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxformer.config import OptimizerConfig


def roles(params: Any) -> Any:
    """Each parameter's role: `embedding`, `head`, `matrix`, or `vector` for biases, gains and all else."""

    def role(path: tuple[Any, ...], parameter: Any) -> str:
        names = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
        if parameter.ndim != 2:
            return "vector"
        if names[-1] == "embedding":
            return "embedding"
        return "head" if names[0] in ("head", "classifier") else "matrix"

    return jax.tree.map_with_path(role, params)


def schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """The learning rate of each update, counted from 0: a linear rise, a plateau, and a fall over the last part."""
    peak, warmup = config.learning_rate, round(config.warmup * steps)
    falling = max(min(round(config.decay * steps), steps - warmup), 1)
    rise = optax.linear_schedule(peak / max(warmup, 1), peak, max(warmup - 1, 1))
    if config.schedule == "inverse_sqrt":
        return lambda step: jnp.where(step < warmup, rise(step), peak * jnp.sqrt(max(warmup, 1) / (step + 1)))
    if config.schedule == "cosine":
        fall = optax.cosine_decay_schedule(peak, falling, alpha=config.final_rate_scale)
    else:
        fall = optax.linear_schedule(peak, peak * config.final_rate_scale, falling)
    return optax.join_schedules([rise, optax.constant_schedule(peak), fall], [warmup, max(steps - falling, warmup)])


def _by_role(value: Callable[[str], Any]) -> Callable[[Any], Any]:
    return lambda params: jax.tree.map(value, roles(params))


def make_optimizer(config: OptimizerConfig, steps: int) -> optax.GradientTransformation:
    """AdamW, or Muon for the blocks' matrices with AdamW for the rest. Vectors never decay."""
    direction = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
    if config.name == "muon":
        muon = optax.chain(optax.contrib.scale_by_muon(beta=config.momentum), optax.stateless_with_tree_map(_widen))
        labels = _by_role(lambda role: "muon" if role == "matrix" else "adam")
        direction = optax.partition({"muon": muon, "adam": direction}, labels)
    decayed = {"matrix", "head"} | ({"embedding"} if config.decay_embeddings else set())
    scales = _by_role(lambda role: getattr(config, f"{role}_rate_scale", 1.0))
    return optax.chain(
        optax.identity() if config.clip_norm is None else optax.clip_by_global_norm(config.clip_norm),
        direction,
        optax.add_decayed_weights(config.weight_decay, _by_role(lambda role: role in decayed)),
        optax.stateless(lambda updates, _: jax.tree.map(jnp.multiply, updates, scales(updates))),
        optax.scale_by_learning_rate(schedule(config, steps)),
    )


def _widen(update: jax.Array, _: Any) -> jax.Array:
    """Muon's √max(1, outputs / inputs): each output changes as much whatever the matrix's shape."""
    return update * max(1.0, update.shape[1] / update.shape[0]) ** 0.5
