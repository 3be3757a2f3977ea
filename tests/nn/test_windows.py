"""Sliding-window attention: which keys it sees, on each path, and what that costs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxformer as jf
from jaxformer.ops import Compute, Mask, attend
from jaxformer.training import flops
from tests.support import assert_close, random_tokens, random_variables, small


@pytest.mark.parametrize(
    ("kind", "fields", "windowed"),
    [
        (jf.GPT, {"global_every": 2}, [0, 2]),
        (jf.Encoder, {"global_every": 2, "global_first": True}, [1]),
        (jf.GPT, {"window_from": 1}, [1, 2]),
    ],
)
def test_a_query_sees_the_keys_within_the_window_unless_its_layer_is_global(kind, fields, windowed):
    model, tokens = kind(small(num_layers=3, window=3, **fields)), random_tokens(8)
    found = jax.jit(lambda v: jf.capture(model, v, tokens, names="*/weights")[1])(random_variables(model, tokens))
    for layer, weights in enumerate(found.values()):
        expected = [
            [
                (key <= query or kind is jf.Encoder) and (abs(query - key) < 3 or layer not in windowed)
                for key in range(8)
            ]
            for query in range(8)
        ]
        assert (weights[0] > 0).tolist() == expected


@pytest.mark.parametrize(("causal", "window", "offset"), [(True, 1, 0), (True, 19, 0), (False, 6, 0), (True, 5, 5)])
def test_blocks_that_slide_equal_the_plain_path(monkeypatch, causal, window, offset):
    monkeypatch.setattr(attend, "CPU_BLOCK", 4)
    rng, length = np.random.default_rng(0), 61
    shapes = (2, 4, length, 3), *[(2, 2, length + offset, 3)] * 2, (4, length, length + offset)
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    mask = Mask(causal, jnp.asarray(rng.random((2, length + offset)) < 0.8), None, offset, window)
    options = {"scale": 0.5, "score_mod": lambda scores, queries, keys: scores + jnp.sin(queries - 2 * keys)}
    options["positions"] = jnp.arange(length), jnp.arange(length + offset)

    @functools.partial(jax.jit, static_argnums=0)
    def run(compute):
        def function(queries, keys, values, bias):
            return attend.attention(jf.nn.attention, queries, keys, values, mask, compute, bias=bias, **options)

        result, pull_back = jax.vjp(function, *inputs)
        return result, pull_back(inputs[0])

    fast = Compute(blockwise_attention=True)
    assert attend._slides(length + offset, length, mask, fast)
    assert_close(run(fast), run(Compute()), 1e-4)


@pytest.mark.parametrize("kind", [jf.GPT, jf.Encoder])
def test_the_work_for_each_token_does_not_grow_with_the_length(kind):
    model = kind(small(window=100, positions="rotary"), Compute(blockwise_attention=True))
    variables = random_variables(model, random_tokens(1))
    gradient = jax.grad(lambda variables, tokens: model.apply(variables, tokens).sum())
    assert flops.count(gradient, variables, random_tokens(8192)) == 8 * flops.count(
        gradient, variables, random_tokens(1024)
    )


@pytest.mark.parametrize("positions", ["rotary", "relative"])
def test_the_kv_cache_keeps_only_the_window_and_gives_the_same_logits(positions):
    model = jf.GPT(small(window=3, global_every=2, positions=positions, window_position_base=7.0))
    tokens, mask = random_tokens(2, 12), np.arange(12) >= [[0], [3]]
    variables, cache, parts, apply = (
        random_variables(model, tokens),
        jf.nn.Cache.empty((2,), 12),
        [],
        jax.jit(model.apply),
    )
    for part in slice(0, 5), slice(5, 6), slice(6, 11), slice(11, 12):
        logits, cache = apply(variables, tokens[:, part], mask[:, part], cache=cache)
        parts.append(logits)
    assert_close(np.concatenate(parts, axis=1)[mask], apply(variables, tokens, mask)[mask])
    assert [keys.shape[-2] for keys, _ in cache.layers.values()] == [3, 12]


def test_scanned_layers_keep_their_own_windows():
    model, tokens = jf.GPT(small(num_layers=4, window=2, global_every=3, first_norm=False)), random_tokens(9)
    variables, scanned = random_variables(model, tokens), model.clone(compute=Compute(scan_layers=True))
    assert_close(jax.jit(scanned.apply)(variables, tokens), jax.jit(model.apply)(variables, tokens))
