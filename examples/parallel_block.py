"""Attention and the feed-forward side by side on one norm, as in GPT-J and PaLM: x + attention(h) + feed_forward(h).

python examples/parallel_block.py [--config.train.steps=400 ...]    Run it again, and it resumes.
"""

import functools
import sys

import flax.linen as nn
import jax

import jaxformer as jf


class ParallelBlock(jf.nn.Block):
    @nn.compact
    def __call__(self, x: jax.Array, context: jf.nn.Context) -> jax.Array:
        # The parts are the model's, so this block combines with a custom attention, feed-forward or norm.
        h = self.norm(self.config, self.compute, name="norm")(x)
        attended = self.attention(self.config, self.compute, name="attention")(h, context)
        transformed = self.feed_forward(self.config, self.compute, name="feed_forward")(h, context.train)
        return x + self.drop(attended + transformed, "residual", context.train)


config = jf.Config(
    model=jf.ModelConfig(d_model=64, num_heads=4, num_layers=2, max_length=64, positions="rotary"),
    data=jf.DataConfig(path="python_stdlib", tokenizer="byte"),
    train=jf.TrainConfig(steps=300, log_every=100, eval_tokens=16_384, sample_tokens=0),
    optimizer=jf.OptimizerConfig(learning_rate=5e-3),
)
parallel_gpt = functools.partial(jf.GPT, block=ParallelBlock)
result = jf.train(jf.with_flags(config, sys.argv[1:]), "runs/parallel_block", model=parallel_gpt)

model, variables, tokenizer = jf.load("runs/parallel_block", model=parallel_gpt)
prompt = tokenizer.encode("def ")
new_ids = jf.generate(model, variables, prompt, max_new_tokens=40, key=jax.random.key(0), temperature=0.7)
print(tokenizer.decode(prompt + new_ids.tolist()))
