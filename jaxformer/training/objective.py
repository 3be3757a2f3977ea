"""What a step minimises: the task's loss, and the auxiliary losses that layers sow."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jaxtyping import Array, PRNGKeyArray

from jaxformer.errors import InputError
from jaxformer.nn.experts import LOADS
from jaxformer.storage.loading import describe_custom
from jaxformer.tasks.base import Sums, Task
from jaxformer.training.progress import COUNTS

_READ_ONLY = "params", "intermediates"
_OF_EXPERTS = "balance", "share"


@dataclasses.dataclass(frozen=True)
class Objective:
    """A task's loss on a model.

    Attributes:
        frozen_models: the modules of the task's other models, under their names.
        stock: the model and the task are ours, and so read parameters only through their layers.
    """

    model: Any
    task: Task
    frozen_models: Mapping[str, Any]
    stock: bool

    def init(self, key: PRNGKeyArray, frozen_shapes: Any, batch: Any) -> Any:
        """Fresh parameters for a model that takes batches like this one. They do not depend on the frozen weights."""
        frozen = self._bound(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), frozen_shapes))

        def loss(model: Any) -> Sums:
            return self.task.loss(model, batch, False, **dict.fromkeys(self.frozen_models, model) | frozen)

        variables = self.model.init(key, method=loss)
        if others := set(variables) - {*_READ_ONLY, "losses"}:
            raise InputError(f"the model has the variables {sorted(others)}; the trainer carries only params.")
        return variables["params"]

    def __call__(self, params: Any, frozen: Any, batch: Any, key: PRNGKeyArray | None) -> tuple[Array, Sums]:
        """The sum to minimise and the sums to log, on one micro-batch. A key turns training mode on."""
        others, train = self._bound(frozen), key is not None
        sums, sown = self.model.apply(
            {"params": params if self.stock else nn.meta.unbox(params)},  # unboxing gathers all shards at once
            rngs={"dropout": key} if train else {},
            mutable=nn.DenyList(_READ_ONLY),
            method=lambda model: self.task.loss(model, batch, train, **others),
        )
        if not (isinstance(sums, dict) and {"loss", "weight"} <= set(sums)) or any(map(jnp.ndim, sums.values())):
            raise InputError("a task's loss must return a dict of scalar sums, with the keys loss and weight.")
        if dropped := sorted(set(sown) - {"losses", LOADS}):
            raise InputError(f"the trainer would drop the variables {dropped}; sow into 'losses' or 'intermediates'.")
        sums = {name: jnp.asarray(value, jnp.float32) for name, value in sums.items()}
        # A sown loss is a mean. Times the weight it is a sum like the others, and is divided with them.
        weight = jax.lax.stop_gradient(sums["weight"])
        loads, losses = (flatten_dict(sown.get(collection, {})) for collection in (LOADS, "losses"))
        means = _sown_losses({key: x for key, x in losses.items() if key not in loads}, taken={*sums, *COUNTS})
        if loads:  # the experts' own balance losses count row by row
            rows = self.task.row_weights(batch)
            balances, shares = ([x for key in loads if key[-1] == name for x in loads[key]] for name in _OF_EXPERTS)
            means["balance"] += jnp.stack([_mean_over_rows(x[..., None], rows) for x in balances]).sum()
            sums |= {LOADS: weight * jnp.stack([_mean_over_rows(x, rows) for x in shares])} if train else {}
        auxiliary = {name: jnp.where(weight > 0, weight * mean, 0) for name, mean in means.items()}
        return sum(auxiliary.values(), sums["loss"]), sums | auxiliary

    def _bound(self, frozen: Any) -> dict[str, Any]:
        return {
            name: model.bind(nn.meta.unbox(frozen[name]) if describe_custom(model) else frozen[name])
            for name, model in self.frozen_models.items()
            if name in frozen
        }


def _mean_over_rows(values: Array, weights: Array) -> Array:
    """Of vectors for each sequence. A row may give the model several, as a pair does, which then share its weight."""
    values = values.reshape(-1, values.shape[-1])
    if len(values) % len(weights):  # the task has made sequences of its own
        return values.mean(axis=0)
    weights = jnp.repeat(weights.astype(jnp.float32), len(values) // len(weights))
    return jnp.sum(weights[:, None] * values, axis=0) / jnp.where(weights.sum() > 0, weights.sum(), 1)


def _sown_losses(losses: dict[Any, Any], taken: set[str]) -> dict[str, Array]:
    """The total of each name, over all the layers that have sown it."""
    totals: dict[str, Any] = collections.defaultdict(float)
    for (*_, name), sown in losses.items():
        if name in taken:
            raise InputError(f"a layer sows a loss named {name}, which the task or the trainer logs itself; rename it.")
        for value in jax.tree.leaves(sown):
            if jnp.ndim(value):
                raise InputError(
                    f"the sown loss {name} has shape {jnp.shape(value)}; sow one number, such as its mean."
                )
            totals[name] += jnp.asarray(value, jnp.float32)
    return totals
