"""Layers with a bug each, and sound ones that look like them."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxformer as jf


def mixing(mix, layer=1):
    """A block that, as that layer, adds `mix(module, x, context)` from a module named mixer."""

    class Mixer(jf.nn.Layer):
        @nn.compact
        def __call__(self, x, context):
            return mix(self, x, context)

    class Mixing(jf.nn.Block):
        @nn.compact
        def __call__(self, x, context, *cross):
            if context.layer == layer:
                x = x + Mixer(self.config, self.compute, name="mixer")(x, context)
            return super().__call__(x, context, *cross)

    return Mixing


def previous(x):
    return jnp.concatenate([jnp.zeros_like(x[..., :1, :]), x[..., :-1, :]], axis=-2)


def following(x):
    return previous(x[..., ::-1, :])[..., ::-1, :]


def at(x, position):
    return (jnp.arange(x.shape[-2]) == position)[:, None]


def chosen_by_expert(_, x, context):
    scores = x[..., 0]
    return (scores >= jnp.median(scores, axis=-1, keepdims=True))[..., None] * x


def by_fft(_, x, context):
    length = x.shape[-2]
    spectrum = jnp.fft.rfft(x, 2 * length, axis=-2) * jnp.fft.rfft(0.7 ** jnp.arange(length), 2 * length)[:, None]
    return jnp.fft.irfft(spectrum, 2 * length, axis=-2)[..., :length, :]


def rescaled(_, x, context):
    weights = jnp.exp(x - x.max(axis=-2, keepdims=True))
    return (weights * x).cumsum(-2) / weights.cumsum(-2)


def careful(_, x, context):
    return jnp.where(context.document_starts[..., None], 0, previous(x * context.token_mask[..., None]))


def convolution(padding):
    return lambda _, x, context: nn.Conv(x.shape[-1], (3,), padding=padding, feature_group_count=x.shape[-1])(x)


class Unmasked(jf.nn.Attention):
    def attend(self, queries, keys, values, context):
        context = dataclasses.replace(context, mask=None) if context.layer == 1 else context
        return super().attend(queries, keys, values, context)


# Under the property that each breaks.
BUGS = {
    "causal": {
        "a convolution with the default padding": convolution("SAME"),
        "a faint leak": lambda _, x, context: 1e-6 * following(x),
        "one far position": lambda _, x, context: at(x, 36) * following(x),
        "a choice without a gradient": chosen_by_expert,
        "a projection that starts at zero": lambda _, x, context: nn.Dense(
            x.shape[-1], kernel_init=nn.initializers.zeros
        )(following(x)),
        "a gate that starts shut": lambda m, x, context: (
            jax.nn.sigmoid(m.param("gate", lambda _: -20.0 * jnp.ones(()))) * following(x)
        ),
        "only in training": lambda m, x, context: chosen_by_expert(m, x, context) if context.train else x,
        "in 16 bits": lambda _, x, context: 0.002 * nn.Dense(8, dtype=jnp.bfloat16)(following(x)),
        "behind a root": lambda m, x, context: (
            jnp.sqrt(m.param("kernel", nn.initializers.ones, (2, 8))[0]) * following(x)
        ),
        "a mean over the length": lambda _, x, context: x.mean(axis=-2, keepdims=True) + 0 * x,
    },
    "padding": {
        "a running sum": lambda _, x, context: x.cumsum(-2),
        "places for positions": lambda _, x, context: x * jnp.cos(jnp.arange(x.shape[-2]))[:, None],
        "faintly": lambda _, x, context: 1e-6 * previous(x),
    },
    "packing": {
        "only padding is masked": lambda _, x, context: previous(x * context.token_mask[..., None]),
        "no reset at a chunk's edge": lambda m, x, context: (
            careful(m, x, context) + at(x, 16) * context.document_starts[..., None] * previous(x)
        ),
    },
    "cache": {
        "a convolution that keeps nothing": convolution("CAUSAL"),
        "a shift": careful,
        "behind a tiny scale": lambda m, x, context: m.param("scale", lambda _: jnp.full(8, 1e-6)) * previous(x),
    },
    "batch": {
        "a mean over the rows": lambda _, x, context: x - x.mean(axis=0),
        "a faint neighbour": lambda _, x, context: 1e-6 * jnp.roll(x, 1, axis=0),
    },
}
