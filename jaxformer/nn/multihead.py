"""Scaled dot-product attention, as a function and as a multi-head layer."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxformer.nn import kernels, taps
from jaxformer.nn.cache import KeyValues, LayerCache
from jaxformer.nn.functions import dropout, softmax, widen
from jaxformer.nn.layers import Layer, Norm
from jaxformer.nn.positions import causal_mask, rotary, rotary_speeds
from jaxformer.ops.compute import Precision, matmul

QUERY_BLOCK = 128  # on a CPU, where a block should stay near the cache; accelerators take four times as many


def attention(
    queries: Float[Array, "*batch queries key_size"],
    keys: Float[Array, "*batch keys key_size"],
    values: Float[Array, "*batch keys value_size"],
    mask: Bool[Array, "*#batch #queries keys"] | None = None,
    *,
    scale: float | None = None,
    bias: Float[Array, "*#batch #queries keys"] | None = None,
    dropout: Callable[[Array], Array] | None = None,
    precision: Precision = "float32",
    return_weights: bool = False,
) -> Array | tuple[Array, Array]:
    """softmax(QKᵀ / √d)V (Vaswani et al., 2017, equation 1). Heads, if any, are the last batch axis.

    `mask` is True where a query may see a key; a query that sees none gives zeros. `scale` replaces 1 / √d, `bias` is
    added to the scores, and `dropout` is applied to the weights. With `return_weights`: (result, weights).
    """
    scale = queries.shape[-1] ** -0.5 if scale is None else scale
    scores = matmul(widen(queries) * scale, widen(keys), precision, transpose_b=True)
    scores = taps.tap("scores", scores if bias is None else scores + bias)
    weights = taps.tap("weights", softmax(scores, mask=mask))
    result = matmul(dropout(weights) if dropout else weights, widen(values), precision)
    return (result, weights) if return_weights else result


@dataclasses.dataclass(frozen=True)
class Context:
    """All that an attention layer is told besides its input.

    Attributes:
        mask: True where a query may see a key. It is complete: causality and padding are in it.
        causal: a hint that the mask hides all that lies above its diagonal, so that half can be skipped.
        positions: each query's position, counted in real tokens.
        memory: where keys and values come from in cross-attention.
        cache: earlier tokens' keys and values, while decoding.
        train: whether dropout is on.
        bias: to add to the scores, from relative positions.
        made_of: a mask, and the rules that gave it. Fast paths follow the rules while `mask` is that very array.
    """

    mask: Bool[Array, "*#batch 1 #queries keys"] | None = None
    causal: bool = False
    positions: Int[Array, "*#batch queries"] | None = None
    memory: Float[Array, "*batch keys d_model"] | None = None
    cache: LayerCache | None = None
    train: bool = False
    bias: Float[Array, "*#batch heads queries keys"] | None = None
    made_of: tuple[Array | None, kernels.Rules] | None = None

    @property
    def rules(self) -> kernels.Rules | None:
        """What `mask` amounts to, if that is only causality and padding."""
        return self.made_of[1] if self.made_of and self.made_of[0] is self.mask else None


class Attention(Layer):
    """Multi-head self- or cross-attention. Override `attend` to change the rule and keep projections and caching."""

    @nn.compact
    def __call__(
        self, x: Float[Array, "*batch length d_model"], context: Context = Context()
    ) -> Float[Array, "*batch length d_model"]:
        config, cache, memory = self.config, context.cache, context.memory

        def project(name: str, inputs: Array, heads: int, size: int) -> Array:
            y = self.dense(name, inputs, heads * size, config.attention_bias)
            y = y.reshape(*y.shape[:-1], heads, size)
            if name != "value" and config.qk_norm:
                y = Norm(config, kind="rmsnorm", name=f"{name}_norm")(y)
            if name != "value" and "rotary" in config.positions and memory is None:
                positions = jnp.arange(x.shape[-2]) if context.positions is None else context.positions
                y = rotary(y, positions[..., None], config.position_base, rotary_speeds(config))
            return y.swapaxes(-2, -3)

        def keys_and_values() -> KeyValues:
            source = x if memory is None else memory
            keys = taps.tap("keys", project("key", source, config.kv_heads, config.key_size))
            return keys, taps.tap("values", project("value", source, config.kv_heads, config.value_size))

        queries = taps.tap("queries", project("query", x, config.num_heads, config.key_size))
        if cache is None:
            pair = keys_and_values()
        else:
            pair = cache.extend(*keys_and_values()) if memory is None else cache.once(keys_and_values)
        keys, values = (jnp.repeat(y, config.num_heads // config.kv_heads, axis=-3) for y in pair)
        heads = taps.tap("heads", self.attend(queries, keys, values, context))
        joined = heads.swapaxes(-2, -3).reshape(*x.shape[:-1], -1)
        return self.dense("output", joined, config.d_model, config.attention_bias, "attention_output")

    def attend(
        self,
        queries: Float[Array, "*batch heads queries key_size"],
        keys: Float[Array, "*batch heads keys key_size"],
        values: Float[Array, "*batch heads keys value_size"],
        context: Context,
    ) -> Float[Array, "*batch heads queries value_size"]:
        """Each head's result. This is the one place that picks the attention kernel."""
        compute, rules, length = self.compute, context.rules, queries.shape[-2]
        scale = self.config.attention_scale or queries.shape[-1] ** -0.5
        rate = self.config.dropout_at("attention") if context.train else 0.0
        key = self.make_rng("dropout") if rate else None

        def plain(queries: Array, keys: Array, values: Array, mask: Any, bias: Any, key: Any) -> Any:
            drop = (lambda weights: dropout(weights, rate, key)) if rate else None
            options = {"scale": scale, "bias": bias, "dropout": drop, "precision": compute.precision}
            return attention(queries, keys, values, mask, **options)

        def of_block(start: Array, queries: Array, keys: Array, values: Array, mask: Any, bias: Any) -> Array:
            if rules and rules.causal:
                earlier = causal_mask(queries.shape[-2], keys.shape[-2], start)
                mask = earlier if mask is None else mask & earlier
            return plain(queries, keys, values, mask, bias, key if key is None else jax.random.fold_in(key, start))

        if not taps.listening():
            kernel = compute.attention_kernel if compute.precision == "bfloat16" else None
            if kernel and rules and not rate and context.bias is None and kernels.fits(kernel, queries, keys, values):
                return kernels.fused(kernel, queries, keys, values, rules, scale)
            block = QUERY_BLOCK * (1 if jax.default_backend() == "cpu" else 4)
            if compute.blockwise_attention and length > block * (1 if context.causal else kernels.BANDS):
                mask = context.mask
                if rules:  # so that no mask of queries by keys is ever built
                    mask = None if rules.real_keys is None else rules.real_keys[..., None, None, :]
                inputs = queries, keys, values, mask, context.bias
                return kernels.blockwise(of_block, *inputs, causal=context.causal, block=block)
        return plain(queries, keys, values, context.mask, context.bias, key)
