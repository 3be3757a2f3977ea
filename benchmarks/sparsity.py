"""What experts and sliding windows cost in a training step, through the real trainer on random tokens.

The dense model's feed-forward is as wide as the two active experts together.
"""

import tempfile
from collections.abc import Iterator
from typing import Any

import common
import tyro
from step_time import Shape, jaxformer_side

SHAPE = Shape(layers=4, heads=4, width=256, vocab=4096, length=256, batch=16, steps_per_turn=1)
EXPERTS = {"model.num_experts": 16, "model.experts_per_token": 2, "model.d_ff": 2 * SHAPE.width}


def race(sides: dict[str, tuple[Shape, dict[str, Any]]], rounds: int) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        commands = {
            name: jaxformer_side(shape, f"{folder}/{index}", fields={k: str(v) for k, v in fields.items()})
            for index, (name, (shape, fields)) in enumerate(sides.items())
        }
        seconds = {name: times for name, (times, _) in common.take_turns(commands, rounds).items()}
    first = next(iter(seconds.values()))
    for name, times in seconds.items():
        yield [name, common.spread(times, 1000), common.spread(common.ratios(times, first), digits=2)]


def rows(rounds: int) -> Iterator[list[str]]:
    yield ["4,096 tokens a step", "ms", "over the first of its group"]
    for name in "adamw", "muon":
        optimizer = {"optimizer.name": name}
        yield from race(
            {f"dense, {name}": (SHAPE, optimizer), f"2 of 16 experts, {name}": (SHAPE, optimizer | EXPERTS)}, rounds
        )
    short, long = (SHAPE._replace(length=length, batch=4096 // length) for length in (1024, 4096))
    window = {"model.window": 128}
    sides = {"window 128, length 1,024": (short, window), "window 128, length 4,096": (long, window)}
    yield from race(sides | {"no window, length 4,096": (long, {})}, rounds)


def main(rounds: int = 5) -> None:
    print(common.machine())
    common.print_table(rows(rounds))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
