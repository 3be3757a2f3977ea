"""Reading as the first release did, for the runs that it began: their batches must not change halfway.

Only the resuming of such a run switches this on. Wherever `active()` is asked, the first release

- read a folder's notes, and its .json, .csv and .tsv files, as running text, and left its linked subfolders out
- knew no compression but gzip, no Arrow and no workbooks, and told encodings by `guess_encoding`
- read aligned files as lines, whatever their endings
- kept a last row of totals, took one text of a pair, and merged labels that look alike
- knew only `messages` and `prompt` with `completion`, and encoded each turn apart
- cut a long input's closing token off, and began no document with a start token
"""

import codecs
import contextlib
import itertools
import re
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

# None, or whether run folders inside the data are data.
_with_runs: ContextVar[bool | None] = ContextVar("with_runs", default=None)
_CONTROL = re.compile(rb"[\x00-\x06\x0e-\x19]")


@contextlib.contextmanager
def reading(with_runs: bool = False) -> Iterator[None]:
    """Within this block, files are read as the first release read them."""
    token = _with_runs.set(with_runs)
    try:
        yield
    finally:
        _with_runs.reset(token)


def active() -> bool:
    """Whether a run of the first release is reading its data."""
    return _with_runs.get() is not None


def runs_are_data() -> bool:
    """Whether that run began with other runs' files among its data."""
    return bool(_with_runs.get())


def ending(path: Path, among_texts: bool) -> str:
    """The ending of the format that the file was read in. `.bin` stands for any that was skipped as binary."""
    if path.suffix.lower() in (".zst", ".zstd", ".bz2", ".xz"):
        return ".bin"
    name = Path(path.name.lower().removesuffix(".gz")).suffix
    tables = (".jsonl", ".ndjson", ".parquet") + (() if among_texts else (".json", ".csv", ".tsv"))
    return name if name in tables else ".txt"


def guess_encoding(blocks: Iterator[bytes]) -> str | None:
    """The encoding that such a run took a file for, or None if it skipped the file."""
    first = next(blocks, b"")
    head = first[:4096]
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, high, low in ("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2]):
        if high.count(0) > len(high) / 2 and len(_CONTROL.findall(low)) <= len(low) / 50:
            return encoding
    if len(_CONTROL.findall(head)) > max(2, len(head) / 50) and not head.startswith(codecs.BOM_UTF8):
        return None
    decoders = {name: codecs.getincrementaldecoder(name)() for name in ("utf-8", "cp1252", "latin-1")}
    for block in itertools.chain([first], blocks, [b""]):
        for name in list(decoders):
            try:
                decoders[name].decode(block, final=not block)
            except UnicodeError:
                del decoders[name]
    return None if b"\0" in head and "utf-8" not in decoders else next(iter(decoders))
