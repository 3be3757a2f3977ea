"""Keeping the devices busy: several steps in each call, and the next call's batches made while this one runs."""

import collections
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxformer.distributed import hosts, memory
from jaxformer.errors import InputError
from jaxformer.ops.compiler import compiler_options
from jaxformer.training.step import State, Steps

CALL_SECONDS = 1.5  # with two calls in flight, a stop request is served in about twice this
CALL_BYTES = 32 << 20


class Dispatcher:
    """Owns the state on the devices. `launch` returns at once; `results` is the only place that waits.

    All processes must make the same calls. So each one's wishes, to stop and for the length of a call, go through the
    devices with the batches, and come back as one decision.

    Attributes:
        stop_signal: the signal that some process has asked to stop for, or 0.
    """

    state: State

    def __init__(self, steps: Steps, shapes: State) -> None:
        self.step = self.stop_signal = 0
        self._task, self._layout, self._config = steps.task, steps.layout, steps.config.train

        def run(state: State, shares: tuple[Any, Any], span: Any) -> Any:
            state, sums = steps.run(state, shares[0], span)
            return state, (sums, shares[1].max(axis=0))

        options = compiler_options(self._config.deterministic)
        self._run = self._layout.compile(run, shapes, options, updates=True)
        self._evaluate = self._layout.compile(steps.evaluate, shapes.params, options, updates=False)
        self._shapes = self._layout.placed(shapes)
        self._programs: dict[Any, jax.stages.Compiled] = {}
        self._in_flight: collections.deque[tuple[int, Any, Any]] = collections.deque()
        self._finished: list[dict[str, Any]] = []
        self._clock = time.perf_counter()
        self._pace = self._wished_pace = 1
        per_device, own = self._config.batch_size // self._layout.size, self._layout.own_shares
        self._rows = slice(own.start * per_device, own.stop * per_device)

    def largest_program(self) -> jax.stages.Compiled:
        """The steps, compiled for the largest batch. That needs no `state`."""
        batch = self._checked(self._task.largest_batch(), self._config.batch_size)
        return self._program(jax.tree.map(lambda x: x[self._rows], batch))

    def require_room(self) -> None:
        """Compile, and refuse a run that cannot fit."""
        state = memory.tree_bytes(self._shapes)
        memory.require_room(state, memory.program_bytes(self.largest_program()) - state, self._layout)

    def _program(self, batch: Any) -> jax.stages.Compiled:
        if (shape := _shape(batch)) not in self._programs:
            self.wait()  # so that compiling does not count against the throughput
            span = np.int32(0), np.int32(0)
            self._programs[shape] = self._run.lower(self._shapes, self._shares([batch], 0), span).compile()
            memory.release_freed()
        return self._programs[shape]

    def launch(self, until: int, stop_signal: int = 0) -> None:
        """Start as many steps before `until` as share a shape and fit the time and size of one call."""
        batches = [first := self._batch(self.step)]
        for step in range(self.step + 1, min(until, self.step + min(self._slots(first), self._pace))):
            if _shape(batch := self._batch(step)) != _shape(first):
                break
            batches.append(batch)
        program, shares = self._program(first), self._shares(batches, stop_signal)
        if not self._in_flight:
            self._clock = time.perf_counter()
        self.state, results = program(self.state, shares, (np.int32(self.step), np.int32(len(batches))))
        self._in_flight.append((len(batches), _shape(first), results))
        self.step += len(batches)

    def results(self, wait_for_all: bool) -> Iterator[dict[str, Any]]:
        """Each finished step's sums, `seconds` and batch `shape`. Unless told to wait, the last call runs on."""
        self._collect(0 if wait_for_all else 1)
        finished, self._finished = self._finished, []
        return iter(finished)

    def wait(self) -> None:
        """Return once the devices are idle."""
        self._collect(0)

    def _collect(self, leave: int) -> None:
        while len(self._in_flight) > leave:
            count, shape, results = self._in_flight.popleft()
            sums, decision = jax.tree.map(np.ndarray.tolist, jax.device_get(results))
            now = time.perf_counter()
            seconds, self._clock = (now - self._clock) / count, now
            self._wished_pace = max(min(int(CALL_SECONDS / seconds), 8 * self._wished_pace, 1 << 16), 1)
            self.stop_signal = self.stop_signal or decision[0]
            self._pace = self._wished_pace if hosts.alone() else -decision[1]
            shared = {"seconds": seconds, "shape": shape}
            self._finished += [{name: column[i] for name, column in sums.items()} | shared for i in range(count)]

    def _batch(self, step: int) -> Any:
        return self._checked(self._task.train_rows(step, self._rows), self._rows.stop - self._rows.start)

    def _checked(self, batch: Any, wanted: int) -> Any:
        batch = jax.tree.map(np.asarray, batch)
        if (rows := {x.shape[:1] for x in jax.tree.leaves(batch)}) != {(wanted,)}:
            raise InputError(f"the task's batch has {rows} rows; every array needs train.batch_size of them.")
        return batch

    def _slots(self, batch: Any) -> int:
        return max(min(self._task.steps_per_dispatch, CALL_BYTES // memory.tree_bytes(batch)), 1)

    def _shares(self, batches: list[Any], stop_signal: int) -> Any:
        """Each array as [devices, slots, micro-batches, examples, ...] with the unused slots zero; and the wishes."""
        devices = len(self._layout.devices)

        def stack(*arrays: np.ndarray) -> np.ndarray:
            shares = [x.reshape(devices, self._config.accumulation, -1, *x.shape[1:]) for x in arrays]
            stacked = np.zeros((devices, self._slots(batches[0]), *shares[0].shape[1:]), arrays[0].dtype)
            np.stack(shares, axis=1, out=stacked[:, : len(arrays)])
            return stacked

        wishes = np.full((devices, 2), (stop_signal, -self._wished_pace), np.int32)
        return self._layout.distribute((jax.tree.map(stack, *batches), wishes))

    def _valid_shares(self) -> Iterator[tuple[int, Any]]:
        """A batch that does not divide goes to every device whole. So each comes with the times that it counts."""
        devices, own = self._layout.size, self._layout.own_shares
        for batch in self._task.valid_batches():
            copies = devices if len(jax.tree.leaves(batch)[0]) % devices else 1
            shares = jax.tree.map(lambda x, n=copies: np.concatenate([x] * n).reshape(devices, -1, *x.shape[1:]), batch)
            yield copies, self._layout.distribute(jax.tree.map(lambda x: x[own], shares))

    def validate(self) -> dict[str, float]:
        """The task's sums over its validation batches."""
        calls = []
        for copies, shares in self._valid_shares():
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
    leaves, structure = jax.tree.flatten(batch)
    return structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
