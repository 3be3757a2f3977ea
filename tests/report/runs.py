"""Run folders with made-up metrics, and the data inside a page."""

import json
import re

import numpy as np

import jaxformer as jf
from jaxformer.storage.run_folder import Record, RunFolder
from tests.support import ROOT, changed

FIXTURES = ROOT / "tests/fixtures/format_1"
MARKUP = "</script><img src=//localhost/x onerror='hacked=1'><!-- <script>hacked=1</script> &amp; {{ 7 * 7 }} $x$"


def made_up_run(path, train, valid, tokens=100, **fields):
    """`train` and `valid` map steps to losses. A step takes `tokens` tokens and half a second."""
    run = RunFolder(path)
    run.create(Record(changed(jf.Config(), **fields), "GPT", {}, "0123456789"), None)
    gauges = {"grad_norm": 1.5, "tokens_per_second": 2 * tokens, "learning_rate": 0.01}
    lines = [{"step": s, "train_loss": x, "tokens": tokens * s, "seconds": s / 2} | gauges for s, x in train.items()]
    lines += [{"step": step, "valid_loss": loss} for step, loss in valid.items()]
    run.metrics.write_text("".join(json.dumps(line) + "\n" for line in sorted(lines, key=lambda line: line["step"])))
    return run


def drawn(page, title):
    """The lines of a chart as [points, 2] in the data's units, read off its linear axes' labels as a person would."""
    (chart,) = re.findall(rf"<figcaption>{title}</figcaption>(.*?)</figure>", page, re.DOTALL)
    fits = []
    for axis in "xy":
        ticks = re.findall(rf'class="{axis}"[^>]*? {axis}="([\d.]+)"[^>]*>(.*?)<', chart)
        fits.append(np.polyfit(*np.float64([(at, text.replace("k", "e3")) for at, text in ticks]).T, 1))
    lines = (np.float64([point.split(",") for point in text.split()]) for text in re.findall('points="(.*?)"', chart))
    return [np.stack([np.polyval(fit, x) for fit, x in zip(fits, line.T, strict=True)], axis=1) for line in lines]


def cells(out):
    """A printed table's rows, by their first cells."""
    return {first: rest for first, *rest in (re.split(r" {3,}", line) for line in out.splitlines())}
