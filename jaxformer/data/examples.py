"""Separate examples, such as sentence pairs: reading them, and batching them by length."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxformer.config import DataConfig
from jaxformer.data.corpus import held_out
from jaxformer.data.datasets import files_at, locate
from jaxformer.data.reading import TextFile, require_small, suffix
from jaxformer.data.records import TABLES
from jaxformer.data.tables import read_columns
from jaxformer.errors import InputError
from jaxformer.tokenization.tokenizers import Tokenizer

log = logging.getLogger(__name__)

Rows = list[tuple[str, ...]]


def read_lines(name: str, encoding: str | None = None) -> list[str]:
    """A file's lines, blank ones included."""
    require_small(path := locate(name))
    return list(TextFile(path, encoding).lines())


def read_table(name: str, roles: Sequence[str], data: DataConfig, strip: bool = True) -> Rows:
    """The columns for `roles` from a table, or from each table in a folder."""
    require_small(*(files := files_at(name)))
    if locate(name).is_dir() and not (files := [file for file in files if suffix(file) in TABLES]):
        raise InputError(f"{name} holds no table; the endings read are {', '.join(TABLES)}.")
    return [tuple(map(str.strip, row)) if strip else row for file in files for row in read_columns(file, roles, data)]


def read_aligned(name: str, target_name: str, encoding: str | None = None) -> Rows:
    """Two files' lines side by side, blank ones included."""
    sources, targets = read_lines(name, encoding), read_lines(target_name, encoding)
    if len(sources) != len(targets):
        longer, count = max(sources, targets, key=len), min(len(sources), len(targets))
        if any(line.strip() for line in longer[count:]):
            raise InputError(
                f"{name} has {len(sources)} lines but {target_name} has {len(targets)}; each line needs its partner."
            )
    return [(source.strip(), target.strip()) for source, target in zip(sources, targets, strict=False)]


def read_pairs(name: str, target_name: str | None, data: DataConfig) -> Rows:
    """Sources and targets from two line-aligned files, or from one table."""
    if target_name is None:
        if locate(name).is_file() and suffix(locate(name)) not in TABLES and "\t" not in "".join(read_lines(name)[:9]):
            raise InputError(f"{name} is not a table of pairs; give its targets in a second file (data.target_path).")
        return read_table(name, ["text", "target"], data)
    pairs = read_aligned(name, target_name, data.encoding)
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


class Sequences:
    """Token sequences of unequal length in one flat array. Longer ones than `limit` are cut, and that is reported."""

    def __init__(self, sequences: Iterable[ArrayLike], limit: int, what: str) -> None:
        arrays = [np.asarray(ids, np.int32) for ids in sequences]
        if cut := sum(len(ids) > limit for ids in arrays):
            log.warning(f"{cut:,} of {len(arrays):,} {what} are too long, and were cut to {limit} tokens.")
        self.lengths = np.array([min(len(ids), limit) for ids in arrays], np.int64)
        self._starts = np.cumsum(self.lengths) - self.lengths
        self._ids = np.concatenate([*(ids[:limit] for ids in arrays), np.zeros(1, np.int32)])

    @classmethod
    def of_texts(cls, texts: Iterable[str], tokenizer: Tokenizer, limit: int, what: str) -> "Sequences":
        """Texts as a model's inputs, with the special tokens that it expects around them."""
        return cls((tokenizer.encode_array(text, add_special=True) for text in texts), limit, what)

    def padded(self, indices: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        """(tokens, mask), padded on the right. An index of -1 gives a row of only padding."""
        mask = np.arange(width) < np.where(indices >= 0, self.lengths[indices], 0)[:, None]
        return self._ids[np.where(mask, self._starts[indices, None] + np.arange(width), -1)], mask


@dataclasses.dataclass(eq=False)
class Batcher:
    """Groups examples of like length, padded to one of a few widths so that only a few shapes are compiled."""

    lengths: np.ndarray
    batch_size: int
    buckets: int
    seed: int = 0
    generation: int = 0

    def __post_init__(self) -> None:
        self.widths = _best_widths(np.maximum(self.lengths, 1), self.buckets)
        self._bucket = np.searchsorted(self.widths, self.lengths)
        self._epoch = functools.lru_cache(maxsize=1)(self._shuffled)

    def _cut(self, order: np.ndarray, filler: np.ndarray) -> np.ndarray:
        order = order[np.argsort(self._bucket[order], kind="stable")]
        return np.concatenate([order, np.resize(filler, -len(order) % self.batch_size)]).reshape(-1, self.batch_size)

    def _shuffled(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, epoch, self.generation])
        order = rng.permutation(len(self.lengths))
        # Other examples fill the last batch: a nearly empty one would make a very noisy step.
        return rng.permutation(self._cut(order, order))

    def _with_width(self, indices: np.ndarray) -> tuple[np.ndarray, int]:
        return indices, int(self.widths[self._bucket[indices[indices >= 0]].max()])

    def at_step(self, step: int) -> tuple[np.ndarray, int]:
        """(indices, width) of a training step. Each epoch visits every example, in an order of its own."""
        epoch, index = divmod(step, -(-len(self.lengths) // self.batch_size))
        return self._with_width(self._epoch(epoch)[index])

    def each_once(self) -> Iterator[tuple[np.ndarray, int]]:
        """(indices, width) of batches that hold every example once. The last is filled with -1."""
        if len(self.lengths):
            yield from map(self._with_width, self._cut(np.arange(len(self.lengths)), np.array([-1])))


def _best_widths(lengths: np.ndarray, count: int) -> np.ndarray:
    """At most `count` widths, chosen by dynamic programming so that the padded total is least."""
    sizes, counts = np.unique(lengths if len(lengths) else [1], return_counts=True)
    below = np.concatenate([[0], np.cumsum(counts)])
    plans: list[tuple[int, tuple[int, ...]]] = [(int(size * below[i + 1]), (i,)) for i, size in enumerate(sizes)]
    for _ in range(count - 1):
        costs = np.array([cost for cost, _ in plans])
        for end in range(len(sizes) - 1, 0, -1):
            totals = costs[:end] + sizes[end] * (below[end + 1] - below[1 : end + 1])
            previous = int(totals.argmin())
            plans[end] = min(plans[end], (int(totals[previous]), (*plans[previous][1], end)))
    return sizes[list(plans[-1][1])]
