"""The tables of `jaxformer inspect`: modules, parameters, FLOPs and memory, from shapes alone."""

import collections
import dataclasses
import itertools
import re
import sys
import tempfile
from typing import Any

import jax
import numpy as np

from jaxformer.config import Config
from jaxformer.distributed import memory
from jaxformer.errors import InputError
from jaxformer.nn.models import Decoder, EncoderDecoder
from jaxformer.ops.compute import Compute
from jaxformer.params import lora, weights
from jaxformer.report.tables import Table, abbreviated
from jaxformer.storage.outline import adapted_shapes, open_outline
from jaxformer.storage.run_folder import RunFolder
from jaxformer.training import flops
from jaxformer.training.dispatch import Dispatcher
from jaxformer.training.experiment import set_up
from jaxformer.training.optimizer import make_optimizer

DEFAULT_LENGTH = 2048
# The parts of parameters' names, in the order of the forward pass.
_ORDER = (
    *("tokens", "types", "stack", "encoder", "decoder", "positions", "embedding_norm", "block_"),
    *("attention_norm", "attention", "cross_attention_norm", "cross_attention", "feed_forward_norm", "feed_forward"),
    *("query", "query_norm", "key", "key_norm", "value", "gate", "hidden", "output"),
    *("final_norm", "pooler", "transform", "head", "classifier", "kernel", "gain"),
)


def print_model(source: str, length: int | None) -> None:
    """A stored model. A run's own config says what is trainable, and with which optimiser."""
    found = open_outline(source)
    config = found.config or Config(model=found.model.config)
    usual = config.sequence_length if found.config else min(config.model.max_length, DEFAULT_LENGTH)
    _print_tables(found.model, found.variables["params"], config, length or usual)


def print_config(config: Config, length: int | None, devices: int | None) -> None:
    """What `jf.train` would build, and what a step of it needs on so many devices. The data is read."""
    if devices is not None and devices > jax.device_count():
        raise InputError(f"there are {jax.device_count()} devices; JAX_PLATFORMS=cpu lets inspect simulate {devices}.")
    with tempfile.TemporaryDirectory() as unused:
        experiment = set_up(config, RunFolder(unused), None, None, None, plan_for=jax.devices()[:devices])
    config, model, layout = experiment.record.config, experiment.steps.model, experiment.layout
    _print_tables(model, adapted_shapes(model, config.train), config, length or config.sequence_length)
    sys.stdout.flush()  # compiling the train step of a large model takes a while
    needed, share = memory.least_activation_bytes(config, layout.size), ""
    if can_draw_a_batch := needed <= (memory.capacity(layout.devices[:1]) or needed):
        needed = memory.program_bytes(Dispatcher(experiment.steps, experiment.shapes).largest_program())
        share = f", {_size(memory.tree_bytes(layout.placed(experiment.shapes)))} of it for weights and optimiser state"
    simulated = layout.size > 1 and layout.devices[0].platform == "cpu"
    room = None if simulated else memory.capacity(layout.devices)
    print(
        f"\nTraining needs {'about' if can_draw_a_batch else 'at least'} {_size(needed)} on each of {layout}, "
        f"for batches of {config.train.batch_size:,} in {model.compute.precision}{share}."
        + ("" if room is None else f" Each has {_size(room)}{', so it does not fit' if needed > room else ''}.")
        + (" That is the CPU compiler's figure; a GPU's or TPU's will differ." if simulated else "")
    )


def _print_tables(model: Any, params: Any, config: Config, length: int) -> None:
    if model.config.positions == "learned" and length > model.config.max_length:
        raise InputError(f"--length={length} is more than model.max_length={model.config.max_length}; lower it.")
    trainable = lora.trainable(params, config.train)
    costs = _costs(model.clone(compute=Compute()), params, trainable, config, length)
    print(f"{type(model).__name__}\n")
    _modules(params, trainable).print()
    print()
    costs.print()


@dataclasses.dataclass(frozen=True)
class _Module:
    name: str
    shapes: str
    size: int
    trainable: int


def _modules(params: Any, trainable: Any) -> Table:
    """A row for each module. Neighbouring blocks that are alike share their rows, which count all of them."""
    flat, learned = weights.flatten(params), weights.flatten(trainable)
    blocks: dict[tuple[str, str], list[_Module]] = collections.defaultdict(list)
    for path, group in itertools.groupby(sorted(flat, key=_rank), lambda name: name.rpartition("/")[0]):
        names = list(group)
        shapes = ", ".join(f"{name.rpartition('/')[2]} {list(flat[name].shape)}" for name in names)
        sizes = (sum(tree[name].size for name in names if name in tree) for tree in (flat, learned))
        start, number, rest = re.findall(r"^(.*?block_|.*)(\d*)(.*)", path)[0]
        blocks[start, number].append(_Module(rest, shapes, *sizes))

    rows = []
    for (start, modules), alike in itertools.groupby(blocks, lambda place: (place[0], blocks[place])):
        numbers = [number for _, number in alike]
        count, span = len(numbers), numbers[0] if len(numbers) == 1 else f"{{{numbers[0]}..{numbers[-1]}}}"
        rows += [[start + span + m.name, m.shapes, f"{count * m.size:,}", f"{count * m.trainable:,}"] for m in modules]
    rows.append(["total", "", *(f"{sum(x.size for x in tree.values()):,}" for tree in (flat, learned))])
    return Table(["module", "shapes", "parameters", "trainable"], rows, numbers_from=2)


def _rank(name: str) -> list[tuple[int, int, str]]:
    parts = [re.findall(r"^(.*?)(\d*)$", part)[0] for part in name.split("/")]
    ranks = [(_ORDER.index(word) if word in _ORDER else len(_ORDER), int(number or 0), word) for word, number in parts]
    return [*ranks[:-1], (-1, 0, ""), ranks[-1]]  # a module's own parameters come before its submodules'


def _costs(model: Any, params: Any, trainable: Any, config: Config, length: int) -> Table:
    tokens = jax.ShapeDtypeStruct((1, length), np.int32)
    inputs, counted, sequence = [tokens], length, f"{length:,} tokens"
    if isinstance(model, EncoderDecoder):
        inputs, counted, sequence = [tokens, tokens], 2 * length, f"{length:,} source and {length:,} target tokens"
    elif isinstance(model, Decoder):
        inputs.append(jax.ShapeDtypeStruct((1, length, model.config.d_model), np.float32))

    def forward(params: Any, *inputs: Any) -> Any:
        return model.apply({"params": params}, *inputs)

    backward = jax.grad(lambda part, params, *inputs: forward(weights.overlay(params, part), *inputs).sum())
    passes = {
        "forward": flops.count(forward, params, *inputs),
        "forward and backward": flops.count(backward, trainable, params, *inputs),
    }
    state = jax.eval_shape(make_optimizer(config.optimizer, config.train.steps).init, trainable)
    sizes = {
        "weights, in float32": memory.tree_bytes(params),
        "weights and one forward pass": memory.program_bytes(
            jax.jit(forward, keep_unused=True).lower(params, *inputs).compile()
        ),
        f"weights, gradients and {config.optimizer.name} state": memory.tree_bytes((params, trainable, state)),
    }
    rows = [[f"FLOPs per token, {name}", f"{round(total / counted):,}"] for name, total in passes.items()]
    rows += [[f"memory: {name}", _size(size)] for name, size in sizes.items()]
    return Table([f"for a sequence of {sequence}", ""], rows, numbers_from=1)


def _size(count: int) -> str:
    return re.sub(r"[kMGT]?$", r" \g<0>B", abbreviated(count), count=1)
