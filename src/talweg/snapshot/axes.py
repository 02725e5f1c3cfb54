"""How far a parameter's axes can be trusted, and what is done where they cannot."""

from dataclasses import replace

from talweg.engine.names import dotted, parse
from talweg.engine.parameters import Hints, Parameter
from talweg.snapshot.records import Record


def with_evidence(record: Record, framework: str, hints: Hints) -> Record:
    """Every layer of a framework keeps its weight the same way round. A bare matrix need not."""
    parameter = Parameter(record.names, record.layout, record.dtype, "hidden")
    if any(parameter.matches(pattern) for pattern, _ in hints.layouts):
        return replace(record, axes_from="layouts")
    if record.axes_from == "type":
        return record
    place, lies_as_in_torch = parse(record.name), record.layout.axes.lstrip("b").startswith("o")
    word = place.weight or place.own
    if framework == "torch":
        is_usual = "weight" in word
    else:  # Equinox's layers and all tables lie as torch's do, and are known by type or by name
        is_usual = lies_as_in_torch or "kernel" in word or place.weight == "w"
    return replace(record, axes_from="habit" if is_usual or record.is_vector else "guess")


def aligned(target: Record, source: Record, same_framework: bool) -> Record:
    """The target with the source's axes, where the two must be lying the same way round.

    That is so where a guess would turn a matrix into another shape. Within one framework it is
    also so unless their layers show otherwise: both by their types, or by the words for their
    weights, as Equinox's "weight" and Flax's "kernel" do.
    """
    evidence = {target.axes_from, source.axes_from}
    if target.layout.shape != source.layout.shape or target.view or source.view:
        return target
    if "guess" in evidence:
        lie_alike = same_framework or target.dims != source.dims
    else:
        words = {dotted(record.name).rpartition(".")[2] for record in (target, source)}
        lie_alike = same_framework and len(words) == 1 and evidence != {"type"}
    if lie_alike and "layouts" not in evidence:
        return replace(target, layout=source.layout, is_vector=source.is_vector)
    return target


def is_turned_on_a_guess(target: Record, source: Record) -> bool:
    """Whether the shapes would fit either way round, and nothing says which is meant."""
    evidence = {target.axes_from, source.axes_from}
    is_turned = target.layout.shape == source.layout.shape and target.order != source.order
    return is_turned and "guess" in evidence and "layouts" not in evidence
