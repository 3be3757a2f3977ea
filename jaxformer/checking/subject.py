"""A model under test: a small twin of it with lively weights, and the ways to call that."""

import collections
import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import flax.core.tracers
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.extend.core import Literal as Constant

from jaxformer.config import ModelConfig, derived
from jaxformer.nn.cache import Cache
from jaxformer.nn.layers import Layer
from jaxformer.nn.models import Classifier, Decoder, EncoderDecoder, Transformer, not_training
from jaxformer.ops.compute import Compute

Way = Literal["whole", "source", "cached"]  # in "source", the tokens are an encoder-decoder's source
Activations = dict[tuple[str, int], Any]  # in order, each under the layer that has made it and a count
OUTPUT = "the model's own code", 0
SMALL = 200_000  # parameters; a larger model gets a twin
_NO_DROPOUT: dict[str, Any] = {x.name: 0.0 for x in dataclasses.fields(ModelConfig) if x.name.endswith("dropout")}
MOST_TOKENS, USUAL_TOKENS = 2048, 64  # of a row; the second is for a module that does not say
PREFILL, OTHER_SIDE = 3, 2  # tokens; the second are of the side of an encoder-decoder that is not probed


class Call(NamedTuple):
    """One forward pass, and the `places` of its `row` that are looked at.

    Attributes:
        nudges: for each token, how much of a fixed vector is added to its embedding.
    """

    tokens: np.ndarray
    places: slice = slice(None)
    mask: np.ndarray | None = None
    segments: np.ndarray | None = None
    row: int = 0
    nudges: Any = None
    way: Way = "whole"
    train: bool = False


