"""The key/value cache: what attention remembers of the tokens that it has already seen."""

import dataclasses
from collections.abc import Callable

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxformer.ops.compute import pinned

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
        """Room for `capacity` tokens, padding included, in each sequence."""
        return cls(jnp.zeros((*batch_shape, capacity), bool), jnp.zeros((), jnp.int32), {})


@dataclasses.dataclass
class LayerCache:
    """One attention layer's view of the cache during one forward pass."""

    stored: KeyValues | None
    index: int | Int[Array, ""]
    capacity: int

    def extend(
        self, keys: Float[Array, "*batch new key_size"], values: Float[Array, "*batch new value_size"]
    ) -> KeyValues:
        """Self-attention: add the new tokens' keys and values, and return those of all slots."""

        def write(old: Array | None, new: Array) -> Array:
            if old is None:
                old = jnp.zeros((*new.shape[:-2], self.capacity, new.shape[-1]), new.dtype)
            return pinned(jax.lax.dynamic_update_slice_in_dim(old, new, self.index, axis=-2))

        old_keys, old_values = self.stored or (None, None)
        self.stored = write(old_keys, keys), write(old_values, values)
        return self.stored

    def once(self, project: Callable[[], KeyValues]) -> KeyValues:
        """Cross-attention: the memory never changes, so only the first call projects it."""
        self.stored = self.stored or project()
        return self.stored
