"""The one reader: every task and command gets its data from here, with an account of what was read and skipped."""

import collections
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from jaxformer.config import DataConfig
from jaxformer.data import first_release
from jaxformer.data.reading import Unreadable, unpacked_size
from jaxformer.data.sources import TABLES, Source, files_at, in_models, passed_over, splits_of, without_validation
from jaxformer.errors import InputError
from jaxformer.hf.paths import local
from jaxformer.util.files import user_path

log = logging.getLogger(__name__)

Item = TypeVar("Item")
_SCRIPTS = (".py", ".ipynb", ".sh", ".yaml", ".yml", ".toml", ".log", ".out")


class Skipped(NamedTuple):
    """Stands in for a record that cannot be used. `why` follows "skipped 3 rows"."""

    number: int
    why: str


class Reader:
    """The files at `name`, which can be read many times. The first whole reading is logged.

    Attributes:
        of_tables: whether the data is mostly tables, by the size of its content.
    """

    def __init__(self, name: str, data: DataConfig, running_text: bool = False, quiet: bool = False) -> None:
        is_training = name in (data.path, data.target_path) and data.valid_path != data.path
        apart = (data.valid_path, data.valid_target_path) if is_training else ()
        self._listed = files_at(name)
        files, self._overlap = without_validation(self._listed, [file for x in apart if x for file in files_at(x)])
        self.name, warned = name, set[str]()
        self._alone, self._reported, self._running_text = len(files) == 1, False, running_text
        self._skipped: dict[Source, str] = {}
        self.sources = [Source(file, data, None if quiet else warned) for file in files]
        if first_release.active():
            for source in self.sources:
                source.ending = first_release.ending(source.path, running_text and not self._alone)
        notes = [source for source in self.sources if source.is_note]
        if (len(notes) < len(files) or user_path(local(name)).is_dir()) and not first_release.active():
            self._skipped = {source: f"{source.path} is a note on the data." for source in notes}
        if not first_release.active():
            models = in_models(files)
            self._skipped |= {x: f"{x.path} is part of a model." for x in self.sources if x.path in models}
        self.of_tables = _mostly_tables(self.kept)
        if self.of_tables and not first_release.active():
            scripts = [source for source in self.kept if source.ending in _SCRIPTS]
            self._skipped |= {source: f"{source.path} is code or settings among tables." for source in scripts}

    @property
    def kept(self) -> list[Source]:
        """The files that have not been skipped."""
        return [source for source in self.sources if source not in self._skipped]

    @property
    def data_files(self) -> list[Path]:
        """Before any reading, all but those that are no data by their names. Validation files among them count."""
        skipped = {source.path for source in self._skipped}
        return [file for file in self._listed if file not in skipped]

    def tables_only(self) -> "Reader":
        """Leave out the files that are not tables by their ending. A single file is taken for one."""
        if self.sources and not self._alone:
            others = [source for source in self.sources if not source.is_table]
            if len(others) == len(self.sources):
                if len({source.ending for source in others if not source.is_note}) == 1:  # as in shards/*.txt
                    others = [source for source in others if source.is_note]
                else:
                    raise InputError(f"{self.name} holds no table; the endings read are {', '.join(TABLES)}.")
            self._skipped = {source: f"{source.path} is not a table." for source in others} | self._skipped
        return self

    def rows(self, items_of: Callable[[Source], Iterator[Item | Skipped]]) -> list[Item]:
        """All of `read` at once. There has to be something."""
        if not (rows := list(self.read(items_of))):
            raise InputError(f"{self.name} has no rows.")
        return rows

    def read(self, items_of: Callable[[Source], Iterator[Item | Skipped]]) -> Iterator[Item]:
        """What `items_of` gives for each file in turn."""
        return (item for item in self.read_all(items_of) if not isinstance(item, Skipped))

    def read_all(self, items_of: Callable[[Source], Iterator[Item | Skipped]]) -> Iterator[Item | Skipped]:
        """The same with the skipped records in their places."""
        counts = collections.Counter[Source]()
        skipped: dict[str, list[tuple[Source, int]]] = collections.defaultdict(list)
        for source in self.kept:
            try:
                for item in items_of(source):
                    if isinstance(item, Skipped):
                        skipped[item.why].append((source, item.number))
                    else:
                        counts[source] += 1
                    yield item
            except InputError as error:
                # A table among texts, such as the settings of a source tree, need not be one of texts.
                stray = self._running_text and source.is_table and not self.of_tables
                if self._alone or counts[source] or not (stray or isinstance(error, Unreadable)):
                    raise
                self._skipped[source] = str(error)
        if not self._reported:
            self._require_data(counts, skipped)
            self._report(counts, skipped)
            self._reported = True

    def _require_data(self, counts: dict[Source, int], skipped: dict[str, list[tuple[Source, int]]]) -> None:
        notes_last = sorted(self._skipped, key=lambda source: source.is_note)
        reasons = [self._skipped[source] for source in notes_last if not (source.is_note and self.kept)]
        if reasons and not counts:
            raise InputError(f"{self.name} holds no data that can be read: {reasons[0]}")
        if skipped and not counts:
            why, ((source, number), *_) = next(iter(skipped.items()))
            raise InputError(f"{source.path} has only rows {why}, from line {number} on.")

    def _report(self, counts: dict[Source, int], skipped: dict[str, list[tuple[Source, int]]]) -> None:
        if counts:
            log.info(f"{self.name}: read {_some(sum(counts.values()), 'record')} from {_some(len(counts), 'file')}.")
        if counts and (empty := [source for source in self.kept if source not in counts]):
            log.info(f"{self.name}: nothing came of {_some(len(empty), 'file')}, such as {empty[0].path}.")
        self.report_files(list(counts))
        for why, places in skipped.items():
            first = places[0][0]
            lines = [str(number) for source, number in places[:5] if source is first]
            where = ", ".join(lines + ["..."] * (len(lines) < len(places))) + (
                "" if self._alone else f" of {first.path}"
            )
            log.warning(f"{self.name}: skipped {_some(len(places), 'row')} {why} (lines {where}).")

    def report_files(self, read: list[Source]) -> None:
        """Say which files were left out, and whether those that were `read` are of several splits."""
        if self._overlap:
            log.warning(f"{self.name}: {self._overlap}")
        if unlisted := passed_over(self.name, self._listed):
            why = "hidden, written by jaxformer, linked twice or without a regular file"
            log.info(f"{self.name}: leaving out what is {why}: {abridged(unlisted, 5)}.")
        if reasons := list(self._skipped.values()):
            more = f" And {len(reasons) - 5:,} more." if len(reasons) > 5 else ""
            log.warning(f"{self.name}: skipped {_some(len(reasons), 'file')}. {' '.join(reasons[:5])}{more}")
        splits = _splits(read)
        if "train" in splits and len(splits) > 1:
            log.warning(
                f"{self.name} holds the splits {', '.join(sorted(splits))}, and all are read as one. "
                f"Name one split's files with a glob, such as '{self.name}/*train*'."
            )


def _splits(sources: list[Source]) -> set[str]:
    """Those that tables are named as; and texts, if half of all the files are. A source tree has its train.py too."""
    tables = splits_of([source.path for source in sources if source.is_table])
    texts = splits_of([source.path for source in sources if not source.is_table and source.ending not in _SCRIPTS])
    mostly_named = 2 * sum(map(bool, tables + texts)) >= len(sources)
    return set(filter(None, tables + texts if mostly_named else tables))


def _mostly_tables(sources: list[Source]) -> bool:
    mixed, size = len({source.is_table for source in sources}) > 1, collections.Counter[bool]()
    for source in sources:
        size[source.is_table] += unpacked_size(source.path) if mixed else source.path.stat().st_size
    return size[True] > size[False]


def abridged(names: Sequence[object], most: int) -> str:
    """The first of them for the log, and how many others there are."""
    return ", ".join(map(str, names[:most])) + f" and {len(names) - most:,} more" * (len(names) > most)


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
