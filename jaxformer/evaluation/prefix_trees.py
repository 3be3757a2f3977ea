"""Texts that begin alike are packed as trees, in depth-first order, so that a common prefix is computed once.

A place in a row is one prediction: an input token, its target and its position in its text. The positions alone
describe the trees, since a place's descendants are the places that follow it with greater positions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int


class Branch(NamedTuple):
    """A text in a row: its number, the places that it shares with the text before it, and those that it adds."""

    text: int
    shared: int
    own: int


Row = list[Branch]


class Places(NamedTuple):
    """For each place of some rows, its input token, its target, whether that is scored, and its position."""

    tokens: np.ndarray
    targets: np.ndarray
    scored: np.ndarray
    positions: np.ndarray


def row_lengths(rows: Sequence[Row]) -> np.ndarray:
    """The places that each row fills."""
    return np.array([sum(branch.own for branch in row) for row in rows], np.int64)


def pack(texts: Sequence[list[int]], room: int) -> list[Row]:
    """Rows of at most `room` places; a longer text has its own. A text has two tokens or more."""
    rows: list[Row] = []
    previous, filled = list[int](), 0
    for index in sorted(range(len(texts)), key=texts.__getitem__):
        text, size = texts[index], len(texts[index]) - 1
        shared = max(_common_length(previous, text) - 1, 0)
        if not rows or filled + size - shared > room:
            rows.append([])
            shared = filled = 0
        rows[-1].append(Branch(index, shared, size - shared))
        previous, filled = text, filled + size - shared
    return rows


def lay_out(
    rows: Sequence[Row], width: int, texts: Sequence[list[int]], counts: np.ndarray
) -> tuple[Places, dict[int, np.ndarray]]:
    """The rows with padding; and for each text, where its last `counts` targets stand in the flattened batch."""
    batch = Places(*(np.zeros(len(rows) * width, dtype) for dtype in (np.int32, np.int32, bool, np.int32)))
    scored_at = {}
    for number, row in enumerate(rows):
        path, start = np.arange(0), number * width
        for index, shared, own in row:
            text, places = texts[index], start + np.arange(own)
            batch.tokens[places], batch.targets[places] = text[shared:-1], text[shared + 1 :]
            batch.positions[places] = shared + np.arange(own)
            path, start = np.concatenate([path[:shared], places]), start + own
            scored_at[index] = path[-counts[index] :].copy()  # a view would keep the whole path in memory
            batch.scored[scored_at[index]] = True
    return Places(*(table.reshape(-1, width) for table in batch)), scored_at


def _common_length(first: list[int], second: list[int]) -> int:
    differences = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def ancestors(positions: Int[Array, "*batch length"]) -> Bool[Array, "*batch length length"]:
    """True where the key is the query, or comes before it in its text."""
    places = jnp.arange(length := positions.shape[-1])
    later, earlier = places[:, None], places
    leaves_subtree = (later > earlier) & (positions[..., :, None] <= positions[..., None, :])
    ends = jnp.where(leaves_subtree, later, length).min(axis=-2, keepdims=True)
    return (later >= earlier) & (later < ends)
