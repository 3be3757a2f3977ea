"""The KV cache: what attention remembers of the tokens that it has already seen."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxformer import ops
from jaxformer.errors import InputError

KeyValues = tuple[Array, Array]


@flax.struct.dataclass
class Cache:
    """Goes into a causal model with some tokens, and comes out with those tokens added.

    Attributes:
        mask: which slots hold a real token.
        index: the number of slots written so far.
        layers: each attention layer's keys and values. The first call allocates them.
    """

    mask: Bool[Array, "*batch capacity"]
    index: Int[Array, ""]
    layers: dict[str, KeyValues]

    @classmethod
    def empty(cls, batch_shape: tuple[int, ...], capacity: int) -> "Cache":
        """Slots for `capacity` tokens, padding included, in each sequence."""
        return cls(jnp.zeros((*batch_shape, capacity), bool), jnp.zeros((), jnp.int32), {})


@dataclasses.dataclass
class LayerCache:
    """The view of `cache.layers[name]` during one forward pass. Each further layer that uses it gets its own entry.

    Under a `window` only that many of the latest slots are kept, and `extend` returns them with the new ones.
    """

    cache: Cache
    name: str
    compute: ops.Compute
    written: dict[str, KeyValues] = dataclasses.field(default_factory=dict)
    window: int | None = None

    @property
    def index(self) -> Int[Array, ""] | int:
        """The slot of the first new token."""
        return self.window or self.cache.index

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return self.cache.mask.shape[-1]

    @property
    def stored(self) -> KeyValues | None:
        """The keys and values so far."""
        return self.written.get(self.name) or self.cache.layers.get(self.name)

    @stored.setter
    def stored(self, pair: KeyValues) -> None:
        self.written[self.name] = pair

    def extend(
        self, keys: Float[Array, "*batch new key_size"], values: Float[Array, "*batch new value_size"]
    ) -> KeyValues:
        """Self-attention: add the new tokens' keys and values, and return those of all slots."""

        def write(old: Array | None, new: Array) -> Array:
            if old is None:
                old = jnp.zeros((*new.shape[:-2], self.window or self.capacity, new.shape[-1]), new.dtype)
            return (
                jnp.concatenate([old, new], axis=-2) if self.window else ops.write(old, new, self.index, self.compute)
            )

        entry = self._next_entry()
        old_keys, old_values = self.cache.layers.get(entry) or (None, None)
        keys, values = write(old_keys, keys), write(old_values, values)
        kept = slice(-self.window if self.window else None, None)
        self.written[entry] = keys[..., kept, :], values[..., kept, :]
        return keys, values

    def slots(self, table: Array, new: int) -> Array:
        """Under a window: of a table whose last axis is over all slots, the part for those that `extend` returns."""
        assert self.window
        table = jnp.pad(table, [(0, 0)] * (table.ndim - 1) + [(self.window, 0)])
        return jax.lax.dynamic_slice_in_dim(table, self.cache.index, self.window + new, axis=-1)

    def once(self, project: Callable[[], KeyValues]) -> KeyValues:
        """Cross-attention: the memory never changes, so only the first call projects it."""
        entry = self._next_entry()
        self.written[entry] = self.cache.layers.get(entry) or project()
        return self.written[entry]

    def _next_entry(self) -> str:
        return f"{self.name}_{len(self.written)}" if self.written else self.name

    @contextlib.contextmanager
    def required(self) -> Iterator[None]:
        """A layer that ignores its cache either forgets earlier tokens, or fails on a mask that covers them."""
        failure = None
        try:
            yield
        except (TypeError, ValueError) as error:
            if self.written or isinstance(error, InputError):
                raise
            failure = error
        if not self.written:
            raise InputError(f"{self.name} did not call context.cache.extend, so it cannot use a cache.") from failure
