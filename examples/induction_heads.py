"""Find GPT-2 small's induction heads (Olsson et al., 2022), then check that they matter.

On random tokens that repeat, an induction head looks from each token of the second half at the token that followed it
in the first. Published work names the heads 5.1, 5.5, 6.9, 7.2 and 7.10, as layer.head from zero.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxformer as jf

EXAMPLES, PERIOD, BEST = 8, 32, 5

model, variables, tokenizer = jf.load("openai-community/gpt2")
rng = np.random.default_rng(0)
half = rng.integers(tokenizer.eos_id, size=(EXAMPLES, PERIOD))
tokens = np.concatenate([np.full((EXAMPLES, 1), tokenizer.eos_id), half, half], axis=1)


@jax.jit
def induction_scores(variables: dict) -> jax.Array:
    """[layers, heads]: the mean weight on the key that lies PERIOD - 1 before a query of the second half."""
    weights = jnp.stack(list(jf.capture(model, variables, tokens, names=["*/attention/weights"])[1].values()))
    queries = np.arange(PERIOD + 1, 2 * PERIOD + 1)
    return weights[..., queries, queries - (PERIOD - 1)].mean(axis=(1, 3))


def loss_on_the_repeat(heads: list[tuple[int, int]]) -> float:
    """Without these heads. The second half's first token cannot be foreseen, so it does not count."""
    by_layer = {f"block_{layer}/attention": [h for at, h in heads if at == layer] for layer, _ in heads}
    logits = jax.jit(lambda variables: jf.ablate_heads(model, variables, tokens, heads=by_layer))(variables)
    return float(jf.nn.cross_entropy(logits[:, PERIOD + 1 : -1], tokens[:, PERIOD + 2 :]).mean())


scores = np.asarray(induction_scores(variables))
found = sorted(np.ndindex(scores.shape), key=lambda head: -scores[head])[:BEST]
for layer, head in found:
    print(f"head {layer}.{head}: induction score {scores[layer, head]:.2f}")
print(f"median of all {scores.size} heads: {np.median(scores):.2f}")

# The control takes as many heads from the same layers: for each, the next one by number.
neighbours = [(layer, (head + 1) % model.config.num_heads) for layer, head in found]
losses = [loss_on_the_repeat(heads) for heads in ([], found, neighbours)]
for name, loss in zip(["with all heads", "without these", "without their neighbours"], losses, strict=True):
    print(f"loss on the repeat, {name}: {loss:.2f}")
