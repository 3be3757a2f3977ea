"""A language model's sample, for a person to read."""

from typing import Any

import jax

from jaxformer.decoding import generate
from jaxformer.tasks.base import FileTask


def continuation(task: FileTask, model: Any, variables: Any, prompt: list[int], to_end: bool = False) -> str:
    """The prompt and a sample of what follows it. With `to_end`, an end token stops that, as it does a reply."""
    options: dict[str, Any] = task.tokenizer.vocabulary_rules(model.config.vocab_size) | (
        {} if to_end else {"eos_id": ()}
    )
    options |= {"max_new_tokens": task.config.train.sample_tokens, "temperature": 0.8}
    new = generate(model, variables, prompt, key=jax.random.key(task.config.seed), **options)
    return task.tokenizer.decode(prompt + [token for token in new.tolist() if token not in options["eos_id"]])
