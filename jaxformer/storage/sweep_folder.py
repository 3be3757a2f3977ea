"""The files of a sweep: a folder of runs for each arm, and sweep.json, which says whose each folder is."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxformer.config import Config, flatten
from jaxformer.config.arms import Arm
from jaxformer.errors import InputError
from jaxformer.storage import lock
from jaxformer.util.files import read_description, user_path, write_description


class SweepFolder:
    """Only a lock is written before `save`.

    Attributes:
        arms: for each arm's folder, its `name`, its `settings`, and its `parameters` and `flops` once they are known.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path)
        self.results, self.report, self._index = (self.path / n for n in ("results.json", "report.html", "sweep.json"))
        self.arms: dict[str, dict[str, Any]] = {}

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Lock the folder and read its index. One that holds someone else's files is refused."""
        foreign = [path.name for path in (self.results, self.report, self.path / "config.json") if path.exists()]
        if foreign and not self._index.exists():
            raise InputError(f"{self.path} has {foreign[0]}, but no sweep; choose another --workdir.")
        with lock.holding(self.path / ".lock", self._index):
            arms = read_description(self._index).get("arms") if self._index.exists() else {}
            if not isinstance(arms, dict) or not all(isinstance(x, dict) and "name" in x for x in arms.values()):
                raise InputError(f"{self._index} is damaged; restore it, or choose another --workdir.")
            self.arms = arms
            yield

    def folder_of(self, arm: Arm) -> str:
        """The folder that an arm of the same settings has, else the one of its name, else a new one."""
        defaults = flatten(Config())
        changed = {name: x for name, x in flatten(arm.config).items() if name != "seed" and x != defaults.get(name)}
        settings = None if arm.parts else json.loads(json.dumps(changed))  # code cannot be compared
        named = [folder for folder, entry in self.arms.items() if entry["name"] == arm.name]
        alike = [f for f in (*named, *self.arms) if settings is not None and self.arms[f].get("settings") == settings]
        folder = next(iter(alike + named), None) or self._new_folder(arm.name)
        self.arms[folder] = {"name": arm.name} | self.arms.get(folder, {}) | {"settings": settings}
        return folder

    def _new_folder(self, name: str) -> str:
        plain = re.sub(r"[^A-Za-z0-9_=,+.-]+", "_", name)[:100].strip(".") or "arm"
        taken = {name.lower() for name in (*self.arms, self.results.name, self.report.name, self._index.name)}
        choices = (f"{plain}-{n}" if n > 1 else plain for n in itertools.count(1))
        return next(choice for choice in choices if choice.lower() not in taken)

    def save(self) -> None:
        """Write the index."""
        write_description(self._index, {"arms": self.arms})
