"""The first example as the model will see it, for the log."""

import itertools
import logging
from collections.abc import Iterable

from jaxformer.tokenization.tokenizers import Tokenizer

log = logging.getLogger(__name__)

PARTS, CHARACTERS = 8, 300


def stretches(ids: Iterable[int], counted: Iterable[object]) -> list[tuple[list[int], bool]]:
    """`ids` in runs, each with whether the loss counts it."""
    runs = itertools.groupby(zip(ids, counted, strict=True), lambda pair: bool(pair[1]))
    return [([int(token) for token, _ in run], counts) for counts, run in runs]


def show_example(tokenizer: Tokenizer, *parts: tuple[Iterable[int] | str, bool]) -> None:
    """Log ids or text on one line. The parts that come with True are what the loss counts."""
    shown, before, unknown = [], list[int](), set(tokenizer.undecodable_ids(tokenizer.vocab_size))
    for content, counts in parts[:PARTS]:
        if isinstance(content, str):
            text, before = content, []
        else:
            ids = [int(token) for token in content if token not in unknown]
            text, before = tokenizer.decode(before + ids)[len(tokenizer.decode(before)) :], ids[-8:]
        if len(text) > CHARACTERS:
            text = f"{text[: CHARACTERS // 2]} ... {text[-CHARACTERS // 2 :]}"
        text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
        shown.append(f"«{text}»" if counts else text)
    legend = ", with the loss on what is in «»" if any(counts for _, counts in parts) else ""
    log.info(f"first example{legend}: {''.join(shown)}{' ...' * (len(parts) > PARTS)}")
