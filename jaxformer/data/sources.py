"""From a name to files: a file, a folder, a glob or a data set; and what each file holds, going by its name."""

import contextlib
import functools
import glob
import json
import logging
import os
import re
import sysconfig
from collections.abc import Callable
from pathlib import Path

from jaxformer.config import DataConfig
from jaxformer.data import first_release
from jaxformer.data.datasets import STDLIB, locate
from jaxformer.data.reading import TextFile, Unreadable, suffix
from jaxformer.errors import InputError
from jaxformer.hf.paths import FORM, local
from jaxformer.util.files import user_path

log = logging.getLogger(__name__)

JSON = (".jsonl", ".ndjson", ".jsonlines", ".jl", ".json")
ARROW = (".parquet", ".arrow", ".feather")
WORKBOOKS = (".xlsx", ".xlsm")
TABLES = (*JSON, *ARROW, *WORKBOOKS, ".csv", ".tsv")
# Formats that can pass for text, or for which there is better advice than to name an encoding.
_NOT_TEXT = {
    "a spreadsheet of a kind that is not read; save it as .xlsx or CSV": (".xls", ".xlsb", ".ods", ".numbers"),
    "an archive; unpack it": (".tar", ".tgz", ".tbz2", ".txz", ".tzst", ".zip", ".7z", ".rar"),
    "a document; convert it to text": (".pdf", ".doc", ".docx", ".odt", ".epub"),
    "binary": (".bin", ".npy", ".npz", ".pkl", ".pickle", ".pt", ".safetensors", ".pyc", ".sqlite", ".db"),
}
_SPLIT = re.compile(r"(?<![a-z])(train|test|dev|eval|val|valid|validation)(?![a-z])")
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors")
_NOTE = r"(README|LICEN[CS]E|COPYING|NOTICE|CITATION|CHANGELOG|DATASHEET)"
_NOTES = re.compile(
    rf"{_NOTE}(\.(md|txt|rst|cff))?|README[-_.].*\.md|(md5|sha\d*)sums(\.txt)?"
    r"|.*\.(md5|sha\d*)|(dataset_(info|infos|dict)|state)\.json|_success",
    re.IGNORECASE,
)
_NOTE_IN_CAPITALS = re.compile(rf"{_NOTE}[-_.][A-Za-z].*")  # LICENSE-DATA, but not license_plates.txt


class Source:
    """One file of the data. `warned` holds the warnings that its fellows have had, so that shards share one.

    Without it, nothing is reported.
    """

    def __init__(self, path: Path, data: DataConfig, warned: set[str] | None) -> None:
        self.path, self.data, self._warned, self.ending = path, data, warned, suffix(path)
        if not self.ending and path.is_file() and not first_release.active() and self.json_ending:
            self.ending = self.json_ending

    @property
    def is_table(self) -> bool:
        """Whether it holds records, and not one text."""
        return self.ending in TABLES

    @property
    def is_note(self) -> bool:
        """Whether it is named as what comes with a data set, such as a README."""
        return _is_note(self.path)

    @functools.cached_property
    def json_ending(self) -> str | None:
        """.jsonl if its first line is a JSON object, and .json if it opens a list of them, or an indented one."""
        with contextlib.suppress(InputError, ValueError, RecursionError):
            start = next(self.text.chunks())
            if re.match(r'\s*(\[\s*\{\s*"|\{ *\n\s*"[^"\n]*" *:)', start):
                return ".json"
            if re.match(r'\s*\{ *"', start):
                json.loads(next(filter(str.strip, self.text.lines())), strict=False)
                return ".jsonl"
        return None

    @functools.cached_property
    def text(self) -> TextFile:
        """The file as text."""
        for what, endings in _NOT_TEXT.items():
            if self.ending in endings and not self.data.encoding:
                raise Unreadable(f"{self.path} is not text, but {what}.")
        file = TextFile(self.path, self.data.encoding)
        if not self.data.encoding and file.encoding not in ("utf-8", "utf-16", "utf-32"):
            self.warn(f"it is not UTF-8; reading it as {file.encoding}. Set data.encoding if that is wrong.")
        return file

    def running_text(self) -> TextFile:
        """`text`, for a reader that takes it as it stands, with a warning if it holds records."""
        if not first_release.active() and (ending := self.json_ending):
            kind = "JSON Lines" if ending == ".jsonl" else "JSON"
            self.warn(
                f"it looks like {kind}, but is read as text, braces and all. Name it {ending} to read its records."
            )
        return self.text

    def warn(self, message: str) -> None:
        """Report a guess, once."""
        if self._warned is not None and message not in self._warned:
            self._warned.add(message)
            log.warning(f"{self.path}: {message}")


def files_at(name: str) -> list[Path]:
    """The files that `name` stands for, in sorted order: no hidden ones, no run's, and no tokens made of the rest."""
    if (name := local(name)) == STDLIB:
        left_out = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
        return [file for file in _walk(Path(sysconfig.get_path("stdlib")), left_out) if file.suffix == ".py"]
    if not is_glob(name):
        path = locate(name)
        return _without_prepared(_walk(path), path) if path.is_dir() else [path]
    found = [Path(match) for match in glob.glob(os.path.expanduser(name), recursive=True)]
    files = {file for path in _existing(found, name) for file in (_walk(path) if path.is_dir() else [path])}
    root = Path(os.path.expanduser(re.split(r"[*?\[]", name)[0] + "_")).parent
    if not (kept := _outside(_belongs_to_a_run, sorted(files, key=lambda file: file.parts), root)):
        raise InputError(f"{name} matches no file. Files on the hub are named as {FORM}.")
    return _without_prepared(kept, root)


