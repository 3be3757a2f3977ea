"""A stored run goes on as it began.

| `Record.revision` | a given `LanguageModeling` reads chats | LoRA acts on a stranger's layers | sown losses | data |
| 0 | as running text | no | are dropped | is read as `data/first_release.py` says |
| 1 | as the stock task does | yes | are trained on | likewise |
| 2 | likewise | yes | likewise | is read as the docs say |
"""

import dataclasses
import functools
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from jaxformer.config import Config
from jaxformer.data import first_release
from jaxformer.data.token_files import without_counts
from jaxformer.nn.parts import Role
from jaxformer.params import weights
from jaxformer.params.roles import Inventory
from jaxformer.storage.run_folder import Record
from jaxformer.tasks import LanguageModeling, Task
from jaxformer.tokenization.pieces import PieceTokenizer
from jaxformer.tokenization.tokenizers import Tokenizer

log = logging.getLogger(__name__)

REVISION = 2


def _first_release_roles(shapes: Any) -> dict[str, Role]:
    def role(name: str, axes: int) -> Role:
        parts = name.split("/")
        if axes != 2:
            return "vector"
        if parts[-1] == "embedding":
            return "embedding"
        return "head" if parts[0] in ("head", "classifier") else "matrix"

    return {name: role(name, x.ndim) for name, x in weights.flatten(shapes).items()}


def roles_to_record(inventory: Inventory) -> dict[str, Role]:
    """The roles that `Record.roles` has to hold."""
    implied = _first_release_roles(inventory.shapes)
    return {name: role for name, role in inventory.roles.items() if role != implied[name]}


def stored_roles(shapes: Any, stored: Record) -> dict[str, Role]:
    """The roles of a stored run's parameters."""
    return _first_release_roles(shapes) | stored.roles


def inventory_as_before(inventory: Inventory, stored: Record) -> Inventory:
    """With the roles that the run began with, on which the structure of its optimiser state depends."""
    if stored.revision == 0:  # no adapter is merged, so those of strangers' layers stay at zero
        layers = frozenset(name.removesuffix("/kernel") for name in inventory.roles)
        inventory = dataclasses.replace(inventory, dense_layers=layers)
    roles = stored_roles(inventory.shapes, stored)
    changed = [name for name, role in inventory.roles.items() if role != roles[name]]
    if changed and "optimizer" not in stored.custom:
        name = changed[0]
        log.warning(
            f"the run keeps the roles that it began with, which differ for {len(changed)} parameters: {name} stays a "
            f"{roles[name]}, and would be a {inventory.roles[name]} in a new --workdir."
        )
    return dataclasses.replace(inventory, roles={name: roles[name] for name in inventory.roles})


def keep_reading_as_before(stored: Record, given: Task) -> None:
    """A `LanguageModeling` that was passed in, and so began by reading chats as running text, goes on doing so."""
    if isinstance(given, LanguageModeling) and stored.revision == 0:
        given.detects_chats = False


def reading_as_before(
    stored: Record | None, task: Task, config: Config
) -> tuple[str, Callable[[], AbstractContextManager]]:
    """The data's fingerprint, and what makes the context to read the data in."""
    if stored is None or stored.revision >= 2:
        fingerprint = task.fingerprint(config)
        if stored and stored.data_fingerprint == without_counts(fingerprint):
            fingerprint = stored.data_fingerprint
        return fingerprint, nullcontext
    with first_release.reading():
        fingerprint = task.fingerprint(config)
    with_runs = functools.partial(first_release.reading, with_runs=True)
    with with_runs():
        if fingerprint != stored.data_fingerprint == task.fingerprint(config):
            log.warning(f"the run began by reading the run folders inside {config.data.path} as data, and goes on so.")
            return stored.data_fingerprint, with_runs
    return fingerprint, first_release.reading


def tokenizer_as_before(tokenizer: Tokenizer | None, stored: Record) -> Tokenizer | None:
    """With the cuts that the run's text has had."""
    if isinstance(tokenizer, PieceTokenizer) and stored.revision < 2:
        return dataclasses.replace(tokenizer, cuts_at_punctuation=False)
    return tokenizer
