"""A token classifier's tags for words, and the entities that they mark."""

import itertools
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxformer.evaluation.inference import map_rows
from jaxformer.nn.models import TokenClassifier
from jaxformer.storage.loaded import Loaded
from jaxformer.tasks.tagging import Passages

OUTSIDE = "O"


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """(type, first word, word after the last), as conlleval reads them. A tag without a prefix marks one word."""
    found: list[tuple[str, int, int]] = []
    open_kind = None
    for index, tag in enumerate(tags):
        prefix, kind = match.groups() if (match := re.fullmatch(r"([BIMESLU])[-_](.+)", tag)) else ("S", tag)
        prefix, kind = (tag, "") if tag in ("B", "I") else (prefix, kind)
        if prefix in "IMEL" and kind == open_kind:
            found[-1] = kind, found[-1][1], index + 1
        elif tag != OUTSIDE:
            found.append((kind, index, index + 1))
        open_kind = kind if prefix in "BIM" else None
    return found


def entity_scores(wanted: Sequence[Sequence[str]], found: Sequence[Sequence[str]]) -> dict[str, Any]:
    """Micro-averaged F1 as `value`. An entity is right if its type and both its ends are."""
    true, guessed = (
        {(n, *entity) for n, tags in enumerate(side) for entity in entities(tags)} for side in (wanted, found)
    )
    right = len(true & guessed)
    return {
        "value": 2 * right / max(len(true) + len(guessed), 1),
        "precision": right / max(len(guessed), 1),
        "recall": right / max(len(true), 1),
        "entities": len(true),
    }


def _token_tags(loaded: Loaded, texts: Sequence[str], batch_size: int) -> tuple[Passages, list[list[str]]]:
    loaded.require("tagging", TokenClassifier)
    passages, names = Passages(texts, loaded.tokenizer, loaded.model.config.max_length), loaded.class_names
    logits = map_rows(lambda model, batch: model(*batch), loaded, passages.rows, passages.rows.padded, batch_size)
    classes = [row.argmax(axis=-1) for row in logits]
    return passages, [[names[classes[row][position]] for row, position in places] for places in passages.places]


def tag_words(loaded: Loaded, sentences: Sequence[Sequence[str]], batch_size: int) -> list[list[str]]:
    """The tag of each word, which is that of its first token."""
    passages, tags = _token_tags(loaded, [" ".join(words) for words in sentences], batch_size)
    return [
        [tags[index][token] if token >= 0 else OUTSIDE for token in passages.first_tokens(index, words)]
        for index, words in enumerate(sentences)
    ]


def find_entities(loaded: Loaded, texts: Sequence[str], batch_size: int) -> Iterator[str]:
    """For each text a JSON list of its entities: `type`, `text`, and `start` and `end` in characters."""
    passages, all_tags = _token_tags(loaded, texts, batch_size)
    for text, spans, tags in zip(texts, passages.spans, all_tags, strict=True):
        words, found = _words(text, spans), []
        for kind, first, stop in entities([tags[token] for token, _, _ in words]):
            start, end = words[first][1], words[stop - 1][2]
            found.append({"type": kind, "text": text[start:end], "start": start, "end": end})
        yield json.dumps(found, ensure_ascii=False)


def _words(text: str, spans: np.ndarray) -> list[tuple[int, int, int]]:
    """(first token, start, end) of each word. As in BERT, each punctuation mark or Chinese character is one."""

    def joins(character: str) -> bool:
        return unicodedata.category(character)[0] in "LMN" and not unicodedata.name(character, "").startswith("CJK")

    words: list[tuple[int, int, int]] = []
    for token, (start, end) in enumerate(spans.tolist()):
        start += len(list(itertools.takewhile(str.isspace, text[start:end])))
        last = words[-1][2] if words else -1
        if start < last or (start == last < end and joins(text[start - 1]) and joins(text[start])):
            words[-1] = *words[-1][:2], max(end, last)
        elif start < end:
            words.append((token, start, end))
    return words
