"""The one block, and the stack of them that every model is made of."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxformer.errors import InputError
from jaxformer.nn import taps
from jaxformer.nn.cache import Cache, LayerCache
from jaxformer.nn.kernels import Rules
from jaxformer.nn.layers import Embedding, FeedForward, Layer, Norm
from jaxformer.nn.multihead import Attention, Context
from jaxformer.nn.positions import causal_mask, padding_mask, relative_buckets, sinusoidal_positions, token_positions
from jaxformer.ops.compute import pinned


class CacheUnused(InputError):
    """A custom attention layer was given a cache and ignored it."""


class Composite(Layer):
    """A module whose sublayers can be replaced. Each is built as `part(config, compute, name=...)`."""

    attention: Callable[..., nn.Module] = Attention
    feed_forward: Callable[..., nn.Module] = FeedForward


class Block(Composite):
    """Self-attention, cross-attention if there is a memory, and a feed-forward, each on a residual branch."""

    @nn.compact
    def __call__(
        self, x: Float[Array, "*batch length d_model"], context: Context = Context(), cross: Context | None = None
    ) -> Float[Array, "*batch length d_model"]:
        def residual(x: Array, name: str, part: Callable[..., nn.Module], argument: Context | bool) -> Array:
            sublayer, norm = part(self.config, self.compute, name=name), Norm(self.config, name=f"{name}_norm")
            pre_norm = self.config.norm_position == "pre"
            with taps.scope(name):
                branch = taps.tap("output", sublayer(norm(x) if pre_norm else x, argument))
            x = pinned(x + self.drop(branch, "residual", context.train))
            return x if pre_norm else norm(x)

        x = residual(taps.tap("input", x), "attention", self.attention, context)
        if cross is not None:
            x = residual(x, "cross_attention", self.attention, cross)
        return taps.tap("output", residual(x, "feed_forward", self.feed_forward, context.train))


class Stack(Composite):
    """Positions, `depth` blocks and the final norm. One path serves training, prefill and cached decoding."""

    depth: int | None = None
    causal: bool = False

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "*batch length d_model"],
        mask: Bool[Array, "*batch length"] | None = None,
        *,
        attention_mask: Bool[Array, "*#batch length keys"] | None = None,
        memory: Float[Array, "*batch keys d_model"] | None = None,
        memory_mask: Bool[Array, "*batch keys"] | None = None,
        cache: Cache | None = None,
        train: bool = False,
    ) -> tuple[Float[Array, "*batch length d_model"], Cache | None]:
        config, length = self.config, x.shape[-2]
        start: int | Array = 0
        if cache is not None:
            start = cache.index
            new = jnp.ones(x.shape[:-1], bool) if mask is None else mask
            mask = jax.lax.dynamic_update_slice_in_dim(cache.mask, new, start, axis=-1)
        key_positions = jnp.arange(length) if mask is None else token_positions(mask)
        positions, keys = jax.lax.dynamic_slice_in_dim(key_positions, start, length, axis=-1), key_positions.shape[-1]
        visible = _visible(mask, attention_mask, causal_mask(length, keys, start) if self.causal else None)
        bias = self._relative_bias(positions, key_positions) if config.positions == "relative" else None
        made_of = (visible, Rules(self.causal, mask)) if attention_mask is None and cache is None else None
        own = Context(visible, self.causal and cache is None, positions, train=train, bias=bias, made_of=made_of)
        contexts = {"attention": own}
        if memory is not None:
            if memory_mask is not None:
                memory = jnp.where(memory_mask[..., None], memory, 0)  # a weight of zero would not silence a NaN
            made_of = _visible(memory_mask), Rules(False, memory_mask)
            contexts["cross_attention"] = Context(made_of[0], False, positions, memory, train=train, made_of=made_of)

        x = x + self._position_vectors(positions)
        x = Norm(config, name="embedding_norm")(x) if config.embedding_norm else x
        x = self.drop(taps.tap("embedding", x), "embedding", train)
        x, stored = self._blocks(x, contexts, cache)
        if config.final_norm:
            x = taps.tap("final_norm", Norm(config, name="final_norm")(x))
        return x, None if cache is None else Cache(jnp.asarray(mask), cache.index + length, stored)

    def _blocks(self, x: Array, contexts: dict[str, Context], cache: Cache | None) -> tuple[Array, dict[str, Any]]:
        """`x` after all blocks, and what their attention layers have put in the cache."""
        config, names = self.config, [f"block_{layer}" for layer in range(self.depth or self.config.num_layers)]
        new_block = functools.partial(Block, config, self.compute, self.attention, self.feed_forward)

        def through(block: Block, x: Array) -> Array:
            return block(x, *contexts.values())

        # Activations, caches and new parameters belong to one layer each, and could not leave these transformations.
        if cache is None and not taps.listening() and not self.is_initializing():
            if self.compute.scan_layers and not config.share_layers:
                return self._scan(functools.partial(new_block(parent=None).apply, method=through), x, names), {}
            through = nn.remat(through) if self.compute.remat else through
        views: dict[str, LayerCache] = {}
        for name in names:
            if name == names[0] or not config.share_layers:
                block = new_block(name=name)
            if cache is not None:
                for kind, context in contexts.items():
                    view = LayerCache(cache.layers.get(f"{name}/{kind}"), cache.index, cache.mask.shape[-1])
                    views[f"{name}/{kind}"], contexts[kind] = view, dataclasses.replace(context, cache=view)
            with taps.scope(name), _using(contexts["attention"].cache, name):
                x = through(block, x)
        return x, {name: view.stored for name, view in views.items() if view.stored is not None}

    def _scan(self, apply: Callable[..., Any], x: Array, names: list[str]) -> Array:
        """One loop for each run of layers with like parameters: all of them, unless LoRA adapts only some."""
        if (self.attention, self.feed_forward) != (Attention, FeedForward):
            raise InputError("scan_layers cannot tell a custom layer which block it is in; turn it off.")

        def layer(x: Array, own: tuple[Any, dict[str, Array]]) -> tuple[Array, None]:
            return apply({"params": own[0]}, x, rngs=own[1]), None

        body: Any = jax.checkpoint(layer, prevent_cse=False) if self.compute.remat else layer
        for _, alike in itertools.groupby((self.get_variable("params", name) for name in names), jax.tree.structure):
            layers = list(alike)
            keys = (
                {"dropout": jax.random.split(self.make_rng("dropout"), len(layers))} if self.has_rng("dropout") else {}
            )
            x, _ = jax.lax.scan(body, x, (jax.tree.map(lambda *each: jnp.stack(each), *layers), keys))
        return x

    def _position_vectors(self, positions: Int[Array, "*batch length"]) -> Array | float:
        config = self.config
        if config.positions == "learned":
            return Embedding(config, config.max_length, "positions", name="positions")(positions)
        if "sinusoidal" in config.positions:
            return sinusoidal_positions(positions, config.d_model, config.position_base)
        return 0.0

    def _relative_bias(self, queries: Array, keys: Array) -> Float[Array, "*batch heads queries keys"]:
        config, offsets = self.config, keys[..., None, :] - queries[..., :, None]
        buckets = relative_buckets(offsets, config.relative_buckets, config.relative_max_distance, self.causal)
        table = Embedding(config, config.relative_buckets, "positions", config.num_heads, name="positions")
        return jnp.moveaxis(table(buckets), -1, -3)


def _visible(real_keys: Array | None, *patterns: Array | None) -> Array | None:
    """The keys that are real and that every pattern allows, with an axis for the heads."""
    visible = None if real_keys is None else padding_mask(real_keys)
    for pattern in patterns:
        if pattern is not None:
            visible = pattern if visible is None else visible & pattern
    return None if visible is None else visible[..., None, :, :]


@contextlib.contextmanager
def _using(cache: LayerCache | None, name: str) -> Iterator[None]:
    """A layer that ignores its cache either forgets earlier tokens, or fails on a mask that covers them."""
    failure = None
    try:
        yield
    except (TypeError, ValueError) as error:
        if cache is None or cache.stored is not None:
            raise
        failure = error
    if cache is not None and cache.stored is None:
        raise CacheUnused(
            f"the attention of {name} did not call context.cache.extend; make it do so, or generate with cache=False."
        ) from failure
