"""A language model's sample, for a person to read."""

from typing import Any

import jax

from jaxformer.decoding import generate
from jaxformer.nn.cache import CacheUnused
from jaxformer.tasks.base import FileTask


def continuation(task: FileTask, model: Any, variables: Any, prompt: list[int], end: int | None = None) -> str:
    """The prompt and a sample of what follows it, up to the token `end`."""
    options: dict[str, Any] = {
        "max_new_tokens": task.config.train.sample_tokens,
        "key": jax.random.key(task.config.seed),
        "temperature": 0.8,
        "banned_ids": task.tokenizer.undecodable_ids(model.config.vocab_size),
        "eos_id": end,
    }
    try:
        new = generate(model, variables, prompt, **options)
    except CacheUnused:
        new = generate(model, variables, prompt, cache=False, **options)
    return task.tokenizer.decode(prompt + [token for token in new.tolist() if token != end])
