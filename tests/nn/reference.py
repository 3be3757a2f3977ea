"""Transformer mathematics in float64 NumPy, one sequence and one head at a time. It shares no code with the package."""

import math

import jax
import numpy as np


def float64(variables):
    return jax.tree.map(lambda x: np.asarray(x, np.float64), variables["params"])


def affine(x, p):
    return x @ p["kernel"] + p["bias"]


def linear(x, p):
    assert "bias" not in p
    return x @ p["kernel"]


def standardise(x, epsilon=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)


def layer_norm(x, p):
    return standardise(x) * p["gain"] + p["bias"]


def rms(x, epsilon):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + epsilon)


def relu(x):
    return np.maximum(x, 0)


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def gelu(x):
    return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


def sinusoids(length, width):
    wave = [math.sin, math.cos]
    return np.array([[wave[i % 2](p / 10_000 ** (i // 2 * 2 / width)) for i in range(width)] for p in range(length)])


def rotate(x, base):
    half = x.shape[1] // 2
    turned = (x[:, :half] + 1j * x[:, half:]) * np.exp(1j * np.outer(range(len(x)), base ** (-np.arange(half) / half)))
    return np.hstack([turned.real, turned.imag])


def multi_head(x, source, p, heads, allowed=None, project=linear, kv_heads=None, adjust=lambda name, x: x):
    kv_heads = kv_heads or heads
    queries = np.hsplit(project(x, p["query"]), heads)
    keys, values = (np.hsplit(project(source, p[name]), kv_heads) for name in ("key", "value"))
    results = []
    for head, query in enumerate(queries):
        group = head * kv_heads // heads
        weights = np.exp(adjust("query", query) @ adjust("key", keys[group]).T / math.sqrt(query.shape[1]))
        weights = weights if allowed is None else weights * allowed
        results.append(weights / weights.sum(1, keepdims=True) @ values[group])
    return project(np.hstack(results), p["output"])


def feed_forward(x, p, activation):
    return affine(activation(affine(x, p["hidden"])), p["output"])


def blocks(stack):
    return [stack[f"block_{layer}"] for layer in range(sum(name.startswith("block_") for name in stack))]


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def any_gpt(c, p, tokens):
    """A GPT with any of the config's switches."""
    stack, table, n = p["stack"], p["tokens"]["embedding"], len(tokens)

    def norm(x, owner, name, kind=c.norm):
        x = standardise(x, c.norm_epsilon) if kind == "layernorm" else rms(x, c.norm_epsilon)
        x = x * owner[name]["gain"] if c.norm_gain else x
        return x + owner[name]["bias"] if kind == "layernorm" and c.norm_bias else x

    def attend(x, p):
        def adjust(name, x):
            x = norm(x, p, f"{name}_norm", "rmsnorm") if c.qk_norm else x
            return rotate(x, c.position_base) if "rotary" in c.positions else x

        project = affine if c.attention_bias else linear
        return multi_head(x, x, p, c.num_heads, np.tri(n), project, c.num_kv_heads, adjust)

    def transform(x, p):
        project = affine if c.feed_forward_bias else linear
        hidden = project(x, p["hidden"])
        if c.activation == "swiglu":
            gate = project(x, p["gate"])
            return project(hidden * gate / (1 + np.exp(-gate)), p["output"])
        functions = {"relu": relu, "gelu": gelu, "gelu_tanh": gelu_tanh, "relu_squared": lambda x: relu(x) ** 2}
        return project(functions[c.activation](hidden), p["output"])

    x = table[tokens] * (math.sqrt(c.d_model) if c.scale_embeddings else 1)
    x = x + stack["positions"]["embedding"][:n] if c.positions == "learned" else x
    x = x + sinusoids(n, c.d_model) if "sinusoidal" in c.positions else x
    for block in blocks(stack):
        for name, sublayer in ("attention", attend), ("feed_forward", transform):
            if c.norm_position == "pre":
                x = x + sublayer(norm(x, block, f"{name}_norm"), block[name])
            else:
                x = norm(x + sublayer(x, block[name]), block, f"{name}_norm")
    x = norm(x, stack, "final_norm") if c.final_norm else x
    return x @ (table.T if c.tie_embeddings else p["head"]["kernel"]) + (p["head"]["bias"] if c.head_bias else 0)
