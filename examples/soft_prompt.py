"""Prompt tuning (Lester et al., 2021): a frozen GPT, with a few learned vectors in front of each text.

python examples/soft_prompt.py [--config.data.path=FILE ...]    Run it again, and it resumes.
"""

import sys
import sysconfig
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn.initializers import normal

import jaxformer as jf

VECTORS = 8


class Prompted(jf.GPT):
    def setup(self) -> None:
        super().setup()
        self.prompt = self.param("prompt", normal(0.02), (VECTORS, self.config.d_model), role="embedding")

    def hidden_states(self, tokens: Any, mask: Any = None, cache: Any = None, **options: Any) -> Any:
        if cache is not None and cache.layers:  # a later step of decoding: the KV cache holds the prompt
            return super().hidden_states(tokens, mask, cache=cache, **options)
        batch = tokens.shape[:-1]
        x = jnp.concatenate([jnp.broadcast_to(self.prompt, (*batch, *self.prompt.shape)), self.tokens(tokens)], axis=-2)
        if mask is not None:
            mask = jnp.concatenate([jnp.ones((*batch, VECTORS), bool), mask], axis=-1)
        if cache is not None:
            cache = jf.nn.Cache.empty(batch, VECTORS + cache.mask.shape[-1])
        hidden, cache = super().hidden_states(None, mask, embeddings=x, cache=cache, **options)
        return hidden[..., VECTORS:, :], cache


# A small model to freeze, which has read Python. RoPE leaves the prompt free to go past its max_length.
base = jf.Config(
    model=jf.ModelConfig(d_model=64, num_heads=4, num_layers=2, max_length=64, positions="rotary"),
    data=jf.DataConfig(path="python_stdlib", tokenizer="byte"),
    train=jf.TrainConfig(steps=200, log_every=100, eval_tokens=16_384, sample_tokens=0),
    optimizer=jf.OptimizerConfig(learning_rate=5e-3),
)
jf.train(base, "runs/soft_prompt_base")

# Only the prompt learns, on the prose of Python's manual. Step 0 in the log shows where it starts.
config = jf.Config(
    init_from="runs/soft_prompt_base",
    data=jf.DataConfig(path=sysconfig.get_path("stdlib") + "/pydoc_data/topics.py"),
    train=jf.TrainConfig(steps=100, freeze="tokens,stack", log_every=50, eval_tokens=16_384, sample_tokens=0),
    optimizer=jf.OptimizerConfig(learning_rate=0.03, weight_decay=0.0),
)
result = jf.train(jf.with_flags(config, sys.argv[1:]), "runs/soft_prompt", model=Prompted)

model, variables, tokenizer = jf.load("runs/soft_prompt", model=Prompted)
prompt = tokenizer.encode("The ")
new_ids = jf.generate(model, variables, prompt, max_new_tokens=40, key=jax.random.key(0), temperature=0.7)
print(tokenizer.decode(prompt + new_ids.tolist()))
