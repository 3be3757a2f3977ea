"""The models besides GPT, and the table of all of them."""

import dataclasses
import inspect
from types import EllipsisType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxformer.errors import InputError
from jaxformer.nn import taps
from jaxformer.nn.cache import Cache
from jaxformer.nn.functions import pool, unit
from jaxformer.nn.layers import Dense
from jaxformer.nn.positions import token_positions
from jaxformer.nn.stack import Hidden
from jaxformer.nn.transformer import GPT, Logits, Padding, SingleStack, Tokens, Transformer
from jaxformer.ops import widen


class Encoder(SingleStack):
    """Hidden states in which every token has seen every other."""

    def __call__(self, tokens: Tokens = None, mask: Padding = None, **options: Any) -> Hidden:
        return self.hidden_states(tokens, mask, **options)[0]


class CausalEncoder(Encoder):
    """A GPT without its head, as embedding models that were made from one are published."""

    causal: ClassVar[bool] = True


class MaskedLM(SingleStack):
    """An encoder with logits of the token at each position (Devlin et al., 2019)."""

    def __call__(self, tokens: Tokens = None, mask: Padding = None, **options: Any) -> Logits:
        return self.logits(self.hidden_states(tokens, mask, **options)[0])


class Labeller(SingleStack):
    """An encoder with a head over classes."""

    def setup(self) -> None:
        super().setup()
        if self.config.num_classes is None:
            raise InputError(f"model.num_classes is not set; a {type(self).__name__} needs it.")
        exactly = dataclasses.replace(self.compute, precision="float32")  # bfloat16 would leave a score three digits
        self.classifier = Dense(self.config, exactly, self.config.num_classes, True, "head")

    def class_logits(
        self, hidden: Float[Array, "*batch d_model"], train: bool = False
    ) -> Float[Array, "*batch classes"]:
        """A score for each class. With `train`, dropout comes just before the last layer."""
        hidden = self.transform(hidden) if self.config.classifier_transform else hidden
        return self.classifier(widen(self.drop(hidden, "classifier", train)))


class Classifier(Labeller):
    """Logits of classes for each whole sequence. With one class, that is a score.

    A `siamese` one takes pairs, as `[..., 2, length]`, and reads their vectors' cosine (Reimers and Gurevych, 2019).
    """

    def __call__(self, tokens: Tokens = None, mask: Padding = None, **options: Any) -> Float[Array, "*batch classes"]:
        if not self.config.siamese:
            drops = options.get("train", False) and self.config.classifier_transform  # a pooler has its own dropout
            return self.class_logits(self.pool(tokens, mask, **options), drops)
        vectors = unit(pool(self.hidden_states(tokens, mask, **options)[0], mask, self.config.pooling))
        if vectors.shape[-2:-1] != (2,) and not self.is_initializing():
            raise InputError("with model.siamese, a Classifier takes pairs of texts, as [..., 2, length].")
        return self.classifier(vectors.prod(axis=-2).sum(axis=-1, keepdims=True))


class TokenClassifier(Labeller):
    """Logits of classes for each token."""

    def __call__(self, tokens: Tokens = None, mask: Padding = None, **options: Any) -> Array:
        hidden, _ = self.hidden_states(tokens, mask, **options)
        return self.class_logits(hidden, options.get("train", False))


class EncoderDecoderClassifier(Classifier):
    """Encoder and decoder both read the text, and the decoder's states are pooled (Lewis et al., 2020, section 3.1)."""

    def setup(self) -> None:
        super().setup()
        self.encoder = self._stack(self.config.num_layers, causal=False)
        self.decoder = self._stack(self.config.decoder_layers, causal=True)

    def hidden_states(self, tokens: Tokens = None, mask: Padding = None, **options: Any) -> tuple[Hidden, None]:
        """The decoder's output, for the tokens shifted right behind the start token."""
        if tokens is None:
            raise InputError("an EncoderDecoderClassifier needs token ids, which its decoder reads too.")
        if options.get("positions") is not None:
            raise InputError("an EncoderDecoderClassifier counts its own positions; leave positions= out.")
        with taps.scope("encoder"):
            memory, _ = self._run(self.encoder, tokens, mask, **options)
        places = jnp.arange(memory.shape[-2]) if mask is None else token_positions(jnp.asarray(mask))
        shifted = jnp.where(places == 0, self.config.start_id, jnp.roll(jnp.asarray(tokens), 1, axis=-1))
        with taps.scope("decoder"):
            train = options.get("train", False)
            return self._run(self.decoder, shifted, mask, memory=memory, memory_mask=mask, train=train)[0], None


