"""A program written against a release keeps working."""

import json
from pathlib import Path

import pytest

from tests.fixtures.interface import describe
from tests.support import finish, start

# Their defaults have changed, as the changelog says, or to a marker for "not given".
CHANGED_DEFAULTS = {"mask", "causal", "accumulation", "order", "parse_special"}
CHANGED_DEFAULTS |= {"temperature", "repetition_penalty", "beams", "length_penalty"}


def bare(parameter):
    name = parameter.partition("=")[0]
    return f"{name}=" if "=" in parameter and name.lstrip("*").rpartition(".")[2] in CHANGED_DEFAULTS else parameter


@pytest.mark.parametrize(
    "release", sorted(Path(__file__).with_name("fixtures").glob("interface_*.json")), ids=lambda p: p.stem
)
def test_every_released_name_argument_flag_and_field_is_still_there(release):
    released, now = json.loads(release.read_text()), describe()
    assert len(released) > 300 and not released.keys() - now.keys()
    for name, parameters in released.items():
        old = list(map(bare, parameters))
        # A parameter may gain a default. Those that could be given by position keep their places.
        new = [p.partition("=")[0] if p.partition("=")[0] in old else bare(p) for p in now[name]]
        by_position = [parameter for parameter in old if not parameter.startswith("*")]
        assert new[: len(by_position)] == by_position and set(old) <= set(new), name
        assert all("=" in parameter for parameter in set(new) - set(old)), name


def test_the_public_packages_import_in_both_forms():
    script = "import jaxformer.{0}; from jaxformer.{0} import {1}; from jaxformer import {0}; assert {0}.{1} is {1}\n"
    names = {"nn": "Block", "decoding": "top_k", "plots": "losses"}
    assert finish(start("-c", "".join(script.format(*pair) for pair in names.items()) + "print('done')"))[0] == "done\n"
