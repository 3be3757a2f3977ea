"""The models: a token embedding, one or two stacks, and a head.

Each takes any number of leading batch axes. A mask is True at real tokens; the ids under the padding are never read.
"""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxformer.errors import InputError
from jaxformer.nn import taps
from jaxformer.nn.cache import Cache
from jaxformer.nn.inputs import check_length, checked_ids, checked_mask, checked_pattern
from jaxformer.nn.layers import Dense, Embedding, Head, Transform
from jaxformer.nn.stack import Composite, Stack
from jaxformer.ops.compute import matmul

Tokens = Int[Array, "*batch length"]
Mask = Bool[Array, "*batch length"] | None
Hidden = Float[Array, "*batch length d_model"]
Logits = Float[Array, "*batch length vocab"]


class Transformer(Composite):
    """What all models share: the way from ids through a stack, and from hidden states to logits."""

    def setup(self) -> None:
        config = self.config
        if config.vocab_size is None:
            raise InputError("model.vocab_size is not set; give ModelConfig the size of your tokenizer's vocabulary.")
        self.tokens = Embedding(config, config.vocab_size)
        self.types = Embedding(config, config.num_token_types or 1)
        self.head, self.transform = Head(config), Transform(config, self.compute)

    def _stack(self, depth: int, causal: bool) -> Stack:
        return Stack(self.config, self.compute, self.attention, self.feed_forward, depth, causal)

    def _run(
        self,
        stack: Stack,
        tokens: Tokens,
        mask: Mask,
        *,
        token_types: Tokens | None = None,
        attention_mask: Array | None = None,
        memory: Array | None = None,
        memory_mask: Array | None = None,
        cache: Cache | None = None,
        train: bool = False,
    ) -> tuple[Hidden, Cache | None]:
        config = self.config
        mask = checked_mask(mask, np.shape(tokens))
        tokens = checked_ids(tokens, mask, self.tokens.size)
        length = tokens.shape[-1]
        check_length(config, length, mask, cache)
        if cache is not None and not stack.causal:
            raise InputError("only a causal model can use a cache: in an encoder, later tokens change earlier ones.")
        attention_mask = checked_pattern(attention_mask, (*tokens.shape, cache.mask.shape[-1] if cache else length))
        if memory is not None:
            memory_mask = checked_mask(memory_mask, memory.shape[:-1], "memory_mask")

        x = self.tokens(tokens) * (math.sqrt(config.d_model) if config.scale_embeddings else 1)
        if config.num_token_types:
            token_types = jnp.zeros_like(tokens) if token_types is None else token_types
            x = x + self.types(checked_ids(token_types, mask, config.num_token_types, "token_types"))
        elif token_types is not None:
            raise InputError("token_types were given, but the model has none; set model.num_token_types.")
        return stack(
            x, mask, attention_mask=attention_mask, memory=memory, memory_mask=memory_mask, cache=cache, train=train
        )

    def head_terms(self, hidden: Array) -> tuple[Array, Float[Array, "d_model vocab"], Float[Array, " vocab"] | None]:
        """(x, kernel, bias), where the logits are x @ kernel + bias."""
        hidden = self.transform(hidden) if self.config.head_transform else hidden
        hidden = hidden / math.sqrt(self.config.d_model) if self.config.scale_logits else hidden
        return hidden, *self.head(self.tokens.table)

    def logits(self, hidden: Float[Array, "*batch d_model"]) -> Float[Array, "*batch vocab"]:
        """A score for each entry of the vocabulary."""
        hidden, kernel, bias = self.head_terms(hidden)
        tied = self.config.tie_embeddings  # the table is then read as it lies in memory
        logits = matmul(hidden, kernel.T if tied else kernel, self.compute.precision, transpose_b=tied)
        return logits if bias is None else logits + bias


class SingleStack(Transformer):
    """A model of one stack. Its options are `attention_mask`, `token_types`, `train` and, if causal, `cache`."""

    causal: ClassVar[bool] = False

    def setup(self) -> None:
        super().setup()
        self.stack = self._stack(self.config.num_layers, self.causal)
        self.pooler = Dense(self.config, self.compute, self.config.d_model, True, "inner")

    def hidden_states(self, tokens: Tokens, mask: Mask = None, **options: Any) -> tuple[Hidden, Cache | None]:
        """The stack's output, and the extended cache if one was given."""
        hidden, cache = self._run(self.stack, tokens, mask, **options)
        if self.config.pooler and self.is_initializing():
            self.pooler(hidden)  # so that a model that does not pool still carries a pretrained pooler along
        return hidden, cache

    def pool(self, tokens: Tokens, mask: Mask = None, **options: Any) -> Float[Array, "*batch d_model"]:
        """One vector for a sequence: the mean of its real tokens or the first one, then BERT's pooler if it has one."""
        hidden, _ = self.hidden_states(tokens, mask, **options)
        chosen = jnp.ones(hidden.shape[:-1], bool) if mask is None else jnp.asarray(mask)
        if self.config.pooling == "first":
            chosen &= jnp.cumsum(chosen, axis=-1) == 1
        pooled = jnp.sum(hidden, axis=-2, where=chosen[..., None]) / jnp.maximum(chosen.sum(-1, keepdims=True), 1)
        if not self.config.pooler:
            return pooled
        return self.drop(jnp.tanh(self.pooler(pooled)), "residual", options.get("train", False))


