"""The value residual and the embedding shortcut."""

import jax
import numpy as np
import pytest

import jaxformer as jf
from jaxformer.ops import Compute
from tests.support import assert_close, assert_same_bits, random_tokens, random_variables, small

CONFIG = small(num_layers=3, num_kv_heads=1, value_residual=True, embedding_shortcut=True)
TOKENS = random_tokens(2, 7)


def test_they_mix_in_the_first_values_and_the_embedding():
    model, plain = jf.GPT(CONFIG), jf.GPT(small(num_layers=3, num_kv_heads=1))
    variables = random_variables(model, TOKENS)
    _, seen = jf.capture(model, variables, TOKENS, names=["embedding", "block_0/attention/values"])
    patches = {}
    for name, block in variables["params"]["stack"].items():
        if name.startswith("block"):
            mix, share = block["shortcut"], block["attention"].get("value_share", 1.0)
            patches[f"{name}/input"] = lambda x, mix=mix: mix[0] * x + mix[1] * seen["embedding"]
            patches[f"{name}/attention/values"] = lambda v, s=share: s * v + (1 - s) * seen["block_0/attention/values"]
    assert_close(model.apply(variables, TOKENS), jf.patch(plain, variables, TOKENS, edits=patches))


def test_remat_scanned_layers_and_the_kv_cache_agree():
    model = jf.GPT(CONFIG)
    variables = random_variables(model, TOKENS)

    def gradient(model):
        return jax.jit(jax.grad(lambda variables: (model.apply(variables, TOKENS) ** 2).mean()))(variables)

    assert_close(gradient(model), gradient(jf.GPT(CONFIG, Compute(remat=True, scan_layers=True))))
    options = {"max_new_tokens": 5, "key": jax.random.key(0)}
    assert_same_bits(*(jf.generate(model, variables, TOKENS, cache=cache, **options) for cache in (True, False)))


def test_a_block_that_would_ignore_the_shortcut_is_refused():
    class Own(jf.nn.Block):
        def __call__(self, x, context):
            return np.float32(2) * x

    with pytest.raises(jf.InputError, match="embedding_shortcut"):
        jf.GPT(small(embedding_shortcut=True), block=Own).init(jax.random.key(0), TOKENS)
