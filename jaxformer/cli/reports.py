"""The commands that look at models and runs. As in `commands`, the heavy imports wait until the flags are right."""

import dataclasses
from pathlib import Path
from typing import Annotated

import tyro

from jaxformer.cli import process
from jaxformer.cli.commands import TakesConfig, UsesModel, at_least_one
from jaxformer.errors import InputError


def _page_path(out: str) -> Path:
    """A page replaces an older page, and nothing else."""
    path = Path(out).expanduser()
    if path.is_dir() or (path.exists() and path.suffix.lower() not in (".html", ".htm")):
        raise InputError(f"--out={out} exists and is not a page; name a file that ends in .html.")
    return path


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inspect(TakesConfig, UsesModel):
    """Print a model's modules, FLOPs and memory, or write a page of its attention on a text.

    With --config, any field can be changed with --config.FIELD=VALUE, as in train.
    """

    model: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL")] = ""
    """A run folder, an exported or Hugging Face folder, or a hub id."""
    config: str | None = None
    """In place of MODEL: a config file or a bundled config's name, to see what it would train."""
    devices: int | None = None
    """With --config: the memory on each of so many devices. A machine without accelerators simulates them."""
    length: int | None = None
    """The tokens in a sequence, for FLOPs and memory. By default as in training, or else at most 2,048."""
    text: str | None = None
    """Write a page of the attention and the predictions on this text."""
    target: str | None = None
    """For an encoder-decoder's page: the output to follow. By default the model's own, greedy one."""
    parse_special: bool = False
    """Let text that spells a special token become that token."""
    out: str | None = None
    """The page, such as page.html."""

    def run(self, overrides: dict[str, str]) -> None:
        self._check(overrides)
        if self.text is not None and self.out is not None:
            path = _page_path(self.out)
            from jaxformer.analysis.attention_page import write_attention_page

            write_attention_page(self.load(), self.text, self.target, self.parse_special, path)
            print(self.out)
            return
        config = None if self.config is None else self.resolve(self.config, overrides)
        if self.devices is not None:
            process.simulate_devices(self.devices)
        from jaxformer.analysis import summary

        if config is None:
            summary.print_model(self.model, self.length)
        else:
            summary.print_config(config, self.length, self.devices)

    def _check(self, overrides: dict[str, str]) -> None:
        at_least_one(self, "length", "devices")
        if bool(self.model) == (self.config is not None):
            raise InputError("inspect takes either MODEL or --config=FILE; give one of them.")
        if self.devices is not None and self.config is None:
            raise InputError("--devices plans a training run; give --config=FILE instead of MODEL.")
        if overrides and self.config is None:
            raise InputError(f"--config.{next(iter(overrides))} changes a config; give --config=FILE instead of MODEL.")
        if (self.text is None) != (self.out is None) or (self.text is None and self.target is not None):
            raise InputError("a page needs both --text=TEXT and --out=FILE.html.")
        if self.text is not None and self.config is not None:
            raise InputError("--text needs trained weights, which a config lacks; give MODEL instead of --config.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compare:
    """Print the best losses of several runs, and the config fields in which they differ."""

    runs: Annotated[tuple[str, ...], tyro.conf.Positional, tyro.conf.arg(metavar="RUN...")]
    """Run folders: finished, stopped or still training."""
    out: str | None = None
    """Also write a page with their curves, such as comparison.html."""

    def run(self) -> None:
        path = None if self.out is None else _page_path(self.out)
        from jaxformer.report.comparison import compare

        compare(self.runs, path)
