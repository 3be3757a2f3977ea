"""Finding the columns that a task needs in a table, and what labels mean."""

import collections
import itertools
import json
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxformer.config import DataConfig
from jaxformer.data.records import OVERFLOW, Record, column_key, records
from jaxformer.errors import InputError

log = logging.getLogger(__name__)

_USUAL_NAMES = {
    "text": ("text", "sentence", "content", "review", "document", "body"),
    "label": ("label", "labels", "class", "category", "sentiment", "target"),
    "target": ("target", "tgt", "completion", "response", "output", "translation", "reference"),
}
# Only beside a target: alone, "source" is where a text is from, and a prompt is half of an example.
_SOURCE_NAMES = ("source", "src", "input", "prompt")
_ROW_NUMBERS = ("id", "idx", "index", "row", "no", "#", "unnamed:_0")


def read_columns(path: Path, roles: Sequence[str], data: DataConfig, quiet: bool = False) -> Iterator[tuple[str, ...]]:
    """Each row's cells for `roles` (text, label, target). Rows that lack one are skipped, counted and reported."""
    chosen = {role: getattr(data, f"{role}_column") for role in roles}
    usual = _USUAL_NAMES | ({"text": _USUAL_NAMES["text"] + _SOURCE_NAMES} if "target" in roles else {})
    names = {role: (column_key(name),) if name else usual[role] for role, name in chosen.items()}

    def is_header(cells: list[str]) -> bool:
        keys = {column_key(cell) for cell in cells} - {""}
        found = [role for role in roles if any(name in keys and not name.isdigit() for name in names[role])]
        # "review" or "class" may well be a label in a row of data, but then the row holds a sentence too.
        return len(keys) >= len(roles) and (len(found) == len(roles) or (bool(found) and _all_short(cells)))

    rows = records(path, data, is_header)
    sample = list(itertools.islice(rows, 1000))
    if not sample:
        raise InputError(f"{path} has no rows.")
    columns = _find_columns(path, sample, names, chosen, quiet)
    skipped, kept = [], 0
    for number, record in itertools.chain(sample, rows):
        by_key = record if all(column in record for column in columns) else _respelt(record, columns)
        cells = tuple(_as_text(by_key.get(column), path, number, column) for column in columns)
        if OVERFLOW in record or not all(cell.strip() for cell in cells):
            skipped.append(number)
        else:
            kept += 1
            yield cells
    if not kept:
        raise InputError(f"{path} has no row with {' and '.join(columns)} filled in.")
    if skipped and not quiet:
        lines = ", ".join(map(str, skipped[:5])) + (", ..." if len(skipped) > 5 else "")
        log.warning(f"{path}: skipped {len(skipped):,} rows with a missing cell or too many cells (lines {lines}).")


def has_column(path: Path, name: str, data: DataConfig) -> bool:
    """Whether the table has a column of this name."""
    rows = records(path, data, lambda cells: column_key(name) in map(column_key, cells))
    return column_key(name) in map(column_key, next(rows, (0, {}))[1])


def _all_short(cells: list[str]) -> bool:
    return all(len(cell.split()) <= 2 for cell in cells)


def _respelt(record: dict[str, Any], columns: list[str]) -> dict[str, Any]:
    by_key = {column_key(name): value for name, value in record.items()}
    return {column: by_key.get(column_key(column)) for column in columns}


def _as_text(cell: Any, path: Path, number: int, column: str) -> str:
    if isinstance(cell, str):
        # JSON can spell half of a surrogate pair, which no tokenizer can encode.
        return cell if cell.isascii() else cell.encode("utf-8", "replace").decode()
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, bool | int | float):
        return json.dumps(cell)
    raise InputError(f"{path}, line {number}: {column} holds a {type(cell).__name__}, where text is needed.")


def _find_columns(
    path: Path, sample: list[Record], names: dict[str, tuple[str, ...]], chosen: dict[str, str | None], quiet: bool
) -> list[str]:
    values: dict[str, list[str]] = collections.defaultdict(list)
    for _, record in sample:
        for name, cell in record.items():
            if name != OVERFLOW:
                values[name] += [str(cell)] if cell is not None and str(cell).strip() else []
    by_key = {column_key(name): name for name in reversed(values)}
    found: dict[str, str] = {}
    for role, candidates in names.items():
        matches = [by_key[name] for name in candidates if name in by_key and by_key[name] not in found.values()]
        if matches:
            found[role] = matches[0]
        if len(matches) > 1 and not quiet:
            log.warning(
                f"{path}: taking {matches[0]}, not {matches[1]}, as the {role}. Set data.{role}_column if wrong."
            )

    missing = [role for role in names if role not in found]
    spare = [name for name, cells in values.items() if cells and name not in found.values()]
    spare = [name for name in spare if column_key(name) not in _ROW_NUMBERS and not _counts_rows(values[name])]
    if "label" in missing:
        spare.sort(key=lambda name: (len(set(values[name])), sum(map(len, values[name]))), reverse=True)
    guesses = dict(zip(missing, spare, strict=False))
    if missing and (len(spare) != len(missing) or any(chosen[role] for role in missing) or not _fit(guesses, values)):
        role = next((role for role in missing if chosen[role]), missing[-1])
        problem = f"has no column {chosen[role]}" if chosen[role] else f"has no obvious {role} column"
        raise InputError(f"{path} {problem}; it has {', '.join(values)}. Set data.{role}_column to one of them.")
    for role, name in guesses.items():
        if not quiet:
            log.warning(f"{path}: taking column {name} as the {role}. Set data.{role}_column if that is wrong.")
    return [(found | guesses)[role] for role in names]


def _counts_rows(cells: list[str]) -> bool:
    return len(cells) > 3 and all(cell.strip().isdigit() for cell in cells) and len(set(cells)) == len(cells)


def _fit(guesses: dict[str, str], values: dict[str, list[str]]) -> bool:
    """Whether guessed columns look the part: labels repeat, and text is not all numbers."""
    for role, name in guesses.items():
        cells = values[name]
        if role == "label" and len(set(map(label_key, cells))) > max(2, len(cells) // 2):
            return False
        if role != "label" and all(isinstance(label_key(cell)[1], float) for cell in cells):
            return False
    return True


def label_key(label: str) -> tuple[bool, float | str]:
    """Labels with equal keys are one class: `1` and `1.0`, `Spam` and ` spam`. Numbers sort by value, then words."""
    try:
        number = float(label)
    except ValueError:
        number = math.nan
    exact = abs(number) < 2**53 and "_" not in label
    return (False, number) if exact else (True, " ".join(label.casefold().split()))


def class_names(labels: Iterable[str]) -> list[str]:
    """The classes in a fixed order, each in its commonest spelling."""
    spellings: dict[tuple[bool, float | str], str] = {}
    for label, _ in collections.Counter(label.strip() for label in labels).most_common():
        spellings.setdefault(label_key(label), label)
    return [spellings[key] for key in sorted(spellings)]


def class_ids(labels: Iterable[str], classes: Sequence[str], source: object) -> list[int]:
    """Each label's place among `classes`."""
    ids = {label_key(name): index for index, name in enumerate(classes)}
    result = []
    for label in labels:
        if (index := ids.get(label_key(label))) is None:
            raise InputError(
                f"{source} has the label {label.strip()!r}, which training did not; "
                f"the labels are {', '.join(classes[:20])}. Correct or remove those rows."
            )
        result.append(index)
    return result
