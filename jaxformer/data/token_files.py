"""Tokenised text on disk: train.bin, val.bin and their description, read through memory maps."""

import collections
import dataclasses
import hashlib
import itertools
import json
import logging
import os
import pickle
import shutil
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from jaxformer.config import DataConfig
from jaxformer.data import datasets
from jaxformer.data.corpus import Stream, read_splits
from jaxformer.data.reading import BLOCK, digest
from jaxformer.data.vocabularies import LEARNED, character_tokenizer, learn_tokenizer, load_tokenizer
from jaxformer.errors import InputError
from jaxformer.tokenization.tokenizers import Tokenizer
from jaxformer.util.files import (
    FORMAT_VERSION,
    cache_folder,
    read_description,
    require_free,
    staged,
    user_path,
    write_description,
)

log = logging.getLogger(__name__)

DESCRIPTION = "tokens.json"


@dataclasses.dataclass(frozen=True)
class TokenData:
    """Both splits as flat arrays of ids, and the tokenizer that made them."""

    train: np.ndarray
    valid: np.ndarray
    tokenizer: Tokenizer


def is_token_path(name: str) -> bool:
    """Whether `name` is a .bin file, or a folder with a train.bin."""
    path = user_path(name)
    return (path / "train.bin").is_file() or (path.suffix == ".bin" and path.is_file())


def load_tokens(data: DataConfig, tokenizer: Tokenizer | None = None) -> TokenData:
    """Open token files, or tokenise text into the cache unless it is there already. A given tokenizer is binding."""
    data = datasets.expand(data)
    if data.valid_path is not None and is_token_path(data.path) != is_token_path(data.valid_path):
        raise InputError(f"{data.path} and {data.valid_path} must both be text, or both be token files.")
    if is_token_path(data.path):
        return _open_splits(data, tokenizer)
    train, valid = read_splits(data)
    tokenizer = tokenizer or learn_tokenizer(data.tokenizer, train(), valid(), data.bpe_vocab_size)
    sources = [datasets.files_at(name) for name in (data.path, data.valid_path) if name is not None]
    options = [data.text_column, data.encoding, data.delimiter, data.header, data.parse_special]
    formats = [[file.suffixes[-2:] for file in files] for files in sources]
    key = json.dumps([FORMAT_VERSION, "crc32", list(map(digest, sources)), formats, tokenizer.fingerprint, options])
    folder = cache_folder() / "tokens" / hashlib.sha256(key.encode()).hexdigest()[:32]

    def opened() -> TokenData:
        if not (folder / DESCRIPTION).is_file():
            raise InputError(f"{folder} has no {DESCRIPTION}.")
        return TokenData(_open(folder / "train.bin", tokenizer), _open(folder / "val.bin", tokenizer), tokenizer)

    if folder.is_dir():
        try:
            return opened()
        except (InputError, OSError):
            log.warning(f"the cached tokens in {folder} are damaged; making them again.")
            shutil.rmtree(folder, ignore_errors=True)
    try:
        _write(folder, train, valid, tokenizer, data.parse_special)
    except OSError as error:
        if not folder.is_dir():  # else another process was quicker, with the same content
            raise InputError(f"cannot write tokens to {folder}: {error}; set JAXFORMER_CACHE.") from error
    return opened()


def prepare(data: DataConfig, out: Path) -> dict[str, Any]:
    """Tokenise text into a new folder, and return its description."""
    require_free(out)
    data = datasets.expand(data)
    train, valid = read_splits(data)
    tokenizer = learn_tokenizer(data.tokenizer, train(), valid(), data.bpe_vocab_size)
    _write(out.resolve(), train, valid, tokenizer, data.parse_special)
    return read_description(out / DESCRIPTION)


def _write(folder: Path, train: Stream, valid: Stream, tokenizer: Tokenizer, parse_special: bool) -> None:
    dtype = "uint16" if tokenizer.vocab_size <= 2**16 else "uint32"
    counts: dict[str, int] = collections.Counter()
    checksums: dict[str, int] = collections.Counter()
    with staged(folder) as draft:
        tokenizer.save(draft / "tokenizer")
        for name, stream in ("train.bin", train), ("val.bin", valid):
            with (draft / name).open("wb") as file:
                for ids in encode_stream(stream(), tokenizer, parse_special):
                    content = ids.astype(np.dtype(dtype).newbyteorder("<")).data
                    file.write(content)
                    checksums[name] = zlib.crc32(content, checksums[name])
                    counts[name] += len(ids)
                file.flush()
                os.fsync(file.fileno())
        description = {"dtype": dtype, "tokenizer": tokenizer.name, "vocab_size": tokenizer.vocab_size}
        write_description(draft / DESCRIPTION, description | {"tokens": counts, "crc32": checksums})


def encode_stream(
    stream: Iterable[str | None], tokenizer: Tokenizer, parse_special: bool = False
) -> Iterator[np.ndarray]:
    """Ids in order, with an end token after each document. All cores work, on a bounded amount of text."""
    end = np.array([] if tokenizer.eos_id is None else [tokenizer.eos_id], np.int32)

    def encode(job: list[str | None]) -> np.ndarray:
        return np.concatenate(
            [end if text is None else tokenizer.encode_array(text, False, parse_special) for text in job]
        )

    def jobs() -> Iterator[list[str | None]]:
        job: list[str | None] = []
        size = 0
        for text in tokenizer.rechunk(stream):
            job.append(text)
            if (size := size + len(text or "")) >= BLOCK:
                yield job
                job, size = [], 0
        yield [*job, ""]

    workers = min(os.cpu_count() or 1, 32)
    with ThreadPoolExecutor(workers) as pool:
        submitted = (pool.submit(encode, job) for job in jobs())
        waiting: collections.deque[Future[np.ndarray]] = collections.deque(itertools.islice(submitted, 2 * workers))
        while waiting:
            yield waiting.popleft().result()
            waiting.extend(itertools.islice(submitted, 1))


