"""ALiBi (Press et al., 2022): no position vectors, but each head's scores fall with the distance to the key.

python examples/alibi.py [--config.train.steps=400 ...]    Run it again, and it resumes.
"""

import dataclasses
import sys

import jax
import jax.numpy as jnp

import jaxformer as jf


@dataclasses.dataclass(frozen=True, kw_only=True)
class AlibiConfig(jf.ModelConfig):
    gentlest_slope: float = 2**-8  # saved with the run, and changed by --config.model.gentlest_slope=


class Alibi(jf.nn.Attention):
    def attend(self, queries: jax.Array, keys: jax.Array, values: jax.Array, context: jf.nn.Context) -> jax.Array:
        heads = self.config.num_heads
        slopes = self.config.gentlest_slope ** (jnp.arange(1, heads + 1) / heads)

        def with_penalty(scores: jax.Array, query_positions: jax.Array, key_positions: jax.Array) -> jax.Array:
            return scores - slopes[:, None, None] * jnp.abs(query_positions - key_positions)

        return super().attend(queries, keys, values, context, score_mod=with_penalty)


config = jf.Config(
    model=AlibiConfig(d_model=64, num_heads=4, num_layers=2, max_length=64, positions="none"),
    data=jf.DataConfig(path="python_stdlib", tokenizer="byte"),
    train=jf.TrainConfig(steps=300, log_every=100, eval_tokens=16_384, sample_tokens=0),
    optimizer=jf.OptimizerConfig(learning_rate=5e-3),
)
config = jf.with_flags(config, sys.argv[1:])
model = jf.GPT(config.model, attention=Alibi)
result = jf.train(config, "runs/alibi", model=model)

model, variables, tokenizer = jf.load("runs/alibi", model=model)
prompt = tokenizer.encode("def ")
new_ids = jf.generate(model, variables, prompt, max_new_tokens=40, key=jax.random.key(0), temperature=0.7)
print(tokenizer.decode(prompt + new_ids.tolist()))