def passed_over(name: str, files: list[Path]) -> list[Path]:
    """The files and subfolders of the folder `name` that gave none of its `files`, the hidden ones last."""
    if (name := local(name)) == STDLIB or is_glob(name) or not (root := locate(name)).is_dir():
        return []
    below = {folder for parent in {file.parent for file in files} for folder in (parent, *parent.parents)}
    folders = {folder for folder in below if folder.is_relative_to(root)}
    others = {entry for folder in folders for entry in folder.iterdir()} - folders - set(files)
    return sorted(filter(Path.exists, others), key=lambda entry: (entry.name.startswith("."), entry))


def without_validation(files: list[Path], valid: list[Path]) -> tuple[list[Path], str]:
    """The training files that are not among the `valid` ones, unless all are; and what to say of it, if anything."""
    held = set() if first_release.active() else {file.resolve() for file in valid}
    if not held or not (shared := {file for file in files if file.resolve() in held}):
        return files, ""
    if len(shared) == len(files):
        return files, "all of it is validation data too, so validation scores what was trained on."
    names = ", ".join(map(str, sorted(shared)[:5])) + ", ..." * (len(shared) > 5)
    return [file for file in files if file not in shared], f"leaving the validation data out of training: {names}."


def in_models(files: list[Path]) -> set[Path]:
    """Those in a folder with a model's weights, such as an export, unless there is no other data."""
    folders = {file.parent for file in files if _WEIGHTS.fullmatch(file.name)}
    found = {file for file in files if not folders.isdisjoint(file.parents)} if folders else set()
    return found if any(file not in found and not _is_note(file) for file in files) else set()


def splits_of(files: list[Path]) -> list[str | None]:
    """`train`, `validation` or `test` for each file whose path, where it departs from the others', names a split."""
    shared = len(os.path.commonpath([file.absolute().parent for file in files])) if files else 0
    words = [_SPLIT.findall(str(file.absolute())[shared:].lower()) for file in files]
    return [(found[-1] if found[-1] in ("train", "test") else "validation") if found else None for found in words]


def is_glob(name: str) -> bool:
    """Whether `name` is a pattern. A file may have such characters in its name too."""
    return glob.has_magic(name) and not user_path(name).exists()


def _walk(root: Path, left_out: set[str] | frozenset[str] = frozenset()) -> list[Path]:
    def refuse(error: OSError) -> None:
        if not first_release.active():
            raise InputError(f"cannot read {error.filename}: {error.strerror}.")

    files, inside = [], root.resolve()
    seen = {inside}
    for parent, folders, names in os.walk(root, onerror=refuse, followlinks=not first_release.active()):
        folder, place = Path(parent), Path(parent).resolve()
        # A link that leads back into the tree, or to where another has led, would give its files twice.
        again = folder.is_symlink() and (place.is_relative_to(inside) or inside.is_relative_to(place))
        if folder != root and (again or place in seen or _belongs_to_a_run(folder)):
            folders.clear()
            continue
        seen.add(place)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in left_out)
        files += [folder / name for name in names if not name.startswith(".")]
    return sorted((file for file in _existing(files, root) if file.is_file()), key=lambda file: file.parts)


def _existing(paths: list[Path], name: object) -> list[Path]:
    broken = {path for path in paths if not path.exists()}
    if broken and not first_release.active():
        log.warning(f"{name}: leaving out links that lead nowhere, such as {min(broken)}.")
    return [path for path in paths if path not in broken]


def _is_note(path: Path) -> bool:
    in_capitals = _NOTE_IN_CAPITALS.fullmatch(path.name) and suffix(path) not in TABLES
    return bool(in_capitals or _NOTES.fullmatch(path.name))


def _outside(is_ours: Callable[[Path], bool], files: list[Path], root: Path) -> list[Path]:
    """The files that lie in no such folder below `root`."""

    @functools.cache
    def within(folder: Path) -> bool:
        return len(folder.parts) > len(root.parts) and (is_ours(folder) or within(folder.parent))

    return [file for file in files if not within(file.parent)]


def _without_prepared(files: list[Path], root: Path) -> list[Path]:
    """What `prepare` wrote below `root` is data only where there is nothing that it could have been made of."""
    rest = _outside(lambda folder: {"format_version", "dtype"} <= _keys(folder / "tokens.json"), files, root)
    has_text = any(suffix(file) not in (".bin", ".log", ".sh") and not _is_note(file) for file in rest)
    return rest if has_text and not first_release.active() else files


def _keys(path: Path) -> set[str]:
    """Those of the JSON object in a file, if there is one."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return set(json.loads(path.read_bytes()))
    return set()


def _belongs_to_a_run(folder: Path) -> bool:
    """Whether it is the folder of a run or a sweep, or a place for checkpoints. Each changes while a run trains."""
    if first_release.runs_are_data():
        return False
    return (
        {"format_version", "run"} <= _keys(folder / "config.json")
        or _keys(folder / "owner.json") == {"id", "run"}
        or _keys(folder / "sweep.json") == {"format_version", "arms"}
    )
