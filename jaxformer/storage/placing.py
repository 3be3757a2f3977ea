"""Weights from the host to the devices, one at a time, so that the host never holds a second copy of them all."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxformer.config import TrainConfig
from jaxformer.distributed import memory
from jaxformer.distributed.layout import Layout
from jaxformer.ops.narrowing import is_read_by_matmuls
from jaxformer.params import weights


def on_devices(params: Any, narrow: bool = False, sharded: bool = False) -> Any:
    """`narrow` holds the matrices in bfloat16. `sharded` splits them over all devices, as fsdp does."""
    flat = weights.flatten(params)
    if sharded:
        shardings = Layout.of(TrainConfig(parallel="fsdp", batch_size=jax.device_count())).shardings(flat)
    else:
        shardings = dict.fromkeys(flat, jax.sharding.SingleDeviceSharding(jax.local_devices()[0]))

    def place(name: str) -> jax.Array:
        dtype = jnp.bfloat16 if narrow and is_read_by_matmuls(name) else flat[name].dtype
        value = np.asarray(flat[name], dtype)
        return jax.make_array_from_callback(value.shape, shardings[name], value.__getitem__).block_until_ready()

    for name in sorted(flat, key=lambda name: -flat[name].size):  # the largest while there is most room for its copies
        flat[name] = place(name)
        memory.release_freed()
    return weights.nest(flat)