@dataclasses.dataclass(eq=False)
class Subject:
    """A module that computes plainly, with `length` tokens in a full row."""

    model: Any
    length: int
    params: Any = None
    _latest: dict[Any, Activations] = dataclasses.field(default_factory=dict)  # probes share one of their two calls

    @classmethod
    def of(cls, model: Any, length: int | None) -> "Subject":
        """`model` as it is, without parameters yet."""
        config = getattr(model, "config", None)
        length = min(length or getattr(config, "max_length", USUAL_TOKENS), MOST_TOKENS)
        if isinstance(model, Layer):
            config = model.config
            if isinstance(model, Transformer):
                config = dataclasses.replace(config, **_NO_DROPOUT)
                config = dataclasses.replace(
                    config, vocab_size=config.vocab_size or 64, num_classes=config.num_classes or 2
                )
            model = model.clone(config=config, compute=Compute(blockwise_attention=True))
        return cls(model, length)

    def twin(self) -> "Subject":
        """No deeper than its last new kind of block, and narrow if its parts allow that. Itself if it is small."""
        if not isinstance(self.model, Transformer):
            return self
        config = self.model.config
        for resize in _narrowed, functools.partial(dataclasses.replace, vocab_size=64, start_id=0):
            with contextlib.suppress(Exception):  # a researcher's part may fix its sizes
                if config.d_model <= 128 and self.size <= SMALL:
                    return self
                deep = Subject(self.model.clone(config=resize(config)), self.length)
                depth = max(*map(deep.blocks.index, deep.blocks), 1) + 1
                shallow = Subject(deep.model.clone(config=_cut(deep.model.config, depth)), self.length)
                return shallow if shallow.blocks == deep.blocks[:depth] else deep
        return self

    def _init(self) -> Any:
        call = Call(np.zeros((1, self.length), np.int32))
        return nn.meta.unbox(self.model.init(jax.random.key(0), method=lambda model: _forward(model, call))["params"])

    @functools.cached_property
    def _traced(self) -> tuple[Any, Any, Any]:
        """(the parameters' shapes, the forward pass's jaxpr, its result's shape)"""
        shapes = jax.eval_shape(self._init) if self.params is None else self.params
        return shapes, *self._jaxpr(shapes, train=False)

    def _jaxpr(self, shapes: Any, train: bool) -> tuple[Any, Any]:
        call = Call(np.zeros((1, self.length), np.int32), train=train)
        return jax.make_jaxpr(functools.partial(self._apply, call=call), return_shape=True)(shapes)

    def _apply(self, params: Any, call: Call, cache: Cache | None = None) -> Any:
        keys = {"dropout": jax.random.key(0)} if call.train else {}
        return self.model.apply({"params": params}, rngs=keys, method=lambda model: _forward(model, call, cache))

    @functools.cached_property
    def trains_otherwise(self) -> bool:
        """Whether `train=True` changes what it computes, apart from the config's dropout."""
        with contextlib.suppress(Exception):  # it may not take that
            return _described(self._jaxpr(self.params, train=True)[0]) != _described(self._traced[1])
        return False

    @property
    def size(self) -> int:
        """The number of its parameters."""
        return sum(x.size for x in jax.tree.leaves(self._traced[0]))

    @property
    def vocab_size(self) -> int:
        """Of a module that does not say, as many as it has logits."""
        return (
            getattr(getattr(self.model, "config", None), "vocab_size", None)
            or jax.tree.leaves(self._traced[2])[0].shape[-1]
        )

    @functools.cached_property
    def rounds_coarsely(self) -> bool:
        """Whether some part computes in 16 bits of its own accord."""
        return bool(re.search(r"\bb?f16\[", str(self._traced[1])))

    @functools.cached_property
    def blocks(self) -> list[str]:
        """What each layer computes, as a text that is equal for layers that are alike."""
        return [text for number, text in sorted(_described(self._traced[1]).items()) if number >= 0]

    def enlivened(self, given: Any = None) -> "Subject":
        """With no parameter at zero, where it would hide a path. Without `given` ones, gates are opened too."""
        rng = np.random.default_rng(0)

        def lively(name: str, x: Any) -> Any:
            if isinstance(x, jax.ShapeDtypeStruct):
                spread = 1 if name == "embedding" else math.prod(x.shape[:-1]) ** -0.5
                return rng.normal(0, spread, x.shape).astype(np.float32)
            if not jnp.issubdtype(x.dtype, jnp.floating) or (given is not None and x.any()):
                return x
            if not (largest := float(abs(x).max())):
                return rng.normal(0, 0.3, x.shape).astype(np.float32)
            # Its sign stays, and so does a decay's range. A tiny scale grows, and a shut gate opens.
            size = np.clip(largest, 0.3, 3) if largest < 100 else largest
            return np.asarray(x * (size / largest) * rng.uniform(0.3, 1, x.shape), np.float32)

        def all_but_matrices() -> Any:  # which are drawn here, since their initialisers are slow to compile
            params = flatten_dict(self._init()).items()
            return {path: x for path, x in params if x.ndim < 2 or path[-1] not in ("kernel", "embedding")}

        if given is None:
            params = flatten_dict(self._traced[0]) | jax.jit(all_but_matrices)()
        else:
            params = flatten_dict(nn.meta.unbox(given))
        params = unflatten_dict({path: jnp.asarray(lively(path[-1], x)) for path, x in params.items()})
        return Subject(self.model, self.length, params)

    def as_initialised(self) -> "Subject":
        """For a model that cannot bear other weights than its own first ones."""
        return self.enlivened(jax.jit(self._init)())

    def seen(self, call: Call, by_layer: bool = False) -> Activations:
        """The output at the call's places; and `by_layer`, all that the layers have for each token too."""
        inputs = (
            tuple(None if x is None else x.tobytes() for x in _arrays(call)),
            call.tokens.shape,
            call.way,
            call.train,
            by_layer,
        )
        if inputs not in self._latest:
            self._latest = dict(list(self._latest.items())[-1:])
        found = self._latest.pop(inputs, None) or self._program(
            self.params, *_arrays(call), way=call.way, by_layer=by_layer, train=call.train
        )
        self._latest[inputs] = found
        return {key: _at(call, np.asarray(x)) for key, x in found.items()}

    def slopes(self, call: Call, scale: float) -> np.ndarray:
        """The gradient of a fixed mixture of the output at the call's places, with respect to each token's nudge."""
        shape = self._program(self.params, *_arrays(call), way=call.way, by_layer=False, train=call.train)[OUTPUT].shape
        looked_at = _at(call, weights := np.zeros(shape, np.float32))
        looked_at[:] = scale * np.random.default_rng(0).normal(size=looked_at.shape)
        return np.asarray(self._gradient(self.params, *_arrays(call), weights, way=call.way, train=call.train)) / scale

    @functools.cached_property
    def _program(self) -> Any:
        return jax.jit(self._activations, static_argnames=("way", "by_layer", "train"))

    @functools.cached_property
    def _gradient(self) -> Any:
        def mixture(*arrays: Any, **options: Any) -> Any:
            return jnp.vdot(self._activations(*arrays[:-1], by_layer=False, **options)[OUTPUT], arrays[-1])

        return jax.jit(jax.grad(mixture, argnums=4), static_argnames=("way", "train"))

    def _activations(
        self,
        params: Any,
        tokens: Any,
        mask: Any,
        segments: Any,
        nudges: Any,
        *,
        way: Way,
        by_layer: bool,
        train: bool = False,
    ) -> Activations:
        def run(call: Call, cache: Cache | None = None) -> tuple[Activations, Cache | None]:
            with _watching(call) as found:
                output = self._apply(params, call, cache)
            output, cache = (jax.tree.leaves(output)[0], None) if cache is None else output
            if output.shape == call.tokens.shape and not isinstance(self.model, Classifier):  # a number for each token
                output = output[..., None]
            return collections.OrderedDict([*(found.items() if by_layer else ()), (OUTPUT, output)]), cache

        if way != "cached":
            return run(Call(tokens, mask=mask, segments=segments, nudges=nudges, way=way, train=train))[0]

        def step(cache: Any, token: Any) -> tuple[Any, Activations]:
            return run(Call(token[:, None], mask=np.ones((1, 1), bool), way=way), cache)[::-1]

        prompt = Call(tokens[:, :PREFILL], mask=mask[:, :PREFILL], way=way)
        first, cache = run(prompt, Cache.empty((1,), tokens.shape[1]))
        later = jax.lax.scan(step, cache, tokens[:, PREFILL:].T)[1]
        joined = (
            (key, [x[:, -PREFILL:], later[key][:, :, -1].swapaxes(0, 1)]) for key, x in first.items() if key in later
        )
        return collections.OrderedDict((key, jnp.concatenate(parts, axis=1)) for key, parts in joined)


