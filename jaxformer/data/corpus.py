"""Running text as a stream: one text or many documents, and the tenth of it that is held out."""

import hashlib
from collections.abc import Callable, Iterable, Iterator

from jaxformer.config import DataConfig
from jaxformer.data.columns import Columns
from jaxformer.data.reader import Reader, Skipped
from jaxformer.data.sources import Source
from jaxformer.errors import InputError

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


def documents(source: Source) -> Iterator[Iterable[str] | Skipped]:
    """Each document as its chunks."""
    columns, data = Columns("text"), source.data
    if source.is_table:
        yield from columns(source)
    elif any(chunk.strip() for chunk in source.text.chunks()):
        is_described = data.text_column or data.delimiter or data.header
        may_be_table = columns.begins_with_header(source) or (data.text_column or "").isdigit()
        if is_described and may_be_table and columns.finds_table(source):
            yield from columns(source)
            return
        if may_be_table or is_described:
            source.warn("it is read whole, as text. If it is a table, name it .csv or .tsv to read its rows.")
        yield source.running_text().chunks()


class Corpus:
    """The documents at `name`: each text file, and the text of each row of a table."""

    def __init__(self, name: str, data: DataConfig) -> None:
        self.reader = Reader(name, data, running_text=True)
        self.count = sum(1 for _ in self.reader.read(documents))
        if not self.count:
            raise InputError(f"{name} is empty; give a file or folder with text in it.")

    def stream(self, keep: Callable[[int], bool] = lambda index: True) -> Iterator[str | None]:
        """The kept documents' text. A single text gets no end mark."""
        for index, document in enumerate(self.reader.read(documents)):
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


def read_splits(data: DataConfig) -> tuple[Stream, Stream, list[list[Source]]]:
    """The training and validation text of a config whose data set names are expanded, and each path's files."""
    corpus = Corpus(data.path, data)
    if data.valid_path is None:
        return *corpus.split(), [corpus.reader.kept]
    valid = Corpus(data.valid_path, data)
    return corpus.stream, valid.stream, [corpus.reader.kept, valid.reader.kept]
