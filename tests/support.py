"""Small models, files and configs for the tests."""

import contextlib
import dataclasses
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import jaxformer as jf
from jaxformer.config import override

ROOT = Path(__file__).parents[1]
TASKS = ["lm", "translation", "masked_lm", "classification"]
WORDS = {"one": "eins", "two": "zwei", "three": "drei", "four": "vier", "five": "fünf"}


def small(**changes):
    return jf.ModelConfig(
        **{"vocab_size": 11, "d_model": 8, "num_heads": 2, "num_layers": 2, "max_length": 12} | changes
    )


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def random_tokens(*shape, vocab=11, seed=0):
    return np.random.default_rng(seed).integers(vocab, size=shape).astype(np.int32)


def random_variables(model, *inputs, seed=0, scale=0.4):
    """Every parameter random, so that a bias of zero or a gain of one hides nothing."""
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(model.init, jax.random.key(0), *inputs)
    return jax.tree.map(lambda x: (scale * rng.standard_normal(x.shape)).astype(np.float32), shapes)


def assert_same_bits(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def assert_close(first, second, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=tolerance, rtol=tolerance), first, second)


def write_sample_files(folder):
    rng = random.Random(0)
    sentences = [rng.choices(list(WORDS), k=rng.randint(1, 4)) for _ in range(200)]
    (folder / "text.txt").write_text("one two three four five.\n" * 120)
    (folder / "source.txt").write_text("".join(" ".join(words) + "\n" for words in sentences))
    (folder / "target.txt").write_text("".join(" ".join(map(WORDS.get, words)) + "\n" for words in sentences), "utf-8")
    rows = (f"{' '.join(words)},{'Has one' if 'one' in words else 'none'}\n" for words in sentences)
    (folder / "labels.csv").write_text("text,label\n" + "".join(rows))
    return folder


def tiny_config(task, files, **fields):
    """Fields are given as `train__steps=5`."""
    data = {
        "translation": {"path": files / "source.txt", "target_path": files / "target.txt"},
        "classification": {"path": files / "labels.csv"},
    }.get(task, {"path": files / "text.txt"})
    config = jf.Config(
        task=task,
        model=jf.ModelConfig(
            d_model=32,
            num_heads=2,
            num_layers=1,
            max_length=12,
            d_ff=64,
            dropout=0.05,
            init="xavier",
            attention_bias=False,
        ),
        data=jf.DataConfig(**data, tokenizer="bpe", bpe_vocab_size=320, length_buckets=1),
        train=jf.TrainConfig(
            steps=300,
            batch_size=16,
            precision="float32",
            log_every=20,
            eval_every=100,
            checkpoint_every=50,
            sample_tokens=0,
            check=False,  # it has tests of its own
        ),
        optimizer=jf.OptimizerConfig(learning_rate=0.01),
    )
    return changed(config, **fields)


def changed(config, **fields):
    return override(config, {name.replace("__", "."): str(value) for name, value in fields.items()})


def config_file(config, path):
    text = f"from jaxformer.config import from_dict\nget_config = lambda: from_dict({dataclasses.asdict(config)!r})\n"
    path.write_text(text, "utf-8")
    return path


def start(*arguments, env=None, **options):
    """Python in a child process."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT} | options
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=os.environ | (env or {}), **options)


def finish(process, code=0, timeout=240):
    """The (standard output, standard error) of a child that must end with `code`."""
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == code, err
    return out, err


def losses(folder):
    """metrics.jsonl without its timings."""
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if "second" not in name and name != "mfu"} for line in lines]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextlib.contextmanager
def compilations():
    """Yields the names of the programs that are compiled, or fetched from the persistent cache, within."""
    seen = []

    def note(event, _, fun_name="", **__):
        seen.extend([fun_name] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
