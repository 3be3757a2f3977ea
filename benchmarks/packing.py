"""Real tokens per second on short chats: packed, in length buckets, and padded to the longest.

Batch sizes are set so that a step holds about as many tokens, padding included, on each side.
"""

import dataclasses
import logging
import tempfile

import common
import numpy as np
import tyro

import jaxformer as jf

SIDES = {"packed": {"packing": True}, "4 length buckets": {}, "padded to the longest": {"length_buckets": 1}}


def tokens_per_second(config: jf.Config, tokens: int) -> float:
    """Over the steps after the first line, which warm up."""
    task = jf.LanguageModeling()
    task.setup(config, None)
    width = np.mean([task.train_batch(step)["inputs"].shape[1] for step in range(64)])
    train = dataclasses.replace(config.train, batch_size=round(tokens / width))
    with tempfile.TemporaryDirectory() as folder:
        lines = [
            line for line in jf.train(dataclasses.replace(config, train=train), folder).history if "tokens" in line
        ]
    return (lines[-1]["tokens"] - lines[0]["tokens"]) / (lines[-1]["seconds"] - lines[0]["seconds"])


def main(chats: str, rounds: int = 3, steps: int = 50, tokens: int = 2048) -> None:
    """`chats` is a table of instructions, such as Alpaca's."""
    logging.getLogger("jaxformer").setLevel(logging.ERROR)
    print(common.machine())
    model = jf.preset("modern", d_model=256, num_heads=4, num_layers=4, max_length=1024)
    train = jf.TrainConfig(steps=steps, log_every=10, sample_tokens=0)
    configs = [jf.Config(model=model, train=train, data=jf.DataConfig(path=chats, **x)) for x in SIDES.values()]
    rates = np.array([[tokens_per_second(config, tokens) for config in configs] for _ in range(rounds)]).T
    rows = [
        [side, common.spread(x), common.spread(rates[0] / x, digits=2)] for side, x in zip(SIDES, rates, strict=True)
    ]
    common.print_table([["batches", "real tokens per second", "packing's speed-up"], *rows])


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
