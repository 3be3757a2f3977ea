"""Seconds from the command to its first step: with nothing compiled, and again with the compilation cache filled."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common


def to_first_step(config: str, folder: Path) -> float:
    shutil.rmtree(run := folder / "run", ignore_errors=True)
    command = [sys.executable, "-m", "jaxformer", "train", f"--config={config}", f"--workdir={run}"]
    environment, metrics = os.environ | {"JAXFORMER_CACHE": str(folder)}, run / "metrics.jsonl"
    start = time.perf_counter()
    with subprocess.Popen([*command, "--config.train.log_every=1"], env=environment, stderr=subprocess.DEVNULL) as job:
        while not (metrics.exists() and metrics.stat().st_size):
            if job.poll() is not None:
                sys.exit(f"{config} failed")
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        job.kill()
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configs", nargs="+", default=["shakespeare_speedrun", "gpt_small"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(common.machine())
    rows = []
    for name in arguments.configs:
        first, second = [], []
        for _ in range(arguments.rounds):
            with tempfile.TemporaryDirectory() as cache:
                first.append(to_first_step(name, Path(cache)))
                second.append(to_first_step(name, Path(cache)))
        share = common.spread(common.ratios(second, first), digits=2)
        rows.append([name, common.spread(first, digits=1), common.spread(second, digits=1), share])
    common.print_table([["config", "first run", "second run", "second over first"], *rows])
