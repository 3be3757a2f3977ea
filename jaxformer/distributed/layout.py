"""How a run's state and batches are spread over the devices, and how their results are added up."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import flax.struct
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxformer.config import TrainConfig
from jaxformer.errors import InputError

REPLICAS, SHARDS = AXES = "replicas", "shards"


class Shard(flax.struct.PyTreeNode, nn.meta.AxisMetadata):
    """One device's slice of a parameter. Flax gathers it where a layer asks for it; the gradient comes back sliced."""

    value: Any
    axis: int = flax.struct.field(pytree_node=False)

    def unbox(self) -> jax.Array:
        return jax.lax.all_gather(self.value, SHARDS, axis=self.axis, tiled=True)

    def replace_boxed(self, val: Any) -> "Shard":
        return self.replace(value=val)

    def add_axis(self, index: int, params: dict[Any, Any]) -> "Shard":
        return self.replace(axis=self.axis + (index <= self.axis))

    def remove_axis(self, index: int, params: dict[Any, Any]) -> "Shard":
        return self.replace(axis=self.axis - (index < self.axis))


def _is_shard(x: Any) -> bool:
    return isinstance(x, Shard)


@dataclasses.dataclass(frozen=True)
class Layout:
    """A mesh of replicas by shards. Each device takes an equal share of a batch; each replica holds the state once."""

    mesh: Mesh

    @classmethod
    def of(cls, train: TrainConfig, devices: Sequence[Any] | None = None) -> "Layout":
        """The layout that `train` asks for, on all processes' devices. Under `pmap` every device is a replica."""
        devices = sorted(devices or jax.devices(), key=lambda device: (device.process_index, device.id))
        count = len(devices)
        if train.parallel == "fsdp" and count % train.replicas:
            divisors = ", ".join(str(n) for n in range(1, count + 1) if count % n == 0)
            raise InputError(f"train.replicas={train.replicas} does not divide {count} devices; use one of {divisors}.")
        if train.batch_size % (parts := count * train.accumulation):
            below = train.batch_size // parts * parts
            micro = f" and train.accumulation={train.accumulation}" if train.accumulation > 1 else ""
            raise InputError(
                f"train.batch_size={train.batch_size} does not divide over {count} devices{micro}; "
                f"use {f'{below} or ' if below else ''}{below + parts}."
            )
        return cls(Mesh(np.array(devices).reshape(train.replicas if train.parallel == "fsdp" else count, -1), AXES))

    def __str__(self) -> str:
        replicas, shards = self.mesh.devices.shape
        processes = len({device.process_index for device in self.mesh.devices.flat})
        notes = [f"{replicas} x {shards} shards"] * (shards > 1) + [f"{processes} processes"] * (processes > 1)
        return f"{self.size} x {self.devices[0].device_kind}" + (f" ({', '.join(notes)})" if notes else "")

    @property
    def size(self) -> int:
        """The number of devices, and so of shares of a batch."""
        return self.mesh.size

    @property
    def devices(self) -> tuple[Any, ...]:
        """This process's devices."""
        return tuple(self.mesh.local_devices)

    @property
    def own_shares(self) -> slice:
        """The shares of a batch that this process's devices take."""
        first = list(self.mesh.devices.flat).index(self.devices[0])
        return slice(first, first + len(self.devices))

    @property
    def replicated(self) -> NamedSharding:
        """The placement of what every device holds whole."""
        return NamedSharding(self.mesh, PartitionSpec())

    def better_replicas(self, state: Any) -> int | None:
        """If over a tenth of the matrices' bytes cannot be split, the fewest replicas with which they can."""
        matrices = [x for x in jax.tree.leaves(state) if len(x.shape) > 1]

        def splits(shards: int) -> bool:
            whole = sum(x.size for x in matrices if all(size % shards for size in x.shape))
            return whole <= sum(x.size for x in matrices) / 10

        if splits(self.mesh.shape[SHARDS]):
            return None
        return next(count for count in range(1, self.size + 1) if self.size % count == 0 and splits(self.size // count))

    def _split_axis(self, x: Any) -> int | None:
        """The one rule: a matrix is split along its longest axis that divides. Vectors are too small to matter."""
        shards = self.mesh.shape[SHARDS]
        axes = [axis for axis, size in enumerate(x.shape) if size % shards == 0 and len(x.shape) > 1 and shards > 1]
        return max(axes, key=lambda axis: x.shape[axis], default=None)

    def _spec(self, x: Any) -> PartitionSpec:
        return PartitionSpec() if (axis := self._split_axis(x)) is None else PartitionSpec(*[None] * axis, SHARDS)

    def shardings(self, state: Any) -> Any:
        """Where each parameter, or array of optimiser state, belongs."""
        return jax.tree.map(lambda x: NamedSharding(self.mesh, self._spec(x)), state)

    def placed(self, state: Any) -> Any:
        """The shapes of `state`, each with its sharding."""
        shardings = self.shardings(state)
        return jax.tree.map(lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), state, shardings)

    def distribute(self, shares: Any) -> Any:
        """Arrays with a leading axis over all devices, from NumPy arrays with one over this process's."""
        if len(self.devices) == self.size:
            return shares  # the compiled call places them, which is quicker
        sharding = NamedSharding(self.mesh, PartitionSpec(AXES))
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), shares)

    def compile(self, function: Callable[..., Any], state: Any, options: dict[str, Any], updates: bool) -> Any:
        """jit of `function(state, shares, shared)`. If it `updates`, it returns the state first, in the same memory."""
        own, shares = self.shardings(state), NamedSharding(self.mesh, PartitionSpec(AXES))
        return jax.jit(
            function,
            in_shardings=(own, shares, self.replicated),
            out_shardings=(own, self.replicated) if updates else self.replicated,
            donate_argnums=(0,) if updates else (),
            compiler_options=options,
        )

    def total(
        self, function: Callable[..., tuple[Any, Any]], params: Any, part: Any, shares: Any, shared: Any = None
    ) -> tuple[Any, Any]:
        """The sum over devices of `function(params, part, share, shared, device)` = (a gradient for `part`, sums)."""

        def add(x: Any, axes: Any) -> Any:
            return jax.lax.psum(x, axes) if jax.lax.axis_size(axes) > 1 else x  # XLA would copy for a sum of one

        if self.mesh.shape[SHARDS] == 1 and len(self.devices) == self.size:
            return jax.pmap(
                lambda *arguments: add(function(*arguments, jax.lax.axis_index(REPLICAS)), REPLICAS),
                REPLICAS,
                in_axes=(None, None, 0, None),
                out_axes=None,
                devices=self.devices,
            )(params, part, shares, shared)

        # shard_map is what pmap is built on. It also takes sharded arguments, and arrays that span processes.
        def on_device(slices: Any, share: Any, shared: Any) -> tuple[Any, Any]:
            axes = jax.tree.map(self._split_axis, (params, part))
            boxed = jax.tree.map(lambda x, axis: x if axis is None else Shard(x, axis), slices, axes)
            result = function(*boxed, jax.tree.map(lambda x: x[0], share), shared, jax.lax.axis_index(AXES))
            # The gradient of gathering has already added up those of a replica's devices.
            return jax.tree.map(
                lambda x: add(x.value, REPLICAS) if _is_shard(x) else add(x, AXES), result, is_leaf=_is_shard
            )

        specs, whole = jax.tree.map(self._spec, (params, part)), PartitionSpec()
        places: dict[str, Any] = {"in_specs": (specs, PartitionSpec(AXES), whole), "out_specs": (specs[1], whole)}
        return jax.shard_map(on_device, mesh=self.mesh, check_vma=False, **places)((params, part), shares, shared)
