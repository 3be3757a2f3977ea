"""All that is worth knowing from a few minutes on a GPU or TPU: first whether training is right, then how fast it is.

python benchmarks/accelerator.py [--out accelerator.json] [--small]

It is offline: tokens and weights are random. Each stage runs in a process of its own, with the device to itself, and
the JSON is rewritten after each. A stage that fails or outlasts --minutes is recorded so, and the exit code is 1.
"""

import contextlib
import dataclasses
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import common
import numpy as np
import step_time
import tyro
from step_time import Shape

from jaxformer.util.files import write_text

GPT2, SMALL = Shape(12, 12, 768, 50304, 1024, 32, 10), Shape(1, 2, 32, 256, 160, 2, 2)
PROMPT, NEW_TOKENS = 16, 128
WARM_UPS = 2  # the second turn still records CUDA graphs, and counts the step's FLOPs for the log
GRADIENT_TOLERANCE = 0.05  # of its norm, between bfloat16 on the fast path and float32 on the plain one


def run_checks(length: int) -> None:
    """Prints each check's result, for a small GPT on the trainer's own fast paths."""
    import jax
    import optax

    import jaxformer as jf
    from jaxformer.ops.attend import recording_choices
    from jaxformer.training.fast_paths import choose_fast_paths

    class Counting(jf.Task):
        def train_batch(self, step: int) -> dict[str, np.ndarray]:
            starts = np.random.default_rng(step).integers(64, size=(self.config.train.batch_size, 1))
            return {"tokens": (starts + np.arange(length + 1)) % 64}

        def valid_batches(self) -> list[dict[str, np.ndarray]]:
            return [self.train_batch(10**6)]

        def loss(self, model: Any, batch: Any, train: bool) -> dict[str, Any]:
            losses = jf.nn.cross_entropy(model(batch["tokens"][:, :-1], train=train), batch["tokens"][:, 1:])
            return {"loss": losses.sum(), "weight": losses.size}

    def stop_late(step: int, *_: Any) -> None:
        if step > 20:
            raise StopIteration

    config = jf.Config(
        model=jf.preset("gpt2", vocab_size=64, d_model=128, num_heads=2, num_layers=2, max_length=length),
        train=jf.TrainConfig(
            steps=40, batch_size=2 * jax.device_count(), log_every=5, checkpoint_every=20, deterministic=True
        ),
        optimizer=jf.OptimizerConfig(learning_rate=3e-3),
    )
    with tempfile.TemporaryDirectory() as folder:
        unbroken = jf.train(config, f"{folder}/unbroken", task=Counting())
        with contextlib.suppress(StopIteration):
            jf.train(config, f"{folder}/broken", task=Counting(), callbacks=[stop_late])
        resumed = jf.train(config, f"{folder}/broken", task=Counting())
    gap = max(np.abs(x).max() for x in jax.tree.leaves(optax.tree.sub(resumed.variables, unbroken.variables)))
    first, last = unbroken.history[0]["train_loss"], unbroken.metrics["valid_loss"]

    compute = choose_fast_paths(config, jax.local_devices()[0]).compute
    tokens = np.random.default_rng(0).integers(64, size=(3, length - 1))
    real = np.stack([np.arange(length - 1) >= 0, np.arange(length - 1) >= 9, np.arange(length - 1) < length // 2])

    def gradient(compute: Any) -> Any:
        def loss(variables: Any) -> Any:
            logits = jf.GPT(config.model, compute).apply(variables, tokens, real)
            return jf.nn.cross_entropy(logits, tokens[:, ::-1]).mean(where=real)

        return jax.jit(jax.grad(loss))(unbroken.variables)

    with recording_choices() as choices:
        fast = gradient(compute)
    plain, path = gradient(jf.nn.Compute()), choices[0].path
    error = float(optax.tree.norm(optax.tree.sub(fast, plain)) / optax.tree.norm(plain))
    fused_if_possible = compute.target.attention_kernel in (None, path)
    checks = {
        "the loss falls": {"passed": last < first / 2, "first": first, "last": last},
        "the fast attention equals the plain path": {
            "passed": fused_if_possible and error < GRADIENT_TOLERANCE,
            "attention": path,
            "precision": compute.precision,
            "relative_gradient_error": error,
        },
        "a resumed run equals an unbroken one": {"passed": bool(gap == 0), "largest_difference": float(gap)},
    }
    print(json.dumps(checks))


def decode_with_jaxformer(shape: Shape, batch: int) -> None:
    import jax

    import jaxformer as jf

    config, _ = step_time.jaxformer_parts(shape)
    precision = "bfloat16" if jax.default_backend() != "cpu" and jf.nn.Compute().target.fast_bfloat16 else "float32"
    model, prompts = jf.GPT(config.model, jf.nn.Compute(precision, True)), np.ones((batch, PROMPT), np.int32)
    variables = jax.jit(model.init)(jax.random.key(0), prompts)
    common.serve(
        lambda: jf.generate(model, variables, prompts, max_new_tokens=NEW_TOKENS, temperature=0).block_until_ready()
    )


def decode_with_transformers(shape: Shape, batch: int, mode: str) -> None:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    sizes = {"n_layer": shape.layers, "n_head": shape.heads, "n_embd": shape.width, "n_positions": shape.length}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, vocab_size=shape.vocab, eos_token_id=None))
    model = model.eval().to("cuda", torch.bfloat16) if torch.cuda.is_available() else model.eval()
    prompts = torch.ones((batch, PROMPT), dtype=torch.long, device=model.device)
    options: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    if mode == "compile":  # on a GPU, `generate` compiles its step with CUDA graphs when the cache is static
        options["cache_implementation"] = "static"
    common.serve(lambda: model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)[0, -1].item())


