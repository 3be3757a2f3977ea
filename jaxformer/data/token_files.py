"""Opening tokenised text, ours or another program's, after checking that it is whole and of the right tokenizer."""

import dataclasses
import hashlib
import logging
import pickle
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from jaxformer.config import DataConfig
from jaxformer.config.checks import stock
from jaxformer.config.lists import source_configs
from jaxformer.data import datasets, first_release
from jaxformer.data.reader import Reader
from jaxformer.data.reading import SAMPLE, digest
from jaxformer.data.shards import HEADER, Shard, Shards, by_split, partner, read_header, token_files
from jaxformer.data.sources import files_at, splits_of, without_validation
from jaxformer.data.vocabularies import LEARNED, character_tokenizer, load_tokenizer
from jaxformer.errors import InputError
from jaxformer.tokenization.tokenizers import Tokenizer
from jaxformer.util.files import read_description

log = logging.getLogger(__name__)

DESCRIPTION = "tokens.json"
READ_WHOLE = 1 << 30  # bytes. Of more token files than that, a start checks and hashes only samples.
SAMPLES = 4096  # over all files


@dataclasses.dataclass(frozen=True)
class TokenData:
    """Both splits as flat arrays of ids, or as `Shards` if they are in several files; and their tokenizer."""

    train: Any
    valid: Any
    tokenizer: Tokenizer


def is_token_path(name: str) -> bool:
    """Whether `name` is a .bin file, or a folder or glob of them."""
    return bool(token_files(name))


def _split_files(data: DataConfig) -> tuple[list[Path], list[Path]]:
    """The training files, and the validation files if there are any."""
    train, valid = by_split(files := token_files(data.path))
    if [file.name for file in files] == ["train.bin"]:  # nanoGPT's, which comes with its partner
        valid = partner(files[0])
    if data.valid_path is not None:
        train, overlap = without_validation(train, valid := _validation_files(data.valid_path))
        if overlap and data.valid_path != data.path:
            log.warning(f"{data.path}: {overlap}")
    return train, valid


def _validation_files(name: str) -> list[Path]:
    train, valid = by_split(token_files(name))
    return valid or train


def open_splits(data: DataConfig, required: Tokenizer | None) -> TokenData:
    """The token files of a config. Without validation files, the last tenth is held out."""
    train_files, valid_files = _split_files(data)
    folder = train_files[0].parent
    tokenizer = _stored_tokenizer(folder)
    if tokenizer is None and required is None and data.tokenizer in LEARNED:
        raise InputError(
            f"{train_files[0]} does not say which tokenizer made it; name that one, "
            "as in --config.data.tokenizer=gpt2 for the files of nanoGPT and llm.c."
        )
    if tokenizer and not required and (made_with := _description(folder).get("tokenizer", "char")) != data.tokenizer:
        log.warning(f"{data.path} was made with the tokenizer {made_with}; using that, not {data.tokenizer}.")
    tokenizer = required or tokenizer or load_tokenizer(data.tokenizer)
    train = _open_all(train_files, tokenizer)
    log.info(f"{data.path}: token files for training: {len(train_files):,}; for validation: {len(valid_files):,}.")
    if not _description(folder):
        _report_others(data.path, {*train_files, *valid_files, folder / "meta.pkl", folder / "val.bin"})
    if valid_files:
        return TokenData(train, _open_all(valid_files, tokenizer), tokenizer)
    cut = len(train) * 9 // 10
    return TokenData(train[:cut], train[cut:], tokenizer)


def open_validation(name: str, tokenizer: Tokenizer) -> Any:
    """The ids to score: those of the validation files at `name`, or else of the test files, or else of all."""
    named = list(zip(files := token_files(name), splits_of(files), strict=True))
    valid, test = ([file for file, own in named if own == split] for split in ("validation", "test"))
    scored = valid or test or files
    log.info(f"{name}: token files to score: {len(scored):,}, beginning with {scored[0].name}.")
    if not _description(folder := scored[0].parent):
        _report_others(name, {*scored, folder / "meta.pkl"})
    return _open_all(scored, tokenizer)


