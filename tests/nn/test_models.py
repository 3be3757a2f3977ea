import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxformer as jf
from jaxformer.ops import attend
from tests.nn import reference
from tests.support import assert_close, assert_same_bits, random_tokens, random_variables, small

SWITCHES = [
    {},
    {"positions": "sinusoidal", "norm_position": "post", "activation": "relu", "final_norm": False, "norm_bias": False},
    {
        "positions": "rotary",
        "norm": "rmsnorm",
        "activation": "swiglu",
        "num_heads": 4,
        "num_kv_heads": 2,
        "qk_norm": True,
    },
    {"positions": "none", "activation": "gelu", "tie_embeddings": False, "head_bias": True, "norm_epsilon": 0.1},
    {"positions": "sinusoidal+rotary", "activation": "relu_squared", "norm_gain": False, "attention_bias": False},
    {"feed_forward_bias": False, "scale_embeddings": True, "head_dim": 6, "value_dim": 3, "d_ff": 5, "head_bias": True},
    {"positions": "rotary", "position_base": 50.0, "num_kv_heads": 1},
]
KINDS = [jf.GPT, jf.Encoder, jf.Decoder, jf.EncoderDecoder, jf.MaskedLM, jf.Classifier]


@pytest.mark.parametrize("switches", SWITCHES)
def test_gpt_equals_numpy(switches):
    model, tokens = jf.GPT(small(**switches)), random_tokens(9)
    variables = random_variables(model, tokens)
    expected = reference.any_gpt(model.config, reference.float64(variables), tokens)
    assert_close(jax.jit(model.apply)(variables, tokens), expected)


def as_function(kind, **switches):
    """Any kind of model as (function of (variables, tokens, mask), variables). A second input comes from the first."""
    model = kind(small(num_classes=3, num_layers=1, **switches))

    def arguments(tokens, mask):
        if kind is jf.Decoder:
            return tokens, jnp.where(mask[..., None], jnp.sin(tokens[..., None] * jnp.arange(8.0)), jnp.nan), mask, mask
        return (tokens, tokens, mask, mask) if kind is jf.EncoderDecoder else (tokens, mask)

    variables = random_variables(model, *arguments(random_tokens(5), np.ones(5, bool)))
    return lambda variables, *inputs: model.apply(variables, *arguments(*inputs)), variables


@pytest.mark.parametrize("kind", KINDS)
def test_batch_axes_and_vmap_agree(kind):
    apply, variables = as_function(kind)
    tokens, mask = random_tokens(2, 3, 6), random_tokens(2, 3, 6, vocab=4) > 0
    single = functools.partial(apply, variables)
    assert_close(jax.jit(jax.vmap(jax.vmap(single)))(tokens, mask), jax.jit(single)(tokens, mask))


@pytest.mark.parametrize(
    ("kind", "switches"),
    [
        *((kind, {}) for kind in KINDS),
        (jf.GPT, {"positions": "sinusoidal+rotary"}),
        (jf.Classifier, {"pooling": "first"}),
    ],
)
def test_padding_changes_nothing_and_gives_no_nan(kind, switches):
    apply, variables = as_function(kind, **switches)
    real = random_tokens(4)
    mask = np.array([[1, 1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1, 1], [0, 1, 0, 1, 1, 0, 1], [0] * 7], bool)
    tokens = np.tile(np.array([-100, 10**6], np.int32), 14).reshape(4, 7)
    tokens[mask] = np.tile(real, 3)

    def total(variables):
        output = apply(variables, tokens, mask)
        return jnp.sum(output**2), output

    gradients, padded = jax.jit(jax.grad(total, has_aux=True))(variables)
    alone = jax.jit(apply)(variables, real, np.ones(4, bool))
    for row in range(3):
        assert_close(padded[row] if kind is jf.Classifier else padded[row][mask[row]], alone)
    assert all(np.isfinite(x).all() for x in [padded, *jax.tree.leaves(gradients)])


@pytest.mark.parametrize(("kind", "sees"), [(jf.GPT, np.tri(6)), (jf.Encoder, np.ones((6, 6)))])
def test_future_tokens_get_no_gradient_in_a_gpt_only(kind, sees):
    model, tokens = kind(small()), random_tokens(6)
    variables = random_variables(model, tokens)

    def output(shift):
        return jf.patch(model, variables, tokens, edits={"embedding": lambda x: x + shift})[:, 0]

    jacobian = jax.jit(jax.jacrev(output))(jnp.zeros((6, 8)))
    np.testing.assert_array_equal(np.abs(jacobian).sum(-1) > 0, sees)


def test_an_encoder_without_positions_is_permutation_equivariant():
    model, tokens, order = jf.Encoder(small(positions="none")), np.arange(6), np.array([3, 0, 5, 1, 4, 2])
    apply = functools.partial(jax.jit(model.apply), random_variables(model, tokens))
    assert_close(apply(tokens[order]), apply(tokens)[order])


