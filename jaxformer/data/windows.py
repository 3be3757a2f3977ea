"""Cutting a long run of tokens into rows of a model's length."""

from collections.abc import Iterator

import numpy as np


def rows_at(tokens: np.ndarray, starts: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """(rows, mask): `length` tokens from each start. What lies past the end is padding."""
    places = starts[:, None] + np.arange(length)
    real = places < len(tokens)
    return np.where(real, tokens[np.minimum(places, len(tokens) - 1)], 0).astype(np.int32), real


def spread(starts: np.ndarray, most: int | None) -> np.ndarray:
    """All of `starts`, or `most` of them at even intervals."""
    if most is None or len(starts) <= most:
        return starts
    return starts[np.arange(most) * len(starts) // most]


def in_batches(starts: np.ndarray, size: int, past_the_end: int) -> Iterator[np.ndarray]:
    """`starts` in groups of `size`. The last is filled with a start that gives only padding."""
    yield from np.concatenate([starts, np.full(-len(starts) % size, past_the_end)]).reshape(-1, size)
