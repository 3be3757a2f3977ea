"""Loss curves of one config in float32 and in bfloat16, with the activations in bfloat16 too as on an accelerator.

On a CPU the accelerator's program runs without its fused attention kernel.
"""

import argparse
import dataclasses
import tempfile
from unittest import mock

import common

import jaxformer as jf
from jaxformer.config import override
from jaxformer.ops.device import local_device
from jaxformer.training import fast_paths


def curve(config: jf.Config, precision: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        history = jf.train(override(config, {"train.precision": precision}), folder).history
    training = {f"step {line['step']}": line["train_loss"] for line in history if "train_loss" in line}
    return training | {"validation": history[-1]["valid_loss"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="shakespeare_speedrun")
    config = jf.load_config(parser.parse_args().config)
    curves = {"float32": curve(config, "float32")}
    device = dataclasses.replace(local_device(), platform="gpu") if local_device().is_cpu else local_device()
    with mock.patch.object(fast_paths, "describe", lambda _: device):
        curves["bfloat16"] = curve(config, "bfloat16")
    rows = [[name, *(f"{loss:.3f}" for loss in losses.values())] for name, losses in curves.items()]
    common.print_table([["loss", *curves["float32"]], *rows])
