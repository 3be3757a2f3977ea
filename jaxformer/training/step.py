"""The one train step, and the loop over steps that is compiled with it."""

import dataclasses
import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from jaxformer.config import Config
from jaxformer.distributed.layout import Layout
from jaxformer.errors import InputError
from jaxformer.params import lora
from jaxformer.params.weights import overlay
from jaxformer.tasks.base import Sums, Task
from jaxformer.training.optimizer import StockOptimizer


class State(NamedTuple):
    """All that training changes on the devices."""

    params: Any
    optimizer: Any


@dataclasses.dataclass(frozen=True)
class Steps:
    """Pure functions of the whole state, and of batches with a leading axis over the devices of `layout`.

    `stock` says that the model and the task are ours, and so read parameters only through their layers.
    """

    model: Any
    task: Task
    optimizer: optax.GradientTransformation
    config: Config
    layout: Layout
    stock: bool

    def example_batch(self) -> Any:
        """One example, which is enough to find the parameters' shapes."""
        return jax.tree.map(lambda x: x[:1], self.task.train_batch(0))

    def init(self, batch: Any) -> State:
        """Fresh parameters for a model that takes batches like this one."""
        key = jax.random.key(self.config.seed)
        variables = self.model.init(key, method=lambda model: self.task.loss(model, batch, False))
        if others := set(variables) - {"params", "intermediates"}:
            raise InputError(f"the model has the variables {sorted(others)}; the trainer carries only params.")
        return self.begin(lora.add_adapters(variables["params"], self.config.train, jax.random.fold_in(key, 2)))

    def begin(self, params: Any) -> State:
        """The state before the first step."""
        return State(params, self.optimizer.init(self.trainable(params)))

    def trainable(self, params: Any) -> Any:
        """The parameters that are not frozen."""
        return lora.trainable(params, self.config.train)

    def sums(self, params: Any, batch: Any, key: PRNGKeyArray | None) -> Sums:
        """The task's sums on one micro-batch. A key turns training mode on."""
        params = params if self.stock else nn.meta.unbox(params)  # gathers all shards at once
        rngs = {} if key is None else {"dropout": key}
        sums = self.model.apply({"params": params}, rngs=rngs, method=lambda m: self.task.loss(m, batch, bool(rngs)))
        if not (isinstance(sums, dict) and {"loss", "weight"} <= set(sums)) or any(map(jnp.ndim, sums.values())):
            raise InputError("a task's loss must return a dict of scalar sums, with the keys loss and weight.")
        return {name: jnp.asarray(value, jnp.float32) for name, value in sums.items()}

    def evaluate(self, params: Any, shares: Any, _: None) -> Sums:
        """The task's sums over all devices, with dropout off."""
        return self.layout.total(
            lambda params, _, batch, *__: ({}, self.sums(params, batch, None)), params, {}, shares
        )[1]

    def gradients(self, params: Any, shares: Any, step: Array) -> tuple[Any, Sums]:
        """The summed loss's gradient, and the sums, over micro-batches and devices."""
        count = self.config.train.accumulation

        def on_device(params: Any, part: Any, micro_batches: Any, step: Array, device: Array) -> tuple[Any, Sums]:
            step_key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self.config.seed), 1), step)

            def loss(part: Any, index: Array | int) -> tuple[Array, Sums]:
                key = jax.random.fold_in(step_key, device * count + index)
                sums = self.sums(overlay(params, part), jax.tree.map(lambda x: x[index], micro_batches), key)
                return sums["loss"], sums

            of_micro_batch = functools.partial(jax.grad(loss, has_aux=True), part)
            if count == 1:
                return of_micro_batch(0)

            def add(total: Any, index: Array) -> tuple[Any, Sums]:
                gradients, sums = of_micro_batch(index)
                return optax.tree.add(total, gradients), sums

            total, sums = jax.lax.scan(add, optax.tree.zeros_like(part), jnp.arange(count))
            return total, jax.tree.map(jnp.sum, sums)

        return self.layout.total(on_device, params, self.trainable(params), shares, step)

    def update(self, state: State, shares: Any, step: Array) -> tuple[State, Sums]:
        """One optimiser step, unless there was nothing to predict or a value is not finite."""
        gradients, sums = self.gradients(state.params, shares, step)
        share = 1 / jnp.where(sums["weight"] > 0, sums["weight"], 1)  # the one division
        norm = share * optax.tree.norm(gradients)
        known = {"norm": norm} if isinstance(self.optimizer, StockOptimizer) else {}

        def apply(part: State) -> State:
            mean = optax.tree.scale(share, gradients)
            updates, optimizer = self.optimizer.update(mean, part.optimizer, part.params, **known)
            return State(optax.apply_updates(part.params, updates), optimizer)

        usable = jnp.isfinite(sums["loss"] + norm) & (sums["weight"] > 0)
        part = jax.lax.cond(usable, apply, lambda part: part, State(self.trainable(state.params), state.optimizer))
        return State(overlay(state.params, part.params), part.optimizer), sums | {"grad_norm": norm}

    def run(self, state: State, batches: Any, span: tuple[Array, Array]) -> tuple[State, Sums]:
        """Steps `first` to `first + count` on the leading slots of `batches`, with each step's sums.

        `count` is a run-time value, so one program serves every length, and a step's result does not depend on how
        steps were grouped.
        """
        first, count = span

        @jax.jit  # so that it is traced once, for the names of its sums and for the loop
        def update(state: State, index: Array) -> tuple[State, Sums]:
            return self.update(state, jax.tree.map(lambda x: x[:, index], batches), first + index)

        def body(index: Array, carry: tuple[State, Sums]) -> tuple[State, Sums]:
            state, sums = update(carry[0], index)
            return state, {name: column.at[index].set(sums[name]) for name, column in carry[1].items()}

        slots, names = jax.tree.leaves(batches)[0].shape[1], update.eval_shape(state, count)[1]
        return jax.lax.fori_loop(jnp.int32(0), count, body, (state, {name: jnp.zeros(slots) for name in names}))
