"""The parts that a user brings to a run, and what its record says of them."""

from typing import Any, NamedTuple

import optax

from jaxformer.config import Config
from jaxformer.params import weights
from jaxformer.storage.loaded import Loaded
from jaxformer.storage.loading import describe_custom
from jaxformer.storage.run_folder import Record
from jaxformer.tasks import GRPO, TASKS, Task
from jaxformer.tasks.base import OnPolicy
from jaxformer.training.frozen import Frozen, open_named
from jaxformer.training.identity import Hashes, identify
from jaxformer.util.files import user_path
from jaxformer.util.reuse import once


class Parts(NamedTuple):
    """What the user passed to `jf.train`. None stands for the stock part."""

    model: Any = None
    task: Task | type[Task] | None = None
    optimizer: optax.GradientTransformation | None = None


def custom_parts(model: Any, task: Task | None, optimizer: Any, frozen: dict[str, Frozen]) -> dict[str, str]:
    """What a message calls each part that is not the stock one."""
    settings = task.settings() if isinstance(task, OnPolicy) else {}
    listed = ", ".join(f"{name}={value}" for name, value in settings.items())
    parts = {
        "task": task and type(task).__name__ + (listed and f"({listed})"),
        "optimizer": optimizer and "an optax transformation",
        "model": describe_custom(model),
    }
    for name, (_, variables) in frozen.items():
        if variables is not None:
            parts[f"frozen model {name}"] = f"the one with the hash {weights.digest(variables)[:16]}"
    return {part: description for part, description in parts.items() if description}


def part_hashes(
    config: Config,
    model: Any,
    task: Task,
    parts: Parts,
    frozen: dict[str, Frozen],
    source: Loaded | None,
    stored: Record | None,
) -> dict[str, Hashes]:
    """Of the user's own parts, and of the weights of a local `init_from`."""
    own = {"model": describe_custom(model) and model, "optimizer": parts.optimizer}
    own |= {
        "task": type(task) not in (GRPO, *TASKS.values()) and task,
        "reward": isinstance(task, GRPO) and task.reward,
    }
    own |= {f"frozen model {name}": describe_custom(other) and other for name, (other, _) in frozen.items()}
    identity = {name: identify(part) for name, part in own.items() if part not in (None, False)}
    # On the hub, a commit pins the weights. A branch, and a run whose source is gone, rest on their own.
    name, is_branch = config.init_from, stored is not None and stored.origin
    if name is None or is_branch or not (user_path(name) / "config.json").is_file():
        return identity | {x: hashes for x, hashes in (stored.identity if stored else {}).items() if x == "init_from"}

    def of_weights() -> Hashes:
        return {"weights": weights.digest((source or open_named(name, parts.model, planned=False)).variables)[:16]}

    return identity | {"init_from": once(("weights", name), of_weights)}


def validation_of(task: Task, stock_task: type) -> str | None:
    """The class that defines it, unless that is the config's own task. Of GRPO, it is the reward."""
    if isinstance(task, GRPO):
        return f"the reward {'/'.join(identify(task.reward).values())}"
    hooks = {"loss", "token_loss", "valid_batches", "scored_validation"}
    kinds = [kind for kind in type(task).__mro__ if kind is stock_task or not hooks.isdisjoint(vars(kind))]
    kind = next((kind for kind in kinds if not vars(kind).get("validates_as_base")), type(task))
    return None if kind is stock_task else kind.__name__
