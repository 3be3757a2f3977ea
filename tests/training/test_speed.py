"""What makes the trainer fast, and what it says of its speed. Nothing here is timed."""

import dataclasses
import gzip
import json

import jax
import numpy as np
import pytest

import jaxformer as jf
from jaxformer.distributed import memory
from jaxformer.storage.run_folder import RunFolder
from jaxformer.training import flops
from jaxformer.training.dispatch import Dispatcher
from jaxformer.training.experiment import set_up
from tests.support import TASKS, assert_same_bits, tiny_config


def experiment(config, folder, task=None):
    return set_up(config, RunFolder(folder), None, task, None)


def test_a_step_updates_the_state_in_place(files, tmp_path):
    found = experiment(tiny_config("lm", files), tmp_path)
    use = Dispatcher(found.steps, found.shapes).largest_program().memory_analysis()
    assert use.alias_size_in_bytes >= memory.tree_bytes(found.shapes)


@pytest.mark.parametrize(("platform", "kernel"), [("tpu", "splash"), ("cuda", None)])
def test_the_whole_train_step_lowers_for_accelerators(files, tmp_path, monkeypatch, platform, kernel):
    """JAX does not lower cuDNN's kernel without a GPU, so CUDA gets the path that it falls back to."""
    fields = {"model__max_length": 128, "model__dropout": 0, "train__precision": "bfloat16", "optimizer__name": "muon"}
    found = experiment(tiny_config("lm", files, **fields), tmp_path)
    compute = dataclasses.replace(found.steps.model.compute, attention_kernel=kernel)
    steps = dataclasses.replace(found.steps, model=found.steps.model.clone(compute=compute))
    batches = jax.tree.map(lambda x: x[None, None, None], steps.task.train_batch(0))
    monkeypatch.setattr(jax, "default_backend", lambda: platform.replace("cuda", "gpu"))
    traced = jax.jit(steps.run).trace(found.shapes, batches, (np.int32(0), np.int32(1)))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("tpu_custom_call" in text) == (kernel == "splash") and "xbf16>" in text


def test_utilisation_is_logged_only_from_a_known_peak(files, tmp_path, monkeypatch, trained):
    assert "mfu" not in trained("lm")[2].metrics
    assert flops.peak("NVIDIA H200", "bfloat16") and not flops.peak("NVIDIA H200", "float32")
    monkeypatch.setattr(flops, "peak", lambda *_: 1e12)
    result = jf.train(tiny_config("lm", files, train__steps=4), tmp_path)
    vocab, line = result.model.config.vocab_size, result.metrics
    per_token = 6 * (4 * 32 * 32 + 2 * 32 * 64 + 32 * vocab) + 12 * 32 * 12
    assert line["mfu"] == pytest.approx(per_token * line["tokens_per_second"] / 1e12)


def test_the_profile_flag_captures_a_trace_of_steps(files, tmp_path, messages):
    jf.train(tiny_config("lm", files, train__steps=4), tmp_path, profile=True)
    assert any(text.startswith("a trace of steps 2 to") for text in messages)
    (path,) = (tmp_path / "profile").rglob("perfetto_trace.json.gz")
    assert any("fusion" in event.get("name", "") for event in json.load(gzip.open(path))["traceEvents"])  # noqa: SIM115


@pytest.mark.parametrize("name", TASKS)
def test_a_process_gets_the_same_rows_without_the_others(files, tmp_path, name):
    task = experiment(tiny_config(name, files), tmp_path).steps.task
    assert_same_bits(task.train_rows(3, slice(8, 12)), jax.tree.map(lambda x: x[8:12], task.train_batch(3)))


def test_a_subclass_that_changes_the_batch_is_heard_on_every_process(files, tmp_path):
    class Reversed(jf.LanguageModeling):
        def train_batch(self, step):
            return jax.tree.map(lambda x: x[::-1], super().train_batch(step))

    task = experiment(tiny_config("lm", files), tmp_path, Reversed()).steps.task
    assert_same_bits(task.train_rows(0, slice(0, 8)), jax.tree.map(lambda x: x[:8], task.train_batch(0)))


def test_the_report_follows_each_evaluation_and_a_stop(files, tmp_path):
    config, seen = tiny_config("lm", files, train__eval_every=20, train__sample_tokens=4), {}

    def watch(step, metrics, variables):
        seen[step] = (tmp_path / "report.html").read_text() if step > 20 else ""
        if step == 60:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jf.train(config, tmp_path, callbacks=[watch])
    assert "20 of 300" in seen[40] and "40 of 300" in seen[60]
    page = (tmp_path / "report.html").read_text()
    assert "60 of 300" in page and jax.__version__ in page and list(RunFolder(tmp_path).samples()) == [20, 40]
