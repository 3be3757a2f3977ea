"""Tables in any format as numbered rows of named cells."""

import collections
import csv
import json
import logging
import statistics
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxformer.config import DataConfig
from jaxformer.data.reading import MAX_LINE, TextFile, require_small, suffix
from jaxformer.errors import InputError

log = logging.getLogger(__name__)

Record = tuple[int, dict[str, Any]]
Row = tuple[int, list[str]]
STREAMED = (".jsonl", ".ndjson", ".parquet")
STRUCTURED = (*STREAMED, ".json")
TABLES = (*STRUCTURED, ".csv", ".tsv")
OVERFLOW = "\0overflow"  # the key of cells beyond the last column
_DELIMITERS = {"\t": "tab", ";": "semicolon", ",": "comma"}
_CARRIAGE_RETURN = "\udc0d"  # decoding never yields a lone surrogate, so this can stand in while csv parses


def column_key(name: str) -> str:
    """Names that differ only in case, spaces, hyphens or underscores are the same name."""
    return "_".join(name.casefold().replace("-", " ").replace("_", " ").split())


def records(path: Path, data: DataConfig, is_header: Callable[[list[str]], bool]) -> Iterator[Record]:
    """(line number, cells by column) for each row. Without a header, columns are named "1", "2" and so on."""
    if suffix(path) == ".parquet":
        return _parquet(path)
    file = TextFile(path, data.encoding)
    if suffix(path) in STRUCTURED:
        return _json(file)
    return _delimited(file, data, is_header)


def _flat(record: Any, path: Path, where: str) -> dict[str, Any]:
    """Nested objects, such as the hub's {"translation": {"en": ..., "de": ...}}, become `translation.en` and so on."""
    if not isinstance(record, dict):
        raise InputError(f'{path}, {where}, is not an object such as {{"text": "..."}}.')
    flat: dict[str, Any] = {}
    for name, value in record.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{inner}": cell for inner, cell in value.items()}
        else:
            flat[name] = value
    return flat


def _parquet(path: Path) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"reading {path} needs pyarrow; install jaxformer's `parquet` extra.") from None
    try:
        rows = (row for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024) for row in batch.to_pylist())
        yield from ((number, _flat(row, path, f"row {number}")) for number, row in enumerate(rows, 1))
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from error


def _json(file: TextFile) -> Iterator[Record]:
    def parse(text: str, first_line: int) -> Any:
        try:
            return json.loads(text, strict=False)
        except json.JSONDecodeError as error:
            line = first_line + error.lineno - 1
            raise InputError(f"{file.path}, line {line}, is not valid JSON: {error.msg}.") from None
        except (RecursionError, ValueError) as error:
            raise InputError(f"{file.path}, line {first_line}, is not readable JSON: {error}.") from None

    start = next((chunk.lstrip()[0] for chunk in file.chunks() if chunk.strip()), "")
    if start == "[":
        require_small(file.path)
        for number, record in enumerate(parse("".join(file.chunks()), 1), 1):
            yield number, _flat(record, file.path, f"record {number}")
        return
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            yield number, _flat(parse(line, number), file.path, f"line {number}")


def _delimited(file: TextFile, data: DataConfig, is_header: Callable[[list[str]], bool]) -> Iterator[Record]:
    require_small(file.path)
    lines = list(file.lines())
    delimiter = _delimiter(file.path, lines[:200], data.delimiter, is_header)
    rows = _rows(file.path, lines, delimiter)
    if not rows:
        return
    start = next((index for index, (_, cells) in enumerate(rows[:20]) if is_header(cells)), None)
    header = data.header is not False
    if start is None or not header:
        # A title has one cell, whereas the table has as many as most of its rows.
        wide = statistics.median_low(sum(map(_filled, cells)) for _, cells in rows) > 1
        start = next((i for i, (_, cells) in enumerate(rows) if sum(map(_filled, cells)) > 1), 0) if wide else 0
        if data.header is None:
            header = _looks_like_header([cells for _, cells in rows[start : start + 1000]])
            header |= not wide and column_key(rows[start][1][0]) in ("text", "sentence")
            verdict = "a header" if header else "data, not a header"
            log.warning(f"{file.path}: taking line {rows[start][0]} as {verdict}. Set data.header if that is wrong.")
    if start:
        log.warning(f"{file.path}: skipping what stands above line {rows[start][0]} as a title.")
    rows = rows[start:]
    names = rows.pop(0)[1] if header else [""] * statistics.mode(len(cells) for _, cells in rows)
    names = [name.strip() or str(number) for number, name in enumerate(names, 1)]
    names = [name if names.index(name) == index else f"{name} ({index + 1})" for index, name in enumerate(names)]
    for number, cells in rows:
        record = dict(zip(names, cells + [""] * (len(names) - len(cells)), strict=False))
        yield number, record | ({OVERFLOW: True} if any(map(_filled, cells[len(names) :])) else {})