@dataclasses.dataclass
class Benchmark:
    out: Path = Path("accelerator.json")
    small: bool = False
    """A tiny model, to try this script on a CPU."""
    batch: int | None = None
    """Sequences in a training step, over all devices. By default 32, which needs about 40 GB for PyTorch."""
    rounds: int = 5
    minutes: float = 7.5
    """The limit for all stages together."""

    def run(self) -> bool:
        """Whether all went well."""
        self.deadline = time.monotonic() + 60 * self.minutes
        shape = SMALL if self.small else GPT2
        shape = shape._replace(batch=self.batch or shape.batch)
        self.results: dict[str, Any] = {"machine": common.machine(), "shape": shape._asdict(), "rounds": self.rounds}
        self.stage("checks", [__file__, "checks", SMALL.length if self.small else 256], json.loads)
        checks = self.results["checks"]
        if "error" in checks or not all(check["passed"] for check in checks.values()):
            return False
        peers = common.pytorch_takes_part()
        self.results["peers"] = common.versions("torch", "transformers") if peers else "none on this device"
        self.train(shape, peers)
        self.decode(shape, peers)
        return not any(isinstance(result, dict) and "error" in result for result in self.results.values())

    def train(self, shape: Shape, peers: bool) -> None:
        from jaxformer.training import flops

        tokens, peak = shape.batch * shape.length, flops.peak(common.accelerator() or "cpu", "bfloat16")
        # As in the trainer's log and the published figures, attention counts in full.
        step_flops = shape.flops + 6 * shape.layers * shape.length * shape.width * tokens

        def figures(output: str, devices: int) -> dict[str, Any]:
            found = rates(output, tokens)
            mfu = peak and found["tokens_per_second"] / tokens * step_flops / (peak * devices)
            return found | {"devices": devices, "mfu": mfu}

        with tempfile.TemporaryDirectory() as workdir:
            command, _ = step_time.jaxformer_side(shape, workdir)
            self.stage("training: jaxformer", command, functools.partial(figures, devices=common.device_count()))
        if peers:
            mode = "compile-bfloat16" if "bfloat16" in common.torch_modes() else "compile"
            command = [step_time.__file__, "pytorch", json.dumps(shape), mode]
            self.stage(f"training: PyTorch, {mode}", command, functools.partial(figures, devices=1))

    def decode(self, shape: Shape, peers: bool) -> None:
        """The slowest to start comes last, in case the time runs out."""
        for side in ("jaxformer", "eager", "compile") if peers else ("jaxformer",):
            for batch in (2,) if self.small else (1, 16):
                name = f"decoding, batch {batch}: {side if side == 'jaxformer' else f'Transformers, {side}'}"
                command = [__file__, "decode", json.dumps(shape), batch, side]
                self.stage(name, command, functools.partial(rates, tokens=batch * NEW_TOKENS))

    def stage(self, name: str, arguments: list[Any], read: Callable[[str], Any]) -> None:
        """Run a worker through the warm-ups and the rounds, and record what `read` makes of its output."""
        start = time.monotonic()
        options: dict[str, Any] = {"input": "\n" * (WARM_UPS - 1 + self.rounds), "capture_output": True, "text": True}
        environment = common.environment(huge_pages=False) | {"HF_HUB_OFFLINE": "1"}
        try:
            command = [sys.executable, *map(str, arguments)]
            done = subprocess.run(command, env=environment, timeout=max(self.deadline - start, 0.1), **options)
            self.results[name] = {"error": done.stderr[-2000:]} if done.returncode else read(done.stdout)
        except subprocess.TimeoutExpired:
            self.results[name] = {"error": f"the {self.minutes} minutes were over"}
        print(f"{name} ({time.monotonic() - start:.0f} s): {json.dumps(self.results[name])}", flush=True)
        write_text(self.out, json.dumps(self.results, indent=2) + "\n")


def rates(output: str, tokens: int) -> dict[str, Any]:
    """From a worker's lines of (seconds, peak bytes)."""
    seconds, peaks = zip(*map(json.loads, output.splitlines()[WARM_UPS:]), strict=True)
    each = [tokens / time for time in seconds]
    return {"tokens_per_second": statistics.median(each), "range": [min(each), max(each)], "peak_bytes": peaks[-1]}


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["checks", length]:
            run_checks(int(length))
        case ["decode", shape, batch, "jaxformer"]:
            decode_with_jaxformer(Shape(*json.loads(shape)), int(batch))
        case ["decode", shape, batch, mode]:
            decode_with_transformers(Shape(*json.loads(shape)), int(batch), mode)
        case _:
            sys.exit(not tyro.cli(Benchmark, description=__doc__).run())
