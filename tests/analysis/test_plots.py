import io

import numpy as np
import pytest

import jaxformer as jf
from tests.report.runs import made_up_run

pytestmark = pytest.mark.filterwarnings("error")  # a glyph that the font lacks is only a warning
WEIGHTS = np.random.default_rng(0).random((2, 3, 4, 5))


def labels(axis):
    return [text.get_text() for text in axis.get_ticklabels()]


def shown(axes):
    return np.asarray(axes.images[0].get_array())


def test_a_heat_map_has_queries_down_and_keys_across_and_takes_any_label():
    queries, keys = ["$", r"$\frac{$", "a\nb", "  "], ["$x$", "漢", "\0\udcff", "é", "long" * 99]
    figure = jf.plots.attention(WEIGHTS[0, 0], queries, keys, title=r"$\nope$ 🙂")
    figure.savefig(io.BytesIO())
    axes = figure.axes[0]
    np.testing.assert_array_equal(shown(axes), WEIGHTS[0, 0])
    assert labels(axes.yaxis) == ["$", r"$\frac{$", r"a\nb", "␣␣"]
    assert labels(axes.xaxis) == ["$x$", r"\u6f22", r"\x00\udcff", "é", "long" * 5 + "lon…"]


def test_a_long_text_has_each_label_at_its_own_token():
    axes = jf.plots.attention(np.eye(200), range(200)).axes[0]
    assert 10 < len(labels(axes.xaxis)) <= 64 and labels(axes.xaxis) == [str(place) for place in axes.get_xticks()]


def test_a_grid_has_a_row_for_each_example_and_a_column_for_each_head():
    examples = [WEIGHTS[0, :2], WEIGHTS[1, :2, :2, :3]]
    panels = jf.plots.attention_grid(examples, ["abcd", "ef"], ["ABCDE", "FGH"]).axes[:-1]
    for axes in panels:
        place = axes.get_subplotspec()
        np.testing.assert_array_equal(shown(axes), examples[place.rowspan[0]][place.colspan[0]])
    assert len(panels) == 4 and (labels(panels[2].yaxis), labels(panels[2].xaxis)) == (list("ef"), list("FGH"))
    np.testing.assert_array_equal([shown(axes) for axes in jf.plots.attention_grid(WEIGHTS[1]).axes[:-1]], WEIGHTS[1])


def test_masks_positions_and_signed_tables():
    np.testing.assert_array_equal(shown(jf.plots.mask([[True, False]], "ab").axes[0]), [[1, 0], [1, 0]])
    table = np.sin(np.arange(60).reshape(10, 6))
    np.testing.assert_array_equal(shown(jf.plots.positions(table).axes[0]), table)
    spiked = np.where(np.arange(600).reshape(100, 6) == 7, 50, np.tile(table, (10, 1)))
    assert jf.plots.positions(spiked).axes[0].images[0].get_clim() == pytest.approx((-1, 1), abs=0.01)
    curves = jf.plots.position_curves(table, [4, 1]).axes[0].lines
    np.testing.assert_array_equal([line.get_ydata() for line in curves], table.T[[4, 1]])
    assert jf.plots.heat_map([[-1, 3, np.nan]]).axes[0].images[0].get_clim() == (-3, 3)


def test_the_schedule_is_the_rate_that_a_run_logged(trained):
    config, _, result = trained("lm")
    rates = dict(jf.plots.schedule(config).axes[0].lines[0].get_xydata())
    logged = {line["step"]: line["learning_rate"] for line in result.history if "learning_rate" in line}
    assert len(logged) == 15 and {step: rates[step] for step in logged} == pytest.approx(logged, rel=1e-5)


def test_losses_of_several_runs(tmp_path):
    first = made_up_run(tmp_path / "_$^$", {10: 4.0, 20: 3.0}, {15: 3.5}).path
    figure = jf.plots.losses(first, made_up_run(tmp_path / "b", {10: 2.0}, {}, tokens=7).path, against="tokens")
    figure.savefig(io.BytesIO())
    (axes,) = figure.axes
    assert [line.get_xydata().tolist() for line in axes.lines] == [[[1000, 4], [2000, 3]], [[1500, 3.5]], [[70, 2]]]
    assert [text.get_text() for text in axes.get_legend().texts] == [
        "_$^$, training",
        "_$^$, validation",
        "b, training",
    ]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("attention", [WEIGHTS[0]], r"shape \[3, 4, 5\]; pass \[queries, keys\]"),
        ("attention", [WEIGHTS[0, 0], "abcd"], "4 labels for 5 columns"),
        ("attention_grid", [WEIGHTS, ["abcd"]], "2 examples but 1 lists"),
        ("mask", [np.zeros((2, 2))], "pass a boolean array"),
        ("position_curves", [WEIGHTS[0, 0], [5]], "no feature 5"),
        ("schedule", ["gpt_small"], "pass a jf.Config"),
        ("losses", ["nowhere"], "nowhere has no config.json"),
    ],
)
def test_bad_input_is_refused(name, arguments, message):
    with pytest.raises(jf.InputError, match=message):
        getattr(jf.plots, name)(*arguments)
