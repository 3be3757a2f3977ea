"""Each fast path against the plain one. cuDNN cannot run here, so JAX's reference stands in for it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxformer as jf
from jaxformer.nn import kernels
from jaxformer.ops import compiler
from jaxformer.ops.compute import Compute
from jaxformer.training import fast_paths
from tests.support import assert_close, random_tokens, random_variables, small


@pytest.fixture
def cudnn(monkeypatch):
    """The calls that ask for cuDNN."""
    calls, reference = [], jax.nn.dot_product_attention

    def stand_in(*inputs, implementation, **options):
        assert implementation == "cudnn" and {x.dtype for x in inputs} == {jnp.dtype(jnp.bfloat16)}
        calls.append(options)
        return reference(*(x.astype(jnp.float32) for x in inputs), **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    return calls


def value_and_gradient(model, variables, *inputs, **options):
    return jax.jit(jax.value_and_grad(lambda v: jnp.sin(model.apply(v, *inputs, **options)).mean()))(variables)


@pytest.mark.parametrize("switches", [{"remat": True}, {"scan_layers": True}, {"remat": True, "scan_layers": True}])
def test_remat_and_scan_change_no_parameter_result_or_gradient(switches):
    plain, inputs = jf.EncoderDecoder(small(positions="relative")), (random_tokens(2, 5), random_tokens(2, 4))
    inputs += (np.arange(5) < [[5], [3]],)
    fast, variables = plain.clone(compute=Compute(**switches)), random_variables(plain, *inputs)
    assert jax.tree.structure(random_variables(fast, *inputs)) == jax.tree.structure(variables)
    assert_close(value_and_gradient(fast, variables, *inputs), value_and_gradient(plain, variables, *inputs))


def test_scanned_layers_draw_their_own_dropout():
    config = small(num_layers=2, dropout=0.5, embedding_dropout=0.0, attention_dropout=0.0, final_norm=False)

    def one_hot_biases(path, x):  # each block adds ones to the stream, through dropout
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        return np.ones_like(x) * name.endswith("feed_forward/output/bias")

    model, tokens = jf.Encoder(config, Compute(scan_layers=True)), random_tokens(4, 12)
    variables = jax.tree.map_with_path(one_hot_biases, random_variables(model, tokens))
    kept = model.apply(variables, tokens, train=True, rngs={"dropout": jax.random.key(0)}) / 2
    assert set(np.unique(kept)) == {0, 1, 2}


def gradient_program(config, compute, *shape):
    model, tokens = jf.GPT(config, compute), jax.ShapeDtypeStruct(shape, np.int32)
    variables = jax.eval_shape(model.init, jax.random.key(0), tokens)
    return jax.jit(jax.grad(lambda v, tokens: model.apply(v, tokens).sum())).lower(variables, tokens)


def scratch_bytes(*arguments):
    options = compiler.compiler_options()
    return gradient_program(*arguments).compile(options).memory_analysis().temp_size_in_bytes


def test_a_scanned_program_does_not_grow_with_depth():
    def products(depth, compute):
        return gradient_program(small(num_layers=depth), compute, 2, 8).as_text().count("dot_general")

    assert products(2, Compute(scan_layers=True)) == products(8, Compute(scan_layers=True)) < products(2, Compute())


def test_remat_saves_memory():
    config = small(num_layers=6, d_model=32, max_length=64)
    assert scratch_bytes(config, Compute(remat=True), 8, 64) < 0.5 * scratch_bytes(config, Compute(), 8, 64)


def test_memory_is_linear_in_the_length():
    config, compute = small(num_layers=2, d_model=64, num_heads=1, max_length=8192), Compute(blockwise_attention=True)
    assert scratch_bytes(config, compute, 1, 8192) < 1.5 * scratch_bytes(config, compute, 8, 1024)


def test_a_tuned_program_runs_inside_any_transformation():
    double, x = compiler.tuned_jit()(lambda x: 2 * x), jnp.ones(3)
    results = double(x), jax.jit(double)(x), jax.jit(lambda: double(x))(), jax.vmap(double)(x)
    assert_close(results, (2 * x,) * 4)


def test_scan_refuses_layers_that_it_would_misname():
    class Mine(jf.nn.Attention):
        pass

    model, tokens = jf.GPT(small(), Compute(scan_layers=True), attention=Mine), random_tokens(3)
    with pytest.raises(jf.InputError, match="scan_layers cannot tell"):
        model.apply(random_variables(model, tokens), tokens)


def test_splash_in_interpret_mode_passes_the_start_up_check():
    assert fast_paths.kernel_fault("splash", 16, 16, length=128) is None


def test_the_cudnn_wrapper_passes_the_start_up_check(cudnn):
    assert fast_paths.kernel_fault("cudnn", 8, 8, length=16) is None
    assert [(call["is_causal"], call["mask"] is None) for call in cudnn] == [(True, True), *[(False, False)] * 2]


@pytest.mark.parametrize(
    ("changes", "length", "options", "used"),
    [
        ({}, 8, {}, True),
        ({"num_kv_heads": 1}, 8, {"mask": np.arange(8) > 1}, True),
        ({}, 7, {}, False),
        ({"head_dim": 12}, 8, {}, False),
        ({"positions": "relative"}, 8, {}, False),
        ({}, 8, {"attention_mask": np.eye(8, dtype=bool)}, False),
        ({"dropout": 0.1}, 8, {"train": True, "rngs": {"dropout": jax.random.key(0)}}, False),
    ],
)
def test_a_kernel_is_used_only_where_shape_and_mask_allow(cudnn, changes, length, options, used):
    plain, tokens = jf.GPT(small(d_model=16, num_layers=1, **changes), Compute("bfloat16")), random_tokens(length)
    fast, variables = (
        plain.clone(compute=Compute("bfloat16", attention_kernel="cudnn")),
        random_variables(plain, tokens),
    )
    assert_close(*(jax.jit(functools.partial(m.apply, **options))(variables, tokens) for m in (fast, plain)), 0.05)
    assert bool(cudnn) == used


@pytest.fixture
def gpu(monkeypatch):
    """A config, on a machine whose backend is said to have cuDNN."""
    monkeypatch.setitem(fast_paths.KERNELS, jax.default_backend(), "cudnn")
    monkeypatch.setattr(fast_paths, "kernel_fault", functools.partial(fast_paths.kernel_fault, length=16))
    return jf.Config(model=small(d_model=16), train=jf.TrainConfig(precision="bfloat16"))


def test_the_trainer_chooses_a_kernel_that_works_unless_told_not_to(gpu, cudnn):
    assert fast_paths.choose_compute(gpu).attention_kernel == "cudnn"
    for train in jf.TrainConfig(precision="float32"), jf.TrainConfig(precision="bfloat16", fused_attention=False):
        assert fast_paths.choose_compute(dataclasses.replace(gpu, train=train)).attention_kernel is None


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (lambda queries, *_: 1 / 0, "ZeroDivisionError"),
        (lambda queries, keys, values, _: values, "differs from the plain path by"),
        (lambda queries, keys, values, _: values * jnp.nan, "differs from the plain path by nan"),
    ],
)
def test_a_kernel_that_fails_or_is_wrong_is_dropped_with_the_reason(gpu, monkeypatch, messages, kernel, reason):
    monkeypatch.setattr(kernels, "_cudnn", kernel)
    assert fast_paths.choose_compute(gpu).attention_kernel is None
    assert "without the cudnn kernel" in messages[-1] and reason in messages[-1]
