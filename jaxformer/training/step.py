"""The one train step, and the loop over steps that is compiled with it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from jaxformer import lora
from jaxformer.config import Config
from jaxformer.errors import InputError
from jaxformer.parallel import AXIS
from jaxformer.tasks.base import Sums, Task
from jaxformer.weights import overlay


class State(NamedTuple):
    """All that training changes on the devices."""

    params: Any
    optimizer: Any


@dataclasses.dataclass(frozen=True)
class Steps:
    """Pure functions of one device's share of the data. Sums cross devices over the axis `AXIS`."""

    model: Any
    task: Task
    optimizer: optax.GradientTransformation
    config: Config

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
        rngs = {} if key is None else {"dropout": key}
        sums = self.model.apply({"params": params}, rngs=rngs, method=lambda m: self.task.loss(m, batch, bool(rngs)))
        if not (isinstance(sums, dict) and {"loss", "weight"} <= set(sums)) or any(map(jnp.ndim, sums.values())):
            raise InputError("a task's loss must return a dict of scalar sums, with the keys loss and weight.")
        return {name: jnp.asarray(value, jnp.float32) for name, value in sums.items()}

    def evaluate(self, params: Any, batch: Any, _: None) -> Sums:
        """The task's sums over all devices, with dropout off."""
        return jax.lax.psum(self.sums(params, batch, None), AXIS)

    def gradients(self, params: Any, micro_batches: Any, step: Array) -> tuple[Any, Sums]:
        """The gradient of the mean loss. Sums are added over micro-batches and devices, and divided once."""
        count = len(jax.tree.leaves(micro_batches)[0])
        step_key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self.config.seed), 1), step)

        def of_micro_batch(index: Array | int) -> tuple[Any, Sums]:
            def loss(part: Any) -> tuple[Array, Sums]:
                key = jax.random.fold_in(step_key, jax.lax.axis_index(AXIS) * count + index)
                sums = self.sums(overlay(params, part), jax.tree.map(lambda x: x[index], micro_batches), key)
                return sums["loss"], sums

            return jax.grad(loss, has_aux=True)(self.trainable(params))

        if count == 1:
            total = of_micro_batch(0)
        else:
            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_micro_batch, 0))
            total = jax.lax.fori_loop(0, count, lambda i, total: optax.tree.add(total, of_micro_batch(i)), zeros)
        gradients, sums = jax.lax.psum(total, AXIS)
        return optax.tree.scale(1 / jnp.where(sums["weight"] > 0, sums["weight"], 1), gradients), sums

    def update(self, state: State, micro_batches: Any, step: Array) -> tuple[State, Sums]:
        """One optimiser step, unless there was nothing to predict or a value is not finite."""
        gradients, sums = self.gradients(state.params, micro_batches, step)
        norm = optax.tree.norm(gradients)

        def apply(part: State) -> State:
            updates, optimizer = self.optimizer.update(gradients, part.optimizer, part.params)
            return State(optax.apply_updates(part.params, updates), optimizer)

        usable = jnp.isfinite(sums["loss"] + norm) & (sums["weight"] > 0)
        part = jax.lax.cond(usable, apply, lambda part: part, State(self.trainable(state.params), state.optimizer))
        return State(overlay(state.params, part.params), part.optimizer), sums | {"grad_norm": norm}

    def run(self, state: State, batches: Any, span: tuple[Array, Array]) -> tuple[State, Sums]:
        """Steps `first` to `first + count` on the leading batches, with each step's sums.

        `count` is a run-time value, so one program serves every length, and a step's result does not depend on how
        steps were grouped.
        """
        first, count = span
        one = jax.tree.map(lambda x: x[0, 0], batches)
        names = [*jax.eval_shape(self.sums, state.params, one, jax.random.key(0)), "grad_norm"]

        def body(index: Array, carry: tuple[State, Sums]) -> tuple[State, Sums]:
            state, sums = self.update(carry[0], jax.tree.map(lambda x: x[index], batches), first + index)
            return state, {name: column.at[index].set(sums[name]) for name, column in carry[1].items()}

        slots = len(jax.tree.leaves(batches)[0])
        return jax.lax.fori_loop(0, count, body, (state, {name: jnp.zeros(slots) for name in names}))
