"""From the command to the end of a run of 20 steps, on a million tokens and on ten billion in sparse files."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common
import tyro

CORPORA = {
    "1 million, 1 file": (10**6, 1),
    "10 billion, 1 file": (10**10, 1),
    "10 billion, 2,000 files": (10**10, 2000),
}


def measure(tokens: int, files: int) -> tuple[float, float]:
    """(seconds, peak MB). A tenth is held out."""
    with tempfile.TemporaryDirectory() as folder:
        for number in range(files):
            with Path(folder, f"train_{number:04}.bin").open("wb") as file:
                file.truncate(2 * tokens // files)
        fields = {"data.path": folder, "data.tokenizer": "byte", "data.order": "epochs"}
        fields |= {"train.steps": "20", "train.eval_tokens": "4096", "train.sample_tokens": "0"}
        flags = ["--config=gpt_small", f"--workdir={folder}/run", *(f"--config.{k}={v}" for k, v in fields.items())]
        start, command = time.perf_counter(), [sys.executable, "-m", "jaxformer", "train", *flags]
        process = subprocess.Popen(command, env=common.environment(huge_pages=True), stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("the run failed")
        return time.perf_counter() - start, usage.ru_maxrss / 1000


def main(rounds: int = 3) -> None:
    print(common.machine())
    turns = [[measure(*corpus) for corpus in CORPORA.values()] for _ in range(rounds)]
    rows = [
        [name, common.spread([turn[n][0] for turn in turns], digits=1), common.spread([turn[n][1] for turn in turns])]
        for n, name in enumerate(CORPORA)
    ]
    common.print_table([["tokens", "seconds", "peak MB"], *rows])


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
