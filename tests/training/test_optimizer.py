import jax
import numpy as np
import optax
import pytest

import jaxformer as jf
from jaxformer.params.roles import role_tree
from jaxformer.training.optimizer import make_optimizer
from jaxformer.training.schedules import schedule
from tests.support import assert_close, random_tokens, random_variables, small

CONSTANT = {"warmup": 0.0, "final_rate_scale": 1.0}


def random_params(seed):
    model = jf.GPT(small(num_layers=1, tie_embeddings=False))
    return random_variables(model, random_tokens(3), seed=seed)["params"]


def after_three_steps(optimizer, params, gradients):
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for seed in 1, 2, 3:
        updates, state = update(gradients(seed), state, params)
        params = jax.tree.map(np.add, params, jax.device_get(updates))
    return params


def test_adamw_equals_optax_with_clipping_and_no_decay_of_vectors():
    ours = make_optimizer(jf.OptimizerConfig(learning_rate=0.1, **CONSTANT), 10)
    decayed = jax.tree.map(lambda x: x.ndim == 2, random_params(0))
    theirs = optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.1, b2=0.95, weight_decay=0.1, mask=decayed))
    assert_close(*(after_three_steps(optimizer, random_params(0), random_params) for optimizer in (ours, theirs)))


def muon_by_numpy(matrix, gradients, rate, momentum):
    """Jordan et al. (2024) on one matrix, with the Newton-Schulz polynomial applied to the singular values."""
    trace = np.zeros_like(matrix)
    for gradient in gradients:
        trace = momentum * trace + gradient
        left, values, right = np.linalg.svd(gradient + momentum * trace, full_matrices=False)
        values = values / np.linalg.norm(values)
        for _ in range(5):
            values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
        matrix = matrix - rate * max(1, matrix.shape[1] / matrix.shape[0]) ** 0.5 * (left * values) @ right
    return matrix


@pytest.mark.optimised
def test_muon_equals_the_papers_on_each_matrix_of_every_shape_and_stack():
    def matrices(seed):
        rng = np.random.default_rng(seed)
        shapes = (8, 8), (8, 24), (24, 8), (8, 24), (3, 4, 6), (2, 2, 6, 4), (3, 4, 6)
        return [seed * rng.standard_normal(shape).astype(np.float32) for shape in shapes]

    fields = {"learning_rate": 0.1, "momentum": 0.8, "weight_decay": 0.0, "clip_norm": None}
    found = after_three_steps(
        make_optimizer(jf.OptimizerConfig(name="muon", **fields, **CONSTANT), 10), matrices(4), matrices
    )
    for result, first, *gradients in zip(found, *map(matrices, (4, 1, 2, 3)), strict=True):
        for index in np.ndindex(first.shape[:-2]):
            assert_close(result[index], muon_by_numpy(first[index], [g[index] for g in gradients], 0.1, 0.8), 1e-4)


def test_muon_leaves_all_but_the_matrices_to_adam():
    found = {
        name: after_three_steps(make_optimizer(jf.OptimizerConfig(name=name), 10), random_params(0), random_params)
        for name in ("adamw", "muon")
    }
    same = jax.tree.map(lambda a, b: np.allclose(a, b, atol=1e-6), found["adamw"], found["muon"])
    assert same == jax.tree.map(lambda role: role != "matrix", role_tree(random_params(0), {}))


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_decay_and_rates_go_by_role(name):
    config = jf.OptimizerConfig(
        name=name, learning_rate=1.0, weight_decay=0.1, head_rate_scale=2.0, decay_embeddings=False, **CONSTANT
    )
    params = random_params(0)
    found = after_three_steps(make_optimizer(config, 10), params, lambda _: jax.tree.map(np.zeros_like, params))
    factors = {"matrix": 0.9**3, "head": 0.8**3, "embedding": 1, "vector": 1}
    roles = role_tree(params, {})
    assert roles["stack"]["positions"]["embedding"] == "embedding" and roles["head"]["kernel"] == "head"
    assert_close(found, jax.tree.map(lambda x, role: x * factors[role], params, roles))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"warmup": 0.2, "final_rate_scale": 0.1}, {0: 0.05, 19: 1, 20: 1, 60: 0.55, 100: 0.1}),
        ({"schedule": "linear", "warmup": 0, "decay": 0.6, "final_rate_scale": 0}, {0: 1, 40: 1, 70: 0.5, 99: 1 / 60}),
    ],
)
def test_schedules(fields, expected):
    rate = schedule(jf.OptimizerConfig(learning_rate=1.0, **fields), 100)
    assert {step: float(rate(step)) for step in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("steps", [1, 2, 7])
@pytest.mark.parametrize("name", ["cosine", "linear", "inverse_sqrt"])
def test_any_number_of_steps_gives_positive_rates(name, steps):
    rates = schedule(jf.OptimizerConfig(schedule=name, warmup=0.6, final_rate_scale=0.0), steps)(np.arange(steps))
    assert np.all((rates > 0) & (rates <= 1.0001e-3))


@pytest.mark.parametrize("name", ["cosine", "linear", "inverse_sqrt"])
@pytest.mark.parametrize(
    "extensions", [[[5, 100]], [[50, 100]], [[100, 100]], [[100, 100], [300, 400]], [[90, 100], [60, 400]]]
)
def test_an_extended_schedule_keeps_its_past_and_warms_up_only_once(name, extensions):
    config, steps = jf.OptimizerConfig(schedule=name, learning_rate=1.0, warmup=0.1), np.arange(1000)
    rates, before = schedule(config, 1000, extensions)(steps), schedule(config, 100)(steps)
    past = max(min(updates for updates, _ in extensions), 10)
    assert_close(rates[:past], before[:past])
    assert np.all(np.diff(rates[9:]) <= 1e-6) and rates[-1] == pytest.approx(0.1, rel=0.01)
    start = extensions[-1][0]
    assert rates[start] > 0.95 * rates[start - 1]
