"""One of lm-evaluation-harness's tasks as a metric of ours. It needs the `harness` extra."""

import contextlib
import functools
import numbers
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

from jaxformer.errors import InputError, suggest
from jaxformer.evaluation.harness import HarnessModel
from jaxformer.util.files import user_path

_bundled_tasks = functools.cache(TaskManager)  # indexing them takes many seconds
_global_seeds_lock = threading.Lock()


def run_task(model: HarnessModel, wanted: str, limit: int | None, chat: bool) -> dict[str, Any]:
    """All scores of a task or group, given by its name or YAML file. `value` is the first, or SCORE of `TASK:SCORE`."""
    task, chosen = (wanted, "") if user_path(wanted).is_file() or ":" not in wanted else wanted.rsplit(":", 1)
    try:
        with _seeded_as_by_the_harness():
            loaded = _load(task)
            as_chat = {"apply_chat_template": chat, "fewshot_as_multiturn": chat}
            results = evaluate(lm=model, task_dict=loaded, limit=limit, bootstrap_iters=0, log_samples=False, **as_chat)
    except InputError:
        raise
    except Exception as error:  # of a download, a template or the task's own code
        raise InputError(f"lm-evaluation-harness cannot run {task}: {type(error).__name__}: {error}") from error
    members = {member for group in loaded["group_map"].values() for member in group}
    name, *others = (name for name in results["results"] if name not in members)
    scores = {
        key.removesuffix(",none"): float(value)
        for key, value in results["results"][name].items()
        if "," in key and isinstance(value, numbers.Real)
    }
    if others or not scores:
        raise InputError(f"{task} has no score of its own; give one of its tasks: {', '.join(loaded['tasks'])}.")
    if (chosen := chosen or next(iter(scores))) not in scores:
        raise InputError(f"{task} has no score {chosen}; {suggest(chosen, scores)}")
    examples = sum(count["effective"] for count in results["n-samples"].values())
    return {"value": scores[chosen], "score": chosen, "examples": examples} | {
        f"{name}/{key}": value for key, value in scores.items()
    }


def _load(task: str) -> Any:
    """With the defaults of `lm_eval.simple_evaluate`, which would also describe the machine at each call."""
    if (path := user_path(task)).is_file():
        loaded = TaskManager(include_defaults=False).load([str(path)])
    elif task in (manager := _bundled_tasks()).all_tasks:
        loaded = manager.load([task])
    else:
        raise InputError(
            f"{task} is neither a file nor a task of lm-evaluation-harness; `lm-eval ls tasks` lists those."
        )
    for each in loaded["tasks"].values():
        each.set_config(key="num_fewshot", value=each.get_config("num_fewshot") or 0)
        each.set_fewshot_seed(seed=DEFAULT_OTHER_SEED)
    return loaded


@contextlib.contextmanager
def _seeded_as_by_the_harness() -> Iterator[None]:
    """Some tasks shuffle with the global generators. A run's own code may use those too, so it gets them back."""
    with _global_seeds_lock:
        python_state, numpy_state = random.getstate(), np.random.get_state()
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