def _arrays(call: Call) -> tuple[Any, ...]:
    nudges = np.zeros(call.tokens.shape) if call.nudges is None else call.nudges
    return call.tokens, call.mask, call.segments, nudges.astype(np.float32)


def _at(call: Call, x: np.ndarray) -> np.ndarray:
    """A pooled output counts whole, as does a target's for its source. A soft prompt stands before the tokens."""
    width = call.tokens.shape[1]
    return x[call.row, -width:][call.places] if x.ndim > 2 and x.shape[1] >= width else x[call.row]


def _forward(model: Any, call: Call, cache: Cache | None = None) -> Any:
    """As the tasks call each kind of model, and with a cache as decoding does."""
    tokens, mask = jnp.asarray(call.tokens), [] if call.mask is None else [jnp.asarray(call.mask)]
    options: dict[str, Any] = {
        name: x for name, x in {"segments": call.segments, "cache": cache}.items() if x is not None
    }
    other = jnp.tile(jnp.arange(OTHER_SIDE), (len(tokens), 1))
    options |= {"train": True} if call.train else not_training(model)
    if isinstance(model, EncoderDecoder):
        if cache is not None:
            hidden, cache = model.decode(tokens, model.encode(other), *mask, cache=cache)
            return jnp.stack([model.logits(x) for x in hidden.swapaxes(0, 1)], axis=1), cache
        return model(
            *((tokens, other) if call.way == "source" else (other, tokens, *[None] * len(mask))), *mask, **options
        )
    if isinstance(model, Decoder):
        return model(tokens, jnp.sin(other[..., None] + jnp.arange(model.config.d_model)), *mask, **options)
    if isinstance(model, Classifier) and model.config.siamese and not model.is_initializing():
        return model.hidden_states(tokens, *mask)[0]
    return model(tokens, *mask, **options)


