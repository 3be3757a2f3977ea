"""Do the cheap ideas of the nanoGPT speedruns help a small model? A sweep whose arms are switches and a hook.

python examples/speedrun_ideas.py [--config.train.steps=200 ...]    Run it again, and it resumes.
"""

import sys

import jax
import jax.numpy as jnp

import jaxformer as jf

jax.config.update("jax_cpu_enable_async_dispatch", False)  # so that a CPU trains a run on each core


class CappedGPT(jf.GPT):
    """Logits that cannot pass 15, as in Gemma 2 at 30."""

    def logits(self, hidden: jax.Array) -> jax.Array:
        return 15 * jnp.tanh(super().logits(hidden) / 15)


arms = {
    "stock": {},
    "value residual": {"model.value_residual": True},
    "embedding shortcut": {"model.embedding_shortcut": True},
    "logit soft cap": {"model": CappedGPT},
    "momentum warm-up": {"optimizer.momentum_warmup": 300},
}
config = jf.with_flags(jf.load_config("shakespeare_char"), ["--config.train.sample_tokens=0", *sys.argv[1:]])
result = jf.sweep(config, "runs/speedrun_ideas", arms, seeds=5)
