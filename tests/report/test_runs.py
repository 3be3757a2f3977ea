import html
import shutil

import jax
import numpy as np
import pytest

from jaxformer.report import curves, write_report
from jaxformer.storage.run_folder import RunFolder
from tests.report.runs import FIXTURES, MARKUP, cells, drawn, made_up_run
from tests.support import TASKS, finish, snapshot, start


def report(run):
    write_report(run)
    return (run.path / "report.html").read_text("utf-8")


def test_a_report_draws_the_metrics_where_its_axes_say(tmp_path):
    run = made_up_run(tmp_path, {10: 4.0, 20: 3.0, 30: float("nan"), 40: 2.0}, {20: 2.5, 40: 2.75}, train__steps=50)
    page = report(run)
    train, valid = drawn(page, "Loss")
    np.testing.assert_allclose(np.vstack([train, valid]), [[10, 4], [20, 3], [40, 2], [20, 2.5], [40, 2.75]], atol=0.02)
    for title, value in {"Learning rate": 0.01, "Gradient norm": 1.5, "Tokens per second": 200}.items():
        np.testing.assert_allclose(drawn(page, title)[0][:, 1], [value] * 4, rtol=0.002)
    assert "40 of 50" in page and "<b>2.5000</b>" in page and "at step 20" in page
    assert 'class="changed"><dt>train.steps</dt><dd>50<' in page


def test_a_long_history_is_thinned_but_keeps_its_spikes(tmp_path):
    losses = dict.fromkeys(range(1, 20_001), 2.0) | {7_777: 9.0, 12_345: 1.0}
    (line,) = drawn(report(made_up_run(tmp_path, losses, {})), "Loss")
    assert len(line) < 1000
    np.testing.assert_allclose(line[[line[:, 1].argmax(), line[:, 1].argmin()]], [[7_777, 9], [12_345, 1]], rtol=0.01)


def test_a_report_loads_neither_matplotlib_nor_jax(tmp_path):
    script = "import sys; from jaxformer import report; from jaxformer.storage.run_folder import RunFolder"
    script += "; report.write_report(RunFolder(sys.argv[1]))"
    run = made_up_run(tmp_path, {1: 2.0}, {1: 2.5})
    out, _ = finish(start("-c", f"{script}; print({{'jax', 'matplotlib'}} & {{*sys.modules}})", run.path))
    assert out == "set()\n" and run.report.exists()


def test_samples_past_the_checkpoint_are_dropped_and_text_stays_text(tmp_path):
    run = made_up_run(tmp_path, {}, {}, data__path=f"{MARKUP}\udcff")
    assert "No metrics have been logged yet" in report(run)
    for step in 1, 2, 3:
        run.add_sample(step, f"{MARKUP}\n\u2028sample {step}")
    with (tmp_path / "samples.jsonl").open("a") as file:
        file.write('{"step": 4, "te')
    run.drop_metrics_after(2)
    run.add_sample(3, "written again")
    page = report(run)
    assert "<img" not in page and "<script" not in page
    assert f"{MARKUP}\n\u2028sample 2" in html.unescape(page) and "written again" in page and "sample 3" not in page


def test_a_report_names_each_different_environment(tmp_path):
    run = made_up_run(tmp_path, {}, {})
    for count in 1, 1, 3:
        run.note_environment(jax.devices()[:1] * count)
    kind, page = jax.devices()[0].device_kind, report(run)
    assert f"<td>devices</td><td>1 x {kind}</td><td>3 x {kind}</td></tr>" in page
    assert f"<td>jax</td><td>{jax.__version__}</td>" in page


@pytest.mark.parametrize("task", TASKS)
def test_runs_of_the_first_format_get_a_report(task, tmp_path):
    page = report(run := RunFolder(shutil.copytree(FIXTURES / task, tmp_path / task)))
    assert f"<b>{run.history()[-1]['valid_loss']:.4f}</b>" in page
    assert ("<figcaption>Accuracy" in page) == (task == "classification")


