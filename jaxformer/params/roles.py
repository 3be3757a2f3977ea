"""Each parameter's role: the one answer that the optimiser, LoRA and sharding read.

A role is declared where the parameter is made, with `self.param(..., role=)`. Only a stranger's is guessed.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax

from jaxformer.config import TrainConfig
from jaxformer.nn.layers import Dense
from jaxformer.nn.parts import ROLES, Role, declared_roles
from jaxformer.params import lora, weights

_VECTOR_NAME = re.compile(r"(\w+_)?(bias|biases|scales?|gains?|gamma|beta|shift|offset)(_?\d+)?|b(\d*|_\w+)|bias_\w+")


def guess(name: str, shape: tuple[int, ...]) -> Role:
    """By the last part of the name, else by the last two axes. Axes before those stack experts, heads or layers."""
    *modules, last = name.split("/")
    if len(shape) < 2 or _VECTOR_NAME.fullmatch(last) or (modules and modules[-1].lower().endswith("norm")):
        return "vector"
    if last == "embedding":
        return "embedding"
    if last != "kernel" and 1 in shape[-2:]:
        return "vector"
    return "head" if name.split("/")[0] in ("head", "lm_head", "classifier") else "matrix"


def role_tree(params: Any, known: Mapping[str, Role]) -> Any:
    """A tree like `params` of the `known` roles, and of guesses for the rest."""

    def role(path: tuple[Any, ...], parameter: Any) -> Role:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        return known.get(name) or guess(name, parameter.shape)

    return jax.tree.map_with_path(role, params)


@dataclasses.dataclass(frozen=True)
class Inventory:
    """What is known of a model's parameters before they have values.

    Attributes:
        shapes: the tree of parameters, LoRA's included.
        roles: under each one's name.
        guessed: the names of those whose role was not declared.
        dense_layers: the layers that are our `Dense`, and so apply a LoRA adapter themselves.
    """

    shapes: Any
    roles: dict[str, Role]
    guessed: frozenset[str]
    dense_layers: frozenset[str]

    @classmethod
    def of(cls, init: Callable[[], Any], train: TrainConfig) -> "Inventory":
        """Trace `init`, which gives parameters or their shapes, and add the adapters that `train` asks for."""
        dense_layers = set()

        def note_dense(method: Any, args: Any, kwargs: Any, call: Any) -> Any:
            if isinstance(call.module, Dense) and call.module.is_initializing():  # a frozen model's are not
                dense_layers.add("/".join(call.module.path))
            return method(*args, **kwargs)

        with declared_roles() as declared, nn.intercept_methods(note_dense):
            base = init()
        roles = weights.flatten(role_tree(base, declared))
        shapes = jax.eval_shape(lambda params: lora.add_adapters(params, train, jax.random.key(0), roles), base)
        guessed = frozenset(roles.keys() - declared.keys())
        return cls(shapes, weights.flatten(role_tree(shapes, roles)), guessed, frozenset(dense_layers))

    def label(self, name: str) -> str:
        """A parameter's role, for a person to read."""
        return self.roles[name] + " (guessed)" * (name in self.guessed)

    def lines(self, names: Any) -> Iterator[str]:
        """These parameters by role, with the blocks' numbers left out."""
        for role in ROLES:
            for label in role, f"{role} (guessed)":
                alike = (re.sub(r"block_\d+", "block_*", name) for name in names if self.label(name) == label)
                if listed := ", ".join(dict.fromkeys(alike)):
                    yield f"role {label}: {listed}"
