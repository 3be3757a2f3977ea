"""A stored run goes on as it began. Its record holds only what departs from the rules of the first release.

| `Record.revision` | a subclass of `LanguageModeling` reads chats | LoRA acts on a stranger's layers |
| 0 | as running text | no |
| 1 | as the stock task does | yes |
"""

import dataclasses
import logging

from jaxformer.nn.parts import Role
from jaxformer.params import weights
from jaxformer.params.roles import Inventory
from jaxformer.storage.run_folder import Record
from jaxformer.tasks import LanguageModeling, Task

log = logging.getLogger(__name__)

REVISION = 1


def _first_release_roles(inventory: Inventory) -> dict[str, Role]:
    def role(name: str, axes: int) -> Role:
        parts = name.split("/")
        if axes != 2:
            return "vector"
        if parts[-1] == "embedding":
            return "embedding"
        return "head" if parts[0] in ("head", "classifier") else "matrix"

    return {name: role(name, x.ndim) for name, x in weights.flatten(inventory.shapes).items()}


def roles_to_record(inventory: Inventory) -> dict[str, Role]:
    """The roles that `Record.roles` has to hold."""
    implied = _first_release_roles(inventory)
    return {name: role for name, role in inventory.roles.items() if role != implied[name]}


def inventory_as_before(inventory: Inventory, stored: Record) -> Inventory:
    """With the roles that the run began with, on which the structure of its optimiser state depends."""
    if stored.revision == 0:  # no adapter is merged, so those of strangers' layers stay at zero
        layers = frozenset(name.removesuffix("/kernel") for name in inventory.roles)
        inventory = dataclasses.replace(inventory, dense_layers=layers)
    roles = _first_release_roles(inventory) | stored.roles
    changed = [name for name, role in inventory.roles.items() if role != roles[name]]
    if changed and "optimizer" not in stored.custom:
        name = changed[0]
        log.warning(
            f"the run keeps the roles that it began with, which differ for {len(changed)} parameters: {name} stays a "
            f"{roles[name]}, and would be a {inventory.roles[name]} in a new --workdir."
        )
    return dataclasses.replace(inventory, roles={name: roles[name] for name in inventory.roles})


def keep_reading_as_before(stored: Record, task: Task) -> None:
    """A subclass of `LanguageModeling` that began by reading chats as running text goes on doing so."""
    if isinstance(task, LanguageModeling) and "task" in stored.custom and stored.revision == 0:
        task.detects_chats = False
