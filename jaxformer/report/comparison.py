"""`jaxformer compare`: what several runs reached, and what sets them apart."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxformer.report.charts import Line, chart
from jaxformer.report.curves import AXES, Run, read_runs
from jaxformer.report.pages import render, write_out
from jaxformer.report.tables import Table, duration

log = logging.getLogger(__name__)

ABSENT = "-"


def compare(folders: Sequence[str], out: Path | None) -> None:
    """Print the tables, and write them with the curves to `out` if that is given."""
    runs = read_runs(folders)
    results, fields, caveat = _results(runs), _differing_fields(runs), _caveat(runs)
    if out is not None:
        values = {"results": results, "fields": fields, "caveat": caveat, "charts": _charts(runs)}
        write_out(out, render("comparison.html", title="Comparison of runs", **values))
    results.print()
    if fields.rows:
        print()
        fields.print()
    elif len(runs) > 1:
        print("\nThe configs are the same.")
    if caveat:
        log.warning(caveat)


def _results(runs: Sequence[Run]) -> Table:
    def row(run: Run) -> list[str]:
        best, losses = run.best(), run.curve("train_loss")
        return [
            run.name,
            *([f"{best[1]:.4f}", f"{best[0]:,}"] if best else [ABSENT, ABSENT]),
            f"{losses[-1][1]:.4f}" if losses else ABSENT,
            f"{run.step:,}/{run.record.config.train.steps:,}",
            f"{run.spent('tokens', run.step):,.0f}",
            duration(run.spent("seconds", run.step)),
        ]

    header = ["run", "best valid_loss", "at step", "last train_loss", "steps", "tokens", "time"]
    return Table(header, [row(run) for run in runs], numbers_from=1)


def _differing_fields(runs: Sequence[Run]) -> Table:
    fields = [run.fields | {"hash of the data": run.record.data_fingerprint[:8] or ABSENT} for run in runs]
    names = dict.fromkeys(name for of_run in fields for name in of_run)
    rows = ([name, *(str(of_run.get(name, ABSENT)) for of_run in fields)] for name in names)
    return Table(["field", *(run.name for run in runs)], [row for row in rows if len(set(row[1:])) > 1])


def _caveat(runs: Sequence[Run]) -> str | None:
    """A loss is per token of one text, cut by one tokenizer."""
    aspects: dict[str, set[Any]] = {"task": set(), "data": set(), "tokenizer": set()}
    for record in (run.record for run in runs):
        config, data = record.config, record.config.data
        aspects["task"].add((config.task, record.custom.get("task")))
        aspects["data"].add(record.data_fingerprint)
        if config.task not in ("classification", "regression", "token_classification"):
            aspects["tokenizer"].add(
                config.init_from or (data.tokenizer, data.tokenizer == "bpe" and data.bpe_vocab_size)
            )
    differing = " and ".join(name for name, values in aspects.items() if len(values) > 1)
    return f"the runs differ in their {differing}, so their losses may not be comparable." if differing else None


def _charts(runs: Sequence[Run]) -> list[dict[str, Any]]:
    charts = []
    for metric, title in ("valid_loss", "Validation loss"), ("train_loss", "Training loss"):
        for against, words in ("tokens", "tokens"), ("seconds", "time"):
            lines = [
                Line(run.name, run.curve(metric, against), n, metric == "valid_loss") for n, run in enumerate(runs)
            ]
            charts.append(chart(f"{title} against {words}", AXES[against], lines))
    return list(filter(None, charts))
