"""How long `jf.check` takes, and the trainer's part of it, for a researcher's block in models of three sizes."""

import time

import flax.linen as nn
import jax

import jaxformer as jf
from jaxformer.checking import require_sound


class Convolving(jf.nn.Block):
    @nn.compact
    def __call__(self, x: jax.Array, context: jf.nn.Context) -> jax.Array:
        return super().__call__(x + nn.Conv(x.shape[-1], (3,), padding="CAUSAL")(x), context)


for name in "gpt_small", "gpt2_124m", "llama_1b":
    model, start = jf.GPT(jf.load_config(name).model, block=Convolving), time.perf_counter()
    require_sound(model, None, in_training=True)
    middle = time.perf_counter()
    jf.check(model)
    print(f"{name}: the trainer's check {middle - start:.1f} s, jf.check {time.perf_counter() - middle:.1f} s")
