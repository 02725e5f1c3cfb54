"""How far a parameter's axes can be trusted, and what is done where they cannot."""

from dataclasses import replace

from talweg.engine.names import parse
from talweg.engine.parameters import Hints, Parameter
from talweg.snapshot.records import Record


def with_evidence(record: Record, framework: str, hints: Hints) -> Record:
    """Every layer of a framework keeps its weight the same way round. A bare matrix need not."""
    parameter = Parameter(record.names, record.layout, record.dtype, "hidden")
    if any(parameter.matches(pattern) for pattern, _ in hints.layouts):
        return replace(record, axes_from="layouts")
    place, lies_as_in_torch = parse(record.name), record.layout.axes.lstrip("b").startswith("o")
    word = place.weight or place.own
    if framework == "torch":
        is_usual = "weight" in word
    else:  # Equinox's layers and all tables lie as torch's do, and are known by type or by name
        is_usual = lies_as_in_torch or "kernel" in word or place.weight == "w"
    return replace(record, axes_from="habit" if is_usual or record.is_vector else "guess")


def aligned(target: Record, source: Record, same_framework: bool) -> Record:
    """The target with the source's axes, where the two can only be lying the same way round.

    That is so within one framework, and where a guess would turn a matrix into another shape.
    """
    evidence = {target.axes_from, source.axes_from}
    if target.layout.shape != source.layout.shape or target.view or source.view:
        return target
    is_refuted = "guess" in evidence and target.dims != source.dims
    if "layouts" not in evidence and (same_framework or is_refuted):
        return replace(target, layout=source.layout, is_vector=source.is_vector)
    return target


def is_turned_on_a_guess(target: Record, source: Record) -> bool:
    """Whether the shapes would fit either way round, and nothing says which is meant."""
    evidence = {target.axes_from, source.axes_from}
    is_turned = target.layout.shape == source.layout.shape and target.order != source.order
    return is_turned and "guess" in evidence and "layouts" not in evidence
