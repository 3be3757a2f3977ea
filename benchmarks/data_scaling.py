"""Time and peak memory of reading and tokenising each kind of data, at a usual size and at ten times that."""

import os
import sys
import tempfile
import time
from pathlib import Path

import common

KINDS = {
    "lm": ["tinyshakespeare/input.txt"],
    "translation": ["multi30k/train.en", "multi30k/train.de"],
    "classification": ["sst2/train.tsv"],
}
USUAL = {"lm": 10, "translation": 1, "classification": 1}  # copies of the data set


def read(task: str, folder: str, *paths: str) -> None:
    import jaxformer as jf
    from jaxformer.tasks import TASKS

    os.environ["JAXFORMER_CACHE"] = folder
    data = jf.DataConfig(**dict(zip(("path", "target_path"), paths, strict=False)))
    common.report(0)
    start = time.perf_counter()
    TASKS[task]().setup(jf.Config(task=task, data=data), None)
    common.report(time.perf_counter() - start)


def row(task: str, copies: int) -> list[str]:
    from jaxformer.data.datasets import locate

    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, Path(name).name) for name in KINDS[task]]
        for name, path in zip(KINDS[task], paths, strict=True):
            first, _, rest = locate(name).read_bytes().partition(b"\n")
            path.write_bytes(first + b"\n" + rest * copies)
        (seconds,), peak = common.take_turns({task: ([__file__, task, folder, *paths], False)}, 1)[task]
        return [task, f"{sum(path.stat().st_size for path in paths) / 1e6:.0f}", f"{seconds:.1f}", f"{peak / 1e6:,.0f}"]


if __name__ == "__main__":
    if sys.argv[1:]:
        read(*sys.argv[1:])
    else:
        print(common.machine("tiktoken"))
        rows = [row(task, factor * USUAL[task]) for task in KINDS for factor in (1, 10)]
        common.print_table([["task", "MB of data", "seconds", "peak MB of the process"], *rows])