@contextlib.contextmanager
def _watching(call: Call) -> Iterator[Activations]:
    """Yields what goes into and out of each module for each token. The first, the embedding, gets the nudges."""
    found: Activations = {}
    callers: list[tuple[str, ...]] = [()]
    trace, (rows, width), nudges = flax.core.tracers.current_trace(), call.tokens.shape, call.nudges

    def note(path: tuple[str, ...], x: Any) -> bool:
        if not (isinstance(x, jax.Array) and x.ndim > 2 and jnp.issubdtype(x.dtype, jnp.floating)):
            return False
        is_of_tokens = x.shape[0] == rows and (x.shape[1] == width or x.shape[1] > max(width, OTHER_SIDE))
        if not is_of_tokens or flax.core.tracers.current_trace() != trace:  # what nn.scan traces cannot leave it
            return False
        layer = "/".join(path) or OUTPUT[0]
        found[layer, 1 + sum(name == layer for name, _ in found)] = x
        return True

    def watch(method: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], context: Any) -> Any:
        nonlocal nudges
        if context.method_name != "__call__":
            return method(*arguments, **keywords)
        note(callers[-1], arguments[0] if arguments else None)
        callers.append(context.module.path)
        y = method(*arguments, **keywords)
        callers.pop()
        if note(context.module.path, y[0] if isinstance(y, tuple) else y) and nudges is not None:
            if isinstance(y, jax.Array) and y.shape[:-1] == (rows, width):
                y = y + (nudges[..., None] * jnp.cos(jnp.arange(y.shape[-1]))).astype(y.dtype)
                found.popitem()  # it is meant to differ
            nudges = None
        return y

    with nn.intercept_methods(watch):
        yield found


def _described(program: Any) -> dict[int, str]:
    """The operations of a jaxpr with their constants, under the number of their block, or -1."""
    blocks, values = collections.defaultdict(list), dict(zip(program.jaxpr.constvars, program.consts, strict=True))
    for step in program.eqns:
        number = re.search(r"\bblock_(\d+)", str(step.source_info.name_stack))
        inputs = (x.val if isinstance(x, Constant) else values.get(x) for x in step.invars)
        constants = [hash(np.asarray(x).tobytes()) for x in inputs if x is not None]
        blocks[int(number[1]) if number else -1].append((step.primitive, step.params, constants))
    return {number: re.sub(r"0x\w+|block_\d+", "", str(steps)) for number, steps in blocks.items()}


def _narrowed(config: ModelConfig) -> ModelConfig:
    """With two heads for each key if there were several, and all else but the sizes the same."""
    heads = min(config.num_heads, 2)
    sizes: dict[str, Any] = {"d_model": 16 * heads, "num_heads": heads, "d_ff": 64, "vocab_size": 64}
    sizes |= {name: 16 for name in ("head_dim", "value_dim") if getattr(config, name)}
    sizes |= {"num_kv_heads": config.num_kv_heads and (1 if config.kv_heads < config.num_heads else heads)}
    if config.num_experts:
        count = min(config.num_experts or 1, 8)
        sizes |= {"num_experts": count, "experts_per_token": min(derived.active_experts(config), max(count // 2, 1))}
    return dataclasses.replace(config, start_id=min(config.start_id, 63), **sizes)


def _cut(config: ModelConfig, depth: int) -> ModelConfig:
    decoder = config.num_decoder_layers and min(config.num_decoder_layers, depth)
    return dataclasses.replace(config, num_layers=min(config.num_layers, depth), num_decoder_layers=decoder)
