"""Parts that a researcher might bring."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxformer as jf
from tests.support import random_tokens, random_variables, small

TOKENS = random_tokens(8, 7)


class Memorising(jf.Task):
    """One fixed batch, whose rows count unequally."""

    def train_batch(self, step):
        return {"tokens": TOKENS, "weights": np.arange(6) <= np.arange(8)[:, None]}

    def valid_batches(self):
        yield self.train_batch(0)

    def loss(self, model, batch, train):
        each = jf.nn.cross_entropy(model(batch["tokens"][:, :-1], train=train), batch["tokens"][:, 1:])
        return {"loss": jnp.sum(each * batch["weights"]), "weight": batch["weights"].sum()}


def memorising_config(model=None, steps=1, train=(), **optimizer):
    return jf.Config(
        model=model or small(num_layers=1),
        train=jf.TrainConfig(steps=steps, batch_size=8, precision="float32", log_every=1, **dict(train)),
        optimizer=jf.OptimizerConfig(**{"learning_rate": 0.1, "weight_decay": 0.0, "warmup": 0.0} | optimizer),
    )


class Experts(jf.nn.Layer):
    """Three stacked experts. The kernel's and the bias's roles are guessed, and `mix` would be guessed wrong."""

    @nn.compact
    def __call__(self, x, train):
        size = self.config.d_model
        kernel = self.param("kernel", nn.initializers.normal(0.1), (3, size, 2 * size))
        bias = self.param("bias", nn.initializers.ones, (3, 2 * size))
        mix = self.param("mix", nn.initializers.ones, (3, 2 * size), role="vector")
        if train:
            self.sow("losses", "shrink", jnp.mean(self.param("idle", nn.initializers.ones, (4,)) ** 2))
        elif self.is_initializing():
            self.param("idle", nn.initializers.ones, (4,))
        hidden = nn.gelu(jnp.einsum("...d,edf->...ef", x, kernel) + bias) * mix
        return self.dense("output", hidden.mean(-2), size, False)


class ScoresCapped(jf.nn.Attention):
    def attend(self, queries, keys, values, context):
        return super().attend(queries, keys, values, context, lambda scores, *_: 2 * jnp.tanh(scores / 2))


class Distilling(jf.LanguageModeling):
    """Logs the teacher's loss, and learns its logits."""

    def __init__(self, seed=0):
        self.seed = seed

    def frozen_models(self):
        teacher = jf.GPT(dataclasses.replace(self.config.model, num_layers=1, d_ff=48))
        return {"teacher": (teacher, random_variables(teacher, TOKENS, seed=self.seed, scale=0.2))}

    def loss(self, model, batch, train, teacher):
        logits, wanted, weights = model(batch["inputs"], train=train), teacher(batch["inputs"]), batch["weights"]
        gap = jnp.sum(jax.nn.softmax(wanted) * (jax.nn.log_softmax(wanted) - jax.nn.log_softmax(logits)), axis=-1)
        teachers = jf.nn.cross_entropy(wanted, batch["targets"])
        return {"loss": jnp.sum(weights * gap), "weight": weights.sum(), "teacher": jnp.sum(weights * teachers)}
