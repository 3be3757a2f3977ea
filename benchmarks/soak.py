"""Kill a run with SIGKILL at random moments, and check that it ends bit for bit as an unbroken one.

The run saves at every other step, so that many kills land in a save. Every fifth is aimed at tokenising instead.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import common
import tyro

FIELDS = [
    "model.dropout=0.1",
    "train.checkpoint_every=2",
    "train.log_every=3",
    "train.eval_every=7",
    "train.sample_tokens=0",
]


def start(folder: Path, steps: int) -> subprocess.Popen:
    flags = [f"--config.{field}" for field in (*FIELDS, f"train.steps={steps}")]
    command = [sys.executable, common.ROOT / "train.py", "--config=debug", f"--workdir={folder}/run", *flags]
    folder.mkdir(exist_ok=True)
    with (folder / "log").open("a") as log:
        return subprocess.Popen(command, env=os.environ | {"JAXFORMER_CACHE": f"{folder}/cache"}, stderr=log)


def wait_for(process: subprocess.Popen, happened: Callable[[], bool], folder: Path) -> None:
    while not happened():
        if process.poll() is not None:
            sys.exit(f"the run ended with {process.returncode} before it was killed:\n{(folder / 'log').read_text()}")
        time.sleep(0.002)


def outcome(folder: Path) -> tuple[str, list[dict]]:
    import jaxformer as jf
    from jaxformer.params import weights

    lines = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    untimed = [{name: value for name, value in line.items() if "second" not in name} for line in lines]
    return weights.digest(jf.load(folder / "run")[1]), untimed


def main(kills: int = 50, seed: int = 0) -> None:
    rng, steps = random.Random(seed), 20 + 12 * kills
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, broken = Path(scratch, "unbroken"), Path(scratch, "broken")
        reference, in_save, in_tokenising = start(unbroken, steps), 0, 0
        for kill in range(kills):
            if tokenising := kill % 5 == 0:
                shutil.rmtree(broken / "cache", ignore_errors=True)
            pattern = "cache/tokens/.*" if tokenising else "run/checkpoints/*tmp*"
            before = {path: path.stat().st_mtime_ns for path in broken.glob(pattern)}
            process = start(broken, steps)
            wait_for(process, lambda p=pattern, b=before: _changed(broken, p, b), broken)
            time.sleep(rng.uniform(0, 0.05 if tokenising else 0.4))
            process.kill()
            process.wait()
            in_tokenising += tokenising and any(broken.glob(pattern))
            in_save += not tokenising and any(broken.glob(pattern))
        if start(broken, steps).wait() or reference.wait():
            sys.exit((broken / "log").read_text())
        if outcome(broken) != outcome(unbroken) or (broken / "run/damaged").exists():
            sys.exit("the killed run differs from the unbroken one")
    print(f"{kills} kills ({in_save} in a save, {in_tokenising} in tokenising): the same weights and metrics")


def _changed(folder: Path, pattern: str, before: dict[Path, int]) -> bool:
    try:
        return any(before.get(path) != path.stat().st_mtime_ns for path in folder.glob(pattern))
    except FileNotFoundError:
        return False


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
