"""Separate examples as rows of texts: from tables, or from the lines of text files."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator

from jaxformer.config import DataConfig
from jaxformer.data.columns import Columns
from jaxformer.data.corpus import held_out
from jaxformer.data.reader import Reader, Skipped
from jaxformer.data.reading import require_small
from jaxformer.data.sources import Source
from jaxformer.errors import InputError

log = logging.getLogger(__name__)

Rows = list[tuple[str, ...]]


def _in_memory(name: str, data: DataConfig) -> Reader:
    reader = Reader(name, data)
    require_small(*(source.path for source in reader.sources))
    return reader


def read_table(name: str, columns: Columns, data: DataConfig) -> Rows:
    """The cells of `columns` in each table at `name`."""
    return [tuple(map(str.strip, row)) for row in _in_memory(name, data).tables_only().rows(columns)]


def read_inputs(name: str, columns: Columns, data: DataConfig) -> Rows:
    """A row for each line of a text file, and for each record of a table. One that cannot be used is blank."""

    def rows_of(source: Source) -> Iterator[tuple[str, ...] | Skipped]:
        if columns.finds_table(source):
            return columns(source)
        lines = list(source.running_text().lines())
        may_be_pairs = "pair" in columns.roles and data.pair_column != ""
        if not may_be_pairs and len(filled := list(filter(str.strip, lines))) > 1 and all("\t" in x for x in filled):
            source.warn("each line has a tab, but is read whole. If it is a table, name or number data.text_column.")
        return ((line,) for line in lines)

    return [("",) if isinstance(row, Skipped) else row for row in _in_memory(name, data).read_all(rows_of)]


def read_aligned(name: str, target_name: str, data: DataConfig) -> Rows:
    """The lines at two names side by side, blank ones included."""
    readers = [Reader(side, data, quiet=True) for side in (name, target_name)]
    files = [[str(source.path) for source in reader.kept] for reader in readers]
    if len(files[0]) == len(files[1]) > 1:  # file by file, so that a line too many cannot make up for one too few
        for reader in readers:
            reader.report_files(reader.kept)
        return [pair for names in zip(*files, strict=True) for pair in read_aligned(names[0], names[1], data)]
    as_text = dataclasses.replace(data, text_column=data.target_column)
    sources = read_inputs(name, Columns("text", translating=True), data)
    targets = read_inputs(target_name, Columns("text"), as_text)
    if len(sources) != len(targets):
        longer, count = max(sources, targets, key=len), min(len(sources), len(targets))
        if any(line.strip() for (line,) in longer[count:]):
            raise InputError(
                f"{name} has {len(sources)} lines but {target_name} has {len(targets)}; each line needs its partner."
            )
    return [(source.strip(), target.strip()) for (source,), (target,) in zip(sources, targets, strict=False)]


def read_pairs(name: str, target_name: str | None, data: DataConfig, columns: Columns | None = None) -> Rows:
    """Sources and targets from line-aligned files, or from tables."""
    if target_name is None:
        columns = columns or Columns("text", "target")
        sources = Reader(name, data, quiet=True).sources
        is_one_text = len(sources) == 1 and not sources[0].is_table
        if is_one_text and "\t" not in "".join(itertools.islice(sources[0].text.lines(), 9)):
            raise InputError(f"{name} is not a table of pairs; give its targets in a second file (data.target_path).")
        return read_table(name, columns, data)
    pairs = read_aligned(name, target_name, data)
    if all(not all(pair) for pair in pairs):
        raise InputError(f"{name} and {target_name} hold no pair of lines with text in both.")
    if blank := [number for number, pair in enumerate(pairs, 1) if not all(pair)]:
        log.warning(f"{name}: skipped {len(blank):,} pairs with a blank side (lines {str(blank[:5])[1:-1]}).")
    return [pair for pair in pairs if all(pair)]


def split_rows(rows: Rows, name: str) -> tuple[Rows, Rows]:
    """Rows for training, and the tenth for validation."""
    if len(rows) < 2:
        raise InputError(f"{name} has one example, so none can be held out; add more, or set data.valid_path.")
    train: Rows = []
    valid: Rows = []
    for index, row in enumerate(rows):
        (valid if held_out(index, len(rows)) else train).append(row)
    return train, valid
