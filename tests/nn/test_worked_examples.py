import json
from pathlib import Path

import numpy as np

import jaxformer as jf
from tests.support import assert_close

EXAMPLES = json.loads(Path(__file__).with_name("worked_examples.json").read_text())


def arrays(name):
    return {key: np.array(value, np.float32) for key, value in EXAMPLES[name].items() if not isinstance(value, dict)}


def projections(e):
    return [e["x"] @ e[f"w_{name}"] for name in ("query", "key", "value")]


def layer_scores(e, heads):
    """The example's matrices in a real layer: its first head's scores without the scale."""
    side_by_side = {name: np.hstack(e[f"w_{name}"].reshape(heads, 4, 3)) for name in ("query", "key", "value")}
    params = {name: {"kernel": w} for name, w in (side_by_side | {"output": np.ones((3 * heads, 4))}).items()}
    layer = jf.nn.Attention(jf.ModelConfig(d_model=4, num_heads=heads, head_dim=3, attention_bias=False))
    return jf.capture(layer, {"params": params}, e["x"], names=["scores"])[1]["scores"][0] * 3**0.5


def test_single_head_attention():
    e = arrays("single_head_attention")
    output, weights = jf.nn.attention(*projections(e), scale=float(e["scale"]), return_weights=True)
    assert_close([layer_scores(e, 1), weights, output[0]], [e["scores"], e["weights"], e["output_row_0"]])


def test_two_heads_at_the_default_scale():
    e, expected = arrays("two_head_attention"), EXAMPLES["two_head_attention"]["head_1_at_default_scale"]
    output, weights = jf.nn.attention(*projections(e), return_weights=True)
    np.testing.assert_allclose(weights[1, :, 0], expected["weights_column_0"], rtol=expected["relative_tolerance"])
    assert_close([layer_scores(e, 2), output[1]], [e["head_0_unscaled_scores"], np.array(expected["output"])])


def test_two_heads_through_projection_and_norm():
    e = arrays("two_head_attention")
    joined = np.hstack(np.asarray(jf.nn.attention(*projections(e), scale=float(e["scale"]))))
    output = joined @ e["w_output"]
    found = [joined, output, jf.nn.layer_norm(e["x"] + output)]
    assert_close(found, [e["heads_concatenated"], e["output"], e["layer_norm_of_x_plus_output"]])


def test_sinusoidal_positions():
    e = EXAMPLES["sinusoidal_positions"]
    assert_close(jf.nn.sinusoidal_positions(np.arange(e["length"]), e["d_model"]), np.array(e["table"]))


def test_softmax_over_either_axis():
    for name, axis in ("softmax_by_row", 1), ("softmax_by_column", 0):
        assert_close(jf.nn.softmax(arrays(name)["x"], axis), arrays(name)["result"])


def test_softmax_with_temperature():
    e = EXAMPLES["softmax_with_temperature"]
    assert_close(jf.nn.softmax(e["x"], temperature=e["temperature"]), np.array(e["result"]), e["tolerance"])
