import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.test_util import check_grads

import jaxformer as jf
from jaxformer.ops import Compute, losses, matmul
from tests.support import assert_close, random_tokens


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def test_softmax_splits_ties_evenly_at_temperature_zero():
    x = np.array([[1.0, 3.0, 3.0, -np.inf], [2.0, 0.0, 1.0, 1.0]])
    for softmax in jf.nn.softmax, jax.jit(jf.nn.softmax):
        np.testing.assert_array_equal(softmax(x, temperature=0.0), [[0, 0.5, 0.5, 0], [1, 0, 0, 0]])


def test_softmax_of_bfloat16_and_of_huge_values_is_exact():
    assert_close(jf.nn.softmax(jnp.zeros(1000, jnp.bfloat16)), np.full(1000, 1e-3), 1e-9)
    assert_close(jf.nn.softmax(np.array([1e30, -1e30])), np.array([1.0, 0.0]))


def test_an_additive_mask_is_refused():
    with pytest.raises(jf.InputError, match="bias="):
        jf.nn.attention(normal(2, 4), normal(2, 4), normal(2, 4), np.array([0, -np.inf]))


def test_capturing_a_point_that_is_passed_twice_changes_nothing():
    class Twice(jf.nn.Layer):
        def __call__(self, x):
            return jf.nn.attention(x, x, x) - jf.nn.attention(-x, x, x)

    layer = Twice(jf.ModelConfig())
    assert_close(jf.capture(layer, {}, normal(2, 4), names=["*"])[0], layer.apply({}, normal(2, 4)))


def test_a_query_that_sees_nothing_gives_zeros_and_finite_gradients():
    x, mask = normal(2, 4), np.array([[True, False], [False, False]])
    assert_close(jf.nn.attention(x, x, x, mask), np.stack([x[0], 0 * x[1]]))
    assert np.isfinite(jax.grad(lambda x: jf.nn.attention(x, x, x, mask).sum())(x)).all()


@pytest.mark.parametrize("function", [jf.nn.softmax, jf.nn.rms_norm, jf.nn.layer_norm])
def test_stated_derivatives_match_finite_differences_to_second_order(function):
    with jax.enable_x64():
        check_grads(jax.jit(function), (normal(3, 5).astype(np.float64),), order=2)


@pytest.mark.parametrize("size", [8, 128])
def test_scaled_scores_have_variance_near_one(size):
    _, weights = jf.nn.attention(normal(300, size), normal(300, size, seed=1), normal(300, 1), return_weights=True)
    assert np.log(weights).var(axis=-1).mean() == pytest.approx(1, abs=0.1)  # log-weights are scores less a constant


def test_rotary_scores_depend_only_on_distance():
    query, key = normal(1, 8), normal(1, 8, seed=1)

    def score(i, j):
        return jnp.vdot(jf.nn.rotary(query, np.array([i])), jf.nn.rotary(key, np.array([j])))

    assert_close(score(5, 2), score(40, 37), 1e-4)
    assert abs(score(5, 2) - score(5, 3)) > 0.01


def test_dropout_is_unbiased_and_independent_across_entries_and_keys():
    drop = jax.jit(lambda key: jf.nn.dropout(jnp.ones((512, 512)), 0.3, key))
    first, second = (np.asarray(drop(jax.random.key(seed))) for seed in (0, 1))
    assert_close(np.unique(first), np.array([0, 1 / 0.7]))
    assert first.mean() == pytest.approx(1, abs=0.005)
    for other in second, np.roll(first, 1, 0), np.roll(first, 1, 1), first.T:
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01
    assert first.mean(axis=0).std() == pytest.approx((0.3 / 0.7 / 512) ** 0.5, rel=0.15)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_chunked_loss_and_gradients_equal_optax(monkeypatch, smoothing):
    monkeypatch.setattr(losses, "CPU_CHUNK", 4)
    monkeypatch.setattr(losses, "ACCELERATOR_CHUNK", 4)
    targets, weights = random_tokens(3, 7), random_tokens(3, 7, vocab=3, seed=1) / 2

    def plain(hidden, kernel, bias):
        labels = optax.smooth_labels(jax.nn.one_hot(targets, 11), smoothing)
        return 0.5 * jnp.sum(weights * optax.softmax_cross_entropy(hidden @ kernel + bias, labels))

    def chunked(*arguments):
        return 0.5 * jf.nn.chunked_cross_entropy(*arguments, np.where(weights, targets, -100), weights, smoothing)

    arguments = normal(3, 7, 5), normal(5, 11), normal(11)
    assert_close(*(jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*arguments) for f in (chunked, plain)))
    assert_close(jax.jit(chunked)(*arguments), plain(*arguments))


def test_chunked_loss_never_holds_all_logits():
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(65_536, 16), (16, 50_000)]]
    loss = functools.partial(
        jf.nn.chunked_cross_entropy, bias=None, targets=np.zeros(65_536, int), weights=np.ones(65_536)
    )
    memory = jax.jit(jax.grad(loss, (0, 1))).lower(*shapes).compile().memory_analysis().temp_size_in_bytes
    assert memory < 65_536 * 50_000 * 4 / 4


@pytest.mark.parametrize("seed", range(12))
def test_bfloat16_products_run_and_agree_at_any_shape(seed):
    """XLA picks a kernel by shape, and has had choices that fail only when run."""
    rng = np.random.default_rng(seed)
    m, k, n = rng.choice([1, 3, 16, 65, 300], 3)
    batch, transpose = [(), (1,), (2, 3)][seed % 3], bool(seed % 2)
    a, b = normal(*batch, k, m), normal(*batch * (seed % 4 < 2), *((n, k) if transpose else (k, n)), seed=1)

    def with_gradients(precision):
        def product(a, b):
            return matmul(a.mT, b, Compute(precision), transpose).mT

        result, pull_back = jax.vjp(product, a, b)
        return result, *(gradient.mT for gradient in pull_back(normal(*result.shape, seed=2)))

    for rounded, exact in zip(
        *(jax.jit(with_gradients, static_argnums=0)(p) for p in ("bfloat16", "float32")), strict=True
    ):
        assert rounded.dtype == jnp.float32
        np.testing.assert_allclose(rounded, exact, atol=0.02 * max(np.abs(exact).max(), 1))