def _report_others(name: str, known: set[Path]) -> None:
    if others := [file for file in files_at(name) if file not in known]:
        log.warning(f"{name}: leaving out {len(others):,} other files: {', '.join(map(str, others[:5]))}.")


def open_written(folder: Path, tokenizer: Tokenizer) -> TokenData:
    """A folder that was written here with `tokenizer`."""
    if not (folder / DESCRIPTION).is_file():
        raise InputError(f"{folder} has no {DESCRIPTION}.")
    samples = _samples(files := [folder / "train.bin", folder / "val.bin"])
    train, valid = (_checked(file, tokenizer, samples.get(file)).mapped() for file in files)
    return TokenData(train, valid, tokenizer)


def data_digest(data: DataConfig) -> str:
    """A hash of the content of every file that a run on `data` reads, wherever those files are."""
    if stock(data, "mixture") is not None:
        _require_apart(data)
        apart = [dataclasses.replace(data, path=data.valid_path, mixture=None)] if data.valid_path else []
        return hashlib.sha256("".join(map(data_digest, [*source_configs(data).values(), *apart])).encode()).hexdigest()
    return _digest(list(_files_by_split(data)))


def _digest(splits: list[list[Path]]) -> str:
    files = [file for split in splits for file in split]
    if pipe := next((file for file in files if not file.is_file()), None):
        raise InputError(f"{pipe} is not a regular file; training reads its data more than once.")
    return digest(files, _samples([file for file in files if file.suffix == ".bin"]))


def data_fingerprint(data: DataConfig) -> str:
    """`data_digest`, and the number of files in each split: the hash alone misses a move across their boundary."""
    if first_release.active():
        return data_digest(data)
    is_mixture = stock(data, "mixture") is not None
    splits = [x for part in (source_configs(data).values() if is_mixture else [data]) for x in _files_by_split(part)]
    counts = ",".join(str(len(split)) for split in splits if split)
    return f"{data_digest(data) if is_mixture else _digest(splits)}(files:{counts})"


def without_counts(fingerprint: str) -> str:
    """As a run holds it that was stored without the numbers of its files."""
    return re.sub(r"\(files:[\d,]*\)", "", fingerprint)


def _files_by_split(data: DataConfig) -> Iterator[list[Path]]:
    data = datasets.expand(data)
    for field in datasets.PATH_FIELDS:
        if (name := getattr(data, field)) is None:
            continue
        if not is_token_path(name):
            # Validation files inside the training data count in both, so that a move between the splits shows.
            yield Reader(name, data, quiet=True).data_files
            continue
        train, valid = _split_files(DataConfig(path=name))
        # A run that began with a folder as its valid_path holds the hash of that folder's train.bin.
        yield train
        if not data.valid_path or (field == "valid_path" and not first_release.active()):
            yield valid


def _require_apart(data: DataConfig) -> None:
    """A mixture's sources are read without a thought of `valid_path`, so it must not be a part of one."""
    if not data.valid_path:
        return
    valid = _validation_files(data.valid_path) or files_at(data.valid_path)
    for name in source_configs(data):
        files = _split_files(DataConfig(path=name))[0] if is_token_path(name) else files_at(name)
        if without_validation(files, valid)[0] != files:
            raise InputError(
                f"data.valid_path={data.valid_path} is inside {name} of data.mixture, and would be trained on; "
                "move it, or name the source's other files with a glob."
            )


