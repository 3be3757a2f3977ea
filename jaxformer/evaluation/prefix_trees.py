"""Texts that begin alike are packed as trees, in depth-first order, so that a common prefix is computed once.

A place in a row is one prediction: an input token, its target and its position in its text. The positions alone
describe the trees, since a place's descendants are the places that follow it with greater positions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxformer.data.batching import Sequences


class Rows(NamedTuple):
    """For each place, its input, target and position. For each text, its row and its places there."""

    inputs: Sequences
    targets: Sequences
    positions: Sequences
    paths: list[tuple[int, np.ndarray]]


def lay_out(texts: Sequence[list[int]], row_length: int) -> Rows:
    """A text has two tokens or more. Rows are filled to `row_length`, and a longer text has its own."""
    rows: list[list[np.ndarray]] = []
    paths, previous, path, filled = {}, list[int](), np.arange(0), 0
    for index in sorted(range(len(texts)), key=texts.__getitem__):
        text, size = texts[index], len(texts[index]) - 1
        shared = max(_common_length(previous, text) - 1, 0)
        if not rows or filled + size - shared > row_length:
            rows.append([])
            shared = filled = 0
        rows[-1].append(np.array([text[shared:-1], text[shared + 1 :], range(shared, size)], np.int32))
        path = np.concatenate([path[:shared], filled + np.arange(size - shared)])
        paths[index], previous, filled = (len(rows) - 1, path), text, filled + size - shared
    joined = [np.concatenate(branches, axis=1) for branches in rows]
    longest = max((row.shape[1] for row in joined), default=0)
    inputs, targets, positions = (Sequences((row[part] for row in joined), longest, "rows") for part in range(3))
    return Rows(inputs, targets, positions, [paths[index] for index in range(len(texts))])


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
