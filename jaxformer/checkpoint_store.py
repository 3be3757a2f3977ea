"""Where a run keeps its checkpoints: in its own folder, or in a place that it points to and has marked as its own."""

import functools
import json
import os
import uuid
from pathlib import Path
from typing import Any

from jaxformer.errors import InputError
from jaxformer.files import read_description, write_description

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
        if _owner(pointer["location"]) != pointer["id"]:
            raise InputError(
                f"{self._run} keeps its checkpoints in {pointer['location']}, but that is gone or is not its own. "
                "If it has moved, train with --checkpoint-dir set to the new place."
            )
        return _path(pointer["location"])

    def choose(self, location: str | os.PathLike[str]) -> None:
        """Use an empty place for a run without checkpoints, or the place that its own have been moved to."""
        location = os.fspath(location).rstrip("/")
        location = location if "://" in location else str(Path(location).expanduser().resolve())
        if not (self.pointer.exists() and _owner(location) == read_description(self.pointer)["id"]):
            place = _path(location)
            if _owner(location) or (place.exists() and (not place.is_dir() or any(place.iterdir()))):
                raise InputError(f"--checkpoint-dir={location} has something else in it; choose an empty place.")
            if place == self._run.resolve():
                raise InputError("--checkpoint-dir is the run folder itself; leave it out.")
            if any(path.name.isdigit() for path in self.folder.glob("*")):
                raise InputError(f"{self._run} already has checkpoints in {self.folder}; leave out --checkpoint-dir.")
        self._chosen, self.folder = location, _path(location)

    def claim(self) -> None:
        """Record the choice, if one was made."""
        if self._chosen is None:
            return
        owner = _owner(self._chosen) or uuid.uuid4().hex
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / MARK).write_text(json.dumps({"id": owner}))
        write_description(self.pointer, {"location": self._chosen, "id": owner})


def _path(location: str) -> Any:
    if "://" not in location:
        return Path(location)
    if not location.startswith("gs://"):
        raise InputError(f"orbax cannot write to {location}; give a gs:// URL, or a folder where the store is mounted.")
    from etils import epath

    return epath.Path(location)


def _owner(location: str) -> str | None:
    mark = _path(location) / MARK
    try:
        return json.loads(mark.read_text())["id"] if mark.exists() else None
    except ImportError as error:
        raise InputError(f"{location} needs the package gcsfs: pip install gcsfs.") from error
    except Exception as error:  # each store raises its own kinds
        raise InputError(f"cannot read {mark}: {error!r}") from error
