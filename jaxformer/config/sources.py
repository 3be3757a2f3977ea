"""Where configs come from: Python files, stored JSON and command-line overrides."""

import dataclasses
import difflib
import os
import runpy
import traceback
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxformer.config.checks import hints, options
from jaxformer.config.run import Config
from jaxformer.errors import InputError, suggest

_GROUPS: dict[str, Any] = {name: hint for name, hint in hints(Config).items() if dataclasses.is_dataclass(hint)}
_FIELDS = {name: hint for name, hint in hints(Config).items() if name not in _GROUPS} | {
    f"{group}.{name}": hint for group, kind in _GROUPS.items() for name, hint in hints(kind).items()
}


def bundled_configs() -> dict[str, Path]:
    """The configs that ship with the package: inside it in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def load_config(source: str | os.PathLike[str]) -> Config:
    """Run a config file, given by its path or a bundled config's name, and return its `get_config()`."""
    path = Path(source).expanduser()
    if not path.is_file():
        bundled = bundled_configs()
        if str(source) not in bundled:
            raise InputError(f"{source} is neither a file nor a bundled config; {suggest(path.stem, bundled)}")
        path = bundled[str(source)]
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        config = get_config() if callable(get_config) else None
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise InputError(f"{path}{f', line {lines[-1]}' if lines else ''}: {_explain(error)}") from error
    if not isinstance(config, Config):
        raise InputError(f"{path} must define get_config(), which returns a jaxformer.Config.")
    return config


def _explain(error: Exception) -> str:
    _, misspelt, name = str(error).partition("unexpected keyword argument '")
    if misspelt and "Config" in str(error):
        return _unknown(name.partition("'")[0])
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


def _unknown(name: str) -> str:
    by_last_part = {field.rpartition(".")[2]: field for field in _FIELDS}
    near = difflib.get_close_matches(name.rpartition(".")[2], by_last_part, n=1)
    ending = f"did you mean {by_last_part[near[0]]}?" if near else "docs/config.md lists the fields."
    return f"there is no config field {name}; {ending}"


def _flat(tree: Mapping[str, Any]) -> dict[str, Any]:
    nested = {f"{group}.{name}": value for group in _GROUPS for name, value in tree.get(group, {}).items()}
    return {name: value for name, value in tree.items() if name not in _GROUPS} | nested


def flatten(config: Config) -> dict[str, Any]:
    """Every field under its dotted name, such as `train.steps`."""
    return _flat(dataclasses.asdict(config))


def from_dict(tree: Mapping[str, Any]) -> Config:
    """The inverse of `dataclasses.asdict`. Fields that an older release did not have take their defaults."""
    return _replace(Config(), _flat(tree))


def override(config: Config, flags: Mapping[str, str]) -> Config:
    """Apply fields as they are typed on a command line: `{"train.steps": "500"}`."""
    return _replace(config, {name: _parse(text, _FIELDS.get(name, str)) for name, text in flags.items()})


def _replace(config: Config, values: Mapping[str, Any]) -> Config:
    # All of a group's fields change at once: a new width and a new head count may be valid only together.
    changes: dict[str, dict[str, Any]] = {"": {}}
    for name, value in values.items():
        if name not in _FIELDS:
            raise InputError(_unknown(name))
        group, _, field = name.rpartition(".")
        changes.setdefault(group, {})[field] = value
    top = changes.pop("")
    groups = {group: dataclasses.replace(getattr(config, group), **fields) for group, fields in changes.items()}
    return dataclasses.replace(config, **top, **groups)


def _parse(text: str, hint: Any) -> Any:
    """The value that `text` spells for a field. What spells nothing stays text, for the field's check to refuse."""
    kind, *others = options(hint)
    if type(None) in others and text.lower() in ("none", "null"):
        return None
    if kind is bool:
        return {"true": True, "false": False}.get(text.lower(), text)
    if typing.get_origin(kind) is typing.Annotated:
        try:
            number = float(text)
        except ValueError:
            return text
        return int(number) if number.is_integer() else number
    return text
