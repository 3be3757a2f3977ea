"""A sweep of 2 rates x 5 seeds of the speedrun, against the ten separate commands, as whole processes.

Each side starts with an empty cache. The separate commands are timed twice: sharing one cache, as they do by default,
so that only the first compiles; and each with an empty one.
"""

import subprocess
import sys
import tempfile
import time

import common
import numpy as np
import tyro

CONFIG, RATES, SEEDS = "--config=shakespeare_speedrun", ("0.1", "0.05"), 5


def seconds(commands: list[list[str]], share_cache: bool = True) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        for number, command in enumerate(commands):
            cache = {"JAXFORMER_CACHE": f"{folder}/cache{0 if share_cache else number}"}
            arguments = [sys.executable, "-m", "jaxformer", *command, CONFIG, f"--workdir={folder}/{number}"]
            subprocess.run(arguments, env=common.environment(huge_pages=True) | cache, capture_output=True, check=True)
        return time.perf_counter() - start


def main(rounds: int = 3) -> None:
    print(common.machine())
    sweep = [["sweep", f"--vary=optimizer.learning_rate={','.join(RATES)}", f"--seeds={SEEDS}"]]
    apart = [
        ["train", f"--config.optimizer.learning_rate={r}", f"--config.seed={s}"] for r in RATES for s in range(SEEDS)
    ]
    times = np.array([[seconds(sweep), seconds(apart), seconds(apart, False)] for _ in range(rounds)]).T
    sides = "the sweep", "ten commands that share a cache", "ten commands, each with an empty cache"
    rows = [
        [side, common.spread(t, digits=1), common.spread(times[0] / t, digits=2)]
        for side, t in zip(sides, times, strict=True)
    ]
    common.print_table([["side", "seconds", "the sweep's share of that"], *rows])


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
