"""Each kind of model as the one thing that decoding sees: a callable from (state, tokens) to (state, logits)."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxformer.errors import InputError
from jaxformer.nn.cache import Cache
from jaxformer.nn.models import EncoderDecoder, has_stock_call


class State(NamedTuple):
    """Every array in it has one row for each sequence, or is a scalar that they share.

    Attributes:
        cache: keys and values, unless each step is recomputed.
        window: the latest tokens and their mask, if any step is recomputed.
        source: an encoder's output and its mask.
    """

    cache: Cache | None
    window: tuple[Array, Array] | None
    source: tuple[Array, Array] | None


@dataclasses.dataclass(frozen=True)
class Stepper:
    """A GPT or an encoder-decoder with its weights, set up for `new_tokens` steps."""

    model: Any
    variables: Any
    new_tokens: int
    use_cache: bool

    def start(
        self, prompts: Int[Array, "batch length"], mask: Bool[Array, "batch length"]
    ) -> tuple[State, Float[Array, "batch vocab"]]:
        """Read the prompts, whose padding is on the left, and give the logits of the first new token."""
        source: Any = None
        if isinstance(self.model, EncoderDecoder):
            if not has_stock_call(self.model):
                name = type(self.model).__name__
                raise InputError(f"decoding calls encode, decode and logits, not {name}.__call__; override those.")
            source = self.model.apply(self.variables, prompts, mask, method="encode"), mask
            prompts, mask = jnp.full_like(prompts[:, :1], self.model.config.start_id), jnp.ones_like(mask[:, :1])
        limit = self.model.config.max_length
        needed = prompts.shape[1] + self.new_tokens - 1
        capacity = min(needed, limit)
        prompts, mask = prompts[:, -limit:], mask[:, -limit:]
        window = None
        if needed > limit or not self.use_cache:
            padding = (0, 0), (capacity - prompts.shape[1], 0)
            window = jnp.pad(prompts, padding), jnp.pad(mask, padding)
        cache = Cache.empty(prompts.shape[:1], capacity) if self.use_cache else None
        cache, logits = self.forward(prompts, mask, cache, source)
        return State(cache, window, source), logits

    def __call__(self, state: State, tokens: Int[Array, " batch"]) -> tuple[State, Float[Array, "batch vocab"]]:
        """Add one token to each row. Once the cache is full, the latest `max_length` tokens are recomputed."""
        new = tokens[:, None], jnp.ones((len(tokens), 1), bool)

        def cached(cache: Cache | None) -> tuple[Cache | None, Array]:
            return self.forward(*new, cache, state.source)

        if state.window is None:
            cache, logits = cached(state.cache)
            return state._replace(cache=cache), logits
        window = jax.tree.map(lambda old, last: jnp.concatenate([old[:, 1:], last], axis=1), state.window, new)

        def recomputed(cache: Cache | None) -> tuple[Cache | None, Array]:
            return cache, self.forward(window[0], window[1], None, state.source)[1]

        if state.cache is None:
            cache, logits = recomputed(None)
        else:
            has_slot = state.cache.index < state.cache.mask.shape[-1]
            cache, logits = jax.lax.cond(has_slot, cached, recomputed, state.cache)
        return State(cache, window, state.source), logits

    def forward(
        self, tokens: Array, mask: Array, cache: Cache | None, source: tuple[Array, Array] | None
    ) -> tuple[Cache | None, Array]:
        """The cache with `tokens` added, and the logits after the last of them."""
        options = {} if cache is None else {"cache": cache}

        def last_logits(model: Any) -> tuple[Cache | None, Array]:
            if source is not None:
                hidden, cache = model.decode(tokens, source[0], mask, source[1], **options)
            elif has_stock_call(model):
                hidden, cache = model.hidden_states(tokens, mask, **options)
            else:
                logits, cache = model(tokens, mask, **options) if options else (model(tokens, mask), None)
                return cache, logits[:, -1]
            return cache, model.logits(hidden[:, -1])

        return self.model.apply(self.variables, method=last_logits)