class Decoder(Transformer):
    """Causal hidden states that also attend to `memory`. Given `cache=`, it returns (hidden states, cache)."""

    def setup(self) -> None:
        super().setup()
        self.stack = self._stack(self.config.decoder_layers, causal=True)

    def __call__(
        self,
        tokens: Tokens = None,
        memory: Array | EllipsisType | None = ...,
        mask: Padding = None,
        memory_mask: Padding = None,
        **options: Any,
    ) -> Hidden | tuple[Hidden, Cache]:
        if memory is ...:
            raise InputError("a Decoder needs memory=, such as an encoder's output; None runs it without any.")
        hidden, cache = self._run(self.stack, tokens, mask, memory=memory, memory_mask=memory_mask, **options)
        return hidden if cache is None else (hidden, cache)


class EncoderDecoder(Transformer):
    """Logits of each next target token, given the source (Vaswani et al., 2017). Both sides share one vocabulary.

    Its options are `train`, and `embeddings` in place of the source.
    """

    def setup(self) -> None:
        super().setup()
        self.encoder = self._stack(self.config.num_layers, causal=False)
        self.decoder = self._stack(self.config.decoder_layers, causal=True)

    def encode(
        self, source: Tokens = None, source_mask: Padding = None, *, train: bool = False, **options: Any
    ) -> Hidden:
        """The memory that the decoder attends to."""
        with taps.scope("encoder"):
            return self._run(self.encoder, source, source_mask, train=train, **options)[0]

    def decode(
        self, target: Tokens, memory: Hidden, target_mask: Padding = None, source_mask: Padding = None, **options: Any
    ) -> tuple[Hidden, Cache | None]:
        """The decoder's output, and the extended cache if one was given."""
        with taps.scope("decoder"):
            return self._run(self.decoder, target, target_mask, memory=memory, memory_mask=source_mask, **options)

    def hidden_states(
        self,
        source: Tokens = None,
        target: Tokens = None,
        source_mask: Padding = None,
        target_mask: Padding = None,
        *,
        train: bool = False,
        **options: Any,
    ) -> tuple[Hidden, Cache | None]:
        """Encode, then decode."""
        if target is None:
            raise InputError("an EncoderDecoder needs target=, the decoder's input; embeddings= replaces the source.")
        memory = self.encode(source, source_mask, train=train, **options)
        return self.decode(target, memory, target_mask, source_mask, train=train)

    def __call__(
        self,
        source: Tokens = None,
        target: Tokens = None,
        source_mask: Padding = None,
        target_mask: Padding = None,
        *,
        train: bool = False,
        **options: Any,
    ) -> Logits:
        return self.logits(self.hidden_states(source, target, source_mask, target_mask, train=train, **options)[0])


_KINDS = GPT, Encoder, CausalEncoder, Decoder, EncoderDecoder, MaskedLM
MODELS = {model.__name__: model for model in (*_KINDS, Classifier, TokenClassifier, EncoderDecoderClassifier)}


def parameter_shapes(model: Transformer) -> Any:
    """The model's parameters as `jax.ShapeDtypeStruct`s. Nothing is allocated."""
    tokens = np.zeros((1, 1), np.int32)
    inputs: list[np.ndarray] = [tokens]
    if isinstance(model, EncoderDecoder):
        inputs.append(tokens)
    elif isinstance(model, Decoder):
        inputs.append(np.zeros((1, 1, model.config.d_model), np.float32))
    return jax.eval_shape(lambda: model.init(jax.random.key(0), *inputs))["params"]


def has_stock_call(model: Any) -> bool:
    """Whether calling `model` is `logits(hidden_states(...))`, so that a fast path may take the two apart."""
    return type(model).__call__ in (GPT.__call__, MaskedLM.__call__, EncoderDecoder.__call__)


def has_stock_head(model: Any) -> bool:
    """Whether its logits are also no more than `head_terms` says."""
    return has_stock_call(model) and type(model).logits is Transformer.logits


def not_training(model: Any) -> dict[str, bool]:
    """The keyword for a researcher's own `__call__` that names `train`, and so may need it."""
    return {"train": False} if "train" in inspect.signature(model.__call__).parameters else {}
