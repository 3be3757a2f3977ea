"""Time and peak memory of a training step: jaxformer's real trainer against PyTorch, on GPT-2's architecture.

python benchmarks/step_time.py [--shapes tiny mid] [--peers eager bfloat16 compile compile-bfloat16]
"""

import contextlib
import dataclasses
import io
import statistics
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import common
import numpy as np
import tyro


class Shape(NamedTuple):
    layers: int
    heads: int
    width: int
    vocab: int
    length: int
    batch: int
    steps_per_turn: int


SHAPES = {
    "tiny": Shape(4, 4, 128, 65, 64, 12, 40),
    "mid": Shape(6, 6, 384, 65, 256, 8, 3),
    "bpe": Shape(4, 4, 256, 50304, 128, 8, 3),
    "124M": Shape(12, 12, 768, 50304, 1024, 1, 1),
    "124M-accelerator": Shape(12, 12, 768, 50304, 1024, 16, 10),
}


def random_rows(shape: Shape, step: int) -> np.ndarray:
    return np.random.default_rng(step).integers(shape.vocab, size=(shape.batch, shape.length + 1))


def run_jaxformer(shape: Shape, precision: Any, workdir: str) -> None:
    import jaxformer as jf

    class RandomTokens(jf.LanguageModeling):
        fingerprint, setup = jf.Task.fingerprint, jf.Task.setup

        def train_batch(self, step: int) -> dict[str, np.ndarray]:
            rows = random_rows(shape, step).astype(np.int32)
            return {"inputs": rows[:, :-1], "targets": rows[:, 1:], "weights": rows[:, 1:] >= 0}

    sizes = {"num_layers": shape.layers, "num_heads": shape.heads, "d_model": shape.width}
    never = 10**6
    config = jf.Config(
        model=jf.preset("gpt2", **sizes, vocab_size=shape.vocab, max_length=shape.length),
        train=jf.TrainConfig(
            steps=never,
            batch_size=shape.batch,
            precision=precision,
            log_every=shape.steps_per_turn,
            eval_every=never,
            checkpoint_every=never,
        ),
        optimizer=jf.OptimizerConfig(warmup=0.0),
    )

    def end_turn(step: int, metrics: dict[str, float], variables: Any) -> None:
        common.report(shape.batch * shape.length / metrics["tokens_per_second"])

    with contextlib.redirect_stderr(io.StringIO()):
        jf.train(config, workdir, task=RandomTokens(), callbacks=[end_turn])


def run_pytorch(shape: Shape, mode: str) -> None:
    import torch
    import torch_gpt

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch_gpt.TorchGPT(*shape[:5]).to(device)
    optimizer = torch_gpt.adamw(model, 1e-3, 0.95)
    forward = torch.compile(model) if "compile" in mode else model

    def steps() -> None:
        for step in range(shape.steps_per_turn):
            rows = torch.from_numpy(random_rows(shape, step)).to(device)
            with torch.autocast(device, torch.bfloat16, enabled="bfloat16" in mode):
                loss = forward(rows[:, :-1], rows[:, 1:])
            torch_gpt.update(model, optimizer, loss)
        loss.item()

    common.serve(steps, per=shape.steps_per_turn)


@dataclasses.dataclass
class Benchmark:
    shapes: tuple[str, ...] = ("tiny", "mid", "bpe", "124M")
    """Or 124M-accelerator."""
    peers: tuple[str, ...] = ("eager", "bfloat16") if "avx512_bf16" in common.cpu_description() else ("eager",)
    """PyTorch's modes: eager, bfloat16, compile, compile-bfloat16. Add +hugepages to give one our allocator setting."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """jaxformer's train.precision."""
    rounds: int = 5

    def rows(self) -> Iterator[list[str]]:
        yield [
            "shape",
            *(f"{side}: ms; peak MB" for side in ("jaxformer", *self.peers)),
            "speed-up over each",
            "over best",
        ]
        ratios = []
        for name in self.shapes:
            with tempfile.TemporaryDirectory() as workdir:
                sides = {"jaxformer": ([__file__, "worker", name, self.precision, workdir], True)}
                sides |= {mode: ([__file__, "worker", name, mode], "+hugepages" in mode) for mode in self.peers}
                results = common.take_turns(sides, self.rounds)
            ours, *theirs = (statistics.median(seconds) for seconds, _ in results.values())
            ratios.append([seconds / ours for seconds in (*theirs, min(theirs))])
            cells = [f"{common.spread(seconds, 1000)}; {peak / 1e6:,.0f}" for seconds, peak in results.values()]
            yield [name, *cells, *_ratios(ratios[-1])]
        means = [statistics.geometric_mean(column) for column in zip(*ratios, strict=True)]
        yield ["geometric mean", *[""] * (1 + len(self.peers)), *_ratios(means)]


def _ratios(values: list[float]) -> list[str]:
    return [", ".join(f"{value:.2f}" for value in values[:-1]), f"{values[-1]:.2f}"]


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["worker", name, precision, workdir]:
            run_jaxformer(SHAPES[name], precision, workdir)
        case ["worker", name, mode]:
            run_pytorch(SHAPES[name], mode)
        case _:
            benchmark = tyro.cli(Benchmark, description=__doc__)
            print(common.machine("torch"))
            common.print_table(benchmark.rows())
