"""Where a run keeps its checkpoints: in its own folder, or in a place that it points to and has marked as its own."""

import functools
import json
import os
import uuid
from pathlib import Path
from typing import Any

from jaxformer.errors import InputError
from jaxformer.util.files import read_description, user_path, write_description, write_text

MARK = "owner.json"


class CheckpointStore:
    """The run's checkpoints.json and the place's owner.json hold the same random id, so no two runs share a place."""

    def __init__(self, run: Path) -> None:
        self._run, self.pointer = run, run / "checkpoints.json"
        self._chosen: str | None = None

    @functools.cached_property
    def folder(self) -> Any:
        """A `pathlib.Path`, or an `epath.Path` for a URL."""
        if not self.pointer.exists():
            return self._run / "checkpoints"
        pointer = read_description(self.pointer)
        if _mark(pointer["location"]).get("id") != pointer["id"]:
            raise InputError(
                f"{self._run} keeps its checkpoints in {pointer['location']}, but that is gone or is not its own. "
                "If it has moved, train with --checkpoint-dir set to the new place."
            )
        return _path(pointer["location"])

    def choose(self, location: str | None) -> None:
        """Before training: keep the place, take an empty one if there are no checkpoints, or follow a move."""
        pointer = read_description(self.pointer) if self.pointer.exists() else None
        if location is None:
            if pointer is None:
                return
            location = str(self.folder)
        mark, place = _mark(location), _path(location)
        if pointer is None or mark.get("id") != pointer["id"]:
            if mark or (place.exists() and (not place.is_dir() or any(place.iterdir()))):
                raise InputError(f"--checkpoint-dir={location} has something else in it; choose an empty place.")
            if place == self._run.resolve():
                raise InputError("--checkpoint-dir is the run folder itself; leave it out.")
            if any(path.name.isdigit() for path in self.folder.glob("*")):
                raise InputError(f"{self._run} already has checkpoints in {self.folder}; leave out --checkpoint-dir.")
        elif (
            (last := Path(mark["run"], self.pointer.name)).exists()
            and not last.samefile(self.pointer)
            and read_description(last) == pointer | {"location": location}
        ):
            raise InputError(
                f"{self._run} is a copy of {mark['run']}, and would replace its checkpoints in {location}; "
                "copy those too, and name the copy in --checkpoint-dir."
            )
        self._chosen, self.folder = location, place

    def claim(self) -> None:
        """Record the choice, if one was made."""
        if self._chosen is None:
            return
        mark = {"id": _mark(self._chosen).get("id") or uuid.uuid4().hex, "run": str(self._run.resolve())}
        if mark != _mark(self._chosen):
            self.folder.mkdir(parents=True, exist_ok=True)
            if isinstance(self.folder, Path):
                write_text(self.folder / MARK, json.dumps(mark))
            else:  # an object appears whole or not at all
                (self.folder / MARK).write_text(json.dumps(mark))
        write_description(self.pointer, {"location": self._chosen, "id": mark["id"]})

    def damaged(self) -> Any:
        """The folder for checkpoints that cannot be read."""
        if not self.pointer.exists():
            (folder := self._run / "damaged").mkdir(exist_ok=True)
            return folder
        (folder := self.folder / "damaged").mkdir(exist_ok=True)
        (folder / "commit_success.txt").write_text("")  # or orbax would take it for an unfinished save, and delete it
        return folder


def absolute(location: str | os.PathLike[str]) -> str:
    """A URL, or a path that means the same from any directory."""
    location = os.fspath(location)
    return location.rstrip("/") if "://" in location else str(user_path(location).resolve())


def _path(location: str) -> Any:
    if "://" not in location:
        return Path(location)
    if not location.startswith("gs://"):
        raise InputError(f"orbax cannot write to {location}; give a gs:// URL, or a folder where the store is mounted.")
    from etils import epath

    return epath.Path(location)


def _mark(location: str) -> dict[str, str]:
    mark = _path(location) / MARK
    try:
        return json.loads(mark.read_text()) if mark.exists() else {}
    except ImportError as error:
        raise InputError(f"{location} needs the package gcsfs: pip install gcsfs.") from error
    except Exception as error:  # each store raises its own kinds
        raise InputError(f"cannot read {mark}: {error!r}") from error
