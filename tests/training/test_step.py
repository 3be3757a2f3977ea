"""The trainer's step against one written by hand, and the randomness that it hands the model."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxformer as jf
from tests.support import assert_close, changed, random_variables, tiny_config
from tests.training.research import Memorising, memorising_config


@pytest.mark.optimised
def test_four_steps_equal_optax_on_the_mean_loss_with_every_setting_off_its_default(tmp_path):
    fields = {
        "beta1": 0.5,
        "beta2": 0.7,
        "epsilon": 0.01,
        "weight_decay": 0.3,
        "clip_norm": 0.2,
        "final_rate_scale": 1.0,
    }
    config, task, seen = memorising_config(steps=4, train={"accumulation": 2}, **fields), Memorising(), []
    first = jf.train(changed(config, optimizer__learning_rate=0, train__steps=1), tmp_path / "first", task=task)
    result = jf.train(config, tmp_path / "run", task=task)

    def mean_loss(variables):
        sums = first.model.apply(variables, method=lambda model: task.loss(model, task.train_batch(0), False))
        return sums["loss"] / sums["weight"]

    variables, gradient = first.variables, jax.jit(jax.value_and_grad(mean_loss))
    adamw = optax.adamw(0.1, 0.5, 0.7, 0.01, weight_decay=0.3, mask=jax.tree.map(lambda x: x.ndim == 2, variables))
    optimizer = optax.chain(optax.clip_by_global_norm(0.2), adamw)
    state = optimizer.init(variables)
    for _ in range(4):
        loss, gradients = gradient(variables)
        seen.append([loss, optax.tree.norm(gradients)])
        updates, state = optimizer.update(gradients, state, variables)
        variables = optax.apply_updates(variables, updates)
    assert min(norm for _, norm in seen) > 0.2
    assert_close([[line["train_loss"], line["grad_norm"]] for line in result.history[:4]], seen, 1e-3)
    assert_close(result.variables, variables, 1e-3)


def test_each_step_and_each_micro_batch_gets_its_own_dropout_key(tmp_path):
    class Drawing(Memorising):
        def loss(self, model, batch, train):
            sums = super().loss(model, batch, train)
            draw = jax.random.uniform(model.make_rng("dropout")) if train else 0.0
            return sums | {"weight": 1, "draw": draw, "square": jnp.square(draw)}

    lines = jf.train(memorising_config(steps=3, train={"accumulation": 4}), tmp_path, task=Drawing()).history[:3]
    assert len({line["train_draw"] for line in lines}) == 3
    assert all(line["train_square"] - line["train_draw"] ** 2 > 1e-3 for line in lines)


@pytest.mark.parametrize(("name", "kind"), [("lm", jf.LanguageModeling), ("classification", jf.Classification)])
def test_only_training_is_smoothed(files, name, kind):
    task = kind()
    model = task.model_class(
        task.setup(tiny_config(name, files, train__label_smoothing=0.3, model__dropout=0, data__order="random"), None)
    )
    batch = task.train_batch(0)

    def losses(model):
        logits = model(batch["inputs"], batch.get("mask"))
        wanted = [jf.nn.cross_entropy(logits, batch["targets"], smoothing).sum() for smoothing in (0.0, 0.3)]
        return [task.loss(model, batch, train)["loss"] for train in (False, True)], wanted

    found, wanted = jax.jit(lambda variables: model.apply(variables, method=losses))(
        random_variables(model, batch["inputs"])
    )
    assert_close(found, wanted)
    assert abs(wanted[0] - wanted[1]) > 0.01


def test_a_resumed_run_remembers_its_best_validation_loss(files, tmp_path):
    (tmp_path / "other.txt").write_text("five four three two one.\n" * 9)  # the more is learned, the worse this scores
    config = tiny_config("lm", files, data__valid_path=tmp_path / "other.txt", train__steps=30, train__eval_every=3)
    before = jf.train(config, tmp_path / "run")
    after = jf.train(changed(config, train__steps=33), tmp_path / "run")
    best = jf.load(tmp_path / "run", checkpoint="best")[1]["params"]["tokens"]["embedding"]
    assert after.metrics["valid_loss"] > min(line.get("valid_loss", np.inf) for line in before.history)
    assert not np.allclose(best, after.variables["params"]["tokens"]["embedding"])
