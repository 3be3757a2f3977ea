"""A language model's sample, for a person to read."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxformer.decoding import generate
from jaxformer.nn.cache import CacheUnused
from jaxformer.tasks.base import FileTask


def continuation(task: FileTask, model: Any, variables: Any, prompt: list[int], ends: Sequence[int] = ()) -> str:
    """The prompt and a sample of what follows it, up to one of the tokens `ends`."""
    options: dict[str, Any] = {
        "max_new_tokens": task.config.train.sample_tokens,
        "key": jax.random.key(task.config.seed),
        "temperature": 0.8,
        "banned_ids": task.tokenizer.undecodable_ids(model.config.vocab_size),
        "eos_id": ends,
    }
    try:
        new = generate(model, variables, prompt, **options)
    except CacheUnused:
        new = generate(model, variables, prompt, cache=False, **options)
    return task.tokenizer.decode(prompt + [token for token in new.tolist() if token not in ends])