def _open_splits(data: DataConfig, required: Tokenizer | None) -> TokenData:
    train_file, *partner = _token_files(data.path)
    tokenizer = _stored_tokenizer(train_file.parent)
    if tokenizer is None and required is None and data.tokenizer in LEARNED:
        raise InputError(
            f"{train_file} does not say which tokenizer made it; name that one, "
            "as in --config.data.tokenizer=gpt2 for nanoGPT's files."
        )
    if tokenizer and not required and (made_with := _tokenizer_name(train_file.parent)) != data.tokenizer:
        log.warning(f"{data.path} was made with the tokenizer {made_with}; using that, not {data.tokenizer}.")
    tokenizer = required or tokenizer or load_tokenizer(data.tokenizer)
    train = open_token_file(train_file, tokenizer)
    if data.valid_path is not None or partner:
        return TokenData(train, open_token_file(data.valid_path or partner[0], tokenizer), tokenizer)
    cut = len(train) * 9 // 10
    return TokenData(train[:cut], train[cut:], tokenizer)


def _tokenizer_name(folder: Path) -> str:
    return read_description(folder / DESCRIPTION)["tokenizer"] if (folder / DESCRIPTION).is_file() else "char"


def _token_files(name: str | Path, with_validation: bool = True) -> list[Path]:
    """The training file at `name`, then the validation file that goes with it, if there is one."""
    path = user_path(name)
    train = path / "train.bin" if path.is_dir() else path
    partners = ("val.bin", "valid.bin") if with_validation and train.name == "train.bin" else ()
    return [train, *(file for partner in partners if (file := train.with_name(partner)).is_file())][:2]


def data_digest(data: DataConfig) -> str:
    """A hash of the content of every file that a run on `data` reads, wherever those files are."""
    data = datasets.expand(data)
    files: list[Path] = []
    for name in (getattr(data, field) for field in datasets.PATH_FIELDS):
        if name is not None and is_token_path(name):
            files += _token_files(name, with_validation=data.valid_path is None)
        elif name is not None:
            files += datasets.files_at(name)
    if pipe := next((file for file in files if not file.is_file()), None):
        raise InputError(f"{pipe} is not a regular file; training reads its data more than once.")
    return digest(files)


def open_token_file(name: str | Path, tokenizer: Tokenizer) -> np.ndarray:
    """Map a token file, or a folder's validation file, after checking that `tokenizer` can have made it."""
    path = user_path(name)
    path = _token_files(path)[-1] if path.is_dir() else path
    stored = _stored_tokenizer(path.parent)
    if stored and stored.fingerprint != tokenizer.fingerprint:
        raise InputError(
            f"{path} was made with another tokenizer ({stored.name}, {stored.vocab_size:,} ids) than the model's "
            f"({tokenizer.name}, {tokenizer.vocab_size:,} ids); prepare it again, or give the text itself."
        )
    return _open(path, tokenizer)


def _open(path: Path, tokenizer: Tokenizer) -> np.ndarray:
    described = (path.parent / DESCRIPTION).is_file()
    description = read_description(path.parent / DESCRIPTION) if described else {}
    dtype = description.get("dtype", "uint16" if tokenizer.vocab_size <= 2**16 else "uint32")
    if dtype not in ("uint16", "uint32"):
        raise InputError(f"{path.parent / DESCRIPTION} gives the width {dtype}; only uint16 and uint32 are read.")
    size, width = path.stat().st_size, np.dtype(dtype).itemsize
    count = description.get("tokens", {}).get(path.name, size // width)
    if size != count * width:
        raise InputError(f"{path} has {size:,} bytes, not {count * width:,}: it is cut short, or not {dtype}.")
    if not count:
        raise InputError(f"{path} holds no tokens; give more text.")
    ids = np.memmap(path, np.dtype(dtype).newbyteorder("<"), "r").view(np.ndarray)
    head = ids[:100_000]
    if not described and len(head) > 16 and np.mean(head[1::2] <= 3) > 0.99 > np.mean(head[::2] <= 3):
        raise InputError(f"{path} is wider than {dtype}: every second value is about zero. Use `jaxformer prepare`.")
    checksum = 0
    with path.open("rb") as file:  # not through the map, whose pages would all count as this process's memory
        while (block := np.fromfile(file, ids.dtype, 1 << 23)).size:
            checksum = zlib.crc32(block.data, checksum)
            if block.max() >= tokenizer.vocab_size:
                raise InputError(
                    f"{path} holds the id {block.max()}, but the tokenizer {tokenizer.name} has "
                    f"{tokenizer.vocab_size:,}; name the tokenizer that made it in data.tokenizer."
                )
    if checksum != description.get("crc32", {}).get(path.name, checksum):
        raise InputError(f"{path} has changed since it was written: its checksum is wrong. Prepare it again.")
    return ids


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def _stored_tokenizer(folder: Path) -> Tokenizer | None:
    if (folder / DESCRIPTION).is_file():
        read_description(folder / DESCRIPTION)
        return load_tokenizer(folder)
    if not (folder / "meta.pkl").is_file():
        return None
    try:  # nanoGPT's character vocabulary: only dicts, numbers and strings are let through
        with (folder / "meta.pkl").open("rb") as file:
            characters = _PlainData(file).load()["itos"]
        return character_tokenizer([characters[index] for index in range(len(characters))])
    except Exception as error:
        raise InputError(f"{folder / 'meta.pkl'} is not nanoGPT's character vocabulary: {error!r}") from error
