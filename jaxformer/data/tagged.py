"""Sentences with a tag for each word: CoNLL's columns, or records that hold two lists."""

import collections
import itertools
import re
from collections.abc import Iterator
from typing import Any

from jaxformer.config import DataConfig
from jaxformer.data.columns import as_text
from jaxformer.data.grids import column_key
from jaxformer.data.reader import Reader, Skipped
from jaxformer.data.reading import require_small
from jaxformer.data.records import records
from jaxformer.data.sources import ARROW, JSON, Source
from jaxformer.errors import InputError

Sentence = tuple[list[str], list[str]]
_NAMES = {"text": ("tokens", "words", "token", "word"), "label": ("ner_tags", "tags", "labels", "ner", "tag", "label")}
_COMMENT = re.compile(r"#\s*[\w.]+ = ")


def read_tagged(name: str, data: DataConfig) -> list[Sentence]:
    """The (words, tags) of every sentence."""
    if not (sentences := list(Reader(name, data).read(_sentences))):
        raise InputError(f"{name} holds no sentences.")
    return sentences


def _sentences(source: Source) -> Iterator[Sentence | Skipped]:
    require_small(source.path)
    return _from_records(source) if source.ending in JSON + ARROW else _from_columns(source)


def _from_records(source: Source) -> Iterator[Sentence | Skipped]:
    for number, record in records(source, lambda cells: False):
        words, tags = (_list_for(role, record, source, number) for role in _NAMES)
        if len(words) != len(tags):
            raise InputError(f"{source.path}, line {number}, has {len(words)} words but {len(tags)} tags.")
        if not all(tags):
            raise InputError(f"{source.path}, line {number}, has an empty tag.")
        yield (words, tags) if words else Skipped(number, "without words")


def _list_for(role: str, record: dict[str, Any], source: Source, number: int) -> list[str]:
    chosen, by_key = getattr(source.data, f"{role}_column"), {column_key(name): cell for name, cell in record.items()}
    names = [column_key(chosen)] if chosen else _NAMES[role]
    for name in names:
        if isinstance(cells := by_key.get(name), list):
            return [as_text(cell, source, number, name).strip() for cell in cells]
    raise InputError(
        f"{source.path}, line {number}, has no list called {' or '.join(names[:3])}; it has "
        f"{', '.join(list(record)[:20])}. Set data.{role}_column to one of them."
    )


def _from_columns(source: Source) -> Iterator[Sentence]:
    """A word on each line, and a blank line after each sentence."""
    lines = [(number, line.strip(" \t\r")) for number, line in enumerate(source.text.lines(), 1)]
    lines = [
        (number, "" if line.startswith("-DOCSTART-") else line) for number, line in lines if not _COMMENT.match(line)
    ]
    separator = source.data.delimiter or ("\t" if 2 * sum("\t" in line for _, line in lines) > len(lines) else None)
    rows = [(number, line.split(separator) if separator else re.findall(r"[^ \t]+", line)) for number, line in lines]
    rows = [(number, [cell.strip() for cell in cells] if any(cells) else []) for number, cells in rows]
    if not (widths := collections.Counter(len(cells) for _, cells in rows if cells)):
        return
    if (width := widths.most_common(1)[0][0]) < 2:
        raise InputError(f"{source.path} needs a word and its tag on each line, with a space or a tab between them.")
    rows = [(number, cells) for number, cells in rows if len(cells) in (0, width) or not cells[0].startswith("#")]
    if odd := next(((number, len(cells)) for number, cells in rows if len(cells) not in (0, width)), None):
        raise InputError(f"{source.path}, line {odd[0]}, has {odd[1]} columns, where most lines have {width}.")
    blocks = [list(block) for filled, block in itertools.groupby((cells for _, cells in rows), bool) if filled]
    named = not {*_NAMES["text"]}.isdisjoint(header := [column_key(cell) for cell in blocks[0][0]])
    has_header = (
        named and not {*_NAMES["label"]}.isdisjoint(header) if source.data.header is None else source.data.header
    )
    blocks[0] = blocks[0][has_header:]
    if is_conllu := source.ending == ".conllu":  # ranges and decimals number what is not a word of its own
        blocks = [[cells for cells in block if cells[0].isdigit()] for block in blocks]
    numbered = width > 2 and all(cells[0] == str(n) for block in blocks for n, cells in enumerate(block, 1))
    usual = {"text": int(numbered), "label": 3 if is_conllu else width - 1}
    word, tag = (_column(source, role, header if has_header else [], width, usual[role]) for role in _NAMES)
    if width > 2 and not source.data.label_column:
        source.warn(f"taking column {tag + 1} of {width} as the tag. Set data.label_column if that is wrong.")
    for block in filter(None, blocks):
        yield [cells[word] for cells in block], [cells[tag] for cells in block]


def _column(source: Source, role: str, header: list[str], width: int, usual: int) -> int:
    chosen = getattr(source.data, f"{role}_column")
    places = {str(index + 1): index for index in range(width)} | {name: index for index, name in enumerate(header)}
    if not chosen:
        return next((places[name] for name in _NAMES[role] if name in places), usual)
    if column_key(chosen) not in places:
        raise InputError(f"{source.path} has no column {chosen}; set data.{role}_column to a number from 1 to {width}.")
    return places[column_key(chosen)]
