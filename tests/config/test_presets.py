"""Each preset against NumPy code written from its description, which reads none of the config's switches."""

import math

import jax
import numpy as np
import pytest

import jaxformer as jf
from jaxformer.training.schedules import schedule
from tests.nn import reference as ref
from tests.support import assert_close, random_tokens, random_variables

SMALL = {"vocab_size": 10, "d_model": 8, "num_heads": 2}
TOKENS, TARGET = random_tokens(7, vocab=10), random_tokens(5, vocab=10, seed=1)


def run(model, *inputs, **options):
    variables = random_variables(model, *inputs)
    return jax.jit(model.apply)(variables, *inputs, **options), ref.float64(variables)


def count(model, *inputs):
    return sum(x.size for x in jax.tree.leaves(jax.eval_shape(model.init, jax.random.key(0), *inputs)))


def test_shared_weight_encoder():
    config = jf.preset("shared_weight_encoder", **SMALL | {"num_heads": 3}, head_dim=5, value_dim=7)
    allowed = (random_tokens(7, 7, vocab=2) == 1) | np.eye(7, dtype=bool)
    logits, p = run(jf.MaskedLM(config), TOKENS, attention_mask=allowed)
    (block,) = ref.blocks(p["stack"])
    x = p["tokens"]["embedding"][TOKENS] + ref.sinusoids(7, 8)
    for _ in range(6):
        x = ref.layer_norm(x + ref.multi_head(x, x, block["attention"], 3, allowed), block["attention_norm"])
        x = ref.layer_norm(x + ref.feed_forward(x, block["feed_forward"], ref.relu), block["feed_forward_norm"])
    assert block["attention"]["output"]["kernel"].shape == (21, 8)
    assert_close(logits, x @ p["tokens"]["embedding"].T)


def encoder_decoder(p, heads, scale, norm):
    def embed(tokens):
        return p["tokens"]["embedding"][tokens] * scale + ref.sinusoids(len(tokens), p["tokens"]["embedding"].shape[1])

    assert len(ref.blocks(p["encoder"])) == len(ref.blocks(p["decoder"])) == 6
    x, y = embed(TOKENS), embed(TARGET)
    for b in ref.blocks(p["encoder"]):
        x = norm(x + ref.multi_head(x, x, b["attention"], heads), b.get("attention_norm"))
        x = norm(x + ref.feed_forward(x, b["feed_forward"], ref.relu), b.get("feed_forward_norm"))
    for b in ref.blocks(p["decoder"]):
        y = norm(y + ref.multi_head(y, y, b["attention"], heads, np.tri(len(y))), b.get("attention_norm"))
        y = norm(y + ref.multi_head(y, x, b["cross_attention"], heads), b.get("cross_attention_norm"))
        y = norm(y + ref.feed_forward(y, b["feed_forward"], ref.relu), b.get("feed_forward_norm"))
    return y


def test_transformer_2017():
    logits, p = run(jf.EncoderDecoder(jf.preset("transformer_2017", **SMALL)), TOKENS, TARGET)
    assert_close(logits, encoder_decoder(p, 2, math.sqrt(8), ref.layer_norm) @ p["tokens"]["embedding"].T)


def test_transformer_2017_has_the_papers_size_and_recipe():
    attention, feed_forward, norm = 4 * 512 * 512, 2 * 512 * 2048 + 2048 + 512, 2 * 512
    expected = 37_000 * 512 + 6 * (attention + feed_forward + 2 * norm) + 6 * (2 * attention + feed_forward + 3 * norm)
    assert count(jf.EncoderDecoder(jf.preset("transformer_2017", vocab_size=37_000)), TOKENS, TARGET) == expected
    config = jf.load_config("transformer_2017")
    assert (config.model, config.train.label_smoothing) == (jf.preset("transformer_2017"), 0.1)
    steps = np.array([1, 100, 3999, 4000, 4001, 90_000])
    assert config.train.epochs * 4_508_785 / config.train.batch_size == pytest.approx(100_000, rel=1e-3)
    rates = schedule(config.optimizer, 100_000)(steps - 1)
    np.testing.assert_allclose(rates, 512**-0.5 * np.minimum(steps**-0.5, steps * 4000**-1.5), rtol=1e-5)


