"""Finds which of a file's parameters each variable is.

Positions shift when layers are frozen or thawed, and Keras numbers its layers anew in each process,
so names shift too. But Keras loads a file's weights before its optimiser, so the values can tell.
"""

import re
from collections.abc import Callable, Sequence

from talweg.engine.parameters import Parameter
from talweg.keras._saving import Record


def match(
    records: Sequence[Record], parameters: Sequence[Parameter], checksums: Sequence[int] | None
) -> list[int | None]:
    """For each parameter, its place among the records, or None.

    `checksums` are those of the parameters' values, if the weights came with the state.
    """

    def by_value(index: int, record: Record) -> bool:
        return checksums is not None and record.get("checksum") == checksums[index]

    def by_name(index: int, record: Record) -> bool:
        return bool(_spellings(record["name"]) & _spellings(parameters[index].name))

    attempts = [_in_order(records, parameters, same) for same in (by_value, by_name)]
    best = min(attempts, key=lambda places: places.count(None))
    if None in best and _in_the_same_places(records, parameters, checksums is not None):
        return list(range(len(records)))
    return best


def _in_order(
    records: Sequence[Record], parameters: Sequence[Parameter], same: Callable[[int, Record], bool]
) -> list[int | None]:
    """Match each parameter with the next record that is the `same` and has its shape.

    Order can be relied on: freezing takes parameters out of a model's list, but never moves them.
    """
    places: list[int | None] = []
    start = 0
    for index, parameter in enumerate(parameters):
        later = (j for j in range(start, len(records)) if same(index, records[j]))
        place = next((j for j in later if tuple(records[j]["shape"]) == parameter.shape), None)
        places.append(place)
        start = start if place is None else place + 1
    return places


def _in_the_same_places(
    records: Sequence[Record], parameters: Sequence[Parameter], with_weights: bool
) -> bool:
    """Whether to match by position, as Keras does, because no value or name speaks against it."""
    if len(records) != len(parameters):
        return False
    pairs = list(zip(records, parameters, strict=True))
    comparable = all("checksum" in r and r["dtype"] == p.dtype for r, p in pairs)
    if with_weights and (comparable or any(tuple(r["shape"]) != p.shape for r, p in pairs)):
        return False
    then, now = [_stem(r["name"]) for r in records], [_stem(p.name) for p in parameters]
    # Layers that all have other names were renamed. If only some have, other layers are frozen.
    return then == now or set(then).isdisjoint(now)


def _spellings(name: str) -> set[str]:
    """A name with and without the model's own, which Keras numbers and sometimes leaves out."""
    return {name, name.partition("/")[2]} if name.count("/") > 1 else {name}


def _stem(name: str) -> str:
    """The layer and the weight, without the numbers that Keras gives."""
    return re.sub(r"[_#]\d+\b", "", "/".join(name.split("/")[-2:]))