def _filled(cell: str) -> bool:
    return bool(cell.strip())


def _split(lines: Iterable[str], delimiter: str, strict: bool) -> Iterator[Row]:
    """Rows by the quoting rules of RFC 4180, each with the number of its first line."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    protected = (line.replace("\r", _CARRIAGE_RETURN) + "\n" for line in lines)
    reader = csv.reader(protected, delimiter=delimiter, strict=strict, skipinitialspace=delimiter != "\t")
    number = 1
    try:
        for cells in reader:
            yield number, [cell.replace(_CARRIAGE_RETURN, "\r") for cell in cells]
            number = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(number) from error


def _delimiter(path: Path, sample: list[str], chosen: str | None, is_header: Callable[[list[str]], bool]) -> str:
    if chosen is not None:
        chosen = {name: mark for mark, name in _DELIMITERS.items()}.get(chosen, chosen.replace("\\t", "\t"))
        if len(chosen) != 1 or chosen in '"\r\n':
            raise InputError(f"data.delimiter={chosen!r} is not allowed; use comma, semicolon, tab or one character.")
        return chosen
    usual = "\t" if suffix(path) == ".tsv" else ","

    def evidence(delimiter: str) -> tuple[bool, float, bool]:
        rows = [cells for _, cells in _split(sample, delimiter, strict=False) if any(map(_filled, cells))]
        widths = collections.Counter(len(cells) for cells in rows if len(cells) > 1)
        share = max(widths.values(), default=0) / max(len(rows), 1)
        headers = [cells for cells in rows[:20] if is_header(cells)]
        if headers and len(headers[0]) == 1:  # a single column: a comma in its text separates nothing
            return True, 1 - sum(widths.values()) / len(rows), delimiter == usual
        return bool(headers), share, delimiter == usual

    best = max(_DELIMITERS, key=evidence)
    if best != usual and any(best in line for line in sample):
        log.warning(f"{path}: taking the {_DELIMITERS[best]} as the delimiter. Set data.delimiter if that is wrong.")
    return best


def _rows(path: Path, lines: list[str], delimiter: str) -> list[Row]:
    """Quotes are either quoting or plain characters throughout a file. Programs that write TSV rarely quote."""
    plain = [(number, line.split(delimiter)) for number, line in enumerate(lines, 1) if line.strip(delimiter + " ")]
    widths = [len(cells) for _, cells in plain]
    first_wide = next((index for index, width in enumerate(widths) if width > 1), 0)
    regular = len(set(widths[first_wide:])) == 1 and widths[-1] > 1
    try:
        quoted = [row for row in _split(lines, delimiter, strict=True) if any(map(_filled, row[1]))]
    except csv.Error as error:
        if regular or delimiter == "\t":
            return plain
        raise InputError(f"{path}, line {error}, has a quote that is not closed or not doubled; repair it.") from None
    # Two bare quotes on different lines can pass for one quoted cell that swallows the rows between them.
    swallowed = any("\n" in cell and delimiter in cell for _, cells in quoted for cell in cells)
    return plain if swallowed and regular and delimiter == "\t" else quoted


def _looks_like_header(rows: list[list[str]]) -> bool:
    """Whether the first row is unlike the rest: short names above sentences, or a new value in a column of labels."""
    first, *rest = rows
    votes = []
    for index, name in enumerate(first):
        cells = [column_key(row[index]) for row in rest if index < len(row) and _filled(row[index])]
        if column_key(name) in cells:
            return False
        if len(set(cells)) < len(cells) and len(set(cells)) <= max(2, len(cells) // 10):
            votes.append(len(name.split()) <= 3 and not name.strip().replace(".", "").isdigit())
        elif cells and statistics.median(cell.count("_") for cell in cells) >= 2:
            votes.append(len(name.split()) == 1 and name.strip()[-1] not in ".!?")
    return bool(votes) and all(votes)
