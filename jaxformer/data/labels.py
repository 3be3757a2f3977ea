"""A classifier's classes. Labels that are spelt differently are different classes."""

import collections
import logging
import math
from collections.abc import Iterable, Sequence

import numpy as np

from jaxformer.data import first_release
from jaxformer.errors import InputError

log = logging.getLogger(__name__)


def label_key(label: str) -> tuple[bool, float | str]:
    """Equal for labels that look alike: `1` and `1.0`, `Spam` and `spam`. Numbers sort by value, then words."""
    try:
        number = float(label)
    except ValueError:
        number = math.nan
    exact = abs(number) < 2**53 and "_" not in label
    return (False, number) if exact else (True, " ".join(label.casefold().split()))


def _by_key(labels: Iterable[str]) -> dict[tuple[bool, float | str], list[str]]:
    groups = collections.defaultdict(list)
    for label in labels:
        groups[label_key(label)].append(label)
    return groups


def class_names(labels: Iterable[str], source: object) -> list[str]:
    """The classes in a fixed order."""
    groups = _by_key(label for label, _ in collections.Counter(map(str.strip, labels)).most_common())
    if first_release.active():
        return [groups[key][0] for key in sorted(groups)]
    if alike := [" and ".join(map(repr, group)) for group in groups.values() if len(group) > 1]:
        log.warning(f"{source}: these labels look alike, and are separate classes: {'; '.join(alike[:10])}.")
    return [label for key in sorted(groups) for label in sorted(groups[key])]


def match_classes(labels: Iterable[str], classes: Sequence[str], or_numbers: bool = False) -> dict[str, int | None]:
    """Each label's place among `classes`: that of its own spelling, or else of the only one that looks like it.

    With `or_numbers`, labels 0, 1 and so on stand for the classes of a hub model, such as LABEL_1 or POSITIVE.
    """
    labels = list(dict.fromkeys(labels))
    numbers = [str(index) for index in range(len(classes))]
    if or_numbers and all(label_key(name)[0] for name in classes) and not any(label_key(name)[0] for name in labels):
        classes = numbers
    places, groups = {name: index for index, name in enumerate(classes)}, _by_key(classes)
    alike = {key: places[group[0]] for key, group in groups.items() if len(group) == 1}
    return {label: places.get(label.strip(), alike.get(label_key(label))) for label in labels}


def class_ids(labels: Sequence[str], classes: Sequence[str], source: object, or_numbers: bool = False) -> list[int]:
    """The class of each label, which must have one."""
    places = {}
    for label, place in match_classes(labels, classes, or_numbers).items():
        if place is None:
            raise InputError(
                f"{source} has the label {label.strip()!r}, which training did not; "
                f"the labels are {', '.join(classes[:20])}. Correct or remove those rows."
            )
        places[label] = place
    if respelt := [f"{label!r} as {classes[i]!r}" for label, i in places.items() if label.strip() != classes[i]]:
        log.warning(f"{source}: taking the label {', '.join(respelt[:10])}.")
    return [places[label] for label in labels]


def as_scores(labels: Sequence[str], source: object) -> np.ndarray:
    """Labels that have to be numbers."""
    keys = [label_key(label) for label in labels]
    for label, (is_word, _) in zip(labels, keys, strict=True):
        if is_word:
            raise InputError(
                f"{source} has the score {label!r}, which is no number such as 3.5; check data.label_column."
            )
    return np.array([number for _, number in keys], np.float32)
