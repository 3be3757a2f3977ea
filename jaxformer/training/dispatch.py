"""Keeping the devices busy: several steps in each call, and the next call's batches made while this one runs."""

import collections
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxformer import memory
from jaxformer.errors import InputError
from jaxformer.parallel import DataParallel
from jaxformer.training.step import State, Steps

CALL_SECONDS = 1.5  # with two calls in flight, a stop request is served in about twice this
CALL_BYTES = 32 << 20


class Dispatcher:
    """Owns the state on the devices. `launch` returns at once; `results` is the only place that waits."""

    state: State

    def __init__(self, steps: Steps, layout: DataParallel, shapes: State) -> None:
        """Compiles for the largest batch, and refuses it if it cannot fit, before `state` is there."""
        self.step = 0
        self._task, self._layout, self._config = steps.task, layout, steps.config.train
        self._run, self._evaluate = layout.wrap(steps.run, donate=True), layout.wrap(steps.evaluate)
        self._shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout.replicated), shapes
        )
        self._programs: dict[Any, jax.stages.Compiled] = {}
        self._in_flight: collections.deque[tuple[int, Any]] = collections.deque()
        self._finished: list[dict[str, float]] = []
        self._clock = time.perf_counter()
        self._pace = 1
        state = memory.tree_bytes(shapes)
        program = self._program(self._checked(self._task.largest_batch()))
        memory.require_room(state, memory.program_bytes(program) - state, layout.devices)

    def _program(self, batch: Any) -> jax.stages.Compiled:
        if (shape := _shape(batch)) not in self._programs:
            self._collect(0)  # so that compiling does not count against the throughput
            span = np.int32(0), np.int32(0)
            self._programs[shape] = self._run.lower(self._shapes, self._stack([batch]), span).compile()
        return self._programs[shape]

    def launch(self, until: int) -> None:
        """Start as many steps before `until` as share a shape and fit the time and size of one call."""
        batches = [first := self._checked(self._task.train_batch(self.step))]
        for step in range(self.step + 1, min(until, self.step + min(self._slots(first), self._pace))):
            if _shape(batch := self._checked(self._task.train_batch(step))) != _shape(first):
                break
            batches.append(batch)
        program, stacked = self._program(first), self._stack(batches)
        if not self._in_flight:
            self._clock = time.perf_counter()
        self.state, sums = program(self.state, stacked, (np.int32(self.step), np.int32(len(batches))))
        self._in_flight.append((len(batches), sums))
        self.step += len(batches)

    def results(self, wait_for_all: bool) -> Iterator[dict[str, float]]:
        """Each finished step's sums and `seconds`, in order. Unless told to wait, the latest call is left running."""
        self._collect(0 if wait_for_all else 1)
        finished, self._finished = self._finished, []
        return iter(finished)

    def _collect(self, leave: int) -> None:
        while len(self._in_flight) > leave:
            count, sums = self._in_flight.popleft()
            columns = {name: column.tolist() for name, column in jax.device_get(sums).items()}
            now = time.perf_counter()
            seconds, self._clock = (now - self._clock) / count, now
            self._pace = max(min(int(CALL_SECONDS / seconds), 8 * self._pace, 1 << 16), 1)
            self._finished += [{name: c[i] for name, c in columns.items()} | {"seconds": seconds} for i in range(count)]

    def _checked(self, batch: Any) -> Any:
        batch = jax.tree.map(np.asarray, batch)
        if (rows := {x.shape[:1] for x in jax.tree.leaves(batch)}) != {(self._config.batch_size,)}:
            raise InputError(f"the task's batch has {rows} rows; every array needs train.batch_size of them.")
        return batch

    def _slots(self, batch: Any) -> int:
        return max(min(self._task.steps_per_dispatch, CALL_BYTES // memory.tree_bytes(batch)), 1)

    def _stack(self, batches: list[Any]) -> Any:
        """Each array as [devices, slots, micro-batches, examples, ...], with the unused slots left zero."""

        def stack(*arrays: np.ndarray) -> np.ndarray:
            shares = [x.reshape(self._layout.size, self._config.accumulation, -1, *x.shape[1:]) for x in arrays]
            stacked = np.zeros((self._layout.size, self._slots(batches[0]), *shares[0].shape[1:]), arrays[0].dtype)
            np.stack(shares, axis=1, out=stacked[:, : len(arrays)])
            return stacked

        return jax.tree.map(stack, *batches)

    def validate(self) -> dict[str, float]:
        """The task's sums over its validation batches."""
        devices, calls = self._layout.size, []
        for batch in self._task.valid_batches():
            # A batch that does not divide goes to every device whole, and so counts that many times.
            copies = devices if len(jax.tree.leaves(batch)[0]) % devices else 1
            shares = jax.tree.map(lambda x, n=copies: np.concatenate([x] * n).reshape(devices, -1, *x.shape[1:]), batch)
            calls.append((copies, self._evaluate(self.state.params, shares, None)))
            if len(calls) > 2:
                jax.block_until_ready(calls[-3])  # keeps few batches in memory, and a stop request close
        totals: dict[str, float] = collections.defaultdict(float)
        for copies, sums in jax.device_get(calls):
            for name, value in sums.items():
                totals[name] += float(value) / copies
        if not totals["weight"]:
            raise InputError("the validation data has nothing to predict; give more of it.")
        return totals


def _shape(batch: Any) -> Any:
    return tuple((x.shape, x.dtype) for x in jax.tree.leaves(batch))