def _samples(files: list[Path]) -> dict[Path, list[int]]:
    """Evenly spaced offsets from each file's start to its end, if the files are too large to read through."""
    sizes = {file: file.stat().st_size for file in files}
    if (total := sum(sizes.values())) <= READ_WHOLE or first_release.active():
        return {}
    gaps = {file: SAMPLES * size // total + 1 for file, size in sizes.items()}
    last = {file: max(size - SAMPLE, 0) for file, size in sizes.items()}
    return {file: [last[file] * n // gaps[file] // 4 * 4 for n in range(gaps[file] + 1)] for file in files}


def _description(folder: Path) -> dict[str, Any]:
    return read_description(folder / DESCRIPTION) if (folder / DESCRIPTION).is_file() else {}


def _open_all(files: list[Path], tokenizer: Tokenizer) -> Any:
    for folder, path in {file.parent: file for file in files}.items():
        if (stored := _stored_tokenizer(folder)) and stored.fingerprint != tokenizer.fingerprint:
            raise InputError(
                f"{path} was made with another tokenizer ({stored.name}, {stored.vocab_size:,} ids) than the model's "
                f"({tokenizer.name}, {tokenizer.vocab_size:,} ids); prepare it again, or give the text itself."
            )
    samples = _samples(files)
    shards = [_checked(file, tokenizer, samples.get(file)) for file in files]
    return shards[0].mapped() if len(shards) == 1 else Shards(shards)


def _checked(path: Path, tokenizer: Tokenizer, samples: list[int] | None) -> Shard:
    description = _description(path.parent)
    header = None if description else read_header(path)
    dtype = description.get("dtype", "uint16" if tokenizer.vocab_size <= 2**16 else "uint32")
    if dtype not in ("uint16", "uint32"):
        raise InputError(f"{path.parent / DESCRIPTION} gives the width {dtype}; only uint16 and uint32 are read.")
    size, offset = path.stat().st_size, HEADER if header else 0
    dtype, count = header or (dtype, description.get("tokens", {}).get(path.name, size // np.dtype(dtype).itemsize))
    shard = Shard(path, np.dtype(dtype).newbyteorder("<"), offset, count)
    if size != (expected := offset + count * shard.dtype.itemsize):
        raise InputError(f"{path} has {size:,} bytes, not {expected:,}: it is cut short, or not {dtype}.")
    if count <= 0:
        raise InputError(f"{path} holds no tokens; give more text.")
    head = np.fromfile(path, shard.dtype, SAMPLE if samples else 100_000)
    if not (description or header) and len(head) > 16 and np.mean(head[1::2] <= 3) > 0.99 > np.mean(head[::2] <= 3):
        raise InputError(f"{path} is wider than {dtype}: every second value is about zero. Use `jaxformer prepare`.")
    checksum, written = 0, None if samples else description.get("crc32", {}).get(path.name)
    step = SAMPLE if samples else 1 << 24
    with path.open("rb") as file:  # not through a map, whose pages would all count as this process's memory
        for start in samples or range(offset, size, step):
            file.seek(max(start, offset))
            block = np.fromfile(file, shard.dtype, step // shard.dtype.itemsize)
            checksum = checksum if written is None else zlib.crc32(block.data, checksum)
            if block.max() >= tokenizer.vocab_size:
                raise InputError(
                    f"{path} holds the id {block.max()}, but the tokenizer {tokenizer.name} has "
                    f"{tokenizer.vocab_size:,}; name the tokenizer that made it in data.tokenizer."
                )
    if written not in (None, checksum):
        raise InputError(f"{path} has changed since it was written: its checksum is wrong. Prepare it again.")
    return shard


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def _stored_tokenizer(folder: Path) -> Tokenizer | None:
    if _description(folder):
        return load_tokenizer(folder)
    if not (folder / "meta.pkl").is_file():
        return None
    try:  # nanoGPT's character vocabulary: only dicts, numbers and strings are let through
        with (folder / "meta.pkl").open("rb") as file:
            characters = _PlainData(file).load()["itos"]
        return character_tokenizer([characters[index] for index in range(len(characters))])
    except Exception as error:
        raise InputError(f"{folder / 'meta.pkl'} is not nanoGPT's character vocabulary: {error!r}") from error