class GPT(SingleStack):
    """A causal language model: logits of each next token. Given `cache=`, it returns (logits, cache)."""

    causal: ClassVar[bool] = True

    def __call__(self, tokens: Tokens, mask: Mask = None, **options: Any) -> Logits | tuple[Logits, Cache]:
        hidden, cache = self.hidden_states(tokens, mask, **options)
        return self.logits(hidden) if cache is None else (self.logits(hidden), cache)


class Encoder(SingleStack):
    """Hidden states in which every token has seen every other."""

    def __call__(self, tokens: Tokens, mask: Mask = None, **options: Any) -> Hidden:
        return self.hidden_states(tokens, mask, **options)[0]


class MaskedLM(SingleStack):
    """An encoder with logits of the token at each position (Devlin et al., 2019)."""

    def __call__(self, tokens: Tokens, mask: Mask = None, **options: Any) -> Logits:
        return self.logits(self.hidden_states(tokens, mask, **options)[0])


class Classifier(SingleStack):
    """An encoder with logits of classes, for each whole sequence."""

    def setup(self) -> None:
        super().setup()
        if self.config.num_classes is None:
            raise InputError("model.num_classes is not set; a Classifier needs it.")
        self.classifier = Dense(self.config, self.compute, self.config.num_classes, True, "head")

    def __call__(self, tokens: Tokens, mask: Mask = None, **options: Any) -> Float[Array, "*batch num_classes"]:
        return self.classifier(self.pool(tokens, mask, **options))


class Decoder(Transformer):
    """Causal hidden states that also attend to `memory`. Given `cache=`, it returns (hidden states, cache)."""

    def setup(self) -> None:
        super().setup()
        self.stack = self._stack(self.config.decoder_layers, causal=True)

    def __call__(
        self, tokens: Tokens, memory: Array, mask: Mask = None, memory_mask: Mask = None, **options: Any
    ) -> Hidden | tuple[Hidden, Cache]:
        hidden, cache = self._run(self.stack, tokens, mask, memory=memory, memory_mask=memory_mask, **options)
        return hidden if cache is None else (hidden, cache)


class EncoderDecoder(Transformer):
    """Logits of each next target token, given the source (Vaswani et al., 2017). Both sides share one vocabulary."""

    def setup(self) -> None:
        super().setup()
        self.encoder = self._stack(self.config.num_layers, causal=False)
        self.decoder = self._stack(self.config.decoder_layers, causal=True)

    def encode(self, source: Tokens, source_mask: Mask = None, *, train: bool = False) -> Hidden:
        """The memory that the decoder attends to."""
        with taps.scope("encoder"):
            return self._run(self.encoder, source, source_mask, train=train)[0]

    def decode(
        self, target: Tokens, memory: Hidden, target_mask: Mask = None, source_mask: Mask = None, **options: Any
    ) -> tuple[Hidden, Cache | None]:
        """The decoder's output, and the extended cache if one was given."""
        with taps.scope("decoder"):
            return self._run(self.decoder, target, target_mask, memory=memory, memory_mask=source_mask, **options)

    def hidden_states(
        self, source: Tokens, target: Tokens, source_mask: Mask = None, target_mask: Mask = None, *, train: bool = False
    ) -> tuple[Hidden, Cache | None]:
        """Encode, then decode."""
        return self.decode(target, self.encode(source, source_mask, train=train), target_mask, source_mask, train=train)

    def __call__(
        self, source: Tokens, target: Tokens, source_mask: Mask = None, target_mask: Mask = None, *, train: bool = False
    ) -> Logits:
        return self.logits(self.hidden_states(source, target, source_mask, target_mask, train=train)[0])


MODELS = {model.__name__: model for model in (GPT, Encoder, Decoder, EncoderDecoder, MaskedLM, Classifier)}


def parameter_shapes(model: Transformer) -> Any:
    """The model's parameters as `jax.ShapeDtypeStruct`s. Nothing is allocated."""
    tokens = np.zeros((1, 1), np.int32)
    second: dict[type, list] = {Decoder: [np.zeros((1, 1, model.config.d_model), np.float32)], EncoderDecoder: [tokens]}
    more = next((inputs for kind, inputs in second.items() if isinstance(model, kind)), [])
    return jax.eval_shape(lambda: model.init(jax.random.key(0), tokens, *more))["params"]


def has_stock_head(model: Any) -> bool:
    """Whether calling `model` is `logits(hidden_states(...))`, so that a fast path may take the two apart."""
    return type(model).__call__ in (GPT.__call__, MaskedLM.__call__, EncoderDecoder.__call__) and (
        type(model).logits is Transformer.logits
    )
