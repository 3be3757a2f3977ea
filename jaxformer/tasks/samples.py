"""A language model's sample, for a person to read."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxformer.decoding import generate
from jaxformer.nn.cache import CacheUnused
from jaxformer.tasks.base import FileTask


def generate_any(*arguments: Any, **options: Any) -> jax.Array:
    """`generate`, without the KV cache if the model's attention cannot use one."""
    try:
        return generate(*arguments, **options)
    except CacheUnused:
        return generate(*arguments, cache=False, **options)


def reply_sample(task: FileTask, model: Any, variables: Any, prompt: list[int]) -> str:
    """The prompt and a sample of a reply, up to its end."""
    return continuation(task, model, variables, prompt, task.tokenizer.stop_ids_below(model.config.vocab_size))


def continuation(task: FileTask, model: Any, variables: Any, prompt: list[int], ends: Sequence[int] = ()) -> str:
    """The prompt and a sample of what follows it, up to one of the tokens `ends`."""
    options: dict[str, Any] = {
        "max_new_tokens": task.config.train.sample_tokens,
        "key": jax.random.key(task.config.seed),
        "temperature": 0.8,
        "banned_ids": task.tokenizer.undecodable_ids(model.config.vocab_size),
        "eos_id": ends,
    }
    new = generate_any(model, variables, prompt, **options)
    return task.tokenizer.decode(prompt + [token for token in new.tolist() if token not in ends])
