"""Folds names that differ only in their numbers into one, such as "layers.{0..31}.up.weight"."""

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

_NUMBER = re.compile(r"0|[1-9][0-9]*")  # a leading zero is a number of its own, and so is kept
_MOST_RUNS = 4

_Box: TypeAlias = tuple[frozenset[int], ...]
"""For each number in a name, the values that it takes. It stands for all their combinations."""


class Fold(NamedTuple):
    """A name with braces, and the positions of the names that it stands for."""

    name: str
    members: list[int]


def fold(names: Sequence[str], kinds: Sequence[Hashable]) -> list[Fold]:
    """Fold the names that have the same kind. The folds come in the order of their first names."""
    families: dict[tuple[tuple[str, ...], Hashable], dict[_Box, list[int]]] = defaultdict(dict)
    for position, (name, kind) in enumerate(zip(names, kinds, strict=True)):
        box = tuple(frozenset([int(number)]) for number in _NUMBER.findall(name))
        families[tuple(_NUMBER.split(name)), kind].setdefault(box, []).append(position)
    folds = []
    for (texts, _), boxes in families.items():
        for axis in reversed(range(len(texts) - 1)):
            boxes = _joined(boxes, axis)
        for box, members in boxes.items():
            pieces = zip(texts, [*map(_braces, box), ""], strict=True)
            folds.append(Fold("".join(itertools.chain(*pieces)), sorted(members)))
    return sorted(folds, key=lambda found: found.members[0])


def _joined(boxes: dict[_Box, list[int]], axis: int) -> dict[_Box, list[int]]:
    """Merge the boxes that differ only along `axis`.

    They must agree on every other axis, so that no box stands for a name that is not there.
    """
    alike: dict[_Box, list[_Box]] = defaultdict(list)
    for box in boxes:
        alike[box[:axis] + box[axis + 1 :]].append(box)
    joined = {}
    for others, parts in alike.items():
        values = frozenset(value for box in parts for value in box[axis])
        joined[(*others[:axis], values, *others[axis:])] = [i for box in parts for i in boxes[box]]
    return joined


def _braces(numbers: frozenset[int]) -> str:
    """Write a set of numbers briefly, as in "7", "{0,1}", "{0..3,6}" or "{0,2,...,30}"."""
    runs: list[str] = []
    for _, pairs in itertools.groupby(enumerate(sorted(numbers)), lambda x: x[1] - x[0]):
        run = [str(number) for _, number in pairs]
        runs.append(f"{run[0]}..{run[-1]}" if len(run) > 2 else ",".join(run))
    if len(runs) > _MOST_RUNS:
        runs[2:-1] = ["..."]
    return runs[0] if len(numbers) == 1 else "{" + ",".join(runs) + "}"