def test_compare_shows_best_losses_differences_and_curves(cli, tmp_path):
    made_up_run(tmp_path / "[b]a/run", {10: 4.0, 20: 3.0}, {0: 5.0, 15: 2.5, 24: 2.75}, seed=1)
    made_up_run(tmp_path / "b/run", {10: 3.5}, {}, tokens=300, optimizer__learning_rate=0.5)
    code, out, err = cli("compare", tmp_path / "[b]a/run", tmp_path / "b/run", f"--out={tmp_path}/new/page.html")
    rows = {name: row for name, row in cells(out).items() if row and name not in ("run", "field")}
    assert (code, err) == (0, "") and rows == {
        "[b]a/run": ["2.5000", "15", "3.0000", "24/1,000", "2,400", "12.0 s"],
        "b/run": ["-", "-", "3.5000", "10/1,000", "3,000", "5.0 s"],
        "seed": ["1", "0"],
        "optimizer.learning_rate": ["0.001", "0.5"],
    }
    page = (tmp_path / "new/page.html").read_text("utf-8")
    np.testing.assert_allclose(drawn(page, "Validation loss against tokens")[0][:, 0], [0, 1500, 2400], atol=1)
    np.testing.assert_allclose(
        drawn(page, "Validation loss against time")[0], [[0, 5], [7.5, 2.5], [12, 2.75]], atol=0.01
    )
    np.testing.assert_allclose(drawn(page, "Training loss against tokens")[1], [[3000, 3.5]], rtol=0.002)


@pytest.mark.parametrize(
    ("fields", "metric", "named"),
    [
        ({"data__mask_rate": 0.6}, "valid_loss", "data.mask_rate"),
        ({"data__packing": True}, "valid_loss/a", "data.packing"),
        ({"train__preference_beta": 0.5, "init_from": "b"}, "valid_loss", "init_from and train.preference_beta"),
        ({"train__label_smoothing": 0.1}, "train_loss", "train.label_smoothing"),
        ({"train__eval_tokens": 9}, "tokens_per_second", None),
        ({"model__max_length": 8}, "valid_bits_per_byte", None),
        ({"model__max_length": 8}, "train_loss", "context length"),
        ({"model__max_length": 8}, "perplexity/a", "context length"),
        ({"model__max_length": 8}, "lambada/a", None),
        ({"train__metric_examples": 8}, "lambada/a", "train.metric_examples"),
        ({"data__order": "epochs", "train__batch_size": 2, "train__label_smoothing": 0.1}, "valid_loss", None),
    ],
)
def test_a_caveat_names_what_changes_the_measure(tmp_path, fields, metric, named):
    first, second = {"task": "preference"}, {"task": "preference"} | fields
    folders = made_up_run(tmp_path / "a", {}, {}, **first).path, made_up_run(tmp_path / "b", {}, {}, **second).path
    warning = curves.caveat(curves.read_runs(folders), metric)
    assert f"their {named}, so" in warning if named else warning is None


def test_a_released_runs_tokenizer_is_the_same_when_it_is_saved_today(tmp_path):
    old, new = RunFolder(FIXTURES / "lm"), RunFolder(tmp_path)
    new.create(old.record(), old.tokenizer())
    assert old.tokenizer_hash() == new.tokenizer_hash() != RunFolder(FIXTURES / "translation").tokenizer_hash()


def test_compare_needs_no_jax_and_warns_of_unlike_losses(tmp_path):
    arguments = "compare", FIXTURES / "lm", FIXTURES / "translation", f"--out={tmp_path}/page.html"
    script = (
        "import sys, jaxformer.cli as c; sys.exit(c.main(sys.argv[1:]) or bool({'jax', 'matplotlib'} & {*sys.modules}))"
    )
    out, err = finish(start("-c", script, *arguments))
    assert cells(out)["task"] == ["lm", "translation"] and "differ in their task and data" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no run was given"),
        (["run", "typo"], "typo has no config.json"),
        (["run", FIXTURES / "export"], "is a model, not a run"),
        (["run", "--out=run/config.json"], "exists and is not a page"),
        (["run", "--metric=train_los"], "did you mean train_loss"),
        (["run", "--out=run"], "exists and is not a page"),
        (["run", "--out=run/config.json/page.html"], "choose another --out"),
    ],
)
def test_compare_refuses_bad_input(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    made_up_run("run", {1: 2.0}, {})
    before = snapshot(tmp_path)
    code, out, err = cli("compare", *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1) and message in err and snapshot(tmp_path) == before
