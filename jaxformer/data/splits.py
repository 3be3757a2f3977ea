"""What belongs to training, validation and test: by the names that the data gives, or else by holding a tenth out."""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jaxformer.config import DataConfig
from jaxformer.errors import InputError

HELD_OUT = "validation", "test"  # in the order in which they are taken for scoring
_WORDS = dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "validation")
_WORDS |= {"train": "train", "training": "train", "test": "test", "testing": "test"}


class NoSuchSplit(InputError):
    """The data names no split of the kind that was asked for."""


class NothingHeldOut(InputError):
    """Every record that could be held out has a copy in training."""


def split_named(text: str) -> str | None:
    """train, validation or test, by the last word that names one."""
    return next((_WORDS[word] for word in reversed(re.findall("[a-z]+", text.lower())) if word in _WORDS), None)


def splits_of(files: list[Path]) -> list[str | None]:
    """The split that each file's path names, where it departs from the others'."""
    shared = len(os.path.commonpath([file.absolute().parent for file in files])) if files else 0
    return [split_named(str(file.absolute())[shared:]) for file in files]


def files_of(asked: str, names: dict[Path, str | None]) -> tuple[list[Path], str | None]:
    """The files that can hold `data.split`; and the held-out split that they are named as, if they are.

    Where all files are named alike, their names tell nothing apart, and each is what the user has asked for.
    """
    if asked == "all" or len(set(names.values())) == 1:
        return list(names), None
    for split in HELD_OUT:
        if asked in (split, "held_out") and split in names.values():
            return [file for file, own in names.items() if own == split], split
    return [file for file, own in names.items() if own not in HELD_OUT], None


class RecordKey:
    """A number that is equal for copies of a record."""

    def __init__(self) -> None:
        self._hash = hashlib.blake2b(digest_size=8)

    def add(self, text: str) -> str:
        """Take the next piece of the record in, and hand it on."""
        self._hash.update(text.encode(errors="replace"))
        return text

    @property
    def value(self) -> int:
        """Of the pieces so far."""
        return int.from_bytes(self._hash.digest())


def record_key(pieces: Iterable[str]) -> int:
    """That of a whole record."""
    key = RecordKey()
    for piece in pieces:
        key.add(piece)
    return key.value


def hold_out(keys: np.ndarray, data: DataConfig) -> tuple[np.ndarray, np.ndarray]:
    """Which records are for training and which for validation, given their keys. No key is on both sides."""
    if data.copies == "train":
        valid = _tenth(len(keys))
        if not (unseen := valid & ~np.isin(keys, keys[~valid])).any():
            raise NothingHeldOut(f"each held-out record of {data.path} has a copy in training; unset data.copies.")
        return ~valid, unseen
    _, firsts, distinct = np.unique(keys, return_index=True, return_inverse=True)
    if len(firsts) < 2:
        raise InputError(
            f"{data.path} has one example, or only copies of one, so none can be held out; "
            "add more, or set data.valid_path."
        )
    valid = _tenth(len(firsts))[np.argsort(np.argsort(firsts))][distinct]
    return ~valid, valid


def _tenth(count: int) -> np.ndarray:
    """One of each ten, or the last of fewer.

    Its place among the ten varies, or a file whose labels alternate would hold out only one class.
    """
    places = [10 * block + hashlib.sha256(str(block).encode()).digest()[0] % 10 for block in range(count // 10)]
    return np.isin(np.arange(count), places or [count - 1])
