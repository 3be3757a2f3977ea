"""A mask as a description, from which each attention path takes what it can use."""

import dataclasses
import functools
import operator

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxformer.errors import InputError


@dataclasses.dataclass(frozen=True, eq=False)
class Mask:
    """Which keys each query sees: those that every field allows. `mask & other` narrows it.

    A further rule is one more field here, a line in `dense` and `__and__`, and one in
    `kernels.refusal` until a kernel takes it.

    Attributes:
        causal: no key after the query.
        real_keys: False at padding.
        pattern: any other rule, spelt out.
        offset: the key that the first query stands at. With a KV cache, that is the number of cached tokens.
        window: only keys fewer than so many places from the query, on either side. Padding takes places too.
        segments: in self-attention, only keys of the query's own segment. Padding is in none with real tokens.
    """

    causal: bool = False
    real_keys: Bool[Array, "*batch keys"] | None = None
    pattern: Bool[Array, "*#batch #heads #queries keys"] | None = None
    offset: int | Array = 0
    window: int | None = None
    segments: Int[Array, "*batch length"] | None = None

    def __post_init__(self) -> None:
        require_boolean(self.pattern)

    def __and__(self, other: "Mask | ArrayLike | None") -> "Mask":
        if not isinstance(other, Mask):
            other = Mask(pattern=None if other is None else jnp.asarray(other))
        real_keys, pattern = _both(self.real_keys, other.real_keys), _both(self.pattern, other.pattern)
        offset = self.offset if self.causal or self.window else other.offset
        window = min(filter(None, (self.window, other.window)), default=None)
        if self.segments is not None and other.segments is not None:
            pattern = _both(pattern, Mask(segments=other.segments).dense(0, 0))
        segments = other.segments if self.segments is None else self.segments
        return Mask(self.causal or other.causal, real_keys, pattern, offset, window, segments)

    @property
    def triangular(self) -> bool:
        """Whether it is known, without reading an array, that all above the diagonal is hidden."""
        return self.causal and isinstance(self.offset, int) and self.offset == 0

    def dense(self, queries: int, keys: int) -> Bool[Array, "*#batch #heads #queries keys"] | None:
        """True where a query sees a key. None if all do."""
        rules = []
        if self.causal:
            rules.append((jnp.arange(keys) <= jnp.arange(queries)[:, None] + self.offset)[None])
        if self.window:
            rules.append((abs(jnp.arange(queries)[:, None] + self.offset - jnp.arange(keys)) < self.window)[None])
        if self.real_keys is not None:
            rules.append(self.real_keys[..., None, None, :])
        if self.pattern is not None:
            rules.append(self.pattern)
        if self.segments is not None:
            rules.append(self.segments[..., None, :, None] == self.segments[..., None, None, :])
        return functools.reduce(operator.and_, rules) if rules else None


def _both(first: Array | None, second: Array | None) -> Array | None:
    if first is None or second is None:
        return second if first is None else first
    return first & second


def require_boolean(mask: ArrayLike | None) -> None:
    """Refuse a mask of numbers, which elsewhere is often one to add to the scores."""
    if mask is not None and not jnp.issubdtype(jnp.result_type(mask), jnp.bool_):
        raise InputError("a mask must be boolean, True where a value counts; to add to attention's scores, use bias=.")
