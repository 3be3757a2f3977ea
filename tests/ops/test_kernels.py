"""Our wrappers around the fused kernels. Splash runs in interpret mode; JAX's reference stands in for cuDNN."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxformer as jf
from jaxformer.ops import Compute, Mask, kernels
from jaxformer.ops.attend import recording_choices
from jaxformer.ops.device import describe
from jaxformer.training import fast_paths
from tests.support import assert_close, random_tokens, random_variables, small, tiny_config


@pytest.fixture
def cudnn(monkeypatch):
    """The calls that ask for cuDNN. The gradient of the keys that it is told to skip is NaN, as it may be there."""
    calls, reference = [], jax.nn.dot_product_attention

    @jax.custom_vjp
    def unwritten(x, real):
        return x

    unwritten.defvjp(lambda x, real: (x, real), lambda real, g: (jnp.where(real[..., None, None], g, jnp.nan), None))

    def stand_in(queries, keys, values, *, implementation, **options):
        assert implementation == "cudnn" and {x.dtype for x in (queries, keys, values)} == {jnp.dtype(jnp.bfloat16)}
        assert queries.shape[1] % 2 == keys.shape[1] % 2 == 0 and "bias" not in options
        assert "mask" not in options or options["mask"].shape[1] == 1
        calls.append(options)
        if (lengths := options.get("key_value_seq_lengths")) is not None:
            keys, values = (unwritten(x, jnp.arange(x.shape[1]) < lengths[:, None]) for x in (keys, values))
        return reference(*(x.astype(jnp.float32) for x in (queries, keys, values)), **options).astype(jnp.bfloat16)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr(fast_paths, "CHECK_LENGTH", 15)
    return calls


def test_splash_passes_the_start_up_check(monkeypatch):
    monkeypatch.setattr(fast_paths, "CHECK_LENGTH", 127)
    assert fast_paths.kernel_fault("splash", jax.devices()[0], 16, 16) is None


@pytest.mark.parametrize("kernel", ["splash", "cudnn"])
def test_the_start_up_check_covers_windows_and_finds_one_that_is_a_key_too_wide(cudnn, monkeypatch, kernel):
    if kernel == "splash":
        monkeypatch.setattr(fast_paths, "CHECK_LENGTH", 127)
    assert fast_paths.kernel_fault(kernel, jax.devices()[0], 8, 8, windows=True, grouped=True) is None
    if kernel == "cudnn":
        monkeypatch.setattr(kernels, "_reach", lambda mask: (mask.window, 0))
        assert "differs" in fast_paths.kernel_fault(kernel, jax.devices()[0], 8, 8, windows=True)


@pytest.mark.parametrize("kernel", ["splash", "cudnn"])
def test_the_start_up_check_covers_segments_and_finds_a_kernel_that_ignores_them(cudnn, monkeypatch, kernel):
    if kernel == "splash":
        monkeypatch.setattr(fast_paths, "CHECK_LENGTH", 127)
    assert fast_paths.kernel_fault(kernel, jax.devices()[0], 8, 8, windows=kernel == "cudnn", packed=True) is None
    if kernel == "cudnn":
        real = kernels._cudnn_in_segments
        monkeypatch.setattr(kernels, "_cudnn_in_segments", lambda *x: real(*x[:4], x[4] * 0, x[5]))
        assert "differs" in fast_paths.kernel_fault(kernel, jax.devices()[0], 8, 8, packed=True)


def test_cudnn_passes_the_start_up_check_and_is_told_of_padding_as_lengths(cudnn):
    assert fast_paths.kernel_fault("cudnn", jax.devices()[0], 8, 8) is None
    assert not any("mask" in options for options in cudnn)
    told = [(call["is_causal"], "key_value_seq_lengths" in call) for call in cudnn]
    assert told == [(True, False), (True, True), (False, True)]


@pytest.mark.parametrize(("causal", "queries", "keys"), [(True, 9, 9), (False, 9, 9), (False, 5, 11)])
@pytest.mark.parametrize("padded", [False, True])
def test_cudnn_is_right_at_odd_lengths_and_with_padding_anywhere(cudnn, causal, queries, keys, padded):
    rng = np.random.default_rng(0)
    heads = [rng.standard_normal((12, 2, length, 8), np.float32) for length in (queries, keys, keys)]
    mask = Mask(causal, jnp.asarray(rng.random((12, keys)) < 0.6) if padded else None)
    read = mask.real_keys[:, None, :, None] if causal and padded else True

    def with_gradients(attend):
        result, pull_back = jax.vjp(lambda *heads: jnp.where(read, attend(*heads), 0), *heads)
        return result, pull_back(heads[0])

    fused = functools.partial(kernels.fused, "cudnn", mask=mask, scale=8**-0.5, device=Compute().target)
    plain = functools.partial(jf.nn.attention, mask=mask.dense(queries, keys))
    assert_close(*(jax.jit(with_gradients, static_argnums=0)(attend) for attend in (fused, plain)), 0.06)
    if causal:  # not even padding sees its future
        later = heads[2].copy()
        later[..., -1, :] += 100
        assert_close(fused(*heads)[..., :-1, :], fused(*heads[:2], later)[..., :-1, :])


@pytest.mark.parametrize(
    ("kernel", "changes", "length", "options", "reason"),
    [
        ("cudnn", {}, 8, {}, None),
        ("cudnn", {"num_kv_heads": 1}, 7, {"mask": np.arange(7) > 1}, None),
        ("cudnn", {"head_dim": 12}, 8, {}, "a multiple of 8"),
        ("cudnn", {"positions": "relative"}, 8, {}, "position bias"),
        ("cudnn", {}, 8, {"attention_mask": np.eye(8, dtype=bool)}, "no mask but"),
        ("cudnn", {}, 8, {"cache": jf.nn.Cache.empty((), 8)}, "KV cache"),
        ("cudnn", {"dropout": 0.1}, 8, {"train": True, "rngs": {"dropout": jax.random.key(0)}}, "dropout"),
        ("cudnn", {"window": 3}, 9, {}, None),
        ("cudnn", {"window": 3}, 9, {"mask": np.arange(9) != 4}, "window only if"),
        ("splash", {}, 90, {}, "more than double"),
        ("splash", {}, 91, {}, None),
    ],
)
def test_a_kernel_is_used_only_where_shape_and_mask_allow(cudnn, kernel, changes, length, options, reason):
    config, tokens = small(d_model=16, num_layers=1, max_length=91, **changes), random_tokens(length)
    plain, fast = (jf.GPT(config, Compute("bfloat16", attention_kernel=name)) for name in (None, kernel))
    variables = random_variables(plain, tokens)
    with recording_choices() as choices:
        found = jax.jit(functools.partial(fast.apply, **options))(variables, tokens)
    assert_close(found, jax.jit(functools.partial(plain.apply, **options))(variables, tokens), 0.05)
    (choice,) = choices
    assert (choice.path, choice.reason) == (kernel, None) if reason is None else reason in choice.reason
    assert bool(cudnn) == (kernel == "cudnn" and reason is None)


@pytest.mark.parametrize(
    ("platform", "capability", "wanted"),
    [
        ("gpu", "7.5", None),
        ("gpu", "8.0", "cudnn"),
        ("gpu", "12.0", "cudnn"),
        ("gpu", "gfx942", None),
        ("tpu", "", "splash"),
    ],
)
def test_a_device_is_described_by_what_it_can_do(platform, capability, wanted):
    device = describe(types.SimpleNamespace(platform=platform, device_kind="some", compute_capability=capability))
    assert (device.attention_kernel, device.fast_bfloat16) == (wanted, wanted is not None)


@pytest.fixture
def choose(monkeypatch, cudnn):
    """choose(**train) gives the fast paths on a CPU that is said to have cuDNN."""
    device = dataclasses.replace(describe(jax.devices()[0]), fast_bfloat16=True, attention_kernel="cudnn")
    monkeypatch.setattr(fast_paths, "describe", lambda _: device)
    model = small(d_model=16)
    return lambda **train: fast_paths.choose_fast_paths(
        jf.Config(model=model, train=jf.TrainConfig(**train)), jax.devices()[0]
    )


def test_the_trainer_chooses_a_kernel_that_works_unless_told_not_to(choose):
    assert choose().compute.attention_kernel == "cudnn"
    for field, value in {"precision": "float32", "fused_attention": False}.items():
        compute, reason = choose(**{field: value})
        assert compute.attention_kernel is None and f"train.{field}" in reason


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (lambda *_: 1 / 0, "ZeroDivisionError"),
        (lambda queries, keys, values, *_: values, "differs from the plain path by"),
        (lambda queries, keys, values, *_: values * jnp.nan, "differs from the plain path by nan"),
    ],
)
def test_a_kernel_that_fails_or_is_wrong_is_dropped_with_the_reason(choose, monkeypatch, messages, kernel, reason):
    monkeypatch.setattr(kernels, "_cudnn", kernel)
    assert choose().compute.attention_kernel is None
    assert "without the cudnn kernel" in messages[-1] and reason in messages[-1]


@pytest.mark.slow
def test_a_run_with_the_kernel_has_the_same_batches_and_logs_each_path_once(choose, files, tmp_path, messages):
    fields = {
        "train__steps": 14,
        "train__precision": "bfloat16",
        "data__length_buckets": 2,
        "model__attention_dropout": 0,
    }
    fused = jf.train(tiny_config("classification", files, **fields), tmp_path / "fused")
    paths = [line for line in messages if "attention on" in line]
    assert len(paths) == len(set(paths)) >= 2 and all(line.endswith("tokens: cudnn.") for line in paths)
    plain = jf.train(tiny_config("classification", files, train__fused_attention=False, **fields), tmp_path / "plain")
    assert any(line.endswith("plain, since train.fused_attention is off.") for line in messages)
    assert fused.metrics["tokens"] == plain.metrics["tokens"]
    assert fused.metrics["train_loss"] == pytest.approx(plain.metrics["train_loss"], abs=0.01)