def test_toy_encoder_decoder():
    logits, p = run(jf.EncoderDecoder(jf.preset("toy_encoder_decoder")), TOKENS, TARGET)
    block = p["decoder"]["block_0"]
    assert set(block) == {"attention", "cross_attention", "feed_forward"}
    assert block["attention"]["key"]["kernel"].shape == (4, 6)
    assert block["feed_forward"]["hidden"]["kernel"].shape == (4, 8)
    assert_close(logits, ref.affine(encoder_decoder(p, 2, 1, lambda x, _: ref.standardise(x)), p["head"]))


def test_minimal_gpt_and_its_loss():
    logits, p = run(jf.GPT(jf.preset("minimal_gpt", **SMALL)), TOKENS)
    x = p["tokens"]["embedding"][TOKENS] + ref.sinusoids(7, 8)
    for block in ref.blocks(p["stack"]):
        normed = ref.rms(x, 1e-9)
        x = x + ref.multi_head(normed, normed, block["attention"], 2, np.tri(7))
        x = x + ref.feed_forward(ref.rms(x, 1e-9), block["feed_forward"], ref.gelu_tanh)
    expected = x @ p["tokens"]["embedding"].T
    assert_close(logits, expected)
    loss = jf.nn.cross_entropy(logits[:-1], TOKENS[1:]).mean()
    assert_close(loss, -sum(ref.log_softmax(expected)[i, TOKENS[i + 1]] for i in range(6)) / 6)


def test_gpt2():
    logits, p = run(jf.GPT(jf.preset("gpt2", **SMALL, num_layers=3)), TOKENS)
    x = p["tokens"]["embedding"][TOKENS] + p["stack"]["positions"]["embedding"][:7]
    for b in ref.blocks(p["stack"]):
        normed = ref.layer_norm(x, b["attention_norm"])
        x = x + ref.multi_head(normed, normed, b["attention"], 2, np.tri(7), ref.affine)
        x = x + ref.feed_forward(ref.layer_norm(x, b["feed_forward_norm"]), b["feed_forward"], ref.gelu_tanh)
    assert_close(logits, ref.layer_norm(x, p["stack"]["final_norm"]) @ p["tokens"]["embedding"].T)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("gpt2", 124_439_808), ("gpt2_medium", 354_823_168), ("gpt2_large", 774_030_080), ("gpt2_xl", 1_557_611_200)],
)
def test_gpt2_has_the_published_parameter_counts(name, expected):
    assert count(jf.GPT(jf.preset(name)), TOKENS) == expected


def test_post_norm_gpt():
    logits, p = run(jf.GPT(jf.preset("post_norm_gpt", **SMALL)), TOKENS)
    x = p["tokens"]["embedding"][TOKENS] + p["stack"]["positions"]["embedding"][:7]
    for b in ref.blocks(p["stack"]):
        x = ref.layer_norm(x + ref.multi_head(x, x, b["attention"], 2, np.tri(7)), b["attention_norm"])
        x = ref.layer_norm(x + ref.feed_forward(x, b["feed_forward"], ref.gelu_tanh), b["feed_forward_norm"])
    assert_close(logits, ref.affine(ref.layer_norm(x, p["stack"]["final_norm"]), p["head"]))


@pytest.mark.parametrize(
    ("init", "positions", "inner", "attention_output", "feed_forward_output", "head"),
    [
        ("gpt2", 0.02, 0.02, 0.01, 0.01, 0.02),
        ("scaled_feed_forward", 0, 0.02, 0.02, 0.01, 0.02),
        ("xavier", 1, (2 / 128) ** 0.5, (2 / 128) ** 0.5, (2 / 320) ** 0.5, (2 / 164) ** 0.5),
        ("zero_output", 1, 1 / 8, 0, 0, 0),
    ],
)
def test_initial_spread(init, positions, inner, attention_output, feed_forward_output, head):
    model = jf.GPT(jf.ModelConfig(vocab_size=100, d_model=64, num_layers=2, tie_embeddings=False, init=init))
    p = jax.jit(model.init)(jax.random.key(0), TOKENS)["params"]
    block = p["stack"]["block_1"]
    layers = block["attention"]["query"], block["attention"]["output"], block["feed_forward"]["output"], p["head"]
    found = [np.std(p["stack"]["positions"]["embedding"]), *(np.std(layer["kernel"]) for layer in layers)]
    np.testing.assert_allclose(found, [positions, inner, attention_output, feed_forward_output, head], rtol=0.05)
