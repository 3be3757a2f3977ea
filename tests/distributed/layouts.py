"""Run as a program: trains in turn on the first few of 8 simulated devices. Each argument is a JSON list."""

import functools
import json
import sys
from unittest import mock

import jax

import jaxformer as jf
from jaxformer.config import from_dict
from jaxformer.distributed.layout import Layout


def train(config, workdir, devices, stop_at=None):
    """Prints the largest share of the parameters that a device held."""
    shares = []

    def watch(step, metrics, variables):
        leaves = jax.tree.leaves(variables)
        shares.append(sum(x.addressable_data(0).size for x in leaves) / sum(x.size for x in leaves))
        if stop_at is not None and step > stop_at:
            raise StopIteration

    with mock.patch.object(Layout, "of", functools.partial(on_first, Layout.of, devices)):
        try:
            result = jf.train(from_dict(config), workdir, callbacks=[watch])
            assert {len(x.devices()) for x in jax.tree.leaves(result.variables)} == {1}
        except StopIteration:
            pass
    print(max(shares))


def on_first(original, count, train, _):
    return original(train, jax.devices()[:count])


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    for argument in sys.argv[1:]:
        train(*json.loads(argument))
