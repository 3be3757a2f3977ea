"""Bytes to text: compression, encodings and line ends. Nothing else opens a user's data file."""

import bz2
import codecs
import contextlib
import functools
import gzip
import hashlib
import io
import itertools
import logging
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import charset_normalizer

from jaxformer.data import first_release
from jaxformer.errors import InputError
from jaxformer.util.reuse import once

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

log = logging.getLogger(__name__)

BLOCK = 1 << 18
SAMPLE = 1 << 12
MAX_LINE = 1 << 28
MAX_IN_MEMORY = 8 << 30
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    # The largest window, since corpora are often packed with --long=31.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": functools.partial(
        zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}
    ),
}
# No other code page is offered: given the choice, charset-normalizer takes English with curly quotes for Japanese.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "cp1252"]


class Unreadable(InputError):
    """The file is not data of the kind that is needed. Among others it is skipped; named alone, it is refused."""


def suffix(path: Path) -> str:
    """The ending that tells a file's format, without a part's number or the ending of its compression."""
    return Path(re.sub(r"(\.(\d+(-of-\d+)?|gz|gzip|zst|zstd|bz2|xz))*$", "", path.name.lower(), count=1)).suffix


def require_small(*paths: Path) -> None:
    """Refuse at once what is too large to hold in memory."""
    if (size := sum(path.stat().st_size for path in paths)) > MAX_IN_MEMORY:
        raise InputError(
            f"{paths[0]} has {size:,} bytes, and data of its kind is held in memory, up to {MAX_IN_MEMORY:,}; "
            "use a part, or JSON Lines for running text."
        )


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[io.BufferedIOBase]:
    """The file's content, whatever its first bytes say that it is compressed with."""
    try:
        with path.open("rb") as raw:
            unpackers = (unpack for magic, unpack in _UNPACKERS.items() if re.match(magic, raw.peek(10)))
            with next(unpackers, contextlib.nullcontext)(raw) as file:
                yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def unpacked_size(path: Path) -> int:
    """Roughly the bytes of the file's content: its start stands for how well the rest is compressed."""
    size = path.stat().st_size
    with contextlib.suppress(InputError), unpacked(path) as file:  # its reader will report that
        return size * len(file.read(4 * BLOCK)) // max(os.lseek(file.fileno(), 0, os.SEEK_CUR), 1)
    return size


def _blocks(path: Path) -> Iterator[bytes]:
    with unpacked(path) as file:
        yield from iter(lambda: file.read(BLOCK), b"")


def digest(paths: Iterable[Path], sampled: Mapping[Path, Iterable[int]] = {}) -> str:
    """A hash of the files' contents, in order. Their names do not enter it.

    Of the `sampled` ones it takes only the size, and `SAMPLE` bytes at each of the given offsets.
    """
    total = hashlib.sha256()
    for path in paths:
        try:
            with path.open("rb") as file:
                status = path.stat()
                if path not in sampled:
                    key = "hash", path, status.st_size, status.st_mtime_ns
                    total.update(once(key, lambda: hashlib.file_digest(file, "sha256").digest()))
                    continue
                total.update(b"%d" % status.st_size)
                for offset in sampled[path]:
                    file.seek(offset)
                    total.update(file.read(SAMPLE))
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}.") from error
    return total.hexdigest()


def _sample(blocks: Iterator[bytes]) -> bytes:
    """The stretch where the file first departs from ASCII, in whole characters. Before it, encodings agree."""
    for block in blocks:
        if not block.isascii() or b"\0" in block:
            plain = re.match(rb"[\x01-\x7f]*", block)
            start = max(len(plain[0] if plain else b"") - 256, 0) // 4 * 4
            sample = b"".join([block[start:], *itertools.islice(blocks, SAMPLE // BLOCK + 1)])
            if len(sample) <= SAMPLE:
                return sample
            # After a space, or else before a character of UTF-8. Zeros complete one of UTF-16 or UTF-32.
            ending = rb"(?s).{%d,}[\n ]|.{%d,}(?=[\xc2-\xf4])" % (SAMPLE // 2, SAMPLE - 4)
            end = whole.end() if (whole := re.match(ending, sample[:SAMPLE])) else SAMPLE
            return sample[:end] + bytes(-end % 4)
    return b""


def _detect_encoding(blocks: Iterator[bytes]) -> str | None:
    sample = _sample(blocks)
    # Valid UTF-8 gets no rival, since charset-normalizer misjudges a few words with a symbol. Zeros suggest UTF-16.
    is_utf_8 = b"\0" not in sample[:-3] and sample.decode(errors="ignore").encode() == sample
    candidates = ["utf_8"] if is_utf_8 else _ENCODINGS
    match = charset_normalizer.from_bytes(sample, steps=1, chunk_size=SAMPLE, cp_isolation=candidates).best()
    return match.encoding if match else None


class TextFile:
    """A text file that can be read many times, in bounded memory. Only LF and CRLF end a line; both read as LF."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        # A pipe can be read only once.
        self._held = None if path.is_file() else list(_blocks(path))
        detect = first_release.guess_encoding if first_release.active() else _detect_encoding
        if not (name := encoding or detect(self._bytes())):
            raise Unreadable(
                f"{path} is not text in a known encoding. If it is text, name its encoding in data.encoding; "
                "utf-8 shows where such a file is damaged."
            )
        try:
            self.encoding = codecs.lookup(name).name
            " ".encode(self.encoding)
        except (LookupError, ValueError):
            raise InputError(f"data.encoding={encoding} is unknown; use a name such as utf-8 or cp1252.") from None

    def _bytes(self) -> Iterator[bytes]:
        return _blocks(self.path) if self._held is None else iter(self._held)

    def chunks(self) -> Iterator[str]:
        """The text in pieces of bounded size."""
        held, line = "", 1
        try:
            for number, text in enumerate(codecs.iterdecode(self._bytes(), self.encoding)):
                text = held + (text if number else text.removeprefix("\ufeff"))
                held = "\r" if text.endswith("\r") else ""
                line += text.count("\n")
                yield text.removesuffix(held).replace("\r\n", "\n")
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].count(b"\n")
            raise InputError(
                f"{self.path}, line {line}, is not valid {self.encoding}; repair it, or set data.encoding."
            ) from error
        yield held

    def lines(self) -> Iterator[str]:
        """Each line without its end. A final newline is optional."""
        parts: list[str] = []
        size, ended = 0, False
        for chunk in self.chunks():
            *complete, rest = chunk.split("\n")
            if complete:
                complete[0] = "".join([*parts, complete[0]])
                parts, size, ended = [], 0, True
                yield from complete
            parts.append(rest)
            if (size := size + len(rest)) > MAX_LINE:
                raise InputError(f"{self.path} has a line of over {MAX_LINE:,} characters; split it.")
        last = "".join(parts)
        if not ended and last.count("\r") > 1:
            log.warning(f"{self.path} has no line feed; taking its carriage returns as line ends.")
            yield from last.removesuffix("\r").split("\r")
        elif last:
            yield last