def test_token_types_add_their_embedding():
    model, tokens, types = jf.Encoder(small(num_token_types=2)), random_tokens(4), np.array([0, 0, 1, 1])
    variables = random_variables(model, tokens)
    p = variables["params"]
    found = jf.capture(model, variables, tokens, token_types=types, names=["embedding"])[1]["embedding"]
    assert_close(
        found,
        p["tokens"]["embedding"][tokens] + p["types"]["embedding"][types] + p["stack"]["positions"]["embedding"][:4],
    )


@pytest.mark.parametrize("site", ["embedding", "attention", "hidden", "residual"])
def test_each_dropout_acts_only_in_training_and_differs_between_rows(site):
    model, tokens = jf.GPT(small(num_layers=1, **{f"{site}_dropout": 0.5})), np.tile(random_tokens(8), (2, 1))
    variables = random_variables(model, tokens)
    train = jax.jit(lambda seed: model.apply(variables, tokens, train=True, rngs={"dropout": jax.random.key(seed)}))
    assert_same_bits(train(0), train(0))
    assert not np.allclose(train(0), train(1)) and not np.allclose(*train(0))
    assert_close(*jax.jit(model.apply)(variables, tokens))


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.03)])
@pytest.mark.optimised
def test_the_fast_paths_equal_the_plain_one(monkeypatch, precision, tolerance):
    monkeypatch.setattr(attend, "CPU_BLOCK", 16)
    config, tokens = small(d_model=32, max_length=40), random_tokens(3, 40)
    mask = np.arange(40) >= np.array([[0], [5], [20]])
    variables = random_variables(jf.GPT(config), tokens, scale=0.2)

    def with_gradients(compute):
        def loss(variables):
            return jf.nn.cross_entropy(jf.GPT(config, compute).apply(variables, tokens, mask), tokens).mean(where=mask)

        return np.hstack([np.ravel(x) for x in jax.tree.leaves(jax.jit(jax.value_and_grad(loss))(variables)[::-1])])

    fast, plain = with_gradients(jf.nn.Compute(precision, blockwise_attention=True)), with_gradients(jf.nn.Compute())
    assert fast[-1] == pytest.approx(plain[-1], rel=tolerance)
    assert np.linalg.norm(fast[:-1] - plain[:-1]) < tolerance * np.linalg.norm(plain[:-1])


def test_the_plain_path_has_forward_and_second_derivatives():
    model, tokens = jf.GPT(small(num_layers=1)), random_tokens(5)
    variables, direction = random_variables(model, tokens), random_variables(model, tokens, seed=1)
    gradient = jax.jit(jax.grad(lambda v: jf.nn.cross_entropy(model.apply(v, tokens), tokens).mean()))
    _, curvature = jax.jvp(gradient, (variables,), (direction,))
    ahead, behind = (gradient(jax.tree.map(lambda v, d, h=h: v + h * d, variables, direction)) for h in (1e-3, -1e-3))
    assert_close(curvature, jax.tree.map(lambda a, b: (a - b) / 2e-3, ahead, behind), 2e-3)


@pytest.mark.parametrize("switches", [*SWITCHES[:3], {"share_layers": True}])
def test_cached_logits_equal_uncached(switches):
    model, tokens = jf.GPT(small(**switches)), random_tokens(2, 9)
    mask = np.arange(9) >= np.array([[0], [2]])
    variables, apply = random_variables(model, tokens), jax.jit(model.apply)
    cache, pieces = jf.nn.Cache.empty((2,), 10), []
    for start in 0, 3, 6:
        logits, cache = apply(variables, tokens[:, start : start + 3], mask[:, start : start + 3], cache=cache)
        pieces.append(logits)
    assert_close(np.concatenate(pieces, axis=1)[mask], apply(variables, tokens, mask)[mask])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"tokens": np.zeros(13, int)}, "13 tokens are more than model.max_length=12"),
        ({"tokens": np.zeros(3)}, "must be integers"),
        ({"tokens": np.array([1, 11])}, "tokens holds 11"),
        ({"tokens": np.array([1, -1])}, "tokens holds -1"),
        ({"tokens": np.array([1, 2**32 + 1])}, "tokens holds 4294967297"),
        ({"mask": np.ones(3, int)}, "boolean"),
        ({"mask": np.ones((1, 3), bool)}, r"shape \(1, 3\)"),
        ({"attention_mask": np.ones((3, 4), bool)}, "attention_mask has shape"),
        ({"token_types": np.zeros(3, int)}, "num_token_types"),
        ({"cache": jf.nn.Cache.empty((), 2)}, "room for 2"),
    ],
)
def test_wrong_inputs_are_refused(inputs, message):
    model, tokens = jf.GPT(small()), random_tokens(3)
    with pytest.raises(jf.InputError, match=message):
        model.apply(random_variables(model, tokens), **{"tokens": tokens} | inputs)


def test_under_jit_a_wrong_id_gives_nan_not_a_number():
    model = jf.GPT(small(num_layers=1))
    variables = random_variables(model, random_tokens(2))
    assert np.isnan(jax.jit(model.apply)(variables, np.array([[1, 11], [1, -1]]))[:, 1]).all()
