"""A token classifier's tags for words, and the entities that they mark."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from jaxformer.evaluation.inference import map_rows
from jaxformer.nn.models import TokenClassifier
from jaxformer.storage.loaded import Loaded
from jaxformer.tasks.tagging import Passages, inner_tags, split_tag

OUTSIDE = "O"


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """(type, first word, word after the last), as conlleval reads them."""
    found: list[tuple[str, int, int]] = []
    open_kind = None
    for index, tag in enumerate(tags):
        prefix, kind = split_tag(tag)
        if prefix in "IMEL" and kind == open_kind:
            found[-1] = kind, found[-1][1], index + 1
        elif tag != OUTSIDE:
            found.append((kind, index, index + 1))
        open_kind = kind if prefix in "BIM" and tag != OUTSIDE else None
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
    inner = inner_tags(loaded.class_names)
    for index, (text, tags) in enumerate(zip(texts, all_tags, strict=True)):
        words: list[tuple[str, int, int]] = []
        for token, start, end in passages.pieces(index):
            if words and words[-1][2] == start and tags[token] == inner[words[-1][0]]:
                words[-1] = *words[-1][:2], end
            else:
                words.append((tags[token], start, end))
        found = []
        for kind, first, stop in entities([tag for tag, _, _ in words]):
            start, end = words[first][1], words[stop - 1][2]
            found.append({"type": kind, "text": text[start:end], "start": start, "end": end})
        yield json.dumps(found, ensure_ascii=False)
