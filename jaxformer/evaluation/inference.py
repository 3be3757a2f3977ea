"""Text in, text out, for each kind of model."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxformer import decoding
from jaxformer.data.chats import Message, chat_prompt
from jaxformer.data.examples import Batcher, Sequences
from jaxformer.errors import InputError
from jaxformer.nn.models import GPT, Classifier, EncoderDecoder, MaskedLM
from jaxformer.storage.loading import Loaded
from jaxformer.tasks import translation
from jaxformer.tokenization.tokenizers import MASK

log = logging.getLogger(__name__)


def continue_text(
    loaded: Loaded, prompt: str | Sequence[Message], seed: int, beams: int | None, **options: Any
) -> Iterator[str]:
    """The text that follows a prompt, or the reply to a conversation, piece by piece as it is generated."""
    loaded.require("generate", GPT)
    model, tokenizer = loaded.model, loaded.tokenizer
    ids = tokenizer.encode(prompt, add_special=True) if isinstance(prompt, str) else chat_prompt(tokenizer, prompt)
    ids = ids or [tokenizer.eos_id or 0]
    if len(ids) > model.config.max_length:
        log.warning(f"the prompt has {len(ids):,} tokens; the model sees the last {model.config.max_length:,}.")
    options |= {"banned_ids": tokenizer.undecodable_ids(model.config.vocab_size), "eos_id": tokenizer.eos_id}
    if beams is None:
        new = decoding.stream(model, loaded.variables, ids, key=jax.random.key(seed), **options)
    else:
        found = decoding.generate(model, loaded.variables, ids, beams=beams, **options).tolist()
        new = (token for token in found if token != tokenizer.eos_id)
    pieces = tokenizer.decode_stream(new, before=ids)
    space_dropped = isinstance(prompt, str) and prompt[-1:].isspace() and not tokenizer.decode(ids[-8:])[-1:].isspace()
    return _without_first_space(pieces) if space_dropped else pieces


def _without_first_space(pieces: Iterator[str]) -> Iterator[str]:
    """A tokenizer such as T5's drops a prompt's last space, so the model brings its own, which would make two."""
    yield next(filter(None, pieces), "").removeprefix(" ")
    yield from pieces


def translate(
    loaded: Loaded, lines: Sequence[str], batch_size: int, max_new_tokens: int | None = None, **options: Any
) -> list[str]:
    """One translation for each line."""
    loaded.require("translation", EncoderDecoder)
    limit = max_new_tokens or loaded.model.config.max_length
    outputs, unfinished = translation.translate(
        loaded.model, loaded.variables, loaded.tokenizer, lines, batch_size, max_new_tokens=limit, **options
    )
    if unfinished:
        log.warning(f"{unfinished:,} of {len(lines):,} outputs had not ended after {limit} tokens, and stop there.")
    return outputs


def _map_rows(function: Callable[..., Any], loaded: Loaded, texts: Sequences, batch_size: int) -> list[np.ndarray]:
    """`function(variables, tokens, mask)` for each sequence, computed in batches of like length."""
    compiled = jax.jit(function)
    results: dict[int, np.ndarray] = {}
    for indices, width in Batcher(texts.lengths, max(min(batch_size, len(texts.lengths)), 1), 3).each_once():
        results |= dict(
            zip(indices, np.asarray(compiled(loaded.variables, *texts.padded(indices, width))), strict=True)
        )
    return [results[index] for index in range(len(texts.lengths))]


def classify(loaded: Loaded, lines: Sequence[str], batch_size: int) -> list[str]:
    """One label for each line, and a blank for a blank one."""
    loaded.require("classification", Classifier)
    model, texts = loaded.model, [line.strip() for line in lines if line.strip()]
    labels = loaded.class_names
    sequences = Sequences.of_texts(texts, loaded.tokenizer, model.config.max_length, "texts")
    classes = iter(_map_rows(lambda *inputs: model.apply(*inputs).argmax(axis=-1), loaded, sequences, batch_size))
    return [labels[int(next(classes))] if line.strip() else "" for line in lines]


def fill_masks(loaded: Loaded, lines: Sequence[str], batch_size: int) -> list[str]:
    """Each line with the likeliest token in place of each [MASK]. The rest of the line is kept as it is."""
    loaded.require("filling in [MASK]", MaskedLM)
    model, tokenizer, limit = loaded.model, loaded.tokenizer, loaded.model.config.max_length
    if MASK not in tokenizer.special_tokens:
        raise InputError(f"the tokenizer of {loaded.name} has no {MASK} token.")
    mask_id = tokenizer.special_tokens[MASK]
    # Where a word's token includes the space before it, the gap has to include that space too.
    gap = re.compile((" ?" if tokenizer.joins_spaces else "") + re.escape(MASK))
    gapped = [number for number, line in enumerate(lines) if MASK in line]
    rows = [tokenizer.encode(gap.sub(MASK, lines[n]), add_special=True, parse_special=True) for n in gapped]
    if long := [number + 1 for number, row in zip(gapped, rows, strict=True) if len(row) > limit]:
        raise InputError(
            f"{len(long)} lines are over model.max_length={limit} tokens, first line {long[0]}; split them."
        )
    banned = [*tokenizer.special_tokens.values(), *tokenizer.undecodable_ids(model.config.vocab_size)]

    def likeliest(*inputs: Any) -> jax.Array:
        return jnp.argmax(decoding.ban(model.apply(*inputs), np.array(banned)), axis=-1)

    results = list(lines)
    predictions = _map_rows(likeliest, loaded, Sequences(rows, limit, "lines"), batch_size)
    for number, row, predicted in zip(gapped, rows, predictions, strict=True):
        words = ["".join(tokenizer.decode_stream([predicted[i]], row[:i])) for i, t in enumerate(row) if t == mask_id]
        if tokenizer.joins_spaces:
            words = [
                word if text[0] == " " else word.lstrip(" ")
                for word, text in zip(words, gap.findall(lines[number]), strict=True)
            ]
        first, *rest = gap.split(lines[number])
        filled = first + "".join(word + text for word, text in zip(words, rest, strict=True))
        results[number] = " ".join(filled.splitlines())
    return results
