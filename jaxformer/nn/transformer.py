"""What all models share, a token embedding before a stack and a head after it; and GPT, which is no more than that.

Each model takes any number of leading batch axes. A mask is True at real tokens; what lies under the padding is never
read. `embeddings=` stands in for the rows of the token table that ids would pick.
"""

import dataclasses
import math
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxformer import ops
from jaxformer.config import derived
from jaxformer.errors import InputError
from jaxformer.nn.cache import Cache
from jaxformer.nn.functions import ACTIVATIONS, pool
from jaxformer.nn.inputs import checked_inputs
from jaxformer.nn.layers import Dense, Embedding, Head
from jaxformer.nn.stack import Composite, Hidden, Stack

Tokens = Int[Array, "*batch length"] | None
Padding = Bool[Array, "*batch length"] | None
Logits = Float[Array, "*batch length vocab"]


class Transform(Composite):
    """BERT's step between the stack and the logits: a dense layer, the activation and a norm."""

    @nn.compact
    def __call__(self, x: Hidden) -> Hidden:
        x = ACTIVATIONS[self.config.activation](self.dense("dense", x, self.config.d_model, self.config.transform_bias))
        return ops.widen(self.norm(self.config, self.compute, name="norm")(x))


class Transformer(Composite):
    """The way from ids through a stack, and from hidden states to logits."""

    # What `jf.load` and `jf.train` pass on to `jf.evaluate` and `jf.export`: the labels, and how the data was read.
    provenance: Any = dataclasses.field(default=None, kw_only=True, compare=False, repr=False)

    def setup(self) -> None:
        config = self.config
        if config.vocab_size is None:
            raise InputError("model.vocab_size is not set; give ModelConfig the size of your tokenizer's vocabulary.")
        self.tokens = Embedding(config, config.vocab_size)
        self.types = Embedding(config, config.num_token_types or 1)
        self.head = Head(config)
        self.transform = Transform(config, self.compute, norm=self.norm)

    def _stack(self, depth: int, causal: bool) -> Stack:
        return Stack(self.config, self.compute, depth=depth, causal=causal, **self.custom_parts())

    def _run(self, stack: Stack, tokens: Tokens, mask: Padding, **options: Any) -> tuple[Hidden, Cache | None]:
        config, table = self.config, self.tokens.table
        tokens, embeddings, token_types, options = checked_inputs(config, table, stack.causal, tokens, mask, **options)
        x = self.tokens(tokens) if embeddings is None else embeddings
        if config.scale_embeddings:
            x = x * math.sqrt(derived.base_width(config))
        if config.num_token_types:
            x = x + self.types(token_types)
        return stack(x, **options)

    def head_terms(self, hidden: Array) -> tuple[Array, Float[Array, "d_model vocab"], Float[Array, " vocab"] | None]:
        """(x, kernel, bias), where the logits are x @ kernel + bias."""
        config = self.config
        hidden = self.transform(hidden) if config.head_transform else hidden
        hidden = hidden / math.sqrt(derived.base_width(config)) if config.scale_logits else hidden
        if config.tie_embeddings and derived.width_ratio(config) != 1:  # a head of its own would be that much smaller
            hidden = hidden / derived.width_ratio(config)
        return hidden, *self.head(self.tokens.table)

    def logits(self, hidden: Float[Array, "*batch d_model"]) -> Float[Array, "*batch vocab"]:
        """A score for each entry of the vocabulary."""
        return ops.head_logits(*self.head_terms(hidden), self.config.tie_embeddings, self.compute)


class SingleStack(Transformer):
    """A model of one stack.

    It takes `embeddings`, `attention_mask`, `positions`, `segments`, `token_types`, `train` and `cache`. `segments`
    packs examples into a row: each run of equal numbers has its own positions, and sees no other.
    """

    causal: ClassVar[bool] = False

    def setup(self) -> None:
        super().setup()
        self.stack = self._stack(self.config.num_layers, self.causal)
        self.pooler = Dense(self.config, self.compute, self.config.d_model, True, "inner")

    def hidden_states(self, tokens: Tokens = None, mask: Padding = None, **options: Any) -> tuple[Hidden, Cache | None]:
        """The stack's output, and the extended cache if one was given."""
        hidden, cache = self._run(self.stack, tokens, mask, **options)
        if self.config.pooler and self.is_initializing():
            self.pooler(hidden)  # so that a model that does not pool still carries a pretrained pooler along
        return hidden, cache

    def pool(self, tokens: Tokens = None, mask: Padding = None, **options: Any) -> Float[Array, "*batch d_model"]:
        """One vector for a sequence, by the config's `pooling`; then BERT's pooler if it has one."""
        if options.get("segments") is not None:
            raise InputError("pooling gives one vector for a row, so a row cannot hold several segments.")
        pooled = pool(self.hidden_states(tokens, mask, **options)[0], mask, self.config.pooling)
        if not self.config.pooler:
            return pooled
        activation = jnp.tanh if self.config.pooler_activation == "tanh" else nn.relu
        return self.drop(activation(ops.widen(self.pooler(pooled))), "classifier", options.get("train", False))


class GPT(SingleStack):
    """A causal language model: logits of each next token. Given `cache=`, it returns (logits, cache)."""

    causal: ClassVar[bool] = True

    def __call__(self, tokens: Tokens = None, mask: Padding = None, **options: Any) -> Logits | tuple[Logits, Cache]:
        hidden, cache = self.hidden_states(tokens, mask, **options)
        return self.logits(hidden) if cache is None else (self.logits(hidden), cache)
