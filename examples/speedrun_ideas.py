"""Do the cheap ideas of the nanoGPT speedruns help a small model? A sweep whose arms bring their own parts.

python examples/speedrun_ideas.py [--config.train.steps=200 ...]    Run it again, and it resumes.
"""

import functools
import sys
import threading

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxformer as jf

jax.config.update("jax_cpu_enable_async_dispatch", False)  # so that a CPU trains a run on each core
first = threading.local()  # what the first layer hands to the others, which rules out train.remat


class ValueResidual(jf.nn.Attention):
    """Each later layer mixes its values with the first layer's (Zhou et al., 2024)."""

    def dense(self, name: str, *arguments: object) -> jax.Array:
        y = super().dense(name, *arguments)
        if name != "value":
            return y
        if jf.nn.layer_index(self) == 0:
            first.values = y
            return y
        share = self.param("value_share", nn.initializers.constant(0.5), (1,), role="vector")
        return (share * y + (1 - share) * first.values).astype(y.dtype)


class EmbeddingShortcut(jf.nn.Block):
    """Each block mixes its input with the embedding."""

    @nn.compact
    def __call__(self, x: jax.Array, context: jf.nn.Context) -> jax.Array:
        if context.layer == 0:
            first.embedding = x
        mix = self.param("shortcut", lambda _: jnp.array([1.0, 0.0]), role="vector")
        return super().__call__((mix[0] * x + mix[1] * first.embedding).astype(x.dtype), context)


class CappedGPT(jf.GPT):
    def logits(self, hidden: jax.Array) -> jax.Array:
        return 15 * jnp.tanh(super().logits(hidden) / 15)


arms = {
    "stock": {},
    "value residual": {"model": functools.partial(jf.GPT, attention=ValueResidual)},
    "embedding shortcut": {"model": functools.partial(jf.GPT, block=EmbeddingShortcut)},
    "logit soft cap": {"model": CappedGPT},
    "momentum warm-up": {"optimizer.momentum_warmup": 300},
}
config = jf.with_flags(jf.load_config("shakespeare_char"), ["--config.train.sample_tokens=0", *sys.argv[1:]])
result = jf.sweep(config, "runs/speedrun_ideas", arms, seeds=5)
