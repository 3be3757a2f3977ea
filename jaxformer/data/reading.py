"""Bytes to text: compression, encodings and line ends. Nothing else opens a user's text file."""

import codecs
import contextlib
import gzip
import hashlib
import io
import logging
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxformer.errors import InputError

log = logging.getLogger(__name__)

BLOCK = 1 << 18
MAX_LINE = 1 << 28
MAX_IN_MEMORY = 8 << 30
# UTF-32's marks first: the little-endian one starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL = re.compile(rb"[\x00-\x06\x0e-\x19]")


class BinaryFile(InputError):
    """The file is not text. In a folder it is skipped; named on its own, it is refused."""


def suffix(path: Path) -> str:
    """The ending that tells a file's format, without a `.gz` after it."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def require_small(*paths: Path) -> None:
    """Refuse at once what is too large to hold in memory."""
    if (size := sum(path.stat().st_size for path in paths)) > MAX_IN_MEMORY:
        raise InputError(
            f"{paths[0]} has {size:,} bytes, and data of its kind is held in memory, up to {MAX_IN_MEMORY:,}; "
            "use a part, or JSON Lines for running text."
        )


def _blocks(path: Path, unpack: bool = True) -> Iterator[bytes]:
    try:
        with contextlib.ExitStack() as stack:
            raw = stack.enter_context(path.open("rb"))
            file: io.BufferedIOBase = raw
            if unpack and raw.peek(2)[:2] == b"\x1f\x8b":
                file = stack.enter_context(gzip.GzipFile(fileobj=raw))
            while block := file.read(BLOCK):
                yield block
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def digest(paths: Iterable[Path]) -> str:
    """A hash of the files' contents, in order. Their names do not enter it."""
    total = hashlib.sha256()
    for path in paths:
        one = hashlib.sha256()
        for block in _blocks(path, unpack=False):
            one.update(block)
        total.update(one.digest())
    return total.hexdigest()


class TextFile:
    """A text file that can be read many times, in bounded memory. Only LF and CRLF end a line; both read as LF."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        # A pipe can be read only once.
        self._held = None if path.is_file() else list(_blocks(path))
        try:
            self.encoding = codecs.lookup(encoding).name if encoding else self._guess_encoding()
            " ".encode(self.encoding)
        except (LookupError, UnicodeEncodeError):
            raise InputError(f"data.encoding={encoding} is unknown; use a name such as utf-8 or cp1252.") from None

    def _bytes(self) -> Iterator[bytes]:
        return _blocks(self.path) if self._held is None else iter(self._held)

    def _guess_encoding(self) -> str:
        head = next(self._bytes(), b"")[:4096]
        for mark, encoding in _MARKS.items():
            if head.startswith(mark):
                return encoding
        for encoding, high, low in ("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2]):
            if high.count(0) > len(high) / 2 and len(_CONTROL.findall(low)) <= len(low) / 50:
                return self._guessed(encoding)
        controls = len(_CONTROL.findall(head))
        if controls > 2 and controls > len(head) / 50:
            raise BinaryFile(f"{self.path} is not text. If it is, name its encoding in data.encoding.")
        if self._decodes_as("utf-8"):
            return "utf-8"
        if b"\0" in head:
            raise BinaryFile(f"{self.path} is not text. If it is, name its encoding in data.encoding.")
        # Windows-1252 text is almost never valid UTF-8 by chance. A file with many valid sequences is damaged UTF-8,
        # and reading it as such names the bad byte.
        valid = invalid = 0
        for block in self._bytes():
            kept = block.decode("utf-8", "ignore")
            valid += len(kept) - len(kept.encode("ascii", "ignore"))
            invalid += len(block) - len(kept.encode())
        if valid * 10 > invalid:
            return "utf-8"
        return self._guessed("cp1252" if self._decodes_as("cp1252") else "latin-1")

    def _guessed(self, encoding: str) -> str:
        log.warning(f"{self.path} is not UTF-8; reading it as {encoding}. Set data.encoding if that is wrong.")
        return encoding

    def _decodes_as(self, encoding: str) -> bool:
        try:
            for _ in codecs.iterdecode(self._bytes(), encoding):
                pass
        except UnicodeError:
            return False
        return True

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
