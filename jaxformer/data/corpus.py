"""Running text as a stream: one text or many documents, and the tenth of it that is held out."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from jaxformer.config import DataConfig
from jaxformer.data.datasets import files_at
from jaxformer.data.reading import BinaryFile, TextFile, suffix
from jaxformer.data.records import STREAMED, TABLES
from jaxformer.data.tables import read_columns
from jaxformer.errors import InputError

log = logging.getLogger(__name__)

# Pieces of text, with None at the end of each document. Calling it starts from the beginning.
Stream = Callable[[], Iterator[str | None]]


def held_out(index: int, count: int) -> bool:
    """Whether an item of a collection is for validation: one of each ten, or the last of fewer than ten.

    Its place among the ten varies, or a file whose labels alternate would hold out only one class.
    """
    block, place = divmod(index, 10)
    if count < 10:
        return index == count - 1
    return block < count // 10 and place == hashlib.sha256(str(block).encode()).digest()[0] % 10


class Corpus:
    """The documents of a text file, a table with a text column, or a folder."""

    def __init__(self, name: str, data: DataConfig) -> None:
        self.name, self._data = name, data
        self._sources: list[TextFile | Path] = []
        files, binary = files_at(name), []
        for file in files:
            # Among other files, a .json or .csv is more likely a text to learn from than a table of texts.
            if suffix(file) in (TABLES if len(files) == 1 else STREAMED):
                self._sources += [file] if file.stat().st_size else []
                continue
            try:
                text = TextFile(file, data.encoding)
            except BinaryFile:
                if len(files) == 1:
                    raise
                binary.append(file)
                continue
            self._sources += [text] if any(chunk.strip() for chunk in text.chunks()) else []
        if binary:
            log.warning(f"{name}: skipped {len(binary):,} files that are not text, such as {binary[0]}.")
        self.count = sum(1 for _ in self.documents(quiet=False))
        if not self.count:
            raise InputError(f"{name} is empty; give a file or folder with text in it.")

    def documents(self, quiet: bool = True) -> Iterator[Iterable[str]]:
        """Each document as its chunks."""
        for source in self._sources:
            if isinstance(source, TextFile):
                yield source.chunks()
            else:
                yield from read_columns(source, ["text"], self._data, quiet)

    def stream(self, keep: Callable[[int], bool] = lambda index: True) -> Iterator[str | None]:
        """The kept documents' text. A single text gets no end mark."""
        for index, document in enumerate(self.documents()):
            if keep(index):
                yield from document
                if self.count > 1:
                    yield None

    def split(self) -> tuple[Stream, Stream]:
        """Nine tenths and one: whole documents of a collection, or a single text's start and end by characters."""
        if self.count > 1:
            return (
                lambda: self.stream(lambda index: not held_out(index, self.count)),
                lambda: self.stream(lambda index: held_out(index, self.count)),
            )
        cut = sum(len(chunk or "") for chunk in self.stream()) * 9 // 10

        def part(before: bool) -> Iterator[str]:
            left = cut
            for chunk in filter(None, self.stream()):
                yield chunk[:left] if before else chunk[left:]
                left = max(left - len(chunk), 0)

        return lambda: part(True), lambda: part(False)


def read_splits(data: DataConfig) -> tuple[Stream, Stream]:
    """The training and validation text of a config whose data set names are expanded."""
    corpus = Corpus(data.path, data)
    return corpus.split() if data.valid_path is None else (corpus.stream, Corpus(data.valid_path, data).stream)
