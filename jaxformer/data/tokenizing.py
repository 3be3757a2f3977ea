"""Running text to token files: into the cache, or into a folder that the user keeps."""

import collections
import itertools
import os
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from jaxformer.config import DataConfig
from jaxformer.data import datasets, first_release
from jaxformer.data.cache import cached
from jaxformer.data.corpus import Stream, read_splits
from jaxformer.data.preview import show_example
from jaxformer.data.reading import BLOCK, digest
from jaxformer.data.token_files import DESCRIPTION, TokenData, is_token_path, open_splits, open_written
from jaxformer.data.vocabularies import learn_tokenizer, load_tokenizer
from jaxformer.errors import InputError
from jaxformer.tokenization.tokenizers import NEAR, Tokenizer
from jaxformer.util.files import read_description, require_free, staged, write_description


def load_tokens(data: DataConfig, tokenizer: Tokenizer | None = None) -> TokenData:
    """Open token files, or tokenise text into the cache unless it is there already. A given tokenizer is binding."""
    data = datasets.expand(data)
    if data.valid_path is not None and is_token_path(data.path) != is_token_path(data.valid_path):
        raise InputError(f"{data.path} and {data.valid_path} must both be text, or both be token files.")
    if is_token_path(data.path):
        return open_splits(data, tokenizer)
    train, valid, sources = read_splits(data)
    files = [[(digest([source.path]), source.ending) for source in split] for split in sources]
    text = [files, first_release.active(), data.text_column, data.encoding, data.delimiter, data.header]

    def learn() -> Tokenizer:
        return learn_tokenizer(data.tokenizer, train(), valid(), data.bpe_vocab_size)

    if tokenizer is None and data.tokenizer == "bpe":
        tokenizer = cached("merges", [text, data.bpe_vocab_size], lambda folder: learn().save(folder), load_tokenizer)
    chosen = tokenizer or learn()
    return cached(
        "tokens",
        [text, chosen.fingerprint, chosen.bos_id, data.parse_special],
        lambda folder: _write(folder, train, valid, chosen, data.parse_special),
        lambda folder: open_written(folder, chosen),
    )


def prepare(data: DataConfig, out: Path) -> dict[str, Any]:
    """Tokenise text into a new folder, and return its description."""
    require_free(out)
    data = datasets.expand(data)
    train, valid, _ = read_splits(data)
    tokenizer = learn_tokenizer(data.tokenizer, train(), valid(), data.bpe_vocab_size)
    with staged(out.resolve()) as draft:
        _write(draft, train, valid, tokenizer, data.parse_special)
    description = read_description(out / DESCRIPTION)
    width = np.dtype(description["dtype"]).newbyteorder("<")
    show_example(tokenizer, (np.fromfile(out / "train.bin", width, 64), True))
    return description


def _write(folder: Path, train: Stream, valid: Stream, tokenizer: Tokenizer, parse_special: bool) -> None:
    dtype = "uint16" if tokenizer.vocab_size <= 2**16 else "uint32"
    counts: dict[str, int] = collections.Counter()
    checksums: dict[str, int] = collections.Counter()
    tokenizer.save(folder / "tokenizer")
    for name, stream in ("train.bin", train), ("val.bin", valid):
        with (folder / name).open("wb") as file:
            for ids in encode_stream(stream(), tokenizer, parse_special):
                content = ids.astype(np.dtype(dtype).newbyteorder("<")).data
                file.write(content)
                checksums[name] = zlib.crc32(content, checksums[name])
                counts[name] += len(ids)
            file.flush()
            os.fsync(file.fileno())
    description = {"dtype": dtype, "tokenizer": tokenizer.name, "vocab_size": tokenizer.vocab_size}
    write_description(folder / DESCRIPTION, description | {"tokens": counts, "crc32": checksums})


def encode_stream(
    stream: Iterable[str | None], tokenizer: Tokenizer, parse_special: bool = False
) -> Iterator[np.ndarray]:
    """Ids in order, with the model's tokens around each document. All cores work, on a bounded amount of text."""
    start = np.array([] if tokenizer.bos_id is None or first_release.active() else [tokenizer.bos_id], np.int32)
    end = np.array([] if tokenizer.eos_id is None else [tokenizer.eos_id], np.int32)

    def encode(job: list[tuple[str, str | None]]) -> np.ndarray:
        parts = [start[:0]]
        for before, text in job:
            if text and not before:
                parts.append(start)
            parts.append(end if text is None else tokenizer.encode_after(before, text, parse_special))
        return np.concatenate(parts)

    def jobs() -> Iterator[list[tuple[str, str | None]]]:
        """Each piece comes with the last of its document's text before it."""
        job: list[tuple[str, str | None]] = []
        size, before = 0, ""
        for text in tokenizer.rechunk(stream, apart=False):
            job.append((before, text))
            before = "" if text is None else (before + text[-NEAR:])[-NEAR:]
            if (size := size + len(text or "")) >= BLOCK:
                yield job
                job, size = [], 0
        yield job

    workers = min(os.cpu_count() or 1, 32)
    with ThreadPoolExecutor(workers) as pool:
        submitted = (pool.submit(encode, job) for job in jobs())
        waiting: collections.deque[Future[np.ndarray]] = collections.deque(itertools.islice(submitted, 2 * workers))
        while waiting:
            yield waiting.popleft().result()
            waiting.extend(itertools.islice(submitted, 1))
